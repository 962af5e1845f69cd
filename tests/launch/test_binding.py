import os

import pytest

from shoal.launch import binding
from shoal.launch.binding import Binding


@pytest.mark.parametrize(
    ("rank_count", "expected"),
    [
        (1, [[0, 4, 2, 6]]),
        (2, [[0, 4, 2, 6], [1, 5, 3, 7]]),
        (3, [[0, 4], [2, 6], [1, 5, 3, 7]]),
        (6, [[0, 4], [0, 4], [2, 6], [1, 5], [1, 5], [3, 7]]),
    ],
)
def test_numa_binding_divides_each_nodes_cores_among_consecutive_ranks(monkeypatch, rank_count, expected):
    """The machine has four cores with two threads each. Even CPUs are on node 0, and odd CPUs on node 1."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setattr(binding, "group_cpus_by_core", lambda _: [[core, core + 4] for core in range(4)])
    monkeypatch.setattr(binding, "read_numa_nodes", lambda cpu_count: [cpu % 2 for cpu in range(cpu_count)])
    assert Binding.NUMA.assign_cpus(rank_count) == expected
