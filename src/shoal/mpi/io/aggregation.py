"""Two-phase collective writes (del Rosario, Bordawekar and Choudhary, 1993), for data in many small ranges.

The file is divided into domains. In each round, an all-to-all gives every rank the data of one domain, which it merges
into few large writes. Only bytes that some rank has supplied are written, so gaps keep their contents.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shoal.core.call import Call, CallBuilder, Steps
from shoal.core.dtypes import BYTE, INT64
from shoal.mpi.errors import MPIError
from shoal.mpi.io.byte_ranges import ByteRanges, compute_union
from shoal.mpi.io.descriptor import FileDescriptor

# Thresholds for a direct write, which a rank makes itself, without aggregation.
MAX_DIRECT_RANGE_COUNT = 4  # Up to this many system calls take less time than the all-to-all.
MIN_DIRECT_RANGE_BYTES = 16 << 10  # A write of this size takes less time than the three extra copies of aggregation.
MIN_DOMAIN_BYTES = 64 << 10
CACHED_DOMAIN_BYTES = 512 << 10  # Rounds are added until a domain averages at most this, to fit the CPU's cache.
MAX_ROUND_COUNT = 64
_MAX_PLAN_COUNT = 4


class DeferredWrite(NamedTuple):
    """A rank's input to a two-phase write: the bytes `packed`, for `ranges` relative to the file offset `offset`."""

    offset: int = 0
    ranges: ByteRanges = ByteRanges(np.empty(0, np.int64), np.empty(0, np.int64))
    packed: np.ndarray = np.empty(0, np.uint8)

    def get_summary(self) -> "WriteSummary":
        return self.offset, self.ranges.end_offset, self.ranges.total_bytes, self.ranges.serial_number


type WriteSummary = tuple[int, ...]
"""(offset, span in bytes, size in bytes, serial number of `ranges`) of a `DeferredWrite`. Size 0 means no write."""


class _Round(NamedTuple):
    """One rank's part of a round. Its domain starts `domain_offset` bytes after the write's lowest offset."""

    exchange: Call
    send_slice: slice
    """The part of this rank's packed data that it sends in `exchange`."""
    placements: list[tuple[int, ByteRanges]]
    """For each sender, its data's offset in the receive buffer, and its ranges in the packed data of `file_ranges`."""
    domain_offset: int
    file_ranges: ByteRanges
    """The union of all senders' ranges in the domain."""


def is_worth_aggregating(ranges: ByteRanges) -> bool:
    has_small_ranges = ranges.total_bytes < ranges.count * MIN_DIRECT_RANGE_BYTES
    return ranges.count > MAX_DIRECT_RANGE_COUNT and has_small_ranges and ranges.is_ascending


class WriteAggregator:
    """Performs the two-phase writes of one file.

    A plan is the list of a write's rounds. It is reused if all ranks repeat their ranges, shifted equally.
    """

    def __init__(self, builder: CallBuilder, descriptor: FileDescriptor) -> None:
        self._builder, self._descriptor = builder, descriptor
        self._receive_buffer = self._merge_buffer = np.empty(0, np.uint8)  # Reusing them avoids page faults.
        self._plans: dict[object, list[_Round]] = {}  # The keys are equal on all ranks, so all miss together.

    def write(self, local_write: DeferredWrite, summaries: Sequence[WriteSummary]) -> Steps[MPIError | None]:
        """Write the data of all ranks, whose `summaries` are in rank order. Return this rank's first error, if any."""
        base_offset = min([offset for offset, _, nbytes, _ in summaries if nbytes])
        key = tuple([(offset - base_offset, serial) if nbytes else None for offset, _, nbytes, serial in summaries])
        plan = self._plans.get(key)
        if plan is None:
            if len(self._plans) == _MAX_PLAN_COUNT:
                del self._plans[next(iter(self._plans))]
            plan = self._plans[key] = yield from self._create_plan(local_write, summaries, base_offset)
        first_error = None
        for exchange, send_slice, placements, domain_offset, file_ranges in plan:
            yield exchange, local_write.packed[send_slice], self._receive_buffer
            if placements and first_error is None:  # After an error, the other ranks still need this rank's data.
                for received_offset, ranges in placements:
                    ranges.scatter_bytes(self._receive_buffer, received_offset, self._merge_buffer)
                try:
                    self._descriptor.write(base_offset + domain_offset, file_ranges, self._merge_buffer)
                except MPIError as error:
                    first_error = error
        return first_error

    def _create_plan(
        self, local_write: DeferredWrite, summaries: Sequence[WriteSummary], base_offset: int
    ) -> Steps[list[_Round]]:
        rank, size = self._builder.rank, self._builder.size
        span_bytes = max(offset + span for offset, span, _, _ in summaries) - base_offset
        total_bytes = sum(size_bytes for _, _, size_bytes, _ in summaries)
        round_count = min(MAX_ROUND_COUNT, -(-total_bytes // (size * CACHED_DOMAIN_BYTES)))
        domain_bytes = max(MIN_DOMAIN_BYTES, -(-span_bytes // (size * round_count)))
        first_boundary = base_offset - local_write.offset
        boundaries = [first_boundary + index * domain_bytes for index in range(size * round_count + 1)]
        sent_ranges = local_write.ranges.split_at(boundaries)  # Domain `index` belongs to the rank `index % size`.
        received_ranges = yield from self._exchange_ranges([sent_ranges[peer::size] for peer in range(size)])
        rounds, sent_bytes = [], 0
        for round_index, parts in enumerate(zip(*received_ranges, strict=True)):
            send_counts = tuple(part.total_bytes for part in sent_ranges[round_index * size :][:size])
            recv_counts = tuple(part.total_bytes for part in parts)
            file_ranges = compute_union(parts)
            received_offsets = itertools.accumulate(recv_counts, initial=0)
            placements = [
                (offset, ByteRanges(file_ranges.compute_packed_offsets(part.offsets), part.lengths))
                for offset, part in zip(received_offsets, parts, strict=False)
                if part.count
            ]
            if sum(recv_counts) > len(self._receive_buffer):
                self._receive_buffer, self._merge_buffer = np.empty((2, sum(recv_counts)), np.uint8)
            exchange = self._builder.all_to_all(BYTE, send_counts, recv_counts)
            send_slice = slice(sent_bytes, sent_bytes + sum(send_counts))
            sent_bytes = send_slice.stop
            domain_offset = (round_index * size + rank) * domain_bytes
            rounds.append(_Round(exchange, send_slice, placements, domain_offset, file_ranges))
        return rounds

    def _exchange_ranges(self, ranges_by_rank: list[list[ByteRanges]]) -> Steps[list[list[ByteRanges]]]:
        """Send each rank its list in `ranges_by_rank`, and return the list from each. A list has an item per round."""
        size, round_count = len(ranges_by_rank), len(ranges_by_rank[0])
        sent_counts = np.array([[part.count for part in parts] for parts in ranges_by_rank], np.int64)
        received_counts = np.empty_like(sent_counts)
        count_exchange = self._builder.all_to_all(INT64, (round_count,) * size, (round_count,) * size)
        yield count_exchange, sent_counts, received_counts
        sent = np.concatenate([part.table for parts in ranges_by_rank for part in parts])  # (offset, length) rows
        received = np.empty((received_counts.sum(), 2), np.int64)
        send_counts, recv_counts = (tuple((2 * counts.sum(1)).tolist()) for counts in (sent_counts, received_counts))
        yield self._builder.all_to_all(INT64, send_counts, recv_counts), sent, received
        parts = [ByteRanges(*pairs.T) for pairs in np.split(received, np.cumsum(received_counts)[:-1])]
        return [parts[peer * round_count :][:round_count] for peer in range(size)]
