"""Calls from a group into `torch.ops.c10d`, and from those operators back to the group.

torch's C++ groups make every call through these operators, where tracers, dispatch modes, tensor subclasses and hooks
intercept the call. A group written in Python bypasses them, so shoal calls them itself while an interceptor is active.
"""

import threading
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shoal.torch.integration import private_api
from shoal.torch.integration.interception import OPERANDS_AFTER_GROUP, get_argument_names
from shoal.torch.methods import GroupMethod
from shoal.torch.operations.reduce_ops import PREMUL_SUM
from shoal.torch.slow_path import TorchSlowPath
from shoal.torch.work import Work

_OPTION_FIELDS = {
    "async_op": "asyncOp",
    "root_rank": "rootRank",
    "root_tensor": "rootTensor",
    "device_ids": "device_ids",
}


class _DispatchState(threading.local):
    """What this thread's `call_operator` cannot pass through the operator, which drops some of the `options`.

    The operator also returns a C++ wrapper that lacks `is_completed`, so `works` holds the original `Work` objects.
    """

    options: Any = None
    works: list[Any] | None = None
    """An item for each call that the operator has forwarded to the group: its `Work`, or None until it has one."""


_dispatch_state = _DispatchState()
_boxed_ops: dict[int, Any] = {}
"""The boxed form of each `ReduceOp`, by its hash, which is its enum value. PREMUL_SUM varies, and is not cached."""


def call_operator(
    group: dist.ProcessGroup, slow_path: TorchSlowPath, method: GroupMethod, args: tuple[Any, ...]
) -> dist.Work:
    """Call `method` of `group` through its operator, with `args`: the operands, and then the options or the tag."""
    operator = getattr(torch.ops.c10d, method.operator_name).default
    names = get_argument_names(operator)
    options = args[-1]
    # The operator of a barrier takes a tensor, whose device selects the backend.
    operands = iter([torch.empty(1, dtype=torch.uint8, device="cpu")] if method.operator_name == "barrier" else args)
    operator_args = [next(operands) for _ in range(names.index("process_group"))] + [group.boxed()]
    for name in names[len(operator_args) :]:
        operator_args.append(next(operands) if name in OPERANDS_AFTER_GROUP else _convert_option(name, options))
    outer_state = _dispatch_state.options, _dispatch_state.works
    works: list[Any] = []
    _dispatch_state.options, _dispatch_state.works = options, works
    try:
        result = operator(*operator_args)
    except Exception as error:
        if not works and not private_api.is_traced():  # A pre-hook, such as the NaN check, has raised on this rank.
            slow_path.reject_call(method, args, error)
        raise
    finally:
        _dispatch_state.options, _dispatch_state.works = outer_state
    if len(works) == 1 and works[0] is not None:
        return works[0]
    return dist.Work.unbox(result[-1] if isinstance(result, tuple | list) else result)


def execute_dispatched_call(slow_path: TorchSlowPath, method: GroupMethod, args: tuple[Any, ...]) -> dist.Work:
    """Execute a call that an operator has forwarded to the group. A blocking call returns a completed `Work`."""
    works = [] if _dispatch_state.works is None else _dispatch_state.works
    index = len(works)
    works.append(None)
    with private_api.disable_torch_dispatch():
        works[index] = slow_path.execute_call(method, args) or Work(requests=(), outputs=[])
    return works[index]


def get_dispatched_options() -> Any:
    """Return the options of the `call_operator` that is running on this thread, or None."""
    return _dispatch_state.options


def _convert_option(name: str, options: Any) -> Any:
    """Return the value in `options` for the operator's parameter `name`, or None if shoal does not set it."""
    if name == "reduce_op":
        op = options.reduceOp
        if hash(op) == PREMUL_SUM:
            return private_api.box_reduce_op(op)
        if hash(op) not in _boxed_ops:
            _boxed_ops[hash(op)] = private_api.box_reduce_op(op)
        return _boxed_ops[hash(op)]
    if name == "timeout":
        return options.timeout // timedelta(milliseconds=1)
    return getattr(options, _OPTION_FIELDS[name]) if name in _OPTION_FIELDS else None
