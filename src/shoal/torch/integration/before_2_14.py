"""Support for torch 2.11 to 2.13, where Python cannot subclass `Backend`, and C++ ignores a group's Python methods.

To drop those versions, delete this module and the branches that test `IS_REQUIRED`. `import torch` loads this module.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.integration.interception import (
    OPERANDS_AFTER_GROUP,
    Function,
    get_argument_names,
    intercept_function,
    intercept_operator,
)
from shoal.torch.integration.patches import c10d

IS_REQUIRED = tuple(map(int, torch.__version__.split(".")[:2])) < (2, 14)

_SINGLE_TENSOR_METHODS = {"all_gather": "_allgather_base", "reduce_scatter": "_reduce_scatter_base"}


class _PluginTable(dict[str, Any]):
    """torch's table of backend plug-ins, in which a lookup finds shoal but iteration does not."""

    def __init__(self, plugins: dict[str, Any]) -> None:
        super().__init__(plugins)
        self._unlisted = {BACKEND_NAME.upper(): self.pop(BACKEND_NAME.upper())}

    def __contains__(self, name: object) -> bool:
        return name in self._unlisted or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]


def unlist_plugin() -> None:
    """Hide shoal from torch's plug-ins. If any is listed, a "cpu:gloo" group has no backend name, and torch warns."""
    c10d.Backend._plugins = _PluginTable(c10d.Backend._plugins)


class BackendBase:
    """Replaces `c10d.Backend` as a base class."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = lambda: rank, lambda: size


def get_single_tensor_method(backend: Any, kind: str) -> Function:
    """Return the method of a C++ `backend` that later versions call `all_gather_single` or `reduce_scatter_single`."""
    return getattr(backend, f"{kind}_single", None) or getattr(backend, _SINGLE_TENSOR_METHODS[kind])


def register_group(*args: Any) -> None:
    """Add a group to torch's tables with `_register_pg_in_world`, which has another name in torch 2.11."""
    (getattr(c10d, "_register_pg_in_world", None) or c10d._update_process_group_global_state)(*args)


@contextmanager
def patch_torch(
    group_type: Any, methods: Iterable[Any], execute_call: Function, get_options: Function
) -> Iterator[None]:
    """Make the functions and operators that accept only C++ backends accept groups of `group_type`.

    The operator of each of the `methods` calls `execute_call(group, method, args)`, which returns a `Work` for C++.
    `get_options()` returns the options of the call that this thread is running through torch's dispatcher, or None.
    """

    def run_monitored_barrier(
        torch_function: Function, group: Any = None, timeout: Any = None, wait_all_ranks: Any = False
    ) -> Any:
        if isinstance(target_group := group or c10d.GroupMember.WORLD, group_type):
            return target_group.monitored_barrier(timeout, wait_all_ranks)
        return torch_function(group, timeout, wait_all_ranks)

    def set_timeout(torch_function: Function, timeout: Any, group: Any = None) -> Any:
        if isinstance(target_group := group or c10d.GroupMember.WORLD, group_type):
            return target_group.set_timeout(timeout)
        return torch_function(timeout, group)

    def batch_isend_irecv(torch_function: Function, p2p_op_list: Any) -> Any:
        c10d._check_p2p_op_list(p2p_op_list)
        group, device = p2p_op_list[0].group, p2p_op_list[0].tensor.device
        if not isinstance(group, group_type) or not group._get_backend(device).supports_coalescing:
            return torch_function(p2p_op_list)
        with c10d._coalescing_manager(group, device, async_ops=True) as batch:
            torch_function(p2p_op_list)
        return batch.works

    with ExitStack() as stack:
        stack.enter_context(intercept_function(c10d.monitored_barrier, run_monitored_barrier))
        stack.enter_context(intercept_function(c10d._set_pg_timeout, set_timeout))
        stack.enter_context(intercept_function(c10d.batch_isend_irecv, batch_isend_irecv))
        handlers = {
            method.operator_name: partial(_call_method, execute_call, get_options, method) for method in methods
        }
        for name, handler in (handlers | {"monitored_barrier_": _call_monitored_barrier}).items():
            if overloads := getattr(torch.ops.c10d, name, None):
                stack.enter_context(_intercept_group_operator(overloads.default, group_type, handler))
        if overloads := getattr(torch.ops._c10d_functional, "batch_p2p_ops", None):
            stack.enter_context(intercept_operator(overloads.default, partial(_start_message_batch, group_type)))
        yield


def _intercept_group_operator(operator: Any, group_type: type[Any], handler: Function) -> Any:
    """Make `operator` call `handler(group, tensor_args, args_by_name)` for groups of `group_type`."""
    names = get_argument_names(operator)
    group_index = names.index("process_group")
    result_count = len(operator._schema.returns)

    def dispatch_call(torch_function: Function, *args: Any) -> Any:
        group = dist.ProcessGroup.unbox(args[group_index])
        if not isinstance(group, group_type):
            return torch_function(*args)
        work = handler(group, args[:group_index], dict(zip(names, args, strict=False)))
        if not result_count:
            return None
        return work.boxed() if result_count == 1 else (args[0], work.boxed())

    return intercept_operator(operator, dispatch_call)


def _call_method(
    execute_call: Function, get_options: Function, method: Any, group: Any, tensor_args: Any, args_by_name: Any
) -> Any:
    """Convert the arguments of the operator of `method` to those of `method`, and return `execute_call`'s result."""
    args = [] if method.operator_name == "barrier" else list(tensor_args)
    args += [args_by_name[name] for name in OPERANDS_AFTER_GROUP if name in args_by_name]
    if method.signature.is_collective:
        options = method.signature.options_type()
        options.asyncOp = args_by_name.get("async_op", True)
        options.timeout = timedelta(milliseconds=args_by_name.get("timeout", -1))
        if "root_rank" in args_by_name:
            options.rootRank = args_by_name["root_rank"]
        if "reduce_op" in args_by_name:
            options.reduceOp = _unbox_reduce_op(args_by_name["reduce_op"], get_options())
        args.append(options)
    return execute_call(group, method, tuple(args))


def _unbox_reduce_op(boxed_op: Any, original_options: Any) -> Any:
    """Convert `boxed_op`. PREMUL_SUM's factor is only in `original_options`, which is None if torch is the caller."""
    op_type: Any = dist.ReduceOp.RedOpType(boxed_op.op())
    if op_type.name != "PREMUL_SUM":
        return op_type
    op = getattr(original_options, "reduceOp", None)
    if hash(op) != int(op_type):
        raise ValueError("torch.ops.c10d does not expose the factor of op PREMUL_SUM: call torch.distributed instead")
    return op


def _call_monitored_barrier(group: Any, tensor_args: Any, args_by_name: dict[str, Any]) -> None:
    group.monitored_barrier(timedelta(milliseconds=args_by_name["timeout"]), args_by_name["wait_all_ranks"])


def _start_message_batch(group_type: type[Any], torch_function: Function, *args: Any) -> list[torch.Tensor]:
    """Implement the functional operator `batch_p2p_ops` for groups of `group_type`."""
    op_names, peers, tags, tensors, group_name = args
    group = c10d._resolve_process_group(group_name) if isinstance(group_name, str) else group_name
    if not isinstance(group, group_type):
        return torch_function(*args)
    if unknown_names := set(op_names) - {"isend", "irecv"}:
        raise ValueError(f"op_list contains {min(unknown_names)}, expected only isend and irecv")
    messages = list(zip(op_names, tensors, peers, tags, strict=True))
    if not messages:
        return []
    group.start_coalescing(tensors[0].device)
    try:
        return [getattr(torch.ops._c10d_functional, name)(*message, group_name) for name, *message in messages]
    finally:
        group.end_coalescing(tensors[0].device)
