"""Copying memory with the loop of `copy_loops` that is fastest on the running machine. Nothing here needs the GIL.

A copy table has a CopyClass, a set of timings, for each range of sizes and of target-to-source distances modulo the
page size. Each direction has its own table: WITHIN_PROCESS, FROM_PEER, TO_MEMORY (a target too large for the cache) and
TO_PEER. Periodically a class runs a trial, in which the program's own copies use each loop in sequence and are timed.
Trials recur because a scheduler or a hypervisor can move a rank to another core.

A copy to a peer costs the writer's time plus the time for the peer to read the bytes. That table is therefore in shared
memory, as is the target: a slot (a collective's buffer) or a message ring. The reader records its own time in it.

Threads update a table without a lock. A lost update can change which loop runs, but every loop copies the same bytes.
"""

from typing import cast

from shoal.kernels.layout import (
    CACHE_LINE_BYTES,
    COPY_DISTANCE_CLASS_COUNT,
    COPY_LOOP_COUNT,
    COPY_TABLE_BYTES,
    FROM_PEER,
    PAGE_BYTES,
    STREAMING_LOOP,
    TO_MEMORY,
    TO_PEER,
    VECTOR_LOOP,
    WITHIN_PROCESS,
    Address,
    CopyClass,
    Nanoseconds,
    StructArray,
    WordArray,
)
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.copy_loops import copy_vectors, run_copy_loop
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import declare_static_memory, full_fence, load_acquire, unlikely

CopyTable = StructArray[CopyClass]

SELECTION_THRESHOLD_BYTES = 4 << 10  # a shorter copy takes too little time to measure, and uses `copy_vectors`
SEGMENT_BYTES = 256 << 10  # a longer copy is split, which bounds the cost of trying a slow loop
UNCACHED_THRESHOLD_BYTES = 8 << 20  # a target of this size may not fit in the cache, so streaming stores are tried

# In a trial, each loop makes RUN_LENGTH copies. The first UNTIMED_COPY_COUNT of them only warm up the caches.
RUN_LENGTH, UNTIMED_COPY_COUNT = 4, 2
TRIAL_LENGTH = COPY_LOOP_COUNT * RUN_LENGTH
SELECTION_LENGTH = 2 * TRIAL_LENGTH  # copies until the choice is final, since a reader records its costs later
# Before a trial, copies to a peer refill the caches with a whole ring or slot, which streaming stores or an idle period
# have evicted. Otherwise ordinary stores would appear slow, and streaming would stay selected at half the speed.
TRIAL_WARMUP_BYTES = 512 << 10
# A trial starts once both intervals have passed. On Zen 3, the slower loops of one trial waste up to 1.5 ms.
TRIAL_INTERVAL_COPIES, TRIAL_INTERVAL_NS = 64, 40_000_000
CLOCK_INTERVAL_COPIES = 8  # a power of two: one copy in this many reads the clock to check whether a trial is due

_get_process_tables = declare_static_memory("copy_tables", TO_PEER * COPY_TABLE_BYTES)


@kernel
def get_process_table(direction: int) -> CopyTable:
    """Return this process's table for a `direction` other than TO_PEER."""
    return cast(StructArray[CopyClass], _get_process_tables() + direction * COPY_TABLE_BYTES)


@kernel
def find_copy_class(table: CopyTable, target: Address, source: Address, size_bytes: int) -> CopyClass:
    """Return the class in `table` of a copy of at least SELECTION_THRESHOLD_BYTES."""
    size_class = (size_bytes >= 16 << 10) + (size_bytes >= 64 << 10) + (size_bytes >= SEGMENT_BYTES)
    # Class 0: the cache line offsets are equal. Otherwise loads span two lines, and in classes 1 and 2, the target's
    # page offset is just above the source's, so that each store can delay the next load (4K aliasing).
    distance = (target - source) & (PAGE_BYTES - 1)
    distance_class = 1 + min(distance // (CACHE_LINE_BYTES // 2), 2) if distance & (CACHE_LINE_BYTES - 1) else 0
    return table[size_class * COPY_DISTANCE_CLASS_COUNT + distance_class]


@kernel
def record_cost(cost_address: Address, start_ns: Nanoseconds, size_bytes: int) -> None:
    """Store at `cost_address` the ns per MiB since `start_ns`, if lower. The minimum discards interrupted samples."""
    sample = 1 + ((read_clock() - start_ns) << 20) // size_bytes  # a cost of 0 means unmeasured
    cost = cast(WordArray[int], cost_address)
    cost[0] = min(sample, cost[0]) if cost[0] else sample


@kernel
def get_total_cost(copy_class: CopyClass, direction: int, loop: int) -> int:
    cost = copy_class.write_costs[loop] + copy_class.read_costs[loop]
    # Ordinary stores that overflow the cache are written back after the timing: a third transfer per cache line.
    return cost + (cost >> 1) if direction == TO_MEMORY and loop != STREAMING_LOOP else cost


@kernel
def find_fastest_loop(copy_class: CopyClass, direction: int) -> int:
    """Return the loop with the lowest measured cost. A later loop must be faster by over 1/32, the noise margin."""
    best_loop = VECTOR_LOOP
    for loop in range(VECTOR_LOOP + 1, COPY_LOOP_COUNT):
        is_measured = (copy_class.read_costs[loop] if direction == TO_PEER else copy_class.write_costs[loop]) != 0
        cost, best_cost = get_total_cost(copy_class, direction, loop), get_total_cost(copy_class, direction, best_loop)
        if is_measured and 32 * cost < 31 * best_cost:
            best_loop = loop
    return best_loop


@kernel
def start_trial_if_due(copy_class: CopyClass) -> None:
    if read_clock() - copy_class.trial_end_ns >= TRIAL_INTERVAL_NS:
        copy_class.copy_index = copy_class.warmup_bytes = 0
        for loop in range(COPY_LOOP_COUNT):
            copy_class.write_costs[loop] = copy_class.read_costs[loop] = 0


@kernel
def copy_and_measure(
    table: CopyTable, direction: int, target: Address, source: Address, size_bytes: int, next_source: Address
) -> int:
    """Copy at least SELECTION_THRESHOLD_BYTES, and advance the trials of the copy's class in `table`.

    Return 0, or if the copy was timed, the offset in `table` to pass to `measure_read`.
    """
    copy_class = find_copy_class(table, target, source, size_bytes)
    if copy_class.copy_index >= TRIAL_INTERVAL_COPIES and copy_class.copy_index & (CLOCK_INTERVAL_COPIES - 1) == 0:
        start_trial_if_due(copy_class)
    if direction == TO_PEER and copy_class.warmup_bytes < TRIAL_WARMUP_BYTES:
        copy_class.warmup_bytes += size_bytes
        copy_vectors(target, source, size_bytes)
        return 0
    index = copy_class.copy_index
    copy_class.copy_index = index + 1
    loop = index // RUN_LENGTH
    # Streaming stores evict the target, and only a peer can measure the cost of that eviction to a reader.
    is_trial_over = loop > STREAMING_LOOP or (loop == STREAMING_LOOP and direction < TO_MEMORY)
    if is_trial_over:
        if index < SELECTION_LENGTH:
            copy_class.selected_loop = find_fastest_loop(copy_class, direction)
            copy_class.trial_end_ns = read_clock()
        run_copy_loop(copy_class.selected_loop, target, source, size_bytes, next_source)
        return 0
    full_fence()
    start_ns = read_clock()
    run_copy_loop(loop, target, source, size_bytes, next_source)
    full_fence()
    if index % RUN_LENGTH < UNTIMED_COPY_COUNT:
        return 0
    record_cost(get_address(copy_class.write_costs[loop]), start_ns, size_bytes)
    return get_address(copy_class.read_costs[loop]) - cast(Address, table)


@kernel
def try_short_copy(target: Address, source: Address, size_bytes: int) -> bool:
    """Copy and return True if `size_bytes` is below SELECTION_THRESHOLD_BYTES. Otherwise return False."""
    if unlikely(size_bytes >= SELECTION_THRESHOLD_BYTES):
        return False
    copy_vectors(target, source, size_bytes)
    return True


@kernel
def copy_in_direction(direction: int, target: Address, source: Address, size_bytes: int, next_source: Address) -> None:
    """Copy any number of bytes, using the table for `direction`. STREAMING_LOOP prefetches from `next_source`."""
    offset = 0
    while not try_short_copy(target + offset, source + offset, size_bytes - offset):
        table = get_process_table(direction)
        segment_bytes = min(SEGMENT_BYTES, size_bytes - offset)
        copy_and_measure(table, direction, target + offset, source + offset, segment_bytes, next_source + offset)
        offset += segment_bytes


@kernel
def copy_bytes(target: Address, source: Address, size_bytes: int) -> None:
    """Copy any number of bytes that no peer has just written and that no peer waits to read."""
    if not try_short_copy(target, source, size_bytes):
        direction = TO_MEMORY if size_bytes >= UNCACHED_THRESHOLD_BYTES else WITHIN_PROCESS
        copy_in_direction(direction, target, source, size_bytes, source + PAGE_BYTES)


@kernel
def copy_from_peer(target: Address, source: Address, size_bytes: int) -> None:
    """Copy any number of bytes out of a slot or a ring."""
    if not try_short_copy(target, source, size_bytes):
        copy_in_direction(FROM_PEER, target, source, size_bytes, source)


@kernel
def copy_to_peer(table_address: Address, target: Address, source: Address, size_bytes: int, can_time_copy: bool) -> int:
    """Copy any number of bytes into a slot or a ring, whose copy table is at `table_address`.

    Return 0, or an offset in the table that the reader must pass to `measure_read`. Without `can_time_copy`, return 0.
    """
    if try_short_copy(target, source, size_bytes):
        return 0
    table = cast(StructArray[CopyClass], table_address)
    if can_time_copy:
        return copy_and_measure(table, TO_PEER, target, source, size_bytes, source + PAGE_BYTES)
    loop = find_copy_class(table, target, source, size_bytes).selected_loop
    run_copy_loop(loop, target, source, size_bytes, source + PAGE_BYTES)
    return 0


@kernel
def may_stream_to_peer(table_address: Address, target: Address, source: Address, size_bytes: int) -> bool:
    """Return whether `copy_to_peer` has selected streaming stores for this copy, or needs it for a trial."""
    if size_bytes < SELECTION_THRESHOLD_BYTES:
        return False
    copy_class = find_copy_class(cast(StructArray[CopyClass], table_address), target, source, size_bytes)
    if copy_class.copy_index >= SELECTION_LENGTH:
        start_trial_if_due(copy_class)
    return copy_class.copy_index < SELECTION_LENGTH or copy_class.selected_loop == STREAMING_LOOP


@kernel
def measure_read(table_address: Address, read_cost_offset: int, source: Address, size_bytes: int) -> None:
    """Load every cache line of a peer's timed copy, and record the time at `read_cost_offset` in that peer's table."""
    start_ns = read_clock()
    for offset in range(0, size_bytes, CACHE_LINE_BYTES):
        load_acquire(source + offset)  # an atomic load, which the compiler does not remove
    record_cost(table_address + read_cost_offset, start_ns, size_bytes)
