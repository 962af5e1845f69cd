"""A pool of ranks that form jobs across the network namespaces of a `Cluster`."""

import os
import secrets
from tempfile import TemporaryDirectory

from torch.distributed import FileStore

import shoal
from shoal.backends.hosts import network
from shoal.health import monitor
from shoal.testing.rank_pool import RankPool, WorkerExit
from shoal.transport.net import libucp
from tests.support.assertions import LONG_TIMEOUT_SECONDS, set_attribute
from tests.support.preloading import import_modules, preload_shoal

EXITED = "exited"
"""The result of a rank that exited during its task."""
_OVERLOADED_TIMEOUT_SECONDS = 20


class ClusterPool:
    """`rank_count` processes, which rendezvous through MPI if `uses_mpi`, and otherwise through a file."""

    def __init__(self, cluster, rank_count, starter, uses_mpi=False):
        self._cluster, self._uses_mpi = cluster, uses_mpi
        self._pool = RankPool(rank_count, starter, lambda worker: ClusterRank(worker.rank, uses_mpi))
        self._job_size, self._directory = rank_count, TemporaryDirectory()

    @property
    def processes(self):
        """The `psutil.Process` of each rank."""
        return self._pool.processes

    def join(self, placement, link, timeout=LONG_TIMEOUT_SECONDS):
        """Form a new job over the transport `link`, with rank `i` on the host `placement[i]`. Return this pool."""
        self._job_size = len(placement)
        hosts = [self._cluster.hosts[placement[rank % len(placement)]] for rank in range(self._pool.rank_count)]
        store_path = None if self._uses_mpi else f"{self._directory.name}/{secrets.token_hex()}"
        self._pool.run(ClusterRank.join_job, hosts, len(placement), store_path, timeout, link)
        return self

    def leave_job(self):
        self._pool.run(ClusterRank.leave_job)

    def run(self, task, *arguments, ranks=None):
        """Return the results of `task(world, *arguments)` on `ranks`, which defaults to every rank of the job."""
        return self.run_with_context(lambda context: task(context.world, *arguments), ranks)

    def run_with_context(self, task, ranks=None):
        """Return the results of `task(ClusterRank)` on `ranks`, even before `join`."""
        results = self._pool.run(task, ranks=range(self._job_size) if ranks is None else ranks, allow_exit=True)
        return [EXITED if isinstance(result, WorkerExit) else result for result in results]

    def close(self):
        self._pool.close()
        self._directory.cleanup()


class ClusterRank:
    """One process of a `ClusterPool`. `world` is its group in the current job, or None."""

    def __init__(self, rank, uses_mpi):
        self.rank, self.world = rank, None
        # On an overloaded machine, a rank is slow to send its stack and to report what it waits for.
        set_attribute(network, "STACK_TIMEOUT_SECONDS", _OVERLOADED_TIMEOUT_SECONDS)
        set_attribute(monitor, "STALE_WAIT_SECONDS", _OVERLOADED_TIMEOUT_SECONDS)
        if uses_mpi:
            from mpi4py import MPI

            MPI.COMM_WORLD.alltoall(range(MPI.COMM_WORLD.size))  # connect every pair before ranks change hosts

    def leave_job(self):
        if self.world:
            self.world.close()
        self.world = None

    def join_job(self, hosts, size, store_path, timeout_seconds, link):
        """Move to `hosts[self.rank]`, and set `world` to a new group of the first `size` ranks.

        Under MPI every process must call `shoal.init`, so a smaller group is split from the group of all processes.
        """
        self.leave_job()
        hosts[self.rank].enter_namespaces()
        os.environ["SHOAL_LINK"] = link
        keywords = {"store": FileStore(store_path), "rank": self.rank, "size": size} if store_path else {}
        self.world = shoal.init(LONG_TIMEOUT_SECONDS, **keywords)
        if size < self.world.size:
            with self.world as all_processes:
                self.world = all_processes.split(0 if self.rank < size else None)
        for communicator in self.world._comm.owner.groups.values() if self.world else ():
            set_attribute(communicator, "timeout", timeout_seconds)


def preload_cluster_rank():
    preload_shoal()
    import_modules("shoal.runtime.bootstrap.network.gloo", "tests.numpy.cases")
    libucp.load()


def set_limits(group, limits):
    """Replace the size thresholds by `limits`, so that short arrays use the algorithms of long arrays."""
    executor = group._comm.backend.executor
    if limits != executor.limits:
        executor.limits = limits
        executor.clear_programs()
