"""Translation from the ranks that a program passes to those of the underlying shoal communicator, and tag checks."""

from collections.abc import Iterable

from shoal.core.call import CallBuilder
from shoal.mpi.communicator.group import parse_rank
from shoal.mpi.communicator.topology import CartesianTopology, Topology
from shoal.mpi.constants import ERR_RANK, ERR_ROOT, ERR_TAG, ERR_TOPOLOGY, PROC_NULL
from shoal.mpi.datatypes.datatype import convert_to_integer
from shoal.mpi.errors import MPIError
from shoal.mpi.lifetime import PROCESS_ID
from shoal.mpi.native.layout import MAX_TAG


class RankMap:
    """The members of an MPI communicator, as process IDs: COMM_WORLD ranks, plus a unique offset in a spawned world.

    `remote_ids` is empty except in an intercommunicator. The shoal communicator spans `all_ids`: both groups, starting
    with the "low" group, whose first process ID is lower. `peer_ranks` are the indices in `all_ids` of the group that
    this rank's calls address: the remote group if there is one, and else the local group.
    """

    def __init__(self, local_ids: tuple[int, ...], remote_ids: tuple[int, ...], topology: Topology | None) -> None:
        self.rank, self.size = local_ids.index(PROCESS_ID), len(local_ids)
        self.topology = topology
        self.is_inter = bool(remote_ids)
        self.is_low_group = not remote_ids or local_ids[0] < remote_ids[0]
        self.all_ids = local_ids + remote_ids if self.is_low_group else remote_ids + local_ids
        self.peer_count = len(remote_ids or local_ids)
        first_peer_rank = self.size if self.is_inter and self.is_low_group else 0
        self.peer_ranks = range(first_peer_rank, first_peer_rank + self.peer_count)
        self.builder = CallBuilder(self.all_ids.index(PROCESS_ID), len(self.all_ids))

    def resolve_peer(self, rank: int, parameter: str, error_class: int = ERR_RANK) -> int:
        """Return the shoal communicator's rank for `rank`, which the program passed as `parameter`."""
        return self.peer_ranks[parse_rank(rank, self.peer_count, parameter, error_class)]

    def resolve_root(self, root: int) -> int:
        return self.resolve_peer(root, "root", ERR_ROOT)

    def get_neighbors(self) -> tuple[list[int], list[int]]:
        """Return the source and destination ranks of this rank's neighbor collectives."""
        if self.topology is None:
            raise MPIError(ERR_TOPOLOGY, "this communicator has no topology")
        return self.topology.get_neighbors(self.rank)

    def group_edges_by_rank(self) -> tuple[list[list[int]], list[list[int]]]:
        """Return the indices of the incoming and the outgoing edges for each rank, in the same order at both ends."""
        sources, destinations = self.get_neighbors()
        incoming_edges = list(range(len(sources)))
        if isinstance(self.topology, CartesianTopology):
            # Swap each axis's two edges: a rank receives from its +1 neighbor what the neighbor sends towards -1.
            incoming_edges = [edge ^ 1 for edge in incoming_edges]
        return self._group_edges(sources, incoming_edges), self._group_edges(destinations, range(len(destinations)))

    def _group_edges(self, neighbors: list[int], edges: Iterable[int]) -> list[list[int]]:
        edges_by_rank: list[list[int]] = [[] for _ in range(self.size)]
        for edge in edges:
            if neighbors[edge] != PROC_NULL:
                edges_by_rank[neighbors[edge]].append(edge)
        return edges_by_rank


def parse_tag(tag: int) -> int:
    if not 0 <= (tag := convert_to_integer(tag)) <= MAX_TAG:
        raise MPIError(ERR_TAG, f"tag={tag} is out of range: use 0 to {MAX_TAG}")
    return tag
