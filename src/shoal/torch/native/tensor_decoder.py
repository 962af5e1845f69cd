"""Decoding of a process group method's tensor or list of tensors into an `Operand`: a buffer and its element counts.

Only dense CPU tensors of the built-in classes are decoded. Each function needs the GIL and borrows its arguments.
A `key` is the hash under which a validated call is cached. The result NO_KEY, which may come with an exception set,
means that Python must validate the call. Even then, an operand holds new references until `release_operand`.
`flags` are an argument's flags from `structures.py`. A batch is the list of tensors of a coalesced call.
"""

from typing import cast

from numba import types

from shoal.kernels.calls.operands import fill_operand
from shoal.kernels.calls.plan_lookup import NO_KEY, has_nested_strides
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyErr_Occurred,
    PyList_Append,
    PyList_GetItem,
    PyList_New,
    PyList_SetItem,
    PyList_SetSlice,
    PyLong_AsLong,
    PyLong_FromLong,
    PyObject_GetAttr,
    PyTuple_GetItem,
    PyTuple_New,
    PyTuple_SetItem,
    call_one_argument,
    consume_integer,
    decref,
    get_array_type,
    get_bytes_data,
    get_size,
    has_type_flag,
    incref,
    is_array,
    set_reference,
)
from shoal.kernels.cpython.numpy_api import PyArray_NewFromDescr
from shoal.kernels.layout import (
    INFERRED,
    NULL,
    RAISED,
    WORD_BYTES,
    WRITEABLE,
    Operand,
    PyArrayObject,
    PyObject,
    WordArray,
)
from shoal.kernels.primitives.hashing import mix_words
from shoal.kernels.primitives.packing import ELEMENT_COUNTS, ITEMSIZE, PARTS, ROW_COUNT
from shoal.kernels.toolchain.declarations import get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import STACK_WORDS, allocate_stack_words, declare_indirect_call
from shoal.torch.native.structures import (
    BATCH,
    BLOCKS,
    DL_CPU,
    MAX_ITEMSIZE,
    NESTED,
    PARTITIONED,
    SPLIT,
    WRAPPED,
    WRITTEN,
    ArgumentLayout,
    CppWrapper,
    DLTensor,
)

call_dlpack_exporter = declare_indirect_call(argument_count=2, result_type=types.int32)


@kernel
def clear_operand(operand: Operand) -> Operand:
    row_length = 1
    fill_operand(operand, NULL, INFERRED, row_length, NULL)
    return operand


@inline_kernel
def release_operand(operand: Operand) -> None:
    decref(operand.buffer)
    decref(operand.owner)
    decref(operand.counts)


@kernel
def get_itemsize(dl_tensor: DLTensor) -> int:
    return dl_tensor.bits * dl_tensor.lanes // 8


@kernel
def create_tensor_view(layout: ArgumentLayout, dl_tensor: DLTensor, is_written: bool) -> PyObject:
    """Return a new NumPy view of `dl_tensor`, or NULL, as when `is_written` and its elements may share memory."""
    itemsize = get_itemsize(dl_tensor)
    if dl_tensor.ndim > STACK_WORDS or itemsize > MAX_ITEMSIZE:
        return NULL
    shape, strides = dl_tensor.shape, allocate_stack_words()
    for axis in range(dl_tensor.ndim):
        strides[axis] = dl_tensor.strides[axis] * itemsize
    dtype = incref(PyTuple_GetItem(layout.untyped_dtypes, itemsize))
    data = dl_tensor.data + dl_tensor.byte_offset
    view = PyArray_NewFromDescr(get_array_type(), dtype, dl_tensor.ndim, shape, strides, data, WRITEABLE, NULL)
    if view and is_written and not has_nested_strides(cast(PyArrayObject, view)):
        decref(view)
        return NULL
    return view


@kernel
def decode_tensor(
    layout: ArgumentLayout, tensor: PyObject, flags: int, dl_tensor: DLTensor, operand: Operand, key: int
) -> int:
    """Fill `dl_tensor` and the cleared `operand` from `tensor`. Return `key` mixed with the dtype, or NO_KEY."""
    if tensor.type != layout.tensor_type and tensor.type != layout.parameter_type:
        return NO_KEY
    # DLPack would ignore a lazy negation, and it takes a millisecond to reject a sparse tensor.
    if cast(CppWrapper, tensor).cpp_object[layout.dispatch_keys_word_index] & layout.unsupported_dispatch_keys:
        return NO_KEY
    if call_dlpack_exporter(layout.export_tensor, tensor, dl_tensor) or dl_tensor.device_type != DL_CPU:
        return NO_KEY
    element_count, last_index, is_contiguous = 1, 0, True
    for axis in range(dl_tensor.ndim - 1, -1, -1):
        length, stride = dl_tensor.shape[axis], dl_tensor.strides[axis]
        if length > 1 and stride != element_count:
            is_contiguous = False
        if flags & SPLIT:
            operand.row_length = element_count
        element_count *= length
        last_index += (length - 1) * stride
    if element_count and not dl_tensor.data:
        return NO_KEY
    operand.element_count = element_count
    if is_contiguous or not element_count:
        operand.buffer = PyLong_FromLong(dl_tensor.data + dl_tensor.byte_offset)
    else:
        operand.buffer = create_tensor_view(layout, dl_tensor, flags & WRITTEN != 0)
    operand.owner = call_one_argument(layout.get_storage, tensor) if operand.buffer else NULL
    storage_offset = consume_integer(call_one_argument(layout.get_storage_offset, tensor)) if operand.owner else RAISED
    if storage_offset == RAISED:
        return NO_KEY
    required_bytes = (storage_offset + last_index + 1) * get_itemsize(dl_tensor) if element_count else 0
    if consume_integer(call_one_argument(layout.get_storage_bytes, operand.owner)) < required_bytes:
        return NO_KEY
    dtype = PyObject_GetAttr(tensor, layout.dtype_attribute_name)
    decref(dtype)  # Only the dtype's address is used, and torch keeps every dtype alive.
    return mix_words(key, cast(int, dtype)) if dtype else NO_KEY


@kernel
def is_list_of_length(value: PyObject, length: int) -> bool:
    return has_type_flag(value, LIST_SUBCLASS) and get_size(value) == length


@kernel
def list_tensors(argument: PyObject, flags: int, group_size: int) -> PyObject:
    """Return a new list of the tensors in `argument`, or NULL. It is empty if `argument` does not match `flags`."""
    tensors = PyList_New(0)
    if not tensors or (flags & WRAPPED and not is_list_of_length(argument, 1)):
        return tensors
    items = PyList_GetItem(argument, 0) if flags & WRAPPED else argument
    status = 0
    if not flags & (BLOCKS | BATCH):
        status = PyList_Append(tensors, items)
    elif not flags & NESTED and has_type_flag(items, LIST_SUBCLASS):
        status = PyList_SetSlice(tensors, 0, 0, items)
    elif is_list_of_length(items, group_size) and has_type_flag(PyList_GetItem(items, 0), LIST_SUBCLASS):
        batch_length = get_size(PyList_GetItem(items, 0))
        for rank in range(group_size):
            batch = PyList_GetItem(items, rank)
            length = get_size(tensors)
            if not is_list_of_length(batch, batch_length):
                PyList_SetSlice(tensors, 0, length, NULL)
                break
            status |= PyList_SetSlice(tensors, length, length, batch)
    if status:
        decref(tensors)
        return NULL
    return tensors


@kernel
def has_overlap(addresses: PyObject, element_counts: PyObject, itemsize: int) -> bool:
    """Return whether any two blocks at `addresses` overlap. Return True, with an exception set, if out of memory."""
    block_count = get_size(addresses)
    table = PyBytes_FromStringAndSize(NULL, 2 * block_count * WORD_BYTES)
    if not table:
        return True
    starts = cast(WordArray[int], get_bytes_data(table))
    ends = cast(WordArray[int], get_address(starts[block_count]))
    overlap_count = 0
    for index in range(block_count):
        starts[index] = PyLong_AsLong(PyList_GetItem(addresses, index))
        ends[index] = starts[index] + PyLong_AsLong(PyList_GetItem(element_counts, index)) * itemsize
        for other_index in range(index):
            overlap_count += max(starts[index], starts[other_index]) < min(ends[index], ends[other_index])
    decref(table)
    return overlap_count > 0


@kernel
def concatenate_buffers(operand: Operand, itemsize: int, row_count: int) -> None:
    """Replace the list `operand.buffer` with a `core.call.Concatenation` of it, or set an exception."""
    concatenation = PyTuple_New(4)  # the fields of the named tuple
    if concatenation:
        PyTuple_SetItem(concatenation, PARTS, incref(operand.buffer))
        PyTuple_SetItem(concatenation, ELEMENT_COUNTS, incref(operand.counts))
        PyTuple_SetItem(concatenation, ITEMSIZE, PyLong_FromLong(itemsize))
        PyTuple_SetItem(concatenation, ROW_COUNT, PyLong_FromLong(row_count))
        set_reference(get_address(operand.buffer), concatenation)


@kernel
def decode_list(
    layout: ArgumentLayout, tensors: PyObject, flags: int, group_size: int, operand: Operand, key: int
) -> int:
    """Fill the cleared `operand` from the list `tensors`, as `operations.tensors.get_buffer` does. Return a key.

    The key of a batch includes the length of each tensor, since that is part of a coalesced call's signature.
    """
    length = get_size(tensors)
    dl_tensor, part = cast(DLTensor, allocate_stack_words()), cast(Operand, allocate_stack_words())
    operand.buffer, operand.owner, operand.counts = PyList_New(length), PyList_New(length), PyList_New(length)
    if PyErr_Occurred():
        return NO_KEY
    operand.element_count = 0
    key = mix_words(key, length)
    has_views = False
    for index in range(length):
        key = decode_tensor(layout, PyList_GetItem(tensors, index), flags, dl_tensor, clear_operand(part), key)
        if key == NO_KEY:
            release_operand(part)
            return NO_KEY
        PyList_SetItem(operand.buffer, index, part.buffer)
        PyList_SetItem(operand.owner, index, part.owner)
        PyList_SetItem(operand.counts, index, PyLong_FromLong(part.element_count))
        operand.element_count += part.element_count
        has_views = has_views or is_array(part.buffer)
        key = mix_words(key, part.element_count) if flags & BATCH else key
    if PyErr_Occurred():
        return NO_KEY
    itemsize = get_itemsize(dl_tensor)
    if flags & BATCH or has_views or (flags & WRITTEN and has_overlap(operand.buffer, operand.counts, itemsize)):
        concatenate_buffers(operand, itemsize, group_size if flags & PARTITIONED else 1)
    if flags & BATCH:
        set_reference(get_address(operand.counts), NULL)
    return NO_KEY if PyErr_Occurred() else key


@inline_kernel
def decode_argument(
    layout: ArgumentLayout, argument: PyObject, flags: int, group_size: int, operand: Operand, key: int
) -> int:
    """Fill the cleared `operand` from `argument`, as `flags` describe it. Return the new `key`, or NO_KEY."""
    # A batch of one tensor runs as an ordinary call, not a coalesced one.
    is_batch_of_one = flags & (BATCH | NESTED) == BATCH and is_list_of_length(argument, 1)
    if flags & (BLOCKS | BATCH) and not is_batch_of_one:
        tensors = list_tensors(argument, flags, group_size)
        has_tensors = tensors != NULL and get_size(tensors) > 0
        key = decode_list(layout, tensors, flags, group_size, operand, key) if has_tensors else NO_KEY
        decref(tensors)
        return key
    if flags & WRAPPED and not is_list_of_length(argument, 1):
        return NO_KEY
    tensor = PyList_GetItem(argument, 0) if flags & (WRAPPED | BATCH) else argument
    return decode_tensor(layout, tensor, flags, cast(DLTensor, allocate_stack_words()), operand, key)
