"""Conversion of a call's tensors to one flat input and one flat output on the same GPU.

A block is the data that is sent to or received from one rank.
"""

import torch
from torch import Tensor

from shoal.core.call import Call, Counts
from shoal.torch.operations.tensor_calls import TensorCall
from shoal.torch.operations.tensors import convert_dtype, copy_result, is_packed, list_tensors, pack_tensor


def alias_tensors(tensor_call: TensorCall) -> TensorCall:
    """Return `tensor_call` with aliases of its tensors, which a later assignment to `Tensor.data` does not affect."""
    call, inputs, outputs, scaling = tensor_call
    input_aliases = [tensor.detach() for tensor in list_tensors(inputs)]
    output_aliases = input_aliases if outputs is inputs else [tensor.detach() for tensor in list_tensors(outputs)]
    return call, input_aliases, output_aliases, scaling


def flatten_tensor(tensor: Tensor) -> Tensor:
    """Return the elements of `tensor` in one dimension, as a view if possible. Autograd does not track the result."""
    return pack_tensor(tensor).data.as_strided((tensor.numel(),), (1,))


def prepare_receive_buffer(tensors: list[Tensor], prototype: Tensor) -> Tensor:
    """Return a flat buffer for `tensors` with the dtype and device of `prototype`, as a view of them if possible."""
    if len(tensors) == 1 and tensors[0].dtype == prototype.dtype and is_packed(tensors[0]):
        return flatten_tensor(tensors[0])
    return torch.empty(sum(tensor.numel() for tensor in tensors), dtype=prototype.dtype, device=prototype.device)


def copy_to_outputs(tensors: list[Tensor], buffer: Tensor) -> None:
    """Copy `buffer` to `tensors`, unless `buffer` is a view of the only tensor."""
    if tensors and not (len(tensors) == 1 and tensors[0].data_ptr() == buffer.data_ptr()):
        for tensor, segment in zip(tensors, buffer.split([tensor.numel() for tensor in tensors]), strict=True):
            copy_result(tensor, segment.view(tensor.shape))


class GpuOperands:
    """The flat input and output of one call. Any copies are enqueued on the current stream.

    `source`, the input, is `target`, the output, in an in-place call. Otherwise they overlap only if one is this rank's
    block of the other.
    """

    def __init__(self, tensor_call: TensorCall, rank: int) -> None:
        call, input_tensors, output_tensors, self._scaling = tensor_call  # scaling is for PREMUL_SUM and integer AVG
        self.outputs = list_tensors(output_tensors)
        inputs = [flatten_tensor(tensor) for tensor in list_tensors(input_tensors)]
        if not inputs:
            source = prepare_receive_buffer(self.outputs if call.is_in_place else [], prototype=self.outputs[0])
        elif len(inputs) == 1:
            source = inputs[0]
        else:
            source = torch.cat([block.view(torch.uint8) for block in inputs]).view(inputs[0].dtype)
        if self._scaling:
            source = self._scaling.scale_input(source)
        target = source if call.is_in_place else prepare_receive_buffer(self.outputs, source)
        if not call.is_in_place and _has_unsupported_overlap(call, source, target, rank):
            source = source.clone()
        self.call = call._replace(dtype=convert_dtype(source.dtype))
        self.source, self.target = source, target

    def split_source(self) -> list[Tensor]:
        """Return the input block for each rank, or a single block if every rank is sent the same data."""
        return _split_blocks(self.source, self.call.send_counts, is_per_rank=self.call.has_per_rank_input)

    def split_target(self) -> list[Tensor]:
        """Return the output block from each rank, a single block for a reduction, or [] if this rank has no output."""
        if not self.outputs:
            return []
        return _split_blocks(self.target, self.call.recv_counts, is_per_rank=self.call.op is None)

    def write_outputs(self) -> None:
        if self._scaling and self.outputs:
            self._scaling.scale_output(self.target, rank_count=len(self.call.send_counts))
        copy_to_outputs(self.outputs, self.target)


def _has_unsupported_overlap(call: Call, source: Tensor, target: Tensor, rank: int) -> bool:
    """Return whether `source` overlaps `target`, other than as NCCL's in-place all-gather or reduce-scatter allows."""
    offset_bytes = source.data_ptr() - target.data_ptr()
    if not -source.nbytes < offset_bytes < target.nbytes:
        return False
    if call.kind == "all_gather":
        return offset_bytes != sum(call.recv_counts[:rank]) * source.itemsize
    return call.kind != "reduce_scatter" or -offset_bytes != sum(call.send_counts[:rank]) * source.itemsize


def _split_blocks(tensor: Tensor, counts: Counts, is_per_rank: bool) -> list[Tensor]:
    return list(tensor[: sum(counts)].split_with_sizes(counts)) if is_per_rank else [tensor[: max(counts)]]


def clip_counts(counts: Counts, start: int, length: int) -> Counts:
    """Return how many elements of each block lie in the chunk of `length` elements from index `start`."""
    return tuple([min(max(count - start, 0), length) for count in counts])


def copy_bytes(target: Tensor, source: Tensor) -> None:
    """Enqueue a copy of the bits of the flat `source` to `target`, which may be an inference tensor."""
    with torch.inference_mode():
        target.view(torch.uint8).copy_(source.view(torch.uint8))
