"""Each `build_*` validates the arguments of a `ProcessGroup` method, and returns a description of the call.

A `TensorCall` is `(call, input, output, scaling)`, where `scaling` turns a sum into PREMUL_SUM or an integer AVG, or is
None. Errors use torch's parameter names.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shoal.core.call import CallBuilder, Counts
from shoal.torch.operations import sparse
from shoal.torch.operations.reduce_ops import resolve_reduce_op
from shoal.torch.operations.tensor_calls import CompositeCall, TensorCall, TensorMessage
from shoal.torch.operations.tensors import check_readable, check_same_dtype, check_writable, convert_dtype, unwrap_list

type TensorList = Sequence[Tensor]
type TensorLists = Sequence[TensorList]
type TensorCheck = Callable[[Any, str], Tensor]


def build_barrier(builder: CallBuilder, options: Any) -> TensorCall:
    return builder.barrier(), None, None, None


def build_all_reduce(builder: CallBuilder, tensors: TensorList, options: Any) -> TensorCall | CompositeCall:
    tensor = unwrap_list(tensors, "tensor")
    if getattr(tensor, "is_sparse", False):
        return sparse.build_all_reduce(builder, tensor, options)
    return build_dense_all_reduce(builder, check_writable(tensor, "tensor"), options)


def build_dense_all_reduce(builder: CallBuilder, tensor: Tensor, options: Any) -> TensorCall:
    op, scaling = resolve_reduce_op(options, tensor)
    return builder.all_reduce(convert_dtype(tensor.dtype), tensor.numel(), op), tensor, tensor, scaling


def build_reduce(builder: CallBuilder, tensors: TensorList, options: Any) -> TensorCall:
    root = builder.check_rank(options.rootRank, "dst")
    is_root = root == builder.rank
    tensor = _unwrap_tensor(tensors, "tensor", check_writable if is_root else check_readable)
    op, scaling = resolve_reduce_op(options, tensor)
    call = builder.reduce(convert_dtype(tensor.dtype), tensor.numel(), op, root)
    return call, tensor, tensor if is_root else None, scaling


def build_broadcast(builder: CallBuilder, tensors: TensorList, options: Any) -> TensorCall:
    root = builder.check_rank(options.rootRank, "src")
    is_root = root == builder.rank
    tensor = _unwrap_tensor(tensors, "tensor", check_readable if is_root else check_writable)
    call = builder.broadcast(convert_dtype(tensor.dtype), tensor.numel(), root)
    return (call, tensor, None, None) if is_root else (call, None, tensor, None)


def build_all_gather(builder: CallBuilder, output_lists: TensorLists, tensors: TensorList, options: Any) -> TensorCall:
    tensor = _unwrap_tensor(tensors, "tensor", check_readable)
    outputs, counts = _unwrap_blocks(builder, output_lists, "tensor_list", check_writable, tensor, "tensor")
    return builder.all_gather(convert_dtype(tensor.dtype), tensor.numel(), counts), tensor, outputs, None


def build_all_gather_single(builder: CallBuilder, output: Tensor, input: Tensor, options: Any) -> TensorCall:
    counts = _compute_gather_counts(builder, output, "output_tensor", input, "input_tensor")
    return builder.all_gather(convert_dtype(input.dtype), input.numel(), counts), input, output, None


def build_gather(builder: CallBuilder, output_lists: TensorLists, tensors: TensorList, options: Any) -> TensorCall:
    tensor = _unwrap_tensor(tensors, "tensor", check_readable)
    root = builder.check_rank(options.rootRank, "dst")
    outputs, counts = None, None
    if root == builder.rank:
        outputs, counts = _unwrap_blocks(builder, output_lists, "gather_list", check_writable, tensor, "tensor")
    return builder.gather(convert_dtype(tensor.dtype), tensor.numel(), counts, root), tensor, outputs, None


def build_gather_single(builder: CallBuilder, output: Tensor, input: Tensor, options: Any) -> TensorCall:
    root = builder.check_rank(options.rootRank, "dst")
    if root != builder.rank:
        check_readable(input, "tensor")
        return builder.gather(convert_dtype(input.dtype), input.numel(), None, root), input, None, None
    counts = _compute_gather_counts(builder, output, "gather_tensor", input, "tensor")
    return builder.gather(convert_dtype(input.dtype), input.numel(), counts, root), input, output, None


def build_scatter(builder: CallBuilder, tensors: TensorList, input_lists: TensorLists, options: Any) -> TensorCall:
    tensor = _unwrap_tensor(tensors, "tensor", check_writable)
    root = builder.check_rank(options.rootRank, "src")
    inputs, counts = None, None
    if root == builder.rank:
        inputs, counts = _unwrap_blocks(builder, input_lists, "scatter_list", check_readable, tensor, "tensor")
    return builder.scatter(convert_dtype(tensor.dtype), counts, tensor.numel(), root), inputs, tensor, None


def build_reduce_scatter(
    builder: CallBuilder, outputs: TensorList, input_lists: TensorLists, options: Any
) -> TensorCall:
    output = _unwrap_tensor(outputs, "output", check_writable)
    inputs, counts = _unwrap_blocks(builder, input_lists, "input_list", check_readable, output, "output")
    op, scaling = resolve_reduce_op(options, output)
    return builder.reduce_scatter(convert_dtype(output.dtype), counts, output.numel(), op), inputs, output, scaling


def build_reduce_scatter_single(builder: CallBuilder, output: Tensor, input: Tensor, options: Any) -> TensorCall:
    count = check_writable(output, "output").numel()
    check_same_dtype(check_readable(input, "input"), "input", output, "output")
    _check_element_count(input, "input", builder.size * count, f"{builder.size} times output")
    op, scaling = resolve_reduce_op(options, output)
    call = builder.reduce_scatter(convert_dtype(output.dtype), (count,) * builder.size, count, op)
    return call, input, output, scaling


def build_all_to_all(builder: CallBuilder, outputs: TensorList, inputs: TensorList, options: Any) -> TensorCall:
    input_name, output_name = "input_tensor_list", "output_tensor_list"
    rank = builder.rank
    if not inputs:
        raise ValueError(f"{input_name} has 0 tensors, but the group has {builder.size} ranks")
    first_input = check_readable(inputs[0], input_name)
    send_counts = _count_block_elements(builder, inputs, input_name, check_readable, first_input, "its first tensor")
    recv_counts = _count_block_elements(builder, outputs, output_name, check_writable, first_input, input_name)
    _check_element_count(inputs[rank], f"{input_name}[{rank}]", recv_counts[rank], f"{output_name}[{rank}]")
    call = builder.all_to_all(convert_dtype(first_input.dtype), send_counts, recv_counts)
    return call, list(inputs), list(outputs), None


def build_all_to_all_single(
    builder: CallBuilder, output: Tensor, input: Tensor, output_splits: Any, input_splits: Any, options: Any
) -> TensorCall:
    check_readable(input, "input")
    check_same_dtype(check_writable(output, "output"), "output", input, "input")
    send_counts = _compute_split_counts(builder, input, input_splits, "input")
    recv_counts = _compute_split_counts(builder, output, output_splits, "output")
    if send_counts[builder.rank] != recv_counts[builder.rank]:
        raise ValueError(
            f"this rank's own block has {send_counts[builder.rank]} elements by input and input_split_sizes, "
            f"but {recv_counts[builder.rank]} by output and output_split_sizes"
        )
    return builder.all_to_all(convert_dtype(input.dtype), send_counts, recv_counts), input, output, None


def build_send(builder: CallBuilder, tensors: TensorList, destination: int, tag: int = 0) -> TensorMessage:
    tensor = _unwrap_tensor(tensors, "tensor", check_readable)
    destination = builder.check_rank(destination, "dst")
    return TensorMessage(builder.send(convert_dtype(tensor.dtype), tensor.numel(), destination, tag), tensor)


def build_recv(builder: CallBuilder, tensors: TensorList, source: int | None, tag: int = 0) -> TensorMessage:
    tensor = _unwrap_tensor(tensors, "tensor", check_writable)
    if source is not None:
        source = builder.check_rank(source, "src")
    return TensorMessage(builder.recv(convert_dtype(tensor.dtype), tensor.numel(), source, tag), tensor)


def build_recv_any_source(builder: CallBuilder, tensors: TensorList, tag: int = 0) -> TensorMessage:
    return build_recv(builder, tensors, None, tag)


def _unwrap_tensor(tensors: TensorList, name: str, check: TensorCheck) -> Tensor:
    return check(unwrap_list(tensors, name), name)


def _unwrap_blocks(
    builder: CallBuilder, lists: TensorLists, name: str, check: TensorCheck, own_block: Tensor, own_name: str
) -> tuple[list[Tensor], Counts]:
    """Return the only list in `lists`, and its element counts. This rank's tensor in it must match `own_block`."""
    blocks = list(unwrap_list(lists or [[]], name))
    counts = _count_block_elements(builder, blocks, name, check, own_block, own_name)
    _check_element_count(own_block, own_name, counts[builder.rank], f"{name}[{builder.rank}]")
    return blocks, counts


def _count_block_elements(
    builder: CallBuilder, blocks: TensorList, name: str, check: TensorCheck, reference: Tensor, reference_name: str
) -> Counts:
    """Return the element counts of `blocks`, which must be a tensor for each rank with the dtype of `reference`."""
    if len(blocks) != builder.size:
        raise ValueError(f"{name} has {len(blocks)} tensors, but the group has {builder.size} ranks")
    return tuple([check_same_dtype(check(block, name), name, reference, reference_name).numel() for block in blocks])


def _compute_gather_counts(
    builder: CallBuilder, output: Tensor, output_name: str, input: Tensor, input_name: str
) -> Counts:
    """Check that `output` can hold an `input` from each rank, and return the receive counts."""
    check_readable(input, input_name)
    check_same_dtype(check_writable(output, output_name), output_name, input, input_name)
    _check_element_count(output, output_name, builder.size * input.numel(), f"{builder.size} times {input_name}")
    return (input.numel(),) * builder.size


def _compute_split_counts(builder: CallBuilder, tensor: Tensor, splits: Sequence[int], name: str) -> Counts:
    """Return the element count for each rank when the rows of `tensor` are divided by `splits`, or evenly if empty."""
    row_count, *row_shape = tensor.shape or (1,)
    row_counts = splits if len(splits) else None
    return builder.compute_block_counts(row_count, math.prod(row_shape), row_counts, f"{name}_split_sizes", name)


def _check_element_count(tensor: Tensor, name: str, expected_count: int, expected_name: str) -> None:
    if tensor.numel() != expected_count:
        raise ValueError(f"{name} has {tensor.numel()} elements, expected {expected_count} to match {expected_name}")
