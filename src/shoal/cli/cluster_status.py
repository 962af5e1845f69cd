"""Merging the hosts' reports on a job of `shoal run --hosts` into one `JobStatus`."""

from collections import defaultdict
from typing import Any

from shoal.health import stragglers
from shoal.health.job_status import CallStatus, JobStatus, RankStatus, find_slowest_rank, list_jobs
from shoal.launch.cluster.status_server import HostReport, query_launchers

# Hosts report at different times, so only waits that are at least this old are known to have overlapped.
MIN_DEADLOCK_SECONDS = 2.0


def list_all_jobs() -> list[JobStatus]:
    """Return the jobs that were launched from this host, and any other job with ranks on this host."""
    cluster_jobs = [job for reports in query_launchers() for job in merge_reports(reports)]
    cluster_ranks = {(rank.rank, rank.pid) for job in cluster_jobs for rank in job.ranks if rank.pid}
    local_jobs = [job for job in list_jobs() if not cluster_ranks & {(rank.rank, rank.pid) for rank in job.ranks}]
    return local_jobs + cluster_jobs


def merge_reports(reports: list[HostReport]) -> list[JobStatus]:
    """Return a status for each job in `reports`. The ranks of a host that did not reply are unresponsive."""
    statuses_by_job = defaultdict(list)
    for report in reports:
        for status in report["jobs"] or ():
            statuses_by_job[status["size"], *status["command"]].append((report["name"], status))
    unresponsive_ranks = [
        RankStatus(rank, pid=None, state="silent", stack="Its host does not reply.", host=report["name"])
        for report in reports
        if report["jobs"] is None
        for rank in report["ranks"]
    ]
    return [_merge_job(host_statuses, unresponsive_ranks) for host_statuses in statuses_by_job.values()]


def _merge_job(host_statuses: list[tuple[str, dict[str, Any]]], unresponsive_ranks: list[RankStatus]) -> JobStatus:
    waiting_seconds = {rank["rank"]: rank["seconds_waiting"] for _, status in host_statuses for rank in status["ranks"]}
    ranks = list(unresponsive_ranks)
    for host_name, status in host_statuses:
        for fields in status["ranks"]:
            calls = [CallStatus(**call) for call in fields["calls"]]
            delay_seconds = round(stragglers.compute_delay(waiting_seconds, fields["rank"]), 3)
            ranks.append(RankStatus(**fields | {"calls": calls, "host": host_name, "seconds_awaited": delay_seconds}))
    ranks.sort(key=lambda rank: rank.rank)
    # "holding_up" has the ranks that block a host. A remote one may be waiting too, and then is not the root cause.
    awaited_ranks = {rank for _, status in host_statuses for rank in status["holding_up"]}
    wait_durations = {rank.rank: max(call.seconds for call in rank.calls) for rank in ranks if rank.state == "waiting"}
    blocking_ranks = awaited_ranks - wait_durations.keys()
    is_deadlocked = min((wait_durations.get(rank, 0) for rank in awaited_ranks), default=0) >= MIN_DEADLOCK_SECONDS
    age_seconds = max(status["seconds"] for _, status in host_statuses)
    _, first_status = host_statuses[0]
    return JobStatus(
        command=first_status["command"],
        size=first_status["size"],
        holding_up=sorted(awaited_ranks if is_deadlocked else blocking_ranks),
        deadlocked=is_deadlocked,
        ranks=ranks,
        slowest=find_slowest_rank(waiting_seconds, age_seconds),
        seconds=age_seconds,
    )
