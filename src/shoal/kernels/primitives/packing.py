"""Copying a buffer that is not contiguous to and from a bytes object. Every kernel here needs the GIL.

Such a buffer is a strided array, or a `core.call.Concatenation`: a tuple that lists parts (arrays or addresses), whose
rows are interleaved when packed. A large copy releases the GIL.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    TUPLE_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyList_GetItem,
    PyLong_AsLong,
    PyTuple_GetItem,
    decref,
    get_buffer_address,
    get_bytes_data,
    get_size,
    has_type_flag,
    is_array,
    release_gil_if_large,
    restore_gil,
)
from shoal.kernels.layout import C_CONTIGUOUS, NULL, OK, RAISED, Address, PyArrayObject, PyObject, StatusCode
from shoal.kernels.primitives.strides import PACK, copy_runs, copy_view_range, count_array_bytes, create_strided_view
from shoal.kernels.toolchain.declarations import inline_kernel, kernel

PARTS, ELEMENT_COUNTS, ITEMSIZE, ROW_COUNT = range(4)  # the fields of a `core.call.Concatenation`


@inline_kernel
def needs_packing(buffer: PyObject) -> bool:
    """Return whether `buffer`, which may be NULL, is a strided array or a concatenation."""
    if buffer and is_array(buffer):
        return not cast(PyArrayObject, buffer).flags & C_CONTIGUOUS
    return buffer != NULL and has_type_flag(buffer, TUPLE_SUBCLASS)


@kernel
def count_part_bytes(concatenation: PyObject, index: int) -> int:
    element_count = PyLong_AsLong(PyList_GetItem(PyTuple_GetItem(concatenation, ELEMENT_COUNTS), index))
    return element_count * PyLong_AsLong(PyTuple_GetItem(concatenation, ITEMSIZE))


@kernel
def allocate_packed(buffer: PyObject) -> PyObject:
    """Return a new reference to an uninitialized bytes object of the size of `buffer`, or NULL."""
    if is_array(buffer):
        return PyBytes_FromStringAndSize(NULL, count_array_bytes(cast(PyArrayObject, buffer)))
    size_bytes = 0
    for index in range(get_size(PyTuple_GetItem(buffer, PARTS))):
        size_bytes += count_part_bytes(buffer, index)
    return PyBytes_FromStringAndSize(NULL, size_bytes)


@kernel
def copy_part(
    part: PyObject, packed: Address, row_count: int, row_bytes: int, stride_bytes: int, is_unpacking: bool
) -> StatusCode:
    """Copy between the consecutive rows of `part` and the rows at `packed`, which are `stride_bytes` apart."""
    address = get_buffer_address(part)
    view = create_strided_view(cast(PyArrayObject, part)) if is_array(part) else NULL
    if is_array(part) and not view:
        return RAISED
    thread_state = release_gil_if_large(row_count * row_bytes)
    if view:
        for row in range(row_count):
            copy_view_range(view, row * row_bytes, packed + row * stride_bytes, row_bytes, is_unpacking)
    elif is_unpacking:
        copy_runs(address, row_bytes, packed, stride_bytes, row_count, row_bytes)
    else:
        copy_runs(packed, stride_bytes, address, row_bytes, row_count, row_bytes)
    restore_gil(thread_state)
    decref(view)
    return OK


@kernel
def copy_packed(buffer: PyObject, packed: PyObject, is_unpacking: bool) -> StatusCode:
    """Copy between all of `buffer` and `packed`, a result of `allocate_packed`. `is_unpacking` is PACK or UNPACK."""
    address, size_bytes = get_bytes_data(packed), get_size(packed)
    if is_array(buffer):
        return copy_part(buffer, address, 1, size_bytes, size_bytes, is_unpacking)
    parts = PyTuple_GetItem(buffer, PARTS)
    row_count = PyLong_AsLong(PyTuple_GetItem(buffer, ROW_COUNT))
    for index in range(get_size(parts)):
        part = PyList_GetItem(parts, index)
        row_bytes = count_part_bytes(buffer, index) // row_count
        if copy_part(part, address, row_count, row_bytes, size_bytes // row_count, is_unpacking) == RAISED:
            return RAISED
        address += row_bytes
    return OK


@kernel
def pack_buffer(buffer: PyObject) -> PyObject:
    """Return a new reference to a bytes object with the elements of `buffer`, or NULL."""
    packed = allocate_packed(buffer)
    if packed and copy_packed(buffer, packed, PACK) == RAISED:
        decref(packed)
        return NULL
    return packed
