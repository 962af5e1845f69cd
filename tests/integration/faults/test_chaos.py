"""Jobs with a random fault. CHAOS_SEEDS is the number of jobs, and CHAOS_FIRST is the first seed."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal.testing.rank_pool import RankPoolError
from tests.integration.faults import chaos

SEED_COUNT, FIRST_SEED = int(os.environ.get("CHAOS_SEEDS", 36)), int(os.environ.get("CHAOS_FIRST", 0))
CONCURRENT_JOB_COUNT = 7  # the jobs mostly wait for timeouts


@pytest.mark.timeout(300 + SEED_COUNT)
def test_every_call_returns_the_correct_result_or_names_the_faulty_rank(run_job):
    def is_seed_failing(seed):
        scenario = chaos.generate_scenario(seed)
        try:
            chaos.check_errors(scenario, run_job(scenario.size, chaos.run_scenario, scenario))
        except (AssertionError, RankPoolError) as error:
            print(f"{scenario}: {error}", flush=True)
            return True
        return False

    with ThreadPoolExecutor(CONCURRENT_JOB_COUNT) as executor:
        failure_count = sum(executor.map(is_seed_failing, range(FIRST_SEED, FIRST_SEED + SEED_COUNT)))
    assert not failure_count, f"{failure_count} of {SEED_COUNT} seeds failed"
