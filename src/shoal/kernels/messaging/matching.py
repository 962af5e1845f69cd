"""Matching messages with receives, the oldest first. Every kernel needs the GIL, and none runs Python or blocks.

An envelope is a message's header, and a channel is the connection to one peer. A key is (context, source, tag), where
the context identifies the group. A receive is in the `posted` table under its own key, wildcards included, so a message
looks up the four keys that match it. A message that arrives first is in the `unexpected` table under all four keys, so
a receive looks up one. Both searches take constant time.
"""

import ctypes
from typing import cast

from shoal.kernels.calls.completion import mark_completed
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    decref,
    get_bytes_data,
    get_dict_item,
    get_size,
)
from shoal.kernels.layout import (
    ANY_SOURCE,
    ANY_TAG,
    EAGER,
    ENVELOPE_BYTES,
    MATCH_PATTERN_COUNT,
    MESSAGE_MISMATCH,
    MPROBE,
    NO_MEMORY,
    NULL,
    PROBE,
    RECV,
    SUCCEEDED,
    Address,
    Channel,
    HashEntry,
    LinkedList,
    MessageEnvelope,
    ProcessStruct,
    PyObject,
    RequestStruct,
    UnexpectedMessage,
    WordArray,
)
from shoal.kernels.messaging.rings import count_payload_bytes, get_envelope_end, get_envelope_kind, get_sender
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.copying import copy_from_peer
from shoal.kernels.primitives.lists import find_entry_owner, insert_entry, insert_node, remove_entry
from shoal.kernels.primitives.strides import UNPACK, copy_view_range
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import copy_fixed, unlikely

ANY_SOURCE_BIT, ANY_TAG_BIT = 1, 2  # of a `pattern`, which selects one of the four keys of a message
UNEXPECTED_HEADER_BYTES = ctypes.sizeof(UnexpectedMessage)
UNEXPECTED_OVERHEAD_BYTES = 256  # per unexpected message, for its Python object header and hash buckets


@kernel
def has_wildcard(entry: HashEntry) -> bool:
    return entry.source == ANY_SOURCE or entry.tag == ANY_TAG


@kernel
def add_posted_request(process: ProcessStruct, request: RequestStruct, context: int, source: int, tag: int) -> None:
    """Add `request` to `process.posted`, the table of requests that wait for an envelope."""
    insert_entry(process.posted, request.entry, request, context, source, tag)
    process.wildcard_count += has_wildcard(request.entry)
    address = (
        get_address(request.channel.posted_request_count) if request.channel else get_address(process.any_source_count)
    )
    request.posted_counter = cast(WordArray[int], address)
    request.posted_counter[0] += 1


@kernel
def remove_posted_request(process: ProcessStruct, request: RequestStruct) -> None:
    """Undo `add_posted_request`, if `request` is in `process.posted`."""
    if request.posted_counter:
        remove_entry(process.posted, request.entry)
        process.wildcard_count -= has_wildcard(request.entry)
        request.posted_counter[0] -= 1
        request.posted_counter = NULL


@kernel
def enqueue_on_channel(process: ProcessStruct, request: RequestStruct, requests: LinkedList) -> None:
    """Append `request` to `requests`, a list of `request.channel`, and add that channel to `busy_channels`."""
    channel = request.channel
    insert_node(requests, request.entry.node, request, NULL)
    if not channel.busy_node.list:
        insert_node(process.busy_channels, channel.busy_node, channel, NULL)


@kernel
def find_oldest_receive(process: ProcessStruct, envelope: MessageEnvelope) -> RequestStruct:
    """Return the posted receive or probe that `envelope` matches, borrowed, or NULL."""
    oldest: RequestStruct = NULL
    for pattern in range(MATCH_PATTERN_COUNT if process.wildcard_count else 1):
        source = ANY_SOURCE if pattern & ANY_SOURCE_BIT else get_sender(envelope)
        tag = ANY_TAG if pattern & ANY_TAG_BIT else envelope.tag
        request = cast(RequestStruct, find_entry_owner(process.posted, envelope.context, source, tag))
        if request and (not oldest or request.post_index < oldest.post_index):
            oldest = request
    return oldest


@kernel
def record_match(process: ProcessStruct, request: RequestStruct, channel: Channel, envelope: MessageEnvelope) -> None:
    """Copy the properties of a message to the receive or probe that has matched it."""
    remove_posted_request(process, request)
    request.is_started = True
    request.channel, request.peer, request.tag = channel, get_sender(envelope), envelope.tag
    request.nbytes, request.dtype_code = envelope.size_bytes, envelope.dtype_code
    if unlikely(request.created_ns):  # set only when profiling
        request.ready_ns = read_clock()


@kernel
def prepare_receive(
    process: ProcessStruct, receive: RequestStruct, channel: Channel, envelope: MessageEnvelope
) -> bool:
    """Match `receive`, and allocate its buffer if it has none. Return False if that completes it with an error."""
    record_match(process, receive, channel, envelope)
    # `input_buffer` is the receive buffer, or NULL. A RECV needs an exact size, and a RECV_UP_TO does not.
    has_wrong_size = receive.input_buffer != NULL and receive.nbytes != receive.capacity_bytes
    if receive.kind == RECV and (has_wrong_size or receive.dtype_code != get_plan(receive.plan).dtype_code):
        mark_completed(receive, MESSAGE_MISMATCH)
        return False
    if not receive.input_buffer:
        receive.payload = PyBytes_FromStringAndSize(NULL, receive.nbytes)
        if not receive.payload:
            PyErr_Clear()
            mark_completed(receive, NO_MEMORY)
            return False
        receive.buffer_address, receive.capacity_bytes = get_bytes_data(receive.payload), receive.nbytes
    receive.transfer_bytes = min(receive.nbytes, receive.capacity_bytes)
    return True


@kernel
def deliver_message(
    process: ProcessStruct, receive: RequestStruct, channel: Channel, envelope: MessageEnvelope, payload: Address
) -> None:
    """Copy an eager message into `receive`, or queue the reply to a REQUEST_TO_SEND."""
    if not prepare_receive(process, receive, channel, envelope):
        return
    if get_envelope_kind(envelope) != EAGER:
        receive.transfer_id = cast(WordArray[int], payload)[0]
        enqueue_on_channel(process, receive, channel.outbox)
        return
    if receive.strided_view:
        copy_view_range(receive.strided_view, 0, payload, receive.transfer_bytes, UNPACK)
    else:
        copy_from_peer(receive.buffer_address, payload, receive.transfer_bytes)
    mark_completed(receive, SUCCEEDED)


@kernel
def deliver_stored_message(process: ProcessStruct, receive: RequestStruct, owner: PyObject) -> None:
    """Call `deliver_message` for the UnexpectedMessage in the bytes object `owner`."""
    message = cast(UnexpectedMessage, get_bytes_data(owner))
    deliver_message(process, receive, message.channel, message.envelope, get_envelope_end(message.envelope))


@kernel
def remove_unexpected_message(process: ProcessStruct, message: UnexpectedMessage) -> PyObject:
    """Remove `message` from the unexpected table. Return a new reference to the bytes object that holds it."""
    for pattern in range(MATCH_PATTERN_COUNT):
        remove_entry(process.unexpected, message.entries[pattern])
    process.unexpected_bytes -= get_size(message.owner) + UNEXPECTED_OVERHEAD_BYTES
    return message.owner


@kernel
def match_unexpected_message(process: ProcessStruct, request: RequestStruct, message: UnexpectedMessage) -> None:
    if request.kind == PROBE or request.kind == MPROBE:
        record_match(process, request, message.channel, message.envelope)
        if request.kind == MPROBE:
            request.matched_message = remove_unexpected_message(process, message)
        mark_completed(request, SUCCEEDED)
    else:
        owner = remove_unexpected_message(process, message)
        deliver_stored_message(process, request, owner)
        decref(owner)


@kernel
def get_message_context(request: RequestStruct) -> int:
    """Return the context of the request's group, which is even, plus 1 for one of shoal's internal messages."""
    return request.comm.context + get_plan(request.plan).is_internal


@kernel
def find_unexpected_message(process: ProcessStruct, request: RequestStruct, tag: int) -> UnexpectedMessage:
    """Return the oldest unexpected message with `tag` from the source of the receive or probe `request`, or NULL."""
    context = get_message_context(request)
    return cast(UnexpectedMessage, find_entry_owner(process.unexpected, context, request.peer, tag))


@kernel
def post_receive(process: ProcessStruct, request: RequestStruct) -> None:
    """Match a receive or a probe with the oldest unexpected message, or else add it to the posted table."""
    message = find_unexpected_message(process, request, request.tag)
    if message:
        match_unexpected_message(process, request, message)
    else:
        add_posted_request(process, request, get_message_context(request), request.peer, request.tag)


@kernel
def store_unexpected_message(
    process: ProcessStruct, channel: Channel, envelope: MessageEnvelope, payload: Address
) -> UnexpectedMessage:
    """Copy a message into the unexpected table. Return the copy, or NULL with no exception if out of memory."""
    payload_bytes = count_payload_bytes(envelope)
    owner = PyBytes_FromStringAndSize(NULL, UNEXPECTED_HEADER_BYTES + payload_bytes)
    if not owner:
        PyErr_Clear()
        return NULL
    message = cast(UnexpectedMessage, get_bytes_data(owner))
    message.owner, message.channel = owner, channel
    copy_fixed(cast(Address, message.envelope), cast(Address, envelope), ENVELOPE_BYTES)
    copy_from_peer(get_envelope_end(message.envelope), payload, payload_bytes)
    for pattern in range(MATCH_PATTERN_COUNT):
        source = ANY_SOURCE if pattern & ANY_SOURCE_BIT else get_sender(envelope)
        tag = ANY_TAG if pattern & ANY_TAG_BIT else envelope.tag
        insert_entry(process.unexpected, message.entries[pattern], message, envelope.context, source, tag)
    process.unexpected_bytes += get_size(owner) + UNEXPECTED_OVERHEAD_BYTES
    return message


@kernel
def accept_message(
    process: ProcessStruct, channel: Channel, envelope: MessageEnvelope, payload: Address, request: RequestStruct
) -> bool:
    """Handle an EAGER or REQUEST_TO_SEND `envelope`, and its matching `request`, which is NULL if there is none.

    Return False if the message cannot be stored yet, and so must stay in `channel`.
    """
    while unlikely(request and request.kind == PROBE):
        record_match(process, request, channel, envelope)
        mark_completed(request, SUCCEEDED)
        request = find_oldest_receive(process, envelope)
    if request and request.kind != MPROBE:
        deliver_message(process, request, channel, envelope, payload)
        return True
    if not get_dict_item(process.groups, envelope.context & ~1):  # the lowest bit marks an internal message
        return True  # its group is closed on this rank
    if not request and process.unexpected_bytes >= process.max_unexpected_bytes:
        return False
    message = store_unexpected_message(process, channel, envelope, payload)
    if message and request:
        match_unexpected_message(process, request, message)
    return message != NULL


@kernel
def discard_unexpected_messages(process: ProcessStruct, context: int) -> None:
    while True:
        message = cast(UnexpectedMessage, find_entry_owner(process.unexpected, context, ANY_SOURCE, ANY_TAG))
        if not message:
            return
        decref(remove_unexpected_message(process, message))
