"""Keeping the collectives that callbacks make in the same order on every rank.

A callback runs at once on a rank where its request is already complete, and later on the other ranks. On those, an
ordering barrier reserves the current position in the group's queue: the callback's collectives are inserted before the
barrier, and nothing after it starts until the callback returns. DDP's PowerSGD hook depends on this.

Every parameter `comm` is a `shoal.comm.queue.Queue`. Calling `complete_unmatched` on a barrier releases it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shoal.comm.request import CommRequest
from shoal.kernels import layout

PEER_TIMEOUT_SECONDS = 0.005  # about the usual skew between ranks in a backward pass
MAX_NESTING_DEPTH = 32  # limits the recursion when each callback adds another to a completed request

_thread_state = threading.local()


def add_ordered_callback(comm: Any, request: CommRequest, callback: Callable[[], object]) -> None:
    """Run `callback` once `request` completes. If `request` is a collective, later ones wait for `callback`."""
    is_collective = request.kind == layout.COLLECTIVE
    if is_collective and not request.is_done and not comm.process.has_idle_core:
        _progress_until_stalled(comm, request)
    depth = getattr(_thread_state, "nesting_depth", 0)
    if request.is_done and (depth < MAX_NESTING_DEPTH or comm.is_closed):
        _thread_state.nesting_depth = depth + 1
        try:
            callback()
        finally:
            _thread_state.nesting_depth = depth
        return
    try:
        if is_collective and not comm.is_closed:
            callback = partial(_run_at_barrier, comm, comm.add_ordering_barrier(), callback)
        request.add_completion_hook(partial(comm.process.callbacks.schedule_callback, callback))
    except BaseException:
        comm.interrupt_group()  # otherwise the barrier might never be released
        raise
    comm.process.wake_thread()


@contextmanager
def insert_before(comm: Any, request: CommRequest) -> Iterator[None]:
    """Within this context, insert the calling thread's collectives before `request` in the queue."""
    thread_id = threading.get_ident()
    outer_request = comm.insertion_points.get(thread_id)
    comm.insertion_points[thread_id] = request
    try:
        yield
    finally:
        if outer_request:
            comm.insertion_points[thread_id] = outer_request
        else:
            del comm.insertion_points[thread_id]


def release_thread_barrier(comm: Any) -> None:
    """Release the ordering barrier of the callback that the calling thread is running, if there is one."""
    if barrier := comm.insertion_points.get(threading.get_ident()):
        barrier.complete_unmatched(layout.SUCCEEDED)


def _progress_until_stalled(comm: Any, request: CommRequest) -> None:
    """Wait for `request` until the queue makes no progress for PEER_TIMEOUT_SECONDS, but only once per queue position.

    With no idle core, this wait is faster than using the progress thread, which would preempt the caller.
    """
    while oldest_requests := comm.list_collectives(1):
        [first_request] = oldest_requests
        if comm.stalled_position == (comm.call_index, first_request.kind):
            return
        progress_count = first_request.progress_count
        if request.wait(PEER_TIMEOUT_SECONDS):
            return
        if not first_request.is_done and first_request.progress_count == progress_count:
            comm.stalled_position = comm.call_index, first_request.kind


def _run_at_barrier(comm: Any, barrier: CommRequest, callback: Callable[[], object]) -> None:
    try:
        with insert_before(comm, barrier):
            callback()
    finally:
        barrier.complete_unmatched(layout.SUCCEEDED)
