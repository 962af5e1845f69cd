"""Which waits count towards the timeout of a message."""

import concurrent.futures
import time

import numpy as np

import shoal
from tests.support.assertions import MAX_DETECTION_SECONDS, assert_faulty_ranks, set_timeout

TIMEOUT_SECONDS = 0.5


def test_a_receive_times_out_while_another_thread_makes_short_waits(run_job):
    def run_rank(context):
        world = context.init()
        other_group = world.split(0)
        if context.rank == 1:
            return context.wait_for_exit()
        polled_future = other_group.irecv(np.empty(1), 1)
        with concurrent.futures.ThreadPoolExecutor() as executor:
            blocked_future = executor.submit(set_timeout(world, TIMEOUT_SECONDS).recv, np.empty(1), 1)
            deadline = time.monotonic() + MAX_DETECTION_SECONDS
            while not blocked_future.done():
                assert time.monotonic() < deadline, "the receive has not timed out"
                concurrent.futures.wait([polled_future], timeout=TIMEOUT_SECONDS / 10)
        return blocked_future.exception()

    assert_faulty_ranks(run_job(2, run_rank)[:1], shoal.RankStalled, 1)
