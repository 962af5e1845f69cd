"""The programs of `training.py`, with ranks that `chaos.py` kills at random times and `shoal run` replaces."""

from functools import cache

import pytest

from tests.recovery.chaos import run_with_kills

STEP_RANK_AND_KILL_COUNTS = {"heat": (100, 4, 5), "torch": (12, 3, 2)}
run_without_kills = cache(run_with_kills)


@pytest.mark.parametrize("host_count", [1, 2])
@pytest.mark.parametrize("program_name", STEP_RANK_AND_KILL_COUNTS)
def test_kills_at_random_times_give_results_bitwise_equal_to_a_run_without_kills(request, program_name, host_count):
    step_count, rank_count, max_kills = STEP_RANK_AND_KILL_COUNTS[program_name]
    hosts = tuple(request.getfixturevalue("cluster").hosts[:host_count]) if host_count > 1 else ()
    # Three ranks are summed in the same order on one host as on two, so one reference run serves both.
    expected = run_without_kills(program_name, step_count, rank_count, hosts=hosts if rank_count > 3 else ())
    actual = run_with_kills(program_name, step_count, rank_count, max_kills=max_kills, seed=len(hosts), hosts=hosts)
    assert (actual.exit_code, len(actual.digests)) == (0, rank_count), actual.stderr
    assert actual.digests == expected.digests
    assert actual.stderr.count("is replaced") == actual.kill_count > 0
