"""The byte ranges of a noncontiguous access, and the operations with which a two-phase write merges them."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from shoal.kernels import native

_scatter_ranges = native.get_function("scatter_ranges")
_serial_numbers = itertools.count(1)


class ByteRanges:
    """Non-empty ranges of `lengths` bytes at `offsets`. Their *packed* data is their contents, concatenated."""

    def __init__(self, offsets: np.ndarray, lengths: np.ndarray) -> None:
        self.table = np.empty((len(offsets), 2), np.int64)
        self.offsets, self.lengths = self.table.T
        self.offsets[:], self.lengths[:] = offsets, lengths
        self.count, self.total_bytes = len(offsets), int(lengths.sum())
        self.end_offset = int((offsets + lengths).max(initial=0))
        self.serial_number = next(_serial_numbers)
        """Unique within the process, and unlike `id`, never reused."""

    @cached_property
    def is_ascending(self) -> bool:
        """Whether each range starts at or after the end of the previous one."""
        return bool((self.offsets[1:] >= self.offsets[:-1] + self.lengths[:-1]).all())

    @cached_property
    def packed_offsets(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def split_at(self, boundaries: Sequence[int]) -> list["ByteRanges"]:
        """Clip these ascending ranges to each interval between successive `boundaries`, relative to its start."""
        end_offsets = self.offsets + self.lengths
        first_indices = np.searchsorted(end_offsets, boundaries[:-1], "right").tolist()
        end_indices = np.searchsorted(self.offsets, boundaries[1:]).tolist()
        clipped_ranges = []
        for (start, end), first, stop in zip(itertools.pairwise(boundaries), first_indices, end_indices, strict=True):
            offsets = np.maximum(self.offsets[first:stop], start)
            clipped_ranges.append(ByteRanges(offsets - start, np.minimum(end_offsets[first:stop], end) - offsets))
        return clipped_ranges

    def compute_packed_offsets(self, offsets: np.ndarray) -> np.ndarray:
        """Return the position in the packed data of each of `offsets`, which lie within these ascending ranges."""
        indices = np.searchsorted(self.offsets, offsets, "right") - 1
        return self.packed_offsets[indices] + offsets - self.offsets[indices]

    def scatter_bytes(self, packed: np.ndarray, packed_offset: int, unpacked: np.ndarray) -> None:
        """Copy the bytes `packed`, from `packed_offset` on, into these ranges of `unpacked`."""
        _scatter_ranges(self.table, packed, packed_offset, unpacked)


def compute_union(range_sets: Sequence[ByteRanges]) -> ByteRanges:
    """Return the fewest ascending ranges that cover the same bytes as `range_sets`, which may overlap."""
    offsets = np.concatenate([ranges.offsets for ranges in range_sets])
    lengths = np.concatenate([ranges.lengths for ranges in range_sets])
    order = np.argsort(offsets, kind="stable")
    offsets, end_offsets = offsets[order], np.maximum.accumulate((offsets + lengths)[order])
    is_boundary = np.ones(len(offsets) + 1, bool)
    is_boundary[1:-1] = offsets[1:] > end_offsets[:-1]
    return ByteRanges(offsets[is_boundary[:-1]], end_offsets[is_boundary[1:]] - offsets[is_boundary[:-1]])
