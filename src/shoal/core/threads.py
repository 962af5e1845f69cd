"""Starting and joining shoal's internal threads.

An internal thread never communicates for the user's program, so deadlock detection and stack reports ignore it.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

internal_thread_ids: set[int] = set()
"""The `threading.get_ident()` of each internal thread that is not running the program's code."""

os.register_at_fork(after_in_child=internal_thread_ids.clear)  # the child's new threads reuse these identifiers


def start_thread(name: str, target: Callable[[], object], *, is_daemon: bool = True) -> threading.Thread:
    """Run `target` in a new internal thread named "shoal `name`".

    Raise `RuntimeError` if the process is at its limit of threads, or if the interpreter is exiting.
    """

    def run_target() -> None:
        internal_thread_ids.add(threading.get_ident())
        try:
            target()
        finally:
            internal_thread_ids.discard(threading.get_ident())

    thread = threading.Thread(target=run_target, name=f"shoal {name}", daemon=is_daemon)
    thread.start()
    return thread


def join_thread(thread: threading.Thread | None, timeout_seconds: float | None = None) -> None:
    """Wait for `thread` to end, unless it is None or the calling thread, or interpreter exit has suspended it."""
    if thread and thread is not threading.current_thread() and not sys.is_finalizing():
        thread.join(timeout_seconds)


@contextmanager
def mark_as_user_thread() -> Iterator[None]:
    """Count the current internal thread as one of the program's threads inside this context."""
    internal_thread_ids.discard(threading.get_ident())
    try:
        yield
    finally:
        internal_thread_ids.add(threading.get_ident())
