"""A pool of rank processes that keep running between tasks. After a failure, the next task starts new processes."""

import socket
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple, Protocol

import cloudpickle
import psutil

from shoal.launch.tracker import describe_exit_code
from shoal.testing.worker import TaskFailure, Worker
from shoal.transport.system.unix_sockets import create_socket_directory

TIMEOUT_SECONDS = 120.0  # for the ranks to start, and for each reply
_POLL_INTERVAL_SECONDS = 0.2


class WorkerExit(NamedTuple):
    """The outcome of a rank that exited during its task. `code` is negative for a signal, and None if it is unknown."""

    code: int | None

    def __str__(self) -> str:
        return "exited" if self.code is None else describe_exit_code(self.code)


class RankPoolError(Exception):
    """A rank raised, exited or did not reply in time."""


class ProcessStarter(Protocol):
    """A method of starting the processes of a pool."""

    def start_processes(self, address: str, rank_count: int) -> Callable[[], bool]:
        """Start processes that call `run_worker(address, rank)`. Return a predicate for whether one has exited."""

    def wait_for_exit(self, pid: int) -> int | None:
        """Reap the process `pid`, which has exited or been killed. Return its exit code, or None if unknown."""


class RankPool:
    """`rank_count` processes. `create_context(worker)` runs once in each, and returns every task's first argument.

    Tasks and results are pickled by value where necessary, so a task may be a closure.
    """

    def __init__(
        self,
        rank_count: int,
        starter: ProcessStarter,
        create_context: Callable[[Worker], Any] = lambda worker: worker,
        timeout_seconds: float = TIMEOUT_SECONDS,
    ) -> None:
        self.rank_count, self.timeout_seconds = rank_count, timeout_seconds
        self._starter, self._create_context = starter, create_context
        self.processes: dict[int, psutil.Process] = {}
        self._connections: dict[int, Connection] = {}

    def start(self) -> None:
        """Start the processes, unless they are running."""
        if self._connections:
            return
        try:
            self._connect_ranks()
        except BaseException:
            self.close()
            raise
        self.run(_set_context, self._create_context)

    def run(
        self, task: Callable[..., Any], *arguments: Any, ranks: Iterable[int] | None = None, allow_exit: bool = False
    ) -> list[Any]:
        """Return the results of `task(context, *arguments)` on `ranks`, which defaults to all.

        If `allow_exit`, the result of a rank that exits is a `WorkerExit`. Any failure closes the pool.
        """
        ranks = list(range(self.rank_count) if ranks is None else ranks)
        results: dict[int, Any] = {}
        try:
            self.submit(task, *arguments, ranks=ranks)
            while pending_ranks := [rank for rank in ranks if rank not in results]:
                rank, result = self.receive_result(pending_ranks)
                if isinstance(result, WorkerExit) and not allow_exit:
                    raise RankPoolError(f"rank {rank} {result}")
                results[rank] = result
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in ranks]

    def submit(self, task: Callable[..., Any], *arguments: Any, ranks: Iterable[int]) -> None:
        """Have `ranks` start `task(context, *arguments)`."""
        pickled_task = cloudpickle.dumps((task, arguments))
        self.start()
        for rank in ranks:
            with suppress(ConnectionError):  # `receive_outcome` reports the exit
                self._connections[rank].send_bytes(pickled_task)

    def receive_result(self, ranks: Collection[int]) -> tuple[int, Any]:
        """Like `receive_outcome`, but raise `RankPoolError` if the task raised, or after `self.timeout_seconds`."""
        reply = self.receive_outcome(ranks, self.timeout_seconds)
        if reply is None:
            raise RankPoolError(f"ranks {list(ranks)} did not reply within {self.timeout_seconds:g} s")
        rank, outcome = reply
        if isinstance(outcome, TaskFailure):
            raise RankPoolError(self._describe_failures(rank, outcome, set(ranks) - {rank}))
        return reply

    def receive_outcome(self, ranks: Collection[int], timeout_seconds: float) -> tuple[int, Any] | None:
        """Return `(rank, outcome)` for the next of `ranks` to reply or exit, or None after `timeout_seconds`.

        The outcome is the task's result, a `TaskFailure` or a `WorkerExit`.
        """
        deadline = time.monotonic() + timeout_seconds
        while ranks and time.monotonic() < deadline:
            readable = wait([self._connections[rank] for rank in ranks], _POLL_INTERVAL_SECONDS)
            for rank in ranks:
                # A forked child of the rank may keep the connection open after the rank has exited.
                if self._connections[rank] in readable or not (readable or self.processes[rank].is_running()):
                    return rank, self._read_outcome(rank)
        return None

    def close(self, grace_seconds: float = 0) -> None:
        """Disconnect the ranks, kill those that are still running after `grace_seconds`, and wait for their exits."""
        processes, connections = self.processes.values(), self._connections.values()
        self.processes, self._connections = {}, {}
        if grace_seconds:
            for connection in connections:
                connection.close()
            psutil.wait_procs(processes, grace_seconds)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for connection in connections:
            connection.close()
        for process in processes:
            self._starter.wait_for_exit(process.pid)

    def _connect_ranks(self) -> None:
        with create_socket_directory() as directory:
            address = f"{directory}/socket"
            with socket.create_server(address, family=socket.AF_UNIX, backlog=self.rank_count) as listener:
                has_process_exited = self._starter.start_processes(address, self.rank_count)
                deadline = time.monotonic() + self.timeout_seconds
                while len(self._connections) < self.rank_count:
                    if wait([listener], _POLL_INTERVAL_SECONDS):
                        connection = Connection(listener.accept()[0].detach())
                        rank, pid = connection.recv()
                        self._connections[rank], self.processes[rank] = connection, psutil.Process(pid)
                    elif has_process_exited() or time.monotonic() > deadline:
                        raise RankPoolError(f"only {len(self._connections)} of {self.rank_count} ranks started")

    def _read_outcome(self, rank: int) -> Any:
        with suppress(EOFError, ConnectionError):
            if self._connections[rank].poll():
                return cloudpickle.loads(self._connections[rank].recv_bytes())
        return WorkerExit(self._starter.wait_for_exit(self.processes[rank].pid))

    def _describe_failures(self, rank: int, failure: TaskFailure, pending_ranks: set[int]) -> str:
        """Describe the `failure` of `rank`, and any that `pending_ranks` report soon after: one may be its cause."""
        descriptions = [f"rank {rank} raised:\n{failure.traceback}"]
        while reply := self.receive_outcome(pending_ranks, _POLL_INTERVAL_SECONDS):
            rank, outcome = reply
            pending_ranks.remove(rank)
            if isinstance(outcome, TaskFailure):
                descriptions.append(f"rank {rank} raised:\n{outcome.traceback}")
        return "\n".join(descriptions)


def _set_context(worker: Worker, create_context: Callable[[Worker], Any]) -> None:
    worker.context = create_context(worker)
