"""The patches that shoal applies to torch. Patches for torch 2.11 to 2.13 are in `before_2_14.py`.

Some patches are applied during `import torch`, so this module imports only the submodules that torch has initialized
by then. The context managers are in effect while a shoal group is open.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.distributed import distributed_c10d

from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.integration.interception import (
    Function,
    disable_dynamo,
    intercept_function,
    intercept_method,
    intercept_operator,
    replace_attribute,
)

c10d: Any = distributed_c10d


def replace_backends(libraries: dict[str, str]) -> None:
    """Use shoal for each backend in `libraries`, which maps a name such as "nccl" to the display name "NCCL".

    A group still reports the backend name that the program requested.
    """
    original_function = c10d._new_process_group_helper
    has_logged = False

    @functools.wraps(original_function)
    def create_group(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_logged
        arguments = inspect.signature(original_function).bind(*args, **kwargs).arguments
        config = c10d.BackendConfig(arguments["backend"])
        backends = config.get_device_backend_map()
        replaced_libraries = {libraries[backend] for backend in backends.values() if backend in libraries}
        if not replaced_libraries:
            return original_function(**arguments)
        if not has_logged and (c10d.get_rank() if c10d.is_initialized() else arguments["group_rank"]) == 0:
            print(f"shoal: standing in for {' and '.join(sorted(replaced_libraries))}", file=sys.stderr)
        has_logged = True
        overrides: dict[str, Any] = {"backend": BACKEND_NAME, "device_id": None}
        if other_backends := [f"{device}:{name}" for device, name in backends.items() if name not in libraries]:
            # torch adds no other backend to a group that is written in Python, so those get a separate group.
            other_group, store = original_function(**arguments | {"backend": ",".join(other_backends)})
            if c10d._world.pg_names.get(other_group) != arguments["group_name"]:  # not a member, or a duplicate tag
                return other_group, store
            _unregister_group(other_group)
            overrides["backend_options"] = other_group
        group, store = original_function(**arguments | overrides)
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = arguments["backend"], store
            c10d._world.pg_backend_config[group] = str(config)
        return group, store

    c10d._new_process_group_helper = create_group


def _unregister_group(group: Any) -> None:
    """Remove the new `group` from torch's tables without shutting it down."""
    world = c10d._world
    c10d._unregister_process_group(world.pg_names.pop(group))
    for table in (world.pg_map, world.pg_backend_config, world.pg_to_tag):
        del table[group]
    for tagged_groups in world.tags_to_pg.values():
        if group in tagged_groups:
            tagged_groups.remove(group)


def intercept_initialization(initialize: Function, is_applicable: Callable[[dict[str, Any]], bool]) -> None:
    """Route `init_process_group` with no `store` to `initialize(original_function, arguments)` if `is_applicable`."""
    original_function = c10d.init_process_group

    @functools.wraps(original_function)
    @disable_dynamo
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        try:
            arguments = inspect.signature(original_function).bind(*args, **kwargs).arguments
        except TypeError:  # the call below raises Python's own message, which has the function's name
            arguments = None
        if arguments is None or arguments.get("store") is not None or not is_applicable(arguments):
            return original_function(*args, **kwargs)
        return initialize(original_function, arguments)

    # `init_device_mesh` creates the default group if there is none, through its own reference to the function.
    for module in (c10d, torch.distributed, sys.modules["torch.distributed.device_mesh"]):
        vars(module)["init_process_group"] = init_process_group


def serve_store_on_loopback() -> None:
    """Make the store that `init_process_group` creates listen only on loopback, if all ranks are local."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    original_function = rendezvous._create_c10d_store

    @functools.wraps(original_function)
    def create_store(hostname: str, port: int, rank: int, world_size: int, timeout: Any, use_libuv: bool = True) -> Any:
        from shoal.runtime.bootstrap.loopback import restrict_server

        with ExitStack() as restriction:
            if rank == 0 and not rendezvous._torchelastic_use_agent_store():
                restriction.enter_context(restrict_server(hostname, port, world_size, use_libuv=use_libuv))
            return original_function(hostname, port, rank, world_size, timeout, use_libuv)

    rendezvous._create_c10d_store = create_store


@contextmanager
def report_native_hooks(group_type: type[Any]) -> Iterator[None]:
    """Call `group.attach_native_hook(attach)` where torch would attach a C++ hook to a group of `group_type`."""

    def wrap_attach(original_function: Function) -> Any:
        def attach(pg: Any, *args: Any, **kwargs: Any) -> Any:
            attach_hook = functools.partial(original_function, pg, *args, **kwargs)
            return pg.attach_native_hook(attach_hook) if isinstance(pg, group_type) else attach_hook()

        return staticmethod(attach)

    with ExitStack() as replacements:
        for name in "NanCheckHook", "FlightRecorderHook":
            if hook_type := getattr(torch._C._distributed_c10d, name, None):
                replacements.enter_context(replace_attribute(hook_type, "attach", wrap_attach(hook_type.attach)))
        yield


@contextmanager
def guard_storages(share: Function, resize: Function, clone_lazily: Function) -> Iterator[None]:
    """Intercept the operations that reallocate a storage.

    `share(storage, operation)` and `resize(tensor_or_storage, operation)` must return `operation()`, the original call.
    `clone_lazily(original_operator, tensor)` replaces the operator for copy-on-write clones.
    """
    with ExitStack() as replacements:
        for owner, name, guard in (
            (torch.UntypedStorage, "_share_fd_cpu_", share),
            (torch.UntypedStorage, "_share_filename_cpu_", share),
            (torch.UntypedStorage, "resize_", resize),
            (torch.Tensor, "resize_", resize),
            (torch.Tensor, "resize_as_", resize),
        ):
            replacements.enter_context(intercept_method(owner, name, guard))
        replacements.enter_context(intercept_operator(torch.ops.aten._lazy_clone.default, clone_lazily))
        yield


def keep_join_work_alive(create_cpp_work: Function) -> AbstractContextManager[None]:
    """Make DDP's Join store `create_cpp_work(work)`, which retains `work`. Join would hang if `work` were freed."""
    original_function = torch.distributed.Reducer._set_forward_pass_work_handle

    def set_handle(reducer: Any, work: Any, *args: Any) -> None:
        original_function(reducer, create_cpp_work(work), *args)

    return replace_attribute(torch.distributed.Reducer, "_set_forward_pass_work_handle", set_handle)


def replace_fp16_hook(group_type: type[Any]) -> AbstractContextManager[None]:
    """Give groups of `group_type` DDP's Python float16 hook, since the built-in one requires a future from C++."""
    ddp_type = torch.nn.parallel.DistributedDataParallel
    original_function = ddp_type._register_builtin_comm_hook

    def register_hook(model: Any, comm_hook_type: Any) -> None:
        is_fp16_hook = comm_hook_type == torch.distributed.BuiltinCommHookType.FP16_COMPRESS
        if not (is_fp16_hook and isinstance(model.process_group, group_type)):
            return original_function(model, comm_hook_type)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        return model.register_comm_hook(model.process_group, fp16_compress_hook)

    return replace_attribute(ddp_type, "_register_builtin_comm_hook", register_hook)


def intercept_shrink_group(group_type: type[Any], shrink: Function) -> AbstractContextManager[None]:
    """Make `shrink_group` call `shrink(group, ranks_to_exclude, shrink_flags)` for groups of exactly `group_type`."""

    def shrink_group(
        original: Function, ranks_to_exclude: Any, group: Any = None, shrink_flags: Any = 0, pg_options: Any = None
    ) -> Any:
        if type(target_group := group or c10d.GroupMember.WORLD) is group_type:
            return shrink(target_group, ranks_to_exclude, shrink_flags)
        return original(ranks_to_exclude, group, shrink_flags, pg_options)

    return intercept_function(inspect.unwrap(c10d.shrink_group), shrink_group)


def call_before_profiler_stops(callback: Callable[[], None]) -> None:
    """Run `callback` once, immediately before the active profiler stops."""
    profiler: Any = torch.autograd.profiler
    original_function = profiler._disable_profiler

    def disable_profiler() -> Any:
        profiler._disable_profiler = original_function
        callback()
        return original_function()

    profiler._disable_profiler = disable_profiler
