"""The open jobs of this process, and their handling at an exit or a fork. A job is a set of connected ranks.

The frontends (shoal's NumPy, torch and MPI APIs) share a job if they have the same ranks. A wait in one frontend then
makes progress for the others, and deadlock detection and `shoal status` cover all of them. A peer may have closed the
job, so at every initialization each rank offers (lists) its open jobs, and a job is reused only if all ranks offer it.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from shoal.comm.communicator import Communicator
from shoal.kernels import native
from shoal.profiling.options import ProfileOptions
from shoal.recording.activation import get_recorder
from shoal.runtime import shutdown, teardown
from shoal.runtime.job import Job
from shoal.runtime.stores import Store

if TYPE_CHECKING:
    from shoal.profiling.job_profiler import JobProfiler


class _JobEntry(NamedTuple):
    name: str
    """The job's identifier, which is equal on all its ranks."""
    settings: object
    """The values that selected the job's transports. Only a bootstrap with equal settings may reuse the job."""
    profiler: "JobProfiler | None"


class Runtime:
    def __init__(self) -> None:
        self._jobs: dict[Job, _JobEntry] = {}
        self._lock = threading.RLock()
        self.on_join: list[Callable[[Job, Communicator, Store | None], object]] = []
        """Called with each group that bootstrap creates, and with the program's store for that group, or None."""

    def add_job(self, job: Job, name: str, settings: object, options: ProfileOptions, is_recorded: bool = True) -> None:
        """Register `job` until it closes or this process exits. SHOAL_RECORD applies only if `is_recorded`."""
        profiler = None
        if options.prints_report or options.trace_path:
            from shoal.profiling.job_profiler import JobProfiler

            profiler = JobProfiler(job, options)
            job.on_close.append(profiler.finish_profiling)
        if is_recorded and (recorder := get_recorder(job.rank, len(job.registry.ranks))):
            job.progress.input_recorder = recorder
            job.on_close.append(recorder.close)
        with self._lock:
            self._jobs[job] = _JobEntry(name, settings, profiler)
            job.on_close.append(partial(self._jobs.pop, job, None))
            shutdown.add_exit_handler(self._handle_exit, has_peers=self.has_peers(), priority=0)

    @contextmanager
    def offer_jobs(self, rank: int, ranks: Sequence[int], settings: object) -> Iterator[dict[str, Job]]:
        """Yield the reusable jobs by name, and keep them open. Each has the global `ranks`, with this one as `rank`."""
        with ExitStack() as stack:
            yield {
                entry.name: job
                for job, entry in list(self._jobs.items())
                if (job.rank, entry.settings) == (rank, settings)
                and set(ranks) <= set(job.registry.ranks)
                and stack.enter_context(job.keep_open())
                and _is_healthy(job)
            }

    def has_peers(self) -> bool:
        """Return whether a job of several ranks is open."""
        return any(len(job.registry.ranks) > 1 for job in list(self._jobs))

    def list_groups(self) -> list[Communicator]:
        """Return every open group, starting with those of the oldest job."""
        return [group for job in list(self._jobs) for group in list(job.groups.values())]

    def close_after_fork(self) -> None:
        """Close every job in a forked child, which inherits the mappings and sockets but is not a rank."""
        for job in self._jobs:
            job.close_after_fork()
        self._jobs, self._lock = {}, threading.RLock()

    def _handle_exit(self, error: BaseException | None) -> None:
        """Disconnect from every job. If `error` is None or a `SystemExit`, first let the program's destructors run."""
        uncaught_error = None if isinstance(error, SystemExit) else error
        for job, entry in list(self._jobs.items()):
            if entry.profiler:
                entry.profiler.finish_profiling(uncaught_error)
            if uncaught_error:
                job.announce_exit(uncaught_error)
            else:
                job.finish_pending_requests()
            if job.progress.input_recorder:
                job.progress.input_recorder.close()
        if uncaught_error or not self._jobs:
            return
        if not shutdown.is_teardown_expected():
            self._leave_jobs()
            return
        native.load_reduction_compiler()  # a destructor may need a new reduction, when imports no longer work
        for job in list(self._jobs):
            job.stop_threads()
        teardown.call_after_destructors(self._leave_jobs)

    def _leave_jobs(self) -> None:
        for job in list(self._jobs):
            job.announce_exit()


def _is_healthy(job: Job) -> bool:
    has_failed_group = any(group.get_failure() for group in list(job.groups.values()))
    return not has_failed_group and not any(map(job.registry.has_exited, job.registry.ranks))


runtime = Runtime()
os.register_at_fork(after_in_child=runtime.close_after_fork)
