"""The bytecode interpreter that runs one rank's steps in a collective between hosts. Every kernel needs the GIL.

A program computes each address and length from the call's buffers, so one program serves many lengths. It starts with
guards, which check that it is valid for the call. The steps follow, and each of the two sections ends with OP_END.
"""

import ctypes
from typing import cast

from shoal.kernels import layout
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyBytes_FromStringAndSize,
    PyList_Append,
    PyList_GetItem,
    PyList_SetSlice,
    PyTuple_GetItem,
    consume_integer,
    create_triple,
    decref,
    discard_result,
    get_bytes_data,
    get_size,
    release_gil_if_large,
    restore_gil,
)
from shoal.kernels.layout import (
    BLOCKED,
    DONE,
    MISMATCHED,
    NULL,
    PROGRESSED,
    RAISED,
    WORD_BYTES,
    Address,
    Block,
    ExecutorStruct,
    Instruction,
    PyArrayObject,
    PyObject,
    StatusCode,
    StructArray,
    WordArray,
)
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import call_reduction, copy_fixed
from shoal.kernels.upcalls import BackendUpcalls, ExecutorUpcalls, TransportUpcalls, bind_upcall

INSTRUCTION_WORDS = ctypes.sizeof(Instruction) // WORD_BYTES
BLOCK_WORDS = ctypes.sizeof(Block) // WORD_BYTES
MAX_IDLE_POLL_COUNT = 8  # before a wait returns BLOCKED. Each poll takes about half a microsecond.
start_send, start_receive = bind_upcall(TransportUpcalls.send), bind_upcall(TransportUpcalls.receive)
test_transfer, progress_transport = bind_upcall(TransportUpcalls.test), bind_upcall(TransportUpcalls.progress)
start_backend, progress_backend = bind_upcall(BackendUpcalls.start), bind_upcall(BackendUpcalls.progress)
grow_scratch = bind_upcall(ExecutorUpcalls.grow_scratch)


@kernel
def evaluate_operator(opcode: int, left: int, right: int) -> int:
    if opcode == layout.OP_ADD:
        return left + right
    if opcode == layout.OP_SUBTRACT:
        return left - right
    if opcode == layout.OP_MULTIPLY:
        return left * right
    if opcode == layout.OP_DIVIDE:
        return left // right
    if opcode == layout.OP_MINIMUM:
        return min(left, right)
    if opcode == layout.OP_MAXIMUM:
        return max(left, right)
    if opcode == layout.OP_IS_AT_MOST:
        return left <= right
    return cast(WordArray[int], left)[right]  # OP_LOAD


@kernel
def start_transfer(executor: ExecutorStruct, is_send: bool, peer: int, address: Address, size_bytes: int) -> StatusCode:
    """Start a send to or a receive from the global rank `peer`, and append it to `executor.transfers`."""
    if not size_bytes:
        return DONE
    if is_send:
        handle = start_send(executor.transport, peer, executor.tag, address, size_bytes)
    else:
        handle = start_receive(executor.transport, peer, executor.tag, address, size_bytes)
    is_scratch = 0 <= address - executor.scratch_address < executor.scratch_bytes
    transfer = create_triple(peer, is_scratch, handle)
    status = DONE if transfer and PyList_Append(executor.transfers, transfer) == 0 else RAISED
    decref(transfer)
    executor.started_transfer_count += 1
    return status


@kernel
def wait_for_transfers(executor: ExecutorStruct, transfer_count: int) -> StatusCode:
    """Poll until the first `transfer_count` transfers have finished. Return DONE, RAISED, or BLOCKED if idle."""
    idle_poll_count = 0
    while executor.started_transfer_count - get_size(executor.transfers) < transfer_count:
        if not idle_poll_count:  # a transfer cannot have finished in a poll with no events
            handle = PyTuple_GetItem(PyList_GetItem(executor.transfers, 0), 2)  # of (peer, is_scratch, handle)
            is_finished = consume_integer(test_transfer(executor.transport, handle))
            if is_finished == RAISED:
                return RAISED
            if is_finished:
                PyList_SetSlice(executor.transfers, 0, 1, NULL)
                executor.has_progressed = True
                continue
        event_count = consume_integer(progress_transport(executor.transport))
        if event_count == RAISED:
            return RAISED
        executor.has_progressed |= event_count != 0
        idle_poll_count = 0 if event_count else idle_poll_count + 1
        if idle_poll_count == MAX_IDLE_POLL_COUNT:
            return BLOCKED
    return DONE


@kernel
def start_local_call(executor: ExecutorStruct, plan_object: PyObject, blocks: StructArray[Block]) -> StatusCode:
    """Start the collective that `plan_object` encodes among this host's ranks. `blocks` is indexed by local rank."""
    plan = get_plan(plan_object)
    counts_object = PyBytes_FromStringAndSize(NULL, 2 * plan.size * WORD_BYTES)
    if not counts_object:
        return RAISED
    counts = cast(WordArray[int], get_bytes_data(counts_object))
    for local_rank in range(plan.size):
        block = blocks[local_rank]
        copy_fixed(cast(Address, executor.local_blocks[local_rank]), cast(Address, block), BLOCK_WORDS * WORD_BYTES)
        counts[local_rank] = block.send_bytes // plan.itemsize
        counts[plan.size + local_rank] = block.recv_bytes // plan.itemsize
    executor.is_in_local_call = True
    status = discard_result(start_backend(executor.local_backend, plan_object, counts_object))
    decref(counts_object)
    return RAISED if status == RAISED else DONE


@kernel
def wait_for_local_call(executor: ExecutorStruct) -> StatusCode:
    status = StatusCode(consume_integer(progress_backend(executor.local_backend)))
    executor.is_in_local_call = status != DONE
    executor.has_progressed |= status != BLOCKED
    return BLOCKED if status == PROGRESSED else status


@kernel
def copy_unless_aliased(target: Address, source: Address, size_bytes: int) -> None:
    if target != source:
        thread_state = release_gil_if_large(size_bytes)
        copy_bytes(target, source, size_bytes)
        restore_gil(thread_state)


@kernel
def execute_step(executor: ExecutorStruct, opcode: int, operands: WordArray[int]) -> StatusCode:
    """Execute a step. Return DONE, BLOCKED if it must be repeated, MISMATCHED if a guard or a check fails, or RAISED.

    The operands of OP_REDUCE are: function, element count, divisor, target count, source count, targets, sources. The
    ranks' signatures (checksums of the call) sum to 0 if their calls match.
    """
    first_word = cast(WordArray[int], operands[0])  # if operand 0 is the address of a transfer count or a sum
    if opcode == layout.OP_COPY:
        copy_unless_aliased(Address(operands[0]), Address(operands[1]), operands[2])
    elif layout.OP_SEND <= opcode <= layout.OP_RECEIVE:
        return start_transfer(executor, opcode == layout.OP_SEND, operands[0], Address(operands[1]), operands[2])
    elif opcode == layout.OP_MARK:
        first_word[0] = executor.started_transfer_count
    elif opcode == layout.OP_WAIT:
        return wait_for_transfers(executor, first_word[0])
    elif opcode == layout.OP_REDUCE:
        function, element_count, divisor, target_count = Address(operands[0]), operands[1], operands[2], operands[3]
        targets = cast(WordArray[Address], get_address(operands[5]))
        sources = cast(WordArray[Address], get_address(targets[target_count]))
        if element_count:
            call_reduction(function, targets, sources, operands[4], element_count, divisor, NULL)
    elif opcode == layout.OP_SUM_SIGNATURES:
        first_word[0] = 0
        for index in range(operands[2] // WORD_BYTES):  # operand 2 is the size of the array at operand 1
            first_word[0] += cast(WordArray[int], operands[1])[index]
    elif opcode == layout.OP_CHECK_SIGNATURES:
        executor.has_checked_signatures = first_word[0] == 0
        return DONE if executor.has_checked_signatures else MISMATCHED
    elif opcode == layout.OP_START_LOCAL_CALL:
        blocks = cast(StructArray[Block], get_address(operands[1]))
        return start_local_call(executor, cast(PyObject, operands[0]), blocks)
    elif opcode == layout.OP_WAIT_FOR_LOCAL_CALL:
        return wait_for_local_call(executor)
    elif opcode == layout.OP_GUARD:
        return DONE if operands[0] == operands[1] else MISMATCHED
    elif operands[0] > executor.scratch_bytes:  # OP_RESERVE_SCRATCH
        return RAISED if discard_result(grow_scratch(executor, operands[0])) == RAISED else DONE
    return DONE


@kernel
def run_program(executor: ExecutorStruct) -> StatusCode:
    """Run `executor.program` to its next OP_END and return DONE, or return the first step status that is not DONE."""
    registers, operands = cast(WordArray[int], cast(PyArrayObject, executor.program).data), executor.operands
    code = cast(WordArray[int], get_address(registers[registers[0]]))  # register 0 holds the register count
    while True:
        offset = executor.instruction_offset
        instruction = cast(Instruction, get_address(code[offset]))
        for index in range(instruction.operand_count):
            operands[index] = registers[code[offset + INSTRUCTION_WORDS + index]]
        executor.instruction_offset = offset + INSTRUCTION_WORDS + instruction.operand_count
        if instruction.opcode <= layout.OP_LOAD:
            registers[instruction.result_register] = evaluate_operator(instruction.opcode, operands[0], operands[1])
        elif instruction.opcode == layout.OP_JUMP_UNLESS:
            if not operands[0]:
                executor.instruction_offset = operands[1]
        elif instruction.opcode == layout.OP_END:
            return DONE
        else:
            status = execute_step(executor, instruction.opcode, operands)
            if status != DONE:
                executor.instruction_offset = offset
                return status
