"""A transport on UCX's tagged messages, over TCP, InfiniBand or RoCE. It connects to a peer on first use.

`kernels.network.ucx_entries` has the methods that run for every transfer and packet. This module initializes and closes
UCX, and tracks deferred packets: small messages whose UCX requests do not finish immediately.

It also divides a long transfer into segments. Over TCP, UCX passes a message that fits in one of its buffers directly
to the socket, but copies a longer one first. A segment's send does not wait for its receive, so for flow control, the
transfer finishes only after the receiver has posted its receives and sent an empty message with UCX_READY_FLAG.
"""

import ctypes
import os
import select
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from ctypes import byref, c_int, c_void_p
from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from shoal.core.memory_views import get_address
from shoal.core.os_errors import suppress_system_errors
from shoal.core.polling import poll_until
from shoal.kernels import layout, native
from shoal.kernels.layout import LONG_TRANSFER_THRESHOLD_BYTES, UCS_INPROGRESS, UCS_OK, UCX_READY_FLAG
from shoal.transport.net import libucp, sockets
from shoal.transport.net.interface import PacketError, TransferError
from shoal.transport.net.libucp import UcxUnavailableError

MAX_RANKS = UCX_READY_FLAG  # a UCX tag holds the sender's rank in the bits below that flag
CLOSE_TIMEOUT_SECONDS = 1.0
# How long after a request's error UCX may take to report a dead peer. InfiniBand retries a new connection for 8 s.
LOCAL_ERROR_DELAY_SECONDS, CONNECTION_ERROR_DELAY_SECONDS = 0.2, 10.0

SEGMENT_BYTES = 256 << 10
SYSCTL_DIRECTORY = Path("/proc/sys/net")

# `ucp_config_modify` names TCP's options differently in each version, so these are passed through the environment.
# A buffer holds a segment and its headers. With the default of 8 KB, large messages are four to seven times slower.
_BUFFER_OPTIONS = dict.fromkeys(["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"], str(SEGMENT_BYTES + 1024))
_TCP_OPTIONS = {
    "UCX_TCP_MAX_IOV": "0",  # no zero-copy sends: UCX <= 1.22 completes one twice if the peer dies, and crashes
    "UCX_TCP_CONN_NB": "y",  # otherwise connecting to an unreachable host blocks for minutes
    "UCX_TCP_KEEPIDLE": "inf",  # no keepalive: an outage that ends within the job's timeout is not a failure
}


class SegmentedTransfer(NamedTuple):
    """The handle of a transfer: its unfinished `requests`, and the `copy` that is sent for a read-only buffer."""

    requests: deque[int]
    copy: np.ndarray | None = None


class UcxTransport(native.create_python_type(layout.UcxTransportStruct, "ucx_")):  # type: ignore[misc]
    """A `Transport`. Each rank creates one, publishes its `address`, and then calls `set_peer_addresses`."""

    name = "UCX"

    def __init__(self, global_rank: int) -> None:
        self._library = libucp.load()
        self.global_rank = global_rank
        self.disconnected_ranks: set[int] = set()
        for name, *_ in layout.UcxTransportStruct._fields_:
            if name.startswith("ucp_"):
                setattr(self, name, ctypes.cast(getattr(self._library, name), c_void_p).value)
        self.libc_syscall = ctypes.cast(ctypes.CDLL(None).syscall, c_void_p).value
        self.uses_rdma = sockets.RDMA_DEVICE_DIRECTORY.exists()
        preexisting_sockets = sockets.list_open_sockets()
        self._event_descriptor, self._poller = c_int(), select.poll()
        with libucp.set_default_environment(_get_tcp_options()), ExitStack() as cleanup:
            self._context = self._create_context()
            cleanup.callback(self._library.ucp_cleanup, self._context)
            self.worker = self._create_worker()
            cleanup.callback(self._library.ucp_worker_destroy, self.worker)
            status = self._library.ucp_worker_get_efd(self.worker, byref(self._event_descriptor))
            self._check_status(status, "create an event descriptor")
            self.address = self._query_address()
            cleanup.pop_all()
        self._poller.register(self._event_descriptor.value, select.POLLIN)
        self._listening_sockets = sockets.list_open_sockets() - preexisting_sockets
        self._default_parameters = libucp.RequestParam()
        self.request_parameters = ctypes.addressof(self._default_parameters)
        self._peer_addresses: Mapping[int, bytes] = {}
        self._peer_table = (layout.UcxPeer * 0)()
        self._error_handler = native.load_entry_points()["handle_endpoint_error"]
        self._deferred_sends: deque[tuple[int, int, bytes]] = deque()
        """The request, the peer and the bytes of each packet whose send is incomplete."""
        self._deferred_receives: dict[int, deque[tuple[int, int, bytes]]] = {}
        """For each sender, the (request, tag, bytes) of its first incomplete packet and of every later packet."""
        self._lost_packets: dict[int, tuple[float, TransferError]] = {}
        """By peer, the monotonic time at which to report the first lost packet, and that packet's error."""
        self._endpoint_requests: list[int] = []  # the UCX requests of the flushes and closes in progress

    def set_peer_addresses(self, addresses: Mapping[int, bytes], job_key: int) -> None:
        """`addresses` is indexed by global rank. `job_key`, a random number per job, makes its tags unique."""
        self._peer_addresses, self._peer_table = addresses, (layout.UcxPeer * (max(addresses) + 1))()
        self.peers, self.peer_count = ctypes.addressof(self._peer_table), len(self._peer_table)
        self.tag_key = job_key * layout.PACKET_TAG_COUNT % (1 << layout.TAG_BITS)

    def cancel(self, handle: int | SegmentedTransfer) -> bool:
        """Return whether the transfer has ended. UCX can cancel only a receive that no message has matched."""
        if isinstance(handle, SegmentedTransfer):
            pending_requests = [request for request in handle.requests if not self.cancel(request)]
            handle.requests.clear()
            handle.requests.extend(pending_requests)
            return not pending_requests
        if handle > 0:
            self._library.ucp_request_cancel(self.worker, handle)
        if self._is_in_progress(handle):
            return False
        self._free_request(handle)
        return True

    def monitor_peer(self, peer: int) -> None:
        """Connect to `peer`, or add it to `disconnected_ranks` if that fails."""
        peer_state = self._peer_table[peer]
        if peer_state.endpoint or peer in self.disconnected_ranks:
            return
        peer_state.global_rank = peer
        peer_state.disconnected_ranks = id(self.disconnected_ranks)  # type: ignore[assignment]
        error_handling = libucp.ERR_HANDLING_MODE_PEER, self._error_handler, ctypes.addressof(peer_state)
        parameters = libucp.EpParams(libucp.EP_PARAMS_MASK, self._peer_addresses[peer], *error_handling)
        endpoint = c_void_p()
        if self._library.ucp_ep_create(self.worker, byref(parameters), byref(endpoint)) == UCS_OK and endpoint.value:
            peer_state.endpoint = layout.Address(endpoint.value)
        else:
            self.disconnected_ranks.add(peer)

    def disconnect_peer(self, peer: int) -> None:
        if self._close_endpoints([peer]):
            self.disconnected_ranks.add(peer)

    def list_recipients(self) -> list[int]:
        return [rank for rank, peer in enumerate(self._peer_table) if peer.endpoint]

    def has_timed_out(self, peer: int) -> bool:
        """UCX 1.13 reports a closed TCP connection as a timeout too, so return False on a host without RDMA."""
        status = self._peer_table[peer].endpoint_status if peer in self.disconnected_ranks else UCS_OK
        return status in libucp.TIMEOUT_ERRORS and bool(self.uses_rdma)

    def prepare_to_sleep(self) -> bool:
        return self._library.ucp_worker_arm(self.worker) == UCS_OK

    def sleep(self, timeout_seconds: float) -> None:
        self._poller.poll(1000 * timeout_seconds)

    def wake(self) -> None:
        self._library.ucp_worker_signal(self.worker)

    def close(self) -> None:
        for packets in self._deferred_sends, *self._deferred_receives.values():
            for request, _, _ in packets:
                self._free_request(request)
        if self.uses_rdma:
            self._flush_endpoints()
        self._close_endpoints(range(len(self._peer_table)))
        self.discard_unmatched()  # otherwise UCX logs a warning for each
        self._library.ucp_worker_destroy(self.worker)
        self._library.ucp_cleanup(self._context)

    def set_close_on_exec(self) -> None:
        sockets.set_close_on_exec(self._list_sockets())

    def detach_after_fork(self) -> None:
        sockets.close_sockets(self._list_sockets())

    # The kernels call the next seven methods. The kernels `send_segment` and `receive_segment` take (peer, tag, 0 or
    # UCX_READY_FLAG, address, size_bytes), and return a request: its address, or a status (<= 0) if it has ended.

    def raise_transfer_error(self, status: int) -> NoReturn:
        is_connection_error = status in libucp.CONNECTION_ERRORS
        delay_seconds = CONNECTION_ERROR_DELAY_SECONDS if is_connection_error else LOCAL_ERROR_DELAY_SECONDS
        raise TransferError(self._library.ucs_status_string(status).decode(), delay_seconds)

    def send_segments(self, peer: int, tag: int, address: int, size_bytes: int, needs_copy: bool) -> SegmentedTransfer:
        """Start a send. `needs_copy` is set for a read-only buffer, which UCX cannot register for RDMA."""
        copy = None
        if needs_copy:
            copy = np.empty(size_bytes, np.uint8)
            address = ctypes.memmove(get_address(copy), address, size_bytes)
        if size_bytes < LONG_TRANSFER_THRESHOLD_BYTES:
            return SegmentedTransfer(deque([self.send_segment(peer, tag, 0, address, size_bytes)]), copy)
        requests = deque([self.send_segment(peer, tag, 0, *segment) for segment in _list_segments(address, size_bytes)])
        requests.append(self.receive_segment(peer, tag, UCX_READY_FLAG, 0, 0))
        return SegmentedTransfer(requests, copy)

    def receive_segments(self, peer: int, tag: int, address: int, size_bytes: int) -> SegmentedTransfer:
        segments = _list_segments(address, size_bytes)
        requests = deque([self.receive_segment(peer, tag, 0, *segment) for segment in segments])
        ready_request = self.send_segment(peer, tag, UCX_READY_FLAG, 0, 0)
        self._free_request(ready_request)  # it has no buffer, so only an immediate error matters
        requests.appendleft(min(ready_request, UCS_OK))  # that error's negative status, or else UCS_OK
        return SegmentedTransfer(requests)

    def test_segments(self, transfer: SegmentedTransfer) -> bool:
        while transfer.requests and self.test(transfer.requests[0]):
            transfer.requests.popleft()
        return not transfer.requests

    def defer_sent_packet(self, request: int, peer: int, packet: bytes) -> None:
        self._deferred_sends.append((request, peer, packet))
        self.has_deferred_packets = True
        self._release_sent_packets()

    def defer_received_packet(self, request: int, sender: int, tag: int, packet: bytes) -> None:
        self._deferred_receives.setdefault(sender, deque()).append((request, tag, packet))
        self._peer_table[sender].deferred_packet_count += 1
        self.has_deferred_packets = True

    def poll_deferred_packets(self) -> tuple[int, int, bytes] | None:
        """Implement `receive_packet` for the packets that did not arrive immediately."""
        self._release_sent_packets()
        for peer, (deadline, error) in list(self._lost_packets.items()):
            if peer in self.disconnected_ranks:
                del self._lost_packets[peer]
            elif time.monotonic() > deadline:
                raise PacketError(peer, str(error))
        for sender, packets in list(self._deferred_receives.items()):
            while packets and (has_succeeded := self._test_packet(packets[0][0], sender)) is not None:
                _, tag, packet = packets.popleft()
                self._peer_table[sender].deferred_packet_count -= 1
                if not packets:
                    del self._deferred_receives[sender]
                if has_succeeded and (arrival := self.check_packet_sequence(sender, tag, packet)):
                    return arrival
        self.has_deferred_packets = bool(self._deferred_sends or self._deferred_receives or self._lost_packets)
        return None

    def _list_sockets(self) -> sockets.Sockets:
        return self._listening_sockets | sockets.list_polled_sockets(self._event_descriptor.value)

    def _flush_endpoints(self) -> None:
        """Wait for the peers' adapters to acknowledge the finished sends, which a forced close could discard."""
        for rank, peer in enumerate(self._peer_table):
            if peer.endpoint and rank not in self.disconnected_ranks:
                self._endpoint_requests.append(self._library.ucp_ep_flush_nbx(peer.endpoint, self.request_parameters))
        self._wait_for_endpoint_requests()

    def _close_endpoints(self, ranks: Iterable[int]) -> bool:
        """Force-close the endpoints of `ranks`. Return False if some are open after CLOSE_TIMEOUT_SECONDS."""
        force_parameters = libucp.RequestParam(libucp.OP_ATTR_FIELD_FLAGS, libucp.EP_CLOSE_FLAG_FORCE)
        for peer in (self._peer_table[rank] for rank in ranks):
            if peer.endpoint:
                endpoint, peer.endpoint = peer.endpoint, layout.Address(0)
                self._endpoint_requests.append(self._library.ucp_ep_close_nbx(endpoint, byref(force_parameters)))
        return self._wait_for_endpoint_requests()

    def _wait_for_endpoint_requests(self) -> bool:
        def poll_requests() -> bool:
            # An endpoint closes in steps, and destroying the worker between two steps corrupts UCX's heap. Steps can
            # remain after the request completes, and on InfiniBand the request can be pending after an idle poll.
            if self.progress() | self.progress():  # `|` makes both calls
                return False
            while self._endpoint_requests and not self._is_in_progress(self._endpoint_requests[-1]):
                self._free_request(self._endpoint_requests.pop())
            return not self._endpoint_requests

        return poll_until(poll_requests, timeout_seconds=CLOSE_TIMEOUT_SECONDS, make_progress=self.progress)

    def _free_request(self, request: int) -> None:
        """Free `request`, unless it is a status code (<= 0). UCX frees an unfinished request when it ends."""
        if request > 0:
            self._library.ucp_request_free(request)

    def _is_in_progress(self, request: int) -> bool:
        return request > 0 and self._library.ucp_request_check_status(request) == UCS_INPROGRESS

    def _release_sent_packets(self) -> None:
        while self._deferred_sends and self._test_packet(*self._deferred_sends[0][:2]) is not None:
            self._deferred_sends.popleft()

    def _test_packet(self, request: int, peer: int) -> bool | None:
        """Return None if `request` is in progress. Otherwise free it, and return whether it succeeded."""
        try:
            return self.test(request) or None
        except TransferError as error:
            self._free_request(request)
            self._lost_packets.setdefault(peer, (time.monotonic() + error.delay_seconds, error))
            self.monitor_peer(peer)
            return False

    def _create_context(self) -> int:
        library, config, context = self._library, c_void_p(), c_void_p()
        self._check_status(library.ucp_config_read(None, None, byref(config)), "read its configuration")
        try:
            for name, value in _get_default_options(self.uses_rdma).items():
                if f"UCX_{name}" not in os.environ:
                    self._check_status(library.ucp_config_modify(config, name.encode(), value.encode()), f"set {name}")
            parameters = libucp.Params(libucp.PARAMS_MASK, libucp.FEATURE_TAG | libucp.FEATURE_WAKEUP)
            status = library.ucp_init_version(*libucp.MIN_VERSION, byref(parameters), config, byref(context))
            self._check_status(status, "start")
        finally:
            library.ucp_config_release(config)
        return context.value or 0

    def _create_worker(self) -> int:
        parameters = libucp.WorkerParams(libucp.WORKER_PARAMS_MASK, libucp.THREAD_MODE_SERIALIZED)
        worker = c_void_p()
        status = self._library.ucp_worker_create(self._context, byref(parameters), byref(worker))
        self._check_status(status, "create a worker")
        return worker.value or 0

    def _query_address(self) -> bytes:
        """Return the worker's address on network devices only: ranks on different hosts must not share memory."""
        attributes = libucp.WorkerAttr(libucp.WORKER_ATTR_MASK, address_flags=libucp.ADDRESS_FLAG_NET_ONLY)
        self._check_status(self._library.ucp_worker_query(self.worker, byref(attributes)), "query its address")
        address = ctypes.string_at(attributes.address, attributes.address_length)
        self._library.ucp_worker_release_address(self.worker, attributes.address)
        return address

    def _check_status(self, status: int, action: str) -> None:
        if status != UCS_OK:
            reason = self._library.ucs_status_string(status).decode()
            raise UcxUnavailableError(f"UCX could not {action}: {reason}. Set UCX_LOG_LEVEL=warn for details")


def _list_segments(address: int, size_bytes: int) -> list[tuple[int, int]]:
    """Return the address and the size of each segment of a long transfer.

    UCX reports a send as finished while its last bytes are still in UCX's buffer, but it finishes the next send only
    after those bytes have been sent. So the last segment is empty.
    """
    offsets = range(0, size_bytes, SEGMENT_BYTES)
    return [*((address + offset, min(SEGMENT_BYTES, size_bytes - offset)) for offset in offsets), (address, 0)]


def _get_tcp_options() -> dict[str, str]:
    """Return the environment variables that configure UCX's TCP transport.

    If a socket accepts only part of a message, UCX keeps the rest and reports the send as finished, so `os._exit` loses
    that rest. Linux starts a send buffer below LONG_TRANSFER_THRESHOLD_BYTES and grows it later, so request the final
    size. If `wmem_max` is too low for that, request nothing: a smaller fixed buffer would limit the bandwidth.
    """
    options = _TCP_OPTIONS | ({} if os.environ.keys() & _BUFFER_OPTIONS else _BUFFER_OPTIONS)
    with suppress_system_errors():
        _, _, max_buffer_bytes = map(int, (SYSCTL_DIRECTORY / "ipv4/tcp_wmem").read_text().split())
        requested_bytes = max_buffer_bytes // 2  # Linux doubles the value of SO_SNDBUF
        if requested_bytes <= int((SYSCTL_DIRECTORY / "core/wmem_max").read_text()):
            options["UCX_TCP_SNDBUF"] = str(requested_bytes)
    return options


def _get_default_options(uses_rdma: bool) -> dict[str, str]:
    # With RDMA, UCX's rendezvous protocol avoids the sender's and the receiver's copies. Over TCP it adds a copy.
    options = {"TLS": "^sm", "ADAPTIVE_PROGRESS": "n", "RNDV_THRESH": "160K" if uses_rdma else "inf"}
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        options["NET_DEVICES"] = interfaces
    return options
