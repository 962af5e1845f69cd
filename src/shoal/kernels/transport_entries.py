"""Entry points (compiled functions for Python) on shared memory. Each docstring starts with the arguments.

`native.get_function("x")` returns `function_x`. An event count is a shared word on which threads wait until it changes.
"""

from typing import cast

from shoal.kernels.collectives.slots import fail_group
from shoal.kernels.cpython.cpython_api import (
    PyEval_RestoreThread,
    PyEval_SaveThread,
    PyLong_AsLong,
    PyLong_FromLong,
    get_none,
    incref,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, get_address_argument
from shoal.kernels.layout import Address, PyObject, SegmentHeader, WordArray
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.events import notify_waiters, prepare_wait, wait_for_event
from shoal.kernels.toolchain.declarations import entry
from shoal.kernels.toolchain.intrinsics import fetch_add, full_fence


@entry
def function_fail_group(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(segment_address, failure_code, table_address, size): mark the group as failed, and wake its `size` ranks.

    The segment is the group's shared memory. The table holds the address of each rank's event count.
    """
    segment = cast(SegmentHeader, get_address_argument(args[0]))
    event_count_addresses = cast(WordArray[Address], get_address_argument(args[2]))
    fail_group(segment, PyLong_AsLong(args[1]), event_count_addresses, PyLong_AsLong(args[3]))
    return incref(get_none())


@entry
def function_fetch_add(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(address, amount): add `amount` to the word at `address` atomically, and return the previous value."""
    return PyLong_FromLong(fetch_add(get_address_argument(args[0]), PyLong_AsLong(args[1])))


@entry
def function_full_fence(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): order this thread's earlier loads and stores before its later ones."""
    full_fence()
    return incref(get_none())


@entry
def function_prepare_wait(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(event_count_address): register a waiter, and return the `last_event_count` to pass to `wait_for_event`."""
    return PyLong_FromLong(prepare_wait(get_address_argument(args[0])))


@entry
def function_notify_waiters(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(event_count_address): wake the registered waiters."""
    notify_waiters(get_address_argument(args[0]))
    return incref(get_none())


@entry
def function_wait_for_event(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(event_count_address, last_event_count, yield_ns, timeout_ns): wait without the GIL. Return True if notified.

    The thread yields the CPU for the first `yield_ns`, and then sleeps.
    """
    event_count_address, last_event_count = get_address_argument(args[0]), PyLong_AsLong(args[1])
    now_ns = read_clock()
    yield_end_ns, deadline_ns = now_ns + PyLong_AsLong(args[2]), now_ns + PyLong_AsLong(args[3])
    thread_state = PyEval_SaveThread()
    is_notified = wait_for_event(event_count_address, last_event_count, yield_end_ns, deadline_ns)
    PyEval_RestoreThread(thread_state)
    return PyBool_FromLong(is_notified)
