"""Completing requests. The kernels (compiled code) own a reference to a request until it is finalized.

`mark_completed` runs no Python code, so it is safe in the middle of any update. `finalize_requests` runs later, with no
lock held: it calls the request's hooks, publishes its status and releases its buffers. Both need the GIL.
"""

from typing import cast

from shoal.kernels.calls.input_recording import record_message
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.collectives.slots import interrupt_group
from shoal.kernels.cpython.cpython_api import (
    PyErr_GetRaisedException,
    PyLong_FromLong,
    call_one_argument,
    decref,
    discard_result,
    incref,
    is_exception_instance,
    make_field_clearer,
    raise_exception,
    set_reference,
)
from shoal.kernels.layout import (
    BLOCKED,
    ERRORED,
    GROUP_FAILED,
    MESSAGE_MISMATCH,
    NULL,
    OK,
    PROGRESSED,
    RAISED,
    RECV,
    SEND,
    SUCCEEDED,
    ProcessStruct,
    RequestStruct,
    StatusCode,
    get_offset,
)
from shoal.kernels.primitives.events import notify_without_fence
from shoal.kernels.primitives.lists import get_first_owner, insert_node, remove_node
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import likely, unlikely
from shoal.kernels.upcalls import QueueUpcalls, RequestUpcalls, bind_upcall

BUFFER_FIELDS = ("input_buffer", "output_buffer", "packed_input", "staging_buffer", "strided_view")
RELEASED_FIELDS = (*BUFFER_FIELDS, "keepalive", "output_keepalive", "steps", "finish_hook")
release_buffers = make_field_clearer([get_offset(RequestStruct, name) for name in RELEASED_FIELDS])
reject_message = bind_upcall(QueueUpcalls.reject_message)
run_completion_hooks = bind_upcall(RequestUpcalls.run_completion_hooks)


@kernel
def mark_completed(request: RequestStruct, status: int) -> None:
    """Move `request` from its queue to the list of requests to finalize with `status`."""
    process = request.comm.process
    request.pending_status = status
    remove_node(request.entry.node)
    remove_node(request.message_node)
    insert_node(process.completed_requests, request.entry.node, request, NULL)
    if request.kind >= SEND:  # any point-to-point request
        process.pending_message_count -= 1


@kernel
def resolve_result(request: RequestStruct) -> StatusCode:
    """Set the final `pending_status` and the `value` of `request`. On success, call its `finish_hook`."""
    if unlikely(request.pending_status >= MESSAGE_MISMATCH):  # or NO_MEMORY
        status = discard_result(reject_message(request.comm, request))
        request.pending_status = GROUP_FAILED
        return status
    if unlikely(request.pending_status != SUCCEEDED):
        return OK
    if request.kind >= RECV:  # a receive or a probe
        if unlikely(request.comm.process.input_recorder) and record_message(request) == RAISED:
            return RAISED
        value = incref(request.payload) if get_plan(request.plan).returns_value else PyLong_FromLong(request.peer)
        set_reference(get_address(request.value), value)
    if unlikely(request.finish_hook) and discard_result(call_one_argument(request.finish_hook, request)) == RAISED:
        request.pending_status = ERRORED
        set_reference(get_address(request.exception), PyErr_GetRaisedException())
        if not is_exception_instance(request.exception):  # such as KeyboardInterrupt, which this thread must raise
            raise_exception(request.exception)
            return RAISED
    return OK


@kernel
def profile_request(process: ProcessStruct, request: RequestStruct) -> StatusCode:
    """Add `request` to the job's profile, if there is one."""
    if likely(not process.request_recorder) or not request.created_ns:
        return OK
    recorder = incref(process.request_recorder)
    status = discard_result(call_one_argument(recorder, request))
    decref(recorder)
    return status


@kernel
def finalize_request(process: ProcessStruct, request: RequestStruct) -> StatusCode:
    """Publish the status of a completed request, and release the kernels' reference to it."""
    remove_node(request.entry.node)
    error = NULL
    if resolve_result(request) == RAISED or profile_request(process, request) == RAISED:
        error = PyErr_GetRaisedException()
    request.status = request.pending_status
    notify_without_fence(process.events_address)
    if unlikely(request.completion_hooks) and discard_result(run_completion_hooks(request)) == RAISED:
        decref(error)
        error = PyErr_GetRaisedException()
    if unlikely(error):  # a hook may not have run, so fail the group, or its other ranks might wait for this one
        interrupt_group(request.comm.local_backend)
    release_buffers(request)
    decref(request)
    if not error:
        return OK
    raise_exception(error)
    decref(error)
    return RAISED


@kernel
def finalize_requests(process: ProcessStruct) -> StatusCode:
    """Finalize every completed request. Return PROGRESSED, BLOCKED if no request had completed, or RAISED."""
    status = BLOCKED
    while process.completed_requests.first:
        if finalize_request(process, cast(RequestStruct, get_first_owner(process.completed_requests))) == RAISED:
            return RAISED
        status = PROGRESSED
    return status
