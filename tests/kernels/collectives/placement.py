"""Selecting an algorithm by faking the cache domains (last-level caches or NUMA nodes) to which ranks are bound."""

from shoal.transport.system import topology
from tests.support.assertions import set_attribute


def get_last_algorithm(group):
    return group._comm.local_backend.algorithm


def split_with_placement(world, cache_domain, oversubscribed_core_count):
    """Return a copy of `world` in which this rank appears to be bound to `cache_domain` (0 for none).

    `oversubscribed_core_count` is the number of cores that oversubscribed ranks share, or 0 if each rank has a core.
    """
    set_attribute(topology, "find_cache_domain", lambda cpus: cache_domain)
    set_attribute(world._comm.process, "oversubscribed_core_count", oversubscribed_core_count)
    group = world.split(0)
    group.barrier()
    return group
