"""Transferring the payloads of large messages between hosts, from the sender's buffer to the receiver's.

The compiled kernels match a send with a receive, and then pass both requests to this module, each on its own rank. Both
ranks of a pair pass their requests in the same order, which is the order in which the transport matches the chunks.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shoal.backends.hosts.executor import HANDLE_INDEX, ActiveTransfer
from shoal.core.memory_views import get_address
from shoal.kernels import layout, native
from shoal.transport.net.interface import TransferError, Transport

# Chunks bound the staging memory of strided buffers, and of the transports that copy each send.
CHUNK_BYTES, MAX_ACTIVE_CHUNK_COUNT = 1 << 20, 3
# When two ranks send to each other, the peer's request-to-send arrives just after its clear-to-send. A short first
# chunk lets this rank match that request before it is busy sending, so that the two directions overlap.
FIRST_CHUNK_BYTES = layout.LONG_TRANSFER_THRESHOLD_BYTES - layout.PAGE_BYTES
TRANSFER_SUCCEEDED, TRANSFER_FAILED = True, False  # the second argument of `end_message_transfer`
end_message_transfer = native.get_function("end_message_transfer")
_copy_message_chunk = native.get_function("copy_message_chunk")


@dataclass(slots=True)
class LargeMessage:
    """A matched send or receive. Its `address` is 0 if its buffer is strided."""

    request: Any
    channel: layout.Channel
    is_send: bool
    address: int
    size_bytes: int
    started_bytes: int = 0
    transfers: list[ActiveTransfer] = field(default_factory=list)
    staged_chunks: deque[tuple[int, np.ndarray]] = field(default_factory=deque)
    """If the buffer is strided, the byte offset and the contiguous staging buffer of each of `transfers`."""


class MessageTransfers:
    """The large messages of one group, whose chunks have the same `tag`. Use it only with the transport's lock."""

    def __init__(self, transport: Transport, tag: int) -> None:
        self._transport, self._tag = transport, tag
        self._queues: dict[tuple[int, bool], deque[LargeMessage]] = {}
        """By (peer, is_send). Only a queue's head is active, or a later send could match a failed one's receive."""

    def __bool__(self) -> bool:
        return bool(self._queues)

    def add_message(self, message: LargeMessage) -> None:
        self._queues.setdefault((message.channel.global_rank, message.is_send), deque()).append(message)

    def list_messages(self) -> list[LargeMessage]:
        return [message for queue in list(self._queues.values()) for message in queue]

    def progress(self) -> int:
        """Finish and start chunks. Return PROGRESSED or BLOCKED, or raise `TransferError` with its `peer` set."""
        status = layout.BLOCKED
        for (peer, is_send), queue in list(self._queues.items()):
            try:
                while queue and self._advance_message(message := queue[0]):
                    status = layout.PROGRESSED
                    if not message.transfers and message.started_bytes == message.size_bytes:
                        end_message_transfer(queue.popleft().request, TRANSFER_SUCCEEDED)
                    elif is_send and message.started_bytes == FIRST_CHUNK_BYTES:
                        break  # so that this rank can match the peer's message first
            except TransferError as error:
                error.peer = peer
                raise
            if not queue:
                del self._queues[peer, is_send]
        return status

    def release_messages(self) -> None:
        """End every request as failed, after the group has failed and the transfers have been cancelled."""
        for message in self.list_messages():
            end_message_transfer(message.request, TRANSFER_FAILED)
        self._queues = {}

    def _advance_message(self, message: LargeMessage) -> bool:
        """Start or finish one chunk, and return whether that was possible."""
        if message.started_bytes < message.size_bytes and len(message.transfers) < MAX_ACTIVE_CHUNK_COUNT:
            self._start_chunk(message)
            return True
        if not self._transport.test(message.transfers[0][HANDLE_INDEX]):
            return False
        del message.transfers[0]
        message.channel.transferred_chunk_count += 1
        if message.staged_chunks:
            offset, chunk = message.staged_chunks.popleft()
            if not message.is_send:
                _copy_message_chunk(message.request, offset, chunk)
        return True

    def _start_chunk(self, message: LargeMessage) -> None:
        offset, peer = message.started_bytes, message.channel.global_rank
        chunk_bytes = min(CHUNK_BYTES if offset else FIRST_CHUNK_BYTES, message.size_bytes - offset)
        address, is_staged = message.address + offset, not message.address
        if is_staged:
            chunk = np.empty(chunk_bytes, np.uint8)
            address = get_address(chunk)
            message.staged_chunks.append((offset, chunk))
            if message.is_send:
                _copy_message_chunk(message.request, offset, chunk)
        start_transfer = self._transport.send if message.is_send else self._transport.receive
        message.transfers.append((peer, is_staged, start_transfer(peer, self._tag, address, chunk_bytes)))
        message.started_bytes += chunk_bytes
