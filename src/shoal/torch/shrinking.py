"""`torch.distributed.shrink_group` for a shoal group. torch's implementation requires a C++ backend."""

from typing import Any

import torch.distributed as dist

from shoal.runtime.membership import fault_tolerance
from shoal.torch.integration import before_2_14, private_api
from shoal.torch.integration.patches import c10d
from shoal.torch.slow_path import TorchSlowPath


def shrink_group(old_group: Any, ranks_to_exclude: list[int], flags: int) -> Any:
    """Destroy `old_group`, and return a new group of its ranks without `ranks_to_exclude` and the dead ranks."""
    c10d._validate_shrink_inputs(ranks_to_exclude, flags)
    group_info = c10d._prepare_shrink_target_group(old_group)
    excluded_group_ranks = c10d._validate_and_process_excluded_ranks(ranks_to_exclude, group_info)
    old_comm = old_group._communicator
    if flags == c10d.SHRINK_ABORT:
        fault_tolerance.revoke(old_comm)
    old_comm.flush()
    new_comm = fault_tolerance.shrink(old_comm, [old_comm.ranks[rank] for rank in excluded_group_ranks])

    is_world = group_info["is_default_group"]
    # The keys are shoal's global ranks, which differ from torch's once the world has been shrunk.
    torch_ranks = dict(zip(old_comm.ranks, c10d.get_process_group_ranks(old_group), strict=True))
    backend, old_store = c10d._world.pg_map[old_group]
    backend_config = c10d._world.pg_backend_config[old_group]
    group_name = f"shrunk-{new_comm.context:x}"
    store = dist.PrefixStore(f"{group_name}/", old_store)
    new_group = type(old_group)(TorchSlowPath(new_comm, store), store)
    if is_world:
        c10d._destroy_all_other_groups(exclude_group=old_group)
    dist.destroy_process_group(old_group)
    private_api.set_group_name(new_group, group_name)
    if is_world:  # The new group ranks become torch's global ranks.
        c10d._update_default_pg(new_group)
    group_ranks = {index if is_world else torch_ranks[rank]: index for index, rank in enumerate(new_comm.ranks)}
    register_group = before_2_14.register_group if before_2_14.IS_REQUIRED else c10d._register_pg_in_world
    register_group(new_group, backend, store, group_name, backend_config, group_ranks)
    return new_group
