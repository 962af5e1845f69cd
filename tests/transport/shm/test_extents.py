from hypothesis import given
from hypothesis import strategies as st

from shoal.transport.shm.extents import Extent, FreeExtents

ARENA = Extent(0, 0, 4096)


@given(st.lists(st.tuples(st.booleans(), st.integers(1, 60)), max_size=60))
def test_extents_in_use_never_overlap_and_freed_extents_are_merged(operations):
    free_extents, allocated_extents = FreeExtents(), []
    free_extents.add_extent(ARENA)
    for is_freeing, size_bytes in operations:
        if is_freeing and allocated_extents:
            free_extents.add_extent(allocated_extents.pop(size_bytes % len(allocated_extents)))
        else:
            extent = free_extents.allocate_extent(size_bytes)
            assert extent.end - extent.start == size_bytes
            assert all(other.end <= extent.start or extent.end <= other.start for other in allocated_extents)
            allocated_extents.append(extent)
    for extent in allocated_extents:
        free_extents.add_extent(extent)
    assert free_extents.allocate_extent(ARENA.end) == ARENA
    assert free_extents.allocate_extent(1) is None
