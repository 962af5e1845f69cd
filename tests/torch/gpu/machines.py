"""The GPU configurations, called machines, on which a test runs. A machine's GPUs are real or fake.

`Machine.gpus` has a letter for each rank's GPU: in "aab", ranks 0 and 1 share a GPU, and rank 2 has another.
"""

import importlib
import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shoal.torch.gpu import device, staging
from shoal.torch.gpu.nccl import collectives, watchdog
from tests.support.assertions import set_attribute
from tests.torch.gpu import fake_gpu

REAL_DEVICE_CLASS = device.Device
FAKE_DELAYS = {"DRAIN_TIMEOUT_SECONDS": 0.2, "ABORT_DELAY_SECONDS": 0.1}
REAL_DELAYS = {name: getattr(watchdog, name) for name in FAKE_DELAYS}
CHUNK_BYTES = 256  # so that small tensors span many chunks
SCRATCH_BYTES = 2048
GPU_NAMES = "abcdefgh"


def use_real_gpu(rank, gpu_name, force_sockets=False):
    """Select the GPU `gpu_name`. With too few GPUs, each rank gets its own NCCL host ID, so NCCL uses sockets."""
    if force_sockets or torch.cuda.device_count() < len(GPU_NAMES):
        os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    device.Device = type("NamedDevice", (REAL_DEVICE_CLASS,), {"get_uuid": lambda _: gpu_name})
    torch.cuda.set_device(GPU_NAMES.index(gpu_name) % torch.cuda.device_count())


def set_triton_interpreter(is_enabled):
    """Set TRITON_INTERPRET, and reload the kernel's module, since Triton reads the variable at definition time."""
    if os.environ.get("TRITON_INTERPRET", "0") != (value := str(int(is_enabled))):
        os.environ["TRITON_INTERPRET"] = value
        if module := sys.modules.get("shoal.torch.gpu.reduction_kernel"):
            importlib.reload(module)


def set_deterministic(is_enabled):
    """Act like `torch.use_deterministic_algorithms`, without importing the compiler as that function does."""
    torch._C._set_deterministic_algorithms(is_enabled)


class Machine(NamedTuple):
    gpus: str
    is_real: bool = False

    @property
    def has_shared_gpu(self):
        return len(set(self.gpus)) < len(self.gpus)

    def run(self, run_on_torch, run_rank, *args):
        """Return the results of `run_rank(rank, to_gpu, *args)` in a new group. `to_gpu` moves a tensor to the GPU."""

        def set_up_and_run_rank(rank):
            set_attribute(staging, "CHUNK_BYTES", CHUNK_BYTES)
            set_attribute(collectives, "SCRATCH_BYTES", SCRATCH_BYTES)
            set_triton_interpreter(not self.is_real)
            set_deterministic(False)
            for name, seconds in (REAL_DELAYS if self.is_real else FAKE_DELAYS).items():
                set_attribute(watchdog, name, seconds)
            fake_gpu.Device.reset_state(self.gpus[rank])
            if self.is_real:
                use_real_gpu(rank, self.gpus[rank])
                result = run_rank(rank, torch.Tensor.cuda, *args)
            else:
                device.Device = fake_gpu.Device
                # Only a GPU backend batches messages, and torch selects the CPU backend for the fake's tensors.
                set_attribute(dist.group.WORLD._cpu_backend, "_supports_coalescing", True)
                with mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)):
                    result = run_rank(rank, fake_gpu.mark_as_gpu, *args)
            dist.group.WORLD.shutdown()  # Otherwise this test's kernels might wait for those of the next test.
            return result

        return run_on_torch(len(self.gpus), set_up_and_run_rank, invalidates_group=True)


def parametrize_machines(fake_gpus, real_gpus):
    """Parametrize `machine` with the space-separated values of `Machine.gpus` in `fake_gpus` and `real_gpus`."""
    fake_machines = [pytest.param(Machine(gpus), id=f"fake {gpus}") for gpus in fake_gpus.split()]
    real_machines = [
        pytest.param(Machine(gpus, is_real=True), id=f"real {gpus}", marks=pytest.mark.gpu)
        for gpus in real_gpus.split()
    ]
    return pytest.mark.parametrize("machine", fake_machines + real_machines)


def assert_equal_to_cpu(actual, expected):
    torch.testing.assert_close(actual.data.cpu(), expected, rtol=0, atol=0)


SEPARATE_GPUS, SHARED_GPU = Machine("abc"), Machine("aab")
