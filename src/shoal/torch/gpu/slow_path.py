"""The entry point of a process group's calls on GPU tensors, which orders the calls and passes each to a `GpuPath`.

A path executes a collective through NCCL or host memory. `Steps` is a generator that yields the CPU calls to run.
A `TensorCall` is a tuple `(call, inputs, outputs, scaling)`.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shoal.comm.communicator import Communicator
from shoal.comm.request import CommRequest
from shoal.core.call import Call, MessageCall, Steps
from shoal.health.failures import get_active_exception
from shoal.torch.gpu import device
from shoal.torch.gpu.device_info import DeviceInfo
from shoal.torch.gpu.messages import GpuMessages
from shoal.torch.gpu.nccl import launch_order
from shoal.torch.gpu.nccl.watchdog import Watchdog
from shoal.torch.gpu.operands import alias_tensors
from shoal.torch.gpu.paths import GpuPath, PathTable
from shoal.torch.gpu.staging import check_not_capturing
from shoal.torch.gpu.work import Completion, GpuWork
from shoal.torch.operations.tensor_calls import CompositeCall, TensorCall
from shoal.torch.operations.tensors import list_tensors
from shoal.torch.work import Work


class GpuSlowPath:
    """A group's calls on GPU tensors. All of this rank's tensors must be on the GPU of the first tensor.

    torch orders each device's collectives separately: one thread may save a checkpoint with CPU calls while another
    trains. GPU collectives are therefore requests of a second communicator, which the first GPU collective creates.
    Such a request completes once the ranks' calls are known to match and the call is enqueued on a stream.
    """

    def __init__(self, comm: Communicator, store: dist.Store) -> None:
        self._comm = comm
        self._watchdog = Watchdog(comm, store)
        self._gpu_comm: Communicator | None = None
        self._early_rejections: list[Exception] = []  # of calls that were rejected before `_gpu_comm` existed
        self._device_infos: dict[int, DeviceInfo] = {}  # by group rank
        self._has_device = False  # whether `_bind_device` has created `_device`, `_stream`, `_paths` and `_messages`

    @property
    def has_queue(self) -> bool:
        """Whether the communicator that queues GPU collectives exists."""
        return self._gpu_comm is not None

    def describe(self) -> str:
        if self._has_device and self._paths.description:
            return self._paths.description
        return "no path for GPU collectives until the first one"

    def update_timeout(self) -> None:
        self._watchdog.update_timeout()

    def reject_call(self, error: Exception) -> None:
        """Occupy the queue position of a collective that this rank rejected with `error`, without waiting for peers."""
        if self._gpu_comm:
            self._gpu_comm.reject_call(error)
        else:
            self._early_rejections.append(error)

    def execute_call(
        self, tensor_calls: Sequence[TensorCall], results: list[Tensor], is_async: bool, timeout: float | None
    ) -> Work | None:
        """Execute `tensor_calls` as one call. Return a work of `results` if `is_async`, or else None once enqueued."""
        tensors: list[Tensor] = []
        for _, inputs, outputs, _ in tensor_calls:
            tensors += list_tensors(inputs) + list_tensors(outputs)
        gpu_comm = self._prepare_gpu_communicator(tensors, timeout)
        if not self._paths.is_ready:
            stream = self._device.get_current_stream()
            first_call, *_ = tensor_calls[0]
            setup_steps = _run_on_stream(self._device, stream, self._create_paths(first_call), earlier_calls=[])
            _start_request(gpu_comm, setup_steps, timeout).result()
        if is_async:  # the launch may happen after this function has returned
            tensor_calls = [alias_tensors(tensor_call) for tensor_call in tensor_calls]
        selections = [self._paths.select_path(tensor_call) for tensor_call in tensor_calls]
        staged_call = next((call for path, (call, *_) in selections if not path.is_stream_ordered), None)
        if staged_call and self._device.is_capturing():
            with self._reject_call_on_error():
                check_not_capturing(self._device, self._paths.get_no_nccl_reason(staged_call))
        steps = self._execute_paths(selections)
        return self._start_steps(gpu_comm, steps, tensors, results, is_async, timeout, uses_nccl=not staged_call)

    def execute_on_host(self, composite: CompositeCall, is_async: bool, timeout: float | None) -> Work | None:
        """Execute a call whose steps copy GPU tensors to the host and back, such as a sparse all-reduce."""
        gpu_comm = self._prepare_gpu_communicator(composite.inputs, timeout)
        with self._reject_call_on_error():
            check_not_capturing(self._device, "its tensor is sparse")
        return self._start_steps(gpu_comm, composite.steps, [], composite.results, is_async, timeout, uses_nccl=False)

    def create_barrier(self, call: Call, is_async: bool) -> CompositeCall:
        """Return the barrier `call`, which this rank enters once the current stream's work has finished."""
        gpu = self._device if self._has_device else device.Device.get_current()
        event = None if gpu.is_capturing() else gpu.get_current_stream().record_event()

        def run_barrier() -> Steps[None]:
            if event:
                event.synchronize()
            yield call, None, None
            if event and self._gpu_comm and not is_async:  # as on NCCL, also wait for the group's asynchronous calls
                self._gpu_comm.flush()
                self._stream.synchronize()

        return CompositeCall(call.kind, run_barrier(), [], [])

    def post_message(self, message: MessageCall, tensor: Tensor, is_batched: bool) -> Work:
        """Start `message`, or if `is_batched`, defer it until `end_batch`.

        NCCL runs the kernels of a pair of ranks one at a time, so an exchange of messages must be a single launch.
        """
        if message.peer is None:
            raise ValueError(f"tensor is on the device {tensor.device}, so its receive must name the source: pass src")
        self._bind_device([tensor])
        work = self._messages.add_message(message, message.peer, tensor)
        if not is_batched:
            self._messages.launch_transfers()
        return work

    def end_batch(self, works: Sequence[Work]) -> Work:
        """Launch the deferred messages. Return one `Work` that completes with all of `works`, CPU or GPU."""
        if self._has_device:
            self._messages.launch_transfers()
        requests = [request for work in works for request in work._requests]
        outputs = [tensor for work in works for tensor in work.outputs]
        if not (gpu_works := [work for work in works if isinstance(work, GpuWork)]):
            return Work(requests, outputs)
        joined_work = GpuWork(self._device, self._watchdog, outputs)
        joined_work._requests = requests
        for work in gpu_works:
            joined_work.completions += work.completions
            joined_work.ack_requests += work.ack_requests
        return joined_work

    def close(self, abort: bool) -> None:
        """Release the GPU resources, before `_comm` closes. Wait for NCCL kernels only if all calls have matched."""
        if not self._has_device or self._comm.is_closed:
            return
        is_graceful = False
        with ExitStack() as cleanup:
            cleanup.callback(self._paths.close)
            cleanup.callback(self._messages.close)
            if self._gpu_comm:
                cleanup.callback(self._gpu_comm.close, abort)
            cleanup.callback(lambda: self._watchdog.close(self._device, abort=not is_graceful))
            if not abort and not get_active_exception():
                if self._gpu_comm:
                    self._gpu_comm.flush()
                self._messages.wait_for_peers()
                is_graceful = True

    def _prepare_gpu_communicator(self, tensors: list[Tensor], timeout: float | None) -> Communicator:
        """Check that a collective on `tensors` can be made, and return the communicator that orders it."""
        self._comm.check_open()
        self._watchdog.raise_if_failed()
        with self._reject_call_on_error():
            self._bind_device(tensors)
        return self._gpu_comm or self._create_gpu_communicator(timeout)

    def _bind_device(self, tensors: list[Tensor]) -> None:
        """Check that all of `tensors` are on the group's GPU. The first call selects that GPU."""
        torch_device = next(tensor.device for tensor in tensors if not tensor.is_cpu)
        for tensor in tensors:
            if tensor.is_cpu or tensor.device != torch_device:
                raise ValueError(
                    f"this call has tensors on both {torch_device} and {tensor.device}: put them all on one device"
                )
        if not self._has_device:
            self._device = gpu = device.Device(torch_device)
            self._stream = gpu.create_stream()
            self._paths = PathTable(self._comm, gpu, self._watchdog)
            self._messages = GpuMessages(self._comm, gpu, self._watchdog, self._device_infos)
            self._device_infos[self._comm.rank] = DeviceInfo.from_device(gpu)
            self._has_device = True
        elif torch_device != self._device.torch_device:
            raise ValueError(
                f"this call's tensors are on {torch_device}, but this rank has used {self._device.torch_device} "
                "in this group: create another group for them"
            )

    def _create_gpu_communicator(self, timeout: float | None) -> Communicator:
        comm = self._comm
        name = f"{comm.name} on GPUs"
        with self._watchdog.fail_group_on_error("its first GPU collective"):
            self._gpu_comm = comm.create_subgroup(range(comm.size), "gpu", name, timeout or comm.timeout)
        self._gpu_comm.is_internal = True
        self._watchdog.add_communicator(self._gpu_comm)
        while self._early_rejections:
            self._gpu_comm.reject_call(self._early_rejections.pop(0))
        return self._gpu_comm

    def _create_paths(self, call: Call) -> Steps[None]:
        with self._watchdog.fail_group_on_error(call):
            yield from self._paths.create_paths(self._device_infos)

    def _execute_paths(self, selections: Sequence[tuple[GpuPath, TensorCall]]) -> Steps[None]:
        for path, tensor_call in selections:
            call, *_ = tensor_call
            with self._watchdog.fail_group_on_error(call):
                yield from path.execute_call(tensor_call)

    def _start_steps(
        self,
        gpu_comm: Communicator,
        steps: Steps[None],
        tensors: list[Tensor],
        results: list[Tensor],
        is_async: bool,
        timeout: float | None,
        uses_nccl: bool,
    ) -> Work | None:
        """Run `steps` on the current stream, or if `is_async` on the group's stream after the current one.

        The allocator must not reuse the memory of `tensors` until the call has run. `results` are the work's outputs.
        """
        gpu = self._device
        current_stream = gpu.get_current_stream()
        earlier_calls = launch_order.list_unlaunched_calls(gpu_comm) if uses_nccl else []
        if not is_async:
            _start_request(gpu_comm, _run_on_stream(gpu, current_stream, steps, earlier_calls), timeout).result()
            return None
        completion = Completion(self._stream)
        ready_event = current_stream.record_event()
        for tensor in tensors:
            gpu.record_stream(tensor, self._stream)

        def run_after_current_stream() -> Steps[None]:
            self._stream.wait_event(ready_event)
            yield from steps
            completion.record_event()

        stream_steps = _run_on_stream(gpu, self._stream, run_after_current_stream(), earlier_calls)
        request = _start_request(gpu_comm, stream_steps, timeout)
        work = GpuWork(gpu, self._watchdog, results)
        work._requests.append(request)
        work.completions.append(completion)
        if uses_nccl:
            launch_order.record_deferred_call(request)
            if gpu.is_capturing():  # the launch must happen before the capture ends
                request.result()
            elif not earlier_calls:
                request.test()  # starts comparing the ranks' calls, and launches if every peer has made its call
        gpu_comm.process.wake_thread()  # otherwise the GPU would idle until the progress thread's next poll
        return work

    @contextmanager
    def _reject_call_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.reject_call(error)
            raise


def _start_request(gpu_comm: Communicator, steps: Steps[Any], timeout: float | None) -> CommRequest:
    request = gpu_comm.start_steps(steps)
    request.timeout = timeout
    return request


def _run_on_stream(
    gpu: device.Device, stream: device.Stream, steps: Steps[None], earlier_calls: list[CommRequest]
) -> Steps[None]:
    """Run `steps` with `stream` as the current stream of whichever thread resumes them.

    The first step compares the ranks' calls. Later steps wait for other groups to launch `earlier_calls`.
    """
    value = None
    while True:
        with gpu.use_stream(stream):
            try:
                step = steps.send(value)
            except StopIteration:
                return
        value = yield step
        launch_order.wait_for_launches(earlier_calls)
