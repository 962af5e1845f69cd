"""The padding bytes in NumPy's `longdouble` and structured elements. They are uninitialized, so digests omit them."""

from functools import lru_cache
from typing import Any

import numpy as np

_X87_MANTISSA_BITS, _X87_VALUE_BYTES = 63, 10  # x86's 80-bit extended precision format


def clear_padding(data: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return `data`, a flat `uint8` view of `dtype` elements, or a copy with zeroed padding if `dtype` has padding."""
    mask = _get_cached_mask(dtype)
    return data if mask is None else (data.reshape(-1, dtype.itemsize) * mask).ravel()


def reduce_without_padding(scalar: Any) -> Any:
    """Return `scalar.__reduce__()` for a NumPy scalar, with zeros as its padding."""
    constructor, (dtype, data) = scalar.__reduce__()
    if not dtype.hasobject:
        data = clear_padding(np.frombuffer(data, np.uint8), dtype).tobytes()
    return constructor, (dtype, data)


@lru_cache
def _get_cached_mask(dtype: np.dtype) -> np.ndarray | None:
    """Return the result of `_compute_value_mask`, or None if `dtype` has no padding."""
    mask = _compute_value_mask(dtype)
    return None if mask.all() else mask


def _compute_value_mask(dtype: np.dtype) -> np.ndarray:
    """Return, for each byte of an element of `dtype`, whether that byte is part of the value."""
    if dtype.subdtype:
        return np.resize(_compute_value_mask(dtype.base), dtype.itemsize)
    if dtype.fields:
        mask = np.zeros(dtype.itemsize, bool)
        for field_dtype, offset, *_ in dtype.fields.values():
            mask[offset : offset + field_dtype.itemsize] |= _compute_value_mask(field_dtype)
        return mask
    if dtype.type in (np.longdouble, np.clongdouble) and np.finfo(np.longdouble).nmant == _X87_MANTISSA_BITS:
        mask = np.arange(dtype.itemsize) % np.dtype(np.longdouble).itemsize < _X87_VALUE_BYTES
        return mask if dtype.isnative else mask[::-1]
    return np.ones(dtype.itemsize, bool)
