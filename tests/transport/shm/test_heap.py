import os
import random
import signal
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from shoal.kernels import native
from shoal.transport.shm.heap import MIN_ARENA_BYTES, Heap
from shoal.transport.shm.job_header import JobHeader, create_job_file
from shoal.transport.system.cgroups import MemoryLimits
from tests.support.assertions import MAX_DETECTION_SECONDS

MB = 1 << 20


def measure_shared_megabytes():
    """Return the size in MB of the allocated pages of shoal's memfd, which all ranks share."""
    block_count = 0
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if "memfd:shoal" in str(link.readlink()):
                block_count += link.stat().st_blocks
    return block_count * 512 // MB


def test_a_shared_array_is_freed_with_its_last_view(run_on_group):
    def run_rank(group):
        def measure_after_barrier():
            group.barrier()
            used_megabytes = measure_shared_megabytes()
            group.barrier()
            return used_megabytes

        initial_megabytes = measure_after_barrier()
        array = group.empty(40 * MB, np.uint8)
        array[:] = 1
        view = group.all_reduce(group.all_reduce(array))[-5:]
        del array
        assert measure_after_barrier() - initial_megabytes > 70
        assert view.tolist() == [4] * 5
        del view
        assert measure_after_barrier() - initial_megabytes < 10

    run_on_group(2, run_rank)


def test_live_shared_arrays_never_overlap_and_freed_space_is_reused(run_on_group):
    def run_rank(group):
        rng, live_arrays, addresses = random.Random(group.rank), {}, set()
        for iteration in range(400):
            array = live_arrays[rng.randrange(12)] = group.empty(rng.randrange(1, 100_000), np.int32)
            array[:] = iteration
            addresses.add(array.ctypes.data)
            assert all(other.min() == other.max() for other in live_arrays.values())
            assert len({int(other[0]) for other in live_arrays.values()}) == len(live_arrays)
        assert len(addresses) < 400  # some address was reused

    run_on_group(2, run_rank)


def test_peers_can_read_arrays_allocated_after_their_first_mapping(run_on_group):
    def run_rank(group):
        arrays = []
        for iteration in range(3):
            arrays.append(group.empty(70 * MB, np.uint8))
            array = arrays[-1][-100_000:]
            array[:] = iteration
            assert (group.all_reduce(array) == 2 * iteration).all()

    run_on_group(2, run_rank)


def test_grow_window_stores_the_address_before_a_fence_and_the_size_after_it(monkeypatch):
    process, fields_at_fence = SimpleNamespace(window=0, window_bytes=0), []
    with closing(create_job_file(1)) as file:
        heap = Heap(JobHeader(file, 0), process)
        functions = {"full_fence": lambda: fields_at_fence.append((process.window, process.window_bytes))}
        monkeypatch.setattr(native, "get_function", functions.get)
        heap.grow_window()
    assert process.window and process.window_bytes
    assert fields_at_fence == [(process.window, 0)]


def test_a_shared_array_outlives_its_group_and_a_forked_child(run_on_group):
    def run_rank(group):
        array = group.empty((100, 100))
        array[:] = 7
        group.close()
        if not (child_pid := os.fork()):
            del array
            os._exit(0)
        os.waitpid(child_pid, 0)
        assert (array == 7).all()

    run_on_group(2, run_rank, new_group=True)


@pytest.mark.parametrize("size", [1, 2])
def test_empty_accepts_the_same_shapes_as_numpy(run_on_group, size):
    def run_rank(group):
        for shape in (), 0, 5, (0, 3), [300, 40], np.int64(3000), (1,) * 40 + (3000,):
            array = group.empty(shape, "f4")
            assert (array.shape, array.dtype, array.flags.carray) == (np.empty(shape).shape, np.float32, True)
        with pytest.raises(ValueError, match="negative"):
            group.empty((-1, -1))
        with pytest.raises(MemoryError):
            group.empty(1 << 55)

    run_on_group(size, run_rank)


def test_ranks_that_together_exceed_a_containers_limit_get_an_error_and_keep_no_memory(run_on_group):
    def run_rank(group):
        def check_capacity(_, size_bytes):
            if (measure_shared_megabytes() - initial_megabytes) * MB + size_bytes > 100 * MB:
                raise OSError("over the limit")

        def try_allocate_array():
            with suppress(MemoryError):
                return group.empty(80 * MB, np.uint8)

        initial_megabytes = measure_shared_megabytes()
        group.barrier()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MemoryLimits, "check_capacity", check_capacity)
            array = try_allocate_array()
        group.barrier()
        growth_megabytes = measure_shared_megabytes() - initial_megabytes
        group.barrier()
        return array is not None, growth_megabytes

    (has_array_0, growth_megabytes), (has_array_1, _) = run_on_group(2, run_rank)
    assert has_array_0 + has_array_1 <= 1
    assert abs(growth_megabytes - 80 * (has_array_0 + has_array_1)) < 10


def test_a_shared_array_that_the_parent_frees_stays_valid_until_its_forked_child_exits(run_on_group):
    def run_rank(group):
        array = group.empty(40 * MB, np.uint8)
        array[:] = 7
        read_descriptor, write_descriptor = os.pipe()
        if not (child_pid := os.fork()):
            os.read(read_descriptor, 1)
            os._exit(0 if (array == 7).all() else 1)
        initial_megabytes = measure_shared_megabytes()
        del array
        group.empty(40 * MB, np.uint8)[:] = 0
        os.write(write_descriptor, b"x")
        assert os.waitpid(child_pid, 0) == (child_pid, 0)
        group.empty(10_000)  # an allocation runs the deferred frees
        for descriptor in read_descriptor, write_descriptor:
            os.close(descriptor)
        return initial_megabytes - measure_shared_megabytes()

    assert run_on_group(1, run_rank)[0] >= 39


@pytest.mark.parametrize("interrupted_call", ["allocate_array", "grow_window"])
def test_a_signal_handler_can_use_the_heap_while_its_thread_is_using_it(run_job, interrupted_call):
    def run_rank(_):
        def use_heap(*_):
            arrays.append(heap.allocate_array(MB))
            heap.grow_window()

        def map_range_after_signal(*arguments, **keywords):
            patch.undo()
            signal.raise_signal(signal.SIGUSR1)
            return file.map_range(*arguments, **keywords)

        arrays, process, file = [], SimpleNamespace(window=0, window_bytes=0), create_job_file(1)
        heap, patch = Heap(JobHeader(file, 0), process), pytest.MonkeyPatch()
        signal.signal(signal.SIGUSR1, use_heap)
        signal.alarm(MAX_DETECTION_SECONDS)  # kills this process if it deadlocks
        patch.setattr(file, "map_range", map_range_after_signal)
        if interrupted_call == "grow_window":
            heap.grow_window()
            assert process.window_bytes > MIN_ARENA_BYTES
        arrays.append(heap.allocate_array(MB))
        signal.alarm(0)
        return len(arrays), np.shares_memory(*arrays)

    assert run_job(1, run_rank) == [(2, False)]
