"""Memory, threads and sockets of jobs that span hosts. The tuple that starts a job has each rank's host index."""

import gc
import os
import signal
import threading
import time
import weakref
from functools import partial

import numpy as np
import psutil
import pytest

from shoal.backends.hosts import network
from shoal.core.failure import make_interruption_failure
from shoal.core.polling import poll_until
from shoal.kernels.layout import LONG_TRANSFER_THRESHOLD_BYTES
from shoal.transport.net import ucx
from tests.support.assertions import MAX_DETECTION_SECONDS, set_attribute
from tests.support.cluster_pool import EXITED


def test_closed_groups_leak_nothing_and_a_waiting_rank_stays_idle(start_job_on_each_link):
    def count_resources(world, group_count):
        for _ in range(group_count):
            with world.split(0) as group:
                group.all_reduce(np.ones(50_000))
        for peer in range(world.size):  # each peer's close state arrives before its message
            world.send(np.ones(1), peer)
        for peer in range(world.size):
            world.recv(np.ones(1), peer)
        gc.collect()
        job, process = world._comm.owner, psutil.Process()
        tables = job.groups, job.network._groups, job.failures._group_failures, process.memory_maps()
        counts = *map(len, tables), process.num_fds()
        world.barrier()
        return counts

    def measure_waiting_cpu_seconds(world):
        world.barrier()
        time.sleep(1 if world.rank == 3 else 0)
        start_seconds = time.process_time()
        world.barrier()
        return time.process_time() - start_seconds

    pool = start_job_on_each_link((0, 0, 1, 1))
    assert pool.run(count_resources, 2) == pool.run(count_resources, 20)
    assert max(pool.run(measure_waiting_cpu_seconds)) < 0.2


def test_a_closed_group_frees_its_scratch_memory_without_a_garbage_collection(start_cluster_job):
    def reduce_in_new_group(world):
        with world.split(0) as group:
            group.all_reduce(np.ones(10**6))
            return weakref.ref(group._comm.backend.executor.scratch)

    def is_scratch_freed(world):
        gc.disable()
        scratch_reference = reduce_in_new_group(world)
        world.barrier()
        return scratch_reference() is None

    assert all(start_cluster_job((0, 1, 0)).run(is_scratch_freed))


def test_a_closed_job_leaves_no_thread_or_socket(start_killable_job, request):
    def close_and_count_resources(context):
        context.world.all_reduce(np.ones(10**6))
        context.world.close()
        context.world = None
        gc.collect()
        return threading.active_count(), len(psutil.Process().net_connections()), psutil.Process().num_fds()

    pool = start_killable_job((0, 0, 1))
    transport_name = request.node.callspec.params["start_killable_job"]
    first_counts = pool.run_with_context(close_and_count_resources)
    assert [counts[:2] for counts in first_counts] == [(1, 0)] * 3
    assert pool.join((0, 1, 1), transport_name).run_with_context(close_and_count_resources) == first_counts


def test_a_group_that_fails_during_a_send_frees_its_scratch_memory_once_the_send_has_ended(start_cluster_job):
    def fail_during_send(world, peer_pid):
        """Return a weak reference to the scratch memory of a group that fails while rank 0 sends from that memory."""
        with world.split(0) as group:
            backend, job_network = group._comm.backend, world._comm.owner.network
            executor = backend.executor
            executor.grow_scratch(30_000_000)  # more than the sockets' buffers hold
            peer, is_scratch = 1, True
            send = partial(
                job_network.transport.send, peer, executor.tag, executor.scratch_address, executor.scratch_bytes
            )
            world.barrier()
            os.kill(peer_pid, signal.SIGSTOP)
            executor.transfers.append((peer, is_scratch, job_network.driver.call_locked(send)))
            backend.abort(make_interruption_failure(0, "test"))
        return weakref.ref(executor.scratch)

    def check_scratch_lifetime(world, peer_pid):
        if world.rank == 1:
            with world.split(0):
                world.barrier()
            return
        scratch_reference = fail_during_send(world, peer_pid)
        gc.collect()
        is_retained = scratch_reference() is not None
        os.kill(peer_pid, signal.SIGCONT)
        assert is_retained
        assert poll_until(lambda: scratch_reference() is None, timeout_seconds=MAX_DETECTION_SECONDS)

    pool = start_cluster_job((0, 1))
    pool.run(check_scratch_lifetime, pool.processes[1].pid)


def test_a_root_that_exits_abruptly_after_the_first_call_on_a_ucx_connection_has_delivered_it(start_cluster_job):
    def broadcast_and_exit(world):
        result = world.broadcast(np.full(LONG_TRANSFER_THRESHOLD_BYTES - 2000, world.rank, np.uint8), 1)
        return os._exit(0) if world.rank == 1 else result.min()

    if "UCX_TCP_SNDBUF" not in ucx._get_tcp_options():
        pytest.skip("net.core.wmem_max is too low for shoal to set the size of the send buffers")
    assert start_cluster_job((0, 1)).run(broadcast_and_exit) == [1, EXITED]


def test_a_root_that_exits_abruptly_after_a_large_call_has_delivered_it(start_killable_job):
    def broadcast_and_exit(world):
        result = world.broadcast(np.full(10**6, world.rank + 1.0), 2)
        return os._exit(0) if world.rank == 2 else result.min()

    assert start_killable_job((0, 0, 1)).run(broadcast_and_exit) == [3, 3, EXITED]


@pytest.mark.parametrize("link", ["ucx", "gloo"])
def test_a_rank_that_closes_after_a_call_delivers_its_data_to_a_slow_non_neighbor(start_cluster_pool, cluster, link):
    def configure_network(_):
        set_attribute(network, "NEIGHBOR_COUNT", 1)  # as in a large job, some ranks are not neighbors of the root
        set_attribute(network, "DISCONNECT_TIMEOUT_SECONDS", 0.01)  # shorter than the transfers

    def gather_and_close(world):
        with world:
            result = world.gather(np.ones(100_000, np.uint8))
        return None if result is None else result.sum()

    pool = start_cluster_pool(5)
    pool.run_with_context(configure_network)
    pool.join((0, 1, 2, 3, 1), link)
    root_queue = "dev", cluster.hosts[0].name, "root"
    cluster.switch.run("tc", "qdisc", "add", *root_queue, "tbf", "rate", "20mbit", "burst", "32k", "limit", "10m")
    try:
        assert pool.run(gather_and_close) == [500_000, None, None, None, None]
    finally:
        cluster.switch.run("tc", "qdisc", "delete", *root_queue)


def test_a_rank_has_one_network_thread_and_connects_only_where_necessary(start_cluster_job):
    def list_threads_and_peers(world):
        names = {thread.name for thread in threading.enumerate()} - {"MainThread", "shoal stack server"}
        return names, {connection.raddr.ip for connection in psutil.Process().net_connections() if connection.raddr}

    # Only a host's first rank communicates in a small call, so rank 1 has connected only to probe the next host.
    thread_names, peer_addresses = zip(*start_cluster_job((0, 0, 1, 2, 3)).run(list_threads_and_peers), strict=True)
    assert thread_names == ({"shoal network"},) * 5
    assert len(peer_addresses[1]) == 1
