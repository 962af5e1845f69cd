"""Finding the sockets of UCX and Gloo, which neither exposes, so that no child process keeps them open.

An RDMA device counts as a socket: while a child has it open, the device acknowledges packets for the dead parent.
"""

import os
import re
import stat
from pathlib import Path

from shoal.core.os_errors import suppress_system_errors

type Sockets = set[tuple[int, int]]
"""The file descriptor and the inode of each socket."""

RDMA_DEVICE_DIRECTORY = Path("/dev/infiniband")


def list_open_sockets() -> Sockets:
    sockets = set()
    for path in Path("/dev/fd").glob("*"):
        with suppress_system_errors():
            status = os.fstat(int(path.name))
            if stat.S_ISSOCK(status.st_mode) or path.readlink().parent == RDMA_DEVICE_DIRECTORY:
                sockets.add((int(path.name), status.st_ino))
    return sockets


def list_polled_sockets(epoll_descriptor: int) -> Sockets:
    """Return the files registered with `epoll_descriptor`, directly or through nested epoll instances."""
    sockets = set()
    with suppress_system_errors():
        descriptor_info = Path(f"/proc/self/fdinfo/{epoll_descriptor}").read_text()
        for descriptor, inode in re.findall(r"(?m)^tfd: *(\d+) .* ino:([0-9a-f]+)", descriptor_info):
            sockets.add((int(descriptor), int(inode, 16)))
            with suppress_system_errors():  # another thread has closed the descriptor
                if not stat.S_ISSOCK(os.fstat(int(descriptor)).st_mode):
                    sockets |= list_polled_sockets(int(descriptor))
    return sockets


def set_close_on_exec(sockets: Sockets) -> None:
    """Keep a program that this process executes, as with `os.system`, from inheriting those `sockets` that are open."""
    for descriptor, inode in sockets:
        with suppress_system_errors():
            if os.fstat(descriptor).st_ino == inode:
                os.set_inheritable(descriptor, False)


def close_sockets(sockets: Sockets) -> None:
    """Redirect those `sockets` that are open to /dev/null, since UCX or Gloo still holds the descriptor numbers."""
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor, _ in sockets & list_open_sockets():
        os.dup2(null_descriptor, descriptor, inheritable=False)
    os.close(null_descriptor)
