# mypy: ignore-errors
"""The GPU's reduction kernel. Its operand order, precision and NaNs match the CPU's, so results are bitwise equal.

Triton, not mypy, checks the types. 16-bit floats are passed as int16, to make their conversions explicit: Triton's
interpreter truncates to bfloat16, and GPUs replace the payload of a NaN.
"""

import triton
import triton.language as tl

from shoal.kernels.layout import IS_X86

# The sign of the NaN that the CPU returns for an invalid operation, such as inf - inf.
IS_DEFAULT_NAN_NEGATIVE = tl.constexpr(IS_X86)


@triton.jit
def reduce_rows(
    rows,
    target,
    order,
    host_ends,
    row_stride,
    count,
    row_count,
    OP: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Reduce the first `count` columns of `rows` into `target`: each host's rows in order, then the hosts in order.

    Each row is one rank's input, and `BLOCK` is the number of columns per Triton program.
    `order` lists the row indices host by host. `host_ends[i]` is the end, in `order`, of the host of `order[i]`.
    """
    columns = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = columns < count
    index = tl.load(host_ends)
    start = index * 0  # a zero of the same type as `index`
    total = _reduce_host(rows + columns, mask, order, row_stride, start, index, OP, DTYPE)
    while index < row_count:
        end = tl.load(host_ends + index)
        total = _apply_op(total, _reduce_host(rows + columns, mask, order, row_stride, index, end, OP, DTYPE), OP)
        index = end
    if OP == "avg":
        total = _compute_mean(total, row_count)
    tl.store(target + columns, _narrow_value(total, DTYPE), mask=mask)


@triton.jit
def _reduce_host(pointers, mask, order, row_stride, start, end, OP: tl.constexpr, DTYPE: tl.constexpr):
    total = _widen_value(tl.load(pointers + tl.load(order + start) * row_stride, mask=mask), DTYPE)
    index = start + 1
    while index < end:
        total = _apply_op(
            total, _widen_value(tl.load(pointers + tl.load(order + index) * row_stride, mask=mask), DTYPE), OP
        )
        index += 1
    return total


@triton.jit
def _apply_op(left, right, OP: tl.constexpr):
    if OP == "band":
        result = left & right
    elif OP == "bor":
        result = left | right
    elif OP == "bxor":
        result = left ^ right
    elif OP == "min":
        result = tl.where((left < right) | (left != left), left, right)
    elif OP == "max":
        result = tl.where((left > right) | (left != left), left, right)
    elif OP == "prod":
        result = _propagate_nan(left * right, left, right)
    else:
        result = _propagate_nan(left + right, left, right)
    return result


@triton.jit
def _compute_mean(total, row_count):
    divisor = tl.cast(row_count, total.dtype)
    if total.dtype == tl.float32:  # noqa: SIM108
        quotient = tl.div_rn(total, divisor)  # `/` is approximate for float32
    else:
        quotient = total / divisor
    return _propagate_nan(quotient, total, total)


@triton.jit
def _propagate_nan(result, left, right):
    """Replace each NaN in `result` with the CPU's: the first NaN operand, made quiet, or else the default NaN."""
    if result.dtype == tl.float32:
        result = _replace_nan(result, left, right, tl.int32, 0x7FC00000, -0x400000)
    elif result.dtype == tl.float64:
        result = _replace_nan(result, left, right, tl.int64, 0x7FF8000000000000, -0x8000000000000)
    return result


@triton.jit
def _replace_nan(
    result, left, right, INT_TYPE: tl.constexpr, QUIET_NAN: tl.constexpr, NEGATIVE_QUIET_NAN: tl.constexpr
):
    default_nan: tl.constexpr = NEGATIVE_QUIET_NAN if IS_DEFAULT_NAN_NEGATIVE else QUIET_NAN
    nan = tl.where(right != right, right.to(INT_TYPE, bitcast=True), default_nan)
    nan = tl.where(left != left, left.to(INT_TYPE, bitcast=True), nan) | QUIET_NAN
    return tl.where(result != result, nan, result.to(INT_TYPE, bitcast=True)).to(result.dtype, bitcast=True)


@triton.jit
def _widen_value(stored, DTYPE: tl.constexpr):
    """Convert `stored` to the accumulator's type: float32 for 16-bit floats, and 0 or 1 for bool."""
    if DTYPE == "bool":
        value = (stored != 0).to(tl.uint8)
    elif DTYPE == "bfloat16":
        value = (stored.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        value = stored.to(tl.float16, bitcast=True).to(tl.float32)
        nan = stored.to(tl.int32) << 13 | 0x7FC00000
        value = tl.where(value != value, nan, value.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        value = stored
    return value


@triton.jit
def _narrow_value(value, DTYPE: tl.constexpr):
    """If `DTYPE` is a 16-bit float, round `value` to nearest even and return its bits. Otherwise return `value`."""
    if DTYPE == "bfloat16":
        bits = value.to(tl.uint32, bitcast=True)
        rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        stored = tl.where(value != value, bits >> 16 & 0x8000 | 0x7FC0, rounded).to(tl.int16)
    elif DTYPE == "float16":
        bits = value.to(tl.uint32, bitcast=True)
        nan = (bits >> 16 & 0x8000 | bits >> 13 & 0x3FF | 0x7E00).to(tl.int16)
        stored = tl.where(value != value, nan, value.to(tl.float16).to(tl.int16, bitcast=True))
    else:
        stored = value
    return stored
