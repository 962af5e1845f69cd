"""Collective writes and reads of a subarray with `MPI.File`. The same source runs on each MPI and on shoal.

Each rank has a nearly square block of float64, and the blocks lie side by side in the file's row-major matrix. The file
is in the temporary directory, and no call syncs it, so writes reach only the page cache.
"""

import math
import secrets
import tempfile
from pathlib import Path
from timeit import Timer

import numpy as np
from mpi4py import MPI

from benchmarks.mpi_frontend import BaseMpiFrontend
from shoal.bench.case import BenchmarkCase
from shoal.bench.timing import Timing, time_statement


class FileFrontend(BaseMpiFrontend):
    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing:
        """Time the call "file_write" or "file_read", with `case.nbytes` on each rank."""
        row_count = math.isqrt(case.nbytes // 8) or 1
        column_count = max(1, case.nbytes // 8 // row_count)
        matrix = np.arange(row_count * column_count * self.size, dtype=np.float64).reshape(row_count, -1)
        block = matrix[:, self.rank * column_count :][:, :column_count].copy()
        received = np.full_like(block, -1)
        filetype = MPI.DOUBLE.Create_subarray(matrix.shape, block.shape, (0, self.rank * column_count)).Commit()
        path = Path(tempfile.gettempdir(), self.comm.bcast(f"shoal-benchmark-{secrets.token_hex(8)}"))
        file = MPI.File.Open(self.comm, path, MPI.MODE_CREATE | MPI.MODE_RDWR | MPI.MODE_DELETE_ON_CLOSE)
        file.Set_view(0, MPI.DOUBLE, filetype)
        statements = {"file_write": "file.Write_at_all(0, source)", "file_read": "file.Read_at_all(0, target)"}
        variables = {"file": file, "source": (block, MPI.DOUBLE), "target": (received, MPI.DOUBLE)}
        file.Write_at_all(0, block)
        self.barrier()
        seconds = time_statement(self, Timer(statements[case.call], globals=variables), budget_seconds)
        if case.call == "file_write":
            mismatch_count = np.count_nonzero(np.fromfile(path) != matrix.ravel())
        else:
            mismatch_count = np.count_nonzero(received != block)
        self.barrier()
        file.Close()
        filetype.Free()
        return Timing(seconds, int(mismatch_count))
