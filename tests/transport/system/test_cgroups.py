import pytest

from shoal.transport.system.cgroups import MemoryLimits

MB = 1 << 20


def assert_capacity(megabytes):
    limits = MemoryLimits()
    limits.check_capacity(megabytes * MB)
    with pytest.raises(OSError, match=r"that the cgroup .*/fs/job allows"):
        limits.check_capacity(megabytes * MB + 1)


def create_version_2_files(files):
    return {"job/memory.max": 100 * MB, "job/memory.current": 70 * MB, "job/step/memory.max": "max"} | files


def test_used_memory_counts_against_an_ancestors_limit(fake_cgroup):
    fake_cgroup("0::/job/step", create_version_2_files({}))
    assert_capacity(30)


def test_the_page_cache_counts_as_reclaimable_but_shared_memory_does_not(fake_cgroup):
    megabytes_by_name = {"file": 50, "shmem": 35, "inactive_file": 10, "active_file": 5, "slab_reclaimable": 2}
    stat_text = "\n".join(f"{name} {megabytes * MB}" for name, megabytes in megabytes_by_name.items())
    fake_cgroup("0::/job/step", create_version_2_files({"job/memory.stat": stat_text}))
    assert_capacity(47)


@pytest.mark.parametrize(("swap_limit", "capacity_megabytes"), [("max", 50), (0, 30), (8 * MB, 37)])
def test_swap_adds_capacity_up_to_the_host_free_swap_and_the_cgroup_limit(
    fake_cgroup, write_files, swap_limit, capacity_megabytes
):
    fake_cgroup(
        "0::/job/step", create_version_2_files({"job/memory.swap.max": swap_limit, "job/memory.swap.current": MB})
    )
    write_files(".", {"meminfo": f"SwapTotal:  99999 kB\nSwapFree:   {20 << 10} kB"})
    assert_capacity(capacity_megabytes)


def test_cgroup_version_1_files_give_the_limit_usage_and_swap(fake_cgroup, write_files):
    files = {
        "memory.limit_in_bytes": 2**63 - 4096,
        "job/memory.limit_in_bytes": 100 * MB,
        "job/memory.memsw.limit_in_bytes": 103 * MB,
        "job/memory.usage_in_bytes": 70 * MB,
        "job/memory.stat": f"inactive_file {MB}\ntotal_cache {60 * MB}\ntotal_inactive_file {10 * MB}",
    }
    fake_cgroup("4:memory:/job\n1:cpu:/", files, filesystem="cgroup")
    write_files(".", {"meminfo": f"SwapFree:   {20 << 10} kB"})
    assert_capacity(43)
