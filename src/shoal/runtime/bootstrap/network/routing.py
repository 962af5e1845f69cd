"""Selecting this host's address on the network that connects a job's hosts. UCX's or Gloo's default may differ."""

import os
import socket
from collections import Counter
from collections.abc import Mapping
from typing import Any

from shoal.core.os_errors import suppress_system_errors
from shoal.runtime.bootstrap import launchers
from shoal.transport.net import network_interfaces


def find_unique_addresses(rank_infos: Mapping[int, Mapping[str, Any]]) -> set[str]:
    """Return the addresses that only one host has. Loopback and addresses such as that of docker0 are not unique."""
    addresses_by_host = {info["host"]: set(info["addresses"]) for info in rank_infos.values()}
    host_counts = Counter(address for addresses in addresses_by_host.values() for address in addresses)
    return {address for address, host_count in host_counts.items() if host_count == 1}


def select_local_address(rank_infos: Mapping[int, Mapping[str, Any]]) -> str | None:
    """Return the address of the interface in GLOO_SOCKET_IFNAME, or else the result of `find_routed_address`."""
    if os.environ.get(network_interfaces.INTERFACE_VARIABLE):
        return network_interfaces.find_configured_address()
    return find_routed_address(rank_infos)


def find_routed_address(rank_infos: Mapping[int, Mapping[str, Any]]) -> str | None:
    """Return the source address of the route to the first rank's host, or None if that host's address is ambiguous.

    The destination is MASTER_ADDR, or else that host's only unique address, or else the address of its hostname.
    """
    if not (unique_addresses := find_unique_addresses(rank_infos)):
        return None
    first_info = rank_infos[min(rank_infos)]
    first_addresses = list(unique_addresses.intersection(first_info["addresses"]))
    names = first_addresses if len(first_addresses) == 1 else [first_info["host"]]
    if master_address := launchers.get_master_address():
        names.insert(0, master_address[0])
    for name in names:
        with suppress_system_errors():
            if (address := socket.gethostbyname(name)) in unique_addresses:
                return network_interfaces.find_source_address(address)
    return None
