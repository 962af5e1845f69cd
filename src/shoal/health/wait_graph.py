"""The wait-for graph of a job, built from the waits that its ranks have published. Ranks are global ranks."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shoal.health.rank_registry import RankRegistry

STALE_WAIT_SECONDS = 0.45
"""A waiting rank republishes its waits every 40 to 100 ms. A rank whose waits are older than this is not waiting."""


class WaitRecord(NamedTuple):
    """A `call` that needs all of the `awaited_ranks`, or one of them if `needs_any`. Times are `time.monotonic()`.

    `is_blocking` is true if a thread is blocked in the call, or a callback depends on the call.
    """

    call: str
    start_time: float
    progress_time: float
    awaited_ranks: Sequence[int]
    needs_any: bool = False
    is_blocking: bool = True


class RankWaits(NamedTuple):
    """All the `waits` of one rank at `publish_time`, when the rank had started `call_count` calls.

    `is_blocked` is true if no thread of the rank can run until one of the waits ends.
    """

    publish_time: float = 0
    is_blocked: bool = False
    call_count: int = 0
    message_limit_bytes: int | None = None
    """The limit on queued unexpected messages if the rank has reached it and accepts no more, and otherwise None."""
    waits: Sequence[WaitRecord] = ()

    @property
    def awaited_ranks(self) -> set[int]:
        return {rank for wait in self.waits if wait.is_blocking for rank in wait.awaited_ranks}


class WaitGraph(dict[int, RankWaits]):
    """Maps each rank to its waits, which are read on first access. Waits older than `max_age_seconds` are ignored."""

    def __init__(self, registry: RankRegistry, max_age_seconds: float = STALE_WAIT_SECONDS) -> None:
        self._registry, self._max_age_seconds = registry, max_age_seconds

    def __missing__(self, rank: int) -> RankWaits:
        rank_waits = RankWaits(*self._registry.read(rank, "waits") or ())
        age_seconds = time.monotonic() - self._registry.get_clock_offset(rank) - rank_waits.publish_time
        if age_seconds >= self._max_age_seconds or self._registry.has_exited(rank, check_process=False):
            rank_waits = RankWaits()
        return self.setdefault(rank, rank_waits._replace(waits=[WaitRecord(*fields) for fields in rank_waits.waits]))

    def find_reachable_ranks(self, ranks: Iterable[int]) -> list[int]:
        """Return `ranks` and every rank that they transitively wait for, in breadth-first order."""
        reachable_ranks = list(ranks)
        visited_ranks = set(reachable_ranks)
        self._registry.refresh_reports(visited_ranks - self.keys())
        for rank in reachable_ranks:
            new_ranks = self[rank].awaited_ranks - visited_ranks
            reachable_ranks += sorted(new_ranks)
            visited_ranks |= new_ranks
            self._registry.refresh_reports(new_ranks - self.keys())
        return reachable_ranks

    def find_late_ranks(self, ranks: Iterable[int]) -> list[int]:
        """Return the ranks that are reachable from `ranks` and wait for no other."""
        return sorted(rank for rank in self.find_reachable_ranks(ranks) if not self[rank].awaited_ranks)

    def find_ranks_in_cycles(self, ranks: Iterable[int]) -> list[int]:
        """Return the ranks that are reachable from `ranks` and transitively wait for themselves."""
        reachable_ranks = self.find_reachable_ranks(ranks)
        return sorted(rank for rank in reachable_ranks if rank in self.find_reachable_ranks(self[rank].awaited_ranks))

    def find_deadlocked_ranks(self, rank: int) -> set[int]:
        """Return the ranks reachable from `rank` whose waits can never end, or an empty set if `rank`'s can."""
        candidates = {rank} if self[rank].is_blocked else set()
        frontier = list(candidates)
        while frontier:
            new_ranks = [peer for peer in self[frontier.pop()].awaited_ranks - candidates if self[peer].is_blocked]
            frontier += new_ranks
            candidates.update(new_ranks)

        def can_complete(wait: WaitRecord) -> bool:
            if wait.needs_any:
                return not candidates.issuperset(wait.awaited_ranks)
            return candidates.isdisjoint(wait.awaited_ranks)

        while unblocked_ranks := {peer for peer in candidates if any(map(can_complete, self[peer].waits))}:
            candidates -= unblocked_ranks
        return candidates if rank in candidates else set()
