"""Checks of tensor arguments, and conversion between tensors and the buffers that a communicator uses."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shoal.core import dtypes, memory_views
from shoal.core.call import Buffer, Call, Concatenation, Steps
from shoal.core.overlap import has_internal_overlap
from shoal.torch.integration import private_api
from shoal.torch.operations.reduce_ops import Scaling

Tensors = Tensor | list[Tensor] | None
"""An input or an output: one tensor, a tensor for each rank's block, `FusedTensors`, or None if this rank has none."""
_BUILTIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
_INTEGER_DTYPES_BY_ITEMSIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_has_internal_overlap = lru_cache(256)(has_internal_overlap)


class FusedTensors(list[Tensor]):
    """The inputs or outputs of calls that run as one. Their buffer has row 0 of each tensor, then row 1, and so on."""

    def __init__(self, tensors: Iterable[Tensor], row_count: int = 1) -> None:
        super().__init__(tensors)
        self.row_count = row_count


class DispatchRequired(Exception):
    """A tensor's class defines `__torch_dispatch__`, so the call must go through the dispatcher."""


@cache
def convert_dtype(dtype: torch.dtype) -> dtypes.DType:
    return dtypes.get_dtype(str(dtype).removeprefix("torch."), dtype.itemsize)


def check_device(tensor: Tensor, name: str) -> None:
    if not (tensor.is_cpu or tensor.is_cuda):
        raise TypeError(f"{name} is on the device {tensor.device}, expected a CPU or CUDA device: move it to the CPU")


def check_readable(tensor: Any, name: str) -> Tensor:
    """Return `tensor`, or raise an error about the argument `name` unless it is a dense tensor with its own memory."""
    if type(tensor) not in _BUILTIN_TENSOR_TYPES:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
        if private_api.has_torch_dispatch(tensor):
            raise DispatchRequired
    check_device(tensor, name)
    if tensor.is_quantized:
        raise TypeError(f"{name} is quantized, and its scale would not be sent: pass its int_repr() or dequantize it")
    if tensor.layout is not torch.strided or tensor.is_nested:
        layout_name = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise TypeError(
            f"{name} is {layout_name}, expected a strided tensor, or sparse_coo in all_reduce: make it dense"
        )
    check_storage_size(tensor, name)
    if not tensor.data_ptr() and tensor.numel():
        raise TypeError(f"{name} is a {type(tensor).__name__} with no memory of its own: pass its local tensor")
    return tensor


def check_writable(tensor: Any, name: str) -> Tensor:
    """Apply `check_readable`, and also reject a `tensor` whose elements share memory."""
    tensor = check_readable(tensor, name)
    if not tensor.is_contiguous() and _has_internal_overlap(tensor.shape, _get_byte_strides(tensor), tensor.itemsize):
        raise ValueError(
            f"{name} is expanded or unfolded (shape {list(tensor.shape)}, strides {list(tensor.stride())}), so its "
            "elements share memory, but this call writes to it: clone it"
        )
    return tensor


def check_storage_size(tensor: Tensor, name: str) -> Tensor:
    """Return `tensor`, or raise `ValueError` about the argument `name` if its storage is too small for it."""
    required_bytes = tensor.storage_offset() * tensor.itemsize + _compute_span_bytes(tensor) if tensor.numel() else 0
    if (storage_bytes := tensor.untyped_storage().nbytes()) < required_bytes:
        raise ValueError(
            f"{name} views a storage that has been freed or shrunk to {storage_bytes} bytes, expected at least "
            f"{required_bytes}: resize the storage first"
        )
    return tensor


def check_same_dtype(tensor: Tensor, name: str, reference: Tensor, reference_name: str) -> Tensor:
    if tensor.dtype != reference.dtype:
        raise TypeError(f"{name} has dtype {tensor.dtype}, but {reference_name} has {reference.dtype}")
    return tensor


def unwrap_list(items: Any, name: str) -> Any:
    """Return the only item of the list in which c10d passes the argument `name`."""
    if len(items) != 1:
        raise ValueError(f"{name} must be a list of one item, but has {len(items)}")
    return items[0]


def may_overlap(tensors: Tensors) -> bool:
    """Return whether the address ranges of any two of `tensors` intersect."""
    if not isinstance(tensors, list):
        return False
    ranges = sorted((tensor.data_ptr(), _compute_span_bytes(tensor)) for tensor in tensors if tensor.numel())
    return any(address + span_bytes > next_address for (address, span_bytes), (next_address, _) in pairwise(ranges))


def _compute_span_bytes(tensor: Tensor) -> int:
    """Return the distance from the first byte of `tensor`, which must not be empty, to just past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last_index = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.itemsize * (last_index + 1)


def _get_byte_strides(tensor: Tensor) -> tuple[int, ...]:
    return tuple([stride * tensor.itemsize for stride in tensor.stride()])


def get_buffer(tensors: Tensors, *, is_output: bool = False) -> Buffer:
    """Return the addresses or views of `tensors`, which the caller keeps alive and are `is_directly_accessible`."""
    if tensors is None:
        return None
    if isinstance(tensors, list):
        parts: list[Any] = [get_buffer(tensor) for tensor in tensors]
        is_fused = isinstance(tensors, FusedTensors)
        if is_fused or not all(tensor.is_contiguous() for tensor in tensors) or (is_output and may_overlap(tensors)):
            element_counts = [tensor.numel() for tensor in tensors]
            return Concatenation(parts, element_counts, tensors[0].itemsize, getattr(tensors, "row_count", 1))
        return parts
    if tensors.is_contiguous():
        return tensors.data_ptr()
    return memory_views.view_strided(tensors.data_ptr(), tensors.shape, _get_byte_strides(tensors), tensors.itemsize)


def is_directly_accessible(tensors: Tensors) -> bool:
    """Return whether the memory of `tensors` is on the host, with no lazy negation or conjugation."""
    return all(tensor.is_cpu and not (tensor.is_neg() or tensor.is_conj()) for tensor in list_tensors(tensors))


def is_packed(tensor: Tensor) -> bool:
    """Return whether `tensor` is contiguous, with no lazy negation or conjugation."""
    return tensor.is_contiguous() and not (tensor.is_neg() or tensor.is_conj())


def _map_tensors(function: Callable[[Tensor], Tensor], tensors: Tensors) -> Any:
    if isinstance(tensors, FusedTensors):
        return FusedTensors(map(function, tensors), tensors.row_count)
    if isinstance(tensors, list):
        return [function(tensor) for tensor in tensors]
    return None if tensors is None else function(tensors)


def list_tensors(tensors: Tensors) -> list[Tensor]:
    if isinstance(tensors, list):
        return tensors
    return [] if tensors is None else [tensors]


def iterate_tensors(argument: Any) -> Iterator[Tensor]:
    """Yield the tensors in `argument` and its nested lists and tuples, skipping other objects."""
    if isinstance(argument, Tensor):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from iterate_tensors(item)


def pack_tensor(tensor: Tensor) -> Tensor:
    """Return `tensor` as contiguous, with no lazy negation or conjugation. The result is a view if possible."""
    return _view_as_copyable(tensor.detach().resolve_conj().resolve_neg()).contiguous().view(tensor.dtype)


def _view_as_copyable(tensor: Tensor) -> Tensor:
    """View `tensor` as integers if its dtype is opaque (not reducible), for which torch may lack a strided copy."""
    is_opaque = convert_dtype(tensor.dtype).family == "opaque"
    return tensor.view(_INTEGER_DTYPES_BY_ITEMSIZE[tensor.itemsize]) if is_opaque else tensor


def prepare_receive_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return `tensor` if it satisfies `is_packed` and has `dtype`, and otherwise a new staging tensor of its shape."""
    if dtype in (None, tensor.dtype) and is_packed(tensor):
        return tensor
    return torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=tensor.device)


def copy_result(target: Tensor, source: Tensor) -> None:
    """Copy `source` to `target`, bypassing autograd as a collective does. `target` may be an inference tensor."""
    with torch.inference_mode():
        _view_as_copyable(target.data).copy_(_view_as_copyable(source))


def run_staged_call(call: Call, inputs: Tensors, outputs: Tensors, scaling: Scaling | None = None) -> Steps[None]:
    """Yield `call` and its buffers, with staging tensors where necessary, and write `outputs` once it has completed.

    `inputs` are not read until earlier calls have completed. `scaling` turns a sum into PREMUL_SUM or an integer AVG.
    """
    source = _map_tensors(pack_tensor, inputs)
    dtype = None  # of the staging tensors, if the scaling has widened it
    if scaling:
        source = _map_tensors(scaling.scale_input, source)
        dtype = list_tensors(source)[0].dtype
        call = scaling.add_to_signature(call)._replace(dtype=convert_dtype(dtype))
    if may_overlap(outputs):  # As on Gloo, overlapping outputs are written in rank order.
        target = _map_tensors(lambda tensor: tensor.new_empty(tensor.shape, dtype=dtype), outputs)
    elif outputs is inputs:
        target = source
    else:
        target = _map_tensors(lambda tensor: prepare_receive_tensor(tensor, dtype), outputs)
    yield call, get_buffer(source), get_buffer(target)
    for output, received in zip(list_tensors(outputs), list_tensors(target), strict=False):
        if scaling:
            scaling.scale_output(received, rank_count=len(call.send_counts))
        if received.data_ptr() != output.data_ptr():
            copy_result(output, received)
