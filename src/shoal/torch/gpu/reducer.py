"""Reducing the ranks' inputs on one GPU, with a Triton kernel whose result is bitwise equal to the CPU's."""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from shoal.core.call import Call, CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.health.failures import summarize_exception
from shoal.health.monitor import log
from shoal.torch.operations.tensors import convert_dtype

BLOCK_LENGTH = 1024  # the columns that one program instance of the kernel reduces
ALIGNMENT = 16  # Triton vectorizes loads if the addresses, the row stride and the column count are multiples of this

_BOOL_OPS = {"sum": "max", "prod": "min"}
_STORAGE_DTYPES = {torch.bool: torch.uint8, torch.float16: torch.int16, torch.bfloat16: torch.int16}


class Reducer:
    """The reductions of one group. `hosts` lists the group ranks on each host, which determines the operand order."""

    def __init__(self, device: torch.device, hosts: Sequence[Sequence[int]]) -> None:
        from shoal.torch.gpu.reduction_kernel import reduce_rows  # only GPU builds of torch come with Triton

        self._kernel: Any = reduce_rows
        host_ends = [end for ranks, end in zip(hosts, accumulate(map(len, hosts)), strict=True) for _ in ranks]
        self._rank_order = torch.tensor([rank for ranks in hosts for rank in ranks], device=device)
        self._host_ends = torch.tensor(host_ends, device=device)

    @staticmethod
    def supports_call(call: Call) -> bool:
        """Return whether the kernel supports the dtype and op of `call`: all but float8 and complex products."""
        return not (call.dtype.name.startswith("float8") or (call.dtype.family == "complex" and call.op == "prod"))

    def reduce_rows(self, call: Call, rows: Tensor, target: Tensor) -> None:
        """Enqueue the reduction into `target` of the first `len(target)` columns of `rows`, with a row per rank."""
        if not target.numel():
            return
        storage_dtype, constants = get_kernel_variant(target.dtype, call.op)
        if storage_dtype != target.dtype:
            rows, target = rows.view(storage_dtype), target.view(storage_dtype)
        count = target.numel()
        launch = self._kernel[(math.ceil(count / BLOCK_LENGTH),)]
        launch(rows, target, self._rank_order, self._host_ends, rows.stride(0), count, rows.shape[0], **constants)


@cache
def get_kernel_variant(dtype: torch.dtype, op: str) -> tuple[torch.dtype, dict[str, Any]]:
    """Return the dtype of the kernel's pointers and its compile-time arguments, for reducing `dtype` with `op`."""
    real_dtype = dtype.to_real()  # A complex sum adds real and imaginary parts as real numbers.
    kernel_op = _BOOL_OPS.get(op, op) if dtype == torch.bool else op
    constants = {"OP": kernel_op, "DTYPE": convert_dtype(real_dtype).name, "BLOCK": BLOCK_LENGTH}
    return _STORAGE_DTYPES.get(real_dtype, real_dtype), constants


@cache
def can_run_triton(device: torch.device) -> bool:
    """Return whether the kernel runs on `device`, which must be current. It fails without a C compiler, for example."""
    try:
        rows = torch.empty(2, ALIGNMENT, dtype=torch.float32, device=device)
        call = CallBuilder(rank=0, size=2).all_reduce(NUMERIC_DTYPES["float32"], ALIGNMENT, "sum")
        Reducer(device, hosts=[[0, 1]]).reduce_rows(call, rows, rows[0])
    except Exception as error:
        log.info("Triton cannot run, so rank-order reductions go through host memory: %s", summarize_exception(error))
        return False
    return True
