"""A group such as "cpu:gloo,cuda:nccl" in which shoal replaces one backend, and the other devices keep theirs."""

from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shoal.comm.communicator import Communicator
from shoal.torch.integration import private_api
from shoal.torch.methods import GroupMethod
from shoal.torch.operations.tensors import iterate_tensors
from shoal.torch.process_group import ProcessGroup
from shoal.torch.slow_path import TorchSlowPath


class MixedSlowPath(TorchSlowPath):
    """Validates and submits a group's calls, except those on `other_devices`, which it forwards to `other_group`.

    `other_group` is torch's group of the backends that shoal does not replace.
    """

    def __init__(self, comm: Communicator, store: dist.Store, other_group: dist.ProcessGroup) -> None:
        super().__init__(comm, store)
        self.other_group = other_group
        self.other_devices = private_api.get_device_types(other_group)

    def is_other_device(self, device: torch.device | None) -> bool:
        return device is not None and torch.device(device.type) in self.other_devices

    def can_use_decoder(self, method: GroupMethod) -> bool:
        """Return whether compiled code may start `method`. That code finds the device in tensors, not in options."""
        handles_cpu = not self.is_other_device(torch.device("cpu"))
        return super().can_use_decoder(method) and method.signature.has_tensors and handles_cpu

    def check_arguments(self, method: GroupMethod, args: tuple[Any, ...]) -> None:
        if not self.is_other_device(_find_device(args)):
            super().check_arguments(method, args)

    def execute_call(self, method: GroupMethod, args: tuple[Any, ...]) -> dist.Work | None:
        if not self.is_other_device(_find_device(args)):
            return super().execute_call(method, args)
        supported_name = next(name for name in method.names if hasattr(self.other_group, name))
        return getattr(self.other_group, supported_name)(*args)

    def begin_batch(self, device: torch.device) -> None:
        if self.is_other_device(device):
            private_api.start_coalescing(self.other_group, device)
        else:
            super().begin_batch(device)

    def end_batch(self, device: torch.device) -> dist.Work:
        if self.is_other_device(device):
            return private_api.end_coalescing(self.other_group, device)
        return super().end_batch(device)

    def set_timeout(self, timeout: timedelta) -> None:
        super().set_timeout(timeout)
        self.other_group.set_timeout(timeout)

    def describe(self) -> str:
        descriptions = (
            f"{device} tensors through {private_api.get_backend(self.other_group, device).name()}"
            for device in self.other_devices
        )
        return "; ".join([self.communicator.describe(), *descriptions])

    def close(self, abort: bool) -> None:
        try:
            if abort:
                self.other_group.abort()
            else:
                self.other_group.shutdown()
        finally:
            super().close(abort)


class MixedGroup(ProcessGroup):
    """A process group whose `get_backend` returns torch's own backend for each device that shoal does not handle."""

    _slow_path: MixedSlowPath

    def __init__(self, slow_path: MixedSlowPath, store: dist.Store) -> None:
        super().__init__(slow_path, store)
        self.devices = tuple(dict.fromkeys([*self.devices, *slow_path.other_devices]))  # type: ignore[assignment]

    def get_backend(self, device: torch.device) -> Any:
        if self._slow_path.is_other_device(device):
            return private_api.get_backend(self._slow_path.other_group, device)
        return super().get_backend(device)

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError("a group that mixes shoal with another backend cannot be split: use new_group")


def _find_device(args: tuple[Any, ...]) -> torch.device | None:
    """Return the device of a call's first tensor, or the device in a barrier's options."""
    if isinstance(args[-1], dist.BarrierOptions):
        return args[-1].device
    return next((tensor.device for tensor in iterate_tensors(args)), None)
