"""The native methods of `comm.request.CommRequest` and of `comm.progress.ProgressEngine`.

Each entry's docstring starts with its Python signature. An unexpected message is one that no receive has matched.
"""

from typing import cast

from shoal.kernels.calls.completion import finalize_requests, mark_completed
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyList_New,
    PyLong_AsLong,
    PyLong_FromLong,
    decref,
    get_bytes_data,
    get_none,
    get_not_implemented,
    incref,
    is_instance,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, return_index, return_none
from shoal.kernels.layout import (
    ANY_TAG,
    BLOCKED,
    NO_TIMEOUT_NS,
    NULL,
    ORDERING_BARRIER,
    PENDING,
    RAISED,
    RECV,
    WORD_BYTES,
    Address,
    Nanoseconds,
    ProcessStruct,
    PyObject,
    RequestStruct,
    WordArray,
)
from shoal.kernels.messaging.matching import find_unexpected_message, remove_posted_request
from shoal.kernels.primitives.lists import free, try_grow_table
from shoal.kernels.requests.progress import (
    TIMED_OUT,
    poll_network,
    progress_requests,
    run_wait_loop,
    wait_for_request,
    wait_for_requests,
)
from shoal.kernels.requests.progress_thread import schedule_background_work, sleep_until_needed
from shoal.kernels.requests.queue import update_waiter_state
from shoal.kernels.requests.submission import wait_for_value
from shoal.kernels.toolchain.declarations import entry, external, get_address, kernel


@external
def PyErr_NoMemory() -> PyObject: ...


@entry
def request_wait_for_value(self: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): wait for the request, and return its value or raise its exception."""
    return wait_for_value(self)


@entry
def request_wait_until_done(self: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(timeout_ns): return whether the request completes within `timeout_ns`."""
    timeout_ns = Nanoseconds(PyLong_AsLong(args[0]))
    fails_group_on_error = timeout_ns == NO_TIMEOUT_NS
    index = wait_for_request(self, timeout_ns, fails_group_on_error)
    return NULL if index == RAISED else PyBool_FromLong(index != TIMED_OUT)


@entry
def request_get_completion_hooks(self: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): return the list `completion_hooks`, which is created atomically on first use."""
    new_list = NULL if self.completion_hooks else PyList_New(0)
    if self.completion_hooks:  # the allocation may have let another thread run
        decref(new_list)
    else:
        self.completion_hooks = new_list
    return incref(self.completion_hooks)


@entry
def request_complete_unmatched(self: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(status): complete a pending ordering barrier or unmatched receive. Return False for any other request."""
    is_unmatched = self.kind == ORDERING_BARRIER or (self.kind >= RECV and not self.is_started)  # receives and probes
    if self.pending_status != PENDING or not is_unmatched:
        return PyBool_FromLong(False)
    process = self.comm.process
    remove_posted_request(process, self)
    mark_completed(self, PyLong_AsLong(args[0]))
    update_waiter_state(self.comm)
    is_urgent = True
    if finalize_requests(process) == RAISED or schedule_background_work(process, is_urgent) == RAISED:
        return NULL
    return PyBool_FromLong(True)


@entry
def request_find_unmatched_tag(self: RequestStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): return the tag of the oldest unexpected message from the source of this receive, or None."""
    message = find_unexpected_message(self.comm.process, self, ANY_TAG)
    return PyLong_FromLong(message.envelope.tag) if message else incref(get_none())


@kernel
def find_completed_item(items: WordArray[PyObject], item_count: int) -> int:
    """Return the index of the first completed request among `items`, which may include None, or TIMED_OUT."""
    for index in range(item_count):
        if items[index] != get_none() and cast(RequestStruct, items[index]).status != PENDING:
            return index
    return TIMED_OUT


@kernel
def wait_for_any(items: WordArray[PyObject], item_count: int, timeout_ns: Nanoseconds) -> PyObject:
    """Wait for one of the requests among `items`, which may include None. Return a new reference to its index.

    The result is None after `timeout_ns`, and NotImplemented if there is no request or they belong to several jobs.
    """
    completed_index = find_completed_item(items, item_count)
    if completed_index != TIMED_OUT:
        return PyLong_FromLong(completed_index)
    storage = PyBytes_FromStringAndSize(NULL, item_count * WORD_BYTES)
    if not storage:
        return NULL
    requests, request_count = cast(WordArray[RequestStruct], get_bytes_data(storage)), 0
    process = NULL  # of all the requests so far, or NULL if they differ
    for index in range(item_count):
        if items[index] != get_none():
            request = requests[request_count] = cast(RequestStruct, items[index])
            request_process = request.comm.process if request.comm else NULL
            process = request_process if request_count == 0 or request_process == process else NULL
            request_count += 1
    fails_group_on_error = False
    completed_index = (
        wait_for_requests(process, requests, request_count, timeout_ns, fails_group_on_error) if process else TIMED_OUT
    )
    decref(storage)
    if not process:
        return incref(get_not_implemented())
    return return_index(find_completed_item(items, item_count) if completed_index >= 0 else completed_index)


@entry
def function_wait_for_any(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(request_class, timeout_ns, *items): call `wait_for_any`. Return NotImplemented for an item of another class."""
    for index in range(2, arg_count):
        if args[index] != get_none() and not is_instance(args[index], args[0]):
            return incref(get_not_implemented())
    items = cast(WordArray[PyObject], get_address(args[2]))
    return wait_for_any(items, arg_count - 2, Nanoseconds(PyLong_AsLong(args[1])))


@entry
def process_wait_in_background(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(timeout_ns, *requests): progress `requests` and all messages, until one completes or a user thread waits."""
    requests = cast(WordArray[RequestStruct], get_address(args[1]))
    timeout_ns, is_background = Nanoseconds(PyLong_AsLong(args[0])), True
    return return_index(run_wait_loop(self, requests, arg_count - 1, timeout_ns, is_background, NULL))


@entry
def process_drain_messages(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): receive every message that has arrived. Return whether there was any progress."""
    status = poll_network(self)
    if status != RAISED:
        busy_wait_ns, drains_rings = Nanoseconds(0), True
        status |= progress_requests(self, NULL, 0, busy_wait_ns, drains_rings)
    return NULL if status == RAISED else PyBool_FromLong(status != BLOCKED)


@entry
def process_sleep_until_needed(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): sleep until the progress thread, which calls this, may have work."""
    sleep_until_needed(self)
    return incref(get_none())


@entry
def process_wake_thread(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): wake the progress thread, if any pending request has no waiter."""
    is_urgent = True
    return return_none(schedule_background_work(self, is_urgent))


@entry
def process_allocate_tables(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): allocate the hash tables for matching messages."""
    return incref(get_none()) if try_grow_table(self.posted) and try_grow_table(self.unexpected) else PyErr_NoMemory()


@entry
def process_free_tables(self: ProcessStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): free the hash tables for matching messages. No message may be posted or received afterwards."""
    for table in (self.posted, self.unexpected):
        free(cast(Address, table.buckets))
        table.buckets, table.count = NULL, 0
    return incref(get_none())
