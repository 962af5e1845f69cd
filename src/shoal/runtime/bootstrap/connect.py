"""Creating a job and its first group, by the same steps for every launcher and frontend (API, such as torch).

A `Job` holds the shared memory and the transport that the groups of a set of ranks use.
"""

import secrets
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from shoal.comm.communicator import Communicator
from shoal.profiling.options import ProfileOptions
from shoal.runtime import descriptors
from shoal.runtime.bootstrap import discovery, mpi
from shoal.runtime.bootstrap.attempt import BootstrapAttempt
from shoal.runtime.bootstrap.discovery import RankInfo
from shoal.runtime.bootstrap.network import transports
from shoal.runtime.bootstrap.rendezvous import join_host
from shoal.runtime.bootstrap.timed_store import TimedStore
from shoal.runtime.job import Job
from shoal.runtime.launcher_log import get_launcher_rank, report_new_group
from shoal.runtime.process import runtime
from shoal.runtime.stores import Store, TorchStore
from shoal.transport.shm.job_header import JobHeader


class Participant(NamedTuple):
    """This process's `rank` among the global `ranks` of a new group. `is_mpi_world` if they are MPI's COMM_WORLD."""

    rank: int
    ranks: Sequence[int]
    frontend: str
    is_mpi_world: bool = False
    job_name: str = ""
    """The launcher's name for the job, or "" if the program passed its own store."""


class HostRendezvous(NamedTuple):
    """All the ranks are on this host, where no other job has this `job_name`."""

    job_name: str


class MpiRendezvous(NamedTuple):
    """The ranks are those of the mpi4py communicator `world`."""

    world: Any


type RendezvousMethod = Store | HostRendezvous | MpiRendezvous
"""How the ranks exchange each `RankInfo`, which describes a rank's process, host and transports."""


def create_single_rank_group(
    rank: int, name: str, timeout: float, store: Store | None = None, is_profiled: bool = False
) -> Communicator:
    """Create a job and a group of only this process, as global `rank`. `is_profiled` also enables recording."""
    job = Job(rank, [rank])
    options = ProfileOptions.from_environment() if is_profiled else ProfileOptions()
    runtime.add_job(job, name=secrets.token_hex(8), settings=None, options=options, is_recorded=is_profiled)
    return _announce_group(job, job.open_group([rank], key="", name=name, timeout=timeout), store)


def connect_group(participant: Participant, method: RendezvousMethod, name: str, timeout: float) -> Communicator:
    """Create the group of all the participants, in a job that they all have open already, or else in a new one."""
    _check_native_threads()
    descriptors.open_standard_descriptors()
    attempt = BootstrapAttempt(participant.rank, participant.ranks, timeout, participant.job_name, participant.frontend)
    with ExitStack() as stack:
        with attempt:
            job, key = _JobConnector(participant, attempt, stack).connect_job(method)
        user_store = method if type(method) is TorchStore else None  # a subclass is one of shoal's own stores
        group = job.open_group(participant.ranks, key, name, timeout)
        if job.network:  # the group's first barrier has opened connections, and the program may now start a subprocess
            job.network.driver.call_locked(job.network.transport.set_close_on_exec)
        return _announce_group(job, group, user_store)


def _announce_group(job: Job, group: Communicator, store: Store | None) -> Communicator:
    """Report `group` to the launcher and to the runtime's listeners, and return it."""
    if group.name == "world":
        report_new_group(job.get_launcher_ranks(group.ranks))
    for listener in runtime.on_join:
        listener(job, group, store)
    return group


def _check_native_threads() -> None:
    """Raise if threads are greenlets: shoal's threads sleep in system calls, which would block the whole process."""
    gevent, eventlet = sys.modules.get("gevent.monkey"), sys.modules.get("eventlet.patcher")
    if gevent and gevent.is_module_patched("threading"):
        raise RuntimeError("shoal needs real threads, but gevent has replaced them: call patch_all(thread=False)")
    if eventlet and eventlet.is_monkey_patched("thread"):
        raise RuntimeError("shoal needs real threads, but eventlet has replaced them: call monkey_patch(thread=False)")


class _JobConnector:
    """Finds or creates the job of a new group. Each rank offers its open jobs, and one that all offer is reused.

    `stack` keeps the offered jobs, and any new job, open until the group exists.
    """

    def __init__(self, participant: Participant, attempt: BootstrapAttempt, stack: ExitStack) -> None:
        self._participant, self._attempt, self._stack = participant, attempt, stack
        self._offered_jobs: dict[str, Job] = {}
        self._settings: object = None  # Only a job with the same host ID and transports can be reused.
        self._header: JobHeader | None = None  # the start of this host's shared memory
        self._mpi_comm: Any = None

    def connect_job(self, method: RendezvousMethod) -> tuple[Job, str]:
        """Return the job, and a key that identifies the new group within the job."""
        rank_infos = self._exchange_rank_infos(method)
        key = rank_infos[self._participant.ranks[0]]["nonce"]
        if common_names := set.intersection(*(set(rank_info["jobs"]) for rank_info in rank_infos.values())):
            job = self._offered_jobs[min(common_names)]
            if self._header:
                self._header.file.close()
        else:
            job = self._create_job(rank_infos, key)
        if self._mpi_comm is not None:
            self._mpi_comm.Free()
        return job, key

    def _build_rank_info(self) -> RankInfo:
        rank, ranks = self._participant.rank, self._participant.ranks
        rank_info = discovery.build_rank_info(transports.list_available_transports(self._participant.is_mpi_world))
        self._settings = rank_info["host_id"], rank_info["transports"]
        self._offered_jobs = self._stack.enter_context(runtime.offer_jobs(rank, ranks, self._settings))
        return rank_info | {
            "nonce": secrets.token_hex(16),
            "jobs": list(self._offered_jobs),
            "launcher_rank": get_launcher_rank(),
            "profile": ProfileOptions.from_environment(),
        }

    def _exchange_rank_infos(self, method: RendezvousMethod) -> dict[int, RankInfo]:
        attempt, ranks = self._attempt, self._participant.ranks
        namespace = f"{self._participant.frontend}/{len(ranks)}"
        if isinstance(method, TorchStore):
            method = TimedStore(method, attempt.timeout)
        if isinstance(method, Store):
            return discovery.exchange_rank_infos(attempt, method, f"shoal/{namespace}/", self._build_rank_info)
        local_info = self._build_rank_info()
        if isinstance(method, MpiRendezvous):
            self._mpi_comm = mpi.duplicate_world(attempt, method.world)
            return dict(zip(ranks, self._mpi_comm.allgather(local_info), strict=True))
        self._header = header = join_host(attempt, f"{method.job_name} {namespace}", ranks, local_info)
        rank_infos = {rank: header.get_rank_info(local_rank) for local_rank, rank in enumerate(ranks)}
        if len({(rank_info["pid_namespace"], rank_info["pid"]) for rank_info in rank_infos.values()}) < len(ranks):
            header.file.close()
            raise RuntimeError("ranks that are threads of one process need a store: pass store=")
        return rank_infos

    def _create_job(self, rank_infos: dict[int, RankInfo], name: str) -> Job:
        rank, ranks = self._participant.rank, self._participant.ranks
        discovery.isolate_thread_ranks(rank_infos)
        if self._header:  # a `HostRendezvous` has shared the header with every rank
            local_ranks = ranks
        elif host_id := rank_infos[rank]["host_id"]:
            local_ranks = [peer for peer in ranks if rank_infos[peer]["host_id"] == host_id]
            self._header = join_host(self._attempt, rank_infos[local_ranks[0]]["nonce"], local_ranks, rank_infos[rank])
        else:
            local_ranks = []
        job = Job(rank, ranks, self._header, local_ranks)
        self._stack.enter_context(job.keep_open())
        if len(local_ranks) < len(ranks):
            discovery.make_hostnames_unique(rank_infos)
            job.attach_transport(transports.connect_transport(self._attempt, rank_infos, self._mpi_comm), rank_infos)
        options = ProfileOptions.merge_options([rank_info["profile"] for rank_info in rank_infos.values()])
        runtime.add_job(job, name, self._settings, options)
        return job
