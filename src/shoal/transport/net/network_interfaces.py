"""Finding the network interface that routes to another host, and checking TCP connectivity."""

import os
import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
FIREWALL_ADVICE = (
    "A firewall may block it: the hosts must accept TCP connections from each other on every port. "
    "To select another interface, set GLOO_SOCKET_IFNAME."
)
_RDMA_SYSFS_DIRECTORY = Path("/sys/class/infiniband")


def map_addresses_to_interfaces() -> dict[str, str]:
    """Return the name of the interface for each IPv4 address of this host."""
    import psutil

    return {
        entry.address: name.partition(":")[0]  # a secondary address may have a label such as eth0:1
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }


def find_configured_address() -> str | None:
    """Return the IPv4 address of the first interface in GLOO_SOCKET_IFNAME, or None if there is no such address."""
    configured_name = os.environ.get(INTERFACE_VARIABLE, "").split(",")[0]
    return next((address for address, name in map_addresses_to_interfaces().items() if name == configured_name), None)


def find_source_address(destination_address: str) -> str:
    """Return the address from which the kernel would send to `destination_address`. Raise `OSError` without a route."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        udp_socket.connect((destination_address, 9))  # an arbitrary port: connecting a UDP socket sends no packet
        return udp_socket.getsockname()[0]


def list_rdma_ports() -> list[str]:
    """Return this host's InfiniBand and RoCE ports by UCX's names, such as mlx5_0:1."""
    return sorted(f"{path.parts[-3]}:{path.name}" for path in _RDMA_SYSFS_DIRECTORY.glob("*/ports/*"))


def get_interface_variables(address: str) -> dict[str, str]:
    """Return environment variables that restrict TCP to the interface of `address`, or {} if the user set one."""
    if os.environ.get(INTERFACE_VARIABLE):
        return {}
    interface = map_addresses_to_interfaces()[address]
    return {INTERFACE_VARIABLE: interface, "UCX_NET_DEVICES": ",".join([interface, *list_rdma_ports()])}


def describe_probe_failure(source_host: str, destination_host: str, endpoint: tuple[str, int], reason: str) -> str:
    return f"host {source_host} cannot connect to host {destination_host} at {endpoint[0]}:{endpoint[1]}: {reason}"


def probe_listeners(endpoints: Sequence[tuple[str, int]], timeout_seconds: float) -> list[str | None]:
    """Connect to all `endpoints` concurrently. Return the reason for each failure, and None for each success."""
    reasons: list[str | None] = [f"no reply in {timeout_seconds:g} s"] * len(endpoints)
    deadline = time.monotonic() + timeout_seconds
    with ExitStack() as exit_stack, selectors.DefaultSelector() as selector:
        for index, endpoint in enumerate(endpoints):
            connection = exit_stack.enter_context(socket.socket())
            connection.setblocking(False)
            try:
                connection.connect(endpoint)
                reasons[index] = None
            except BlockingIOError:
                selector.register(connection, selectors.EVENT_WRITE, (index, connection))
            except OSError as error:
                reasons[index] = error.strerror
        while selector.get_map() and (events := selector.select(deadline - time.monotonic())):
            for key, _ in events:
                index, connection = selector.unregister(key.fileobj).data
                error_code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                reasons[index] = os.strerror(error_code) if error_code else None
    return reasons
