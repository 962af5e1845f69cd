"""Collectives on GPU tensors.

A machine has a letter for each rank's GPU, so "aab" has a shared GPU. `to_gpu` moves a tensor to the real or fake GPU.
"""

import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from shoal.torch.gpu import staging
from shoal.torch.gpu.nccl import launch_order
from tests.support.torch_pool import all_gather_single, reduce_scatter_single
from tests.torch.gpu import fake_gpu
from tests.torch.gpu.machines import (
    CHUNK_BYTES,
    SEPARATE_GPUS,
    SHARED_GPU,
    Machine,
    assert_equal_to_cpu,
    parametrize_machines,
)

on_every_machine = parametrize_machines("a abc aab", "a abc aab aa aaaa")


def generate_integers(rank, count, dtype=torch.float32):
    """Return small integers, whose sums are exact in any order."""
    return torch.randint(8, (count,), generator=torch.Generator().manual_seed(rank)).to(dtype)


def create_calls(rank, size, dtype, count):
    """Return calls by name. Each takes `to_gpu` and `async_op`, and returns its `Work` and the tensors to compare."""

    def create_tensors(to_gpu, counts):
        return [to_gpu(generate_integers(rank + 10 * index, length, dtype)) for index, length in enumerate(counts)]

    def wrap_in_place_call(function, *args):
        def start_call(to_gpu, **options):
            [tensor] = create_tensors(to_gpu, [count])
            return function(tensor, *args, **options), [tensor]

        return start_call

    def wrap_single_tensor_call(function, *counts):
        def start_call(to_gpu, **options):
            tensors = create_tensors(to_gpu, counts)
            return function(*tensors, **options), tensors

        return start_call

    def wrap_list_call(function, counts, is_list_first=False, is_rooted=False):
        def start_call(to_gpu, **options):
            tensor, *blocks = create_tensors(to_gpu, [counts[rank], *counts])
            tensor_list = None if is_rooted and rank else blocks
            operands = (tensor_list, tensor) if is_list_first else (tensor, tensor_list)
            return function(*operands, **options), [tensor, *blocks]

        return start_call

    def start_all_to_all(to_gpu, **options):
        inputs = create_tensors(to_gpu, [count * peer for peer in range(size)])
        outputs = create_tensors(to_gpu, [count * rank] * size)
        return dist.all_to_all(outputs, inputs, **options), inputs + outputs

    def reduce_strided(to_gpu, **options):
        tensor = to_gpu(generate_integers(rank, 2 * count, dtype).view(2, count).t())
        return dist.all_reduce(tensor, **options), [tensor]

    def wrap_overlapping_call(function, start_index, is_gather):
        def start_call(to_gpu, **options):
            full_buffer = to_gpu(generate_integers(rank, size * count, dtype)).data
            block = full_buffer[start_index : start_index + count]
            output, tensor = map(to_gpu, (full_buffer, block) if is_gather else (block, full_buffer))
            return function(output, tensor, **options), [output]

        return start_call

    def reduce_coalesced(to_gpu, **options):
        return dist.group.WORLD.allreduce_coalesced(tensors := create_tensors(to_gpu, [count, 3])), tensors

    even_counts, uneven_counts = [count] * size, [count * peer + 1 for peer in range(size)]
    return {
        "sum": wrap_in_place_call(dist.all_reduce),
        "max": wrap_in_place_call(dist.all_reduce, ReduceOp.MAX),
        "reduce": wrap_in_place_call(dist.reduce, size - 1),
        "broadcast": wrap_in_place_call(dist.broadcast, size - 1),
        "all_gather_single": wrap_single_tensor_call(all_gather_single, size * count, count),
        "reduce_scatter_single": wrap_single_tensor_call(reduce_scatter_single, count, size * count),
        "all_to_all_single": wrap_single_tensor_call(dist.all_to_all_single, size * count, size * count),
        "all_gather": wrap_list_call(dist.all_gather, even_counts, is_list_first=True),
        "uneven all_gather": wrap_list_call(dist.all_gather, uneven_counts, is_list_first=True),
        "uneven reduce_scatter": wrap_list_call(dist.reduce_scatter, uneven_counts),
        "uneven gather": wrap_list_call(partial(dist.gather, dst=0), uneven_counts, is_rooted=True),
        "uneven scatter": wrap_list_call(partial(dist.scatter, src=0), uneven_counts, is_rooted=True),
        "uneven all_to_all": start_all_to_all,
        "strided": reduce_strided,
        "gather from own slice": wrap_overlapping_call(all_gather_single, rank * count, is_gather=True),
        "gather from an overlap": wrap_overlapping_call(all_gather_single, min(size - 1, count), is_gather=True),
        "scatter into own slice": wrap_overlapping_call(reduce_scatter_single, rank * count, is_gather=False),
        "scatter into an overlap": wrap_overlapping_call(reduce_scatter_single, (size - 1) * count, is_gather=False),
        "coalesced": reduce_coalesced,
    }


@on_every_machine
def test_every_collective_gives_the_result_of_cpu_tensors_in_the_same_group(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        cases = (
            (torch.float32, 300, False),
            (torch.float16, 131, True),
            (torch.bfloat16, 1, True),
            (torch.int64, 0, False),
        )
        for dtype, count, async_op in cases:
            for name, call in create_calls(rank, dist.get_world_size(), dtype, count).items():
                results = []
                for to_device in (to_gpu, lambda tensor: tensor):
                    work, tensors = call(to_device, async_op=async_op)
                    assert work is None or work.wait()
                    results.append([tensor.data.cpu() for tensor in tensors])
                assert all(map(torch.equal, *results)), f"{name} of {dtype}[{count}]: {results}"
        return dist.group.WORLD.describe()

    for description in machine.run(run_on_torch, run_rank):
        assert ("share a GPU" if machine.has_shared_gpu else "CCL") in description


@on_every_machine
def test_ops_and_dtypes_without_an_nccl_equivalent_give_the_cpu_result(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        size = dist.get_world_size()
        for tensor, op in [
            (generate_integers(rank, 70, torch.int32), ReduceOp.BXOR),
            (generate_integers(rank, 70, torch.int16), ReduceOp.SUM),
            (generate_integers(rank, 70, torch.complex64) * (1 + 2j), ReduceOp.SUM),
            (generate_integers(rank, 70) * size, ReduceOp.AVG),
            (generate_integers(rank, 70, torch.int64) * (rank - 2), ReduceOp.AVG),
            (generate_integers(rank, 70, torch.bfloat16), dist._make_nccl_premul_sum(0.5)),
        ]:
            dist.group.WORLD.allreduce([gpu_tensor := to_gpu(tensor.clone())], op).wait()
            dist.group.WORLD.allreduce([tensor], op).wait()
            assert_equal_to_cpu(gpu_tensor, tensor)

    machine.run(run_on_torch, run_rank)


@parametrize_machines("ab", "ab aa")
def test_a_sparse_all_reduce_gives_the_result_of_cpu_tensors(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        for async_op in (False, True):
            tensor = torch.sparse_coo_tensor([[rank, 3, 3]], generate_integers(rank, 6).view(3, 2) / 7, (5, 2))
            if work := dist.all_reduce(gpu_tensor := to_gpu(tensor.clone()), async_op=async_op):
                work.get_future().wait()
            dist.all_reduce(tensor)
            assert gpu_tensor.is_cuda
            assert_equal_to_cpu(gpu_tensor.detach().to_dense(), tensor.to_dense())

    machine.run(run_on_torch, run_rank)


@on_every_machine
def test_a_future_holds_the_outputs_and_a_coalescing_block_covers_its_calls(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        total = torch.full((100,), float(dist.get_world_size()))
        work = dist.all_reduce(to_gpu(torch.ones(100)), async_op=True)
        assert_equal_to_cpu(work.get_future().then(lambda done: done.value()[0] * 2).wait(), 2 * total)
        assert work.wait(60) and work.is_completed() and work.is_success()
        with dist._coalescing_manager(device=(tensor := to_gpu(torch.ones(100))).device, async_ops=True) as manager:
            dist.all_reduce(tensor)
        manager.wait()
        assert_equal_to_cpu(tensor, total)

    machine.run(run_on_torch, run_rank)


def test_staging_overlaps_copies_with_the_exchange_and_pins_a_fixed_size(run_on_torch):
    def run_rank(rank, to_gpu):
        execute_call, queued_copies = staging.StagedPath.execute_call, []

        def record_copies(path, tensor_call):
            for step in execute_call(path, tensor_call):
                call, *_ = step
                if "chunk" in call.detail:
                    queued_copies.append(
                        tuple(bool(stream.queued) for stream in (path._download_stream, path._upload_stream))
                    )
                yield step

        with mock.patch.object(staging.StagedPath, "execute_call", record_copies):
            dist.all_reduce(to_gpu(torch.ones(5 * CHUNK_BYTES // 4)))
        # For each chunk's exchange: whether a download is queued, and whether an upload is.
        assert queued_copies == [(True, False), *[(True, True)] * 3, (False, True)]
        dist.all_reduce(to_gpu(torch.ones(20 * CHUNK_BYTES)))
        assert fake_gpu.Device.pinned_sizes == [staging.BUFFER_COUNT * 2 * CHUNK_BYTES]
        assert not fake_gpu.Device.communicators

    SHARED_GPU.run(run_on_torch, run_rank)


@parametrize_machines("abc aab", "ab aa")
def test_an_asynchronous_call_returns_before_its_peers_call_and_is_enqueued_without_a_wait(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        dist.all_reduce(to_gpu(torch.ones(1)))
        store, tensors = dist.group.WORLD.get_group_store(), [to_gpu(torch.ones(2)) for _ in range(20)]
        if rank:
            store.wait(["rank 0 has returned"])
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        futures = [work.get_future() for work in works]
        if not rank:
            assert not any(future.done() for future in futures) and len(fake_gpu.Device.kernels) <= 1
            store.set("rank 0 has returned", "")
            store.wait(["rank 1 has its results"])
        for future in futures:
            assert future.wait()[0].tolist() == [dist.get_world_size()] * 2
        store.set("rank 1 has its results", "")

    machine.run(run_on_torch, run_rank)


@parametrize_machines("ab aa", "ab aa")
def test_an_asynchronous_call_uses_the_memory_that_its_tensor_had_at_the_call(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        dist.all_reduce(to_gpu(torch.ones(1)))
        store, tensor = dist.group.WORLD.get_group_store(), to_gpu(torch.full((4,), rank + 1.0))
        original_data = tensor.data
        if rank:
            store.wait(["rank 0 has rebound its tensor"])
        work = dist.all_reduce(tensor, async_op=True)
        tensor.data = to_gpu(torch.zeros(4))
        store.set("rank 0 has rebound its tensor", "")
        work.wait()
        return original_data.tolist(), tensor.tolist()

    assert machine.run(run_on_torch, run_rank) == [([3] * 4, [0] * 4)] * 2


def test_deferred_calls_of_different_groups_are_launched_in_program_order(run_on_torch):
    def run_rank(rank, to_gpu):
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            dist.all_reduce(to_gpu(torch.ones(1)), group=group)
        launches = []
        for communicator in fake_gpu.Device.communicators:
            communicator.launched_kernels = launches
        lengths = [1, 2, 3, 4, 5, 6]
        with mock.patch.object(launch_order, "MAX_DELAY_SECONDS", 60):
            works = [
                dist.all_reduce(to_gpu(torch.ones(length)), group=groups[length % 3 == 0], async_op=True)
                for length in lengths
            ]
            for work in works if rank else reversed(works):
                work.wait()
        assert launches == [f"allreduce {4 * length}" for length in lengths]
        groups[1].shutdown()

    Machine("ab").run(run_on_torch, run_rank)


def test_a_barrier_waits_for_the_current_stream_and_for_asynchronous_calls(run_on_torch):
    def run_rank(rank, to_gpu):
        dist.barrier()
        dist.all_reduce(tensor := to_gpu(torch.ones(1)))
        completion_flags = []
        fake_gpu.Device.current_stream.queued.append(lambda: completion_flags.append(True))
        with mock.patch.object(torch.cuda, "_initialized", True):
            dist.group.WORLD.barrier().wait()
            assert completion_flags
            dist.all_reduce(tensor, async_op=True)
            dist.group.WORLD.barrier(options := dist.BarrierOptions()).wait()
            options.asyncOp = False
            dist.group.WORLD.barrier(options)
        assert tensor.item() == 4

    Machine("ab").run(run_on_torch, run_rank)


def test_a_call_on_nccl_does_not_wait_for_its_kernel(run_on_torch):
    def run_rank(rank, to_gpu):
        dist.all_reduce(to_gpu(torch.ones(1)))
        fake_gpu.Device.is_asynchronous, all_launched = True, threading.Event()
        fake_gpu.Device.communicators[0].queue.submit(all_launched.wait, 60)
        tensors = [to_gpu(torch.ones(2)) for _ in range(20)]
        for index, tensor in enumerate(tensors):
            dist.all_reduce(tensor, async_op=True).wait() if index % 2 else dist.all_reduce(tensor)
        assert tensors[0].tolist() == [1, 1]
        all_launched.set()
        fake_gpu.wait_for_kernels()
        assert all(tensor.tolist() == [3, 3] for tensor in tensors) and not fake_gpu.Device.pinned_sizes
        dist.group.WORLD.shutdown()
        [communicator] = fake_gpu.Device.communicators
        assert communicator.is_shut_down and not communicator.aborted.is_set()
        assert communicator.timeout.total_seconds() > dist.group.WORLD._communicator.timeout

    SEPARATE_GPUS.run(run_on_torch, run_rank)


@parametrize_machines("ab aa", "ab aa")
def test_cpu_calls_and_gpu_calls_are_ordered_separately(run_on_torch, machine):
    def run_rank(rank, to_gpu):
        dist.all_reduce(to_gpu(torch.ones(1)))
        cpu_tensor, gpu_tensor = torch.tensor([rank + 1.0]), to_gpu(torch.tensor([rank + 10.0, 0]))
        cpu_thread = threading.Thread(target=dist.all_reduce, args=[cpu_tensor])
        if rank:
            cpu_thread.start()
            while not dist.group.WORLD._communicator.has_requests():
                pass
        dist.all_reduce(gpu_tensor)
        cpu_thread.join() if rank else cpu_thread.run()
        return cpu_tensor.tolist(), gpu_tensor.tolist()

    assert machine.run(run_on_torch, run_rank) == [([3], [21, 0])] * 2


def test_a_rank_without_nccl_disables_nccl_only_for_its_own_groups(run_on_torch):
    def run_rank(rank, to_gpu):
        initial_description, pair = dist.group.WORLD.describe(), dist.new_group([0, 1])
        fake_gpu.Device.unavailable_reason = "it is missing" if rank == 2 else None
        groups = [dist.group.WORLD, pair] if rank < 2 else [dist.group.WORLD]
        for group in groups:
            dist.all_reduce(to_gpu(torch.ones(1)), group=group)
        return [initial_description, *(group.describe() for group in groups)]

    initial_description, world_description, pair_description = SEPARATE_GPUS.run(run_on_torch, run_rank)[0]
    assert initial_description.startswith("shared memory among 3 ranks") and "until the first" in initial_description
    assert world_description.endswith("staged through host memory, because on rank 2, it is missing")
    assert pair_description.endswith("through NCCL")


def test_invalid_gpu_input_is_rejected_with_its_cause_and_the_group_stays_usable(run_on_torch):
    def run_rank(rank, to_gpu):
        with pytest.raises(ValueError, match="put them all on one device"):
            all_gather_single(torch.empty(2), to_gpu(torch.ones(1)))
        with pytest.raises(ValueError, match="must name the source"):
            dist.irecv(to_gpu(torch.ones(1)))
        fake_gpu.Device.is_capturing_graph = True
        with pytest.raises(ValueError, match=r"graph cannot capture .* ranks 0, 1 share a GPU"):
            dist.all_reduce(to_gpu(torch.ones(1)))
        fake_gpu.Device.is_capturing_graph = False
        dist.all_reduce(tensor := to_gpu(torch.ones(1)))
        assert tensor.item() == 2

    Machine("aa").run(run_on_torch, run_rank)
