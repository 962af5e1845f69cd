"""Compiled functions that Python calls instead of libc's `memcpy`. An entry's docstring starts with its arguments."""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PYBUF_ANY_CONTIGUOUS,
    PyBuffer_Release,
    PyBytes_FromStringAndSize,
    PyLong_AsLong,
    PyLong_FromLong,
    PyObject_GetBuffer,
    decref,
    get_buffer_address,
    get_bytes_data,
    get_none,
    incref,
)
from shoal.kernels.layout import NULL, RAISED, Address, PyBuffer, PyObject, WordArray
from shoal.kernels.primitives.copying import copy_bytes, get_process_table
from shoal.kernels.toolchain.declarations import entry, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words


@entry
def function_copy(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(target, source, size_bytes): copy between two addresses, contiguous arrays or bytes objects."""
    target, source = get_buffer_address(args[0]), get_buffer_address(args[1])
    if target == RAISED or source == RAISED:
        return NULL
    copy_bytes(target, source, PyLong_AsLong(args[2]))
    return incref(get_none())


@kernel
def gather_buffers(exporters: WordArray[PyObject], count: int, target: Address) -> int:
    """Return the total size of the buffers of `count` objects, or RAISED. Copy them to `target` unless it is NULL."""
    buffer = cast(PyBuffer, allocate_stack_words())
    total_bytes = 0
    for index in range(count):
        if PyObject_GetBuffer(exporters[index], buffer, PYBUF_ANY_CONTIGUOUS) == RAISED:
            return RAISED
        if target:
            copy_bytes(target + total_bytes, buffer.data, buffer.size_bytes)
        total_bytes += buffer.size_bytes
        PyBuffer_Release(buffer)
    return total_bytes


@entry
def function_join_buffers(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(*buffers): return a bytes object that concatenates `buffers`, each in its memory order (C or Fortran)."""
    total_bytes = gather_buffers(args, arg_count, NULL)
    if total_bytes == RAISED:
        return NULL
    joined_bytes = PyBytes_FromStringAndSize(NULL, total_bytes)
    if joined_bytes and gather_buffers(args, arg_count, get_bytes_data(joined_bytes)) == RAISED:
        decref(joined_bytes)
        return NULL
    return joined_bytes


@entry
def function_get_copy_table(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(direction): return the address of this process's copy timings for WITHIN_PROCESS, FROM_PEER or TO_MEMORY."""
    return PyLong_FromLong(cast(Address, get_process_table(PyLong_AsLong(args[0]))))
