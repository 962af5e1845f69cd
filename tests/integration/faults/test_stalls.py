"""Timeouts, warnings about long waits, and deadlocks."""

import logging.handlers
import os
import socket
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.health import monitor
from shoal.transport.shm.job_header import STACK_TIMEOUT_SECONDS
from tests.support.assertions import (
    SHORT_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
    set_timeout,
)


def test_a_stall_raises_at_the_timeout_with_the_late_ranks_host_pid_and_stack(run_job):
    def load_next_batch(context):
        context.wait_for_exit()

    def run_rank(context):
        world = context.init(SHORT_TIMEOUT_SECONDS)
        context.synchronize_ranks()
        if context.rank == 1:
            return load_next_batch(context) or os.getpid()
        start_time = time.monotonic()
        return catch_exception(world.barrier), time.monotonic() - start_time

    (error, elapsed_seconds), pid = run_job(2, run_rank)
    assert_faulty_ranks([error], shoal.RankStalled, 1)
    assert elapsed_seconds >= SHORT_TIMEOUT_SECONDS
    assert f"pid {pid} on {socket.gethostname()}" in str(error)
    assert "load_next_batch" in str(error)


def test_a_chain_of_waits_across_groups_and_receives_is_traced_to_the_stopped_rank(run_job):
    def run_rank(context):
        world = context.init()
        pair_group, other_group = world.split(context.rank // 2), world.split(0)
        context.synchronize_ranks()
        if context.rank == 3:
            context.stop_process()
        context.wait_for_exit(3)
        # Each rank times out while the next one is still waiting for the stopped rank's stack.
        timeout_seconds = 2 * SHORT_TIMEOUT_SECONDS - STACK_TIMEOUT_SECONDS * context.rank
        group = set_timeout(other_group if context.rank == 1 else pair_group, timeout_seconds)
        return catch_exception(group.recv, np.ones(1), 2) if context.rank == 1 else catch_exception(group.barrier)

    errors = run_job(4, run_rank)[:3]
    assert_faulty_ranks(errors, shoal.RankStalled, 3)
    assert "does not answer" in str(errors[2])


def test_a_rank_that_computes_is_the_root_cause_even_if_it_has_an_asynchronous_call_pending(run_job):
    def run_rank(context):
        world = context.init()
        other_group = world.split(0)
        context.synchronize_ranks()
        if context.rank:
            return catch_exception(other_group.barrier)
        future = set_timeout(world, SHORT_TIMEOUT_SECONDS).submit(world.barrier)
        while not future.done():
            time.sleep(0.05)
        error = catch_exception(future.result)
        other_group.close()
        return error

    assert_faulty_ranks(run_job(2, run_rank)[:1], shoal.RankStalled, 0)


def test_a_rank_that_never_joins_is_named_at_the_timeout(run_job):
    def run_rank(context):
        return context.wait_for_exit() if context.rank == 1 else catch_exception(shoal.init, SHORT_TIMEOUT_SECONDS)

    assert_faulty_ranks(run_job(2, run_rank)[:1], shoal.RankStalled, 1)


@pytest.mark.parametrize("length", [1, 300_000])
def test_an_asynchronous_call_that_is_never_awaited_does_not_block_the_peers(run_job, length):
    def run_rank(context):
        world, array = context.init(), np.ones(length)
        if context.rank == 0:
            world.submit(world.all_reduce, array)
        context.synchronize_ranks()
        return context.wait_for_exit() if context.rank == 0 else world.all_reduce(array)[-1]

    assert run_job(3, run_rank) == [None, 3, 3]


@pytest.mark.parametrize("is_initializing", [False, True])
def test_one_rank_logs_a_long_wait_once_and_the_job_continues(run_job, is_initializing):
    def run_rank(context):
        set_attribute(monitor, "WARNING_DELAY_SECONDS", SHORT_TIMEOUT_SECONDS)
        log_path = Path(context.directory, "log")
        logging.getLogger("shoal").addHandler(log_buffer := logging.handlers.BufferingHandler(100))
        logging.getLogger("shoal").addHandler(logging.FileHandler(log_path))
        world = None if is_initializing else context.init()
        context.synchronize_ranks()
        if context.rank == 2:
            while not log_path.stat().st_size:
                time.sleep(0.05)
            time.sleep(SHORT_TIMEOUT_SECONDS / 2)  # time in which a second warning would appear
        assert_group_works(world or context.init())
        return [record.getMessage() for record in log_buffer.buffer]

    [message] = [message for messages in run_job(4, run_rank) for message in messages]
    assert message.startswith("rank 2 ")
    assert is_initializing or "in run_rank" in message


def create_crossed_barriers(context, world):
    groups = [world, world.split(0)]
    return groups[context.rank == 0].barrier


def create_receive_cycle(context, world):
    return lambda: world.recv(np.ones(1), (context.rank + 1) % context.size)


def create_send_cycle(context, world):
    return lambda: world.send(np.ones(100_000), (context.rank + 1) % context.size)


def create_receive_barrier_cycle(context, world):
    return (lambda: world.recv(np.ones(1))) if context.rank else lambda: world.submit(world.barrier).result()


@pytest.mark.parametrize(
    "create_deadlocking_call",
    [create_crossed_barriers, create_receive_cycle, create_send_cycle, create_receive_barrier_cycle],
)
def test_a_deadlock_raises_on_every_rank_long_before_the_timeout(run_job, create_deadlocking_call):
    errors = run_job(3, lambda context: catch_exception(create_deadlocking_call(context, context.init())))
    assert_faulty_ranks(errors, shoal.Deadlock, 0, 1, 2)
    assert all(f"Rank {rank} waits for" in str(errors[0]) for rank in range(3))


def test_a_deadlock_names_the_tag_of_a_message_that_no_receive_has_matched(run_job):
    def run_rank(context):
        world = context.init()
        if context.rank == 0:
            world.send(np.ones(1), 1, tag=7)
        return catch_exception(world.recv, np.ones(1), 1 - context.rank, tag=2)

    for error in run_job(2, run_rank):
        assert 'source=0, tag=2) in group "world" (a message with tag 7 has arrived)' in str(error)
        assert 'source=1, tag=2) in group "world" (' not in str(error)


def test_a_deadlock_in_a_receive_from_any_source_names_the_rank_that_exited(run_job):
    def run_rank(context):
        world = context.init()
        if context.rank == 2:
            return world.close()
        return catch_exception(world.recv, np.ones(1), None if context.rank == 0 else 0)

    errors = run_job(3, run_rank)[:2]
    assert_faulty_ranks(errors, shoal.Deadlock, 0, 1)
    assert all("may expect rank 2, which exited" in str(error) for error in errors)


def test_a_cycle_that_another_thread_breaks_is_not_a_deadlock(run_job):
    def run_rank(context):
        world, array = context.init(), np.zeros(1)
        if context.rank == 0:
            threading.Timer(SHORT_TIMEOUT_SECONDS, world.send, [np.ones(1), 1]).start()
        world.recv(array, 1 - context.rank)
        if context.rank == 1:
            world.send(array, 0)
        return array[0]

    assert run_job(2, run_rank) == [1, 1]
