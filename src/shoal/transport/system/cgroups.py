"""The limits that a container or a batch system imposes on this process through Linux cgroups, version 1 or 2."""

import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from shoal.transport.system.processes import read_system_file

_PROC_ROOT = Path("/proc")
_UNLIMITED_BYTES = 1 << 62  # version 1 writes "no limit" as a larger number, and version 2 as "max"
_RECLAIMABLE_PATTERN = re.compile(r"^(?:(?:total_)?(?:in)?active_file|slab_reclaimable) (\d+)$", re.MULTILINE)


def read_cpu_quota() -> int | None:
    """Return the lowest CPU quota in cores, or None. Round down, since spinning past the quota throttles all ranks."""
    quotas = []
    for cgroup in _list_cgroup_directories("cpu"):
        for file_names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            fields = " ".join(read_system_file(cgroup / name) or "" for name in file_names).split()
            if len(fields) == 2 and fields[0].isdecimal():  # rather than "max" or -1
                quotas.append(int(fields[0]) // int(fields[1]))
    return min(quotas, default=None)


class MemoryLimits:
    """Checks an allocation in advance, since Linux kills a process that exceeds a host or cgroup memory limit."""

    @cached_property
    def _limited_cgroups(self) -> list[Path]:
        return [cgroup for cgroup in _list_cgroup_directories("memory") if _read_limit_bytes(cgroup) < _UNLIMITED_BYTES]

    def check_capacity(self, size_bytes: int) -> None:
        """Raise OSError if `size_bytes` more would exceed a limit, counting reclaimable memory and swap as free."""
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if size_bytes > host_bytes:
            raise OSError(f"this host has only {host_bytes} bytes of memory")
        for cgroup in self._limited_cgroups:
            limit_bytes = _read_limit_bytes(cgroup)
            used_bytes = _read_integer(cgroup, "memory.current", "memory.usage_in_bytes") or 0
            excess_bytes = used_bytes + size_bytes - limit_bytes
            if excess_bytes > 0 and excess_bytes > _read_reclaimable_bytes(cgroup) + _read_free_swap_bytes(cgroup):
                raise OSError(f"{used_bytes} bytes are in use, of the {limit_bytes} that the cgroup {cgroup} allows")


def _read_limit_bytes(cgroup: Path) -> int:
    return _read_integer(cgroup, "memory.max", "memory.limit_in_bytes") or _UNLIMITED_BYTES


def _read_reclaimable_bytes(cgroup: Path) -> int:
    statistics = read_system_file(cgroup / "memory.stat") or ""
    # Version 1 lists the cgroup's own counters, and then totals that include its descendants. Sum only the totals.
    return sum(map(int, _RECLAIMABLE_PATTERN.findall(statistics[max(0, statistics.find("\ntotal_")) :])))


def _read_free_swap_bytes(cgroup: Path) -> int:
    host_free_kib = re.search(r"^SwapFree: *(\d+) kB", read_system_file(_PROC_ROOT / "meminfo") or "", re.MULTILINE)
    if (limit_bytes := _read_integer(cgroup, "memory.swap.max")) is not None:
        allowed_bytes = limit_bytes - (_read_integer(cgroup, "memory.swap.current") or 0)
    elif (limit_bytes := _read_integer(cgroup, "memory.memsw.limit_in_bytes")) is not None:  # memory plus swap
        allowed_bytes = limit_bytes - _read_limit_bytes(cgroup)
    else:
        allowed_bytes = _UNLIMITED_BYTES
    return max(0, min(int(host_free_kib[1]) << 10 if host_free_kib else 0, allowed_bytes))


def _read_integer(cgroup: Path, *file_names: str) -> int | None:
    """Return the integer in the first of `file_names` that holds one, or None."""
    texts = ((read_system_file(cgroup / name) or "").strip() for name in file_names)
    return next((int(text) for text in texts if text.isdecimal()), None)


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroups for `controller`, and of their mounted ancestors."""
    paths_by_filesystem = {}
    for line in (read_system_file(_PROC_ROOT / "self/cgroup") or "").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths_by_filesystem["cgroup2"] = PurePosixPath(path)
        elif controller in controllers.split(","):
            paths_by_filesystem["cgroup"] = PurePosixPath(path)

    for line in (read_system_file(_PROC_ROOT / "self/mountinfo") or "").splitlines():
        mount, _, filesystem = line.partition(" - ")
        if cgroup := paths_by_filesystem.get(filesystem.partition(" ")[0]):
            root, mount_point = mount.split()[3:5]
            # A container may mount only its own cgroup, while the path `cgroup` still starts at the host's root.
            relative_path = cgroup.relative_to(root) if cgroup.is_relative_to(root) else PurePosixPath()
            yield from (Path(mount_point, directory) for directory in (relative_path, *relative_path.parents))
