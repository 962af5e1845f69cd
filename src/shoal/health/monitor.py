"""Publishing and timing a rank's long waits, and diagnosing exits, stalls and deadlocks.

A late rank is one that is waited for, directly or transitively, and that itself waits for no rank.
"""

import logging
import sys
import threading
import time
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind
from shoal.core.polling import Stopwatch
from shoal.core.threads import internal_thread_ids
from shoal.health.failure_log import FailureLog
from shoal.health.failures import TRACEBACK_ADVICE
from shoal.health.rank_registry import RankRegistry
from shoal.health.wait_graph import STALE_WAIT_SECONDS, RankWaits, WaitGraph, WaitRecord
from shoal.transport.shm.job_header import ABSENT, CRASHING, JOINED, STACK_TIMEOUT_SECONDS

FIRST_CHECK_DELAY_SECONDS = 0.01  # a shorter wait is never published
CHECK_INTERVAL_SECONDS = 0.04
DEADLOCK_SEARCH_INTERVAL_SECONDS = 0.25  # a search reads the waits of every reachable rank
CYCLE_WARNING_DELAY_SECONDS = 5.0
WARNING_DELAY_SECONDS = 30.0
MAX_DESCRIBED_RANKS = 3

# The reasons for which a rank exits, each as the (action, advice) of an error message.
_KILLED = "died", "Look for a signal, a crash or the out-of-memory killer there, then start the job again."
_UNREACHABLE = "must be dead or unreachable", "The connection timed out. Check that process, its host and the network."
_CRASHED = "exited with an uncaught exception", TRACEBACK_ADVICE
_RAISED = "closed the group after an exception", TRACEBACK_ADVICE
_EXITED = (
    "exited or closed the group",
    "Have every rank make all of its calls before it exits. In training, give each the same number of batches.",
)
_EXIT_REASONS = (_KILLED, _UNREACHABLE, _CRASHED, _RAISED, _EXITED)  # from root cause to consequence

log = logging.getLogger("shoal")


class WaitDependency(NamedTuple):
    """The global ranks that `call` currently waits for. A `timeout_seconds` of None never expires."""

    call: str
    awaited_ranks: Sequence[int]
    timeout_seconds: float | None
    exited_ranks: Sequence[int] = ()
    """The ranks that the call needs, but that have exited or closed its group. Any such rank fails the call."""
    progress: Hashable = None
    """The timeout restarts whenever this value changes."""
    needs_any: bool = False
    """One of the `awaited_ranks` is enough to complete the call."""
    is_blocking: bool = True
    """A thread is blocked in the call, or a callback depends on it."""
    is_receive: bool = False
    """The timeout also restarts whenever one of the `awaited_ranks` starts a call."""
    is_behind_callback: bool = False
    """The call cannot start until a callback on this rank returns."""
    ignores_deadlock: bool = False
    """A deadlock does not fail this call: the other ranks raise `Deadlock`, and may then complete the call."""


@dataclass
class _TimedWait:
    record: WaitRecord
    progress: Hashable
    stopwatch: Stopwatch
    sender_poll_time: float
    sender_call_count: int | None = None
    """The total number of calls that the awaited ranks had started at `sender_poll_time`."""
    has_searched_for_cycle: bool = False


class Monitor:
    """Checks this rank's waits against those that its peers have published. Ranks are global ranks."""

    def __init__(self, registry: RankRegistry, failures: FailureLog) -> None:
        assert registry.rank is not None
        self._registry, self._rank, self.failures = registry, registry.rank, failures
        self._waits: dict[Hashable, _TimedWait] = {}
        self._lock = threading.RLock()
        self._last_deadlock_search_time = self._last_stall_warning_time = 0.0
        self._deadlock_candidates: dict[int, RankWaits] = {}
        self.blocked_thread_ids: set[int] = set()
        """The threads that are blocked on a request, and did not pass a timeout."""
        self.polling_thread_ids: set[int] = set()
        """The threads that are blocked in `Job.wait_until`."""
        self.message_limit_bytes: int | None = None
        """The limit on the total size of queued unexpected messages if this rank has reached it, or else None."""

    def check_waits(self, dependencies: Mapping[Hashable, WaitDependency]) -> dict[Hashable, Failure]:
        """Publish `dependencies`, and return by key the failure of each one that has timed out or cannot complete.

        Call this method about every `CHECK_INTERVAL_SECONDS`, until the keys are passed to `remove_waits`.
        """
        now = time.monotonic()
        waits = {key: self._update_wait(key, dependency, now) for key, dependency in dependencies.items()}
        self._publish_waits(now)
        return {
            key: failure
            for key, dependency in dependencies.items()
            if (failure := self._diagnose_wait(dependency, waits[key], now))
            and not (dependency.ignores_deadlock and failure.kind is FailureKind.DEADLOCK)
        }

    def remove_waits(self, *keys: Hashable) -> None:
        removed_waits = [self._waits.pop(key, None) for key in keys]
        if any(removed_waits):
            self._publish_waits(time.monotonic())

    def diagnose_exit(self, ranks: Sequence[int], call: str) -> Failure:
        """Return the failure of `call`, which needs `ranks` that have exited or closed its group."""
        root_cause = self.failures.find_root_cause(ranks, call)
        if isinstance(root_cause, Failure):
            return root_cause
        reasons = {rank: self._get_exit_reason(rank) for rank in root_cause}
        reason = min(reasons.values(), key=_EXIT_REASONS.index)
        action, advice = reason
        faulty_ranks = sorted(rank for rank in root_cause if reasons[rank] == reason)
        described_ranks = faulty_ranks[:MAX_DESCRIBED_RANKS]
        details = [f"Rank {rank} was {self._registry.describe_process(rank)}." for rank in described_ranks]
        for failure in filter(None, map(self.failures.read_failure, described_ranks)):
            details.append(failure.cause[0].upper() + failure.cause[1:])
        cause = f"{format_ranks(faulty_ranks)} {action}, so {call} cannot finish"
        is_killed = reason in (_KILLED, _UNREACHABLE)
        return Failure(FailureKind.RANK_DIED, faulty_ranks, cause, advice, details, is_killed=is_killed)

    def _update_wait(self, key: Hashable, dependency: WaitDependency, now: float) -> _TimedWait:
        """Return the wait of `key`, with its timeout restarted by progress, or extended by a suspension."""
        start_time = now - FIRST_CHECK_DELAY_SECONDS
        ranks = dependency.awaited_ranks
        new_record = WaitRecord(
            dependency.call, start_time, start_time, ranks, dependency.needs_any, dependency.is_blocking
        )
        wait = self._waits.setdefault(key, _TimedWait(new_record, dependency.progress, Stopwatch(), now))
        progress_time = wait.record.progress_time + wait.stopwatch.record_poll()
        if dependency.progress != wait.progress or self._has_sender_progressed(dependency, wait, now):
            progress_time, wait.has_searched_for_cycle = now, False
        wait.record = new_record._replace(start_time=wait.record.start_time, progress_time=progress_time)
        wait.progress = dependency.progress
        return wait

    def _has_sender_progressed(self, dependency: WaitDependency, wait: _TimedWait, now: float) -> bool:
        """Return whether an awaited sender has started a call. Check rarely, since a remote read is a round trip."""
        timeout_seconds = dependency.timeout_seconds
        if not dependency.is_receive or timeout_seconds is None:
            return False
        if now - wait.sender_poll_time < min(1, timeout_seconds / 8):
            return False
        previous_count, wait.sender_poll_time = wait.sender_call_count, now
        call_count = sum(map(self._registry.get_call_count, dependency.awaited_ranks))
        wait.sender_call_count = max(previous_count or 0, call_count)
        return previous_count is not None and call_count > previous_count

    def _publish_waits(self, publish_time: float) -> None:
        with self._lock:
            now = time.monotonic()
            call_count = self._registry.get_call_count(self._rank)
            waits = list(self._waits.values())
            records = [wait.record for wait in waits if now - wait.stopwatch.poll_time < STALE_WAIT_SECONDS]
            idle_thread_ids = self.blocked_thread_ids | self.polling_thread_ids | internal_thread_ids
            is_blocked = bool(records) and sys._current_frames().keys() <= idle_thread_ids
            rank_waits = RankWaits(publish_time, is_blocked, call_count, self.message_limit_bytes, records)
            while not self._registry.publish("waits", rank_waits):  # drop half of the waits until the rest fit
                rank_waits = rank_waits._replace(is_blocked=False, waits=rank_waits.waits[: len(rank_waits.waits) // 2])

    def _diagnose_wait(self, dependency: WaitDependency, wait: _TimedWait, now: float) -> Failure | None:
        record, timeout_seconds = wait.record, dependency.timeout_seconds
        stalled_seconds = now - record.progress_time
        if dependency.exited_ranks:
            return self.diagnose_exit(dependency.exited_ranks, record.call)
        if timeout_seconds is not None and stalled_seconds >= timeout_seconds:
            if dependency.is_behind_callback:
                return self._make_callback_failure(record, timeout_seconds)
            if record.awaited_ranks:
                return self._diagnose_timeout(record, timeout_seconds)
        if not (record.awaited_ranks and record.is_blocking):
            return None
        if stalled_seconds > CYCLE_WARNING_DELAY_SECONDS and not wait.has_searched_for_cycle:
            wait.has_searched_for_cycle = True
            self._warn_of_cycle(record, now)
        if stalled_seconds > WARNING_DELAY_SECONDS and record.progress_time > self._last_stall_warning_time:
            self._last_stall_warning_time = now  # one warning covers all of this rank's current waits
            self._warn_of_stall(record)
        if min(stalled_seconds, now - self._last_deadlock_search_time) < DEADLOCK_SEARCH_INTERVAL_SECONDS:
            return None
        self._last_deadlock_search_time = now
        return self._read_peer_deadlock(record) or self._detect_deadlock(record)

    def _make_callback_failure(self, wait: WaitRecord, timeout_seconds: float) -> Failure:
        cause = f"rank {self._rank} held up {wait.call} until the timeout of {timeout_seconds:g} s, in a callback"
        advice = "Later calls wait for a future's callback to return. Do not block in it, especially on those calls."
        return Failure(FailureKind.RANK_STALLED, [self._rank], cause, advice, self._describe_stacks([self._rank]))

    def _diagnose_timeout(self, wait: WaitRecord, timeout_seconds: float) -> Failure:
        # A published wait that is older than the timeout is stale, even if `STALE_WAIT_SECONDS` has not passed.
        max_age_seconds = min(STALE_WAIT_SECONDS, max(timeout_seconds, DEADLOCK_SEARCH_INTERVAL_SECONDS))
        graph = WaitGraph(self._registry, max_age_seconds)
        if wait.is_blocking:  # otherwise this rank is running other code, and may itself be the late rank
            graph[self._rank] = RankWaits(message_limit_bytes=self.message_limit_bytes, waits=[wait])
        late_ranks = graph.find_late_ranks(wait.awaited_ranks)
        if not late_ranks:
            return self._make_deadlock_failure(graph, wait, f"This was found at the timeout of {timeout_seconds:g} s.")
        if exited_ranks := list(filter(self._registry.has_exited, late_ranks)):
            if not wait.needs_any:
                return self.diagnose_exit(exited_ranks, wait.call)
            late_ranks = [rank for rank in late_ranks if rank not in exited_ranks] or late_ranks
        effect = f"held up {wait.call} until the timeout of {timeout_seconds:g} s"
        if hosts := self._registry.find_unreachable_hosts(late_ranks):
            ranks = sorted(rank for host_ranks in hosts.values() for rank in host_ranks)
            cause = f"{format_ranks(ranks)} on {', '.join(hosts)} cannot be reached, which {effect}"
            advice = "Check the network between the hosts, and that the ranks there are not stopped."
            return Failure(FailureKind.RANK_STALLED, ranks, cause, advice, self._describe_chain(graph, wait))
        root_cause = self.failures.find_root_cause(late_ranks, wait.call, wait.progress_time)
        if isinstance(root_cause, Failure):
            return root_cause
        advice = "Check why that rank has not made the call, or increase the timeout if it is only slow."
        details = [*self._describe_chain(graph, wait), *self._describe_stacks(root_cause)]
        return Failure(FailureKind.RANK_STALLED, root_cause, f"{format_ranks(root_cause)} {effect}", advice, details)

    def _warn_of_cycle(self, wait: WaitRecord, now: float) -> None:
        """Log a cycle that another thread might still break. Only the last rank to enter the cycle logs it."""
        graph = WaitGraph(self._registry)
        cycle = [] if graph.find_late_ranks(wait.awaited_ranks) else graph.find_ranks_in_cycles(wait.awaited_ranks)
        if self._rank not in cycle:
            return
        get_offset = self._registry.get_clock_offset
        entry_time = max(record.progress_time + get_offset(rank) for rank in cycle for record in graph[rank].waits)
        if now - entry_time > CYCLE_WARNING_DELAY_SECONDS - 1:  # no rank entered over a second after this one
            detail = "Another thread may yet break the cycle, so these ranks wait until the timeout."
            log.warning("%s", self._make_deadlock_failure(graph, wait, detail).to_error())

    def _warn_of_stall(self, wait: WaitRecord) -> None:
        """Log the late ranks. Of several ranks that wait for the same late rank, only the longest waiter logs."""
        graph = WaitGraph(self._registry)
        self._registry.refresh_reports(self._registry.ranks)
        late_ranks = graph.find_late_ranks(wait.awaited_ranks) or graph.find_ranks_in_cycles(wait.awaited_ranks)
        for rank in set(self._registry.ranks) - {self._rank}:
            has_waited_longer = any(
                (record.progress_time + self._registry.get_clock_offset(rank), rank) < (wait.progress_time, self._rank)
                for record in graph[rank].waits
                if record.is_blocking
            )
            if has_waited_longer and set(late_ranks) & set(graph.find_reachable_ranks(graph[rank].awaited_ranks)):
                return
        lines = [*self._describe_chain(graph, wait), *self._describe_stacks(late_ranks)]
        details = "\n".join([*lines, "Still waiting. `shoal status` shows every rank."]).replace("\n", "\n  ")
        log.warning("%s held up %s for %g s\n  %s", format_ranks(late_ranks), wait.call, WARNING_DELAY_SECONDS, details)

    def _detect_deadlock(self, wait: WaitRecord) -> Failure | None:
        """Return a deadlock once two consecutive searches find it: one search may see a wait that is about to end."""
        graph = WaitGraph(self._registry)
        previous_candidates = self._deadlock_candidates
        self._deadlock_candidates = {rank: graph[rank] for rank in graph.find_deadlocked_ranks(self._rank)}
        if not previous_candidates or self._deadlock_candidates.keys() != previous_candidates.keys():
            return None
        for rank, previous in previous_candidates.items():
            is_republished = graph[rank].publish_time - previous.publish_time >= 3 * CHECK_INTERVAL_SECONDS
            if not is_republished or graph[rank]._replace(publish_time=0) != previous._replace(publish_time=0):
                return None
        return self._make_deadlock_failure(graph, wait)

    def _read_peer_deadlock(self, wait: WaitRecord) -> Failure | None:
        """Return the deadlock that an awaited rank has raised, if this rank is in its cycle."""
        start_time = wait.progress_time + DEADLOCK_SEARCH_INTERVAL_SECONDS  # an earlier deadlock is of another wait
        for rank in wait.awaited_ranks[:MAX_DESCRIBED_RANKS]:
            failure = self.failures.read_failure(rank, start_time, allow_resumed=True)
            if failure and failure.kind is FailureKind.DEADLOCK:
                return failure if self._rank in failure.ranks else None
        return None

    def _make_deadlock_failure(self, graph: WaitGraph, wait: WaitRecord, *extra_details: str) -> Failure:
        cycle = graph.find_ranks_in_cycles(wait.awaited_ranks) or [self._rank]
        details = [_describe_waits(graph, rank) for rank in cycle[: 3 * MAX_DESCRIBED_RANKS]]
        details += [
            f"Rank {rank} has reached shoal's limit of {limit_bytes >> 20} MiB of queued messages, and accepts no more."
            for rank in cycle
            if (limit_bytes := graph[rank].message_limit_bytes) is not None
        ]
        has_any_source_wait = any(record.needs_any for rank in cycle for record in graph[rank].waits)
        exited_ranks = list(filter(self._registry.has_exited, self._registry.ranks)) if has_any_source_wait else []
        if exited_ranks:
            details.append(f"The receive from any source may expect {format_ranks(exited_ranks)}, which exited.")
        action = "wait for each other" if len(cycle) > 1 else "waits for itself"
        cause = f"{format_ranks(cycle)} {action} in {wait.call}"
        advice = "Make the same calls in the same order on every rank, with matching tags, or make one asynchronous."
        return Failure(FailureKind.DEADLOCK, cycle, cause, advice, [*details, *extra_details])

    def _describe_chain(self, graph: WaitGraph, wait: WaitRecord) -> list[str]:
        """Return a line for up to `MAX_DESCRIBED_RANKS` waiting ranks between `wait` and the late ranks."""
        reachable_ranks = graph.find_reachable_ranks(wait.awaited_ranks)
        waiting_ranks = [rank for rank in reachable_ranks if graph[rank].awaited_ranks and rank != self._rank]
        return [_describe_waits(graph, rank) for rank in waiting_ranks[:MAX_DESCRIBED_RANKS]]

    def _describe_stacks(self, ranks: Sequence[int]) -> list[str]:
        """Return the process and the stack of the first `MAX_DESCRIBED_RANKS` of `ranks`."""
        ranks = ranks[:MAX_DESCRIBED_RANKS]
        # Publish with a future time, so that this rank's waits do not become stale during `collect_stacks`.
        self._publish_waits(time.monotonic() + STACK_TIMEOUT_SECONDS)
        stacks = self._registry.collect_stacks([rank for rank in ranks if self._registry.get_state(rank) != ABSENT])
        no_stack_text = "and does not answer: it is stopped, or inside a call that holds the GIL."
        return [
            f"Rank {rank} is {self._registry.describe_process(rank)}, "
            + (f"at:\n{stacks[rank].rstrip()}" if rank in stacks else no_stack_text)
            for rank in ranks
        ]

    def _get_exit_reason(self, rank: int) -> tuple[str, str]:
        # Read in this order, because a rank sets its state before it exits.
        has_exited, state = self._registry.has_exited(rank), self._registry.get_state(rank)
        if has_exited and state == JOINED and self._registry.network and self._registry.network.has_timed_out(rank):
            return _UNREACHABLE
        if has_exited and state in (JOINED, CRASHING):
            return _KILLED if state == JOINED else _CRASHED
        return _RAISED if self.failures.read_failure(rank) else _EXITED


def _describe_waits(graph: WaitGraph, rank: int) -> str:
    calls = " and ".join(wait.call for wait in graph[rank].waits if wait.is_blocking)
    return f"Rank {rank} waits for {format_ranks(sorted(graph[rank].awaited_ranks))} in {calls}."
