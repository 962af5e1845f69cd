"""Every operation that needs a GPU. The tests replace `Device` with a fake, and run the rest of the package unchanged.

A ROCm build of torch exposes HIP as `torch.cuda` and RCCL as `ProcessGroupNCCL`, so one class serves both platforms.
"""

import gc
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from shoal.core import environment

Stream = torch.cuda.Stream
Event = torch.cuda.Event
PLATFORM_BY_LIBRARY = {"NCCL": "CUDA", "RCCL": "ROCm"}


def get_library_name() -> str:
    return "RCCL" if torch.version.hip else "NCCL"


def get_library_unavailable_reason(name: str) -> str | None:
    """Return why this process cannot use the library `name` (NCCL or RCCL) and the fix, or None if it can."""
    platform = PLATFORM_BY_LIBRARY[name]
    if name != get_library_name() or not torch.backends.cuda.is_built():
        return f"this torch has no {platform} support: install a {platform} build of torch"
    if not torch.cuda.is_available():
        return f"torch finds no GPU: check the {platform} driver and CUDA_VISIBLE_DEVICES"
    if not dist.is_nccl_available():
        return f"this torch was built without {name}: install one of torch's own wheels for Linux"
    if not environment.get_flag("SHOAL_NCCL", default=True):
        return f"SHOAL_NCCL disables {name}: unset it"
    return None


class Device:
    """The streams, pinned memory and NCCL backends of one GPU."""

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device

    @classmethod
    def get_current(cls) -> "Device":
        return cls(torch.device("cuda", torch.cuda.current_device()))

    def get_uuid(self) -> str:
        """Return the GPU's UUID, which unlike its index does not depend on CUDA_VISIBLE_DEVICES."""
        return str(torch.cuda.get_device_properties(self.torch_device).uuid)

    def get_library_unavailable_reason(self) -> str | None:
        return get_library_unavailable_reason(get_library_name())

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.torch_device):
            return torch.cuda.is_current_stream_capturing()

    def has_graphs(self) -> bool:
        """Return whether a `CUDAGraph` exists in this process. torch keeps no list of them."""
        return any(issubclass(type(value), torch.cuda.CUDAGraph) for value in gc.get_objects())

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)

    def create_stream(self, priority: int = 0) -> Stream:
        """Return a stream from torch's pool for `priority`, which cycles through 32 streams."""
        return Stream(self.torch_device, priority)

    def get_current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.torch_device)

    @contextmanager
    def use_stream(self, stream: Stream) -> Iterator[None]:
        # Select the device first, or a worker thread would restore GPU 0 on exit and create a context there.
        with torch.cuda.device(self.torch_device), torch.cuda.stream(stream):
            yield

    def record_stream(self, tensor: Tensor, stream: Stream) -> None:
        """Once `tensor` is freed, delay the reuse of its memory until the work queued on `stream` by then has run."""
        tensor.data.record_stream(stream)

    def allocate_pinned(self, nbytes: int) -> Tensor:
        with torch.cuda.device(self.torch_device), torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def start_copy(self, target: Tensor, source: Tensor, stream: Stream) -> None:
        """Enqueue on `stream` a copy to or from pinned memory."""
        with self.use_stream(stream), torch.inference_mode():
            target.copy_(source, non_blocking=True)

    def create_future(self) -> Future[list[Tensor]]:
        """Return a future whose `set_result` records an event on the current stream, which `wait` then waits for."""
        return Future(devices=[self.torch_device])

    def connect(
        self,
        store: dist.Store,
        rank: int,
        ranks: Sequence[int],
        name: str,
        timeout: timedelta = dist.default_pg_timeout,
    ) -> Any:
        """Return a `ProcessGroupNCCL` of the global `ranks`, in which this process has the index `rank`.

        This call, or else the backend's first launch, blocks until every rank has made this call.
        """
        backend_class: Any = dist.ProcessGroupNCCL
        options = backend_class.Options()
        options.global_ranks_in_group = list(ranks)
        options.group_name = name
        options._timeout = timeout
        options.config.blocking = 0  # NCCL allows aborting only a nonblocking communicator
        # ProcessGroupNCCL2 initializes in its constructor, and without `device_id` derives the GPU from the rank.
        is_nccl2 = backend_class is getattr(dist, "ProcessGroupNCCL2", None)
        device_kwargs = {"device_id": self.torch_device} if is_nccl2 else {}
        with torch.cuda.device(self.torch_device):
            with _torch_error_handling.disable():
                backend = backend_class(store, rank, len(ranks), options, **device_kwargs)
            backend.eager_connect_single_device(self.torch_device)
        return backend


class _TorchErrorHandling:
    """Sets `VARIABLES` to 0 in the environment, to disable torch's handling of NCCL errors. torch has no API for that.

    A backend's constructor reads the variables, and may run on several threads at once.
    """

    VARIABLES = (
        # With these, torch aborts the communicator or the process. Later kernels would read incomplete outputs.
        "TORCH_NCCL_ASYNC_ERROR_HANDLING",
        "TORCH_NCCL_BLOCKING_WAIT",
        "TORCH_NCCL_DESYNC_DEBUG",
        # By default, after an error one torch thread dumps the flight recorder and sleeps 8 minutes, and another sleeps
        # 60 s per failed call. The backend's destructor waits for both threads, and a launch waits for the second.
        "TORCH_NCCL_DUMP_ON_TIMEOUT",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC",
    )

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread_count = 0  # inside `disable`
        self._saved_variables: dict[str, str] = {}

    @contextmanager
    def disable(self) -> Iterator[None]:
        with self._lock:
            if not self._thread_count:
                self._saved_variables = {name: os.environ[name] for name in self.VARIABLES if name in os.environ}
                os.environ.update(dict.fromkeys(self.VARIABLES, "0"))
            self._thread_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._thread_count -= 1
                if not self._thread_count:
                    for name in self.VARIABLES:
                        del os.environ[name]
                    os.environ.update(self._saved_variables)


_torch_error_handling = _TorchErrorHandling()
