"""Compiling a schedule (one rank's steps in a call) into bytecode for `kernels.network.executor`.

A program has two sections that end with OP_END: the guards, which check that it is valid for a call, and the steps.
A signature is a checksum of a call. A local call is a collective among the ranks of this host.
"""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from shoal.algorithms import schedule
from shoal.algorithms.expressions import Expression, Integer, Operator, is_at_most
from shoal.core.call import Call
from shoal.kernels import layout, native

OPCODES: dict[Operator, int] = {
    operator.add: layout.OP_ADD,
    operator.sub: layout.OP_SUBTRACT,
    operator.mul: layout.OP_MULTIPLY,
    operator.floordiv: layout.OP_DIVIDE,
    operator.le: layout.OP_IS_AT_MOST,
    min: layout.OP_MINIMUM,
    max: layout.OP_MAXIMUM,
}


class ProgramCompiler:
    """Compiles one schedule. Every constant and every value of an expression gets a register of its own."""

    def __init__(
        self,
        variable_addresses: Mapping[Expression, int],
        global_ranks: Sequence[int],
        get_local_plan: Callable[[Call], bytes],
    ) -> None:
        """`variable_addresses` has the address of the word from which each variable is loaded. `global_ranks` is
        indexed by group rank. `get_local_plan(call)` encodes a local call, as bytes that must outlive the program.
        """
        self._variable_addresses, self._global_ranks = variable_addresses, global_ranks
        self._get_local_plan = get_local_plan
        self._registers = [0]  # register 0 will hold the register count
        self._code: list[int] = []
        self._available_registers: dict[Integer, int] = {}  # the register of each value computed so far

    def compile_schedule(self, builder: schedule.ScheduleBuilder) -> np.ndarray:
        """Return the program for the steps in `builder`: the initial registers, followed by the instructions."""
        for expression, value in builder.graph.guards.items():
            self._emit(layout.OP_GUARD, expression, value)
        self._emit(layout.OP_RESERVE_SCRATCH, builder.scratch_bytes)
        self._emit(layout.OP_END)
        self._compile_steps(builder.steps)
        self._emit(layout.OP_END)
        self._registers[0] = len(self._registers)
        return np.array(self._registers + self._code, np.int64)

    def _compile_steps(self, steps: Iterable[schedule.Step]) -> None:
        for step in steps:
            match step:
                case schedule.CopyStep(target, source):
                    self._emit(layout.OP_COPY, target.address, source.address, target.size_bytes)
                case schedule.SendStep(peer, source):
                    self._emit(layout.OP_SEND, self._global_ranks[peer], *source)
                case schedule.ReceiveStep(peer, target):
                    self._emit(layout.OP_RECEIVE, self._global_ranks[peer], *target)
                case schedule.MarkStep(marker):
                    self._emit(layout.OP_MARK, marker.address)
                case schedule.WaitStep(marker):
                    self._emit(layout.OP_WAIT, marker.address)
                case schedule.SumSignaturesStep(target, signatures):
                    self._emit(layout.OP_SUM_SIGNATURES, target.address, *signatures)
                case schedule.CheckSignaturesStep(total):
                    self._emit(layout.OP_CHECK_SIGNATURES, total.address)
                case schedule.ReduceStep(source_dtype, target_dtype, op, targets, sources, divisor):
                    is_scan = len(targets) > 1
                    function_address = native.get_reduction_address(source_dtype, target_dtype, op, is_scan)
                    element_count = targets[0].size_bytes // target_dtype.itemsize
                    addresses = [block.address for block in (*targets, *sources)]
                    counts = len(targets), len(sources)
                    self._emit(layout.OP_REDUCE, function_address, element_count, divisor, *counts, *addresses)
                case schedule.LocalCallStep(call, inputs, outputs, condition):
                    with self._emit_if(condition):
                        slice_pairs = zip(inputs, outputs, strict=True)
                        block_fields = [field for source, target in slice_pairs for field in (*source, *target)]
                        self._emit(layout.OP_START_LOCAL_CALL, id(self._get_local_plan(call)), *block_fields)
                        self._emit(layout.OP_WAIT_FOR_LOCAL_CALL)
                case schedule.PipelineStep():
                    self._compile_pipeline(step)

    def _compile_pipeline(self, pipeline: schedule.PipelineStep) -> None:
        chunk_index, chunk_count, stages = pipeline
        iteration = Expression(chunk_index.graph, value=0)  # a new variable
        self._compute_value(chunk_count)  # once, before the loop
        counter_register = self._available_registers[iteration] = self._emit(layout.OP_ADD, 0, 0)  # iteration = 0
        loop_offset = len(self._code)
        for delay, steps in enumerate(stages):
            with self._emit_if(is_at_most(delay, iteration) * is_at_most(iteration + 1, chunk_count + delay)):
                self._available_registers[chunk_index] = self._compute_value(iteration - delay)
                self._compile_steps(steps)
        is_last_iteration = is_at_most(chunk_count + (len(stages) - 1), iteration + 1)
        self._compute_value(is_last_iteration)  # before the counter changes
        self._emit(layout.OP_ADD, iteration, 1, result_register=counter_register)
        self._emit(layout.OP_JUMP_UNLESS, is_last_iteration, loop_offset)

    @contextmanager
    def _emit_if(self, condition: Integer) -> Iterator[None]:
        """Make the instructions emitted in this context run only if `condition` is not 0."""
        self._emit(layout.OP_JUMP_UNLESS, condition, 0)  # the jump's target is not known until after the `yield`
        self._code[-1] = target_register = self._allocate_register(0)  # so it needs an unshared register
        available_count = len(self._available_registers)
        yield
        self._registers[target_register] = len(self._code)
        while len(self._available_registers) > available_count:  # later code cannot use values computed here
            self._available_registers.popitem()

    def _emit(self, opcode: int, *operands: Integer, result_register: int = 0) -> int:
        """Append a `layout.Instruction`, after those that compute its `operands`. Return its result register."""
        operand_registers = [self._compute_value(operand) for operand in operands]
        if opcode <= layout.OP_LOAD:  # only these opcodes have a result
            result_register = result_register or self._allocate_register(0)
        self._code += (opcode, result_register, len(operands), *operand_registers)
        return result_register

    def _compute_value(self, integer: Integer) -> int:
        """Return a register that holds `integer`. This is iterative, since a sum may have thousands of terms."""
        registers, stack = self._available_registers, [integer]
        while integer not in registers:
            node = stack.pop()
            if node in registers:
                continue
            if isinstance(node, int):
                registers[node] = self._allocate_register(node)
            elif node.function is None:
                registers[node] = self._emit(layout.OP_LOAD, self._variable_addresses[node], 0)  # word index 0
            elif missing_operands := [operand for operand in node.operands if operand not in registers]:
                stack += (node, *missing_operands)
            else:
                registers[node] = self._emit(OPCODES[node.function], *node.operands)
        return registers[integer]

    def _allocate_register(self, value: int) -> int:
        self._registers.append(value)
        return len(self._registers) - 1
