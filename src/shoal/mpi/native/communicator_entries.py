"""The compiled entry points of `MPI.Comm`'s methods. Each `queue_*` function is a method of `comm.queue.Queue`.

A collective's arguments are `(operation, sendbuf, recvbuf, *settings)`, where a setting is a root, an op or the parser
of a buffer specification (`spec`). A message's are `(operation, buf, peer, tag)`, and then `status` in a blocking
receive. An exchange, such as `Sendrecv`, has the five arguments of a receive and then the four of a send.

A plan is the cached result of validating similar arguments in Python (the slow path). Every kernel here needs the GIL
and borrows its arguments. A result of NULL with no exception set selects the slow path. A literal True or False as a
last argument is `is_async`.
"""

from typing import cast

from shoal.kernels.calls.operands import compute_counts, fill_operand
from shoal.kernels.calls.plan_lookup import NO_KEY, find_plan, get_plan_extension
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyErr_Clear,
    PyErr_Occurred,
    PyLong_AsLong,
    PyLong_FromLong,
    decref,
    discard_result,
    get_bytes_data,
    get_int_type,
    get_none,
    incref,
    is_instance,
)
from shoal.kernels.layout import (
    COPY,
    FROM_ROOT,
    INFERRED,
    NULL,
    RAISED,
    RECV,
    SUCCEEDED,
    WORD_BYTES,
    Address,
    Operand,
    PyArrayObject,
    PyObject,
    QueueStruct,
    RequestStruct,
    WordArray,
)
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.requests.creation import create_collective, create_message
from shoal.kernels.requests.submission import call_slow_path, recycle_request, submit_decoded, wait_for_value
from shoal.kernels.toolchain.declarations import entry, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words
from shoal.kernels.upcalls import MessageUpcalls, bind_upcall
from shoal.mpi.native.buffer_spec_decoder import fill_spec_operand, get_capacity_bytes, mix_spec, release_spec
from shoal.mpi.native.layout import MAX_TAG, SpecFields, SpecPlanExtension

OPERATION, SENDBUF, RECVBUF, FIRST_SETTING = range(4)  # indices of a collective's arguments
BUF, PEER, TAG, STATUS = range(1, 5)  # indices of a message's arguments
RECEIVE_ARG_COUNT = STATUS + 1  # in an exchange, the send's arguments follow these
WILDCARD = -1  # MPI.ANY_SOURCE and MPI.ANY_TAG
finish_receive = bind_upcall(MessageUpcalls.finish_receive)


@kernel
def hash_spec_collective(
    queue: QueueStruct, args: WordArray[PyObject], arg_count: int, send_fields: SpecFields, recv_fields: SpecFields
) -> int:
    """Return the plan key of a collective, and parse its two buffer specs into `send_fields` and `recv_fields`."""
    key = mix_words(start_digest(cast(int, args[OPERATION])), queue.size << 32 | queue.rank)
    key = mix_spec(mix_spec(key, args[SENDBUF], send_fields), args[RECVBUF], recv_fields)
    if key == NO_KEY:
        return NO_KEY
    for index in range(FIRST_SETTING, arg_count):  # a root is hashed by value, and any other object by address
        setting = PyLong_AsLong(args[index]) if args[index].type == get_int_type() else cast(int, args[index])
        if setting < 0:
            PyErr_Clear()
            return NO_KEY
        key = mix_words(key, setting)
    return key


@kernel
def create_spec_collective(
    queue: QueueStruct, plan_object: PyObject, send_fields: SpecFields, recv_fields: SpecFields, is_async: bool
) -> RequestStruct:
    """Return a new request for the collective of `plan_object`."""
    plan = get_plan(plan_object)
    formats = cast(SpecPlanExtension, get_plan_extension(plan_object))
    source, target = cast(Operand, allocate_stack_words()), cast(Operand, allocate_stack_words())
    fill_operand(source, NULL, INFERRED, 1, NULL)  # (operand, buffer, element_count, row_length, counts)
    fill_operand(target, NULL, INFERRED, 1, NULL)
    send_block_count = plan.size if plan.has_per_rank_input else 1
    recv_block_count = plan.size if plan.operation == COPY and plan.pattern != FROM_ROOT else 1
    has_send_buffer, has_recv_buffer = plan.reads_input and not formats.is_in_place, plan.writes_output
    if has_recv_buffer and not fill_spec_operand(target, recv_fields, formats.target, plan.itemsize, recv_block_count):
        return NULL
    if has_send_buffer and not fill_spec_operand(source, send_fields, formats.source, plan.itemsize, send_block_count):
        return NULL
    if formats.is_in_place and send_block_count == recv_block_count:
        fill_operand(source, target.buffer, target.element_count, target.row_length, target.counts)
    counts = compute_counts(queue, plan_object, source, target)
    block_address = NULL
    if not counts:
        return NULL
    if (source.counts and source.element_count * plan.itemsize > get_capacity_bytes(source.buffer)) or (
        target.counts and target.element_count * plan.itemsize > get_capacity_bytes(target.buffer)
    ):
        decref(counts)
        return NULL
    if formats.is_in_place and target.buffer and not source.buffer:  # an all-gather sends this rank's block of `target`
        address = cast(PyArrayObject, target.buffer).data
        for rank in range(plan.rank):  # `counts` has `plan.size` send counts, and then the receive counts
            address += cast(WordArray[int], get_bytes_data(counts))[plan.size + rank] * plan.itemsize
        source.buffer = block_address = PyLong_FromLong(address)
        if not block_address:
            decref(counts)
            return NULL
    request = create_collective(queue, plan_object, counts, source, target, is_async)
    decref(block_address)
    return request


@kernel
def submit_spec_collective(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    send_fields, recv_fields = cast(SpecFields, allocate_stack_words()), cast(SpecFields, allocate_stack_words())
    plan = find_plan(queue.process, hash_spec_collective(queue, args, arg_count, send_fields, recv_fields))
    request = NULL
    if plan:
        request = create_spec_collective(queue, plan, send_fields, recv_fields, is_async)
        decref(plan)
    release_spec(send_fields)
    release_spec(recv_fields)
    return submit_decoded(request, is_async) or call_slow_path(queue, args, arg_count, is_async)


@entry
def queue_run_spec_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_spec_collective(self, args, arg_count, False)


@entry
def queue_start_spec_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_spec_collective(self, args, arg_count, True)


@entry
def queue_hash_spec_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the plan key of a collective's arguments, or NO_KEY if their plan cannot be cached."""
    send_fields, recv_fields = cast(SpecFields, allocate_stack_words()), cast(SpecFields, allocate_stack_words())
    key = hash_spec_collective(self, args, arg_count, send_fields, recv_fields)
    release_spec(send_fields)
    release_spec(recv_fields)
    return PyLong_FromLong(key)


@kernel
def decode_envelope_field(value: PyObject, maximum: int, is_receive: bool) -> PyObject:
    """Return `value`, borrowed, if it is from 0 to `maximum`. Return None for a receive's wildcard, or else NULL."""
    number = PyLong_AsLong(value)
    if 0 <= number <= maximum:
        return value
    if number == WILDCARD and is_receive and not PyErr_Occurred():
        return get_none()
    PyErr_Clear()
    return NULL


@kernel
def hash_spec_message(args: WordArray[PyObject], fields: SpecFields) -> int:
    return mix_spec(start_digest(cast(int, args[OPERATION])), args[BUF], fields)


@inline_kernel
def decode_spec_message(
    queue: QueueStruct,
    args: WordArray[PyObject],
    arg_count: int,
    fields: SpecFields,
    operand: Operand,
    envelope: WordArray[PyObject],
) -> PyObject:
    """Return a new reference to the message's plan, or NULL if the message is invalid or has no cached plan.

    Fill in `operand`, `envelope[PEER]` and `envelope[TAG]`. The caller must always call `release_spec(fields)`.
    """
    plan = find_plan(queue.process, hash_spec_message(args, fields))
    if not plan:
        return NULL
    is_receive = get_plan(plan).kind >= RECV
    formats = cast(SpecPlanExtension, get_plan_extension(plan))
    envelope[PEER] = decode_envelope_field(args[PEER], queue.size - 1, is_receive)
    envelope[TAG] = decode_envelope_field(args[TAG], MAX_TAG, is_receive)
    is_valid = arg_count <= STATUS or args[STATUS] == get_none() or is_instance(args[STATUS], formats.status_type)
    # For a message, `itemsize` and `block_count` are both 1.
    if is_valid and envelope[PEER] and envelope[TAG] and fill_spec_operand(operand, fields, formats.source, 1, 1):
        return plan
    decref(plan)
    return NULL


@kernel
def create_spec_message(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> RequestStruct:
    """Return a new reference to an unposted request for the message `args`."""
    fields, operand = cast(SpecFields, allocate_stack_words()), cast(Operand, allocate_stack_words())
    envelope = allocate_stack_words()
    plan = decode_spec_message(queue, args, arg_count, fields, operand, envelope)
    request = create_message(queue, plan, operand, envelope[PEER], envelope[TAG], is_async) if plan else NULL
    release_spec(fields)
    decref(plan)
    return request


@inline_kernel
def start_spec_message(
    queue: QueueStruct, request: RequestStruct, args: WordArray[PyObject], arg_count: int
) -> PyObject:
    """Start and return `request`. If it is NULL, make the call `args` on the slow path."""
    return submit_decoded(request, True) or call_slow_path(queue, args, arg_count, True)


@inline_kernel
def run_spec_message(queue: QueueStruct, request: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Steal and run `request`, or for NULL the slow path. Return the request if it allocated a `payload`, or None."""
    receive = request if request and request.kind >= RECV else NULL
    incref(receive)
    value = submit_decoded(request, False)
    if not value or not receive:
        decref(receive)
        return value or call_slow_path(queue, args, arg_count, False)
    decref(value)
    status = args[STATUS] if arg_count > STATUS else get_none()
    # Python fills in a status, and raises the error of a truncated message.
    needs_upcall = status != get_none() or receive.nbytes > receive.capacity_bytes
    if needs_upcall and discard_result(finish_receive(args[OPERATION], receive, status)) == RAISED:
        decref(receive)
        return NULL
    if receive.payload:
        return receive
    recycle_request(queue, receive)
    return incref(get_none())


@kernel
def submit_spec_exchange(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    """Validate the receive, start the send, and then receive. Unless `is_async`, wait for both.

    Neither message can be cancelled once it has matched, so an invalid call must post neither.
    """
    fields, operand = cast(SpecFields, allocate_stack_words()), cast(Operand, allocate_stack_words())
    envelope = allocate_stack_words()
    plan = decode_spec_message(queue, args, RECEIVE_ARG_COUNT, fields, operand, envelope)
    send = NULL
    if plan:
        send_args = cast(WordArray[PyObject], cast(Address, args) + RECEIVE_ARG_COUNT * WORD_BYTES)
        send_arg_count = arg_count - RECEIVE_ARG_COUNT
        send = create_spec_message(queue, send_args, send_arg_count, True)
        send = cast(RequestStruct, start_spec_message(queue, send, send_args, send_arg_count))
    receive = create_message(queue, plan, operand, envelope[PEER], envelope[TAG], is_async) if send else NULL
    release_spec(fields)
    decref(plan)
    if not send:
        return call_slow_path(queue, args, arg_count, is_async)
    if is_async:
        result = start_spec_message(queue, receive, args, RECEIVE_ARG_COUNT)
    else:
        result = run_spec_message(queue, receive, args, RECEIVE_ARG_COUNT)
        # A send to MPI.PROC_NULL has no queue to wait on, and has always succeeded.
        if result and send.status != SUCCEEDED and discard_result(wait_for_value(send)) == RAISED:
            decref(result)
            result = NULL
    decref(send)
    return result


@entry
def queue_run_spec_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return run_spec_message(self, create_spec_message(self, args, arg_count, False), args, arg_count)


@entry
def queue_start_spec_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return start_spec_message(self, create_spec_message(self, args, arg_count, True), args, arg_count)


@entry
def queue_run_spec_exchange(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_spec_exchange(self, args, arg_count, False)


@entry
def queue_start_spec_exchange(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_spec_exchange(self, args, arg_count, True)


@entry
def queue_hash_spec_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the plan key of a message's arguments, or NO_KEY if their plan cannot be cached."""
    fields = cast(SpecFields, allocate_stack_words())
    key = hash_spec_message(args, fields)
    release_spec(fields)
    return PyLong_FromLong(key)
