"""Converting a scalar argument to a 0-d array. On completion, a request calls an entry here to convert its result back.

An integer is summed as two limbs, its high and its low 32 bits, to avoid overflow. Every kernel here needs the GIL.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    LONG_SUBCLASS,
    PyLong_FromLong,
    PySequence_GetItem,
    declare_object,
    decref,
    get_array_type,
    get_none,
    get_numpy_scalar_type,
    has_type_flag,
    incref,
    is_instance,
    set_reference,
)
from shoal.kernels.cpython.numpy_api import PyArray_NewFromDescr
from shoal.kernels.layout import NULL, PyArrayObject, PyObject, RequestStruct, WordArray
from shoal.kernels.toolchain.declarations import entry, external, get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, likely

NPY_ARRAY_ENSURECOPY = 0x20
LIMB_BITS, LIMB_MASK = 32, 0xFFFFFFFF
get_float_type, get_complex_type = declare_object("PyFloat_Type"), declare_object("PyComplex_Type")


@external
def PyArray_FromAny(
    value: PyObject, dtype: PyObject, min_ndim: int, max_ndim: int, flags: int, context: PyObject
) -> PyObject: ...
@external
def PyArray_Return(array: PyObject) -> PyObject: ...
@external
def PyArray_ToList(array: PyObject) -> PyObject: ...
@external
def PyNumber_Lshift(value: PyObject, bit_count: PyObject) -> PyObject: ...
@external
def PyNumber_Add(left: PyObject, right: PyObject) -> PyObject: ...


@inline_kernel
def convert_scalar_to_array(value: PyObject) -> PyObject:
    """Return a new reference to an array with a copy of the scalar `value`, or to `value` if it is not a scalar."""
    if likely(value.type == get_array_type() or value == get_none()):
        return incref(value)
    is_real = has_type_flag(value, LONG_SUBCLASS) or is_instance(value, get_float_type())
    if is_real or is_instance(value, get_numpy_scalar_type()) or is_instance(value, get_complex_type()):
        return PyArray_FromAny(value, NULL, 0, 0, NPY_ARRAY_ENSURECOPY, NULL)
    return incref(value)


@kernel
def replace_value(request: RequestStruct, value: PyObject) -> PyObject:
    """Steal `value` as the value of `request`. Return a new reference to None, or NULL if `value` is NULL."""
    set_reference(get_address(request.value), value)
    return incref(get_none()) if value else NULL


@entry
def function_unwrap_python_scalar(self: PyObject, args: WordArray[RequestStruct], arg_count: int) -> PyObject:
    """(request): replace `request.value`, a 0-d array, with a Python scalar."""
    return replace_value(args[0], PyArray_ToList(args[0].value))


@entry
def function_unwrap_numpy_scalar(self: PyObject, args: WordArray[RequestStruct], arg_count: int) -> PyObject:
    """(request): replace `request.value`, a 0-d array, with a NumPy scalar."""
    return replace_value(args[0], PyArray_Return(incref(args[0].value)))


@kernel
def get_limbs(array: PyObject) -> WordArray[int]:
    return cast(WordArray[int], cast(PyArrayObject, array).data)


@kernel
def split_into_limbs(array: PyArrayObject) -> PyObject:
    """Steal `array`, which holds one int64. Return a new reference to an array of its high and its low 32 bits."""
    value = cast(WordArray[int], array.data)[0]
    shape = allocate_stack_words()
    shape[0] = 2
    result = PyArray_NewFromDescr(get_array_type(), incref(array.dtype), 1, shape, NULL, NULL, 0, NULL)
    decref(array)
    if result:
        limbs = get_limbs(result)
        limbs[0], limbs[1] = value >> LIMB_BITS, value & LIMB_MASK
    return result


@entry
def function_join_python_limbs(self: PyObject, args: WordArray[RequestStruct], arg_count: int) -> PyObject:
    """(request): replace `request.value`, a sum of results of `split_into_limbs`, with the exact Python integer."""
    limbs = get_limbs(args[0].value)
    high, low, shift = PyLong_FromLong(limbs[0]), PyLong_FromLong(limbs[1]), PyLong_FromLong(LIMB_BITS)
    shifted = PyNumber_Lshift(high, shift) if high and low and shift else NULL
    total = PyNumber_Add(shifted, low) if shifted else NULL
    for number in (high, low, shift, shifted):
        decref(number)
    return replace_value(args[0], total)


@entry
def function_join_numpy_limbs(self: PyObject, args: WordArray[RequestStruct], arg_count: int) -> PyObject:
    """(request): replace `request.value`, a sum of results of `split_into_limbs`, with an `np.int64`, modulo 2**64."""
    limbs = get_limbs(args[0].value)
    limbs[0] = (limbs[0] + (limbs[1] >> LIMB_BITS)) << LIMB_BITS | limbs[1] & LIMB_MASK
    return replace_value(args[0], PySequence_GetItem(args[0].value, 0))
