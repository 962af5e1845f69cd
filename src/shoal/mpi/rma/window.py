"""`MPI.Win`. Accesses and locks first call a compiled `try_*` method, and fall back to Python if it returns False."""

from typing import Any, NoReturn, Self

from shoal.comm.native_methods import FrontendBase, create_native_method
from shoal.mpi import constants
from shoal.mpi.attributes import AttributeMethods
from shoal.mpi.collectives.data_movement import prepare_barrier
from shoal.mpi.comm import COMM_SELF, Comm, Errhandler
from shoal.mpi.communicator.group import Group
from shoal.mpi.constants import ERR_WIN, LOCK_EXCLUSIVE, MODE_NOSUCCEED, PROC_NULL
from shoal.mpi.datatypes.memory import EMPTY_BYTES, buffer
from shoal.mpi.datatypes.op import SUM, Op
from shoal.mpi.errors import MPIError, make_unsupported_function
from shoal.mpi.handle import MPIHandle, create_predefined_handle
from shoal.mpi.info import INFO_NULL, Info, parse_hints
from shoal.mpi.native.window_layout import ACCUMULATE, COMPARE_AND_SWAP, FETCH_AND_OP, GET, GET_ACCUMULATE, PUT
from shoal.mpi.request import Request, wrap_request
from shoal.mpi.rma import epochs, teardown
from shoal.mpi.rma.access import COMPLETED_REQUEST, run_access
from shoal.mpi.rma.remote import RemoteAccess
from shoal.mpi.rma.state import Window


def check_comm_and_info(comm: Comm, info: Info | None) -> None:
    """Validate the arguments `comm` and `info` of a call that creates a window or opens a file."""
    if not isinstance(comm, Comm):
        raise TypeError(f"comm must be an MPI.Intracomm, not {type(comm).__name__}")
    if Comm.Is_inter(comm):
        raise MPIError(constants.ERR_COMM, "comm is an intercommunicator, expected an intracommunicator: call Merge")
    parse_hints(info)


class _NullWindow:
    """The window of a null `MPI.Win`. Any use raises, so that no method needs to check for a null handle."""

    def __getattr__(self, name: str) -> NoReturn:
        raise MPIError(ERR_WIN, "this MPI.Win is null, or has been freed")


class _WinReferent(FrontendBase):
    """The `_target` of an `MPI.Win` handle. `Win`'s native (compiled) methods find the `Window` in its `_comm`."""

    def __init__(self, window: Window) -> None:
        self._comm = window
        self._is_native_enabled = True
        local_target = window.targets[window.rank]
        self.attributes = {
            constants.WIN_BASE: local_target.address if local_target.size_bytes else 0,
            constants.WIN_SIZE: local_target.size_bytes,
            constants.WIN_DISP_UNIT: local_target.unit_bytes,
            constants.WIN_FLAVOR: window.flavor,
            constants.WIN_MODEL: constants.WIN_UNIFIED,
        }

    name = property(lambda self: self._comm.name, lambda self, name: setattr(self._comm, "name", name))


class Win(AttributeMethods, MPIHandle):
    _error_class = ERR_WIN
    _window: Any

    @classmethod
    def Create(cls, memory: Any, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF) -> Self:
        return cls._create(constants.WIN_FLAVOR_CREATE, memory, disp_unit, info, comm)

    @classmethod
    def Allocate(cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF) -> Self:
        return cls._create(constants.WIN_FLAVOR_ALLOCATE, size, disp_unit, info, comm)

    @classmethod
    def Allocate_shared(cls, size: int, disp_unit: int = 1, info: Info = INFO_NULL, comm: Comm = COMM_SELF) -> Self:
        return cls._create(constants.WIN_FLAVOR_SHARED, size, disp_unit, info, comm)

    Create_dynamic = Attach = Detach = make_unsupported_function("dynamic windows", "use Win.Create or Win.Allocate")
    Create_errhandler = Comm.Create_errhandler

    def Free(self) -> None:
        super().Free()
        self._window = _NullWindow()

    def Shared_query(self, rank: int) -> tuple[buffer, int]:
        """Return `rank`'s memory, empty unless this process maps it. `PROC_NULL` selects the first non-empty one."""
        window = self._window
        if rank == PROC_NULL:
            rank = min((rank for rank, memory in window.mapped_memories.items() if len(memory)), default=0)
        rank = window.resolve_rank(rank)
        return buffer(window.mapped_memories.get(rank, EMPTY_BYTES)), window.targets[rank].unit_bytes

    def tomemory(self) -> buffer:
        memory, _ = Win.Shared_query(self, self._window.rank)
        return memory

    def __buffer__(self, flags: int) -> memoryview:
        return Win.tomemory(self).data

    def Get_name(self) -> str:
        return self._window.name if self else "MPI_WIN_NULL"

    def Get_group(self) -> Group:
        return self._window.mpi_comm.Get_group()

    def Get_info(self) -> Info:
        return self._window.mpi_comm.Get_info()

    def Set_info(self, info: Info) -> None:
        self._window.mpi_comm.Set_info(info)

    def Get_errhandler(self) -> Errhandler:
        return self._window.mpi_comm.Get_errhandler()

    def Set_errhandler(self, errhandler: Errhandler) -> None:
        self._window.mpi_comm.Set_errhandler(errhandler)

    def Call_errhandler(self, errorcode: int) -> None:
        self._window.mpi_comm.Call_errhandler(errorcode)

    group, info = property(Get_group), property(Get_info, Set_info)
    group_rank = property(lambda self: self._window.rank)
    group_size = property(lambda self: self._window.size)
    flavor = property(lambda self: self.Get_attr(constants.WIN_FLAVOR))
    model = property(lambda self: self.Get_attr(constants.WIN_MODEL))

    @property
    def attrs(self) -> tuple[int, ...]:
        return tuple(map(self.Get_attr, (constants.WIN_BASE, constants.WIN_SIZE, constants.WIN_DISP_UNIT)))

    def Put(self, origin: Any, target_rank: int, target: Any = None) -> None:
        if not self._window.try_access(PUT, origin, target_rank, target):
            run_access(self._window, PUT, origin, target_rank, target)

    def Get(self, origin: Any, target_rank: int, target: Any = None) -> None:
        if not self._window.try_access(GET, origin, target_rank, target):
            run_access(self._window, GET, origin, target_rank, target)

    def Accumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        if not self._window.try_access(ACCUMULATE, origin, target_rank, target, op):
            run_access(self._window, ACCUMULATE, origin, target_rank, target, op)

    def Get_accumulate(self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM) -> None:
        if not self._window.try_access(GET_ACCUMULATE, origin, target_rank, target, op, result):
            run_access(self._window, GET_ACCUMULATE, origin, target_rank, target, op, result)

    def Fetch_and_op(self, origin: Any, result: Any, target_rank: int, target_disp: int = 0, op: Op = SUM) -> None:
        if not self._window.try_access(FETCH_AND_OP, origin, target_rank, target_disp, op, result):
            run_access(self._window, FETCH_AND_OP, origin, target_rank, target_disp, op, result)

    def Compare_and_swap(self, origin: Any, compare: Any, result: Any, target_rank: int, target_disp: int = 0) -> None:
        if not self._window.try_access(COMPARE_AND_SWAP, origin, target_rank, target_disp, None, result, compare):
            run_access(self._window, COMPARE_AND_SWAP, origin, target_rank, target_disp, None, result, compare)

    def Rput(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        return self._start_access(PUT, origin, target_rank, target)

    def Rget(self, origin: Any, target_rank: int, target: Any = None) -> Request:
        return self._start_access(GET, origin, target_rank, target)

    def Raccumulate(self, origin: Any, target_rank: int, target: Any = None, op: Op = SUM) -> Request:
        return self._start_access(ACCUMULATE, origin, target_rank, target, op)

    def Rget_accumulate(self, origin: Any, result: Any, target_rank: int, target: Any = None, op: Op = SUM) -> Request:
        return self._start_access(GET_ACCUMULATE, origin, target_rank, target, op, result)

    def Fence(self, assertion: int = 0) -> None:
        window = self._window
        if window.has_remote_targets:
            epochs.flush_targets(window, range(window.size))
        window.context.run_collective(prepare_barrier, None, None)
        window.is_fence_open = 0 if assertion & MODE_NOSUCCEED else 1

    def Post(self, group: Group, assertion: int = 0) -> None:
        self._window.open_exposure_epoch(group, assertion)

    def Wait(self) -> bool:
        return self._window.close_exposure_epoch(True)  # is_blocking=True

    def Test(self) -> bool:
        return self._window.close_exposure_epoch(False)  # is_blocking=False

    def Start(self, group: Group, assertion: int = 0) -> None:
        self._window.open_active_epoch(group, assertion)

    def Complete(self) -> None:
        window = self._window
        if window.has_remote_targets and window.start_ranks is not None:
            epochs.flush_targets(window, window.start_ranks)
        window.close_active_epoch()

    def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        if not self._window.try_open_epoch(rank, lock_type, assertion):
            epochs.lock_target(self._window, rank, lock_type, assertion)

    def Unlock(self, rank: int) -> None:
        if not self._window.try_close_epoch(rank):
            epochs.unlock_remote_target(self._window, rank)

    def Lock_all(self, assertion: int = 0) -> None:
        epochs.lock_all_targets(self._window, assertion)

    def Unlock_all(self) -> None:
        for rank in range(self._window.size):
            Win.Unlock(self, rank)

    def Flush(self, rank: int) -> None:
        if not self._window.try_flush(rank):
            epochs.flush_targets(self._window, [rank])

    def Flush_local(self, rank: int) -> None:
        if not self._window.try_flush(rank):
            epochs.flush_targets(self._window, [rank], is_local=True)

    def Flush_all(self) -> None:
        if not self._window.try_flush():
            epochs.flush_targets(self._window, range(self._window.size))

    def Flush_local_all(self) -> None:
        if not self._window.try_flush():
            epochs.flush_targets(self._window, range(self._window.size), is_local=True)

    def Sync(self) -> None:
        if not self._window.try_flush():
            epochs.flush_targets(self._window, [])

    @classmethod
    def _wrap(cls, target: _WinReferent | None) -> Self:
        handle = super()._wrap(target)
        handle._window = target._comm if target else _NullWindow()
        return handle

    @classmethod
    def _create(cls, flavor: int, memory_or_size: Any, disp_unit: int, info: Info, comm: Comm) -> Self:
        check_comm_and_info(comm, info)
        window = Window(flavor, memory_or_size, disp_unit, comm)
        window.mpi_comm.Set_info(info)
        if window.has_remote_targets:
            window.remote = RemoteAccess(window)
        teardown.register_window(window)
        return cls._wrap(_WinReferent(window))

    def _start_access(self, *arguments: Any) -> Request:
        window = self._window
        return wrap_request(COMPLETED_REQUEST if window.try_access(*arguments) else run_access(window, *arguments))

    def _release_target(self, target: _WinReferent) -> None:
        self._delete_attributes()
        teardown.free_window(target._comm)


# Replace these methods with compiled ones, which call the same method of `_window` without creating a Python frame.
for _method in (
    *(Win.Put, Win.Get, Win.Accumulate, Win.Get_accumulate, Win.Fetch_and_op, Win.Compare_and_swap),
    *(Win.Post, Win.Wait, Win.Test, Win.Start, Win.Lock, Win.Unlock),
    *(Win.Flush, Win.Flush_local, Win.Flush_all, Win.Flush_local_all, Win.Sync),
):
    setattr(Win, _method.__name__, create_native_method(_method, "_window", handle_class=Win, entry_prefix="window_"))

WIN_NULL = create_predefined_handle("WIN_NULL", Win)
