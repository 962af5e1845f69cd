"""Construction of the `ArgumentLayout` that locates a method's arguments for the decoder, shoal's compiled parser."""

import ctypes
import sys
from collections.abc import Mapping

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from shoal.kernels.layout import WORD_BYTES
from shoal.torch.integration import private_api
from shoal.torch.native.offsets import LayoutError, find_dispatch_keys, find_option_ranges
from shoal.torch.native.structures import (
    ABSENT,
    MAX_ITEMSIZE,
    MAX_OPTIONS_WORDS,
    WRITTEN,
    ArgumentLayout,
    DLPackExchangeAPI,
    OperandLayout,
)

_get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
# If any of these predicates is true, the call bypasses the decoder and is validated in Python.
_BYPASS_CHECKS = (*private_api.TRACING_CHECKS, private_api.is_profiling)
_BARRIER_BYPASS_CHECKS = (*_BYPASS_CHECKS, private_api.is_cuda_initialized)  # A CUDA barrier waits for a stream.
# The layout holds borrowed references to these objects, so this dict keeps them alive.
_BORROWED_FIELDS = {
    "options_keyword": sys.intern("opts"),
    "dtype_attribute_name": sys.intern("dtype"),
    "tensor_type": Tensor,
    "parameter_type": torch.nn.Parameter,
    "untyped_dtypes": tuple(np.dtype(f"V{itemsize}") for itemsize in range(MAX_ITEMSIZE + 1)),
    "get_storage_offset": Tensor.storage_offset,
    "get_storage": Tensor.untyped_storage,
    "get_storage_bytes": torch.UntypedStorage.nbytes,
}


def create_argument_layout(options_type: type, **operands: int) -> bytes | None:
    """Return an `ArgumentLayout`, or None if the decoder cannot read this torch's structures.

    `operands` maps each argument before the options, in order, to its flags, such as `WRITTEN`. The decoder reads those
    named `tensor`, or `input` and `output`, and `dst` or `src`. For a send or a receive, the last argument is the tag,
    so `options_type` is `int`.
    """
    try:
        return bytes(_build_layout(options_type, operands))
    except LayoutError:
        return None


def get_decoder_unavailable_reason() -> str | None:
    """Return why some calls are always validated in Python with this torch, or None if no call has to be."""
    try:
        for attribute in vars(private_api.c10d).values():
            if hasattr(attribute, "asyncOp"):  # the options type of a collective
                _build_layout(attribute, {})
    except LayoutError as error:
        return str(error)
    return None


def _build_layout(options_type: type, operands: Mapping[str, int]) -> ArgumentLayout:
    indexes = {name: index for index, name in enumerate(operands)}
    source_name = "input" if "input" in operands else "tensor"
    keys_word_index, dense_cpu_keys = find_dispatch_keys()
    layout = ArgumentLayout(
        argument_count=len(operands) + 1,
        source=OperandLayout(indexes.get(source_name, ABSENT), operands.get(source_name, 0)),
        target=OperandLayout(indexes.get("output", ABSENT), operands.get("output", 0) | WRITTEN),
        peer_index=indexes.get("dst", indexes.get("src", ABSENT)),
        bypass_checks=id(_BARRIER_BYPASS_CHECKS if options_type is dist.BarrierOptions else _BYPASS_CHECKS),
        options_type=id(options_type),
        dispatch_keys_word_index=keys_word_index,
        unsupported_dispatch_keys=~dense_cpu_keys,
        export_tensor=_find_dlpack_exporter(),
        **{name: id(value) for name, value in _BORROWED_FIELDS.items()},
    )
    if options_type is int:
        return layout
    for name, byte_range in find_option_ranges(options_type).items():
        word_index, byte_index = divmod(byte_range.start, WORD_BYTES)
        if word_index >= MAX_OPTIONS_WORDS:
            raise LayoutError(f"{options_type.__name__}.{name} is in word {word_index}, which the decoder cannot read")
        mask = ((1 << 8 * len(byte_range)) - 1) << 8 * byte_index
        layout.options_masks[word_index] |= mask
        layout.options_word_count = max(layout.options_word_count, word_index + 1)
        if name == "asyncOp":
            layout.async_word_index, layout.async_mask = word_index, mask
        elif name == "rootRank":
            layout.root_word_index = word_index
    return layout


def _find_dlpack_exporter() -> int:
    """Return the address of the function of DLPack's C exchange API that describes a tensor."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        raise LayoutError("torch.Tensor does not have DLPack's C exchange API")
    api = DLPackExchangeAPI.from_address(_get_capsule_pointer(capsule, b"dlpack_exchange_api"))
    if api.major_version != 1 or not api.dltensor_from_py_object_no_sync:
        raise LayoutError(f"DLPack's C exchange API has version {api.major_version}, expected 1 with an exporter")
    return api.dltensor_from_py_object_no_sync
