"""The direct algorithm, which implements every collective on one host. Nothing here needs the GIL.

A step (round) copies one chunk of the data: a rank writes its input to its slot, a buffer in shared memory, and reads
from every peer's slot. A zero-copy chunk stays in the writer's shared array, and is unmapped until the reader maps it.
"""

from shoal.kernels.collectives.chunks import try_copy_chunk, try_reduce_chunk, write_input
from shoal.kernels.layout import CACHE_LINE_BYTES, COPY, NULL, SCAN, SLOT_PAYLOAD_BYTES, PlanStruct, SharedMemoryStruct
from shoal.kernels.primitives.rounding import round_down, round_up
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import unlikely

PAIR_CHUNK_BYTES = 128 << 10  # for two ranks. With 256 KiB, a step overflows Zen 3's L2 and takes 10% longer
# If only one of two ranks sends, the data is split into several steps, so that the two ranks' copies overlap.
MAX_PIPELINE_STEP_COUNT = 7
MIN_PIPELINE_STEP_BYTES = 24 << 10
PIPELINE_BUFFER_BYTES = 3 * PAIR_CHUNK_BYTES  # the range of a slot that those steps cycle through


@kernel
def compute_direct_chunk_bytes(state: SharedMemoryStruct) -> int:
    """Return the maximum bytes that one step sends to a peer. Ranks with matching calls compute the same value."""
    if state.is_one_way_pair:
        peer_block = state.blocks[1 - state.rank]
        total_bytes = peer_block.send_bytes + peer_block.recv_bytes
        # With an odd step count, a reply in the next call overwrites the cache lines that its rank has just read.
        step_count = min(total_bytes // MIN_PIPELINE_STEP_BYTES | 1, MAX_PIPELINE_STEP_COUNT)
        if unlikely(step_count > 1):
            return min(round_up(total_bytes // step_count + 1, CACHE_LINE_BYTES), PAIR_CHUNK_BYTES)
    if state.size == 2:
        return PAIR_CHUNK_BYTES
    if state.has_per_rank_input and state.size > 2:
        return round_down(SLOT_PAYLOAD_BYTES // (state.size - 1), CACHE_LINE_BYTES)
    return SLOT_PAYLOAD_BYTES


@kernel
def write_direct_step(state: SharedMemoryStruct) -> None:
    if unlikely(state.step_index > 1) and state.is_one_way_pair:
        # Overwriting a chunk that is still in the reader's cache is up to 80% slower than advancing through the slot.
        # The steps alternate between two slots, so each slot advances every second step.
        buffer_index = (state.step_index >> 1) % (PIPELINE_BUFFER_BYTES // state.chunk_bytes)
        state.payload_offset = CACHE_LINE_BYTES + buffer_index * state.chunk_bytes
    write_input(state)


@kernel
def copy_own_chunk(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Copy this rank's chunk to its output before it waits for its peers, so that the copy overlaps the wait.

    In the first step, `read_direct_step` makes this copy, since no output may change until the calls are verified.
    """
    if plan.operation == COPY and unlikely(state.step_index):
        try_copy_chunk(state, state.rank)


@kernel
def read_direct_step(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Copy or reduce the peers' chunks into the output. Return False if one is unmapped: the caller must retry."""
    if plan.operation != COPY:
        state.targets[0] = state.blocks[state.rank].recv_address + state.chunk_offset
        return try_reduce_chunk(state, plan, state.rank + 1 if plan.operation == SCAN else state.size, NULL)
    # Each rank starts with another writer, since concurrent reads of one process's private memory contend for locks.
    for index in range(state.rank + (state.step_index != 0), state.rank + state.size):
        if not try_copy_chunk(state, index if index < state.size else index - state.size):
            return False
    return True
