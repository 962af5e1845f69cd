"""Opening and closing the passive-target epochs of a window, in the cases that wait, send messages or raise.

A target is direct if this process can access its memory, and otherwise remote. A target's `epoch` is the mode of the
lock that this rank holds on it, or another constant of `mpi.native.window_layout` if this rank holds none.
"""

import operator
from collections.abc import Iterable

from shoal.mpi.constants import ERR_LOCKTYPE, ERR_RMA_SYNC, MODE_NOCHECK, PROC_NULL
from shoal.mpi.errors import MPIError
from shoal.mpi.native.window_layout import ACTIVE, DEFERRED, EXCLUSIVE, NO_EPOCH, SHARED, UNCHECKED
from shoal.mpi.rma.locks import acquire_lock
from shoal.mpi.rma.state import Window


def lock_target(window: Window, rank: int, lock_type: int, assertion: int, defers_remote: bool = False) -> None:
    """Open a passive-target epoch. With `defers_remote`, a remote target is locked at its first access."""
    window.comm.check_open()
    epoch = operator.index(lock_type)
    if epoch not in (EXCLUSIVE, SHARED):
        raise MPIError(ERR_LOCKTYPE, f"lock_type={lock_type} is neither MPI.LOCK_EXCLUSIVE nor MPI.LOCK_SHARED")
    if rank == PROC_NULL:
        return
    rank = window.resolve_rank(rank)
    _check_no_epoch(window, [rank])
    if assertion & MODE_NOCHECK:
        epoch = UNCHECKED
    elif window.targets[rank].is_direct:
        acquire_lock(window, rank, window.rank, epoch)
    elif defers_remote:
        epoch = DEFERRED
    else:
        window.remote.acquire_lock(rank, epoch)
    window.targets[rank].epoch = epoch
    window.is_fence_open = False


def lock_all_targets(window: Window, assertion: int) -> None:
    _check_no_epoch(window, range(window.size))
    for rank in range(window.size):
        if not window.try_open_epoch(rank, SHARED, assertion):
            lock_target(window, rank, SHARED, assertion, defers_remote=True)


def unlock_remote_target(window: Window, rank: int) -> None:
    """Close the passive-target epoch on the remote target `rank`. A direct target gets here only to raise an error."""
    window.comm.check_open()
    if rank == PROC_NULL:
        return
    rank = window.resolve_rank(rank)
    target = window.targets[rank]
    if target.epoch in (NO_EPOCH, ACTIVE):  # ACTIVE is an epoch of `Start`
        raise MPIError(ERR_RMA_SYNC, f"rank={rank} is not locked by this rank: call Lock or Lock_all first")
    if target.epoch in (EXCLUSIVE, SHARED):
        window.remote.release_lock(rank, target.epoch)
    else:
        window.remote.flush_target(rank, is_local=False)
    target.epoch = NO_EPOCH


def flush_targets(window: Window, ranks: Iterable[int], is_local: bool = False) -> None:
    """Complete this rank's accesses to `ranks`, and execute the requests that other ranks have sent."""
    window.comm.check_open()
    ranks = [window.resolve_rank(rank) for rank in ranks if rank != PROC_NULL]
    if window.remote:
        window.comm.process.drain_messages()
        for rank in ranks:
            window.remote.flush_target(rank, is_local)


def _check_no_epoch(window: Window, ranks: Iterable[int]) -> None:
    for rank in ranks:
        if window.targets[rank].epoch != NO_EPOCH:
            window.raise_epoch_conflict(rank)
