"""Creation of communicators. Groups and contexts list process IDs: world ranks, with an offset in a spawned world.

A context is the state of an `MPI.Comm`, and opening it creates its shoal communicator. `CreationSteps` is a generator
that yields collective calls and returns the new context. The functions that return one validate their arguments before
the first step, so that `CommContext.run_steps` can report an invalid call to the other ranks.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from shoal.comm.objects import make_all_gather_steps
from shoal.core.call import Steps
from shoal.core.errors import Error
from shoal.mpi import constants
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.group import Group
from shoal.mpi.communicator.slow_path import validate_or_reject_call
from shoal.mpi.communicator.topology import CartesianTopology, DistributedGraphTopology, Topology
from shoal.mpi.constants import ERR_ARG, ERR_COMM, ERR_GROUP, UNDEFINED, UNWEIGHTED, WEIGHTS_EMPTY
from shoal.mpi.datatypes.datatype import convert_to_integers, convert_to_sequence
from shoal.mpi.errors import MPIError, check_length
from shoal.mpi.info import Info, parse_hints
from shoal.mpi.lifetime import PROCESS_ID

type CreationSteps = Steps[CommContext | Error | None]


def create_child(parent: CommContext, child: CommContext | None, method_name: str) -> CreationSteps:
    """Open `child`, which is None on non-member ranks. The barrier checks that every rank called `method_name`."""
    yield parent.rank_map.builder.barrier(method_name), None, None
    return try_open_child(parent, child, method_name) if child else None


def try_open_child(parent: CommContext, child: CommContext, key: str) -> CommContext | Error:
    """Open `child`, and return it or the error. Raising inside `parent`'s steps would fail `parent` permanently.

    All ranks of `child` must pass the same `key`.
    """
    try:
        parent.open_child(child, key)
    except Error as error:
        return error
    return child


def make_context(
    parent: CommContext, process_ids: tuple[int, ...], topology: Topology | None = None
) -> CommContext | None:
    """Return an unopened context of `process_ids`, or None if this process is not one of them."""
    _check_subset(parent, process_ids)
    return CommContext(process_ids, topology=topology) if PROCESS_ID in process_ids else None


def create_from_group(parent: CommContext, group: Group) -> CreationSteps:
    process_ids = Group._unwrap(group, "group")
    if parent.is_inter:
        _check_subset(parent, process_ids)
        return _run_split(parent, color=None if group.rank == UNDEFINED else 0, key=group.rank, method_name="Create")
    return create_child(parent, make_context(parent, process_ids), "Create")


def create_with_topology(parent: CommContext, make_topology: Callable[[], Any], method_name: str) -> CreationSteps:
    """Create a context with the topology `make_topology()`, from the first `topology.size` ranks of `parent`."""
    topology = make_topology()
    return create_child(parent, make_context(parent, parent.process_ids[: topology.size], topology), method_name)


def create_adjacent_graph(
    parent: CommContext, sources: Any, destinations: Any, source_weights: Any, destination_weights: Any
) -> CreationSteps:
    """Create a distributed graph in which each rank specifies its own edges."""
    sources, destinations = _parse_neighbors(parent, sources), _parse_neighbors(parent, destinations)
    weights = _parse_weights(source_weights, sources), _parse_weights(destination_weights, destinations)
    weight_lists = None if weights == (None, None) else (weights[0] or [], weights[1] or [])
    topology = DistributedGraphTopology(sources, destinations, weight_lists)
    return create_child(parent, CommContext(parent.process_ids, topology=topology), "Create_dist_graph")


def create_distributed_graph(
    parent: CommContext, sources: Any, degrees: Sequence[int], destinations: Any, weights: Any
) -> CreationSteps:
    """Create a distributed graph from an all-gather of the edges, because any rank may specify any edge."""
    source_degrees = zip(_parse_neighbors(parent, sources), convert_to_integers(degrees), strict=True)
    sources = [rank for rank, degree in source_degrees for _ in range(degree)]
    destinations = _parse_neighbors(parent, destinations)
    check_length("destinations", destinations, len(sources), "edge that degrees counts")
    weights = _parse_weights(weights, destinations)
    local_edges = list(zip(sources, destinations, weights or [1] * len(sources), strict=True))

    def gather_edges_and_open() -> CreationSteps:
        edges_by_rank = yield from make_all_gather_steps(parent.rank_map.builder, local_edges, "Create_dist_graph")
        edges = [edge for rank_edges in edges_by_rank for edge in rank_edges]
        incoming = [(source, weight) for source, destination, weight in edges if destination == parent.rank]
        outgoing = [(destination, weight) for source, destination, weight in edges if source == parent.rank]
        topology = DistributedGraphTopology(
            [rank for rank, _ in incoming],
            [rank for rank, _ in outgoing],
            None if weights is None else ([weight for _, weight in incoming], [weight for _, weight in outgoing]),
        )
        return try_open_child(parent, CommContext(parent.process_ids, topology=topology), "Create_dist_graph")

    return gather_edges_and_open()


def make_intercomm_context(
    local: CommContext, local_leader: int, fetch_remote_ids: Callable[[], Any], tag: int
) -> tuple[CommContext, int]:
    """Return the unopened context of `Create_intercomm`, and the `tag` of `local_leader`.

    Only that rank calls `fetch_remote_ids`.
    """
    comm = local.get_communicator()
    leader_rank = validate_or_reject_call(comm, local.rank_map.resolve_root, local_leader)
    remote_ids = validate_or_reject_call(comm, fetch_remote_ids) if leader_rank == local.rank else None
    remote_ids, tag = comm.run_object_collective((remote_ids, tag), "broadcast", leader_rank)
    if common_ids := sorted(set(local.process_ids) & set(remote_ids)):
        raise MPIError(ERR_COMM, f"the groups of an intercommunicator must be disjoint, but both have {common_ids}")
    return CommContext(local.process_ids, remote_ids), tag


def split_by_color(parent: CommContext, color: int, key: int) -> CreationSteps:
    if (color := _truncate_to_integer(color)) < 0 and color != UNDEFINED:
        raise MPIError(ERR_ARG, f"color={color} is neither MPI.UNDEFINED nor at least 0")
    return _run_split(parent, None if color == UNDEFINED else color, _truncate_to_integer(key), "Split")


def split_by_type(parent: CommContext, split_type: int, key: int, info: Info) -> CreationSteps:
    """Split by host, the only hardware resource that shoal distinguishes. A host's color is its lowest rank."""
    if split_type in (constants.COMM_TYPE_HW_GUIDED, constants.COMM_TYPE_RESOURCE_GUIDED):
        is_by_host = parse_hints(info).get("mpi_hw_resource_type") == "mpi_shared_memory"
    elif split_type in (constants.COMM_TYPE_SHARED, constants.COMM_TYPE_HW_UNGUIDED, UNDEFINED):
        is_by_host = split_type == constants.COMM_TYPE_SHARED
    else:
        raise MPIError(ERR_ARG, f"split_type={split_type!r} is neither MPI.UNDEFINED nor one of MPI.COMM_TYPE_*")
    color = min(parent.get_communicator().list_local_group_ranks()) if is_by_host else None
    return _run_split(parent, color, _truncate_to_integer(key), "Split")


def split_grid(parent: CommContext, grid: CartesianTopology, remain_dims: Sequence[bool]) -> CreationSteps:
    subgrid, origin_rank = grid.select_subgrid(parent.rank, remain_dims)
    return _run_split(parent, color=origin_rank, key=parent.rank, method_name="Split", topology=subgrid)


def merge_groups(parent: CommContext, high: bool) -> CreationSteps:
    return _run_split(parent, color=0, key=bool(high), method_name="Merge")


def _run_split(
    parent: CommContext, color: Hashable, key: int, method_name: str, topology: Topology | None = None
) -> CreationSteps:
    """Open the context of the ranks with the same `color`, ordered by `key`. A color of None joins no context.

    Except in "Merge", the child of an intercommunicator is an intercommunicator, or None if one group lacks `color`.
    """
    rank_map = parent.rank_map
    colors_and_keys = yield from make_all_gather_steps(rank_map.builder, (color, key), method_name)
    if color is None:
        return None
    keys_and_ranks = sorted(
        (peer_key, rank) for rank, (peer_color, peer_key) in enumerate(colors_and_keys) if peer_color == color
    )
    remote_ranks = rank_map.peer_ranks if parent.is_inter and method_name != "Merge" else range(0)
    local_ids = tuple(rank_map.all_ids[rank] for _, rank in keys_and_ranks if rank not in remote_ranks)
    remote_ids = tuple(rank_map.all_ids[rank] for _, rank in keys_and_ranks if rank in remote_ranks)
    if remote_ranks and not remote_ids:
        return None
    return try_open_child(parent, CommContext(local_ids, remote_ids, topology), f"{method_name} {color}")


def _truncate_to_integer(value: Any) -> int:
    """Convert a color or a key as mpi4py does, because programs pass `rank / row_length` or `array[rank] > 0`."""
    return int(value) if isinstance(value, float | np.floating | np.bool_) else operator.index(value)


def _check_subset(parent: CommContext, process_ids: tuple[int, ...]) -> None:
    parent_ids = set(parent.process_ids)
    if outside_ranks := [rank for rank, process_id in enumerate(process_ids) if process_id not in parent_ids]:
        raise MPIError(ERR_GROUP, f"ranks {outside_ranks} of the group are not in the communicator")


def _parse_neighbors(parent: CommContext, ranks: Sequence[int] | None) -> list[int]:
    if ranks is None:
        return []
    return [parent.rank_map.resolve_peer(rank, "neighbor") for rank in convert_to_sequence(ranks)]


def _parse_weights(weights: Any, neighbors: list[int]) -> list[int] | None:
    if weights is None or weights is UNWEIGHTED:
        return None
    weights = [] if weights is WEIGHTS_EMPTY else convert_to_integers(weights)
    check_length("weights", weights, len(neighbors), "edge")
    return weights
