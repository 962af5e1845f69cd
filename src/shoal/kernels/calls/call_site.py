"""Finding the line of the user's code that made a call, like `health.call_sites.find_call_site`, with the GIL.

The search follows the interpreter's own frames, because the public API creates a frame object for each of them.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    PyList_GetItem,
    PyList_SetItem,
    PyObject_GetAttr,
    declare_object,
    decref,
    discard_result,
    get_true,
    incref,
)
from shoal.kernels.layout import (
    CODE_CACHE_LENGTH,
    CURRENT_FRAME_OFFSET,
    IS_CURRENT_FRAME_INDIRECT,
    NULL,
    OK,
    RAISED,
    Address,
    Int32,
    InterpreterFrame,
    ProcessStruct,
    PyObject,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.toolchain.declarations import external, kernel

get_code_type = declare_object("PyCode_Type")


@external
def PyObject_GetItem(container: PyObject, key: PyObject) -> PyObject: ...
@external
def PyThreadState_Get() -> Address: ...
@external
def PyUnstable_InterpreterFrame_GetCode(frame: InterpreterFrame) -> PyObject: ...
@external
def PyUnstable_InterpreterFrame_GetLasti(frame: InterpreterFrame) -> Int32: ...


@kernel
def classify_code(process: ProcessStruct, code: PyObject) -> int:
    """Return 1 if `code` belongs to the user's program, 0 if not, or RAISED. A C frame's `code` is None."""
    cache_index = (cast(int, code) >> 6) & (CODE_CACHE_LENGTH - 1)  # the lowest bits of an address vary little
    if code.type != get_code_type() or PyList_GetItem(process.library_code_objects, cache_index) == code:
        return False
    if PyList_GetItem(process.user_code_objects, cache_index) == code:
        return True
    filename = PyObject_GetAttr(code, process.filename_attribute)
    is_library = PyObject_GetItem(process.library_file_cache, filename) if filename else NULL
    decref(filename)
    if discard_result(is_library) == RAISED:
        return RAISED
    is_user_code = is_library != get_true()
    code_cache = process.user_code_objects if is_user_code else process.library_code_objects
    PyList_SetItem(code_cache, cache_index, incref(code))
    return is_user_code


@kernel
def record_call_site(process: ProcessStruct, request: RequestStruct) -> StatusCode:
    """Store in `request` the code object and instruction offset of the innermost frame of user code, if any."""
    frame = cast(WordArray[InterpreterFrame], PyThreadState_Get() + CURRENT_FRAME_OFFSET)[0]
    if IS_CURRENT_FRAME_INDIRECT:
        frame = cast(WordArray[InterpreterFrame], frame)[0]
    while frame:
        code = PyUnstable_InterpreterFrame_GetCode(frame)
        is_user_code = classify_code(process, code)
        decref(code)  # the frame has its own reference
        if is_user_code == RAISED:
            return RAISED
        if is_user_code:
            request.call_site_code = incref(code)
            request.call_site_instruction = PyUnstable_InterpreterFrame_GetLasti(frame)
            return OK
        frame = frame.previous
    return OK
