"""Kernels (functions compiled by Numba) that decode a subset of mpi4py's buffer specifications.

A specification is a buffer, or a list or tuple of a buffer and some of its counts, displacements and datatype. A `key`
is the hash under which a validated call is cached, and a `mix_*` kernel adds its argument to one. A key covers the
datatype's address, but no length or count. A `SpecFormat` is the cached layout of a datatype. Every kernel here needs
the GIL, and none raises.
"""

from typing import cast

from shoal.kernels.calls.operands import INVALID_COUNT, fill_operand, read_counts
from shoal.kernels.calls.plan_lookup import NO_KEY, mix_array
from shoal.kernels.cpython.cpython_api import (
    BYTES_SUBCLASS,
    LIST_SUBCLASS,
    LONG_SUBCLASS,
    PYBUF_C_CONTIGUOUS,
    PYBUF_FORMAT,
    TUPLE_SUBCLASS,
    PyBuffer_Release,
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    PyList_GetItem,
    PyLong_AsLong,
    PyObject_GetBuffer,
    PyTuple_GetItem,
    convert_none_to_null,
    decref,
    get_array_type,
    get_buffer_address,
    get_bytes_data,
    get_none,
    get_size,
    has_type_flag,
    incref,
    is_array,
)
from shoal.kernels.cpython.numpy_api import PyArray_NewFromDescr, create_byte_array
from shoal.kernels.layout import (
    INFERRED,
    NULL,
    RAISED,
    WORD_BYTES,
    WRITEABLE,
    Address,
    Operand,
    PyArrayObject,
    PyBuffer,
    PyObject,
    WordArray,
)
from shoal.kernels.primitives.hashing import mix_words
from shoal.kernels.primitives.strides import count_array_bytes, is_strided
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, likely, unlikely
from shoal.mpi.native.layout import SpecFields, SpecFormat

# Hashed instead of a dtype for a bytes object, and for any other non-array buffer. `mix_array` hashes 1 for None.
BYTES_KEY, EXPORTER_KEY = 2, 3


@external
def PyMemoryView_FromObject(exporter: PyObject) -> PyObject: ...


@kernel
def get_optional_item(items: PyObject, index: int) -> PyObject:
    """Return a borrowed reference to an item of a list or a tuple, or NULL if the item is None."""
    is_list = has_type_flag(items, LIST_SUBCLASS)
    return convert_none_to_null(PyList_GetItem(items, index) if is_list else PyTuple_GetItem(items, index))


@kernel
def is_count_list(value: PyObject) -> bool:
    return value != NULL and (has_type_flag(value, LIST_SUBCLASS | TUPLE_SUBCLASS) or is_array(value))


@kernel
def split_spec(spec: PyObject, fields: SpecFields) -> bool:
    """Split `spec` into `fields`, and return whether the structure of `spec` is supported."""
    memory, counts, displacements, datatype = spec, NULL, NULL, NULL
    if spec == get_none() or has_type_flag(spec, LONG_SUBCLASS):  # a marker, such as MPI.IN_PLACE
        memory, datatype = NULL, spec
    elif has_type_flag(spec, LIST_SUBCLASS | TUPLE_SUBCLASS):
        length = get_size(spec)
        if not 2 <= length <= 4:
            return False
        memory, counts = get_optional_item(spec, 0), get_optional_item(spec, 1)
        datatype = get_optional_item(spec, length - 1)
        if length == 4:
            displacements = get_optional_item(spec, 2)
        elif length == 2 and counts and (has_type_flag(counts, LONG_SUBCLASS) or is_count_list(counts)):
            datatype = NULL
        elif length == 2:
            counts = NULL
        if length < 4 and counts and has_type_flag(counts, TUPLE_SUBCLASS):
            if get_size(counts) != 2:
                return False
            counts, displacements = get_optional_item(counts, 0), get_optional_item(counts, 1)
    fields.memory, fields.counts, fields.displacements, fields.datatype = memory, counts, displacements, datatype
    return not displacements or is_count_list(counts)


@kernel
def mix_exported_memory(key: int, fields: SpecFields) -> int:
    """Replace `fields.memory` with an array of its bytes, and return `key` hashed with its format, or NO_KEY."""
    view = PyMemoryView_FromObject(fields.memory)
    buffer = cast(PyBuffer, allocate_stack_words())
    if not view or PyObject_GetBuffer(view, buffer, PYBUF_C_CONTIGUOUS | PYBUF_FORMAT) == RAISED:
        PyErr_Clear()
        decref(view)
        return NO_KEY
    key = mix_words(key, EXPORTER_KEY + buffer.is_readonly)
    index = 0
    while buffer.format[index].code:
        key = mix_words(key, buffer.format[index].code)
        index += 1
    fields.memory = fields.exported_array = create_byte_array(buffer.data, buffer.size_bytes, view)
    PyBuffer_Release(buffer)
    decref(view)
    PyErr_Clear()
    return key if fields.memory else NO_KEY


@kernel
def mix_spec(key: int, spec: PyObject, fields: SpecFields) -> int:
    """Split `spec` into `fields`, and return `key` hashed with the datatype and dtype, or NO_KEY if unsupported.

    Call `release_spec` afterwards, whatever the result.
    """
    fields.exported_array = fields.view = NULL
    if key == NO_KEY or not split_spec(spec, fields) or is_strided(fields.memory):
        return NO_KEY
    key = mix_words(key, cast(int, fields.datatype))
    if likely(not fields.memory or fields.memory.type == get_array_type()):
        return mix_array(key, fields.memory or get_none(), False)  # with_row_shape=False
    if has_type_flag(fields.memory, BYTES_SUBCLASS):
        return mix_words(key, BYTES_KEY)
    return NO_KEY if is_array(fields.memory) else mix_exported_memory(key, fields)


@kernel
def release_spec(fields: SpecFields) -> None:
    decref(fields.view)
    decref(fields.exported_array)


@kernel
def get_capacity_bytes(buffer: PyObject) -> int:
    """Return the size of `buffer`, which is an array, a bytes object or NULL."""
    if not buffer:
        return 0
    return get_size(buffer) if has_type_flag(buffer, BYTES_SUBCLASS) else count_array_bytes(cast(PyArrayObject, buffer))


@kernel
def are_blocks_consecutive(fields: SpecFields, block_count: int) -> bool:
    """Return whether each of `fields.displacements` is the sum of the `fields.counts` before it."""
    storage = PyBytes_FromStringAndSize(NULL, 2 * block_count * WORD_BYTES)
    if not storage:
        PyErr_Clear()
        return False
    counts = cast(WordArray[int], get_bytes_data(storage))
    displacements = cast(WordArray[int], get_bytes_data(storage) + block_count * WORD_BYTES)
    index, start = 0, 0
    has_counts = read_counts(fields.counts, block_count, counts) != INVALID_COUNT
    if has_counts and read_counts(fields.displacements, block_count, displacements) != INVALID_COUNT:
        while index < block_count and displacements[index] == start:
            start += counts[index]
            index += 1
    decref(storage)
    return index == block_count


@kernel
def count_strided_elements(counts: PyObject, capacity_bytes: int, spec_format: SpecFormat) -> int:
    """Return the integer `counts`, or for NULL the count that fills `capacity_bytes`. A negative result is invalid."""
    if not counts:
        extent = spec_format.strided_template.strides[0]
        return -1 if capacity_bytes % extent else capacity_bytes // extent
    count = PyLong_AsLong(counts)
    if count < 0:
        PyErr_Clear()
    return count


@kernel
def create_element_view(spec_format: SpecFormat, data: Address, capacity_bytes: int, count: int) -> PyArrayObject:
    """Return a new non-owning strided array of `count` elements at `data`, or NULL if they exceed `capacity_bytes`."""
    # The template's first stride is the datatype's extent, and its other axes span one element.
    template = spec_format.strided_template
    shape = allocate_stack_words()
    if not 0 < count <= (capacity_bytes - spec_format.strided_end_offset) // template.strides[0] + 1:
        return NULL
    for axis in range(template.ndim):
        shape[axis] = template.shape[axis] if axis else count
    start = data + spec_format.strided_start_offset
    dtype = incref(template.dtype)
    view = PyArray_NewFromDescr(get_array_type(), dtype, template.ndim, shape, template.strides, start, WRITEABLE, NULL)
    if not view:
        PyErr_Clear()
    return cast(PyArrayObject, view)


@kernel
def count_spec_bytes(counts: PyObject, capacity_bytes: int, element_bytes: int, block_count: int) -> int:
    """Return the size of `block_count` blocks of `counts` elements, or INVALID_COUNT if that exceeds `capacity_bytes`.

    If `counts` is NULL, the elements must fill the capacity exactly.
    """
    if not element_bytes:
        return INVALID_COUNT
    if not counts:
        return INVALID_COUNT if capacity_bytes % element_bytes else capacity_bytes
    count = PyLong_AsLong(counts)
    if 0 <= count <= capacity_bytes // (element_bytes * block_count):
        return count * element_bytes * block_count
    PyErr_Clear()
    return INVALID_COUNT


@kernel
def fill_spec_operand(
    operand: Operand, fields: SpecFields, spec_format: SpecFormat, itemsize: int, block_count: int
) -> bool:
    """Fill in `operand`, in units of `itemsize`, and return whether `fields` are valid. May set `fields.view`.

    With a list of counts, the caller must check that their sum fits the buffer's capacity.
    """
    row_length = spec_format.element_bytes // itemsize
    capacity_bytes = get_capacity_bytes(fields.memory)
    if unlikely(is_count_list(fields.counts)):
        fill_operand(operand, fields.memory, INFERRED, row_length, fields.counts)
        is_consecutive = not fields.displacements or are_blocks_consecutive(fields, block_count)
        return spec_format.accepts_count_list and is_consecutive
    if unlikely(spec_format.strided_template):
        if fields.memory:
            count = count_strided_elements(fields.counts, capacity_bytes, spec_format)
            fields.view = create_element_view(spec_format, get_buffer_address(fields.memory), capacity_bytes, count)
        fill_operand(operand, fields.view, get_capacity_bytes(fields.view), 1, NULL)
        operand.owner = fields.memory
        return fields.view != NULL
    size_bytes = count_spec_bytes(fields.counts, capacity_bytes, spec_format.element_bytes, block_count)
    fill_operand(operand, fields.memory, size_bytes // itemsize, row_length, NULL)
    return size_bytes != INVALID_COUNT
