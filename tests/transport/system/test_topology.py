import os

import pytest

from shoal.transport.system import topology


@pytest.fixture
def count_cores_in_cgroup(fake_cgroup, monkeypatch):
    """Return a function that calls `count_usable_cores` on a 16-core host with fake cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)), raising=False)

    def count_cores(*args, **options):
        fake_cgroup(*args, **options)
        return topology.count_usable_cores()

    return count_cores


@pytest.fixture
def fake_sysfs(write_files, tmp_path, monkeypatch):
    """Fake two NUMA nodes of 16 cores. Eight cores share 32 MiB of cache. CPUs n and n + 32 are one core's threads."""
    monkeypatch.setattr(topology, "_SYSFS_ROOT", tmp_path)
    for cpu in range(64):
        core, first_core = cpu % 32, cpu % 32 // 8 * 8
        write_files(f"cpu/cpu{cpu}/cache/index2", {"size": "1024K", "shared_cpu_list": f"{core},{core + 32}"})
        shared_cpu_list = f"{first_core}-{first_core + 7},{first_core + 32}-{first_core + 39}"
        write_files(f"cpu/cpu{cpu}/cache/index3", {"size": "32768K", "shared_cpu_list": shared_cpu_list})
    write_files("node", {"node0/cpulist": "0-15,32-47", "node1/cpulist": "16-31,48-63", "node2/cpulist": ""})


def test_the_usable_core_count_is_between_1_and_the_cpu_count():
    assert 1 <= topology.count_usable_cores() <= os.cpu_count()


def test_a_host_without_cgroups_is_limited_by_affinity_alone(count_cores_in_cgroup):
    assert topology.count_usable_cores() == 16


@pytest.mark.parametrize(("quota", "expected"), [("max", 16), (400_000, 4), (250_000, 2), (10_000, 1), (6_400_000, 16)])
def test_a_version_2_quota_caps_the_count_in_whole_cores(count_cores_in_cgroup, quota, expected):
    assert count_cores_in_cgroup("0::/job", {"job/cpu.max": f"{quota} 100000"}) == expected


@pytest.mark.parametrize(("quota", "expected"), [(-1, 16), (150_000, 3)])
def test_a_version_1_quota_caps_the_count(count_cores_in_cgroup, quota, expected):
    files = {"job/cpu.cfs_quota_us": quota, "job/cpu.cfs_period_us": 50_000}
    assert count_cores_in_cgroup("4:cpu,cpuacct:/job\n3:cpuset:/other", files, filesystem="cgroup") == expected


def test_the_lowest_quota_of_any_ancestor_applies(count_cores_in_cgroup):
    files = {"a/b/c/cpu.max": "800000 100000", "a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}
    assert count_cores_in_cgroup("0::/a/b/c", files) == 3


def test_a_container_that_mounts_only_its_own_cgroup_sees_its_quota(count_cores_in_cgroup):
    assert count_cores_in_cgroup("0::/docker/abc", {"cpu.max": "200000 100000"}, root="/docker/abc") == 2


@pytest.mark.parametrize(
    ("cpus", "rank_count", "mebibytes"),
    [
        (range(64), 2, 32),
        (range(64), 4, 32),
        (range(64), 5, 16),
        (range(64), 32, 4),
        (range(8), 8, 4),
        ([0, 32], 2, 16),
    ],
)
def test_a_cache_is_divided_only_among_the_ranks_that_share_it(fake_sysfs, cpus, rank_count, mebibytes):
    assert topology.compute_cache_bytes_per_rank(cpus, rank_count) == mebibytes << 20


def test_a_cache_of_unknown_size_has_the_default_size(fake_sysfs):
    assert topology.compute_cache_bytes_per_rank([100, 101], 2) == topology.DEFAULT_CACHE_BYTES // 2


def test_a_cache_domain_is_the_smallest_cache_or_node_that_has_all_the_cpus(fake_sysfs):
    cpu_sets = [{0}, {7, 39}, {8}, {16}, {0, 8}, {1, 47}, {16, 24}, {0, 16}]
    domains = [topology.find_cache_domain.__wrapped__(frozenset(cpus)) for cpus in cpu_sets]
    first_indices = [domains.index(domain) for domain in domains]  # equal for the sets that share a domain
    assert first_indices == [0, 0, 2, 3, 4, 4, 6, 7]
    assert domains[-1] == 0  # no cache or node has both CPU 0 and CPU 16


def test_read_numa_nodes_maps_each_cpu_to_its_node_and_unlisted_cpus_to_0(fake_sysfs):
    assert topology.read_numa_nodes(66) == ([0] * 16 + [1] * 16) * 2 + [0, 0]
