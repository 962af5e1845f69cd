"""One rank's system calls on an open file. Short transfers are resumed, and an `OSError` becomes an `MPI.Exception`."""

import ctypes
import errno
import fcntl
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from shoal.core.polling import poll_until
from shoal.kernels import native
from shoal.mpi import constants
from shoal.mpi.errors import MPIError
from shoal.mpi.io.byte_ranges import ByteRanges
from shoal.mpi.io.view import make_offset_error
from shoal.transport.system.preallocation import preallocate_range

# A system call costs as much as copying about this many bytes. Ranges that start closer together are read with the
# gaps between them ("data sieving"), in chunks that fit in the L2 cache.
SIEVING_THRESHOLD_BYTES = 10 << 10
SIEVING_CHUNK_BYTES = 256 << 10

_transfer_file_ranges = native.get_function("transfer_file_ranges")
_PREAD, _PWRITE = (ctypes.cast(ctypes.CDLL(None)[name], ctypes.c_void_p).value for name in ("pread", "pwrite"))
_ERROR_CLASSES = {
    errno.ENOENT: constants.ERR_NO_SUCH_FILE,
    errno.EEXIST: constants.ERR_FILE_EXISTS,
    errno.EROFS: constants.ERR_READ_ONLY,
    errno.ENOSPC: constants.ERR_NO_SPACE,
    errno.EDQUOT: constants.ERR_QUOTA,
    **dict.fromkeys([errno.EACCES, errno.EPERM], constants.ERR_ACCESS),
    **dict.fromkeys([errno.EBUSY, errno.ETXTBSY], constants.ERR_FILE_IN_USE),
    **dict.fromkeys([errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP], constants.ERR_BAD_FILE),
}


def run_system_call(verb: str, path: str, function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`. If that raises `OSError`, raise an `MPI.Exception`: "cannot <verb> <path>"."""
    try:
        return function(*args)
    except OSError as error:
        raise _convert_errno(verb, path, error.errno or errno.EIO) from error


def _convert_errno(verb: str, path: str, error_number: int) -> MPIError:
    error_class = _ERROR_CLASSES.get(error_number, constants.ERR_IO)
    return MPIError(error_class, f"cannot {verb} {path!r}: {os.strerror(error_number)}")


class FileDescriptor:
    """An open file. A read or write covers `ranges`, relative to `offset`, or is contiguous if `ranges` is None.

    With `spans_hosts`, each access locks its bytes. Otherwise an NFS client could write back stale bytes of a page that
    it shares with another host. Acquiring a lock times out after `timeout_seconds`.
    """

    def __init__(self, path: str, flags: int, spans_hosts: bool, timeout_seconds: float) -> None:
        self.path, self._spans_hosts, self._timeout_seconds = path, spans_hosts, timeout_seconds
        self.is_atomic = False
        """Whether each access locks its bytes, so that it is atomic with respect to those of other ranks."""
        self._fd = run_system_call("open", path, os.open, path, flags, 0o666)  # The umask restricts this mode.
        self._close_finalizer = weakref.finalize(self, os.close, self._fd)
        self._close_finalizer.atexit = False  # The program's own exit handlers may still use the file.
        self._thread_lock = threading.Lock()  # POSIX locks do not exclude the threads of one process.

    def close(self) -> None:
        self._fd = -1  # A pending access must not reach a file that reuses the descriptor.
        run_system_call("close", self.path, self._close_finalizer)

    def get_size(self) -> int:
        return run_system_call("get the size of", self.path, os.fstat, self._fd).st_size

    def resize(self, size_bytes: int) -> None:
        run_system_call("resize", self.path, os.ftruncate, self._fd, size_bytes)

    def preallocate(self, size_bytes: int) -> None:
        if size_bytes:
            run_system_call("allocate space for", self.path, preallocate_range, self._fd, 0, size_bytes)

    def sync(self) -> None:
        run_system_call("sync", self.path, os.fsync, self._fd)

    def write(self, offset: int, ranges: ByteRanges | None, packed: np.ndarray) -> int:
        """Write the byte array `packed` to `ranges`, and return the number of bytes written."""
        size_bytes = ranges.total_bytes if ranges else len(packed)
        result = self._transfer_ranges(_PWRITE, offset, ranges, packed, sieve_bytes=0)
        if result != size_bytes:
            raise _convert_errno("write to", self.path, -result if result < 0 else errno.EIO)
        return size_bytes

    def read(self, offset: int, ranges: ByteRanges | None, packed: np.ndarray) -> int:
        """Read into the byte array `packed`, stopping early only at the end of the file. Return the byte count."""
        sieve_bytes = min(ranges.end_offset, SIEVING_CHUNK_BYTES) if ranges else 0
        result = self._transfer_ranges(_PREAD, offset, ranges, packed, sieve_bytes)
        if result < 0:
            raise _convert_errno("read from", self.path, -result)
        return result

    def _transfer_ranges(
        self, function_address: int | None, offset: int, ranges: ByteRanges | None, packed: np.ndarray, sieve_bytes: int
    ) -> int:
        """Call pread or pwrite, at `function_address`. Return the bytes transferred, or the negative errno."""
        arguments = offset, ranges and ranges.table, packed, sieve_bytes, SIEVING_THRESHOLD_BYTES
        try:
            if not (self.is_atomic or self._spans_hosts):
                return _transfer_file_ranges(function_address, self._fd, *arguments)
            lock_type = fcntl.LOCK_SH if function_address == _PREAD else fcntl.LOCK_EX
            with self._lock_bytes(lock_type, offset, ranges.end_offset if ranges else len(packed)):
                return _transfer_file_ranges(function_address, self._fd, *arguments)
        except OverflowError:
            raise make_offset_error(offset) from None

    @contextmanager
    def _lock_bytes(self, lock_type: int, offset: int, length: int) -> Iterator[None]:
        def try_lockf(operation: int) -> bool:
            try:
                if length:  # To `lockf`, a length of 0 means the rest of the file.
                    fcntl.lockf(self._fd, operation, length, offset)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                if error.errno != errno.ENOSYS or self.is_atomic:  # Lustre may lack locks, but its caches are coherent.
                    raise
            return True

        with self._thread_lock:
            try_lock = partial(run_system_call, "lock", self.path, try_lockf, lock_type | fcntl.LOCK_NB)
            if not poll_until(try_lock, timeout_seconds=self._timeout_seconds):
                raise MPIError(
                    constants.ERR_FILE_IN_USE,
                    f"another process has locked bytes {offset} to {offset + length} of {self.path!r} for longer "
                    f"than the timeout of {self._timeout_seconds:g} s",
                )
            try:
                yield
            finally:
                run_system_call("unlock", self.path, try_lockf, fcntl.LOCK_UN)
