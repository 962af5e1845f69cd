"""The compiled parts of a file access: decoding its buffer specification, and the loops over its byte ranges.

A table is a contiguous int64 array with a row (offset, length) for each range. The ranges' packed data is their
contents, concatenated. A read may fetch several ranges and their gaps into a `sieve` buffer with one system call (data
sieving). The entry points need the GIL, and the other kernels do not.
"""

from typing import cast

from numba import types

from shoal.kernels.calls.operands import INVALID_COUNT
from shoal.kernels.calls.plan_lookup import find_plan
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyErr_Occurred,
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyLong_AsLong,
    PyLong_FromLong,
    decref,
    get_buffer_address,
    get_bytes_data,
    get_none,
    incref,
    release_gil_if_large,
    restore_gil,
)
from shoal.kernels.cpython.numpy_api import create_byte_array
from shoal.kernels.layout import (
    CACHE_LINE_BYTES,
    IS_LINUX,
    NULL,
    Address,
    ProcessStruct,
    PyArrayObject,
    PyObject,
    StructArray,
    WordArray,
)
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.primitives.hashing import start_digest
from shoal.kernels.toolchain.declarations import entry, external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, declare_indirect_call
from shoal.mpi.native.buffer_spec_decoder import (
    count_spec_bytes,
    get_capacity_bytes,
    is_count_list,
    mix_spec,
    release_spec,
)
from shoal.mpi.native.layout import ByteRun, ErrorNumber, FileTransfer, SpecFields, SpecFormat

EINTR = 4
call_pread_or_pwrite = declare_indirect_call(4, types.int64)


@external
def __errno_location() -> ErrorNumber: ...
@external
def __error() -> ErrorNumber: ...


get_errno = __errno_location if IS_LINUX else __error  # returns the address of `errno`


@entry
def function_view_file_buffer(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(process, spec, is_read): return the contiguous data of `spec` as a new array of bytes.

    If `spec` has no plan (a cached `SpecFormat`), or is invalid or non-contiguous, return the plan's key instead.
    """
    fields, size_bytes = cast(SpecFields, allocate_stack_words()), INVALID_COUNT
    key = mix_spec(start_digest(cast(int, args[2])), args[1], fields)
    plan = find_plan(cast(ProcessStruct, args[0]), key)
    element_bytes = cast(SpecFormat, get_bytes_data(plan)).element_bytes if plan else 0
    decref(plan)
    if element_bytes and fields.memory and not is_count_list(fields.counts):
        size_bytes = count_spec_bytes(fields.counts, get_capacity_bytes(fields.memory), element_bytes, 1)
    if size_bytes == INVALID_COUNT:
        result = PyLong_FromLong(key)
    else:
        result = create_byte_array(get_buffer_address(fields.memory), size_bytes, fields.memory)
    release_spec(fields)
    return result


@kernel
def transfer_contiguous(transfer: FileTransfer, data: Address, size_bytes: int, offset: int) -> int:
    """Transfer `size_bytes` at the file offset `offset`, retrying partial transfers. Return the byte count.

    The result is smaller at the end of the file, and after an error, which is stored in `transfer.error_number`.
    """
    position = 0
    while position < size_bytes:
        count = call_pread_or_pwrite(
            transfer.function, transfer.descriptor, data + position, size_bytes - position, offset + position
        )
        if count > 0:
            position += count
        elif not count or get_errno().value != EINTR:
            transfer.error_number = get_errno().value if count else 0
            break
    return position


@kernel
def find_sieve_end(transfer: FileTransfer, ranges: StructArray[ByteRun], first_index: int, range_count: int) -> int:
    """Return the index after the last range to read in one system call with the range `first_index`."""
    end_offset = ranges[first_index].offset + transfer.sieve_bytes
    for index in range(first_index + 1, range_count):
        distance = ranges[index].offset - ranges[index - 1].offset
        is_sievable = ranges[index - 1].length <= distance < transfer.max_sieved_distance_bytes
        if not is_sievable or ranges[index].offset + ranges[index].length > end_offset:
            return index
    return range_count


@kernel
def transfer_ranges(
    transfer: FileTransfer, ranges: StructArray[ByteRun], range_count: int, offset: int, packed: Address
) -> int:
    """Transfer `packed` to or from `ranges`, relative to the file offset `offset`. Return the bytes transferred."""
    index, position = 0, 0
    while index < range_count:
        end_index = find_sieve_end(transfer, ranges, index, range_count)
        start = ranges[index].offset
        span_bytes = ranges[end_index - 1].offset + ranges[end_index - 1].length - start
        if end_index == index + 1:
            transferred_bytes = transfer_contiguous(transfer, packed + position, span_bytes, offset + start)
            position += transferred_bytes
        else:
            # Linux copies with `rep movsb`, which is fastest if both addresses have the same offset in a cache line.
            sieve = transfer.sieve + ((offset + start - transfer.sieve) & (CACHE_LINE_BYTES - 1))
            transferred_bytes = transfer_contiguous(transfer, sieve, span_bytes, offset + start)
            for sieved_index in range(index, end_index):
                sieve_offset = ranges[sieved_index].offset - start
                length = max(0, min(ranges[sieved_index].length, transferred_bytes - sieve_offset))
                copy_bytes(packed + position, sieve + sieve_offset, length)
                position += length
        if transferred_bytes < span_bytes:
            break
        index = end_index
    return position


@entry
def function_transfer_file_ranges(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(function, descriptor, offset, table, packed, sieve_bytes, max_sieved_distance_bytes): read or write a file.

    `function` is the address of `pread` or `pwrite`, and `packed` is an array of bytes. With a `table` of None, the
    access is contiguous. Return the number of bytes transferred, or the negative `errno`.
    """
    transfer, offset = cast(FileTransfer, allocate_stack_words()), PyLong_AsLong(args[2])
    transfer.function, transfer.descriptor = Address(PyLong_AsLong(args[0])), PyLong_AsLong(args[1])
    transfer.sieve_bytes, transfer.max_sieved_distance_bytes = PyLong_AsLong(args[5]), PyLong_AsLong(args[6])
    storage = NULL if PyErr_Occurred() else PyBytes_FromStringAndSize(NULL, transfer.sieve_bytes + CACHE_LINE_BYTES)
    if not storage:
        return NULL
    transfer.sieve, transfer.error_number = get_bytes_data(storage), 0
    table, packed = cast(PyArrayObject, args[3]), cast(PyArrayObject, args[4])
    thread_state = PyEval_SaveThread()
    if table == get_none():
        size_bytes = transfer_contiguous(transfer, packed.data, packed.shape[0], offset)
    else:
        ranges = cast(StructArray[ByteRun], table.data)
        size_bytes = transfer_ranges(transfer, ranges, table.shape[0], offset, packed.data)
    PyEval_RestoreThread(thread_state)
    decref(storage)
    return PyLong_FromLong(-transfer.error_number or size_bytes)


@entry
def function_scatter_ranges(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(table, packed, packed_offset, unpacked): copy `packed`, from `packed_offset` on, to the ranges of `unpacked`.

    Both are arrays of bytes, and must be large enough.
    """
    table, packed = cast(PyArrayObject, args[0]), cast(PyArrayObject, args[1])
    ranges = cast(StructArray[ByteRun], table.data)
    source, target = packed.data + PyLong_AsLong(args[2]), cast(PyArrayObject, args[3]).data
    thread_state = release_gil_if_large(packed.shape[0])
    for index in range(table.shape[0]):
        copy_bytes(target + ranges[index].offset, source, ranges[index].length)
        source += ranges[index].length
    restore_gil(thread_state)
    return incref(get_none())
