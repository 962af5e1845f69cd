"""Injecting faults into the UCX functions that the kernels call."""

import ctypes
from functools import partial

from shoal.transport.net.interface import leak_reference
from tests.support.assertions import set_attribute

UcxFunction = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)


def replace_ucx_function(transport, name, function):
    """Have compiled code call `function(original_function, *arguments)` in place of the C function `name`."""
    original_function = UcxFunction(getattr(transport, name))
    leak_reference(callback := UcxFunction(partial(function, original_function)))
    set_attribute(transport, name, ctypes.cast(callback, ctypes.c_void_p).value)
