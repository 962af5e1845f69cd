"""Running a job from the start of its ranks to their exits."""

__lazy_modules__ = ["shoal.launch.mpiexec"]  # only an annotation needs it

from dataclasses import replace

from shoal.launch.local_ranks import create_log, start_local_ranks
from shoal.launch.mpiexec import Mpiexec
from shoal.launch.output import OutputSink
from shoal.launch.plans import JobSpec
from shoal.launch.signals import FORWARDED_SIGNALS, capture_signals
from shoal.launch.singleton_guard import SingletonGuard
from shoal.launch.tracker import FailurePolicy, RankExit, RankTracker
from shoal.runtime.launcher_log import LogStore


def run_ranks(
    spec: JobSpec,
    sink: OutputSink,
    policy: FailurePolicy,
    *,
    forward_signals: bool = False,
    mpiexec: Mpiexec | None = None,
    guard: SingletonGuard | None = None,
) -> list[RankExit]:
    """Run the job `spec` on this host, and return the ranks' exits with the root cause of any failure first.

    No rank or descendant of one outlives this call, even if this process receives SIGKILL. Raise `OSError` if a command
    cannot start. `guard` raises `SingletonError` if a rank initializes a real MPI as a singleton. `forward_signals`
    needs the main thread. With `mpiexec`, that process starts the ranks, and only its exit is returned.
    """
    with (
        capture_signals(FORWARDED_SIGNALS if forward_signals else ()) as pending_signals,
        create_log(LogStore) as log,
        sink,
        start_local_ranks(spec, log, sink, can_respawn=policy.respawn_limit > 0, mpiexec=mpiexec, guard=guard) as ranks,
    ):
        exits = RankTracker(ranks, log, policy).wait_for_exits(pending_signals)
    if mpiexec:  # mpiexec's exit code does not show that a signal stopped the job
        return [replace(exits[0], process_name=str(mpiexec.path), code=-exits[0].stop_signal or exits[0].code)]
    return exits
