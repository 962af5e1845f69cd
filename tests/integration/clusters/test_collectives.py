"""Collectives across hosts, which are network namespaces. A placement is the host index of each rank."""

import os
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.hosts.cluster import Cluster
from shoal.runtime.bootstrap import rendezvous
from tests.algorithms.test_schedules import KINDS, LIMITS_BY_ALGORITHM
from tests.numpy import cases
from tests.numpy.cases import IN_PLACE, REDUCTIONS, Case
from tests.support.assertions import set_attribute
from tests.support.cluster_pool import set_limits

PLACEMENTS = {
    "2+2": (0, 0, 1, 1),
    "3+1": (0, 0, 0, 1),
    "1+1+1": (0, 1, 2),
    "interleaved": (0, 1, 2, 0),
    "alternating": (0, 1, 0, 1),
}


def run_case(world, case, placement, algorithm="signature exchange"):
    set_limits(world, LIMITS_BY_ALGORITHM[algorithm])
    return cases.run_case(world, case, placement, repeat_count=1)


@pytest.mark.parametrize("placement", PLACEMENTS.values(), ids=PLACEMENTS)
def test_every_collective_matches_the_reference_bitwise_on_every_transport(start_cluster_job, start_mpi_job, placement):
    pools = {"UCX": start_cluster_job(placement), "Gloo": start_cluster_job(placement, "gloo")}
    pools["MPI"] = start_mpi_job(placement)
    assert all(name in pool.run(lambda world: world.describe())[0] for name, pool in pools.items())

    def check_case(case, algorithm):
        digests, *other_digests = (pool.run(run_case, case, placement, algorithm) for pool in pools.values())
        cases.assert_digests_agree(case, digests)
        assert other_digests == [digests] * 2

    for kind in KINDS:
        op = "avg" if kind in REDUCTIONS else None
        check_case(Case(kind, len(placement), "bfloat16", op, 700, root=1, uneven=True), "pipeline")
    strategies = cases.generate_cases([len(placement)]), st.sampled_from(list(LIMITS_BY_ALGORITHM))
    settings(max_examples=settings().max_examples // 4)(given(*strategies)(check_case))()


def test_calls_of_many_full_chunks_are_exact(start_job_on_each_link):
    pool = start_job_on_each_link((0, 1, 0))
    for kind in KINDS:
        row_count = 900_000 if kind in IN_PLACE else 400_000
        op = "sum" if kind in REDUCTIONS else None
        pool.run(run_case, Case(kind, 3, "int32", op, row_count, root=1, shared=(True, False)), (0, 1, 0))


def test_results_are_bitwise_equal_for_every_algorithm(start_cluster_job):
    placement = (0, 1, 1, 2, 0, 3)
    pool = start_cluster_job(placement)
    for dtype, op in ("float32", "sum"), ("float16", "avg"), ("bfloat16", "prod"), ("float64", "min"):
        for kind in REDUCTIONS:
            case = Case(kind, 6, dtype, op, 500, root=3)
            assert len({tuple(pool.run(run_case, case, placement, name)) for name in LIMITS_BY_ALGORITHM}) == 1


@pytest.mark.parametrize("local_size", [2, 4])
def test_a_large_all_reduce_crosses_the_network_once_each_way(start_cluster_job, cluster, local_size):
    pool = start_cluster_job((0,) * local_size + (1,) * local_size)
    hosts, array_bytes = cluster.hosts[:2], 20_000_000
    initial_counts = [host.count_sent_bytes() for host in hosts]
    results = pool.run(lambda world: (world.all_reduce(np.ones(array_bytes // 4, np.float32)) == world.size).all())
    assert all(results)
    for host, initial_count in zip(hosts, initial_counts, strict=True):
        assert array_bytes <= host.count_sent_bytes() - initial_count <= 1.05 * array_bytes


def test_a_small_all_reduce_on_16_hosts_sends_at_most_10_packets_from_each(start_cluster_pool):
    def run_all_reduces(world, call_count):
        return {world.all_reduce(np.ones(1))[0] for _ in range(call_count)}

    with closing(Cluster(16)) as cluster:
        pool = start_cluster_pool(16, cluster).join(range(16), "ucx")
        pool.run(run_all_reduces, 5)
        initial_counts = np.array([host.count_sent_packets() for host in cluster.hosts])
        assert pool.run(run_all_reduces, 100) == [{16}] * 16
        packet_counts = np.array([host.count_sent_packets() for host in cluster.hosts]) - initial_counts
    assert 4 * 100 <= min(packet_counts) <= max(packet_counts) <= 10 * 100  # a call has log2(16) = 4 rounds


def test_a_subgroup_within_one_host_uses_only_shared_memory(start_cluster_job, cluster):
    def split_by_host(world):
        world.host_group = world.split(world.rank % 2)
        world.barrier()
        return world.host_group.describe()

    pool = start_cluster_job((0, 1, 0, 1))
    assert pool.run(split_by_host) == ["shared memory among 2 ranks on one host"] * 4
    with cluster.disconnect_host(cluster.hosts[1]):
        assert pool.run(lambda world: world.host_group.all_reduce(np.full(10**6, world.rank))[-1]) == [2, 4, 2, 4]


def test_subgroups_asynchronous_calls_and_large_objects_work_on_every_transport(start_job_on_each_link):
    def reduce_in_reversed_subgroup(world):
        if group := world.split(0 if world.rank else None, -world.rank):
            with group:
                for algorithm in LIMITS_BY_ALGORITHM:
                    run_case(group, Case("all_reduce", 3, op="sum", rows=300), (1, 0, 1), algorithm)

    def reduce_in_two_groups_in_opposite_orders(world):
        with world.split(0) as duplicate:
            groups = (world, duplicate) if world.rank % 2 else (duplicate, world)
            lengths = 3, 300_000, 1, 40_000
            futures = [
                group.submit(group.all_reduce, np.full(length, world.rank)) for group in groups for length in lengths
            ]
            assert all((future.result() == 6).all() for future in reversed(futures))

    def gather_large_objects(world):
        expected = [bytes([rank]) * rank**2 * 300_000 for rank in range(4)]
        assert world.all_gather_object(expected[world.rank]) == expected

    pool = start_job_on_each_link((0, 1, 0, 1))
    for function in reduce_in_reversed_subgroup, reduce_in_two_groups_in_opposite_orders, gather_large_objects:
        pool.run(function)


@pytest.mark.parametrize("cause", ["variable", "sandbox", "another system"])
def test_without_shared_memory_every_rank_is_its_own_host(start_cluster_pool, cause):
    def disable_shared_memory(_):
        if cause == "variable":
            os.environ["SHOAL_SHARED_MEMORY"] = "0"
        elif cause == "sandbox":
            set_attribute(rendezvous, "JobFile", lambda: os.open("/", os.O_WRONLY))
        else:
            del os.sched_getaffinity, os.sched_setscheduler

    def run_rank(world):
        for algorithm in "signature exchange", "pipeline":
            for kind in KINDS:
                case = Case(kind, 3, op="sum" if kind in REDUCTIONS else None, rows=99, shared=(True,))
                run_case(world, case, (0, 1, 2), algorithm)
        send = world.isend(np.arange(10**5), (world.rank + 1) % 3)
        world.recv(np.empty(10**5, int))
        send.result()
        with world.split(world.rank // 2) as subgroup:
            return world.describe(), subgroup.all_gather_object(world.rank)

    pool = start_cluster_pool(3)
    expected = "1+1+1 ranks on 3 hosts, with Gloo between them"
    pool.run_with_context(disable_shared_memory)
    assert pool.join((0, 0, 0), "gloo").run(run_rank) == [(expected, [0, 1]), (expected, [0, 1]), (expected, [2])]
