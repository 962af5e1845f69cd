"""The copy loops. A trial times each loop for a CopyClass (copies of similar size and alignment), and selects one."""

import mmap

import numpy as np
import pytest

from shoal.kernels import layout, native
from shoal.kernels.layout import COPY_LOOP_COUNT, PAGE_BYTES, STREAMING_LOOP, WITHIN_PROCESS
from shoal.kernels.toolchain import cache
from tests.support.copy_tables import force_copy_loop, get_process_table, get_slot_tables, reset_table

RUN_LENGTH = 4  # copies with each loop in a trial
TRIAL_WARMUP_BYTES = 512 << 10  # copied to a peer before a trial
COPY_SIZES_BYTES = [*range(200), 4095, 4096, 4097, 5119, 5121, 65_599, 256 << 10, (256 << 10) + 1, 600_011]
OFFSET_PAIRS = [(0, 0), (16, 0), (0, 16), (1, 63), (63, 2), (48, 4080), (2064, 4)]


def allocate_pages(size_bytes):
    """Return a page-aligned array whose pages have not been touched."""
    memory = mmap.mmap(-1, size_bytes)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def copy_array(target, source):
    native.get_function("copy")(target.ctypes.data, source.ctypes.data, source.nbytes)


def find_most_used_class(table):
    return max(table, key=lambda copy_class: copy_class.copy_index)


@pytest.mark.parametrize("loop", range(COPY_LOOP_COUNT))
def test_each_loop_copies_exactly_its_bytes_at_any_size_and_offset(loop):
    source, target = allocate_pages(1 << 20), allocate_pages(1 << 20)
    source[:] = np.random.default_rng(loop).integers(1, 256, len(source))
    with force_copy_loop(loop):
        for target_offset, source_offset in OFFSET_PAIRS:
            for size_bytes in COPY_SIZES_BYTES:
                start, expected = PAGE_BYTES + target_offset, source[source_offset : source_offset + size_bytes]
                guarded_target = target[: start + size_bytes + PAGE_BYTES]
                copy_array(target[start:], expected)
                assert np.array_equal(target[start : start + size_bytes], expected)
                assert np.count_nonzero(guarded_target) == size_bytes
                guarded_target.fill(0)


@pytest.mark.parametrize("fast_loop", range(STREAMING_LOOP))
def test_a_trial_selects_the_one_loop_that_is_not_slowed_by_page_faults(fast_loop):
    size_bytes = 128 << 10
    source, resident_target = allocate_pages(size_bytes), allocate_pages(size_bytes)
    source.fill(1)
    resident_target.fill(0)
    reset_table(table := get_process_table(WITHIN_PROCESS))
    for loop in range(COPY_LOOP_COUNT):
        for _ in range(RUN_LENGTH):
            copy_array(resident_target if loop == fast_loop else allocate_pages(size_bytes), source)
    assert find_most_used_class(table).selected_loop == fast_loop


def test_a_later_trial_replaces_the_costs_of_the_previous_one():
    source, target = allocate_pages(PAGE_BYTES), allocate_pages(PAGE_BYTES)
    reset_table(table := get_process_table(WITHIN_PROCESS))
    copy_array(target, source)
    copy_class = find_most_used_class(table)
    copy_class.copy_index, copy_class.trial_end_ns, copy_class.write_costs[:] = 1024, 0, [1] * COPY_LOOP_COUNT
    for _ in range(COPY_LOOP_COUNT * RUN_LENGTH):
        copy_array(target, source)
    assert min(copy_class.write_costs[:STREAMING_LOOP]) > 1
    assert copy_class.write_costs[STREAMING_LOOP] == 0  # a target that fits in the cache is never streamed


@pytest.mark.parametrize("rank_count", [2, 3])
def test_a_reader_records_each_loops_read_cost_and_the_lowest_total_is_selected(run_on_group, rank_count):
    def run_rank(group):
        reset_table(table := get_slot_tables(group)[rank_count == 2])  # a one-way pair of ranks uses the second table
        buffer = allocate_pages(16 << 10)
        for _ in range(TRIAL_WARMUP_BYTES // buffer.nbytes + COPY_LOOP_COUNT * RUN_LENGTH):
            group.broadcast(buffer, root=0)
        group.barrier()
        copy_class = find_most_used_class(table)
        read_costs = copy_class.read_costs[:]
        copy_class.write_costs[:], copy_class.read_costs[:] = [20, 30, 30, 10], [50, 20, 50, 50]
        group.broadcast(buffer, root=0)
        return read_costs, copy_class.selected_loop

    read_costs, selected_loop = run_on_group(rank_count, run_rank)[0]
    assert all(read_costs)
    assert selected_loop == layout.PREFETCHING_LOOP  # the second loop, whose total cost is 30 + 20


def test_the_kernels_do_not_call_the_copy_functions_of_libc():
    native.load_entry_points()
    code = cache.load_or_compile("entries", native._compile_kernels, timeout_seconds=0)
    assert b"clock_gettime\0" in code  # shows that the names of imported symbols can be found this way
    assert b"memcpy\0" not in code
    assert b"memmove\0" not in code


def test_joined_buffers_keep_their_memory_order():
    join_buffers, matrix = native.get_function("join_buffers"), np.arange(60_000).reshape(200, 300)
    assert join_buffers(b"a", bytearray(), matrix.T, matrix[0]) == b"a" + matrix.tobytes() + matrix[0].tobytes()
    with pytest.raises(ValueError, match="contiguous"):
        join_buffers(b"a", matrix[:, ::2])
