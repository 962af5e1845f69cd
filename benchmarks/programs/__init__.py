"""Complete programs, each written for shoal and for mpi4py with the same arithmetic.

Each module has `run_on_shoal(world)` and `run_on_mpi(MPI)`, which return this rank's part of the result, and
`compute_expected(rank, rank_count)`, which computes that part in one process. All three must be bitwise equal.
"""

from collections.abc import Callable
from functools import cache
from timeit import Timer
from types import ModuleType

import numpy as np

from benchmarks.programs import farm, particles, stencil
from shoal.bench.case import BenchmarkCase
from shoal.bench.frontend import BenchmarkFrontend
from shoal.bench.numpy_frontend import NumPyFrontend
from shoal.bench.timing import Timing, time_statement

PROGRAMS = {"stencil": stencil, "farm": farm, "particles": particles}


class ProgramFrontend(NumPyFrontend):
    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing:
        return time_program(self, case, budget_seconds, lambda program: program.run_on_shoal(self.world))


def time_program(
    frontend: BenchmarkFrontend,
    case: BenchmarkCase,
    budget_seconds: float,
    run_program: Callable[[ModuleType], np.ndarray],
) -> Timing:
    program = PROGRAMS[case.call]
    seconds = time_statement(frontend, Timer(lambda: run_program(program)), budget_seconds)
    actual, expected = run_program(program), _get_expected(program, frontend.rank, frontend.size)
    if actual.shape != expected.shape:
        return Timing(seconds, max(actual.size, expected.size))
    return Timing(seconds, int((actual != expected).sum()))


@cache
def _get_expected(program: ModuleType, rank: int, rank_count: int) -> np.ndarray:
    return program.compute_expected(rank, rank_count)
