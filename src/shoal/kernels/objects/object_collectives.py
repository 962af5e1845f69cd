"""The calls of a collective of serialized objects, whose sizes only their senders know. Every kernel needs the GIL.

A serialized object is a header, or a list of a header and buffers: see `comm.serialization`. Its segments are the
header and then each buffer. The first call transfers a frame from each sender: a fixed-size block that holds the
header if it fits. A second call transfers any longer headers, and each further call transfers one buffer per object.

`request.outgoing_objects` lists an object for each rank, one for all ranks, or none. `request.value` becomes the list
of each sender's object, which is empty on a rank that gets no result. A plan is a cached, validated call, and its
counts, in `request.counts`, are the bytes to send to each rank and then the bytes to receive from each.
"""

import ctypes
from typing import cast

from shoal.kernels.calls.current_call import set_buffers
from shoal.kernels.calls.operands import has_block_for
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyList_GetItem,
    PyList_New,
    PyList_SetItem,
    PyLong_FromLong,
    PyObject_Size,
    decref,
    discard_result,
    get_buffer_address,
    get_bytes_data,
    get_size,
    has_type_flag,
    incref,
    set_reference,
)
from shoal.kernels.layout import (
    FROM_ROOT,
    NULL,
    OK,
    RAISED,
    WORD_BYTES,
    Address,
    ObjectFrame,
    PlanStruct,
    PyObject,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.objects.buffer_tables import allocate_buffers
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import fill_zeros

FRAME_STAGE, HEADER_STAGE = 1, 2  # values of `RequestStruct.object_stage`. Each later stage transfers a buffer.
FRAME_FIELDS_BYTES = ctypes.sizeof(ObjectFrame)


@kernel
def get_segment(objects: PyObject, object_index: int, segment_index: int) -> PyObject:
    """Return a borrowed reference to a segment of an item of the list `objects`, or NULL if it has no such segment."""
    serialized = PyList_GetItem(objects, object_index)
    if has_type_flag(serialized, LIST_SUBCLASS):
        return PyList_GetItem(serialized, segment_index) if segment_index < get_size(serialized) else NULL
    return NULL if segment_index else serialized


@kernel
def has_long_header(plan: PlanStruct, objects: PyObject) -> bool:
    for index in range(get_size(objects)):
        if get_size(get_segment(objects, index, 0)) > plan.frame_bytes - FRAME_FIELDS_BYTES:
            return True
    return False


@kernel
def get_frame(plan: PlanStruct, frames: PyObject, index: int) -> ObjectFrame:
    return cast(ObjectFrame, get_bytes_data(frames) + index * plan.frame_bytes)


@kernel
def create_frames(plan: PlanStruct, objects: PyObject) -> PyObject:
    """Return a new reference to a bytes object with a frame for each of `objects`."""
    object_count, is_header_long = get_size(objects), has_long_header(plan, objects)
    frames = PyBytes_FromStringAndSize(NULL, object_count * plan.frame_bytes)
    if not frames:
        return NULL
    fill_zeros(get_bytes_data(frames), get_size(frames))  # so that no stale memory is sent to another host
    buffer_count = 0  # becomes the maximum over all objects
    for index in range(object_count):
        while get_segment(objects, index, buffer_count + 1):
            buffer_count += 1
    for index in range(object_count):
        frame, header = get_frame(plan, frames, index), get_segment(objects, index, 0)
        frame.header_bytes, frame.has_long_header, frame.buffer_count = get_size(header), is_header_long, buffer_count
        if not is_header_long:
            copy_bytes(cast(Address, frame) + FRAME_FIELDS_BYTES, get_bytes_data(header), get_size(header))
    return frames


@kernel
def set_next_plan(request: RequestStruct, plan: PyObject) -> WordArray[int]:
    """Make `plan` the next call of `request`. Return its uninitialized counts, or NULL."""
    set_reference(get_address(request.plan), incref(plan))
    set_reference(get_address(request.counts), PyBytes_FromStringAndSize(NULL, 2 * get_plan(plan).size * WORD_BYTES))
    return cast(WordArray[int], get_bytes_data(request.counts)) if request.counts else NULL


@kernel
def start_object_collective(request: RequestStruct, plan_object: PyObject, objects: PyObject) -> StatusCode:
    """Make the exchange of the frames of `objects` the current call of `request`."""
    set_reference(get_address(request.object_plan), incref(plan_object))
    set_reference(get_address(request.outgoing_objects), incref(objects))
    request.object_stage = FRAME_STAGE
    plan, counts = get_plan(plan_object), set_next_plan(request, plan_object)
    if not counts:
        return RAISED
    for rank in range(plan.size):
        counts[rank] = plan.frame_bytes if has_block_for(plan, plan.rank, rank) else 0
        counts[plan.size + rank] = plan.frame_bytes if has_block_for(plan, rank, plan.rank) else 0
    sender_count = 1 if plan.pattern == FROM_ROOT else plan.size
    sent_frames = create_frames(plan, objects)
    received_frames = PyBytes_FromStringAndSize(NULL, sender_count * plan.frame_bytes) if sent_frames else NULL
    if received_frames:
        set_buffers(request, sent_frames, received_frames)
    decref(sent_frames)
    return discard_result(received_frames)


@kernel
def create_received_header(request: RequestStruct, plan: PlanStruct, frame: ObjectFrame) -> PyObject:
    """Return a new reference to the header of `frame`, which is uninitialized if it has yet to be transferred."""
    if plan.is_in_place and plan.reads_input:  # the root of a broadcast needs no copy of its immutable header
        return incref(get_segment(request.outgoing_objects, 0, 0))
    data = NULL if frame.has_long_header else cast(Address, frame) + FRAME_FIELDS_BYTES
    return PyBytes_FromStringAndSize(data, frame.header_bytes)


@kernel
def read_frames(request: RequestStruct) -> StatusCode:
    """Set `request.value` to the list of headers, of which long ones are uninitialized.

    If every header was in its frame, set `request.object_stage` as if HEADER_STAGE had just finished.
    """
    plan, frames = get_plan(request.object_plan), request.output_buffer
    sender_count = get_size(frames) // plan.frame_bytes
    headers = PyList_New(sender_count if plan.returns_value else 0)
    set_reference(get_address(request.value), headers)
    if not headers:
        return RAISED
    request.object_stage, request.object_buffer_count = HEADER_STAGE, 0
    for sender_index in range(sender_count):
        frame = get_frame(plan, frames, sender_index)
        request.object_buffer_count = max(request.object_buffer_count, frame.buffer_count)
        if frame.has_long_header:
            request.object_stage = FRAME_STAGE
        if plan.returns_value:
            header = create_received_header(request, plan, frame)
            if not header:
                return RAISED
            PyList_SetItem(headers, sender_index, header)
    return OK


@kernel
def allocate_received_buffers(request: RequestStruct) -> StatusCode:
    """Replace each header in `request.value` with a serialized object whose buffers are uninitialized."""
    for index in range(get_size(request.value)):
        serialized = allocate_buffers(PyList_GetItem(request.value, index))
        if not serialized:
            return RAISED
        PyList_SetItem(request.value, index, serialized)
    return OK


@kernel
def set_segment_block(addresses: PyObject, counts: WordArray[int], rank: int, segment: PyObject) -> StatusCode:
    """Store the address and the size of `segment`, which may be NULL, at index `rank` of `addresses` and `counts`."""
    address = PyLong_FromLong(get_buffer_address(segment))
    counts[rank] = PyObject_Size(segment) if segment else 0
    return StatusCode(PyList_SetItem(addresses, rank, address)) if address else RAISED


@kernel
def set_segment_blocks(request: RequestStruct, segment_index: int, inputs: PyObject, outputs: PyObject) -> StatusCode:
    """Set the counts of `request`, and each rank's address in the lists `inputs` and `outputs`, for one segment."""
    frame_plan, plan, objects = get_plan(request.object_plan), get_plan(request.plan), request.outgoing_objects
    send_counts = cast(WordArray[int], get_bytes_data(request.counts))
    recv_counts = cast(WordArray[int], get_address(send_counts[plan.size]))
    is_sending = segment_index != 0 or has_long_header(frame_plan, objects) != 0
    sender_index = 0
    for rank in range(plan.size):
        send_segment, recv_segment = NULL, NULL
        if is_sending and has_block_for(plan, plan.rank, rank):
            send_segment = get_segment(objects, rank if plan.has_per_rank_input else 0, segment_index)
        if has_block_for(plan, rank, plan.rank):
            # In the call for the headers (segment 0), `request.output_buffer` still holds the received frames.
            if segment_index or get_frame(frame_plan, request.output_buffer, sender_index).has_long_header:
                recv_segment = get_segment(request.value, sender_index, segment_index)
            sender_index += 1
        if set_segment_block(inputs, send_counts, rank, send_segment) == RAISED:
            return RAISED
        if set_segment_block(outputs, recv_counts, rank, recv_segment) == RAISED:
            return RAISED
    is_shared_input = plan.reads_input and not plan.has_per_rank_input
    set_buffers(request, get_segment(objects, 0, segment_index) if is_shared_input else inputs, outputs)
    return OK


@kernel
def advance_object_collective(request: RequestStruct) -> StatusCode:
    """Set the next call of `request` after one has finished. After the last, set `request.object_stage` to 0."""
    if request.object_stage == FRAME_STAGE and read_frames(request) == RAISED:
        return RAISED
    if request.object_stage == HEADER_STAGE + request.object_buffer_count:
        request.object_stage = 0
        set_reference(get_address(request.outgoing_objects), NULL)
        return OK
    if request.object_stage == HEADER_STAGE and allocate_received_buffers(request) == RAISED:
        return RAISED
    request.object_stage += 1
    if not set_next_plan(request, get_plan(request.object_plan).payload_plan):
        return RAISED
    inputs = PyList_New(request.comm.size)
    outputs = PyList_New(request.comm.size) if inputs else NULL
    status = set_segment_blocks(request, request.object_stage - HEADER_STAGE, inputs, outputs) if outputs else RAISED
    decref(inputs)
    decref(outputs)
    return status
