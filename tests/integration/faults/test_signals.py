"""Ctrl-C, signal handlers and forks while a call is pending."""

import itertools
import os
import signal
import sys
import threading
from contextlib import suppress

import numpy as np
import pytest

import shoal
from shoal.comm import communicator
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
)

BLOCKING_CALLS = {
    "call": lambda world: world.barrier(),
    "future": lambda world: world.submit(world.barrier).result(),
    "receive": lambda world: world.recv(np.ones(1), 1),
    "send": lambda world: world.isend(np.ones(100_000), 1).result(),
    "close": lambda world: (world.submit(world.barrier), world.close()),
}


@pytest.mark.parametrize("wait_name", BLOCKING_CALLS)
def test_ctrl_c_interrupts_a_wait_and_fails_the_group_on_every_rank(run_job, wait_name):
    def run_rank(context):
        world = context.init()
        if context.rank:
            context.wait_for_exit()
            return catch_exception(world.barrier)
        context.interrupt_when_blocked()
        return catch_exception(BLOCKING_CALLS[wait_name], world)

    interrupt_error, error = run_job(2, run_rank)
    assert isinstance(interrupt_error, KeyboardInterrupt)
    assert_faulty_ranks([error], shoal.Error, 0)


ASYNC_CALLS = {
    "submit": lambda group: group.submit(group.all_reduce, np.ones(3)),
    "irecv": lambda group: group.irecv(np.ones(3), 1),
    "isend": lambda group: group.isend(np.ones(30_000), 1),
}


@pytest.mark.parametrize("call_name", ASYNC_CALLS)
def test_a_group_closes_after_ctrl_c_at_any_point_of_starting_a_call(run_job, call_name):
    def interrupt_start(group, event_index):
        """Raise at profiler event `event_index` of the call's start, and return whether there was such an event."""
        event_counter = itertools.count()

        def raise_at_event(_frame, event, _argument):
            # Python runs signal handlers at these events.
            if event in ("call", "c_return") and next(event_counter) == event_index:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt), group:
            sys.setprofile(raise_at_event)
            ASYNC_CALLS[call_name](group)
            sys.setprofile(None)
            raise KeyboardInterrupt
        return next(event_counter) > event_index

    def run_rank(context):
        world = context.init()
        for event_index in itertools.count():
            group = world.split(0)
            if not world.broadcast_object(context.rank == 0 and interrupt_start(group, event_index)):
                return event_index
            group.close()
        return None

    assert run_job(2, run_rank)[0] > 20


def test_ctrl_c_interrupts_the_initialization_of_a_job(run_job):
    def run_rank(context):
        if context.rank == 1:
            context.call_when_blocked(context.synchronize_ranks)
        else:
            context.synchronize_ranks()  # rank 1 enters this barrier only once it is blocked in `init`
        if context.rank == 0:
            context.interrupt_when_blocked()
        return context.wait_for_exit() if context.rank == 2 else catch_exception(context.init)

    interrupt_error, error, _ = run_job(3, run_rank)
    assert isinstance(interrupt_error, KeyboardInterrupt)
    assert_faulty_ranks([error], shoal.Error, 0)


@pytest.mark.parametrize("interrupted_rank", [0, 1])
def test_ctrl_c_during_the_creation_of_a_subgroup_raises_on_a_rank_that_joins_later(run_job, interrupted_rank):
    def run_rank(context):
        comm = context.init()._comm
        if context.rank == interrupted_rank:
            context.interrupt_when_blocked()
        else:
            context.wait_for_exit()
        return catch_exception(comm.create_subgroup, [0, 1], "key", "pair", LONG_TIMEOUT_SECONDS)

    errors = run_job(2, run_rank)
    assert isinstance(errors.pop(interrupted_rank), KeyboardInterrupt)
    assert_faulty_ranks(errors, shoal.Error, interrupted_rank)


@pytest.mark.parametrize("wait_name", BLOCKING_CALLS)
@pytest.mark.parametrize("closing_context", ["handler", "thread"])
def test_closing_a_group_during_a_wait_ends_the_wait_and_notifies_the_peers(run_job, wait_name, closing_context):
    def close_in_except_block(world):
        try:
            raise TimeoutError
        except TimeoutError:
            world.close()

    def run_rank(context):
        world = context.init()
        if context.rank:
            context.wait_for_exit()
            return catch_exception(world.barrier)
        set_attribute(communicator, "CLOSE_TIMEOUT_SECONDS", 0.2)
        thread = threading.Thread(target=close_in_except_block, args=[world])
        context.call_when_blocked(thread.start if closing_context == "thread" else lambda: close_in_except_block(world))
        if wait_name == "close":
            BLOCKING_CALLS[wait_name](world)
        else:
            assert isinstance(error := catch_exception(BLOCKING_CALLS[wait_name], world), RuntimeError), repr(error)
        return closing_context == "thread" and thread.join()

    error = run_job(2, run_rank)[1]
    assert isinstance(error, shoal.Error) and error.ranks == (0,)


@pytest.mark.parametrize("wait_name", ["call", "future", "receive"])
def test_a_signal_handler_may_use_another_group_during_a_wait(run_job, wait_name):
    def run_rank(context):
        world = context.init()
        other_group = world.split(0)
        if context.rank == 0:
            threading.Timer(LONG_TIMEOUT_SECONDS, lambda: None).start()  # no deadlock is reported while a thread runs
            context.call_when_blocked(lambda: assert_group_works(other_group))
            BLOCKING_CALLS[wait_name](world)
        else:
            assert_group_works(other_group)
            world.send(np.ones(1), 0) if wait_name == "receive" else world.barrier()
        assert_group_works(world)

    run_job(2, run_rank)


@pytest.mark.parametrize("wait_name", ["call", "future"])
def test_a_call_in_a_signal_handler_is_ordered_after_the_interrupted_call_of_its_group(run_job, wait_name):
    def run_rank(context):
        world, array = context.init(), np.full(9, 1 + context.rank)
        if context.rank == 0:
            context.call_when_blocked(lambda: (context.synchronize_ranks(), world.all_reduce(array)))
        else:
            context.synchronize_ranks()
        BLOCKING_CALLS[wait_name](world)
        if context.rank:
            world.all_reduce(array)
        assert_group_works(world)
        return array[0]

    assert run_job(2, run_rank) == [3, 3]


@pytest.mark.parametrize("interrupted_rank", [0, 1])
def test_a_signal_handler_may_communicate_while_the_first_message_opens_a_channel(run_job, interrupted_rank):
    def run_rank(context):
        world = context.init()
        job_file = world._comm.owner.header.file
        map_range = job_file.map_range

        def transfer_message(tag):
            message = np.array([-1 if context.rank else tag])
            world.recv(message, 0, tag) if context.rank else world.send(message, 1, tag)
            assert message[0] == tag

        def map_after_signal(*arguments):
            set_attribute(job_file, "map_range", map_range)
            signal.raise_signal(signal.SIGALRM)
            return map_range(*arguments)

        signal.signal(signal.SIGALRM, lambda *_: transfer_message(1))
        if context.rank == interrupted_rank:
            set_attribute(job_file, "map_range", map_after_signal)
        context.synchronize_ranks()
        transfer_message(2)
        if context.rank != interrupted_rank:
            transfer_message(1)
        assert job_file.map_range == map_range  # the signal was raised
        return world._comm.process.incoming_channel_count

    assert run_job(2, run_rank) == [0, 1]


def test_a_signal_handler_may_send_during_a_send(run_job):
    def run_rank(context):
        world, array, heartbeats = context.init(), np.zeros(100_000), []
        heartbeat_group = world.split(0)

        def send_heartbeat(*_):
            heartbeat_group.send(np.array([len(heartbeats)]), 1)
            heartbeats.append(None)
            signal.setitimer(signal.ITIMER_REAL, 0.001 if len(heartbeats) < 50 else 0)  # 0 stops the timer

        if context.rank == 0:
            signal.signal(signal.SIGALRM, send_heartbeat)
            signal.setitimer(signal.ITIMER_REAL, 0.001)
        while array[0] < 50:
            array[0] = len(heartbeats)
            world.recv(array, 0) if context.rank else world.send(array, 1)
        received_heartbeats = np.full((50, 1), -1)
        if context.rank == 1:
            for heartbeat in received_heartbeats:
                heartbeat_group.recv(heartbeat, 0)
        return received_heartbeats.ravel().tolist()

    assert run_job(2, run_rank)[1] == list(range(50))


def test_a_forked_child_can_neither_use_nor_corrupt_its_parents_group(run_job):
    def run_rank(context):
        world, array = context.init(), np.zeros(1)
        if context.rank:
            context.synchronize_ranks()
            world.send(np.ones(1), 0)
            world.barrier()
            return assert_group_works(world)
        futures = world.irecv(array, 1), world.submit(world.barrier)
        if not (child_pid := os.fork()):
            try:
                signal.alarm(LONG_TIMEOUT_SECONDS)
                errors = [catch_exception(call) for call in (world.barrier, *(future.result for future in futures))]
                world.close()
                os._exit(0 if all("forked" in str(error) for error in errors) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child_pid, 0) == (child_pid, 0)
        context.synchronize_ranks()
        assert [future.result() for future in futures] == [1, None]
        return assert_group_works(world)

    run_job(2, run_rank)


def test_a_forked_child_that_keeps_running_does_not_hide_its_parents_death(run_job):
    def run_rank(context):
        world = context.init()
        context.synchronize_ranks()
        if context.rank == 0:
            return catch_exception(world.barrier)
        if os.fork():
            context.kill_process()
        signal.alarm(LONG_TIMEOUT_SECONDS)
        context.wait_for_exit(0)
        os._exit(0)

    assert_faulty_ranks(run_job(2, run_rank)[:1], shoal.RankDied, 1)
