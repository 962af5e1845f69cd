"""Deriving a collective's counts from its operands, the input and the output buffer. Every kernel here needs the GIL.

A plan is a cached, validated call. Inconsistent operands are left for the frontend's Python code to report. An
operand has one block, or one for each rank. A block consists of rows of `row_length` elements.
"""

from typing import cast

from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    TUPLE_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    PyLong_AsLong,
    PyObject_Size,
    PySequence_GetItem,
    decref,
    get_array_type,
    get_bytes_data,
    has_type_flag,
    incref,
)
from shoal.kernels.layout import (
    COPY,
    FROM_ROOT,
    INFERRED,
    NULL,
    TO_HIGHER_RANKS,
    TO_ROOT,
    WORD_BYTES,
    Operand,
    PlanStruct,
    PyObject,
    QueueStruct,
    WordArray,
)
from shoal.kernels.toolchain.declarations import get_address, inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import unlikely

INVALID_COUNT = -2  # returned instead of a count


@kernel
def fill_operand(operand: Operand, buffer: PyObject, element_count: int, row_length: int, counts: PyObject) -> None:
    operand.buffer, operand.owner, operand.counts = buffer, NULL, counts
    operand.element_count, operand.row_length = element_count, row_length


@kernel
def has_block_for(plan: PlanStruct, sender: int, receiver: int) -> bool:
    """Return whether the collective of `plan` sends a block from the rank `sender` to the rank `receiver`."""
    if plan.pattern == FROM_ROOT:
        return sender == plan.root
    if plan.pattern == TO_ROOT:
        return receiver == plan.root
    return plan.pattern != TO_HIGHER_RANKS or sender <= receiver


@kernel
def read_counts(sequence: PyObject, length: int, counts: WordArray[int]) -> int:
    """Copy `sequence`, a list, tuple or array of `length` counts, into `counts`. Return their sum, or INVALID_COUNT."""
    is_sequence = has_type_flag(sequence, LIST_SUBCLASS | TUPLE_SUBCLASS) or sequence.type == get_array_type()
    if not is_sequence or PyObject_Size(sequence) != length:
        PyErr_Clear()
        return INVALID_COUNT
    total = 0
    for index in range(length):
        item = PySequence_GetItem(sequence, index)
        count = PyLong_AsLong(item) if item else INVALID_COUNT
        decref(item)
        if count >> 31:  # negative, or so large that a product might overflow
            PyErr_Clear()
            return INVALID_COUNT
        counts[index] = count
        total += count
    return total


@inline_kernel
def split_operand(plan: PlanStruct, operand: Operand, is_partitioned: bool, row_counts: WordArray[int]) -> int:
    """Return the element count of this rank's block of `operand`, INFERRED if it is not yet known, or INVALID_COUNT.

    The operand holds a block for each rank if it `is_partitioned`. Any `operand.counts` are copied to `row_counts`.
    """
    if operand.row_length == 0:
        return INVALID_COUNT
    if unlikely(operand.counts):
        row_count = read_counts(operand.counts, plan.size, row_counts) if is_partitioned else INVALID_COUNT
        if operand.element_count == INFERRED:
            operand.element_count = row_count * operand.row_length
        if row_count == INVALID_COUNT or operand.element_count != row_count * operand.row_length:
            return INVALID_COUNT
        return row_counts[plan.rank] * operand.row_length
    if operand.element_count == INFERRED or not is_partitioned:
        return operand.element_count
    block_length = operand.element_count // (plan.size * operand.row_length) * operand.row_length
    return block_length if block_length * plan.size == operand.element_count else INVALID_COUNT


@kernel
def allocate_counts(queue: QueueStruct) -> PyObject:
    """Return a new reference to bytes for each rank's send and receive count, or NULL with MemoryError set.

    On one host, the backend retains the previous call's counts. They are reused once their request has released them.
    """
    previous = NULL if queue.backend_progress else queue.local_backend.counts
    if previous and previous.reference_count == 1:
        return incref(previous)
    return PyBytes_FromStringAndSize(NULL, 2 * queue.size * WORD_BYTES)


@inline_kernel
def compute_counts(queue: QueueStruct, plan_object: PyObject, source: Operand, target: Operand) -> PyObject:
    """Return a new reference to bytes with the send and then the receive counts, or NULL for inconsistent operands.

    An operand's `element_count` that was INFERRED is replaced with its value.
    """
    plan = get_plan(plan_object)
    counts = allocate_counts(queue)
    if not counts:
        PyErr_Clear()
        return NULL
    send_counts = cast(WordArray[int], get_bytes_data(counts))
    recv_counts = cast(WordArray[int], get_address(send_counts[plan.size]))
    has_per_rank_output = plan.operation == COPY and plan.pattern != FROM_ROOT
    send_length = split_operand(plan, source, plan.has_per_rank_input, send_counts)
    recv_length = split_operand(plan, target, has_per_rank_output, recv_counts)
    # Both lengths are of the block that this rank sends to itself, which no peer validates.
    # INVALID_COUNT < INFERRED < 0.
    if min(send_length, recv_length) == INVALID_COUNT or (
        min(send_length, recv_length) != INFERRED and send_length != recv_length
    ):
        decref(counts)
        return NULL
    block_length = max(0, send_length, recv_length)
    if source.element_count == INFERRED:
        source.element_count = block_length * plan.size if plan.has_per_rank_input else block_length
    if target.element_count == INFERRED:
        target.element_count = block_length * plan.size if has_per_rank_output else block_length
    for peer in range(plan.size):
        send_count = send_counts[peer] * source.row_length if source.counts else block_length
        recv_count = recv_counts[peer] * target.row_length if target.counts else block_length
        send_counts[peer] = send_count if has_block_for(plan, plan.rank, peer) else 0
        recv_counts[peer] = recv_count if has_block_for(plan, peer, plan.rank) else 0
    return counts
