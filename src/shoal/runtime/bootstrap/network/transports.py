"""Selecting and connecting the transport that carries a job's data between hosts."""

import base64
import importlib.util
import json
import os
import socket
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, nullcontext
from typing import Any

from shoal.core.failure import Failure, FailureKind
from shoal.core.polling import poll_until
from shoal.health.monitor import log
from shoal.kernels.layout import PACKET_TAG_COUNT
from shoal.runtime import real_mpi4py
from shoal.runtime.bootstrap import mpi
from shoal.runtime.bootstrap.attempt import BootstrapAttempt, BootstrapError
from shoal.runtime.bootstrap.network import routing
from shoal.transport.net import libucp, network_interfaces, ucx
from shoal.transport.net.interface import TransferError, Transport
from shoal.transport.net.libucp import UcxUnavailableError
from shoal.transport.net.mpi import MpiTransport

TRANSPORT_NAMES = ("ucx", "mpi", "gloo")
"""In order of preference."""
NO_TRANSPORT_MESSAGE = (
    "ranks on several hosts, or without shared memory, need a transport that every rank has: "
    "install UCX, install torch (for Gloo), or install mpi4py and start the job with mpirun. "
    "SHOAL_LINK, if set, allows only the transport that it names"
)
UCX_PROBE_TIMEOUT_SECONDS = 15.0
TCP_PROBE_TIMEOUT_SECONDS = 5.0
_PROBE_TAG = PACKET_TAG_COUNT  # the lowest tag that is not reserved for packets
_ERROR_PREFIX = "!"  # marks an error message in place of an address. It is not in Base64's alphabet.

type RankInfos = Mapping[int, Mapping[str, Any]]


def list_available_transports(is_mpi_world: bool) -> list[str]:
    """Return the transports that this rank may try. `is_mpi_world` means that mpi4py can reach the job's ranks.

    UCX is always listed: only loading it shows whether it is installed, and a job on one host need not load it.
    """
    requested_name = os.environ.get("SHOAL_LINK", "").strip().lower()
    if requested_name and requested_name not in TRANSPORT_NAMES:
        raise ValueError(f"SHOAL_LINK must be ucx, mpi or gloo, not {requested_name!r}")
    is_available = {"ucx": True, "mpi": is_mpi_world, "gloo": bool(importlib.util.find_spec("torch"))}
    return [name for name in TRANSPORT_NAMES if is_available[name] and requested_name in ("", name)]


def connect_transport(attempt: BootstrapAttempt, rank_infos: RankInfos, mpi_comm: Any) -> Transport:
    """Connect the preferred transport that every rank has. `mpi_comm` is None unless the rendezvous used MPI."""
    common_names = set.intersection(*(set(info["transports"]) for info in rank_infos.values()))
    ucx_reason = ""
    if "ucx" in common_names:
        try:
            return _connect_ucx(attempt, rank_infos, mpi_comm)
        except UcxUnavailableError as error:
            ucx_reason = f". {error}"
    if "mpi" in common_names and (world := mpi.get_world(len(rank_infos))):
        return MpiTransport(real_mpi4py.import_mpi(), mpi.duplicate_world(attempt, world), attempt.ranks)
    if "gloo" not in common_names:
        raise RuntimeError(NO_TRANSPORT_MESSAGE + ucx_reason)
    address = routing.select_local_address(rank_infos)
    if routing.find_unique_addresses(rank_infos):
        _check_tcp_connections(attempt, rank_infos, mpi_comm, address)
    from shoal.runtime.bootstrap.network import gloo  # imports torch

    return gloo.connect_gloo(attempt, _list_remote_ranks(attempt, rank_infos), mpi_comm, address)


def _list_remote_ranks(attempt: BootstrapAttempt, rank_infos: RankInfos) -> list[int]:
    """Return the ranks on other hosts, in cyclic order from this rank."""
    index, host = attempt.ranks.index(attempt.rank), rank_infos[attempt.rank]["host"]
    return [rank for rank in (*attempt.ranks[index:], *attempt.ranks[:index]) if rank_infos[rank]["host"] != host]


def _check_tcp_connections(
    attempt: BootstrapAttempt, rank_infos: RankInfos, mpi_comm: Any, address: str | None
) -> None:
    """Raise on every rank if any cannot connect to the next host. Gloo would hang, and a peer would seem stalled."""
    peer = _list_remote_ranks(attempt, rank_infos)[0]
    result = "reached"
    with socket.create_server((address, 0), backlog=socket.SOMAXCONN) if address else nullcontext() as listener:
        texts = _all_gather(attempt, mpi_comm, "tcp/endpoint", json.dumps(listener and listener.getsockname()))
        if endpoint := json.loads(texts[peer]):
            timeout_seconds = min(TCP_PROBE_TIMEOUT_SECONDS, attempt.timeout / 4)
            if reason := network_interfaces.probe_listeners([tuple(endpoint)], timeout_seconds)[0]:
                source, destination = rank_infos[attempt.rank]["host"], rank_infos[peer]["host"]
                result = network_interfaces.describe_probe_failure(source, destination, endpoint, reason)
        results = _all_gather(attempt, mpi_comm, "tcp/reached", result)
    if error_text := next((text for text in results.values() if text != "reached"), None):
        raise BootstrapError(Failure(FailureKind.ERROR, [], error_text, network_interfaces.FIREWALL_ADVICE))


def _get_ucx_variables(rank_infos: RankInfos, timeout_seconds: float) -> dict[str, str]:
    address = routing.find_routed_address(rank_infos)
    variables = network_interfaces.get_interface_variables(address) if address else {}
    if network_interfaces.list_rdma_ports():
        # A stopped rank does not acknowledge UCX's keepalives, so by default UCX would disconnect it after 30 s.
        variables["UCX_UD_TIMEOUT"] = f"{min(max(30, 2 * timeout_seconds), 1e6):.0f}s"
    return variables


def _connect_ucx(attempt: BootstrapAttempt, rank_infos: RankInfos, mpi_comm: Any) -> Transport:
    """Raise `UcxUnavailableError` on every rank if any rank lacks UCX, or cannot reach the next host with it."""
    with ExitStack() as cleanup:
        try:
            if max(attempt.ranks) >= ucx.MAX_RANKS:
                raise UcxUnavailableError(f"the job's ranks exceed shoal's limit of {ucx.MAX_RANKS} on UCX")
            with libucp.set_default_environment(_get_ucx_variables(rank_infos, attempt.timeout)):
                transport = cleanup.enter_context(closing(ucx.UcxTransport(attempt.rank)))
            address_text = base64.b64encode(transport.address).decode()
        except UcxUnavailableError as error:
            address_text = f"{_ERROR_PREFIX}{error}"
        address_texts = _all_gather_or_raise(attempt, mpi_comm, "ucx/address", address_text, make_progress=None)
        addresses = {rank: base64.b64decode(text) for rank, text in address_texts.items()}
        transport.set_peer_addresses(addresses, int(rank_infos[attempt.ranks[0]]["nonce"], 16))
        probe_result = _probe_next_host(transport, attempt, rank_infos)
        try:
            _all_gather_or_raise(attempt, mpi_comm, "ucx/reached", probe_result, transport.progress)
        except UcxUnavailableError as error:
            if attempt.rank == attempt.ranks[0]:
                log.warning("%s", error)
            raise
        transport.discard_unmatched(_PROBE_TAG)
        cleanup.pop_all()
    return transport


def _probe_next_host(transport: Transport, attempt: BootstrapAttempt, rank_infos: RankInfos) -> str:
    """Send an empty message to the next host, and return the result as a text for `_all_gather_or_raise`.

    UCX selects its own devices, and may select one with no route to the peers. That is not a failure of the peer.
    """
    peer = _list_remote_ranks(attempt, rank_infos)[0]
    transfer = transport.send(peer, _PROBE_TAG, 0, 0)  # a null address and 0 bytes
    error_text = f"{_ERROR_PREFIX}UCX could not reach rank {peer}: set UCX_NET_DEVICES to a device with a route to it"

    def get_result() -> str:
        if transport.test(transfer):
            return "reached"
        return error_text if peer in transport.disconnected_ranks else ""

    try:
        result = poll_until(
            get_result,
            timeout_seconds=min(UCX_PROBE_TIMEOUT_SECONDS, attempt.timeout / 2),
            max_interval_seconds=mpi.POLL_INTERVAL_SECONDS,
            make_progress=transport.progress,
        )
    except TransferError as error:  # if the peer has died, the all-gather reports that instead
        transport.cancel(transfer)
        return f"{error_text} ({error})"
    return result or error_text


def _all_gather(
    attempt: BootstrapAttempt, mpi_comm: Any, key: str, text: str, make_progress: Callable[[], int] | None = None
) -> dict[int, str]:
    """Return every rank's `text`. Call `make_progress` while waiting, since the peers' transfers may need it."""
    if mpi_comm is None:
        return attempt.all_gather(key, text, make_progress)
    mpi.wait_for_request(attempt, mpi_comm.Ibarrier(), make_progress)
    return dict(zip(attempt.ranks, mpi_comm.allgather(text), strict=True))


def _all_gather_or_raise(
    attempt: BootstrapAttempt, mpi_comm: Any, key: str, text: str, make_progress: Callable[[], int] | None
) -> dict[int, str]:
    """Return every rank's `text`, or raise `UcxUnavailableError` for the first that has `_ERROR_PREFIX`."""
    texts = _all_gather(attempt, mpi_comm, key, text, make_progress)
    for rank, peer_text in texts.items():
        if peer_text.startswith(_ERROR_PREFIX):
            raise UcxUnavailableError(f"On rank {rank}, {peer_text.removeprefix(_ERROR_PREFIX)}")
    return texts
