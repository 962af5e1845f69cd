"""Starting a job's ranks on this host as children of a supervisor process, and the launcher's connection to it.

While it waits, the launcher resumes a stopped supervisor. `pkill -STOP -f shoal` stops both, but `fg` resumes only the
launcher, since the supervisor has its own session.
"""

__lazy_modules__ = ["shoal.launch.mpiexec", "shoal.launch.standby"]  # for `--real-mpi4py` and `--respawn`

import fcntl
import gc
import os
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryFile

from shoal.launch import supervisor
from shoal.launch.mpiexec import Mpiexec
from shoal.launch.output import POLL_INTERVAL_SECONDS, OutputForwarder, OutputSink
from shoal.launch.plans import JobSpec, create_rank_plans
from shoal.launch.signals import is_stop_requested
from shoal.launch.singleton_guard import SingletonGuard
from shoal.launch.standby import get_standby_command
from shoal.launch.supervisor import START_TIMEOUT_AFTER_SIGNAL_SECONDS, RankEvent
from shoal.runtime import descriptors
from shoal.runtime.launcher_log import LogStore

DESCRIPTORS_PER_RANK = 5  # both ends of two pipes, and a log file


class LocalRanks:
    """The ranks of this host, with the interface `RunningRanks`."""

    def __init__(
        self, connection: Connection, supervisor_pid: int, pids: dict[int, int], guard: SingletonGuard | None
    ) -> None:
        self.connection, self._supervisor_pid = connection, supervisor_pid
        self._guard = guard
        self.initial_pids = pids
        self._pids = dict(pids)  # by rank, for the ranks that are running or being replaced
        self.is_connected = True

    def receive_event(self, timeout_seconds: float) -> RankEvent | None:
        if self._guard:
            self._guard.check_connections()
        try:
            event = self.connection.recv() if self.connection.poll(timeout_seconds) else None
        except (EOFError, ConnectionError):  # the supervisor was killed
            self.is_connected = False
            for pid in filter(None, self._pids.values()):
                with suppress(OSError):
                    os.killpg(pid, signal.SIGKILL)
            return "exited", list(self._pids), -signal.SIGKILL
        match event:
            case None:
                with suppress(ProcessLookupError):  # the supervisor has just exited, and SIGCHLD is ignored
                    os.kill(self._supervisor_pid, signal.SIGCONT)
            case ("started", rank, pid):
                self._pids[rank] = pid
            case ("exited", [rank], _) | ("replacement_error", rank, _):
                del self._pids[rank]
        return event

    def signal_rank(self, rank: int, signum: int) -> None:
        with suppress(ConnectionError):  # `receive_event` handles a killed supervisor
            self.connection.send(("signal", rank, signum))

    def replace_ranks(self, ranks: Sequence[int]) -> bool:
        for rank in ranks:
            self._pids[rank] = 0  # until the supervisor reports the pid
            with suppress(ConnectionError):
                self.connection.send(("replace", rank))
        return self.is_connected

    def get_host_name(self, rank: int) -> str:
        return ""


@contextmanager
def create_log[T: LogStore](log_class: type[T]) -> Iterator[T]:
    """Yield an empty key-value log for a job's ranks, in an unnamed temporary file."""
    descriptors.open_standard_descriptors()
    with TemporaryFile() as file:
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        yield log_class(file.fileno())


@contextmanager
def start_local_ranks(
    spec: JobSpec,
    log: LogStore,
    sink: OutputSink,
    *,
    can_respawn: bool,
    mpiexec: Mpiexec | None = None,
    guard: SingletonGuard | None = None,
    forks_supervisor: bool = False,
) -> Iterator[LocalRanks]:
    """Start the ranks, or raise `OSError`. Exiting the context terminates them and all of their descendants.

    `can_respawn` also starts a standby, the process that forks replacements for killed ranks.
    `forks_supervisor` saves an interpreter's start-up, but is safe only in a process that runs no user code.
    """
    descriptors.raise_descriptor_limit(DESCRIPTORS_PER_RANK * len(spec.programs))
    with closing(OutputForwarder(sink)) as output:
        plans = create_rank_plans(spec, log, output, guard.get_variables() if guard else {})
        pass_fds = [*plans[0]["pass_fds"], *output.write_descriptors]
        with _start_supervisor(pass_fds, uses_fork=forks_supervisor) as (connection, supervisor_pid):
            output.start()
            if mpiexec:
                plans = [mpiexec.create_plan(plans, supervisor_pid)]
            plans_by_rank = dict(enumerate(plans, spec.placement.first_rank if spec.placement else 0))
            connection.send((plans_by_rank, get_standby_command(plans[0]["args"]) if can_respawn else None))
            yield LocalRanks(connection, supervisor_pid, _receive_pids(connection, supervisor_pid), guard)


def _receive_pids(connection: Connection, supervisor_pid: int) -> dict[int, int]:
    """Return the pid of each rank, or raise `OSError`. A stop signal starts a timeout, as `exec` can hang on NFS."""
    while not (connection.poll(POLL_INTERVAL_SECONDS) or is_stop_requested()):
        pass
    if not connection.poll(START_TIMEOUT_AFTER_SIGNAL_SECONDS):
        os.kill(supervisor_pid, signal.SIGKILL)
        raise TimeoutError(
            None, f"the ranks did not start in {START_TIMEOUT_AFTER_SIGNAL_SECONDS:g} s after a stop signal"
        )
    try:
        reply: dict[int, int] | OSError = connection.recv()
    except EOFError:
        raise ChildProcessError(None, f"the supervisor process (pid {supervisor_pid}) exited unexpectedly") from None
    if isinstance(reply, OSError):
        raise reply
    return reply


@contextmanager
def _start_supervisor(pass_fds: Sequence[int], *, uses_fork: bool) -> Iterator[tuple[Connection, int]]:
    """Yield a connection to a new supervisor, and its pid. Exiting the context waits for the supervisor to exit.

    The supervisor has a new session, so the ranks receive each terminal signal only once, through the launcher.
    """
    connection, child_connection = Pipe()
    with connection:
        with child_connection:
            start_process = _fork_supervisor if uses_fork else _spawn_supervisor
            pid, wait_for_exit = start_process(child_connection.fileno(), pass_fds)
        try:
            yield connection, pid
        finally:
            with suppress(OSError):
                connection.send(None)  # the supervisor sees no end of file while a fork of this process lives
            connection.close()
            wait_for_exit()


def _wait_for_exit(pid: int) -> None:
    """Reap the child `pid`, and resume it whenever it is stopped."""
    with suppress(ChildProcessError):  # this process may ignore SIGCHLD
        while os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1]):
            os.kill(pid, signal.SIGCONT)


def _spawn_supervisor(connection_descriptor: int, pass_fds: Sequence[int]) -> tuple[int, Callable[[], object]]:
    """Run the supervisor in a new interpreter. Return its pid, and a function that waits for its exit."""
    command = [sys.executable, "-I", "-S", supervisor.__file__, str(connection_descriptor)]
    process = subprocess.Popen(command, pass_fds=[connection_descriptor, *pass_fds], start_new_session=True)

    def wait_for_exit() -> None:
        _wait_for_exit(process.pid)
        process.returncode = 0  # so that `Popen` neither warns nor waits for a reused pid

    return process.pid, wait_for_exit


def _fork_supervisor(connection_descriptor: int, pass_fds: Sequence[int]) -> tuple[int, Callable[[], object]]:
    """Run the supervisor in a fork. Return its pid, and a function that waits for its exit."""
    # `os.closerange` may make a system call for every number up to the descriptor limit, which can be 2**30.
    open_descriptors = {int(path.name) for path in Path("/dev/fd").iterdir()}
    # This ignores the warning about forking with threads: the supervisor uses none of their locks.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        pid = os.fork()
    if pid:
        return pid, partial(_wait_for_exit, pid)
    try:
        gc.freeze()  # collecting an inherited file object would close a descriptor number that has been reused
        os.setsid()
        for descriptor in open_descriptors - {0, 1, 2, connection_descriptor, *pass_fds}:
            with suppress(OSError):  # the listing included its own descriptor
                os.close(descriptor)
        supervisor.run_supervisor(connection_descriptor)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)
