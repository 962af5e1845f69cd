"""A job's message channels. The kernels (compiled code) transfer the messages, and this module opens the channels.

A channel connects this rank to one peer, and opens on first use. On one host, each sender creates a ring buffer in
shared memory and publishes its offset. A channel to another host has lists of outgoing and incoming packets instead.
"""

import ctypes
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from shoal.core.memory_views import get_address
from shoal.kernels import layout
from shoal.transport.shm.job_header import JobHeader
from shoal.transport.shm.private_file import allocate_pages

UNEXPECTED_LIMIT_BYTES = 256 << 20  # the total size of the stored messages that no receive has matched


class Router:
    """All ranks here are global ranks.

    Every method can be repeated after an exception such as Ctrl-C, and reentered by a signal handler that communicates.
    """

    def __init__(self, process: Any, header: JobHeader, ranks: Sequence[int], local_ranks: Mapping[int, int]) -> None:
        """`local_ranks` maps each of the job's `ranks` that is on this host to its index in `header`."""
        self._process, self._header, self._local_ranks = process, header, local_ranks
        self._channels = {rank: layout.Channel(global_rank=rank) for rank in ranks}
        self._incoming_channel_table = (ctypes.c_int64 * len(ranks))()
        self._closed_ring_count = ctypes.c_int64()  # after `close`, replaces this rank's ring count in `header`
        self._outgoing_ring_offsets: dict[int, int] = {}  # by the reader's index in `header`
        self._mapped_rings: list[np.ndarray] = []
        self._packing_buffer = allocate_pages(layout.EAGER_LIMIT_BYTES)  # one suffices, as writes to rings are serial
        self._incoming_packets: dict[int, list[bytes]] = {}
        self.outgoing_packets: list[Any] = []  # for the network: packets, and the requests of large messages
        self.new_recipients: list[int] = []  # the remote ranks that have just been sent their first message
        self._lock = threading.RLock()
        process.incoming_channels = ctypes.addressof(self._incoming_channel_table)
        process.ring_counter_address = header.get_field_address("ring_count", header.rank)
        process.max_unexpected_bytes = UNEXPECTED_LIMIT_BYTES

    def get_channel_addresses(self, ranks: Sequence[int]) -> list[int]:
        return [ctypes.addressof(self._channels[rank]) for rank in ranks]

    def count_envelopes(self, rank: int) -> int:
        """Return how many envelopes (message headers) and data chunks have been sent to or received from `rank`."""
        channel = self._channels[rank]
        return channel.incoming.envelope_count + channel.outgoing.envelope_count + channel.transferred_chunk_count

    def compute_envelope_balance(self) -> int:
        """Return the envelopes sent minus those received. The sum over all ranks is the number in transit."""
        return sum(
            channel.outgoing.envelope_count - channel.incoming.envelope_count for channel in self._channels.values()
        )

    def open_outgoing_channel(self, channel_address: int) -> None:
        channel = layout.Channel.from_address(channel_address)
        with self._lock:
            if channel.global_rank not in self._local_ranks:
                self.open_remote_channel(channel.global_rank)
                self.new_recipients.append(channel.global_rank)
            elif not channel.is_open_for_sending:
                self._create_ring(channel.outgoing, self._local_ranks[channel.global_rank])
            channel.is_open_for_sending = True

    def open_incoming_rings(self) -> None:
        """Map the rings that peers have created for this rank since the previous call."""
        header = self._header
        with self._lock:
            ring_count = header.fetch_add(self._process.ring_counter_address, 0)  # an acquire load, for `ring_offsets`
            for rank, writer_index in self._local_ranks.items():
                channel = self._channels[rank]
                offset = int(header.ring_offsets[header.rank, writer_index])
                if offset and not self._is_polled(channel):
                    self._map_ring(channel.incoming, offset, writer_index)
                    self._start_polling(channel)
            self._process.known_ring_count = ring_count

    def open_remote_channel(self, global_rank: int) -> layout.Channel:
        """Return the channel of a rank on another host, ready to receive packets."""
        channel = self._channels[global_rank]
        with self._lock:
            channel.incoming_packets = cast(layout.PyObject, id(self._incoming_packets.setdefault(global_rank, [])))
            channel.outgoing_packets = cast(layout.PyObject, id(self.outgoing_packets))
            self._start_polling(channel)
        return channel

    def close(self) -> None:
        """Stop polling and unmap the rings. No message may be pending."""
        self._process.incoming_channel_count = self._process.known_ring_count = 0
        self._process.ring_counter_address = ctypes.addressof(self._closed_ring_count)
        if not self._process.is_routing:  # otherwise a thread is still accessing the rings
            self._mapped_rings.clear()

    def _create_ring(self, cursor: layout.RingCursor, reader_index: int) -> None:
        header = self._header
        # `setdefault` is atomic, so this call and one in a signal handler select the same ring.
        offset = self._outgoing_ring_offsets.setdefault(reader_index, header.allocate_offset(layout.RING_BYTES))
        header.file.reserve_range(offset, layout.RING_BYTES)
        self._map_ring(cursor, offset, reader_index)
        cursor.packing_address = layout.Address(get_address(self._packing_buffer))
        header.ring_offsets[reader_index, header.rank] = offset
        header.fetch_add(header.get_field_address("ring_count", reader_index), 1)

    def _map_ring(self, cursor: layout.RingCursor, offset: int, peer_index: int) -> None:
        ring = self._header.file.map_range(offset, layout.RING_BYTES)
        self._mapped_rings.append(ring)
        cursor.ring_address = layout.Address(get_address(ring))
        cursor.peer_events_address = layout.Address(self._header.get_field_address("events", peer_index))

    def _is_polled(self, channel: layout.Channel) -> bool:
        return ctypes.addressof(channel) in self._incoming_channel_table[: self._process.incoming_channel_count]

    def _start_polling(self, channel: layout.Channel) -> None:
        """Add `channel` to the table of incoming channels, unless it is there already."""
        process, table, address = self._process, self._incoming_channel_table, ctypes.addressof(channel)
        if address not in table[: process.incoming_channel_count]:  # no call follows, so no signal handler intervenes
            table[process.incoming_channel_count] = address
            process.incoming_channel_count += 1
