"""The channels that transfer GPU messages between two ranks: through host memory, or through NCCL.

A transfer is one send or receive of a GPU tensor. It uses up to three CPU messages:

1. The header: a one-byte message that is sent with the caller's tag.
2. The payload: the tensor's bytes if staged through host memory, or with NCCL a description of its dtype and length.
3. The acknowledgment (ack), only with NCCL: one byte by which the receiver reports that it has posted its receive.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shoal.comm.communicator import Communicator, FinishHook
from shoal.comm.request import CommRequest
from shoal.core.call import MessageCall
from shoal.core.dtypes import BYTE, DType
from shoal.core.errors import Error
from shoal.core.failure import Failure, FailureKind
from shoal.torch.gpu.device import Device, Event, Stream
from shoal.torch.gpu.nccl import collectives, launch_order
from shoal.torch.gpu.nccl.communicator import NcclCommunicator
from shoal.torch.gpu.operands import copy_to_outputs, flatten_tensor, prepare_receive_buffer
from shoal.torch.gpu.staging import check_not_capturing
from shoal.torch.gpu.work import Completion, GpuWork

# These bits distinguish a message's payload and its ack from its header. torch's tags have 32 bits.
PAYLOAD_TAG_BIT, ACK_TAG_BIT = 1 << 62, 1 << 61
DESCRIPTION_BYTES = 96


class GpuTransfer(NamedTuple):
    """A send or a receive whose `header` has been posted."""

    message: MessageCall
    peer: int
    tag: int
    tensor: Tensor
    work: GpuWork
    header: CommRequest

    @property
    def is_send(self) -> bool:
        return self.message.kind == "send"

    def post_payload(self, comm: Communicator, buffer: np.ndarray, dtype: DType, finish_hook: FinishHook) -> None:
        """Send or receive `buffer` as part of `work`. A receive calls `finish_hook` once `buffer` is written."""
        tag = self.tag ^ PAYLOAD_TAG_BIT
        finish_hook = None if self.is_send else finish_hook
        payload_request = post_buffer(comm, self.message.kind, self.peer, tag, buffer, dtype, finish_hook)
        self.work._requests += [self.header, payload_request]

    def post_ack(self, comm: Communicator) -> CommRequest:
        """Post the send of the ack on the message's receiver, or the receive of the ack on its sender."""
        kind = "recv" if self.is_send else "send"
        return post_buffer(comm, kind, self.peer, self.tag ^ ACK_TAG_BIT, np.zeros(1, np.uint8), BYTE)


class GpuChannel(Protocol):
    def start_transfers(self, transfers: Sequence[GpuTransfer]) -> None:
        """Start a batch of `transfers` with one peer, after the work on the current stream."""

    def wait_for_peer(self) -> None:
        """Wait until the peer has posted the matching send or receive of every launched NCCL kernel."""


class StagedChannel:
    """Messages through pinned host memory. A received message is copied to its tensor on `stream`."""

    def __init__(self, comm: Communicator, device: Device, stream: Stream) -> None:
        self._comm, self._device, self._stream = comm, device, stream

    def start_transfers(self, transfers: Sequence[GpuTransfer]) -> None:
        check_not_capturing(self._device, "the sender and the receiver have no NCCL communicator")
        for transfer in transfers:
            self._start_transfer(transfer)

    def wait_for_peer(self) -> None:
        pass

    def _start_transfer(self, transfer: GpuTransfer) -> None:
        device = self._device
        current_stream = device.get_current_stream()
        host_buffer = device.allocate_pinned(transfer.message.nbytes)
        if transfer.is_send:
            device.start_copy(host_buffer, flatten_tensor(transfer.tensor).view(torch.uint8), current_stream)
            current_stream.synchronize()
        write_tensor = partial(self._write_tensor, transfer.tensor, host_buffer, current_stream.record_event())
        transfer.post_payload(self._comm, host_buffer.numpy(), transfer.message.dtype, write_tensor)

    def _write_tensor(self, tensor: Tensor, host_buffer: Tensor, ready_event: Event, _: CommRequest) -> None:
        stream = self._stream
        stream.wait_event(ready_event)
        with self._device.use_stream(stream):
            target = prepare_receive_buffer([tensor], tensor)
            self._device.start_copy(target.view(torch.uint8), host_buffer, stream)
            stream.synchronize()
            copy_to_outputs([tensor], target)
        stream.synchronize()


class NcclChannel:
    """Messages through the NCCL communicator of two ranks, which matches them by order and does not check lengths.

    A batch launches immediately, as one kernel: waiting until all messages matched would deadlock a batch whose
    receive is the reply to its send. A receive therefore uses scratch memory until its description has been checked.
    """

    def __init__(self, comm: Communicator, device: Device, communicator: NcclCommunicator, peer: int) -> None:
        self._comm, self._device, self._communicator, self._peer = comm, device, communicator, peer
        self._stream = device.create_stream()
        # A copy must not queue behind later kernels, which may wait for the reply to the copied message. Streams of
        # high priority (-1) come from a separate pool, so this one is never also a stream of kernels.
        self._copy_stream = device.create_stream(priority=-1)
        self._message_counts: Counter[str] = Counter()  # by kind: "send" or "recv"
        self._unmatched_requests: set[CommRequest] = set()

    def start_transfers(self, transfers: Sequence[GpuTransfer]) -> None:
        device = self._device
        peer_index = int(self._peer > self._comm.rank)  # the peer's rank in the pair's NCCL communicator
        launch_order.wait_for_launches(launch_order.list_unlaunched_calls(comm=None))  # of every group
        self._stream.wait_event(device.get_current_stream().record_event())
        with device.use_stream(self._stream):
            buffers = [
                flatten_tensor(transfer.tensor)
                if transfer.is_send
                else transfer.tensor.data.new_empty(transfer.message.length)
                for transfer in transfers
            ]
            with self._communicator.track_launch(call=None) as backend:
                messages = [(transfer.message, buffer) for transfer, buffer in zip(transfers, buffers, strict=True)]
                collectives.enqueue_messages(backend, messages, peer_index)
        kernel_completion = Completion(self._stream)
        kernel_completion.record_event()
        for transfer, buffer in zip(transfers, buffers, strict=True):
            self._post_description(transfer, buffer, kernel_completion)

    def wait_for_peer(self) -> None:
        for request in list(self._unmatched_requests):
            with suppress(Error):
                request.result()

    def _post_description(self, transfer: GpuTransfer, buffer: Tensor, kernel_completion: Completion) -> None:
        """Post the description and ack of `transfer`. A receive copies from `buffer` if the descriptions match."""
        comm, message, work = self._comm, transfer.message, transfer.work
        self._message_counts[message.kind] += 1
        expected = f"{message.dtype.name}[{message.length}] as GPU message {self._message_counts[message.kind]}"
        description = pad_text(expected.encode(), DESCRIPTION_BYTES)
        completion = kernel_completion if transfer.is_send else Completion(self._copy_stream)
        work.completions.append(completion)
        self._device.record_stream(transfer.tensor, completion.stream)

        def deliver_message(_: CommRequest) -> None:
            _check_description(comm, transfer, description, expected)
            assert kernel_completion.event
            self._copy_stream.wait_event(kernel_completion.event)
            self._device.record_stream(buffer, self._copy_stream)
            with self._device.use_stream(self._copy_stream), self._communicator.track_launch(message):
                copy_to_outputs([transfer.tensor], buffer)
            completion.record_event()

        transfer.post_payload(comm, description, BYTE, deliver_message)
        ack = transfer.post_ack(comm)
        if transfer.is_send:
            work.ack_requests.append(ack)
        match_request = ack if transfer.is_send else transfer.header
        match_request.timeout = comm.timeout  # set explicitly, because the program may never wait for this request
        self._unmatched_requests.add(match_request)
        match_request.add_completion_hook(partial(self._unmatched_requests.discard, match_request))


def _check_description(comm: Communicator, transfer: GpuTransfer, description: np.ndarray, expected: str) -> None:
    """Fail the group unless the sender's `description` equals `expected`. Raise if the group has failed."""
    actual = description.tobytes().rstrip().decode()
    if actual != expected:
        sender, receiver = comm.ranks[transfer.peer], comm.ranks[comm.rank]
        cause = f'rank {sender} sent {actual} to rank {receiver} in group "{comm.name}"'
        advice = "Receive GPU tensors in the order in which they are sent, with the same dtypes and lengths."
        detail = f"Rank {receiver} received it into {expected}, with tag {transfer.tag}."
        comm.fail_group(Failure(FailureKind.CALL_MISMATCH, [sender], cause, advice, [detail]))
    comm.check_usable()


def post_buffer(
    comm: Communicator, kind: str, peer: int, tag: int, buffer: np.ndarray, dtype: DType, finish_hook: FinishHook = None
) -> CommRequest:
    message = MessageCall(kind, dtype, buffer.nbytes // dtype.itemsize, peer, tag)
    return comm.post_message(message, buffer, None, finish_hook)


def pad_text(text: bytes, nbytes: int) -> np.ndarray:
    """Return a writable array of `nbytes` that holds `text`, followed by spaces."""
    return np.frombuffer(bytearray(text.ljust(nbytes)), np.uint8)
