"""Assigning CPUs to the ranks of one host, for `shoal run --bind-to`."""

import os
from collections.abc import Sequence
from enum import StrEnum

from shoal.transport.system.topology import group_cpus_by_core, read_numa_nodes


class Binding(StrEnum):
    """The unit that each rank is pinned to. The values are mpirun's."""

    NONE = "none"
    CORE = "core"
    NUMA = "numa"
    HWTHREAD = "hwthread"

    def assign_cpus(self, rank_count: int) -> Sequence[list[int] | None]:
        """Return each rank's CPUs, or None for an unpinned rank. Ranks beyond the available CPUs wrap around."""
        if self is Binding.NONE:
            return [None] * rank_count
        allowed_cpus = sorted(os.sched_getaffinity(0))
        if self is Binding.NUMA:
            return _divide_numa_nodes(allowed_cpus, rank_count)
        cpu_sets = group_cpus_by_core(allowed_cpus)
        if self is Binding.HWTHREAD:
            cpu_sets = [[cpu] for threads in cpu_sets for cpu in threads]
        return [cpu_sets[rank % len(cpu_sets)] for rank in range(rank_count)]


def _divide_numa_nodes(cpus: list[int], rank_count: int) -> list[list[int]]:
    """Assign consecutive ranks to each NUMA node, in proportion to its cores, and divide those cores among them."""
    node_by_cpu = read_numa_nodes(max(cpus) + 1)
    cores = sorted(group_cpus_by_core(cpus), key=lambda threads: node_by_cpu[threads[0]])
    node_by_rank = [node_by_cpu[cores[rank * len(cores) // rank_count][0]] for rank in range(rank_count)]
    cpu_sets = []
    for node in dict.fromkeys(node_by_rank):
        node_cores = [threads for threads in cores if node_by_cpu[threads[0]] == node]
        local_count = node_by_rank.count(node)
        for index in range(local_count):
            start = index * len(node_cores) // local_count
            stop = max(start + 1, (index + 1) * len(node_cores) // local_count)
            cpu_sets.append([cpu for threads in node_cores[start:stop] for cpu in threads])
    return cpu_sets
