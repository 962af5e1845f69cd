"""The combined algorithm, for a small all-reduce, scan, reduce-scatter or all-gather among many ranks on one host.

Each rank writes its complete input to its slot, a buffer in shared memory. The last rank to arrive reduces the inputs
in rank order, or concatenates them, and writes the result to the release slot, which every rank reads. The call thus
takes one step (round), and its cache line transfers are linear in the number of ranks. Nothing here needs the GIL.
"""

from shoal.kernels.collectives.chunks import copy_to_output, get_next_payload, pack_input, write_header
from shoal.kernels.collectives.slots import get_slot_address, get_slot_header, select_payload_offset
from shoal.kernels.layout import COPY, NULL, SCAN, Address, PlanStruct, SharedMemoryStruct
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import call_reduction


@kernel
def sum_send_bytes(state: SharedMemoryStruct, rank_count: int) -> int:
    """Return the bytes that this rank sends to the first `rank_count` ranks."""
    total_bytes = 0
    for rank in range(rank_count):
        total_bytes += state.blocks[rank].send_bytes
    return total_bytes


@kernel
def count_input_bytes(state: SharedMemoryStruct, plan: PlanStruct) -> int:
    return sum_send_bytes(state, state.size) if plan.has_per_rank_input else state.blocks[plan.root].send_bytes


@kernel
def count_result_bytes(state: SharedMemoryStruct, plan: PlanStruct) -> int:
    """Return the size of the result in the release slot. All ranks with matching calls compute the same size."""
    if plan.operation != COPY:
        return count_input_bytes(state, plan) * (state.size if plan.operation == SCAN else 1)
    total_bytes = 0
    for rank in range(state.size):
        total_bytes += state.blocks[rank].recv_bytes
    return total_bytes


@kernel
def get_published_payload(state: SharedMemoryStruct, writer: int) -> Address:
    """Return the address of the payload of `writer` in this step. The release slot's `writer` is `state.size`."""
    payload_offset = get_slot_header(state, writer, state.sequence_number).payload_offset
    return get_slot_address(state, writer, state.sequence_number) + payload_offset


@kernel
def write_combined_step(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    if state.strided_view:
        pack_input(state)
    state.payload_offset = select_payload_offset(state, count_input_bytes(state, plan))
    target = get_next_payload(state)
    # If all ranks are sent the same data, copy only the block of `plan.root`, which is the last rank.
    for rank in range(0 if plan.has_per_rank_input else plan.root, state.size):
        copy_bytes(target, state.blocks[rank].send_address, state.blocks[rank].send_bytes)
        target += state.blocks[rank].send_bytes
    write_header(state, 0, False, 0)  # no stride between readers, not zero-copy, and no timing of the copy


@kernel
def combine_inputs(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Write the result to the release slot. Every rank must have arrived, and the ranks' calls must match."""
    release_header = get_slot_header(state, state.size, state.sequence_number)
    payload_offset = select_payload_offset(state, count_result_bytes(state, plan))
    result_address = get_slot_address(state, state.size, state.sequence_number) + payload_offset
    for writer in range(state.size):
        state.sources[writer] = get_published_payload(state, writer)
    if plan.operation == COPY:
        for writer in range(state.size):
            copy_bytes(result_address, state.sources[writer], state.blocks[writer].recv_bytes)
            result_address += state.blocks[writer].recv_bytes
    else:
        input_bytes = count_input_bytes(state, plan)
        for reader in range(state.size if plan.operation == SCAN else 1):
            state.targets[reader] = result_address + reader * input_bytes
        reduction, element_count = state.reduction_address, input_bytes // plan.itemsize
        divisor, second_target = state.size, NULL
        call_reduction(reduction, state.targets, state.sources, state.size, element_count, divisor, second_target)
    release_header.payload_offset = payload_offset


@kernel
def read_combined_step(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    source, own_block = get_published_payload(state, state.size), state.blocks[state.rank]
    if plan.operation == COPY:
        for writer in range(state.size):
            block = state.blocks[writer]
            copy_to_output(state, writer, block.recv_address, source, block.recv_bytes)
            source += block.recv_bytes
        return
    if plan.operation == SCAN:
        source += state.rank * own_block.recv_bytes
    elif plan.has_per_rank_input:
        source += sum_send_bytes(state, state.rank)
    copy_to_output(state, state.rank, own_block.recv_address, source, own_block.recv_bytes)
