"""Timing out the requests to a torch store during bootstrap.

If the server's process is stopped, a `TCPStore` client blocks in C++ without a timeout and without running signal
handlers. So each request runs in a daemon thread, which the caller can abandon.
"""

from collections.abc import Callable

from shoal.core.failure import Failure, FailureKind
from shoal.core.polling import Stopwatch
from shoal.runtime.bootstrap.attempt import BootstrapError
from shoal.runtime.stores import Store, StoreConnectionError

POLL_INTERVAL_SECONDS = 0.1
FAILURE_REPORT_TIMEOUT_SECONDS = 1.0
"""The minimum timeout. It applies after an abandoned request, when this rank only tries to store its failure."""


def run_store_request[T](request: Callable[[], T], timeout_seconds: float) -> T:
    """Return `request()`, or raise `BootstrapError` after `timeout_seconds`, not counting a suspension."""
    from concurrent.futures import wait  # slow to import, and only a torch store needs it

    from shoal.core.futures import run_in_thread

    future = run_in_thread("store request", request)
    stopwatch = Stopwatch()
    while not wait([future], POLL_INTERVAL_SECONDS).done:
        if stopwatch.read_seconds() > max(timeout_seconds, FAILURE_REPORT_TIMEOUT_SECONDS):
            cause = f"the store did not answer before the timeout of {timeout_seconds:g} s"
            advice = "Check that its server, which is usually rank 0, is reachable and is not stopped."
            raise BootstrapError(Failure(FailureKind.RANK_STALLED, [], cause, advice))
    return future.result()


class TimedStore(Store):
    """Passes each read and write of `store` to `run_store_request`."""

    def __init__(self, store: Store, timeout_seconds: float) -> None:
        self._store = store
        self._timeout_seconds = timeout_seconds

    def set_if_absent(self, key: str, text: str) -> str:
        return self._run_request(lambda: self._store.set_if_absent(key, text))

    def get(self, key: str) -> str | None:
        return self._run_request(lambda: self._store.get(key))

    def try_connect(self) -> bool:
        return self._store.try_connect()

    def reset_connection(self) -> bool:
        return self._store.reset_connection()

    def _run_request[T](self, request: Callable[[], T]) -> T:
        try:
            return run_store_request(request, self._timeout_seconds)
        except StoreConnectionError:  # the attempt may continue on a new connection
            raise
        except BaseException:
            self._timeout_seconds = FAILURE_REPORT_TIMEOUT_SECONDS
            raise
