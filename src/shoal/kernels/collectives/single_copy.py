"""The single-copy mode of the direct algorithm, in which peers read a rank's private input with `process_vm_readv`.

The default mode copies each chunk of the input twice: into a slot (a buffer in shared memory), and out of it. Which is
faster depends on the CPU, the kernel and the size, so a group periodically times the program's own calls in each mode.
Each rank selects the mode of its own input. Both modes give the same bytes. Nothing here needs the GIL.

A read may fail, for example in a sandbox. All ranks then repeat the call through the slots, and the group stops using
this mode. If `can_use_single_copy` is true, a call ends with an extra step, after which no peer reads the input.
"""

from typing import cast

from shoal.kernels.layout import (
    ALL_TO_ALL,
    COPY,
    DIRECT,
    IN_JOB_FILE,
    IN_PROCESS,
    IN_SLOT,
    NULL,
    SINGLE_COPY_SIZE_CLASS_COUNT,
    WORD_BYTES,
    Address,
    IoVector,
    PlanStruct,
    ProcessAddress,
    SharedMemoryStruct,
    SingleCopyTrial,
    StructArray,
)
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.copying import record_cost
from shoal.kernels.primitives.process_memory import transfer_iovecs
from shoal.kernels.primitives.rounding import divide_rounding_up
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words

MIN_STEP_COUNT = 3  # two chunks and the extra step. Blocks of one chunk never use the single-copy mode.
MIN_READ_BYTES = 256 << 10  # smaller chunks are read several at a time, since a system call takes over a microsecond
# Values of SingleCopyTrial.index_in_period. A trial times four calls in each mode, after four that warm the caches.
SLOT_TRIAL_START, SINGLE_COPY_TRIAL_START, TRIAL_END, TRIAL_PERIOD = 4, 8, 12, 256


@kernel
def can_use_single_copy(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Return whether each input byte has one reader, and several ranks read concurrently. All ranks agree."""
    has_one_reader = plan.has_per_rank_input or (state.size == 2 and plan.pattern == ALL_TO_ALL)
    is_concurrent = state.size > 1 and not state.is_one_way_pair
    return plan.operation == COPY and state.algorithm == DIRECT and has_one_reader and is_concurrent


@kernel
def find_trial(state: SharedMemoryStruct, plan: PlanStruct) -> SingleCopyTrial:
    """Return the timings of the calls that have the pattern of `plan`, and about `state.step_count` steps."""
    size_class = 0
    while size_class < SINGLE_COPY_SIZE_CLASS_COUNT - 1 and state.step_count >= MIN_STEP_COUNT + (1 << size_class):
        size_class += 1
    return state.single_copy_trials[2 * size_class + (plan.pattern == ALL_TO_ALL)]


@kernel
def start_timing(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Record the start of a call for which this rank needs at least MIN_STEP_COUNT steps."""
    state.single_copy_header.call_start_ns[state.call_index & 1] = read_clock()
    state.local_trial = find_trial(state, plan)


@kernel
def should_use_single_copy(state: SharedMemoryStruct) -> bool:
    """Return the mode of this rank's input, after `start_timing`."""
    if state.single_copy_header.failed_read_sequence_number:
        return False
    # A call counts for the size of its largest block on any rank. That is not known yet, so assume the previous size.
    trial = state.local_trial.group_trial or state.local_trial
    if SLOT_TRIAL_START <= trial.index_in_period < TRIAL_END:
        return trial.index_in_period >= SINGLE_COPY_TRIAL_START
    return trial.is_single_copy_faster


@kernel
def record_call_cost(state: SharedMemoryStruct, trial: SingleCopyTrial) -> None:
    total_bytes = 0
    for rank in range(state.size):
        total_bytes += state.blocks[rank].send_bytes + state.blocks[rank].recv_bytes
    if total_bytes and state.input_location != IN_JOB_FILE:
        is_single_copy = trial.index_in_period >= SINGLE_COPY_TRIAL_START
        cost_address = get_address(trial.single_copy_cost) if is_single_copy else get_address(trial.slot_cost)
        record_cost(cost_address, state.single_copy_header.call_start_ns[state.call_index & 1], total_bytes)


@kernel
def advance_trial(state: SharedMemoryStruct, plan: PlanStruct) -> None:
    """Count the call that has just ended. Its step count is now equal on all ranks, so all advance the same trial."""
    trial = find_trial(state, plan)
    if state.local_trial:
        state.local_trial.group_trial = trial
        state.local_trial = NULL
    if SLOT_TRIAL_START <= trial.index_in_period < TRIAL_END:
        record_call_cost(state, trial)
    trial.index_in_period = (trial.index_in_period + 1) % TRIAL_PERIOD
    if trial.index_in_period == TRIAL_END:
        trial.is_single_copy_faster = 0 < 16 * trial.single_copy_cost < 15 * trial.slot_cost  # 1/16 is for noise
        trial.single_copy_cost = trial.slot_cost = 0


@kernel
def finish_or_restart_call(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """End a call of at least MIN_STEP_COUNT steps. If a read has failed, restart the call instead and return True."""
    if not can_use_single_copy(state, plan):
        return False
    # Every read preceded its rank's publication of the last step, so all ranks see the same failures of this call.
    steps_since_failure = state.sequence_number - state.single_copy_header.failed_read_sequence_number
    if steps_since_failure >= state.step_count:
        advance_trial(state, plan)
        return False
    state.step_index = 0
    if state.input_location == IN_PROCESS:
        state.input_location = IN_SLOT
    return True


@kernel
def write_process_address(state: SharedMemoryStruct, target: ProcessAddress, address: Address) -> None:
    target.pid, target.address = state.process.pid, address
    target.token, target.token_address = state.process.token, get_address(state.process.token)


@kernel
def read_chunk_from_process(state: SharedMemoryStruct, writer: int, source: ProcessAddress) -> Address:
    """Read the current chunk of `writer` from `source` into the output, and return its address there."""
    block = state.blocks[writer]
    target = block.recv_address + state.chunk_offset
    read_bytes = divide_rounding_up(MIN_READ_BYTES, state.chunk_bytes) * state.chunk_bytes
    if state.chunk_offset % read_bytes:  # an earlier step has read this chunk
        return target
    read_bytes = min(read_bytes, block.recv_bytes - state.chunk_offset)
    token = allocate_stack_words()
    local_iovecs = cast(StructArray[IoVector], allocate_stack_words())
    remote_iovecs = cast(StructArray[IoVector], allocate_stack_words())
    local_iovecs[0].address, remote_iovecs[0].address = cast(Address, token), source.token_address
    local_iovecs[0].size_bytes = remote_iovecs[0].size_bytes = WORD_BYTES
    local_iovecs[1].address, remote_iovecs[1].address = target, source.address
    local_iovecs[1].size_bytes = remote_iovecs[1].size_bytes = read_bytes
    is_write, iovec_count = False, 2
    copied_bytes = transfer_iovecs(is_write, source.pid, local_iovecs[0], iovec_count, remote_iovecs[0], iovec_count)
    if copied_bytes != WORD_BYTES + read_bytes or token[0] != source.token:
        state.single_copy_header.failed_read_sequence_number = state.sequence_number
    return target
