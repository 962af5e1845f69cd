"""A benchmark job: the ranks of one library. They sleep between requests, so that several jobs can share the cores."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from shoal.bench.case import BenchmarkCase
from shoal.bench.timing import Timing
from shoal.transport.system.topology import get_allowed_cpus
from shoal.transport.system.unix_sockets import create_socket_directory

# The "module:class" through which the ranks call each library.
FRONTENDS = {
    "numpy": "shoal.bench.numpy_frontend:NumPyFrontend",
    "shared": "shoal.bench.numpy_frontend:SharedArrayFrontend",
    "torch": "shoal.bench.torch_frontend:TorchFrontend",
    "gloo": "shoal.bench.torch_frontend:GlooFrontend",
}
TIMEOUT_SECONDS = 600  # A job that sends no reply within this time is considered hung.
EXIT_TIMEOUT_SECONDS = 5
LOG_TAIL_LINE_COUNT = 30


class BenchmarkJobError(Exception):
    """The ranks of a benchmark job exited or stopped responding."""


def get_launch_command(rank_count: int, python: str = sys.executable) -> list[str]:
    """Return the `shoal run` command for `rank_count` ranks, ending with the interpreter path `python`."""
    return [sys.executable, "-m", "shoal", "run", "-n", str(rank_count), python]


class BenchmarkJob:
    """`launcher` is a command that starts `rank_count` Python interpreters, and `frontend` a "module:class" name."""

    def __init__(
        self, launcher: Sequence[str], frontend: str, rank_count: int, env: Mapping[str, str] | None = None
    ) -> None:
        self._rank_count, self._allowed_cpus = rank_count, get_allowed_cpus()
        self._connections: list[Connection] = []
        self._directory = create_socket_directory(prefix="shoal-bench-")
        self._log_path, address = Path(self._directory.name, "log"), f"{self._directory.name}/socket"
        self._listener = socket.create_server(address, family=socket.AF_UNIX, backlog=rank_count)
        command = [*launcher, "-m", "shoal.bench.worker", frontend, address]
        with self._log_path.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env={**os.environ, **(env or {})}
            )

    def connect(self) -> None:
        """Wait until every rank has started, so that start-up does not disturb another job's timing."""
        while len(self._connections) < self._rank_count:
            self._wait_until_readable(self._listener)
            self._connections.append(Connection(self._listener.accept()[0].detach()))

    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing | None:
        """Time `case` for about `budget_seconds`. Return None if the library does not support `case`."""
        self.connect()
        try:
            for connection in self._connections:
                connection.send((case, budget_seconds, self._allowed_cpus))
            timings = [self._wait_until_readable(connection).recv() for connection in self._connections]
        except (EOFError, ConnectionError):
            raise self._stop_with_error("A rank closed its connection.") from None
        return timings[0] and Timing(timings[0].seconds, sum(timing.mismatch_count for timing in timings))

    def close(self) -> None:
        self._stop_ranks()
        self._directory.cleanup()

    def _wait_until_readable(self, source: Any) -> Any:
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not wait([source], timeout=1):
            if self._process.poll() is not None:
                raise self._stop_with_error(f"The launcher exited with code {self._process.returncode}.")
            if time.monotonic() > deadline:
                raise self._stop_with_error(f"A rank sent no reply in {TIMEOUT_SECONDS} s.")
        return source

    def _stop_with_error(self, reason: str) -> BenchmarkJobError:
        """Stop the ranks. Return an error with `reason`, followed by the end of their output."""
        self._stop_ranks()
        log_lines = self._log_path.read_text(errors="replace").splitlines()
        return BenchmarkJobError("\n".join([reason, *log_lines[-LOG_TAIL_LINE_COUNT:]]))

    def _stop_ranks(self) -> None:
        """Close the connections, which makes the ranks exit. If one remains, terminate the launcher and its ranks."""
        self._listener.close()
        for connection in self._connections:
            connection.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_TIMEOUT_SECONDS)
        self._process.terminate()
        self._process.wait()
