"""Starting the ranks of a benchmarked implementation, spread evenly over a cluster's hosts."""

import itertools
import shlex
import sys
from typing import NamedTuple

from benchmarks.hosts.cluster import Cluster
from benchmarks.hosts.mpi_launchers import make_mpiexec_command
from benchmarks.peers import REPOSITORY_ROOT
from shoal.bench.job import FRONTENDS, BenchmarkJob

_master_ports = itertools.count(29_500)


class ClusterImplementation(NamedTuple):
    """`frontend` is a key of `FRONTENDS`, or "openmpi". `link` is the transport, as in SHOAL_LINK."""

    name: str
    frontend: str
    cluster: Cluster
    link: str = ""

    def start_job(self, rank_count: int) -> BenchmarkJob:
        hosts = self.cluster.hosts
        placement = [rank * len(hosts) // rank_count for rank in range(rank_count)]
        frontend = FRONTENDS.get(self.frontend, "benchmarks.mpi_frontend:MpiFrontend")
        if self.frontend == "openmpi" or self.link == "mpi":
            command = make_mpiexec_command("openmpi", self.cluster, placement, link=self.link, yields_when_idle=False)
            return BenchmarkJob(command, frontend, rank_count)
        # The shell forwards its arguments and SIGTERM to every rank.
        script_parts = ["trap 'kill $(jobs -p)' TERM;"]
        for rank, host_index in enumerate(placement):
            command = hosts[host_index].make_command("env", f"RANK={rank}", sys.executable)
            script_parts.append(f'{shlex.join(command)} "$@" &')
        environment = {
            "SHOAL_LINK": self.link,
            "UCX_TLS": "tcp",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": str(REPOSITORY_ROOT / "src"),
            "MASTER_ADDR": hosts[0].name,
            "MASTER_PORT": str(next(_master_ports)),
            "WORLD_SIZE": str(rank_count),
        }
        return BenchmarkJob(
            ["bash", "-c", " ".join([*script_parts, "wait -n"]), "ranks"], frontend, rank_count, environment
        )
