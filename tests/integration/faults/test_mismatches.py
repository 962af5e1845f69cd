"""Ranks that make different calls all raise `CallMismatch`, which names the rank that differs."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import shoal
from tests.support.assertions import assert_faulty_ranks, assert_group_works, catch_exception

MISMATCHED_CALLS = {
    "broadcast(float64[7], root=0)": lambda world: world.broadcast(np.ones(7)),
    "broadcast(int64[4], root=0)": lambda world: world.broadcast(np.ones(4, np.int64)),
    "broadcast(float64[4], root=1)": lambda world: world.broadcast(np.ones(4), 1),
    "all_reduce(float64[300000], sum)": lambda world: world.all_reduce(np.ones(300_000)),
    "barrier()": lambda world: world.submit(world.barrier).result(),
}


def make_majority_call(world):
    world.broadcast(np.ones(4))


@pytest.mark.parametrize("description", MISMATCHED_CALLS)
def test_each_ranks_mismatch_error_has_both_calls_and_the_local_call_site(run_job, description):
    def run_rank(context):
        make_call = MISMATCHED_CALLS[description] if context.rank == 2 else make_majority_call
        return catch_exception(make_call, context.init())

    errors = run_job(3, run_rank)
    assert_faulty_ranks(errors, shoal.CallMismatch, 2)
    for message in map(str, errors):
        assert message.startswith(f'rank 2 called {description} as call 1 of group "world"')
        assert "The other ranks called broadcast(float64[4], root=0)." in message
        assert message.endswith("in the same order.")
    line_number = make_majority_call.__code__.co_firstlineno + 1
    assert f"{__file__}:{line_number}\n    world.broadcast(np.ones(4))" in str(errors[0])


def test_a_mismatch_reports_that_two_threads_made_the_calls(run_job):
    def run_rank(context):
        world = context.init()
        if context.rank:
            return str(catch_exception(world.barrier))
        with ThreadPoolExecutor() as executor:
            return str(executor.submit(catch_exception, world.all_reduce, np.ones(1)).result())

    assert ["more than one thread" in text for text in run_job(2, run_rank)] == [True, False]


@pytest.mark.parametrize("should_retry", [False, True])
def test_a_call_that_only_some_ranks_reject_is_a_mismatch(run_job, should_retry):
    def run_rank(context):
        world = context.init()
        if context.rank % 2:
            assert isinstance(catch_exception(world.all_reduce, np.ones(4), "invalid_op"), ValueError)
        context.synchronize_ranks()
        if context.rank % 2 and not should_retry:
            context.wait_for_exit(0, 2)
        return catch_exception(world.all_reduce, np.ones(4))

    errors = run_job(4, run_rank)
    assert_faulty_ranks(errors, shoal.CallMismatch, 1, 3)
    assert "invalid_op" in str(errors[0])


def test_a_call_that_every_rank_rejects_leaves_the_group_usable(run_job):
    def run_rank(context):
        world = context.init()
        assert isinstance(catch_exception(world.all_reduce, np.ones(4), "invalid_op"), ValueError)
        assert_group_works(world)

    run_job(3, run_rank)


def test_a_message_of_another_length_names_its_sender(run_job):
    def run_rank(context):
        world = context.init()
        if context.rank:
            return catch_exception(world.send, np.ones(100_000), 0)
        return catch_exception(world.recv, np.ones(3), 1)

    assert_faulty_ranks(run_job(2, run_rank), shoal.CallMismatch, 1)


@pytest.mark.parametrize(
    "error_type", [shoal.Error, shoal.RankDied, shoal.RankStalled, shoal.CallMismatch, shoal.Deadlock]
)
def test_an_error_is_a_runtime_error_that_survives_pickling(error_type):
    unpickled_error = pickle.loads(pickle.dumps(error_type("ranks 1, 3 failed\n  Restart them.", [1, 3])))
    assert_faulty_ranks([unpickled_error], error_type, 1, 3)
    assert str(unpickled_error).endswith("\n  Restart them.")
    assert isinstance(unpickled_error, shoal.Error) and isinstance(unpickled_error, RuntimeError)


def test_a_mismatch_of_two_ranks_describes_an_object_call_and_reports_that_neither_is_in_the_majority(run_job):
    def run_rank(context):
        world = context.init()
        return catch_exception(world.barrier if context.rank else world.broadcast_object)

    for error in run_job(2, run_rank):
        assert "Rank 0 called broadcast(an object, root=0)." in str(error)
        assert "Neither call is in the majority" in str(error)
