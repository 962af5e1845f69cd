"""The entry point that `import torch` runs. It must be fast, must never raise, and must not affect other backends."""

import os
import sys
import warnings
from typing import Any

from shoal.core import environment
from shoal.core.platform_support import check_platform
from shoal.torch.integration.backend_name import BACKEND_NAME

# A variable of each launcher that does not set RANK. Importing `runtime.bootstrap.launchers` would slow `import torch`.
_LAUNCHER_VARIABLES = (
    *("OMPI_COMM_WORLD_RANK", "MV2_COMM_WORLD_RANK", "FLUX_TASK_RANK", "SLURM_STEP_NUM_TASKS"),
    *("PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE"),
)


def register() -> None:
    """Register the backend with torch, and apply the patches that the launcher's environment variables request."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or BACKEND_NAME in c10d.Backend.backend_list:
        return
    try:
        from shoal.runtime.launcher_log import is_cluster_job
        from shoal.torch.integration import before_2_14, patches

        # A group accepts GPU tensors too. If "cuda" were listed, torch would copy CPU data there to communicate it.
        c10d.Backend.register_backend(BACKEND_NAME, _create_group, extended_api=True, devices=["cpu"])
        if before_2_14.IS_REQUIRED:
            before_2_14.unlist_plugin()
        if replaced_backends := _get_replaced_backends():
            patches.replace_backends(replaced_backends)
        if "nccl" in replaced_backends:
            from shoal.torch.gpu.local_rank import install_exception_hook

            install_exception_hook()
        if "SHOAL_JOB" in os.environ:  # set by `shoal run`, as is SHOAL_STORE, the descriptor of its store
            patches.serve_store_on_loopback()
        patches.intercept_initialization(_initialize_with_rendezvous, _selects_shoal)
        if "RANK" not in os.environ and any(name in os.environ for name in _LAUNCHER_VARIABLES):
            patches.intercept_initialization(_initialize_from_launcher, _is_rank_unknown_to_torch)
        elif environment.get_count("SHOAL_RESPAWN") or is_cluster_job():
            patches.intercept_initialization(_initialize_from_launcher, _needs_restartable_rendezvous)
    except Exception as error:
        warnings.warn(f"shoal could not register with this version of torch: {error!r}", stacklevel=1)


def _get_replaced_backends() -> dict[str, str]:
    """Return a dict from the name of each torch backend that shoal replaces to the name of the backend's library."""
    libraries = {}
    if environment.get_flag("SHOAL_REPLACE_GLOO", default=False):
        libraries["gloo"] = "Gloo"
    if environment.get_flag("SHOAL_REPLACE_NCCL", default=False):
        libraries |= dict.fromkeys(("nccl", "nccl2", "nccl-legacy", "nccl-lazy"), "NCCL")
    return libraries


def _selects_shoal(arguments: dict[str, Any]) -> bool:
    """Return whether the `arguments` of `init_process_group` select shoal, or a backend that it replaces."""
    replaced_names = _get_replaced_backends()
    if not (backend := arguments.get("backend")):  # torch selects Gloo or NCCL
        return bool(replaced_names)
    names = {entry.rpartition(":")[2] for entry in str(backend).lower().split(",")}  # as in "cpu:gloo,cuda:nccl"
    return not names.isdisjoint({BACKEND_NAME, *replaced_names})


def _is_rank_unknown_to_torch(arguments: dict[str, Any]) -> bool:
    """Return whether the `arguments` of `init_process_group` select shoal, and give torch no way to find the rank."""
    has_rank = arguments.get("rank", -1) != -1 or "RANK" in os.environ
    return _selects_shoal(arguments) and arguments.get("init_method") in (None, "env://") and not has_rank


def _needs_restartable_rendezvous(arguments: dict[str, Any]) -> bool:
    """Return whether to bypass torch's rendezvous, which may block on a dead rank 0 or connect to a stale store."""
    can_use_launcher = "SHOAL_STORE" in os.environ or arguments.get("init_method") in (None, "env://")
    return _selects_shoal(arguments) and can_use_launcher


def _create_group(options: Any, backend_options: Any) -> Any:
    check_platform()
    from shoal.torch.groups import create_group

    return create_group(options, backend_options)


def _initialize_from_launcher(init_process_group: Any, arguments: dict[str, Any]) -> None:
    from shoal.torch.groups import initialize_from_launcher

    initialize_from_launcher(init_process_group, arguments)


def _initialize_with_rendezvous(init_process_group: Any, arguments: dict[str, Any]) -> None:
    check_platform()
    from shoal.torch.groups import initialize_with_rendezvous

    initialize_with_rendezvous(init_process_group, arguments)
