"""The resources of long, idle and large jobs. FOOTPRINT=full selects the full sizes, and -s prints the figures."""

import gc
import os
import resource
import sys
import time

import numpy as np
import psutil
import pytest

from shoal.core.polling import poll_until
from shoal.runtime.job import Job
from tests.support.assertions import assert_group_works
from tests.support.jobs import IS_FULL_FOOTPRINT, JOB_TIMEOUT_SECONDS

CALL_COUNT, GROUP_COUNT, JOB_SIZES = (1_000_000, 1000, (8, 16, 32, 64)) if IS_FULL_FOOTPRINT else (10_000, 100, (4, 16))
MIB = 1 << 20
MAX_WAKEUPS_PER_SECOND = 600  # 185 when idle, and 300 under load. A progress thread that never sleeps long adds 500.
# Each added rank was measured to cost about 90 calls and 15 kB. Work for each pair of ranks exceeds these limits.
MAX_INIT_CALLS_PER_PEER, MAX_BYTES_PER_PEER = 200, 100_000


def measure_usage(world):
    world.barrier()
    gc.collect()
    process, file = psutil.Process(), world._comm.local_backend.header.segment.file
    usage = {
        "memory": process.memory_full_info().uss,
        "maps": len(process.memory_maps(grouped=False)),
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "file": os.fstat(file.descriptor).st_blocks * 512,
    }
    world.barrier()
    return usage


def make_mixed_calls(world, call_count):
    size, peer, message = world.size, 1 - world.rank, np.ones(8)
    for iteration in range(call_count // 10):  # each iteration makes 10 calls
        array = np.ones(size * (20_000 if iteration % 200 == 0 else 1 + iteration % 1500))
        world.all_reduce(array)
        world.broadcast(array, iteration % size)
        world.all_gather(message)
        world.reduce_scatter(array)
        world.all_to_all(array)
        world.barrier()
        world.broadcast_object(iteration)
        world.submit(world.all_reduce, array).result()
        pending_send = world.isend(array, peer, iteration)
        world.recv(np.empty_like(array), peer, iteration)
        pending_send.result()


def create_and_close_groups(world, group_count):
    for _ in range(group_count):
        with world.split(0) as group:
            group.submit(group.all_reduce, group.empty(4096, np.int64)).result()
            assert_group_works(group)


@pytest.mark.timeout(JOB_TIMEOUT_SECONDS + 300)
@pytest.mark.parametrize(
    ("run_workload", "count"), [(make_mixed_calls, CALL_COUNT), (create_and_close_groups, GROUP_COUNT)]
)
def test_a_long_run_leaves_memory_descriptors_and_threads_constant(run_job, run_workload, count):
    def run_rank(context):
        world = context.init()
        run_workload(world, min(count, 20_000))  # warms up the caches
        measure_usage(world)  # the first measurement itself allocates memory
        initial_usage = measure_usage(world)
        run_workload(world, count)
        return initial_usage, measure_usage(world)

    for initial_usage, final_usage in run_job(2, run_rank):
        print(initial_usage, final_usage)
        # Callback threads start and exit, each with a stack and a malloc arena.
        allowed_growth = {"memory": 2 * MIB, "maps": 16, "descriptors": 0, "threads": 2, "file": MIB // 4}
        assert all(
            final_usage[name] - initial_usage[name] <= max_growth for name, max_growth in allowed_growth.items()
        ), (initial_usage, final_usage)


def test_a_waiting_rank_sleeps_and_seldom_wakes(run_job):
    """The CPU time of a wake-up varies threefold with the machine's load, so the test counts wake-ups too."""
    wait_seconds = 10 if IS_FULL_FOOTPRINT else 3

    def run_rank(context):
        world = context.init()
        pair_group = world.split(context.rank in (0, 3))
        waits_by_rank = {
            1: world.barrier,
            2: lambda: world.submit(world.barrier).result(),
            3: lambda: pair_group.recv(np.ones(1), 0),
        }
        context.synchronize_ranks()
        if context.rank == 0:
            time.sleep(wait_seconds)
            pair_group.send(np.ones(1), 1)
            return world.barrier()
        start_time, start_cpu_seconds = time.monotonic(), time.process_time()
        start_sleep_count = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
        waits_by_rank[context.rank]()
        elapsed_seconds = time.monotonic() - start_time
        cpu_share = (time.process_time() - start_cpu_seconds) / elapsed_seconds
        wakeup_rate = (resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - start_sleep_count) / elapsed_seconds
        if context.rank == 3:
            world.barrier()
        return cpu_share, wakeup_rate

    cpu_shares, wakeup_rates = zip(*run_job(4, run_rank)[1:], strict=True)
    print(cpu_shares, wakeup_rates)
    assert max(cpu_shares) < 0.1 and max(wakeup_rates) < MAX_WAKEUPS_PER_SECOND


def count_python_calls(function):
    """Return the number of Python calls that `function()` makes outside polling loops, whose length depends on load."""
    call_count = polling_depth = 0

    def count_event(frame, event, _argument):
        nonlocal call_count, polling_depth
        if frame.f_code in (poll_until.__code__, Job.wait_until.__code__):
            polling_depth += (event == "call") - (event == "return")
        call_count += event == "call" and not polling_depth

    sys.setprofile(count_event)
    function()
    sys.setprofile(None)
    return call_count


def test_many_ranks_get_correct_results_and_the_cost_of_each_rank_grows_at_most_linearly(run_job):
    def run_rank(context):
        rank, size, ranks = context.rank, context.size, np.arange(context.size)
        context.synchronize_ranks()
        call_count, world = count_python_calls(context.init), context.world
        assert (world.all_reduce(np.full(100_000, rank)) == ranks.sum()).all()
        assert (world.all_gather(np.array([rank])) == ranks).all()
        assert (world.all_to_all(ranks + size * rank) == ranks * size + rank).all()
        assert_group_works(world.split(rank % 3))
        world.send(np.array([rank]), (rank + 1) % size)
        world.recv(message := np.array([-1]))
        assert message[0] == (rank - 1) % size
        usage = measure_usage(world)
        return {"calls": call_count, "memory": usage["memory"], "file": usage["file"] / size}

    for size in JOB_SIZES:
        rank_costs = run_job(size, run_rank)
        # The last rank to start has the fewest calls, since it waits least.
        costs = {name: min(cost[name] for cost in rank_costs) for name in rank_costs[0]}
        print(size, costs)
        if size == JOB_SIZES[0]:
            baseline = costs
        added_rank_count = size - JOB_SIZES[0]
        assert costs["calls"] <= baseline["calls"] + added_rank_count * MAX_INIT_CALLS_PER_PEER
        assert costs["memory"] <= baseline["memory"] + added_rank_count * MAX_BYTES_PER_PEER
        assert costs["file"] < 3 * MIB  # two groups and a message ring
