"""The offsets at which torch's C++ structures hold a call's options and a tensor's dispatch keys.

The decoder, shoal's compiled argument parser, reads these fields directly, because torch's getters for the options take
as long as a small all-reduce, and `is_neg` releases the GIL. Each offset is found at start-up, by assigning a series of
values to the field and searching the structure for the only location that holds each value in turn.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from shoal.kernels.layout import WORD_BYTES, get_offset
from shoal.torch.integration import private_api
from shoal.torch.native.structures import CppWrapper

_POINTER_OFFSET = get_offset(CppWrapper, "cpp_object")
_SEARCH_BYTES = 256
_BOOLEAN_PROBE_VALUES = (True, False, False, True, False, True, True, False)  # The last must be False.
_OP_TYPES: Any = dist.ReduceOp.RedOpType
# For each option that shoal reads: its width in bytes, and pairs of a value to assign and its integer in memory.
_OPTION_PROBES: dict[str, tuple[int, list[tuple[Any, int]]]] = {
    "asyncOp": (1, [(flag, int(flag)) for flag in _BOOLEAN_PROBE_VALUES]),
    "reduceOp": (1, [(op, int(op)) for op in (_OP_TYPES.MAX, _OP_TYPES.SUM, _OP_TYPES.BXOR, _OP_TYPES.MIN)]),
    "rootRank": (8, [(rank, rank) for rank in (-1, 0, 123_456_789)]),
    "timeout": (8, [(timedelta(milliseconds=count), count) for count in (-1, 0, 987_654_321)]),
}


class LayoutError(Exception):
    """The installed torch does not store a field in a way that the compiled decoder can read."""


@cache
def find_option_ranges(options_type: type) -> dict[str, range]:
    """Return the byte range, in the C++ structure of `options_type`, of each option that shoal reads."""
    options = options_type()
    # pybind11 stores the address of the structure, followed by the owning `unique_ptr`.
    address, owner_address = _read_pointers(options, count=2)
    if address != owner_address:
        raise LayoutError(f"{options_type.__name__} does not have the instance layout of pybind11")
    ranges = {}
    for name, (width_bytes, probes) in _OPTION_PROBES.items():
        if hasattr(options, name):
            values, expected = zip(*probes, strict=True)
            dumps = _dump_memory(address, partial(setattr, options, name), values).view(f"i{width_bytes}")
            index = _get_only_match_index((expected == dumps.T).all(axis=1), f"{options_type.__name__}.{name}")
            ranges[name] = range(index * width_bytes, (index + 1) * width_bytes)
    return ranges


@cache
def find_dispatch_keys() -> tuple[int, int]:
    """Return the word index of the dispatch key set in a `TensorImpl`, and the key set of a dense CPU tensor."""
    with torch.inference_mode(False):  # An inference tensor has fewer keys.
        tensor = private_api.run_untraced(partial(torch.zeros, 1, dtype=torch.complex64, device="cpu"))
    [address] = _read_pointers(tensor, count=1)
    if address != private_api.get_tensor_impl_address(tensor):
        raise LayoutError("the address of a tensor's TensorImpl does not follow the header of its Python object")
    dumps = _dump_memory(address, partial(private_api.set_negative_and_conjugate_bits, tensor), _BOOLEAN_PROBE_VALUES)
    words = dumps.view(np.uint64)
    changed_bit_counts = np.bitwise_count(words ^ words[-1])  # True sets two keys: Negative and Conjugate
    is_match = (2 * np.array(_BOOLEAN_PROBE_VALUES) == changed_bit_counts.T).all(axis=1)
    index = _get_only_match_index(is_match, "a tensor's dispatch keys")
    return index, int(dumps.view(np.int64)[-1, index])


def _read_pointers(instance: object, count: int) -> list[int]:
    """Return the first `count` words after the header of the Python object `instance`."""
    if type(instance).__basicsize__ < _POINTER_OFFSET + count * WORD_BYTES:
        raise LayoutError(f"an instance of {type(instance).__name__} is too small to point to a C++ structure")
    return list((ctypes.c_int64 * count).from_address(id(instance) + _POINTER_OFFSET))


def _dump_memory(address: int, assign: Callable[[Any], None], values: Sequence[Any]) -> np.ndarray:
    """Return the bytes at `address` after `assign(value)`, as a row for each of `values`.

    Through /proc/self/mem, an invalid address raises `LayoutError` and not SIGSEGV. If a read passes the end of the
    mapped memory, the rest of its row is zero.
    """
    dumps = np.zeros((len(values), _SEARCH_BYTES), np.uint8)
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:  # noqa: PTH123
            for dump, value in zip(dumps, values, strict=True):
                assign(value)
                os.preadv(memory.fileno(), [dump], address)
    except OSError as error:
        raise LayoutError(f"torch's structure at {address:#x} cannot be read through /proc/self/mem: {error}") from None
    return dumps


def _get_only_match_index(is_match: np.ndarray, field_name: str) -> int:
    if (match_count := int(is_match.sum())) != 1:
        raise LayoutError(f"{field_name} was found at {match_count} offsets of its C++ structure, expected 1")
    return int(is_match.argmax())
