"""The future of `Group.submit`, `isend` and `irecv`, which wraps a `CommRequest`, and `shoal.wait_any`."""

import concurrent.futures
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from shoal.comm import request as requests
from shoal.comm.request import CommRequest, make_handle_factory
from shoal.kernels import layout

MAX_PROGRESSED_REQUESTS = 32  # a thread in `concurrent.futures.wait` progresses this many, the oldest first
_initialization_lock = threading.RLock()

log = logging.getLogger("concurrent.futures")


class _LazyAttribute:
    """A descriptor whose first read initializes the base class of a `Future`. A `__getattr__` would be slower."""

    def __set_name__(self, _: type, name: str) -> None:
        self._name = name

    def __get__(self, future: Any, _: type) -> Any:
        if future is None:
            return self
        with _initialization_lock:
            is_first_read = self._name not in vars(future)
            if is_first_read:  # one atomic update, because other threads read an existing attribute without the lock
                vars(future).update(vars(concurrent.futures.Future()), _waiters=_WaiterList(future._request))
        if is_first_read:  # outside the lock, which a thread that holds the future's `_condition` may be waiting for
            future._request.add_completion_hook(future._copy_outcome)
        return vars(future)[self._name]


class Future(concurrent.futures.Future[Any]):
    """A pending call, progressed by any thread that waits for it, in `concurrent.futures.wait` or `as_completed` too.

    The base class is initialized lazily, because that costs more than a small call and `result` does not need it.
    """

    __slots__ = ("_request",)  # set by compiled code, which skips `__init__`
    _request: CommRequest
    _condition, _state, _result, _exception, _waiters = (_LazyAttribute() for _ in range(5))

    def result(self, timeout: float | None = None) -> Any:
        """Return the call's result, or raise its exception, which is `CancelledError` if it was cancelled.

        Raise `TimeoutError` after `timeout` seconds, and leave the call running. None sets no limit.
        """
        if timeout is not None and not self._request.wait(timeout):
            raise TimeoutError
        return self._request.wait_for_value()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Wait as `result` does, and return the call's exception or None. Raise `CancelledError` if cancelled."""
        if not self._request.wait(timeout):
            raise TimeoutError
        if self.cancelled():
            self._request.raise_error()
        return self._request.error

    def done(self) -> bool:
        """Progress the call without waiting, and return whether it has succeeded, failed or been cancelled."""
        return self._request.wait_until_done(0)

    def running(self) -> bool:
        """Return whether the call is pending."""
        return self._request.status == layout.PENDING

    def cancel(self) -> bool:
        """Cancel a receive that no message has matched, but no other call. Return whether the call is cancelled."""
        return self._request.cancel()

    def cancelled(self) -> bool:
        """Return whether the call has been cancelled."""
        return self._request.status == layout.CANCELLED

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Call `fn(future)` once the call is done, and log any exception that `fn` raises.

        For a collective, `fn` may make calls on the group, whose later collectives wait until `fn` has returned.
        """

        def run_callback() -> None:
            try:
                fn(self)
            except Exception:
                log.exception("exception calling callback for %r", self)

        self._request.add_callback(run_callback)

    def _copy_outcome(self) -> None:
        """Copy the outcome of the completed request to the base class, whose attributes `concurrent.futures` reads."""
        base_class = concurrent.futures.Future
        if self.cancelled():
            base_class.cancel(self)
            base_class.set_running_or_notify_cancel(self)
        elif error := self._request.error:
            base_class.set_exception(self, error)
        else:
            base_class.set_result(self, self._request.wait_for_value())


wrap_request = make_handle_factory(Future, "_request")
"""Return a new future of a request, without calling `Future.__init__`."""


def wait_any(futures: Sequence[concurrent.futures.Future[Any]], timeout: float | None = None) -> int:
    """Wait until one of `futures` is done, and return its index. Items that are None are skipped.

    Raise `TimeoutError` after `timeout` seconds (None sets no limit), `TypeError` for an item that is not one of
    shoal's futures, and `ValueError` if there is no future.
    """
    try:
        pending = [None if future is None else future._request for future in futures]  # type: ignore[attr-defined]
    except AttributeError as error:
        raise TypeError(
            f"wait_any takes a list of shoal's futures, not {error.obj!r}: use concurrent.futures.wait"
        ) from None
    index = requests.wait_any(pending, timeout)
    if index is None:
        raise TimeoutError
    return index


class _WaiterList(list[Any]):
    """The `_waiters` of a future. `concurrent.futures` appends a waiter, and then sleeps on that waiter's `event`."""

    def __init__(self, request: CommRequest) -> None:
        self._request = request

    def append(self, waiter: Any) -> None:
        if not isinstance(waiter.event, _ProgressEvent):  # the caller has locked every future, so the event is clear
            waiter.event = _ProgressEvent()
        waiter.event.pending_requests.append(self._request)
        super().append(waiter)


class _ProgressEvent(threading.Event):
    """An event whose `wait` progresses `pending_requests` until a completion hook or another thread calls `set`."""

    def __init__(self) -> None:
        super().__init__()
        self.pending_requests: deque[CommRequest] = deque()
        self._sentinel: CommRequest | None = None  # a request that is in no queue, and that only `set` completes

    def set(self) -> None:
        super().set()
        if sentinel := self._sentinel:
            sentinel.status = layout.SUCCEEDED
            sentinel.comm.process.events.notify_waiters()

    def wait(self, timeout: float | None = None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        while pending := self._list_oldest_pending():
            sentinel = self._sentinel = CommRequest()
            sentinel.comm = pending[0].comm
            sentinel.kind = layout.ORDERING_BARRIER  # neither a collective nor a message, so it transfers nothing
            remaining_seconds = None if deadline is None else deadline - time.monotonic()
            if self.is_set() or requests.wait_any([*pending, sentinel], remaining_seconds) is None:
                return self.is_set()
        return super().wait(None if deadline is None else max(0, deadline - time.monotonic()))

    def _list_oldest_pending(self) -> list[CommRequest]:
        pending: list[CommRequest] = []
        while self.pending_requests and len(pending) < MAX_PROGRESSED_REQUESTS:
            request = self.pending_requests.popleft()
            if not request.is_done:
                pending.append(request)
        self.pending_requests.extendleft(reversed(pending))
        return pending
