"""Executing a validated RMA access on a window on this host, for this rank or for an origin that sent a message."""

from typing import Any, NamedTuple

import numpy as np

from shoal.core.memory_views import get_address
from shoal.core.polling import poll_until
from shoal.mpi.constants import ERR_OTHER
from shoal.mpi.datatypes.datatype import BYTE
from shoal.mpi.datatypes.memory import BYTE_DTYPE
from shoal.mpi.datatypes.op import OPS_BY_NAME
from shoal.mpi.datatypes.region import Region, make_region
from shoal.mpi.datatypes.typemap import TypeMap
from shoal.mpi.errors import MPIError
from shoal.mpi.native.window_layout import ACCUMULATE, COMPARE_AND_SWAP, GET, PUT
from shoal.mpi.rma.state import Window
from shoal.runtime.job import wait_for_ranks

EXIT_TIMEOUT_SECONDS = 1.0  # an exiting process unmaps its memory shortly before its peers can detect the exit


class Access(NamedTuple):
    """An access to `element_count` elements of `typemap` (bytes if that is None) at `offset` bytes into a window.

    `kind` names the method of `MPI.Win`, such as PUT. An accumulation applies the op `op_name` to items of `dtype`.
    """

    kind: int
    offset: int
    element_count: int
    typemap: TypeMap | None
    op_name: str | None = None
    dtype: Any = None

    @property
    def is_atomic(self) -> bool:
        return self.kind not in (PUT, GET)

    @property
    def returns_data(self) -> bool:
        return self.kind not in (PUT, ACCUMULATE)


def execute_access(window: Window, target_rank: int, access: Access, data: np.ndarray) -> np.ndarray | None:
    """Apply `access` with the origin's packed `data`, and return the target's previous bytes, or None for a put.

    For a compare-and-swap, `data` is the new value followed by the expected one. The caller must hold the target's
    atomic lock if `access.is_atomic`. The result of a get may be a view of the window.
    """
    typemap = access.typemap or BYTE._typemap
    if (memory := window.mapped_memories.get(target_rank)) is not None:
        region: Region | PeerProcessRegion = make_region(memory, access.offset, access.element_count, typemap)
    else:
        region = PeerProcessRegion(window, target_rank, access.offset, access.element_count, typemap)
    if access.kind == PUT:
        region.unpack(data)
        return None
    if access.kind == GET:
        return region.pack()
    previous_bytes = region.pack().copy()
    if access.kind == COMPARE_AND_SWAP:
        if previous_bytes.tobytes() == data[len(previous_bytes) :].tobytes():
            region.unpack(data[: len(previous_bytes)])
    elif access.op_name == "REPLACE":
        region.unpack(data)
    elif access.op_name and access.op_name != "NO_OP":
        reduce_arrays = OPS_BY_NAME[access.op_name]._target.reduce_arrays  # `_target` is the handle's referent
        with np.errstate(all="ignore"):
            updated_values = reduce_arrays(previous_bytes[: len(data)].view(access.dtype), data.view(access.dtype))
        region.unpack(updated_values.view(BYTE_DTYPE))
    return previous_bytes


class PeerProcessRegion:
    """Elements in another local process's window, as runs (address, length), with `Region`'s `pack` and `unpack`."""

    def __init__(self, window: Window, rank: int, offset: int, count: int, typemap: TypeMap) -> None:
        self._window, self._rank = window, rank
        self._runs = typemap.repeat(count, [window.targets[rank].address + offset]).runs

    def pack(self) -> np.ndarray:
        _, lengths = self._runs.T
        packed = np.empty(lengths.sum(), BYTE_DTYPE)
        self._transfer_runs(packed, self._runs.copy(), is_put=False)
        return packed

    def unpack(self, packed: np.ndarray) -> None:
        runs = self._runs.copy()
        _, lengths = runs.T
        lengths[:] = np.diff(np.minimum(lengths.cumsum(), len(packed)), prepend=0)  # `packed` may be shorter
        self._transfer_runs(packed, runs[lengths > 0], is_put=True)

    def _transfer_runs(self, packed: np.ndarray, runs: np.ndarray, is_put: bool) -> None:
        window = self._window
        window.comm.check_usable()
        pid = window.targets[self._rank].pid
        if window.transfer_runs(is_put, pid, get_address(packed), get_address(runs), len(runs)):
            return
        global_rank = window.comm.ranks[self._rank]
        description = window.describe_call(f"an access to rank {self._rank}")
        if poll_until(lambda: window.comm.members.has_exited(global_rank), timeout_seconds=EXIT_TIMEOUT_SECONDS):
            wait_for_ranks(window.comm, description, lambda: [global_rank])  # raises `RankDied`
        raise MPIError(ERR_OTHER, f"{description} failed: that rank has unmapped or protected its window's memory")
