"""The state of an `MPI.File`: its descriptor, its view and its file pointers, and the reads and writes."""

import operator
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from shoal.comm.plans import Plan
from shoal.core.call import Steps
from shoal.kernels import native
from shoal.mpi import constants
from shoal.mpi.comm import Comm
from shoal.mpi.communicator.plan_caching import describe_spec
from shoal.mpi.constants import ERR_AMODE, ERR_ARG, MODE_CREATE, MODE_EXCL, MODE_RDONLY, MODE_RDWR, MODE_WRONLY
from shoal.mpi.datatypes.buffer_spec import parse_region
from shoal.mpi.datatypes.datatype import BYTE, Datatype, convert_to_integer
from shoal.mpi.datatypes.memory import BYTE_DTYPE
from shoal.mpi.datatypes.region import Region
from shoal.mpi.errors import MPIError
from shoal.mpi.info import Info, parse_hints
from shoal.mpi.io.aggregation import DeferredWrite, WriteAggregator, is_worth_aggregating
from shoal.mpi.io.byte_ranges import ByteRanges
from shoal.mpi.io.descriptor import FileDescriptor, run_system_call
from shoal.mpi.io.file_group import FileGroup
from shoal.mpi.io.shared_pointer import SharedFilePointer
from shoal.mpi.io.view import FileView
from shoal.mpi.status import Status, check_status

_ACCESS_FLAGS = {MODE_RDONLY: os.O_RDONLY, MODE_WRONLY: os.O_WRONLY, MODE_RDWR: os.O_RDWR}
_ACCESS_MODES = MODE_RDONLY | MODE_WRONLY | MODE_RDWR
_view_file_buffer = native.get_function("view_file_buffer")

type PositionSource = int | Callable[[int], int]
"""An offset in elements of the view's etype, or a function that adds bytes to a pointer and returns its old value."""


class OpenFile:
    """The constructor is collective over `comm`. A position is a byte offset that counts only the bytes in the view."""

    descriptor: FileDescriptor

    def __init__(self, comm: Comm, filename: Any, amode: int) -> None:
        self.amode = amode
        self.view = FileView(displacement=0, etype=BYTE, filetype=BYTE, datarep="native")
        self.hints: dict[str, str] = {}
        self.errhandler: Any = None
        self.split_call: tuple[str, int] | None = None
        """The name of the split collective that has begun, and the number of bytes that it has transferred."""
        with ExitStack() as cleanup:
            self.comm = Comm.Dup(comm)
            cleanup.callback(self.comm.Free)
            self.group = group = FileGroup(self.comm._context.get_communicator())
            self._rank = self.comm.rank
            self._process = group.comm.process
            # Rank 0 opens the file first, so that it alone creates it.
            group.call_on_root(f"File.Open(amode={amode})", lambda: self._open_path(filename, cleanup))
            group.call_on_all("File.Open", lambda: self._open_path(filename, cleanup) if self._rank else None)
            group.aggregator = WriteAggregator(group.comm.builder, self.descriptor)
            self.shared_pointer = SharedFilePointer(self.comm)
            group.call_on_root("File.Open", lambda: self.shared_pointer.set_position(self.position))
            cleanup.pop_all()

    def close(self) -> None:
        try:
            self.group.synchronize("File.Close")  # This also completes the pending collectives.
            self.shared_pointer.free()
            self.group.call_on_all("File.Close", self.descriptor.close)
            if self.amode & constants.MODE_DELETE_ON_CLOSE:
                self.group.call_on_root("File.Close", lambda: delete_file(self._absolute_path))
        finally:
            self.comm.Free()
            self.descriptor.close()

    def set_view(self, displacement: int, etype: Datatype, filetype: Datatype, datarep: str, info: Info) -> None:
        def create_view_and_hints() -> tuple[FileView, dict[str, str]]:
            offset = displacement
            if displacement == constants.DISPLACEMENT_CURRENT:
                offset, _ = self.view.locate_access(self.shared_pointer.get_position(), size_bytes=1)
            return FileView(offset, etype, filetype, datarep, self.view), parse_hints(info)

        if displacement == constants.DISPLACEMENT_CURRENT:
            self.group.synchronize("File.Set_view")  # The other ranks may still be moving the shared pointer.
        self.view, hints = self.group.call_on_all("File.Set_view", create_view_and_hints)
        self.hints.update(hints)
        self.position = 0
        self.group.call_on_root("File.Set_view", lambda: self.shared_pointer.set_position(0))

    def advance_position(self, size_bytes: int) -> int:
        """Add `size_bytes` to the individual pointer, and return its previous position."""
        position = self.position
        self.position = position + size_bytes
        return position

    def compute_seek_position(self, position: int, offset: int, whence: int) -> int:
        """Return the position to which a seek moves a pointer that is at `position`."""
        if whence == constants.SEEK_CUR:
            offset = convert_to_integer(offset) + position // self.view.etype_bytes
        elif whence == constants.SEEK_END:
            offset = convert_to_integer(offset) + self.view.compute_end_offset(self.descriptor.get_size())
        elif whence != constants.SEEK_SET:
            raise MPIError(ERR_ARG, f"whence is {whence}, expected MPI.SEEK_SET, MPI.SEEK_CUR or MPI.SEEK_END")
        return self.view.convert_offset(offset)

    def reserve_in_rank_order(self, call_name: str, buf: Any, status: Status | None) -> PositionSource:
        """Advance the shared pointer past the `buf` of every rank, in rank order, and return this rank's position."""

        def parse_size() -> int:
            check_status(status)
            return parse_region(buf, writable=False).nbytes

        sizes = Comm.allgather(self.comm, self.group.call_on_all(call_name, parse_size))
        start = Comm.bcast(self.comm, None if self._rank else self.shared_pointer.advance_position(sum(sizes)))
        return lambda _: start + sum(sizes[: self._rank])

    def read(self, source: PositionSource, buf: Any, status: Status | None = None) -> int:
        """Read into the buffer specification `buf`. Return the number of bytes read, and store it in `status`."""
        if status is not None:
            check_status(status)
        if self.amode & MODE_WRONLY:
            raise MPIError(constants.ERR_ACCESS, f"{self.descriptor.path!r} was opened with MPI.MODE_WRONLY")
        region = self._parse_buffer(buf, is_read=True)
        packed = np.empty(region.nbytes, BYTE_DTYPE) if isinstance(region, Region) else region
        offset, ranges = self._locate_access(source, len(packed))
        size_bytes = self.descriptor.read(offset, ranges, packed)
        if isinstance(region, Region):
            region.unpack(packed[:size_bytes])
        if status is not None:
            set_byte_count(status, size_bytes)
        return size_bytes

    def write(self, source: PositionSource, buf: Any, status: Status | None = None) -> int:
        """Write the buffer specification `buf`. Return the number of bytes written, and store it in `status`."""
        if status is not None:
            check_status(status)
        size_bytes = self.descriptor.write(*self._prepare_write(source, buf))
        if status is not None:
            set_byte_count(status, size_bytes)
        return size_bytes

    def read_collectively(
        self, source: PositionSource, buf: Any, status: Status | None = None
    ) -> Steps[int | Exception]:
        """Read immediately, since that needs no other rank. Return the collectives that propagate any error."""
        outcome: int | Exception
        try:
            outcome = self.read(source, buf, status)
        except Exception as error:
            outcome = error
        return self.group.complete_call("a collective read", outcome)

    def write_collectively(
        self, source: PositionSource, buf: Any, status: Status | None = None
    ) -> Steps[int | Exception]:
        """Write immediately, or defer many small ranges to a two-phase write. Return the remaining collectives."""
        outcome: int | Exception
        deferred_write = None
        try:
            if status is not None:
                check_status(status)
            offset, ranges, packed = self._prepare_write(source, buf)
            if ranges and is_worth_aggregating(ranges) and self.group.comm.size > 1 and not self.descriptor.is_atomic:
                outcome, deferred_write = len(packed), DeferredWrite(offset, ranges, packed)
            else:
                outcome = self.descriptor.write(offset, ranges, packed)
            if status is not None:
                set_byte_count(status, outcome)
        except Exception as error:
            outcome = error
        return self.group.complete_call("a collective write", outcome, deferred_write)

    def check_writable(self) -> None:
        if self.amode & MODE_RDONLY:
            raise MPIError(constants.ERR_READ_ONLY, f"{self.descriptor.path!r} was opened with MPI.MODE_RDONLY")

    def _prepare_write(self, source: PositionSource, buf: Any) -> tuple[int, ByteRanges | None, np.ndarray]:
        """Return the file offset, the ranges relative to it (None if contiguous), and the packed bytes of `buf`."""
        self.check_writable()
        region = self._parse_buffer(buf, is_read=False)
        packed = region.pack() if isinstance(region, Region) else region
        return *self._locate_access(source, len(packed)), packed

    def _parse_buffer(self, buf: Any, is_read: bool) -> np.ndarray | Region:
        """Return the bytes of the specification `buf` if they are contiguous, and otherwise its region."""
        memory_or_key = _view_file_buffer(self._process, buf, is_read)
        if not isinstance(memory_or_key, int):
            return memory_or_key
        # The compiled function cannot parse `buf`. Its result is the cache key for the format of `buf`, or 0 for none.
        region = parse_region(buf, writable=is_read)
        if memory_or_key and memory_or_key not in self._process.plans:
            keepalive: list[Any] = []
            self._process.plans.cache_plan(memory_or_key, Plan(bytes(describe_spec(buf, keepalive))), keepalive)
        return region.memory if region.is_contiguous else region

    def _locate_access(self, source: PositionSource, size_bytes: int) -> tuple[int, ByteRanges | None]:
        """Return the file offset of `size_bytes` at `source`, and their relative ranges, or None if contiguous."""
        position = source(size_bytes) if callable(source) else self.view.convert_offset(source)
        return self.view.locate_access(position, size_bytes)

    def _open_path(self, filename: Any, cleanup: ExitStack) -> None:
        path = os.fsdecode(filename)
        flags = _convert_amode(self.amode)
        if self._rank != 0:
            flags &= ~(os.O_CREAT | os.O_EXCL)
        spans_hosts = len(self.group.comm.list_local_group_ranks()) < self.comm.size
        self.descriptor = FileDescriptor(path, flags, spans_hosts, self.group.comm.timeout)
        cleanup.callback(self.descriptor.close)
        self._absolute_path = Path(path).absolute()  # The program may change its directory before it closes the file.
        self.position = self.descriptor.get_size() if self.amode & constants.MODE_APPEND else 0


def set_byte_count(status: Status, size_bytes: int) -> None:
    """Reset `status`, and set its count to `size_bytes`."""
    status._reset_fields()
    status.count = size_bytes


def delete_file(filename: Any) -> None:
    run_system_call("delete", os.fsdecode(filename), os.unlink, filename)


def _convert_amode(amode: int) -> int:
    """Return the flags of `os.open` for the MPI access mode `amode`."""
    if operator.index(amode) & _ACCESS_MODES not in _ACCESS_FLAGS:
        raise MPIError(ERR_AMODE, f"amode is {amode}, expected exactly one of MODE_RDONLY, MODE_WRONLY and MODE_RDWR")
    if amode & MODE_RDONLY and amode & (MODE_CREATE | MODE_EXCL):
        raise MPIError(ERR_AMODE, f"amode is {amode}, which combines MODE_RDONLY with MODE_CREATE or MODE_EXCL")
    if amode & MODE_RDWR and amode & constants.MODE_SEQUENTIAL:
        raise MPIError(ERR_AMODE, f"amode is {amode}, which combines MODE_RDWR with MODE_SEQUENTIAL")
    flags = _ACCESS_FLAGS[amode & _ACCESS_MODES]
    if amode & MODE_CREATE:
        flags |= os.O_CREAT | (os.O_EXCL if amode & MODE_EXCL else 0)
    return flags
