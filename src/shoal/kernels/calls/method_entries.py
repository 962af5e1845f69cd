"""The type slots of `NativeMethod` (see `comm.native_methods`). With the GIL, each returns a new reference or NULL.

A method forwards its arguments to an entry point (a compiled function) of a communicator's queue, which the instance's
`FrontendStruct` refers to. If it cannot, it calls the Python function that it replaces.
"""

from collections.abc import Callable
from typing import cast

from numba import types

from shoal.kernels.cpython.cpython_api import (
    PyObject_Vectorcall,
    PyTuple_GetItem,
    call_one_argument,
    convert_none_to_null,
    decref,
    get_none,
    get_size,
    get_true,
    incref,
    is_instance,
)
from shoal.kernels.layout import (
    MAX_ARGUMENT_COUNT,
    NULL,
    WORD_BYTES,
    Address,
    FrontendStruct,
    HandleStruct,
    Int32,
    NativeMethod,
    PyObject,
    QueueStruct,
    WordArray,
)
from shoal.kernels.toolchain.declarations import entry, external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, copy_fixed, declare_indirect_call, unlikely

ARGUMENT_COUNT_MASK = (1 << 63) - 1  # clears PY_VECTORCALL_ARGUMENTS_OFFSET
ARGUMENTS_BYTES = MAX_ARGUMENT_COUNT * WORD_BYTES
call_entry_point: Callable[[Address, QueueStruct, WordArray[PyObject], int], PyObject]
call_entry_point = declare_indirect_call(argument_count=3, result_type=types.int64)


@external
def PyMethod_New(function: PyObject, instance: PyObject) -> PyObject: ...
@external
def PyUnicode_Compare(left: PyObject, right: PyObject) -> Int32: ...


@kernel
def find_parameter(method: NativeMethod, name: PyObject) -> int:
    """Return the index of the parameter called `name`, or `method.parameter_count` if there is none."""
    for index in range(method.parameter_count):  # a keyword is usually interned
        if method.parameter_names[index] == name:
            return index
    for index in range(method.parameter_count):
        if PyUnicode_Compare(method.parameter_names[index], name) == 0:
            return index
    return method.parameter_count


@kernel
def bind_parameter(method: NativeMethod, arguments: WordArray[PyObject], index: int, value: PyObject) -> None:
    """Store `value` at the one or two positions of parameter `index` in the entry point's `arguments`."""
    arguments[method.first_argument_indices[index]] = arguments[method.last_argument_indices[index]] = value


@kernel
def find_frontend(method: NativeMethod, instance: PyObject) -> FrontendStruct:
    """Return the FrontendStruct of `instance`, borrowed, or NULL if there is none or it has no queue."""
    if method.handle_type:
        instance = cast(HandleStruct, instance).target if is_instance(instance, method.handle_type) else NULL
    frontend = cast(FrontendStruct, instance)
    return frontend if frontend and is_instance(frontend, method.frontend_type) and frontend.is_native_enabled else NULL


@entry
def call_native_method(self: NativeMethod, args: WordArray[PyObject], nargsf: int, keywords: PyObject) -> PyObject:
    """Implement vectorcall. `args` holds the instance, the positional arguments, and then the values of `keywords`."""
    positional_count = (nargsf & ARGUMENT_COUNT_MASK) - 1
    frontend = find_frontend(self, args[0]) if 0 <= positional_count <= self.parameter_count else NULL
    if not frontend:
        return PyObject_Vectorcall(self.function, args, nargsf, keywords)
    arguments = allocate_stack_words()
    copy_fixed(cast(Address, arguments), cast(Address, self.default_arguments), ARGUMENTS_BYTES)
    for index in range(positional_count):
        bind_parameter(self, arguments, index, args[1 + index])
    bound_mask = (1 << positional_count) - 1
    if unlikely(keywords):
        for keyword_index in range(get_size(keywords)):
            index = find_parameter(self, PyTuple_GetItem(keywords, keyword_index))
            if index == self.parameter_count or bound_mask >> index & 1:
                return PyObject_Vectorcall(self.function, args, nargsf, keywords)
            bind_parameter(self, arguments, index, args[1 + positional_count + keyword_index])
            bound_mask |= 1 << index
    if unlikely(self.required_mask & ~bound_mask):
        return PyObject_Vectorcall(self.function, args, nargsf, keywords)
    queue = incref(frontend.comm)  # since another thread may release the instance's reference during the call
    result = call_entry_point(self.entry_points[frontend.is_async], queue, arguments, self.argument_count)
    decref(queue)
    if result and self.returns_none:
        is_declined = self.can_decline and result != get_true()
        decref(result)
        return PyObject_Vectorcall(self.function, args, nargsf, keywords) if is_declined else incref(get_none())
    if not result or not self.convert_result:
        return result
    converted = call_one_argument(self.convert_result, result)
    decref(result)
    return converted


@entry
def bind_native_method(self: PyObject, instance: PyObject, owner: PyObject) -> PyObject:
    """Implement tp_descr_get as a Python function does."""
    return PyMethod_New(self, instance) if convert_none_to_null(instance) else incref(self)
