import ctypes
import os
import time

import pytest

from shoal.kernels import layout
from shoal.transport.system.topology import read_numa_nodes

TRIAL_COUNT = 10  # for each CPU
MAX_ATTEMPT_COUNT = 30  # on a loaded machine, Linux moves rank 0 back in about half of the trials


def find_two_cpus_of_one_numa_node():
    cpus, numa_nodes = sorted(os.sched_getaffinity(0)), read_numa_nodes(layout.MAX_CPUS)
    return [cpu for cpu in cpus if numa_nodes[cpu] == numa_nodes[cpus[0]]][:2]


@pytest.mark.skipif(len(find_two_cpus_of_one_numa_node()) < 2, reason="there is no other CPU to move to")
def test_a_waiting_rank_migrates_from_its_peers_cpu_and_keeps_its_affinity(run_job):
    """The CPU table has the last CPU of each rank. Rank 0 overwrites rank 1's entry with each of two CPUs in sequence.

    Rank 1 stays pinned, and Linux does not read the table. So only shoal can make rank 0 leave the CPU in both cases.
    """

    def count_migrations(world, cpus):
        cpu_table = (ctypes.c_int64 * 2).from_address(world._comm.local_backend.segment + layout.CPU_TABLE_OFFSET)
        migration_counts = dict.fromkeys(cpus, 0)
        os.sched_setaffinity(0, cpus[:1])
        world.barrier()
        for peer_cpu in cpus * TRIAL_COUNT:
            world.barrier()
            if world.rank == 1:
                time.sleep(0.003)
                world.barrier()
                time.sleep(0.001)  # leaves rank 1's CPU idle while rank 0 resumes
                continue
            os.sched_setaffinity(0, {peer_cpu})
            os.sched_setaffinity(0, cpus)
            cpu_table[1] = 1 + peer_cpu
            world.barrier()
            migration_counts[peer_cpu] += ctypes.CDLL(None).sched_getcpu() != peer_cpu
            assert os.sched_getaffinity(0) == set(cpus)
        return migration_counts

    def run_rank(context, cpus):
        world = context.init()
        for _ in range(MAX_ATTEMPT_COUNT):
            migration_counts = world.broadcast_object(count_migrations(world, cpus), root=0)
            if min(migration_counts.values()) > TRIAL_COUNT // 2:
                break
        return migration_counts

    migration_counts, _ = run_job(2, run_rank, find_two_cpus_of_one_numa_node())
    assert min(migration_counts.values()) > TRIAL_COUNT // 2
