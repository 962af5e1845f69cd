"""Compiled functions for the profiler's stack sampler, none of which runs Python code on a thread of the program.

A `handoff` is the address of two words that are never freed. The first is set while the sampler thread
waits for the GIL, and the second while a call of `yield_gil_to_sampler` is in CPython's queue of pending calls.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import PyEval_RestoreThread, PyEval_SaveThread, PyLong_AsLong, PyObject_Size
from shoal.kernels.cpython.entry_points import get_address_argument, return_none
from shoal.kernels.layout import (
    OK,
    WORD_BYTES,
    Address,
    Int32,
    Nanoseconds,
    PyArrayObject,
    PyObject,
    StatusCode,
    WordArray,
)
from shoal.kernels.primitives.clock import MILLISECOND_NS, read_clock, sched_yield, sleep_for
from shoal.kernels.toolchain.declarations import entry, external
from shoal.kernels.toolchain.intrinsics import compare_and_swap, load_acquire, store_release

WAITING_OFFSET, SCHEDULED_OFFSET = 0, WORD_BYTES
HANDOFF_TIMEOUT_NS = MILLISECOND_NS  # a forked child inherits the pending call, but not the sampler thread
START_PHASE_LENGTH = len("start")  # the garbage collector's other phase is "stop"


@external
def Py_AddPendingCall(function: Address, argument: Address) -> Int32: ...


@entry
def function_wait_for_sample(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(handoff, address of `yield_gil_to_sampler`, interval_ns): sleep without the GIL, and reacquire it promptly.

    A pending call makes the main thread release the GIL. Without it, samples would be taken mostly in blocking calls,
    and miss the Python code between them. Before Python 3.13, the pending call does not interrupt the main thread.
    """
    handoff, callback = get_address_argument(args[0]), get_address_argument(args[1])
    interval_ns = Nanoseconds(PyLong_AsLong(args[2]))
    thread_state = PyEval_SaveThread()
    sleep_for(interval_ns)
    store_release(handoff + WAITING_OFFSET, 1)
    if compare_and_swap(handoff + SCHEDULED_OFFSET, 0, 1) == 0 and Py_AddPendingCall(callback, handoff) != 0:
        store_release(handoff + SCHEDULED_OFFSET, 0)
    PyEval_RestoreThread(thread_state)
    store_release(handoff + WAITING_OFFSET, 0)
    return return_none(OK)


@entry
def yield_gil_to_sampler(handoff: Address) -> StatusCode:
    """Release the GIL until the sampler thread has taken it. CPython calls this on the main thread."""
    store_release(handoff + SCHEDULED_OFFSET, 0)
    if load_acquire(handoff + WAITING_OFFSET):
        thread_state = PyEval_SaveThread()
        deadline_ns = read_clock() + HANDOFF_TIMEOUT_NS
        while load_acquire(handoff + WAITING_OFFSET) and read_clock() < deadline_ns:
            sched_yield()
        PyEval_RestoreThread(thread_state)
    return OK


@entry
def function_time_garbage_collection(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(array of one int64, phase, info): add the duration of a garbage collection, in ns, to the array's element.

    Use it in `gc.callbacks`. A Python callback would run signal handlers, whose exceptions would then be ignored.
    """
    total_ns = cast(WordArray[int], cast(PyArrayObject, args[0]).data)
    total_ns[0] += -read_clock() if PyObject_Size(args[1]) == START_PHASE_LENGTH else read_clock()
    return return_none(OK)
