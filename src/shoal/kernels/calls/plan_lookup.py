"""Finding a plan (a cached, validated call) by its key, a hash of the arguments that are costly to validate.

A key omits lengths and counts, which are read at every call. If a key has no plan, the frontend's slow path
validates the arguments in Python and caches one. Every kernel here needs the GIL.
"""

import ctypes
from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PyErr_Clear,
    PyLong_AsLong,
    PyObject_Hash,
    PyTuple_GetItem,
    get_array_type,
    get_bytes_data,
    get_dict_item,
    get_int_type,
    get_none,
    get_numpy_scalar_type,
    get_str_type,
    incref,
    is_instance,
)
from shoal.kernels.layout import (
    C_CONTIGUOUS,
    PLAN_TABLE_LENGTH,
    WRITEABLE,
    Address,
    PlanStruct,
    ProcessStruct,
    PyArrayObject,
    PyObject,
    WordArray,
)
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.toolchain.declarations import inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import unlikely
from shoal.kernels.upcalls import PlanCacheUpcalls, bind_upcall

KIND, DTYPE, SEND_COUNTS, RECV_COUNTS, OP, ROOT, DETAIL = range(7)  # the fields of a `core.call.Call`
NO_KEY = 0  # the key of arguments that only the slow path can validate
PLAN_BYTES = ctypes.sizeof(PlanStruct)
cache_call_plan = bind_upcall(PlanCacheUpcalls.cache_call_plan)


@inline_kernel
def find_plan(process: ProcessStruct, key: int) -> PyObject:
    """Return a new reference to the plan that is cached under `key`, or NULL with no exception set."""
    table_entry = process.plan_table[key & (PLAN_TABLE_LENGTH - 1)]
    if unlikely(table_entry.key != key or not table_entry.plan):
        table_entry.key, table_entry.plan = key, get_dict_item(process.plans, key)
    return incref(table_entry.plan)


@kernel
def get_plan_extension(plan: PyObject) -> Address:
    """Return the address of the bytes that a frontend has appended to `plan`."""
    return get_bytes_data(plan) + PLAN_BYTES


@kernel
def get_call_plan(process: ProcessStruct, call: PyObject, rank: int, size: int) -> PyObject:
    """Return a new reference to the plan of `call`, a `core.call.Call`. Create the plan on first use."""
    key = start_digest(size << 32 | rank)
    for field_index in (KIND, DTYPE, OP, ROOT, DETAIL):
        key = mix_words(key, PyObject_Hash(PyTuple_GetItem(call, field_index)))
    return find_plan(process, key) or cache_call_plan(process.plans, key, call, rank)


@kernel
def has_nested_strides(array: PyArrayObject) -> bool:
    """Return whether each stride of `array` spans all axes of smaller stride, which proves that no elements overlap."""
    for axis in range(array.ndim):
        stride, inner_bytes = abs(array.strides[axis]), array.dtype.itemsize
        for other_axis in range(array.ndim):
            if other_axis != axis and abs(array.strides[other_axis]) <= stride:
                inner_bytes += (array.shape[other_axis] - 1) * abs(array.strides[other_axis])
        if array.shape[axis] > 1 and stride < inner_bytes:
            return False
    return True


@inline_kernel
def mix_array(key: int, value: PyObject, with_row_shape: bool) -> int:
    """Mix the dtype, the writability and, if `with_row_shape`, `shape[1:]` of `value` into `key`.

    Return NO_KEY if `value` is neither an `ndarray` nor None, or if it is writable and its elements may overlap.
    """
    if key == NO_KEY:
        return NO_KEY
    if value == get_none():
        return mix_words(key, 1)
    if unlikely(value.type != get_array_type()):
        return NO_KEY
    array = cast(PyArrayObject, value)
    is_writeable = array.flags & WRITEABLE != 0
    if is_writeable and unlikely(not array.flags & C_CONTIGUOUS) and not has_nested_strides(array):
        return NO_KEY
    key = mix_words(key, cast(int, array.dtype) | is_writeable)  # the lowest bit of an object's address is 0
    if with_row_shape and unlikely(array.ndim != 1):
        key = mix_words(key, array.ndim)
        for axis in range(1, array.ndim):
            key = mix_words(key, array.shape[axis])
    return key


@inline_kernel
def mix_settings(key: int, settings: WordArray[PyObject], setting_count: int) -> int:
    """Mix `settings`, such as an op and a root, into `key`. Return NO_KEY unless each is a str, None or a rank."""
    if key == NO_KEY:
        return NO_KEY
    for index in range(setting_count):
        setting = settings[index]
        if setting.type == get_str_type() or setting == get_none():
            key = mix_words(key, PyObject_Hash(setting))
            continue
        if setting.type != get_int_type() and not is_instance(setting, get_numpy_scalar_type()):
            return NO_KEY
        rank = PyLong_AsLong(setting)
        if unlikely(rank >> 31):  # not a rank, or an error. A large value could equal the hash of a string
            PyErr_Clear()
            return NO_KEY
        key = mix_words(key, rank)
    return key
