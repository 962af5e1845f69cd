"""The parent process of a host's ranks. It starts and signals them, reports their exits, and kills their descendants.

It is a separate process so that it survives a launcher that receives SIGKILL. It runs as a script or in a fork, uses
only the standard library, and exchanges these messages with the launcher. A standby is a process that forks new ranks.

    received   (the `ProcessPlan` of each rank, the command of a standby or None); then ("signal", rank, signum) or
               ("replace", rank); then None, or end of file
    sent       the pid of each rank, or the `OSError` from starting one; then each `RankEvent`
"""

import ctypes
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import Any, Literal

type ProcessPlan = dict[str, Any]
"""The keyword arguments of `subprocess.Popen`, and "cpus", which is the affinity mask or None."""
type RankEvent = (
    tuple[Literal["exited"], list[int], int]  # the ranks, and their return code
    | tuple[Literal["started"], int, int]  # a rank, and the pid of its replacement
    | tuple[Literal["replacement_error"], int, str]  # a rank, and the reason that its replacement cannot start
)

IS_LINUX = sys.platform == "linux"
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
SIGKILL_DELAY_SECONDS = 1.0  # after SIGTERM, so that processes such as multiprocessing's resource tracker can clean up
TERMINATION_TIMEOUT_SECONDS = 10.0  # for descendants that SIGKILL cannot reach, such as another user's
START_TIMEOUT_AFTER_SIGNAL_SECONDS = 5.0  # the launcher's timeout for the ranks' start, after a signal such as SIGTERM


class Supervisor:
    def __init__(self, launcher: Connection) -> None:
        self._launcher = launcher
        self._plans: dict[int, ProcessPlan] = {}
        self._processes: list[subprocess.Popen[bytes]] = []  # a garbage-collected Popen would reap its process
        self._standby: Connection | None = None
        self._pending_replacements: list[int] = []  # the ranks that the standby has been asked to start
        self._ranks_by_pid: dict[int, int] = {}  # none has been reaped, so none of these pids can have been reused

    def serve_launcher(self) -> None:
        """Start the ranks, and handle messages until the launcher sends None."""
        wakeup_descriptor = _install_signal_handlers()
        _call_prctl(PR_SET_PDEATHSIG, signal.SIGCONT)  # a stopped process would not notice the launcher's death
        _call_prctl(PR_SET_CHILD_SUBREAPER, 1)  # adopt orphaned descendants, even those in another session
        self._plans, standby_command = self._launcher.recv() or ({}, None)
        try:
            for rank, plan in self._plans.items():
                self._ranks_by_pid[self._start_process(plan)] = rank
            if standby_command:
                self._start_standby(standby_command)
        except OSError as error:
            self._launcher.send(error)
            return
        self._launcher.send({rank: pid for pid, rank in self._ranks_by_pid.items()})

        while True:
            readable = wait([self._launcher, wakeup_descriptor, *filter(None, [self._standby])])
            self._receive_replacement_pids()
            if wakeup_descriptor in readable:
                os.read(wakeup_descriptor, 4096)
                for rank, return_code in self._reap_children():
                    self._launcher.send(("exited", [rank], return_code))
            if self._launcher in readable:
                match self._launcher.recv():
                    case ("replace", rank):
                        self._replace_rank(rank)
                    case ("signal", rank, signum):
                        self._signal_rank(rank, signum)
                    case None:
                        return

    def terminate_descendants(self) -> None:
        """Terminate all children until none remain. This process adopts the children of each one that exits."""
        self._standby = None  # so that `_reap_children` starts no replacement
        start_time = time.monotonic()
        signaled_pids = set()
        while (elapsed_seconds := time.monotonic() - start_time) < TERMINATION_TIMEOUT_SECONDS:
            list(self._reap_children())
            if not (child_pids := self._ranks_by_pid.keys() | _find_child_pids()):
                return
            for pid in child_pids:
                with suppress(OSError):
                    if elapsed_seconds > SIGKILL_DELAY_SECONDS:
                        os.kill(pid, signal.SIGKILL)
                    elif pid not in signaled_pids:
                        signaled_pids.add(pid)
                        os.kill(pid, signal.SIGTERM)
            time.sleep(0.01)

    def _start_process(self, plan: ProcessPlan) -> int:
        def prepare_child() -> None:
            set_parent_death_signal()
            _set_affinity(0, plan)

        arguments = {name: value for name, value in plan.items() if name != "cpus"}
        self._processes.append(subprocess.Popen(**arguments, process_group=0, preexec_fn=prepare_child))
        return self._processes[-1].pid

    def _start_standby(self, command: list[str]) -> None:
        self._standby, child_connection = Pipe()
        plan = self._plans[min(self._plans)]
        with child_connection:
            descriptor = child_connection.fileno()
            pass_fds = [descriptor, *list_output_descriptors(self._plans), *plan["pass_fds"]]
            self._start_process({"args": [*command, str(descriptor)], "env": plan["env"], "pass_fds": pass_fds})

    def _signal_rank(self, rank: int, signum: int) -> None:
        # SIGUSR1 and SIGUSR2 are requests to the rank itself, and would kill the data loaders in its process group.
        send_signal = os.kill if signum in (signal.SIGUSR1, signal.SIGUSR2) else os.killpg
        for pid, running_rank in self._ranks_by_pid.items():
            if running_rank == rank:
                with suppress(OSError):
                    send_signal(pid, signum)

    def _replace_rank(self, rank: int) -> None:
        if self._standby:
            self._pending_replacements.append(rank)
            with suppress(OSError):  # `_receive_replacement_pids` handles a standby that has exited
                self._standby.send((self._plans, rank))
            return
        try:
            pid = self._start_process(self._plans[rank])
        except OSError as error:
            filename_suffix = f": {error.filename!r}" if error.filename else ""
            self._launcher.send(("replacement_error", rank, f"{error.strerror}{filename_suffix}"))
        else:
            self._register_replacement(rank, pid)

    def _register_replacement(self, rank: int, pid: int) -> None:
        self._ranks_by_pid[pid] = rank
        self._launcher.send(("started", rank, pid))

    def _receive_replacement_pids(self) -> None:
        """Register the replacements that the standby has forked. If it has exited, start the pending ones directly."""
        while self._standby and self._standby.poll():
            try:
                pid = self._standby.recv()
            except (EOFError, ConnectionError):
                self._standby = None
                while self._pending_replacements:
                    self._replace_rank(self._pending_replacements.pop())
            else:
                rank = self._pending_replacements.pop(0)
                _set_affinity(pid, self._plans[rank])
                self._register_replacement(rank, pid)

    def _reap_children(self) -> Iterator[tuple[int, int]]:
        """Reap every child that has exited, and yield `(rank, return code)` for those that are ranks."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = child
                self._receive_replacement_pids()
                if pid in self._ranks_by_pid:
                    if not IS_LINUX:  # orphans are not adopted, so only the process group identifies them
                        with suppress(OSError):
                            os.killpg(pid, signal.SIGKILL)
                    yield self._ranks_by_pid.pop(pid), os.waitstatus_to_exitcode(status)


def list_output_descriptors(plans: dict[int, ProcessPlan]) -> set[int]:
    return {plan[stream] for plan in plans.values() for stream in ("stdout", "stderr")} - {None}


def set_parent_death_signal() -> None:
    _call_prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _call_prctl(option: int, value: int) -> None:
    if IS_LINUX:
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _set_affinity(pid: int, plan: ProcessPlan) -> None:
    if cpus := plan.get("cpus"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(pid, cpus)


def _find_child_pids() -> set[int]:
    """Return the pids of this process's children, or an empty set without a /proc for this pid namespace."""
    child_pids: set[int] = set()
    if Path("/proc/self").resolve().name != str(os.getpid()):
        return child_pids
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):  # the process has exited since the listing
            _state, parent_pid, *_ = (process_directory / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent_pid) == os.getpid():
                child_pids.add(int(process_directory.name))
    return child_pids


def ignore_job_signals() -> None:
    """Survive the signals that a scheduler or a user sends to every process of a job."""
    for signum in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        if signal.getsignal(signum) != signal.SIG_IGN:  # ranks inherit an ignored signal, but not a handler
            signal.signal(signum, lambda *_: None)


def _install_signal_handlers() -> int:
    """Return a descriptor that becomes readable when any signal, such as SIGCHLD, arrives."""
    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])  # the mask is inherited from the launcher's thread
    ignore_job_signals()
    return read_descriptor


def run_supervisor(connection_descriptor: int) -> None:
    supervisor = Supervisor(Connection(connection_descriptor))
    try:
        with suppress(EOFError, ConnectionError):
            supervisor.serve_launcher()
    finally:
        supervisor.terminate_descendants()


if __name__ == "__main__":
    run_supervisor(int(sys.argv[1]))
