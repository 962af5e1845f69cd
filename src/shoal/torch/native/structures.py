"""The C structures that shoal's compiled parser of process group arguments reads."""

from typing import Annotated

from shoal.kernels.layout import (
    Address,
    Embedded,
    Int32,
    PyObject,
    Structure,
    UInt8,
    UInt16,
    UInt32,
    WordArray,
    structure,
)

DL_CPU = 1  # DLPack's device type
ABSENT = -1  # in place of the index of an argument that a method does not have
MAX_OPTIONS_WORDS = 16
MAX_ITEMSIZE = 16  # that of complex128

# The flags of an argument.
NO_FLAGS = 0  # one tensor, or an argument that holds no tensors
WRAPPED = 1 << 0  # enclosed in a further list of one item
BLOCKS = 1 << 1  # a list with a tensor for each rank
BATCH = 1 << 2  # a list with a tensor for each call of a coalesced call
NESTED = 1 << 3  # with BATCH: a list with one BATCH list for each rank
PARTITIONED = 1 << 4  # with BATCH: each tensor has an equal block for each rank
SPLIT = 1 << 5  # divided into rows by the list of split sizes that is two arguments later
ROOT_ONLY = 1 << 6  # ignored except on the root
WRITTEN = 1 << 7  # written by the call. An argument named `output` needs no flag.


@structure
class DLTensor(Structure):
    """DLPack's description of a tensor. `strides` are in elements."""

    data: Address
    device_type: Int32
    device_id: Int32
    ndim: Int32
    type_code: UInt8
    bits: UInt8
    lanes: UInt16
    shape: WordArray[int]
    strides: WordArray[int]
    byte_offset: int


@structure
class DLPackExchangeAPI(Structure):
    """The start of the function table of DLPack's C exchange API."""

    major_version: UInt32
    minor_version: UInt32
    previous_api: Address
    managed_tensor_allocator: Address
    managed_tensor_from_py_object_no_sync: Address
    managed_tensor_to_py_object_no_sync: Address
    dltensor_from_py_object_no_sync: Address


@structure
class CppWrapper(PyObject):
    """The Python object that wraps a C++ tensor or options structure. `offsets.py` validates this layout."""

    cpp_object: WordArray[int]


@structure
class OperandLayout(Structure):
    """The argument index and the flags of a method's input or output."""

    index: int
    flags: int


@structure
class ArgumentLayout(Structure):
    """How to read the arguments of one process group method. The `PyObject` fields are borrowed and never freed."""

    argument_count: int  # The last argument is a collective's options, or a message's tag.
    source: Embedded[OperandLayout]  # the input, and also the output if `target.index` is ABSENT
    target: Embedded[OperandLayout]  # the output
    peer_index: int  # the argument index of a message's `dst` or `src`
    bypass_checks: PyObject  # a tuple of predicates. If any is true, the call is validated in Python.

    options_type: PyObject
    options_keyword: PyObject
    options_word_count: int
    options_masks: Annotated[WordArray[int], MAX_OPTIONS_WORDS]  # the bits of the C++ options that shoal reads
    async_word_index: int
    async_mask: int
    root_word_index: int

    tensor_type: PyObject
    parameter_type: PyObject
    dispatch_keys_word_index: int
    unsupported_dispatch_keys: int  # a mask of the keys that a dense CPU tensor does not have
    export_tensor: Address  # `dltensor_from_py_object_no_sync`
    dtype_attribute_name: PyObject
    untyped_dtypes: PyObject  # a tuple of NumPy's void dtypes, by item size
    get_storage: PyObject
    get_storage_offset: PyObject
    get_storage_bytes: PyObject
