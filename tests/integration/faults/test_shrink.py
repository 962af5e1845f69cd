"""`Group.shrink`, `Group.agree` and torch's `shrink_group` on one host."""

import random
import signal
import threading
import time

import numpy as np
import pytest

import shoal
from shoal.comm.communicator import Communicator
from tests.support.assertions import (
    SHORT_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
    set_timeout,
)

SIGKILL_EXIT_CODE = -signal.SIGKILL


def sum_rank_bits(group):
    """Return the sum of 2 ** global_rank over the ranks of `group`, which shows which ranks took part."""
    return group.all_reduce(np.array([2.0 ** group.ranks[group.rank]]))[0]


@pytest.mark.parametrize("killed_ranks", [(0,), (2,), (0, 3), (0, 1, 3)])
def test_survivors_continue_in_their_original_order(run_job, killed_ranks):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank in killed_ranks:
            context.kill_process()
        assert isinstance(catch_exception(world.barrier), shoal.RankDied) and shoal.failure().ranks[0] in killed_ranks
        world = world.shrink()
        return world.rank, world.ranks, sum_rank_bits(world), shoal.failure()

    survivors = tuple(rank for rank in range(4) if rank not in killed_ranks)
    total = sum(2**rank for rank in survivors)
    assert run_job(4, run_rank) == [
        SIGKILL_EXIT_CODE if rank in killed_ranks else (survivors.index(rank), survivors, total, None)
        for rank in range(4)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_survivors_agree_even_if_more_ranks_die_during_the_shrink(run_job, seed):
    killed_ranks = random.Random(seed).sample(range(6), 3)

    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank == killed_ranks[0]:
            context.kill_process()
        catch_exception(world.barrier)
        if context.rank in killed_ranks:
            threading.Timer(random.Random(seed + context.rank).uniform(0, 0.01), context.kill_process).start()
        rank_history = []
        while world.size > 3:
            world = world.shrink()
            rank_history.append(world.ranks)
        return rank_history, sum_rank_bits(world)

    first_result, *other_results = (result for result in run_job(6, run_rank) if result != SIGKILL_EXIT_CODE)
    assert other_results == [first_result, first_result]
    assert first_result[1] == sum(2**rank for rank in range(6) if rank not in killed_ranks)


def test_shrinking_revokes_the_calls_in_which_other_ranks_are_blocked(run_job):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        error = catch_exception(world.recv, np.ones(1), 0) if context.rank else None
        assert_group_works(world.shrink())
        return error

    assert_faulty_ranks(run_job(3, run_rank)[1:], shoal.Revoked, 0)


def test_agree_returns_the_logical_and_over_the_survivors_even_in_a_failed_group(run_job):
    def run_rank(context):
        world = context.init()
        initial_results = world.agree(True), world.agree(context.rank != 0)
        if context.rank == 0:
            context.kill_process()
        catch_exception(world.barrier)
        return *initial_results, world.agree(True), world.agree(context.rank != 2)

    assert run_job(3, run_rank)[1:] == [(True, False, True, False)] * 2


def test_init_succeeds_on_a_slow_rank_after_a_peer_has_started_to_shrink_the_group(run_job):
    def run_rank(context):
        def run_call_and_wait_for_revocation(comm, *args):
            del Communicator.run_call  # removes this patch, which exposes the inherited method
            comm.run_call(*args)
            while not comm.get_failure():
                time.sleep(0.001)
            comm.check_usable()

        if context.rank:
            set_attribute(Communicator, "run_call", run_call_and_wait_for_revocation)
        return sum_rank_bits(context.init().shrink())

    assert run_job(2, run_rank) == [3, 3]


def test_a_rank_in_agree_gets_false_while_another_shrinks(run_job):
    def run_rank(context):
        world = context.init()
        is_agreed = world.agree(True) if context.rank else False
        return is_agreed, world.shrink().ranks

    assert run_job(3, run_rank) == [(False, (0, 1, 2))] * 3


@pytest.mark.parametrize("stalled_rank", [0, 2])
def test_a_majority_excludes_an_unresponsive_rank_which_raises_when_it_resumes(run_job, stalled_rank):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank == stalled_rank:
            context.wait_for_exit()
            return catch_exception(world.barrier), catch_exception(world.shrink)
        catch_exception(set_timeout(world, SHORT_TIMEOUT_SECONDS / 2).barrier)
        return sum_rank_bits(world.shrink())

    results = run_job(3, run_rank)
    assert_faulty_ranks(results.pop(stalled_rank), shoal.RankStalled, stalled_rank)
    assert results == [7 - 2**stalled_rank] * 2


def test_half_of_the_ranks_cannot_exclude_the_other_half_while_it_is_alive(run_job):
    def run_rank(context):
        world = context.init(SHORT_TIMEOUT_SECONDS / 5)
        return context.wait_for_exit() if context.rank else catch_exception(world.shrink)

    error, _ = run_job(2, run_rank)
    assert_faulty_ranks([error], shoal.RankStalled, 1)
    assert "majority" in str(error)


def test_ddp_continues_in_a_shrunk_group(run_torch_job):
    def run_rank(context):
        import torch

        dist = context.init_torch()
        layer = torch.nn.Linear(1, 1, bias=False)
        model = torch.nn.parallel.DistributedDataParallel(layer)
        context.synchronize_ranks()
        if context.rank == 0:
            context.kill_process()
        catch_exception(model(torch.ones(1)).backward)
        assert dist.shrink_group(list(shoal.failure().ranks)) is dist.group.WORLD
        layer.zero_grad()
        del model
        model = torch.nn.parallel.DistributedDataParallel(layer)
        model(torch.tensor([float(context.rank)])).backward()
        pair_group, tensor = dist.new_group([0, 2]), torch.tensor([float(context.rank)])
        if dist.get_rank() != 1:
            dist.broadcast(tensor, 2, pair_group)
        result = dist.get_rank(), dist.get_world_size(), layer.weight.grad.item(), tensor.item()
        dist.destroy_process_group()
        return result

    assert run_torch_job(4, run_rank) == [SIGKILL_EXIT_CODE, (0, 3, 2, 3), (1, 3, 2, 2), (2, 3, 2, 3)]


def test_a_torch_subgroup_excludes_a_live_rank_and_keeps_the_global_ranks(run_torch_job):
    def run_rank(context):
        import torch

        dist = context.init_torch()
        group, tensor = dist.new_group([1, 2, 3]), torch.tensor([float(context.rank)])
        if context.rank in (1, 3):
            group = dist.shrink_group([1], group)
            assert dist.get_process_group_ranks(group) == [1, 3]
            dist.broadcast(tensor, 3, group)
        dist.all_reduce(tensor)
        return tensor.item()

    assert run_torch_job(4, run_rank) == [8] * 4
