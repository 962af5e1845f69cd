"""Migrating a rank from a CPU that it shares with its peers. Nothing here needs the GIL.

A group's shared memory, `state.segment`, has a table of the CPU on which each rank last ran a step (one round) of a
collective. A `cpu_id` in that table is the CPU's number plus 1, or 0 for a rank that has not run a step yet.
"""

from typing import cast

from shoal.kernels.layout import (
    CPU_TABLE_OFFSET,
    IS_LINUX,
    MAX_CPUS,
    WORD_BYTES,
    Address,
    Int32,
    Nanoseconds,
    SharedMemoryStruct,
    WordArray,
)
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, unlikely

MASK_WORDS = MAX_CPUS // 64
MASK_BYTES = MASK_WORDS * WORD_BYTES
CALLING_THREAD = 0  # as a `thread_id`
CHECK_INTERVAL_PER_RANK_NS = 100_000  # `migrate_if_contended` reads the entire table for each candidate CPU


@external
def sched_getcpu() -> Int32: ...
@external
def sched_getaffinity(thread_id: int, mask_bytes: int, mask: WordArray[int]) -> Int32: ...
@external
def sched_setaffinity(thread_id: int, mask_bytes: int, mask: WordArray[int]) -> Int32: ...


@kernel
def get_cpu_table(state: SharedMemoryStruct) -> WordArray[int]:
    return cast(WordArray[int], cast(Address, state.segment) + CPU_TABLE_OFFSET)


@kernel
def publish_cpu(state: SharedMemoryStruct, cpu: int) -> None:
    if unlikely(state.cpu_id != 1 + cpu):  # rarely true, so the table's cache lines stay shared
        state.cpu_id = get_cpu_table(state)[state.rank] = 1 + cpu


@kernel
def publish_current_cpu(state: SharedMemoryStruct) -> None:
    if IS_LINUX:
        publish_cpu(state, sched_getcpu())


@kernel
def is_peer_on_cpu(state: SharedMemoryStruct, rank: int, cpu_id: int) -> bool:
    return rank != state.rank and get_cpu_table(state)[rank] == cpu_id


@kernel
def count_peers_on_cpu(state: SharedMemoryStruct, cpu_id: int) -> int:
    peer_count = 0
    for rank in range(state.size):
        peer_count += is_peer_on_cpu(state, rank, cpu_id)
    return peer_count


@kernel
def migrate_thread(cpu: int, allowed_mask: WordArray[int]) -> None:
    """Make Linux move this thread to `cpu` now, and then restore its affinity to `allowed_mask`."""
    mask = allocate_stack_words()
    for index in range(MASK_WORDS):
        mask[index] = (index == cpu >> 6) << (cpu & 63)
    sched_setaffinity(CALLING_THREAD, MASK_BYTES, mask)
    # Since 6.2, Linux keeps the last mask that a thread requested, and still applies it when the cpuset grows. So
    # request every CPU, and request `allowed_mask` only if the program itself had restricted the thread.
    for index in range(MASK_WORDS):
        mask[index] = -1
    sched_setaffinity(CALLING_THREAD, MASK_BYTES, mask)
    sched_getaffinity(CALLING_THREAD, MASK_BYTES, mask)
    for index in range(MASK_WORDS):
        if mask[index] != allowed_mask[index]:
            sched_setaffinity(CALLING_THREAD, MASK_BYTES, allowed_mask)
            return


@kernel
def migrate_if_contended(state: SharedMemoryStruct, now_ns: Nanoseconds) -> None:
    """Move this thread to a CPU of the same NUMA node that has fewer peers on it than the current one, if any.

    In a virtual machine, Linux tends to wake a thread on its waker's CPU, and takes milliseconds to rebalance them.
    """
    if not IS_LINUX or now_ns - state.migration_check_ns < CHECK_INTERVAL_PER_RANK_NS * state.size:
        return
    state.migration_check_ns = now_ns
    publish_current_cpu(state)
    peer_count = count_peers_on_cpu(state, state.cpu_id)
    if peer_count == 0 or not 0 < state.cpu_id <= MAX_CPUS:
        return
    allowed_mask = allocate_stack_words()
    if sched_getaffinity(CALLING_THREAD, MASK_BYTES, allowed_mask) != 0:
        return
    current_cpu, numa_nodes = state.cpu_id - 1, state.process.numa_nodes
    for distance in range(1, MAX_CPUS):
        cpu = (current_cpu + distance) % MAX_CPUS
        is_allowed = (allowed_mask[cpu >> 6] >> (cpu & 63)) & 1
        if not is_allowed or numa_nodes[cpu] != numa_nodes[current_cpu]:
            continue
        if count_peers_on_cpu(state, cpu + 1) < peer_count:
            publish_cpu(state, cpu)  # before moving, or the peer that runs next would choose the same CPU
            migrate_thread(cpu, allowed_mask)
            return
