"""The partitioned algorithm, for a large all-reduce, reduce or scan. A rank's traffic is independent of group size.

Each chunk of the data takes two steps (rounds), through each rank's slot, a buffer in shared memory. First, each rank
reduces one partition of every input, in rank order. Second, the ranks copy the results. Nothing here needs the GIL.
"""

from typing import cast

from shoal.kernels.collectives.chunks import (
    get_chunk_bytes,
    get_next_payload,
    get_peer_buffer,
    try_copy_chunk,
    try_reduce_chunk,
    write_header,
    write_input,
)
from shoal.kernels.collectives.zero_copy import find_file_offset
from shoal.kernels.layout import (
    ALL_REDUCE,
    CACHE_LINE_BYTES,
    IN_JOB_FILE,
    IN_SLOT,
    NULL,
    REDUCE,
    SCAN,
    PlanStruct,
    SharedMemoryStruct,
    WordArray,
)
from shoal.kernels.primitives.rounding import divide_rounding_up, round_up
from shoal.kernels.toolchain.declarations import kernel


@kernel
def partition_blocks(state: SharedMemoryStruct, root: int) -> None:
    """Set each `state.blocks[rank]` to the partition that `rank` reduces. `state.blocks[root]` is the full array."""
    full_block = state.blocks[root]
    send_address, recv_address, total_bytes = full_block.send_address, full_block.recv_address, full_block.send_bytes
    partition_bytes = round_up(divide_rounding_up(total_bytes, state.size), CACHE_LINE_BYTES)
    for rank in range(state.size):
        block, offset = state.blocks[rank], rank * partition_bytes
        block.send_address, block.recv_address = send_address + offset, recv_address + offset
        block.send_bytes = block.recv_bytes = max(0, min(partition_bytes, total_bytes - offset))


@kernel
def is_result_in_slot(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Return whether the result is copied to the next slot. If not, peers read the output array in shared memory."""
    return not (plan.operation == ALL_REDUCE and state.input_location == IN_JOB_FILE)


@kernel
def write_partitioned_step(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Prepare this rank's next slot: its input in an even step, and its result or the result's offset in an odd one."""
    read_cost_offset = 0  # no reader times its copy of a result
    if state.step_index & 1 == 0:
        write_input(state)
    elif is_result_in_slot(state, plan):
        stride_bytes = state.stride_bytes if plan.operation == SCAN else 0
        write_header(state, stride_bytes, IN_SLOT, read_cost_offset)
    else:
        own_block = state.blocks[state.rank]
        address, size_bytes = own_block.recv_address + state.chunk_offset, get_chunk_bytes(state, own_block.recv_bytes)
        cast(WordArray[int], get_next_payload(state))[0] = find_file_offset(state.process, address, size_bytes)
        stride_bytes = 0
        write_header(state, stride_bytes, IN_JOB_FILE, read_cost_offset)


@kernel
def try_reduce_partition(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    output, next_payload = state.blocks[state.rank].recv_address + state.chunk_offset, get_next_payload(state)
    if plan.operation == SCAN:
        for reader in range(state.size):
            state.targets[reader] = get_peer_buffer(next_payload, state.stride_bytes, state.rank, reader)
        state.targets[state.rank] = output
    else:
        state.targets[0] = next_payload if plan.operation == REDUCE and state.rank != plan.root else output
    second_target = next_payload if plan.operation == ALL_REDUCE and is_result_in_slot(state, plan) else NULL
    return try_reduce_chunk(state, plan, state.size, second_target)


@kernel
def read_partitioned_step(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Read the peers' slots. Return False if a chunk is in memory that is not mapped yet: the caller must retry."""
    if state.step_index & 1 == 0:
        return try_reduce_partition(state, plan)
    if plan.operation == REDUCE and state.rank != plan.root:
        return True
    for writer in range(state.size):  # noqa: SIM110
        if writer != state.rank and not try_copy_chunk(state, writer):
            return False
    return True
