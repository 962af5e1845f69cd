"""The measurements of `shoal bench`: one collective over a range of sizes, in the format of nccl-tests."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

from rich import box
from rich.table import Table

from shoal.bench.case import REDUCTION_CALLS, ROOTED_CALLS, BenchmarkCase
from shoal.bench.job import FRONTENDS, BenchmarkJob, BenchmarkJobError, get_launch_command
from shoal.bench.timing import Timing
from shoal.core.dtypes import NUMERIC_DTYPES

BUDGET_SECONDS = 0.05  # The measuring time for each message size.
type Row = dict[str, Any]
COLUMNS = {  # The heading and the format string for each key of a row.
    "size": ("size\n(B)", "{}"),
    "count": ("count\n(elements)", "{}"),
    "type": ("type", "{}"),
    "redop": ("redop", "{}"),
    "root": ("root", "{}"),
    "time_us": ("time\n(us)", "{:.2f}"),
    "algbw": ("algbw\n(GB/s)", "{:.2f}"),
    "busbw": ("busbw\n(GB/s)", "{:.2f}"),
    "wrong": ("#wrong", "{}"),
    "gloo_time_us": ("gloo time\n(us)", "{:.2f}"),
    "gloo_busbw": ("gloo busbw\n(GB/s)", "{:.2f}"),
    "gloo_wrong": ("gloo\n#wrong", "{}"),
    "speedup": ("speed-up", "{:.1f}x"),
}


def run_sweep(cases: Sequence[BenchmarkCase], rank_count: int, frontends: Sequence[str]) -> Iterator[Row]:
    """Yield a row for each of `cases`. `frontends` has one key of `FRONTENDS`, optionally followed by "gloo"."""
    command = get_launch_command(rank_count)
    with ExitStack() as stack:
        jobs = [stack.enter_context(closing(BenchmarkJob(command, FRONTENDS[name], rank_count))) for name in frontends]
        for job in jobs:
            job.connect()
        for case in cases:
            timings = []
            for frontend, job in zip(frontends, jobs, strict=True):
                if not (timing := job.measure_case(case, BUDGET_SECONDS)):
                    raise BenchmarkJobError(f"{frontend} does not support {case.name}. Choose another --dtype or --op.")
                timings.append(timing)
            yield create_row(case, rank_count, *timings)


def create_row(case: BenchmarkCase, rank_count: int, timing: Timing, gloo_timing: Timing | None = None) -> Row:
    counts = case.compute_counts(rank_count)
    size_bytes = sum(counts) * NUMERIC_DTYPES[case.dtype].itemsize

    def compute_columns(timing: Timing) -> Row:
        algbw = size_bytes / timing.seconds / 1e9
        busbw = algbw * case.compute_bus_factor(rank_count)
        return {"time_us": timing.seconds * 1e6, "algbw": algbw, "busbw": busbw, "wrong": timing.mismatch_count}

    row = {"size": size_bytes, "count": counts[0], "type": case.dtype}
    row["redop"] = case.op if case.call in REDUCTION_CALLS else "none"
    root = 0 if case.is_large else "each"  # A small message size is timed with each rank as the root.
    row["root"] = root if case.call in ROOTED_CALLS else -1
    row |= compute_columns(timing)
    if gloo_timing:
        row |= {f"gloo_{key}": value for key, value in compute_columns(gloo_timing).items()}
        row["speedup"] = gloo_timing.seconds / timing.seconds
    return row


def create_table(title: str, rows: Sequence[Row]) -> Table:
    columns = {key: column for key, column in COLUMNS.items() if key in rows[0]}
    caption = f"Avg bus bandwidth: {fmean(row['busbw'] for row in rows):.2f} GB/s"
    table = Table(title=title, caption=caption, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1))
    for heading, _ in columns.values():
        table.add_column(heading, justify="right")
    for row in rows:
        table.add_row(*(template.format(row[key]) for key, (_, template) in columns.items()))
    return table


def plot_rows(path: Path, title: str, rows: Sequence[Row]) -> None:
    from shoal.bench.plot import plot_panels

    def get_series(key: str) -> Mapping[str, list[tuple[int, float]]]:
        columns = {"shoal": key, "gloo": f"gloo_{key}"}
        return {
            name: [(row["size"], row[column]) for row in rows] for name, column in columns.items() if column in rows[0]
        }

    panels = {"time per call (µs)": get_series("time_us")}
    if rows[0]["busbw"]:  # The bus bandwidth may be 0 with one rank, which a log scale cannot show.
        panels["bus bandwidth (GB/s)"] = get_series("busbw")
    plot_panels(path, title, panels)
