"""The collectives on buffers of an intercommunicator, in which data only flows between the two groups.

Each collective is an all-to-all of both groups, in which a rank sends nothing to its own group. `root` is `ROOT` at
the root, `PROC_NULL` in the rest of the root's group, and the root's rank in the other group. `description` is a string
that must be equal on all ranks, or the call raises `CallMismatch`. `Steps` is a generator of collective calls.
"""

import functools
from typing import Any

import numpy as np

from shoal.comm.objects import make_all_gather_steps
from shoal.core.call import Steps
from shoal.core.dtypes import BYTE
from shoal.mpi.communicator.rank_map import RankMap
from shoal.mpi.constants import PROC_NULL, ROOT
from shoal.mpi.datatypes.buffer_spec import BlockParser, parse_counts, parse_region, parse_typed_region
from shoal.mpi.datatypes.memory import BYTE_DTYPE
from shoal.mpi.datatypes.op import BufferReduction, Op, check_counts_match, get_buffer_reduction, parse_operands
from shoal.mpi.datatypes.region import EMPTY_REGION, Region, pack_regions, unpack_regions

type Blocks = list[Region]
"""A region for each rank of the remote group."""


def prepare_bcast(rank_map: RankMap, buf: Any, root: int) -> Steps[None]:
    sources = [parse_region(buf, writable=False)] * rank_map.peer_count if root == ROOT else []
    return _exchange_blocks(rank_map, "Bcast", sources, _parse_root_block(rank_map, root, buf, writable=True))


def prepare_gather(rank_map: RankMap, sendbuf: Any, recvbuf: Any, root: int, parse_blocks: BlockParser) -> Steps[None]:
    targets = parse_blocks(recvbuf, rank_map.peer_count, writable=True).list_blocks() if root == ROOT else []
    return _exchange_blocks(rank_map, "Gather", _parse_root_block(rank_map, root, sendbuf, writable=False), targets)


def prepare_scatter(rank_map: RankMap, sendbuf: Any, recvbuf: Any, root: int, parse_blocks: BlockParser) -> Steps[None]:
    sources = parse_blocks(sendbuf, rank_map.peer_count, writable=False).list_blocks() if root == ROOT else []
    return _exchange_blocks(rank_map, "Scatter", sources, _parse_root_block(rank_map, root, recvbuf, writable=True))


def prepare_allgather(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> Steps[None]:
    sources = [parse_region(sendbuf, writable=False)] * rank_map.peer_count
    targets = parse_blocks(recvbuf, rank_map.peer_count, writable=True).list_blocks()
    return _exchange_blocks(rank_map, "Allgather", sources, targets)


def prepare_alltoall(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> Steps[None]:
    sources = parse_blocks(sendbuf, rank_map.peer_count, writable=False).list_blocks()
    targets = parse_blocks(recvbuf, rank_map.peer_count, writable=True).list_blocks()
    return _exchange_blocks(rank_map, "Alltoall", sources, targets)


def prepare_reduce(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op, root: int) -> Steps[None]:
    """Reduce to `root`. The description omits the datatype, because a rank that passes `PROC_NULL` has none."""
    description = f"Reduce by {Op._unwrap(op, 'op').name}"
    if root != ROOT:
        return _exchange_blocks(rank_map, description, _parse_root_block(rank_map, root, sendbuf, writable=False), [])
    target, datatype = parse_typed_region(recvbuf, writable=True)
    return _reduce_blocks(rank_map, description, [], target, get_buffer_reduction(op, datatype))


def prepare_allreduce(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> Steps[None]:
    source, target, reduction, description = _parse_operands("Allreduce", sendbuf, recvbuf, op, block_count=1)
    check_counts_match(source.element_count, target.element_count)
    return _reduce_blocks(rank_map, description, [source] * rank_map.peer_count, target, reduction)


def prepare_reduce_scatter_block(rank_map: RankMap, sendbuf: Any, recvbuf: Any, op: Op) -> Steps[None]:
    return _reduce_and_scatter(rank_map, *_parse_operands("Reduce_scatter_block", sendbuf, recvbuf, op, rank_map.size))


def prepare_reduce_scatter(rank_map: RankMap, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Op) -> Steps[None]:
    source, target, reduction, description = _parse_operands("Reduce_scatter", sendbuf, recvbuf, op, block_count=1)
    if recvcounts is not None and parse_counts(recvcounts, rank_map.size)[rank_map.rank] != target.element_count:
        raise ValueError(f"mismatch in receive count {target.element_count} and recvcounts {list(recvcounts)}")
    return _reduce_and_scatter(rank_map, source, target, reduction, description)


def _parse_root_block(rank_map: RankMap, root: int, spec: Any, writable: bool) -> Blocks:
    """Return blocks that are empty except for the buffer `spec` at `root`, or [] if `root` is in the local group."""
    if root in (ROOT, PROC_NULL):
        return []
    root_rank = rank_map.resolve_root(root)
    return [parse_region(spec, writable) if rank == root_rank else EMPTY_REGION for rank in rank_map.peer_ranks]


def _parse_operands(
    method_name: str, sendbuf: Any, recvbuf: Any, op: Op, block_count: int
) -> tuple[Region, Region, BufferReduction, str]:
    """Return the source of `block_count` blocks, the target, the reduction, and the call's description."""
    source, target, reduction = parse_operands(sendbuf, recvbuf, op, block_count)
    return source, target, reduction, f"{method_name} of {reduction.element_type.name} by {op._target.name}"


def _reduce_and_scatter(
    rank_map: RankMap, source: Region, target: Region, reduction: BufferReduction, description: str
) -> Steps[None]:
    """Gather the remote group's receive counts, which MPI does not give this rank, and then reduce and scatter."""
    counts = yield from make_all_gather_steps(rank_map.builder, target.element_count, f"the counts of {description}")
    remote_counts = [counts[rank] for rank in rank_map.peer_ranks]
    if sum(remote_counts) != source.element_count:
        raise ValueError(f"mismatch in send count {source.element_count} and the remote receive counts {remote_counts}")
    yield from _reduce_blocks(rank_map, description, source.split(remote_counts), target, reduction)


def _reduce_blocks(
    rank_map: RankMap, description: str, sources: Blocks, target: Region, reduction: BufferReduction
) -> Steps[None]:
    """Send `sources`, and reduce into `target` the blocks that the remote ranks send, in rank order."""
    operands = yield from _transfer_bytes(rank_map, description, sources, [target.nbytes] * rank_map.peer_count)
    if target.nbytes:
        rows = operands.view(reduction.dtype).reshape(rank_map.peer_count, -1)
        target.unpack(functools.reduce(reduction.reduce_arrays, rows).view(BYTE_DTYPE))


def _exchange_blocks(rank_map: RankMap, description: str, sources: Blocks, targets: Blocks) -> Steps[None]:
    received = yield from _transfer_bytes(rank_map, description, sources, [target.nbytes for target in targets])
    unpack_regions(targets, received)


def _transfer_bytes(rank_map: RankMap, description: str, sources: Blocks, recv_counts: list[int]) -> Steps[np.ndarray]:
    """Send `sources`, and return `recv_counts[i]` bytes from each remote rank i. Either list may be empty."""

    def pad_counts(counts: list[int]) -> tuple[int, ...]:
        """Return a count for each rank of both groups."""
        padded_counts = [0] * rank_map.peer_ranks.start + counts
        return (*padded_counts, *[0] * (rank_map.builder.size - len(padded_counts)))

    call = rank_map.builder.all_to_all(BYTE, pad_counts([source.nbytes for source in sources]), pad_counts(recv_counts))
    received = np.empty(sum(recv_counts), BYTE_DTYPE)
    yield call._replace(detail=f"{description} on an intercommunicator"), pack_regions(sources), received
    return received
