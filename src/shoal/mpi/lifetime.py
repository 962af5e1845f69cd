"""How a rank joins and leaves its job: `MPI.Init`, `MPI.Finalize`, `Abort` and process exit."""

import json
import os
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error
from shoal.core.failure import Failure, FailureKind
from shoal.health.failures import get_active_exception
from shoal.mpi.constants import ERR_OTHER
from shoal.mpi.errors import MPIError, convert_error
from shoal.runtime import launcher_log, shutdown, timeouts
from shoal.runtime.bootstrap import connect, launchers
from shoal.runtime.bootstrap.lazy_join import LazyJoin
from shoal.runtime.job import get_job
from shoal.runtime.membership import finalization


@dataclass
class _LifetimeState:
    is_initialized: bool = False
    is_finalized: bool = False
    abort_status: int = 0
    """If nonzero, the code to abort with at exit. `python -m mpi4py` sets it after an uncaught exception."""


_launch = launchers.detect_launch()
WORLD_RANK, WORLD_SIZE = _launch.rank, _launch.size
SPAWN_VARIABLE = "SHOAL_SPAWN"
SPAWN_INFO: dict[str, Any] = json.loads(os.environ.pop(SPAWN_VARIABLE, "{}"))  # not inherited by subprocesses
"""The `first_process_id`, `appnum` and rendezvous `plan` that `Spawn` passed. Empty if this process was not spawned."""
_first_process_id = SPAWN_INFO.get("first_process_id", 0)
WORLD_PROCESS_IDS = range(_first_process_id, _first_process_id + WORLD_SIZE)
PROCESS_ID = WORLD_PROCESS_IDS[WORLD_RANK]
"""This process's ID in an `MPI.Group`, unique across worlds. It equals `WORLD_RANK` unless the process was spawned."""
finalize_hooks: list[Callable[[], None]] = []
"""Functions that run while the communicators are open, in `Finalize` and at exit, unless this rank is failing."""
_state = _LifetimeState()
_communicators: weakref.WeakSet[Communicator] = weakref.WeakSet()
_world = LazyJoin("mpi", WORLD_RANK, WORLD_SIZE)


def Is_initialized() -> bool:
    return _state.is_initialized


def Is_finalized() -> bool:
    return _state.is_finalized


def Init() -> None:
    _state.is_initialized = True


def join_world() -> Communicator:
    """Return the communicator of `COMM_WORLD`. The first call waits for the other ranks to join the job."""
    _check_not_finalized()
    try:
        return _world.join()
    except Error as error:
        raise convert_error(error) from None


def join_self() -> Communicator:
    """Create the communicator of `COMM_SELF`, in a job of its own, so that this call waits for no other rank."""
    _check_not_finalized()
    return connect.create_single_rank_group(WORLD_RANK, "self", timeouts.resolve_timeout())


def register_communicator(comm: Communicator) -> None:
    """Make `comm` raise `MPI.Exception`, and include it in `Finalize` and `Abort`."""
    comm.convert_error = convert_error
    _communicators.add(comm)


def finalize_rank() -> None:
    """Close every communicator. Wait for the other ranks, unless this rank is handling an exception."""
    is_failing = bool(get_active_exception()) or hasattr(sys, "last_exc")
    _state.is_finalized = True
    if not is_failing:
        for hook in finalize_hooks:
            hook()
    _world.join_if_needed(wait_for_all=not is_failing)
    world_comm = _world.communicator
    communicators = [world_comm, *_communicators] if world_comm else [*_communicators]
    if world_comm and not (world_comm.is_closed or is_failing):
        finalization.close_and_wait_for_peers(get_job(world_comm), communicators)
    for comm in communicators:
        comm.close()


def set_abort_status(status: int) -> None:
    _state.abort_status = status


def abort_job(code: int, reason: str = "") -> NoReturn:
    """Exit immediately with `code`, which ends the job. A code of 0 becomes 1, so that the launcher sees a failure."""
    caller = f"{'spawned process' if SPAWN_INFO else 'rank'} {WORLD_RANK}"
    cause = f"{caller} called MPI.Abort({code})"
    exit_job(code & 0xFF or 1, f"{cause}: {reason}" if reason else cause)


def exit_job(exit_code: int, cause: str) -> NoReturn:
    """Print `cause`, fail every communicator with `cause`, and exit immediately with `exit_code`."""
    try:
        for stream, text in ((sys.stdout, ""), (sys.stderr, f"{cause}\n")):
            with suppress(OSError, ValueError):
                print(text, end="", file=stream, flush=True)
        advice = "Read what that rank printed, then start the job again."
        for comm in list(_communicators):
            comm.fail_group(Failure(FailureKind.RANK_DIED, [comm.ranks[comm.rank]], cause, advice))
        _terminate_rank(exit_code)
    finally:
        os._exit(exit_code)


def _terminate_rank(exit_code: int) -> None:
    """Terminate the process that the launcher started. If the caller is its child, it may ignore the caller's exit."""
    is_under_shoal_run = launcher_log.is_launcher_rank(WORLD_RANK, WORLD_SIZE) and not launchers.has_mpi_launcher()
    if not (is_under_shoal_run and launcher_log.post_abort(exit_code)):
        launchers.terminate_python_ancestors()


def _check_not_finalized() -> None:
    if _state.is_finalized:
        raise MPIError(ERR_OTHER, "cannot communicate after MPI.Finalize has been called")


def _handle_exit(error: BaseException | None) -> None:
    """Complete pending sends unless `error` ended the program. Close nothing, because destructors may communicate."""
    if _state.abort_status:
        abort_job(_state.abort_status)
    if not error:
        for hook in finalize_hooks:
            hook()
        _world.join_if_needed()
        for comm in list(_communicators):
            if comm.size > 1 and not comm.is_closed:
                comm.finish_pending_requests(timeout=None)
    if not _world.communicator:  # a destructor cannot join later, because joining needs imports and threads
        _state.is_finalized = True
    elif not _world.communicator.is_closed:
        finalization.contact_all_peers(get_job(_world.communicator))


shutdown.add_exit_handler(_handle_exit, has_peers=WORLD_SIZE > 1)
