"""Checking the hosts before any rank starts: their version of shoal, the working directory, and their connectivity."""

import os
import selectors
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shoal.core.polling import Stopwatch
from shoal.launch.cluster.connection import HostConnection
from shoal.launch.cluster.hosts import HostError
from shoal.launch.cluster.version import compute_source_checksum, describe_version
from shoal.launch.environment import LOOPBACK_ADDRESS
from shoal.launch.output import POLL_INTERVAL_SECONDS
from shoal.transport.net import network_interfaces

SSH_REPLY_TIMEOUT_SECONDS = 25.0
SRUN_REPLY_TIMEOUT_SECONDS = 600.0  # a Slurm step waits for the node's prolog, and srun reports its own failures
PROBE_TIMEOUT_SECONDS = 5.0  # Linux retransmits a lost SYN after 1 s and 3 s
MAX_CANDIDATE_NETWORK_COUNT = 4
# With one of these variables, the ranks may use RDMA or an open range of ports, so a blocked TCP probe proves nothing.
_CUSTOM_NETWORK_VARIABLES = ("UCX_NET_DEVICES", "UCX_TLS", "UCX_TCP_PORT_RANGE")


class HostInfo(NamedTuple):
    """The description of a host by its agent, the process that runs the ranks there."""

    addresses: list[str]
    """The IPv4 addresses. The first is the one by which the launcher reached the host, if that is known."""
    rank_count: int | None
    """The number of GPUs, or else of cores, on that host (`-n auto`), or None without `detect_rank_count`."""


def inspect_hosts(
    connections: Sequence[HostConnection], variables: Mapping[str, str], *, detect_rank_count: bool
) -> list[HostInfo]:
    """Check each agent's version, and have it apply this process's working directory and `variables`."""
    local_checksum = compute_source_checksum()
    for connection, checksum in zip(connections, _receive_replies(connections), strict=True):
        if checksum != local_checksum:
            connection.channel.send("version")
            [version] = _receive_replies([connection])
            raise HostError(
                f"host {connection.name} has shoal {version}, but this host has {describe_version()}\n"
                "  Install the same version on every host."
            )
    for connection in connections:
        connection.channel.send("inspect", connection.name, str(Path.cwd()), variables, detect_rank_count)
    return [HostInfo(*reply) for reply in _receive_replies(connections)]


def select_network(
    connections: Sequence[HostConnection], infos: Sequence[HostInfo], variables: Mapping[str, str]
) -> list[tuple[str, int]]:
    """Return an address and a free port for each host, on a network over which every host can reach every other.

    Each address of the last host identifies one candidate network. A host's address on that network is the source
    address of its route to the last host. Addresses that several hosts have, such as docker0's, are tried last.
    """
    address_counts = Counter(address for info in infos for address in info.addresses)
    candidates = sorted(infos[-1].addresses, key=lambda address: (address_counts[address], address.startswith("127.")))
    if len(connections) == 1:
        candidates = [LOOPBACK_ADDRESS]
    errors = []
    for candidate in candidates[:MAX_CANDIDATE_NETWORK_COUNT]:
        for connection in connections:
            connection.channel.send("listen", candidate)
        endpoints = _receive_replies(connections)
        if None in endpoints:
            name = connections[endpoints.index(None)].name
            errors.append(f"host {name} has no route to host {connections[-1].name} at {candidate}")
        elif error := _probe_all_pairs(connections, endpoints, {**os.environ, **variables}):
            errors.append(error)
        else:
            return endpoints
    raise HostError(f"{errors[0]}\n  {network_interfaces.FIREWALL_ADVICE}")


def _probe_all_pairs(
    connections: Sequence[HostConnection], endpoints: list[tuple[str, int]], environment: Mapping[str, str]
) -> str | None:
    """Have each agent connect to every other one, and return a description of the first failure, if any."""
    if any(map(environment.get, _CUSTOM_NETWORK_VARIABLES)):
        return None
    for connection in connections:
        connection.channel.send("probe", endpoints, PROBE_TIMEOUT_SECONDS)
    for source, reasons in zip(connections, _receive_replies(connections), strict=True):
        for destination, endpoint, reason in zip(connections, endpoints, reasons, strict=True):
            if reason and destination is not source:
                return network_interfaces.describe_probe_failure(source.name, destination.name, endpoint, reason)
    return None


def _receive_replies(connections: Sequence[HostConnection]) -> list[Any]:
    """Return the value of one reply from each agent, or raise `HostError` as soon as any fails."""
    timeout_seconds = SRUN_REPLY_TIMEOUT_SECONDS if connections[0].host.uses_srun else SSH_REPLY_TIMEOUT_SECONDS
    replies = {}
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection.channel, selectors.EVENT_READ, connection)
        stopwatch = Stopwatch()
        while selector.get_map():
            if stopwatch.read_seconds() > timeout_seconds:
                name = next(connection.name for connection in connections if connection not in replies)
                raise HostError(
                    f"host {name} did not reply in {timeout_seconds:g} s: the login or the interpreter hangs"
                )
            for key, _ in selector.select(POLL_INTERVAL_SECONDS):
                connection = key.data
                try:
                    messages = connection.channel.receive()
                except EOFError:
                    raise connection.create_start_error() from None
                for message_type, value in messages:
                    if message_type == "error":
                        raise HostError(f"on host {connection.name}, {value}")
                    replies[connection] = value
                    selector.unregister(connection.channel)
                    stopwatch = Stopwatch()  # many agents may take longer than one timeout to start
    return [replies[connection] for connection in connections]
