"""Validation of each coalesced method's arguments. Small calls are fused into one, and large calls run separately.

A batch has a `TensorCall`, the tuple `(call, input, output, scaling)`, for each of the method's input tensors.
"""

import zlib
from collections.abc import Sequence
from itertools import chain
from typing import Any

from torch import Tensor

from shoal.core.call import Call, CallBuilder, Steps
from shoal.torch.operations import validation
from shoal.torch.operations.tensor_calls import CompositeCall, TensorCall
from shoal.torch.operations.tensors import (
    FusedTensors,
    check_same_dtype,
    check_writable,
    list_tensors,
    may_overlap,
    pack_tensor,
    run_staged_call,
)
from shoal.torch.operations.validation import TensorList, TensorLists

FUSION_THRESHOLD_BYTES = 64 << 10  # The mean call size at which two extra copies cost as much as a separate call.

type CoalescedCall = TensorCall | CompositeCall


def build_all_reduce(builder: CallBuilder, tensors: TensorList, options: Any) -> CoalescedCall:
    for tensor in tensors:
        check_same_dtype(check_writable(tensor, "tensors"), "tensors", tensors[0], "its first tensor")
    batch = [validation.build_dense_all_reduce(builder, tensor, options) for tensor in tensors]
    return _combine_calls(builder, "all_reduce", batch, FusedTensors(tensors))


def build_all_gather(
    builder: CallBuilder, output_lists: TensorLists, inputs: TensorList, options: Any
) -> CoalescedCall:
    """Validate an all-gather in which `output_lists[rank][index]` receives `inputs[index]` of that rank."""
    if len(output_lists) != builder.size:
        raise ValueError(f"output_tensor_lists has {len(output_lists)} lists, but the group has {builder.size} ranks")
    operands = _zip_operands(inputs, "each list of output_tensor_lists", *output_lists)
    batch = [validation.build_all_gather(builder, [outputs], [input], options) for input, *outputs in operands]
    return _combine_calls(builder, "all_gather", batch, FusedTensors(chain.from_iterable(output_lists)))


def build_all_gather_single(
    builder: CallBuilder, outputs: TensorList, inputs: TensorList, options: Any
) -> CoalescedCall:
    operands = _zip_operands(inputs, "outputs", outputs)
    batch = [validation.build_all_gather_single(builder, output, input, options) for input, output in operands]
    return _combine_calls(builder, "all_gather", batch, FusedTensors(outputs, row_count=builder.size))


def build_reduce_scatter_single(
    builder: CallBuilder, outputs: TensorList, inputs: TensorList, options: Any
) -> CoalescedCall:
    operands = _zip_operands(inputs, "outputs", outputs)
    batch = [validation.build_reduce_scatter_single(builder, output, input, options) for input, output in operands]
    return _combine_calls(builder, "reduce_scatter", batch, FusedTensors(outputs))


def _zip_operands(inputs: TensorList, parameter_name: str, *output_lists: TensorList) -> list[tuple[Tensor, ...]]:
    for outputs in output_lists:
        if len(outputs) != len(inputs):
            raise ValueError(
                f"{parameter_name} must have a tensor for each of the {len(inputs)} inputs, not {len(outputs)}"
            )
    return list(zip(inputs, *output_lists, strict=True))


def _combine_calls(
    builder: CallBuilder, call_name: str, batch: Sequence[TensorCall], outputs: FusedTensors
) -> CoalescedCall:
    """Return one call that is equivalent to `batch`. `outputs` are all its output tensors, in a fused call's order."""
    if len(batch) == 1:  # as in every call from torch's functional collectives
        _call, _input, output, _scaling = batch[0]
        if isinstance(output, Tensor):
            return batch[0]
    calls = [call for call, *_ in batch]
    inputs = [tensor for _, input, _, _ in batch for tensor in list_tensors(input)]
    if not (_can_fuse(calls) and all(tensor.is_cpu for tensor in (*inputs, *outputs))):
        return CompositeCall(call_name, _run_separately(builder, batch, inputs), inputs, [*outputs], batch)
    first_call, _, _, scaling = batch[0]
    counts = (sum(call.send_counts[0] for call in calls),) * builder.size
    fused_call = first_call._replace(send_counts=counts, recv_counts=counts, detail=_describe_batch(batch))
    if fused_call.is_in_place:
        return fused_call, outputs, outputs, scaling
    return fused_call, FusedTensors(inputs, builder.size if fused_call.has_per_rank_input else 1), outputs, scaling


def _describe_batch(batch: Sequence[TensorCall]) -> str:
    """Return a `Call.detail`, so that ranks detect batches that have the same total size but different tensors."""
    sizes = [(call.dtype.name, call.recv_counts if call.op is None else call.send_counts) for call, *_ in batch]
    return f"coalesced from {len(batch)} tensors whose sizes hash to {zlib.crc32(repr(sizes).encode()):08x}"


def _can_fuse(calls: list[Call]) -> bool:
    """Return whether to fuse `calls`. All ranks must decide identically, so calls with uneven blocks never fuse."""
    is_uniform = len({call.dtype for call in calls}) == 1 and all(len({*call.recv_counts}) == 1 for call in calls)
    size_bytes = sum(call.send_counts[0] * call.dtype.itemsize for call in calls)
    return is_uniform and size_bytes <= FUSION_THRESHOLD_BYTES * len(calls)


def _run_separately(builder: CallBuilder, batch: Sequence[TensorCall], inputs: list[Tensor]) -> Steps[None]:
    """Run the calls in `batch`. `inputs[index]` is the input of `batch[index]`."""
    detail = _describe_batch(batch)
    if not batch:  # The barrier lets a peer with a non-empty batch detect the mismatch.
        yield builder.barrier(detail), None, None
    outputs = [tensor for _, input, output, _ in batch if output is not input for tensor in list_tensors(output)]
    if may_overlap(inputs + outputs):  # An earlier call could overwrite the input of a later one.
        inputs = [pack_tensor(input).clone() for input in inputs]
    for (call, _, output, scaling), input in zip(batch, inputs, strict=True):
        yield from run_staged_call(call._replace(detail=detail), input, output, scaling)
