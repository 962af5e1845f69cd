"""Shrinking a group that spans hosts."""

import os
import signal
import threading

import numpy as np
import pytest

import shoal
from tests.support.cluster_pool import EXITED


@pytest.mark.parametrize(("first_killed", "second_killed"), [(0, 2), (3, 2)])
def test_survivors_on_several_hosts_agree_if_another_rank_dies_during_shrink(
    start_killable_job, first_killed, second_killed
):
    def run_rank(world):
        rank = world.rank
        if rank == first_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(shoal.RankDied):
            world.barrier()
        if rank == second_killed:
            delay_seconds = 0.002 * first_killed  # each case kills the rank at another point of `shrink`
            threading.Timer(delay_seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()
        while world.size > 2:
            world = world.shrink()
        return world.ranks, world.all_reduce(np.array([2**rank]))[0], world.agree(rank == world.ranks[0])

    survivors = tuple(rank for rank in range(4) if rank not in (first_killed, second_killed))
    expected = survivors, sum(2**rank for rank in survivors), False
    assert start_killable_job([0, 0, 1, 1]).run(run_rank) == [
        expected if rank in survivors else EXITED for rank in range(4)
    ]
