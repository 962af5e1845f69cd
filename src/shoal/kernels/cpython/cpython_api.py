"""CPython's C API for the kernels. Every function needs the GIL, and borrows its arguments unless it says otherwise.

The GIL is also the kernels' lock: their work between two calls into Python is atomic with respect to other threads and
signal handlers. Allocating a container and `decref` count as calls into Python, since both can run finalizers.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.kernels.layout import (
    BYTES_DATA_OFFSET,
    IMMORTAL_REFERENCE_COUNT,
    MAX_REFERENCE_FIELDS,
    NULL,
    OK,
    RAISED,
    REFERENCE_FIELDS_OFFSET,
    TYPE_FLAGS_OFFSET,
    WORD_BYTES,
    Address,
    Int32,
    PyArrayObject,
    PyBuffer,
    PyObject,
    PyVarObject,
    StatusCode,
    WordArray,
)
from shoal.kernels.toolchain.declarations import entry, external, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import I8, I64, allocate_stack_words, declare_intrinsic, declare_symbol, likely
from shoal.kernels.toolchain.pointers import Pointer

GIL_RELEASE_THRESHOLD_BYTES = 256 << 10  # reacquiring the GIL from a busy thread takes up to 5 ms
LONG_SUBCLASS, LIST_SUBCLASS, TUPLE_SUBCLASS, BYTES_SUBCLASS = 1 << 24, 1 << 25, 1 << 26, 1 << 27  # Py_TPFLAGS_*
PYBUF_FORMAT, PYBUF_C_CONTIGUOUS, PYBUF_ANY_CONTIGUOUS = 0x4, 0x38, 0x98


def declare_object(name: str) -> Callable[[], PyObject]:
    """Return a function that returns a borrowed reference to the static object with the C name `name`."""
    return declare_symbol(name, Pointer(PyObject))


get_none, get_true = declare_object("_Py_NoneStruct"), declare_object("_Py_TrueStruct")
get_not_implemented = declare_object("_Py_NotImplementedStruct")
get_int_type, get_str_type = declare_object("PyLong_Type"), declare_object("PyUnicode_Type")
get_bytearray_type, get_array_type = declare_object("PyByteArray_Type"), declare_object("PyArray_Type")
get_numpy_scalar_type = declare_object("PyGenericArrType_Type")
get_exception_type_address: Callable[[], Address] = declare_symbol("PyExc_Exception")


# These return a new reference, or NULL with an exception set.
@external
def PyLong_FromLong(value: int) -> PyObject: ...
@external
def PyBytes_FromStringAndSize(data: Address, size_bytes: int) -> PyObject: ...
@external
def PyList_New(length: int) -> PyObject: ...
@external
def PyTuple_New(length: int) -> PyObject: ...
@external
def PySequence_GetItem(sequence: PyObject, index: int) -> PyObject: ...
@external
def PyObject_GetAttr(value: PyObject, name: PyObject) -> PyObject: ...
@external
def PyUnicode_InternFromString(text: Address) -> PyObject: ...
@external
def PyObject_VectorcallMethod(name: PyObject, args: WordArray[PyObject], count: int, names: PyObject) -> PyObject: ...
@external
def PyObject_Vectorcall(function: PyObject, args: WordArray[PyObject], count: int, names: PyObject) -> PyObject: ...


# These return a borrowed reference, or NULL.
@external
def PyTuple_GetItem(items: PyObject, index: int) -> PyObject: ...
@external
def PyList_GetItem(items: PyObject, index: int) -> PyObject: ...
@external
def PyDict_GetItem(mapping: PyObject, key: PyObject) -> PyObject: ...
@external
def PyErr_Occurred() -> PyObject: ...


# These return -1 if they raise.
@external
def PyLong_AsLong(value: PyObject) -> int: ...
@external
def PyObject_Size(value: PyObject) -> int: ...
@external
def PyObject_Hash(value: PyObject) -> int: ...
@external
def PyObject_GetBuffer(exporter: PyObject, buffer: PyBuffer, flags: int) -> Int32: ...
@external
def PyList_Append(items: PyObject, item: PyObject) -> Int32: ...
@external
def PyList_SetItem(items: PyObject, index: int, stolen_item: PyObject) -> Int32: ...
@external
def PyList_SetSlice(items: PyObject, start: int, end: int, new_items: PyObject) -> Int32: ...
@external
def PyTuple_SetItem(items: PyObject, index: int, stolen_item: PyObject) -> Int32: ...


@external
def PyErr_GetRaisedException() -> PyObject: ...  # returns a new reference, and clears the error indicator
@external
def PyErr_SetObject(exception_type: PyObject, value: PyObject) -> None: ...
@external
def PyErr_BadArgument() -> Int32: ...
@external
def PyBuffer_Release(buffer: PyBuffer) -> None: ...
@external
def PyErr_Clear() -> None: ...
@external
def PyByteArray_AsString(value: PyObject) -> Address: ...
@external
def PyType_IsSubtype(subtype: PyObject, base: PyObject) -> Int32: ...
@external
def Py_IncRef(value: PyObject) -> None: ...
@external
def Py_DecRef(value: PyObject) -> None: ...
@external
def PyEval_SaveThread() -> Address: ...  # releases the GIL
@external
def PyEval_RestoreThread(thread_state: Address) -> None: ...
@external
def PyThread_get_thread_ident() -> int: ...


def _emit_c_string(builder: ir.IRBuilder, text: str) -> ir.Value:
    name = f"shoal.text.{text}"
    data = cgutils.make_bytearray(text.encode() + b"\0")
    constant = builder.module.globals.get(name) or cgutils.global_constant(builder.module, name, data)
    return builder.bitcast(constant, I8.as_pointer())


@kernel
def call_method(
    name_cache: WordArray[PyObject], name: Address, args: WordArray[PyObject], count: int, integer_mask: int
) -> PyObject:
    """Call the method of `args[0]` that the C string `name` names, and return a new reference or NULL.

    `name_cache[0]` stores that name as a Python string. Bit i of `integer_mask` marks `args[i]` as a C integer.
    """
    if not name_cache[0]:
        name_cache[0] = PyUnicode_InternFromString(name)
    is_allocated = name_cache[0] != NULL
    for index in range(count):  # new references, since the method may free a borrowed argument
        args[index] = PyLong_FromLong(cast(int, args[index])) if integer_mask >> index & 1 else incref(args[index])
        is_allocated = is_allocated and args[index] != NULL
    result = PyObject_VectorcallMethod(name_cache[0], args, count, NULL) if is_allocated else NULL
    for index in range(count):
        decref(args[index])
    return result


def declare_method(name: str, argument_format: str = "") -> Callable[..., PyObject]:
    """Return a function that calls the method `name` of its first argument, and returns a new reference or NULL.

    `argument_format` has a letter for each further argument: O for an object, and L for an integer.
    """

    def emit(builder: ir.IRBuilder, *args: ir.Value) -> ir.Value:
        name_cache = cgutils.add_global_variable(builder.module, I64, f"shoal.name.{name}")
        name_cache.linkage, name_cache.initializer = "internal", I64(0)
        words = cgutils.alloca_once(builder, I64, len(args))
        for index, argument in enumerate(args):
            builder.store(argument, builder.gep(words, [I64(index)]))
        addresses = [builder.ptrtoint(value, I64) for value in (name_cache, _emit_c_string(builder, name), words)]
        integer_mask = sum(1 << index for index, letter in enumerate(argument_format, 1) if letter == "L")
        function_type = ir.FunctionType(I64, [I64] * 5)
        function = cgutils.get_or_insert_function(builder.module, function_type, cast(Any, call_method).symbol)
        return builder.call(function, [*addresses, I64(len(args)), I64(integer_mask)])

    return declare_intrinsic(1 + len(argument_format), Pointer(PyObject), emit)


@kernel
def incref[T: PyObject](value: T) -> T:
    """Return a new reference to `value`, which may be NULL."""
    if value and likely(0 < value.reference_count < IMMORTAL_REFERENCE_COUNT - 1):
        value.reference_count += 1
    elif value:
        Py_IncRef(value)
    return value


@kernel
def decref(value: PyObject) -> None:
    """Release a reference to `value`, which may be NULL."""
    if value and likely(1 < value.reference_count < IMMORTAL_REFERENCE_COUNT):
        value.reference_count -= 1
    elif value:
        Py_DecRef(value)


@kernel
def set_reference(field_address: Address, value: PyObject) -> None:
    """Store `value` in a field and release the field's old reference, as Py_XSETREF does. Steals `value`."""
    field = cast(WordArray[PyObject], field_address)
    old_value = field[0]
    field[0] = value
    decref(old_value)


def make_field_clearer(offsets: Sequence[int]) -> Callable[[PyObject], None]:
    """Return a function that clears the references at `offsets` in an object. Its inline tests skip NULL fields."""

    def emit(builder: ir.IRBuilder, address: ir.Value) -> None:
        function_type = ir.FunctionType(ir.VoidType(), [I64, I64])
        setter = cgutils.get_or_insert_function(builder.module, function_type, cast(Any, set_reference).symbol)
        for offset in offsets:
            field = builder.add(address, I64(offset))
            reference = builder.load(builder.inttoptr(field, I64.as_pointer()))
            with builder.if_then(builder.icmp_unsigned("!=", reference, I64(0)), likely=False):
                builder.call(setter, [field, I64(0)])

    return declare_intrinsic(1, types.void, emit)


_clear_fields = make_field_clearer(
    [REFERENCE_FIELDS_OFFSET + WORD_BYTES * index for index in range(MAX_REFERENCE_FIELDS)]
)


@entry
def clear_object(self: PyObject) -> int:
    """Implement tp_clear: release the fields of `self` that hold strong references."""
    _clear_fields(self)
    return 0


@kernel
def release_gil_if_large(size_bytes: int) -> Address:
    """Release the GIL if `size_bytes >= GIL_RELEASE_THRESHOLD_BYTES`. Return the argument for `restore_gil`."""
    return PyEval_SaveThread() if size_bytes >= GIL_RELEASE_THRESHOLD_BYTES else NULL


@kernel
def restore_gil(thread_state: Address) -> None:
    if thread_state:
        PyEval_RestoreThread(thread_state)


@kernel
def get_bytes_data(value: PyObject) -> Address:
    """Return the address of the contents of the bytes object `value`. This does not need the GIL."""
    return cast(Address, value) + BYTES_DATA_OFFSET


@kernel
def get_size(value: PyObject) -> int:
    """Return the length of a bytes object, a list or a tuple."""
    return cast(PyVarObject, value).size


@kernel
def call_one_argument(function: PyObject, argument: PyObject) -> PyObject:
    """Return a new reference to `function(argument)`, or NULL with an exception set."""
    args = allocate_stack_words()
    args[0] = argument
    return PyObject_Vectorcall(function, args, 1, NULL)


@kernel
def call_two_arguments(function: PyObject, first: PyObject, second: PyObject) -> PyObject:
    """Return a new reference to `function(first, second)`, or NULL with an exception set."""
    args = allocate_stack_words()
    args[0], args[1] = first, second
    return PyObject_Vectorcall(function, args, 2, NULL)


@kernel
def discard_result(result: PyObject) -> StatusCode:
    """Steal and release the `result` of a call. Return OK, or RAISED if it is NULL."""
    decref(result)
    return OK if result else RAISED


@kernel
def consume_integer(result: PyObject) -> int:
    """Steal the `result` of a call, a non-negative integer. Return its value, or RAISED if it is NULL."""
    value = PyLong_AsLong(result) if result else RAISED
    decref(result)
    return value


@kernel
def create_triple(first: int, second: int, third: PyObject) -> PyObject:
    """Return a new reference to a tuple of the arguments, or NULL. Steals `third`, which is NULL after an error."""
    items: WordArray[PyObject] = allocate_stack_words()
    items[0], items[1], items[2] = PyLong_FromLong(first), PyLong_FromLong(second), third
    triple = PyTuple_New(3) if items[0] and items[1] and third else NULL
    for index in range(3):
        if triple:
            PyTuple_SetItem(triple, index, items[index])
        else:
            decref(items[index])
    return triple


@kernel
def convert_none_to_null(value: PyObject) -> PyObject:
    """Return `value`, borrowed, or NULL if it is None."""
    return NULL if value == get_none() else value


@kernel
def has_type_flag(value: PyObject, flags: int) -> bool:
    """Return whether the type of `value` has any of the *_SUBCLASS `flags`."""
    return cast(WordArray[int], cast(Address, value.type) + TYPE_FLAGS_OFFSET)[0] & flags != 0


@kernel
def is_instance(value: PyObject, base_type: PyObject) -> bool:
    return PyType_IsSubtype(value.type, base_type) != 0


@kernel
def is_array(value: PyObject) -> bool:
    """Return whether `value` is a NumPy array."""
    return likely(value.type == get_array_type()) or (
        value.type != get_int_type() and is_instance(value, get_array_type())
    )


@inline_kernel
def get_buffer_address(buffer: PyObject) -> Address:
    """Return the address of a contiguous array, bytes or bytearray, or the value of an integer.

    Return NULL if `buffer` is NULL or a list (of per-rank addresses), and RAISED if it has any other type.
    """
    if not buffer:
        return NULL
    if is_array(buffer):
        return cast(PyArrayObject, buffer).data
    if has_type_flag(buffer, LONG_SUBCLASS):
        return Address(PyLong_AsLong(buffer))
    if has_type_flag(buffer, BYTES_SUBCLASS):
        return get_bytes_data(buffer)
    if buffer.type == get_bytearray_type():
        return PyByteArray_AsString(buffer)
    if has_type_flag(buffer, LIST_SUBCLASS):
        return NULL
    PyErr_BadArgument()
    return Address(RAISED)


@kernel
def get_dict_item(mapping: PyObject, key: int) -> PyObject:
    """Return a borrowed reference to `mapping[key]`, or NULL if there is none. It never raises."""
    key_object = PyLong_FromLong(key)
    if not key_object:
        PyErr_Clear()
        return NULL
    value = PyDict_GetItem(mapping, key_object)
    decref(key_object)
    return value


@kernel
def is_exception_instance(exception: PyObject) -> bool:
    """Return whether `exception` is an `Exception`, which KeyboardInterrupt and SystemExit are not."""
    return is_instance(exception, cast(WordArray[PyObject], get_exception_type_address())[0])


@kernel
def raise_exception(exception: PyObject) -> None:
    PyErr_SetObject(exception.type, exception)
