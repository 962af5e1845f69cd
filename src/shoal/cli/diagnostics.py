"""The checks of `shoal doctor`. Each transport is checked by the code that selects that transport at run time."""

import importlib.util
import os
import platform
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np

from shoal.kernels.toolchain import cache
from shoal.numpy.group import Group
from shoal.numpy.spawn import spawn
from shoal.runtime import real_mpi4py
from shoal.runtime.bootstrap.discovery import get_shared_memory_unavailable_reason
from shoal.runtime.bootstrap.network.transports import list_available_transports
from shoal.transport.net import libucp, network_interfaces, ucx
from shoal.transport.system import cgroups, topology

type JsonObject = dict[str, Any]

TIMEOUT_SECONDS = 120  # enough to compile the Numba kernels on a busy machine
BARRIERS_PER_BATCH, BATCH_COUNT = 200, 10
UNTESTED_GPU_NOTE = (
    "shoal's GPU path has not run on several GPUs, or with RCCL: test it with `make test-gpu` in a checkout"
)
_NO_TORCH_REASON = "torch is not installed: pip install torch"
_MPI_PROBE_SOURCE = "from shoal.runtime.bootstrap import mpi; raise SystemExit(mpi.get_world(size=1) is None)"


def create_report() -> JsonObject:
    """Return the package versions, the core counts, the self-test's result and each transport's availability."""
    transports = _check_transports()
    self_test = _run_self_test()
    packages = ("shoal", "numpy", "numba", "llvmlite", "torch", "mpi4py")
    quota = cgroups.read_cpu_quota()
    return {
        "versions": {"python": platform.python_version()} | {name: _get_version(name) for name in packages},
        "cores": {
            "usable": topology.count_usable_cores(),
            "allowed": len(topology.get_allowed_cpus()) or os.cpu_count(),
            "quota": None if quota is None else max(1, quota),
        },
        "core_distance": self_test.pop("distance", None),
        "kernel_cache": _check_kernel_cache(),
        "self_test": self_test,
        "engines": transports,
        "notes": [UNTESTED_GPU_NOTE, *filter(None, [_check_torch_argument_parser(), _check_locked_memory_limit()])],
    }


def _get_version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _check_kernel_cache() -> JsonObject:
    try:
        directory = cache.get_cache_directory()
    except RuntimeError:  # the user has no home directory
        return {"folder": None, "kernels": 0, "writable": False}
    is_writable = cache.create_cache_directory() is not None
    return {"folder": str(directory), "kernels": len(list(directory.glob("*.o"))), "writable": is_writable}


def _check_transports() -> JsonObject:
    """Run each check, which returns the reason why its transport is unavailable, or None if it is available."""
    checks: dict[str, tuple[Callable[[], str | None], str]] = {
        "shm": (_check_shared_memory, "it transfers data between the ranks of a host"),
        "ucx": (_check_ucx, "it transfers data between hosts"),
        "gloo": (_check_gloo, "it transfers data between hosts that lack UCX"),
        "mpi": (_check_mpi, "it transfers data between hosts in a job that mpirun or srun starts without UCX"),
        "nccl": (partial(_check_gpu_library, "NCCL"), "it transfers CUDA tensors between ranks that have a GPU each"),
        "rccl": (partial(_check_gpu_library, "RCCL"), "it transfers ROCm tensors between ranks that have a GPU each"),
    }
    transports = {}
    for name, (check, purpose) in checks.items():
        try:
            unavailable_reason = check()
        except Exception as error:  # a broken installation or an invalid setting belongs in the report
            unavailable_reason = f"{type(error).__name__}: {error}"
        transports[name] = {"available": not unavailable_reason, "reason": unavailable_reason or purpose}
    return transports


def _check_shared_memory() -> str | None:
    reason = get_shared_memory_unavailable_reason()
    return reason and f"{reason}: without shared memory, the ranks of a host need UCX, MPI or Gloo"


def _get_disabled_reason(name: str) -> str | None:
    is_enabled = name in list_available_transports(is_mpi_world=True)  # as under mpirun, which allows every transport
    return None if is_enabled else f"SHOAL_LINK={os.environ.get('SHOAL_LINK')} excludes {name}: unset that variable"


def _check_ucx() -> str | None:
    try:
        ucx.UcxTransport(global_rank=0).close()
    except libucp.UcxUnavailableError as error:
        return str(error)
    return _get_disabled_reason("ucx")


def _check_gloo() -> str | None:
    if not importlib.util.find_spec("torch"):
        return _NO_TORCH_REASON
    if reason := _get_disabled_reason("gloo"):
        return reason
    import torch.distributed as dist

    has_gloo = dist.is_available() and dist.is_gloo_available()
    return None if has_gloo else "this torch was built without Gloo: install an official torch wheel"


def _check_mpi() -> str | None:
    if not real_mpi4py.is_installed():
        return "mpi4py is not installed: pip install mpi4py"
    if reason := _get_disabled_reason("mpi"):
        return reason
    # An MPI library that fails to initialize terminates its process.
    probe = subprocess.run([sys.executable, "-c", _MPI_PROBE_SOURCE], capture_output=True, timeout=TIMEOUT_SECONDS)
    return "mpi4py cannot initialize an MPI library: install Open MPI or MPICH" if probe.returncode else None


def _check_gpu_library(library_name: str) -> str | None:
    if not importlib.util.find_spec("torch"):
        return _NO_TORCH_REASON
    from shoal.torch.gpu.device import get_library_unavailable_reason

    return get_library_unavailable_reason(library_name)


def _check_torch_argument_parser() -> str | None:
    """Return a note if the native parser of torch arguments is unavailable, or else None."""
    if not importlib.util.find_spec("torch"):
        return None
    try:
        from shoal.torch.native.argument_layout import get_decoder_unavailable_reason

        reason = get_decoder_unavailable_reason()
    except Exception as error:  # a broken torch belongs in the report
        reason = f"{type(error).__name__}: {error}"
    return reason and f"torch calls are parsed in Python, which is slower: {reason}"


def _check_locked_memory_limit() -> str | None:
    """Return a note if RLIMIT_MEMLOCK is finite on a host with RDMA devices, which lock each transferred buffer."""
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit_bytes == resource.RLIM_INFINITY or not network_interfaces.list_rdma_ports():
        return None
    return f"RLIMIT_MEMLOCK is {limit_bytes} bytes, so large RDMA transfers will fail: set `ulimit -l unlimited`"


def _run_self_test() -> JsonObject:
    try:
        description, barrier_latency = spawn(_run_test_rank, 2, timeout=TIMEOUT_SECONDS)[0]
    except Exception as error:
        return {"passed": False, "detail": f"{type(error).__name__}: {error}"}
    return {"passed": True, "detail": description, "distance": barrier_latency}


def _run_test_rank(world: Group) -> tuple[str, JsonObject | None]:
    """Check two all-reduces and a message. Return the description of `world`, and the barrier latency or None."""
    for length in (3, 1 << 18):
        total = world.all_reduce(np.arange(length, dtype=np.float32) * (world.rank + 1))
        if not np.array_equal(total, (1 + 2) * np.arange(length)):
            raise ArithmeticError(f"all_reduce of {length} elements returned an incorrect sum")
    peer = 1 - world.rank
    received = np.zeros(1, int)
    world.send(np.full(1, 1 + world.rank), peer)
    world.recv(received, peer)
    if received[0] != 1 + peer:
        raise ArithmeticError(f"recv returned {received[0]}, expected {1 + peer}")
    can_measure_barrier = topology.count_usable_cores() > 1 and not get_shared_memory_unavailable_reason()
    return world.describe(), _measure_barrier(world, topology.get_allowed_cpus()[:2]) if can_measure_barrier else None


def _measure_barrier(world: Group, cpus: list[int]) -> JsonObject:
    """Time a barrier between two `cpus`. The fastest batch is used, because it had the fewest interruptions."""
    os.sched_setaffinity(0, {cpus[world.rank]})
    timestamps = [time.perf_counter()]
    for _ in range(BATCH_COUNT):
        for _ in range(BARRIERS_PER_BATCH):
            world.barrier()
        timestamps.append(time.perf_counter())
    return {"cores": cpus, "step_ns": round(np.diff(timestamps).min() / BARRIERS_PER_BATCH * 1e9)}
