"""Correct jobs that temporarily resemble failed ones must not raise."""

import concurrent.futures
import resource
import threading
import time

import numpy as np
import pytest

import shoal
from shoal.comm import router
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    SHORT_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
)


def test_a_receive_that_no_thread_waits_for_does_not_time_out(run_job):
    def run_rank(context):
        world, array = context.init(SHORT_TIMEOUT_SECONDS / 5 if context.rank else LONG_TIMEOUT_SECONDS), np.zeros(1)
        pending_receive = world.irecv(array, 0) if context.rank else None
        context.synchronize_ranks()
        if context.rank == 0:
            time.sleep(SHORT_TIMEOUT_SECONDS / 2)
            return world.send(np.ones(1), 1)
        context.wait_for_exit()
        return pending_receive.result(), array[0]

    assert run_job(2, run_rank)[1] == (0, 1)


def test_a_receive_does_not_time_out_while_its_sender_makes_other_calls(run_job):
    def run_rank(context):
        world, array = context.init(SHORT_TIMEOUT_SECONDS), np.zeros(1)
        context.synchronize_ranks()
        if context.rank:
            return world.recv(array, 0)
        for _ in range(int(15 * SHORT_TIMEOUT_SECONDS)):
            time.sleep(0.1)
            world.send(array, 0, tag=1)  # to this rank itself
        return world.send(array, 1)

    assert run_job(2, run_rank)[1] == 0


def test_a_pending_receive_whose_peer_exits_normally_fails_without_failing_the_group(run_job):
    def run_rank(context):
        world, array = context.init(), np.zeros(1)
        if context.rank == 1:
            return world.close()
        if context.rank == 0:
            pending_receive = world.irecv(array, 1)
            while not pending_receive.done():
                time.sleep(0.02)
            assert_faulty_ranks([pending_receive.exception()], shoal.RankDied, 1)
        return world.recv(array, 0) if context.rank else world.send(array, 2)

    assert run_job(3, run_rank)[2] == 0


def test_closing_inside_an_except_block_is_not_a_crash_and_completes_pending_sends(run_job):
    def run_rank(context):
        world, array = context.init(), np.zeros(100_000)
        if context.rank == 0:
            context.synchronize_ranks()
            return [world.recv(array), world.recv(array)]
        if context.rank == 2:
            context.synchronize_ranks()
            context.wait_for_exit(1)
            time.sleep(0.5)  # so that rank 0's second receive is checked for exited ranks
            return world.send(array, 0)
        try:
            world.isend(array, 0)
            raise StopIteration
        except StopIteration:
            context.synchronize_ranks()
            return world.close()

    assert run_job(3, run_rank)[0] == [1, 2]


def test_a_consumer_thread_that_pauses_at_the_unexpected_message_limit_is_not_a_deadlock(run_job):
    def run_rank(context):
        set_attribute(router, "UNEXPECTED_LIMIT_BYTES", 1 << 20)
        world, array, received = context.init(), np.zeros(8000), []
        if context.rank:
            for array[0] in range(100):
                world.send(array, 0)
            return world.barrier()
        consumer_thread = threading.Timer(
            SHORT_TIMEOUT_SECONDS, lambda: received.extend((world.recv(array, 1), array[0])[1] for _ in range(100))
        )
        consumer_thread.start()
        world.barrier()
        consumer_thread.join()
        return received

    assert run_job(2, run_rank)[0] == list(range(100))


def test_new_groups_reuse_the_segments_of_closed_groups(run_job):
    def run_rank(context):
        world = context.init()
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, 32 << 20))  # too small for a new segment per group
        for iteration in range(100):
            with world.split(0) as group:
                assert group.all_reduce(np.full(1 + 1000 * (iteration % 2), iteration))[-1] == 2 * iteration

    run_job(2, run_rank)


def test_a_call_whose_output_cannot_be_allocated_is_not_matched_with_a_later_call(run_job):
    def run_rank(context):
        world, array = context.init(), np.ones((1, 8))
        world.all_gather(array, counts=[1, 1])
        if context.rank:
            with pytest.raises(MemoryError):
                world.all_gather(array, counts=[2**45, 1])
        return catch_exception(world.all_gather, array, counts=[1, 1])

    assert_faulty_ranks(run_job(2, run_rank), shoal.CallMismatch, 1)


def test_futures_complete_even_if_no_thread_can_be_started(run_job):
    def run_rank(context):
        world = context.init()
        assert_group_works(world)
        if context.rank == 0:
            threading.stack_size(1 << 60)  # makes every later `Thread.start` fail
        else:
            time.sleep(0.2)  # so that rank 0's call is still pending when it adds the callback
        future, callback_arguments = world.submit(world.all_reduce, 1.0), []
        future.add_done_callback(callback_arguments.append)
        concurrent.futures.wait([future])
        world.barrier()
        return future.result(), len(callback_arguments)

    assert run_job(2, run_rank) == [(2, 1)] * 2
