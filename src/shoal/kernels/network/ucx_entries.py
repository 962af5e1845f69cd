"""The compiled methods of `UcxTransport`, which run for every transfer and packet. They hold the GIL.

A transfer's handle is UCX's request: 0 if it finished immediately, and a negative status if it failed immediately. From
LONG_TRANSFER_THRESHOLD_BYTES, or for an RDMA send from read-only memory, the handle is a `SegmentedTransfer`.

A packet is a message that needs no posted receive. UCX can fail one request and keep its endpoint, as when it cannot
register a buffer. To detect such a loss, a packet's tag includes a sequence number, counted per peer and packet kind.
"""

from collections.abc import Callable
from typing import cast

from numba import types

from shoal.kernels.cpython.cpython_api import (
    LONG_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyLong_AsLong,
    PyLong_FromLong,
    create_triple,
    decref,
    discard_result,
    get_bytes_data,
    get_none,
    get_size,
    has_type_flag,
    incref,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, get_address_argument
from shoal.kernels.layout import (
    LONG_TRANSFER_THRESHOLD_BYTES,
    NULL,
    PACKET_KIND_COUNT,
    PACKET_TAG_COUNT,
    RAISED,
    UCS_ERR_CONNECTION_RESET,
    UCS_OK,
    UCX_RANK_BITS,
    Address,
    Int32,
    PyObject,
    UcxPeer,
    UcxTagInfo,
    UcxTransportStruct,
    WordArray,
)
from shoal.kernels.primitives.events import SYS_FUTEX
from shoal.kernels.toolchain.declarations import entry, external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, declare_indirect_call
from shoal.kernels.upcalls import UcxUpcalls, bind_upcall

FULL_TAG_MASK = -1
REMOVE_MESSAGE = 1  # the `remove` argument of `ucp_tag_probe_nb`
RANK_MASK = (1 << UCX_RANK_BITS) - 1
ANY_PACKET_MASK = -(PACKET_TAG_COUNT << UCX_RANK_BITS)  # ignores the sender, and the tag bits that vary among packets
MIN_REGISTERED_BYTES = 128  # UCX copies a shorter message instead of registering its buffer for RDMA
FUTEX_WAKE_OP_PRIVATE = 133
FUTEX_ADD_ZERO = 1 << 28  # FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0)
call_ucx: Callable[..., int] = declare_indirect_call(6, types.int64)  # (address, six arguments padded with 0)
call_syscall: Callable[..., int] = declare_indirect_call(7, types.int64)
monitor_peer, raise_transfer_error = bind_upcall(UcxUpcalls.monitor_peer), bind_upcall(UcxUpcalls.raise_transfer_error)
send_segments, receive_segments = bind_upcall(UcxUpcalls.send_segments), bind_upcall(UcxUpcalls.receive_segments)
test_segments = bind_upcall(UcxUpcalls.test_segments)
defer_sent_packet = bind_upcall(UcxUpcalls.defer_sent_packet)
defer_received_packet = bind_upcall(UcxUpcalls.defer_received_packet)
poll_deferred_packets = bind_upcall(UcxUpcalls.poll_deferred_packets)


@external
def PySet_Contains(items: PyObject, item: PyObject) -> Int32: ...
@external
def PySet_Add(items: PyObject, item: PyObject) -> Int32: ...


@kernel
def decode_status(register: int) -> int:
    """Sign-extend the `ucs_status_t`, an int8, in the low byte of `register`. C leaves the other bits undefined."""
    return register << 56 >> 56


@kernel
def encode_tag(transport: UcxTransportStruct, tag: int, sender: int) -> int:
    return (tag ^ transport.tag_key) << UCX_RANK_BITS | sender


@kernel
def compute_packet_tag(kind: int, sequence_number: int) -> int:
    return (sequence_number * PACKET_KIND_COUNT + kind) & (PACKET_TAG_COUNT - 1)


@kernel
def is_read_only(transport: UcxTransportStruct, address: Address) -> bool:
    """Return whether the page at `address` is write-protected, by having Linux atomically add 0 to a word there."""
    futex, word = allocate_stack_words(), address & -4
    return call_syscall(transport.libc_syscall, SYS_FUTEX, futex, FUTEX_WAKE_OP_PRIVATE, 0, 0, word, FUTEX_ADD_ZERO) < 0


@kernel
def send_tagged(
    transport: UcxTransportStruct, rank: PyObject, tag: int, ready_flag: int, address: Address, size_bytes: int
) -> PyObject:
    """Start a send to the global rank `rank`, and connect to it if necessary. Return a new reference to its request.

    `ready_flag` is UCX_READY_FLAG for the empty message that reports a posted segmented receive, and otherwise 0.
    """
    global_rank = PyLong_AsLong(rank)
    peer = transport.peers[global_rank]
    if not peer.endpoint and discard_result(monitor_peer(transport, global_rank)) == RAISED:
        return NULL
    if PySet_Contains(transport.disconnected_ranks, rank):
        return PyLong_FromLong(UCS_ERR_CONNECTION_RESET)
    if peer.failed_status and peer.failed_tag == tag:  # this send would match the receive of the failed one
        return PyLong_FromLong(peer.failed_status)
    wire_tag, parameters = encode_tag(transport, tag, transport.global_rank | ready_flag), transport.request_parameters
    request = call_ucx(transport.ucp_tag_send_nbx, peer.endpoint, address, size_bytes, wire_tag, parameters, 0)
    if request < 0:
        peer.failed_tag, peer.failed_status = tag, request
    return PyLong_FromLong(request)


@kernel
def receive_tagged(transport: UcxTransportStruct, sender: int, tag: int, address: Address, size_bytes: int) -> PyObject:
    """Start a receive from the global rank `sender`. Return a new reference to its request."""
    wire_tag, parameters = encode_tag(transport, tag, sender), transport.request_parameters
    return PyLong_FromLong(
        call_ucx(transport.ucp_tag_recv_nbx, transport.worker, address, size_bytes, wire_tag, FULL_TAG_MASK, parameters)
    )


@kernel
def probe_tagged(transport: UcxTransportStruct, tag: int, mask: int, info: UcxTagInfo) -> Address:
    """Remove the next unexpected message whose tag equals `tag` under `mask`. Return it, or NULL."""
    wire_tag = encode_tag(transport, tag, 0)
    return Address(call_ucx(transport.ucp_tag_probe_nb, transport.worker, wire_tag, mask, REMOVE_MESSAGE, info, 0))


@kernel
def receive_probed(transport: UcxTransportStruct, message: Address, address: Address, size_bytes: int) -> int:
    parameters = transport.request_parameters
    return call_ucx(transport.ucp_tag_msg_recv_nbx, transport.worker, address, size_bytes, message, parameters, 0)


@kernel
def check_packet_sequence(transport: UcxTransportStruct, sender: int, tag: int, packet: PyObject) -> PyObject:
    """Return a new reference to (sender, kind, packet), or to None if an earlier packet of its kind was lost."""
    kind, counts = tag % PACKET_KIND_COUNT, transport.peers[sender].received_packet_counts
    if counts[kind] < 0 or tag != compute_packet_tag(kind, counts[kind]):
        counts[kind] = -1  # every later packet of this kind is dropped too
        return incref(get_none())
    counts[kind] += 1
    return create_triple(sender, kind, incref(packet))


@entry
def handle_endpoint_error(peer: UcxPeer, endpoint: Address, status: int) -> int:
    """Implement `ucp_err_handler_cb_t`. It runs no bytecode, so no other thread or signal handler can enter UCX."""
    peer.endpoint_status = decode_status(status)
    rank = PyLong_FromLong(peer.global_rank)
    if rank:
        PySet_Add(peer.disconnected_ranks, rank)
        decref(rank)
    return 0


@entry
def ucx_send(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(peer, tag, address, size_bytes): start a send, and return its handle."""
    tag, address, size_bytes = PyLong_AsLong(args[1]), get_address_argument(args[2]), PyLong_AsLong(args[3])
    needs_copy = self.uses_rdma and size_bytes >= MIN_REGISTERED_BYTES and is_read_only(self, address)
    if needs_copy or size_bytes >= LONG_TRANSFER_THRESHOLD_BYTES:
        return send_segments(self, PyLong_AsLong(args[0]), tag, address, size_bytes, needs_copy)
    return send_tagged(self, args[0], tag, 0, address, size_bytes)


@entry
def ucx_send_segment(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(peer, tag, ready_flag, address, size_bytes): start one send, and return its request. See `send_tagged`."""
    address, size_bytes = get_address_argument(args[3]), PyLong_AsLong(args[4])
    return send_tagged(self, args[0], PyLong_AsLong(args[1]), PyLong_AsLong(args[2]), address, size_bytes)


@entry
def ucx_receive(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(peer, tag, address, size_bytes): start a receive, and return its handle."""
    peer, tag = PyLong_AsLong(args[0]), PyLong_AsLong(args[1])
    address, size_bytes = get_address_argument(args[2]), PyLong_AsLong(args[3])
    if size_bytes >= LONG_TRANSFER_THRESHOLD_BYTES:
        return receive_segments(self, peer, tag, address, size_bytes)
    return receive_tagged(self, peer, tag, address, size_bytes)


@entry
def ucx_receive_segment(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(peer, tag, ready_flag, address, size_bytes): start one receive, and return its request."""
    sender, address = PyLong_AsLong(args[0]) | PyLong_AsLong(args[2]), get_address_argument(args[3])
    return receive_tagged(self, sender, PyLong_AsLong(args[1]), address, PyLong_AsLong(args[4]))


@entry
def ucx_test(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(handle): return whether the transfer has finished, and if so free it. Raise `TransferError` on failure."""
    if not has_type_flag(args[0], LONG_SUBCLASS):
        return test_segments(self, args[0])
    status = request = PyLong_AsLong(args[0])
    if request > 0:
        status = decode_status(call_ucx(self.ucp_request_check_status, request, 0, 0, 0, 0, 0))
        if status == UCS_OK:
            call_ucx(self.ucp_request_free, request, 0, 0, 0, 0, 0)
    return raise_transfer_error(self, status) if status < 0 else PyBool_FromLong(status == UCS_OK)


@entry
def ucx_progress(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): progress the UCX worker, and return the number of events."""
    return PyLong_FromLong(call_ucx(self.ucp_worker_progress, self.worker, 0, 0, 0, 0, 0) & 0xFFFFFFFF)  # a C unsigned


@entry
def ucx_send_packet(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(peer, kind, packet): send the bytes object `packet`, and retain it until the send finishes."""
    global_rank, kind, packet = PyLong_AsLong(args[0]), PyLong_AsLong(args[1]), args[2]
    counts = self.peers[global_rank].sent_packet_counts
    tag = compute_packet_tag(kind, counts[kind])
    counts[kind] += 1
    handle = send_tagged(self, args[0], tag, 0, get_bytes_data(packet), get_size(packet))
    if not handle:
        return NULL
    request = PyLong_AsLong(handle)
    decref(handle)
    return incref(get_none()) if request == UCS_OK else defer_sent_packet(self, request, global_rank, packet)


@entry
def ucx_receive_packet(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): return (sender, kind, packet) for the next packet that has arrived, or None."""
    info = cast(UcxTagInfo, allocate_stack_words())
    while True:
        message = probe_tagged(self, 0, ANY_PACKET_MASK, info)
        if not message:
            return poll_deferred_packets(self) if self.has_deferred_packets else incref(get_none())
        sender, tag = info.sender_tag & RANK_MASK, (info.sender_tag >> UCX_RANK_BITS) & (PACKET_TAG_COUNT - 1)
        packet = PyBytes_FromStringAndSize(NULL, info.length)
        if not packet:
            return NULL
        request = receive_probed(self, message, get_bytes_data(packet), info.length)
        if request == UCS_OK and sender < self.peer_count and not self.peers[sender].deferred_packet_count:
            arrival = check_packet_sequence(self, sender, tag, packet)
        else:
            arrival = defer_received_packet(self, request, sender, tag, packet)
        decref(packet)
        if arrival != get_none():
            return arrival
        decref(arrival)


@entry
def ucx_check_packet_sequence(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(sender, tag, packet): call `check_packet_sequence` for a packet whose receive did not finish immediately."""
    return check_packet_sequence(self, PyLong_AsLong(args[0]), PyLong_AsLong(args[1]), args[2])


@entry
def ucx_discard_unmatched(self: UcxTransportStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(tag): discard the unexpected messages with `tag`, or with any tag if there is no argument."""
    tag = PyLong_AsLong(args[0]) if arg_count else 0
    mask = ~RANK_MASK if arg_count else 0
    info = cast(UcxTagInfo, allocate_stack_words())
    while True:
        message = probe_tagged(self, tag, mask, info)
        if not message:
            return incref(get_none())
        request = receive_probed(self, message, NULL, 0)
        if request > 0:
            call_ucx(self.ucp_request_free, request, 0, 0, 0, 0, 0)
