"""Joining the job that this process was started in. Each frontend (NumPy, torch or MPI API) calls `join_job`."""

import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

from shoal.comm.communicator import Communicator
from shoal.core.call import parse_integer
from shoal.core.os_errors import suppress_system_errors
from shoal.runtime import descriptors
from shoal.runtime.bootstrap import connect, discovery, launchers, mpi
from shoal.runtime.bootstrap.connect import HostRendezvous, MpiRendezvous, Participant, RendezvousMethod
from shoal.runtime.bootstrap.launchers import LaunchInfo
from shoal.runtime.bootstrap.master_store import MasterStore
from shoal.runtime.bootstrap.network import transports
from shoal.runtime.bootstrap.rank_lock import rank_locks
from shoal.runtime.job import get_job
from shoal.runtime.launcher_log import is_cluster_job, is_launcher_rank, open_launcher_log
from shoal.runtime.stores import PrefixStore, TorchStore


def join_job(
    timeout: float, store: Any = None, rank: int | None = None, size: int | None = None, frontend: str = "numpy"
) -> Communicator:
    """Return a new group of all the job's ranks, each of which calls this from the same `frontend`.

    `rank` and `size` default to the launcher's. `store` is a `torch.distributed.Store` that the ranks share, or None.
    """
    try:
        launch = launchers.detect_launch()
    except launchers.AmbiguousLaunchError:
        if rank is None or size is None:
            raise
        launch = launchers.SINGLE_PROCESS
    rank = launch.rank if rank is None else parse_integer(rank, "rank")
    size = launch.size if size is None else parse_integer(size, "size")
    _check_rank(rank, size)
    user_store = None if store is None else TorchStore(store)
    if size == 1:
        is_profiled = launch.size == 1  # otherwise each launched process would write the same trace file
        return connect.create_single_rank_group(rank, "world", timeout, user_store, is_profiled)
    participant = Participant(rank, range(size), frontend, launchers.is_mpi_world(rank, size))
    if user_store:
        return connect.connect_group(participant, user_store, "world", timeout)
    participant = participant._replace(job_name=launch.job_name)
    descriptors.open_standard_descriptors()  # before `_lock_rank` opens a socket
    release_rank = _lock_rank(launch)
    try:
        method = _select_rendezvous_method(launch, participant, timeout)
        world = connect.connect_group(participant, method, "world", timeout)
    except BaseException:
        release_rank()
        raise
    get_job(world).on_close.append(release_rank)
    return world


def join_subset(store: Any, rank: int, ranks: Sequence[int], name: str, timeout: float) -> Communicator:
    """Return a new torch group of the global `ranks`. Only those ranks call this. `rank` is the group rank."""
    _check_rank(rank, len(ranks))
    if len(ranks) == 1 and name == "world":
        return join_job(timeout, store, rank, size=1)
    if len(ranks) == 1:
        return connect.create_single_rank_group(ranks[0], name, timeout, TorchStore(store))
    is_mpi_world = list(ranks) == list(range(len(ranks))) and launchers.is_mpi_world(rank, len(ranks))
    participant = Participant(ranks[rank], ranks, "torch", is_mpi_world)
    return connect.connect_group(participant, TorchStore(store), name, timeout)


def _check_rank(rank: int, size: int) -> None:
    if not 0 <= rank < size:
        raise ValueError(f"rank {rank} is out of range for a job of size {size}")


def _lock_rank(launch: LaunchInfo) -> Callable[[], None]:
    """Raise if another process has joined as this rank. Return the function that releases the rank."""
    if not launch.job_name or discovery.get_shared_memory_unavailable_reason():
        return lambda: None
    with suppress_system_errors():  # a resource shortage, which the bootstrap will report to every rank
        if release_rank := rank_locks.try_acquire(f"rank {launch.rank} of {launch.job_name}"):
            return release_rank
        raise RuntimeError(
            f"another process is already rank {launch.rank} of this job ({launch.job_name})\n"
            "  If this process is a child or worker of that one, it must not join: initialize shoal in a function, or "
            "under `if __name__ == '__main__':`. If it belongs to a second job, give that job another MASTER_PORT."
        )
    return lambda: None


def _select_rendezvous_method(launch: LaunchInfo, participant: Participant, timeout: float) -> RendezvousMethod:
    """Return the fastest usable method. Starting MPI or importing torch takes far longer than the bootstrap itself."""
    size, is_mpi_world = len(participant.ranks), participant.is_mpi_world
    master_address = launchers.get_master_address()
    has_shared_memory = not discovery.get_shared_memory_unavailable_reason()
    launcher_log = open_launcher_log(uses_launcher_ranks=is_launcher_rank(participant.rank, size))
    if launcher_log and launch.launcher == "torchrun" and (launch.is_single_host or is_cluster_job()):
        return PrefixStore(launcher_log, f"{launch.job_name}/")
    if launch.is_single_host and has_shared_memory:
        return HostRendezvous(launch.job_name)
    # This follows the cases of one host, since it may raise EMFILE, which no peer can be told before the rendezvous.
    has_torch = bool(importlib.util.find_spec("torch"))
    if is_mpi_world:
        is_mpi_allowed = "mpi" in transports.list_available_transports(is_mpi_world=True)
        has_master_store = master_address and has_torch
        if (is_mpi_allowed or not has_master_store) and (world := mpi.get_world(size)):
            return MpiRendezvous(world)
    if master_address and has_torch:
        return MasterStore(*master_address, participant.rank, timeout)
    # A loopback MASTER_ADDR does not prove that all ranks are local, but only a local job works without torch or MPI.
    is_loopback = master_address and re.match(r"localhost$|127\.|::1$", master_address[0])
    if is_loopback and launch.job_name and has_shared_memory:
        return HostRendezvous(launch.job_name)
    if is_mpi_world:
        raise RuntimeError(
            "the ranks cannot rendezvous, as no MPI.COMM_WORLD includes them all: if mpi4py.rc.initialize is False, "
            "call MPI.Init first. Otherwise install an mpi4py that is built for this launcher's MPI, "
            "or install torch and set MASTER_ADDR and MASTER_PORT"
        )
    if not has_torch:
        raise RuntimeError(
            "ranks on several hosts, or without shared memory, need a store or MPI for their rendezvous: "
            "install torch, or install mpi4py and start the job with mpirun"
        )
    raise RuntimeError(
        "the ranks cannot rendezvous: start them with `shoal run`, torchrun or srun, install mpi4py for an MPI "
        "launcher, set MASTER_ADDR and MASTER_PORT, or pass store="
    )
