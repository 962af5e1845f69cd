"""The native methods of `comm.serialization.Serializer`.

A serialized object is a header, which starts with the pickle, or a list of a header and its out-of-band buffers.
Every kernel here needs the GIL, and returns a new reference or NULL. An entry's docstring starts with its arguments.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    BYTES_SUBCLASS,
    PYBUF_ANY_CONTIGUOUS,
    PyBuffer_Release,
    PyErr_GetRaisedException,
    PyList_Append,
    PyList_GetItem,
    PyList_SetSlice,
    PyLong_AsLong,
    PyObject_GetBuffer,
    PyObject_Vectorcall,
    call_one_argument,
    decref,
    discard_result,
    get_array_type,
    get_not_implemented,
    get_size,
    get_true,
    has_type_flag,
    incref,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong
from shoal.kernels.cpython.numpy_api import create_byte_array
from shoal.kernels.layout import NULL, RAISED, PyBuffer, PyListObject, PyObject, SerializerStruct, WordArray
from shoal.kernels.objects.buffer_tables import allocate_buffers, attach_buffers
from shoal.kernels.primitives.copy_entries import function_join_buffers
from shoal.kernels.toolchain.declarations import entry, external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words
from shoal.kernels.upcalls import SerializerUpcalls, bind_upcall

OUT_OF_BAND_THRESHOLD_BYTES = 32 << 10  # from this size, two copies cost more than another call or message
SMALL_MEMO_PICKLE_BYTES = 256  # a pickle of up to this size cannot have a large memo
create_next_serializer = bind_upcall(SerializerUpcalls.create_next_serializer)
handle_pickling_error = bind_upcall(SerializerUpcalls.handle_pickling_error)


@external
def PyList_GetSlice(items: PyObject, start: int, end: int) -> PyObject: ...


@entry
def serializer_reduce_object(self: SerializerStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(obj): implement `Pickler.reducer_override`. Return NotImplemented unless `obj` is an `ndarray`."""
    if args[0].type == get_array_type():
        return call_one_argument(self.reduce_array, args[0])
    return incref(get_not_implemented())


@entry
def serializer_select_in_band(self: SerializerStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(pickle_buffer): implement the pickler's `buffer_callback`, and add an out-of-band buffer to `self.buffers`."""
    view = cast(PyBuffer, allocate_stack_words())
    if PyObject_GetBuffer(args[0], view, PYBUF_ANY_CONTIGUOUS) == RAISED:
        return NULL
    address, size_bytes = view.data, view.size_bytes
    PyBuffer_Release(view)
    if self.is_snapshot or size_bytes < OUT_OF_BAND_THRESHOLD_BYTES:
        return PyBool_FromLong(True)
    array = create_byte_array(address, size_bytes, args[0])  # a PickleBuffer keeps its own export of the memory
    if not array:
        return NULL
    status = PyList_Append(self.buffers, array)
    decref(array)
    return NULL if status == RAISED else PyBool_FromLong(False)


@kernel
def join_written_chunks(serializer: SerializerStruct) -> PyObject:
    """Return the pickler's output as one bytes object. A long string or buffer is a separate chunk."""
    chunks = serializer.written_chunks
    if get_size(chunks) == 1:
        return incref(PyList_GetItem(chunks, 0))
    return function_join_buffers(NULL, cast(PyListObject, chunks).items, get_size(chunks))


@kernel
def serialize_object(serializer: SerializerStruct, value: PyObject, is_snapshot: bool, sender: int) -> PyObject:
    """Pickle `value` on the rank `sender`. With `is_snapshot`, copy every buffer, so that `value` may then change."""
    while serializer.is_busy:
        if not serializer.next_serializer and discard_result(create_next_serializer(serializer)) == RAISED:
            return NULL
        serializer = serializer.next_serializer
    serializer.is_busy, serializer.is_snapshot = True, is_snapshot
    is_pickled = discard_result(call_one_argument(serializer.dump, value)) != RAISED
    serialized = pickle = join_written_chunks(serializer) if is_pickled else NULL
    # Clearing a memo takes time in proportion to the largest size that it has ever had.
    has_small_memo = pickle != NULL and get_size(pickle) <= SMALL_MEMO_PICKLE_BYTES
    if pickle and get_size(serializer.buffers):
        serialized = attach_buffers(pickle, serializer.buffers, sender)
        decref(pickle)
    # The pickler is reset for its next use even after an error.
    error = NULL if serialized else PyErr_GetRaisedException()
    PyList_SetSlice(serializer.written_chunks, 0, get_size(serializer.written_chunks), NULL)
    PyList_SetSlice(serializer.buffers, 0, get_size(serializer.buffers), NULL)
    reset_memo = serializer.clear_memo if has_small_memo else serializer.replace_memo
    if discard_result(PyObject_Vectorcall(reset_memo, NULL, 0, NULL)) == RAISED:
        decref(serialized)
        serialized = NULL
    else:
        serializer.is_busy = False
        serialized = serialized or handle_pickling_error(serializer, value, error)
    decref(error)
    return serialized


@kernel
def deserialize_object(serializer: SerializerStruct, serialized: PyObject) -> PyObject:
    """Unpickle `serialized` without copying its buffers. `pickle.loads` ignores the bytes after the pickle."""
    if has_type_flag(serialized, BYTES_SUBCLASS):
        return call_one_argument(serializer.loads, serialized)
    arguments: WordArray[PyObject] = allocate_stack_words()
    arguments[0], arguments[1] = PyList_GetItem(serialized, 0), PyList_GetSlice(serialized, 1, get_size(serialized))
    value = PyObject_Vectorcall(serializer.loads, arguments, 1, serializer.loads_keywords) if arguments[1] else NULL
    decref(arguments[1])
    return value


@entry
def serializer_serialize_object(self: SerializerStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(obj, is_snapshot=True, sender=0): call `serialize_object`."""
    is_snapshot = arg_count < 2 or args[1] == get_true()
    sender = PyLong_AsLong(args[2]) if arg_count > 2 else 0
    return serialize_object(self, args[0], is_snapshot, sender)


@entry
def serializer_deserialize_object(self: SerializerStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(serialized): call `deserialize_object`."""
    return deserialize_object(self, args[0])


@entry
def serializer_allocate_buffers(self: SerializerStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(header): return the serialized object of a received `header`, with uninitialized buffers."""
    return allocate_buffers(args[0])
