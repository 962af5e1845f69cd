"""Serving a torch `TCPStore` on one address only. A store has no authentication, and torch binds every interface."""

import ipaddress
import os
import socket
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shoal.core.os_errors import suppress_system_errors
from shoal.runtime.launcher_log import is_cluster_job


def serve_store(host: str, port: int, **options: Any) -> Any:
    """Return a `TCPStore` with these `options`, whose server listens only on `host`. A `port` of 0 selects a free one.

    This process's multi-tenant stores on that port share the server. Raise `OSError` if `port` is in use.
    """
    from torch.distributed import TCPStore

    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    address, port = listener.getsockname()[:2]
    descriptor = listener.detach()  # the server closes it
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, multi_tenant=True, master_listen_fd=descriptor, **options
    )


@contextmanager
def restrict_server(host: str, port: int, world_size: int, **options: Any) -> Iterator[Any]:
    """Start a server on `host` alone, if all ranks use that address. Multi-tenant stores in this context share it.

    A loopback `host` alone is not sufficient, since the ranks of other hosts may have another name for this one.
    Yield a weak proxy of the server's store, so that no traceback keeps the port bound, or None if no server started.
    """
    local_size = os.environ.get("LOCAL_WORLD_SIZE", "")
    server_store = None
    is_single_host = local_size.isdigit() and 0 < world_size <= int(local_size) and _is_loopback(host)
    if port and (is_single_host or (is_cluster_job() and host == os.environ.get("MASTER_ADDR"))):
        with suppress_system_errors():  # torch then shares this process's server on that port, or reports the error
            server_store = serve_store(host, port, **options)
    try:
        yield None if server_store is None else weakref.proxy(server_store)
    finally:
        del server_store


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
