"""Tracking a job's running ranks: collecting their exits, replacing killed ranks, and terminating those that remain."""

import math
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from shoal.core.polling import Stopwatch
from shoal.launch.signals import STOP_SIGNALS
from shoal.launch.supervisor import RankEvent
from shoal.runtime.launcher_log import LogStore

GRACE_SECONDS = 5.0  # from the first failure to SIGTERM, in which the other ranks report their errors or finish
SIGTERM_GRACE_SECONDS = 2.0  # from that SIGTERM to SIGKILL
STOP_GRACE_SECONDS = 30.0  # from one of `STOP_SIGNALS` to SIGKILL, as in torchrun. Ranks may be saving a checkpoint
POLL_INTERVAL_SECONDS = 0.05


class RunningRanks(Protocol):
    """The processes of a job, on this host or on several."""

    initial_pids: dict[int, int]
    """The pid of each rank's first process, even if that process has exited."""

    def receive_event(self, timeout_seconds: float) -> RankEvent | None:
        """Return the next event, or None after at most `timeout_seconds`."""

    def signal_rank(self, rank: int, signum: int) -> None: ...

    def replace_ranks(self, ranks: Sequence[int]) -> bool:
        """Start new processes for the `ranks` of one "exited" event. Return False if that is impossible."""

    def get_host_name(self, rank: int) -> str:
        """Return the host of `rank`, or an empty string in a job without `--hosts`."""


@dataclass(frozen=True)
class RankExit:
    """How one rank exited."""

    rank: int
    pid: int
    code: int
    """The exit code, or the negated signal number as in `subprocess`."""
    exit_time: float
    """On the `time.monotonic` clock."""
    is_forced: bool
    """The launcher signaled the rank after its grace period, so the exit is not a failure of that rank."""
    upstream_failure: str = ""
    """The description of an error that another rank caused in this rank, or an empty string."""
    stop_signal: int = 0
    """The signal that made the launcher stop the job, or 0 if none arrived before a rank failed."""
    is_excluded: bool = False
    """The rank failed, and other ranks formed a group without it and finished."""
    host_name: str = ""
    process_name: str = ""
    """Set only if the process was not a rank, such as mpiexec."""
    replacement_error: str = ""
    """The reason that the rank's replacement could not start, if one was requested."""

    def __str__(self) -> str:
        location = f" on {self.host_name}" if self.host_name else ""
        subject = f"{self.process_name or f'rank {self.rank}'} (pid {self.pid}{location})"
        cause = f" after {self.upstream_failure}" if self.upstream_failure and self.code >= 0 else ""
        suffix = f", and its replacement cannot start: {self.replacement_error}" if self.replacement_error else ""
        return f"{subject} {describe_exit_code(self.code)}{cause}{suffix}"


def describe_exit_code(code: int) -> str:
    """Return a phrase such as "exited with code 1", or "was killed by SIGKILL" if `code` is negative."""
    if code >= 0:
        return f"exited with code {code}"
    signal_names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {signal_names.get(-code, f'signal {-code}')}"


@dataclass(frozen=True)
class FailurePolicy:
    """What the launcher does when a rank fails."""

    grace_seconds: float = field(default_factory=lambda: GRACE_SECONDS)
    """The time in which the other ranks must exit, or form a group without the failed rank."""
    respawn_limit: int = 0
    """The maximum number of replacements for ranks that a signal kills."""
    on_replace: Callable[[RankExit], object] = lambda _: None
    on_exit: Callable[[RankExit], object] = lambda _: None
    """Called for each rank that exits and is not replaced."""


class RankTracker:
    """Applies `policy` to `ranks`. It reads the ranks' aborts, upstream failures and new groups from `log`."""

    def __init__(self, ranks: RunningRanks, log: LogStore, policy: FailurePolicy) -> None:
        self._ranks, self._log, self._policy = ranks, log, policy
        self._pids = dict(ranks.initial_pids)  # by rank, for the ranks that are running or being replaced
        self._exits: list[RankExit] = []
        self._replaced_exits: dict[int, RankExit] = {}  # by rank, the latest exit that led to a replacement
        self._respawn_count = 0
        self._elapsed_seconds = 0.0  # excludes suspensions, as by Ctrl-Z, in which the ranks are stopped too
        self._deadlines: dict[int, dict[int, float]] = {}  # by rank and signal, the `_elapsed_seconds` to send it at
        self._forced_ranks: set[int] = set()
        # For each rank, the peers that it has excluded from a new group, as by `Group.shrink`.
        self._excluded_ranks: dict[int, set[int]] = {rank: set() for rank in self._pids}
        self._is_stopping = False  # one of `STOP_SIGNALS` has been forwarded
        self._stop_signal = 0

    def wait_for_exits(self, pending_signals: deque[int]) -> list[RankExit]:
        """Run until every rank has exited, and forward the signals that a handler appends to `pending_signals`."""
        stopwatch = Stopwatch()
        while self._pids:
            self._elapsed_seconds = stopwatch.read_seconds()
            while pending_signals:
                self._forward_signal(pending_signals.popleft())
            for rank in self._log.get_abort_codes().keys() & self._pids.keys():
                self._ranks.signal_rank(rank, signal.SIGKILL)  # `MPI.Abort` may have ended only the rank's child
            match self._ranks.receive_event(POLL_INTERVAL_SECONDS):
                case ("exited", ranks, code):
                    self._record_exits(ranks, code)
                case ("started", rank, pid):
                    self._pids[rank] = pid
                    if self._is_stopping:
                        self._deadlines[rank] = {signal.SIGKILL: 0}  # the replacement missed the stop signal
                case ("replacement_error", rank, description):
                    self._record_permanent_exit(replace(self._replaced_exits[rank], replacement_error=description))
                case None if self._exits or self._is_stopping:
                    if not self._is_stopping:
                        self._update_deadlines()
                    self._send_due_signals()
        return self._sort_exits()

    def _sort_exits(self) -> list[RankExit]:
        """Return the exits in chronological order, but move those with `upstream_failure`, then `is_forced`, last.

        A rank that raises an exception closes its groups long before it exits, so its peers often exit first.
        """
        failures = self._log.get_upstream_failures()
        excluded_ranks = self._find_excluded_ranks()
        exits = [
            replace(
                rank_exit,
                upstream_failure=failures.get(rank_exit.rank, "") if rank_exit.code > 0 else "",
                is_excluded=rank_exit.code != 0 and rank_exit.rank in excluded_ranks,
            )
            for rank_exit in self._exits
        ]
        failure_order = {rank: number for number, rank in enumerate(failures, 1)}
        exits.sort(key=lambda entry: (entry.is_forced, failure_order[entry.rank] if entry.upstream_failure else 0))
        return exits

    def _record_exits(self, ranks: list[int], code: int) -> None:
        """Handle the exit of one rank, or of all the ranks of a lost host."""
        abort_codes = self._log.get_abort_codes()
        exits = [
            RankExit(
                rank,
                self._pids[rank],
                abort_codes.get(rank, code),
                time.monotonic(),
                is_forced=rank in self._forced_ranks,
                stop_signal=self._stop_signal,
                host_name=self._ranks.get_host_name(rank),
            )
            for rank in ranks
        ]
        # Once any rank has exited permanently, there is no complete job for a replacement to join.
        can_respawn = self._respawn_count < self._policy.respawn_limit and not (self._exits or self._is_stopping)
        if can_respawn and all(rank_exit.code < 0 for rank_exit in exits) and self._ranks.replace_ranks(ranks):
            self._respawn_count += len(ranks)
            for rank_exit in exits:
                self._replaced_exits[rank_exit.rank] = rank_exit
                self._policy.on_replace(rank_exit)
            return
        for rank_exit in exits:
            self._record_permanent_exit(rank_exit)

    def _record_permanent_exit(self, rank_exit: RankExit) -> None:
        del self._pids[rank_exit.rank]
        self._exits.append(rank_exit)
        self._log.post_exit(rank_exit.rank, str(rank_exit))
        self._policy.on_exit(rank_exit)

    def _update_deadlines(self) -> None:
        """Start the grace period of each rank that depends on a failed rank, and cancel the period on recovery."""
        are_all_excluded = self._find_excluded_ranks().issuperset(self._pids)
        failed_ranks = {rank_exit.rank for rank_exit in self._exits if rank_exit.code}
        sigterm_time = self._elapsed_seconds + self._policy.grace_seconds
        sigkill_time = sigterm_time + SIGTERM_GRACE_SECONDS
        for rank in self._pids:
            if are_all_excluded or not failed_ranks <= self._excluded_ranks[rank]:
                self._deadlines.setdefault(rank, {signal.SIGTERM: sigterm_time, signal.SIGKILL: sigkill_time})
            elif rank not in self._forced_ranks:
                self._deadlines.pop(rank, None)

    def _send_due_signals(self) -> None:
        for rank, deadlines in self._deadlines.items():
            for signum, deadline in deadlines.items():
                if deadline <= self._elapsed_seconds and rank in self._pids:
                    deadlines[signum] = math.inf
                    self._forced_ranks.add(rank)
                    self._ranks.signal_rank(rank, signum)

    def _find_excluded_ranks(self) -> set[int]:
        """Update `_excluded_ranks` from the log, and return the ranks that any successful rank has excluded."""
        for rank, group_ranks, parent_ranks in self._log.iterate_new_groups():
            self._excluded_ranks[rank].update(parent_ranks or self._excluded_ranks.keys())
            self._excluded_ranks[rank].difference_update(group_ranks)
        succeeded_ranks = [rank_exit.rank for rank_exit in self._exits if not (rank_exit.code or rank_exit.is_forced)]
        return {excluded_rank for rank in succeeded_ranks for excluded_rank in self._excluded_ranks[rank]}

    def _forward_signal(self, signum: int) -> None:
        for rank in self._pids:
            self._ranks.signal_rank(rank, signum)
        is_terminating = self._is_stopping or self._pids.keys() <= self._deadlines.keys()
        if signum == signal.SIGTSTP:
            os.kill(os.getpid(), signal.SIGSTOP)
        elif signum in STOP_SIGNALS and not is_terminating:
            sigkill_time = self._elapsed_seconds + STOP_GRACE_SECONDS
            self._deadlines = {rank: {signal.SIGKILL: sigkill_time} for rank in self._pids}
            self._stop_signal = signum
        elif signum in STOP_SIGNALS:  # the job is already terminating, but its grace period may be long
            grace_seconds = SIGTERM_GRACE_SECONDS if signum == signal.SIGINT else STOP_GRACE_SECONDS
            for deadlines in self._deadlines.values():
                deadlines[signal.SIGKILL] = min(deadlines[signal.SIGKILL], self._elapsed_seconds + grace_seconds)
        self._is_stopping |= signum in STOP_SIGNALS
