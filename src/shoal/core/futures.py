"""Calling a function in an internal thread. Not in `threads`, since importing `concurrent.futures` takes 15 ms."""

from collections.abc import Callable
from concurrent.futures import Future

from shoal.core.threads import start_thread


def run_in_thread[T](name: str, function: Callable[[], T], *, is_daemon: bool = True) -> Future[T]:
    """Call `function` in a new thread called `name`, and return the future of its result or exception.

    Unlike a `ThreadPoolExecutor`, this works in an `atexit` handler, and `function` may block forever.
    """
    future: Future[T] = Future()

    def complete_future() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start_thread(name, complete_future, is_daemon=is_daemon)
    return future
