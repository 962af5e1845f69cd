"""Compiled functions that create request handles and wait for them. Every kernel here needs the GIL.

A handle is the user's object for a request. Its `target` is that request, or None if the handle is inactive.
`native.get_function("x")` returns `function_x`, whose docstring starts with its Python parameters in parentheses.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyLong_AsLong,
    convert_none_to_null,
    decref,
    discard_result,
    get_bytes_data,
    get_none,
    incref,
    is_instance,
    set_reference,
)
from shoal.kernels.layout import (
    CANCELLED,
    NO_TIMEOUT_NS,
    NULL,
    OK,
    PENDING,
    RAISED,
    SUCCEEDED,
    WORD_BYTES,
    HandleStruct,
    Nanoseconds,
    PyObject,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.requests.creation import PyType_GenericAlloc
from shoal.kernels.requests.progress import wait_for_request
from shoal.kernels.requests.progress_entries import wait_for_any
from shoal.kernels.requests.submission import raise_error
from shoal.kernels.toolchain.declarations import entry, get_address, kernel
from shoal.kernels.upcalls import HandleUpcalls, bind_upcall

raise_wrong_type = bind_upcall(HandleUpcalls._raise_wrong_type)
raise_truncated = bind_upcall(HandleUpcalls._raise_truncated)


@kernel
def check_handles(args: WordArray[HandleStruct], first_index: int, arg_count: int) -> StatusCode:
    """Raise unless the `args` from `first_index` on are instances of the class `args[0]`."""
    for index in range(first_index, arg_count):
        if not is_instance(args[index], args[0]):
            return discard_result(raise_wrong_type(args[0], args[index]))
    return OK


@kernel
def complete_handle_request(handle_class: PyObject, handle: HandleStruct, request: RequestStruct) -> StatusCode:
    """Wait for `request`, just removed from `handle`. Raise if it has failed, or if its message was truncated.

    A request class may override `raise_error` to return normally, which counts as success.
    """
    fails_group_on_error = True
    if request.status == PENDING and wait_for_request(request, NO_TIMEOUT_NS, fails_group_on_error) == RAISED:
        set_reference(get_address(handle.target), incref(request))  # or waiting again would report a success
        return RAISED
    if request.status != SUCCEEDED:
        status = OK if request.status == CANCELLED else discard_result(raise_error(request))
        if request.pending_status == PENDING:  # an overriding `raise_error` was interrupted while it waited
            set_reference(get_address(handle.target), incref(request))
        return status
    return OK if request.nbytes <= request.capacity_bytes else discard_result(raise_truncated(handle_class, request))


@entry
def function_create_handle(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(class, request): return a new handle of `request`, without calling `__new__` or `__init__`."""
    handle = cast(HandleStruct, PyType_GenericAlloc(args[0], 0))
    if handle:
        handle.target = incref(args[1])
    return handle


@entry
def function_complete_handles(self: PyObject, args: WordArray[HandleStruct], arg_count: int) -> PyObject:
    """(class, *handles): wait for each handle, and make it inactive unless interrupted. Stop at the first error."""
    if check_handles(args, 1, arg_count) == RAISED:
        return NULL
    for index in range(1, arg_count):
        request = cast(RequestStruct, convert_none_to_null(args[index].target))
        if request:
            args[index].target = incref(get_none())
            status = complete_handle_request(args[0], args[index], request)
            decref(request)
            if status == RAISED:
                return NULL
    return incref(get_none())


@entry
def function_wait_for_any_handle(self: PyObject, args: WordArray[HandleStruct], arg_count: int) -> PyObject:
    """(class, timeout_ns, *handles): return the index of a handle whose request is complete, and leave it active.

    The result is None after `timeout_ns`, and NotImplemented if no handle is active or they belong to several jobs.
    """
    if check_handles(args, 2, arg_count) == RAISED:
        return NULL
    handle_count = arg_count - 2
    storage = PyBytes_FromStringAndSize(NULL, handle_count * WORD_BYTES)
    if not storage:
        return NULL
    requests = cast(WordArray[PyObject], get_bytes_data(storage))
    for index in range(handle_count):  # new references, because another thread may free a handle during the wait
        requests[index] = incref(args[2 + index].target or get_none())
    result = wait_for_any(requests, handle_count, Nanoseconds(PyLong_AsLong(args[1])))
    for index in range(handle_count):
        decref(requests[index])
    decref(storage)
    return result
