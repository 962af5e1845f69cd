import json
import subprocess
import sys
import tempfile
from contextlib import closing

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from shoal.bench import load, sweep
from shoal.bench.case import BenchmarkCase
from shoal.bench.job import FRONTENDS, BenchmarkJob, BenchmarkJobError, get_launch_command
from shoal.bench.operands import BenchmarkOperands
from shoal.bench.sizes import parse_size
from shoal.bench.timing import Timing
from shoal.cli import app


def run_bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)], env={"COLUMNS": "400"})


def patch_sweep(monkeypatch, mismatch_count):
    """Make `shoal bench` start no job, and report one row with `mismatch_count` wrong elements."""

    def run_fake_sweep(cases, rank_count, frontends):
        return [sweep.create_row(cases[0], rank_count, Timing(1e-6, mismatch_count))]

    monkeypatch.setattr(sweep, "run_sweep", run_fake_sweep)


def test_the_table_has_the_columns_of_nccl_tests():
    result = run_bench("reduce_scatter", "-n", 3, "-b", 12, "-e", "1.5 MB", "-f", 100_000)
    assert result.exit_code == 0, result.output
    lines = [line.split() for line in result.stdout.splitlines()]
    assert {"size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong"} <= set(result.stdout.split())
    rows = [line for line in lines if line and line[0].isdigit()]
    assert [row[:5] + row[-1:] for row in rows] == [  # without the time and the two bandwidths
        ["12", "1", "float32", "sum", "-1", "0"],
        ["1200000", "100000", "float32", "sum", "-1", "0"],
    ]


def test_a_comparison_with_gloo_writes_json_and_a_plot(tmp_path):
    plot_path = tmp_path / "bench.png"
    result = run_bench(
        "-d", "bfloat16", "-o", "max", "-b", "1K", "-e", "4kib", "--against", "gloo", "--json", "--plot", plot_path
    )
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)["rows"]
    assert [(row["size"], row["wrong"], row["gloo_wrong"]) for row in rows] == [(1024, 0, 0), (4096, 0, 0)]
    assert rows[0]["speedup"] == pytest.approx(rows[0]["gloo_time_us"] / rows[0]["time_us"])
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("call", "count", "bus_factor"),
    [("all_reduce", 1000, 1.5), ("all_gather", 250, 0.75), ("all_to_all", 250, 0.75), ("broadcast", 1000, 1)],
)
def test_bus_bandwidth_follows_nccl_tests(call, count, bus_factor):
    row = sweep.create_row(BenchmarkCase(call, 4000), rank_count=4, timing=Timing(seconds=1e-6, mismatch_count=0))
    assert (row["size"], row["count"]) == (4000, count)
    assert (row["algbw"], row["busbw"]) == pytest.approx((4, 4 * bus_factor))


def test_wrong_elements_are_counted():
    operands = [BenchmarkOperands(BenchmarkCase("all_reduce", 40_000), rank, 2, np.empty) for rank in range(2)]
    total = operands[0].x + operands[1].x
    assert operands[0].count_wrong_elements(total) == 0
    total[[0, -1]] = 0, np.nan
    assert operands[0].count_wrong_elements(total) == 2
    assert operands[0].count_wrong_elements(operands[0].out) == 10_000


def test_wrong_elements_fail_the_command(monkeypatch):
    patch_sweep(monkeypatch, mismatch_count=7)
    result = run_bench()
    assert result.exit_code == 1
    assert "7 elements differ" in result.stderr


@pytest.mark.parametrize(
    ("cpu_percentages", "rank_count", "is_busy"),
    [([3, 5, 0, 100], 3, False), ([100, 0, 0, 0], 2, False), ([100, 0, 0, 0], 3, True), ([0, 0, 0, 0], 8, False)],
)
def test_a_warning_is_printed_when_other_programs_use_the_ranks_cores(
    monkeypatch, cpu_percentages, rank_count, is_busy
):
    patch_sweep(monkeypatch, mismatch_count=0)
    monkeypatch.setattr(load, "get_allowed_cpus", lambda: [0, 1, 2])
    monkeypatch.setattr(psutil, "cpu_percent", lambda seconds, percpu: cpu_percentages)
    result = run_bench("-n", rank_count, "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout)["ranks"] == rank_count
    assert ("too busy" in result.stderr) == is_busy


def test_a_job_whose_ranks_fail_raises_with_their_error_text():
    with (
        closing(BenchmarkJob(get_launch_command(2), "no_such_module:Frontend", 2)) as job,
        pytest.raises(BenchmarkJobError, match="no_such_module"),
    ):
        job.connect()


def test_a_job_starts_if_tmpdir_is_longer_than_the_path_of_a_socket_can_be(monkeypatch, tmp_path):
    long_directory = tmp_path / ("x" * 110)
    long_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long_directory))
    with closing(BenchmarkJob(get_launch_command(1), FRONTENDS["numpy"], 1)) as job:
        job.connect()


def test_a_job_that_hangs_reports_the_timeout(monkeypatch):
    monkeypatch.setattr("shoal.bench.job.TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("shoal.bench.job.EXIT_TIMEOUT_SECONDS", 0)
    with (
        closing(BenchmarkJob([sys.executable, "-c", "import signal; signal.pause()"], FRONTENDS["numpy"], 1)) as job,
        pytest.raises(BenchmarkJobError, match="no reply in 0 s"),
    ):
        job.connect()


@pytest.mark.parametrize(
    ("text", "size"), [("8", 8), ("8 B", 8), ("4K", 4096), ("4kib", 4096), ("4KB", 4000), (" 4.1 MB", 4_100_000)]
)
def test_parse_size_accepts_binary_and_decimal_suffixes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *((["-e", size], "is not a size") for size in ("", "0", "-4K", "4 xyz", "1,5M")),
        (["-b", "1M", "-e", "1K"], "is more than"),
        (["-e", "999T"], "do not fit in memory"),
        (["-d", "float31"], "float32"),
        (["-o", "band"], "not defined for dtype float32"),
        (["--plot", "picture.txt"], "must end in"),
        (["--plot", "nowhere/picture.png"], "does not exist"),
    ],
)
def test_an_invalid_argument_exits_with_code_2_and_the_cause(arguments, cause):
    result = run_bench(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_the_command_line_does_not_import_numpy_torch_or_matplotlib():
    script = "import sys, shoal.cli; assert not {'numpy', 'torch', 'matplotlib'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
