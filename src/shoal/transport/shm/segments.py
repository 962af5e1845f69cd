"""Allocating a segment, a group's range of the host's shared memfd, and reusing it once all ranks have released it.

The mapped part of a segment is a header, whose tables `layout.segment` describes, and two slots (buffers for
collectives) per rank. Each rank's two JSON records follow: why it failed the group, and which call it made in a
mismatch. A large group also has an arrival tree (the nodes of a tree barrier) and one extra pair of slots.
"""

import threading
from collections import defaultdict, deque

import numpy as np

from shoal.core.memory_views import get_address
from shoal.kernels import layout
from shoal.kernels.layout import GROUP_HEADER_BYTES, SLOT_BYTES
from shoal.transport.shm.job_file import JobFile, JsonRecord, round_up_to_pages
from shoal.transport.shm.job_header import JobHeader

RECORD_BYTES = 64 << 10
MAX_REUSE_CANDIDATES = 4  # so that creating a group takes the same time regardless of the open group count
MAX_CACHED_MAPPINGS = 2  # released segments stay mapped, since a closed group is often replaced by a similar one
_CLOSED_COUNT_OFFSET = layout.get_offset(layout.SegmentHeader, "closed_count")
_IS_REUSABLE_OFFSET = layout.get_offset(layout.SegmentHeader, "is_reusable")


def _count_slot_pairs(rank_count: int) -> int:
    return rank_count + 1 if rank_count > layout.MAX_FLAT_GROUP_SIZE else rank_count


def _compute_mapped_bytes(rank_count: int) -> int:
    return round_up_to_pages(GROUP_HEADER_BYTES + 2 * _count_slot_pairs(rank_count) * SLOT_BYTES)


def _compute_total_bytes(rank_count: int) -> int:
    return _compute_mapped_bytes(rank_count) + 2 * rank_count * RECORD_BYTES


class Segment:
    """The mapping of a segment. `sequence_numbers[rank, i]` numbers the data that `rank` last wrote to its slot i."""

    def __init__(self, file: JobFile, offset: int, rank_count: int) -> None:
        self.file, self.offset, self.rank_count = file, offset, rank_count
        self.memory = file.map_range(offset, _compute_mapped_bytes(rank_count))
        self.address = get_address(self.memory)
        self.header = layout.SegmentHeader.from_buffer(self.memory.data)
        self.close_states = self.memory.data[layout.CLOSE_STATES_OFFSET :][:rank_count]  # see `group_header.OPEN`
        shape, strides = (_count_slot_pairs(rank_count), 2), (2 * SLOT_BYTES, SLOT_BYTES)
        self.sequence_numbers = np.ndarray(shape, np.int64, self.memory, GROUP_HEADER_BYTES, strides)
        self.has_arrival_tree = len(self.sequence_numbers) > rank_count

    def reset(self) -> None:
        """Zero the fields that a new group reads before it writes them."""
        self.memory[: layout.CPU_TABLE_OFFSET + self.rank_count * layout.WORD_BYTES] = 0
        self.sequence_numbers.fill(0)
        if self.has_arrival_tree:
            self.memory[layout.ARRIVAL_NODES_OFFSET : GROUP_HEADER_BYTES] = 0

    def get_failure_record(self, rank: int) -> JsonRecord:
        return self._get_record(rank)

    def get_call_record(self, rank: int) -> JsonRecord:
        return self._get_record(self.rank_count + rank)

    def is_dirty(self) -> bool:
        """Return whether any rank has written a record, or past the first cache line of a slot."""
        return bool(self.header.has_dirty_pages or self.header.failure_code)

    def discard(self) -> None:
        """Free all pages except the header, from which a rank that maps the segment late must read any failure."""
        header_bytes, total_bytes = round_up_to_pages(GROUP_HEADER_BYTES), _compute_total_bytes(self.rank_count)
        records = map(self._get_record, range(2 * self.rank_count))
        self.file.discard_range(self.offset + header_bytes, total_bytes - header_bytes, records)

    def _get_record(self, index: int) -> JsonRecord:
        return JsonRecord(self.offset + _compute_mapped_bytes(self.rank_count) + index * RECORD_BYTES, RECORD_BYTES)


class SegmentPool:
    """The segments that this rank has created, and the mappings of the segments that it most recently released."""

    def __init__(self, job_header: JobHeader) -> None:
        self._job_header = job_header
        self._offsets_by_rank_count: defaultdict[int, deque[int]] = defaultdict(deque)
        self._cached_mappings: dict[int, Segment] = {}
        self._lock = threading.RLock()

    def create_segment(self, rank_count: int) -> Segment:
        """Return an empty segment for `rank_count` ranks. The caller sends its offset to the other ranks."""
        with self._lock:
            offsets = self._offsets_by_rank_count[rank_count]
            for _ in range(min(MAX_REUSE_CANDIDATES, len(offsets))):
                if self._is_reusable(offsets[-1]):
                    offset = offsets.pop()
                    break
                offsets.rotate()
            else:
                offset = self._job_header.allocate_offset(_compute_total_bytes(rank_count))
            if offset not in self._cached_mappings or self._cached_mappings[offset].is_dirty():
                self._job_header.file.reserve_range(offset, _compute_mapped_bytes(rank_count))
            segment = self.map_segment(offset, rank_count)
            segment.reset()
            offsets.append(offset)  # last, since `_is_reusable` can read only a segment that has been mapped
            return segment

    def map_segment(self, offset: int, rank_count: int) -> Segment:
        with self._lock:
            return self._cached_mappings.pop(offset, None) or Segment(self._job_header.file, offset, rank_count)

    def release_segment(self, segment: Segment, has_dirty_pages: bool) -> None:
        """Stop using `segment`. Set `has_dirty_pages` if this rank wrote past the first cache line of a slot."""
        if has_dirty_pages:
            segment.header.has_dirty_pages = True
        if self._job_header.fetch_add(segment.address + _CLOSED_COUNT_OFFSET, 1) + 1 == segment.rank_count:
            if segment.is_dirty():
                segment.discard()
            self._job_header.fetch_add(segment.address + _IS_REUSABLE_OFFSET, 1)
        with self._lock:
            self._cached_mappings[segment.offset] = segment
            if len(self._cached_mappings) > MAX_CACHED_MAPPINGS:
                del self._cached_mappings[next(iter(self._cached_mappings))]

    def close(self) -> None:
        self._cached_mappings.clear()

    def _is_reusable(self, offset: int) -> bool:
        if segment := self._cached_mappings.get(offset):
            return segment.header.is_reusable
        return bool(self._job_header.file.read_word(offset, _IS_REUSABLE_OFFSET))
