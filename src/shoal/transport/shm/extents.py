"""The free ranges of a heap, in segregated lists, so that allocating and freeing take constant time."""

from collections import defaultdict
from typing import NamedTuple


class Extent(NamedTuple):
    """The bytes from offset `start` up to offset `end` of an arena, one of the heap's mappings."""

    arena_index: int
    start: int
    end: int


class FreeExtents:
    """A set of extents in which adjacent ones are merged. The size class of an extent is the bit length of its size."""

    def __init__(self) -> None:
        self._by_start: dict[tuple[int, int], Extent] = {}
        self._by_end: dict[tuple[int, int], Extent] = {}
        self._by_size_class: defaultdict[int, dict[Extent, None]] = defaultdict(dict)

    def add_extent(self, extent: Extent) -> None:
        arena_index, start, end = extent
        if predecessor := self._by_end.get((arena_index, start)):
            self._remove_extent(predecessor)
            start = predecessor.start
        if successor := self._by_start.get((arena_index, end)):
            self._remove_extent(successor)
            end = successor.end
        self._by_start[arena_index, start] = self._by_end[arena_index, end] = merged = Extent(arena_index, start, end)
        self._by_size_class[(end - start).bit_length()][merged] = None

    def allocate_extent(self, size_bytes: int) -> Extent | None:
        """Remove and return an extent of `size_bytes`, or None. Only each size class's newest extent is tried."""
        for size_class, extents in sorted(self._by_size_class.items()):
            if not extents or size_class < size_bytes.bit_length():
                continue
            extent, _ = extents.popitem()  # pop and reinsert, since `reversed` would rescan deleted entries
            extents[extent] = None
            if extent.end - extent.start >= size_bytes:
                self._remove_extent(extent)
                if extent.start + size_bytes < extent.end:
                    self.add_extent(extent._replace(start=extent.start + size_bytes))
                return extent._replace(end=extent.start + size_bytes)
        return None

    def _remove_extent(self, extent: Extent) -> None:
        arena_index, start, end = extent
        del self._by_start[arena_index, start], self._by_end[arena_index, end]
        del self._by_size_class[(end - start).bit_length()][extent]
