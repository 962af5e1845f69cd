"""Collectives made in a future's callback match across ranks, whether or not the future was done when it was added."""

import asyncio
import concurrent.futures
import threading
import time

import numpy as np
import pytest

import shoal
from shoal.comm.wait_tracker import MAX_SCANNED_COLLECTIVES
from tests.support.assertions import LONG_TIMEOUT_SECONDS, MAX_DETECTION_SECONDS, set_timeout
from tests.support.numpy_pool import delay_other_ranks


def add_barrier_callback(group, callback):
    """Add `callback` to a barrier's future. Under `delay_other_ranks`, it is pending on rank 0 and done on rank 1."""
    future = group.submit(group.barrier)
    if group.rank:
        future.result()
    future.add_done_callback(callback)


@pytest.mark.parametrize("wait_method", ["result", "concurrent.futures.wait", "nested callback"])
@pytest.mark.parametrize("spare_core", [True, False])
def test_a_callback_keeps_its_queue_position_across_its_waits(run_on_group, wait_method, spare_core):
    def run_rank(group):
        for _ in range(5):
            callback_input, later_input = np.ones(1), np.full(1, 10.0)

            def run_callback(_, callback_input=callback_input):
                for _ in range(3):
                    with delay_other_ranks(group):
                        future = group.submit(group.all_reduce, callback_input)
                        if wait_method == "nested callback":
                            future.add_done_callback(lambda _: None)
                    if wait_method == "concurrent.futures.wait":
                        concurrent.futures.wait([future])
                    else:
                        future.result()

            with delay_other_ranks(group):
                add_barrier_callback(group, run_callback)
                later_future = group.submit(group.all_reduce, later_input)
            later_future.result()
            assert (callback_input[0], later_input[0]) == (8, 20)

    run_on_group(2, run_rank, new_group=True, spare_core=spare_core)


def test_later_collectives_wait_for_a_blocking_callback(run_on_group):
    def run_rank(group):
        sums = {}

        def record_sum(value):
            sums[value] = group.all_reduce(np.full(1, value * (1 + group.rank)))[0]

        def run_slow_callback(_):
            if group.rank == 0:
                time.sleep(0.3)  # the main thread's call must not overtake the callback in this time
            record_sum(1)

        with delay_other_ranks(group):
            add_barrier_callback(group, run_slow_callback)
        record_sum(100)
        return sums

    assert run_on_group(2, run_rank, new_group=True) == [{1: 3, 100: 300}] * 2


@pytest.mark.parametrize("callback_count", [1, MAX_SCANNED_COLLECTIVES + 1])
def test_a_call_queued_after_blocked_callbacks_times_out_even_if_no_peer_waits(run_on_group, callback_count):
    def run_rank(group):
        release_event = threading.Event()
        with delay_other_ranks(group):
            future = group.submit(group.barrier)
            for _ in range(callback_count if group.rank == 0 else 0):
                future.add_done_callback(lambda _: release_event.wait(MAX_DETECTION_SECONDS))
        future.result()
        if group.rank == 0:
            with pytest.raises(shoal.RankStalled, match="in a callback"):
                set_timeout(group, 0.3).barrier()
            release_event.set()

    run_on_group(2, run_rank, new_group=True)


def test_a_callback_that_never_returns_raises_rank_stalled_with_its_stack(run_on_group):
    def run_rank(group):
        start_event, release_event = threading.Event(), threading.Event()

        def write_checkpoint(_):
            if group.rank == 0:
                start_event.set()
                release_event.wait()

        with delay_other_ranks(group):
            add_barrier_callback(group, write_checkpoint)
        if group.rank == 0:
            assert start_event.wait(LONG_TIMEOUT_SECONDS)
            group.send(np.empty(0), 1)
        else:
            group.recv(np.empty(0), 0)  # the short timeout starts only once the callback is running
        set_timeout(group, 0.5)
        with pytest.raises(shoal.RankStalled, match="write_checkpoint") as raised:
            group.barrier()
        release_event.set()
        return raised.value.ranks

    assert run_on_group(2, run_rank, new_group=True) == [(0,)] * 2


@pytest.mark.parametrize("size", [1, 2])
def test_a_long_chain_of_callbacks_does_not_exceed_the_recursion_limit(run_on_group, size):
    chain_length = 1200  # the default recursion limit is 1000

    def run_rank(group):
        totals, finished_event = [], threading.Event()

        def submit_next(previous_future):
            totals.append(previous_future.result()[0])
            if len(totals) == chain_length:
                finished_event.set()
            else:
                group.submit(group.all_reduce, np.full(1, len(totals))).add_done_callback(submit_next)

        group.submit(group.all_reduce, np.zeros(1)).add_done_callback(submit_next)
        assert finished_event.wait(LONG_TIMEOUT_SECONDS)
        return totals

    expected = [size * iteration for iteration in range(chain_length)]
    assert run_on_group(size, run_rank, new_group=True) == [expected] * size


def test_a_callback_that_raises_a_base_exception_does_not_prevent_later_callbacks(run_on_group):
    def raise_cancelled_error(_):
        raise asyncio.CancelledError

    def run_rank(group):
        set_timeout(group, MAX_DETECTION_SECONDS)
        completed_futures = []
        for callback in raise_cancelled_error, completed_futures.append:
            with delay_other_ranks(group):
                future = group.submit(group.barrier)
                if group.rank == 0:
                    future.add_done_callback(callback)
            group.barrier()
        return len(completed_futures)

    assert run_on_group(2, run_rank, new_group=True) == [1, 0]
