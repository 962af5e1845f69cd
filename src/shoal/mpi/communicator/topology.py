"""Cartesian and graph topologies. `get_neighbors` returns a rank's sources and destinations."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

from shoal.mpi.communicator.group import parse_rank
from shoal.mpi.constants import CART, DIST_GRAPH, ERR_ARG, ERR_DIMS, ERR_TOPOLOGY, GRAPH, PROC_NULL
from shoal.mpi.datatypes.datatype import convert_to_integer, convert_to_integers
from shoal.mpi.errors import MPIError, check_length


class CartesianTopology(NamedTuple):
    """A grid whose ranks are numbered in row-major order."""

    dims: list[int]
    periods: list[int]
    kind: int = CART

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    def get_coords(self, rank: int) -> list[int]:
        rank = parse_rank(rank, self.size)
        coords = []
        for length in reversed(self.dims):
            rank, coord = divmod(rank, length)
            coords.append(coord)
        return coords[::-1]

    def get_rank(self, coords: Sequence[int]) -> int:
        """Return the rank at `coords`, or `PROC_NULL` beyond the end of an axis that is not periodic."""
        check_length("coords", coords, len(self.dims), "dimension")
        rank = 0
        for coord, length, is_periodic in zip(convert_to_integers(coords), self.dims, self.periods, strict=True):
            if not is_periodic and not 0 <= coord < length:
                return PROC_NULL
            rank = rank * length + coord % length
        return rank

    def shift_rank(self, rank: int, axis: int, displacement: int) -> int:
        if not 0 <= (axis := convert_to_integer(axis)) < len(self.dims):
            raise MPIError(ERR_DIMS, f"direction={axis} is out of range for a grid of {len(self.dims)} dimensions")
        coords = self.get_coords(rank)
        coords[axis] += convert_to_integer(displacement)
        return self.get_rank(coords)

    def select_subgrid(self, rank: int, remain_dims: Sequence[bool]) -> tuple["CartesianTopology", int]:
        """Return the subgrid of the axes `remain_dims` that contains `rank`, and the rank at its origin."""
        check_length("remain_dims", remain_dims, len(self.dims), "dimension")
        origin = [0 if is_kept else coord for coord, is_kept in zip(self.get_coords(rank), remain_dims, strict=True)]
        dims, periods = list(compress(self.dims, remain_dims)), list(compress(self.periods, remain_dims))
        return CartesianTopology(dims, periods), self.get_rank(origin)

    def get_neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        neighbors = [self.shift_rank(rank, axis, step) for axis in range(len(self.dims)) for step in (-1, 1)]
        return neighbors, list(neighbors)


class GraphTopology(NamedTuple):
    """A graph in which `edges` concatenates the ranks' neighbor lists, and `end_indices` gives the end of each list."""

    end_indices: list[int]
    edges: list[int]
    kind: int = GRAPH

    @property
    def size(self) -> int:
        return len(self.end_indices)

    def get_neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        rank = parse_rank(rank, self.size)
        start_index = self.end_indices[rank - 1] if rank else 0
        neighbors = self.edges[start_index : self.end_indices[rank]]
        return neighbors, list(neighbors)


class DistributedGraphTopology(NamedTuple):
    """One rank's edges in a distributed graph. `weights` is (source weights, destination weights), or None."""

    sources: list[int]
    destinations: list[int]
    weights: tuple[list[int], list[int]] | None
    kind: int = DIST_GRAPH

    def get_neighbors(self, rank: int) -> tuple[list[int], list[int]]:
        return list(self.sources), list(self.destinations)


Topology = CartesianTopology | GraphTopology | DistributedGraphTopology


def make_cartesian_topology(dims: Sequence[int], periods: Any, rank_count: int) -> CartesianTopology:
    dims = convert_to_integers(dims)
    if periods is None or isinstance(periods, bool):
        periods = [periods] * len(dims)
    check_length("periods", periods, len(dims), "dimension")
    if min(dims, default=1) < 1 or math.prod(dims) > rank_count:
        raise MPIError(ERR_ARG, f"dims={dims} must be positive, with a product of at most {rank_count} ranks")
    return CartesianTopology(dims, [int(bool(is_periodic)) for is_periodic in periods])


def make_graph_topology(index: Sequence[int], edges: Sequence[int], rank_count: int) -> GraphTopology:
    end_indices, edges = convert_to_integers(index), convert_to_integers(edges)
    if len(end_indices) > 1 and end_indices[0] == 0 and end_indices[-1] == len(edges):
        del end_indices[0]  # mpi4py also accepts CSR row offsets, which begin with a zero
    has_invalid_edge = any(not 0 <= rank < len(end_indices) for rank in edges)
    offsets = [0, *end_indices, len(edges)]
    if has_invalid_edge or len(end_indices) > rank_count or offsets != sorted(offsets):
        raise MPIError(ERR_TOPOLOGY, f"index={index} and edges={edges} are not a graph of at most {rank_count} ranks")
    return GraphTopology(end_indices, edges)


def Compute_dims(nnodes: int, dims: Any) -> list[int]:
    """Replace the zeros of `dims` by balanced lengths, in descending order. An integer `dims` is the axis count."""
    dims = convert_to_integers(dims) if isinstance(dims, Iterable) else [0] * dims
    quotient, remainder = divmod(convert_to_integer(nnodes), math.prod(length or 1 for length in dims))
    is_valid = not remainder and quotient >= 1 and min(dims, default=0) >= 0
    candidates = list(_generate_factorizations(quotient, dims.count(0), quotient)) if is_valid else []
    if not candidates:
        raise MPIError(ERR_DIMS, f"no grid with dims={dims} has nnodes={nnodes} ranks")
    best_lengths = min(candidates, key=_compute_imbalance)
    return [length or best_lengths.pop(0) for length in dims]


def _compute_imbalance(lengths: list[int]) -> tuple[int, int, list[int]]:
    """Return a sort key for the descending `lengths` of a grid. It breaks ties as MPICH does."""
    min_length = min(lengths, default=0)
    return max(lengths, default=0) - min_length, -min_length, lengths


def _generate_factorizations(number: int, factor_count: int, max_factor: int) -> Iterator[list[int]]:
    """Yield each descending list of `factor_count` factors of at most `max_factor` whose product is `number`."""
    if not factor_count:
        if number == 1:
            yield []
        return
    for first_factor in range(1, min(number, max_factor) + 1):
        if number % first_factor == 0 and first_factor**factor_count >= number:
            for other_factors in _generate_factorizations(number // first_factor, factor_count - 1, first_factor):
                yield [first_factor, *other_factors]
