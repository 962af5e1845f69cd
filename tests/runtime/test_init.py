"""Calling `shoal.init()` more than once in a process. Each call returns a new handle (`Group`) to the same world."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shoal
from tests.support.assertions import LONG_TIMEOUT_SECONDS, assert_faulty_ranks, assert_group_works, catch_exception


def test_a_second_init_needs_no_other_rank_and_shares_messages_calls_and_splits(run_job):
    def run_rank(context):
        first_handle = context.init()
        handles = [first_handle, shoal.init()] if context.rank else [first_handle, first_handle]
        if context.rank == 0:
            first_handle.send_object("across", 1)
        for handle in handles:
            assert_group_works(handle)
            assert_group_works(handle.split(0))
        return context.rank and handles[1].recv_object(0)

    assert run_job(2, run_rank) == [0, "across"]


def test_only_closing_the_last_handle_leaves_the_job_and_a_closed_handle_raises(run_job):
    def run_rank(context):
        world = context.init()
        if context.rank:
            assert_group_works(world)
            return catch_exception(world.barrier)
        with shoal.init() as second_handle:
            second_handle.close()
        for call in (
            second_handle.barrier,
            second_handle.broadcast_object,
            second_handle.recv_object,
            lambda: second_handle.send(np.ones(1), 1),
            lambda: second_handle.submit(second_handle.barrier),
        ):
            with pytest.raises(shoal.Error, match="is closed"):
                call()
        assert_group_works(world)
        shoal.init()  # an unreferenced handle does not keep the world open
        return world.close()

    assert_faulty_ranks(run_job(2, run_rank)[1:], shoal.RankDied, 0)


def test_a_world_stays_open_when_its_handles_are_garbage_collected(run_job):
    def run_rank(context):
        world = shoal.init(LONG_TIMEOUT_SECONDS)
        if context.rank:
            del world
            gc.collect()
            shoal.init(rank=0, size=1).close()
            world = shoal.init()
        assert_group_works(world)

    run_job(2, run_rank)


def test_after_a_failure_init_makes_a_new_world(run_job):
    def run_rank(context):
        failed_world = context.init()
        assert isinstance(catch_exception(failed_world.all_reduce, np.ones(1 + context.rank)), shoal.CallMismatch)
        assert_group_works(shoal.init(LONG_TIMEOUT_SECONDS))

    run_job(2, run_rank)


def test_init_without_arguments_returns_the_world_that_has_explicit_ranks(run_job):
    def run_rank(context):
        with shoal.init(LONG_TIMEOUT_SECONDS, rank=1 - context.rank, size=2):
            return shoal.init().rank

    assert run_job(2, run_rank) == [1, 0]


def test_threads_that_init_concurrently_get_one_world(run_job):
    def run_rank(context):
        with ThreadPoolExecutor() as executor:
            assert_group_works(list(executor.map(shoal.init, [LONG_TIMEOUT_SECONDS] * (1 + 2 * context.rank)))[-1])

    run_job(2, run_rank)
