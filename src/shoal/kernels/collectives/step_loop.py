"""The resumable loop that runs a collective on one host. Only `progress_collective` needs the GIL.

In each step (round), a rank writes its slot, a buffer in shared memory, waits for its peers, and reads their slots. A
plan holds a call's validated arguments. A signature is a checksum of a call, and those of matching calls sum to zero.
In a large group, ranks count their arrivals in a tree, and wait only for a release slot with the index `state.size`.
"""

import numpy as np

from shoal.kernels.collectives.arrival_tree import arrive_at_tree
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.collectives.combined import combine_inputs, read_combined_step, write_combined_step
from shoal.kernels.collectives.direct import copy_own_chunk, read_direct_step, write_direct_step
from shoal.kernels.collectives.hierarchical import read_hierarchical_step, write_hierarchical_step
from shoal.kernels.collectives.partitioned import read_partitioned_step, write_partitioned_step
from shoal.kernels.collectives.single_copy import MIN_STEP_COUNT, finish_or_restart_call
from shoal.kernels.collectives.slots import get_sequence_address, get_slot_header, has_group_failed, wait_for_peers
from shoal.kernels.cpython.cpython_api import PyEval_RestoreThread, PyEval_SaveThread, discard_result
from shoal.kernels.layout import (
    BLOCKED,
    COMBINED,
    DIRECT,
    DONE,
    FAILED,
    MISMATCHED,
    PARTITIONED,
    PROGRESSED,
    RAISED,
    UNMAPPED,
    Nanoseconds,
    PlanStruct,
    SharedMemoryStruct,
    StatusCode,
)
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.cpus import publish_current_cpu
from shoal.kernels.primitives.time_accounting import add_time_since, get_uncounted_time
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import likely, store_release, unlikely
from shoal.kernels.upcalls import SharedMemoryUpcalls, bind_upcall

TIME_SLICE_NS = 50_000_000  # `run_steps` returns after this much time, so that signals are handled
STEPS_PER_CLOCK_READ = 16
SMALL_CALL_STEP_COUNT = 2  # the steps that a call of a few microseconds may run without releasing the GIL
NO_STEP_LIMIT = -1
report_mismatch = bind_upcall(SharedMemoryUpcalls.report_mismatch)
grow_window = bind_upcall(SharedMemoryUpcalls.grow_window)


@kernel
def write_step(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    if state.algorithm == DIRECT:
        write_direct_step(state)
    elif state.algorithm == PARTITIONED:
        write_partitioned_step(state, plan)
    elif state.algorithm == COMBINED:
        write_combined_step(state, plan)
    else:
        write_hierarchical_step(state)


@kernel
def read_step(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Read the peers' slots. Return False if a peer's shared array is not mapped yet: the caller must retry."""
    if state.algorithm == DIRECT:
        return read_direct_step(state, plan)
    if state.algorithm == PARTITIONED:
        return read_partitioned_step(state, plan)
    if state.algorithm == COMBINED:
        read_combined_step(state, plan)
        return True
    return read_hierarchical_step(state, plan)


@kernel
def publish_step(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Write and publish this rank's next slot, which also acknowledges the peers' slots of the previous step."""
    write_step(state, plan)
    state.sequence_number += 1
    if unlikely(state.has_arrival_tree) and arrive_at_tree(state):
        if state.algorithm == COMBINED and get_slot_header(state, state.size, state.sequence_number).signature == 0:
            combine_inputs(state, plan)
        store_release(get_sequence_address(state, state.size), state.sequence_number)
    # With an arrival tree, no peer waits on this word. Storing it last lets peers name a rank that stalls before this.
    store_release(get_sequence_address(state, state.rank), state.sequence_number)
    state.is_published = True
    state.awaited_rank = state.size if state.has_arrival_tree else 0
    publish_current_cpu(state)
    if state.algorithm == DIRECT:
        copy_own_chunk(state, plan)


@kernel
def merge_first_headers(state: SharedMemoryStruct) -> bool:
    """Return whether the ranks' signatures sum to zero, and set `state.step_count` to the largest of any rank."""
    if unlikely(state.has_arrival_tree):
        release_header = get_slot_header(state, state.size, state.sequence_number)
        state.step_count = max(state.step_count, release_header.step_count)
        return release_header.signature == 0
    signature_sum, step_count = np.uint64(state.signature), state.step_count
    for rank in range(state.size):
        if rank != state.rank:
            header = get_slot_header(state, rank, state.sequence_number)
            signature_sum += np.uint64(header.signature)
            step_count = max(step_count, header.step_count)
    state.step_count = step_count
    return bool(signature_sum == 0)


@kernel
def run_steps(state: SharedMemoryStruct, plan: PlanStruct, timeout_ns: Nanoseconds, step_limit: int) -> StatusCode:
    """Run steps until the call ends, its step index reaches `step_limit`, or a wait exceeds `timeout_ns`."""
    start_ns, status = Nanoseconds(0), BLOCKED
    while True:
        if not state.is_published:
            # Checked before each step, so that no call returns data that it read from a failed peer's shared array.
            if has_group_failed(state):
                return FAILED
            publish_step(state, plan)
        if not wait_for_peers(state, timeout_ns):
            return FAILED if has_group_failed(state) else status
        if state.step_index == 0 and unlikely(not merge_first_headers(state)):
            return MISMATCHED
        if not read_step(state, plan):
            return UNMAPPED
        state.step_index += 1
        state.is_published = False
        status = PROGRESSED
        is_last_step = likely(state.step_index == state.step_count)
        if is_last_step and (likely(state.step_count < MIN_STEP_COUNT) or not finish_or_restart_call(state, plan)):
            return DONE
        state.chunk_offset = (state.step_index >> state.has_two_steps_per_chunk) * state.chunk_bytes
        if state.step_index == step_limit:
            return PROGRESSED
        if state.step_index % STEPS_PER_CLOCK_READ == 0:
            start_ns = start_ns or read_clock()
            if read_clock() - start_ns > TIME_SLICE_NS:
                return PROGRESSED


@kernel
def progress_collective(state: SharedMemoryStruct, timeout_ns: Nanoseconds) -> StatusCode:
    """Continue the current call, waiting up to `timeout_ns` in each step. It needs the GIL, and may release it.

    Return BLOCKED, PROGRESSED, DONE, FAILED or RAISED.
    """
    plan = get_plan(state.plan)
    status, can_continue = BLOCKED, True
    # Reacquiring the GIL from a busy thread takes up to 5 ms, so a small call keeps the GIL while its waits are short.
    if state.is_small and state.step_index < SMALL_CALL_STEP_COUNT:
        spin_ns = min(state.process.spin_ns, timeout_ns)
        status = run_steps(state, plan, spin_ns, SMALL_CALL_STEP_COUNT)
        can_continue = status <= PROGRESSED and (timeout_ns > spin_ns or state.step_index >= SMALL_CALL_STEP_COUNT)
    elif state.is_published and timeout_ns == 0:
        can_continue = wait_for_peers(state, timeout_ns)
    if unlikely(can_continue):
        thread_state = PyEval_SaveThread()
        start_ns = get_uncounted_time(state.process, read_clock())
        status = max(status, run_steps(state, plan, timeout_ns, NO_STEP_LIMIT))
        add_time_since(state.process, start_ns, read_clock(), status != BLOCKED)
        PyEval_RestoreThread(thread_state)
    if unlikely(status == UNMAPPED):
        return RAISED if discard_result(grow_window(state)) == RAISED else PROGRESSED
    if unlikely(status == MISMATCHED):
        return RAISED if discard_result(report_mismatch(state)) == RAISED else FAILED
    return status
