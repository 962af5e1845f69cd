"""GPU collectives that are staged through pinned host memory and executed by the CPU's collectives.

A block is the data that a rank sends to or receives from one rank, and a chunk is one index range of every block.
While the ranks exchange one chunk, the next is downloaded to the host, and the previous is uploaded to the GPU.
"""

from itertools import accumulate

import torch
from torch import Tensor

from shoal.core.call import Call, CallBuilder, Steps
from shoal.torch.gpu.comparison import GPU_DETAIL, check_matching_calls
from shoal.torch.gpu.device import Device, Event
from shoal.torch.gpu.operands import GpuOperands, clip_counts
from shoal.torch.operations.tensor_calls import TensorCall

CHUNK_BYTES = 4 << 20
BUFFER_COUNT = 3  # one each for the chunks that are being downloaded, exchanged and uploaded


def check_not_capturing(device: Device, staging_reason: str) -> None:
    if device.is_capturing():
        raise ValueError(
            f"a graph cannot capture this call, which needs the host because {staging_reason}: "
            "make the call outside the graph"
        )


class StagedPath:
    """A group's pinned memory and copy streams. The group's communicator runs one call at a time."""

    is_stream_ordered = False

    def __init__(self, device: Device, builder: CallBuilder) -> None:
        self._device, self._builder = device, builder
        self._download_stream, self._upload_stream = device.create_stream(), device.create_stream()
        self._memory: Tensor | None = None

    def supports_call(self, call: Call) -> bool:
        return True

    def execute_call(self, tensor_call: TensorCall) -> Steps[None]:
        call, *_ = tensor_call
        max_block_length = yield from check_matching_calls(self._builder, call)
        operands = GpuOperands(tensor_call, self._builder.rank)
        self._download_stream.wait_event(self._device.get_current_stream().record_event())
        try:
            yield from self._exchange_chunks(operands, max_block_length)
        finally:  # the copies must finish before `operands` is released
            self._download_stream.synchronize()
            self._upload_stream.synchronize()
        operands.write_outputs()

    def _exchange_chunks(self, operands: GpuOperands, max_block_length: int) -> Steps[None]:
        call, device = operands.call, self._device
        row_bytes = call.dtype.itemsize * (1 if call.is_in_place else self._builder.size)  # one element of every block
        chunk_length = max(1, min(max_block_length, CHUNK_BYTES // row_bytes))
        chunk_starts = range(0, max(1, max_block_length), chunk_length)
        sources, targets = operands.split_source(), operands.split_target()
        buffers = self._get_staging_buffers(chunk_length * row_bytes)
        upload_events: list[Event] = []

        def pair_with_host_memory(blocks: list[Tensor], chunk_index: int, host: Tensor) -> list[tuple[Tensor, Tensor]]:
            """Return each block's bytes in chunk `chunk_index`, with the slice of `host` that stages them."""
            start = chunk_starts[chunk_index]
            segments = [block[start : start + chunk_length].view(torch.uint8) for block in blocks]
            segment_ends = zip(segments, accumulate(map(len, segments)), strict=True)
            return [(segment, host[end - len(segment) : end]) for segment, end in segment_ends if len(segment)]

        def start_download(chunk_index: int) -> Event:
            if chunk_index >= BUFFER_COUNT:  # wait until the previous chunk in this buffer has been uploaded
                upload_events[chunk_index - BUFFER_COUNT].synchronize()
            host_input, _ = buffers[chunk_index % BUFFER_COUNT]
            for segment, host in pair_with_host_memory(sources, chunk_index, host_input):
                device.start_copy(host, segment, self._download_stream)
            return self._download_stream.record_event()

        download_event = start_download(0)
        for chunk_index, start in enumerate(chunk_starts):
            download_event.synchronize()
            if chunk_index + 1 < len(chunk_starts):
                download_event = start_download(chunk_index + 1)
            host_input, host_output = buffers[chunk_index % BUFFER_COUNT]
            if call.is_in_place:
                host_output = host_input
            chunk_call = call._replace(
                send_counts=clip_counts(call.send_counts, start, chunk_length),
                recv_counts=clip_counts(call.recv_counts, start, chunk_length),
                detail=f"a chunk of a call {GPU_DETAIL}",
            )
            yield chunk_call, host_input.data_ptr(), host_output.data_ptr()
            for target, host in pair_with_host_memory(targets, chunk_index, host_output):
                device.start_copy(target, host, self._upload_stream)
            upload_events.append(self._upload_stream.record_event())

    def _get_staging_buffers(self, nbytes: int) -> Tensor:
        """Return BUFFER_COUNT pairs of pinned input and output buffers of at least `nbytes` each."""
        if self._memory is None or self._memory.shape[-1] < nbytes:
            # A power of two, so that every dtype is aligned and the slow pinned allocation is seldom repeated.
            capacity_bytes = 1 << (nbytes - 1).bit_length()
            self._memory = self._device.allocate_pinned(BUFFER_COUNT * 2 * capacity_bytes).view(BUFFER_COUNT, 2, -1)
        return self._memory
