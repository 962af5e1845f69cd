"""The process of one rank in a `RankPool`: it runs the tasks that it receives, and replies with their outcomes."""

import os
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from typing import Any, NamedTuple

import cloudpickle


class TaskFailure(NamedTuple):
    """The outcome of a task that raised."""

    traceback: str


class Worker:
    """The state of this rank. `context` is each task's first argument. Only `fatal_errors` end the process."""

    def __init__(self, rank: int, connection: Connection) -> None:
        self.rank, self.connection = rank, connection
        self.context: Any = self
        self.fatal_errors: tuple[type[BaseException], ...] = (SystemExit,)

    def send_outcome(self, outcome: object) -> None:
        with suppress(ConnectionError):  # the pool has disconnected
            self.connection.send_bytes(cloudpickle.dumps(outcome))

    def serve_tasks(self) -> None:
        """Run tasks until the pool disconnects."""
        with suppress(EOFError, ConnectionError):
            while True:
                self._run_task(self.connection.recv_bytes())

    def _run_task(self, pickled_task: bytes) -> None:
        try:
            task, arguments = cloudpickle.loads(pickled_task)
            self.send_outcome(task(self.context, *arguments))
        except self.fatal_errors:
            raise
        except BaseException:
            self.send_outcome(TaskFailure(traceback.format_exc()))


def run_worker(address: str, rank: int) -> None:
    """Connect to the pool at the Unix socket `address` as `rank`, and run tasks until the pool disconnects."""
    worker = Worker(rank, Client(address))
    # The pool treats EOF as this process's exit, so a duplicate descriptor keeps the socket open during shutdown.
    os.dup(worker.connection.fileno())
    worker.connection.send((rank, os.getpid()))
    worker.serve_tasks()
