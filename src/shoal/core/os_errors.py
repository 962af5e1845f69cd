"""Distinguishing a failed system call from a `TimeoutError` that the program's signal handler raised.

Programs limit their run time with a SIGALRM handler that raises `TimeoutError`. That is an `OSError`, and can appear at
any line of the main thread, so code that ignores or converts an `OSError` must let it propagate unchanged.
"""

from collections.abc import Iterator
from contextlib import contextmanager


def is_system_error(error: BaseException) -> bool:
    """Return whether `error` is an `OSError`. Exclude a `TimeoutError` with no errno, which no system call raises."""
    return isinstance(error, OSError) and not (isinstance(error, TimeoutError) and error.errno is None)


@contextmanager
def suppress_system_errors() -> Iterator[None]:
    """Suppress an exception for which `is_system_error` is true."""
    try:
        yield
    except OSError as error:
        if not is_system_error(error):
            raise
