"""A group's queue of collectives, which run in call order. One thread at a time progresses the first of them.

Progressing runs Python code (a generator of calls, or a backend) and releases the GIL, so the thread locks the queue
first. If that code raises, the group fails and the queue is unlocked without running any more Python code. So after
an exception from Ctrl-C or a signal handler, every request is unstarted, complete, or in a failed group.

`queue.local_backend` is the compiled backend for one host. A multi-host group sets `queue.backend_progress`.
"""

from typing import cast

from shoal.kernels.calls.completion import mark_completed
from shoal.kernels.calls.current_call import set_call
from shoal.kernels.calls.input_recording import record_collective
from shoal.kernels.collectives.blocks import assign_blocks, copy_input, get_plan, has_overlap
from shoal.kernels.collectives.selection import begin_collective
from shoal.kernels.collectives.slots import has_group_failed, interrupt_group
from shoal.kernels.collectives.step_loop import progress_collective
from shoal.kernels.cpython.cpython_api import (
    PyErr_GetRaisedException,
    PyObject_Vectorcall,
    PyThread_get_thread_ident,
    PyTuple_GetItem,
    call_two_arguments,
    consume_integer,
    decref,
    discard_result,
    get_bytes_data,
    get_dict_item,
    get_none,
    get_size,
    incref,
    is_array,
    set_reference,
)
from shoal.kernels.layout import (
    BLOCKED,
    DONE,
    ERRORED,
    FAILED,
    GROUP_FAILED,
    NULL,
    OK,
    ORDERING_BARRIER,
    PROGRESSED,
    RAISED,
    SUCCEEDED,
    Int32,
    Nanoseconds,
    PyArrayObject,
    PyObject,
    QueueStruct,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.messaging.routing import abort_messages
from shoal.kernels.objects.object_collectives import advance_object_collective, start_object_collective
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.events import notify_without_fence
from shoal.kernels.primitives.lists import get_first_owner, insert_node
from shoal.kernels.primitives.packing import allocate_packed, copy_packed, needs_packing, pack_buffer
from shoal.kernels.primitives.strides import PACK, UNPACK, create_strided_view
from shoal.kernels.toolchain.declarations import external, get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, likely, unlikely
from shoal.kernels.upcalls import QueueUpcalls, bind_upcall

PYGEN_RETURN, PYGEN_NEXT = 0, 1  # results of PyIter_Send
handle_step_error = bind_upcall(QueueUpcalls.handle_step_error)
abort_backend = bind_upcall(QueueUpcalls.abort_backend)


@external
def PyIter_Send(generator: PyObject, value: PyObject, result: WordArray[PyObject]) -> Int32: ...
@external
def PyDict_Size(mapping: PyObject) -> int: ...


@kernel
def update_waiter_state(queue: QueueStruct) -> None:
    """Update `queue.has_no_waiter`, and the count of such queues. The progress thread runs their collectives."""
    has_no_waiter = queue.collectives.first != NULL and queue.waiter_count == 0
    if unlikely(has_no_waiter != queue.has_no_waiter):
        process = queue.process
        queue.has_no_waiter = has_no_waiter
        process.background_queue_count += 1 if has_no_waiter else -1
        process.background_drain_count += process.background_queue_count == 0


@inline_kernel
def enqueue_collective(queue: QueueStruct, request: RequestStruct) -> None:
    """Add a new reference to `request` at the end of `queue`, or before this thread's insertion point (a request)."""
    thread_id = PyThread_get_thread_ident()
    successor: RequestStruct = NULL
    if unlikely(PyDict_Size(queue.insertion_points)):
        successor = cast(RequestStruct, get_dict_item(queue.insertion_points, thread_id))
    next_node = successor.entry.node if successor and successor.entry.node.list == queue.collectives else NULL
    insert_node(queue.collectives, request.entry.node, incref(request), next_node)
    if not successor and queue.calling_thread != thread_id:
        queue.calling_thread, queue.calling_thread_start_index = thread_id, queue.call_index


@kernel
def resume_steps(queue: QueueStruct, request: RequestStruct) -> StatusCode:
    """Resume the request's generator. Return PROGRESSED if it yields a collective, DONE if it ends, or RAISED."""
    result: WordArray[PyObject] = allocate_stack_words()
    generator_status = PyIter_Send(request.steps, request.value or get_none(), result)
    set_reference(get_address(request.value), NULL)
    if generator_status == PYGEN_NEXT:
        step = result[0]
        if get_size(step) == 2:  # (plan, objects)
            status = start_object_collective(request, PyTuple_GetItem(step, 0), PyTuple_GetItem(step, 1))
        else:  # (call, x, out), with the counts multiplied by 1
            status = set_call(request, PyTuple_GetItem(step, 0), PyTuple_GetItem(step, 1), PyTuple_GetItem(step, 2), 1)
        decref(step)
        return RAISED if status == RAISED else PROGRESSED
    if generator_status == PYGEN_RETURN:
        set_reference(get_address(request.value), result[0])
        mark_completed(request, SUCCEEDED)
        return DONE
    error = PyErr_GetRaisedException()
    status = discard_result(handle_step_error(queue, request, error))
    decref(error)
    if status == RAISED:
        return RAISED
    mark_completed(request, ERRORED)
    return DONE


@kernel
def stage_strided_buffers(queue: QueueStruct, request: RequestStruct) -> StatusCode:
    """Allocate contiguous memory for each buffer of `request` that is not contiguous, and pack its input.

    On one host, an in-place array is packed one chunk at a time, so that one rank packs while the others unpack.
    """
    plan, x, out = get_plan(request.plan), request.input_buffer, request.output_buffer
    if unlikely(needs_packing(out)):
        request.staging_buffer = allocate_packed(out)
        if not request.staging_buffer:
            return RAISED
        if x == out and plan.is_in_place and not queue.backend_progress and is_array(x):
            request.strided_view = create_strided_view(cast(PyArrayObject, x))
            return OK if request.strided_view else RAISED
        if x == out:
            return copy_packed(x, request.staging_buffer, PACK) if plan.reads_input else OK
    if likely(not needs_packing(x)):
        return OK
    request.packed_input = pack_buffer(x)
    return OK if request.packed_input else RAISED


@kernel
def launch_collective(queue: QueueStruct, request: RequestStruct) -> StatusCode:
    """Start the current collective of `request`, on contiguous buffers that do not overlap.

    The input is not read earlier, because a preceding collective may write it.
    """
    if stage_strided_buffers(queue, request) == RAISED:
        return RAISED
    plan, counts = get_plan(request.plan), cast(WordArray[int], get_bytes_data(request.counts))
    out = request.staging_buffer or request.output_buffer
    x = out if request.input_buffer == request.output_buffer else (request.packed_input or request.input_buffer)
    has_address_list = assign_blocks(plan, counts, queue.blocks, x, out)
    if has_address_list == RAISED:
        return RAISED
    is_one_buffer = x == out and plan.is_in_place
    if not is_one_buffer and unlikely(has_overlap(plan, queue.blocks, has_address_list != 0)):
        request.packed_input = x = copy_input(plan, queue.blocks)
        if not x:
            return RAISED
        assign_blocks(plan, counts, queue.blocks, x, out)
    request.is_started = True
    request.call_count += 1
    queue.call_index += 1
    if unlikely(request.created_ns) and request.call_count == 1:  # only the profiler sets `created_ns`
        request.call_index, request.ready_ns = queue.call_index, read_clock()
    queue.process.call_counter[0] += queue.call_index != 0  # call 0 initializes the group
    if unlikely(queue.process.input_recorder):
        if record_collective(request, x) == RAISED:
            return RAISED
        if has_group_failed(queue.local_backend):
            return FAILED
    if unlikely(queue.backend_progress):
        return discard_result(call_two_arguments(queue.backend_start, request.plan, request.counts))
    begin_collective(queue.local_backend, request.plan, request.counts, request.strided_view)
    return OK


@kernel
def progress_backend(queue: QueueStruct, busy_wait_ns: Nanoseconds) -> StatusCode:
    if likely(not queue.backend_progress):
        return progress_collective(queue.local_backend, busy_wait_ns)
    return StatusCode(consume_integer(PyObject_Vectorcall(queue.backend_progress, NULL, 0, NULL)))


@kernel
def progress_request(queue: QueueStruct, request: RequestStruct, busy_wait_ns: Nanoseconds) -> StatusCode:
    """Run the collectives of `request` until one blocks. Return BLOCKED, PROGRESSED, DONE, FAILED or RAISED."""
    status_if_blocked = BLOCKED
    while True:
        if not request.is_started:
            if unlikely(request.steps) and not request.object_stage:
                status = resume_steps(queue, request)
                if status != PROGRESSED:
                    return status
            if has_group_failed(queue.local_backend):
                return FAILED
            status = launch_collective(queue, request)
            if status != OK:
                return status
        status = progress_backend(queue, busy_wait_ns)
        request.progress_count += status != BLOCKED
        if status != DONE:
            return status_if_blocked if status == BLOCKED else status
        is_staged = request.staging_buffer != NULL and not request.strided_view and get_plan(request.plan).writes_output
        if unlikely(is_staged) and copy_packed(request.output_buffer, request.staging_buffer, UNPACK) == RAISED:
            return RAISED
        request.is_started = False
        status_if_blocked = PROGRESSED
        if unlikely(request.object_stage) and advance_object_collective(request) == RAISED:
            return RAISED
        if likely(not request.steps and not request.object_stage):
            mark_completed(request, SUCCEEDED)
            return DONE
        set_reference(get_address(request.packed_input), NULL)
        set_reference(get_address(request.staging_buffer), NULL)
        set_reference(get_address(request.strided_view), NULL)


@kernel
def abort_requests(queue: QueueStruct) -> StatusCode:
    """Complete every request of a failed group, after its backend has released their buffers."""
    if not queue.is_aborted:
        if discard_result(abort_backend(queue)) == RAISED:
            return RAISED
        queue.is_aborted = True
    abort_messages(queue)
    while queue.collectives.first:
        mark_completed(cast(RequestStruct, get_first_owner(queue.collectives)), GROUP_FAILED)
    return BLOCKED


@kernel
def is_running_locally(queue: QueueStruct, request: RequestStruct) -> bool:
    """Return whether `request`, which may be NULL, has launched a collective that involves only this host."""
    return request != NULL and request.is_started and not queue.backend_progress


@kernel
def progress_queue(queue: QueueStruct, busy_wait_ns: Nanoseconds) -> StatusCode:
    """Progress the first request, or abort every request if the group has failed.

    Each round of a collective spins up to `busy_wait_ns` for its peers. Return BLOCKED, PROGRESSED or RAISED.
    """
    request = cast(RequestStruct, get_first_owner(queue.collectives))
    has_failed = has_group_failed(queue.local_backend)
    if not has_failed and (not request or request.kind == ORDERING_BARRIER):
        return BLOCKED
    if unlikely(queue.owner_thread):
        queue.is_contended = True
        if has_failed:
            abort_messages(queue)
        return BLOCKED
    queue.owner_thread = PyThread_get_thread_ident()
    # A peer may complete a call and then fail the group, before this rank has read that call's last round.
    can_progress = likely(not has_failed) or (is_running_locally(queue, request) and not queue.is_closed)
    status = progress_request(queue, request, busy_wait_ns) if can_progress else FAILED
    if unlikely(status == FAILED or (has_failed and status != RAISED)):
        status = abort_requests(queue)
    elif unlikely(status == RAISED):
        interrupt_group(queue.local_backend)
    queue.owner_thread = 0
    update_waiter_state(queue)
    if unlikely(queue.is_contended):
        queue.is_contended = False
        notify_without_fence(queue.process.events_address)
    return PROGRESSED if status == DONE else status
