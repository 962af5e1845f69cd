"""The object that a shoal process group registers with torch as the backend of one device type."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.core import environment
from shoal.torch import dispatcher
from shoal.torch.integration import before_2_14, private_api
from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.integration.interception import disable_dynamo
from shoal.torch.methods import METHODS, GroupMethod
from shoal.torch.monitored_barrier import run_monitored_barrier
from shoal.torch.slow_path import TorchSlowPath


class DeviceBackend(private_api.PrivateBackendMethods, private_api.BackendBase):
    """A c10d backend for `device`. It forwards each of `METHODS` to `slow_path`, which validates and starts calls."""

    def __init__(self, slow_path: TorchSlowPath, device: torch.device) -> None:
        super().__init__(slow_path.communicator.rank, slow_path.communicator.size)
        self._slow_path, self._device = slow_path, device
        self._supports_coalescing = device.type != "cpu"

    # C++ reads these only as properties. With coalescing, torch marks where a batch of messages ends, as NCCL needs.
    supports_coalescing = property(lambda self: self._supports_coalescing)
    supports_splitting = property(lambda self: not before_2_14.IS_REQUIRED)  # from torch 2.14
    supports_shrinking = supports_time_estimate = property(lambda self: False)

    def supports_tensor_alloc(self, device: Any) -> bool:
        return False

    @property
    def options(self) -> Any:
        return private_api.create_backend_options(timedelta(seconds=self._slow_path.communicator.timeout))

    def name(self) -> str:
        return BACKEND_NAME

    def getBackendName(self) -> str:
        """Return the name that selects the flight recorder's buffer. By default, torch dumps only that of "gloo"."""
        return "gloo" if environment.get_flag("SHOAL_REPLACE_GLOO", default=False) else BACKEND_NAME

    def set_timeout(self, timeout: timedelta) -> None:
        self._slow_path.set_timeout(timeout)

    def monitored_barrier(self, opts: Any = None, wait_all_ranks: bool = False) -> None:
        """Run a barrier whose errors use Gloo's phrases. `opts` is a timeout or a `BarrierOptions`."""
        run_monitored_barrier(self._slow_path.communicator, getattr(opts, "timeout", opts), wait_all_ranks)

    def start_coalescing(self) -> None:
        self._slow_path.begin_batch(self._device)

    def end_coalescing(self) -> dist.Work:
        return self._slow_path.end_batch(self._device)


def _create_method(method: GroupMethod) -> Callable[..., dist.Work]:
    def call_method(self: DeviceBackend, *args: Any, **kwargs: Any) -> dist.Work:
        args = self._slow_path.normalize_arguments(method, args, kwargs)
        return dispatcher.execute_dispatched_call(self._slow_path, method, args)

    return disable_dynamo(call_method)


for _method in METHODS:
    for _name in _method.names:
        setattr(DeviceBackend, _name, _create_method(_method))
DeviceBackend.allreduce_sparse = DeviceBackend.allreduce
