"""The two ways of starting the processes of a `RankPool`: running a command, and forking from a preloaded process.

Both implement `rank_pool.ProcessStarter`. `address` is the path of the pool's Unix socket.
"""

import atexit
import gc
import multiprocessing
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

import psutil

from shoal.testing.rank_pool import TIMEOUT_SECONDS, RankPool
from shoal.testing.worker import run_worker

_SERVER_SOURCE = (
    "import sys; sys.path[:] = {!r}; from shoal.testing.worker import run_worker; run_worker(sys.argv[1], rank=0)"
)
_EXIT_TIMEOUT_SECONDS = 3


class CommandStarter:
    """Run `command` with the pool's address as its last argument. Like mpirun, `command` starts every rank."""

    def __init__(self, command: Sequence[object], cwd: Path, env: Mapping[str, str] | None = None) -> None:
        self._command, self._cwd, self._env = [*map(str, command)], cwd, env
        self._process: subprocess.Popen[bytes] | None = None

    def start_processes(self, address: str, rank_count: int) -> Callable[[], bool]:
        command = [*self._command, address]
        self._process = process = subprocess.Popen(command, cwd=self._cwd, env=self._env, stdin=subprocess.DEVNULL)
        return lambda: process.poll() is not None

    def wait_for_exit(self, pid: int) -> None:
        """Terminate the command, since one of its ranks has exited. The exit code of `pid` is unknown."""
        if self._process:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_TIMEOUT_SECONDS)
            self._process.terminate()
            self._process.wait()


class ForkServer:
    """A process that calls `preload()` once and then forks ranks, so that a rank starts in milliseconds.

    `preload` must leave no thread running. `timeout_seconds` limits `preload`, and every later request to the server.
    """

    def __init__(
        self,
        preload: Callable[[], object],
        environment: Mapping[str, str],
        directory: Path,
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        source = _SERVER_SOURCE.format([*map(str, sys.path)])
        # With this variable, `torch.cuda.is_available()` leaves CUDA usable in a forked process.
        environment = {**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        starter = CommandStarter([sys.executable, "-c", source], cwd=directory, env=environment)
        self._pool = RankPool(1, starter, lambda _: _RankForker(preload), timeout_seconds)
        self._lock = threading.Lock()  # several threads may start jobs
        self._pool.start()

    def import_dependencies(self, *objects: Any) -> None:
        """Import the modules that unpickling `objects` needs, so that ranks forked later inherit the modules."""
        self._run_in_server(lambda *_: None, *objects)

    def start_processes(self, address: str, rank_count: int) -> Callable[[], bool]:
        pids = self._run_in_server(_RankForker.fork_ranks, address, rank_count)
        return lambda: not all(map(psutil.pid_exists, pids))

    def wait_for_exit(self, pid: int) -> int | None:
        return self._run_in_server(_RankForker.wait_for_exit, pid)

    def close(self) -> None:
        self._pool.close()

    def _run_in_server(self, task: Callable[..., Any], *arguments: Any) -> Any:
        """Return `task(forker, *arguments)`, where `forker` is the server's `_RankForker`."""
        with self._lock:
            return self._pool.run(task, *arguments)[0]


class _RankForker:
    """The state of the fork server's process."""

    def __init__(self, preload: Callable[[], object]) -> None:
        self._processes: dict[int | None, BaseProcess] = {}
        preload()
        gc.freeze()  # so that garbage collections in the ranks neither scan nor copy the preloaded objects
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # after Ctrl-C, the `ForkServer`'s owner still sends requests
        signal.signal(signal.SIGCHLD, lambda *_: multiprocessing.active_children())  # reaps exited children
        atexit.register(_kill_children)  # otherwise a hung rank would outlive the server's owner

    def fork_ranks(self, address: str, rank_count: int) -> list[int | None]:
        pids = []
        for rank in range(rank_count):
            process = multiprocessing.get_context("fork").Process(target=self._run_rank, args=(address, rank))
            process.start()
            self._processes[process.pid] = process
            pids.append(process.pid)
        return pids

    def wait_for_exit(self, pid: int) -> int | None:
        if (process := self._processes.pop(pid, None)) is None:
            return None
        process.join()
        return process.exitcode

    def _run_rank(self, address: str, rank: int) -> None:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        run_worker(address, rank)


def _kill_children() -> None:
    for process in multiprocessing.active_children():
        process.kill()
