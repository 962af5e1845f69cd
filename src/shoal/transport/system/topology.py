"""The cores that this process can use, and the caches and NUMA nodes that they belong to."""

import os
from collections.abc import Collection
from functools import cache
from pathlib import Path

from shoal.core import environment
from shoal.transport.system import cgroups
from shoal.transport.system.processes import read_system_file

_SYSFS_ROOT = Path("/sys/devices/system")
DEFAULT_CACHE_BYTES = 32 << 20  # the assumed size of the last-level cache, if Linux reports none


def get_allowed_cpus() -> list[int]:
    """Return the CPUs of this process's affinity mask, or an empty list on a system without affinity masks."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def count_usable_cores(cpu_count: int | None = None) -> int:
    """Return `cpu_count`, or the size of this process's affinity mask, capped by the lowest cgroup CPU quota."""
    cpu_count = cpu_count or len(get_allowed_cpus()) or os.cpu_count() or 1
    quota = cgroups.read_cpu_quota()
    return cpu_count if quota is None else max(1, min(cpu_count, quota))


def has_spare_core(core_count: int, rank_count: int) -> bool:
    """Return whether an additional thread can run without slowing a rank. SHOAL_SPARE_CORE overrides the result."""
    return environment.get_flag("SHOAL_SPARE_CORE", default=core_count > rank_count)


def compute_cache_bytes_per_rank(cpus: Collection[int], rank_count: int) -> int:
    """Return a rank's share of a last-level cache, if `rank_count` ranks are spread over the caches of `cpus`."""
    cache_sizes, remaining_cpus = [], set(cpus)
    while remaining_cpus and (last_level_cache := _read_last_level_cache(remaining_cpus.pop())):
        size_bytes, sharing_cpus = last_level_cache
        cache_sizes.append(size_bytes)
        remaining_cpus -= sharing_cpus
    cache_sizes = cache_sizes or [DEFAULT_CACHE_BYTES]
    ranks_per_cache = -(-rank_count // len(cache_sizes))
    return min(cache_sizes) // ranks_per_cache


def read_numa_nodes(cpu_count: int) -> list[int]:
    """Return the NUMA node of each CPU below `cpu_count`, or 0 for a CPU that Linux does not list."""
    nodes_by_cpu: dict[int, int] = {}
    for directory in _SYSFS_ROOT.glob("node/node[0-9]*"):
        nodes_by_cpu |= dict.fromkeys(_read_cpu_list(directory / "cpulist"), int(directory.name.removeprefix("node")))
    return [nodes_by_cpu.get(cpu, 0) for cpu in range(cpu_count)]


@cache
def find_cache_domain(cpus: frozenset[int]) -> int:
    """Return a positive number that identifies the last-level cache, or else the NUMA node, common to all `cpus`.

    Return 0 if `cpus` span several nodes. A cache that spans several nodes is a separate domain in each.
    """
    nodes_by_cpu = read_numa_nodes(max(cpus) + 1)
    node = nodes_by_cpu[min(cpus)]
    if any(nodes_by_cpu[cpu] != node for cpu in cpus):
        return 0
    _, sharing_cpus = _read_last_level_cache(min(cpus)) or (0, set())
    if cpus <= sharing_cpus:
        return 2 * next(cpu for cpu in sorted(sharing_cpus) if nodes_by_cpu[cpu] == node) + 1
    return 2 * node + 2  # nodes get even numbers, and caches get odd numbers


def group_cpus_by_core(cpus: Collection[int]) -> list[list[int]]:
    """Return, for each physical core in order, the members of `cpus` that are hardware threads of that core."""
    cores = (_read_cpu_list(_SYSFS_ROOT / f"cpu/cpu{cpu}/topology/thread_siblings_list") | {cpu} for cpu in cpus)
    return sorted(map(sorted, {frozenset(threads.intersection(cpus)) for threads in cores}))


def _read_last_level_cache(cpu: int) -> tuple[int, set[int]] | None:
    """Return the size in bytes of the largest cache of `cpu` and the CPUs that share it, or None if unknown."""
    directories = _SYSFS_ROOT.glob(f"cpu/cpu{cpu}/cache/index*")
    caches = [(int(kib.strip("K\n")) << 10, path) for path in directories if (kib := read_system_file(path / "size"))]
    if not caches:
        return None
    size_bytes, directory = max(caches)
    return size_bytes, _read_cpu_list(directory / "shared_cpu_list")


def _read_cpu_list(path: Path) -> set[int]:
    """Return the CPUs in a file that holds a list such as 0-7,64-71."""
    ranges = (text.split("-") for text in (read_system_file(path) or "").replace(",", " ").split())
    return {cpu for bounds in ranges for cpu in range(int(bounds[0]), int(bounds[-1]) + 1)}
