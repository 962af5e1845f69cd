"""The state of an `MPI.Win`: each target rank's memory and locks, and how this process accesses them.

A target is *direct* if this process can access its memory, either in a shared mapping or with `process_vm_readv` and
`process_vm_writev`. Any other target is *remote*, and its rank executes the accesses: see `rma.remote`.
"""

import ctypes
import itertools
import os
import secrets
from typing import Any, NamedTuple

import numpy as np

from shoal.core.memory_views import get_address
from shoal.kernels.layout import WORD_BYTES
from shoal.mpi.comm import Comm
from shoal.mpi.communicator.slow_path import validate_or_reject_call
from shoal.mpi.constants import ERR_DISP, ERR_NO_MEM, ERR_RMA_SHARED, ERR_SIZE, WIN_FLAVOR_CREATE, WIN_FLAVOR_SHARED
from shoal.mpi.datatypes.datatype import convert_to_integer
from shoal.mpi.datatypes.memory import BOTTOM, BYTE_DTYPE, EMPTY_BYTES, get_bytes_and_type_code
from shoal.mpi.errors import MPIError
from shoal.mpi.native.window_layout import PAIR_WORDS, WindowTarget
from shoal.mpi.rma.active_target import ActiveTargetWindow
from shoal.runtime.job import get_job
from shoal.transport.shm.shared_region import SharedRegion

ALIGNMENT_BYTES = 128  # two cache lines, which x86-64 prefetches as a pair


class RankMemory(NamedTuple):
    """A rank's window memory. A peer that can read the random `token` at `token_address` can access process `pid`."""

    size_bytes: int
    unit_bytes: int  # the displacement unit
    address: int
    pid: int
    token: bytes
    token_address: int


class Window(ActiveTargetWindow):
    """A window, with the fields of `WindowStruct`, and the compiled `window_*` functions of `mpi.native` as methods.

    Creation is collective over `parent`. `memory_or_size` is a buffer for WIN_FLAVOR_CREATE, and otherwise a size.
    """

    remote: Any = None
    """The `RemoteAccess` of a window that `has_remote_targets`."""

    def __init__(self, flavor: int, memory_or_size: Any, disp_unit: int, parent: Comm) -> None:
        super().__init__()
        self._token = np.frombuffer(secrets.token_bytes(16), BYTE_DTYPE)
        memory, description = validate_or_reject_call(
            parent._context.get_communicator(), self._describe_memory, flavor, memory_or_size, disp_unit
        )
        self.mpi_comm = Comm.Split(Comm(parent))  # unlike `Dup`, this copies no attributes
        self.context = self.mpi_comm._context
        self.comm = self.context.get_communicator()
        self.comm.is_internal = True
        self.flavor = flavor
        self.name = ""
        self.rank, self.size = self.comm.rank, self.comm.size
        self.targets: list[Any] = list((WindowTarget * self.size)())  # views, which keep their array alive
        self.target_table = ctypes.addressof(self.targets[0])
        self.mapped_memories: dict[int, np.ndarray] = {}
        """The memory of each rank that is in this process's address space."""
        descriptions = Comm.allgather(self.mpi_comm, description)
        for rank, (target, peer) in enumerate(zip(self.targets, descriptions, strict=True)):
            if peer.size_bytes < 0:
                raise MPIError(ERR_SIZE, f"rank {rank} passed size={peer.size_bytes}, expected at least 0")
            if peer.unit_bytes < 1:
                raise MPIError(ERR_DISP, f"rank {rank} passed disp_unit={peer.unit_bytes}, expected at least 1")
            target.size_bytes, target.unit_bytes = peer.size_bytes, peer.unit_bytes
        self._map_shared_region()
        if flavor == WIN_FLAVOR_CREATE:
            self._probe_direct_access(memory, descriptions)
        for rank, mapped_memory in self.mapped_memories.items():
            self.targets[rank].address = get_address(mapped_memory)
            self.targets[rank].is_direct = True
        is_all_direct = all(target.is_direct for target in self.targets)
        self.has_remote_targets = not all(Comm.allgather(self.mpi_comm, is_all_direct))

    def resolve_rank(self, rank: int, parameter: str = "rank") -> int:
        return self.context.rank_map.resolve_peer(rank, parameter)

    def describe_call(self, call: str) -> str:
        return f'{call} of window "{self.name or self.comm.name}"'

    def free_memory(self) -> None:
        """Release the memory and the communicator. Call this once no rank accesses the window."""
        self._region.free_memory()
        self.mpi_comm.Free()
        self.mapped_memories.clear()  # `remote` forms a reference cycle, which would retain the program's buffer

    def _describe_memory(self, flavor: int, memory_or_size: Any, disp_unit: int) -> tuple[np.ndarray, RankMemory]:
        if flavor == WIN_FLAVOR_CREATE:
            memory, _ = get_bytes_and_type_code(None if memory_or_size is BOTTOM else memory_or_size, writable=True)
            size_bytes = len(memory)
        else:
            memory, size_bytes = EMPTY_BYTES, convert_to_integer(memory_or_size)
        token = self._token.tobytes(), get_address(self._token)
        return memory, RankMemory(size_bytes, convert_to_integer(disp_unit), get_address(memory), os.getpid(), *token)

    def _map_shared_region(self) -> None:
        """Map this host's shared memory: two locks per local rank, signal words per rank pair, and window memory."""
        local_ranks = self.comm.list_local_group_ranks()
        if self.flavor == WIN_FLAVOR_SHARED and len(local_ranks) < self.size:
            raise MPIError(ERR_RMA_SHARED, "these ranks share no memory: use comm.Split_type(MPI.COMM_TYPE_SHARED)")
        self.pair_stride_bytes = _align_size(len(local_ranks) * PAIR_WORDS * WORD_BYTES)
        pairs_offset = 2 * len(local_ranks) * ALIGNMENT_BYTES
        sizes = [0 if self.flavor == WIN_FLAVOR_CREATE else self.targets[rank].size_bytes for rank in local_ranks]
        strides = sizes if self.flavor == WIN_FLAVOR_SHARED else map(_align_size, sizes)
        *offsets, total_bytes = itertools.accumulate(strides, initial=pairs_offset + self.size * self.pair_stride_bytes)
        self._region = self._open_region(total_bytes, local_ranks[0])
        base_address = get_address(self._region.memory)
        for index, (rank, offset, size_bytes) in enumerate(zip(local_ranks, offsets, sizes, strict=True)):
            target = self.targets[rank]
            target.epoch_lock = base_address + 2 * index * ALIGNMENT_BYTES
            target.atomic_lock = base_address + (2 * index + 1) * ALIGNMENT_BYTES
            target.pair_words = base_address + pairs_offset + index * PAIR_WORDS * WORD_BYTES
            if self.flavor != WIN_FLAVOR_CREATE:
                self.mapped_memories[rank] = self._region.memory[offset : offset + size_bytes]

    def _open_region(self, size_bytes: int, creator_rank: int) -> SharedRegion:
        """Return the region that `creator_rank` creates for this host. If any allocation fails, all ranks raise."""
        header = get_job(self.comm).header
        region = error_message = None
        if self.rank == creator_rank:
            try:
                region = SharedRegion(header, size_bytes)
            except MemoryError as error:
                error_message = f"rank {self.rank} {error}"
        offsets_or_errors = Comm.allgather(self.mpi_comm, region.offset if region else error_message)
        if reasons := [reason for reason in offsets_or_errors if isinstance(reason, str)]:
            if region:
                region.free_memory()
            raise MPIError(ERR_NO_MEM, reasons[0])
        return region or SharedRegion(header, size_bytes, offsets_or_errors[creator_rank])

    def _probe_direct_access(self, memory: np.ndarray, descriptions: list[RankMemory]) -> None:
        """Set `is_direct` for each local rank whose token this process can read with `process_vm_readv`.

        A sandbox or ptrace rules may forbid that system call.
        """
        self.mapped_memories[self.rank] = memory
        for rank in self.comm.list_local_group_ranks():
            peer, token = descriptions[rank], np.zeros_like(self._token)
            iovec = np.array([peer.token_address, len(token)], np.int64)
            # The arguments are (is_put, pid, local address, address of the remote iovecs, iovec count).
            if rank != self.rank and self.transfer_runs(False, peer.pid, get_address(token), get_address(iovec), 1):
                target = self.targets[rank]
                target.is_direct = token.tobytes() == peer.token
                target.pid, target.address = peer.pid, peer.address


def _align_size(size_bytes: int) -> int:
    return -(-size_bytes // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
