"""Tag matching for the transports that pass only shoal's own buffers to MPI or Gloo.

Neither MPI nor Gloo can release memory in the middle of a transfer, and a failed call must release the user's buffers.
So these transports copy each message on sending and on complete arrival. A packet is a message with a tag below
PACKET_TAG_COUNT, which needs no posted receive.
"""

from abc import ABC, abstractmethod
from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np

from shoal.core.memory_views import get_address
from shoal.core.polling import Backoff
from shoal.kernels import native
from shoal.kernels.layout import PACKET_TAG_COUNT

# Each sleep is about a tenth of the time since the last event, up to MAX_SLEEP_SECONDS.
MAX_SLEEP_SECONDS, SLEEP_GROWTH_FACTOR = 0.004, 1.1
MIN_BUFFER_BYTES, MAX_POOL_BYTES = 256, 16 << 20

type MatchKey = tuple[int, int]
"""The sender's global rank, and the tag."""


class PooledBuffer:
    __slots__ = ("address", "array", "view")

    def __init__(self, size_bytes: int) -> None:
        self.array = np.empty(size_bytes, np.uint8)
        self.address, self.view = get_address(self.array), self.array.data


class BufferPool:
    """Reusable buffers whose sizes are powers of two. A new buffer would cost a page fault for every 4 KB."""

    def __init__(self) -> None:
        self._free_buffers: defaultdict[int, list[PooledBuffer]] = defaultdict(list)
        self._free_bytes = 0

    def acquire_buffer(self, min_bytes: int) -> PooledBuffer:
        size_bytes = max(MIN_BUFFER_BYTES, 1 << (min_bytes - 1).bit_length())
        if not self._free_buffers[size_bytes]:
            return PooledBuffer(size_bytes)
        self._free_bytes -= size_bytes
        return self._free_buffers[size_bytes].pop()

    def release_buffer(self, buffer: PooledBuffer) -> None:
        size_bytes = len(buffer.view)
        if self._free_bytes + size_bytes <= MAX_POOL_BYTES:
            self._free_bytes += size_bytes
            self._free_buffers[size_bytes].append(buffer)


@dataclass(slots=True, eq=False)
class BufferedTransfer:
    """The handle of a send or a receive. Only a receive sets the fields after `is_finished`."""

    is_finished: bool = False
    address: int = 0
    capacity_bytes: int = 0
    key: MatchKey | None = None


class BufferedTransport(ABC):
    """A `Transport` base. `progress` must call `accept_message` in each sender's order, and then reset `backoff`."""

    def __init__(self) -> None:
        self.pool = BufferPool()
        self.backoff = Backoff(MAX_SLEEP_SECONDS, SLEEP_GROWTH_FACTOR)
        self.copy_bytes = native.get_function("copy")
        self.disconnected_ranks: set[int] = set()
        self._posted_receives: dict[MatchKey, deque[BufferedTransfer]] = {}
        self._unexpected_messages: dict[MatchKey, deque[tuple[PooledBuffer, int, int]]] = {}
        """The buffer, offset and size of each message that arrived before its receive."""
        self._packets: deque[tuple[int, int, bytes]] = deque()  # (sender, tag, payload)

    @abstractmethod
    def send(self, peer: int, tag: int, address: int | bytes, size_bytes: int) -> BufferedTransfer: ...

    def accept_message(self, sender: int, tag: int, buffer: PooledBuffer, offset: int, size_bytes: int) -> None:
        """Take ownership of a `buffer` from the pool, which holds a message at `offset`."""
        key = sender, tag
        if tag < PACKET_TAG_COUNT:
            self._packets.append((sender, tag, buffer.view[offset : offset + size_bytes].tobytes()))
            self.pool.release_buffer(buffer)
        elif key in self._posted_receives:
            self._deliver_message(_pop_oldest_entry(self._posted_receives, key), buffer, offset, size_bytes)
        else:
            self._unexpected_messages.setdefault(key, deque()).append((buffer, offset, size_bytes))

    def has_timed_out(self, peer: int) -> bool:
        return False

    def set_close_on_exec(self) -> None:  # noqa: B027
        """Do nothing: the sockets are all opened at the start, or belong to the MPI library."""

    def disconnect_peer(self, peer: int) -> None:
        self.disconnected_ranks.add(peer)

    def receive(self, peer: int, tag: int, address: int, size_bytes: int) -> BufferedTransfer:
        key = peer, tag
        transfer = BufferedTransfer(False, address, size_bytes, key)
        if key in self._unexpected_messages:
            self._deliver_message(transfer, *_pop_oldest_entry(self._unexpected_messages, key))
        else:
            self._posted_receives.setdefault(key, deque()).append(transfer)
        return transfer

    def test(self, handle: BufferedTransfer) -> bool:
        return handle.is_finished

    def cancel(self, handle: BufferedTransfer) -> bool:
        if handle.key and not handle.is_finished:
            self._posted_receives[handle.key].remove(handle)
            if not self._posted_receives[handle.key]:
                del self._posted_receives[handle.key]
        return True

    def discard_unmatched(self, tag: int) -> None:
        for sender, _ in list(self._unexpected_messages):
            self._unexpected_messages.pop((sender, tag), None)

    def send_packet(self, peer: int, kind: int, packet: bytes) -> None:
        self.send(peer, kind, packet, len(packet))

    def receive_packet(self) -> tuple[int, int, bytes] | None:
        return self._packets.popleft() if self._packets else None

    def prepare_to_sleep(self) -> bool:
        return True

    def sleep(self, timeout_seconds: float) -> None:
        """Sleep for one backoff interval, ignoring `timeout_seconds`: neither MPI nor Gloo can wake a thread."""
        self.backoff.sleep()

    def wake(self) -> None:  # noqa: B027
        """Do nothing, since every sleep is short."""

    def _deliver_message(self, transfer: BufferedTransfer, buffer: PooledBuffer, offset: int, size_bytes: int) -> None:
        assert size_bytes <= transfer.capacity_bytes
        self.copy_bytes(transfer.address, buffer.address + offset, size_bytes)
        transfer.is_finished = True
        self.pool.release_buffer(buffer)


def _pop_oldest_entry[T](queues: dict[MatchKey, deque[T]], key: MatchKey) -> T:
    oldest = queues[key].popleft()
    if not queues[key]:
        del queues[key]
    return oldest
