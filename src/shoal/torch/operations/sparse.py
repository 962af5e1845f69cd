"""All-reduce of sparse COO tensors: an all-gather of the indexes, then a dense all-reduce over their union."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.comm import objects
from shoal.core.call import CallBuilder, Steps
from shoal.core.dtypes import check_op
from shoal.torch.operations.reduce_ops import resolve_reduce_op
from shoal.torch.operations.tensor_calls import CompositeCall
from shoal.torch.operations.tensors import check_device, convert_dtype, run_staged_call


def build_all_reduce(builder: CallBuilder, tensor: Tensor, options: Any) -> CompositeCall:
    check_device(tensor, "tensor")
    op, scaling = resolve_reduce_op(options, tensor)
    dtype = convert_dtype(tensor.dtype)
    check_op(op, dtype)
    sparse_shape, dense_shape = tensor.shape[: tensor.sparse_dim()], tensor.shape[tensor.sparse_dim() :]
    strides = _create_column_vector([math.prod(sparse_shape[axis + 1 :]) for axis in range(len(sparse_shape))])
    detail = f"sparse {dtype.name}{list(sparse_shape)} of {list(dense_shape)}, {op}"

    def run_steps() -> Steps[None]:
        local_tensor = tensor.detach().cpu().coalesce()
        flat_indexes = (local_tensor.indices() * strides).sum(0)
        indexes_by_rank = yield from objects.make_all_gather_steps(builder, flat_indexes.numpy(), detail)
        union, positions = _compute_union(indexes_by_rank, builder.rank)
        values = local_tensor.values().new_zeros(len(union), *dense_shape)
        values[positions] = local_tensor.values()
        call = builder.all_reduce(dtype, values.numel(), op)._replace(detail=detail)
        yield from run_staged_call(call, values, values, scaling)
        indexes = union[None] if len(sparse_shape) == 1 else union // strides % _create_column_vector(sparse_shape)
        result = torch.sparse_coo_tensor(
            indexes, values, tensor.shape, device=tensor.device, is_coalesced=True, check_invariants=False
        )
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            tensor.copy_(result)

    return CompositeCall("all_reduce", run_steps(), [tensor], [tensor])


def _compute_union(indexes_by_rank: Sequence[np.ndarray], rank: int) -> tuple[Tensor, Tensor]:
    """Return the sorted union of the sorted `indexes_by_rank`, and the positions in it of the indexes of `rank`."""
    all_indexes = np.concatenate(indexes_by_rank)
    order = np.argsort(all_indexes, kind="stable")  # This merges sorted runs, many times faster than `np.unique`.
    sorted_indexes = all_indexes[order]
    is_first = np.diff(sorted_indexes, prepend=-1) != 0
    positions = np.empty_like(order)
    positions[order] = np.cumsum(is_first) - 1
    start = sum(map(len, indexes_by_rank[:rank]))
    local_positions = positions[start : start + len(indexes_by_rank[rank])]
    return torch.from_numpy(sorted_indexes[is_first]), torch.from_numpy(local_positions)


def _create_column_vector(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int64, device="cpu")[:, None]
