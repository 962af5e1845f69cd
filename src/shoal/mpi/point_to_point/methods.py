"""The methods of `MPI.Comm` that send, receive and probe. Lower-case methods pickle Python objects."""

import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

from shoal.comm.request import CommRequest
from shoal.mpi.communicator.comm_handle import CommHandle, native_method
from shoal.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from shoal.mpi.datatypes.buffer_spec import parse_region
from shoal.mpi.datatypes.memory import buffer
from shoal.mpi.datatypes.pickling import pickle
from shoal.mpi.errors import make_unsupported_function
from shoal.mpi.point_to_point.message import Message, run_probe
from shoal.mpi.point_to_point.operations import PROBE, RECEIVE, RECEIVE_PICKLE, SEND, SYNCHRONOUS_SEND, MessageOperation
from shoal.mpi.request import CompletedRequest, Prequest, Request, wrap_request
from shoal.mpi.status import Status, check_status


class PointToPointMethods(CommHandle):
    """A ready send is implemented as a standard send, and a buffered send as a nonblocking send of a copy.

    As in mpi4py, a method must not call a subclass's override of another, so such a call names this class, not `self`.
    """

    @native_method
    def Send(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._context.run_message(SEND, buf, dest, tag)

    @native_method
    def Ssend(self, buf: Any, dest: int, tag: int = 0) -> None:
        self._context.run_message(SYNCHRONOUS_SEND, buf, dest, tag)

    def Bsend(self, buf: Any, dest: int, tag: int = 0) -> None:
        if dest != PROC_NULL:
            self._context.start_message(SEND, parse_region(buf, writable=False).pack().tobytes(), dest, tag)

    @native_method
    def Recv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> None:
        self._context.run_message(RECEIVE, buf, source, tag, status)

    @native_method
    def Isend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._context.start_message(SEND, buf, dest, tag))

    @native_method
    def Issend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._context.start_message(SYNCHRONOUS_SEND, buf, dest, tag))

    def Ibsend(self, buf: Any, dest: int, tag: int = 0) -> Request:
        PointToPointMethods.Bsend(self, buf, dest, tag)
        return wrap_request(CompletedRequest())

    @native_method
    def Irecv(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        return wrap_request(self._context.start_message(RECEIVE, buf, source, tag))

    def Sendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        self._context.run_exchange(RECEIVE, recvbuf, source, recvtag, status, SEND, sendbuf, dest, sendtag)

    def Isendrecv(
        self,
        sendbuf: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
    ) -> Request:
        # The returned request waits only for the receive, after which the program may reuse `sendbuf`. So send a copy.
        send_copy = None if dest == PROC_NULL else parse_region(sendbuf, writable=False).pack().tobytes()
        request = self._context.start_exchange(RECEIVE, recvbuf, source, recvtag, None, SEND, send_copy, dest, sendtag)
        return wrap_request(request)

    def Sendrecv_replace(
        self,
        buf: Any,
        dest: int,
        sendtag: int = 0,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> None:
        check_status(status)
        PointToPointMethods.Isendrecv(self, buf, dest, sendtag, buf, source, recvtag).Wait(status)

    def Isendrecv_replace(
        self, buf: Any, dest: int, sendtag: int = 0, source: int = ANY_SOURCE, recvtag: int = ANY_TAG
    ) -> Request:
        return PointToPointMethods.Isendrecv(self, buf, dest, sendtag, buf, source, recvtag)

    def Send_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._make_persistent_request(SEND, buf, dest, tag)

    def Ssend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        return self._make_persistent_request(SYNCHRONOUS_SEND, buf, dest, tag)

    def Bsend_init(self, buf: Any, dest: int, tag: int = 0) -> Prequest:
        if dest == PROC_NULL:
            return self._make_persistent_request(SEND, buf, dest, tag)
        context = self._context
        message = SEND.prepare(context.rank_map, buf, dest, tag)
        return Prequest._from_starter(partial(message.post_copy, context.get_communicator()), context.keepalive)

    def Recv_init(self, buf: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Prequest:
        return self._make_persistent_request(RECEIVE, buf, source, tag)

    Rsend, Irsend, Rsend_init = Send, Isend, Send_init
    Psend_init = Precv_init = make_unsupported_function("partitioned messages", "use Send_init and Recv_init")

    def Probe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return run_probe(self._context, PROBE, source, tag, status, is_blocking=True) is not None

    def Iprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> bool:
        return run_probe(self._context, PROBE, source, tag, status, is_blocking=False) is not None

    def Mprobe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Message:
        return Message.Probe(self, source, tag, status)

    def Improbe(self, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Message | None:
        return Message.Iprobe(self, source, tag, status)

    probe, iprobe, mprobe, improbe = Probe, Iprobe, Mprobe, Improbe

    # An object is sent as one message, its pickle. The receive allocates memory for it, so there is no size limit.
    # If the program passes a buffer, the pickle is also copied into it.

    def send(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._context.run_message(SEND, _serialize_message(obj, dest), dest, tag)

    def ssend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._context.run_message(SYNCHRONOUS_SEND, _serialize_message(obj, dest), dest, tag)

    def bsend(self, obj: Any, dest: int, tag: int = 0) -> None:
        self._context.start_message(SEND, _serialize_message(obj, dest), dest, tag)

    def recv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Any:
        if buf is not None:
            warnings.warn("recv's first argument, buf, is deprecated. Pass the sender's rank as source=", stacklevel=2)
            check_status(status)
            return PointToPointMethods.irecv(self, buf, source, tag).wait(status)
        request = self._context.run_message(RECEIVE_PICKLE, None, source, tag, status)
        return pickle.loads(request.payload) if request.nbytes else None

    def isend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._context.start_message(SEND, _serialize_message(obj, dest), dest, tag))

    def issend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        return wrap_request(self._context.start_message(SYNCHRONOUS_SEND, _serialize_message(obj, dest), dest, tag))

    def ibsend(self, obj: Any, dest: int, tag: int = 0) -> Request:
        PointToPointMethods.bsend(self, obj, dest, tag)
        return wrap_request(CompletedRequest())

    def irecv(self, buf: Any = None, source: int = ANY_SOURCE, tag: int = ANY_TAG) -> Request:
        context = self._context
        if buf is None or not (copy_pickle := _make_pickle_copier(buf, source)):
            return wrap_request(context.start_message(RECEIVE_PICKLE, None, source, tag))
        message = RECEIVE_PICKLE.prepare(context.rank_map, None, source, tag)
        return wrap_request(context.get_communicator().post_message(message.call, None, finish_hook=copy_pickle))

    def sendrecv(
        self,
        sendobj: Any,
        dest: int,
        sendtag: int = 0,
        recvbuf: Any = None,
        source: int = ANY_SOURCE,
        recvtag: int = ANY_TAG,
        status: Status | None = None,
    ) -> Any:
        data = _serialize_message(sendobj, dest)
        copy_pickle = None if recvbuf is None else _make_pickle_copier(recvbuf, source)
        request = self._context.run_exchange(RECEIVE_PICKLE, None, source, recvtag, status, SEND, data, dest, sendtag)
        if copy_pickle:
            copy_pickle(request)
        return pickle.loads(request.payload) if request.nbytes else None

    def _make_persistent_request(self, operation: MessageOperation, buf: Any, peer: int, tag: int) -> Prequest:
        context = self._context
        comm = context.get_communicator()
        if peer == PROC_NULL:
            return Prequest._from_starter(partial(context.start_message, operation, None, peer, tag), context.keepalive)
        message = operation.prepare(context.rank_map, buf, peer, tag)
        return Prequest._from_starter(message.make_starter(comm), context.keepalive)


def _serialize_message(obj: Any, dest: int) -> Any:
    """Return the pickle of `obj`, or None for PROC_NULL, to which a program may send an unpicklable object."""
    return None if dest == PROC_NULL else pickle._serialize(obj)


def _make_pickle_copier(buf: Any, source: int) -> Callable[[CommRequest], None] | None:
    """Return a function that copies a receive's pickle into `buf`, or None for an integer `buf` or for PROC_NULL."""
    if source == PROC_NULL or isinstance(buf, Integral):
        return None
    target = memoryview(buffer.frombuffer(buf))

    def copy_pickle(request: CommRequest) -> None:
        request.capacity_bytes = len(target)  # so that `Request.Wait` raises ERR_TRUNCATE for a longer message
        if size_bytes := min(request.nbytes, len(target)):
            target[:size_bytes] = memoryview(request.payload)[:size_bytes]

    return copy_pickle
