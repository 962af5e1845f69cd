"""Creation of the process groups that torch requests."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch.distributed as dist

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error
from shoal.runtime.bootstrap import arrival, launchers, torch_store
from shoal.runtime.bootstrap.join import join_subset
from shoal.runtime.bootstrap.master_store import TcpRendezvous
from shoal.runtime.stores import StaleStoreError
from shoal.torch.integration import private_api
from shoal.torch.integration.interception import disable_dynamo, replace_attribute
from shoal.torch.mixed import MixedGroup, MixedSlowPath
from shoal.torch.process_group import MAX_GROUP_NAME_LENGTH, ProcessGroup, open_groups, resolve_group_timeout
from shoal.torch.slow_path import TorchSlowPath

SERVER_LINGER_SECONDS = 0.5
"""How long rank 0 serves the store after a failed initialization, so that its peers can read the failure."""

_pending_world: list[Communicator] = []
"""The communicator that `initialize_from_launcher` has joined, until `create_group` takes it."""


def initialize_from_launcher(init_process_group: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Join the launcher's job, then call `init_process_group` with the job's store and rank."""
    launch = launchers.detect_launch()
    rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)  # -1 is torch's unset value
    is_renumbered = rank not in (-1, launch.rank) or size not in (-1, launch.size)
    if dist.is_initialized() or launch.launcher == "none" or is_renumbered:
        return init_process_group(**arguments)
    world, store = torch_store.join_with_store(resolve_group_timeout(arguments.get("timeout")))
    _pending_world.append(world)
    try:
        overrides = {"init_method": None, "store": store, "rank": world.rank, "world_size": world.size}
        return init_process_group(**arguments | overrides)
    finally:
        if _pending_world:
            _pending_world.pop().close()


def initialize_with_rendezvous(init_process_group: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Call `init_process_group`, replacing the waits of torch's rendezvous with waits whose errors name a missing rank.

    A rank may connect to the store of the previous group, which rank 0 has yet to destroy. That rank then retries.
    """
    if dist.is_initialized():  # torch rejects the call
        return init_process_group(**arguments)
    timeout_seconds = resolve_group_timeout(arguments.get("timeout"))
    torch_rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    rendezvous = TcpRendezvous(torch_rendezvous._create_c10d_store, timeout_seconds)
    with replace_attribute(torch_rendezvous, "_create_c10d_store", rendezvous.create_store), ExitStack() as stack:
        if arguments.get("init_method") in (None, "env://"):
            rank, size = arguments.get("rank", -1), arguments.get("world_size", -1)
            stack.enter_context(arrival.wait_for_arrivals(rank, size, timeout_seconds))
        try:
            return _try_initialization(init_process_group, arguments, rendezvous)
        except Error as error:
            if not (rendezvous.is_client and isinstance(error.__cause__, StaleStoreError)):
                raise
        return _try_initialization(init_process_group, arguments, rendezvous)


def _try_initialization(
    init_process_group: Callable[..., None], arguments: dict[str, Any], rendezvous: TcpRendezvous
) -> None:
    try:
        init_process_group(**arguments)
    except Error:
        if rendezvous.is_server:  # the exception's traceback keeps the server open
            time.sleep(SERVER_LINGER_SECONDS)
        raise
    finally:
        if not dist.is_initialized():  # a failed call increments torch's group count, which a retry's keys include
            private_api.reset_world()


@disable_dynamo
def create_group(options: Any, backend_options: Any) -> ProcessGroup:
    """Create a group. If shoal replaces only some backends, `backend_options` is a group of the other backends."""
    global_ranks = list(options.global_ranks_in_group)  # empty for the world
    world = dist.group.WORLD
    timeout_seconds = resolve_group_timeout(options.timeout)
    group_name = str(options.group_id)[:MAX_GROUP_NAME_LENGTH] if global_ranks else "world"
    if global_ranks and isinstance(world, ProcessGroup):
        comm = world._communicator.create_subgroup(global_ranks, str(options.group_id), group_name, timeout_seconds)
    elif _pending_world:
        comm = _pending_world.pop()
    else:
        ranks = global_ranks or range(options.group_size)
        comm = join_subset(options.store, options.group_rank, ranks, group_name, timeout_seconds)
    if isinstance(backend_options, dist.ProcessGroup):
        return MixedGroup(MixedSlowPath(comm, options.store, backend_options), options.store)
    return ProcessGroup(TorchSlowPath(comm, options.store), options.store)


def abort_all_groups() -> None:
    """Abort every group, including any that torch has not finished registering."""
    private_api.reset_world()
    for group in list(open_groups):
        group.abort()


def get_default_communicator() -> Communicator:
    """Return the communicator of the oldest shoal group, which is torch's default group if that uses shoal."""
    if not open_groups:
        raise RuntimeError('there is no shoal group yet: call init_process_group("shoal") first')
    return open_groups[0]._communicator
