"""Point-to-point messages across hosts. The tuple that starts a job has the host index of each rank."""

import ctypes
import itertools
import os
import resource
import signal
import time

import numpy as np
import pytest

import shoal
from shoal.backends.hosts import network
from shoal.backends.hosts.message_transfers import CHUNK_BYTES
from shoal.core.failure import make_interruption_failure
from shoal.core.polling import poll_until
from shoal.transport.net.interface import TransferError
from tests.support.assertions import assert_faulty_ranks, catch_exception, set_attribute
from tests.support.cluster_pool import EXITED
from tests.support.reference_counts import assert_no_leaks


def transfer_message(world, array):
    return world.recv(array, 0) if world.rank else world.send(array, 1)


def transfer_until_failure(world, array, faulty_rank):
    """Transfer `array`. A healthy sender then waits in a barrier, since its send may complete before the failure."""
    transfer_message(world, array)
    if world.rank == 0 and faulty_rank == 1:
        world.barrier()


def call_during_message(world, action):
    """Have `action` run inside the transport, once this rank has started a few chunks of a large message."""
    transport, chunk_indices = world._comm.owner.network.transport, itertools.count()
    method_name = "receive" if world.rank else "send"
    start_transfer = getattr(transport, method_name)

    def start_transfer_with_hook(peer, tag, address, size_bytes):
        if size_bytes == CHUNK_BYTES and next(chunk_indices) == 8:
            action()
        return start_transfer(peer, tag, address, size_bytes)

    set_attribute(transport, method_name, start_transfer_with_hook)


def test_messages_of_any_size_and_layout_arrive_in_each_senders_order(start_job_on_each_link):
    def receive_from_any_rank(world):
        if world.rank:
            for index in range(400):
                world.send(np.array([world.rank, index]), 0)
            return
        indices_by_source = {1: [], 2: [], 3: []}
        for _ in range(3 * 400):
            source = world.recv(received := np.empty(2, int))
            assert received[0] == source
            indices_by_source[source].append(received[1])
        assert all(indices == list(range(400)) for indices in indices_by_source.values())

    def exchange_large_messages_during_a_collective(world):
        peer, lengths = (world.rank + 2) % 4, (600_001, 40_000, 3 * CHUNK_BYTES // 8, 140_000)
        strides = list(itertools.product((1, 2), repeat=2))  # each end is contiguous or strided
        send_arrays = [
            (np.arange(length * step) // step + world.rank)[::step]
            for length, (step, _) in zip(lengths, strides, strict=True)
        ]
        received = [np.empty(length * step, int)[::step] for length, (_, step) in zip(lengths, strides, strict=True)]
        futures = [world.isend(array, peer, tag) for tag, array in enumerate(send_arrays)]
        futures += [world.irecv(received[tag], peer, tag) for tag in (2, 0, 3, 1)]
        assert world.all_reduce(np.ones(400_000)).min() == 4
        assert [future.result() for future in futures] == [None] * 4 + [peer] * 4
        assert all(np.array_equal(array, np.arange(len(array)) + peer) for array in received)

    def exceed_flow_control_window_before_a_barrier(world):
        tags = range(1500)
        for tag in tags if world.rank == 2 else ():
            world.send(np.array([tag]), 1, tag)
        world.barrier()
        for tag in reversed(tags) if world.rank == 1 else ():
            world.recv(received := np.empty(1, int), 2, tag)
            assert received[0] == tag

    pool = start_job_on_each_link((0, 0, 1, 1))
    pool.run(receive_from_any_rank)
    pool.run(exchange_large_messages_during_a_collective)
    pool.run(exceed_flow_control_window_before_a_barrier)


def test_a_large_message_takes_under_16_mb_of_extra_memory(start_killable_job):
    def measure_growth_bytes(world):
        array = np.full(12_000_000, world.rank + 1.0)
        initial_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for message in array, array[::2]:
            message[:] = world.rank + 1
            transfer_message(world, message)
            assert array.max() == 1
        return 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - initial_kib)

    assert max(start_killable_job((0, 1)).run(measure_growth_bytes)) < 16e6


@pytest.mark.parametrize("faulty_rank", [0, 1])
def test_a_large_message_of_a_failed_group_releases_its_buffer_and_no_other_group_fails(
    start_killable_job, faulty_rank
):
    def fail_during_transfer(world):
        duplicate, array = world.split(0), np.full(3_000_000, world.rank + 1.0)
        if world.rank == faulty_rank:
            failure = make_interruption_failure(faulty_rank, "world")
            call_during_message(world, lambda: world._comm.backend.fail_group(failure))
        error = catch_exception(transfer_until_failure, world, array, faulty_rank)
        array[:] = 7
        assert duplicate.all_reduce(np.ones(10**6)).min() == 2
        assert (array == 7).all()
        return error

    errors = start_killable_job((0, 1)).run(fail_during_transfer)
    assert_faulty_ranks(errors, shoal.Error, faulty_rank)


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_a_rank_that_is_killed_during_a_large_message_is_named(start_killable_job, killed_rank):
    def die_during_transfer(world):
        if world.rank == killed_rank:
            call_during_message(world, lambda: os.kill(os.getpid(), signal.SIGKILL))
        return catch_exception(transfer_until_failure, world, np.ones(3_000_000), killed_rank)

    results = start_killable_job((0, 1)).run(die_during_transfer)
    assert_faulty_ranks([results[1 - killed_rank]], shoal.RankDied, killed_rank)


def test_a_signal_handler_cannot_release_a_buffer_that_its_thread_is_transferring(start_cluster_job):
    def abort_during_transfer(world):
        def abort_group():
            with pytest.raises(RuntimeError, match="signal handler"):
                world._comm.interrupt_group()

        if world.rank == 1:
            call_during_message(world, abort_group)
        return catch_exception(transfer_until_failure, world, np.ones(3_000_000), faulty_rank=1)

    assert_faulty_ranks(start_cluster_job((0, 1)).run(abort_during_transfer)[1:], shoal.Error, 1)


def test_the_kernels_between_hosts_leak_no_references(start_cluster_job):
    def check_for_leaks(world):
        small_array, large_array = np.zeros(100), np.zeros(33_000)
        executor, job_network = world._comm.backend.executor, world._comm.owner.network
        transport = job_network.transport

        def run_calls():
            world.all_reduce(small_array)
            if world.rank < 2:
                transfer_message(world, small_array)
                transfer_message(world, large_array[::-1] if world.rank else large_array)

        run_calls()
        objects = small_array, large_array, executor.plan, executor.program, executor, transport, job_network
        assert_no_leaks(run_calls, *objects)
        error_status = -3  # UCS_ERR_IO_ERROR
        assert_no_leaks(lambda: transport.test(error_status), transport, raises=TransferError)
        world.barrier()

    start_cluster_job((0, 1, 0)).run(check_for_leaks)


def test_a_message_is_received_after_its_sender_exits(start_killable_job):
    def send_and_exit(world):
        world.send_object("last message", 0)
        raise SystemExit

    pool = start_killable_job((0, 1))
    assert pool.run(send_and_exit, ranks=[1]) == [EXITED]
    pool.processes[1].wait()
    assert pool.run(lambda world: world.recv_object(1), ranks=[0]) == ["last message"]


@pytest.mark.parametrize("length", [5, 300_000])
def test_the_first_message_to_a_rank_is_received_after_its_sender_is_killed(start_killable_job, length):
    def send_and_die_or_receive(world):
        if world.rank == 1:
            world.send(np.arange(length), 2)
            os.kill(os.getpid(), signal.SIGKILL)
        world.recv(received := np.empty(length, int), 1)
        return np.array_equal(received, np.arange(length))

    pool = start_killable_job((0, 0, 1))
    if length == 5:  # an eager send finishes before its receive is posted
        assert pool.run(send_and_die_or_receive, ranks=[1]) == [EXITED]
        assert pool.run(send_and_die_or_receive, ranks=[2]) == [True]
    else:
        assert pool.run(send_and_die_or_receive, ranks=[1, 2]) == [EXITED, True]


def test_a_sender_that_closes_waits_for_a_receiver_that_holds_the_gil(start_killable_job):
    def send_and_close_or_receive(world):
        set_attribute(network, "STACK_TIMEOUT_SECONDS", 0.05)
        set_attribute(network, "DISCONNECT_TIMEOUT_SECONDS", 0.05)
        world.barrier()
        if world.rank == 0:
            time.sleep(0.1)  # until rank 1 holds the GIL, which it cannot report
            for index in range(100):
                world.send(np.full(5000, index), 1)
            world.close()
            return
        ctypes.PyDLL(None).usleep(700_000)  # a `PyDLL` function does not release the GIL
        for index in range(100):
            world.recv(received := np.empty(5000, int), 0)
            assert received[-1] == index

    start_killable_job((0, 1)).run(send_and_close_or_receive)


def test_flow_control_limits_a_sender_whose_receiver_is_busy(start_cluster_job):
    def measure_sent_bytes(world):
        message = np.ones(25_000)
        world.sends = [world.isend(message, 1) for _ in range(100)]
        world.sends[0].result()
        assert not poll_until(world.sends[-1].done, timeout_seconds=0.2)
        return message.nbytes * sum(send.done() for send in world.sends)

    pool = start_cluster_job((0, 1))
    assert pool.run(measure_sent_bytes, ranks=[0])[0] < 5 << 20
    pool.run(lambda world: [world.recv(np.empty(25_000), 0) for _ in range(100)], ranks=[1])
    pool.run(lambda world: [send.result() for send in world.sends], ranks=[0])
