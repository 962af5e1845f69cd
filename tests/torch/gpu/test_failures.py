"""Mismatches, timeouts and dead ranks in calls on GPU tensors.

A machine has a letter for each rank's GPU, so "aab" has a shared GPU. `to_gpu` moves a tensor to the real or fake GPU.
"""

import logging
import signal
import threading
import time
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.core.polling import poll_until
from shoal.health import interruption
from shoal.torch.gpu import device
from shoal.torch.gpu.nccl import watchdog
from shoal.torch.gpu.nccl.communicator import NcclCommunicator
from tests.support.assertions import set_attribute
from tests.support.torch_pool import wait_in_store_barrier
from tests.torch.gpu import fake_gpu
from tests.torch.gpu.machines import Machine, parametrize_machines


def make_launches_asynchronous(to_gpu):
    """Create the NCCL communicator, and make later calls return before their kernels have run."""
    dist.all_reduce(to_gpu(torch.ones(1)))
    fake_gpu.Device.is_asynchronous = True


def catch_failure(error_type, to_gpu, *calls):
    """Run `calls`, a GPU wait and an all-reduce, until one raises `error_type`. Return its message after the aborts."""
    with pytest.raises(error_type) as error_info:
        for call in calls:
            call()
        fake_gpu.wait_for_kernels()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        dist.all_reduce(to_gpu(torch.ones(1)), async_op=True).wait(60)
    assert all(communicator.aborted.wait(60) for communicator in fake_gpu.Device.communicators)
    return str(error_info.value)


@pytest.mark.parametrize("async_op", [False, True])
@parametrize_machines("abc aab", "abc aaa")
def test_a_mismatched_call_raises_and_names_the_rank_before_anything_is_launched(run_on_torch, machine, async_op):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        tensor = to_gpu(torch.ones(4 + (rank == 1)))
        with pytest.raises(shoal.CallMismatch) as error_info:
            dist.all_reduce(tensor, async_op=async_op).wait()
        assert set(tensor.tolist()) == {1} and len(fake_gpu.Device.kernels) <= 1
        assert all(communicator.aborted.wait(60) for communicator in fake_gpu.Device.communicators)
        return str(error_info.value)

    for message in machine.run(run_on_torch, run_rank):
        assert message.startswith("rank 1 called all_reduce(float32[5], sum, on a GPU)")
        assert "other ranks called all_reduce(float32[4], sum, on a GPU)" in message


@parametrize_machines("abc aab", "")
def test_uneven_calls_are_compared_pair_by_pair(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        outputs = [to_gpu(torch.empty(1 + ((rank, peer) == (2, 0)))) for peer in range(3)]
        return catch_failure(shoal.CallMismatch, to_gpu, lambda: dist.all_gather(outputs, to_gpu(torch.ones(1))))

    assert all(
        "Rank 0 sends 1 elements to rank 2, which expects 2" in message
        for message in machine.run(run_on_torch, run_rank)
    )


@parametrize_machines("ab aa", "")
def test_count_errors_of_opposite_sign_in_an_all_to_all_raise_call_mismatch(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        send_counts, recv_counts = ([0, 4], [0, 2]) if rank == 0 else ([1, 0], [4, 0])
        output, tensor = to_gpu(torch.empty(sum(recv_counts))), to_gpu(torch.ones(sum(send_counts)))
        return catch_failure(
            shoal.CallMismatch, to_gpu, lambda: dist.all_to_all_single(output, tensor, recv_counts, send_counts)
        )

    assert all(
        "Rank 1 sends 1 elements to rank 0, which expects 2" in message
        for message in machine.run(run_on_torch, run_rank)
    )


def capture_all_reduce(to_gpu):
    """Create the NCCL communicator with one call, and make a second one while a graph is being captured."""
    dist.all_reduce(to_gpu(torch.ones(1)))
    with mock.patch.object(fake_gpu.Device, "is_capturing_graph", True):
        dist.all_reduce(to_gpu(torch.ones(1)))


def test_a_cpu_tensor_on_one_rank_and_a_gpu_tensor_on_another_raise_deadlock(run_on_torch):
    def run_rank(rank, to_gpu):
        return catch_failure(
            shoal.Deadlock, to_gpu, lambda: dist.all_reduce(to_gpu(torch.ones(4)) if rank else torch.ones(4))
        )

    for message in Machine("ab").run(run_on_torch, run_rank):
        assert "all_reduce(float32[4], sum)" in message and 'group "world on GPUs"' in message


@pytest.mark.parametrize("is_first_call", [True, False], ids=["first call", "later call"])
def test_a_gpu_call_that_one_rank_rejects_is_not_matched_with_its_next_call(run_on_torch, is_first_call):
    def run_rank(rank, to_gpu):
        if not is_first_call:
            make_launches_asynchronous(to_gpu)
        if rank:
            with pytest.raises(TypeError):
                dist.all_reduce(to_gpu(torch.ones(1)), dist.ReduceOp.BAND)
        return catch_failure(shoal.CallMismatch, to_gpu, lambda: dist.all_reduce(to_gpu(torch.ones(1))))

    assert all(message.startswith("rank 1 refused") for message in Machine("ab").run(run_on_torch, run_rank))


def test_an_abort_that_a_captured_graph_blocks_does_not_block_the_program(run_on_torch):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        fake_gpu.Device.graph_deleted.clear()
        wait_in_store_barrier()
        with mock.patch.object(watchdog, "ABORT_TIMEOUT_SECONDS", 0.05):
            dist.group.WORLD.abort()
        [communicator] = fake_gpu.Device.communicators
        assert not communicator.aborted.is_set()
        fake_gpu.Device.graph_deleted.set()
        assert communicator.aborted.wait(60)

    Machine("ab").run(run_on_torch, run_rank)


def test_a_shutdown_that_a_captured_graph_blocks_finishes_in_the_background(run_on_torch):
    def run_rank(rank, to_gpu):
        capture_all_reduce(to_gpu)
        fake_gpu.Device.graph_deleted.clear()
        start_time = time.monotonic()
        with mock.patch.object(watchdog, "CAPTURED_SHUTDOWN_TIMEOUT_SECONDS", 0.05):
            dist.group.WORLD.shutdown()
        assert time.monotonic() - start_time < dist.group.WORLD._communicator.timeout / 2
        [communicator] = fake_gpu.Device.communicators
        assert not communicator.is_shut_down
        fake_gpu.Device.graph_deleted.set()
        assert poll_until(lambda: communicator.is_shut_down, timeout_seconds=60)

    Machine("ab").run(run_on_torch, run_rank)


def test_a_shutdown_waits_for_a_late_peer_once_the_captured_graph_is_deleted(run_on_torch):
    def run_rank(rank, to_gpu):
        capture_all_reduce(to_gpu)
        [communicator] = fake_gpu.Device.communicators
        communicator.queue.submit(time.sleep, 0.5)  # delays the shutdown, as a late peer would
        with mock.patch.object(watchdog, "CAPTURED_SHUTDOWN_TIMEOUT_SECONDS", 0.05):
            dist.group.WORLD.shutdown()
        assert communicator.is_shut_down

    Machine("ab").run(run_on_torch, run_rank)


def test_a_failure_aborts_the_communicators_of_collectives_and_of_pairs_together(run_on_torch):
    def run_rank(rank, to_gpu):
        dist.send(to_gpu(torch.ones(1)), 0) if rank else dist.recv(to_gpu(torch.ones(1)), 1)
        make_launches_asynchronous(to_gpu)
        catch_failure(shoal.CallMismatch, to_gpu, lambda: dist.all_reduce(to_gpu(torch.ones(1 + rank))))
        return len(fake_gpu.Device.communicators)

    assert Machine("ab").run(run_on_torch, run_rank) == [2, 2]


@pytest.mark.parametrize("cpu_rank", [0, 1], ids=["receiver", "sender"])
def test_a_message_between_a_cpu_tensor_and_a_gpu_tensor_is_a_mismatch(run_on_torch, cpu_rank):
    def run_rank(rank, to_gpu):
        tensor = torch.ones(4) if rank == cpu_rank else to_gpu(torch.ones(4))
        return catch_failure(shoal.CallMismatch, to_gpu, lambda: dist.send(tensor, 0) if rank else dist.recv(tensor, 1))

    assert all(message.startswith("rank 1 sent") for message in Machine("ab").run(run_on_torch, run_rank))


@pytest.mark.parametrize(("dtype", "length"), [(torch.float32, 5), (torch.int32, 4)], ids=["length", "dtype"])
@parametrize_machines("ab aa", "ab aa")
def test_a_mismatched_message_names_its_sender_and_leaves_the_tensor_unchanged(run_on_torch, machine, dtype, length):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        tensor = to_gpu(torch.ones(length, dtype=dtype) if rank else torch.zeros(4))
        message = catch_failure(
            shoal.CallMismatch, to_gpu, lambda: dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        )
        assert set(tensor.tolist()) == {rank}
        return message

    expected = f"rank 1 sent {str(dtype).removeprefix('torch.')}[{length}]"
    assert all(message.startswith(expected) for message in machine.run(run_on_torch, run_rank))


def test_a_rank_that_never_calls_is_named_at_the_timeout(run_on_torch):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        store = dist.group.WORLD.get_group_store()
        if rank:
            return store.wait(["timed out"])
        dist.group.WORLD.set_timeout(timedelta(seconds=0.3))
        message = catch_failure(shoal.RankStalled, to_gpu, lambda: dist.all_reduce(to_gpu(torch.ones(1))))
        store.set("timed out", "")
        return message

    assert (
        Machine("ab").run(run_on_torch, run_rank)[0].startswith("rank 1 held up all_reduce(float32[1], sum, on a GPU)")
    )


def test_closing_a_group_whose_last_calls_differ_aborts_it_and_does_not_hang(run_on_torch):
    def run_rank(rank, to_gpu):
        make_launches_asynchronous(to_gpu)
        with suppress(shoal.CallMismatch):
            dist.all_reduce(to_gpu(torch.ones(1 + rank)))
        dist.group.WORLD.shutdown()
        return fake_gpu.Device.communicators[0].aborted.is_set()

    assert all(Machine("ab").run(run_on_torch, run_rank))


def test_a_failure_to_create_a_communicator_raises_on_every_rank(run_on_torch):
    def run_rank(rank, to_gpu):
        def fail_to_create_backend(*_):
            if not rank:
                release_event.wait(60)
            raise RuntimeError("out of memory")

        release_event = threading.Event()
        try:
            with mock.patch.object(fake_gpu.Device, "connect", fail_to_create_backend):
                return catch_failure(shoal.Error, to_gpu)
        finally:
            release_event.set()

    assert all(
        "rank 1 could not execute" in message and "out of memory" in message
        for message in Machine("ab").run(run_on_torch, run_rank)
    )


def launch_without_last_rank(rank, to_gpu):
    """Make an all-reduce that matches on every rank, but whose kernel the last rank never launches."""
    make_launches_asynchronous(to_gpu)
    [communicator] = fake_gpu.Device.communicators
    if rank == dist.get_world_size() - 1:
        communicator.allreduce = lambda *_: None
    dist.all_reduce(to_gpu(torch.ones(1)))
    store = dist.group.WORLD.get_group_store()  # Wait for the peers' calls, which the test's failure must not precede.
    store.set(f"launched/{rank}", "")
    store.wait([f"launched/{peer}" for peer in range(dist.get_world_size())])
    return communicator


@pytest.mark.parametrize("cause", ["timeout", "NCCL error"])
def test_a_kernel_that_cannot_finish_raises_in_a_resilient_function_before_it_reads_the_output(run_on_torch, cause):
    def run_rank(rank, to_gpu):
        has_read_output = False
        with interruption.enable_recovery():
            communicator = launch_without_last_rank(rank, to_gpu)
            if rank:
                wait_in_store_barrier()
                return None
            with pytest.raises(shoal.Error) as error_info, interruption.allow_interruption():
                if cause == "timeout":
                    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
                else:
                    communicator.error = fake_gpu.c10d.ErrorType.COMM_ERROR
                fake_gpu.wait_for_kernels()
                has_read_output = True
            assert not has_read_output and communicator.aborted.wait(60)
            wait_in_store_barrier()
        return type(error_info.value), str(error_info.value)

    error_type, message = Machine("ab").run(run_on_torch, run_rank)[0]
    if cause == "timeout":
        assert error_type is shoal.RankStalled and 'all_reduce(float32[1], sum) in group "world" on the GPU' in message
    else:
        assert message.startswith("rank 0 had an error from NCCL")


def test_a_rank_that_aborts_an_unfinished_kernel_first_lets_its_peers_stop_their_programs(run_on_torch):
    def run_rank(rank, to_gpu):
        store = dist.group.WORLD.get_group_store()
        with (
            mock.patch.object(watchdog, "ABORT_DELAY_SECONDS", 1),
            mock.patch.object(interruption, "interrupt_program") as interrupt,
        ):
            interrupt.side_effect = lambda _: store.set("rank 1 is interrupted", "")
            communicator = launch_without_last_rank(rank, to_gpu)
            if rank == 0:
                dist.group.WORLD.abort()
                assert communicator.aborted.is_set() and store.check(["rank 1 is interrupted"])
            assert communicator.aborted.wait(60)

    Machine("abc").run(run_on_torch, run_rank)


def test_a_communicator_is_not_aborted_while_a_thread_is_inside_it():
    backend = mock.Mock()
    communicator = NcclCommunicator(mock.Mock(), backend)
    abort_thread = threading.Thread(target=communicator.abort)
    with communicator.track_launch(None):
        abort_thread.start()
        assert not communicator.stop_launches(0.05) and not backend.abort.called
    abort_thread.join()
    assert backend.abort.called
    with pytest.raises(RuntimeError, match="has been closed"), communicator.track_launch(None):
        pass


def test_a_death_in_the_middle_of_a_call_ends_the_survivors_before_they_read_the_output(run_torch_job, tmp_path):
    def run_rank(context):
        context.init_torch()
        set_attribute(device, "Device", fake_gpu.Device)
        set_attribute(watchdog, "DRAIN_TIMEOUT_SECONDS", 0.2)
        fake_gpu.Device.reset_state(context.rank)
        logging.getLogger("shoal").addHandler(logging.FileHandler(tmp_path / f"log{context.rank}"))
        launch_without_last_rank(context.rank, fake_gpu.mark_as_gpu)
        context.synchronize_ranks()
        if context.rank == 2:
            context.kill_process()
        fake_gpu.wait_for_kernels()
        return "read the output"

    assert run_torch_job(3, run_rank) == [1, 1, -signal.SIGKILL]
    assert all("RankDied: rank 2 died" in (tmp_path / f"log{rank}").read_text() for rank in range(2))
