"""Counting the ranks that have arrived at a step (one round of a collective on one host) in a tree of counters.

Each node counts up to ARRIVAL_TREE_RADIX children, and the last child to arrive continues to the parent. The rank that
completes the root publishes the release slot, the one shared buffer that all ranks poll. No rank waits for its subtree,
so with more ranks than cores, each rank needs to be scheduled only once per step. Nothing here needs the GIL.
"""

from shoal.kernels.collectives.slots import get_slot_header
from shoal.kernels.layout import ARRIVAL_TREE_RADIX, SharedMemoryStruct
from shoal.kernels.primitives.rounding import divide_rounding_up
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import fetch_add, fetch_max


@kernel
def arrive_at_tree(state: SharedMemoryStruct) -> bool:
    """Record this rank's arrival, which publishes its slot (its shared buffer). Return whether this rank was the last.

    In a call's first step, the last rank stores two values in the release slot's header: the largest step count (0
    if none exceeds 1), and the sum of the signatures, checksums designed to sum to 0 if the ranks' calls match.
    """
    signature, step_count = (state.signature, state.step_count) if state.step_index == 0 else (0, 0)
    index, level_size = state.rank, state.size  # this rank's position in the current level, and that level's length
    first_node_index = 0
    while level_size > 1:
        index //= ARRIVAL_TREE_RADIX
        node = state.arrival_nodes[first_node_index + index]
        if signature:
            fetch_add(get_address(node.signature), signature)
        if step_count > 1:
            fetch_max(get_address(node.step_count), step_count)
        child_count = min(ARRIVAL_TREE_RADIX, level_size - index * ARRIVAL_TREE_RADIX)
        # This atomic publishes the writes to this subtree's slots, and acquires those of the earlier children.
        if fetch_add(get_address(node.arrival_count), 1) + 1 < child_count:
            return False
        signature, step_count = node.signature, node.step_count
        node.arrival_count = node.signature = node.step_count = 0  # no rank arrives again until this step is complete
        level_size = divide_rounding_up(level_size, ARRIVAL_TREE_RADIX)
        first_node_index += level_size
    release_header = get_slot_header(state, state.size, state.sequence_number)  # the slot after those of the ranks
    release_header.signature, release_header.step_count = signature, step_count
    return True
