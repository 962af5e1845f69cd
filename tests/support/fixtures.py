"""The fixtures that run a test's functions on several ranks. Only those that need torch import it."""

import os
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import pytest

from tests.support import jobs
from tests.support.mpi_pool import create_mpi_starter
from tests.support.numpy_pool import NumpyPool
from tests.support.preloading import preload_shoal, preload_torch, start_fork_server


@pytest.fixture(scope="session")
def fork_server():
    with closing(start_fork_server(preload_shoal)) as server:
        yield server


@pytest.fixture(scope="session")
def torch_fork_server():
    with closing(start_fork_server(preload_torch)) as server:
        yield server


@pytest.fixture(scope="session")
def run_job(fork_server):
    """`run_job(size, task, *arguments)` runs `task(RankContext, *arguments)` on each rank of a new job."""
    return partial(jobs.run_job, fork_server)


@pytest.fixture(scope="session")
def run_torch_job(torch_fork_server):
    """Like `run_job`, on ranks that have imported torch."""
    return partial(jobs.run_job, torch_fork_server)


@pytest.fixture(scope="session")
def run_on_group(fork_server):
    """`NumpyPool.run`: `run_on_group(size, task, *arguments)` runs `task(group, *arguments)` on reused ranks."""
    with closing(NumpyPool(fork_server)) as pool:
        yield pool.run


@pytest.fixture(scope="module")
def run_on_torch(request, torch_fork_server, tmp_path_factory):
    """`TorchPool.run`: `run_on_torch(size, task, *arguments)` runs `task(rank, *arguments)` in a default group."""
    from tests.support.torch_pool import TorchPool

    torch_fork_server.import_dependencies(request.module)
    with closing(TorchPool(torch_fork_server, tmp_path_factory.mktemp("stores"))) as pool:
        yield pool.run


@pytest.fixture(scope="session")
def cluster():
    """Four hosts that are network namespaces."""
    from benchmarks.hosts.cluster import Cluster, get_unavailable_reason

    if reason := get_unavailable_reason():
        pytest.skip(reason)
    with closing(Cluster(4)) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def cluster_fork_server():
    """A fork server whose ranks load UCX from the libucx wheel, instead of from the system or an MPI."""
    import libucx

    from tests.support.cluster_pool import preload_cluster_rank

    library_path = os.environ.get("LD_LIBRARY_PATH", str(Path(libucx.__file__).parent / "lib"))
    with closing(start_fork_server(preload_cluster_rank, LD_LIBRARY_PATH=library_path)) as server:
        yield server


@pytest.fixture
def start_cluster_pool(cluster, cluster_fork_server):
    """`start_cluster_pool(size, cluster=cluster)` returns a `ClusterPool` of new processes that have joined no job."""
    from tests.support.cluster_pool import ClusterPool

    def start_pool(size, cluster=cluster):
        return pools.enter_context(closing(ClusterPool(cluster, size, cluster_fork_server)))

    with ExitStack() as pools:
        yield start_pool


@pytest.fixture
def start_cluster_job(start_cluster_pool):
    """`start_cluster_job(placement, link="ucx", timeout=60)` returns a `ClusterPool` of new processes in a job."""
    return lambda placement, link="ucx", **options: start_cluster_pool(len(placement)).join(placement, link, **options)


@pytest.fixture(params=["ucx", "gloo"])
def start_killable_job(start_cluster_job, request):
    """`start_cluster_job` for each transport (`link`) that survives the death of a rank."""
    return partial(start_cluster_job, link=request.param)


@pytest.fixture(scope="session")
def mpi_cluster_pool(cluster):
    from benchmarks.hosts.mpi_launchers import make_mpiexec_command
    from tests.support.cluster_pool import ClusterPool

    starter = create_mpi_starter(make_mpiexec_command("openmpi", cluster, range(4)))
    with closing(ClusterPool(cluster, 4, starter, uses_mpi=True)) as pool:
        yield pool


@pytest.fixture(scope="module")
def start_mpi_job(mpi_cluster_pool):
    """Like `start_cluster_job`, over Open MPI. The processes are reused, so a task must not end them."""
    yield partial(mpi_cluster_pool.join, link="mpi")
    mpi_cluster_pool.leave_job()  # an open job polls MPI, which would slow every later test


@pytest.fixture(params=["ucx", "gloo", "mpi"])
def start_job_on_each_link(request):
    """`start_cluster_job` for each transport (`link`). Over MPI, the processes are reused."""
    if request.param == "mpi":
        return request.getfixturevalue("start_mpi_job")
    return partial(request.getfixturevalue("start_cluster_job"), link=request.param)
