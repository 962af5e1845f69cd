"""The NumPy and torch APIs (frontends) and the `init` calls of one process share a job if they have the same ranks."""

import numpy as np
import pytest

import shoal
from shoal.runtime import process
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    SHORT_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
)


@pytest.mark.parametrize("is_torch_first", [False, True])
def test_frontends_share_a_job_but_not_their_order_of_calls_or_their_tags(run_torch_job, is_torch_first):
    def run_rank(context):
        import torch

        if is_torch_first:
            dist, world = context.init_torch(), context.init()
        else:
            world, dist = context.init(), context.init_torch()
        tensor, array = torch.full((1,), context.rank + 1.0), np.full(1, 10.0 * (context.rank + 1), np.float32)
        start_functions = [
            lambda: dist.all_reduce(tensor, async_op=True).wait,
            lambda: world.submit(world.all_reduce, array).result,
        ]
        if context.rank == 0:
            start_functions.reverse()
        for wait in [start() for start in start_functions]:
            wait()
        if context.rank:
            world.send(array + 1, 0)
            dist.send(tensor + 1, 0)
        else:
            dist.recv(tensor, 1)
            world.recv(array, 1)
        return len(process.runtime._jobs), tensor.item(), array.item()

    assert run_torch_job(2, run_rank) == [(1, 4, 31), (1, 3, 30)]


def test_the_monitor_follows_a_wait_from_one_frontend_into_another(run_torch_job):
    def run_rank(context):
        import torch

        world, dist = context.init(SHORT_TIMEOUT_SECONDS), context.init_torch()
        context.synchronize_ranks()
        if context.rank == 0:
            return catch_exception(world.recv, np.ones(1), 1)
        if context.rank == 1:
            return dist.recv(torch.ones(1), 2)
        context.wait_for_exit(0)
        return dist.send(torch.ones(1), 1)

    assert_faulty_ranks(run_torch_job(3, run_rank)[:1], shoal.RankStalled, 2)


def test_a_job_that_one_rank_has_closed_is_not_shared(run_job):
    def run_rank(context):
        first_world = context.init()
        if context.rank:
            first_world.close()
        with shoal.init(LONG_TIMEOUT_SECONDS, rank=context.rank, size=context.size) as second_world:
            assert_group_works(second_world)
            return len(process.runtime._jobs)

    assert run_job(2, run_rank) == [2, 1]


def test_a_new_world_may_number_the_ranks_of_an_open_one_differently(run_job):
    def run_rank(context):
        first_world = context.init()
        second_world = shoal.init(LONG_TIMEOUT_SECONDS, rank=(context.rank + 1) % 3, size=3)
        return first_world.all_gather_object(context.rank), second_world.all_gather_object(context.rank)

    assert run_job(3, run_rank) == [([0, 1, 2], [2, 0, 1])] * 3
