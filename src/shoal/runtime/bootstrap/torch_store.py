"""Creating a torch store after the ranks have joined: under mpirun, srun, or `shoal run --hosts` or `--respawn`."""

import socket
from datetime import timedelta
from typing import Any

from shoal.comm.communicator import Communicator
from shoal.core.call import RENDEZVOUS_DETAIL
from shoal.runtime.bootstrap.join import join_job
from shoal.runtime.bootstrap.loopback import serve_store
from shoal.transport.net import network_interfaces

SERVER_RANK = 0
FIRST_CONNECT_TIMEOUT = timedelta(seconds=2)
MAX_STORE_TIMEOUT_SECONDS = 1e8  # a `timedelta` cannot be infinite


def join_with_store(timeout: float) -> tuple[Communicator, Any]:
    """Return the group of all ranks and a `TCPStore`, which rank 0 serves on a free port that it broadcasts."""
    from torch.distributed import TCPStore

    world = join_job(timeout, frontend="torch")
    store_timeout = timedelta(seconds=min(timeout, MAX_STORE_TIMEOUT_SECONDS))
    try:
        store, address = None, None
        if world.builder.rank == SERVER_RANK:
            if world.backend is world.local_backend:  # all ranks are on this host
                store = serve_store("127.0.0.1", port=0, timeout=store_timeout)
            elif interface_address := network_interfaces.find_configured_address():
                store = serve_store(interface_address, port=0, timeout=store_timeout)
            else:
                store = TCPStore(socket.gethostname(), 0, is_master=True, timeout=store_timeout, wait_for_workers=False)
            address = store.host, store.port
        host, port = world.run_object_collective(address, "broadcast", SERVER_RANK, RENDEZVOUS_DETAIL)
        store = store or _connect_client(world, host, port, store_timeout)
        world.run_call(world.builder.barrier(), None, None)  # so that rank 0 cannot exit while a peer is connecting
        return world, store
    except BaseException:
        world.close(abort=True)
        raise


def _connect_client(world: Communicator, host: str, port: int, timeout: timedelta) -> Any:
    """Return a client of rank 0's store, or None if rank 0 has exited, which the next call of `world` reports.

    The connection timeout starts short and doubles, because torch retries a dead server until its timeout.
    """
    from torch.distributed import DistError, TCPStore

    connect_timeout = FIRST_CONNECT_TIMEOUT
    while not world.members.has_exited(world.ranks[SERVER_RANK]):
        try:
            store = TCPStore(host, port, timeout=connect_timeout)
        except DistError:
            if 2 * connect_timeout > timeout:  # the left side is about the total wait so far
                raise
            connect_timeout *= 2
        else:
            store.set_timeout(timeout)
            return store
    return None
