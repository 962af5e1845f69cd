"""One-sided calls on an `MPI.Win`. The same source runs on each MPI library and on shoal.

Each call is a complete epoch, in which every rank accesses float64 elements of the next rank. In `window_counter`,
every rank increments one counter of rank 0 instead.
"""

from timeit import Timer

import numpy as np
from mpi4py import MPI

from benchmarks.mpi_frontend import BaseMpiFrontend
from shoal.bench.case import BenchmarkCase
from shoal.bench.timing import Timing, time_statement

_format_locked_call = "window.Lock(peer, SHARED); window.{}; window.Unlock(peer)".format
STATEMENTS = {
    "window_put": _format_locked_call("Put(source, peer)"),
    "window_get": _format_locked_call("Get(result, peer)"),
    "window_accumulate": _format_locked_call("Accumulate(source, peer)"),
    "window_counter": _format_locked_call("Fetch_and_op(source, result, peer)"),
    "window_put_fence": "window.Put(source, peer); window.Fence()",
    "window_put_post": "window.Post(origins); window.Start(targets); window.Put(source, peer)\n"
    "window.Complete(); window.Wait()",
    "window_put_created": _format_locked_call("Put(source, peer)"),
    "window_get_created": _format_locked_call("Get(result, peer)"),
}


class WindowFrontend(BaseMpiFrontend):
    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing:
        """Time a call of `STATEMENTS`. A name ending in `created` uses `Win.Create`, and others `Win.Allocate`."""
        count, is_counter = max(1, case.nbytes // 8), case.call == "window_counter"
        if case.call.endswith("created"):
            window = MPI.Win.Create(np.empty(count), disp_unit=8, comm=self.comm)
        else:
            window = MPI.Win.Allocate(8 * count, disp_unit=8, comm=self.comm)
        memory, source, result = np.frombuffer(window.tomemory()), np.ones(count), np.zeros(count)
        peer = 0 if is_counter else (self.rank + 1) % self.size
        group = self.comm.group
        variables = {"window": window, "peer": peer, "SHARED": MPI.LOCK_SHARED}
        variables |= {"source": (source, MPI.DOUBLE), "result": (result, MPI.DOUBLE)}
        variables |= {"origins": group.Incl([(self.rank - 1) % self.size]), "targets": group.Incl([peer])}
        timer = Timer(STATEMENTS[case.call], globals=variables)
        is_get = "get" in case.call
        memory[:] = 0
        window.Fence(0 if case.call == "window_put_fence" else MPI.MODE_NOSUCCEED)
        seconds = time_statement(self, timer, budget_seconds)
        memory[:] = 1 if is_get else 0  # Reset the buffers, and check the result of one more call.
        result[:] = 0
        self.barrier()
        timer.timeit(1)
        self.barrier()
        expected = self.size * (self.rank == 0) if is_counter else 1
        mismatch_count = np.count_nonzero((result if is_get else memory) != expected)
        window.Free()
        return Timing(seconds, int(mismatch_count))
