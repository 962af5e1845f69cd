"""Decorators that declare kernels (functions that Numba compiles) and C functions, and keep their types for mypy.

Kernels follow CPython's convention for errors: a failing kernel sets the exception, and returns NULL if its result is a
pointer and RAISED (-1) otherwise. A `bool` result never signals an exception. Arguments are passed by position.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from numba import types

from shoal.kernels.layout import Int32
from shoal.kernels.toolchain.pointers import get_address as get_address
from shoal.kernels.toolchain.pointers import get_numba_type


class Kernel(NamedTuple):
    """A function to compile, with its Numba signature. Only entry points are exported."""

    function: Callable[..., Any]
    signature: Any
    is_entry_point: bool


KERNELS: dict[str, Kernel] = {}  # by symbol name
INLINE_KERNELS: set[Callable[..., Any]] = set()


def declare_kernel(function: Callable[..., Any], signature: Any, is_entry_point: bool = False) -> Any:
    """Register `function`, and return an external symbol for it, so that Numba compiles it once and LLVM inlines it."""
    name = f"shoal_{function.__name__}" if is_entry_point else f"{function.__module__}.{function.__name__}"
    assert name not in KERNELS, f"two kernels are named {name}"
    KERNELS[name] = Kernel(function, signature, is_entry_point)
    return types.ExternalFunction(name, signature)


def get_signature(function: Callable[..., Any]) -> Any:
    """Return the Numba signature that the annotations of `function` describe."""
    *parameters, result = inspect.get_annotations(function).values()
    return get_numba_type(result)(*map(get_numba_type, parameters))


def kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Declare a compiled function that other kernels call."""
    return declare_kernel(function, get_signature(function))


def inline_kernel[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Declare a kernel that is always inlined, because its call overhead is measurable in a small collective."""
    INLINE_KERNELS.add(function)
    return kernel(function)


def entry[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Declare an entry point: a compiled function that CPython calls."""
    return declare_kernel(function, get_signature(function), is_entry_point=True)


def external[**P, R](prototype: Callable[P, R]) -> Callable[P, R]:
    """Declare the function of libc, CPython or NumPy that has the name of `prototype`. A C `int` result is Int32."""
    signature = get_signature(prototype)
    if inspect.get_annotations(prototype)["return"] is Int32:
        signature = types.int32(*signature.args)
    return types.ExternalFunction(prototype.__name__, signature)
