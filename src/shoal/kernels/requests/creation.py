"""Creating requests from a plan (a validated call), with the GIL. `create_*` returns a new reference, or NULL."""

from typing import cast

from shoal.kernels.calls.call_site import record_call_site
from shoal.kernels.calls.current_call import set_buffers
from shoal.kernels.calls.input_recording import record_message
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.collectives.slots import has_group_failed
from shoal.kernels.cpython.cpython_api import (
    PyErr_Clear,
    PyErr_Occurred,
    PyLong_AsLong,
    PyObject_Size,
    convert_none_to_null,
    decref,
    discard_result,
    get_buffer_address,
    get_none,
    incref,
    is_array,
)
from shoal.kernels.layout import (
    ANY_SOURCE,
    ANY_TAG,
    INFERRED,
    NULL,
    OK,
    RAISED,
    RECV,
    Operand,
    PyArrayObject,
    PyObject,
    QueueStruct,
    RequestStruct,
    StatusCode,
)
from shoal.kernels.messaging.routing import open_outgoing_channel
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.strides import count_array_bytes, create_strided_view, is_strided
from shoal.kernels.toolchain.declarations import external, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import unlikely
from shoal.kernels.upcalls import QueueUpcalls, bind_upcall

check_usable = bind_upcall(QueueUpcalls.check_usable)
raise_invalid_envelope = bind_upcall(QueueUpcalls.raise_invalid_envelope)


@external
def PyType_GenericAlloc(cls: PyObject, item_count: int) -> PyObject: ...


@inline_kernel
def create_request(queue: QueueStruct, is_async: bool) -> RequestStruct:
    """Return an empty request, of `queue.request_type` if `is_async`. A blocking call reuses `queue.cached_request`."""
    if unlikely(queue.is_closed):
        decref(check_usable(queue))  # raises
        return NULL
    process, request = queue.process, queue.cached_request
    if request and not is_async:
        queue.cached_request = NULL
    else:
        request = cast(RequestStruct, PyType_GenericAlloc(queue.request_type if is_async else process.request_type, 0))
        if not request:
            return NULL
    request.comm = incref(queue)
    if unlikely(process.request_recorder or process.input_recorder):
        if process.request_recorder:  # the profiler
            request.created_ns = read_clock()
        if record_call_site(process, request) == RAISED:
            decref(request)
            return NULL
    return request


@inline_kernel
def create_collective(
    queue: QueueStruct, plan: PyObject, counts: PyObject, source: Operand, target: Operand, is_async: bool
) -> RequestStruct:
    """Return a request for a collective from `source` to `target`. Steals `counts`, the send and receive counts."""
    request = create_request(queue, is_async)
    if not request:
        decref(counts)
        return NULL
    request.plan, request.counts = incref(plan), counts
    request.keepalive, request.output_keepalive = incref(source.owner), incref(target.owner)
    set_buffers(request, source.buffer, target.buffer)
    return request


@kernel
def set_envelope(request: RequestStruct, peer: PyObject, tag: PyObject) -> StatusCode:
    """Validate and store the peer and the tag of a message. In a receive, either may be None for a wildcard."""
    has_peer, has_tag = peer != get_none(), tag != get_none()
    request.peer = PyLong_AsLong(peer) if has_peer else ANY_SOURCE  # an error gives -1, which is out of range
    is_valid = 0 <= request.peer < request.comm.size if has_peer else request.kind >= RECV
    if is_valid and has_tag:
        request.tag = PyLong_AsLong(tag)
        is_valid = request.tag != ANY_TAG and (request.tag != -1 or not PyErr_Occurred())
    elif is_valid:
        request.tag, is_valid = ANY_TAG, request.kind >= RECV
    if not is_valid:
        PyErr_Clear()
        return discard_result(raise_invalid_envelope(request.comm, request.plan, peer, tag))
    if has_peer:
        request.channel = request.comm.channels[request.peer]
    return OK if request.kind >= RECV else open_outgoing_channel(request.comm.process, request.channel)


@kernel
def set_message_buffer(request: RequestStruct, operand: Operand) -> StatusCode:
    """Store the buffer of a message, and its address and size. An INFERRED element count means the entire buffer."""
    buffer, size_bytes = convert_none_to_null(operand.buffer), 0
    if operand.element_count != INFERRED:
        size_bytes = operand.element_count * get_plan(request.plan).itemsize
    elif buffer:
        size_bytes = count_array_bytes(cast(PyArrayObject, buffer)) if is_array(buffer) else PyObject_Size(buffer)
    if size_bytes < 0:
        return RAISED
    request.input_buffer, request.keepalive = incref(buffer), incref(operand.owner)
    request.nbytes = request.capacity_bytes = size_bytes
    if unlikely(is_strided(buffer)):
        request.strided_view = create_strided_view(cast(PyArrayObject, buffer))
        return OK if request.strided_view else RAISED
    request.buffer_address = get_buffer_address(buffer)
    return RAISED if request.buffer_address == RAISED else OK


@kernel
def create_message(
    queue: QueueStruct, plan: PyObject, operand: Operand, peer: PyObject, tag: PyObject, is_async: bool
) -> RequestStruct:
    """Return a request for a send, a receive or a probe. The caller must `submit` it before any Python code runs."""
    request = create_request(queue, is_async)
    if not request:
        return NULL
    request.plan, request.kind = incref(plan), get_plan(plan).kind
    status = RAISED if set_envelope(request, peer, tag) == RAISED else set_message_buffer(request, operand)
    if status != RAISED and unlikely(queue.process.input_recorder) and request.kind < RECV:
        status = record_message(request)
    if status != RAISED and unlikely(queue.is_closed or has_group_failed(queue.local_backend)):
        status = discard_result(check_usable(queue))
    if status == RAISED:
        decref(request)
        return NULL
    return request
