"""The algorithms for long arrays. A byte crosses the network once per destination host, from the user's buffer.

Each is a pipeline of chunks: one stage starts a chunk's transfers, and the next stage waits for them an iteration
later. All ranks run the iterations in the same order, and wait only for transfers that both ends start earlier in that
order, so no algorithm can deadlock. A rank's proxy on a remote host is the rank there with which it exchanges data. A
reduction is divided into partitions, and each partition's owner is the rank that computes its final result.
"""

from collections.abc import Iterator, Sequence
from itertools import batched

from shoal.algorithms.expressions import Integer, divide_rounding_up, is_at_most, maximum, minimum, specialize
from shoal.algorithms.operands import CallBlocks
from shoal.algorithms.reduction import Reduction
from shoal.algorithms.schedule import EMPTY, BufferSlice, ScheduleBuilder
from shoal.core.call import Call
from shoal.kernels.layout import CACHE_LINE_BYTES

MIN_CHUNK_BYTES = 64 << 10

type Blocks = Sequence[BufferSlice]
"""A block for each rank of the group."""


def add_all_to_all(builder: ScheduleBuilder, inputs: Blocks, outputs: Blocks) -> None:
    """Send `inputs[rank]` directly to each rank, and receive `outputs[rank]` from it."""
    chunk_bytes = _compute_chunk_bytes(builder, builder.placement.size)
    remote_blocks = [blocks[rank] for rank in _list_remote_ranks(builder) for blocks in (inputs, outputs)]
    with builder.open_pipeline(maximum(1, _count_chunks(remote_blocks, chunk_bytes))) as chunk_index:
        input_chunks, output_chunks = (_get_chunks(blocks, chunk_index, chunk_bytes) for blocks in (inputs, outputs))
        _add_remote_exchange(builder, input_chunks, output_chunks)
        # The ranks of a host do not know each other's lengths, so local blocks are copied unsplit, in iteration 0.
        _add_local_exchange(builder, inputs, outputs, condition=is_at_most(chunk_index, 0))
        builder.add_wait(builder.start_next_stage())


def add_broadcast(builder: ScheduleBuilder, root: int, source: BufferSlice, output: BufferSlice) -> None:
    """Send `source` along a chain of hosts if there is a chunk for each hop, and otherwise down a binary tree."""
    placement, chunk_bytes = builder.placement, builder.limits.chunk_bytes
    host_count = placement.host_count
    root_host = placement.host_indices[root]
    chunk_count = _count_chunks([output], chunk_bytes)
    fan_out = 1 if host_count == 2 or specialize(is_at_most(host_count - 1, chunk_count)) else 2
    tree_index = (builder.host_index - root_host) % host_count
    proxy_rank = placement.get_proxy_rank(root, builder.host_index)
    with builder.open_pipeline(chunk_count) as chunk_index:
        chunk = (source if builder.rank == root else output).get_chunk(chunk_index, chunk_bytes)
        if builder.rank == proxy_rank and tree_index > 0:  # receive from the parent host
            builder.add_receive(placement.get_proxy_rank(root, root_host + (tree_index - 1) // fan_out), chunk)
        builder.add_wait(builder.start_next_stage())
        if builder.rank == proxy_rank:
            for child_index in range(tree_index * fan_out + 1, min(host_count, (tree_index + 1) * fan_out + 1)):
                builder.add_send(placement.get_proxy_rank(root, root_host + child_index), chunk)
        builder.add_local_broadcast(chunk, placement.local_ranks[proxy_rank])
    if builder.rank == root:
        builder.add_copy(output, source)


def add_all_gather(builder: ScheduleBuilder, source: BufferSlice, outputs: Blocks) -> None:
    """Send each rank's block to every other host.

    A block is broadcast instead if sending it directly to each host would take over twice the output's total bytes.
    """
    placement = builder.placement
    total_bytes = sum(output.size_bytes for output in outputs)
    broadcast_roots = [
        rank
        for rank, output in enumerate(outputs)
        if not specialize(is_at_most(output.size_bytes * (placement.host_count - 1), 2 * total_bytes))
    ]
    direct_outputs = [EMPTY if rank in broadcast_roots else output for rank, output in enumerate(outputs)]
    direct_source = source.resize(direct_outputs[builder.rank].size_bytes)
    chunk_bytes = _compute_chunk_bytes(builder, placement.size)
    with builder.open_pipeline(_count_chunks(direct_outputs, chunk_bytes)) as chunk_index:
        output_chunks = _get_chunks(direct_outputs, chunk_index, chunk_bytes)
        _add_all_gather_stages(builder, direct_source.get_chunk(chunk_index, chunk_bytes), output_chunks)
    for root in broadcast_roots:
        add_broadcast(builder, root, source, outputs[root])


def add_reduce_scatter(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    chunk_bytes = _compute_chunk_bytes(builder, builder.placement.size, Reduction(builder, operands.call).width_ratio)
    max_partition_bytes = maximum(*(partition.size_bytes for partition in operands.inputs))
    reduction = Reduction(builder, operands.call, minimum(chunk_bytes, max_partition_bytes))
    with builder.open_pipeline(divide_rounding_up(max_partition_bytes, chunk_bytes)) as chunk_index:
        partitions = _get_chunks(operands.inputs, chunk_index, chunk_bytes)
        _add_reduce_scatter_stages(builder, reduction, partitions, operands.output.get_chunk(chunk_index, chunk_bytes))


def add_all_reduce(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    """Reduce-scatter each chunk, and then all-gather the results."""
    chunks = _PartitionedChunks(builder, operands.call, operands.input.size_bytes)
    with builder.open_pipeline(chunks.count) as chunk_index:
        partitions, results = (chunks.split_chunk(array, chunk_index) for array in (operands.input, operands.output))
        _add_reduce_scatter_stages(builder, chunks.reduction, partitions, results[builder.rank])
        _add_all_gather_stages(builder, results[builder.rank], results)


def add_reduce(builder: ScheduleBuilder, operands: CallBlocks, root: int) -> None:
    """Reduce-scatter each chunk, and then gather the results at `root`."""
    chunks = _PartitionedChunks(builder, operands.call, operands.input.size_bytes)
    with builder.open_pipeline(chunks.count) as chunk_index:
        partitions, outputs = (chunks.split_chunk(array, chunk_index) for array in (operands.input, operands.output))
        # Chunk i + 2 reuses the memory of `result` only after a wait that covers the send of chunk i.
        result = chunks.allocate_partition(partitions[builder.rank])
        _add_reduce_scatter_stages(builder, chunks.reduction, partitions, result)
        inputs = [result if rank == root else EMPTY for rank in range(len(partitions))]
        _add_remote_exchange(builder, inputs, outputs)
        _add_local_exchange(builder, inputs, outputs)


def add_scan(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    """Send each partition of a chunk to its owner, which computes and sends back every rank's prefix."""
    chunks = _PartitionedChunks(builder, operands.call, operands.input.size_bytes)

    def add_exchange(inputs: Blocks, outputs: Blocks) -> None:
        _add_remote_exchange(builder, inputs, outputs)
        _add_local_exchange(builder, inputs, outputs)
        builder.add_wait()

    with builder.open_pipeline(chunks.count, has_one_stage=True) as chunk_index:
        partitions, outputs = (chunks.split_chunk(array, chunk_index) for array in (operands.input, operands.output))
        sources = [chunks.allocate_partition(partitions[builder.rank]) for _ in partitions]
        results = [chunks.allocate_partition(partitions[builder.rank]) for _ in partitions]
        add_exchange(partitions, sources)
        prefixes: dict[int, BufferSlice] = {}
        for ranks in builder.placement.hosts:
            prefixes |= chunks.reduction.scan_host({rank: sources[rank] for rank in ranks})
        for rank, result in enumerate(results):
            chunks.reduction.scan_partials(result, rank, prefixes)
        add_exchange(results, outputs)


class _PartitionedChunks:
    """Divides an array into `count` chunks. The first few ranks of every host own one partition of each chunk."""

    def __init__(self, builder: ScheduleBuilder, call: Call, array_bytes: Integer) -> None:
        self._builder = builder
        placement = builder.placement
        max_owner_count = array_bytes // (placement.host_count * builder.limits.min_partition_bytes)
        owners_per_host = specialize(maximum(1, minimum(min(map(len, placement.hosts)), max_owner_count)))
        self._owners = [rank for ranks in placement.hosts for rank in ranks[:owners_per_host]]
        partition_count = len(self._owners)
        max_partition_bytes = _compute_chunk_bytes(builder, placement.host_count, Reduction(builder, call).width_ratio)
        self.count = divide_rounding_up(array_bytes, partition_count * max_partition_bytes)
        cache_line_count = divide_rounding_up(array_bytes, self.count * (partition_count * CACHE_LINE_BYTES))
        self._partition_bytes = cache_line_count * CACHE_LINE_BYTES
        self.reduction = Reduction(builder, call, self._partition_bytes)

    def split_chunk(self, array: BufferSlice, chunk_index: Integer) -> list[BufferSlice]:
        """Return each rank's partition of a chunk of `array`, which is EMPTY if the rank owns none."""
        partitions = [EMPTY] * self._builder.placement.size
        for index, owner in enumerate(self._owners):
            partitions[owner] = array.get_chunk(chunk_index * len(self._owners) + index, self._partition_bytes)
        return partitions

    def allocate_partition(self, partition: BufferSlice) -> BufferSlice:
        """Allocate scratch memory of the size of `partition`."""
        if partition.is_always_empty:
            return EMPTY
        return self._builder.allocate_scratch(self._partition_bytes).resize(partition.size_bytes)


def _add_remote_exchange(builder: ScheduleBuilder, inputs: Blocks, outputs: Blocks) -> None:
    for rank in _list_remote_ranks(builder):
        builder.add_receive(rank, outputs[rank])
        builder.add_send(rank, inputs[rank])


def _add_local_exchange(builder: ScheduleBuilder, inputs: Blocks, outputs: Blocks, condition: Integer = 1) -> None:
    if builder.local_size == 1:
        output = outputs[builder.rank]
        builder.add_copy(output.resize(output.size_bytes * condition), inputs[builder.rank])
    else:
        local_inputs, local_outputs = ([blocks[rank] for rank in builder.host_ranks] for blocks in (inputs, outputs))
        builder.add_local_call("all_to_all", local_inputs, local_outputs, condition)


def _add_all_gather_stages(builder: ScheduleBuilder, source: BufferSlice, outputs: Blocks) -> None:
    """Send `source` to this rank's proxy on each remote host. In the next stage, all-gather within each host."""
    remote_hosts = _get_remote_hosts(builder)

    def add_local_all_gathers(ranks: list[int]) -> None:
        if builder.local_size > 1:
            for _, batch in _batch_by_proxy(builder, ranks, outputs):
                inputs = [batch[builder.local_rank]] * builder.local_size
                builder.add_local_call("all_gather", inputs, batch, sum(block.size_bytes for block in batch))

    for host_index, ranks in remote_hosts.items():
        for rank in ranks[builder.local_rank :: builder.local_size]:
            builder.add_receive(rank, outputs[rank])
        builder.add_send(builder.placement.get_proxy_rank(builder.rank, host_index), source)
    builder.add_copy(outputs[builder.rank], source)
    marker = builder.start_next_stage()
    add_local_all_gathers(builder.host_ranks)
    builder.add_wait(marker)
    for ranks in remote_hosts.values():
        add_local_all_gathers(ranks)


def _add_reduce_scatter_stages(
    builder: ScheduleBuilder, reduction: Reduction, partitions: Blocks, output: BufferSlice
) -> None:
    """Send this host's partial results to the partitions' owners. Owners reduce into `output` a stage later."""
    placement = builder.placement
    widening_buffers = [reduction.allocate_widening_buffer() for _ in builder.host_ranks]

    def add_local_reductions(ranks: list[int]) -> Iterator[tuple[int, BufferSlice]]:
        """Yield the owner and the partial result of each partition of `ranks` for which this rank is the proxy."""
        for owners, batch in _batch_by_proxy(builder, ranks, partitions):
            if builder.local_size == 1:
                yield owners[0], reduction.reduce_host(batch)
                continue
            inputs = [
                reduction.reduce_host([block], buffer) for block, buffer in zip(batch, widening_buffers, strict=True)
            ]
            partial = reduction.allocate_partial(batch[builder.local_rank].size_bytes)
            total_bytes = sum(block.size_bytes for block in batch)
            dtype, op = reduction.partial_dtype, reduction.partial_op
            builder.add_local_call("reduce_scatter", inputs, [partial] * len(batch), total_bytes, dtype=dtype, op=op)
            if not partial.is_always_empty:
                yield owners[builder.local_rank], partial

    partials = [EMPTY] * placement.host_count
    for host_index, ranks in _get_remote_hosts(builder).items():
        partials[host_index] = reduction.allocate_partial(output.size_bytes)
        builder.add_receive(placement.get_proxy_rank(builder.rank, host_index), partials[host_index])
        for owner, partial in add_local_reductions(ranks):
            builder.add_send(owner, partial)
    marker = builder.start_next_stage()
    for _, partial in add_local_reductions(builder.host_ranks):
        partials[builder.host_index] = partial
    builder.add_wait(marker)
    reduction.reduce_partials(output, partials)


def _get_remote_hosts(builder: ScheduleBuilder) -> dict[int, list[int]]:
    """Map each remote host's index to its ranks. The next host is first, so that hosts start with distinct targets."""
    hosts = list(enumerate(builder.placement.hosts))
    return dict(hosts[builder.host_index + 1 :] + hosts[: builder.host_index])


def _list_remote_ranks(builder: ScheduleBuilder) -> list[int]:
    return [rank for ranks in _get_remote_hosts(builder).values() for rank in ranks]


def _batch_by_proxy(
    builder: ScheduleBuilder, ranks: list[int], blocks: Blocks
) -> Iterator[tuple[Sequence[int], Blocks]]:
    """Yield (ranks, blocks) in batches of `local_size`, padded with EMPTY. Local rank i is the proxy of block i."""
    for batch_ranks in batched(ranks, builder.local_size):
        batch = [blocks[rank] for rank in batch_ranks]
        if not all(block.is_always_empty for block in batch):
            yield batch_ranks, batch + [EMPTY] * (builder.local_size - len(batch))


def _compute_chunk_bytes(builder: ScheduleBuilder, peer_count: int, width_ratio: int = 1) -> int:
    """Return the input bytes per peer and iteration, if the data is widened `width_ratio` times before it is sent."""
    limits = builder.limits
    chunk_bytes = min(limits.chunk_bytes, max(MIN_CHUNK_BYTES, limits.iteration_bytes // peer_count)) // width_ratio
    return max(1, chunk_bytes // CACHE_LINE_BYTES) * CACHE_LINE_BYTES


def _get_chunks(blocks: Blocks, chunk_index: Integer, chunk_bytes: int) -> list[BufferSlice]:
    return [block.get_chunk(chunk_index, chunk_bytes) for block in blocks]


def _count_chunks(blocks: Blocks, chunk_bytes: int) -> Integer:
    return divide_rounding_up(maximum(*(block.size_bytes for block in blocks)), chunk_bytes)
