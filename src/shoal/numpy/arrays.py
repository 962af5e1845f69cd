"""Converting a user's argument to an array, and any array to one whose bytes the compiled code can copy."""

from functools import lru_cache
from itertools import accumulate
from typing import Any

import numpy as np

from shoal.core import dtypes
from shoal.core.overlap import has_internal_overlap

SCALAR_TYPES = (int, float, complex, np.generic)


def get_readable_array(value: Any, name: str) -> np.ndarray:
    """Return an array that views the memory of `value`, the argument called `name`. A scalar gives a read-only copy."""
    if type(value) is np.ndarray:
        return value
    if isinstance(value, np.ndarray):
        if hasattr(type(value), "mask"):  # unlike `isinstance`, this does not import `np.ma`
            raise TypeError(f"{name} is a masked array, whose mask would be lost: pass {name}.filled() or {name}.data")
        return np.asarray(value)
    if isinstance(value, SCALAR_TYPES):
        check_int64_range(value, name)
        return np.broadcast_to(value, ())
    if any(getattr(value, method)() for method in ("is_neg", "is_conj") if hasattr(value, method)):  # from torch
        raise ValueError(f"{name} is negated or conjugated lazily, which DLPack loses: pass {name}.clone()")
    type_name = type(value).__name__
    if hasattr(value, "__dlpack__"):
        try:
            return np.from_dlpack(value)
        except (TypeError, ValueError, BufferError, RuntimeError) as error:
            raise TypeError(
                f"{name} must be a NumPy array or export a CPU buffer or DLPack, but {type_name}: {error}"
            ) from None
    try:
        return np.asarray(memoryview(value))
    except (TypeError, ValueError, BufferError):
        replacement = f"np.array({name})" if isinstance(value, list | tuple | range) else "an array"
        raise TypeError(
            f"{name} must be a NumPy array, a number, or export a CPU buffer or DLPack, but it is a {type_name}: "
            f"pass {replacement}, or use the calls for objects, such as broadcast_object and send_object"
        ) from None


def check_int64_range(scalar: Any, name: str) -> None:
    """Raise `ValueError` if `scalar`, the argument called `name`, is a Python integer outside the range of int64."""
    if isinstance(scalar, int) and not -(2**63) <= scalar < 2**63:
        raise ValueError(f"{name}={scalar} does not fit in 64 bits: use all_gather_object, or a float")


def get_writable_array(value: Any, name: str) -> np.ndarray:
    array = get_readable_array(value, name)
    if isinstance(value, SCALAR_TYPES):
        raise TypeError(f"{name} is a scalar, but this call writes to it: pass an array, such as np.empty(1)")
    if not array.flags.writeable:
        raise ValueError(f"{name} is read-only, but this call writes to it: pass a writable array")
    if not array.flags.forc and has_internal_overlap(array.shape, array.strides, array.itemsize):
        raise ValueError(
            f"{name} has elements that share memory (shape {array.shape}, strides {array.strides}), "
            "but this call writes to it: pass a copy"
        )
    return array


@lru_cache(256)
def convert_dtype(dtype: np.dtype) -> dtypes.DType:
    """Return shoal's dtype for `dtype`, which does not depend on the byte order."""
    if dtype.hasobject:
        raise TypeError(f"arrays of dtype {dtype} hold objects: use broadcast_object or all_gather_object for those")
    return dtypes.get_dtype(str(_remove_record_type(get_native_dtype(dtype))), dtype.itemsize)


def has_native_order(dtype: np.dtype) -> bool:
    """Return whether every field of `dtype` is in native byte order. `isnative` ignores the fields' subarrays."""
    return dtype == dtype.newbyteorder("=") if dtype.names else dtype.isnative


def get_native_dtype(dtype: np.dtype) -> np.dtype:
    return dtype if has_native_order(dtype) else dtype.newbyteorder("=")


def can_copy_bytewise(array: np.ndarray | None) -> bool:
    """Return whether `array` is None, or its dtype is in native byte order with no padding. Strides do not matter."""
    return array is None or (has_native_order(array.dtype) and not (array.dtype.names and _has_padding(array.dtype)))


def convert_to_native_order(array: np.ndarray) -> np.ndarray:
    return array if has_native_order(array.dtype) else array.astype(get_native_dtype(array.dtype))


def prepare_receive_buffer(array: np.ndarray) -> np.ndarray:
    """Return `array` if it can be written bytewise, or else a staging buffer that the caller must copy to `array`."""
    return array if can_copy_bytewise(array) else np.empty(array.shape, get_native_dtype(array.dtype))


def _remove_record_type(dtype: np.dtype) -> np.dtype:
    """Return `dtype` without `np.record`, which compares equal to `np.void` but has a different string form."""
    if dtype.subdtype:
        return np.dtype((_remove_record_type(dtype.base), dtype.shape))
    if not dtype.fields or not dtype.names:
        return dtype
    formats = [_remove_record_type(dtype[name]) for name in dtype.names]
    offsets = [dtype.fields[name][1] for name in dtype.names]
    return np.dtype({"names": dtype.names, "formats": formats, "offsets": offsets, "itemsize": dtype.itemsize})


@lru_cache(256)
def _has_padding(dtype: np.dtype) -> bool:
    """Return whether some bytes belong to no field. In a view such as `table[["a", "c"]]`, they hold other fields."""
    if not dtype.fields or not dtype.names:
        return False
    offsets, sizes = zip(*sorted((dtype.fields[name][1], dtype[name].itemsize) for name in dtype.names), strict=True)
    is_packed = list(accumulate(sizes, initial=0)) == [*offsets, dtype.itemsize]  # false for overlapping fields too
    return not is_packed or any(_has_padding(dtype[name].base) for name in dtype.names)
