"""Large calls in which peers read a rank's private input with `process_vm_readv`, instead of through its slot."""

import os
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal.kernels import layout
from shoal.kernels.collectives.single_copy import SINGLE_COPY_TRIAL_START, SLOT_TRIAL_START, TRIAL_END, TRIAL_PERIOD
from tests.support.assertions import assert_faulty_ranks, catch_exception, set_attribute

BLOCK_LENGTH = 70_001  # int64 elements: over two chunks and two reads, at every group size
UNUSED_PID = 1 << 23  # above Linux's limit
PTRACE_SCOPE_PATH = Path("/proc/sys/kernel/yama/ptrace_scope")
TRIAL_INDICES = list(range(SINGLE_COPY_TRIAL_START, TRIAL_END))


def make_block(call_index, writer, reader, length=BLOCK_LENGTH):
    return np.arange(length) + (call_index << 48) + (writer << 40) + (reader << 32)


def check_all_to_all(group, call_index, get_length=lambda writer, reader: BLOCK_LENGTH):
    rank, ranks = group.rank, range(group.size)
    blocks = [make_block(call_index, rank, reader, get_length(rank, reader)) for reader in ranks]
    expected = [make_block(call_index, writer, rank, get_length(writer, rank)) for writer in ranks]
    x = np.concatenate(blocks)
    result = group.all_to_all(x, counts=list(map(len, blocks)), out_counts=list(map(len, expected)))
    x.fill(-1)  # a peer that still read `x` would get these values
    assert np.array_equal(result, np.concatenate(expected))


def check_uneven_all_to_all(group, call_index):
    check_all_to_all(group, call_index, lambda writer, reader: (BLOCK_LENGTH, 0, 5)[(reader - writer - 1) % 3])


def check_overlapping_all_to_all(group, call_index):
    x = np.concatenate([make_block(call_index, group.rank, reader) for reader in range(group.size)])
    group.all_to_all(x, out=x)
    assert np.array_equal(x, np.concatenate([make_block(call_index, peer, group.rank) for peer in range(group.size)]))


def check_scatter(group, call_index):
    x = np.concatenate([make_block(call_index, group.rank, reader) for reader in range(group.size)])
    assert np.array_equal(group.scatter(x, root=0), make_block(call_index, 0, group.rank))


def check_all_gather(group, call_index):
    expected = np.concatenate([make_block(call_index, writer, 0) for writer in range(group.size)])
    assert np.array_equal(group.all_gather(make_block(call_index, group.rank, 0)), expected)


def list_single_copy_calls(group, check_call, call_indices):
    """Make a call for each of `call_indices`. Return those for which peers read this rank's input in its process."""
    single_copy_indices = []
    for call_index in call_indices:
        check_call(group, call_index)
        if group._comm.local_backend.input_location == layout.IN_PROCESS:
            single_copy_indices.append(call_index)
    return single_copy_indices


def start_single_copy_trial(group):
    for trial in group._comm.local_backend._single_copy_trials:
        trial.index_in_period = SINGLE_COPY_TRIAL_START


needs_process_access = pytest.mark.skipif(
    PTRACE_SCOPE_PATH.exists() and int(PTRACE_SCOPE_PATH.read_text()) > (2 if os.geteuid() == 0 else 0),
    reason="kernel.yama.ptrace_scope forbids process_vm_readv",
)


@needs_process_access
@pytest.mark.parametrize(
    ("size", "check_call"),
    [
        (2, check_all_gather),
        (2, check_overlapping_all_to_all),
        (3, check_uneven_all_to_all),
        (3, check_scatter),
        (layout.MAX_FLAT_GROUP_SIZE + 1, check_all_to_all),
    ],
)
def test_a_trial_runs_calls_in_both_modes_with_the_same_result(run_job, size, check_call):
    def run_rank(context):
        return list_single_copy_calls(context.init(), check_call, range(TRIAL_END))

    assert run_job(size, run_rank)[0] == TRIAL_INDICES


@needs_process_access
def test_a_rank_with_smaller_blocks_follows_the_trial_of_the_largest_block(run_job):
    def check_call(group, call_index):
        check_all_to_all(group, call_index, lambda *ranks: BLOCK_LENGTH * (1 if 2 in ranks else 4))

    def run_rank(context):
        return list_single_copy_calls(context.init(), check_call, range(TRIAL_END))

    assert run_job(3, run_rank) == [TRIAL_INDICES] * 3


@needs_process_access
@pytest.mark.parametrize("faster_mode", ["slot", "single_copy"])
def test_the_faster_mode_is_used_until_the_next_trial(run_job, faster_mode):
    def run_rank(context):
        world = context.init()
        list_single_copy_calls(world, check_all_to_all, range(SLOT_TRIAL_START))
        [trial] = (trial for trial in world._comm.local_backend._single_copy_trials if trial.index_in_period)
        set_attribute(trial, f"{faster_mode}_cost", 1)
        indices = list_single_copy_calls(world, check_all_to_all, range(SLOT_TRIAL_START, TRIAL_END + 1))
        trial.index_in_period = TRIAL_PERIOD - 1
        return indices, list_single_copy_calls(world, check_all_to_all, range(SLOT_TRIAL_START + 2))

    selected = ([*TRIAL_INDICES, TRIAL_END], list(range(SLOT_TRIAL_START + 1)))
    assert run_job(2, run_rank) == [selected if faster_mode == "single_copy" else (TRIAL_INDICES, [])] * 2


@pytest.mark.parametrize("size", [2, layout.MAX_FLAT_GROUP_SIZE + 1])
@pytest.mark.parametrize("is_pid_in_use", [False, True])
def test_a_call_is_repeated_through_the_slots_if_a_pid_is_not_that_of_the_writer(run_job, size, is_pid_in_use):
    def run_rank(context):
        world, other_pid = context.init(), UNUSED_PID
        if is_pid_in_use:  # as in another PID namespace. The ranks are forks, so their addresses are similar.
            other_pid = world.broadcast_object(os.getpid(), root=0)
        if context.rank == 1:
            set_attribute(world._comm.process, "pid", other_pid)
        start_single_copy_trial(world)
        indices = list_single_copy_calls(world, check_overlapping_all_to_all, range(2))
        header = layout.SingleCopyHeader.from_address(world._comm.local_backend.single_copy_header)
        return indices, header.failed_read_sequence_number != 0

    assert run_job(size, run_rank) == [([], True)] * size


def test_a_writer_that_dies_before_its_input_is_read_is_named(run_job):
    def run_rank(context):
        world, x = context.init(), np.zeros(2 * BLOCK_LENGTH)
        world.barrier()
        start_single_copy_trial(world)
        if context.rank:
            context.call_when_blocked(context.kill_process)
        else:
            context.wait_for_exit()
        return catch_exception(world.all_to_all, x)

    assert_faulty_ranks(run_job(2, run_rank)[:1], shoal.RankDied, 1)
