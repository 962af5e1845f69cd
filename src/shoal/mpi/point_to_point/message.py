"""Probes, and `MPI.Message`: a message that a matched probe has reserved for one receive."""

from typing import Any, NamedTuple, Self

from shoal.kernels.layout import RECV
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.constants import ANY_SOURCE, ANY_TAG, ERR_REQUEST
from shoal.mpi.handle import MPIHandle, create_predefined_handle
from shoal.mpi.point_to_point.operations import MATCHED_PROBE, RECEIVE, RECEIVE_PICKLE, MessageOperation
from shoal.mpi.request import CompletedRequest, Request, fill_status, is_orphaned_receive, wrap_request
from shoal.mpi.status import Status, check_status


def run_probe(
    context: CommContext, operation: MessageOperation, source: int, tag: int, status: Status | None, is_blocking: bool
) -> Any:
    """Return the request of a probe that has found a message, or None if a nonblocking one has found none."""
    probe = context.start_message(operation, None, source, tag, status)  # validates `status` without setting it
    if not is_blocking:
        is_done = probe.status or probe.test()  # a pending request has status 0
        if (not is_done and probe.cancel()) or is_orphaned_receive(probe):  # `cancel` fails if a message just matched
            return None
    probe.wait_for_value()
    if status is not None:
        fill_status(probe, status)
    return probe


class MatchedProbe(NamedTuple):
    """The state of an `MPI.Message`: a completed probe `request`, which holds the message."""

    context: CommContext
    request: Any
    keepalive: object  # keeps the communicator open after `Comm.Free`


class Message(MPIHandle):
    _error_class = ERR_REQUEST

    @classmethod
    def Probe(cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None) -> Self:
        probe = run_probe(comm._context, MATCHED_PROBE, source, tag, status, is_blocking=True)
        return cls._from_probe(comm._context, probe)

    @classmethod
    def Iprobe(
        cls, comm: Any, source: int = ANY_SOURCE, tag: int = ANY_TAG, status: Status | None = None
    ) -> Self | None:
        probe = run_probe(comm._context, MATCHED_PROBE, source, tag, status, is_blocking=False)
        return None if probe is None else cls._from_probe(comm._context, probe)

    probe, iprobe = Probe, Iprobe

    def Recv(self, buf: Any, status: Status | None = None) -> None:
        check_status(status)
        self._start_receive(RECEIVE, buf).Wait(status)

    def Irecv(self, buf: Any) -> Request:
        return self._start_receive(RECEIVE, buf)

    def recv(self, status: Status | None = None) -> Any:
        check_status(status)
        return self._start_receive(RECEIVE_PICKLE, None).wait(status)

    def irecv(self) -> Request:
        return self._start_receive(RECEIVE_PICKLE, None)

    @classmethod
    def _from_probe(cls, context: CommContext, probe: Any) -> Self:
        if isinstance(probe, CompletedRequest):
            return cls._wrap(_NO_PROC)
        return cls._wrap(MatchedProbe(context, probe, context.keepalive))

    def _start_receive(self, operation: MessageOperation, buf: Any) -> Request:
        if self._checked_target is _NO_PROC:
            request = CompletedRequest(RECV)
        else:
            context, probe, _ = self._target
            message = operation.prepare(context.rank_map, buf, ANY_SOURCE, ANY_TAG)
            request = context.get_communicator().receive_matched(probe, message.call, *message.make_buffer())
        if self is not MESSAGE_NO_PROC:
            self._target = None
        return wrap_request(request)


_NO_PROC = object()  # the target of a message from PROC_NULL
MESSAGE_NULL = create_predefined_handle("MESSAGE_NULL", Message)
MESSAGE_NO_PROC = create_predefined_handle("MESSAGE_NO_PROC", Message, _NO_PROC)
