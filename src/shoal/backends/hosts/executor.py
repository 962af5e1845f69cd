"""Running a group's collectives between hosts, and caching their compiled programs.

A plan holds the validated properties of a call. Its seed is a hash of all those properties except the lengths.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from shoal.algorithms.expressions import Expression
from shoal.algorithms.operands import CallBlocks
from shoal.algorithms.placement import Placement
from shoal.algorithms.schedule import AlgorithmLimits, BufferSlice, ScheduleBuilder
from shoal.algorithms.selection import build_schedule
from shoal.backends.backend import CollectiveBackend
from shoal.backends.hosts.compiler import ProgramCompiler
from shoal.core.call import Call
from shoal.core.memory_views import get_address
from shoal.kernels import layout, native
from shoal.transport.net.interface import TransferHandle, Transport

MAX_CACHE_ENTRY_COUNT = 256

type ActiveTransfer = tuple[int, int, TransferHandle]
"""(peer, is_internal, handle). `peer` is a global rank. `is_internal` is 0 for a user buffer, and 1 otherwise."""
HANDLE_INDEX = 2


class Executor(native.create_python_type(layout.ExecutorStruct, "executor_")):  # type: ignore[misc]
    """Runs one collective at a time. Write the buffers to `block_table`, then call `start` and `progress`."""

    def __init__(
        self,
        transport: Transport,
        tag: int,
        local_backend: CollectiveBackend,
        placement: Placement,
        global_ranks: Sequence[int],
        group_rank: int,
        make_plan: Callable[[Call, int], Any],
    ) -> None:
        """`local_backend` runs the collectives within this host. `make_plan(call, rank)` returns a call's plan."""
        self.transport, self.tag = transport, tag  # every transfer has this tag
        self.local_backend, self.local_blocks = local_backend, local_backend.blocks
        self._placement, self._global_ranks, self._group_rank = placement, global_ranks, group_rank
        self._get_local_plan = cache(lambda call: make_plan(call, placement.local_ranks[group_rank]))
        self.block_table = (layout.Block * placement.size)()
        self._operand_table = (layout.Block * (placement.size + 2))()  # the operands of the longest instruction
        self.operands = ctypes.addressof(self._operand_table)
        self.transfers: list[ActiveTransfer] = []
        self.scratch = np.empty(0, np.uint8)
        self.limits = AlgorithmLimits()
        self.clear_programs()

    def clear_programs(self) -> None:
        self._programs_by_shape: dict[tuple[object, ...], list[np.ndarray]] = {}
        self.programs_by_seed: dict[int, list[np.ndarray]] = {}
        self._cache_entry_count = 0

    def compile_program(self, seed: int) -> None:
        """Add a program for the current call to `programs_by_seed[seed]`. Each program covers a range of lengths.

        Calls of the same shape (kind, dtype, op and root) share one list of programs.
        """
        if self._cache_entry_count == MAX_CACHE_ENTRY_COUNT:
            self.clear_programs()
        self._cache_entry_count += 1
        call = self.plan.call
        programs = self._programs_by_shape.setdefault((call.kind, call.dtype, call.op, call.root), [])
        if not programs or seed in self.programs_by_seed:  # a new seed first tries the programs of its shape
            programs.append(self._trace_and_compile(call))
        self.programs_by_seed[seed] = programs

    def grow_scratch(self, size_bytes: int) -> None:
        """Replace the scratch memory with zeros, so that the padding of a message sends no unrelated data."""
        self.scratch = np.zeros(max(size_bytes, len(self.scratch) * 5 // 4), np.uint8)
        self.scratch_address, self.scratch_bytes = get_address(self.scratch), len(self.scratch)

    def _trace_and_compile(self, call: Call) -> np.ndarray:
        builder = ScheduleBuilder(self._placement, self._group_rank, self.limits)
        scratch_field_address = id(self) + layout.get_offset(layout.ExecutorStruct, "scratch_address")
        variable_addresses = {builder.scratch_address: scratch_field_address}

        def trace_field(peer: int, field_name: str) -> Expression:
            block = self.block_table[peer]
            variable = Expression(builder.graph, getattr(block, field_name))
            variable_addresses[variable] = ctypes.addressof(block) + layout.get_offset(layout.Block, field_name)
            return variable

        operands = CallBlocks(
            call,
            self._group_rank,
            lambda peer: BufferSlice(trace_field(peer, "send_address"), trace_field(peer, "send_bytes")),
            lambda peer: BufferSlice(trace_field(peer, "recv_address"), trace_field(peer, "recv_bytes")),
            BufferSlice(id(self) + layout.get_offset(layout.ExecutorStruct, "signature"), layout.WORD_BYTES),
        )
        build_schedule(builder, operands)
        return ProgramCompiler(variable_addresses, self._global_ranks, self._get_local_plan).compile_schedule(builder)
