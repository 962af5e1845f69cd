"""The job file: a memfd that holds a host's shared memory and JSON records. Each live rank locks one byte of it."""

import ctypes
import fcntl
import json
import mmap
import os
import struct
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from shoal.core.memory_views import ExternalMemory, get_address
from shoal.kernels.layout import PAGE_BYTES, WORD_BYTES
from shoal.transport.system.cgroups import MemoryLimits
from shoal.transport.system.processes import read_system_file

MEMFD_NAME = "shoal-job"
COMMIT_CHUNK_BYTES = 8 << 20
MAX_READ_ATTEMPTS = 100  # a record's checksum is wrong while the record is being written
_MFD_CLOEXEC = 1
_MADV_REMOVE, _MADV_DONTDUMP = 9, 16
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_RECORD_HEADER = struct.Struct("II")  # length, checksum

# libc is called directly, since some Python builds lack os.memfd_create, and since the mmap module duplicates the
# descriptor. Closing any duplicate would release this process's lock on its byte.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)

unmap_listeners: list[Callable[[int, int], object]] = []
"""Callbacks of (address, size_bytes), run before a range is unmapped or discarded. RDMA may have registered it."""


def _check_result(result: int, operation: str) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), f"{os.strerror(ctypes.get_errno())} while {operation}")
    return result


def round_up_to_pages(size_bytes: int) -> int:
    page_bytes = max(PAGE_BYTES, mmap.PAGESIZE)
    return -(-size_bytes // page_bytes) * page_bytes


def discard_pages(memory: np.ndarray) -> None:
    """Return the pages of `memory`, a range of a mapping, to the operating system."""
    _notify_unmap_listeners(get_address(memory), memory.nbytes)
    _libc.madvise(ctypes.c_void_p(get_address(memory)), ctypes.c_size_t(memory.nbytes), _MADV_REMOVE)


def _unmap_range(address: int, size_bytes: int) -> None:
    _notify_unmap_listeners(address, size_bytes)
    _libc.munmap(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes))


def _notify_unmap_listeners(address: int, size_bytes: int) -> None:
    for listener in unmap_listeners:
        listener(address, size_bytes)


@cache
def _is_overcommit_strict() -> bool:
    """Return whether a page fault on shared memory raises SIGBUS when the commit limit is reached."""
    return read_system_file("/proc/sys/vm/overcommit_memory") in ("2\n", None)  # assume so if the mode is unknown


class JsonRecord(NamedTuple):
    """A range of the file in which one rank writes JSON for the others. It takes no memory until it is written."""

    offset: int
    capacity_bytes: int


class JobFile:
    """A new job file, or the one that `descriptor` refers to.

    A signal handler or a thread may close the file at any time. Records then read as None, and all bytes as locked.
    """

    is_shared = True  # whether other processes can map it

    def __init__(self, descriptor: int | None = None) -> None:
        if descriptor is None:
            descriptor = _check_result(_libc.memfd_create(MEMFD_NAME.encode(), _MFD_CLOEXEC), "creating shared memory")
            os.fchmod(descriptor, 0o600)
        self.descriptor, self._limits = descriptor, MemoryLimits()

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def commit_range(self, offset: int, size_bytes: int) -> None:
        """Allocate a range's memory now, so that a shortage is an OSError here rather than a SIGBUS later."""
        os.posix_fallocate(self.descriptor, offset, size_bytes)

    def check_capacity(self, size_bytes: int) -> None:
        """Raise OSError if committing `size_bytes` would trigger the out-of-memory killer."""
        self._limits.check_capacity(size_bytes)

    def commit_within_memory_limits(self, offset: int, size_bytes: int) -> None:
        """Commit all of a range, or none. Recheck the limits every COMMIT_CHUNK_BYTES, since peers also allocate."""
        try:
            for committed_bytes in range(0, size_bytes, COMMIT_CHUNK_BYTES):
                self.check_capacity(size_bytes - committed_bytes)
                self.commit_range(offset + committed_bytes, min(COMMIT_CHUNK_BYTES, size_bytes - committed_bytes))
        except BaseException:
            self.discard_range(offset, size_bytes, records=())
            raise

    def reserve_range(self, offset: int, size_bytes: int) -> None:
        """Extend the file over a range. Commit all of it only if a page fault there could raise SIGBUS."""
        skipped_bytes = 0 if _is_overcommit_strict() else size_bytes - 1
        self.commit_range(offset + skipped_bytes, size_bytes - skipped_bytes)

    def discard_range(self, offset: int, size_bytes: int, records: Iterable[JsonRecord]) -> None:
        """Free a range's memory. If hole punching fails, as on gVisor, only clear `records`, which lie in the range."""
        if _libc.fallocate(self.descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size_bytes)):
            for record in records:
                if self.read_record(record) is not None:
                    os.pwrite(self.descriptor, bytes(_RECORD_HEADER.size), record.offset)

    def map_range(self, offset: int, size_bytes: int, writable: bool = True) -> np.ndarray:
        """Return a range as an array of bytes, which stays mapped as long as any view of it is alive."""
        protection = mmap.PROT_READ | mmap.PROT_WRITE if writable else mmap.PROT_READ
        address = _libc.mmap(None, size_bytes, protection, mmap.MAP_SHARED, self.descriptor, offset)
        _check_result(address, f"mapping {size_bytes} bytes of shared memory")
        mapping = ExternalMemory(address, size_bytes, writable)
        weakref.finalize(mapping, _unmap_range, address, size_bytes).atexit = False
        # A core dump would allocate every hole of the sparse file.
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size_bytes), _MADV_DONTDUMP)
        return np.asarray(mapping)

    def read_word(self, range_offset: int, field_offset: int = 0) -> int:
        """Return the word at `field_offset` in the range that starts at `range_offset`, without mapping the range."""
        data = os.pread(self.descriptor, WORD_BYTES, range_offset + field_offset)
        return int.from_bytes(data, sys.byteorder, signed=True)

    def write_record(self, record: JsonRecord, value: Any) -> bool:
        """Store `value` in `record` as JSON. Return False if it does not fit."""
        text = json.dumps(value).encode()
        does_fit = _RECORD_HEADER.size + len(text) <= record.capacity_bytes
        if does_fit and self.descriptor >= 0:
            os.pwrite(self.descriptor, _RECORD_HEADER.pack(len(text), zlib.crc32(text)) + text, record.offset)
        return does_fit

    def read_record(self, record: JsonRecord) -> Any:
        """Return the value in `record`, or None if it was never written or its writer stopped during a write."""
        if self.descriptor < 0:
            return None
        for _ in range(MAX_READ_ATTEMPTS):
            header = os.pread(self.descriptor, _RECORD_HEADER.size, record.offset)
            length, checksum = _RECORD_HEADER.unpack(header.ljust(_RECORD_HEADER.size, b"\0"))
            text = os.pread(self.descriptor, min(length, record.capacity_bytes), record.offset + _RECORD_HEADER.size)
            if zlib.crc32(text) == checksum:
                return json.loads(text) if text else None
        return None

    def lock_byte(self, offset: int) -> None:
        """Lock a byte until this process exits, even as a zombie. A forked child does not inherit the lock."""
        fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def get_lock_holder(self, offset: int) -> int | None:
        """Return the pid that locks byte `offset`: 0 if in another pid namespace, None if no other process does."""
        if self.descriptor < 0:
            return 0
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
        lock_type, *_, pid = _FLOCK.unpack(fcntl.fcntl(self.descriptor, fcntl.F_GETLK, query))
        return None if lock_type == fcntl.F_UNLCK else pid
