"""Profiling a job, as SHOAL_PROFILE and SHOAL_TRACE request: each rank builds a profile, and one writes the output.

Ranks store their profiles in the job file (the host's shared memfd), so no rank waits: the host's last rank to exit
reads them, even those of dead ranks. Only a job that spans hosts and succeeds gathers the profiles on rank 0.
"""

import itertools
import logging
import pickle
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error
from shoal.health.failures import get_active_exception
from shoal.health.monitor import WaitDependency
from shoal.health.rank_registry import RankRegistry
from shoal.health.wait_graph import WaitGraph
from shoal.profiling.options import ProfileOptions
from shoal.profiling.rank_profile import CALL_DTYPE, ProfileBuilder, ProfiledSite, RankProfile, read_ring_buffer
from shoal.profiling.report import format_report
from shoal.profiling.request_recorder import FAILED_SUFFIX, RequestRecorder
from shoal.profiling.sampler import Sampler
from shoal.profiling.trace import write_trace
from shoal.transport.shm.job_file import JsonRecord, round_up_to_pages
from shoal.transport.shm.job_header import JobHeader
from shoal.transport.system.processes import get_namespace_id

TRACED_CALLS_PER_JOB = 1 << 17
MIN_TRACED_CALLS_PER_RANK = 2048
GATHER_TIMEOUT_SECONDS = 60.0
STALL_THRESHOLD_SECONDS = 0.5  # a shorter wait for a finished rank may be for data that is still in transit
SITES_CAPACITY_BYTES = 1 << 20  # for the JSON list of a rank's call sites

_trace_numbers = itertools.count(1)


class ProfiledJob(Protocol):
    """The members of `shoal.runtime.job.Job` that the profiler uses."""

    rank: int
    header: JobHeader
    registry: RankRegistry
    progress: Any

    def open_group(self, ranks: Sequence[int], key: str, name: str, timeout: float, /) -> Communicator: ...

    def wait_until(self, is_done: Callable[[], object], get_dependency: Callable[[], WaitDependency], /) -> object: ...


class JobProfiler:
    """Profiles this rank's calls in `job`, from construction until `finish_profiling`."""

    def __init__(self, job: ProfiledJob, options: ProfileOptions) -> None:
        self._job, self._header = job, job.header
        self._is_finished = False
        self._trace_path = path = Path(options.trace_path) if options.trace_path else None
        if path and (trace_number := next(_trace_numbers)) > 1:  # not the first traced job of this process
            self._trace_path = path.with_stem(f"{path.stem}.{trace_number}")
        clock_id = get_namespace_id("time") or socket.gethostname()
        now_ns = time.monotonic_ns()
        profile = RankProfile(job.rank, clock_id, time.time_ns() - now_ns, now_ns)
        traced_call_count = max(MIN_TRACED_CALLS_PER_RANK, TRACED_CALLS_PER_JOB // len(job.registry.ranks))
        ring_extent = self._allocate_extent(traced_call_count * CALL_DTYPE.itemsize if options.trace_path else 0)
        self._builder = ProfileBuilder(profile, self._map_extent(*ring_extent).view(CALL_DTYPE))
        # With this metadata, a peer can read the recent calls if this rank dies. An extent is a file offset and size.
        self._metadata: dict[str, Any] = {
            "clock": [clock_id, profile.epoch_ns, now_ns],
            "ring_extent": ring_extent,
            "sites_extent": [self._header.allocate_offset(SITES_CAPACITY_BYTES), SITES_CAPACITY_BYTES],
        }
        self._header.publish_topic("profile", self._metadata)
        self._sampler = Sampler() if options.prints_report else None
        job.progress.request_recorder = self._recorder = RequestRecorder(self._builder, self._publish_sites)

    def finish_profiling(self, error: BaseException | None = None) -> None:
        """Stop profiling. `error` is the exception that ends this rank, if any. Write errors are logged, not raised."""
        if self._is_finished:
            return
        self._is_finished = True
        try:
            self._stop_and_publish(has_failed=not isinstance(error or get_active_exception(), SystemExit | None))
        except (OSError, MemoryError) as write_error:
            logging.getLogger("shoal").error("shoal could not write its profile: %s", write_error)

    def _stop_and_publish(self, has_failed: bool) -> None:
        registry, header = self._job.registry, self._header
        del self._job.progress.request_recorder
        if self._sampler:
            self._sampler.stop_sampling(self._builder.profile)
        with self._recorder.lock:
            profile = self._builder.finish_profile(time.monotonic_ns())
        has_failed |= any(site.kind.endswith(FAILED_SUFFIX) for site in profile.sites)
        if len(registry.local_ranks) < len(registry.ranks) and not has_failed and self._wait_for_all_ranks():
            with suppress(Error):
                comm = self._job.open_group(registry.ranks, "profile", "profile", GATHER_TIMEOUT_SECONDS)
                comm.is_internal = True
                with closing(comm):
                    profiles = comm.run_object_collective(profile, "gather", 0)  # None except on the root, rank 0
                if profiles:
                    self._write_output(profiles, include_report=True)
                return
        pickled_profile = np.frombuffer(pickle.dumps(profile), np.uint8)
        extent = self._allocate_extent(pickled_profile.nbytes)
        self._map_extent(*extent)[:] = pickled_profile
        header.publish_topic("profile", self._metadata | {"profile_extent": extent})
        # After a failure the launcher may kill the other ranks, so the first rank to finish writes the trace.
        is_last = all(map(self._has_finished, range(header.size)))
        writer_count_address = header.get_field_address("report_writer_count" if is_last else "trace_writer_count")
        if (is_last or has_failed) and header.fetch_add(writer_count_address, 1) == 0:  # the first writer
            self._write_output(self._read_local_profiles(), include_report=is_last)

    def _wait_for_all_ranks(self) -> bool:
        """Wait until every rank has finished profiling, and return whether that happened before the timeout.

        Return False early if a running rank has exited, or is blocked in a call that needs a finished rank. Such a call
        ends only when the finished rank exits. This wait lists no awaited ranks, so it is never part of a deadlock.
        """
        registry = self._job.registry
        deadline = time.monotonic() + GATHER_TIMEOUT_SECONDS
        registry.publish("profile", self._metadata | {"is_finished": True})
        running_ranks = set(registry.ranks)

        def is_done() -> bool:
            registry.refresh_reports(running_ranks)
            for rank in list(running_ranks):
                if "is_finished" in (registry.read_cached(rank, "profile") or {}):
                    running_ranks.remove(rank)
            if not running_ranks or time.monotonic() > deadline or any(map(registry.has_exited, running_ranks)):
                return True
            return _is_finished_rank_awaited(WaitGraph(registry), running_ranks)

        self._job.wait_until(is_done, lambda: WaitDependency("the profile's gather", [], None, is_blocking=False))
        return not running_ranks

    def _write_output(self, profiles: list[RankProfile], include_report: bool) -> None:
        registry = self._job.registry
        if include_report and self._sampler and sys.stderr:
            print(format_report(profiles, len(registry.ranks)), end="", file=sys.stderr, flush=True)
        if path := self._trace_path:
            if registry.ranks[0] not in registry.local_ranks:  # hosts may share a file system
                path = path.with_stem(f"{path.stem}.rank{min(registry.local_ranks)}")
            write_trace(profiles, path)

    def _has_finished(self, local_rank: int) -> bool:
        has_exited = self._header.has_exited(local_rank)
        return has_exited or "profile_extent" in (self._header.read_topic(local_rank, "profile") or {})

    def _allocate_extent(self, size_bytes: int) -> tuple[int, int]:
        offset = self._header.allocate_offset(size_bytes)
        if size_bytes:
            self._header.file.commit_range(offset, round_up_to_pages(size_bytes))
        return offset, size_bytes

    def _map_extent(self, offset: int, size_bytes: int) -> np.ndarray:
        if not size_bytes:
            return np.empty(0, np.uint8)
        return self._header.file.map_range(offset, round_up_to_pages(size_bytes))[:size_bytes]

    def _publish_sites(self) -> None:
        if self._trace_path:
            with suppress(OSError):
                self._header.file.write_record(JsonRecord(*self._metadata["sites_extent"]), self._builder.profile.sites)

    def _read_local_profiles(self) -> list[RankProfile]:
        local_ranks = self._job.registry.local_ranks
        entries = ((rank, self._header.read_topic(local_rank, "profile")) for rank, local_rank in local_ranks.items())
        return [self._read_profile(rank, metadata) for rank, metadata in entries if metadata]

    def _read_profile(self, rank: int, metadata: dict[str, Any]) -> RankProfile:
        """Return the profile that `rank` has published, or else a partial profile with only its recent calls."""
        if "profile_extent" in metadata:
            return pickle.loads(self._map_extent(*metadata["profile_extent"]).data)
        calls = read_ring_buffer(self._map_extent(*metadata["ring_extent"]).view(CALL_DTYPE))
        site_rows = self._header.file.read_record(JsonRecord(*metadata["sites_extent"])) or ()
        sites = [ProfiledSite(*row) for row in site_rows]
        clock_id, epoch_ns, start_ns = metadata["clock"]
        calls = calls[calls["site_index"] < len(sites)]
        return RankProfile(rank, clock_id, epoch_ns, start_ns, sites, recent_calls=calls)


def _is_finished_rank_awaited(graph: WaitGraph, running_ranks: set[int]) -> bool:
    """Return whether one of `running_ranks` is stalled in a wait that needs a rank outside that set."""
    for rank in running_ranks:
        for wait in graph[rank].waits:
            is_stalled = wait.is_blocking and graph[rank].publish_time - wait.progress_time > STALL_THRESHOLD_SECONDS
            finished_flags = [awaited_rank not in running_ranks for awaited_rank in wait.awaited_ranks]
            if is_stalled and (all(finished_flags) if wait.needs_any else any(finished_flags)):
                return True
    return False
