"""After a group has failed, its calls raise, other groups still work, and the survivors can initialize again."""

import numpy as np
import pytest

import shoal
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    SHORT_TIMEOUT_SECONDS,
    assert_group_works,
    catch_exception,
    set_timeout,
)


def cause_mismatch(context, world):
    return catch_exception(world.all_reduce, np.ones(1 + (context.rank == 1)))


def cause_deadlock(context, world):
    return catch_exception(world.recv, np.ones(1), (context.rank + 1) % context.size)


def cause_stall(context, world):
    return catch_exception(set_timeout(world, SHORT_TIMEOUT_SECONDS).barrier) if context.rank != 1 else None


def cause_interrupt(context, world):
    if context.rank == 1:
        context.interrupt_when_blocked()
        catch_exception(world.barrier)


def cause_death(context, world):
    return context.kill_process() if context.rank == 2 else catch_exception(world.barrier)


@pytest.mark.parametrize("cause_failure", [cause_mismatch, cause_deadlock, cause_stall, cause_interrupt, cause_death])
def test_a_failed_group_raises_its_first_failure_immediately_and_survivors_can_reinitialize(run_job, cause_failure):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        cause_failure(context, world)
        context.synchronize_ranks()
        calls = world.barrier, lambda: world.submit(world.barrier).result(), lambda: world.send(np.ones(1), 0)
        causes = {str(catch_exception(call)).splitlines()[0] for call in calls}
        world.close()
        survivor_count = context.size - 1 if cause_failure is cause_death else context.size
        with shoal.init(LONG_TIMEOUT_SECONDS, rank=context.rank, size=survivor_count) as new_world:
            assert_group_works(new_world)
        return causes

    rank_0_causes, rank_1_causes, _ = run_job(3, run_rank)
    assert len(rank_0_causes) == 1 and rank_0_causes == rank_1_causes


def test_the_failure_of_one_group_leaves_the_others_working(run_job):
    def run_rank(context):
        world = context.init()
        with world.split(0) as duplicate_group:
            assert isinstance(cause_mismatch(context, duplicate_group), shoal.CallMismatch)
        assert_group_works(world)

    run_job(3, run_rank)
