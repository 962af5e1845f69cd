"""Setting the collective that a request makes next. Every kernel here needs the GIL, and borrows its arguments."""

from typing import cast

from shoal.kernels.calls.plan_lookup import RECV_COUNTS, SEND_COUNTS, get_call_plan
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyLong_AsLong,
    PyTuple_GetItem,
    convert_none_to_null,
    get_bytes_data,
    incref,
    set_reference,
)
from shoal.kernels.layout import NULL, OK, RAISED, WORD_BYTES, PyObject, RequestStruct, StatusCode, WordArray
from shoal.kernels.toolchain.declarations import get_address, inline_kernel, kernel


@kernel
def pack_call_counts(call: PyObject, size: int, multiplier: int) -> PyObject:
    """Return a new bytes object with the `size` send and `size` receive counts of `call`, each times `multiplier`."""
    counts = PyBytes_FromStringAndSize(NULL, 2 * size * WORD_BYTES)
    if not counts:
        return NULL
    table = cast(WordArray[int], get_bytes_data(counts))
    send_counts, recv_counts = PyTuple_GetItem(call, SEND_COUNTS), PyTuple_GetItem(call, RECV_COUNTS)
    for rank in range(size):
        table[rank] = PyLong_AsLong(PyTuple_GetItem(send_counts, rank)) * multiplier
        table[size + rank] = PyLong_AsLong(PyTuple_GetItem(recv_counts, rank)) * multiplier
    return counts


@inline_kernel
def set_buffers(request: RequestStruct, x: PyObject, out: PyObject) -> None:
    """Store the input `x` and the output `out` in `request`, if its plan uses them. Either may be NULL or None.

    A plan is a cached, validated call. If it is in place and only reads or only writes, one buffer is stored as both.
    """
    plan = get_plan(request.plan)
    source, target = convert_none_to_null(x), convert_none_to_null(out)
    if plan.is_in_place:
        source, target = source or target, target or source
        source, target = source if plan.reads_input else target, target if plan.writes_output else source
    else:
        source, target = source if plan.reads_input else NULL, target if plan.writes_output else NULL
    set_reference(get_address(request.input_buffer), incref(source))
    set_reference(get_address(request.output_buffer), incref(target))


@kernel
def set_call(request: RequestStruct, call: PyObject, x: PyObject, out: PyObject, multiplier: int) -> StatusCode:
    """Make `call`, a `core.call.Call` whose counts are multiplied by `multiplier`, the request's current collective."""
    queue = request.comm
    set_reference(get_address(request.plan), get_call_plan(queue.process, call, queue.rank, queue.size))
    set_reference(get_address(request.counts), pack_call_counts(call, queue.size, multiplier) if request.plan else NULL)
    if not request.counts:
        return RAISED
    set_buffers(request, x, out)
    return OK
