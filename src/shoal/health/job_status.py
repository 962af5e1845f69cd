"""Finding this user's running jobs on this host, for `shoal status`. The dataclass fields are the command's JSON keys.

A job file is the shared-memory file of a job's ranks on one host.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from shoal.health import stragglers
from shoal.health.join_wait import JOIN_WAIT_RECORD, JoinWait
from shoal.health.rank_registry import RankRegistry
from shoal.health.wait_graph import WaitGraph
from shoal.kernels.toolchain import cache
from shoal.transport.shm.job_file import MEMFD_NAME, JobFile
from shoal.transport.shm.job_header import JOINED, JobHeader

MIN_STRAGGLER_DELAY_SECONDS = 0.1  # the start times of equally fast ranks may differ by this much
STALE_JOIN_WAIT_SECONDS = 3.0  # a joining rank cannot republish while it connects to a store, for over a second


@dataclass(frozen=True)
class CallStatus:
    call: str
    seconds: float
    waiting_for: list[int]
    blocking: bool
    """False for an asynchronous call that no thread waits for yet."""


@dataclass(frozen=True)
class RankStatus:
    rank: int
    pid: int | None
    state: str
    """One of waiting, running, silent (stopped, or holding the GIL), joining, absent, died and left."""
    calls_done: int = 0
    calls: list[CallStatus] = field(default_factory=list)
    stack: str | None = None
    seconds_waiting: float = 0.0
    seconds_moving: float = 0.0
    """The time spent transferring data."""
    seconds_awaited: float = 0.0
    """How much longer the other ranks on this host have waited than this rank has."""
    host: str | None = field(default=None, kw_only=True)
    """The rank's host if `shoal run --hosts` started the job from this host, and otherwise None."""


@dataclass(frozen=True)
class JobStatus:
    """A job of `size` ranks that started `seconds` ago. `ranks` are those on this host, and any that are absent."""

    command: list[str]
    size: int
    holding_up: list[int]
    """The awaited ranks that wait for no other rank. If `deadlocked`, the ranks that wait for each other."""
    deadlocked: bool
    ranks: list[RankStatus]
    slowest: int | None
    """The straggler among the ranks on this host since the job started, if there is one."""
    seconds: float


def list_jobs() -> list[JobStatus]:
    """Return the running jobs, oldest first, and then the jobs that are being initialized.

    A rank must not call this function: closing any descriptor of its job file releases the rank's liveness lock.
    """
    jobs, opened_inodes = [], set()
    join_waits: dict[tuple[str, int], list[JoinWait]] = defaultdict(list)
    for inode, path in sorted(_find_job_files()):  # any one path may close, such as that of another `shoal status`
        if inode in opened_inodes:
            continue
        # A job may end at any moment, or be so new that its file is empty.
        with suppress(OSError, LookupError, TypeError, ValueError), closing(JobFile(os.open(path, os.O_RDWR))) as file:
            if os.fstat(file.descriptor).st_ino != inode:  # the descriptor has been reused for another file
                continue
            opened_inodes.add(inode)
            if file.read_word(0) == 0:  # a job's first word is its rank count, so this file holds a `JoinWait`
                wait = JoinWait(*file.read_record(JOIN_WAIT_RECORD))
                join_waits[wait.job_id, wait.size].append(wait)
            elif job := _read_job_status(JobHeader(file)):
                jobs.append(job)
    return jobs + [_merge_join_waits(waits) for waits in join_waits.values()]


def find_slowest_rank(waiting_seconds: dict[int, float], age_seconds: float) -> int | None:
    """Return the straggler, if any, of a job that has run for `age_seconds`, from each rank's total waiting time."""
    min_delay_seconds = max(MIN_STRAGGLER_DELAY_SECONDS, stragglers.STRAGGLER_THRESHOLD * age_seconds)
    return stragglers.find_straggler(waiting_seconds, min_delay_seconds)


def _find_job_files() -> Iterator[tuple[int, Path]]:
    """Yield `(inode, path)` for each descriptor of a job file that a process of this user has open."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for path in list((process / "fd").iterdir()) if process.stat().st_uid == os.geteuid() else ():
                with suppress(OSError):
                    if str(path.readlink()) == f"/memfd:{MEMFD_NAME} (deleted)":
                        yield path.stat().st_ino, path


def _merge_join_waits(waits: list[JoinWait]) -> JobStatus:
    """Return the status of a job that is being initialized, from the `waits` of its ranks on this host."""
    now = time.monotonic()
    statuses: dict[int, RankStatus] = {}
    for wait in waits:
        if now - wait.publish_time > STALE_JOIN_WAIT_SECONDS:
            statuses[wait.rank] = RankStatus(wait.rank, wait.pid, "silent")
        else:
            wait_seconds = round(now - wait.start_time, 3)
            call = CallStatus("the initialization of the job", wait_seconds, sorted(wait.awaited_ranks), blocking=True)
            statuses[wait.rank] = RankStatus(wait.rank, wait.pid, "joining", calls=[call])
    joining_ranks = {rank for rank, status in statuses.items() if status.calls}
    late_ranks = {rank for wait in waits if wait.rank in joining_ranks for rank in wait.awaited_ranks} - joining_ranks
    if not waits[0].is_cluster_job:  # in a multi-host job, every host would list each absent rank
        statuses = {rank: RankStatus(rank, None, "absent") for rank in late_ranks} | statuses
    return JobStatus(
        command=waits[0].command,
        size=waits[0].size,
        holding_up=sorted(late_ranks),
        deadlocked=False,
        ranks=[statuses[rank] for rank in sorted(statuses)],
        slowest=None,
        seconds=round(now - min(wait.start_time for wait in waits), 3),
    )


def _read_job_status(header: JobHeader) -> JobStatus | None:
    """Return None if a rank has not joined yet, or if the job runs a version of shoal with another file layout."""
    rank_infos = [header.get_rank_info(local_rank) for local_rank in range(header.size)]
    if any(rank_info.get("kernel_hash") != cache.compute_source_hash() for rank_info in rank_infos):
        return None
    ranks = [rank_info["rank"] for rank_info in rank_infos]
    registry = RankRegistry(rank=None, ranks=ranks, header=header, local_ranks=ranks)
    graph = WaitGraph(registry)
    states = {rank: _get_rank_state(registry, graph, rank) for rank in ranks}
    now = time.monotonic()
    call_counts = {rank: registry.get_call_count(rank) for rank in ranks}
    stacks = registry.collect_stacks([rank for rank in ranks if states[rank] == "running"])
    age_seconds = time.monotonic() - int(header.job_fields["created_ns"][0]) / 1e9
    times_ns = header.rank_fields["time_counters"].copy()
    wait_seconds = dict(zip(ranks, (times_ns["waiting"] / 1e9).tolist(), strict=True))
    transfer_seconds = dict(zip(ranks, (times_ns["moving"] / 1e9).tolist(), strict=True))
    rank_statuses = []
    for rank, rank_info in zip(ranks, rank_infos, strict=True):
        calls = [
            CallStatus(wait.call, round(now - wait.start_time, 3), sorted(wait.awaited_ranks), wait.is_blocking)
            for wait in graph[rank].waits
        ]
        state = states[rank]
        if state == "running" and rank not in stacks:  # the rank may have exited during `collect_stacks`
            state = _get_rank_state(registry, graph, rank).replace("running", "silent")
        rank_status = RankStatus(
            rank=rank,
            pid=rank_info["pid"],
            state=state,
            calls_done=max(0, call_counts[rank] - len(calls)),
            calls=calls,
            stack=stacks.get(rank),
            seconds_waiting=round(wait_seconds[rank], 3),
            seconds_moving=round(transfer_seconds[rank], 3),
            seconds_awaited=round(stragglers.compute_delay(wait_seconds, rank), 3),
        )
        rank_statuses.append(rank_status)
    awaited_ranks = {peer for rank in ranks for peer in graph[rank].awaited_ranks}
    late_ranks = graph.find_late_ranks(awaited_ranks)
    cycle = [] if late_ranks else graph.find_ranks_in_cycles(awaited_ranks)
    straggler = find_slowest_rank(wait_seconds, age_seconds)
    command, size = rank_infos[0]["command"], rank_infos[0]["size"]
    return JobStatus(command, size, late_ranks or cycle, bool(cycle), rank_statuses, straggler, round(age_seconds, 3))


def _get_rank_state(registry: RankRegistry, graph: WaitGraph, rank: int) -> str:
    if registry.has_exited(rank):
        return "died" if registry.get_state(rank) == JOINED else "left"
    return "waiting" if graph[rank].awaited_ranks else "running"
