"""Validation of the arguments of sends, receives and probes, and their translation into a communicator's messages.

Messages are sent as bytes, because MPI lets the sender and the receiver describe them with different datatypes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from shoal.comm.communicator import Communicator, get_message_plan
from shoal.comm.request import CommRequest
from shoal.core.call import Buffer, MessageCall
from shoal.core.dtypes import BYTE, OBJECT, DType
from shoal.kernels.layout import RECV
from shoal.mpi.communicator import plan_caching
from shoal.mpi.communicator.rank_map import RankMap, parse_tag
from shoal.mpi.constants import ANY_SOURCE, ANY_TAG, PROC_NULL
from shoal.mpi.datatypes.buffer_spec import parse_region
from shoal.mpi.datatypes.region import Region
from shoal.mpi.request import CompletedRequest, fill_status, make_truncation_error
from shoal.mpi.status import Status, check_status

_PROC_NULL_SEND, _PROC_NULL_RECEIVE = CompletedRequest(), CompletedRequest(RECV)


class PreparedMessage(NamedTuple):
    """A validated message. `region` is None for a probe, and for a receive that allocates its own buffer."""

    call: MessageCall
    region: Region | None

    def make_buffer(self) -> tuple[Buffer, Callable[[Any], None] | None]:
        """Return the buffer to post. If a receive needs a contiguous copy, also return the function that unpacks it."""
        if (region := self.region) is None:
            return None, None
        if (view := region.get_view()) is not None:
            return view, None
        packed = region.pack()  # for a receive too, because a short message must leave the other elements unchanged
        if self.call.kind.endswith("send"):
            return packed, None
        return packed, lambda _: region.unpack(packed)

    def post(self, comm: Communicator) -> CommRequest:
        buffer, unpack = self.make_buffer()
        return comm.post_message(self.call, buffer, finish_hook=unpack)

    def post_copy(self, comm: Communicator) -> CommRequest:
        """Start to send a copy of the data, and return a request that is already complete."""
        assert self.region
        comm.post_message(self.call, self.region.pack().tobytes())
        return CompletedRequest()

    def make_starter(self, comm: Communicator) -> Callable[[], CommRequest]:
        """Return a function that posts this message at each call, for a persistent request."""
        if self.region is None or (view := self.region.get_view()) is None:
            return partial(self.post, comm)
        call = self.call
        plan = get_message_plan(call.kind, call.dtype)
        return partial(comm.start_message, plan, view, call.peer, call.tag, call.nbytes)


class MessageOperation(NamedTuple):
    """A message call of `kind`, such as "send" or "probe". `dtype` is BYTE if it takes a buffer, and else OBJECT."""

    kind: str
    dtype: DType

    def prepare(self, rank_map: RankMap, buf: Any, peer: int, tag: int) -> PreparedMessage:
        is_send = self.kind.endswith("send")
        region = parse_region(buf, writable=not is_send) if self.dtype is BYTE else None
        peer_parameter = "dest" if is_send else "source"
        peer_rank = None if peer == ANY_SOURCE and not is_send else rank_map.resolve_peer(peer, peer_parameter)
        parsed_tag = None if tag == ANY_TAG and not is_send else parse_tag(tag)
        dtype, size_bytes = (region.typemap.byte_dtype, region.nbytes) if region else (self.dtype, 0)
        return PreparedMessage(MessageCall(self.kind, dtype, size_bytes, peer_rank, parsed_tag), region)

    def run(self, comm: Communicator, rank_map: RankMap, is_async: bool, arguments: list[Any]) -> CommRequest:
        """Post the message that `arguments` describe, wait unless `is_async`, and return the request.

        `arguments` are `self`, the buffer, the peer and the tag, and optionally a receive's `Status` or None. In an
        exchange, such as `Sendrecv`, a send's four arguments follow. Neither message is posted unless both are valid.
        """
        _, buf, peer, tag, *optional_arguments = arguments
        status = optional_arguments.pop(0) if optional_arguments else None
        if status is not None:
            check_status(status)
        message = send_request = None
        if peer != PROC_NULL:
            message = self.prepare(rank_map, buf, peer, tag)
            # Cache no plan for an empty buffer. It may be None, for which compiled code would allocate a buffer.
            if not rank_map.is_inter and (message.region is None or message.region.nbytes):
                plan_caching.cache_message_plan(comm, arguments, message.call)
        if optional_arguments and rank_map.is_inter:
            send_request = SEND.run(comm, rank_map, is_async=True, arguments=optional_arguments)
        elif optional_arguments:
            send_request = comm.start_spec_message(*optional_arguments)
        if message is None:
            request: CommRequest = _PROC_NULL_SEND if self.kind.endswith("send") else _PROC_NULL_RECEIVE
        else:
            request = message.post(comm)
        if not is_async:
            request.wait_for_value()
            self.finish_receive(request, status)
            if send_request is not None:
                send_request.wait_for_value()
        return request

    def finish_receive(self, request: CommRequest, status: Status | None = None) -> None:
        """Fill in `status` unless it is None, and raise if the message of `request` was longer than its buffer."""
        if status is not None:
            fill_status(request, status)
        if request.nbytes > request.capacity_bytes:
            raise make_truncation_error(request)


SEND, SYNCHRONOUS_SEND = MessageOperation("send", BYTE), MessageOperation("ssend", BYTE)
# "recv_up_to" receives a message of any length, truncated to the buffer if there is one.
RECEIVE, RECEIVE_PICKLE = MessageOperation("recv_up_to", BYTE), MessageOperation("recv_up_to", OBJECT)
PROBE, MATCHED_PROBE = MessageOperation("probe", OBJECT), MessageOperation("mprobe", OBJECT)
