"""DDP, FSDP2, streams and CUDA graphs with GPU tensors.

A machine has a letter for each rank's GPU, so "aab" has a shared GPU. `to_gpu` moves a tensor to the real or fake GPU.
"""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.torch.gpu.machines import parametrize_machines, set_deterministic


def check_gradients(rank, wrap_model, device_type, get_full_tensor=lambda gradient: gradient):
    torch.manual_seed(0)
    reference = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4)).to(device_type)
    model, batches = wrap_model(copy.deepcopy(reference)), torch.randn(3, dist.get_world_size(), 5, 16).to(device_type)
    for batch in batches:
        model(batch[rank]).square().mean().backward()
        reference(batch).square().mean().backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(get_full_tensor(actual.grad), expected.grad)


@parametrize_machines("ab aa", "a ab aa aaaa")
def test_ddp_gives_the_gradients_of_one_process(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        def reduce_bucket(_, bucket):
            work = dist.all_reduce(to_gpu(bucket.buffer()), dist.ReduceOp.AVG, async_op=True)
            return work.get_future().then(lambda done: done.value()[0].data)

        def wrap_model(model):
            model = DistributedDataParallel(model)
            if not machine.is_real:  # DDP makes its own buckets, which are not marked as GPU tensors
                model.register_comm_hook(None, reduce_bucket)
            return model

        check_gradients(rank, wrap_model, "cuda" if machine.is_real else "cpu")

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "a ab aa aaaa")
def test_fsdp2_gives_the_gradients_of_one_process(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.DeviceMesh.from_group(dist.group.WORLD, "cuda")
        check_gradients(rank, lambda model: fully_shard(model, mesh=mesh), "cuda", lambda shard: shard.full_tensor())

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "ab aa")
def test_sync_batch_norm_gives_the_output_and_gradients_of_one_process(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        torch.manual_seed(0)
        batches = to_gpu(torch.randn(2, 6, 3, 4, 4)).requires_grad_()
        output = create_norm(torch.nn.SyncBatchNorm)(batches[rank])
        expected = create_norm(torch.nn.BatchNorm2d)(batches.flatten(0, 1))
        torch.testing.assert_close(output, expected.chunk(2)[rank])
        gradients = [torch.autograd.grad(result.pow(3).sum(), batches)[0][rank] for result in (output, expected)]
        torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)

    def create_norm(norm_type):
        return norm_type(3).cuda()

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "ab aa")
def test_compiled_ddp_and_functional_collectives_give_the_results_of_one_process(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        from torch.distributed import _functional_collectives as functional

        torch.compiler.reset()
        check_gradients(rank, lambda model: torch.compile(DistributedDataParallel(model)), "cuda")
        compiled_function = torch.compile(
            lambda tensor: functional.all_reduce(tensor * 2, "sum", dist.group.WORLD) + 1, fullgraph=True
        )
        assert compiled_function(to_gpu(torch.full((3,), rank + 1.0))).tolist() == [7] * 3

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "a ab aab aa")
def test_a_call_is_ordered_after_earlier_and_before_later_work_on_its_stream(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        for async_op in (False, True, False, True):
            with torch.cuda.stream(torch.cuda.Stream()):
                tensor = torch.zeros(1000, device="cuda")
                torch.cuda._sleep(100_000_000)
                if work := dist.all_reduce(tensor.add_(1), async_op=async_op):
                    work.wait()
                assert tensor.sum().item() == 1000 * dist.get_world_size()
        torch.cuda._sleep(100_000_000)
        dist.barrier()
        assert torch.cuda.current_stream().query()

    machine.run(run_on_torch, run_rank)


@pytest.mark.parametrize("is_deterministic", [False, True])
@parametrize_machines("", "a ab")
def test_a_graph_replays_calls_on_nccl(run_on_torch, machine, is_deterministic):
    def run_rank(rank, to_gpu):
        def reduce_twice():
            dist.all_reduce(tensor)
            dist.all_reduce(tensor, async_op=True).wait()

        set_deterministic(is_deterministic)
        tensor, graph = to_gpu(torch.ones(4)), torch.cuda.CUDAGraph()
        reduce_twice()
        with torch.cuda.graph(graph):
            reduce_twice()
        tensor.fill_(5)
        graph.replay()
        assert tensor.tolist() == [5 * dist.get_world_size() ** 2] * 4
        graph.reset()

    machine.run(run_on_torch, run_rank)


@parametrize_machines("", "aa")
def test_a_graph_cannot_capture_a_call_that_needs_the_host(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        dist.all_reduce(tensor := to_gpu(torch.ones(4)))
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match="ranks 0, 1 share a GPU"):
            dist.all_reduce(tensor.add_(1))
        dist.all_reduce(tensor)
        assert tensor.tolist() == [4] * 4

    machine.run(run_on_torch, run_rank)
