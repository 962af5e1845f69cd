"""Translation of torch's `ReduceOp` into one of shoal's ops, with the scaling that PREMUL_SUM and integer AVG need."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.core.call import Call

_OP_TYPES: Any = dist.ReduceOp.RedOpType
PREMUL_SUM = int(_OP_TYPES.PREMUL_SUM)
_OP_NAMES = {int(_OP_TYPES.PRODUCT): "prod"} | {
    int(getattr(_OP_TYPES, name.upper())): name for name in ("sum", "avg", "min", "max", "band", "bor", "bxor")
}


class Scaling(NamedTuple):
    """The arithmetic that turns a sum into PREMUL_SUM, or if `factor` is None, into the average of integers."""

    factor: float | None = None

    def add_to_signature(self, call: Call) -> Call:
        """Return `call` with this scaling in `detail`, which ranks compare, so that an unscaled sum is a mismatch."""
        description = "averaged" if self.factor is None else f"premultiplied {call.dtype.name}"
        return call._replace(detail=f"{description} {call.detail}".strip())

    def scale_input(self, tensor: Tensor) -> Tensor:
        """Return the tensor to sum. A scaled one is at least float32, so that the result is rounded only once."""
        if self.factor is None:
            return tensor
        min_dtype = torch.complex64 if tensor.is_complex() else torch.float32
        return tensor.to(tensor.dtype if tensor.itemsize >= min_dtype.itemsize else min_dtype) * self.factor

    def scale_output(self, total: Tensor, rank_count: int) -> None:
        """For an average, divide the sum `total` by `rank_count` in place."""
        if self.factor is None:
            with torch.inference_mode():
                total.data.copy_(_divide_integers(total, rank_count))


def resolve_reduce_op(options: Any, tensor: Tensor) -> tuple[str, Scaling | None]:
    """Return the name of shoal's op for applying `options.reduceOp` to `tensor`, and any scaling."""
    op = options.reduceOp
    if name := _OP_NAMES.get(hash(op)):  # A ReduceOp hashes to its enum value, and hashing is faster than comparing.
        if name == "avg" and not (_is_inexact(tensor) or tensor.dtype is torch.bool):
            return "sum", Scaling()
        return name, None
    if hash(op) != PREMUL_SUM:
        raise ValueError(f"op {op.op} is not a reduction")
    if not _is_inexact(tensor):
        raise TypeError(f"op PREMUL_SUM is not defined for dtype {tensor.dtype}: use a float or complex tensor")
    _op_type, factor = op.__getstate__()
    return "sum", Scaling(factor.item() if isinstance(factor, Tensor) else factor)


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _divide_integers(dividend: Tensor, divisor: int) -> Tensor:
    """Divide, rounding toward zero. The result is int64, because torch cannot divide the wider unsigned types."""
    signed_dividend = dividend.to(torch.int64)
    if dividend.dtype is not torch.uint64:
        return signed_dividend.div(divisor, rounding_mode="trunc")
    # The top bit would be read as a sign, so divide half of each value, and correct the result from the remainder.
    quotient = ((signed_dividend >> 1 & torch.iinfo(torch.int64).max) // divisor) << 1
    return quotient + (signed_dividend - quotient * divisor >= divisor)
