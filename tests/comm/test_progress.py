import contextlib
import sys
import threading

import numpy as np
import pytest

from tests.support.assertions import MAX_DETECTION_SECONDS


def test_the_progress_thread_survives_an_op_that_raises_system_exit(run_job):
    def run_rank(context):
        world = context.init()
        failing_group = world.split(0)
        for group, op in (failing_group, lambda left, right: sys.exit(3)), (world, "sum"):
            finished_event = threading.Event()
            if context.rank == 1:
                context.synchronize_ranks()
            future = group.submit(group.all_reduce, np.ones(4), op)
            if context.rank == 0:  # its call is pending, and only its progress thread can complete it
                future.add_done_callback(lambda _, event=finished_event: event.set())
                context.synchronize_ranks()
                assert finished_event.wait(MAX_DETECTION_SECONDS)
            else:
                with contextlib.suppress(SystemExit):
                    future.exception()
        return future.result()[0]

    assert run_job(2, run_rank) == [2, 2]


def test_an_op_that_calls_its_own_group_raises_instead_of_hanging(run_on_group):
    def run_rank(group):
        with pytest.raises(RuntimeError, match="an op cannot wait for a collective of group"):
            group.all_reduce(np.ones(4), lambda left, right: group.barrier())

    run_on_group(2, run_rank, new_group=True)
