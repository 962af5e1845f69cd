"""The out-of-band buffers of a serialized object, which are arrays of bytes. Every kernel here needs the GIL.

A serialized object is a header, or a list of a header and then its buffers. With buffers, the header is the pickle,
the size of each buffer, and a `BufferTable` that ends with a zero `terminator`. Otherwise it is the pickle.
"""

import ctypes
from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyList_GetItem,
    PyList_New,
    PyList_SetItem,
    decref,
    get_bytes_data,
    get_size,
    incref,
)
from shoal.kernels.cpython.numpy_api import create_byte_array
from shoal.kernels.layout import NULL, WORD_BYTES, BufferTable, PyArrayObject, PyObject, WordArray
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import declare_static_memory

TABLE_BYTES = ctypes.sizeof(BufferTable)
_get_object_counter = declare_static_memory("object_counter", WORD_BYTES)


@kernel
def get_buffer(items: PyObject, index: int) -> PyArrayObject:
    """Return a borrowed reference to an array in the list `items`."""
    return cast(PyArrayObject, PyList_GetItem(items, index))


@kernel
def get_buffer_table(header: PyObject) -> BufferTable:
    return cast(BufferTable, get_bytes_data(header) + get_size(header) - TABLE_BYTES)


@kernel
def get_buffer_sizes(header: PyObject) -> WordArray[int]:
    return cast(WordArray[int], get_bytes_data(header) + get_buffer_table(header).pickle_bytes)


@kernel
def attach_buffers(pickle: PyObject, buffers: PyObject, sender: int) -> PyObject:
    """Return a new reference to the serialized object of the bytes `pickle` and the list `buffers`, or NULL.

    In a point-to-point message, each buffer is received from the rank `sender`, with `table.object_id` as the tag.
    """
    pickle_bytes, buffer_count = get_size(pickle), get_size(buffers)
    header = PyBytes_FromStringAndSize(NULL, pickle_bytes + buffer_count * WORD_BYTES + TABLE_BYTES)
    serialized = PyList_New(1 + buffer_count) if header else NULL
    if not serialized:
        decref(header)
        return NULL
    copy_bytes(get_bytes_data(header), get_bytes_data(pickle), pickle_bytes)
    table, object_counter = get_buffer_table(header), cast(WordArray[int], _get_object_counter())
    table.pickle_bytes, table.terminator = pickle_bytes, 0
    table.sender, table.object_id = sender, object_counter[0]
    object_counter[0] += 1
    PyList_SetItem(serialized, 0, header)
    for index in range(buffer_count):
        get_buffer_sizes(header)[index] = get_buffer(buffers, index).shape[0]
        PyList_SetItem(serialized, 1 + index, incref(get_buffer(buffers, index)))
    return serialized


@kernel
def allocate_buffers(header: PyObject) -> PyObject:
    """Return a new reference to the serialized object of a received `header`, with uninitialized buffers, or NULL."""
    if get_size(header) < TABLE_BYTES or get_buffer_table(header).terminator:
        return incref(header)
    buffer_count = (get_size(header) - get_buffer_table(header).pickle_bytes - TABLE_BYTES) // WORD_BYTES
    serialized = PyList_New(1 + buffer_count)
    if not serialized:
        return NULL
    PyList_SetItem(serialized, 0, incref(header))
    for index in range(buffer_count):
        buffer = create_byte_array(NULL, get_buffer_sizes(header)[index], NULL)
        if not buffer:
            decref(serialized)
            return NULL
        PyList_SetItem(serialized, 1 + index, buffer)
    return serialized
