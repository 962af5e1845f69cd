"""Count the cache lines that a collective on one host transfers between cores: `python -m benchmarks.cache_lines`.

This script interprets the Python source of shoal's compiled kernels for any number of ranks, over a simulated memory in
which each rank has a core with an unlimited private cache. A transfer is a read of a line that the core does not hold,
or a write to a line that another core holds. Only control words have values: a copy or a reduction of the payload
only records its accesses. The segment is the group's shared memory. An arrival tree is a tree of counters that replaces
all-pairs polling.
"""

import ctypes
import math
from collections import defaultdict, deque
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import NamedTuple, get_args

from shoal.comm.plans import make_collective_plan
from shoal.comm.progress import MAX_CHUNK_BYTES
from shoal.core.call import CallBuilder
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.kernels import layout
from shoal.kernels.collectives import selection, step_loop
from shoal.kernels.layout import CACHE_LINE_BYTES, WORD_BYTES
from shoal.kernels.toolchain.declarations import KERNELS

INPUT_ADDRESS, OUTPUT_ADDRESS, SEGMENT_ADDRESS = 1 << 30, 1 << 35, 1 << 40  # only the segment is shared
IGNORED_FUNCTIONS = [  # the simulation replaces each with a function that returns 0
    "can_use_single_copy",
    "get_bytes_data",
    "incref",
    "load_fence",
    "prefetch_to_write",
    "publish_current_cpu",
    "read_clock",
    "set_reference",
]
KINDS = ("barrier", "all_reduce", "reduce", "scan", "broadcast", "all_gather", "reduce_scatter", "all_to_all")


class TransferCounts(NamedTuple):
    transfer_count: int
    remote_read_count: int  # the transfers that read a line whose last writer is in another cache domain


class Memory:
    """The words that have been stored, and the ranks whose caches hold each line of the segment."""

    def __init__(self, domain_size):
        self.domain_size = domain_size  # the number of consecutive ranks that share a cache
        self.words = defaultdict(int)
        self.holders = defaultdict(dict)  # by line index, an ordered set of ranks
        self.rank = 0  # the rank that is running
        self.transfer_count = self.remote_read_count = 0
        self._pending_load = None  # not yet counted, since it may be the operand of `get_address`

    def record_access(self, address, size_bytes, is_write):
        self.flush_load()
        if address < SEGMENT_ADDRESS or size_bytes <= 0:
            return
        for line in range(address // CACHE_LINE_BYTES, (address + size_bytes - 1) // CACHE_LINE_BYTES + 1):
            holders = self.holders[line]  # the first holder is the last writer
            if is_write:
                self.transfer_count += bool(holders) and list(holders) != [self.rank]
                self.holders[line] = {self.rank: None}
            elif holders and self.rank not in holders:
                self.transfer_count += 1
                self.remote_read_count += next(iter(holders)) // self.domain_size != self.rank // self.domain_size
                holders[self.rank] = None

    def flush_load(self):
        if address := self._pending_load:
            self._pending_load = None
            self.record_access(address, 1, is_write=False)

    def load(self, address):
        self.flush_load()
        self._pending_load = address
        return self.words[address]

    def store(self, address, value):
        self.record_access(address, 1, is_write=True)
        self.words[address] = int(value)

    def take_address(self, _):
        """Implement `get_address(field)`: cancel the load of the field, and return its address."""
        address, self._pending_load = self._pending_load, None
        return address

    def fetch_update(self, address, operation):
        previous = self.words[address]
        self.store(address, operation(previous))
        return previous

    def record_copy(self, target, source, size_bytes):
        self.record_access(source, size_bytes, is_write=False)
        self.record_access(target, size_bytes, is_write=True)
        return 0

    def record_reduction(self, address, targets, sources, source_count, element_count, _, second_target):
        for index in range(source_count):
            self.record_access(sources[index], element_count * WORD_BYTES, is_write=False)
        for index in range(source_count):
            self.record_access(targets[index], element_count * WORD_BYTES, is_write=True)
        self.record_access(second_target, element_count * WORD_BYTES, is_write=True)


@cache
def get_field_offsets(structure):
    return {name: layout.get_offset(structure, name) for name, _ in structure._fields_}


def create_pointer_factory(memory):
    """Return `cast(kind, value)`, for pointers to the structures and arrays of structures in `memory`."""

    class Pointer(int):
        def __getattr__(self, name):
            return memory.load(self + get_field_offsets(self.kind)[name])

        def __setattr__(self, name, value):
            memory.store(self + get_field_offsets(self.kind)[name], value)

        def __getitem__(self, index):
            [structure] = get_args(self.kind)
            return cast(structure, self + index * ctypes.sizeof(structure))

    @cache
    def get_class(kind):
        return int if kind is layout.Address else type("Pointer", (Pointer,), {"kind": kind})

    def cast(kind, value):
        return get_class(kind)(value)

    return cast


def interpret_kernels(memory, cast):
    """Return `begin_collective` and `run_steps` as Python functions that act on `memory`."""
    replacements = {
        "cast": cast,
        "likely": bool,
        "unlikely": bool,
        "get_address": memory.take_address,
        "load_acquire": memory.load,
        "store_release": memory.store,
        "fetch_add": lambda address, value: memory.fetch_update(address, lambda previous: previous + value),
        "fetch_max": lambda address, value: memory.fetch_update(address, lambda previous: max(previous, value)),
        "call_reduction": memory.record_reduction,
        "try_short_copy": lambda target, source, size_bytes: not memory.record_copy(target, source, size_bytes),
        "copy_bytes": memory.record_copy,
        "copy_from_peer": memory.record_copy,
        "get_plan": lambda plan: plan,
        "compute_signature": lambda seed, rank, size, counts: 1 if rank else 1 - size,
        "np": SimpleNamespace(uint64=int),
        **dict.fromkeys(IGNORED_FUNCTIONS, lambda *_: 0),
    }
    namespaces = {}

    def translate_kernel(value):
        if not (kernel := KERNELS.get(getattr(value, "symbol", None))):
            return value
        source_globals = kernel.function.__globals__
        if (namespace := namespaces.get(source_globals["__name__"])) is None:
            namespace = namespaces[source_globals["__name__"]] = {}
            namespace |= {
                name: replacements.get(name) or translate_kernel(item) for name, item in source_globals.items()
            }
        return FunctionType(kernel.function.__code__, namespace, closure=kernel.function.__closure__)

    return translate_kernel(selection.begin_collective), translate_kernel(step_loop.run_steps)


def build_call(kind, rank, size, count):
    builder, dtype, counts = CallBuilder(rank, size), NUMERIC_DTYPES["int64"], (count,) * size
    arguments = {
        "barrier": (),
        "reduce": (dtype, count, "sum", 0),
        "broadcast": (dtype, count, 0),
        "all_gather": (dtype, count, counts),
        "reduce_scatter": (dtype, counts, count, "sum"),
        "all_to_all": (dtype, counts, counts),
    }
    return getattr(builder, kind)(*arguments.get(kind, (dtype, count, "sum")))


def create_state(cast, rank, size, has_arrival_tree):
    """Return a SharedMemoryStruct. It is private to its rank, so it is an ordinary object outside the memory."""
    state = SimpleNamespace(**dict.fromkeys(get_field_offsets(layout.SharedMemoryStruct), 0))
    state.process = SimpleNamespace(max_chunk_bytes=MAX_CHUNK_BYTES, cache_bytes=math.inf, arena_count=0)
    state.rank, state.size, state.has_arrival_tree = rank, size, has_arrival_tree
    state.blocks = (layout.Block * size)()[:]
    state.sources, state.targets, state.domain_ranks = [0] * size, [0] * size, [0] * size
    state.segment = cast(layout.SegmentHeader, SEGMENT_ADDRESS)
    state.slots_address = SEGMENT_ADDRESS + layout.GROUP_HEADER_BYTES
    state.arrival_nodes = cast(layout.StructArray[layout.ArrivalNode], SEGMENT_ADDRESS + layout.ARRIVAL_NODES_OFFSET)
    return state


def assign_blocks(state, plan, call):
    for block, send_count, recv_count in zip(state.blocks, call.send_counts, call.recv_counts, strict=True):
        block.send_address, block.recv_address = INPUT_ADDRESS, OUTPUT_ADDRESS
        block.send_bytes, block.recv_bytes = send_count * plan.itemsize, recv_count * plan.itemsize


def count_transfers(kind, size, block_bytes, has_arrival_tree, domain_size=None, is_bound=False):
    """Return the `TransferCounts` of the collective `kind` on `size` ranks, once earlier calls have filled the caches.

    A domain is `domain_size` consecutive ranks that share a cache. The kernels know the domains only if `is_bound`,
    which simulates ranks that are bound to their cores.
    """
    memory = Memory(domain_size or size)
    cast = create_pointer_factory(memory)
    begin_collective, run_steps = interpret_kernels(memory, cast)
    calls = [build_call(kind, rank, size, block_bytes // WORD_BYTES) for rank in range(size)]
    plans = [layout.PlanStruct.from_buffer_copy(make_collective_plan(call, rank)) for rank, call in enumerate(calls)]
    states = [create_state(cast, rank, size, has_arrival_tree) for rank in range(size)]
    placements = [layout.RankPlacement(1 + rank // memory.domain_size if is_bound else 0) for rank in range(size)]
    for state in states:
        state.placements = placements
        state.min_domain_size = 0 if is_bound else 1  # 1 skips loading the placements
    for _ in range(3):  # the first two calls fill the caches
        memory.transfer_count = memory.remote_read_count = 0
        for state, plan, call in zip(states, plans, calls, strict=True):
            assign_blocks(state, plan, call)
            begin_collective(state, plan, None, None)
        pending_ranks = deque(range(size))
        while pending_ranks:
            rank = memory.rank = pending_ranks.popleft()
            status = run_steps(states[rank], plans[rank], 0, step_loop.NO_STEP_LIMIT)
            memory.flush_load()
            assert status <= layout.DONE, f"rank {rank} returned the status {status}"
            if status != layout.DONE:
                pending_ranks.append(rank)
    return TransferCounts(memory.transfer_count, memory.remote_read_count)


def main():
    sizes = 8, 16, 64, 256
    print("Transfers for 8 B per rank or pair, flat / with an arrival tree, at", *sizes, "ranks")
    for kind in KINDS:
        cells = []
        for size in sizes:
            flat = count_transfers(kind, size, block_bytes=8, has_arrival_tree=False)
            tree = count_transfers(kind, size, block_bytes=8, has_arrival_tree=True)
            cells.append(f"{flat.transfer_count:,} / {tree.transfer_count:,}")
        print(f"| `{kind}` |", " | ".join(cells), "|", flush=True)
    print("Lines read from another domain for 32 KiB per rank, at 32 ranks in domains of 8, unbound / bound")
    for kind in "broadcast", "all_gather":
        unbound, bound = (
            count_transfers(kind, 32, block_bytes=32 << 10, has_arrival_tree=True, domain_size=8, is_bound=is_bound)
            for is_bound in (False, True)
        )
        print(f"| `{kind}` | {unbound.remote_read_count:,} / {bound.remote_read_count:,} |", flush=True)


if __name__ == "__main__":
    main()
