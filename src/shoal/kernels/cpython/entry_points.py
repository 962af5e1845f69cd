"""Converting the arguments and results of entry points, the compiled functions that Python calls directly.

An entry point is a METH_FASTCALL function of `(self, args, arg_count)`, since a call through Numba's dispatcher or
ctypes would cost more than a small all-reduce. Each runs with the GIL, borrows its arguments, and returns a new
reference, or NULL with an exception set. The prefix of its name selects the Python type of which it is a method
(`function_` for none), and its docstring starts with its Python parameters.
"""

from shoal.kernels.cpython.cpython_api import PyLong_AsLong, PyLong_FromLong, get_none, incref
from shoal.kernels.layout import NULL, RAISED, Address, PyObject, StatusCode
from shoal.kernels.toolchain.declarations import external, kernel


@external
def PyBool_FromLong(value: int) -> PyObject: ...


@kernel
def get_address_argument(argument: PyObject) -> Address:
    return Address(PyLong_AsLong(argument))


@kernel
def return_none(status: StatusCode) -> PyObject:
    """Return a new reference to None, or NULL if `status` is RAISED, which means that an exception is set."""
    return NULL if status == RAISED else incref(get_none())


@kernel
def return_index(index: int) -> PyObject:
    """Return `index` as a new Python int, or None if it is negative. Return NULL if it is RAISED."""
    return PyLong_FromLong(index) if index >= 0 else return_none(StatusCode(index))
