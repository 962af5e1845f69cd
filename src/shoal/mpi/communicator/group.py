"""`MPI.Group`: an ordered set of processes. Nothing here communicates."""

from collections.abc import Iterable, Sequence
from typing import Self

from shoal.mpi.constants import ERR_ARG, ERR_GROUP, ERR_RANK, IDENT, PROC_NULL, SIMILAR, UNDEFINED, UNEQUAL
from shoal.mpi.datatypes.datatype import convert_to_integer, convert_to_integers
from shoal.mpi.errors import MPIError, make_unsupported_function
from shoal.mpi.handle import MPIHandle, create_predefined_handle
from shoal.mpi.lifetime import PROCESS_ID, WORLD_PROCESS_IDS

type Ranges = Iterable[tuple[int, int, int]]
"""Triples (first, last, stride), in which `last` is inclusive."""


def compare_process_ids(first_ids: tuple[int, ...], second_ids: tuple[int, ...]) -> int:
    if first_ids == second_ids:
        return IDENT
    return SIMILAR if set(first_ids) == set(second_ids) else UNEQUAL


class Group(MPIHandle):
    """A handle to a tuple of process IDs. An ID is a rank in COMM_WORLD, plus a unique offset in a spawned world."""

    _error_class = ERR_GROUP

    @classmethod
    def _from_process_ids(cls, process_ids: Iterable[int]) -> Self:
        # Handles are equal if they wrap one object, so create a new tuple. `()` is a singleton, and GROUP_EMPTY's.
        return cls._wrap((*process_ids,))

    @classmethod
    def _from_communicator(cls, process_ids: tuple[int, ...]) -> Self:
        """Return a handle to a communicator's own tuple. All such handles are equal, and each is freed separately."""
        group = cls._wrap(process_ids)
        group._owns_integer_handle = False
        return group

    def Get_size(self) -> int:
        return len(self._checked_target)

    def Get_rank(self) -> int:
        return self._checked_target.index(PROCESS_ID) if PROCESS_ID in self._checked_target else UNDEFINED

    size, rank = property(Get_size), property(Get_rank)

    def Translate_ranks(self, ranks: Sequence[int] | None = None, group: "Group | None" = None) -> list[int]:
        other_ids = WORLD_PROCESS_IDS if group is None else self._unwrap(group, "group")
        other_ranks_by_id = {process_id: rank for rank, process_id in enumerate(other_ids)}
        return [
            PROC_NULL if rank == PROC_NULL else other_ranks_by_id.get(self._get_process_id(rank), UNDEFINED)
            for rank in (range(self.size) if ranks is None else convert_to_integers(ranks))
        ]

    def Compare(self, group: "Group") -> int:
        return compare_process_ids(self._checked_target, self._unwrap(group, "group"))

    def Dup(self) -> Self:
        return self._from_process_ids(self._checked_target)

    @classmethod
    def Union(cls, group1: "Group", group2: "Group") -> Self:
        return cls._from_process_ids(dict.fromkeys(cls._unwrap(group1, "group1") + cls._unwrap(group2, "group2")))

    @classmethod
    def Intersection(cls, group1: "Group", group2: "Group") -> Self:
        included_ids = set(cls._unwrap(group2, "group2"))
        return cls._from_process_ids(item for item in cls._unwrap(group1, "group1") if item in included_ids)

    Intersect = Intersection

    @classmethod
    def Difference(cls, group1: "Group", group2: "Group") -> Self:
        excluded_ids = set(cls._unwrap(group2, "group2"))
        return cls._from_process_ids(item for item in cls._unwrap(group1, "group1") if item not in excluded_ids)

    def Incl(self, ranks: Iterable[int]) -> Self:
        ranks = convert_to_integers(ranks)
        if len(set(ranks)) != len(ranks):
            raise MPIError(ERR_RANK, f"ranks={ranks} must be distinct")
        return self._from_process_ids(map(self._get_process_id, ranks))

    def Excl(self, ranks: Iterable[int]) -> Self:
        return self.Difference(self, self.Incl(ranks))

    def Range_incl(self, ranks: Ranges) -> Self:
        return self.Incl(_expand_ranges(ranks, self.size))

    def Range_excl(self, ranks: Ranges) -> Self:
        return self.Excl(_expand_ranges(ranks, self.size))

    Create_from_session_pset = make_unsupported_function("sessions", "use MPI.COMM_WORLD.Get_group()")

    def Free(self) -> None:
        if self is not GROUP_EMPTY:  # MPI lets a program free GROUP_EMPTY, which set operations may return
            super().Free()

    def _get_process_id(self, rank: int) -> int:
        return self._checked_target[parse_rank(rank, self.size)]


def parse_rank(rank: int, rank_count: int, parameter: str = "rank", error_class: int = ERR_RANK) -> int:
    if not 0 <= (rank := convert_to_integer(rank)) < rank_count:
        raise MPIError(error_class, f"{parameter}={rank} is out of range for a group of {rank_count} ranks")
    return rank


def _expand_ranges(ranges: Ranges, rank_count: int) -> list[int]:
    ranks: list[int] = []
    for first, last, stride in ranges:
        if not stride or (last - first) * stride < 0:
            raise MPIError(ERR_ARG, f"stride={stride} must be nonzero with the sign of last={last} - first={first}")
        # A range of more than `rank_count` ranks is invalid. Truncate it, as it may not fit in memory.
        ranks += range(first, last + (1 if stride > 0 else -1), stride)[: rank_count + 1]
    return ranks


GROUP_NULL = create_predefined_handle("GROUP_NULL", Group)
GROUP_EMPTY = create_predefined_handle("GROUP_EMPTY", Group, ())
