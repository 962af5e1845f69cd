"""`python -m benchmarks.recording`: the cost of `--record` in a small call and in a DDP step, and of `shoal diff`."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from itertools import batched
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

from benchmarks.peers import SHIM, Implementation
from shoal.bench.case import BenchmarkCase
from shoal.bench.job import FRONTENDS, get_launch_command

RANK_COUNT, CALL_COUNT = 2, 1_000_000
IMPLEMENTATIONS = {
    "NumPy": Implementation("shoal", FRONTENDS["numpy"]),
    "mpi4py": Implementation(SHIM, "benchmarks.mpi_frontend:BaseMpiFrontend"),
    "torch": Implementation("shoal", FRONTENDS["torch"]),
}
# Rank 1 changes its input at the step in `argv[1]`, or never if that is -1.
PROGRAM = f"""
import sys, numpy, shoal
world, x = shoal.init(), numpy.ones(2)
for step in range({CALL_COUNT}):
    x[0] += (world.rank, step) == (1, int(sys.argv[1]))
    world.all_reduce(x, "max")
"""


def time_case(
    implementation: Implementation, case: BenchmarkCase, budget_seconds: float, round_count: int
) -> tuple[float, float]:
    """Return the median seconds of `case`, and the median that recording adds, from two jobs that alternate."""
    with TemporaryDirectory() as directory, ExitStack() as stack:
        jobs = []
        for record_path in ("", directory):
            with patch.dict(os.environ, SHOAL_RECORD=record_path):
                jobs.append(stack.enter_context(closing(implementation.start_job(RANK_COUNT))))
            jobs[-1].connect()
        seconds = []
        for job in jobs * round_count:
            timing = job.measure_case(case, budget_seconds)
            assert timing and not timing.mismatch_count
            seconds.append(timing.seconds)
    return median(seconds[::2]), median(recorded - base for base, recorded in batched(seconds, 2))


def time_diff() -> tuple[float, float]:
    """Return the seconds of `shoal diff` on two runs that differ in their second half, and the disk bytes per call."""
    with TemporaryDirectory() as directory:
        record_paths = [Path(directory, str(step)) for step in (-1, CALL_COUNT // 2)]
        for record_path in record_paths:
            command = [*get_launch_command(RANK_COUNT), "-c", PROGRAM, record_path.name]
            subprocess.run(["env", f"SHOAL_RECORD={record_path}", *command], check=True)
        start_time = time.perf_counter()
        result = subprocess.run([sys.executable, "-m", "shoal", "diff", *record_paths], capture_output=True, text=True)
        seconds = time.perf_counter() - start_time
        assert f"call {CALL_COUNT // 2 + 1} " in result.stdout, result
        return seconds, sum(path.stat().st_size for path in record_paths[0].iterdir()) / (RANK_COUNT * CALL_COUNT)


def main() -> None:
    small_case, ddp_case = BenchmarkCase("all_reduce", nbytes=72), BenchmarkCase("mlp ddp")
    for name, implementation in IMPLEMENTATIONS.items():
        seconds, added_seconds = time_case(implementation, small_case, budget_seconds=0.01, round_count=41)
        print(f"An all-reduce of {seconds * 1e6:.2f} µs through {name}: {added_seconds * 1e6:+.2f} µs (limit: 1 µs)")
    model_implementation = Implementation("shoal", "benchmarks.models:ModelFrontend")
    seconds, added_seconds = time_case(model_implementation, ddp_case, budget_seconds=0.2, round_count=61)
    print(f"A DDP step of the MLP, of {seconds * 1e3:.1f} ms: {added_seconds / seconds:+.1%} (limit: 5%)")
    seconds, call_bytes = time_diff()
    print(f"A small call on disk: {call_bytes:.0f} bytes (limit: 100)")
    print(f"shoal diff of {CALL_COUNT:,} calls on each of {RANK_COUNT} ranks: {seconds:.1f} s (limit: 5 s)")


if __name__ == "__main__":
    main()
