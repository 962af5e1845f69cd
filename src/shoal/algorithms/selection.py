"""Selecting the algorithm for a call, from its size and the number of hosts. Every rank selects the same one.

Every call starts with the signature exchange, which compares checksums of the ranks' calls and can carry short inputs.
"""

from shoal.algorithms import latency_optimal, pipelined
from shoal.algorithms.bruck import BruckPayload, add_bruck_exchange, add_signature_exchange, compute_frame_bytes
from shoal.algorithms.expressions import Integer, divide_rounding_up, is_at_most, maximum, minimum, specialize
from shoal.algorithms.operands import CallBlocks
from shoal.algorithms.reduction import Reduction
from shoal.algorithms.schedule import EMPTY, BufferSlice, ScheduleBuilder
from shoal.kernels.layout import CACHE_LINE_BYTES

MIN_FORWARDING_HOST_COUNT = 4  # from this count, a Bruck exchange has fewer rounds than there are remote hosts


def build_schedule(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    """Add all the steps of a call to `builder`."""
    if operands.call.kind in ("gather", "scatter", "all_to_all"):
        _add_personalized_exchange(builder, operands)
    elif operands.input.is_always_empty and operands.output.is_always_empty:
        add_signature_exchange(builder, operands.signature, BruckPayload())
    else:
        _add_algorithm_by_size(builder, operands)
    builder.add_wait()


def _add_personalized_exchange(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    """Add a gather, scatter or all-to-all. Send short blocks in the signature exchange, and longer blocks directly."""
    payload = latency_optimal.plan_short_blocks(builder, operands)
    received_blocks = add_signature_exchange(builder, operands.signature, payload)
    slot_bytes = latency_optimal.compute_slot_bytes(builder)
    inputs, outputs = list(operands.inputs), list(operands.outputs)
    for rank, host_index in enumerate(builder.placement.host_indices):
        if host_index != builder.host_index:
            short_output = latency_optimal.select_short_block(outputs[rank], slot_bytes)
            builder.add_copy(short_output, received_blocks.get((rank, builder.rank), EMPTY))
            for blocks in inputs, outputs:
                short_block = latency_optimal.select_short_block(blocks[rank], slot_bytes)
                blocks[rank] = blocks[rank].resize(blocks[rank].size_bytes - short_block.size_bytes)
    pipelined.add_all_to_all(builder, inputs, outputs)


def _add_algorithm_by_size(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    placement, limits = builder.placement, builder.limits
    algorithm = _plan_bruck_algorithm(builder, operands)
    max_host_bytes = maximum(*algorithm.bytes_by_host)
    # A message of a Bruck exchange carries the blocks of at most half of the hosts.
    max_message_bytes = minimum(sum(algorithm.bytes_by_host), max_host_bytes * (placement.host_count // 2))
    fits_in_message = _is_within_limit(max_message_bytes, limits.bruck_message_bytes)
    if fits_in_message and (
        placement.max_local_size == 1 or _is_within_limit(algorithm.max_input_bytes, compute_frame_bytes(builder))
    ):
        algorithm.write_output(add_signature_exchange(builder, operands.signature, algorithm.payload))
        return
    add_signature_exchange(builder, operands.signature, BruckPayload())
    can_forward = placement.host_count >= MIN_FORWARDING_HOST_COUNT
    if fits_in_message or (can_forward and _is_within_limit(max_host_bytes, limits.max_forwarded_bytes)):
        algorithm.write_output(add_bruck_exchange(builder, algorithm.payload))
    elif (
        can_forward
        and operands.call.kind == "all_reduce"
        and _is_within_limit(operands.input.size_bytes, placement.host_count * limits.max_forwarded_bytes)
    ):
        _add_two_phase_all_reduce(builder, operands)
    else:
        _add_pipelined_algorithm(builder, operands)


def _is_within_limit(size_bytes: Integer, limit_bytes: int) -> bool:
    """Return `size_bytes <= limit_bytes` for this call, and restrict the schedule to calls with the same result."""
    return bool(specialize(is_at_most(size_bytes, limit_bytes)))


def _plan_bruck_algorithm(builder: ScheduleBuilder, operands: CallBlocks) -> latency_optimal.BruckAlgorithm:
    call = operands.call
    if call.op is None:
        return latency_optimal.plan_all_gather(builder, operands.input, operands.outputs)
    if call.kind == "all_reduce":
        return latency_optimal.plan_all_reduce(builder, operands)
    if call.kind == "scan":
        return latency_optimal.plan_scan(builder, operands)
    return latency_optimal.plan_reduce_scatter(builder, Reduction(builder, call), operands.inputs, operands.output)


def _add_two_phase_all_reduce(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    """Reduce-scatter to the leaders (each host's first rank) and all-gather from them, with a Bruck exchange each."""
    placement, reduction = builder.placement, Reduction(builder, operands.call)
    cache_line_count = divide_rounding_up(operands.input.size_bytes, placement.host_count * CACHE_LINE_BYTES)
    partition_bytes = cache_line_count * CACHE_LINE_BYTES

    def partition_among_leaders(array: BufferSlice) -> list[BufferSlice]:
        locations = zip(placement.host_indices, placement.local_ranks, strict=True)
        return [EMPTY if local_rank else array.get_chunk(index, partition_bytes) for index, local_rank in locations]

    partitions, results = partition_among_leaders(operands.input), partition_among_leaders(operands.output)
    reduce_scatter = latency_optimal.plan_reduce_scatter(builder, reduction, partitions, results[builder.rank])
    all_gather = latency_optimal.plan_all_gather(builder, results[builder.rank], results)
    for algorithm in reduce_scatter, all_gather:
        algorithm.write_output(add_bruck_exchange(builder, algorithm.payload))


def _add_pipelined_algorithm(builder: ScheduleBuilder, operands: CallBlocks) -> None:
    call = operands.call
    if call.kind == "all_reduce":
        pipelined.add_all_reduce(builder, operands)
    elif call.kind == "reduce_scatter":
        pipelined.add_reduce_scatter(builder, operands)
    elif call.kind == "all_gather":
        pipelined.add_all_gather(builder, operands.input, operands.outputs)
    elif call.root is None:  # a scan
        pipelined.add_scan(builder, operands)
    elif call.kind == "reduce":
        pipelined.add_reduce(builder, operands, call.root)
    else:
        pipelined.add_broadcast(builder, call.root, operands.input, operands.output)
