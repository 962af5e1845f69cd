"""Creating NumPy arrays from compiled code, which needs the GIL."""

from typing import cast

from shoal.kernels.cpython.cpython_api import get_array_type, incref
from shoal.kernels.layout import NULL, WRITEABLE, Address, PyArrayObject, PyObject, WordArray
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words

NPY_UBYTE = 2


@external
def PyArray_DescrFromType(type_number: int) -> PyObject: ...
@external
def PyArray_NewFromDescr(
    cls: PyObject,
    stolen_dtype: PyObject,
    ndim: int,
    shape: WordArray[int],
    strides: WordArray[int],
    data: Address,
    flags: int,
    parent: PyObject,
) -> PyObject: ...


@kernel
def create_byte_array(data: Address, size_bytes: int, owner: PyObject) -> PyArrayObject:
    """Return a new reference to an array of the bytes at `data` that keeps `owner` alive, or NULL.

    If `data` is NULL, the array has its own uninitialized memory.
    """
    shape: WordArray[int] = allocate_stack_words()
    shape[0] = size_bytes
    dtype = PyArray_DescrFromType(NPY_UBYTE)
    flags = WRITEABLE if data else 0  # without `data`, any flag would select Fortran order
    array = cast(PyArrayObject, PyArray_NewFromDescr(get_array_type(), dtype, 1, shape, NULL, data, flags, NULL))
    if array and data:
        array.base = incref(owner)
    return array
