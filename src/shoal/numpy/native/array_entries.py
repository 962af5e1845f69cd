"""The NumPy frontend's decoder: native methods of `comm.queue.Queue` that turn a call's arguments into a request.

A method needs a plan, the cached result of validating similar arguments. Without one it calls the slow path, in Python.
A collective's arguments are `(operation, x, out, counts, out_counts, *settings)`, and a message's are
`(operation, x, peer, tag)`. `operation` is the function of `numpy.operations` that validates them in the slow path.
`settings` are the op and the root. A reduction or a broadcast whose `out` is None is in place.
Every kernel here needs the GIL and borrows its arguments. A result of NULL with no exception set selects the slow path.
"""

from typing import cast

from shoal.kernels.calls.operands import compute_counts, fill_operand
from shoal.kernels.calls.plan_lookup import find_plan, get_plan_extension, mix_array, mix_settings
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    PyLong_FromLong,
    convert_none_to_null,
    decref,
    discard_result,
    get_array_type,
    get_bytes_data,
    get_none,
    get_size,
    incref,
)
from shoal.kernels.cpython.numpy_api import PyArray_NewFromDescr
from shoal.kernels.layout import (
    INFERRED,
    NULL,
    RAISED,
    Int32,
    Operand,
    PyArrayObject,
    PyObject,
    QueueStruct,
    WordArray,
)
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.primitives.strides import count_elements
from shoal.kernels.requests.creation import create_collective, create_message
from shoal.kernels.requests.submission import call_slow_path, submit, submit_decoded
from shoal.kernels.toolchain.declarations import entry, external, get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, fill_zeros, unlikely
from shoal.numpy.native.layout import ArrayPlanExtension
from shoal.numpy.native.scalar_entries import convert_scalar_to_array, split_into_limbs

OPERATION, X, OUT, COUNTS, OUT_COUNTS, FIRST_SETTING = range(6)  # indices of a collective's arguments
PEER, TAG = 2, 3  # indices of a message's arguments
PY_EQ = 2  # CPython's `Py_EQ`


@external
def PyObject_RichCompareBool(left: PyObject, right: PyObject, operator: int) -> Int32: ...


@inline_kernel
def hash_collective(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, x: PyObject) -> int:
    """Return the plan key of a collective. `x` is `args[X]`, converted to an array if it is a scalar."""
    is_aliased, has_no_out = args[OUT] == args[X], args[OUT] == get_none()
    flags = is_aliased + 2 * has_no_out + 4 * (args[COUNTS] == get_none()) + 8 * (args[OUT_COUNTS] == get_none())
    key = mix_words(start_digest(cast(int, args[OPERATION])), queue.size << 32 | queue.rank << 4 | flags)
    if unlikely(x != args[X]):
        key = mix_words(key, cast(int, args[X].type))
    key = mix_array(key, x, True)
    if not is_aliased and not has_no_out:
        key = mix_array(key, args[OUT], False)
    return mix_settings(key, cast(WordArray[PyObject], get_address(args[FIRST_SETTING])), arg_count - FIRST_SETTING)


@kernel
def allocate_output(x: PyArrayObject, row_count: int) -> PyObject:
    """Return a new reference to an array of `row_count` rows, with the dtype and the row shape of `x`."""
    shape: WordArray[int] = allocate_stack_words()
    shape[0] = row_count
    for axis in range(1, x.ndim):
        shape[axis] = x.shape[axis]
    return PyArray_NewFromDescr(get_array_type(), incref(x.dtype), max(1, x.ndim), shape, NULL, NULL, 0, NULL)


@kernel
def broadcast_row_shape(queue: QueueStruct, extension: ArrayPlanExtension, is_async: bool) -> PyObject:
    """Before a scatter, submit a broadcast of the root's encoded `x.shape[1:]`. Return a new reference to its buffer.

    On a rank other than the root, that bytes object holds zeros until the broadcast completes.
    """
    if get_plan(extension.row_shape_plan).reads_input:
        buffer = incref(extension.row_shape)
    else:
        buffer = PyBytes_FromStringAndSize(NULL, get_size(extension.row_shape))
        if not buffer:
            return NULL
        fill_zeros(get_bytes_data(buffer), get_size(buffer))
    operand = cast(Operand, allocate_stack_words())
    fill_operand(operand, buffer, INFERRED, 1, NULL)
    counts = incref(extension.row_shape_counts)
    request = create_collective(queue, extension.row_shape_plan, counts, operand, operand, is_async)
    if discard_result(submit(request, is_async)) == RAISED:
        decref(buffer)
        return NULL
    return buffer


@kernel
def resume_scatter(
    queue: QueueStruct, args: WordArray[PyObject], arg_count: int, root_row_shape: PyObject, is_async: bool
) -> PyObject:
    """Call the slow path for a scatter whose broadcast has been submitted, with `root_row_shape` after `args`."""
    extended_args = allocate_stack_words()
    for index in range(arg_count):
        extended_args[index] = args[index]
    extended_args[arg_count] = root_row_shape
    return call_slow_path(queue, extended_args, arg_count + 1, is_async)


@kernel
def submit_with_plan(
    queue: QueueStruct, plan: PyObject, args: WordArray[PyObject], arg_count: int, x: PyArrayObject, is_async: bool
) -> PyObject:
    """Submit the collective of `plan`. Return its request if `is_async`, else its value. `x` is NULL for None."""
    plan_fields, extension = get_plan(plan), cast(ArrayPlanExtension, get_plan_extension(plan))
    out = cast(PyArrayObject, convert_none_to_null(args[OUT]))
    if args[OUT] == args[X] or (plan_fields.is_in_place and not out):
        out = x
    source, target = cast(Operand, allocate_stack_words()), cast(Operand, allocate_stack_words())
    if x:
        fill_operand(source, x, count_elements(x, 0), count_elements(x, 1), convert_none_to_null(args[COUNTS]))
    else:
        fill_operand(source, NULL, INFERRED, 1, NULL)
    output_length = count_elements(out, 0) if out and plan_fields.writes_output else INFERRED
    fill_operand(target, out, output_length, source.row_length, convert_none_to_null(args[OUT_COUNTS]))
    counts, value = compute_counts(queue, plan, source, target), NULL
    if not counts:
        return NULL
    if plan_fields.returns_value:
        target.buffer = value = incref(out) if out else allocate_output(x, target.element_count // source.row_length)
        if not value:
            PyErr_Clear()  # the slow path repeats the allocation, and reports its failure to the other ranks
            decref(counts)
            return NULL
    # Only a scatter has a row shape. A test sets `decode_hook` to inspect requests without submitting them.
    if unlikely(extension.row_shape) and not queue.process.decode_hook:
        root_row_shape = broadcast_row_shape(queue, extension, is_async)
        if not root_row_shape or (x and PyObject_RichCompareBool(root_row_shape, extension.row_shape, PY_EQ) != 1):
            decref(counts)
            decref(value)
            result = resume_scatter(queue, args, arg_count, root_row_shape, is_async) if root_row_shape else NULL
            decref(root_row_shape)
            return result
        decref(root_row_shape)
    request = create_collective(queue, plan, counts, source, target, is_async)
    if not request:
        decref(value)
        return NULL
    request.value, request.finish_hook = value, incref(extension.finish_hook)
    return submit_decoded(request, is_async)


@kernel
def submit_array_collective(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    x, result = convert_scalar_to_array(args[X]), NULL
    plan = find_plan(queue.process, hash_collective(queue, args, arg_count, x)) if x else NULL
    if plan and unlikely(cast(ArrayPlanExtension, get_plan_extension(plan)).is_integer_sum):
        x = split_into_limbs(cast(PyArrayObject, x))  # its high and low 32 bits, whose sums cannot overflow
    if plan and x:
        result = submit_with_plan(queue, plan, args, arg_count, cast(PyArrayObject, convert_none_to_null(x)), is_async)
    decref(plan)
    decref(x)
    return result or call_slow_path(queue, args, arg_count, is_async)


@entry
def queue_start_array_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_array_collective(self, args, arg_count, True)


@entry
def queue_run_array_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_array_collective(self, args, arg_count, False)


@entry
def queue_hash_array_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the plan key of a collective's arguments, or 0 if their plan cannot be cached."""
    x = convert_scalar_to_array(args[X])
    key = PyLong_FromLong(hash_collective(self, args, arg_count, x)) if x else NULL
    decref(x)
    return key


@kernel
def hash_message(args: WordArray[PyObject]) -> int:
    return mix_array(start_digest(cast(int, args[OPERATION])), args[X], False)


@kernel
def submit_array_message(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    plan, request = find_plan(queue.process, hash_message(args)), NULL
    if plan:
        operand = cast(Operand, allocate_stack_words())
        fill_operand(operand, args[X], INFERRED, 1, NULL)
        request = create_message(queue, plan, operand, args[PEER], args[TAG], is_async)
        decref(plan)
    return submit_decoded(request, is_async) or call_slow_path(queue, args, arg_count, is_async)


@entry
def queue_start_array_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_array_message(self, args, arg_count, True)


@entry
def queue_run_array_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_array_message(self, args, arg_count, False)


@entry
def queue_hash_array_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the plan key of a message's arguments, or 0 if their plan cannot be cached."""
    return PyLong_FromLong(hash_message(args))
