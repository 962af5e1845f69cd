"""The state of a group's ranks: which ones the current collective awaits, and which have exited or crashed."""

from collections.abc import Sequence

from shoal.backends.backend import CollectiveBackend
from shoal.health.rank_registry import RankRegistry
from shoal.transport.shm.group_header import ABORTED, CLOSED, CLOSING, GroupHeader
from shoal.transport.shm.job_header import LEAVING


class Members:
    """Every rank here is a global rank. `context` is the group's ID, and its ranks on this host share `header`."""

    def __init__(
        self,
        context: int,
        ranks: Sequence[int],
        registry: RankRegistry,
        header: GroupHeader,
        backend: CollectiveBackend,
    ) -> None:
        self._context, self._ranks, self._registry = context, ranks, registry
        self._header, self._backend = header, backend
        self._is_single_host = len(header.ranks) == len(ranks)

    def list_awaited_ranks(self) -> list[int]:
        """Return the ranks whose data the current collective still needs."""
        return [self._ranks[group_rank] for group_rank in self._backend.get_awaited_ranks()]

    def list_exited_ranks(self) -> list[int]:
        """Return the exited ranks that the current collective needs. A single-host collective needs every rank."""
        return list(filter(self.has_exited, self._ranks if self._is_single_host else self.list_awaited_ranks()))

    def has_exited(self, rank: int, includes_closing: bool = False) -> bool:
        """Return whether `rank` has exited or closed the group, or with `includes_closing`, has begun to close it."""
        if rank == self._registry.rank or not self._header.segment:
            return False
        min_close_state = CLOSING if includes_closing else CLOSED  # CLOSING < CLOSED < ABORTED
        return self._get_close_state(rank) >= min_close_state or self._registry.has_exited(rank)

    def has_crashed(self, rank: int) -> bool:
        """Return whether `rank`, for which `has_exited` is true, exited abnormally. LEAVING marks a normal exit."""
        close_state = self._get_close_state(rank)
        return close_state == ABORTED or (close_state != CLOSED and self._registry.get_state(rank) != LEAVING)

    def publish_close_state(self, close_state: int) -> None:
        self._header.set_close_state(close_state)
        if not self._is_single_host and self._registry.network:
            self._registry.network.publish_close_state(self._context, close_state)

    def _get_close_state(self, rank: int) -> int:
        if rank in self._registry.local_ranks:
            return self._header.get_close_state(self._header.ranks.index(rank))
        assert self._registry.network
        return self._registry.network.get_close_state(self._context, rank)
