"""Unix sockets: a directory that is short enough for a socket's path, and authenticating a peer."""

import os
import socket
import struct
from tempfile import TemporaryDirectory, gettempdirb

_CREDENTIALS = struct.Struct("iII")  # struct ucred: pid, uid, gid
_MAX_TMPDIR_BYTES = 70  # the path of a Unix socket is limited to 103 bytes on macOS, and 107 on Linux


def create_socket_directory(prefix: str | None = None) -> TemporaryDirectory[str]:
    """Return a temporary directory for a socket. It is in /tmp if TMPDIR is too long for the socket's path."""
    return TemporaryDirectory(prefix=prefix, dir="/tmp" if len(gettempdirb()) > _MAX_TMPDIR_BYTES else None)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer has this process's user. An abstract socket has no file permissions to ensure that."""
    _, uid, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    return uid == os.geteuid()
