"""Chunk operations that all algorithms on one host share. Nothing here needs the GIL.

A block is the data sent to one rank, and a chunk is the part of a block that one step (round) copies. In a step, each
rank writes a header and a payload to its slot, a buffer in shared memory. A zero-copy payload holds only the offset of
the chunk in the job's shared file. Such a chunk is unmapped if it ends beyond the reader's mapping of that file. A
single-copy payload holds only the chunk's address in the writer's process.
"""

from typing import cast

from shoal.kernels.collectives.single_copy import read_chunk_from_process, write_process_address
from shoal.kernels.collectives.slots import get_payload_address, get_slot_address, get_slot_header
from shoal.kernels.collectives.zero_copy import find_file_offset, find_mapped_address
from shoal.kernels.layout import (
    IN_JOB_FILE,
    IN_SLOT,
    NULL,
    PAGE_BYTES,
    SLOT_COPY_TABLE_OFFSET,
    TO_MEMORY,
    Address,
    PlanStruct,
    ProcessAddress,
    SharedMemoryStruct,
    WordArray,
)
from shoal.kernels.primitives.copying import (
    copy_bytes,
    copy_from_peer,
    copy_in_direction,
    copy_to_peer,
    measure_read,
    try_short_copy,
)
from shoal.kernels.primitives.strides import PACK, UNPACK, copy_view_range
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import call_reduction, likely, unlikely


@kernel
def get_chunk_bytes(state: SharedMemoryStruct, block_bytes: int) -> int:
    """Return the size of the current chunk of a block of `block_bytes`."""
    return max(0, min(state.chunk_bytes, block_bytes - state.chunk_offset))


@kernel
def get_peer_buffer(payload_address: Address, stride_bytes: int, writer: int, reader: int) -> Address:
    """Return the address of the buffer for `reader` in a payload, which has a buffer for each rank but `writer`."""
    return payload_address + stride_bytes * (reader - 1 if reader > writer else reader)


@kernel
def get_next_payload(state: SharedMemoryStruct) -> Address:
    """Return the address of the payload that this rank publishes next."""
    return get_payload_address(state, state.rank, state.sequence_number + 1, state.payload_offset)


@kernel
def get_copy_table(state: SharedMemoryStruct, writer: int) -> Address:
    """Return the address of the timings from which `writer` selects a memcpy implementation in the current call.

    A call between two ranks in which only one sends uses the table in the writer's second slot. That writer
    overwrites cache lines that it has not just read, so another implementation may be the fastest.
    """
    return get_slot_address(state, writer, state.is_one_way_pair) + SLOT_COPY_TABLE_OFFSET


@kernel
def write_header(state: SharedMemoryStruct, stride_bytes: int, data_location: int, read_cost_offset: int) -> None:
    """Write the `SlotHeader` that this rank publishes next, except for its sequence number.

    `read_cost_offset` is where in the copy table the reader must record its read time, or 0 if the copy is not timed.
    """
    header = get_slot_header(state, state.rank, state.sequence_number + 1)
    header.signature, header.step_count, header.payload_offset = state.signature, state.step_count, state.payload_offset
    header.stride_bytes, header.data_location, header.read_cost_offset = stride_bytes, data_location, read_cost_offset


@kernel
def pack_input(state: SharedMemoryStruct) -> None:
    """Copy the current chunks from `state.strided_view`, a non-contiguous array, to its contiguous staging buffer."""
    for reader in range(state.size):
        block = state.blocks[reader]
        address, size_bytes = block.send_address + state.chunk_offset, get_chunk_bytes(state, block.send_bytes)
        copy_view_range(state.strided_view, address - state.staging_address, address, size_bytes, PACK)
        if block.send_bytes and not state.has_per_rank_input:
            break  # every reader is sent the same bytes


@kernel
def write_input_reference(state: SharedMemoryStruct, target: Address, source: Address, size_bytes: int) -> None:
    """Write to `target` where a peer finds the `size_bytes` at `source`."""
    if state.input_location == IN_JOB_FILE:
        cast(WordArray[int], target)[0] = find_file_offset(state.process, source, size_bytes)
    else:
        write_process_address(state, cast(ProcessAddress, target), source)


@kernel
def write_input(state: SharedMemoryStruct) -> None:
    """Write the next slot, with the current chunk of the input for each peer."""
    if unlikely(state.strided_view):
        pack_input(state)
    payload_address, read_cost_offset = get_next_payload(state), 0
    for reader in range(state.size):
        block = state.blocks[reader]
        source, size_bytes = block.send_address + state.chunk_offset, get_chunk_bytes(state, block.send_bytes)
        if reader == state.rank or not size_bytes:
            continue
        target = get_peer_buffer(payload_address, state.stride_bytes, state.rank, reader)
        if unlikely(state.input_location != IN_SLOT):
            write_input_reference(state, target, source, size_bytes)
        elif not try_short_copy(target, source, size_bytes):
            table_address = get_copy_table(state, state.rank)
            read_cost_offset |= copy_to_peer(table_address, target, source, size_bytes, target == payload_address)
        if state.stride_bytes == 0:
            break  # all readers share one buffer
    write_header(state, state.stride_bytes, state.input_location, read_cost_offset)


@kernel
def locate_chunk(state: SharedMemoryStruct, writer: int, size_bytes: int) -> Address:
    """Return the address of the `size_bytes` that `writer` sends this rank in this step, or NULL if unmapped.

    A chunk in the private memory of `writer` is first read into the output.
    """
    if writer == state.rank:
        return state.blocks[writer].send_address + state.chunk_offset
    header = get_slot_header(state, writer, state.sequence_number)
    payload_address = get_payload_address(state, writer, state.sequence_number, header.payload_offset)
    source = get_peer_buffer(payload_address, header.stride_bytes, writer, state.rank)
    if unlikely(header.read_cost_offset) and source == payload_address:
        # The writer has timed its copy of this buffer, and needs the read time to compare implementations.
        measure_read(get_copy_table(state, writer), header.read_cost_offset, source, size_bytes)
    if likely(header.data_location == IN_SLOT):
        return source
    if header.data_location == IN_JOB_FILE:
        return find_mapped_address(state.process, cast(WordArray[int], source)[0], size_bytes)
    return read_chunk_from_process(state, writer, cast(ProcessAddress, source))


@kernel
def copy_to_output(state: SharedMemoryStruct, writer: int, target: Address, source: Address, size_bytes: int) -> None:
    """Copy data of the rank `writer` to `target` in the output, or to the matching range of `state.strided_view`."""
    if unlikely(state.strided_view):
        copy_view_range(state.strided_view, target - state.staging_address, source, size_bytes, UNPACK)
    elif unlikely(state.exceeds_cache):
        # The copy prefetches `next_source`: the input of the next step if there is one.
        block, next_offset = state.blocks[writer], state.chunk_offset + state.chunk_bytes
        has_next_input = writer != state.rank and state.input_location == IN_SLOT and next_offset < block.send_bytes
        next_source = block.send_address + next_offset if has_next_input else source + PAGE_BYTES
        copy_in_direction(TO_MEMORY, target, source, size_bytes, next_source)
    elif writer == state.rank:
        copy_bytes(target, source, size_bytes)
    else:
        copy_from_peer(target, source, size_bytes)


@kernel
def try_copy_chunk(state: SharedMemoryStruct, writer: int) -> bool:
    """Copy the current chunk from `writer` to its block of the output. Return False if the chunk is unmapped."""
    block = state.blocks[writer]
    target, size_bytes = block.recv_address + state.chunk_offset, get_chunk_bytes(state, block.recv_bytes)
    if not size_bytes:
        return True
    source = locate_chunk(state, writer, size_bytes)
    if source and source != target:
        copy_to_output(state, writer, target, source, size_bytes)
    return source != NULL


@kernel
def try_reduce_chunk(state: SharedMemoryStruct, plan: PlanStruct, source_count: int, second_target: Address) -> bool:
    """Reduce the current chunk from the first `source_count` ranks into `state.targets`.

    Also store the result at `second_target`, unless that is NULL. If a chunk is unmapped, only return False.
    """
    own_block = state.blocks[state.rank]
    size_bytes = get_chunk_bytes(state, own_block.recv_bytes)
    if not size_bytes:
        return True
    for writer in range(source_count):
        state.sources[writer] = locate_chunk(state, writer, size_bytes)
        if not state.sources[writer]:
            return False
    reduction, element_count, divisor = state.reduction_address, size_bytes // plan.itemsize, source_count
    call_reduction(reduction, state.targets, state.sources, source_count, element_count, divisor, second_target)
    if unlikely(state.strided_view) and plan.writes_output:
        output = own_block.recv_address + state.chunk_offset
        copy_view_range(state.strided_view, output - state.staging_address, output, size_bytes, UNPACK)
    return True
