"""The leading fields of CPython's and NumPy's objects. `abi_checks` verifies them before any kernel runs."""

import sys

from shoal.kernels.layout.constants import WORD_BYTES
from shoal.kernels.layout.structures import Structure, structure
from shoal.kernels.layout.value_types import Address, Int32, StructArray, UInt8, WordArray

BYTES_DATA_OFFSET = bytes.__basicsize__ - 1  # the basic size includes the terminating zero byte
TYPE_FLAGS_OFFSET = 21 * WORD_BYTES  # of tp_flags in PyTypeObject
REFERENCE_FIELDS_OFFSET = 2 * WORD_BYTES  # of the strong references in shoal's own PyObject subtypes
IMMORTAL_REFERENCE_COUNT = 1 << 30  # an object with this many references may be immortal
# Python 3.12 has `tstate->cframe->current_frame`, and later versions have `tstate->current_frame`.
IS_CURRENT_FRAME_INDIRECT = sys.version_info < (3, 13)
CURRENT_FRAME_OFFSET = (7 if IS_CURRENT_FRAME_INDIRECT else 9) * WORD_BYTES  # in PyThreadState
C_CONTIGUOUS, WRITEABLE = 0x1, 0x400  # PyArrayObject.flags


@structure
class PyObject(Structure):
    reference_count: int
    type: "PyObject"


@structure
class PyVarObject(PyObject):
    """A bytes object, a list or a tuple."""

    size: int


@structure
class PyListObject(PyVarObject):
    items: WordArray[PyObject]


@structure
class InterpreterFrame(Structure):
    """`_PyInterpreterFrame`. The chain includes the interpreter's internal frames, which tracebacks omit."""

    executable: int
    previous: "InterpreterFrame"


@structure
class PyFrameObject(PyObject):
    back: PyObject
    interpreter_frame: InterpreterFrame


@structure
class Character(Structure):
    """A C `char`."""

    code: UInt8


@structure
class PyBuffer(Structure):
    """The leading fields of `Py_buffer`, which is part of the stable ABI."""

    data: Address
    exporter: PyObject
    size_bytes: int
    itemsize: int
    is_readonly: Int32
    ndim: Int32
    format: StructArray[Character]


@structure
class PyArrayDescriptor(PyObject):
    """`PyArray_Descr`, as of NumPy 2."""

    scalar_type: PyObject
    packed_type_fields: int  # the characters `kind`, `type` and `byteorder`, then `type_num`
    flags: int
    itemsize: int


@structure
class PyArrayObject(PyObject):
    data: Address
    ndim: Int32
    shape: WordArray[int]
    strides: WordArray[int]
    base: PyObject
    dtype: PyArrayDescriptor
    flags: Int32
