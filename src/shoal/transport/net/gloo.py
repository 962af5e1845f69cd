"""A transport on torch's Gloo, restricted to what libuv, the strictest of Gloo's own transports, allows.

On libuv, a message must be exactly as long as its receive. So for each peer, POSTED_FRAME_COUNT receives are posted for
each size in FRAME_BYTES. A frame is a Gloo message of such a size: a HEADER and a padded payload. A payload too long
for any frame follows its frame as a separate Gloo message, called the body.

Gloo's sends and receives cannot be polled, and a wait that times out closes every connection. But Gloo fills a receive
from front to back, so every frame and body ends in END_MARKER, and `wait` is called only once that byte has arrived.
Each frame reports how many messages its sender has received, which acknowledges the peer's sends.
"""

import os
import struct
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import numpy as np
import torch

from shoal.core.memory_views import get_address
from shoal.transport.net import sockets
from shoal.transport.net.buffered import BufferedTransfer, BufferedTransport, PooledBuffer
from shoal.transport.net.interface import leak_reference

INFINITE_TIMEOUT = timedelta(days=20 * 365)
MAX_RANKS = 2048
FRAME_BYTES = (2 << 10, 32 << 10, 129 << 10)  # indexed by size class. A body costs three more network messages.
POSTED_FRAME_COUNT = 4  # receives for each peer and size class
HEADER = struct.Struct("qqqq")  # sequence number, tag, payload bytes, and the sender's count of received messages
FRAME_CAPACITIES = tuple(frame_bytes - HEADER.size - 1 for frame_bytes in FRAME_BYTES)  # 1 byte is END_MARKER
END_MARKER = 1
ACKNOWLEDGEMENT_TAG = -1  # of a frame that carries no message
# A Gloo tag is a frame's size class, BODY_TAG or UNMATCHED_TAG, times the number of network interfaces. No rank sends
# with UNMATCHED_TAG, whose receives only probe or close a connection.
BODY_TAG, UNMATCHED_TAG = len(FRAME_BYTES), len(FRAME_BYTES) + 1
PROBE_INTERVAL_SECONDS = 0.1


@dataclass(slots=True)
class _IncomingMessage:
    """A message whose frame has arrived. `body_work` is the Gloo receive of its body, or None until that starts."""

    tag: int
    buffer: PooledBuffer
    size_bytes: int
    body_work: Any = None

    @property
    def has_body(self) -> bool:
        return self.size_bytes > FRAME_CAPACITIES[-1]


@dataclass(slots=True, eq=False)
class _GlooPeer:
    """The state of the connection to a rank on another host. Each count is a number of messages."""

    global_rank: int
    gloo_rank: int
    sent_count: int = 0
    received_count: int = 0
    reported_count: int = 0  # the `received_count` last sent to this peer
    unacknowledged_sends: deque[tuple[BufferedTransfer, list[tuple[Any, PooledBuffer]]]] = field(default_factory=deque)
    """Each message's handle, with the Gloo Work and the buffer of its frame and of its body, if it has one."""
    incoming_messages: dict[int, _IncomingMessage] = field(default_factory=dict)  # by sequence number
    next_body_number: int = 0  # the sequence number of the first message whose body may still need a receive
    last_probe_time: float = 0.0


class _FrameReceive:
    """The memory for one frame, and the Gloo `work` that receives into that memory."""

    def __init__(self, peer: _GlooPeer, size_class: int, memory: np.ndarray) -> None:
        self.peer, self.size_class, self.view, self.address = peer, size_class, memory.data, get_address(memory)
        self.tensors = [torch.from_numpy(memory)]
        self.work: Any = None


class GlooTransport(BufferedTransport):
    name = "Gloo"

    def __init__(
        self, group: Any, global_ranks: Sequence[int], peers: Sequence[int], group_sockets: sockets.Sockets
    ) -> None:
        """The transport owns `group`, a ProcessGroupGloo of `global_ranks`, and communicates only with `peers`."""
        super().__init__()
        self._group, self._sockets = group, group_sockets
        sockets.set_close_on_exec(group_sockets)
        self._interface_count = len(os.environ.get("GLOO_SOCKET_IFNAME", "").split(","))
        gloo_ranks = {global_rank: gloo_rank for gloo_rank, global_rank in enumerate(global_ranks)}
        self._peers = {global_rank: _GlooPeer(global_rank, gloo_ranks[global_rank]) for global_rank in peers}
        self._pending_peers: set[_GlooPeer] = set()  # the peers that have `incoming_messages`
        self._broken_peers: set[_GlooPeer] = set()  # disconnected, but their last frames may still be unread
        self._marker_views: list[tuple[memoryview, list[_FrameReceive]]] = []
        """For each size class, a view of the last byte of every frame's memory, and the frame receives."""
        row_peers = [peer for peer in self._peers.values() for _ in range(POSTED_FRAME_COUNT)]
        for size_class, frame_bytes in enumerate(FRAME_BYTES):
            memory = np.zeros((len(row_peers), frame_bytes), np.uint8)
            receives = [_FrameReceive(peer, size_class, row) for peer, row in zip(row_peers, memory, strict=True)]
            self._marker_views.append((memory.reshape(-1).data[frame_bytes - 1 :: frame_bytes], receives))
            for receive in receives:
                self._post_frame_receive(receive)

    def send(self, peer: int, tag: int, address: int | bytes, size_bytes: int) -> BufferedTransfer:
        target, transfer = self._peers[peer], BufferedTransfer()
        if target in self._broken_peers or peer in self.disconnected_ranks:
            return transfer
        has_body = size_bytes > FRAME_CAPACITIES[-1]
        size_class = 0 if has_body else bisect_left(FRAME_CAPACITIES, size_bytes)
        frame = self.pool.acquire_buffer(FRAME_BYTES[size_class])
        HEADER.pack_into(frame.view, 0, target.sent_count, tag, size_bytes, target.received_count)
        if not has_body:
            self.copy_bytes(frame.address + HEADER.size, address, size_bytes)
        sends = [self._send_with_marker(target, frame, FRAME_BYTES[size_class], size_class * self._interface_count)]
        if has_body:
            body = self.pool.acquire_buffer(size_bytes + 1)
            self.copy_bytes(body.address, address, size_bytes)
            sends.append(self._send_with_marker(target, body, size_bytes + 1, self._get_body_tag(target.sent_count)))
        # Gloo writes a frame immediately if the peer has a receive posted for it, so such a send is already finished.
        is_posted = len(target.unacknowledged_sends) < POSTED_FRAME_COUNT
        transfer.is_finished = is_posted and not has_body and target not in self._broken_peers
        target.sent_count += 1
        target.reported_count = target.received_count
        target.unacknowledged_sends.append((transfer, sends))
        return transfer

    def progress(self) -> int:
        # Copied before the scan: nothing more can arrive from these peers, so the scan finds their last frames.
        broken_peers = set(self._broken_peers)
        event_count = len(broken_peers)
        for view, receives in self._marker_views:
            markers, index = view.tobytes(), -1
            while (index := markers.find(END_MARKER, index + 1)) >= 0:
                self._read_frame(receives[index])
                event_count += 1
        for peer in list(self._pending_peers):
            event_count += self._deliver_complete_messages(peer)
        if event_count:
            self.disconnected_ranks.update(peer.global_rank for peer in broken_peers)
            self._broken_peers -= broken_peers
            self.backoff.reset()
        return event_count

    def monitor_peer(self, peer: int) -> None:
        target, now = self._peers[peer], time.monotonic()
        if now - target.last_probe_time > PROBE_INTERVAL_SECONDS:
            target.last_probe_time = now
            self._probe_connection(target)

    def list_recipients(self) -> list[int]:
        return [rank for rank, peer in self._peers.items() if peer.unacknowledged_sends]

    def close(self) -> None:
        """Close Gloo's connections with a wait that times out on each interface. On libuv, they stay open."""
        for tag in range(UNMATCHED_TAG * self._interface_count, (UNMATCHED_TAG + 1) * self._interface_count):
            for peer in self._peers.values():
                with suppress(RuntimeError):
                    self._group.recv([torch.empty(1)], peer.gloo_rank, tag).wait(timedelta(milliseconds=1))
        if any(map(self._probe_connection, self._peers.values())):
            leak_reference(self)  # Gloo aborts if a message arrives for a receive that has been freed
        else:
            del self._group, self._marker_views, self._peers, self._pending_peers, self._broken_peers

    def detach_after_fork(self) -> None:
        leak_reference(self)  # Gloo's destructors join threads that the child does not have
        sockets.close_sockets(self._sockets)

    def _start_work(self, group_method: Any, peer: _GlooPeer, tensors: list[torch.Tensor], tag: int) -> Any:
        """Call the group's send or recv `group_method`. Return its Work, or None if the connection is broken."""
        try:
            return group_method(tensors, peer.gloo_rank, tag)
        except RuntimeError:
            if peer.global_rank not in self.disconnected_ranks:
                self._broken_peers.add(peer)
            return None

    def _probe_connection(self, peer: _GlooPeer) -> bool:
        """Return whether the connection to `peer` is open. Gloo reports a broken one only when new work starts."""
        tag = UNMATCHED_TAG * self._interface_count
        return self._start_work(self._group.recv, peer, [torch.empty(1)], tag) is not None

    def _send_with_marker(
        self, peer: _GlooPeer, buffer: PooledBuffer, size_bytes: int, tag: int
    ) -> tuple[Any, PooledBuffer]:
        buffer.view[size_bytes - 1] = END_MARKER
        return self._start_work(self._group.send, peer, [torch.from_numpy(buffer.array[:size_bytes])], tag), buffer

    def _get_body_tag(self, sequence_number: int) -> int:
        """Return a body's tag, by which Gloo selects the interface. Bodies use the interfaces in rotation."""
        return BODY_TAG * self._interface_count + sequence_number % self._interface_count

    def _post_frame_receive(self, receive: _FrameReceive) -> None:
        receive.view[-1] = 0
        tag = receive.size_class * self._interface_count
        receive.work = self._start_work(self._group.recv, receive.peer, receive.tensors, tag)

    def _read_frame(self, receive: _FrameReceive) -> None:
        receive.work.wait(INFINITE_TIMEOUT)
        peer = receive.peer
        sequence_number, tag, size_bytes, acknowledged_count = HEADER.unpack_from(receive.view)
        message = _IncomingMessage(tag, self.pool.acquire_buffer(size_bytes + 1), size_bytes)
        if not message.has_body:
            self.copy_bytes(message.buffer.address, receive.address + HEADER.size, size_bytes)
        peer.incoming_messages[sequence_number] = message
        self._pending_peers.add(peer)
        self._post_frame_receive(receive)
        while len(peer.unacknowledged_sends) > peer.sent_count - acknowledged_count:
            transfer, sends = peer.unacknowledged_sends.popleft()
            transfer.is_finished = True
            for _, buffer in sends:
                self.pool.release_buffer(buffer)
            if len(peer.unacknowledged_sends) >= POSTED_FRAME_COUNT:
                transfer, sends = peer.unacknowledged_sends[POSTED_FRAME_COUNT - 1]
                transfer.is_finished = len(sends) == 1  # a frame with no body, whose receive is now posted

    def _deliver_complete_messages(self, peer: _GlooPeer) -> int:
        """Post receives for the bodies from `peer`. Deliver its complete messages in order, and return their count."""
        while message := peer.incoming_messages.get(peer.next_body_number):
            if message.has_body:
                message.buffer.view[message.size_bytes] = 0
                body = [torch.from_numpy(message.buffer.array[: message.size_bytes + 1])]
                tag = self._get_body_tag(peer.next_body_number)
                message.body_work = self._start_work(self._group.recv, peer, body, tag)
            peer.next_body_number += 1
        initial_count, has_received_body = peer.received_count, False
        while message := peer.incoming_messages.get(peer.received_count):
            if message.has_body:
                if message.buffer.view[message.size_bytes] != END_MARKER:
                    break
                message.body_work.wait(INFINITE_TIMEOUT)
                has_received_body = True
            del peer.incoming_messages[peer.received_count]
            peer.received_count += 1
            if message.tag == ACKNOWLEDGEMENT_TAG:
                self.pool.release_buffer(message.buffer)
            else:
                self.accept_message(peer.global_rank, message.tag, message.buffer, 0, message.size_bytes)
        if not peer.incoming_messages:
            self._pending_peers.remove(peer)
        if has_received_body or peer.received_count - peer.reported_count >= POSTED_FRAME_COUNT - 1:
            self.send(peer.global_rank, ACKNOWLEDGEMENT_TAG, address=0, size_bytes=0)
        return peer.received_count - initial_count
