import concurrent.futures
import gc
import math
import threading
import time
import weakref

import numpy as np
import pytest

import shoal
from shoal.core.polling import poll_until
from shoal.numpy.future import _WaiterList
from tests.support.assertions import LONG_TIMEOUT_SECONDS, MAX_DETECTION_SECONDS
from tests.support.numpy_pool import delay_other_ranks


def test_submitted_calls_run_in_submission_order_for_any_order_of_waits(run_on_group):
    def run_rank(group):
        x = np.ones((2, 2))[:, 0]
        with delay_other_ranks(group):
            futures = [group.submit(group.all_reduce, x, op=op) for op in ("sum", "prod", "sum")]
        assert all(future.result() is x for future in reversed(futures))
        return x.tolist()

    assert run_on_group(3, run_rank) == [[81, 81]] * 3


@pytest.mark.parametrize("length", [2, 500_000])
def test_concurrent_futures_wait_completes_collectives_and_messages(run_on_group, length):
    def run_rank(group):
        x, y = np.ones(length), np.empty(length)
        with delay_other_ranks(group):
            futures = [
                group.submit(group.all_reduce, x),
                group.isend(np.full(length, 5.0), 1 - group.rank),
                group.irecv(y, 1 - group.rank),
            ]
        assert not concurrent.futures.wait(futures).not_done
        return x[-1], y[-1]

    assert run_on_group(2, run_rank) == [(2, 5)] * 2


def test_polling_without_a_progress_thread_completes_a_large_message_and_a_large_call():
    def run_rank(group):
        group._comm.process.stop()  # so that only `done` progresses the calls
        x, y = np.full(1 << 20, 1.0 - group.rank), np.ones(1 << 20)
        futures = group.irecv(x, 0) if group.rank else group.isend(x, 1), group.submit(group.all_reduce, y)
        while sum(future.done() for future in futures) < 2:
            pass
        return x.all(), (y == 2).all(), [thread.name for thread in threading.enumerate() if "progress" in thread.name]

    assert shoal.spawn(run_rank, 2) == [(True, True, [])] * 2


def test_wait_any_returns_the_index_of_a_completed_future(run_on_group):
    start_tag = 9  # each message with this tag makes rank 1 send its next message

    def run_rank(group):
        if group.rank:
            for tag in 2, 0:
                group.recv(np.empty(0), 0, start_tag)
                group.send(np.array([tag]), 0, tag)
            return group.barrier()
        buffers = np.full((3, 1), -1)
        futures = [group.irecv(buffers[tag], 1, tag) for tag in range(3)]
        with pytest.raises(TimeoutError):
            shoal.wait_any(futures, timeout=0.05)
        group.send(np.empty(0), 1, start_tag)
        assert shoal.wait_any(futures) == 2
        group.send(np.empty(0), 1, start_tag)
        assert shoal.wait_any([futures[1], futures[0]]) == 1
        assert shoal.wait_any([futures[1], group.submit(group.barrier)]) == 1
        assert futures[1].cancel()
        return buffers.ravel().tolist()

    assert run_on_group(2, run_rank)[0] == [0, -1, 2]


def test_concurrent_futures_wait_wakes_for_a_standard_future_among_shoal_futures(run_on_group):
    def run_rank(group):
        receive_future, standard_future = group.irecv(np.empty(1), 1 - group.rank, 5), concurrent.futures.Future()
        threading.Timer(0.05, standard_future.set_result, [1]).start()
        start_time, futures = time.monotonic(), [receive_future, standard_future]
        done, _ = concurrent.futures.wait(futures, LONG_TIMEOUT_SECONDS, concurrent.futures.FIRST_COMPLETED)
        assert time.monotonic() - start_time < MAX_DETECTION_SECONDS  # after its timeout, `wait` would return the same
        assert done == {standard_future} and receive_future.cancel()
        assert concurrent.futures.wait([receive_future], LONG_TIMEOUT_SECONDS).done == {receive_future}

    run_on_group(2, run_rank)


def test_a_receive_can_be_cancelled_only_until_a_message_has_matched_it(run_on_group):
    def run_rank(group):
        x, y, peer = np.zeros(1), np.zeros(1), 1 - group.rank
        cancelled_future, matched_future = group.irecv(x, peer), group.irecv(y, peer)
        assert cancelled_future.cancel() and cancelled_future.cancelled() and cancelled_future.done()
        with pytest.raises(concurrent.futures.CancelledError):
            cancelled_future.result()
        group.barrier()
        send_future = group.isend(np.ones(1), peer)
        assert (matched_future.result(), matched_future.cancel(), send_future.cancel()) == (peer, False, False)
        return x[0], y[0]

    assert run_on_group(2, run_rank) == [(0, 1)] * 2


def test_a_collective_completes_after_a_failed_cancel_and_a_timeout(run_on_group):
    def run_rank(group):
        with delay_other_ranks(group):
            future = group.submit(group.all_reduce, np.ones(1))
            assert not future.cancel()
            if group.rank == 0:
                assert not future.done()
                with pytest.raises(TimeoutError):
                    future.result(0.01)
        return future.result(math.inf)[0], future.exception()

    assert run_on_group(2, run_rank) == [(2, None)] * 2


def test_a_wait_with_a_timeout_detects_a_rank_that_has_closed_the_group(run_on_group):
    def run_rank(group):
        with delay_other_ranks(group):
            future = None if group.rank else group.submit(group.barrier)
        if group.rank == 0:
            assert isinstance(future.exception(timeout=1e6), shoal.RankDied)

    run_on_group(2, run_rank, new_group=True)


def test_a_garbage_collected_future_keeps_its_buffer_alive_until_the_call_completes(run_on_group):
    def run_rank(group):
        x = np.ones(100_000)
        array_reference = weakref.ref(x)
        with delay_other_ranks(group):
            group.submit(group.all_reduce, x)
            if group.rank == 0:
                del x
                gc.collect()
                assert array_reference() is not None
        group.barrier()
        if group.rank:
            assert (x == 2).all()
        else:  # the progress thread releases `x` just after the call completes
            assert poll_until(lambda: array_reference() is None, timeout_seconds=MAX_DETECTION_SECONDS)

    run_on_group(2, run_rank)


@pytest.mark.parametrize("call_style", ["blocking", "submit"])
def test_the_collectives_of_a_callback_keep_their_order_however_late_it_runs(run_on_group, call_style):
    def run_rank(group):
        for iteration in range(12):
            callback_input, later_input, finished_event = np.ones(1), np.full(1, 10.0), threading.Event()

            def run_callback(_, callback_input=callback_input, finished_event=finished_event):
                if call_style == "blocking":
                    group.all_reduce(callback_input)
                else:
                    group.submit(group.all_reduce, callback_input).result()
                finished_event.set()

            with delay_other_ranks(group, iteration % 3):
                group.submit(group.barrier).add_done_callback(run_callback)
            group.all_reduce(later_input)
            assert finished_event.wait(LONG_TIMEOUT_SECONDS)
            assert (callback_input[0], later_input[0]) == (3, 30)

    run_on_group(3, run_rank)


def test_chained_callbacks_run_while_no_thread_waits_for_a_future(run_on_group):
    def run_rank(group):
        x, finished_event = np.ones(1), threading.Event()

        def submit_next_all_reduce(_):
            if x[0] < 1024:
                group.submit(group.all_reduce, x).add_done_callback(submit_next_all_reduce)
            else:
                finished_event.set()

        with delay_other_ranks(group):
            submit_next_all_reduce(None)
        assert finished_event.wait(LONG_TIMEOUT_SECONDS)
        return x[0]

    assert run_on_group(2, run_rank) == [1024] * 2


def test_a_callback_that_raises_leaves_the_group_usable(run_on_group):
    def run_rank(group):
        with delay_other_ranks(group):
            group.submit(group.barrier).add_done_callback(lambda _: 1 / 0)
        return group.all_reduce(np.ones(1))[0]

    assert run_on_group(2, run_rank) == [2, 2]


@pytest.mark.parametrize("shares_group", [True, False], ids=["one group", "a group per thread"])
def test_concurrent_threads_each_match_exactly_one_call_of_the_peer(run_on_group, shares_group):
    """On one group, a thread's call may match any call of the peer, but exactly one."""

    def run_rank(group):
        def make_calls(thread_index, thread_group):
            pairs = []
            for iteration in range(150):
                x = np.zeros((2, 2500))
                x[group.rank] = 1000 * thread_index + iteration
                if iteration % 3:
                    thread_group.all_reduce(x)
                else:
                    thread_group.submit(thread_group.all_reduce, x).result()
                assert (x == x[:, :1]).all() and x[group.rank, 0] == 1000 * thread_index + iteration
                pairs.append(tuple(x[:, 0]))
            return pairs

        groups = [group if shares_group else group.split(0) for _ in range(3)]
        with concurrent.futures.ThreadPoolExecutor(3) as executor:
            return sorted(pair for pairs in executor.map(make_calls, range(3), groups) for pair in pairs)

    pairs, peer_pairs = run_on_group(2, run_rank)
    assert pairs == peer_pairs
    assert shares_group or all(left == right for left, right in pairs)


def test_closing_completes_submitted_calls(run_on_group):
    def run_rank(group):
        with delay_other_ranks(group):
            future = group.submit(group.all_reduce, np.ones(1))
        group.close()
        return future.result(timeout=0)[0]

    assert run_on_group(2, run_rank, new_group=True) == [2, 2]


def test_a_future_that_completes_during_submission_supports_as_completed_and_cancel(run_on_group):
    def run_rank(group):
        futures = [group.submit(group.all_reduce, np.full(2, number)) for number in range(50)]
        totals = [int(future.result()[0]) for future in concurrent.futures.as_completed(futures)]
        assert not any(future.cancel() for future in futures)
        return sorted(totals)

    assert run_on_group(2, run_rank) == [list(range(0, 100, 2))] * 2


def test_two_threads_may_be_the_first_to_pass_a_future_to_concurrent_futures_wait(run_on_group):
    def run_rank(group):
        future, done_sets = group.irecv(np.empty(1)), []
        waiter = threading.Thread(target=lambda: done_sets.append(concurrent.futures.wait([future], timeout=5).done))

        def create_waiter_list_after_a_thread_switch(request):
            waiter.start()
            time.sleep(0.1)  # time for `waiter` to create a second list, which it must not do
            return _WaiterList(request)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("shoal.numpy.future._WaiterList", create_waiter_list_after_a_thread_switch)
            concurrent.futures.wait([future], timeout=0)
        group.send(np.ones(1), 0)
        waiter.join()
        assert done_sets == [{future}]

    run_on_group(1, run_rank)
