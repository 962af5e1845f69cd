"""Parsing host lists, host files and Slurm allocations, and assigning ranks to the hosts."""

import codecs
import os
import re
import subprocess
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

# A name must not start with "-", or ssh would read it as an option.
_HOST_PATTERN = re.compile(r"(?P<name>\w[\w.@-]*)(?::(?P<slots>\d+))?", re.ASCII)
_IPV6_PATTERN = re.compile(r"::|(:\w+){7}")
_SLOT_KEYS = ("slots", "count", "cpu", "max_slots", "max-slots")  # Open MPI's, in order of precedence


class HostError(RuntimeError):
    """A host list is invalid, or a host cannot run the job. The message names the host and the cause."""


class HostSpec(NamedTuple):
    """An entry of a host list. `slot_count` is the number of ranks that the host can run, or None if unspecified."""

    name: str
    slot_count: int | None = None
    uses_srun: bool = False


def read_hosts(host_list: str | None, hostfile: Path | None) -> list[HostSpec]:
    """Return the hosts of `--hosts` or `--hostfile`, or an empty list if both are None."""
    if host_list is not None and hostfile:
        raise HostError(f"--hosts {host_list} conflicts with --hostfile {hostfile}: use only one of them")
    if hostfile:
        return _merge_repeated_hosts(_read_hostfile(hostfile), f"--hostfile {hostfile}")
    if host_list == "slurm":
        return _read_slurm_allocation()
    if host_list is None:
        return []
    entries = host_list.replace(",", " ").split()
    return _merge_repeated_hosts((_parse_host(entry, "--hosts") for entry in entries), f"--hosts {host_list!r}")


def resolve_slot_counts(hosts: Sequence[HostSpec], rank_count: int | None) -> list[int]:
    """Return each host's slot count. Hosts with None share the remainder of `rank_count`, with at least 1 each."""
    unsized_count = sum(host.slot_count is None for host in hosts)
    remaining_count = (rank_count or 0) - sum(host.slot_count or 0 for host in hosts)
    quotient, remainder = divmod(max(0, remaining_count), max(1, unsized_count))
    default_counts = (max(1, quotient + (index < remainder)) for index in range(unsized_count))
    return [next(default_counts) if host.slot_count is None else host.slot_count for host in hosts]


def assign_ranks(slot_counts: Sequence[int], rank_count: int | None) -> list[range]:
    """Fill the slots in order with `rank_count` ranks, or all slots if None. An unused host gets an empty range."""
    rank_count = rank_count or sum(slot_counts)
    if rank_count > sum(slot_counts):
        raise HostError(f"-n {rank_count} exceeds the {sum(slot_counts)} slots of the hosts: add hosts or slots")
    return [range(rank_count)[start:stop] for start, stop in pairwise(accumulate(slot_counts, initial=0))]


def _parse_host(entry: str, source: str) -> HostSpec:
    if not (match := _HOST_PATTERN.fullmatch(entry)):
        advice = ". IPv6 addresses are not supported" if _IPV6_PATTERN.search(entry) else ""
        raise HostError(f"{source} has the entry {entry!r}, expected NAME, NAME:SLOTS or USER@NAME:SLOTS{advice}")
    return HostSpec(match["name"], int(match["slots"]) if match["slots"] else None)


def _read_hostfile(path: Path) -> list[HostSpec]:
    """Parse Open MPI's `NAME slots=N` and MPICH's `NAME:N user=USER`. Other settings on a line are ignored."""
    try:
        contents = path.read_bytes()
    except OSError as error:
        raise HostError(f"cannot read --hostfile {path}: {error.strerror}") from None
    encoding = "utf-16" if contents.startswith(codecs.BOM_UTF16_LE) else "utf-8-sig"  # PowerShell writes UTF-16
    hosts = []
    for line_number, line in enumerate(contents.decode(encoding, errors="replace").splitlines(), 1):
        if not (fields := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split()):
            continue
        source = f"line {line_number} of {path}"
        if invalid_fields := [field for field in fields[1:] if "=" not in field]:
            raise HostError(f"{source} has {invalid_fields[0]!r} after the host, expected a setting such as slots=8")
        host = _parse_host(fields[0], source)
        settings = dict(field.split("=", 1) for field in fields[1:])
        if key := next((key for key in _SLOT_KEYS if key in settings), None):
            if not settings[key].isdecimal():
                raise HostError(f"{source} has {key}={settings[key]}, expected an integer")
            host = host._replace(slot_count=int(settings[key]))
        elif key := next((key for key in settings if "slot" in key.lower()), None):
            raise HostError(f"{source} has {key}={settings[key]}, expected slots={settings[key]}")
        if user := settings.get("user") or settings.get("username"):
            host = host._replace(name=_parse_host(f"{user}@{host.name}", source).name)
        hosts.append(host)
    return hosts


def _merge_repeated_hosts(hosts: Iterable[HostSpec], source: str) -> list[HostSpec]:
    """Sum the slots of a host that is listed several times, as in PBS's node file, and drop hosts with 0 slots."""
    hosts_by_name: dict[str, HostSpec] = {}
    for host in (host for host in hosts if host.slot_count != 0):
        if previous_entry := hosts_by_name.get(host.name):
            host = host._replace(slot_count=(previous_entry.slot_count or 1) + (host.slot_count or 1))
        hosts_by_name[host.name] = host
    if not hosts_by_name:
        raise HostError(f"{source} lists no host with a slot")
    return list(hosts_by_name.values())


def _read_slurm_allocation() -> list[HostSpec]:
    if not (node_list := os.environ.get("SLURM_JOB_NODELIST")):
        raise HostError("--hosts slurm needs an allocation, but SLURM_JOB_NODELIST is unset: use sbatch or salloc")
    try:
        result = subprocess.run(["scontrol", "show", "hostnames", node_list], capture_output=True, text=True)
    except OSError as error:
        raise HostError(f"--hosts slurm cannot run scontrol: {error.strerror}") from None
    if result.returncode or not (names := result.stdout.split()):
        raise HostError(f"scontrol cannot expand SLURM_JOB_NODELIST={node_list}: {result.stderr.strip()}")
    # The variable has a form such as "8(x3),4". One task per node is Slurm's default, so it sets no slot count.
    task_runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_TASKS_PER_NODE", ""))
    task_counts = [int(task_count) for task_count, node_count in task_runs for _ in range(int(node_count or 1))]
    if len(task_counts) != len(names) or max(task_counts) == 1:
        return [HostSpec(name, uses_srun=True) for name in names]
    return [HostSpec(name, count, uses_srun=True) for name, count in zip(names, task_counts, strict=True)]
