"""Synchronizing a step (one round) of a collective on one host, and failing its group. Nothing here needs the GIL.

A slot is a buffer in shared memory, and each rank alternates between two. In a step, a rank writes its slot, publishes
the step's sequence number there, waits for every peer's number, and reads the peers' slots. A peer that has published
step k has finished reading step k - 1, so the next slot is free without an acknowledgement.

A large group counts arrivals in a tree, and its ranks wait only for the release slot. The last rank to arrive writes
that slot, whose rank index is `state.size`.
"""

from typing import cast

from shoal.kernels.layout import (
    CACHE_LINE_BYTES,
    INLINE_PAYLOAD_OFFSET,
    PAGE_BYTES,
    SLOT_BYTES,
    Address,
    Nanoseconds,
    SegmentHeader,
    SharedMemoryStruct,
    SlotHeader,
    WordArray,
)
from shoal.kernels.primitives.clock import read_clock, sched_yield
from shoal.kernels.primitives.cpus import is_peer_on_cpu, migrate_if_contended
from shoal.kernels.primitives.events import notify_waiters, notify_without_fence, spin_until
from shoal.kernels.primitives.time_accounting import add_elapsed_time
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import compare_and_swap, fetch_or, load_acquire, load_fence, unlikely

# How long a rank yields to a peer on the same CPU before it sleeps. The scheduler may ignore a yield, but not a sleep.
SHARED_CPU_TIMEOUT_NS = Nanoseconds(50_000)


@kernel
def get_slot_address(state: SharedMemoryStruct, rank: int, sequence_number: int) -> Address:
    """Return the address of the slot that `rank` writes in the step `sequence_number`."""
    return state.slots_address + (2 * rank + (sequence_number & 1)) * SLOT_BYTES


@kernel
def get_slot_header(state: SharedMemoryStruct, rank: int, sequence_number: int) -> SlotHeader:
    return cast(SlotHeader, get_slot_address(state, rank, sequence_number))


@kernel
def get_payload_address(state: SharedMemoryStruct, rank: int, sequence_number: int, payload_offset: int) -> Address:
    """Return where the payload of `rank` starts in the step `sequence_number`.

    Two ranks swap their payload buffers at each step, so each overwrites the cache lines that it has just read. Those
    lines are already in its cache, so each moves between the cores once per step rather than twice.
    """
    if state.size == 2 and payload_offset >= CACHE_LINE_BYTES:
        return get_slot_address(state, rank ^ (sequence_number & 1), 0) + PAGE_BYTES + payload_offset - CACHE_LINE_BYTES
    return get_slot_address(state, rank, sequence_number) + payload_offset


@kernel
def select_payload_offset(state: SharedMemoryStruct, payload_bytes: int) -> int:
    """Return the offset in a slot for a payload of `payload_bytes`: within the header's cache line if it fits."""
    if payload_bytes <= CACHE_LINE_BYTES - INLINE_PAYLOAD_OFFSET:
        return INLINE_PAYLOAD_OFFSET
    state.has_dirty_pages = True
    return CACHE_LINE_BYTES


@kernel
def get_sequence_address(state: SharedMemoryStruct, rank: int) -> Address:
    """Return the address of the word in which `rank` publishes the current step."""
    return get_address(get_slot_header(state, rank, state.sequence_number).sequence_number)


@kernel
def has_pending_peer_on_cpu(state: SharedMemoryStruct) -> bool:
    """Return whether a peer that has not published the current step last ran on this CPU."""
    for rank in range(state.size):
        is_same_cpu = is_peer_on_cpu(state, rank, state.cpu_id)
        if is_same_cpu and load_acquire(get_sequence_address(state, rank)) < state.sequence_number:
            return True
    return False


@kernel
def wait_for_peers(state: SharedMemoryStruct, timeout_ns: Nanoseconds) -> bool:
    """Return whether every peer has published the current step, after spinning and then yielding up to `timeout_ns`."""
    start_ns, elapsed_ns = Nanoseconds(0), Nanoseconds(0)
    while state.awaited_rank < state.size + state.has_arrival_tree:
        sequence_address = get_sequence_address(state, state.awaited_rank)
        # Acquires the peer's header and payload.
        if state.awaited_rank == state.rank or load_acquire(sequence_address) >= state.sequence_number:
            state.awaited_rank += 1
            continue
        if timeout_ns == 0:
            return False
        spin_ns, limit_ns = state.process.step_spin_ns, timeout_ns
        if has_pending_peer_on_cpu(state):
            spin_ns, limit_ns = Nanoseconds(0), min(timeout_ns, SHARED_CPU_TIMEOUT_NS)
        if spin_ns and spin_until(sequence_address, state.sequence_number):
            continue
        start_ns = start_ns or read_clock()
        while load_acquire(sequence_address) < state.sequence_number:
            elapsed_ns = read_clock() - start_ns
            if elapsed_ns >= limit_ns:
                add_elapsed_time(state.process, elapsed_ns, False)  # as waiting time, not transfer time
                return False
            if elapsed_ns < spin_ns:
                spin_until(sequence_address, state.sequence_number)
            else:
                sched_yield()
    # A sleeping rank can continue only when the step is complete, so the first rank past the wait wakes all ranks.
    has_sleepers_address = get_address(state.segment.has_sleepers)
    if unlikely(load_acquire(has_sleepers_address)) and compare_and_swap(has_sleepers_address, True, False):
        for rank in range(state.size):
            notify_without_fence(state.event_addresses[rank])
    if unlikely(start_ns):
        add_elapsed_time(state.process, elapsed_ns, False)  # as waiting time, not transfer time
        migrate_if_contended(state, start_ns)
    return True


@kernel
def request_wakeup(state: SharedMemoryStruct) -> None:
    """Request a notification of this rank's event count (its futex word) when the current step is complete.

    Call `prepare_wait` first, and check the step again before sleeping.
    """
    fetch_or(get_address(state.segment.has_sleepers), True)


@kernel
def has_group_failed(state: SharedMemoryStruct) -> bool:
    load_fence()  # orders earlier reads of a peer's shared array before this check
    # Acquires the failure record of the rank that failed the group.
    return unlikely(load_acquire(get_address(state.segment.failure_code)))


@kernel
def fail_group(segment: SegmentHeader, failure_code: int, event_addresses: WordArray[Address], size: int) -> None:
    """Store `failure_code` and notify the `size` ranks' `event_addresses`, unless the group has already failed."""
    # Publishes this rank's failure record.
    if compare_and_swap(get_address(segment.failure_code), 0, failure_code) == 0:
        for rank in range(size):
            notify_waiters(event_addresses[rank])


@kernel
def interrupt_group(state: SharedMemoryStruct) -> None:
    """Fail the group because this rank cannot finish a call. No Python code runs, so Ctrl-C cannot interrupt."""
    failure_code = -1 - state.rank  # negative: there is no failure record
    fail_group(state.segment, failure_code, state.event_addresses, state.size)
