"""Validation of the collectives that only copy data, and their translation into a communicator's calls.

Each `prepare_*` function takes (rank_map, sendbuf, recvbuf, *other arguments). Data is sent as bytes, because MPI lets
ranks describe the same data with different datatypes. A block is one rank's data, and a `Region` is its memory.
The result is a `DirectCall` (call, source, target), or `Steps`: a generator that yields such triples.
"""

from typing import Any

import numpy as np

from shoal.core.call import Buffer, Call, Steps
from shoal.core.dtypes import BYTE
from shoal.core.memory_views import get_address
from shoal.mpi.collectives import intercomm
from shoal.mpi.communicator.rank_map import RankMap
from shoal.mpi.communicator.slow_path import DirectCall, PreparedCollective
from shoal.mpi.constants import ERR_COUNT, ERR_TRUNCATE
from shoal.mpi.datatypes.buffer_spec import BlockParser, is_in_place, parse_region
from shoal.mpi.datatypes.memory import BYTE_DTYPE
from shoal.mpi.datatypes.region import EMPTY_REGION, Region, pack_regions, unpack_regions
from shoal.mpi.errors import MPIError


def prepare_barrier(rank_map: RankMap, _sendbuf: None, _recvbuf: None) -> PreparedCollective:
    return DirectCall(rank_map.builder.barrier(), None, None)


def prepare_bcast(rank_map: RankMap, buf: Any, _same_buf: Any, root: int) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_bcast(rank_map, buf, root)
    root = rank_map.resolve_root(root)
    is_root = root == rank_map.rank
    region = parse_region(buf, writable=not is_root)
    call = rank_map.builder.broadcast(region.typemap.byte_dtype, region.nbytes, root)
    return bind_buffers(call, region, EMPTY_REGION) if is_root else bind_buffers(call, EMPTY_REGION, region)


def prepare_gather(
    rank_map: RankMap, sendbuf: Any, recvbuf: Any, root: int, parse_blocks: BlockParser
) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_gather(rank_map, sendbuf, recvbuf, root, parse_blocks)
    root = rank_map.resolve_root(root)
    if root != rank_map.rank:
        source = parse_region(sendbuf, writable=False)
        call = rank_map.builder.gather(source.typemap.byte_dtype, source.nbytes, None, root)
        return bind_buffers(call, source, EMPTY_REGION)
    target = parse_blocks(recvbuf, rank_map.size, writable=True)
    if is_in_place(sendbuf):
        source, target = EMPTY_REGION, target.exclude_rank(root)
    else:
        source = parse_region(sendbuf, writable=False)
    _check_local_block(source.nbytes, target.byte_counts[root])
    call = rank_map.builder.gather(source.typemap.byte_dtype, source.nbytes, target.byte_counts, root)
    return bind_buffers(call, source, target.regions)


def prepare_scatter(
    rank_map: RankMap, sendbuf: Any, recvbuf: Any, root: int, parse_blocks: BlockParser
) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_scatter(rank_map, sendbuf, recvbuf, root, parse_blocks)
    root = rank_map.resolve_root(root)
    if root != rank_map.rank:
        target = parse_region(recvbuf, writable=True)
        return bind_buffers(rank_map.builder.scatter(BYTE, None, target.nbytes, root), EMPTY_REGION, target)
    source = parse_blocks(sendbuf, rank_map.size, writable=False)
    if is_in_place(recvbuf):
        source, target = source.exclude_rank(root), EMPTY_REGION
    else:
        target = parse_region(recvbuf, writable=True)
    _check_local_block(source.byte_counts[root], target.nbytes)
    call = rank_map.builder.scatter(source.byte_dtype, source.byte_counts, target.nbytes, root)
    return bind_buffers(call, source.regions, target)


def prepare_allgather(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_allgather(rank_map, sendbuf, recvbuf, parse_blocks)
    target = parse_blocks(recvbuf, rank_map.size, writable=True)
    source = target.list_blocks()[rank_map.rank] if is_in_place(sendbuf) else parse_region(sendbuf, writable=False)
    _check_local_block(source.nbytes, target.byte_counts[rank_map.rank])
    call = rank_map.builder.all_gather(source.typemap.byte_dtype, source.nbytes, target.byte_counts)
    return bind_buffers(call, source, target.regions)


def prepare_alltoall(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> PreparedCollective:
    if rank_map.is_inter:
        return intercomm.prepare_alltoall(rank_map, sendbuf, recvbuf, parse_blocks)
    target = parse_blocks(recvbuf, rank_map.size, writable=True)
    source = target if is_in_place(sendbuf) else parse_blocks(sendbuf, rank_map.size, writable=False)
    _check_local_block(source.byte_counts[rank_map.rank], target.byte_counts[rank_map.rank])
    call = rank_map.builder.all_to_all(source.byte_dtype, source.byte_counts, target.byte_counts)
    return bind_buffers(call, source.regions, target.regions)


def prepare_neighbor_allgather(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> Steps[None]:
    in_degree, out_degree = map(len, rank_map.get_neighbors())
    sources = [parse_region(sendbuf, writable=False)] * out_degree
    targets = parse_blocks(recvbuf, in_degree, writable=True).list_blocks()
    return _prepare_neighbor_exchange(rank_map, sources, targets)


def prepare_neighbor_alltoall(rank_map: RankMap, sendbuf: Any, recvbuf: Any, parse_blocks: BlockParser) -> Steps[None]:
    in_degree, out_degree = map(len, rank_map.get_neighbors())
    sources = parse_blocks(sendbuf, out_degree, writable=False).list_blocks()
    targets = parse_blocks(recvbuf, in_degree, writable=True).list_blocks()
    return _prepare_neighbor_exchange(rank_map, sources, targets)


def _prepare_neighbor_exchange(rank_map: RankMap, sources: list[Region], targets: list[Region]) -> Steps[None]:
    """Send a block along each edge. The blocks of several edges between the same two ranks are concatenated."""
    incoming, outgoing = rank_map.group_edges_by_rank()
    send_counts = tuple([sum(sources[edge].nbytes for edge in edges) for edges in outgoing])
    recv_counts = tuple([sum(targets[edge].nbytes for edge in edges) for edges in incoming])
    _check_local_block(send_counts[rank_map.rank], recv_counts[rank_map.rank])
    call = rank_map.builder.all_to_all(BYTE, send_counts, recv_counts)._replace(detail="with neighbors")
    sources = [sources[edge] for edges in outgoing for edge in edges]
    return _run_on_packed_copies(call, sources, [targets[edge] for edges in incoming for edge in edges])


def bind_buffers(call: Call, source: Region | list[Region], target: Region | list[Region]) -> PreparedCollective:
    """Bind `call` to `source` and `target`. Pack them only if strides or block addresses cannot describe them."""
    if type(source) is Region and type(target) is Region:
        source_view, target_view = source.get_view(), target.get_view()
        if source_view is not None and target_view is not None:
            return DirectCall(call, source_view, target_view)
    sources, targets = (regions if isinstance(regions, list) else [regions] for regions in (source, target))
    if source is not target and all(region.is_contiguous for region in (*sources, *targets)):
        return _run_on_addresses(call, source, target)
    return _run_on_packed_copies(call, sources, targets)


def _run_on_addresses(call: Call, source: Region | list[Region], target: Region | list[Region]) -> Steps[None]:
    """Pass each list of blocks as a list of addresses. This generator's frame keeps their memory alive."""

    def get_buffer(regions: Region | list[Region]) -> Buffer:
        return regions.memory if isinstance(regions, Region) else [get_address(block.memory) for block in regions]

    yield call, get_buffer(source), get_buffer(target)


def _run_on_packed_copies(call: Call, sources: list[Region], targets: list[Region]) -> Steps[None]:
    received = np.empty(sum(target.nbytes for target in targets), BYTE_DTYPE)
    packed = sources[0].pack() if len(sources) == 1 else pack_regions(sources)
    yield call, packed, received
    unpack_regions(targets, received)


def _check_local_block(send_bytes: int, recv_bytes: int) -> None:
    if send_bytes != recv_bytes:
        reason = f"this rank sends {send_bytes} bytes to itself, but receives {recv_bytes} bytes from itself"
        raise MPIError(ERR_TRUNCATE if send_bytes > recv_bytes else ERR_COUNT, reason)
