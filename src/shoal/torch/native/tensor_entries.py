"""The compiled decoder, which turns the arguments of a process group method into a request without running Python.

It needs a cached plan (the description of an earlier validated call), whose key is a hash of the method, the options
and the dtypes. Every kernel (compiled function) here needs the GIL and borrows its arguments. The key NO_KEY, or a
result of NULL with no exception set, selects the slow path, which validates the call in Python.

`queue` is the communicator. Python calls an `@entry` named `queue_*` as a method of the communicator, and one named
`function_*` as a function. An entry's docstring starts with its Python parameters.
"""

from typing import cast

from shoal.kernels.calls.operands import compute_counts
from shoal.kernels.calls.plan_lookup import NO_KEY, find_plan
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyErr_Clear,
    PyErr_Occurred,
    PyList_New,
    PyLong_FromLong,
    PyObject_Vectorcall,
    PyTuple_GetItem,
    call_two_arguments,
    consume_integer,
    decref,
    get_bytes_data,
    get_none,
    get_size,
    incref,
)
from shoal.kernels.layout import COLLECTIVE, NULL, Operand, PyObject, QueueStruct, WordArray
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.requests.creation import create_collective, create_message
from shoal.kernels.requests.submission import submit_decoded
from shoal.kernels.toolchain.declarations import entry, get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words
from shoal.torch.native.structures import ABSENT, ROOT_ONLY, SPLIT, ArgumentLayout, CppWrapper, OperandLayout
from shoal.torch.native.tensor_decoder import (
    clear_operand,
    decode_argument,
    is_list_of_length,
    list_tensors,
    release_operand,
)

QUEUE, LAYOUT, SLOW_METHOD, CREATE_WORK, FIRST_METHOD_ARGUMENT = range(5)  # the arguments of `function_call_method`
SPLIT_SIZES_DISTANCE = 2  # in arguments, from a tensor with the flag SPLIT to its split sizes


@kernel
def is_decoder_bypassed(layout: ArgumentLayout) -> bool:
    for index in range(get_size(layout.bypass_checks)):
        if consume_integer(PyObject_Vectorcall(PyTuple_GetItem(layout.bypass_checks, index), NULL, 0, NULL)):
            PyErr_Clear()
            return True
    return False


@inline_kernel
def is_operand_used(
    queue: QueueStruct, layout: ArgumentLayout, operand_layout: OperandLayout, args: WordArray[PyObject]
) -> bool:
    if operand_layout.flags & ROOT_ONLY:
        return cast(CppWrapper, args[layout.argument_count - 1]).cpp_object[layout.root_word_index] == queue.rank
    return operand_layout.index != ABSENT


@inline_kernel
def decode_operand(
    queue: QueueStruct,
    layout: ArgumentLayout,
    operand_layout: OperandLayout,
    args: WordArray[PyObject],
    operand: Operand,
    key: int,
) -> int:
    """Fill the cleared `operand` if this rank uses it. Return the plan key `key` with it mixed in, or NO_KEY."""
    if key == NO_KEY or not is_operand_used(queue, layout, operand_layout, args):
        return key
    index, flags = operand_layout.index, operand_layout.flags
    # An empty list of split sizes means an even split.
    if flags & SPLIT and not is_list_of_length(args[index + SPLIT_SIZES_DISTANCE], 0):
        operand.counts = incref(args[index + SPLIT_SIZES_DISTANCE])
    return decode_argument(layout, args[index], flags, queue.size, operand, key)


@kernel
def decode_operands(
    queue: QueueStruct, layout: ArgumentLayout, args: WordArray[PyObject], source: Operand, target: Operand
) -> int:
    """Return the plan key of `args`, or NO_KEY. The caller must release `source` and `target`, which start cleared.

    A call that has one tensor for both its input and its output leaves `target` cleared.
    """
    options = args[layout.argument_count - 1]
    if options.type != layout.options_type:
        return NO_KEY
    key = mix_words(start_digest(cast(int, layout)), queue.size << 32 | queue.rank)
    for index in range(layout.options_word_count):
        key = mix_words(key, cast(CppWrapper, options).cpp_object[index] & layout.options_masks[index])
    key = decode_operand(queue, layout, layout.source, args, source, key)
    key = decode_operand(queue, layout, layout.target, args, target, key)
    if key == NO_KEY:
        PyErr_Clear()
    return key


@kernel
def submit_tensor_call(queue: QueueStruct, layout: ArgumentLayout, args: WordArray[PyObject]) -> PyObject:
    """Submit a call. Return a new reference to its request, or to None if the call is blocking, or NULL."""
    source = clear_operand(cast(Operand, allocate_stack_words()))
    target = clear_operand(cast(Operand, allocate_stack_words()))
    plan = find_plan(queue.process, decode_operands(queue, layout, args, source, target))
    result = NULL
    if plan and get_plan(plan).kind != COLLECTIVE:
        peer = get_none() if layout.peer_index == ABSENT else args[layout.peer_index]
        tag = args[layout.argument_count - 1]
        is_async = True
        result = submit_decoded(create_message(queue, plan, source, peer, tag, is_async), is_async)
    elif plan:
        options = cast(CppWrapper, args[layout.argument_count - 1])
        is_async = options.cpp_object[layout.async_word_index] & layout.async_mask != 0
        output = source if layout.target.index == ABSENT else target
        counts = compute_counts(queue, plan, source, output)
        if counts:
            result = submit_decoded(create_collective(queue, plan, counts, source, output, is_async), is_async)
    decref(plan)
    release_operand(source)
    release_operand(target)
    return result


@kernel
def list_outputs(queue: QueueStruct, layout: ArgumentLayout, args: WordArray[PyObject]) -> PyObject:
    """Return a new list of the tensors that are the result of a call, or NULL with an exception set."""
    output = layout.source if layout.target.index == ABSENT else layout.target
    if not is_operand_used(queue, layout, output, args):
        return PyList_New(0)
    return list_tensors(args[output.index], output.flags, queue.size)


@entry
def queue_hash_tensor_call(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(layout, *method_args): return the plan key of a call, or NO_KEY if its plan cannot be cached."""
    layout = cast(ArgumentLayout, get_bytes_data(args[0]))
    source = clear_operand(cast(Operand, allocate_stack_words()))
    target = clear_operand(cast(Operand, allocate_stack_words()))
    key = NO_KEY
    if arg_count - 1 == layout.argument_count:
        key = decode_operands(self, layout, cast(WordArray[PyObject], get_address(args[1])), source, target)
    release_operand(source)
    release_operand(target)
    return PyLong_FromLong(key)


@entry
def function_call_method(self: PyObject, args: WordArray[PyObject], arg_count: int, keywords: PyObject) -> PyObject:
    """(queue, layout, slow_method, create_work, *method_args, **method_kwargs): start a call. Return a new reference.

    Without a cached plan, the result is `slow_method`'s. Otherwise it is `create_work(request, outputs)`, or None for
    a blocking call.
    """
    queue = cast(QueueStruct, args[QUEUE])
    layout = cast(ArgumentLayout, get_bytes_data(args[LAYOUT]))
    method_args = cast(WordArray[PyObject], get_address(args[FIRST_METHOD_ARGUMENT]))
    positional_count = arg_count - FIRST_METHOD_ARGUMENT
    keyword_count = get_size(keywords) if keywords else 0
    # In a vectorcall, keyword values follow the positional arguments, so options passed by keyword are still last.
    has_known_keywords = not keyword_count or (
        keyword_count == 1 and PyTuple_GetItem(keywords, 0) == layout.options_keyword
    )
    is_decodable = has_known_keywords and positional_count + keyword_count == layout.argument_count
    result = NULL
    if is_decodable and not is_decoder_bypassed(layout):
        result = submit_tensor_call(queue, layout, method_args)
    if not result and not PyErr_Occurred():
        return PyObject_Vectorcall(args[SLOW_METHOD], method_args, positional_count, keywords)
    if not result or result == get_none():
        return result
    outputs = list_outputs(queue, layout, method_args)
    work = call_two_arguments(args[CREATE_WORK], result, outputs) if outputs else NULL
    decref(outputs)
    decref(result)
    return work
