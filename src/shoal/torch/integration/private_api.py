"""The private names of torch that shoal reads, calls or overrides.

`patches.py`, `before_2_14.py` and `shrinking.py` also use torch's private tables of groups.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _distributed_c10d, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import profiler
from torch.distributed import distributed_c10d
from torch.utils import _python_dispatch

from shoal.core.futures import run_in_thread
from shoal.torch.integration import before_2_14
from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.integration.interception import get_argument_names

c10d: Any = _distributed_c10d

_FLIGHT_RECORDER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_DUMP_TEMP_FILE")

BackendBase: Any = before_2_14.BackendBase if before_2_14.IS_REQUIRED else c10d.Backend
WorkResult: Any = c10d.WorkResult
disable_torch_dispatch: Any = torch._C._DisableTorchDispatch
"""A context manager that disables the `__torch_dispatch__` of tensor subclasses."""
is_work_registry_enabled: Callable[[], bool] = c10d._allow_inflight_collective_as_graph_input
"""Return whether compiled code may wait for the output of an eager call, which then needs `register_work`."""
register_work: Callable[[Tensor, dist.Work], None] = c10d._register_work
get_event_name: Callable[[], str] = getattr(c10d, "_get_comm_profiling_name", str)
"""Return the profiler event name that an enclosing `dist.record_comm` sets for this thread, or an empty string."""
get_storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
"""Return the address of a tensor's storage. Unlike `data_ptr`, this does not materialize a copy-on-write storage."""

# These predicates run no Python code, because shoal's compiled fast path evaluates them for every call.
is_profiling: Callable[[], Any] = partial(vars(profiler).get, "_is_profiler_enabled", False)
is_cuda_initialized: Callable[[], Any] = partial(vars(torch.cuda).get, "_initialized", False)
TRACING_CHECKS: tuple[Callable[[], Any], ...] = (
    _len_torch_dispatch_stack,
    partial(vars(_python_dispatch).get, "_is_in_torch_dispatch_mode", False),  # for `torch.export`'s pre-dispatch modes
    _are_functorch_transforms_active,
    _is_tracing,
)


class PrivateGroupMethods:
    """The private methods that torch calls on a process group."""

    @property
    def _device_types(self: Any) -> list[torch.device]:
        # By default, torch attaches its flight recorder to a new group that lists devices. Recording takes several
        # times as long as a small call, so a new group lists none unless the user has configured the recorder.
        is_new = self not in distributed_c10d._world.pg_map
        return [] if is_new and not any(map(os.environ.get, _FLIGHT_RECORDER_VARIABLES)) else list(self.devices)

    def _get_backend(self: Any, device: torch.device) -> Any:
        return self.get_backend(device)

    def _start_coalescing(self: Any, device: torch.device) -> None:
        self.start_coalescing(device)

    def _end_coalescing(self: Any, device: torch.device) -> Any:
        return self.end_coalescing(device)

    def _get_sequence_number_for_group(self: Any) -> int:
        return self._communicator.call_index

    def _has_hooks(self) -> bool:
        return False

    def _enable_collectives_timing(self) -> None:
        """Do nothing, as on Gloo."""


class PrivateBackendMethods:
    """The private methods that torch calls on the backend of one device."""

    def _set_default_timeout(self: Any, timeout: timedelta) -> None:
        self.set_timeout(timeout)

    def _get_sequence_number_for_group(self: Any) -> int:
        return self._slow_path.communicator.call_index

    def _get_backend_name(self) -> str:
        return BACKEND_NAME


class PrivateWorkMethods:
    """The private methods that torch calls on a `Work`."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


def initialize_group(group: Any, store: dist.Store, rank: int, size: int, cpu_backend: Any, gpu_backend: Any) -> None:
    """Construct the C++ base object of the Python `group`, and register its backends for the dispatcher."""
    if before_2_14.IS_REQUIRED:
        dist.ProcessGroup.__init__(group, rank, size)
        return
    dist.ProcessGroup.__init__(group, store, rank, size)
    backend_types = dist.ProcessGroup.BackendType  # A group can have only one backend of each type.
    group._register_backend(torch.device("cpu"), backend_types.CUSTOM, cpu_backend)
    group._register_backend(torch.device("cuda"), backend_types.UNDEFINED, gpu_backend)
    group._set_default_backend(backend_types.CUSTOM)


def initialize_work_without_event(work: dist.Work) -> None:
    """Construct the C++ base of `work`. Under a `record_comm` name, it would start a profiler event that never ends."""
    with dist.record_comm("") if get_event_name() else nullcontext():
        dist.Work.__init__(work)


def set_group_name(group: Any, name: str, description: str = "") -> None:
    group._set_group_name(name)
    group._set_group_desc(description)


def reset_world() -> None:
    """Abort torch's groups and reset its group counter, even after an `init_process_group` that failed."""
    if dist.is_initialized():
        distributed_c10d._abort_process_group()
    distributed_c10d._world.group_count = 0


def create_backend_options(timeout: timedelta) -> Any:
    return c10d.Backend.Options(BACKEND_NAME, timeout)


def get_device_types(group: dist.ProcessGroup) -> list[torch.device]:
    return group._device_types


def get_backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    return group._get_backend(device)


def start_coalescing(group: dist.ProcessGroup, device: torch.device) -> None:
    group._start_coalescing(device)


def end_coalescing(group: dist.ProcessGroup, device: torch.device) -> dist.Work:
    return group._end_coalescing(device)


def is_traced() -> bool:
    """Return whether a dispatch mode, a tracer or a `torch.func` transform is active on this thread."""
    return any(check() for check in TRACING_CHECKS)


def run_untraced[T](function: Callable[[], T]) -> T:
    """Return `function()`. If `is_traced()`, run it on another thread, since tracing is thread-local."""
    return run_in_thread("untraced", function).result() if is_traced() else function()


def get_tensor_impl_address(tensor: Tensor) -> int:
    return tensor._cdata


def get_storage(tensor: Tensor) -> torch.UntypedStorage | None:
    """Return the storage of `tensor`, or None for a tensor without one, such as a sparse tensor."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def clone_lazily(tensor: Tensor) -> Tensor:
    """Return a copy-on-write clone of the CPU tensor `tensor`, bypassing `patches.guard_storages`."""
    return torch.ops.aten._lazy_clone.default.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), tensor)


def set_negative_and_conjugate_bits(tensor: Tensor, is_set: bool) -> None:
    torch._C._set_neg(tensor, is_set)
    torch._C._set_conj(tensor, is_set)


def has_torch_dispatch(tensor: Tensor) -> bool:
    """Return whether an operator on `tensor` would call the `__torch_dispatch__` of its class."""
    key = torch.DispatchKey.Python
    return torch._C._dispatch_keys(tensor).has(key) and not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def wait_for_tensor(tensor: Tensor) -> None:
    """Wait for each `Work` that is registered for the storage of `tensor`, and unregister them."""
    torch.ops._c10d_functional.wait_tensor.default(tensor)


def box_reduce_op(op: dist.ReduceOp) -> Any:
    """Return the boxed form of `op` for `torch.ops.c10d`. Only C++ can box an op, so this intercepts a dummy call."""
    boxed_ops = []

    class CapturingTensor(Tensor):
        @classmethod
        def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
            boxed_ops.append(args[get_argument_names(operator).index("reduce_op")])
            return args[0], dist.Work().boxed()

    options = dist.AllreduceOptions()
    options.reduceOp = op
    run_untraced(
        lambda: dist.ProcessGroup(0, 1).allreduce([Tensor._make_wrapper_subclass(CapturingTensor, (1,))], options)
    )
    return boxed_ops[0]


def start_profiler_event(future: Any, name: str, inputs: list[Any]) -> None:
    """Start a profiler event that ends when any thread completes `future`."""
    event = torch.autograd._record_function_with_args_enter(name, *inputs)
    torch.ops.profiler._call_end_callbacks_on_jit_fut(event, future)


def get_single_tensor_method(backend: Any, kind: str) -> Callable[..., Any]:
    """Return the method `<kind>_single` of a C++ `backend`. `kind` is "all_gather" or "reduce_scatter"."""
    if before_2_14.IS_REQUIRED:
        return before_2_14.get_single_tensor_method(backend, kind)
    return getattr(backend, f"{kind}_single")


def run_coalesced(backend: Any, start_calls: Callable[[], None]) -> Any:
    """Return one `Work` for all the calls that `start_calls()` makes on a C++ `backend`."""
    backend._start_coalescing()
    try:
        start_calls()
    finally:
        work = backend._end_coalescing()
    return work
