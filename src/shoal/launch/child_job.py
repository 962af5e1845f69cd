"""Running a job in the background of the process that starts it, as `MPI.Comm.Spawn` does."""

import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack

from shoal.core.threads import start_thread
from shoal.launch import tracker
from shoal.launch.local_ranks import create_log, start_local_ranks
from shoal.launch.output import OutputSink
from shoal.launch.plans import JobSpec
from shoal.launch.tracker import FailurePolicy, RankExit, RankTracker
from shoal.runtime.launcher_log import LogStore


class ChildJob:
    """Starts the ranks of `spec`, or raises `OSError`. The ranks are terminated if this process dies.

    A thread calls `on_exit` when any rank exits. After a failure, the thread calls `on_failure` with the exit of
    the root cause, once all ranks have exited and this process has had `tracker.GRACE_SECONDS` to report its own error.
    """

    def __init__(
        self, spec: JobSpec, on_exit: Callable[[RankExit], object], on_failure: Callable[[RankExit], object]
    ) -> None:
        self._on_failure = on_failure
        self._is_termination_requested = False
        self._pending_signals: deque[int] = deque()
        with ExitStack() as stack:
            log = stack.enter_context(create_log(LogStore))
            ranks = stack.enter_context(start_local_ranks(spec, log, OutputSink(), can_respawn=False))
            self._tracker = RankTracker(ranks, log, FailurePolicy(on_exit=on_exit))
            self._resources = stack.pop_all()
        self._root_cause: RankExit | None = None
        self._has_exited = threading.Event()
        start_thread("child job", self._track_ranks)

    def wait_for_exit(self) -> None:
        """Wait until every rank has exited, and call `on_failure` at once if a rank has failed."""
        self._has_exited.wait()
        if self._root_cause and not self._is_termination_requested:
            self._on_failure(self._root_cause)

    def terminate_ranks(self) -> None:
        """Send the ranks SIGTERM and then SIGKILL, and wait for their exits, which no longer count as failures."""
        self._is_termination_requested = True
        self._pending_signals.append(signal.SIGTERM)
        if not self._has_exited.wait(tracker.SIGTERM_GRACE_SECONDS):
            self._pending_signals.append(signal.SIGKILL)
            self._has_exited.wait()

    def _track_ranks(self) -> None:
        try:
            with self._resources:
                exits = self._tracker.wait_for_exits(self._pending_signals)
            self._root_cause = next((entry for entry in exits if entry.code and not entry.is_excluded), None)
        finally:
            self._has_exited.set()
        if self._root_cause:
            time.sleep(max(0, self._root_cause.exit_time + tracker.GRACE_SECONDS - time.monotonic()))
            self.wait_for_exit()
