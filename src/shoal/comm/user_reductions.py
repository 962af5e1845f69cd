"""Reductions whose op is a Python function of two arrays, which is applied in strict rank order, even across hosts.

Each rank receives one partition of every rank's input, reduces it, and sends the result to the ranks that need it. Only
one rank reduces each element, so all ranks get identical bits. A rank needs about twice the memory of its input.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from shoal.core.call import Call, CallBuilder, Steps

ReductionFunction = Callable[[np.ndarray, np.ndarray], Any]


def make_reduction_steps(
    builder: CallBuilder,
    call: Call,
    function: ReductionFunction,
    x: np.ndarray,
    out: np.ndarray | None,
    is_exclusive: bool = False,
    max_unpartitioned_bytes: int = 0,
) -> Steps[None]:
    """Yield the collectives that run `call` (all_reduce, reduce, scan or reduce_scatter) with `function` as its op.

    `x` is the input. `out` is None on a rank with no output. If `is_exclusive`, a scan omits each rank's own input, and
    rank 0 has no output. Up to `max_unpartitioned_bytes`, one rank reduces every element, except in a reduce_scatter.
    """
    size, rank, dtype = builder.size, builder.rank, call.dtype
    root_detail = None if call.root is None else f"to {call.root}"
    detail = ", ".join(filter(None, (f"{call.kind} by {get_function_name(function)}", root_detail, call.detail)))
    if call.has_per_rank_input:  # a reduce_scatter
        partition_lengths = call.send_counts
    elif x.nbytes <= max_unpartitioned_bytes:
        partition_lengths = tuple([x.size if peer == (call.root or 0) else 0 for peer in range(size)])
    else:
        partition_lengths = tuple([x.size // size + (peer < x.size % size) for peer in range(size)])
    local_length = partition_lengths[rank]
    local_counts = (local_length,) * size
    inputs = np.empty((size, local_length), x.dtype)  # row r is rank r's partition, and then the reduction up to rank r
    yield builder.all_to_all(dtype, partition_lengths, local_counts)._replace(detail=detail), x, inputs

    for peer in range(1, size if local_length else 0):
        # A scan needs every prefix later, and the function may overwrite an argument, as `np.add(a, b, out=a)` does.
        prefix = inputs[peer - 1].copy() if call.kind == "scan" else inputs[peer - 1]
        inputs[peer] = _apply_function(function, prefix, inputs[peer])

    if call.kind == "reduce_scatter":
        assert out is not None
        out[...] = inputs[-1].reshape(out.shape)
        return
    if call.kind == "all_reduce":
        result_call, results = builder.all_gather(dtype, local_length, partition_lengths), inputs[-1]
    elif call.root is not None:
        recv_counts = partition_lengths if rank == call.root else None
        result_call, results = builder.gather(dtype, local_length, recv_counts, call.root), inputs[-1]
    elif is_exclusive:  # each rank but the first receives the prefix that ends at the rank before it
        result_call = Call("all_to_all", dtype, (0, *local_counts[1:]), partition_lengths if rank else (0,) * size)
        results = inputs[:-1]
        out = out if rank else None
    else:
        result_call, results = builder.all_to_all(dtype, local_counts, partition_lengths), inputs
    yield result_call._replace(detail=detail), results, out


def get_function_name(function: ReductionFunction) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _apply_function(function: ReductionFunction, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    result = np.asarray(function(left, right))
    if result.shape != right.shape:
        raise ValueError(f"op must be elementwise, but returned shape {result.shape} for inputs of shape {right.shape}")
    if not np.can_cast(result.dtype, right.dtype, "same_kind"):
        raise TypeError(f"op must keep the dtype, but returned {result.dtype} for inputs of dtype {right.dtype}")
    if right.dtype.kind in "SU" and not np.array_equal(result.astype(right.dtype), result):
        raise ValueError(f"op returned a string that is too long for dtype {right.dtype}: use a longer dtype")
    return result
