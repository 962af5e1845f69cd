"""Submitting requests. Every call of every frontend is a request, and a blocking call is a submission and a wait.

Every kernel here needs the GIL. A decoder is a frontend's kernel that turns a call's arguments into a request. If it
returns NULL with no exception set, `call_slow_path` passes the arguments to the frontend's Python code instead.

The kinds of request are ordered: collectives < SEND <= sends < RECV <= receives < PROBE <= probes.
"""

import ctypes
from typing import cast

from shoal.kernels.calls.call_site import record_call_site
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.collectives.slots import interrupt_group
from shoal.kernels.cpython.cpython_api import (
    PyErr_Occurred,
    call_one_argument,
    call_two_arguments,
    clear_object,
    decref,
    get_bytes_data,
    get_none,
    incref,
    set_reference,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong
from shoal.kernels.layout import (
    EAGER_LIMIT_BYTES,
    NO_TIMEOUT_NS,
    NULL,
    OK,
    PENDING,
    PROBE,
    RAISED,
    RECV,
    REFERENCE_FIELDS_OFFSET,
    SEND,
    SUCCEEDED,
    Address,
    PyObject,
    QueueStruct,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.messaging.matching import deliver_stored_message, enqueue_on_channel, post_receive
from shoal.kernels.primitives.lists import insert_node
from shoal.kernels.requests.progress import (
    create_list,
    is_reentered,
    progress_requests,
    raise_reentrancy_error,
    wait_for_request,
)
from shoal.kernels.requests.progress_thread import schedule_background_work
from shoal.kernels.requests.queue import enqueue_collective, update_waiter_state
from shoal.kernels.toolchain.declarations import get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, fill_zeros, likely
from shoal.kernels.upcalls import RequestUpcalls, bind_upcall

REQUEST_FIELDS_BYTES = ctypes.sizeof(RequestStruct) - REFERENCE_FIELDS_OFFSET
OVERLAP_THRESHOLD_BYTES = 256 << 10  # a call of this size takes several times as long as waking the progress thread
BLOCKING, ASYNC = False, True  # values of `is_async`
raise_error = bind_upcall(RequestUpcalls.raise_error)


@kernel
def wait_for_value(request: RequestStruct) -> PyObject:
    """Wait for `request`. Return a new reference to its value, or NULL with its exception set."""
    if wait_for_request(request, NO_TIMEOUT_NS, True) == RAISED:  # True: an exception in the wait fails the group
        return NULL
    return incref(request.value or get_none()) if request.status == SUCCEEDED else raise_error(request)


@kernel
def recycle_request(queue: QueueStruct, request: RequestStruct) -> None:
    """Steal the reference to `request`, and cache the object in `queue` if nothing else refers to it."""
    if request.reference_count == 1 and request.type == queue.process.request_type:
        clear_object(request)
        if not queue.cached_request:
            fill_zeros(cast(Address, request) + REFERENCE_FIELDS_OFFSET, REQUEST_FIELDS_BYTES)
            queue.cached_request = request
            return
    decref(request)


@kernel
def is_large_request(request: RequestStruct) -> bool:
    if request.kind >= SEND:
        return request.capacity_bytes > EAGER_LIMIT_BYTES
    if request.counts:
        counts, itemsize = cast(WordArray[int], get_bytes_data(request.counts)), get_plan(request.plan).itemsize
        for index in range(2 * request.comm.size):
            if counts[index] * itemsize >= OVERLAP_THRESHOLD_BYTES:
                return True
    return False


@kernel
def start_async_request(queue: QueueStruct, request: RequestStruct) -> StatusCode:
    """Progress `request` as far as possible without waiting, and leave the rest to the progress thread.

    If the progress thread has its own core, it runs all of a large collective, which then overlaps with the program.
    """
    process = queue.process
    is_overlapped = process.has_idle_core and is_large_request(request)
    requests: WordArray[RequestStruct] = allocate_stack_words()
    requests[0] = request
    status, drains_rings = OK, False  # unexpected messages stay in their ring buffers
    if request.kind >= SEND:  # with a request count of 0, only messages progress
        status = progress_requests(process, requests, 0, process.spin_ns, drains_rings)
    elif not is_overlapped:
        status = progress_requests(process, requests, 1, process.spin_ns, drains_rings)
    update_waiter_state(queue)
    process.iteration_count += 1  # shows the progress thread that the program is making calls
    if status != RAISED and request.status == PENDING and not request.call_site_code:
        status = record_call_site(process, request)
    if status == RAISED or schedule_background_work(process, is_overlapped) == RAISED:
        interrupt_group(queue.local_backend)  # the caller gets no request, so the call must not continue
        return RAISED
    return OK


@kernel
def post_message_request(queue: QueueStruct, request: RequestStruct) -> None:
    """Add a new reference to `request` to the messages of `queue`, and start to send it or to match it."""
    process = queue.process
    process.pending_message_count += 1
    process.posted_message_count += 1
    request.post_index = request.transfer_id = process.posted_message_count
    process.call_counter[0] += request.kind < PROBE
    insert_node(queue.messages, request.message_node, incref(request), NULL)
    if request.kind < RECV:
        enqueue_on_channel(process, request, request.channel.outbox)
    elif request.matched_message:
        deliver_stored_message(process, request, request.matched_message)
        set_reference(get_address(request.matched_message), NULL)
    else:
        post_receive(process, request)


@kernel
def submit(request: RequestStruct, is_async: bool) -> PyObject:
    """Start `request`. Return a new reference to `request` if `is_async`, and otherwise wait and return its value.

    Steals `request`, which may be NULL. The caller must own a reference to its queue.
    """
    if not request:
        return NULL
    queue = request.comm
    if request.kind >= SEND:
        post_message_request(queue, request)
    elif is_async or not is_reentered(request):
        enqueue_collective(queue, request)
    else:
        decref(request)
        return raise_reentrancy_error(queue)
    if not is_async:
        value = wait_for_value(request)
        recycle_request(queue, request)
        return value
    if start_async_request(queue, request) == RAISED:
        decref(request)
        return NULL
    return request


@inline_kernel
def submit_decoded(request: RequestStruct, is_async: bool) -> PyObject:
    """Call `submit` for a request that a decoder has created.

    If a test has set a `decode_hook`, pass the request to that instead and return NULL, so that the slow path makes the
    call and the test can compare its request with the decoder's.
    """
    if not request or likely(not request.comm.process.decode_hook):
        return submit(request, is_async)
    decref(call_one_argument(request.comm.process.decode_hook, request))
    decref(request)
    return NULL


@kernel
def call_slow_path(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    """Return a new reference to `queue.slow_path(is_async, list(args))`. Return NULL at once if an exception is set."""
    arguments = NULL if PyErr_Occurred() else create_list(args, arg_count)
    if not arguments:
        return NULL
    # Closing the group replaces `slow_path`, which may happen during the call.
    slow_path = incref(queue.slow_path or get_none())
    is_async_object = PyBool_FromLong(is_async)
    result = call_two_arguments(slow_path, is_async_object, arguments)
    decref(slow_path)
    decref(is_async_object)
    decref(arguments)
    return result
