"""A ring buffer of messages in shared memory, with one writer and one reader. No kernel blocks or needs the GIL.

A message is an envelope (a header) and a payload. A `RingCursor` is the writer's or the reader's private position. An
envelope's `label` packs its kind, its sender and its sequence number. A payload has at most half the ring's size.
"""

from typing import cast

from shoal.kernels.layout import (
    CACHE_LINE_BYTES,
    CHUNK,
    EAGER,
    ENVELOPE_BYTES,
    FIRST_KIND_WITHOUT_PAYLOAD,
    NULL,
    REQUEST_TO_SEND,
    RING_COPY_TABLE_OFFSET,
    RING_ENVELOPE_COUNT,
    RING_ENVELOPES_OFFSET,
    RING_PAYLOAD_BYTES,
    RING_PAYLOADS_OFFSET,
    WORD_BYTES,
    Address,
    MessageEnvelope,
    PayloadState,
    PyObject,
    RingCursor,
    RingTail,
)
from shoal.kernels.primitives.copying import copy_to_peer, may_stream_to_peer, measure_read
from shoal.kernels.primitives.events import notify_without_fence
from shoal.kernels.primitives.rounding import round_up
from shoal.kernels.primitives.strides import PACK, copy_view_range
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import load_acquire, store_release, unlikely

INLINE_PAYLOAD_BYTES = CACHE_LINE_BYTES - ENVELOPE_BYTES  # a payload up to this size shares its envelope's cache line
# A long EAGER payload (one sent without a rendezvous) is published in segments, so that the two ranks' copies overlap.
SEGMENTED_THRESHOLD_BYTES, SEGMENT_COUNT = 24 << 10, 4
KIND_MASK, SENDER_SHIFT, SEQUENCE_SHIFT = 0xFF, 8, 32  # of the fields of `MessageEnvelope.label`
LOW_32_BITS = 0xFFFFFFFF
TIMED, UNTIMED = True, False  # values of `can_time_copy`


@kernel
def get_envelope_kind(envelope: MessageEnvelope) -> int:
    return envelope.label & KIND_MASK


@kernel
def get_sender(envelope: MessageEnvelope) -> int:
    return (envelope.label & LOW_32_BITS) >> SENDER_SHIFT


@kernel
def get_envelope_end(envelope: MessageEnvelope) -> Address:
    return cast(Address, envelope) + ENVELOPE_BYTES


@kernel
def count_payload_bytes(envelope: MessageEnvelope) -> int:
    """Return the payload size of `envelope`. The payload of a REQUEST_TO_SEND is one word, the transfer ID."""
    kind = get_envelope_kind(envelope)
    if kind == REQUEST_TO_SEND:
        return WORD_BYTES
    return 0 if kind >= FIRST_KIND_WITHOUT_PAYLOAD else envelope.size_bytes


@kernel
def get_payload_state(envelope: MessageEnvelope) -> PayloadState:
    return cast(PayloadState, get_envelope_end(envelope))


@kernel
def get_written_bytes(envelope: MessageEnvelope) -> int:
    """Return how many payload bytes of `envelope`, which is in a ring, the writer has published."""
    payload_bytes = count_payload_bytes(envelope)
    if payload_bytes < SEGMENTED_THRESHOLD_BYTES:
        return payload_bytes
    return load_acquire(get_address(get_payload_state(envelope).written_bytes))


@kernel
def convert_to_chunk(envelope: MessageEnvelope, transfer_id: int) -> None:
    """Turn an unread EAGER `envelope` into the only CHUNK of a transfer. The writer never rereads its label or tag."""
    envelope.label, envelope.tag = envelope.label - EAGER + CHUNK, transfer_id


@kernel
def locate_next_envelope(cursor: RingCursor) -> MessageEnvelope:
    index = cursor.envelope_count & (RING_ENVELOPE_COUNT - 1)
    return cast(MessageEnvelope, cursor.ring_address + RING_ENVELOPES_OFFSET + index * CACHE_LINE_BYTES)


@kernel
def compute_next_byte_count(cursor: RingCursor, payload_bytes: int) -> int:
    """Return `cursor.byte_count` as it will be after the next payload, which never wraps around the ring."""
    start = cursor.byte_count
    if payload_bytes <= INLINE_PAYLOAD_BYTES:
        return start
    if (start & (RING_PAYLOAD_BYTES - 1)) + payload_bytes > RING_PAYLOAD_BYTES:
        start += -start & (RING_PAYLOAD_BYTES - 1)
    return start + round_up(payload_bytes, CACHE_LINE_BYTES)


@kernel
def locate_next_payload(cursor: RingCursor, payload_bytes: int) -> Address:
    if payload_bytes <= INLINE_PAYLOAD_BYTES:
        return get_envelope_end(locate_next_envelope(cursor))
    start = compute_next_byte_count(cursor, payload_bytes) - round_up(payload_bytes, CACHE_LINE_BYTES)
    return cursor.ring_address + RING_PAYLOADS_OFFSET + (start & (RING_PAYLOAD_BYTES - 1))


@kernel
def is_ring_full(cursor: RingCursor, next_byte_count: int) -> bool:
    return (
        cursor.envelope_count - cursor.released_envelope_count >= RING_ENVELOPE_COUNT
        or next_byte_count - cursor.released_byte_count > RING_PAYLOAD_BYTES
    )


@kernel
def write_segment(
    cursor: RingCursor, target: Address, strided_view: PyObject, source: Address, size_bytes: int, can_time_copy: bool
) -> int:
    """Copy part of a payload into the ring. Return 0, or if the copy is timed, its offset in the ring's copy table.

    That table selects the fastest copy loop from the writer's and the reader's timings. If ordinary stores are slow, as
    they are between separate caches, a strided payload is packed in private memory first.
    """
    table_address = cursor.ring_address + RING_COPY_TABLE_OFFSET
    if unlikely(strided_view):
        if not may_stream_to_peer(table_address, target, cursor.packing_address, size_bytes):
            copy_view_range(strided_view, source, target, size_bytes, PACK)
            return 0
        copy_view_range(strided_view, source, cursor.packing_address, size_bytes, PACK)
        source = cursor.packing_address
    return copy_to_peer(table_address, target, source, size_bytes, can_time_copy)


@kernel
def write_to_ring(cursor: RingCursor, envelope: MessageEnvelope, strided_view: PyObject, source: Address) -> bool:
    """Append `envelope` and its payload. Return False if the ring is full.

    `source` is the address of the payload, or the payload's offset in `strided_view` if that is not NULL.
    """
    payload_bytes = count_payload_bytes(envelope)
    next_byte_count = compute_next_byte_count(cursor, payload_bytes)
    if is_ring_full(cursor, next_byte_count):
        tail = cast(RingTail, cursor.ring_address)
        # Acquires the reader's release of these envelopes and bytes.
        cursor.released_envelope_count = load_acquire(get_address(tail.envelope_count))
        cursor.released_byte_count = load_acquire(get_address(tail.byte_count))
        if is_ring_full(cursor, next_byte_count):
            return False
    entry, target = locate_next_envelope(cursor), locate_next_payload(cursor, payload_bytes)
    segment_bytes = payload_bytes
    if payload_bytes >= SEGMENTED_THRESHOLD_BYTES and get_envelope_kind(envelope) == EAGER:
        segment_bytes = round_up(payload_bytes // SEGMENT_COUNT + 1, CACHE_LINE_BYTES)
    read_cost_offset = write_segment(cursor, target, strided_view, source, segment_bytes, TIMED)
    state = get_payload_state(entry)
    if payload_bytes > INLINE_PAYLOAD_BYTES:
        state.written_bytes, state.read_cost_offset = segment_bytes, read_cost_offset
        state.timed_bytes = segment_bytes if read_cost_offset else 0
    entry.context, entry.tag = envelope.context, envelope.tag
    entry.size_bytes, entry.dtype_code = envelope.size_bytes, envelope.dtype_code
    cursor.envelope_count += 1
    cursor.byte_count = next_byte_count
    # Publishes the envelope and the first segment to the reader.
    store_release(get_address(entry.label), cursor.envelope_count << SEQUENCE_SHIFT | envelope.label)
    offset = segment_bytes
    while offset < payload_bytes:
        size_bytes = min(segment_bytes, payload_bytes - offset)
        write_segment(cursor, target + offset, strided_view, source + offset, size_bytes, UNTIMED)
        offset += size_bytes
        store_release(get_address(state.written_bytes), offset)
    notify_without_fence(cursor.peer_events_address)
    return True


@kernel
def peek_ring(cursor: RingCursor) -> MessageEnvelope:
    """Return the next unread envelope, or NULL."""
    envelope = locate_next_envelope(cursor)
    sequence_number = load_acquire(get_address(envelope.label)) >> SEQUENCE_SHIFT  # acquires the envelope's contents
    return envelope if ((sequence_number - cursor.envelope_count) & LOW_32_BITS) == 1 else NULL


@kernel
def begin_payload_read(cursor: RingCursor) -> Address:
    """Return the payload of the envelope that `peek_ring` found. Time a read of it if the writer timed its copy."""
    envelope = locate_next_envelope(cursor)
    payload_bytes, state = count_payload_bytes(envelope), get_payload_state(envelope)
    payload = locate_next_payload(cursor, payload_bytes)
    if payload_bytes > INLINE_PAYLOAD_BYTES and state.timed_bytes:
        measure_read(cursor.ring_address + RING_COPY_TABLE_OFFSET, state.read_cost_offset, payload, state.timed_bytes)
        state.timed_bytes = 0
    return payload


@kernel
def pop_ring(cursor: RingCursor) -> None:
    """Release the envelope that `peek_ring` found, and its payload, to the writer."""
    tail = cast(RingTail, cursor.ring_address)
    cursor.byte_count = compute_next_byte_count(cursor, count_payload_bytes(locate_next_envelope(cursor)))
    cursor.envelope_count += 1
    cursor.read_bytes = 0
    store_release(get_address(tail.byte_count), cursor.byte_count)
    store_release(get_address(tail.envelope_count), cursor.envelope_count)
    notify_without_fence(cursor.peer_events_address)
