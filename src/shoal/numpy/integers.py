"""Sums and products of integer scalars. A Python `int` cannot overflow, so its result must not wrap as an int64 does.

A sum adds the high and the low 32 bits of the operands separately, as two int64 limbs that cannot overflow. For a
product, every rank receives all operands. An `np.int64` uses the same calls, so that ranks may mix the two types, but
its result wraps as usual.
"""

import math
from typing import Any

import numpy as np

from shoal.core.call import CallBuilder, Steps
from shoal.core.dtypes import INT64, OVERFLOWING_OPS
from shoal.kernels import native
from shoal.numpy import operations
from shoal.numpy.arrays import check_int64_range
from shoal.numpy.operations import ArrayCall

_REDUCTIONS = (operations.all_reduce, operations.reduce, operations.scan)
_join_python_limbs = native.get_function("join_python_limbs")
_join_numpy_limbs = native.get_function("join_numpy_limbs")


def is_exact_reduction(operation: Any, x: Any, settings: tuple[Any, ...]) -> bool:
    """Return whether the collective `operation` is a sum or a product of an integer `x`. `settings[0]` is its op."""
    if operation not in _REDUCTIONS or not isinstance(x, int | np.int64 | np.longlong) or isinstance(x, bool):
        return False
    return isinstance(settings[0], str) and settings[0] in OVERFLOWING_OPS


def build_reduction(
    builder: CallBuilder, operation: Any, x: Any, out: Any, settings: tuple[Any, ...]
) -> ArrayCall | Steps[Any]:
    """Validate the arguments, and return an `ArrayCall` for a sum with no `out`, or else a generator of collectives.

    `out` is `x` if the user has omitted `out`. `settings` are the op, and for `reduce` the root.
    """
    check_int64_range(x, "x")
    op, *root_setting = settings
    limbs = np.array(divmod(int(x), 2**32), np.int64)
    counts = out_counts = None
    limb_sum = operation(builder, limbs, limbs, counts, out_counts, "sum", *root_setting)
    call = limb_sum.call._replace(detail="an integer scalar")
    if op == "sum" and out is x:
        finish_hook = _join_python_limbs if isinstance(x, int) else _join_numpy_limbs
        return limb_sum._replace(call=call, finish_hook=finish_hook, is_integer_sum=True)
    has_result = limb_sum.out is not None
    target = operations.resolve_output(out, shape=(), dtype=limbs.dtype) if has_result and out is not x else None

    def run_steps() -> Steps[Any]:
        if op == "sum":
            yield call, limbs, limbs
            result = (int(limbs[0]) << 32) + int(limbs[1])
        else:
            operands = np.empty(builder.size, np.int64)
            detail = f"{call.kind} of an integer scalar by prod" + ("" if call.root is None else f" to {call.root}")
            all_gather = builder.all_gather(INT64, 1, (1,) * builder.size)._replace(detail=detail)
            yield all_gather, np.array(x, np.int64), operands
            result = math.prod(operands.tolist()[: builder.rank + 1 if call.kind == "scan" else builder.size])
        if not has_result:
            return out
        if target is None and isinstance(x, int):
            return result
        wrapped_result = np.int64((result + 2**63) % 2**64 - 2**63)
        if target is None:
            return wrapped_result
        target[...] = wrapped_result
        return out

    return run_steps()
