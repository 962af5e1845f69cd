"""Running a function on the ranks of a new job. The processes serve one test, so they may be killed or stopped."""

import mmap
import os
import secrets
import signal
import sys
import time
import traceback
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import shoal
from shoal.testing.rank_pool import RankPool, WorkerExit
from tests.support.assertions import LONG_TIMEOUT_SECONDS, set_timeout

IS_FULL_FOOTPRINT = os.environ.get("FOOTPRINT") == "full"
JOB_TIMEOUT_SECONDS = 1200 if IS_FULL_FOOTPRINT else 90
_PACKAGE_DIRECTORY = str(Path(shoal.__file__).parent)
_FINISHED = sys.maxsize  # the barrier count of a rank that has returned, exited or been stopped
_TIMER_INTERVAL_SECONDS = 0.05


class SimulatedCrash(Exception):
    """An exception that terminates the raising rank's process, like an uncaught exception in a program."""


class _SignalRequest(NamedTuple):
    signal_number: int


def run_job(fork_server, rank_count, task, *arguments):
    """Return the result of `task(RankContext, *arguments)` on each rank of a new job.

    The result of a rank that exits is its exit code, which is negative if a signal killed or stopped the rank.
    """
    fork_server.import_dependencies(task, arguments)
    job_token, results = secrets.token_hex(), {}
    with TemporaryDirectory() as directory:
        Path(directory, "barrier_counts").write_bytes(bytes(8 * rank_count))
        barrier_counts = _map_barrier_counts(directory)

        def create_context(worker):
            return RankContext(worker, rank_count, directory, job_token)

        with closing(RankPool(rank_count, fork_server, create_context, JOB_TIMEOUT_SECONDS)) as pool:
            pool.submit(task, *arguments, ranks=range(rank_count))
            while pending_ranks := [rank for rank in range(rank_count) if rank not in results]:
                rank, result = pool.receive_result(pending_ranks)
                if isinstance(result, _SignalRequest):
                    pool.processes[rank].send_signal(result.signal_number)
                    if result.signal_number != signal.SIGSTOP:
                        continue
                    result = WorkerExit(-signal.SIGSTOP)
                results[rank] = result.code if isinstance(result, WorkerExit) else result
                barrier_counts[rank] = _FINISHED
    return [results[rank] for rank in range(rank_count)]


class RankContext:
    """One rank of a job. `directory` is shared by the ranks. Only `init` and `init_torch` call shoal."""

    def __init__(self, worker, size, directory, job_token):
        self.rank, self.size, self.directory = worker.rank, size, directory
        self._worker, self._barrier_counts = worker, _map_barrier_counts(directory)
        worker.fatal_errors += (SimulatedCrash,)
        log_descriptor = os.open(f"{directory}/launcher_log", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        os.environ.update(SHOAL_JOB=job_token, RANK=str(self.rank), WORLD_SIZE=str(size))
        os.environ["SHOAL_STORE"] = f"{log_descriptor}:{os.fstat(log_descriptor).st_ino}"  # as `shoal run` sets it

    def init(self, timeout=LONG_TIMEOUT_SECONDS):
        """Return the world. `timeout`, in seconds, applies to the world's calls and not to the initialization."""
        self.world = shoal.init(LONG_TIMEOUT_SECONDS)
        return set_timeout(self.world, timeout)

    def init_torch(self, timeout=LONG_TIMEOUT_SECONDS, name="store", rank=None, size=None):
        """Initialize torch's default group through the file store `name`, and return `torch.distributed`."""
        import torch.distributed as dist

        if size is None:
            rank, size = self.rank, self.size
        store, long_timeout = dist.FileStore(f"{self.directory}/{name}"), timedelta(seconds=LONG_TIMEOUT_SECONDS)
        dist.init_process_group("shoal", store=store, rank=rank, world_size=size, timeout=long_timeout)
        dist.group.WORLD.set_timeout(timedelta(seconds=timeout))
        return dist

    def synchronize_ranks(self):
        """Wait in a barrier, which does not use shoal, with every rank that is still running its task."""
        self._barrier_counts[self.rank] += 1
        _wait_until(lambda: min(self._barrier_counts) >= self._barrier_counts[self.rank])

    def wait_for_exit(self, *ranks):
        """Wait until `ranks`, by default all the others, have returned from their tasks, exited or been stopped."""
        ranks = ranks or [rank for rank in range(self.size) if rank != self.rank]
        _wait_until(lambda: all(self._barrier_counts[rank] == _FINISHED for rank in ranks))

    def request_signal(self, signal_number):
        """Have the test's process send `signal_number` to this rank, so that it may arrive at any instruction."""
        self._worker.send_outcome(_SignalRequest(signal_number))

    def kill_process(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def stop_process(self):
        self.request_signal(signal.SIGSTOP)
        time.sleep(JOB_TIMEOUT_SECONDS)

    def call_when_blocked(self, callback):
        """Call `callback()` in a SIGALRM handler, once a periodic timer has found the main thread in shoal 4 times."""
        remaining_count = 4

        def handle_timer(_signal_number, frame):
            nonlocal remaining_count
            filenames = (stack_frame.f_code.co_filename for stack_frame, _ in traceback.walk_stack(frame))
            remaining_count -= any(filename.startswith(_PACKAGE_DIRECTORY) for filename in filenames)
            if remaining_count:
                signal.setitimer(signal.ITIMER_REAL, _TIMER_INTERVAL_SECONDS)
            else:
                callback()

        signal.signal(signal.SIGALRM, handle_timer)
        signal.setitimer(signal.ITIMER_REAL, _TIMER_INTERVAL_SECONDS)

    def interrupt_when_blocked(self):
        """Send SIGINT to this process once its main thread is blocked inside shoal."""
        self.call_when_blocked(lambda: signal.raise_signal(signal.SIGINT))


def _map_barrier_counts(directory):
    """Return a shared array of the number of barriers that each rank has entered."""
    with Path(directory, "barrier_counts").open("r+b") as file:
        return memoryview(mmap.mmap(file.fileno(), 0)).cast("q")


def _wait_until(predicate):
    while not predicate():
        time.sleep(0.005)
