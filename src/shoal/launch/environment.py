"""The environment variables that describe a job to its ranks. They are those of torchrun, and SHOAL_JOB."""

import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from shoal.transport.net import network_interfaces
from shoal.transport.system.topology import count_usable_cores

LOOPBACK_ADDRESS = "127.0.0.1"
# An MPI launcher or an outer `shoal run` set these for this process. They would misidentify the ranks of a new job.
_OUTER_RANK_VARIABLES = re.compile(
    r"(OMPI|MV2)_COMM_WORLD_\w+|PMI_(RANK|SIZE|ID|FD|PORT)|PMIX_(RANK|NAMESPACE|SERVER_URI\d*)|MPI_LOCAL\w+"
    r"|OMPI_MCA_ess_singleton_server|SHOAL_PMI"
)
_GPU_DRIVER_PATHS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_GPU_COUNT_SOURCE = "import torch; print(torch.cuda.device_count())"


class HostPlacement(NamedTuple):
    """The position of this host in a job. `address` belongs to this host, and `master_address` to rank 0's host."""

    job_id: str
    world_size: int
    master_port: int
    master_address: str = LOOPBACK_ADDRESS
    address: str = LOOPBACK_ADDRESS
    first_rank: int = 0
    host_index: int = 0
    host_count: int = 1


def create_job_id() -> str:
    return os.urandom(16).hex()


def create_single_host_placement(rank_count: int) -> HostPlacement:
    with socket.create_server((LOOPBACK_ADDRESS, 0)) as listener:
        return HostPlacement(create_job_id(), rank_count, master_port=listener.getsockname()[1])


def create_rank_environments(placement: HostPlacement, rank_count: int, thread_count: int) -> list[dict[str, str]]:
    """Return the environments of this host's `rank_count` ranks. `thread_count` is the default thread pool size."""
    defaults = {
        "OMP_NUM_THREADS": str(thread_count),  # torch, MKL and OpenBLAS all default to this variable
        "NUMBA_NUM_THREADS": str(thread_count),
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
    }
    if placement.address != LOOPBACK_ADDRESS:
        defaults |= network_interfaces.get_interface_variables(placement.address)
    elif sys.platform == "linux":  # Gloo would listen, with no authentication, on the address of the hostname
        defaults[network_interfaces.INTERFACE_VARIABLE] = "lo"
    job_variables = {
        "SHOAL_JOB": placement.job_id,
        "MASTER_ADDR": placement.master_address,
        "MASTER_PORT": str(placement.master_port),
        "GROUP_RANK": str(placement.host_index),
        "GROUP_WORLD_SIZE": str(placement.host_count),
        "LOCAL_WORLD_SIZE": str(rank_count),
        "WORLD_SIZE": str(placement.world_size),
        "ROLE_WORLD_SIZE": str(placement.world_size),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": placement.job_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # rank 0 serves the TCPStore, so the launcher needs no torch
    }
    inherited = {name: value for name, value in os.environ.items() if not _OUTER_RANK_VARIABLES.fullmatch(name)}
    common_variables = defaults | inherited | job_variables
    return [
        common_variables | {"RANK": str(rank), "ROLE_RANK": str(rank), "LOCAL_RANK": str(local_rank)}
        for local_rank, rank in enumerate(range(placement.first_rank, placement.first_rank + rank_count))
    ]


def detect_rank_count(variables: Mapping[str, str]) -> int:
    """Return the value of `-n auto`: the number of GPUs that torch sees with `variables` set, or else of cores."""
    if any(Path(path).exists() for path in _GPU_DRIVER_PATHS):
        # A subprocess keeps torch out of the launcher's memory.
        command = [sys.executable, "-c", _GPU_COUNT_SOURCE]
        result = subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)
        if result.returncode == 0 and (gpu_count := int(result.stdout.split()[-1])):
            return gpu_count
    return count_usable_cores()
