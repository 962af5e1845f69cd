"""Streaming large messages in chunks, without the GIL, through a channel: the ring buffers to and from a local peer."""

from typing import cast

from shoal.kernels.calls.completion import mark_completed
from shoal.kernels.cpython.cpython_api import PyEval_RestoreThread, PyEval_SaveThread
from shoal.kernels.layout import (
    CHUNK,
    NULL,
    PAGE_BYTES,
    SUCCEEDED,
    TO_MEMORY,
    Channel,
    MessageEnvelope,
    Nanoseconds,
    ProcessStruct,
    RequestStruct,
    RingCursor,
)
from shoal.kernels.messaging.matching import remove_posted_request
from shoal.kernels.messaging.rings import (
    begin_payload_read,
    get_envelope_kind,
    get_written_bytes,
    peek_ring,
    pop_ring,
    write_to_ring,
)
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.copying import copy_from_peer, copy_in_direction
from shoal.kernels.primitives.lists import get_first_owner
from shoal.kernels.primitives.strides import UNPACK, copy_view_range
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, pause

STREAM_CHUNK_BYTES = 64 << 10  # an eighth of a ring, so that the writer's and the reader's copies overlap
MAX_BURST_BYTES = 32 << 20  # per call of `stream_chunks`, so that the caller can check for signals
IDLE_SPIN_FACTOR = 4  # a stream stops after this many times `process.spin_ns` with nothing to copy


@kernel
def is_transferred(request: RequestStruct) -> bool:
    """Return whether `request` is not NULL and its entire payload has been streamed."""
    return request != NULL and request.transferred_bytes == request.transfer_bytes


@kernel
def send_chunk(channel: Channel, send: RequestStruct) -> int:
    """Write the next chunk of `send`. Return its size, or 0 if the ring is full."""
    envelope = cast(MessageEnvelope, allocate_stack_words())
    envelope.label, envelope.tag = CHUNK, send.transfer_id
    envelope.context = envelope.dtype_code = 0
    envelope.size_bytes = min(STREAM_CHUNK_BYTES, send.transfer_bytes - send.transferred_bytes)
    if not write_to_ring(channel.outgoing, envelope, send.strided_view, send.buffer_address + send.transferred_bytes):
        return 0
    send.transferred_bytes += envelope.size_bytes
    return envelope.size_bytes


@kernel
def receive_chunk(process: ProcessStruct, cursor: RingCursor, receive: RequestStruct, chunk: MessageEnvelope) -> int:
    """Copy the newly written bytes of `chunk`, which `peek_ring` found, into `receive`. Return their count."""
    size_bytes = min(get_written_bytes(chunk) - cursor.read_bytes, receive.transfer_bytes - receive.transferred_bytes)
    source, target = begin_payload_read(cursor) + cursor.read_bytes, receive.buffer_address + receive.transferred_bytes
    if receive.strided_view:
        copy_view_range(receive.strided_view, receive.transferred_bytes, source, size_bytes, UNPACK)
    elif receive.transfer_bytes > process.cache_bytes:  # exceeds this rank's share of the last-level cache
        prefetch_address = source + PAGE_BYTES
        copy_in_direction(TO_MEMORY, target, source, size_bytes, prefetch_address)
    else:
        copy_from_peer(target, source, size_bytes)
    receive.transferred_bytes += size_bytes
    cursor.read_bytes += size_bytes
    if cursor.read_bytes == chunk.size_bytes or is_transferred(receive):
        pop_ring(cursor)
    return size_bytes


@kernel
def stream_chunks(process: ProcessStruct, channel: Channel, send: RequestStruct, receive: RequestStruct) -> int:
    """Alternate between chunks of `send` and of `receive`, either of which may be NULL. Return the bytes copied.

    Stop when either is complete, after MAX_BURST_BYTES, when the peer is idle, or at another request's message.
    """
    total_bytes, idle_start_ns = 0, Nanoseconds(0)
    while total_bytes < MAX_BURST_BYTES:
        copied_bytes = send_chunk(channel, send) if send else 0
        envelope = peek_ring(channel.incoming) if channel.posted_request_count else NULL
        if envelope:
            if not receive or get_envelope_kind(envelope) != CHUNK or envelope.tag != receive.transfer_id:
                return total_bytes + copied_bytes
            copied_bytes += receive_chunk(process, channel.incoming, receive, envelope)
        total_bytes += copied_bytes
        if is_transferred(send) or is_transferred(receive):
            break
        if copied_bytes:
            idle_start_ns = Nanoseconds(0)
            continue
        idle_start_ns = idle_start_ns or read_clock()
        if not total_bytes or read_clock() - idle_start_ns >= IDLE_SPIN_FACTOR * process.spin_ns:
            break
        pause()
    return total_bytes


@kernel
def stream_messages(process: ProcessStruct, channel: Channel, receive: RequestStruct) -> bool:
    """Stream the first of `channel.accepted_sends`, and `receive` if not NULL. Return whether any byte was copied.

    The caller must have set `process.is_routing`, and must hold the GIL, which is released during the copies.
    """
    send = cast(RequestStruct, get_first_owner(channel.accepted_sends))
    thread_state = PyEval_SaveThread()
    copied_bytes = stream_chunks(process, channel, send, receive)
    PyEval_RestoreThread(thread_state)
    if is_transferred(send):
        mark_completed(send, SUCCEEDED)
    if is_transferred(receive):
        remove_posted_request(process, receive)
        mark_completed(receive, SUCCEEDED)
    return copied_bytes != 0
