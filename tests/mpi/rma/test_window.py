"""Synchronization, progress and failures of windows. A `run_on_*` fixture returns `run_rank(MPI)` of three ranks."""

import mmap
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from shoal.core.polling import poll_until
from shoal.mpi.native.window_layout import LockWords
from tests.support.assertions import LONG_TIMEOUT_SECONDS, MAX_DETECTION_SECONDS, set_attribute

SHOAL_RUN = sys.executable, "-m", "shoal", "run"


def test_ranks_share_a_windows_memory_and_an_exclusive_lock_serializes_updates(run_on_each_mpi):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD.Split_type(MPI.COMM_TYPE_SHARED)
        window = MPI.Win.Allocate_shared(32 if comm.rank == 0 else 0, 8, comm=comm)
        memory, disp_unit = window.Shared_query(0)
        table = np.ndarray(4, int, memory)
        table[3] = 0
        window.Fence()
        window.Put(np.array([comm.rank + 10]), 0, comm.rank)
        window.Fence()
        for _ in range(5):
            window.Lock(0)
            previous_value = table[3]
            time.sleep(0.002)  # without mutual exclusion, another rank's update would be lost here
            table[3] = previous_value + 1
            window.Unlock(0)
        comm.Barrier()
        result = disp_unit, table.tolist()
        window.Free()
        return result

    assert run_on_each_mpi(run_rank) == [(8, [10, 11, 12, 15])] * 3


@pytest.mark.parametrize("is_allocated", [True, False])
def test_concurrent_atomic_accesses_and_exclusive_epochs_lose_no_update(run_on_each_path, is_allocated):
    def run_rank(MPI):
        comm, one = MPI.COMM_WORLD, np.ones(1, int)
        window = MPI.Win.Allocate(32, 8, comm=comm) if is_allocated else MPI.Win.Create(bytearray(32), 8, comm=comm)
        pair_type, value = MPI.LONG.Create_vector(2, 1, 2), np.zeros(1, int)

        def increment_counter(_):
            previous_count = np.zeros(1, int)
            window.Fetch_and_op(one, previous_count, 0)
            window.Accumulate(np.ones(2, int), 0, (1, 1, pair_type))
            window.Flush(0)
            return int(previous_count[0])

        window.Lock_all()
        with ThreadPoolExecutor(2) as executor:
            previous_counts = list(executor.map(increment_counter, range(50)))
        window.Unlock_all()
        for _ in range(10):
            window.Lock(0)
            window.Rget(value, 0, 2).Wait()
            time.sleep(0.0005)  # without mutual exclusion, another rank's update would be lost here
            window.Put(value + 1, 0, 2)
            window.Unlock(0)
        comm.Barrier()
        totals = np.frombuffer(window, int).tolist()
        window.Free()
        return totals, previous_counts

    totals, previous_counts = zip(*run_on_each_path(run_rank), strict=True)
    assert totals[0] == [150, 150, 30, 150]  # `Fetch_and_op` updates index 0, `Accumulate` 1 and 3, and `Put` 2
    assert sorted(np.ravel(previous_counts)) == list(range(150))


def test_a_passive_target_serves_accesses_while_it_computes(run_on_each_path):
    def run_rank(MPI):
        comm, memory, received = MPI.COMM_WORLD, np.zeros(100_000), np.zeros(99_998)
        memory[2:] = comm.rank + 1
        window = MPI.Win.Create(memory, 8, comm=comm)
        deadline = time.monotonic() + LONG_TIMEOUT_SECONDS
        while comm.rank == 0 and not memory[:2].all():
            assert time.monotonic() < deadline
        if comm.rank:
            window.Lock(0)
            window.Rget(received, 0, 2).Wait()
            window.Put(np.ones(1), 0, comm.rank - 1)
            window.Unlock(0)
        window.Free()
        return set(received.tolist())

    assert run_on_each_path(run_rank) == [{0}, {1}, {1}]


def test_an_epoch_does_not_retain_the_requests_that_the_program_has_waited_for(run_in_sandbox):
    def run_rank(MPI):
        window = MPI.Win.Create(bytearray(8), comm=MPI.COMM_WORLD)
        window.Lock_all()
        tracemalloc.start()
        for _ in range(500):
            window.Rget(bytearray(8), 0).Wait()
        retained_bytes, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        window.Unlock_all()
        window.Free()
        return retained_bytes

    assert max(run_in_sandbox(run_rank)) < 100_000


@pytest.mark.parametrize("polling_lock_name", ["LOCK_EXCLUSIVE", "LOCK_SHARED"])
def test_ranks_that_repeatedly_acquire_a_lock_do_not_starve_a_writer(run_on_shoal, polling_lock_name):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD
        window = MPI.Win.Allocate(1, comm=comm)
        if comm.rank == 2:
            for reader_rank in range(2):
                comm.recv(source=reader_rank)
            window.Lock(0)
            window.Put(b"1", 0)
            window.Unlock(0)
        else:
            flag = bytearray(1)
            for epoch_index in range(2000):
                window.Lock(0, getattr(MPI, polling_lock_name))
                if epoch_index == 0:
                    comm.send(None, 2)
                window.Get(flag, 0)
                time.sleep(0.002)  # so that the lock is almost always held
                window.Unlock(0)
                if flag[0]:
                    break
            assert flag[0], "the writer never acquired the lock"
        window.Free()

    run_on_shoal(run_rank)


def test_a_waiting_writer_does_not_block_a_reader_that_the_holder_waits_for(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD
        window = MPI.Win.Allocate(1, comm=comm)
        if comm.rank == 0:
            window.Lock(0, MPI.LOCK_SHARED)
        comm.Barrier()
        if comm.rank == 0:
            comm.recv(source=2)
        elif comm.rank == 1:
            window.Lock(0, MPI.LOCK_EXCLUSIVE)
        else:
            lock = LockWords.from_address(window._window.targets[0].epoch_lock)
            assert poll_until(lambda: lock.reserved_for, timeout_seconds=MAX_DETECTION_SECONDS)  # the writer waits
            window.Lock(0, MPI.LOCK_SHARED)
            comm.send(None, 0)
        window.Unlock(0)
        window.Free()

    run_on_shoal(run_rank)


@pytest.mark.parametrize("lock_name", ["LOCK_EXCLUSIVE", "LOCK_SHARED"])
def test_a_lock_timeout_error_names_the_holder(run_on_each_path, lock_name):
    def run_rank(MPI):
        comm, faulty_ranks = MPI.COMM_WORLD, None
        window = MPI.Win.Create(bytearray(8), comm=comm)
        if comm.rank == 1:
            window.Lock(0, getattr(MPI, lock_name))
        comm.Barrier()
        if comm.rank == 2:
            set_attribute(window._window.comm, "timeout", 0.5)
            with pytest.raises(MPI.Exception, match=r"held up Win\.Lock\(0\)") as exception_info:
                window.Lock(0)
            faulty_ranks = exception_info.value.ranks
        poll_until(comm.Ibarrier().Test)  # a blocking barrier on rank 1 would be reported as a deadlock
        with pytest.raises(MPI.Exception):
            window.Free()
        return faulty_ranks

    assert run_on_each_path(run_rank) == [None, None, (1,)]


def test_an_exposure_epoch_ends_only_when_every_origin_has_completed(run_on_each_path):
    def run_rank(MPI):
        comm, memory = MPI.COMM_WORLD, np.zeros(3, int)
        window = MPI.Win.Create(memory, 8, comm=comm)
        if comm.rank == 0:
            time.sleep(0.05)
            memory[:] = -1  # an origin that did not wait for `Post` would lose its value
            window.Post(comm.group.Excl([0]))
            comm.recv(source=1)
            assert not window.Test()
            comm.send(None, 2)
            window.Wait()
        else:
            window.Start(comm.group.Incl([0]))
            if comm.rank == 2:
                comm.recv(source=0)
            window.Put(np.array([comm.rank]), 0, comm.rank)
            window.Complete()
            if comm.rank == 1:
                comm.send(None, 0)
        values = memory.tolist()
        window.Free()
        return values

    assert run_on_each_path(run_rank)[0] == [-1, 1, 2]


def test_free_releases_the_programs_buffer(run_on_each_path):
    def run_rank(MPI):
        with mmap.mmap(-1, 8) as memory:  # closing raises BufferError if the buffer is still exported
            window = MPI.Win.Create(memory, comm=MPI.COMM_WORLD)
            window.Fence()
            stale_handle = MPI.Win(window)
            for _ in range(2):  # the second access runs in compiled code
                stale_handle.Put(b"data", MPI.COMM_WORLD.rank)
            window.Free()
        with pytest.raises(MPI.Exception):
            stale_handle.Put(b"data", MPI.COMM_WORLD.rank)

    run_on_each_path(run_rank)


def test_an_allocation_failure_raises_err_no_mem_on_every_rank(run_on_shoal):
    def run_rank(MPI):
        with pytest.raises(MPI.Exception) as exception_info:
            MPI.Win.Allocate(1 << 50 if MPI.COMM_WORLD.rank == 1 else 8, comm=MPI.COMM_WORLD)
        return exception_info.value.error_class == MPI.ERR_NO_MEM, MPI.COMM_WORLD.allreduce(1)

    assert run_on_shoal(run_rank) == [(True, 3)] * 3


@pytest.mark.parametrize("shared_memory", ["1", "0"])
def test_a_killed_lock_holder_or_target_raises_rank_died_with_its_rank(run_script, shared_memory):
    source = """
        import os, signal
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        locked_window, target_window = (MPI.Win.Create(bytearray(8), comm=comm) for _ in range(2))
        if comm.rank == 1:
            locked_window.Lock(0)
            comm.send(None, 0)
            comm.recv(source=0)
            os.kill(os.getpid(), signal.SIGKILL)
        comm.recv(source=1)
        comm.send(None, 1)
        put_to_rank_1 = lambda: (target_window.Lock(1), target_window.Put(b"x", 1), target_window.Flush(1))
        for call in (lambda: locked_window.Lock(0), put_to_rank_1):
            try:
                call()
            except MPI.Exception as error:
                print(type(error).__name__, error.ranks)
    """
    result = run_script(source, *SHOAL_RUN, "-n", 2, SHOAL_SHARED_MEMORY=shared_memory)
    assert result.stdout == "RankDied (1,)\n" * 2, result.stderr


@pytest.mark.parametrize(("shared_memory", "last_call"), [("1", "pass"), ("0", "MPI.Finalize()")])
def test_a_target_that_exits_without_calling_free_stays_accessible(run_script, shared_memory, last_call):
    source = f"""
        import time
        from mpi4py import MPI

        window, received = MPI.Win.Create(bytearray(b"data"), comm=MPI.COMM_WORLD), bytearray(4)
        if window.group_rank == 1:
            time.sleep(0.5)  # time for rank 0 to exit, which it must not do before this access
            window.Lock(0)
            window.Get(received, 0)
            window.Unlock(0)
            print(received.decode())
        {last_call}
    """
    result = run_script(source, *SHOAL_RUN, "-n", 2, SHOAL_SHARED_MEMORY=shared_memory)
    assert (result.returncode, result.stdout, result.stderr) == (0, "data\n", "")


def test_the_counter_and_mutex_of_mpi4py_work_between_hosts(run_on_two_hosts):
    def run_rank(MPI):
        from mpi4py.util.sync import Counter, Mutex

        counter, mutex, pairs = Counter(comm=MPI.COMM_WORLD), Mutex(comm=MPI.COMM_WORLD), []
        for _ in range(3):
            with mutex:
                pairs.append((next(counter), next(counter)))
        mutex.free()
        counter.free()
        return pairs

    all_pairs = [pair for pairs in run_on_two_hosts(run_rank) for pair in pairs]
    assert sorted(all_pairs) == [(value, value + 1) for value in range(0, 18, 2)]
