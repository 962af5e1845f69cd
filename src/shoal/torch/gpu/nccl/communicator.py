"""One NCCL communicator, and the kernels on it that may be unfinished."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from shoal.core.call import Call, MessageCall
from shoal.torch.gpu.device import Device, Event


class _LaunchedKernel(NamedTuple):
    """A kernel that may be unfinished. `call` is None if the kernel writes only scratch memory."""

    call: Call | MessageCall | None
    event: Event
    launch_time: float


class NcclCommunicator:
    """A `ProcessGroupNCCL`. NCCL forbids an abort while another thread is in a call, so launches hold a lock."""

    def __init__(self, device: Device, backend: Any) -> None:
        self._device, self.backend = device, backend
        self._lock = threading.Lock()
        self._is_stopped = False
        self._kernels: deque[_LaunchedKernel] = deque()
        self.is_captured = False  # whether a CUDA graph has captured a launch

    @contextmanager
    def track_launch(self, call: Call | MessageCall | None) -> Iterator[Any]:
        """Yield the backend, on which to enqueue `call`. Pass None for kernels that write only scratch memory."""
        with self._lock:
            if self._is_stopped:
                raise RuntimeError("the NCCL communicator has been closed")
            try:
                yield self.backend
            finally:
                self._track_kernel(call)

    def stop_launches(self, timeout_seconds: float) -> bool:
        """Reject further launches. Return False if a launch is still inside NCCL after `timeout_seconds`."""
        self._is_stopped = True
        if not self._lock.acquire(timeout=timeout_seconds):
            return False
        self._lock.release()
        return True

    def abort(self) -> None:
        """Abort the communicator and its kernels, once no launch is inside NCCL."""
        self.stop_launches(timeout_seconds=-1)  # no timeout
        self.backend.abort()

    def is_idle(self) -> bool:
        """Return whether every kernel has finished, or False after a graph capture, whose replays are untracked."""
        return not self.is_captured and all(kernel.event.query() for kernel in self._kernels.copy())

    def has_unfinished_outputs(self) -> bool:
        """Return whether an abort could let later kernels read an incomplete output on this rank."""
        return self.is_captured or self.find_overdue_call(timeout_seconds=0) is not None

    def find_overdue_call(self, timeout_seconds: float) -> Call | MessageCall | None:
        """Return an unfinished call that was launched more than `timeout_seconds` ago, if there is one.

        No event is queried unless a kernel is that old, because a query invalidates another thread's graph capture.
        """
        for kernel in self._kernels.copy():
            if time.monotonic() - kernel.launch_time < timeout_seconds:
                break
            if not kernel.event.query() and kernel.call:
                return kernel.call
            if self._lock.acquire(blocking=False):
                try:
                    self._remove_finished_kernels()
                finally:
                    self._lock.release()
        return None

    def has_failed(self) -> bool:
        """Return whether NCCL has reported an error, such as a broken connection."""
        return not self._is_stopped and self.backend.get_error().name == "COMM_ERROR"

    def _track_kernel(self, call: Call | MessageCall | None) -> None:
        if self._device.is_capturing():
            self.is_captured = True
            return
        self._remove_finished_kernels()
        self._kernels.append(_LaunchedKernel(call, self._device.get_current_stream().record_event(), time.monotonic()))

    def _remove_finished_kernels(self) -> None:
        while self._kernels and self._kernels[0].event.query():
            self._kernels.popleft()
