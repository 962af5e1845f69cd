"""Jobs on several hosts under mpirun, torchrun, Ray and the environment variables of srun."""

import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from textwrap import dedent

import numpy as np
import platformdirs
import psutil
import pytest
import torch.distributed as dist

import shoal
from benchmarks.hosts.mpi_launchers import link_packages_except, make_mpiexec_command
from shoal.runtime.bootstrap.network import transports
from shoal.testing.rank_pool import TIMEOUT_SECONDS
from tests.support.assertions import set_attribute

NUMPY_SOURCE = """
import os, sys, numpy as np, shoal
world = shoal.init(100)
assert world.all_reduce(np.ones(500_000)).min() == world.size and "torch" not in sys.modules
os.write(1, f"{world.rank}: {world.describe()}\\n".encode())
"""
TORCH_SOURCE = """
import os, torch, torch.distributed as dist
dist.init_process_group("shoal")
dist.all_reduce(x := torch.ones(500_000))
dist.all_reduce(x, group=dist.new_group(backend="gloo"))  # Gloo's rendezvous uses the store
assert x.min() == dist.get_world_size() ** 2
os.write(1, f"{(dist_rank := dist.get_rank())}: {dist.group.WORLD.describe()}\\n".encode())
dist.destroy_process_group()
"""


def run_commands(*commands, expect_success=True, **env):
    """Run `commands` concurrently with the extra variables `env`, and return their combined output."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL, "text": True}
    env = os.environ | {"OMP_NUM_THREADS": "1"} | env
    processes = [subprocess.Popen(command, env=env, **options) for command in commands]
    with ThreadPoolExecutor() as executor:
        processes_by_future = {executor.submit(process.communicate): process for process in processes}
        hung_futures = wait(processes_by_future, 2 * TIMEOUT_SECONDS).not_done
        for future in hung_futures:
            hung_process = psutil.Process(processes_by_future[future].pid)
            for process in [*hung_process.children(recursive=True), hung_process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
    output_text = "".join(future.result()[0] for future in processes_by_future)
    assert not hung_futures, f"a command did not exit in {2 * TIMEOUT_SECONDS} s:\n{output_text}"
    assert all(process.returncode == 0 for process in processes) == expect_success, output_text
    return output_text


def assert_rank_lines(output_text, size, *phrases):
    """Assert that each of `size` ranks printed a line "RANK: TEXT", and that each line has all the `phrases`."""
    lines = dict(re.findall(r"(?m)^(\d+): (.*)", output_text))
    assert sorted(map(int, lines)) == list(range(size)), output_text
    assert all(phrase in line for line in lines.values() for phrase in phrases), output_text


@pytest.fixture(scope="module")
def packages_without_torch(tmp_path_factory):
    return link_packages_except(tmp_path_factory.mktemp("packages") / "no-torch", "torch")


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_mpirun_spans_hosts_with_no_torch_installed(cluster, packages_without_torch, name):
    reinit_source = (
        "world.close(); os.environ['SHOAL_LINK'] = 'mpi'; assert 'MPI between them' in shoal.init().describe()"
    )
    output_text = run_commands(
        [*make_mpiexec_command(name, cluster, (0, 0, 1), packages_without_torch), "-c", NUMPY_SOURCE + reinit_source]
    )
    assert_rank_lines(output_text, 3, "2+1 ranks on 2 hosts", "UCX between them")


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_mpirun_on_one_host_needs_neither_torch_nor_mpi4py(cluster, packages_without_torch, name):
    wrapper_source = (
        f"import subprocess, sys; subprocess.run([sys.executable, '-S', '-c', {NUMPY_SOURCE!r}], check=True)"
    )
    output_text = run_commands(
        [*make_mpiexec_command(name, cluster, (0, 0), packages_without_torch, mpi4py=False), "-c", wrapper_source]
    )
    assert_rank_lines(output_text, 2, "on one host")


def test_mpirun_across_hosts_without_torch_or_mpi4py_reports_the_missing_packages(cluster, packages_without_torch):
    output_text = run_commands(
        [*make_mpiexec_command("mpich", cluster, (0, 1), packages_without_torch, mpi4py=False), "-c", NUMPY_SOURCE],
        expect_success=False,
    )
    assert "install torch, or install mpi4py" in output_text


@pytest.mark.parametrize("name", ["openmpi", "mpich"])
def test_torch_under_mpirun_needs_no_master_address_and_uses_mpis_network(cluster, name):
    reinit_source = """
        for link, rank in ("gloo", -1), ("mpi", dist_rank):
            os.environ.update(SHOAL_LINK=link)
            address = {} if rank < 0 else {"init_method": "tcp://host0:29555", "rank": rank, "world_size": 2}
            dist.init_process_group("shoal", **address)
            assert link in dist.group.WORLD.describe().lower()
            dist.destroy_process_group()
    """
    launcher = make_mpiexec_command(name, cluster, (0, 1), link="mpi")
    assert_rank_lines(run_commands([*launcher, "-c", TORCH_SOURCE + dedent(reinit_source)]), 2, "MPI between them")


def test_a_program_may_use_mpi_itself_and_finalize_it(cluster, packages_without_torch):
    program = NUMPY_SOURCE + dedent("""
        from mpi4py import MPI
        assert MPI.COMM_WORLD.sendrecv(world.rank, 1 - world.rank) == 1 - world.rank
        world.barrier()
        MPI.Finalize()
    """)
    launcher = make_mpiexec_command("openmpi", cluster, (0, 1), packages_without_torch, link="mpi")
    assert_rank_lines(run_commands([*launcher, "-c", program]), 2, "MPI between them")


def test_an_exception_on_one_host_is_named_on_the_others_over_mpi(cluster, packages_without_torch):
    program = NUMPY_SOURCE + "world.barrier() if world.rank == 0 else 1 / 0"
    output_text = run_commands(
        [*make_mpiexec_command("mpich", cluster, (0, 1), packages_without_torch, link="mpi"), "-c", program],
        expect_success=False,
    )
    assert "RankDied: rank 1 exited with an uncaught exception" in output_text


def test_mpirun_ends_the_job_before_the_timeout_when_a_rank_is_killed(cluster, packages_without_torch):
    program = NUMPY_SOURCE + "world.barrier(); os.kill(os.getpid(), 9) if world.rank else world.barrier()"
    launcher = make_mpiexec_command("openmpi", cluster, (0, 1), packages_without_torch)
    output_text = run_commands([*launcher, "-c", program], expect_success=False)
    assert "2 hosts" in output_text  # the job had started
    assert "timeout" not in output_text


def test_the_variables_that_srun_sets_are_sufficient_for_torch(cluster):
    step = {"JOB_ID": 7, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "STEP_NODELIST": "host[2-3]"}
    variables = [f"SLURM_{name}={value}" for name, value in step.items()]
    commands = [
        host.make_command("env", *variables, f"SLURM_PROCID={rank}", sys.executable, "-c", TORCH_SOURCE)
        for rank, host in enumerate(cluster.hosts[2:])
    ]
    assert_rank_lines(run_commands(*commands), 2, "UCX between them")


KILLED_ONCE_SOURCE = """
import os, pathlib, sys, torch
from shoal.examples import mnist

marker = pathlib.Path(sys.argv.pop(1))
steps = iter(range(10**6))
compute_gradients = mnist.compute_gradients

def kill_once_and_compute(*arguments):
    if next(steps) == 10 and os.environ["RANK"] == "2" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), 9)
    compute_gradients(*arguments)

mnist.compute_gradients = kill_once_and_compute
mnist.main()
"""


def test_mnist_trains_across_two_hosts_and_torchrun_restarts_it_when_a_rank_is_killed(cluster, tmp_path):
    (script := tmp_path / "train.py").write_text(KILLED_ONCE_SOURCE)
    torchrun = "-m torch.distributed.run --nnodes 2 --max-restarts 2 --rdzv-backend c10d --rdzv-endpoint host0:29400"
    commands = [
        host.make_command(sys.executable, *torchrun.split(), "--nproc-per-node", count, script, tmp_path / "killed")
        for host, count in zip(cluster.hosts, (2, 1), strict=False)
    ]
    output_text = run_commands(*[[*command, "--epochs", "1"] for command in commands])
    assert (tmp_path / "killed").exists()
    assert "bit-identical on every rank (3 of 3)" in output_text
    assert float(re.search(r"test accuracy: (\S+)", output_text)[1]) > 0.5


def test_nodes_with_different_restart_counts_rendezvous_in_a_used_store(start_cluster_job, tmp_path):
    def initialize_rank(context):
        restart_variables = {
            "TORCHELASTIC_RUN_ID": "a",
            "GROUP_WORLD_SIZE": "2",
            "TORCHELASTIC_RESTART_COUNT": str(context.rank),
        }
        os.environ.update(restart_variables)
        store = dist.FileStore(str(tmp_path / "store"))
        if context.rank != 1:  # an earlier attempt, which rank 1 never joined
            with pytest.raises(shoal.RankStalled):
                shoal.init(0.2, store=store, rank=context.rank, size=3)
        context.world.barrier()
        with shoal.init(60, store=store, rank=context.rank, size=3) as world:
            return world.all_gather_object(world.rank)

    assert start_cluster_job((0, 0, 1)).run_with_context(initialize_rank) == [[0, 1, 2]] * 3


def test_every_rank_raises_if_no_transport_is_common_to_all(start_cluster_pool, tmp_path):
    def initialize_rank(context):
        os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK=["gloo", "mpi"][context.rank])
        with pytest.raises(shoal.Error, match=re.escape(transports.NO_TRANSPORT_MESSAGE)):
            shoal.init(60, store=dist.FileStore(str(tmp_path / "store")), rank=context.rank, size=2)

    start_cluster_pool(2).run_with_context(initialize_rank)


@pytest.mark.parametrize("fault", ["missing", "unroutable", "error status"])
def test_all_ranks_fall_back_to_gloo_if_one_cannot_use_ucx(start_cluster_pool, fault):
    def inject_fault(_):
        from shoal.transport.net import libucp, ucx

        if fault == "missing":
            set_attribute(libucp, "load", libucp.load.__wrapped__)
            set_attribute(libucp, "_list_library_paths", list)
        elif fault == "error status":
            original_test = ucx.UcxTransport.test
            timeout_status = -80  # UCS_ERR_ENDPOINT_TIMEOUT
            set_attribute(ucx.UcxTransport, "test", lambda transport, _: original_test(transport, timeout_status))
        else:
            os.environ["UCX_NET_DEVICES"] = "lo"

    pool = start_cluster_pool(2)
    pool.run_with_context(inject_fault, ranks=[1])
    results = pool.join((0, 1), "").run(lambda world: (world.all_reduce(np.ones(1))[0], world.describe()))
    assert results == [(2, "1+1 ranks on 2 hosts, with Gloo between them")] * 2


RAY_SOURCE = """
import os, signal, numpy as np, ray, shoal

@ray.remote(max_restarts=1, max_task_retries=1)
class Worker:
    @shoal.resilient
    def run_steps(self, port, rank, size):
        from torch.distributed import TCPStore
        with shoal.init(store=TCPStore("127.0.0.1", port), rank=rank, size=size) as world:
            total = np.zeros(1)
            for step in shoal.steps(10, total):
                if (rank, step) == (0, 7) and not ray.get_runtime_context().was_current_actor_reconstructed:
                    os.kill(os.getpid(), signal.SIGKILL)
                total += world.all_reduce(np.array([rank + 1]))
        return total.item(), ray.get_runtime_context().was_current_actor_reconstructed

from torch.distributed import TCPStore
os.environ |= {"SHOAL_RESPAWN": "1", "SHOAL_SHARED_MEMORY": "0"}
ray.init("local", num_cpus=2, resources={"TPU": 0}, include_dashboard=False, object_store_memory=80 << 20)
store, workers = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), [Worker.remote() for _ in range(2)]
print("sums:", ray.get([worker.run_steps.remote(store.port, rank, 2) for rank, worker in enumerate(workers)]))
"""


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for 3.15: `make test-oldest` runs this")
def test_ray_actors_join_through_a_store_and_a_restarted_actor_rejoins(cluster, tmp_path):
    # With no such file, Ray queries the cloud providers' metadata servers, even when its usage reports are off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    ray_variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0", "HOME": str(tmp_path)}
    cache_variables = {"XDG_CACHE_HOME": str(platformdirs.user_cache_path())}
    with tempfile.TemporaryDirectory() as socket_directory:  # a Unix socket needs a short path
        output_text = run_commands(
            cluster.hosts[0].make_command(sys.executable, "-c", RAY_SOURCE),
            RAY_TMPDIR=socket_directory,
            **ray_variables,
            **cache_variables,
        )
    assert "sums: [(30.0, True), (30.0, False)]" in output_text
