"""Sends and receives of GPU tensors.

A machine has a letter for each rank's GPU, so "aab" has a shared GPU. `to_gpu` moves a tensor to the real or fake GPU.
"""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from tests.torch.gpu import fake_gpu
from tests.torch.gpu.machines import SEPARATE_GPUS, Machine, assert_equal_to_cpu, parametrize_machines


@parametrize_machines("abc aab", "ab abc aab aa aaaa")
def test_a_batch_exchanges_tensors_in_both_ring_directions_before_any_collective(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        size = dist.get_world_size()
        for rank_offset, length in ((1, 100_000), (-1, 3)):
            tensor, output = to_gpu(torch.full((2, length), float(rank))), to_gpu(torch.empty(length, 2).t())
            ops = [
                dist.P2POp(dist.isend, tensor, (rank + rank_offset) % size),
                dist.P2POp(dist.irecv, output, (rank - rank_offset) % size),
            ]
            for work in dist.batch_isend_irecv(ops):
                work.wait()
            assert_equal_to_cpu(output, torch.full((2, length), float((rank - rank_offset) % size)))
        return len(fake_gpu.Device.communicators)

    communicator_counts = machine.run(run_on_torch, run_rank)
    assert machine.is_real or communicator_counts == ([1, 1, 2] if machine.has_shared_gpu else [2, 2, 2])


def test_a_send_and_a_receive_in_a_batch_are_one_kernel(run_on_torch):
    def run_rank(rank, to_gpu):
        ops = [dist.P2POp(op, to_gpu(torch.ones(2)), 1 - rank) for op in (dist.isend, dist.irecv)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        assert fake_gpu.Device.communicators[0].launched_kernels == ["messages [[8], [8]]"]

    Machine("ab").run(run_on_torch, run_rank)


def test_a_batch_that_follows_a_rejected_batch_delivers_its_messages(run_on_torch):
    def run_rank(rank, to_gpu):
        with pytest.raises(ValueError, match="tensor is expanded"):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv, to_gpu(torch.zeros(1).expand(2)), 1 - rank)])
        sent, received = to_gpu(torch.tensor([rank + 1.0])), to_gpu(torch.zeros(1))
        ops = [dist.P2POp(dist.isend, sent, 1 - rank), dist.P2POp(dist.irecv, received, 1 - rank)]
        assert all(work.wait() for work in dist.batch_isend_irecv(ops))
        return received.item()

    assert Machine("ab").run(run_on_torch, run_rank) == [2, 1]


@parametrize_machines("ab aa", "ab aa")
def test_send_and_recv_transfer_any_dtype_between_collectives(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        for dtype in (torch.float32, torch.bfloat16, torch.int16, torch.bool):
            tensor = to_gpu(torch.arange(5).to(dtype) if rank else torch.zeros(5, dtype=dtype))
            dist.send(tensor, 0, tag=7) if rank else dist.recv(tensor, 1, tag=7)
            assert_equal_to_cpu(tensor, torch.arange(5).to(dtype))
            dist.all_reduce(to_gpu(torch.ones(1)))

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "ab aa")
def test_a_batch_may_receive_the_reply_to_its_send(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        request, reply = to_gpu(torch.full((5,), 3.0 - rank)), to_gpu(torch.zeros(5))
        for _ in range(2):  # NCCL connects each direction at its first use, with both ranks in the call
            if rank == 0 or not reply.any():
                ops = [dist.P2POp(dist.isend, request, 1 - rank), dist.P2POp(dist.irecv, reply, 1 - rank)]
                assert all(work.wait() for work in dist.batch_isend_irecv(ops))
            else:
                dist.recv(reply, 0)
                dist.send(to_gpu(reply.cpu() * 2), 0)
        return reply[0].item()

    assert machine.run(run_on_torch, run_rank) == [6, 3]


@parametrize_machines("ab aa", "ab aa")
def test_a_receive_uses_the_memory_that_its_tensor_had_at_the_call(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        tensor, store = to_gpu(torch.full((4,), float(rank))), dist.group.WORLD.get_group_store()
        dist.send(tensor, 0) if rank else dist.recv(to_gpu(torch.empty(4)), 1)
        fake_gpu.Device.is_asynchronous = True
        if rank:
            store.wait(["rank 0 has rebound its tensor"])
            return dist.send(tensor, 0)
        original_data, work = tensor.data, dist.irecv(tensor, 1)
        tensor.data = to_gpu(torch.zeros(4))
        store.set("rank 0 has rebound its tensor", "")
        assert work.wait() and work._source_rank() == 1
        return original_data.tolist(), tensor.tolist()

    assert machine.run(run_on_torch, run_rank)[0] == ([1] * 4, [0] * 4)


def test_a_message_creates_a_communicator_only_on_its_two_ranks(run_on_torch):
    def run_rank(rank, to_gpu):
        if rank < 2:
            dist.send(to_gpu(torch.ones(1)), 0) if rank else dist.recv(to_gpu(torch.ones(1)), 1)
        return len(fake_gpu.Device.communicators)

    assert SEPARATE_GPUS.run(run_on_torch, run_rank) == [1, 1, 0]


def test_staged_receives_share_one_stream(run_on_torch):
    def run_rank(rank, to_gpu):
        for index in range(40):
            tensor = to_gpu(torch.tensor([float(index * rank)]))
            dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
            assert tensor.item() == index

    Machine("aa").run(run_on_torch, run_rank)


def test_a_send_on_nccl_does_not_block_the_host(run_on_torch):
    def run_rank(rank, to_gpu):
        tensor, store = to_gpu(torch.tensor([float(rank)])), dist.group.WORLD.get_group_store()
        dist.send(tensor, 0) if rank else dist.recv(tensor, 1)
        fake_gpu.Device.is_asynchronous = True
        if rank:
            dist.isend(tensor.add_(1), 0)
            store.set("sent", "")
        else:
            store.wait(["sent"], timedelta(seconds=60))
            dist.recv(tensor, 1)
        fake_gpu.wait_for_kernels()
        return tensor.item()

    assert Machine("ab").run(run_on_torch, run_rank) == [2, 2]
