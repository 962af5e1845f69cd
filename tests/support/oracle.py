"""The expected result of every collective, computed with NumPy in one process.

A `placement` lists each rank's host. Ranks are reduced within each host in rank order, then host by host in the order
of their lowest ranks. Floats narrower than float32 accumulate in float32, and are divided and rounded once, at the end.
"""

import ml_dtypes
import numpy as np

from shoal.core.dtypes import NUMERIC_DTYPES

_ARITHMETIC = {
    "sum": np.add,
    "avg": np.add,
    "prod": np.multiply,
    "band": np.bitwise_and,
    "bor": np.bitwise_or,
    "bxor": np.bitwise_xor,
    # NaN propagates. Of two zeros with different signs, the right operand is the result.
    "min": lambda left, right: np.where((left < right) | (left != left), left, right),
    "max": lambda left, right: np.where((left > right) | (left != left), left, right),
}


def get_dtype(name):
    """Return the dtype called `name`, from NumPy or ml_dtypes."""
    return np.dtype(getattr(ml_dtypes, name, name))


def get_dtype_family(dtype):
    return NUMERIC_DTYPES[dtype.name].family if dtype.name in NUMERIC_DTYPES else "opaque"


def view_as_real(array):
    """Return a complex `array` as interleaved real and imaginary parts, and any other array unchanged."""
    if get_dtype_family(array.dtype) != "complex":
        return array
    return np.ascontiguousarray(array).reshape(-1).view(f"f{array.itemsize // 2}")


def widen_to_accumulator(array):
    if get_dtype_family(array.dtype) == "bool":
        return array.view(np.uint8) != 0
    if get_dtype_family(array.dtype) == "float" and array.itemsize < 4:
        return array.astype(np.float32)
    if array.dtype.name == "complex32":
        return view_as_real(array).astype(np.float32).view(np.complex64).reshape(array.shape)
    return array


def reduce_in_order(arrays, op):
    result, *remaining_arrays = arrays
    for array in remaining_arrays:
        result = np.asarray(_ARITHMETIC[op](result, array))
    return result


def reduce_arrays(arrays, op, placement=None):
    """Return the reduction of `arrays`, which has one array for each rank. `placement` may be longer than `arrays`."""
    dtype, shape, hosts = arrays[0].dtype, arrays[0].shape, {}
    with np.errstate(all="ignore"):
        for rank, array in enumerate(arrays):
            hosts.setdefault(placement[rank] if placement else None, []).append(widen_to_accumulator(array))
        result = view_as_real(reduce_in_order([reduce_in_order(host_arrays, op) for host_arrays in hosts.values()], op))
        if op == "avg":
            result = result / result.dtype.type(len(arrays))
        return np.array(result).astype(view_as_real(arrays[0]).dtype).view(dtype).reshape(shape)


def compute_expected(kind, inputs, rank, op=None, root=0, counts=None, placement=None):
    """Return the result on `rank` of the collective named `kind`, given each rank's array in `inputs`.

    In a scattering collective, `counts[source][target]` rows go from `source` to `target`.
    """

    def get_block(source):
        start = sum(counts[source][:rank])
        return inputs[source][start : start + counts[source][rank]]

    all_ranks, dtype = range(len(inputs)), inputs[0].dtype
    return {
        "all_reduce": lambda: reduce_arrays(inputs, op, placement),
        "reduce": lambda: reduce_arrays(inputs, op, placement) if rank == root else inputs[rank],
        "scan": lambda: reduce_arrays(inputs[: rank + 1], op, placement),
        "reduce_scatter": lambda: reduce_arrays([get_block(source) for source in all_ranks], op, placement),
        "broadcast": lambda: inputs[root],
        "all_gather": lambda: np.concatenate(inputs, dtype=dtype),
        "gather": lambda: np.concatenate(inputs, dtype=dtype) if rank == root else None,
        "scatter": lambda: get_block(root),
        "all_to_all": lambda: np.concatenate([get_block(source) for source in all_ranks], dtype=dtype),
    }[kind]()


def get_bits(array, any_nan=False):
    """Return the bytes of `array` in native order. `any_nan` normalizes NaNs, as NumPy does not fix their payloads."""
    array = view_as_real(np.array(array, array.dtype.newbyteorder("="), order="C").reshape(-1))
    if any_nan and get_dtype_family(array.dtype) == "float":
        with np.errstate(all="ignore"):
            array[array != array] = np.nan
    return array.view(np.uint8)


def assert_same_bits(actual, expected, any_nan=False):
    assert actual.shape == expected.shape, f"the shape is {actual.shape}, expected {expected.shape}"
    assert actual.dtype.newbyteorder("=") == expected.dtype, f"dtype is {actual.dtype}, expected {expected.dtype}"
    indices = np.unique(np.flatnonzero(get_bits(actual, any_nan) != get_bits(expected, any_nan)) // expected.itemsize)
    assert not indices.size, (
        f"{indices.size} of {expected.size} elements differ, first at {indices[:5]}: "
        f"{actual.reshape(-1)[indices[:5]]}, expected {expected.reshape(-1)[indices[:5]]}"
    )
