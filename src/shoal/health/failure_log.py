"""Storing and publishing a rank's failures, and following its peers' failures to the root cause.

A failure's `ranks` are those that caused it, and a rank's failure is upstream if another rank caused it. A context is
the integer ID of a group. An open group stores its failure in its shared memory. `FailureLog` stores the rest.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from shoal.core.failure import Failure, FailureKind
from shoal.health.failures import make_exception_failure
from shoal.health.rank_registry import RankRegistry


class FailureLog:
    """Ranks are global ranks. `on_upstream_failure(kind, ranks)` is called for each new upstream failure."""

    def __init__(self, registry: RankRegistry, on_upstream_failure: Callable[[str, Sequence[int]], None]) -> None:
        assert registry.rank is not None
        self._registry, self._rank = registry, registry.rank
        self._on_upstream_failure = on_upstream_failure
        self.last_failure: Failure | None = None
        """The latest argument of `publish_failure`."""
        self.transport_failure: Failure | None = None
        """Why the transport was aborted. Every group that spans hosts reports this failure."""
        self._group_failures: dict[int, Failure] = {}
        self._lock = threading.RLock()

    def publish_failure(self, failure: Failure) -> None:
        """Publish `failure` as the reason why this rank stopped, so that its waiting peers report the root cause."""
        if failure != self.last_failure and self._rank not in failure.ranks:
            self._on_upstream_failure(failure.kind, failure.ranks)
        self.last_failure = failure
        with suppress(OSError):
            self._registry.publish("failure", (time.monotonic(), self._registry.get_call_count(self._rank), failure))

    def publish_exception(self, error: BaseException) -> None:
        """Publish why this rank is exiting: the earlier failure that caused `error`, or else `error` itself."""
        if self.last_failure and Failure.from_error(error):
            self.publish_failure(self.last_failure)
        elif not self.read_failure(self._rank):
            self.publish_failure(make_exception_failure(self._rank, error))

    def read_failure(self, rank: int, start_time: float = -math.inf, *, allow_resumed: bool = False) -> Failure | None:
        """Return the failure that `rank` published after `start_time`, or None.

        Unless `allow_resumed`, also return None if `rank` has started another call since then.
        """
        publish_time, call_count, fields = self._registry.read(rank, "failure") or (0, 0, None)
        if not fields or publish_time + self._registry.get_clock_offset(rank) < start_time:
            return None
        return Failure.from_json(fields) if allow_resumed or call_count == self._registry.get_call_count(rank) else None

    def find_root_cause(self, ranks: Sequence[int], call: str, start_time: float = -math.inf) -> list[int] | Failure:
        """Return those `ranks` that published no upstream failure after `start_time`.

        If every rank published one, return the failure of `ranks[0]`, with a line that names the blocked `call`.
        """
        failures = {rank: self._read_upstream_failure(rank, start_time) for rank in ranks}
        faulty_ranks = [rank for rank in ranks if not failures[rank]]
        first_failure = failures[ranks[0]]
        if faulty_ranks or not first_failure:
            return faulty_ranks
        return first_failure.add_details(f"Rank {ranks[0]} stopped there, so {call} cannot finish either.")

    def find_upstream_failure(self, call: str) -> Failure | None:
        """Return the failure that made this rank abandon `call`, if that failure is upstream."""
        root_cause = self.find_root_cause([self._rank], call)
        return root_cause if isinstance(root_cause, Failure) else None

    def record_group_failure(self, context: int, failure: Failure) -> None:
        """Store the failure of a group that is not open on this rank, for peers that are still creating it."""
        with self._lock, suppress(OSError):
            self._group_failures.setdefault(context, failure)
            self._registry.publish_newest("groups", self._group_failures)

    def get_group_failure(self, context: int, peers: Iterable[int] = ()) -> Failure | None:
        """Return the failure that this rank, or one of the `peers` on this host, has recorded for `context`."""
        for rank in self._registry.local_ranks.keys() & peers:
            if fields := (self._registry.read(rank, "groups") or {}).get(str(context)):
                return Failure.from_json(fields)
        return self._group_failures.get(context)

    def _read_upstream_failure(self, rank: int, start_time: float) -> Failure | None:
        """Return the failure of `rank` if it is upstream. A deadlock is, although it names `rank` too."""
        failure = self.read_failure(rank, start_time)
        return failure if failure and (failure.kind is FailureKind.DEADLOCK or rank not in failure.ranks) else None
