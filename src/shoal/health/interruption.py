"""Stopping the program when an asynchronous GPU call fails after it has returned.

The program might read the call's invalid outputs before any later call could raise the error, so it must be stopped.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NoReturn

from shoal.health.monitor import log

_set_async_exception = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_ulong, ctypes.c_void_p)(
    ("PyThreadState_SetAsyncExc", ctypes.pythonapi)
)


@dataclass
class _RecoveryState:
    """`thread_id` is the thread inside `allow_interruption`, or None once it has been interrupted."""

    is_enabled: bool = False
    thread_id: int | None = None


_recovery = _RecoveryState()
_lock = threading.RLock()


@contextmanager
def enable_recovery() -> Iterator[None]:
    """Declare that the program discards its state after a failure, so that `interrupt_program` need not exit."""
    _recovery.is_enabled = True
    try:
        yield
    finally:
        _recovery.is_enabled = False


@contextmanager
def allow_interruption() -> Iterator[None]:
    """Let `interrupt_program` raise once in this thread, anywhere up to the end of the block."""
    thread_id = _recovery.thread_id = threading.get_ident()
    try:
        yield
    finally:
        with _lock:
            _recovery.thread_id = None
            _set_async_exception(thread_id, None)  # cancels an exception that has not been raised yet


def interrupt_program(error: Exception) -> None:
    """Raise `error` in the thread inside `allow_interruption`, if any. Outside `enable_recovery`, exit the process."""
    with _lock:
        if not _recovery.is_enabled:
            exit_process(error)
        thread_id, _recovery.thread_id = _recovery.thread_id, None
        if thread_id is None:
            return
        # `PyThreadState_SetAsyncExc` takes a class, so define one whose constructor returns `error`.
        exception_class = type(type(error).__name__, (Exception,), {"__new__": lambda _: error})
        _set_async_exception(thread_id, id(exception_class))


def exit_process(error: Exception) -> NoReturn:
    """Log `error`, and exit the process without running any more of the program."""
    log.error("Ending the process, as a GPU call that has returned cannot finish.\n%s: %s", type(error).__name__, error)
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
    os._exit(1)
