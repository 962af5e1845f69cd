"""The packet queues of a channel (the connection to one peer) whose peer is on another host.

A packet is a bytes object with an envelope (a header) and a payload. `kernels.network.driver_entries` moves packets
between these queues and the transport. The transport has no flow control, so the receiver returns credit for the bytes
that it consumes, and the sender stays within WINDOW_BYTES. Every kernel needs the GIL, and runs no Python.
"""

from typing import cast

from shoal.kernels.calls.completion import mark_completed
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    PyList_Append,
    PyList_GetItem,
    PyList_SetSlice,
    decref,
    get_bytes_data,
    get_size,
)
from shoal.kernels.layout import (
    CREDIT,
    ENVELOPE_BYTES,
    NO_MEMORY,
    NULL,
    OK,
    RAISED,
    Address,
    Channel,
    MessageEnvelope,
    PyObject,
    RequestStruct,
    StatusCode,
)
from shoal.kernels.messaging.rings import count_payload_bytes, get_envelope_end, get_envelope_kind
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.primitives.strides import PACK, copy_view_range
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, copy_fixed

WINDOW_BYTES, CREDIT_INTERVAL_BYTES = 4 << 20, 1 << 20
PACKET_OVERHEAD_BYTES = 4 << 10  # added to each packet's size in the window, for the transport's own memory


@kernel
def append_packet(channel: Channel, envelope: MessageEnvelope, strided_view: PyObject, source: Address) -> bool:
    """Queue a packet. `source` is an address, or an offset in a non-NULL `strided_view`. Return True on success."""
    payload_bytes = count_payload_bytes(envelope)
    packet = PyBytes_FromStringAndSize(NULL, ENVELOPE_BYTES + payload_bytes)
    if not packet or PyList_Append(channel.outgoing_packets, packet) == RAISED:
        PyErr_Clear()
        decref(packet)
        return False
    header = cast(MessageEnvelope, get_bytes_data(packet))
    copy_fixed(get_bytes_data(packet), cast(Address, envelope), ENVELOPE_BYTES)
    header.label |= channel.global_rank << 32  # the destination
    if strided_view:
        copy_view_range(strided_view, source, get_envelope_end(header), payload_bytes, PACK)
    else:
        copy_bytes(get_envelope_end(header), source, payload_bytes)
    decref(packet)
    return True


@kernel
def write_packet(channel: Channel, envelope: MessageEnvelope, strided_view: PyObject, source: Address) -> bool:
    """Queue a packet that counts against the window. Return False if the window is full or allocation fails."""
    if channel.unacknowledged_bytes >= WINDOW_BYTES or not append_packet(channel, envelope, strided_view, source):
        return False
    channel.unacknowledged_bytes += PACKET_OVERHEAD_BYTES + count_payload_bytes(envelope)
    channel.outgoing.envelope_count += 1
    return True


@kernel
def accept_packet(channel: Channel, packet: PyObject) -> StatusCode:
    """Queue a `packet` that has arrived, or for a CREDIT, reduce `unacknowledged_bytes`."""
    envelope = cast(MessageEnvelope, get_bytes_data(packet))
    if get_envelope_kind(envelope) != CREDIT:
        return StatusCode(PyList_Append(channel.incoming_packets, packet))
    channel.unacknowledged_bytes -= envelope.size_bytes
    return OK


@kernel
def peek_packet(channel: Channel) -> MessageEnvelope:
    """Return the envelope of the oldest incoming packet, or NULL."""
    if not get_size(channel.incoming_packets):
        return NULL
    return cast(MessageEnvelope, get_bytes_data(PyList_GetItem(channel.incoming_packets, 0)))


@kernel
def pop_packet(channel: Channel) -> None:
    """Free the packet that `peek_packet` found, and send a CREDIT after every CREDIT_INTERVAL_BYTES."""
    channel.consumed_bytes += PACKET_OVERHEAD_BYTES + count_payload_bytes(peek_packet(channel))
    channel.incoming.envelope_count += 1
    PyList_SetSlice(channel.incoming_packets, 0, 1, NULL)
    if channel.consumed_bytes >= CREDIT_INTERVAL_BYTES:
        credit = cast(MessageEnvelope, allocate_stack_words())
        credit.label, credit.context, credit.tag, credit.dtype_code = CREDIT, 0, 0, 0
        credit.size_bytes = channel.consumed_bytes
        if append_packet(channel, credit, NULL, NULL):
            channel.consumed_bytes = 0


@kernel
def queue_remote_transfer(request: RequestStruct) -> None:
    """Queue `request`, a large matched message, for a direct transfer between the send and receive buffers."""
    if PyList_Append(request.channel.outgoing_packets, request) == RAISED:
        PyErr_Clear()
        mark_completed(request, NO_MEMORY)
