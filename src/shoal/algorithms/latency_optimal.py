"""The algorithms for short arrays. Each is a Bruck exchange, followed by steps that write the output.

In the exchange, each host's first rank gathers its ranks' inputs, combines them, and sends them to the other hosts.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from shoal.algorithms.bruck import BlockSizes, BruckPayload, KeyedBlocks, compute_frame_bytes
from shoal.algorithms.expressions import Integer, is_at_most, maximum
from shoal.algorithms.operands import CallBlocks, has_block
from shoal.algorithms.reduction import Reduction
from shoal.algorithms.schedule import EMPTY, BufferSlice, ScheduleBuilder


class BruckAlgorithm(NamedTuple):
    """A call as a Bruck exchange. The last two fields, equal on all ranks, decide whether it is selected."""

    payload: BruckPayload
    write_output: Callable[[KeyedBlocks], None]  # adds the steps that turn the received blocks into the output
    max_input_bytes: Integer  # the largest input of any rank
    bytes_by_host: Sequence[Integer]  # the maximum bytes that each host sends to any one other host


def plan_all_gather(builder: ScheduleBuilder, source: BufferSlice, outputs: Sequence[BufferSlice]) -> BruckAlgorithm:
    """Send each rank's `source` to every rank. A broadcast is the case in which only one of `outputs` is not empty."""

    def get_sizes(ranks: Sequence[int]) -> BlockSizes:
        return {rank: outputs[rank].size_bytes for rank in ranks if not outputs[rank].is_always_empty}

    def write_output(blocks: KeyedBlocks) -> None:
        for rank, output in enumerate(outputs):
            builder.add_copy(output, source if rank == builder.rank else blocks.get(rank, EMPTY))

    sizes_by_host = [get_sizes(ranks) for ranks in builder.placement.hosts]
    payload = BruckPayload(
        {builder.rank: source}, lambda rank: get_sizes([rank]), get_broadcast_sizes=sizes_by_host.__getitem__
    )
    max_input_bytes = maximum(*(output.size_bytes for output in outputs))
    return BruckAlgorithm(payload, write_output, max_input_bytes, [sum(sizes.values()) for sizes in sizes_by_host])


def plan_all_reduce(builder: ScheduleBuilder, operands: CallBlocks) -> BruckAlgorithm:
    """Send each host's partial result (the reduction of its ranks' inputs) to every host, for the final reduction."""
    reduction, host_count = Reduction(builder, operands.call), builder.placement.host_count
    input_bytes = operands.input.size_bytes
    partial_bytes = input_bytes * reduction.width_ratio

    def combine_inputs(blocks: KeyedBlocks) -> KeyedBlocks:
        return {builder.host_index: reduction.reduce_host([blocks[rank] for rank in builder.host_ranks])}

    def write_output(blocks: KeyedBlocks) -> None:
        reduction.reduce_partials(operands.output, [blocks[host_index] for host_index in range(host_count)])

    payload = BruckPayload(
        {builder.rank: operands.input},
        lambda rank: {rank: input_bytes},
        combine_inputs,
        get_broadcast_sizes=lambda host_index: {host_index: partial_bytes},
    )
    return BruckAlgorithm(payload, write_output, input_bytes, [partial_bytes] * host_count)


def plan_reduce_scatter(
    builder: ScheduleBuilder, reduction: Reduction, partitions: Sequence[BufferSlice], output: BufferSlice
) -> BruckAlgorithm:
    """Send rank i every host's partial result of `partitions[i]`. In a reduce, only the root has a partition."""
    hosts = builder.placement.hosts
    sizes = {owner: partition.size_bytes for owner, partition in enumerate(partitions) if not partition.is_always_empty}

    def combine_inputs(blocks: KeyedBlocks) -> KeyedBlocks:
        return {
            (builder.host_index, owner): reduction.reduce_host([blocks[rank, owner] for rank in builder.host_ranks])
            for owner in sizes
        }

    def get_unicast_sizes(origin: int, target: int) -> BlockSizes:
        return {(origin, owner): sizes[owner] * reduction.width_ratio for owner in hosts[target] if owner in sizes}

    def write_output(blocks: KeyedBlocks) -> None:
        if builder.rank in sizes:
            reduction.reduce_partials(output, [blocks[host_index, builder.rank] for host_index in range(len(hosts))])

    payload = BruckPayload(
        {(builder.rank, owner): partitions[owner] for owner in sizes},
        lambda rank: {(rank, owner): size_bytes for owner, size_bytes in sizes.items()},
        combine_inputs,
        get_unicast_sizes=get_unicast_sizes,
    )
    max_host_bytes = maximum(*(sum(get_unicast_sizes(0, target).values()) for target in range(len(hosts))))
    return BruckAlgorithm(payload, write_output, sum(sizes.values()), [max_host_bytes] * len(hosts))


def plan_scan(builder: ScheduleBuilder, operands: CallBlocks) -> BruckAlgorithm:
    """Compute the prefix reductions of each host's ranks, and send them to every host."""
    reduction, hosts = Reduction(builder, operands.call), builder.placement.hosts
    input_bytes = operands.input.size_bytes
    partial_bytes = input_bytes * reduction.width_ratio
    payload = BruckPayload(
        {builder.rank: operands.input},
        lambda rank: {rank: input_bytes},
        combine_inputs=lambda blocks: reduction.scan_host({rank: blocks[rank] for rank in builder.host_ranks}),
        get_broadcast_sizes=lambda host_index: dict.fromkeys(hosts[host_index], partial_bytes),
    )

    def write_output(blocks: KeyedBlocks) -> None:
        reduction.scan_partials(operands.output, builder.rank, blocks)

    return BruckAlgorithm(payload, write_output, input_bytes, [partial_bytes * len(ranks) for ranks in hosts])


def compute_slot_bytes(builder: ScheduleBuilder) -> int:
    """Return the size of a slot: the bytes that `plan_short_blocks` reserves for each (source, target) rank pair."""
    placement, limits = builder.placement, builder.limits
    if placement.size == 2:
        return limits.bruck_message_bytes  # a message has only one slot, whose padding is not sent
    slots_per_message = placement.host_count // 2 * placement.max_local_size**2  # host pairs times rank pairs
    slot_bytes = min(limits.max_padding_bytes, limits.bruck_message_bytes) // slots_per_message
    if placement.max_local_size == 1:
        return slot_bytes
    return min(slot_bytes, compute_frame_bytes(builder) // placement.size)


def select_short_block(block: BufferSlice, slot_bytes: int) -> BufferSlice:
    """Return `block` if it has at most `slot_bytes`, and an empty slice otherwise."""
    return block.resize(block.size_bytes * is_at_most(block.size_bytes, slot_bytes))


def plan_short_blocks(builder: ScheduleBuilder, operands: CallBlocks) -> BruckPayload:
    """Send the short blocks of a gather, a scatter or an all-to-all to other hosts, keyed by (source, target) rank.

    Only those two ranks know a block's length, so every pair has a slot of the same size. Longer blocks are omitted.
    """
    placement, slot_bytes = builder.placement, compute_slot_bytes(builder)

    def get_slot_sizes(sources: Sequence[int], targets: Sequence[int]) -> BlockSizes:
        return {
            (source, target): slot_bytes
            for source in sources
            for target in targets
            if placement.host_indices[source] != placement.host_indices[target]
            and has_block(operands.call, source, target)
        }

    return BruckPayload(
        {(builder.rank, target): select_short_block(block, slot_bytes) for target, block in enumerate(operands.inputs)},
        lambda rank: get_slot_sizes([rank], range(placement.size)),
        get_unicast_sizes=lambda origin, target: get_slot_sizes(placement.hosts[origin], placement.hosts[target]),
    )
