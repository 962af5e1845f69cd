"""Looking up any rank of a job by global rank: in shared memory on this host, and over the network on other hosts.

A topic is a named JSON value that a rank publishes. A report is a remote rank's topics and state, sent on request.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from shoal.health.stacks import format_stacks
from shoal.kernels import native
from shoal.transport.shm.job_header import JOINED, JobHeader, Topic


class RemoteRanks(Protocol):
    """The network's information about the ranks on other hosts."""

    rank_infos: dict[int, dict[str, Any]]
    reports: dict[int, dict[str, Any]]
    """The latest `RankRegistry.build_report` of each rank, with its clock offset under the key "skew"."""
    exit_times: dict[int, float]

    def request_reports(self, ranks: Sequence[int], with_stack: bool) -> None:
        """Update the `reports` of `ranks`, waiting briefly for their replies."""

    def is_unresponsive(self, rank: int) -> bool:
        """Return whether `rank` has not replied to the latest request."""

    def has_timed_out(self, rank: int) -> bool: ...

    def get_close_state(self, context: int, rank: int) -> int:
        """Return the close state (`group_header.OPEN`, `CLOSING`, ...) of `rank` in the group with ID `context`."""

    def publish_close_state(self, context: int, close_state: int, /) -> None: ...


class RankRegistry:
    """One process's view of all the `ranks` of a job. `rank` is None in an observer, such as `shoal status`.

    `local_ranks` maps the global rank of each process that shares `header` to its index in `header`.
    """

    def __init__(self, rank: int | None, ranks: Sequence[int], header: JobHeader, local_ranks: Sequence[int]) -> None:
        self.rank, self.ranks, self._header = rank, ranks, header
        self.local_ranks = {global_rank: local_rank for local_rank, global_rank in enumerate(local_ranks)}
        self.network: RemoteRanks | None = None
        self._published_topics: dict[str, Any] = {}
        self._issue_fence = native.get_function("full_fence")

    def publish(self, topic: Topic, value: Any) -> bool:
        """Publish `value` as JSON, for any rank to `read`. Return False if it exceeds the topic's capacity."""
        self._published_topics[topic] = value
        return self._header.publish_topic(topic, value)

    def publish_newest(self, topic: Topic, entries: dict[Any, Any]) -> None:
        """Publish `entries`, after deleting the oldest of them until the rest fit."""
        while not self.publish(topic, dict(entries)):
            del entries[next(iter(entries))]

    def read(self, rank: int, topic: Topic) -> Any:
        """Return the value that `rank` has published under `topic`, or None."""
        if rank in self.local_ranks:
            return self._header.read_topic(self.local_ranks[rank], topic)
        return self._fetch_report(rank).get(topic)

    def read_cached(self, rank: int, topic: Topic) -> Any:
        """Like `read`, but use the latest report of a remote rank instead of requesting one."""
        if rank in self.local_ranks or not self.network:
            return self.read(rank, topic)
        return self.network.reports.get(rank, {}).get(topic)

    def set_state(self, state: int) -> None:
        """Set this rank's state to a constant of `job_header`, such as `JOINED`, `LEAVING` or `CRASHING`."""
        self._issue_fence()  # a peer that reads the state must also see this rank's last messages
        self._header.rank_fields["state"][self._header.rank] = state

    def build_report(self, with_stack: bool) -> dict[str, Any]:
        """Return this rank's published topics, state, call count and clock, for a rank on another host."""
        assert self.rank is not None
        status = {"state": self.get_state(self.rank), "calls": self.get_call_count(self.rank), "now": time.monotonic()}
        return self._published_topics | status | ({"stack": format_stacks()} if with_stack else {})

    def refresh_reports(self, ranks: Iterable[int], with_stack: bool = False) -> None:
        """Request the reports of the remote `ranks` in one round trip, instead of one for each later lookup."""
        if self.network:
            self.network.request_reports(list(filter(self.is_remote, ranks)), with_stack)

    def is_remote(self, rank: int) -> bool:
        return rank not in self.local_ranks

    def get_rank_info(self, rank: int) -> Mapping[str, Any]:
        """Return what `rank` published during bootstrap, such as its "pid" and "host"."""
        return self.network.rank_infos[rank] if self.network else self._header.get_rank_info(self.local_ranks[rank])

    def get_clock_offset(self, rank: int) -> float:
        """Return the seconds to add to a `time.monotonic()` value of `rank` to convert it to this process's clock."""
        return self.network.reports.get(rank, {}).get("skew", 0) if self.network else 0

    def get_call_count(self, rank: int) -> int:
        """Return the number of calls that `rank` has started, or -1 if it is remote and unresponsive."""
        if rank in self.local_ranks:
            return int(self._header.rank_fields["call_count"][self.local_ranks[rank]])
        return self._fetch_report(rank).get("calls", -1)

    def get_state(self, rank: int) -> int:
        if rank in self.local_ranks:
            state = self._header.get_state(self.local_ranks[rank])
            self._issue_fence()  # pairs with the fence in `set_state`
            return state
        return self._fetch_report(rank).get("state", JOINED)

    def has_exited(self, rank: int, check_process: bool = True) -> bool:
        """Return whether `rank` has left the job or died. `check_process` reads /proc, which shows a death sooner."""
        if rank in self.local_ranks:
            return self._header.has_exited(self.local_ranks[rank], check_process)
        return bool(self.network and rank in self.network.exit_times)

    def describe_process(self, rank: int) -> str:
        rank_info = self.get_rank_info(rank)
        return f"pid {rank_info.get('pid')} on {rank_info.get('host')}"

    def collect_stacks(self, ranks: Sequence[int]) -> dict[int, str]:
        """Return the Python stacks of `ranks`, omitting any rank that is stopped or does not release the GIL."""
        self.refresh_reports(ranks, with_stack=True)
        stacks = {rank: self._fetch_report(rank).get("stack") for rank in ranks if self.is_remote(rank)}
        peers = {self.local_ranks[rank]: rank for rank in ranks if rank in self.local_ranks and rank != self.rank}
        stacks |= {peers[local_rank]: stack for local_rank, stack in self._header.request_stacks(list(peers)).items()}
        stacks |= {rank: format_stacks() for rank in ranks if rank == self.rank}
        return {rank: stack for rank, stack in stacks.items() if stack is not None}

    def find_unreachable_hosts(self, ranks: Iterable[int]) -> dict[str, list[int]]:
        """Return those hosts of `ranks` on which no rank responds, each with all of its ranks."""
        if not (network := self.network):
            return {}
        names = sorted({network.rank_infos[rank]["host"] for rank in ranks if self.is_remote(rank)})
        hosts = {name: [rank for rank in self.ranks if network.rank_infos[rank]["host"] == name] for name in names}
        self.refresh_reports(rank for host_ranks in hosts.values() for rank in host_ranks)
        return {name: host_ranks for name, host_ranks in hosts.items() if all(map(network.is_unresponsive, host_ranks))}

    def _fetch_report(self, rank: int) -> Mapping[str, Any]:
        self.refresh_reports([rank])
        return {} if not self.network or self.network.is_unresponsive(rank) else self.network.reports.get(rank, {})
