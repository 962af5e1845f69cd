"""Sending and receiving envelopes (message headers) on channels (connections to peers). Every kernel needs the GIL.

A small message is sent eagerly, with its envelope. A large one takes a rendezvous: a REQUEST_TO_SEND, a CLEAR_TO_SEND
once a receive has matched it, and then the payload. So only small payloads are stored before a receive matches them.
Streaming a payload releases the GIL, so a thread locks the channels with `process.is_routing`, and runs no Python
meanwhile. A busy channel has queued requests. The request kinds from RECV up are the receives and the probes.
"""

from typing import cast

from shoal.kernels.calls.completion import mark_completed
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import discard_result
from shoal.kernels.layout import (
    BLOCKED,
    CHUNK,
    CLEAR_TO_SEND,
    EAGER,
    EAGER_LIMIT_BYTES,
    GROUP_FAILED,
    NULL,
    OK,
    PROBE,
    PROGRESSED,
    RAISED,
    RECV,
    REQUEST_TO_SEND,
    RING_ENVELOPE_COUNT,
    SEND,
    SUCCEEDED,
    Address,
    Channel,
    MessageEnvelope,
    ProcessStruct,
    PyObject,
    QueueStruct,
    RequestStruct,
    StatusCode,
)
from shoal.kernels.messaging.matching import (
    accept_message,
    add_posted_request,
    discard_unexpected_messages,
    enqueue_on_channel,
    find_oldest_receive,
    get_message_context,
    prepare_receive,
    remove_posted_request,
)
from shoal.kernels.messaging.packets import peek_packet, pop_packet, queue_remote_transfer, write_packet
from shoal.kernels.messaging.rings import (
    SENDER_SHIFT,
    begin_payload_read,
    convert_to_chunk,
    get_envelope_end,
    get_envelope_kind,
    get_written_bytes,
    peek_ring,
    pop_ring,
    write_to_ring,
)
from shoal.kernels.messaging.streaming import stream_messages
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.events import notify_without_fence
from shoal.kernels.primitives.lists import find_entry_owner, remove_node
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, load_acquire, unlikely
from shoal.kernels.upcalls import ProcessUpcalls, bind_upcall

# Contexts (group IDs) that no group has. The key of a rendezvous in `process.posted` is (context, channel, ID).
AWAITING_CLEAR_TO_SEND, AWAITING_CHUNKS = -1, -2
EARLY_TRANSFER_ID = 0  # of an eager message that is read while it is written. The ID of a rendezvous is positive
open_incoming_rings = bind_upcall(ProcessUpcalls.open_incoming_rings)
open_channel_for_sending = bind_upcall(ProcessUpcalls.open_outgoing_channel)


@kernel
def open_outgoing_channel(process: ProcessStruct, channel: Channel) -> StatusCode:
    if channel.is_open_for_sending:
        return OK
    return discard_result(open_channel_for_sending(process, channel))


@kernel
def write_envelope(channel: Channel, envelope: MessageEnvelope, strided_view: PyObject, source: Address) -> bool:
    """Write to the ring buffer (local peer) or packet queue (remote peer). Return False if full or not yet open."""
    if not channel.is_open_for_sending:
        return False
    if channel.outgoing_packets:
        return write_packet(channel, envelope, strided_view, source)
    return write_to_ring(channel.outgoing, envelope, strided_view, source)


@kernel
def start_payload_transfer(process: ProcessStruct, channel: Channel, request: RequestStruct) -> None:
    """Start to transfer the payload of a send or a receive whose CLEAR_TO_SEND has just arrived or been written."""
    if not request.transfer_bytes:
        mark_completed(request, SUCCEEDED)
    elif channel.outgoing_packets:
        queue_remote_transfer(request)
    elif request.kind >= RECV:
        add_posted_request(process, request, AWAITING_CHUNKS, cast(int, channel), request.transfer_id)
    else:
        enqueue_on_channel(process, request, channel.accepted_sends)


@kernel
def send_envelope(process: ProcessStruct, channel: Channel, request: RequestStruct) -> bool:
    """Write the envelope of `request`, and remove `request` from `channel.outbox`. Return False if it does not fit."""
    envelope = cast(MessageEnvelope, allocate_stack_words())
    if request.kind >= RECV:
        envelope.label, envelope.context, envelope.dtype_code = CLEAR_TO_SEND, 0, 0
        envelope.tag, envelope.size_bytes = request.transfer_id, request.transfer_bytes
        if not write_envelope(channel, envelope, NULL, NULL):
            return False
        remove_node(request.entry.node)
        start_payload_transfer(process, channel, request)
        return True
    is_eager = request.kind == SEND and request.nbytes <= EAGER_LIMIT_BYTES
    envelope.label = request.comm.rank << SENDER_SHIFT | (EAGER if is_eager else REQUEST_TO_SEND)
    envelope.context, envelope.tag = get_message_context(request), request.tag
    envelope.size_bytes, envelope.dtype_code = request.nbytes, get_plan(request.plan).dtype_code
    source = request.buffer_address if is_eager else get_address(request.transfer_id)
    if not write_envelope(channel, envelope, request.strided_view if is_eager else NULL, source):
        return False
    if is_eager:
        mark_completed(request, SUCCEEDED)
    else:
        remove_node(request.entry.node)
        add_posted_request(process, request, AWAITING_CLEAR_TO_SEND, cast(int, channel), request.transfer_id)
    return True


@kernel
def progress_busy_channels(process: ProcessStruct) -> bool:
    """Send until each busy channel is full, and complete finished transfers. Return whether anything progressed."""
    node, has_progressed = process.busy_channels.first, False
    while node:
        channel = cast(Channel, node.owner)
        while channel.outbox.first and send_envelope(process, channel, cast(RequestStruct, channel.outbox.first.owner)):
            has_progressed = True
        if unlikely(channel.accepted_sends.first) and stream_messages(process, channel, NULL):
            has_progressed = True
        while unlikely(channel.finished_transfers.first):
            mark_completed(cast(RequestStruct, channel.finished_transfers.first.owner), SUCCEEDED)
            has_progressed = True
        node = node.next
        if not channel.outbox.first and not channel.accepted_sends.first:
            remove_node(channel.busy_node)
    return has_progressed


@kernel
def find_transfer(process: ProcessStruct, reserved_context: int, channel: Channel, transfer_id: int) -> RequestStruct:
    return cast(RequestStruct, find_entry_owner(process.posted, reserved_context, cast(int, channel), transfer_id))


@kernel
def handle_clear_to_send(process: ProcessStruct, channel: Channel, envelope: MessageEnvelope) -> None:
    """Start the send that `envelope` replies to, with the size that the receiver accepts, unless it was aborted."""
    send = find_transfer(process, AWAITING_CLEAR_TO_SEND, channel, envelope.tag)
    if send:
        remove_posted_request(process, send)
        send.is_started, send.transfer_bytes = True, envelope.size_bytes
        if send.created_ns:  # set only when profiling
            send.ready_ns = read_clock()
        start_payload_transfer(process, channel, send)


@kernel
def start_early_receive(process: ProcessStruct, channel: Channel, envelope: MessageEnvelope) -> bool:
    """Match the eager message that is still being written to the ring of `channel`, so that it is read as a CHUNK.

    Return False if no receive matches. The message is then stored or probed only once it is complete.
    """
    receive = find_oldest_receive(process, envelope)
    if not receive or receive.kind >= PROBE:
        return False
    receive.transfer_id = EARLY_TRANSFER_ID
    if prepare_receive(process, receive, channel, envelope):
        start_payload_transfer(process, channel, receive)
    convert_to_chunk(envelope, EARLY_TRANSFER_ID)
    return True


@kernel
def receive_from_channel(process: ProcessStruct, channel: Channel, drains_channel: bool) -> bool:
    """Read envelopes from `channel`, and return whether there were any.

    Unless `drains_channel`, stop once no posted request awaits an envelope: an unread message applies backpressure
    to its sender, and is later copied only once.
    """
    is_remote = channel.incoming_packets != NULL
    has_progressed = has_matched = False
    for _ in range(RING_ENVELOPE_COUNT):
        if not (drains_channel or channel.posted_request_count or process.any_source_count):
            break
        envelope = peek_packet(channel) if is_remote else peek_ring(channel.incoming)
        if not envelope:
            break
        kind = get_envelope_kind(envelope)
        if unlikely(kind == CHUNK):
            receive = find_transfer(process, AWAITING_CHUNKS, channel, envelope.tag)
            if receive:  # otherwise it was aborted
                return stream_messages(process, channel, receive)
        elif unlikely(kind == CLEAR_TO_SEND):
            handle_clear_to_send(process, channel, envelope)
        elif kind == EAGER and not is_remote and get_written_bytes(envelope) < envelope.size_bytes:
            if not start_early_receive(process, channel, envelope):
                break
            has_progressed = True
            continue
        else:
            receive = find_oldest_receive(process, envelope)
            if has_matched and not receive and not drains_channel:
                break
            payload = get_envelope_end(envelope) if is_remote else begin_payload_read(channel.incoming)
            if not accept_message(process, channel, envelope, payload, receive):
                break
            has_matched |= receive != NULL
        if is_remote:
            pop_packet(channel)
        else:
            pop_ring(channel.incoming)
        has_progressed = True
    return has_progressed


@kernel
def open_needed_channels(process: ProcessStruct) -> StatusCode:
    """Map the ring buffers that peers have created, and open the first busy channel that is not open for sending."""
    has_new_rings = load_acquire(process.ring_counter_address) != process.known_ring_count
    if unlikely(has_new_rings) and discard_result(open_incoming_rings(process)) == RAISED:
        return RAISED
    node = process.busy_channels.first
    while node and cast(Channel, node.owner).is_open_for_sending:
        node = node.next
    return open_outgoing_channel(process, cast(Channel, node.owner)) if node else OK


@kernel
def progress_messages(process: ProcessStruct, drains_channels: bool) -> StatusCode:
    """Send and receive on every channel. Return BLOCKED, PROGRESSED or RAISED."""
    if open_needed_channels(process) == RAISED:
        return RAISED
    if process.is_routing:
        process.is_routing_contended = True
        return BLOCKED
    process.is_routing = True
    has_sent, has_received = progress_busy_channels(process), False
    channel_count = process.incoming_channel_count
    # A rank whose outgoing channels are full must drain its incoming ones, or two such ranks would deadlock.
    must_drain = drains_channels != 0 or process.busy_channels.first != NULL
    for index in range(process.first_channel_index, process.first_channel_index + channel_count):
        channel = process.incoming_channels[index - channel_count if index >= channel_count else index]
        if receive_from_channel(process, channel, must_drain):
            has_received = True
    if has_received:
        next_index = process.first_channel_index + 1  # rotate, so that no sender starves
        process.first_channel_index = next_index if next_index < channel_count else 0
        progress_busy_channels(process)
    process.is_routing = False
    if unlikely(process.is_routing_contended):
        process.is_routing_contended = False
        notify_without_fence(process.events_address)
    return PROGRESSED if has_sent or has_received else BLOCKED


@kernel
def abort_messages(queue: QueueStruct) -> None:
    """Complete the messages of a failed or closed group with GROUP_FAILED, except those whose buffers are in use.

    Call this again once another thread has finished streaming, or the backend has cancelled its transfers.
    """
    process, node = queue.process, queue.messages.first
    if process.is_routing:
        process.is_routing_contended = True
        return
    while node:
        request, node = cast(RequestStruct, node.owner), node.next
        if not request.channel or request.entry.node.list != request.channel.active_transfers:
            remove_posted_request(process, request)
            mark_completed(request, GROUP_FAILED)
    discard_unexpected_messages(process, queue.context)
    discard_unexpected_messages(process, queue.context + 1)  # the context of shoal's internal messages in the group
