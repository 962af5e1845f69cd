"""Agreement on a flag among the surviving ranks of a group, with `run_consensus`.

Values are published in the job's `RankRegistry` instead of being sent in the group, so a failed group can agree too.
"""

import operator
import threading
from collections.abc import Collection, Sequence
from functools import reduce
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shoal.comm.communicator import Communicator
from shoal.core.failure import FailureKind
from shoal.health.failures import make_exclusion_failure
from shoal.health.monitor import WaitDependency
from shoal.runtime.job import get_job
from shoal.runtime.membership.consensus import run_consensus

MAX_PUBLISHED_GROUPS = 64

_agreement_counts: WeakKeyDictionary[Communicator, int] = WeakKeyDictionary()
_publish_lock = threading.Lock()


class AgreementResult(NamedTuple):
    """`flag` is the bitwise AND of every rank's flag, except those of `exited_ranks` and `unresponsive_ranks`."""

    flag: int
    exited_ranks: Sequence[int]
    unresponsive_ranks: Sequence[int]
    is_same_call: bool
    """Whether every rank passed the same `call`, which names the operation, such as "shrink()"."""


def run_agreement(
    group: Communicator, call: str, flag: int, timeout: float | None, excluded_ranks: Collection[int] = ()
) -> AgreementResult:
    """Return the same result on every surviving rank of `group`. A rank that times out counts as unresponsive.

    A `timeout` of None never expires. The global `excluded_ranks` do not call this function, and count as exited.
    """
    group.check_open()
    agreement = _Agreement(group, call, timeout, [rank for rank in group.ranks if rank not in excluded_ranks])
    callbacks = agreement.make_proposal, agreement.publish_values, agreement.collect_values
    return AgreementResult(*run_consensus(group.ranks[group.rank], agreement.ranks, (call, flag), *callbacks))


class _Agreement:
    """The callbacks of one `run_consensus`. A rank publishes "votes": its values by group ID and agreement index."""

    def __init__(self, group: Communicator, call: str, timeout: float | None, ranks: list[int]) -> None:
        self._group, self._call, self._timeout, self.ranks = group, call, timeout, ranks
        self._job = get_job(group)
        self._index = _agreement_counts[group] = _agreement_counts.get(group, 0) + 1
        self._unresponsive_ranks: set[int] = set()
        failure = group.get_failure()
        if failure and failure.kind is FailureKind.RANK_STALLED:  # those ranks have already timed out once
            self._unresponsive_ranks = set(failure.ranks) - {self._job.rank}

    def make_proposal(self, votes: dict[int, tuple[str, int]]) -> AgreementResult:
        group = self._group
        self._unresponsive_ranks -= votes.keys()
        exited_ranks = [rank for rank in group.ranks if rank not in self.ranks or group.members.has_exited(rank)]
        calls, flags = zip(*(vote for rank, vote in votes.items() if rank not in exited_ranks), strict=True)
        unresponsive_ranks = sorted(self._unresponsive_ranks.intersection(self.ranks) - set(exited_ranks))
        return AgreementResult(reduce(operator.and_, flags), exited_ranks, unresponsive_ranks, len(set(calls)) == 1)

    def publish_values(self, values: list[Any]) -> None:
        """Publish `values` beside the previous agreement's, which a slower peer may not have read yet."""
        registry = self._job.registry
        context, previous_index = str(self._group.context), str(self._index - 1)  # JSON keys are strings
        with _publish_lock:
            votes = registry.read(self._job.rank, "votes") or {}
            previous_values = votes.pop(context, {}).get(previous_index, [])
            votes[context] = {previous_index: previous_values, str(self._index): values}
            registry.publish_newest("votes", dict(list(votes.items())[-MAX_PUBLISHED_GROUPS:]))
        self._job.wake_ranks(self.ranks)

    def collect_values(self, value_index: int, peers: Sequence[int]) -> dict[int, Any]:
        """Return the value of each of the `peers` that has not exited. Those that time out become unresponsive."""
        group = self._group
        values: dict[int, Any] = {}
        pending_ranks = set(peers)

        def is_done() -> bool:
            for rank in list(pending_ranks):
                has_exited = group.members.has_exited(rank)  # before reading, since a rank may publish and then exit
                if len(published_values := self._read_values(rank)) > value_index:
                    values[rank] = published_values[value_index]
                if has_exited or rank in values:
                    pending_ranks.remove(rank)
            return pending_ranks <= self._unresponsive_ranks

        def get_dependency() -> WaitDependency:
            group.check_open()
            call = f'{self._call} of group "{group.name}"'
            ranks = sorted(pending_ranks - self._unresponsive_ranks)
            return WaitDependency(call, ranks, self._timeout, is_blocking=bool(self._timeout), ignores_deadlock=True)

        if failure := self._job.wait_until(is_done, get_dependency):
            group.fail_group(failure)
            self._unresponsive_ranks |= pending_ranks
        return values

    def _read_values(self, rank: int) -> list[Any]:
        """Return what `rank` has published in this agreement. Raise if `rank` has completed later agreements."""
        group = self._group
        values_by_index = (self._job.registry.read_cached(rank, "votes") or {}).get(str(group.context), {})
        if min(map(int, values_by_index), default=self._index) > self._index:
            failure = make_exclusion_failure(self._job.rank, group.name)
            group.fail_group(failure)
            raise group.make_error(failure, request=None)
        return values_by_index.get(str(self._index), [])
