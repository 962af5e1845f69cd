"""The structures of native methods, which forward a frontend's calls to entry points: see `comm.native_methods`.

A frontend is the NumPy, mpi4py or torch API. An entry point is a compiled function that Python can call.
"""

from typing import Annotated

from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.requests import QueueStruct
from shoal.kernels.layout.structures import Owned, structure
from shoal.kernels.layout.value_types import Address, WordArray

MAX_ARGUMENT_COUNT = 8  # of an entry point to which a NativeMethod forwards


@structure
class FrontendStruct(PyObject):
    """The base of a frontend's object for one group, or for one MPI window. A window's `comm` is not a QueueStruct."""

    comm: Owned[QueueStruct]
    is_native_enabled: bool  # whether the entry points of `comm` may be called
    is_async: bool  # whether collectives return their requests


@structure
class NativeMethod(PyObject):
    """A method of a FrontendStruct, or of a wrapper (HandleStruct) of one, that calls an entry point of its `comm`."""

    attributes: Owned[PyObject]  # its `__dict__`
    function: Owned[PyObject]  # the Python function that this method replaces
    frontend_type: Owned[PyObject]
    handle_type: Owned[PyObject]  # the class of `self` if that is a HandleStruct, and otherwise NULL
    convert_result: Owned[PyObject]  # a function to apply to the result of the entry point, or NULL
    keepalive: Owned[PyObject]  # owns the references in `parameter_names` and `default_arguments`
    vectorcall: Address
    returns_none: bool  # whether to discard the result of the entry point
    can_decline: bool  # with `returns_none`: whether to call `function` unless the entry point returns True
    entry_points: Annotated[WordArray[Address], 2]  # indexed by `FrontendStruct.is_async`
    parameter_count: int  # without `self`
    required_mask: int  # has bit i set if parameter i has no default
    parameter_names: Annotated[WordArray[PyObject], MAX_ARGUMENT_COUNT]
    # For each parameter, the indices of the one or two arguments of the entry point that take its value.
    first_argument_indices: Annotated[WordArray[int], MAX_ARGUMENT_COUNT]
    last_argument_indices: Annotated[WordArray[int], MAX_ARGUMENT_COUNT]
    argument_count: int  # of the entry point
    default_arguments: Annotated[WordArray[PyObject], MAX_ARGUMENT_COUNT]
