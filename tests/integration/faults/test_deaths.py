"""A rank that is killed, raises or exits early is named in the error of every rank that waits for it."""

import os
import signal
import sys

import numpy as np
import pytest

import shoal
from shoal.runtime import job
from shoal.runtime.bootstrap.attempt import BootstrapAttempt
from shoal.transport.shm.job_header import JobHeader
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
)
from tests.support.jobs import SimulatedCrash

CALLS = {
    "all_reduce": lambda world: world.all_reduce(np.ones(300_000)),
    "future": lambda world: world.submit(world.barrier).result(),
    "recv": lambda world: world.recv(np.ones(1), 1),
    "recv from any": lambda world: world.recv(np.ones(1)),
    "large send": lambda world: world.send(np.ones(100_000), 1),
    "split": lambda world: world.split(0),
}


@pytest.mark.parametrize("call_name", CALLS)
def test_a_death_raises_on_every_survivor_in_every_kind_of_wait(run_job, call_name):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        return context.kill_process() if context.rank == 1 else catch_exception(CALLS[call_name], world)

    first_error, exit_code, last_error = run_job(3, run_rank)
    assert exit_code == -signal.SIGKILL
    assert_faulty_ranks([first_error, last_error], shoal.RankDied, 1)
    assert str(first_error).startswith("rank 1 died, so ")


def test_a_death_names_the_global_rank_and_does_not_affect_the_other_groups(run_job):
    def run_rank(context):
        pair_group = context.init().split(context.rank // 2)
        context.synchronize_ranks()
        if context.rank == 3:
            context.kill_process()
        context.wait_for_exit(3)
        return catch_exception(pair_group.barrier) if context.rank == 2 else assert_group_works(pair_group)

    assert_faulty_ranks(run_job(4, run_rank)[2:3], shoal.RankDied, 3)


@pytest.mark.parametrize("has_launcher_log", [False, True])
def test_a_death_during_initialization_raises_before_the_last_rank_has_joined(run_job, has_launcher_log):
    def run_rank(context):
        def kill_process_if_both_joined(header, _local_rank):
            return header.get_counter("joined_count").value > 1 and context.kill_process()

        if context.rank == 2:
            return context.wait_for_exit()
        if not has_launcher_log:
            del os.environ["SHOAL_STORE"]
        # Each patched method is first called once the rank has published its presence.
        if context.rank == 1 and has_launcher_log:
            set_attribute(BootstrapAttempt, "check_ranks", lambda *_: context.kill_process())
        elif context.rank == 1:
            set_attribute(JobHeader, "has_exited", kill_process_if_both_joined)
        return catch_exception(context.init)

    assert_faulty_ranks(run_job(3, run_rank)[:1], shoal.RankDied, 1)


@pytest.mark.parametrize("has_pending_call", [False, True])
def test_ranks_that_exit_because_of_a_death_propagate_the_root_cause(run_job, has_pending_call):
    def run_rank(context):
        world = context.init()
        lower_pair, upper_pair = world.split(context.rank < 2), world.split(context.rank > 0)
        context.synchronize_ranks()
        if context.rank == 0:
            context.kill_process()
        if context.rank == 2:
            context.wait_for_exit()
            return catch_exception(upper_pair.barrier)
        with pytest.raises(shoal.RankDied), upper_pair:
            if has_pending_call:
                upper_pair.submit(upper_pair.barrier)
            lower_pair.barrier()
        return None

    assert_faulty_ranks(run_job(3, run_rank)[2:], shoal.RankDied, 0)


@pytest.mark.parametrize("call_name", ["all_reduce", "recv from any"])
def test_the_error_includes_the_exception_after_which_a_rank_closed_the_group(run_job, call_name):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank != 1:
            return catch_exception(CALLS[call_name], world)
        with pytest.raises(KeyError), world:
            raise KeyError("no such batch")
        return None

    errors = run_job(3, run_rank)[::2]
    assert_faulty_ranks(errors, shoal.RankDied, 1)
    assert "after an exception" in str(errors[0]).splitlines()[0]
    assert "Rank 1 raised KeyError: 'no such batch'" in str(errors[0])


def test_an_exception_whose_str_method_raises_propagates_and_is_reported_by_its_type(run_job):
    class UnprintableError(Exception):
        def __str__(self):
            return self.missing_attribute

    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank == 0:
            return catch_exception(world.barrier)
        with pytest.raises(UnprintableError), world:
            raise UnprintableError
        return None

    error, _ = run_job(2, run_rank)
    assert "Rank 1 raised UnprintableError" in str(error)


@pytest.mark.parametrize(
    ("exit_error", "expected_text"), [(SimulatedCrash, "uncaught exception"), (SystemExit, "exited or closed")]
)
def test_a_rank_that_exits_early_is_reported_with_its_exit_reason(run_job, exit_error, expected_text):
    def run_rank(context):
        world = context.init()
        if context.rank:
            raise exit_error
        context.wait_for_exit()
        return catch_exception(world.barrier)

    error, _ = run_job(2, run_rank)
    assert_faulty_ranks([error], shoal.RankDied, 1)
    assert expected_text in str(error)


@pytest.mark.parametrize("length", [1, 30_000])
def test_a_call_that_a_peer_completed_before_it_failed_the_group_succeeds(run_job, length):
    def run_rank(context):
        world, x = context.init(), np.full(length, context.rank + 1, np.float32)
        if context.rank == 0:
            context.call_when_blocked(lambda: (context.synchronize_ranks(), context.wait_for_exit()))
            return world.all_gather(x)[-1], catch_exception(world.barrier)
        context.synchronize_ranks()
        world.all_gather(x)
        return world._comm.interrupt_group()

    (last_element, error), _ = run_job(2, run_rank)
    assert last_element == 2
    assert error.ranks == (1,)


def test_a_message_can_be_received_after_its_sender_has_died(run_job):
    def run_rank(context):
        world, array = context.init(), np.full(5, context.rank)
        if context.rank:
            world.send(array, 0)
            context.kill_process()
        context.wait_for_exit()
        world.recv(array, 1)
        return array[0]

    assert run_job(2, run_rank)[0] == 1


@pytest.mark.parametrize("closes_group", [False, True])
def test_a_rank_that_exits_with_calls_pending_finishes_them_first(run_job, closes_group):
    def run_rank(context):
        set_attribute(job, "CLOSE_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
        world, array, message = context.init(), np.ones(300_000), np.full(100_000, context.rank)
        if context.rank:
            world.submit(world.all_reduce, array)
            world.isend(message, 0)
            world.irecv(np.ones(1), 0)
            context.synchronize_ranks()
            if closes_group:
                with world:
                    sys.exit(0)
            sys.exit(0)
        context.synchronize_ranks()
        world.all_reduce(array)
        world.recv(message, 1)
        return array[-1], message[-1]

    assert run_job(2, run_rank) == [(2, 1), 0]


def test_a_rank_exits_cleanly_even_if_its_pending_calls_can_never_finish(run_job):
    def run_rank(context):
        set_attribute(job, "CLOSE_TIMEOUT_SECONDS", 0.1)
        world = context.init()
        if context.rank:
            world.submit(world.all_reduce, np.ones(300_000))
            sys.exit(0)
        context.wait_for_exit()
        return catch_exception(world.all_reduce, np.ones(300_000))

    error, exit_code = run_job(2, run_rank)
    assert exit_code == 0
    assert_faulty_ranks([error], shoal.RankDied, 1)
