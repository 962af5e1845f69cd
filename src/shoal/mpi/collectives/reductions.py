"""Validation of the reductions on buffers, and their translation into a communicator's calls.

Each `prepare_*` function takes (rank_map, sendbuf, recvbuf, *other arguments), and builds `template`, a `Call` that
sums bytes. `_bind_reduction` then replaces the dtype and the op of `template` with the actual ones. The result is a
`DirectCall` on the program's memory, or `Steps`, a generator of calls. An op without a compiled kernel runs in Python.
"""

from typing import Any

import numpy as np

from shoal.comm.user_reductions import make_reduction_steps
from shoal.core.call import Call, Steps
from shoal.core.dtypes import BYTE
from shoal.mpi.collectives import intercomm
from shoal.mpi.collectives.data_movement import bind_buffers
from shoal.mpi.communicator.rank_map import RankMap
from shoal.mpi.communicator.slow_path import DirectCall, PreparedCollective
from shoal.mpi.datatypes.buffer_spec import is_in_place, parse_counts, parse_typed_region
from shoal.mpi.datatypes.memory import BYTE_DTYPE
from shoal.mpi.datatypes.op import BufferReduction, Op, check_counts_match, get_buffer_reduction, parse_operands
from shoal.mpi.datatypes.region import EMPTY_REGION, Region


def prepare_allreduce(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_allreduce(rank_map, sendbuf, recvbuf, op)
    source, target, reduction = _parse_equal_operands(sendbuf, recvbuf, op)
    template = rank_map.builder.all_reduce(BYTE, reduction.count_elements(source), "sum")
    return _bind_reduction(rank_map, template, source, target, reduction)


def prepare_reduce(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op, root: int) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_reduce(rank_map, sendbuf, recvbuf, op, root)
    root = rank_map.resolve_root(root)
    if root == rank_map.rank:
        source, target, reduction = _parse_equal_operands(sendbuf, recvbuf, op)
    else:
        source, datatype = parse_typed_region(sendbuf, writable=False)
        target, reduction = EMPTY_REGION, get_buffer_reduction(op, datatype)
    template = rank_map.builder.reduce(BYTE, reduction.count_elements(source), "sum", root)
    return _bind_reduction(rank_map, template, source, target, reduction)


def prepare_scan(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> PreparedCollective:
    source, target, reduction = _parse_equal_operands(sendbuf, recvbuf, op)
    template = rank_map.builder.scan(BYTE, reduction.count_elements(source), "sum")
    return _bind_reduction(rank_map, template, source, target, reduction)


def prepare_exscan(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> PreparedCollective:
    source, target, reduction = _parse_equal_operands(sendbuf, recvbuf, op)
    template = rank_map.builder.scan(BYTE, reduction.count_elements(source), "sum")
    call = template._replace(dtype=reduction.element_type, detail="exclusive")
    target = target if rank_map.rank else EMPTY_REGION  # rank 0 has no output
    return _reduce_in_python(rank_map, call, source, target, reduction, is_exclusive=True)


def prepare_reduce_scatter_block(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_reduce_scatter_block(rank_map, sendbuf, recvbuf, op)
    source, target, reduction = _parse_operands_or_in_place(sendbuf, recvbuf, op, rank_map.size)
    counts = [source.element_count // rank_map.size] * rank_map.size
    return _bind_reduce_scatter(rank_map, source, target, reduction, counts)


def prepare_reduce_scatter(
    rank_map: RankMap, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Op
) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_reduce_scatter(rank_map, sendbuf, recvbuf, recvcounts, op)
    source, target, reduction = _parse_operands_or_in_place(sendbuf, recvbuf, op, block_count=1)
    if recvcounts is not None:
        return _bind_reduce_scatter(rank_map, source, target, reduction, parse_counts(recvcounts, rank_map.size))
    if target is None:
        raise ValueError("Reduce_scatter with sendbuf=MPI.IN_PLACE needs recvcounts")
    local_count = np.array([target.element_count], np.int64)
    counts = np.empty(rank_map.size, np.int64)

    def gather_counts_and_reduce() -> Steps[None]:
        call = rank_map.builder.all_gather(BYTE, local_count.nbytes, (local_count.nbytes,) * rank_map.size)
        yield call._replace(detail="the counts of Reduce_scatter"), local_count, counts
        prepared = _bind_reduce_scatter(rank_map, source, target, reduction, counts.tolist())
        if isinstance(prepared, DirectCall):
            yield prepared
        else:
            yield from prepared

    return gather_counts_and_reduce()


def _parse_operands_or_in_place(
    sendbuf: Any, recvbuf: Any, op: Op, block_count: int
) -> tuple[Region, Region | None, BufferReduction]:
    """Return the source, the target and the reduction. With MPI.IN_PLACE, `recvbuf` is the source, with no target."""
    if not is_in_place(sendbuf):
        return parse_operands(sendbuf, recvbuf, op, block_count)
    source, datatype = parse_typed_region(recvbuf, writable=True, block_count=block_count)
    return source, None, get_buffer_reduction(op, datatype)


def _bind_reduce_scatter(
    rank_map: RankMap, source: Region, target: Region | None, reduction: BufferReduction, counts: list[int]
) -> PreparedCollective:
    if sum(counts) != source.element_count:
        raise ValueError(f"mismatch in send count {source.element_count} and the receive counts {counts}")
    if target is None:  # the result overwrites the start of `source`
        (target,) = source.split([counts[rank_map.rank]])
    check_counts_match(counts[rank_map.rank], target.element_count)
    send_counts = tuple([count * source.typemap.size // reduction.dtype.itemsize for count in counts])
    template = rank_map.builder.reduce_scatter(BYTE, send_counts, send_counts[rank_map.rank], "sum")
    return _bind_reduction(rank_map, template, source, target, reduction)


def _parse_equal_operands(sendbuf: Any, recvbuf: Any, op: Op) -> tuple[Region, Region, BufferReduction]:
    source, target, reduction = _parse_operands_or_in_place(sendbuf, recvbuf, op, block_count=1)
    target = source if target is None else target
    check_counts_match(source.element_count, target.element_count)
    return source, target, reduction


def _bind_reduction(
    rank_map: RankMap, template: Call, source: Region, target: Region, reduction: BufferReduction
) -> PreparedCollective:
    call = template._replace(dtype=reduction.element_type, op=reduction.kernel_op)
    if call.op:
        return bind_buffers(call, source, target)
    return _reduce_in_python(rank_map, call, source, target, reduction, is_exclusive=False)


def _reduce_in_python(
    rank_map: RankMap, call: Call, source: Region, target: Region, reduction: BufferReduction, *, is_exclusive: bool
) -> Steps[None]:
    operand = source.pack().view(reduction.dtype)
    result = np.empty(reduction.count_elements(target), reduction.dtype)
    reducer, max_bytes = reduction.reduce_arrays, reduction.max_unpartitioned_bytes
    yield from make_reduction_steps(rank_map.builder, call, reducer, operand, result, is_exclusive, max_bytes)
    if target.nbytes:
        target.unpack(result.view(BYTE_DTYPE))
