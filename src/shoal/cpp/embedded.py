"""The Python functions that `<shoal/shoal.hpp>` calls by name."""

from datetime import timedelta

import torch.distributed as dist

from shoal.runtime.bootstrap import launchers
from shoal.torch.integration.backend_name import BACKEND_NAME
from shoal.torch.plugin import register


def init_world(timeout: timedelta) -> dist.ProcessGroup | None:
    if not dist.is_initialized():
        register()  # `import torch` does not register shoal's backend under TORCH_DEVICE_BACKEND_AUTOLOAD=0
        if launchers.detect_launch().size > 1:
            dist.init_process_group(BACKEND_NAME, timeout=timeout)
        else:
            dist.init_process_group(BACKEND_NAME, timeout=timeout, store=dist.HashStore(), rank=0, world_size=1)
    return dist.group.WORLD


def new_group(ranks: list[int], timeout: timedelta) -> dist.ProcessGroup | None:
    if not dist.is_initialized():
        raise RuntimeError("cannot create a group before the job is initialized: call shoal::init() first")
    group = dist.new_group(ranks, timeout)
    return group if isinstance(group, dist.ProcessGroup) else None  # torch returns an integer to a non-member


def destroy_group(group: dist.ProcessGroup) -> None:
    """Close `group` and remove it from torch's registry, so that `init_world` can create a new world."""
    try:
        dist.get_process_group_ranks(group)
    except (KeyError, ValueError):  # `group` was already destroyed, perhaps together with the world
        return
    dist.destroy_process_group(group)
