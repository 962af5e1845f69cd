"""The synchronization of `MPI.Finalize`.

A group's barrier cannot meet its requirements: a rank that exits without finalizing must count as finalized, the wait
must have no timeout, and a peer that is still in a call with the finalizing rank must get an error immediately.
"""

from collections.abc import Sequence

from shoal.comm.communicator import Communicator
from shoal.health.monitor import WaitDependency
from shoal.runtime.job import Job
from shoal.transport.net.mpi import MpiTransport
from shoal.transport.shm.job_header import JOINED

_ARRIVED, _RELEASED = 1, 2
"""A rank publishes `_ARRIVED` when it calls Finalize, and `_RELEASED` when it knows that every rank has arrived."""


def close_and_wait_for_peers(job: Job, groups: Sequence[Communicator]) -> None:
    """Close `groups`. Then, for those in `job` that were open and not failed, wait for each rank to finalize or exit.

    A rank that belongs only to failed groups may have stalled, and the survivors must be able to finish without it.
    """
    healthy_groups = [group for group in groups if group.owner is job and not (group.is_closed or group.get_failure())]
    peers = sorted({rank for group in healthy_groups for rank in group.ranks})
    with job.keep_open():
        for group in groups:
            group.close()
        job.registry.publish("finalized", _ARRIVED)
        # To limit connections, the lowest live rank waits for all the others to arrive, and they wait for its release.
        for rank in peers:
            if rank < job.rank and _wait_for_stage(job, rank, _RELEASED):
                break
            if rank > job.rank:
                _wait_for_stage(job, rank, _ARRIVED)
        job.registry.publish("finalized", _RELEASED)


def contact_all_peers(job: Job) -> None:
    """Make the exit of a rank that has not finalized visible to every peer that may wait for it.

    The MPI transport detects no disconnection, and a rank reports its exit only to peers that it has contacted.
    """
    if job.network and isinstance(job.network.transport, MpiTransport):
        job.wake_ranks(job.registry.ranks)  # contacts every peer


def _wait_for_stage(job: Job, rank: int, stage: int) -> bool:
    """Return True once `rank` has published at least `stage`, or False once it has exited without doing so."""
    registry = job.registry

    def has_reached_stage() -> bool:
        return (registry.read(rank, "finalized") or 0) >= stage

    # A rank may compute long after its last call, so `is_blocking=False` suppresses the stall warning.
    job.wait_until(
        lambda: registry.has_exited(rank) or registry.get_state(rank) != JOINED or has_reached_stage(),
        lambda: WaitDependency("MPI.Finalize", [rank], timeout_seconds=None, is_blocking=False),
    )
    return has_reached_stage()
