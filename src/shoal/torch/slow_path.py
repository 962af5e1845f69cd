"""The Python path for a process group's calls, which validates each call and caches its description as a plan.

The decoder, a compiled argument parser, starts later calls with the same dtypes and options from that plan.
A call's `scaling` is None, or the arithmetic that turns a sum into PREMUL_SUM or an integer AVG.
"""

from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.communicator import Communicator
from shoal.comm.request import CommRequest
from shoal.core.call import Call, MessageCall
from shoal.runtime import timeouts
from shoal.torch.gpu.slow_path import GpuSlowPath
from shoal.torch.integration.interception import disable_dynamo
from shoal.torch.integration.private_api import is_cuda_initialized, is_work_registry_enabled
from shoal.torch.integration.profiler_events import run_with_profiler_event
from shoal.torch.methods import GroupMethod
from shoal.torch.native.plan_caching import cache_plan
from shoal.torch.operations import tensors
from shoal.torch.operations.tensor_calls import CompositeCall, TensorCall, TensorMessage
from shoal.torch.operations.tensors import Tensors, get_buffer, is_directly_accessible, list_tensors
from shoal.torch.storage_guard import staged_tensors
from shoal.torch.work import Work


class TorchSlowPath:
    """Validates the arguments of each call, and submits it to `communicator`, or for GPU tensors to `gpu`."""

    def __init__(self, communicator: Communicator, store: dist.Store) -> None:
        self.communicator = communicator
        self.gpu = GpuSlowPath(communicator, store)
        self._batch_works: list[Work] | None = None  # None unless a batch is open
        self._compares_shapes = dist.get_debug_level() == dist.DebugLevel.DETAIL

    def set_timeout(self, timeout: timedelta) -> None:
        self.communicator.timeout = timeouts.resolve_timeout(timeout)
        self.gpu.update_timeout()

    def describe(self) -> str:
        return f"{self.communicator.describe()}; {self.gpu.describe()}"

    def close(self, abort: bool) -> None:
        try:
            self.gpu.close(abort)
        finally:
            self.communicator.close(abort)

    def normalize_arguments(
        self, method: GroupMethod, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, ...]:
        """Convert the arguments of any overload of `method` to those that `execute_call` takes."""
        try:
            return method.signature.normalize_arguments(args, kwargs)
        except Exception as error:
            self.reject_call(method, (*args, *kwargs.values()), error)
            raise

    def check_arguments(self, method: GroupMethod, args: tuple[Any, ...]) -> None:
        """Validate `args` without starting a call. If they are invalid, call `reject_call` and raise."""
        self._validate_call(method, args)

    def execute_call(self, method: GroupMethod, args: tuple[Any, ...]) -> dist.Work | None:
        """Start a call and return its `Work`. If its options have `asyncOp=False`, wait for it and return None."""
        validated_call = self._validate_call(method, args)
        if isinstance(validated_call, TensorMessage):
            self._cache_plan(method, args, validated_call.message)
            return self._post_message(*validated_call)
        options = args[-1]
        if isinstance(validated_call, CompositeCall):
            return self._execute_composite(validated_call, options)
        call, input, output, scaling = validated_call
        if call.kind == "barrier" and is_cuda_initialized():
            return self._execute_composite(self.gpu.create_barrier(call, options.asyncOp), options)
        if self._compares_shapes and not isinstance(input, tensors.FusedTensors):
            call = _add_shape_to_detail(call, input, output)
        inputs, outputs = list_tensors(input), list_tensors(output)
        results = [*(inputs if not outputs and call.is_in_place else outputs)]
        if scaling or not is_directly_accessible([*inputs, *outputs]):
            steps = tensors.run_staged_call(call, input, output, scaling)
            composite = CompositeCall(call.kind, steps, inputs or outputs, results, [(call, input, output, scaling)])
            return self._execute_composite(composite, options)
        timeout_seconds = _get_call_timeout(options)
        if timeout_seconds is None:
            self._cache_plan(method, args, call)
        source = get_buffer(input)
        target = source if output is input else get_buffer(output, is_output=True)
        # The request keeps the storages alive, because the program may rebind a tensor's data while the call is queued.
        storages = [tensor.untyped_storage() for tensor in (*inputs, *outputs)]
        needs_request = options.asyncOp or timeout_seconds is not None
        submit = self.communicator.start_call if needs_request else self.communicator.run_call
        count_multiplier = 1
        submit_call = partial(submit, call, source, target, count_multiplier, storages)
        request = run_with_profiler_event(call.kind, inputs or outputs, submit_call)
        return self._create_work_or_wait(request, results, options.asyncOp, timeout_seconds)

    def can_use_decoder(self, method: GroupMethod) -> bool:
        """Return whether the decoder may start calls of `method` from cached plans."""
        return method.argument_layout is not None and not self._compares_shapes

    @disable_dynamo
    def create_work(self, request: CommRequest, outputs: list[Tensor]) -> Work:
        """Wrap a `request` that the decoder has started."""
        return self._track_work(Work([request], outputs))

    def begin_batch(self, device: torch.device) -> None:
        """Open a batch. Batches do not nest, because torch never calls `end_batch` for a batch that has raised."""
        self._batch_works = []

    def end_batch(self, device: torch.device) -> dist.Work:
        """Return one `Work` for all the calls since `begin_batch`."""
        works = self._batch_works or []
        self._batch_works = None
        return self.gpu.end_batch(works)

    def reject_call(self, method: GroupMethod, args: tuple[Any, ...], error: Exception) -> None:
        """Enqueue a placeholder for a collective that raised `error`, so that the ranks' call sequences stay aligned.

        The tensors' device selects the CPU or the GPU queue. If `args` show no device, each queue in use gets one.
        """
        if not method.signature.is_collective:
            return
        operands = list(tensors.iterate_tensors(args))
        if any(tensor.is_cuda for tensor in operands):
            self.gpu.reject_call(error)
            return
        self.communicator.reject_call(error)
        if self.gpu.has_queue and method.signature.has_tensors and not any(tensor.is_cpu for tensor in operands):
            self.gpu.reject_call(error)

    def _validate_call(self, method: GroupMethod, args: tuple[Any, ...]) -> TensorCall | CompositeCall | TensorMessage:
        try:
            return method.validate(self.communicator.builder, *args)
        except tensors.DispatchRequired:
            raise
        except Exception as error:
            self.reject_call(method, args, error)
            raise

    def _cache_plan(self, method: GroupMethod, args: tuple[Any, ...], call: Call | MessageCall) -> None:
        if method.argument_layout and self.can_use_decoder(method):
            cache_plan(self.communicator, method.argument_layout, args, call)

    def _post_message(self, message: MessageCall, tensor: Tensor) -> Work:
        if not tensor.is_cpu:
            post_on_gpu = partial(self.gpu.post_message, message, tensor, is_batched=self._batch_works is not None)
            return self._track_work(run_with_profiler_event(message.kind, [tensor], post_on_gpu))
        buffer, finish_hook = tensor, None
        if not is_directly_accessible(tensor) and message.kind == "recv":
            buffer = tensors.prepare_receive_tensor(tensor)
            finish_hook = partial(_copy_received_tensor, tensor, buffer)
        elif not is_directly_accessible(tensor):
            buffer = tensors.pack_tensor(tensor)
        storage = buffer.untyped_storage()
        post_message = partial(self.communicator.post_message, message, get_buffer(buffer), storage, finish_hook)
        return self._track_work(Work([run_with_profiler_event(message.kind, [tensor], post_message)], [tensor]))

    def _execute_composite(self, composite: CompositeCall, options: Any) -> Work | None:
        call_name, steps, inputs, results, tensor_calls = composite
        timeout_seconds = _get_call_timeout(options)
        if not all(tensor.is_cpu for tensor in (*inputs, *results)):
            if tensor_calls:
                execute = partial(self.gpu.execute_call, tensor_calls, results, options.asyncOp, timeout_seconds)
            else:
                execute = partial(self.gpu.execute_on_host, composite, options.asyncOp, timeout_seconds)
            work = run_with_profiler_event(call_name, inputs, execute)
            return work and self._track_work(work)
        needs_request = options.asyncOp or timeout_seconds is not None
        submit = self.communicator.start_steps if needs_request else self.communicator.run_steps
        staged_tensors[steps] = [*inputs, *results]
        request = run_with_profiler_event(call_name, inputs, partial(submit, steps))
        return self._create_work_or_wait(request, results, options.asyncOp, timeout_seconds)

    def _create_work_or_wait(
        self, request: CommRequest | None, results: list[Tensor], is_async: bool, timeout_seconds: float | None
    ) -> Work | None:
        """Return a `Work` for `request` if `is_async`, or else wait for it. `request` is None if the call has run."""
        if request is None:
            return None
        request.timeout = timeout_seconds
        if is_async:
            return self._track_work(Work([request], results))
        request.result()
        return None

    def _track_work(self, work: Work) -> Work:
        """Add `work` to the open batch, if any, and to c10d's work registry for `torch.compile`, if enabled."""
        if self._batch_works is not None:
            self._batch_works.append(work)
        if is_work_registry_enabled():
            work.register_outputs()
        return work


def _copy_received_tensor(tensor: Tensor, staging_tensor: Tensor, request: CommRequest) -> None:
    tensors.copy_result(tensors.check_storage_size(tensor, "tensor"), staging_tensor)


def _get_call_timeout(options: Any) -> float | None:
    """Return the timeout of `options` in seconds, or None if it is unset (-1 ms, or 0 from C++ callers)."""
    seconds = options.timeout.total_seconds()
    return None if seconds <= 0 else seconds


def _add_shape_to_detail(call: Call, input: Tensors, output: Tensors) -> Call:
    """Return `call` with a tensor's shape in `detail`, which ranks compare, unless shapes may differ by rank."""
    if call.is_in_place:
        block = output if input is None else input
    elif call.kind in ("all_gather", "reduce_scatter") and len({*call.send_counts, *call.recv_counts}) == 1:
        block = input if call.kind == "all_gather" else output
    else:
        return call
    return call._replace(detail=f"shape {list(list_tensors(block)[0].shape)}")
