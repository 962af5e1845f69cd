# mypy: disable-error-code="override, assignment, misc"
"""The process group that `init_process_group("shoal")` creates."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from shoal.runtime import timeouts
from shoal.torch import dispatcher
from shoal.torch.backend import DeviceBackend
from shoal.torch.integration import before_2_14, patches, private_api
from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.integration.interception import disable_dynamo, disable_dynamo_in_methods
from shoal.torch.methods import METHODS, GroupMethod
from shoal.torch.monitored_barrier import run_monitored_barrier
from shoal.torch.native.plan_caching import bind_decoder
from shoal.torch.operations.tensors import DispatchRequired
from shoal.torch.shrinking import shrink_group
from shoal.torch.slow_path import TorchSlowPath
from shoal.torch.storage_guard import StorageGuard
from shoal.torch.work import create_cpp_work

MAX_GROUP_NAME_LENGTH = 16  # in error messages, since torch may name a group with a hash of 40 digits

open_groups: list["ProcessGroup"] = []
"""The open groups, oldest first. This list keeps them alive, as torch's C++ code retains only their C++ bases."""
_active_patches = ExitStack()


@disable_dynamo_in_methods
class ProcessGroup(private_api.PrivateGroupMethods, dist.ProcessGroup):
    """A c10d process group over a communicator. It also has a method for each operation in `METHODS`.

    While the group is open, instance attributes shadow most of those methods with the decoder, a compiled
    argument parser. The decoder calls the Python method unless an earlier call had the same dtypes and options.
    The Python method uses `slow_path` to validate the arguments and to submit the call.
    """

    devices = (torch.device("cpu"),)

    def __init__(self, slow_path: TorchSlowPath, store: dist.Store) -> None:
        comm = slow_path.communicator
        backends = [DeviceBackend(slow_path, torch.device(device_type)) for device_type in ("cpu", "cuda")]
        private_api.initialize_group(self, store, comm.rank, comm.size, *backends)
        self._slow_path, self._communicator, self._store = slow_path, comm, store
        self._name = ""
        self._cpu_backend, self._gpu_backend = backends
        self._hook_keys: set[object] = set()
        self._shadowed_method_names: list[str] = []
        self._update_decoder_bindings()
        if not open_groups:
            _patch_torch()
        open_groups.append(self)

    def monitored_barrier(self, timeout: timedelta | float | None = None, wait_all_ranks: bool = False) -> None:
        run_monitored_barrier(self._communicator, timeout, wait_all_ranks)

    def start_coalescing(self, device: torch.device) -> None:
        self._slow_path.begin_batch(device)

    def end_coalescing(self, device: torch.device) -> dist.Work:
        return self._slow_path.end_batch(device)

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> "ProcessGroup | None":
        """Return a new group of the group ranks `ranks`, in that order, or None if this rank is not among them."""
        parent = self._communicator
        group_ranks = [parent.builder.check_rank(rank, "split_ranks") for rank in ranks]
        if len(set(group_ranks)) != len(group_ranks):
            raise ValueError(f"split_ranks {group_ranks} contains a rank more than once")
        if parent.rank not in group_ranks:
            return None
        name = group_name or f"{self._name}:split:{group_ranks}"
        timeout_seconds = parent.timeout if timeout is None else resolve_group_timeout(timeout)
        comm = parent.create_subgroup(group_ranks, name, name[:MAX_GROUP_NAME_LENGTH], timeout_seconds)
        store = dist.PrefixStore(f"{name}/", self._store)
        group = ProcessGroup(TorchSlowPath(comm, store), store)
        private_api.set_group_name(group, name, group_desc or "")
        return group

    def describe(self) -> str:
        """Return a description of the transports that this group uses."""
        return self._slow_path.describe()

    def getBackendName(self) -> str:
        return BACKEND_NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def get_backend(self, device: torch.device) -> Any:
        return self._cpu_backend if device.type == "cpu" else self._gpu_backend

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        self._slow_path.set_timeout(timeout)

    def shutdown(self) -> None:
        self._close(abort=False)

    def abort(self) -> None:
        self._close(abort=True)

    def register_pre_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        super().register_pre_hook(hook_id, hook)
        self._track_hook(("pre", hook_id), is_registered=True)

    def unregister_pre_hook(self, hook_id: int) -> None:
        super().unregister_pre_hook(hook_id)
        self._track_hook(("pre", hook_id), is_registered=False)

    def register_post_hook(self, hook_id: int, hook: Callable[[Any], None]) -> None:
        super().register_post_hook(hook_id, hook)
        self._track_hook(("post", hook_id), is_registered=True)

    def unregister_post_hook(self, hook_id: int) -> None:
        super().unregister_post_hook(hook_id)
        self._track_hook(("post", hook_id), is_registered=False)

    def attach_native_hook(self, attach: Callable[[], Any]) -> Any:
        """Return `attach()`, which registers hooks from C++. Their removal is undetectable, so they count forever."""
        handle = attach()
        self._track_hook("native", is_registered=True)
        return handle

    @property
    def supports_reconfigure(self) -> bool:
        return False

    def reconfigure(self, opts: Any = None) -> NoReturn:
        raise RuntimeError(
            f"the {BACKEND_NAME} backend does not support _reconfigure: use torch.distributed.shrink_group to continue "
            "without failed ranks, or shoal.resilient with `shoal run --respawn` to replace them"
        )

    get_reconfigure_handle = reconfigure

    def _track_hook(self, key: object, is_registered: bool) -> None:
        if is_registered:
            self._hook_keys.add(key)
        else:
            self._hook_keys.discard(key)
        self._update_decoder_bindings()

    def _update_decoder_bindings(self) -> None:
        """Shadow this group's methods with the compiled decoder, unless the group has hooks or is closed.

        Hooks run in torch's dispatcher, which the decoder bypasses. Each binding also forms a reference cycle with
        this group, which would delay the release of a closed group's store.
        """
        while self._shadowed_method_names:
            delattr(self, self._shadowed_method_names.pop())
        if self._hook_keys or self._communicator.is_closed:
            return
        create_work = self._slow_path.create_work
        for method in METHODS:
            if method.argument_layout and self._slow_path.can_use_decoder(method):
                for name in method.names:
                    decoder = bind_decoder(self._communicator, method.argument_layout, getattr(self, name), create_work)
                    setattr(self, name, decoder)
                    self._shadowed_method_names.append(name)

    def _close(self, abort: bool) -> None:
        try:
            self._slow_path.close(abort)
        finally:
            self._update_decoder_bindings()
            if self in open_groups:
                open_groups.remove(self)
            if not open_groups:
                _active_patches.close()


def resolve_group_timeout(timeout: timedelta | None) -> float:
    """Return a new group's timeout in seconds. If `timeout` is torch's default, shoal's default replaces it."""
    return timeouts.resolve_timeout(None if timeout == dist.default_pg_timeout else timeout)


def _create_method(method: GroupMethod) -> Callable[..., dist.Work | None]:
    """Implement `method` for `ProcessGroup`, using torch's dispatcher only for tracing, hooks and tensor subclasses."""

    def call_method(self: ProcessGroup, *args: Any, **kwargs: Any) -> dist.Work | None:
        if kwargs or not args or type(args[-1]) is not method.signature.options_type:
            args = self._slow_path.normalize_arguments(method, args, kwargs)
        if not private_api.is_traced():
            with suppress(DispatchRequired):
                if not self._hook_keys:
                    return self._slow_path.execute_call(method, args)
                self._slow_path.check_arguments(method, args)  # The dispatcher would silently skip a meta tensor.
        return dispatcher.call_operator(self, self._slow_path, method, args)

    return disable_dynamo(call_method)


for _method in METHODS:
    for _name in _method.names:
        setattr(ProcessGroup, _name, _create_method(_method))


def _patch_torch() -> None:
    """Apply the patches that stay in effect until the last group closes."""
    guard = StorageGuard(lambda: [group._communicator for group in open_groups])
    apply_patch = _active_patches.enter_context
    apply_patch(patches.keep_join_work_alive(create_cpp_work))
    apply_patch(patches.replace_fp16_hook(ProcessGroup))
    apply_patch(patches.intercept_shrink_group(ProcessGroup, shrink_group))
    apply_patch(patches.report_native_hooks(ProcessGroup))
    apply_patch(patches.guard_storages(guard.share_storage, guard.resize_storage, guard.clone_lazily))
    if before_2_14.IS_REQUIRED:

        def execute_call(group: ProcessGroup, method: GroupMethod, args: tuple[Any, ...]) -> dist.Work:
            return create_cpp_work(dispatcher.execute_dispatched_call(group._slow_path, method, args))

        apply_patch(before_2_14.patch_torch(ProcessGroup, METHODS, execute_call, dispatcher.get_dispatched_options))
