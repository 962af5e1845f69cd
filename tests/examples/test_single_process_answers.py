import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("example", "rank_count", "options"),
    [("heat", 1, ["--side", "20"]), ("heat", 3, ["--side", "20"]), ("tensor_parallel", 3, [])],
)
def test_an_example_matches_a_single_process_with_uneven_partitions(example, rank_count, options):
    launcher = ["-m", "shoal", "run", "-n", str(rank_count)] if rank_count > 1 else []
    command = [sys.executable, *launcher, "-m", f"shoal.examples.{example}", *options]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"ranks: {rank_count}, with the same answer as a single process" in result.stdout
