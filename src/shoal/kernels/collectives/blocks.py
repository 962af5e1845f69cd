"""Dividing a collective's buffers into blocks, and detecting blocks that overlap.

A block is the data sent to or received from one rank. A plan holds a call's validated arguments, except the length.
"""

from typing import cast

from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyList_GetItem,
    get_buffer_address,
    get_bytes_data,
    has_type_flag,
)
from shoal.kernels.cpython.entry_points import get_address_argument
from shoal.kernels.layout import COPY, NULL, RAISED, Block, PlanStruct, PyObject, StructArray, WordArray
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import inline_kernel, kernel
from shoal.kernels.toolchain.intrinsics import unlikely


@kernel
def get_plan(plan_object: PyObject) -> PlanStruct:
    """Return the PlanStruct in the bytes object `plan_object`. The GIL is not needed."""
    return cast(PlanStruct, get_bytes_data(plan_object))


@inline_kernel
def assign_blocks(
    plan: PlanStruct, counts: WordArray[int], blocks: StructArray[Block], send_buffer: PyObject, recv_buffer: PyObject
) -> int:
    """Fill `blocks` from the send counts and then the receive counts in `counts`. It needs the GIL.

    Each buffer is a contiguous array, bytes, an integer address, a list of per-rank addresses, or NULL.
    Return whether either is a list, or RAISED.
    """
    send_address, recv_address = get_buffer_address(send_buffer), get_buffer_address(recv_buffer)
    if send_address == RAISED or recv_address == RAISED:
        return RAISED
    has_send_list = send_buffer != NULL and not send_address and has_type_flag(send_buffer, LIST_SUBCLASS)
    has_recv_list = recv_buffer != NULL and not recv_address and has_type_flag(recv_buffer, LIST_SUBCLASS)
    for rank in range(plan.size):
        block = blocks[rank]
        block.send_address = (
            get_address_argument(PyList_GetItem(send_buffer, rank)) if unlikely(has_send_list) else send_address
        )
        block.recv_address = (
            get_address_argument(PyList_GetItem(recv_buffer, rank)) if unlikely(has_recv_list) else recv_address
        )
        block.send_bytes = counts[rank] * plan.itemsize
        block.recv_bytes = counts[plan.size + rank] * plan.itemsize
        if plan.has_per_rank_input:
            send_address += block.send_bytes
        if plan.operation == COPY:  # a reduction combines every rank's data into one output block
            recv_address += block.recv_bytes
    return has_send_list or has_recv_list


@kernel
def has_overlap(plan: PlanStruct, blocks: StructArray[Block], has_address_list: bool) -> bool:
    """Return whether an output would overwrite an input. This rank's own block may have the same address in both."""
    if plan.has_per_rank_input and not has_address_list:
        first, last = blocks[0], blocks[plan.size - 1]
        send_end, recv_end = last.send_address + last.send_bytes, last.recv_address + last.recv_bytes
        if send_end <= first.recv_address or recv_end <= first.send_address:
            return False
    for reader in range(plan.size):
        send_address, send_bytes = blocks[reader].send_address, blocks[reader].send_bytes
        if not send_bytes:
            continue
        for writer in range(plan.size):
            recv_address, recv_bytes = blocks[writer].recv_address, blocks[writer].recv_bytes
            if max(send_address, recv_address) < min(send_address + send_bytes, recv_address + recv_bytes):
                is_own_input = reader == plan.rank or not plan.has_per_rank_input
                is_own_output = writer == plan.rank or plan.operation != COPY or plan.is_in_place
                if not (is_own_input and is_own_output) or send_address != recv_address:
                    return True
        if not plan.has_per_rank_input:
            break  # every reader is sent the same bytes
    return False


@kernel
def sum_input_bytes(plan: PlanStruct, blocks: StructArray[Block]) -> int:
    """Return the size of this rank's input in bytes. A block that is sent to several ranks counts once."""
    total_bytes = 0
    for rank in range(plan.size):
        send_bytes = blocks[rank].send_bytes
        total_bytes = total_bytes + send_bytes if plan.has_per_rank_input else max(total_bytes, send_bytes)
    return total_bytes


@kernel
def copy_input(plan: PlanStruct, blocks: StructArray[Block]) -> PyObject:
    """Return a new reference to a bytes object with a contiguous copy of the input, or NULL. It needs the GIL."""
    input_copy = PyBytes_FromStringAndSize(NULL, sum_input_bytes(plan, blocks))
    if not input_copy:
        return NULL
    target = get_bytes_data(input_copy)
    for rank in range(plan.size):
        block = blocks[rank]
        copy_bytes(target, block.send_address, block.send_bytes)
        target += block.send_bytes
        if block.send_bytes and not plan.has_per_rank_input:
            break  # every reader is sent the same bytes
    return input_copy
