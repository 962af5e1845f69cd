"""`wait_for_ranks` polls a condition, and reports the deaths, stalls and deadlocks of the ranks that block it."""

import pytest

import shoal
from shoal.core.polling import poll_until
from shoal.runtime.job import get_job, wait_for_ranks
from tests.support.assertions import SHORT_TIMEOUT_SECONDS, assert_faulty_ranks, catch_exception, set_timeout


@pytest.mark.parametrize(
    ("fault", "error_type", "faulty_ranks"),
    [("death", shoal.RankDied, [1]), ("stall", shoal.RankStalled, [1]), ("cycle", shoal.Deadlock, [0, 1])],
)
def test_a_wait_is_published_and_names_the_rank_that_blocks_it(run_job, fault, error_type, faulty_ranks):
    def run_rank(context):
        world = context.init()
        if context.rank == 0:
            if fault == "stall":
                set_timeout(world, SHORT_TIMEOUT_SECONDS / 3)
            return catch_exception(wait_for_ranks, world._comm, "the lock", lambda: [1])
        poll_until(lambda: "the lock" in str(get_job(world._comm).registry.read(0, "waits")) or shoal.failure())
        if fault == "death":
            context.kill_process()
        return catch_exception(world.barrier) if fault == "cycle" else context.wait_for_exit(0)

    error = run_job(2, run_rank)[0]
    assert_faulty_ranks([error], error_type, *faulty_ranks)
    assert "the lock" in str(error)


def test_a_rank_that_exits_after_it_has_unblocked_a_wait_is_not_a_failure(run_job):
    def run_rank(context):
        def get_blocking_ranks():
            has_monitor_checked = get_job(world._comm).registry.read(0, "waits")
            return [] if has_monitor_checked else [1]

        world = context.init()
        if context.rank == 1:
            return world.close()
        context.wait_for_exit(1)
        get_job(world._comm).registry.publish("waits", None)
        return wait_for_ranks(world._comm, "the lock", get_blocking_ranks)

    assert run_job(2, run_rank) == [None, None]
