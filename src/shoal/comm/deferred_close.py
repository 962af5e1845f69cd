"""Closing the communicators whose owners, the user-facing group objects, have been garbage-collected.

The collector may run in the middle of a call, so a finalizer only queues the communicator. It may be closed later in
an unrelated `except` block, whose exception must not make the peers report a crash.
"""

import weakref
from collections import deque

from shoal.comm.communicator import Communicator
from shoal.health.failures import get_active_exception

_close_queue: deque[tuple[Communicator, bool]] = deque()  # with whether its owner was collected in an `except` block


def close_when_collected(owner: object, comm: Communicator) -> weakref.finalize:
    """Schedule `comm` to be closed once `owner` is collected, or once the returned finalizer is called."""
    finalizer = weakref.finalize(owner, lambda: _close_queue.append((comm, get_active_exception() is not None)))
    finalizer.atexit = False
    close_collected_communicators()
    return finalizer


def close_collected_communicators() -> None:
    """Close each communicator whose owner has been collected and that has no pending request."""
    for _ in range(len(_close_queue)):
        try:
            comm, had_exception = _close_queue.popleft()
        except IndexError:  # another thread is closing them too
            return
        if comm.has_requests():
            _close_queue.append((comm, had_exception))
        else:
            comm.close(ignores_exception=not had_exception)
