"""`MPI.File`.

A nonblocking call that is not collective completes before it returns, and a split collective completes in its `_begin`
call. The MPI standard allows both.
"""

from collections.abc import Callable
from typing import Any, Self

from shoal.comm.request import raise_if_exception
from shoal.core.call import Steps
from shoal.mpi import lifetime
from shoal.mpi.comm import ERRORS_RETURN, Comm, Errhandler
from shoal.mpi.communicator.group import Group
from shoal.mpi.constants import ERR_ARG, ERR_FILE, ERR_IO, MODE_RDONLY, SEEK_SET
from shoal.mpi.datatypes.datatype import BYTE, Datatype, convert_to_integer, create_independent_handle
from shoal.mpi.errors import MPIError
from shoal.mpi.handle import MPIHandle, create_predefined_handle
from shoal.mpi.info import INFO_NULL, Info, parse_hints
from shoal.mpi.io.open_file import OpenFile, delete_file, set_byte_count
from shoal.mpi.request import CompletedRequest, Request, wrap_request
from shoal.mpi.rma.window import check_comm_and_info
from shoal.mpi.status import Status, check_status


def _make_end_method(name: str) -> Callable[..., None]:
    """Return the method that ends the split form of the collective `name`."""

    def end_split(self: "File", buf: Any, status: Status | None = None) -> None:
        file = self._file
        if not file.split_call:
            raise MPIError(ERR_IO, f"no split collective has begun on this file: call {name}_begin first")
        begun_name, size_bytes = file.split_call
        if begun_name != name:
            raise MPIError(ERR_IO, f"{name}_end cannot end {begun_name}_begin: call {begun_name}_end")
        if status is not None:
            check_status(status)
            set_byte_count(status, size_bytes)
        file.split_call = None

    return end_split


class File(MPIHandle):
    _error_class = ERR_FILE
    _default_errhandler = ERRORS_RETURN
    """The error handler of `FILE_NULL`, which new files inherit. Errors are always raised, whatever the handler."""

    @classmethod
    def Open(cls, comm: Comm, filename: Any, amode: int = MODE_RDONLY, info: Info = INFO_NULL) -> Self:
        check_comm_and_info(comm, info)
        file = OpenFile(comm, filename, amode)
        file.hints = parse_hints(info)
        file.errhandler = File._default_errhandler
        return cls._wrap(file)

    def Close(self) -> None:
        file = self._file
        super().Free()  # first, so that the handle is null even if closing fails
        file.close()

    Free = Close

    @classmethod
    def Delete(cls, filename: Any, info: Info = INFO_NULL) -> None:
        delete_file(filename)

    def Get_size(self) -> int:
        return self._file.descriptor.get_size()

    def Set_size(self, size: int) -> None:
        self._change_size("File.Set_size", self._file.descriptor.resize, size)

    def Preallocate(self, size: int) -> None:
        self._change_size("File.Preallocate", self._file.descriptor.preallocate, size)

    def Sync(self) -> None:
        self._file.group.call_on_all("File.Sync", self._file.descriptor.sync)

    def Get_amode(self) -> int:
        return self._file.amode

    def Get_group(self) -> Group:
        return self._file.comm.Get_group()

    def Get_info(self) -> Info:
        return Info.Create(self._file.hints)

    def Set_info(self, info: Info) -> None:
        self._file.hints.update(parse_hints(info))

    def Get_atomicity(self) -> bool:
        return self._file.descriptor.is_atomic

    def Set_atomicity(self, flag: bool) -> None:
        self._file.group.synchronize(f"File.Set_atomicity({bool(flag)})")
        self._file.descriptor.is_atomic = bool(flag)

    size, amode, group = property(Get_size), property(Get_amode), property(Get_group)
    info, atomicity = property(Get_info, Set_info), property(Get_atomicity, Set_atomicity)
    group_rank = property(lambda self: self._file.comm.rank)
    group_size = property(lambda self: self._file.comm.size)

    def Get_errhandler(self) -> Errhandler:
        return Errhandler(self._file.errhandler if self else File._default_errhandler)

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        if self:
            self._file.errhandler = Errhandler(errhandler)
        else:
            File._default_errhandler = Errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        if self.Get_errhandler() != ERRORS_RETURN:
            lifetime.abort_job(errorcode)

    Create_errhandler = Comm.Create_errhandler

    # Views and pointers

    def Set_view(
        self,
        disp: int = 0,
        etype: Datatype = BYTE,
        filetype: Datatype | None = None,
        datarep: str | None = "native",
        info: Info = INFO_NULL,
    ) -> None:
        self._file.set_view(disp, etype, etype if filetype is None else filetype, datarep or "native", info)

    def Get_view(self) -> tuple[int, Datatype, Datatype, str]:
        view = self._file.view
        etype, filetype = map(create_independent_handle, view.definitions)
        return view.displacement, etype, filetype, view.datarep

    def Get_type_extent(self, datatype: Datatype) -> int:
        return datatype.extent

    def Get_byte_offset(self, offset: int) -> int:
        view = self._file.view
        file_offset, _ = view.locate_access(view.convert_offset(offset), size_bytes=1)
        return file_offset

    def Seek(self, offset: int, whence: int = SEEK_SET) -> None:
        self._file.position = self._file.compute_seek_position(self._file.position, offset, whence)

    def Get_position(self) -> int:
        return self._file.position // self._file.view.etype_bytes

    def Seek_shared(self, offset: int, whence: int = SEEK_SET) -> None:
        file, pointer = self._file, self._file.shared_pointer
        file.group.synchronize(f"File.Seek_shared({offset}, {whence})")
        file.group.call_on_root(
            "File.Seek_shared",
            lambda: pointer.set_position(file.compute_seek_position(pointer.get_position(), offset, whence)),
        )

    def Get_position_shared(self) -> int:
        return self._file.shared_pointer.get_position() // self._file.view.etype_bytes

    # Explicit offsets

    def Read_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._file.read(offset, buf, status)

    def Write_at(self, offset: int, buf: Any, status: Status | None = None) -> None:
        self._file.write(offset, buf, status)

    def Iread_at(self, offset: int, buf: Any) -> Request:
        return _create_completed_request(self._file.read(offset, buf))

    def Iwrite_at(self, offset: int, buf: Any) -> Request:
        return _create_completed_request(self._file.write(offset, buf))

    def Read_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        file = self._file
        file.group.run_steps(file.read_collectively(offset, buf, status))

    def Write_at_all(self, offset: int, buf: Any, status: Status | None = None) -> None:
        file = self._file
        file.group.run_steps(file.write_collectively(offset, buf, status))

    def Iread_at_all(self, offset: int, buf: Any) -> Request:
        return self._start_steps(self._file.read_collectively(offset, buf))

    def Iwrite_at_all(self, offset: int, buf: Any) -> Request:
        return self._start_steps(self._file.write_collectively(offset, buf))

    def Read_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin_split_collective(File.Read_at_all, offset, buf)

    def Write_at_all_begin(self, offset: int, buf: Any) -> None:
        self._begin_split_collective(File.Write_at_all, offset, buf)

    # The individual pointer

    def Read(self, buf: Any, status: Status | None = None) -> None:
        self._file.read(self._file.advance_position, buf, status)

    def Write(self, buf: Any, status: Status | None = None) -> None:
        self._file.write(self._file.advance_position, buf, status)

    def Iread(self, buf: Any) -> Request:
        return _create_completed_request(self._file.read(self._file.advance_position, buf))

    def Iwrite(self, buf: Any) -> Request:
        return _create_completed_request(self._file.write(self._file.advance_position, buf))

    def Read_all(self, buf: Any, status: Status | None = None) -> None:
        file = self._file
        file.group.run_steps(file.read_collectively(file.advance_position, buf, status))

    def Write_all(self, buf: Any, status: Status | None = None) -> None:
        file = self._file
        file.group.run_steps(file.write_collectively(file.advance_position, buf, status))

    def Iread_all(self, buf: Any) -> Request:
        return self._start_steps(self._file.read_collectively(self._file.advance_position, buf))

    def Iwrite_all(self, buf: Any) -> Request:
        return self._start_steps(self._file.write_collectively(self._file.advance_position, buf))

    def Read_all_begin(self, buf: Any) -> None:
        self._begin_split_collective(File.Read_all, buf)

    def Write_all_begin(self, buf: Any) -> None:
        self._begin_split_collective(File.Write_all, buf)

    # The shared pointer

    def Read_shared(self, buf: Any, status: Status | None = None) -> None:
        self._file.read(self._file.shared_pointer.advance_position, buf, status)

    def Write_shared(self, buf: Any, status: Status | None = None) -> None:
        self._file.write(self._file.shared_pointer.advance_position, buf, status)

    def Iread_shared(self, buf: Any) -> Request:
        return _create_completed_request(self._file.read(self._file.shared_pointer.advance_position, buf))

    def Iwrite_shared(self, buf: Any) -> Request:
        return _create_completed_request(self._file.write(self._file.shared_pointer.advance_position, buf))

    def Read_ordered(self, buf: Any, status: Status | None = None) -> None:
        position_source = self._file.reserve_in_rank_order("File.Read_ordered", buf, status)
        self._file.group.run_steps(self._file.read_collectively(position_source, buf, status))

    def Write_ordered(self, buf: Any, status: Status | None = None) -> None:
        position_source = self._file.reserve_in_rank_order("File.Write_ordered", buf, status)
        self._file.group.run_steps(self._file.write_collectively(position_source, buf, status))

    def Read_ordered_begin(self, buf: Any) -> None:
        self._begin_split_collective(File.Read_ordered, buf)

    def Write_ordered_begin(self, buf: Any) -> None:
        self._begin_split_collective(File.Write_ordered, buf)

    @property
    def _file(self) -> OpenFile:
        return self._target or self._checked_target  # which raises for a null handle, but is slower

    def _change_size(self, call_name: str, resize: Callable[[int], None], size: int) -> None:
        def check_and_resize() -> None:
            if convert_to_integer(size) < 0:
                raise MPIError(ERR_ARG, f"size is {size}, expected at least 0")
            self._file.check_writable()
            resize(int(size))

        self._file.group.synchronize(f"{call_name}({size})")
        self._file.group.call_on_root(call_name, check_and_resize)

    def _start_steps(self, steps: Steps[int | Exception]) -> Request:
        def complete_steps() -> Steps[Status | Exception]:
            outcome = yield from steps
            return outcome if isinstance(outcome, Exception) else _create_status(outcome)

        comm = self._file.group.comm
        return wrap_request(comm.start_steps(complete_steps(), lambda request: raise_if_exception(request.value)))

    def _begin_split_collective(self, method: Callable[..., None], *args: Any) -> None:
        if self._file.split_call:
            name, _ = self._file.split_call
            raise MPIError(ERR_IO, f"{name}_begin has not been ended, and a file allows one split collective at a time")
        status = Status()
        method(self, *args, status)
        self._file.split_call = method.__name__, status.count

    Read_at_all_end, Write_at_all_end = _make_end_method("Read_at_all"), _make_end_method("Write_at_all")
    Read_all_end, Write_all_end = _make_end_method("Read_all"), _make_end_method("Write_all")
    Read_ordered_end, Write_ordered_end = _make_end_method("Read_ordered"), _make_end_method("Write_ordered")


def _create_status(size_bytes: int) -> Status:
    status = Status()
    set_byte_count(status, size_bytes)
    return status


def _create_completed_request(size_bytes: int) -> Request:
    request = CompletedRequest()
    request.value = _create_status(size_bytes)
    return wrap_request(request)


FILE_NULL = create_predefined_handle("FILE_NULL", File)
