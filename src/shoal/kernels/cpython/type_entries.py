"""The garbage collection slots of the types that `native.create_python_type` creates. All run with the GIL."""

from typing import cast

from numba import types

from shoal.kernels.cpython.cpython_api import clear_object, decref
from shoal.kernels.layout import MAX_REFERENCE_FIELDS, REFERENCE_FIELDS_OFFSET, Address, PyObject, WordArray
from shoal.kernels.toolchain.declarations import entry, external
from shoal.kernels.toolchain.intrinsics import declare_indirect_call

_call_visitor = declare_indirect_call(2, types.int32)


@external
def PyObject_GC_UnTrack(value: PyObject) -> None: ...
@external
def PyObject_GC_Del(value: PyObject) -> None: ...


@entry
def traverse_object(self: PyObject, visitor: Address, argument: Address) -> int:
    """Implement tp_traverse: visit the type of `self`, and its fields that hold strong references."""
    references = cast(WordArray[PyObject], cast(Address, self) + REFERENCE_FIELDS_OFFSET)
    for index in range(MAX_REFERENCE_FIELDS):
        result = _call_visitor(visitor, references[index], argument) if references[index] else 0
        if result:
            return result
    return _call_visitor(visitor, self.type, argument)


@entry
def free_object(self: PyObject) -> None:
    """Implement tp_dealloc."""
    heap_type = self.type
    PyObject_GC_UnTrack(self)
    clear_object(self)
    PyObject_GC_Del(self)
    decref(heap_type)
