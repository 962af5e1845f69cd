"""Waiting for requests. The waiting thread progresses them itself: it polls, then yields the CPU, then sleeps.

`requests` holds `request_count` borrowed references to requests of one `process`. A request's `comm` is the queue of
its group. A user thread's foreground wait reports periodically to the monitor, which detects failed ranks. The progress
thread's background wait ends once a user thread takes over.
"""

from typing import cast

from shoal.kernels.calls.completion import finalize_requests
from shoal.kernels.collectives.slots import interrupt_group, request_wakeup
from shoal.kernels.cpython.cpython_api import (
    PyErr_Clear,
    PyErr_GetRaisedException,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyList_New,
    PyList_SetItem,
    PyLong_FromLong,
    PyObject_Vectorcall,
    PyThread_get_thread_ident,
    call_two_arguments,
    decref,
    discard_result,
    get_true,
    incref,
    raise_exception,
)
from shoal.kernels.layout import (
    BLOCKED,
    COLLECTIVE,
    NO_TIMEOUT_NS,
    NULL,
    OK,
    PENDING,
    PROGRESSED,
    RAISED,
    Int32,
    Nanoseconds,
    ProcessStruct,
    PyObject,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.messaging.routing import progress_messages
from shoal.kernels.primitives.clock import SECOND_NS, read_clock, sched_yield
from shoal.kernels.primitives.cpus import migrate_if_contended
from shoal.kernels.primitives.events import STORE_VISIBILITY_NS, prepare_wait, wait_for_event
from shoal.kernels.primitives.time_accounting import add_time_since, get_uncounted_time, read_clock_if_profiling
from shoal.kernels.requests.progress_thread import TICK_NS, schedule_background_work, should_end_background_wait
from shoal.kernels.requests.queue import progress_queue, update_waiter_state
from shoal.kernels.toolchain.declarations import external, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, likely, pause, unlikely
from shoal.kernels.upcalls import ProcessUpcalls, QueueUpcalls, bind_upcall

TIMED_OUT = -2  # returned instead of the index of a completed request
FIRST_REPORT_DELAY_NS = 10_000_000  # dominates the time that the surviving ranks take to detect a dead rank
REPORT_INTERVAL_NS, LATE_REPORT_INTERVAL_NS = 40_000_000, 100_000_000  # in a wait's first second, and afterwards
PAUSE_COUNT = 4  # between two polls, which leaves most of a core to a peer on its other hardware thread
POLL_SPIN_FACTOR = 4  # without a network, a wait polls for this many times `spin_ns` before it yields the CPU
NOT_PREPARED = -1  # the value of `last_event_count` before `prepare_wait` is called
report_wait, end_wait = bind_upcall(ProcessUpcalls.report_wait), bind_upcall(ProcessUpcalls.end_wait)
raise_reentrancy_error = bind_upcall(QueueUpcalls.raise_reentrancy_error)


@external
def PyErr_CheckSignals() -> Int32: ...


@kernel
def poll_network(process: ProcessStruct) -> StatusCode:
    """Receive pending packets from other hosts. Return BLOCKED, PROGRESSED or RAISED."""
    if not process.poll_network_callback:
        return BLOCKED
    result = PyObject_Vectorcall(process.poll_network_callback, NULL, 0, NULL)
    if discard_result(result) == RAISED:
        return RAISED
    return PROGRESSED if result == get_true() else BLOCKED


@kernel
def flush_network(process: ProcessStruct) -> StatusCode:
    """Have the network send the messages that have been posted to other hosts since the last flush."""
    if not process.flush_network_callback:
        return OK
    return discard_result(PyObject_Vectorcall(process.flush_network_callback, NULL, 0, NULL))


@kernel
def progress_requests(
    process: ProcessStruct,
    requests: WordArray[RequestStruct],
    request_count: int,
    busy_wait_ns: Nanoseconds,
    drains_rings: bool,
) -> StatusCode:
    """Progress the queues of `requests` and the job's messages once. Return BLOCKED, PROGRESSED or RAISED.

    A collective waits up to `busy_wait_ns` for its peers. `drains_rings` also receives the unexpected messages
    from the peers' ring buffers.
    """
    overall_status, previous_queue = BLOCKED, NULL
    for index in range(request_count):
        queue = requests[index].comm
        status = progress_queue(queue, busy_wait_ns) if queue != previous_queue else BLOCKED
        if status == RAISED:
            return RAISED
        overall_status |= status
        previous_queue = queue
    if process.pending_message_count or drains_rings:
        status = progress_messages(process, drains_rings)
        if status == RAISED or flush_network(process) == RAISED:
            return RAISED
        overall_status |= status
    return finalize_requests(process) | overall_status  # RAISED has every bit set


@inline_kernel
def find_completed_request(requests: WordArray[RequestStruct], request_count: int) -> int:
    """Return the index of the first completed request, or if there is none, TIMED_OUT, as for a timeout of 0."""
    for index in range(request_count):
        if requests[index].status != PENDING:
            return index
    return TIMED_OUT


@kernel
def sleep_until_event(
    process: ProcessStruct, last_event_count: int, yield_end_ns: Nanoseconds, deadline_ns: Nanoseconds
) -> StatusCode:
    """Sleep without the GIL until this rank's event count differs from `last_event_count`, or until `deadline_ns`.

    Without a network, yield the CPU instead of sleeping until `yield_end_ns`. Run any signal handlers afterwards.
    """
    if process.wait_for_network_callback:
        count_object = PyLong_FromLong(last_event_count)
        timeout_object = PyLong_FromLong(max(0, deadline_ns - read_clock()))
        status = RAISED
        if count_object and timeout_object:
            status = discard_result(call_two_arguments(process.wait_for_network_callback, count_object, timeout_object))
        decref(count_object)
        decref(timeout_object)
        return status
    thread_state = PyEval_SaveThread()
    wait_for_event(process.events_address, last_event_count, yield_end_ns, deadline_ns)
    PyEval_RestoreThread(thread_state)
    return RAISED if PyErr_CheckSignals() else OK


@kernel
def create_list(items: WordArray[PyObject], item_count: int) -> PyObject:
    """Return a new reference to a list of `items`."""
    result = PyList_New(item_count)
    if result:
        for index in range(item_count):
            PyList_SetItem(result, index, incref(items[index]))
    return result


@kernel
def report_to_monitor(
    process: ProcessStruct, requests: WordArray[RequestStruct], request_count: int, timeout_ns: Nanoseconds
) -> StatusCode:
    request_list = create_list(cast(WordArray[PyObject], requests), request_count)
    if not request_list:
        return RAISED
    status = discard_result(report_wait(process, request_list, timeout_ns == NO_TIMEOUT_NS))
    decref(request_list)
    return status


@kernel
def run_wait_loop(
    process: ProcessStruct,
    requests: WordArray[RequestStruct],
    request_count: int,
    timeout_ns: Nanoseconds,
    is_background: bool,
    report_count: WordArray[int],
) -> int:
    """Progress `requests` until one completes, and return its index, TIMED_OUT or RAISED.

    After its last progress, the wait polls for `poll_ns`, yields the CPU until `busy_wait_ns`, and then sleeps. A
    foreground wait increments `report_count[0]` at each report to the monitor.
    """
    start_iteration, busy_wait_ns = process.iteration_count, process.busy_wait_ns
    is_local_collective = (
        request_count == 1 and requests[0].kind == COLLECTIVE and not requests[0].comm.backend_progress
    )
    uses_network = process.wait_for_network_callback != NULL and not is_local_collective
    poll_ns = busy_wait_ns if uses_network else POLL_SPIN_FACTOR * process.spin_ns
    # The times of the start, last progress, last `prepare_wait` and next report. A fast call never reads the clock.
    start_ns = progress_ns = prepare_ns = report_ns = profile_start_ns = Nanoseconds(0)
    last_event_count = NOT_PREPARED
    is_polling, drains_rings = not is_background, False
    while True:
        # With no message to progress, a collective polls its peers inside its backend, for the lowest latency.
        polls_in_backend = is_polling and is_local_collective and not process.pending_message_count and not drains_rings
        limit_ns = busy_wait_ns if polls_in_backend else process.spin_ns
        backend_wait_ns = min(timeout_ns, limit_ns) if is_polling else Nanoseconds(0)
        status = progress_requests(process, requests, request_count, backend_wait_ns, drains_rings)
        if unlikely(status == BLOCKED and uses_network):
            status = poll_network(process)
        if status == RAISED:
            return RAISED
        process.iteration_count += not is_background
        completed_index = find_completed_request(requests, request_count)
        if likely(completed_index != TIMED_OUT):
            return completed_index
        if is_background and should_end_background_wait(process, requests, request_count, start_iteration):
            return TIMED_OUT

        now_ns = read_clock()
        if not start_ns:
            start_ns, report_ns = now_ns, now_ns + FIRST_REPORT_DELAY_NS
            progress_ns = now_ns if is_polling else now_ns - busy_wait_ns
            profile_start_ns = get_uncounted_time(process, now_ns)
        elif request_count:  # the profile omits a background wait for messages, which delays no thread
            add_time_since(process, profile_start_ns, now_ns, status == PROGRESSED)
        if status == PROGRESSED:
            progress_ns, last_event_count, is_polling = now_ns, NOT_PREPARED, True
        elif polls_in_backend:
            progress_ns = now_ns - busy_wait_ns  # the backend has already polled for that long
        # A poll with a timeout of 0 continues while it makes progress, for up to one tick of the progress thread.
        if now_ns - start_ns >= (max(timeout_ns, TICK_NS) if status == PROGRESSED else timeout_ns):
            return TIMED_OUT

        if now_ns >= report_ns and not is_background:
            report_count[0] += 1
            if report_to_monitor(process, requests, request_count, timeout_ns) == RAISED:
                return RAISED
            report_ns = read_clock()
            report_ns += REPORT_INTERVAL_NS if now_ns - start_ns < SECOND_NS else LATE_REPORT_INTERVAL_NS
        elif now_ns - progress_ns < poll_ns:
            for _ in range(PAUSE_COUNT):
                pause()
            if uses_network and status == BLOCKED and now_ns - progress_ns > process.spin_ns:
                sched_yield()
        elif status == BLOCKED and last_event_count == NOT_PREPARED:
            last_event_count = prepare_wait(process.events_address)
            prepare_ns, is_polling = now_ns, False
            # A long wait may depend on a peer that is blocked on a full ring buffer, so receive every message.
            drains_rings = drains_rings or now_ns - progress_ns >= busy_wait_ns
            for index in range(request_count):
                if requests[index].comm.collectives.first:
                    request_wakeup(requests[index].comm.local_backend)
        elif status == BLOCKED and now_ns - prepare_ns >= STORE_VISIBILITY_NS:
            yield_end_ns = progress_ns + busy_wait_ns
            drain_ns = NO_TIMEOUT_NS if drains_rings else yield_end_ns
            deadline_ns = min(start_ns + timeout_ns, NO_TIMEOUT_NS if is_background else report_ns, drain_ns)
            if sleep_until_event(process, last_event_count, yield_end_ns, deadline_ns) == RAISED:
                return RAISED
            last_event_count = NOT_PREPARED
            if request_count:
                add_time_since(process, profile_start_ns, read_clock(), False)  # as waiting time
                migrate_if_contended(requests[0].comm.local_backend, now_ns)
        elif status == BLOCKED:
            sched_yield()  # the sender may be waiting for this CPU


@inline_kernel
def update_waiter_counts(
    process: ProcessStruct, requests: WordArray[RequestStruct], request_count: int, increment: int
) -> None:
    """Add `increment`, which is 1 or -1, to the waiter counts of the job and of the queues of `requests`."""
    process.waiter_count += increment
    wait_start_ns = read_clock_if_profiling(process) if increment > 0 else Nanoseconds(0)
    for index in range(request_count):
        requests[index].wait_start_ns = wait_start_ns
        requests[index].comm.waiter_count += increment
        update_waiter_state(requests[index].comm)


@kernel
def is_reentered(request: RequestStruct) -> bool:
    """Return whether `request` is a collective whose queue this thread has locked, as in a signal handler."""
    owner_thread = request.comm.owner_thread
    return owner_thread != 0 and request.kind == COLLECTIVE and owner_thread == PyThread_get_thread_ident()


@kernel
def abort_interrupted_request(process: ProcessStruct, requests: WordArray[RequestStruct]) -> None:
    """Fail the group of `requests[0]`, and wait until no thread uses the buffers of that request."""
    if requests[0].status == PENDING:
        interrupt_group(requests[0].comm.local_backend)
    request_count, busy_wait_ns, drains_rings = 1, Nanoseconds(0), False
    while requests[0].status == PENDING:
        if progress_requests(process, requests, request_count, busy_wait_ns, drains_rings) == RAISED:
            PyErr_Clear()
        thread_state = PyEval_SaveThread()  # another thread may hold the queue's lock or be routing messages
        sched_yield()
        PyEval_RestoreThread(thread_state)


@inline_kernel
def wait_for_requests(
    process: ProcessStruct,
    requests: WordArray[RequestStruct],
    request_count: int,
    timeout_ns: Nanoseconds,
    fails_group_on_error: bool,
) -> int:
    """Wait in the foreground. Return the index of a completed request, TIMED_OUT or RAISED.

    `fails_group_on_error` needs a single request, and fails its group if an exception interrupts the wait.
    """
    completed_index = find_completed_request(requests, request_count)
    if completed_index != TIMED_OUT:
        return completed_index
    if timeout_ns == NO_TIMEOUT_NS and request_count == 1 and unlikely(is_reentered(requests[0])):
        return discard_result(raise_reentrancy_error(requests[0].comm))
    report_count: WordArray[int] = allocate_stack_words()
    report_count[0] = 0
    update_waiter_counts(process, requests, request_count, 1)
    is_background = wakes_progress_thread = False
    completed_index = run_wait_loop(process, requests, request_count, timeout_ns, is_background, report_count)
    error = PyErr_GetRaisedException() if unlikely(completed_index == RAISED) else NULL
    if unlikely(error) and fails_group_on_error:
        abort_interrupted_request(process, requests)
    update_waiter_counts(process, requests, request_count, -1)
    status = discard_result(end_wait(process)) if unlikely(report_count[0]) else OK
    if status == RAISED or schedule_background_work(process, wakes_progress_thread) == RAISED:
        completed_index = RAISED
    if unlikely(error):
        raise_exception(error)
        decref(error)
    return completed_index


@kernel
def wait_for_request(request: RequestStruct, timeout_ns: Nanoseconds, fails_group_on_error: bool) -> int:
    """Call `wait_for_requests` for one request. Return 0 if it has completed, TIMED_OUT or RAISED."""
    requests: WordArray[RequestStruct] = allocate_stack_words()
    requests[0] = request
    return wait_for_requests(request.comm.process, requests, 1, timeout_ns, fails_group_on_error)
