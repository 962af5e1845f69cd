"""Verifying what the kernels (compiled code) assume of the CPU, CPython and NumPy, to prevent segmentation faults."""

import ctypes
import platform
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np
from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from shoal.core.errors import Error
from shoal.kernels import layout
from shoal.kernels.toolchain import machine

_MAX_FRAME_DISTANCE = 4  # a debugger or torch.compile inserts hidden frames between a callee and its caller
_NUMPY_API_INDICES = {  # in the function table of NumPy's C API. NumPy's ABI fixes these indices
    "PyArray_Type": 2,
    "PyGenericArrType_Type": 10,
    "PyArray_DescrFromType": 45,
    "PyArray_FromAny": 69,
    "PyArray_Return": 76,
    "PyArray_ToList": 86,
    "PyArray_NewFromDescr": 94,
}


def get_numpy_symbols() -> dict[str, int]:
    """Return the address of each NumPy C API symbol that the kernels use. No library exports these symbols."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.py_object, ctypes.c_char_p)
    table = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(_multiarray_umath._ARRAY_API, None)
    return {name: table[index] for name, index in _NUMPY_API_INDICES.items()}


def check_abi(numpy_symbols: Mapping[str, int]) -> None:
    """Raise Error unless the kernels can run in this process. `numpy_symbols` is from `get_numpy_symbols`."""
    cpu = machine.get_architecture()
    if cpu not in (["x86_64"] if layout.IS_X86 else ["aarch64", "arm64"]):
        raise Error(f"shoal's kernels need x86-64 or AArch64, but this is Python for {cpu} on {platform.machine()}")
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Error(f"shoal's kernels need a CPython that is not free-threaded, but this is Python {sys.version}")
    for description, is_as_expected in _compare_layouts(numpy_symbols):
        if not is_as_expected:
            raise Error(
                f"shoal's kernels do not support how Python {platform.python_version()} with NumPy {np.__version__} "
                f"lays out {description}: upgrade shoal, or use an older Python or NumPy"
            )


def _compare_layouts(numpy_symbols: Mapping[str, int]) -> Iterator[tuple[str, bool]]:
    """Yield each layout's description and whether it matches `layout`. After a mismatch, later checks may crash."""
    yield "a pointer", ctypes.sizeof(ctypes.c_void_p) == layout.WORD_BYTES
    yield "an object", object.__basicsize__ == layout.REFERENCE_FIELDS_OFFSET
    data = b"contents"
    yield "a bytes object", ctypes.string_at(id(data) + layout.BYTES_DATA_OFFSET, len(data)) == data
    sequences = data, (data_list := list(data)), tuple(data)
    yield "a size", all(layout.PyVarObject.from_address(id(sequence)).size == len(data) for sequence in sequences)
    items: Any = layout.PyListObject.from_address(id(data_list)).items
    yield "a list", ctypes.c_int64.from_address(items).value == id(data_list[0])
    yield "a type's flags", ctypes.c_uint32.from_address(id(list) + layout.TYPE_FLAGS_OFFSET).value == list.__flags__
    owner_list = [np.zeros((3, 10), "S7")[:, ::2]]  # holds the array's only reference
    array_fields: Any = layout.PyArrayObject.from_address(id(owner_list[0]))
    yield "a reference count", array_fields.reference_count == 1
    [array] = owner_list
    yield "an object's type", array_fields.type == id(np.ndarray)
    yield "a frame", _is_frame_linked_to_caller()
    type_addresses = numpy_symbols["PyArray_Type"], numpy_symbols["PyGenericArrType_Type"]
    yield "the function table of NumPy's C API", type_addresses == (id(np.ndarray), id(np.generic))
    actual_values = array_fields.data, array_fields.ndim, array_fields.base, array_fields.dtype
    yield "an array", actual_values == (array.ctypes.data, array.ndim, id(array.base), id(array.dtype))
    word_pair_type = ctypes.c_int64 * 2
    yield "an array's shape", tuple(word_pair_type.from_address(array_fields.shape)) == array.shape
    yield "an array's strides", tuple(word_pair_type.from_address(array_fields.strides)) == array.strides
    yield "a dtype", layout.PyArrayDescriptor.from_address(array_fields.dtype).itemsize == array.itemsize
    read_only_array = np.frombuffer(data, np.uint8)
    mask = layout.C_CONTIGUOUS | layout.WRITEABLE
    flags = array_fields.flags & mask, layout.PyArrayObject.from_address(id(read_only_array)).flags & mask
    yield "an array's flags", flags == (layout.WRITEABLE, layout.C_CONTIGUOUS)


def _is_frame_linked_to_caller() -> bool:
    """Return whether this thread's state points to this call's `InterpreterFrame`, which links to the caller's."""
    frame: Any = layout.PyFrameObject.from_address(id(sys._getframe()))
    caller: Any = layout.PyFrameObject.from_address(id(sys._getframe(1)))
    thread_state = ctypes.PYFUNCTYPE(ctypes.c_int64)(("PyThreadState_Get", ctypes.pythonapi))()
    address = ctypes.c_int64.from_address(thread_state + layout.CURRENT_FRAME_OFFSET).value
    if layout.IS_CURRENT_FRAME_INDIRECT:
        address = ctypes.c_int64.from_address(address).value
    if address != frame.interpreter_frame:
        return False
    for _ in range(_MAX_FRAME_DISTANCE):
        address = address and cast(Any, layout.InterpreterFrame.from_address(address)).previous
        if address and address == caller.interpreter_frame:
            return True
    return False
