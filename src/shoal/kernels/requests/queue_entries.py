"""The native methods of `comm.queue.Queue` and of `backends.shared_memory.SharedMemory`.

Each docstring starts with the method's Python signature. A `start_` method returns a request, and the `run_` method of
the same name waits and returns that request's value. A request retains `keepalive`, and is passed to `finish_hook`
when it succeeds.
"""

from typing import cast

from shoal.kernels.calls.completion import finalize_requests
from shoal.kernels.calls.current_call import set_call
from shoal.kernels.calls.operands import fill_operand
from shoal.kernels.collectives.selection import begin_collective
from shoal.kernels.collectives.step_loop import progress_collective
from shoal.kernels.cpython.cpython_api import (
    PyList_Append,
    PyList_New,
    PyLong_AsLong,
    PyLong_FromLong,
    convert_none_to_null,
    decref,
    get_none,
    get_size,
    incref,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong
from shoal.kernels.layout import (
    BLOCKED,
    FAILED,
    INFERRED,
    NULL,
    ORDERING_BARRIER,
    RAISED,
    LinkedList,
    Nanoseconds,
    Operand,
    PyObject,
    QueueStruct,
    SharedMemoryStruct,
    WordArray,
)
from shoal.kernels.requests.creation import create_message, create_request
from shoal.kernels.requests.queue import enqueue_collective, progress_queue, update_waiter_state
from shoal.kernels.requests.submission import ASYNC, BLOCKING, submit
from shoal.kernels.toolchain.declarations import entry, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words


@kernel
def get_optional_argument(args: WordArray[PyObject], arg_count: int, index: int) -> PyObject:
    """Return a borrowed reference to `args[index]`, or NULL if that is absent or None."""
    return convert_none_to_null(args[index]) if index < arg_count else NULL


@kernel
def submit_call(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    """Submit a collective. `args` are those of `queue_start_call`."""
    request = create_request(queue, is_async)
    multiplier = PyLong_AsLong(args[3]) if arg_count > 3 else 1
    if not request or set_call(request, args[0], args[1], args[2], multiplier) == RAISED:
        decref(request)
        return NULL
    request.keepalive = incref(get_optional_argument(args, arg_count, 4))
    request.value = incref(get_optional_argument(args, arg_count, 5))
    request.finish_hook = incref(get_optional_argument(args, arg_count, 6))
    return submit(request, is_async)


@entry
def queue_start_call(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(call, x, out, multiplier=1, keepalive=None, value=None, finish_hook=None): start the collective `call`.

    It reads `x` and writes `out`, its counts are multiplied by `multiplier`, and `value` becomes the request's value.
    """
    return submit_call(self, args, arg_count, ASYNC)


@entry
def queue_run_call(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_call(self, args, arg_count, BLOCKING)


@kernel
def submit_steps(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    request = create_request(queue, is_async)
    if request:
        request.steps, request.finish_hook = incref(args[0]), incref(get_optional_argument(args, arg_count, 1))
    return submit(request, is_async)


@entry
def queue_start_steps(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(steps, finish_hook=None): start the collectives that the generator `steps` yields, to run consecutively."""
    return submit_steps(self, args, arg_count, ASYNC)


@entry
def queue_run_steps(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_steps(self, args, arg_count, BLOCKING)


@kernel
def submit_message(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    """Submit a send, a receive or a probe. `args` are those of `queue_start_message`."""
    operand = cast(Operand, allocate_stack_words())
    element_count, row_length = get_optional_argument(args, arg_count, 4), 1
    fill_operand(operand, args[1], PyLong_AsLong(element_count) if element_count else INFERRED, row_length, NULL)
    operand.owner = get_optional_argument(args, arg_count, 5)
    request = create_message(queue, args[0], operand, args[2], args[3], is_async)
    if request:
        request.finish_hook = incref(get_optional_argument(args, arg_count, 6))
        request.matched_message = incref(get_optional_argument(args, arg_count, 7))
    return submit(request, is_async)


@entry
def queue_start_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(plan, buffer, peer, tag, element_count=None, keepalive=None, finish_hook=None, matched_message=None)

    Start the send, receive or probe that `plan` describes. `matched_message` is the result of an earlier matched probe.
    """
    return submit_message(self, args, arg_count, ASYNC)


@entry
def queue_run_message(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    return submit_message(self, args, arg_count, BLOCKING)


@entry
def queue_add_ordering_barrier(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): enqueue and return a request that blocks all later collectives until its `complete_unmatched` is called."""
    request = create_request(self, ASYNC)
    if request:
        request.kind = ORDERING_BARRIER
        enqueue_collective(self, request)
        update_waiter_state(self)
    return request


@entry
def queue_progress_once(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): progress the first collective without waiting, or abort every request if the group has failed.

    Return False if another thread had locked the queue, in which case arrived data may remain unprocessed.
    """
    is_unlocked = not self.owner_thread
    if progress_queue(self, Nanoseconds(0)) == RAISED or finalize_requests(self.process) == RAISED:
        return NULL
    return PyBool_FromLong(is_unlocked)


@kernel
def list_requests(requests: LinkedList, max_count: int) -> PyObject:
    """Return a new reference to a list of the first `max_count` of `requests`."""
    result = PyList_New(0)
    node = requests.first if result else NULL
    while node and get_size(result) < max_count:
        if PyList_Append(result, cast(PyObject, node.owner)):
            decref(result)
            return NULL
        node = node.next
    return result


@entry
def queue_list_collectives(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(max_count): return the oldest pending collectives and ordering barriers."""
    return list_requests(self.collectives, PyLong_AsLong(args[0]))


@entry
def queue_list_messages(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(max_count): return the oldest pending messages."""
    return list_requests(self.messages, PyLong_AsLong(args[0]))


@entry
def shared_start(self: SharedMemoryStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(plan, counts): implement `CollectiveBackend.start`."""
    begin_collective(self, args[0], args[1], NULL)
    return incref(get_none())


@entry
def shared_progress(self: SharedMemoryStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): implement `CollectiveBackend.progress`."""
    status = progress_collective(self, self.process.spin_ns)
    return NULL if status == RAISED else PyLong_FromLong(BLOCKED if status == FAILED else status)
