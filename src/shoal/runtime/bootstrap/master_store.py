"""The torch TCPStore that rank 0 serves: for ranks that have no other store, and for torch's own rendezvous."""

import errno
import os
import socket
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from typing import Any

from shoal.core import environment
from shoal.runtime.bootstrap.attempt import BootstrapAttempt, BootstrapError
from shoal.runtime.bootstrap.loopback import restrict_server
from shoal.runtime.bootstrap.timed_store import run_store_request
from shoal.runtime.stores import StaleStoreError, TorchStore

MAX_PORT = 65535
PROBE_TIMEOUT_SECONDS = 1.0
CONNECT_TIMEOUT = timedelta(seconds=60)  # expires only if the server closes after `is_listening` succeeds

_servers: dict[tuple[int, int], Any] = {}
"""Keyed by pid and port. A server lives as long as its process, since a peer may start a bootstrap at any time."""


class MasterStore(TorchStore):
    """The store at MASTER_ADDR and MASTER_PORT. Unless torchrun's agent serves it, rank 0 does."""

    def __init__(self, address: str, port: int, rank: int, timeout_seconds: float) -> None:
        super().__init__(None)
        self._address, self._port = address, port
        self._timeout_seconds = timeout_seconds
        self._is_server = rank == 0 and not _is_agent_port(port)

    def try_connect(self) -> bool:
        if self._store is None and (self._is_server or is_listening(self._address, self._port)):
            self._store = self._start_server() if self._is_server else self._open_store()
        return self._store is not None

    def reset_connection(self) -> bool:
        self._store = None
        return not self._is_server

    def _start_server(self) -> Any:
        key = os.getpid(), self._port
        if key not in _servers:
            try:
                with restrict_server(self._address, self._port, environment.get_count("WORLD_SIZE")):
                    _servers[key] = self._open_store()
            except RuntimeError as error:
                if "already in use" not in str(error).lower():
                    raise
                raise RuntimeError(f"MASTER_PORT={self._port} is in use. Use a separate port for each job") from error
        return _servers[key]

    def _open_store(self) -> Any:
        from torch.distributed import TCPStore

        options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True}  # so that torch can share the port
        create_store = partial(TCPStore, self._address, self._port, timeout=CONNECT_TIMEOUT, **options)
        if self._is_server:
            return create_store(is_master=True)
        return run_store_request(create_store, self._timeout_seconds)


class TcpRendezvous:
    """Creates the store of one `init_process_group`, for torch's `env://` and `tcp://` rendezvous.

    `create_torch_store` is torch's `_create_c10d_store`, whose waits name no rank and continue during a suspension.
    """

    def __init__(self, create_torch_store: Callable[..., Any], timeout_seconds: float) -> None:
        self._create_torch_store = create_torch_store
        self._timeout_seconds = timeout_seconds
        self.is_server = self.is_client = False

    def create_store(
        self, host: str, port: int, rank: int, size: int, store_timeout: timedelta, use_libuv: bool = True
    ) -> Any:
        """Return a store as `create_torch_store` does. A client waits up to `timeout_seconds` for the server.

        Rank 0 does not wait for its clients, since the ranks then join the job through the store.
        """
        from torch.distributed import DistNetworkError, TCPStore

        create_default_store = partial(self._create_torch_store, host, port, rank, size, store_timeout, use_libuv)
        if 0 < rank < size and 0 < port <= MAX_PORT:
            self.is_client = True
            with BootstrapAttempt(rank, range(size), self._timeout_seconds, f"{host}:{port}", "torch") as attempt:
                try:
                    attempt.wait_for_ranks(lambda: [] if is_listening(host, port) else [0])
                except BootstrapError as error:
                    raise BootstrapError(error.failure.add_details(f"No store answers at {host}:{port}.")) from None
                try:
                    return run_store_request(create_default_store, self._timeout_seconds)
                except DistNetworkError as error:  # the server has closed since the probe
                    raise StaleStoreError(str(error).partition("\n")[0]) from error
        if rank == 0 and 0 < port <= MAX_PORT and not _is_agent_port(port):
            self.is_server = True
            options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "use_libuv": use_libuv}
            with restrict_server(host, port, size, use_libuv=use_libuv):
                return TCPStore(host, port, size, is_master=True, timeout=store_timeout, **options)
        return create_default_store()


def _is_agent_port(port: int) -> bool:
    """Return whether torchrun's agent serves a store on `port`."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" and os.environ.get("MASTER_PORT") == str(port)


def is_listening(host: str, port: int) -> bool:
    """Return whether a server accepts connections. torch would wait for one in C++, without running signal handlers."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except socket.gaierror:  # a Kubernetes pod's name resolves only once the pod is running
        return False
    for family, socket_type, _, _, address in addresses:
        try:
            probe = socket.socket(family, socket_type)
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT:
                continue
            raise
        with probe:
            probe.settimeout(PROBE_TIMEOUT_SECONDS)
            # If the port is an ephemeral one, the kernel may assign it to the probe, which then connects to itself.
            # SO_REUSEADDR lets the server bind the port while that connection is in TIME_WAIT.
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if probe.connect_ex(address) == 0 and probe.getsockname() != address:
                return True
    return False
