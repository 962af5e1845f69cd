"""The run time of `shoal run` on a script that makes one all-reduce."""

import os
import subprocess
import time
from statistics import median
from tempfile import TemporaryDirectory

from rich.table import Table

from benchmarks.report import TARGET_STATUSES, create_table
from shoal.bench.job import get_launch_command

SCRIPT = "import numpy, shoal; world = shoal.init(); assert world.all_reduce(numpy.ones(4, 'f4'))[0] == world.size"
LIMIT_SECONDS = {"cold": 8, "warm": 1.5}


def measure_startup(rank_count: int, round_count: int) -> dict[str, list[float]]:
    """Return each round's seconds with an empty cache of compiled code ("cold"), and in a second run ("warm")."""
    times: dict[str, list[float]] = {state: [] for state in LIMIT_SECONDS}
    for _ in range(round_count):
        with TemporaryDirectory() as cache_directory:
            for seconds in times.values():
                start_time = time.perf_counter()
                subprocess.run(
                    [*get_launch_command(rank_count), "-c", SCRIPT],
                    env={**os.environ, "SHOAL_CACHE_DIR": cache_directory},
                    check=True,
                )
                seconds.append(time.perf_counter() - start_time)
    return times


def report_startup(rank_count: int, times: dict[str, list[float]]) -> Table:
    table = create_table(f"Start-up, {rank_count} ranks", "kernel cache", "median s", "slowest s", "limit s", "")
    for state, limit_seconds in LIMIT_SECONDS.items():
        median_seconds = median(times[state])
        status = TARGET_STATUSES[median_seconds < limit_seconds]
        table.add_row(state, f"{median_seconds:.2f}", f"{max(times[state]):.2f}", str(limit_seconds), status)
    return table
