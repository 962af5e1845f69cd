"""Selection of each GPU collective's path: NCCL, NCCL with a rank-order reduction, or staging through host memory."""

from typing import Protocol

import torch

from shoal.comm import objects
from shoal.comm.communicator import Communicator
from shoal.core.call import Call, Steps
from shoal.runtime.job import get_job
from shoal.torch.gpu.device import Device, get_library_name
from shoal.torch.gpu.device_info import DeviceInfo, get_staging_reason
from shoal.torch.gpu.nccl.collectives import NcclPath, RankOrderNcclPath
from shoal.torch.gpu.nccl.watchdog import Watchdog
from shoal.torch.gpu.reducer import Reducer, can_run_triton
from shoal.torch.gpu.staging import StagedPath
from shoal.torch.operations.tensor_calls import TensorCall


class GpuPath(Protocol):
    """One way to execute a group's collectives on GPU tensors. It executes one call at a time."""

    is_stream_ordered: bool
    """Whether the host never waits for the GPU, so that a CUDA graph can capture the call."""

    def supports_call(self, call: Call) -> bool: ...

    def execute_call(self, tensor_call: TensorCall) -> Steps[None]:
        """Check that all ranks make the same call, and then write its outputs, ordered on the current stream."""


class PathTable:
    """A group's paths in order of preference. Every rank has the same paths."""

    def __init__(self, comm: Communicator, device: Device, watchdog: Watchdog) -> None:
        self._comm, self._device, self._watchdog = comm, device, watchdog
        self._paths: list[GpuPath] = []
        self._no_nccl_reason: str | None = None
        self.description = ""

    @property
    def is_ready(self) -> bool:
        return bool(self._paths)

    def create_paths(self, infos: dict[int, DeviceInfo]) -> Steps[None]:
        """Create the paths. `infos` is keyed by group rank: it has this rank's entry, and the peers' are added."""
        comm, device = self._comm, self._device
        local_report = infos[comm.rank], can_run_triton(device.torch_device)
        reports = yield from objects.make_all_gather_steps(comm.builder, local_report, "the ranks' GPUs")
        infos.update(enumerate(info for info, _ in reports))
        infos_by_global_rank = {rank: infos[index] for index, rank in enumerate(comm.ranks)}
        self._no_nccl_reason = get_staging_reason(infos_by_global_rank)
        self.description = f"GPU tensors staged through host memory, because {self._no_nccl_reason}"
        paths: list[GpuPath] = []
        if not self._no_nccl_reason:
            communicator = self._watchdog.create_nccl_communicator(device, infos_by_global_rank, purpose="all")
            paths.append(NcclPath(communicator, comm.builder))
            if all(has_triton for _, has_triton in reports):
                reducer = Reducer(device.torch_device, get_job(comm).group_by_host(comm.ranks))
                paths.append(RankOrderNcclPath(communicator, comm.builder, reducer))
            self.description = f"GPU tensors through {get_library_name()}"
        self._paths = [*paths, StagedPath(device, comm.builder)]

    def close(self) -> None:
        """Release the paths' memory."""
        self._paths = []

    def select_path(self, tensor_call: TensorCall) -> tuple[GpuPath, TensorCall]:
        """Return the path, and `tensor_call` with its scaling and deterministic mode in `call.detail`.

        The ranks compare `call.detail`, so that they fail if these settings differ.
        """
        call, inputs, outputs, scaling = tensor_call
        if scaling:
            call = scaling.add_to_signature(call)
        if call.op and not self._no_nccl_reason and torch.are_deterministic_algorithms_enabled():
            call = call._replace(detail=f"{call.detail} with use_deterministic_algorithms(True)".strip())
        return next(path for path in self._paths if path.supports_call(call)), (call, inputs, outputs, scaling)

    def get_no_nccl_reason(self, call: Call) -> str:
        """Return why `call` does not go through NCCL."""
        return self._no_nccl_reason or f"{get_library_name()} does not support {call}"
