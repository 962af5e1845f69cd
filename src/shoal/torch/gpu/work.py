# mypy: disable-error-code="override"
"""The `Work` of a call on GPU tensors."""

import time
from collections.abc import Callable
from datetime import timedelta

from torch import Tensor
from torch.futures import Future

from shoal.comm.request import CommRequest
from shoal.core.errors import Error
from shoal.core.polling import Backoff
from shoal.torch.gpu.device import Device, Event, Stream
from shoal.torch.gpu.nccl.watchdog import Watchdog
from shoal.torch.integration.interception import disable_dynamo_in_methods
from shoal.torch.work import Work, convert_to_seconds, wait_for_requests

MAX_POLL_INTERVAL_SECONDS = 0.0005


class Completion:
    """The position on `stream` at which a call ends. `event` is None until the call has been enqueued."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.event: Event | None = None

    def record_event(self) -> None:
        self.event = self.stream.record_event()


@disable_dynamo_in_methods
class GpuWork(Work):
    """The handle of a GPU call. `wait` blocks the host on `_requests`, and the current stream on `completions`.

    The requests check that the ranks' calls match, and then enqueue the call on a stream. `ack_requests` complete once
    the peer has posted the receives for this work's sends. `launch` starts a deferred batch of messages, or is None.
    """

    _requests: list[CommRequest]

    def __init__(self, device: Device, watchdog: Watchdog, outputs: list[Tensor], sender: int | None = None) -> None:
        super().__init__([], outputs)
        self._device, self._watchdog, self._sender = device, watchdog, sender
        self.completions: list[Completion] = []
        self.ack_requests: list[CommRequest] = []
        self.launch: Callable[[], None] | None = None

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        """Make the current stream wait for the call. With a `timeout`, the host also waits, as on ProcessGroupNCCL."""
        self._launch_if_pending()
        super().wait(timeout)
        if self.completions:
            if timeout_seconds := convert_to_seconds(timeout):
                self._wait_for_device(timeout_seconds)
            self._watchdog.raise_if_failed()
            self._wait_on_stream()
        return True

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def is_completed(self) -> bool:
        self._launch_if_pending()
        return super().is_completed() and (self._has_finished_on_device() or not self.is_success())

    def exception(self) -> BaseException | None:
        return super().exception() or (self._watchdog.get_error() if self.completions else None)

    def source_rank(self) -> int:
        return super().source_rank() if self._sender is None else self._sender

    def get_future_result(self) -> Future[int]:
        self._launch_if_pending()
        return super().get_future_result()

    def _create_future(self) -> Future[list[Tensor]]:
        self._launch_if_pending()
        return self._device.create_future()

    def _set_future_result(self, future: Future[list[Tensor]]) -> None:
        if not self.completions:
            return super()._set_future_result(future)
        with self._device.use_stream(self.completions[-1].stream):  # so that the caller's stream is not blocked
            self._wait_on_stream()
            return super()._set_future_result(future)

    def _launch_if_pending(self) -> None:
        if self.launch:
            self.launch()

    def _wait_on_stream(self) -> None:
        for completion in self.completions:
            if completion.event:
                self._device.get_current_stream().wait_event(completion.event)

    def _has_finished_on_device(self) -> bool:
        return all(completion.event and completion.event.query() for completion in self.completions)

    def _wait_for_device(self, timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        backoff = Backoff(MAX_POLL_INTERVAL_SECONDS)
        wait_for_requests(self.ack_requests, timeout_seconds)
        while not self._has_finished_on_device():
            self._watchdog.raise_if_failed()
            if time.monotonic() > deadline:
                cause = f"every rank has made this GPU call, but it is unfinished after {timeout_seconds:g} s"
                raise Error(f"{cause}: wait again")
            backoff.sleep()
