"""Querying Linux about processes, namespaces and network interfaces."""

import fcntl
import os
import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

from shoal.core.os_errors import suppress_system_errors

_SIOCGIFADDR = 0x8915
_IFREQ = struct.Struct("16s4x4s16x")  # struct ifreq: a name, and the address within a sockaddr_in
_START_TIME_INDEX = 19  # among the fields of /proc/pid/stat that follow the command's name


def has_exited(pid: int) -> bool:
    """Return whether a process of this pid namespace has exited or is exiting. Return False if that is unknown.

    A killed process keeps its pid and its locks until its memory is freed, but /proc/pid/statm reads as zeros at once.
    """
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    except PermissionError:
        return False
    statm = read_system_file(f"/proc/{pid}/statm") if _is_proc_of_own_namespace() else None
    return statm is not None and not statm.strip("0 \n")


def get_namespace_id(kind: str) -> str | None:
    """Return an identifier of this process's namespace of a `kind` such as "pid", or None if there is no /proc.

    The identifier includes the boot ID, so only this machine and its clones can have the same one.
    """
    if boot_id := read_system_file("/proc/sys/kernel/random/boot_id"):
        with suppress(FileNotFoundError, PermissionError):
            return f"{boot_id.strip()} {Path('/proc/self/ns', kind).stat().st_ino}"
    return None


def list_ip_addresses() -> list[str]:
    """Return each network interface's IPv4 address.

    Virtual machines that were cloned from one snapshot have the same boot ID and namespaces, but different addresses.
    """
    if sys.platform != "linux":
        return []
    addresses = []
    # Importing psutil for this would add 15 ms to every rank's startup.
    with suppress_system_errors(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as query_socket:
        for _, interface_name in socket.if_nameindex():
            with suppress_system_errors():  # an interface may have no address
                reply = fcntl.ioctl(query_socket, _SIOCGIFADDR, _IFREQ.pack(os.fsencode(interface_name), b""))
                addresses.append(socket.inet_ntoa(_IFREQ.unpack(reply)[1]))
    return addresses


def read_start_time() -> float:
    """Return when this process started, in seconds on `time.CLOCK_BOOTTIME`, or 0 if there is no /proc."""
    stat = read_system_file("/proc/self/stat")
    return int(stat.rpartition(")")[2].split()[_START_TIME_INDEX]) / os.sysconf("SC_CLK_TCK") if stat else 0.0


def read_system_file(path: str | Path) -> str | None:
    """Return the text of a file in /proc or /sys, or None if the system reports any error."""
    with suppress_system_errors():
        return Path(path).read_text(errors="replace")
    return None


def _is_proc_of_own_namespace() -> bool:
    """Return False after `unshare --pid` or `nsenter --pid`, which keep a /proc where pids name other processes."""
    with suppress(FileNotFoundError, PermissionError):
        return Path("/proc/self").readlink().name == str(os.getpid())
    return False
