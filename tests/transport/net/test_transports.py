"""The guarantees of the transports between hosts, with both endpoints in this process.

A transfer is a tagged send and its matching receive. A packet is a message that arrives without a posted receive.
"""

import ctypes
import itertools
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from unittest import mock

import libucx
import numpy as np
import psutil
import pytest
import torch.distributed as dist

from shoal.kernels.layout import LONG_TRANSFER_THRESHOLD_BYTES, UCS_INPROGRESS, UCS_OK
from shoal.transport.net import gloo, libucp, sockets, ucx
from shoal.transport.shm import job_file
from tests.support.ucx import replace_ucx_function
from tests.transport.net.fake_libuv import FakeLibuvNetwork

RANKS = SENDER, RECEIVER = 5, 2
TAG, PACKET_KIND, JOB_KEY = 1 << 40, 1, 77
# One size that needs many UCX segments, and the sizes on both sides of each limit at which Gloo changes its frame size.
MESSAGE_SIZES = 3_000_000, *(capacity + excess for capacity in gloo.FRAME_CAPACITIES[::-1] for excess in (1, 0)), 1


class TransportPair:
    def __init__(self, sender, receiver, progress_network=lambda: None):
        self.sender, self.receiver, self._progress_network = sender, receiver, progress_network

    def progress_until(self, get_result):
        deadline = time.monotonic() + 30
        while not (result := get_result()):
            assert time.monotonic() < deadline
            self._progress_network()
            self.sender.progress()
            self.receiver.progress()
        return result

    def wait_for_transfers(self, transport, handles):
        for handle in handles:
            self.progress_until(partial(transport.test, handle))

    def start_send(self, array, tag=TAG):
        return self.sender.send(RECEIVER, tag, array.ctypes.data, array.nbytes)

    def start_receive(self, array, tag=TAG):
        return self.receiver.receive(SENDER, tag, array.ctypes.data, array.nbytes)

    def deliver_packet(self):
        """Send a packet after the transfers that have been started, and wait until the packet has arrived."""
        self.sender.send_packet(RECEIVER, PACKET_KIND, b"packet")
        self.progress_until(self.receiver.receive_packet)

    def close(self):
        self.sender.close()
        self.receiver.close()


def create_ucx_pair():
    transports = {rank: ucx.UcxTransport(rank) for rank in RANKS}
    for transport in transports.values():
        transport.set_peer_addresses({rank: transports[rank].address for rank in RANKS}, JOB_KEY)
    return TransportPair(*transports.values())


def create_gloo_transports(groups):
    return [gloo.GlooTransport(group, RANKS, [peer], set()) for group, peer in zip(groups, RANKS[::-1], strict=True)]


def generate_bytes(size_bytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size_bytes, np.uint8)


def list_listening_ports():
    return {connection.laddr.port for connection in psutil.Process().net_connections() if connection.status == "LISTEN"}


@pytest.fixture(autouse=True)
def use_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture(params=["ucx", "gloo", "gloo on two interfaces", "libuv"])
def pair(request, monkeypatch):
    if request.param == "ucx":
        pair = create_ucx_pair()
    elif request.param == "libuv":
        network = FakeLibuvNetwork()
        pair = TransportPair(*create_gloo_transports(map(network.create_group, range(2))), network.copy_next_bytes)
    else:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo,lo" if "two" in request.param else "lo")
        store = dist.HashStore()
        with ThreadPoolExecutor() as executor:
            groups = executor.map(lambda gloo_rank: dist.ProcessGroupGloo(store, gloo_rank, 2), range(2))
            pair = TransportPair(*create_gloo_transports(groups))
    with closing(pair):
        yield pair


@pytest.mark.parametrize("started_first", ["sends", "receives"])
def test_transfers_of_a_tag_keep_their_order_and_may_be_shorter_than_their_receives(pair, started_first):
    messages = [
        generate_bytes(size_bytes, seed) for seed, size_bytes in enumerate([*MESSAGE_SIZES, *[8] * 30, *MESSAGE_SIZES])
    ]
    # A long receive must have exactly the length of its message.
    excess_sizes = [9 if len(message) + 9 < LONG_TRANSFER_THRESHOLD_BYTES else 0 for message in messages]
    buffers = [np.zeros(len(message) + excess_sizes[index], np.uint8) for index, message in enumerate(messages)]

    def start_receives():
        return [pair.start_receive(buffer, TAG + parity) for parity in (1, 0) for buffer in buffers[parity::2]]

    receives = start_receives() if started_first == "receives" else None
    sends = [pair.start_send(message, TAG + index % 2) for index, message in enumerate(messages)]
    pair.deliver_packet()
    pair.wait_for_transfers(pair.receiver, receives or start_receives())
    pair.wait_for_transfers(pair.sender, sends)
    for message, buffer, excess_bytes in zip(messages, buffers, excess_sizes, strict=True):
        assert buffer.tobytes() == message.tobytes() + bytes(excess_bytes)


@pytest.mark.parametrize("size_bytes", [LONG_TRANSFER_THRESHOLD_BYTES, ucx.SEGMENT_BYTES, 2 * ucx.SEGMENT_BYTES + 1])
def test_a_long_ucx_send_finishes_only_after_its_receive_has_started(size_bytes):
    with closing(create_ucx_pair()) as pair:
        message, buffer = generate_bytes(size_bytes), np.zeros(size_bytes, np.uint8)
        send = pair.start_send(message)
        pair.deliver_packet()
        assert not pair.sender.test(send)
        pair.wait_for_transfers(pair.receiver, [pair.start_receive(buffer)])
        pair.wait_for_transfers(pair.sender, [send])
        assert buffer.tobytes() == message.tobytes()


@pytest.mark.parametrize(("wmem_max", "expected"), [(4194304, "2097152"), (212992, None), (None, None)])
def test_ucx_sets_the_send_buffer_size_only_if_wmem_max_allows_the_largest(monkeypatch, tmp_path, wmem_max, expected):
    monkeypatch.setattr(ucx, "SYSCTL_DIRECTORY", tmp_path)
    for name, value in ("ipv4/tcp_wmem", "4096\t16384\t4194304"), ("core/wmem_max", wmem_max):
        if value:
            (tmp_path / name).parent.mkdir()
            (tmp_path / name).write_text(f"{value}\n")
    assert ucx._get_tcp_options().get("UCX_TCP_SNDBUF") == expected


def test_packets_arrive_in_order_for_all_sizes_and_kinds(pair):
    sizes = [0, *MESSAGE_SIZES] * 4
    packets = [(SENDER, seed % 3, generate_bytes(size_bytes, seed).tobytes()) for seed, size_bytes in enumerate(sizes)]
    for _, kind, packet in packets:
        pair.sender.send_packet(RECEIVER, kind, packet)
    assert [pair.progress_until(pair.receiver.receive_packet) for _ in packets] == packets


def test_a_cancelled_receive_is_never_written_and_discarding_finishes_the_send(pair):
    discarded_message, cancelled_buffer = generate_bytes(3_000_000), np.zeros(3_000_000, np.uint8)
    assert pair.receiver.cancel(pair.start_receive(cancelled_buffer))
    send = pair.start_send(discarded_message)
    pair.deliver_packet()
    pair.receiver.discard_unmatched(TAG)
    pair.wait_for_transfers(pair.sender, [send])
    message, buffer = generate_bytes(4, 1), np.zeros(4, np.uint8)
    receive = pair.start_receive(buffer)
    pair.wait_for_transfers(pair.sender, [pair.start_send(message)])
    pair.wait_for_transfers(pair.receiver, [receive])
    assert not cancelled_buffer.any()
    assert buffer.tobytes() == message.tobytes()


def test_ucx_ignores_malformed_data_and_a_rank_of_another_job():
    initial_ports = list_listening_ports()
    with closing(create_ucx_pair()) as pair:
        ports = list_listening_ports() - initial_ports
        assert len(ports) == 2
        buffer, foreign_message, message = np.zeros(64, np.uint8), generate_bytes(64, 1), generate_bytes(64, 2)
        receive = pair.start_receive(buffer)
        connections = [socket.create_connection(("127.0.0.1", port)) for port in ports for _ in range(3)]
        payloads = itertools.cycle([b"GET / HTTP/1.0\r\n\r\n", generate_bytes(9000).tobytes(), b"x"])
        for connection in connections:
            connection.sendall(next(payloads))
        with closing(ucx.UcxTransport(SENDER)) as foreign_sender:
            foreign_sender.set_peer_addresses({RECEIVER: pair.receiver.address}, JOB_KEY + 1)
            foreign_sender.send_packet(RECEIVER, PACKET_KIND, b"from another job")
            foreign_pair = TransportPair(foreign_sender, pair.receiver)
            foreign_pair.wait_for_transfers(foreign_sender, [foreign_pair.start_send(foreign_message)])
        pair.wait_for_transfers(pair.sender, [pair.start_send(message)])
        pair.wait_for_transfers(pair.receiver, [receive])
        for connection in connections:
            connection.close()
        assert buffer.tobytes() == message.tobytes()
        assert pair.receiver.receive_packet() is None
        assert pair.sender.disconnected_ranks == pair.receiver.disconnected_ranks == set()


def test_ucx_connects_only_on_demand_and_then_detects_that_its_peer_has_closed():
    initial_socket_count = len(psutil.Process().net_connections())
    pair = create_ucx_pair()
    with closing(pair.sender) as sender:
        assert len(psutil.Process().net_connections()) == initial_socket_count + 2  # the two listeners
        pair.receiver.close()
        sender.monitor_peer(RECEIVER)
        assert TransportPair(sender, sender).progress_until(lambda: sender.disconnected_ranks) == {RECEIVER}


@pytest.mark.parametrize("uses_rdma", [False, True])
@pytest.mark.parametrize("size_bytes", [1000, 3_000_000])
def test_a_read_only_buffer_is_copied_before_a_ucx_send_only_with_rdma(monkeypatch, tmp_path, size_bytes, uses_rdma):
    monkeypatch.setattr(sockets, "RDMA_DEVICE_DIRECTORY", tmp_path if uses_rdma else tmp_path / "absent")
    np.save(tmp_path / "message.npy", generate_bytes(size_bytes + 1))
    read_only, writable = np.load(tmp_path / "message.npy", mmap_mode="r")[1:], generate_bytes(size_bytes, 1)
    sent_addresses = set()

    def record_send(send, endpoint, address, *arguments):
        sent_addresses.add(address)
        return send(endpoint, address, *arguments)

    with closing(create_ucx_pair()) as pair:
        replace_ucx_function(pair.sender, "ucp_tag_send_nbx", record_send)
        sends, buffers = [pair.start_send(read_only), pair.start_send(writable)], np.zeros((2, size_bytes), np.uint8)
        pair.wait_for_transfers(pair.receiver, [pair.start_receive(buffer) for buffer in buffers])
        pair.wait_for_transfers(pair.sender, sends)
        pair.sender.uses_rdma = pair.receiver.uses_rdma = False  # over TCP, a flush waits for the peer's progress
    assert buffers.tobytes() == read_only.tobytes() + generate_bytes(size_bytes, 1).tobytes()
    assert writable.ctypes.data in sent_addresses
    assert (read_only.ctypes.data in sent_addresses) != uses_rdma


def test_ucx_flushes_an_rdma_endpoint_before_it_closes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "RDMA_DEVICE_DIRECTORY", tmp_path)
    pair, library, events = create_ucx_pair(), libucp.load(), []
    pair.deliver_packet()
    close_endpoint, statuses = library.ucp_ep_close_nbx, iter([UCS_INPROGRESS] * 3 + [UCS_OK])
    with monkeypatch.context() as patch:
        patch.setattr(library, "ucp_ep_flush_nbx", lambda *_: 1)  # a positive result is an unfinished request
        patch.setattr(
            library, "ucp_request_check_status", lambda _: events.append(next(statuses, UCS_OK)) or events[-1]
        )
        patch.setattr(library, "ucp_request_free", lambda _: None)
        patch.setattr(library, "ucp_ep_close_nbx", lambda *args: events.append("closed") or close_endpoint(*args))
        pair.sender.close()
    pair.receiver.close()
    assert events[:5] == [UCS_INPROGRESS] * 3 + [UCS_OK, "closed"]


@pytest.mark.parametrize("progress_count", range(1, 12, 2))
@pytest.mark.parametrize("closed_first", ["sender", "receiver"])
def test_either_end_of_ucx_can_close_in_the_middle_of_transfers(progress_count, closed_first):
    """There is little to assert, because UCX aborts the process if its endpoints are closed incorrectly."""
    pair, message, buffers = create_ucx_pair(), generate_bytes(500_000), np.zeros((30, 500_000), np.uint8)
    pair.receiver.send_packet(SENDER, PACKET_KIND, b"connect")
    pair.deliver_packet()
    pair.progress_until(pair.sender.receive_packet)
    for buffer in buffers:
        pair.start_send(message)
        pair.start_receive(buffer)
    for transport in [pair.receiver, pair.sender, pair.sender] * progress_count:
        transport.progress()
    closed_end, open_end = (pair.sender, pair.receiver) if closed_first == "sender" else (pair.receiver, pair.sender)
    closed_end.close()
    assert TransportPair(open_end, open_end).progress_until(lambda: open_end.disconnected_ranks)
    open_end.close()


def test_disconnecting_an_unresponsive_peer_releases_a_send_that_ucx_cannot_cancel():
    with closing(create_ucx_pair()) as pair:
        message = np.zeros(30_000_000, np.uint8)  # more than the socket's buffers hold
        pair.deliver_packet()
        send = pair.start_send(message)
        assert not pair.sender.cancel(send)
        pair.sender.disconnect_peer(RECEIVER)
        assert pair.sender.disconnected_ranks == {RECEIVER}
        assert pair.sender.cancel(send)


def test_ucx_destroys_its_worker_only_after_a_delayed_close_request_has_completed(monkeypatch):
    pair, library, events = create_ucx_pair(), libucp.load(), []
    pair.deliver_packet()
    close_endpoint, destroy_worker = library.ucp_ep_close_nbx, library.ucp_worker_destroy
    statuses = iter([UCS_INPROGRESS] * 5 + [UCS_OK])
    with monkeypatch.context() as patch:
        patch.setattr(library, "ucp_ep_close_nbx", lambda *arguments: max(1, close_endpoint(*arguments)))
        patch.setattr(library, "ucp_request_check_status", lambda _: events.append(next(statuses)) or events[-1])
        patch.setattr(library, "ucp_request_free", lambda _: events.append("freed"))
        patch.setattr(
            library, "ucp_worker_destroy", lambda worker: events.append("destroyed") or destroy_worker(worker)
        )
        pair.sender.close()
    pair.receiver.close()
    assert events[-8:] == [UCS_INPROGRESS] * 5 + [UCS_OK, "freed", "destroyed"]


def test_close_sockets_also_closes_an_rdma_device(monkeypatch, tmp_path):
    monkeypatch.setattr(sockets, "RDMA_DEVICE_DIRECTORY", tmp_path)
    earlier_sockets = sockets.list_open_sockets()
    with (tmp_path / "uverbs0").open("w") as device:
        sockets.close_sockets(sockets.list_open_sockets() - earlier_sockets)
        assert Path(f"/dev/fd/{device.fileno()}").readlink() == Path(os.devnull)


def test_ucx_is_notified_when_a_shared_range_is_discarded_or_unmapped():
    library = libucp.load()
    assert library.ucm_vm_munmap in job_file.unmap_listeners
    unmapped_ranges = []
    with closing(job_file.JobFile()) as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(job_file, "unmap_listeners", [lambda *arguments: unmapped_ranges.append(arguments)])
        os.ftruncate(file.descriptor, 1 << 16)
        memory = file.map_range(0, 1 << 16)
        expected = memory.ctypes.data, memory.nbytes
        job_file.discard_pages(memory)
        del memory
    assert unmapped_ranges.count(expected) == 2


@pytest.mark.parametrize(
    ("owner", "function_name", "run_operation"),
    [
        (ctypes, "PyDLL", libucp.load.__wrapped__),
        (os, "fstat", sockets.list_open_sockets),
        (Path, "read_text", ucx._get_tcp_options),
        (Path, "read_text", job_file._is_overcommit_strict.__wrapped__),
    ],
)
def test_a_signal_handlers_timeout_error_is_not_treated_as_a_failed_system_call(owner, function_name, run_operation):
    with mock.patch.object(owner, function_name, side_effect=TimeoutError), pytest.raises(TimeoutError):
        run_operation()


LOADING_PROGRAM = """
import os, threading
from shoal.transport.net import ucx

def read_caught_signals():
    return [line for line in open("/proc/self/status") if line.startswith("SigCgt")]

threading.Thread().start()  # the first thread makes libc install two handlers of its own
initial_state = read_caught_signals(), dict(os.environ)
sender, receiver = ucx.UcxTransport(0), ucx.UcxTransport(1)
assert (read_caught_signals(), dict(os.environ)) == initial_state
for transport in sender, receiver:
    transport.set_peer_addresses({0: sender.address, 1: receiver.address}, 1)
sender.send_packet(1, 3, packet := os.urandom(2_000_000))
while not (arrival := receiver.receive_packet()):
    sender.progress(), receiver.progress()
assert arrival == (0, 3, packet)
print(*{line.split()[-1] for line in open("/proc/self/maps") if "libucp" in line})
"""


@pytest.mark.parametrize("build", ["wheel", "system"])
def test_ucx_is_found_and_changes_neither_signal_handlers_nor_the_environment(build):
    wheel_directory = str(Path(libucx.__file__).parent / "lib")
    environment = os.environ | ({"LD_LIBRARY_PATH": wheel_directory} if build == "wheel" else {})
    command = [sys.executable, "-c", LOADING_PROGRAM]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (0, "")
    if build == "system" and result.stdout.startswith(wheel_directory):
        pytest.skip("the system has no UCX: install Debian's libucx0")
    assert result.stdout.startswith(wheel_directory) == (build == "wheel")
