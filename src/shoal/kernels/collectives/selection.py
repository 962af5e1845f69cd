"""Starting a collective on one host. The selection of its algorithm must use only values that all ranks share.

A plan holds a call's validated arguments, and a block is the data for one rank. A step (round) copies one chunk of each
block through the ranks' slots, their buffers in shared memory. A threshold marked as modelled comes from counting cache
lines and context switches, not from timings.
"""

from typing import cast

from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.collectives.combined import count_input_bytes, count_result_bytes
from shoal.kernels.collectives.direct import compute_direct_chunk_bytes
from shoal.kernels.collectives.hierarchical import compute_hierarchical_chunk_bytes, load_cache_domains
from shoal.kernels.collectives.partitioned import partition_blocks
from shoal.kernels.collectives.single_copy import can_use_single_copy, should_use_single_copy, start_timing
from shoal.kernels.collectives.slots import get_slot_address, select_payload_offset
from shoal.kernels.collectives.zero_copy import NOT_SHARED, find_file_offset
from shoal.kernels.cpython.cpython_api import get_bytes_data, incref, set_reference
from shoal.kernels.layout import (
    ALL_REDUCE,
    ALL_TO_ALL,
    CACHE_LINE_BYTES,
    COMBINED,
    COPY,
    DIRECT,
    HIERARCHICAL,
    IN_JOB_FILE,
    IN_PROCESS,
    IN_SLOT,
    PARTITIONED,
    SCAN,
    SLOT_PAYLOAD_BYTES,
    TO_ROOT,
    WORD_BYTES,
    ZERO_COPY_THRESHOLD_BYTES,
    PlanStruct,
    PyObject,
    SharedMemoryStruct,
    WordArray,
)
from shoal.kernels.primitives.hashing import compute_signature
from shoal.kernels.primitives.rounding import divide_rounding_up, round_up
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import likely, prefetch_to_write, unlikely

PARTITION_THRESHOLD_BYTES = 16 << 10  # if a rank reads at most this many bytes, a second step is slower
# Modelled. An input of up to two cache lines uses COMBINED at any group size, since partitioning would save nothing.
MIN_COMBINED_INPUT_BYTES = 2 * CACHE_LINE_BYTES
CONTEXT_SWITCH_BYTES = 32 << 10  # modelled: the bytes that a core reduces during a context switch
# Modelled: a concatenated result then has at most 1/4 as many cache lines as there are ranks.
COMBINED_GATHER_BYTES_PER_RANK = CACHE_LINE_BYTES // 4
# Modelled. For a smaller block or cache domain, the second step costs more than the saved transfers.
HIERARCHY_THRESHOLD_BYTES = 32 << 10
MIN_DOMAIN_SIZE = 4
# An all-reduce overwrites the array that its peers read. Below this size, that invalidation costs more than a copy.
IN_PLACE_ZERO_COPY_THRESHOLD_BYTES = 256 << 10
SMALL_CALL_BYTES = 128 << 10  # summed over all ranks. Copying this many bytes takes a few microseconds


@kernel
def should_combine(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Return whether the last rank to arrive should compute the result for all ranks."""
    if plan.pattern == TO_ROOT or (plan.operation == COPY and (plan.pattern != ALL_TO_ALL or plan.has_per_rank_input)):
        return False  # only one rank reads many peers, or no two ranks need the same result
    result_bytes, max_chunk_bytes = count_result_bytes(state, plan), state.process.max_chunk_bytes
    if plan.operation == COPY:
        return 0 < result_bytes <= min(COMBINED_GATHER_BYTES_PER_RANK * state.size, max_chunk_bytes)
    max_input_bytes = max(MIN_COMBINED_INPUT_BYTES, PARTITION_THRESHOLD_BYTES // (state.size - 1))
    if state.oversubscribed_core_count and plan.operation >= ALL_REDUCE:  # an all-reduce, a reduce or a scan
        # The other cores are idle while one combines, but a second step would cost every rank a context switch.
        max_input_bytes = max(max_input_bytes, CONTEXT_SWITCH_BYTES // max(1, state.oversubscribed_core_count - 1))
    is_small = count_input_bytes(state, plan) <= min(max_input_bytes, max_chunk_bytes)
    return is_small and 0 < result_bytes <= SLOT_PAYLOAD_BYTES


@kernel
def should_use_hierarchy(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Return whether the ranks of a domain (last-level cache or NUMA node) should divide its cross-domain reads."""
    if plan.operation != COPY or plan.has_per_rank_input or plan.pattern == TO_ROOT:
        return False
    if state.oversubscribed_core_count or not MIN_DOMAIN_SIZE <= state.min_domain_size < state.size:
        return False
    mean_block_bytes = count_result_bytes(state, plan) // (state.size if plan.pattern == ALL_TO_ALL else 1)
    return mean_block_bytes >= min(HIERARCHY_THRESHOLD_BYTES, state.process.max_chunk_bytes)


@kernel
def should_partition(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Return whether each rank should reduce one partition of the inputs, rather than all of them."""
    # Between two ranks, a reduce or a scan sends the data one way once, which partitioning cannot improve.
    if plan.operation < ALL_REDUCE or (state.size == 2 and plan.operation != ALL_REDUCE):
        return False
    read_bytes = state.blocks[plan.root].send_bytes * (state.size - 1)
    return read_bytes > min(PARTITION_THRESHOLD_BYTES, state.process.max_chunk_bytes)


@kernel
def select_algorithm(state: SharedMemoryStruct, plan: PlanStruct) -> int:
    if unlikely(state.has_arrival_tree):  # a tree barrier, which only a large group has
        # Each rank stores its CPU binding before its first step, so `state.placements` is complete after any step.
        if state.sequence_number and not state.min_domain_size:
            state.oversubscribed_core_count = state.placements[0].oversubscribed_core_count
            load_cache_domains(state)
        if should_combine(state, plan):
            return COMBINED
        if should_use_hierarchy(state, plan):
            return HIERARCHICAL
    return PARTITIONED if unlikely(should_partition(state, plan)) else DIRECT


@kernel
def can_use_zero_copy(state: SharedMemoryStruct, plan: PlanStruct, max_send_bytes: int) -> bool:
    """Return whether peers should read this rank's input array directly in shared memory. Ranks need not agree."""
    if (
        likely(not state.process.arena_count)
        or max_send_bytes < ZERO_COPY_THRESHOLD_BYTES
        or state.algorithm == COMBINED
    ):
        return False
    # Peers must not read bytes that this rank overwrites in the same step.
    if plan.operation == SCAN or (plan.operation == ALL_REDUCE and state.algorithm != PARTITIONED):
        return False
    # On Zen 3, two ranks all-reduce as fast through their slots, and 2.5 times as fast if they share no cache.
    if plan.operation == ALL_REDUCE and state.size == 2:
        return False
    for rank in range(state.size):
        block = state.blocks[rank]
        if block.send_bytes and find_file_offset(state.process, block.send_address, block.send_bytes) == NOT_SHARED:
            return False
    if plan.operation != ALL_REDUCE:
        return True
    local_block = state.blocks[state.rank]
    is_output_shared = find_file_offset(state.process, local_block.recv_address, local_block.recv_bytes) != NOT_SHARED
    return is_output_shared and max_send_bytes >= IN_PLACE_ZERO_COPY_THRESHOLD_BYTES


@kernel
def configure_algorithm(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Select the algorithm, and set the fields of `state` that depend on it."""
    algorithm = state.algorithm = select_algorithm(state, plan)
    stores_all_prefixes = plan.operation == SCAN and algorithm != DIRECT
    state.reduction_address = plan.scan_address if stores_all_prefixes else plan.reduction_address
    state.has_per_rank_input = plan.has_per_rank_input or algorithm == PARTITIONED
    state.has_two_steps_per_chunk = algorithm >= PARTITIONED
    state.is_one_way_pair = False
    if unlikely(algorithm == PARTITIONED):
        partition_blocks(state, plan.root)
    elif state.size == 2:
        peer_block = state.blocks[1 - state.rank]
        state.is_one_way_pair = (peer_block.send_bytes == 0) != (peer_block.recv_bytes == 0)
    if unlikely(algorithm == HIERARCHICAL):
        chunk_bytes = compute_hierarchical_chunk_bytes(state, plan)
    else:
        chunk_bytes = SLOT_PAYLOAD_BYTES if algorithm == COMBINED else compute_direct_chunk_bytes(state)
    state.chunk_bytes = min(chunk_bytes, state.process.max_chunk_bytes)


@kernel
def begin_collective(state: SharedMemoryStruct, plan_object: PyObject, counts: PyObject, view: PyObject) -> None:
    """Start the call whose `state.blocks` have been assigned. It needs the GIL, and retains its arguments in `state`.

    `counts` is bytes with the send and then the receive counts. `view` is NULL, or the StridedView of an in-place call,
    whose blocks lie in a staging buffer that each step packs and unpacks.
    """
    plan = get_plan(plan_object)
    # The next slot's header is still in the peers' caches. A prefetch here saves 30 ns, and an earlier one nothing.
    prefetch_to_write(get_slot_address(state, state.rank, state.sequence_number + 1))
    set_reference(get_address(state.plan), incref(plan_object))
    set_reference(get_address(state.counts), incref(counts))
    set_reference(get_address(state.strided_view), incref(view))
    state.staging_address = state.blocks[0].send_address
    configure_algorithm(state, plan)
    max_send_bytes, max_block_bytes, total_recv_bytes = 0, 0, 0
    for rank in range(state.size):
        block = state.blocks[rank]
        max_block_bytes = max(max_block_bytes, block.send_bytes, block.recv_bytes)
        total_recv_bytes += block.recv_bytes
        if rank != state.rank:
            max_send_bytes = max(max_send_bytes, block.send_bytes)
    is_zero_copy = can_use_zero_copy(state, plan, max_send_bytes)
    state.input_location = IN_JOB_FILE if is_zero_copy else IN_SLOT

    chunk_bytes = state.chunk_bytes
    written_bytes = max_block_bytes if state.has_two_steps_per_chunk else max_send_bytes
    alignment = WORD_BYTES if written_bytes < CACHE_LINE_BYTES else CACHE_LINE_BYTES
    peer_buffer_bytes = min(chunk_bytes, round_up(written_bytes, alignment))
    state.stride_bytes = peer_buffer_bytes if state.has_per_rank_input else 0
    state.payload_offset = select_payload_offset(state, max(peer_buffer_bytes, state.stride_bytes * (state.size - 1)))

    chunk_count = 1 if max_block_bytes <= chunk_bytes else divide_rounding_up(max_block_bytes, chunk_bytes)
    # A zero-copy call has one more step, after which no peer reads this rank's array.
    state.step_count = (chunk_count << state.has_two_steps_per_chunk) + is_zero_copy
    state.call_index += 1
    if unlikely(chunk_count > 1) and can_use_single_copy(state, plan):
        state.step_count = chunk_count + 1
        start_timing(state, plan)
        if not is_zero_copy and max_send_bytes > chunk_bytes and should_use_single_copy(state):
            state.input_location = IN_PROCESS
    state.is_small = max_block_bytes * state.size <= SMALL_CALL_BYTES
    state.exceeds_cache = plan.operation == COPY and total_recv_bytes > state.process.cache_bytes
    # Including the algorithm in the call's checksum makes differing selections an error, not a wrong result.
    seed = plan.seed ^ state.algorithm
    state.signature = compute_signature(seed, state.rank, state.size, cast(WordArray[int], get_bytes_data(counts)))
    state.step_index = state.chunk_offset = 0
    state.is_published = False
