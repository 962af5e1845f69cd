"""Validating the arguments of each call of the NumPy frontend. Each public function is named for its call.

A collective's function takes `(builder, x, out, counts, out_counts, *settings)`. `counts` gives the rows sent to each
rank, and `out_counts` the rows received from each. `settings` are the op and the root. If in place, `out` is `x`.

The validated call is cached as a plan, keyed by `settings` and the arrays' dtypes, flags and `shape[1:]`. Validation
must depend on nothing else, except lengths and counts, which the kernels of `native.array_entries` check at every call.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from shoal.comm.communicator import FinishHook
from shoal.core.call import Call, CallBuilder, Counts, MessageCall
from shoal.core.dtypes import BYTE, DType
from shoal.numpy.arrays import convert_dtype, get_native_dtype, get_readable_array, get_writable_array
from shoal.numpy.row_shapes import add_row_shape, encode_row_shape


class ArrayCall(NamedTuple):
    """A validated collective, the array that it reads, the array that it writes, and the value that it returns."""

    call: Call
    x: np.ndarray | None
    out: np.ndarray | None
    result: Any
    function: Callable[..., Any] | None = None  # the op, if that is a Python function
    finish_hook: FinishHook = None  # converts `result` to a scalar
    is_integer_sum: bool = False  # whether `x` holds the high and the low 32 bits of an integer scalar
    row_shape: bytes | None = None  # in a scatter, the encoded `x.shape[1:]`


def barrier(builder: CallBuilder, *_: None) -> ArrayCall:
    return ArrayCall(builder.barrier(), None, None, None)


def all_reduce(builder: CallBuilder, x: Any, out: Any, _counts: None, _out_counts: None, op: Any) -> ArrayCall:
    source, target = _resolve_in_place_arrays(x, out, has_output=True)
    return _build_reduction(lambda dtype, op: builder.all_reduce(dtype, source.size, op), op, source, target, out)


def scan(builder: CallBuilder, x: Any, out: Any, _counts: None, _out_counts: None, op: Any) -> ArrayCall:
    source, target = _resolve_in_place_arrays(x, out, has_output=True)
    return _build_reduction(lambda dtype, op: builder.scan(dtype, source.size, op), op, source, target, out)


def reduce(builder: CallBuilder, x: Any, out: Any, _counts: None, _out_counts: None, op: Any, root: Any) -> ArrayCall:
    source, target = _resolve_in_place_arrays(x, out, has_output=builder.check_rank(root, "root") == builder.rank)
    return _build_reduction(lambda dtype, op: builder.reduce(dtype, source.size, op, root), op, source, target, out)


def broadcast(builder: CallBuilder, x: Any, out: Any, _counts: None, _out_counts: None, root: Any) -> ArrayCall:
    is_root = builder.check_rank(root, "root") == builder.rank
    source, target = _resolve_in_place_arrays(x, out, has_output=not is_root)
    call = builder.broadcast(convert_dtype(source.dtype), source.size, root)
    return ArrayCall(add_row_shape(call, source), source if is_root else None, target, out)


def all_gather(builder: CallBuilder, x: Any, out: Any, _counts: None, out_counts: Any) -> ArrayCall:
    source = get_readable_array(x, "x")
    row_counts = _resolve_gather_counts(builder, source, out_counts)
    call = builder.all_gather(convert_dtype(source.dtype), source.size, _count_elements(row_counts, source))
    return ArrayCall(add_row_shape(call, source), source, *_prepare_output(out, source, sum(row_counts)))


def gather(builder: CallBuilder, x: Any, out: Any, _counts: None, out_counts: Any, root: Any) -> ArrayCall:
    source = get_readable_array(x, "x")
    root = builder.check_rank(root, "root")
    is_root = root == builder.rank
    row_counts = _resolve_gather_counts(builder, source, out_counts)
    recv_counts = _count_elements(row_counts, source) if is_root else None
    call = builder.gather(convert_dtype(source.dtype), source.size, recv_counts, root)
    target, result = _prepare_output(out, source, sum(row_counts)) if is_root else (None, None)
    return ArrayCall(add_row_shape(call, source), source, target, result)


def scatter(builder: CallBuilder, x: Any, out: Any, counts: Any, _out_counts: None, root: Any) -> ArrayCall:
    root = builder.check_rank(root, "root")
    is_root = root == builder.rank
    if x is None:
        if is_root or out is None:
            raise ValueError(f"scatter needs x on root={root}, and x or out on every other rank, but x is None")
        target = get_writable_array(out, "out")
        call = builder.scatter(convert_dtype(target.dtype), None, target.size, root)
        return ArrayCall(call, None, target, out)
    source = get_readable_array(x, "x")
    row_counts = _resolve_scatter_counts(builder, source, counts)
    target, result = _prepare_output(out, source, row_counts[builder.rank])
    send_counts = _count_elements(row_counts, source) if is_root else None
    call = builder.scatter(convert_dtype(source.dtype), send_counts, target.size, root)
    row_shape = encode_row_shape(source.shape[1:])
    return ArrayCall(call, source if is_root else None, target, result, row_shape=row_shape)


def reduce_scatter(builder: CallBuilder, x: Any, out: Any, counts: Any, _out_counts: None, op: Any) -> ArrayCall:
    source = get_readable_array(x, "x")
    row_counts = _resolve_scatter_counts(builder, source, counts)
    target, result = _prepare_output(out, source, row_counts[builder.rank])
    send_counts = _count_elements(row_counts, source)
    return _build_reduction(
        lambda dtype, op: builder.reduce_scatter(dtype, send_counts, target.size, op), op, source, target, result
    )


def all_to_all(builder: CallBuilder, x: Any, out: Any, counts: Any, out_counts: Any) -> ArrayCall:
    source = get_readable_array(x, "x")
    send_rows = _resolve_scatter_counts(builder, source, counts)
    if out_counts is not None:
        recv_rows = builder.check_counts(out_counts, "out_counts")
    elif counts is None:
        recv_rows = send_rows
    elif out is None:
        raise ValueError("all_to_all with counts needs out_counts too: the rows that each rank sends to this one")
    else:
        output_row_count = get_readable_array(out, "out").size // max(1, math.prod(source.shape[1:]))
        recv_rows = builder.compute_block_counts(
            output_row_count, row_length=1, counts=None, counts_name="out_counts", array_name="out"
        )
    send_counts, recv_counts = _count_elements(send_rows, source), _count_elements(recv_rows, source)
    call = builder.all_to_all(convert_dtype(source.dtype), send_counts, recv_counts)
    return ArrayCall(add_row_shape(call, source), source, *_prepare_output(out, source, sum(recv_rows)))


def send(builder: CallBuilder, x: Any, to: Any, tag: Any) -> tuple[MessageCall, np.ndarray]:
    source = get_readable_array(x, "x")
    return builder.send(convert_dtype(source.dtype), source.size, to, tag), source


def recv(builder: CallBuilder, x: Any, source: Any, tag: Any) -> tuple[MessageCall, np.ndarray]:
    target = get_writable_array(x, "x")
    return builder.recv(convert_dtype(target.dtype), target.size, source, tag), target


def resolve_output(out: Any, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return `out` as a writable array, which must have `dtype` and as many elements as `shape`."""
    target = get_writable_array(out, "out")
    if get_native_dtype(target.dtype) != get_native_dtype(dtype):
        raise TypeError(f"out has dtype {target.dtype}, but x has dtype {dtype}")
    if target.size != math.prod(shape):
        raise ValueError(f"out has shape {target.shape}, but needs {math.prod(shape)} elements, as in shape {shape}")
    return target


def _build_reduction(
    build_call: Callable[[DType, Any], Call], op: Any, source: np.ndarray, target: np.ndarray | None, result: Any
) -> ArrayCall:
    """Return the reduction `build_call(dtype, op)`. A function accepts any dtype, so it is validated as a byte sum."""
    dtype = convert_dtype(source.dtype)
    function = op if callable(op) else None
    call = build_call(dtype, op) if function is None else build_call(BYTE, "sum")._replace(dtype=dtype, op=None)
    return ArrayCall(add_row_shape(call, source), source, target, result, function)


def _resolve_in_place_arrays(x: Any, out: Any, has_output: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the input and the output array of a call whose result has the shape of `x`."""
    if not has_output:
        return get_readable_array(x, "x"), None
    if out is x:
        array = get_writable_array(x, "x")
        return array, array
    source = get_readable_array(x, "x")
    return source, resolve_output(out, source.shape, source.dtype)


def _count_elements(row_counts: Counts, source: np.ndarray) -> Counts:
    row_length = math.prod(source.shape[1:])
    return row_counts if row_length == 1 else tuple([row_count * row_length for row_count in row_counts])


def _resolve_gather_counts(builder: CallBuilder, source: np.ndarray, counts: Any) -> Counts:
    """Return the number of rows that each rank contributes."""
    local_row_count = len(source) if source.ndim else 1
    row_counts = (local_row_count,) * builder.size if counts is None else builder.check_counts(counts, "counts")
    if row_counts[builder.rank] != local_row_count:
        raise ValueError(f"counts gives this rank {row_counts[builder.rank]} rows, but x has {local_row_count}")
    return row_counts


def _resolve_scatter_counts(builder: CallBuilder, source: np.ndarray, counts: Any) -> Counts:
    """Return the number of rows of `source` that go to each rank."""
    if not source.ndim:
        raise ValueError("x has no axis to split: its shape is ()")
    return builder.compute_block_counts(len(source), row_length=1, counts=counts, counts_name="counts", array_name="x")


def _prepare_output(out: Any, source: np.ndarray, row_count: int) -> tuple[np.ndarray, Any]:
    """Return the array that receives `row_count` rows of shape `source.shape[1:]`, and the call's result."""
    shape = row_count, *source.shape[1:]
    if out is None:
        target = np.empty(shape, get_native_dtype(source.dtype))
        return target, target
    return resolve_output(out, shape, source.dtype), out
