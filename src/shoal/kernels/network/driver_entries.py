"""The compiled methods of `TransportDriver`, which lock the transport between hosts and exchange packets over it.

A packet is a bytes object with a control message or a small message. An `@entry` docstring starts with the arguments.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    BYTES_SUBCLASS,
    PyErr_GetRaisedException,
    PyList_GetItem,
    PyList_SetSlice,
    PyLong_AsLong,
    PyObject_Size,
    PyObject_Vectorcall,
    PyTuple_GetItem,
    consume_integer,
    decref,
    discard_result,
    get_bytes_data,
    get_dict_item,
    get_none,
    get_size,
    get_true,
    has_type_flag,
    incref,
    raise_exception,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, return_none
from shoal.kernels.layout import (
    BLOCKED,
    CONTROL_PACKET,
    DONE,
    MESSAGE_PACKET,
    NULL,
    OK,
    PENDING,
    PROGRESSED,
    RAISED,
    RECV,
    Channel,
    MessageEnvelope,
    PyArrayObject,
    PyObject,
    RequestStruct,
    StatusCode,
    TransportDriverStruct,
    WordArray,
)
from shoal.kernels.messaging.matching import enqueue_on_channel
from shoal.kernels.messaging.packets import accept_packet
from shoal.kernels.primitives.events import notify_waiters
from shoal.kernels.primitives.lists import insert_node, remove_node
from shoal.kernels.primitives.strides import copy_view_range
from shoal.kernels.toolchain.declarations import entry, kernel
from shoal.kernels.upcalls import NetworkUpcalls, TransportUpcalls, bind_upcall

send_packet, receive_packet = bind_upcall(TransportUpcalls.send_packet), bind_upcall(TransportUpcalls.receive_packet)
progress_transport = bind_upcall(TransportUpcalls.progress)
open_channel, poll_peers = bind_upcall(NetworkUpcalls.open_channel), bind_upcall(NetworkUpcalls.poll_peers)
handle_control_packet = bind_upcall(NetworkUpcalls.handle_control_packet)
handle_transport_error = bind_upcall(NetworkUpcalls.handle_transport_error)
start_message_transfer = bind_upcall(NetworkUpcalls.start_transfer)
confirm_connections = bind_upcall(NetworkUpcalls.confirm_connections)


@kernel
def lock_transport(driver: TransportDriverStruct) -> StatusCode:
    """Acquire the lock and return DONE, or return RAISED if a signal handler raises during the wait.

    Return BLOCKED, without the lock, if the transport is closed or this thread is using it, as in a signal handler.
    """
    if discard_result(PyObject_Vectorcall(driver.acquire_lock, NULL, 0, NULL)) == RAISED:
        return RAISED
    if driver.is_in_use or driver.is_closed:
        decref(PyObject_Vectorcall(driver.release_lock, NULL, 0, NULL))
        return BLOCKED
    driver.is_in_use = driver.was_used = True
    return DONE


@kernel
def unlock_transport(driver: TransportDriverStruct, result: PyObject) -> PyObject:
    """Unlock and return `result`. If `result` is NULL, first pass the exception to `handle_transport_error`."""
    if not result:
        error = PyErr_GetRaisedException()
        result = handle_transport_error(driver.network, error)
        decref(error)
    driver.is_in_use = False
    error = NULL if result else PyErr_GetRaisedException()
    decref(PyObject_Vectorcall(driver.release_lock, NULL, 0, NULL))
    if error:
        raise_exception(error)
        decref(error)
    return result


@kernel
def start_remote_transfer(driver: TransportDriverStruct, request: RequestStruct) -> StatusCode:
    """Start the transfer of a large message's payload, unless `request` has been aborted since it was queued."""
    if request.pending_status != PENDING:
        return OK
    channel = request.channel
    insert_node(channel.active_transfers, request.entry.node, request, NULL)
    context, is_send = request.comm.context, request.kind < RECV  # the kinds of send precede RECV
    address, size_bytes = request.buffer_address, request.transfer_bytes
    return discard_result(
        start_message_transfer(driver.network, request, context, channel.global_rank, is_send, address, size_bytes)
    )


@kernel
def send_queued_packets(driver: TransportDriverStruct) -> StatusCode:
    """Send the packets and large messages in `driver.outgoing_packets`. Return BLOCKED, PROGRESSED or RAISED."""
    status = BLOCKED
    while get_size(driver.outgoing_packets):
        item = PyList_GetItem(driver.outgoing_packets, 0)
        if has_type_flag(item, BYTES_SUBCLASS):
            destination = cast(MessageEnvelope, get_bytes_data(item)).label >> 32  # the high half is a global rank
            status = discard_result(send_packet(driver.transport, destination, MESSAGE_PACKET, item))
        else:
            status = start_remote_transfer(driver, cast(RequestStruct, item))
        if status == RAISED:
            return RAISED
        # Remove the item after sending it, so that an empty list means that every packet has been sent.
        PyList_SetSlice(driver.outgoing_packets, 0, 1, NULL)
        status = PROGRESSED
    return status


@kernel
def dispatch_packet(driver: TransportDriverStruct, arrival: PyObject) -> StatusCode:
    """Pass `arrival`, a tuple (sender, kind, packet), to the control handler or to the sender's message channel."""
    sender, packet = PyLong_AsLong(PyTuple_GetItem(arrival, 0)), PyTuple_GetItem(arrival, 2)
    if PyLong_AsLong(PyTuple_GetItem(arrival, 1)) == CONTROL_PACKET:
        return discard_result(handle_control_packet(driver.network, sender, packet))
    cached_address = incref(get_dict_item(driver.channel_addresses, sender))
    channel_address = consume_integer(cached_address or open_channel(driver.network, sender))
    return RAISED if channel_address == RAISED else accept_packet(cast(Channel, channel_address), packet)


@kernel
def exchange_packets(driver: TransportDriverStruct) -> PyObject:
    """Send and receive packets. Return a new reference to a bool, whether anything progressed, or NULL on error."""
    status = send_queued_packets(driver)
    event_count = RAISED if status == RAISED else consume_integer(progress_transport(driver.transport))
    if event_count == RAISED:
        return NULL
    has_progressed = status == PROGRESSED or event_count != 0
    while True:
        arrival = receive_packet(driver.transport)
        if arrival == get_none():
            break
        status = dispatch_packet(driver, arrival) if arrival else RAISED
        decref(arrival)
        if status == RAISED:
            return NULL
        has_progressed = True
    decref(arrival)
    if driver.needs_poll or PyObject_Size(driver.disconnected_ranks) != driver.known_disconnect_count:
        return poll_peers(driver.network, has_progressed)
    return PyBool_FromLong(has_progressed)


@entry
def driver_call_locked(self: TransportDriverStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(function): return `function()`, called with the transport locked, or None if it is closed or reentered."""
    status = lock_transport(self)
    if status != DONE:
        return return_none(status)
    return unlock_transport(self, PyObject_Vectorcall(args[0], NULL, 0, NULL))


@entry
def driver_progress(self: TransportDriverStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): send and receive packets. If anything progressed, wake this rank's waiters and return True."""
    status = lock_transport(self)
    if status != DONE:
        return return_none(status)
    result = unlock_transport(self, exchange_packets(self))
    if result == get_true():
        notify_waiters(self.events_address)
    return result


@entry
def driver_flush_messages(self: TransportDriverStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): send the packets that have been queued for other hosts."""
    status = lock_transport(self) if get_size(self.outgoing_packets) else BLOCKED
    if status == DONE:
        status = discard_result(unlock_transport(self, return_none(send_queued_packets(self))))
    if status != RAISED and get_size(self.new_recipients):
        return confirm_connections(self.network)
    return return_none(status)


@entry
def function_copy_message_chunk(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(request, offset, chunk): pack bytes of a strided send into the array `chunk`, or unpack them for a receive."""
    request, chunk = cast(RequestStruct, args[0]), cast(PyArrayObject, args[2])
    is_receive = request.kind >= RECV
    copy_view_range(request.strided_view, PyLong_AsLong(args[1]), chunk.data, chunk.shape[0], is_receive)
    return incref(get_none())


@entry
def function_end_message_transfer(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(request, has_succeeded): end a large message's transfer. If not `has_succeeded`, its group has failed."""
    request = cast(RequestStruct, args[0])
    if request.entry.node.list == request.channel.active_transfers:
        remove_node(request.entry.node)
        if args[1] == get_true():
            enqueue_on_channel(request.comm.process, request, request.channel.finished_transfers)
    return incref(get_none())
