"""A rendezvous through a real MPI."""

import os
import subprocess

import pytest

from benchmarks import peers
from benchmarks.hosts.mpi_launchers import SITE_PACKAGES
from tests.support.assertions import LONG_TIMEOUT_SECONDS, SHORT_TIMEOUT_SECONDS
from tests.support.preloading import REPOSITORY_ROOT

# Rank 1 fails after the rendezvous, and stays alive.
FAILED_PEER_SOURCE = f"""
import os, time, shoal
from shoal.runtime.bootstrap.network import transports
from mpi4py import MPI

connect_transport = transports.connect_transport

def fail_or_connect(attempt, *arguments):
    if attempt.rank == 1:
        raise MemoryError
    attempt.timeout = 0.2
    return connect_transport(attempt, *arguments)

transports.connect_transport = fail_or_connect
try:
    shoal.init({LONG_TIMEOUT_SECONDS})
except shoal.RankStalled as error:
    print(error, flush=True)
    os._exit(1)
except shoal.Error:
    time.sleep({LONG_TIMEOUT_SECONDS / 3})
    os._exit(1)
"""

# The late rank initializes only once the others have timed out twice. Until then, it must receive no message of shoal.
LATE_RANK_SOURCE = f"""
import sys, shoal
from mpi4py import MPI

world, late_rank = MPI.COMM_WORLD, int(sys.argv[1])
if sys.argv[2] == "fatal":
    world.Set_errhandler(MPI.ERRORS_ARE_FATAL)
shoal.init(rank=0, size=1).close()  # loads the kernels, so that the ranks start their timeouts together
world.Barrier()
if world.rank == late_rank:
    print([world.recv() for _ in range(2)], flush=True)
else:
    faulty_ranks = []
    # Only the first attempt needs time for a slow peer to publish its name. With fatal errors, no rank publishes one.
    for timeout in (0.1 if sys.argv[2] == "fatal" else {SHORT_TIMEOUT_SECONDS}), 0.1:
        try:
            shoal.init(timeout)
        except shoal.RankStalled as error:
            faulty_ranks.append(error.ranks)
    world.send(faulty_ranks, late_rank)
shoal.init({LONG_TIMEOUT_SECONDS}).barrier()
"""


def run_mpi_job(mpi_name, rank_count, source, *arguments):
    """Run `source` on ranks that share no memory, as if each had its own host."""
    bin_directory = peers.install_peer(mpi_name)
    flags = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"] if mpi_name == "openmpi" else []
    variables = {
        "PATH": os.pathsep.join([str(bin_directory), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(REPOSITORY_ROOT / "src"), str(SITE_PACKAGES)]),
        "SHOAL_SHARED_MEMORY": "0",
    }
    return subprocess.run(
        [bin_directory / "mpiexec", *flags, "-n", str(rank_count), bin_directory / "python", "-c", source, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=LONG_TIMEOUT_SECONDS,
    )


def test_a_peer_that_fails_while_connecting_the_transport_is_named_at_the_timeout():
    result = run_mpi_job("openmpi", 2, FAILED_PEER_SOURCE)
    assert "rank 1 did not join the job before the timeout" in result.stdout, result.stderr


@pytest.mark.parametrize(
    ("mpi_name", "late_rank", "error_handler", "expected_ranks"),
    [("openmpi", 0, "return", (0,)), ("mpich", 1, "return", (1,)), ("openmpi", 1, "fatal", ())],
)
def test_a_late_rank_is_named_unless_mpi_errors_are_fatal(mpi_name, late_rank, error_handler, expected_ranks):
    result = run_mpi_job(mpi_name, 3, LATE_RANK_SOURCE, str(late_rank), error_handler)
    assert (result.returncode, result.stdout.strip()) == (0, str([[expected_ranks] * 2] * 2)), result.stderr
