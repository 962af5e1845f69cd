"""Sleeping and waking the progress thread, which advances the requests for which no thread of the program waits.

A background queue is a group's queue of pending collectives that has no waiting thread.
"""

from shoal.kernels.cpython.cpython_api import PyEval_RestoreThread, PyEval_SaveThread, discard_result
from shoal.kernels.layout import NO_TIMEOUT_NS, OK, Nanoseconds, ProcessStruct, RequestStruct, StatusCode, WordArray
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.events import notify_without_fence, prepare_wait, wait_for_event
from shoal.kernels.toolchain.declarations import get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import likely, load_acquire
from shoal.kernels.upcalls import ProcessUpcalls, bind_upcall

TICK_NS = Nanoseconds(2_000_000)  # the progress thread's polling interval. A wakeup costs more than a small call.
IDLE_THRESHOLD_TICKS = 25  # after this many ticks with no request, the thread sleeps until it is woken
MAX_SLEEP_TICKS = 45  # after this many ticks, the thread checks the job's requests for failures
NO_YIELD = Nanoseconds(0)  # as the `yield_end_ns` of `wait_for_event`: sleep at once
start_thread = bind_upcall(ProcessUpcalls.start_thread)


@kernel
def has_background_work(process: ProcessStruct) -> bool:
    """Return whether there are pending requests that no waiting thread progresses. This does not need the GIL."""
    if load_acquire(get_address(process.background_queue_count)):
        return True
    return process.pending_message_count != 0 and process.waiter_count == 0


@inline_kernel
def schedule_background_work(process: ProcessStruct, is_urgent: bool) -> StatusCode:
    """Have the progress thread take over any background work: at once if `is_urgent`, and otherwise within a tick."""
    if likely(not has_background_work(process)) or not (process.is_thread_idle or is_urgent):
        return OK
    if not process.wake_event_address:
        return discard_result(start_thread(process))
    process.is_thread_idle = False
    notify_without_fence(process.wake_event_address)
    return OK


@kernel
def sleep_until_needed(process: ProcessStruct) -> None:
    """Sleep without the GIL until woken, or until the program has not progressed background work for a whole tick."""
    last_event_count = prepare_wait(process.wake_event_address)
    was_idle, idle_ticks = process.is_thread_idle, 0
    thread_state = PyEval_SaveThread()
    if was_idle:
        wait_for_event(process.wake_event_address, last_event_count, NO_YIELD, NO_TIMEOUT_NS)
    for _ in range(MAX_SLEEP_TICKS):
        iteration_count = load_acquire(get_address(process.iteration_count))
        drain_count = process.background_drain_count  # how often `background_queue_count` has dropped to 0
        if wait_for_event(process.wake_event_address, last_event_count, NO_YIELD, read_clock() + TICK_NS):
            break
        has_work, is_program_active = has_background_work(process), process.iteration_count != iteration_count
        idle_ticks = 0 if has_work or is_program_active else idle_ticks + 1
        if process.background_queue_count:
            is_needed = process.background_drain_count == drain_count  # some queue had no waiter for the whole tick
        else:
            is_needed = has_work and not is_program_active
        if is_needed or idle_ticks == IDLE_THRESHOLD_TICKS:
            break
    PyEval_RestoreThread(thread_state)
    process.is_thread_idle = idle_ticks == IDLE_THRESHOLD_TICKS and not has_background_work(process)


@kernel
def should_end_background_wait(
    process: ProcessStruct, requests: WordArray[RequestStruct], request_count: int, start_iteration: int
) -> bool:
    """Return whether the progress thread should stop waiting for `requests`, or for messages if `request_count` is 0.

    The result is True if a thread of the program progresses them, or if another queue has no waiter.
    `start_iteration` is `process.iteration_count` at the start of the wait.
    """
    if process.background_queue_count > request_count:
        return True
    if request_count == 0:
        return not has_background_work(process) or process.iteration_count != start_iteration
    waiter_count = 0
    for index in range(request_count):
        waiter_count += requests[index].comm.waiter_count
    return waiter_count != 0
