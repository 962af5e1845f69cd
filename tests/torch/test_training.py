"""torch's parallel training wrappers on a shoal group, compared with single-process training."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.support.torch_pool import assert_equal_tensors
from tests.torch.training import (
    RANK_COUNT,
    STEP_COUNT,
    assert_parameters_close,
    compute_loss,
    create_batch,
    create_model,
    create_optimizer,
    train_model,
)

SMALL_BUCKET_OPTIONS = {"bucket_cap_mb": 1e-5}


@pytest.mark.parametrize("spare_core", [True, False])
def test_ddp_matches_single_process_training(run_on_torch, spare_core):
    def run_rank(rank):
        for options in {}, {"static_graph": True}, {"gradient_as_bucket_view": True, **SMALL_BUCKET_OPTIONS}:
            model = DDP(create_model(), **options)
            assert_parameters_close(train_model(model, rank), train_model(create_model()))

    run_on_torch(RANK_COUNT, run_rank, spare_core=spare_core)


def test_ddp_with_unused_parameters_matches_single_process_training(run_on_torch):
    def create_model_with_unused_parameter():
        model = create_model()
        model.register_parameter("unused", nn.Parameter(torch.ones(3)))
        return model

    run_on_torch(
        RANK_COUNT,
        lambda rank: assert_parameters_close(
            train_model(DDP(create_model_with_unused_parameter(), find_unused_parameters=True), rank),
            train_model(create_model_with_unused_parameter()),
        ),
    )


def test_ddp_with_the_fp16_hook_matches_single_process_training(run_on_torch):
    def run_rank(rank):
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

        model = DDP(create_model(), **SMALL_BUCKET_OPTIONS)
        model.register_comm_hook(None, fp16_compress_hook)
        assert_parameters_close(train_model(model, rank), train_model(create_model()), tolerance=1e-3)

    run_on_torch(RANK_COUNT, run_rank)


@pytest.mark.parametrize("hook_name", ["ALLREDUCE", "FP16_COMPRESS"])
def test_ddp_with_a_built_in_hook_matches_single_process_training(run_on_torch, hook_name):
    def run_rank(rank):
        model = DDP(create_model())
        model._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook_name))
        assert_parameters_close(train_model(model, rank), train_model(create_model()), tolerance=1e-3)

    run_on_torch(RANK_COUNT, run_rank)


def test_ddp_with_powersgd_makes_the_calls_of_several_buckets_in_one_order(run_on_torch):
    def create_deep_model():
        # With linear layers and one output, each gradient is a matrix of rank 1, so compression is lossless.
        torch.manual_seed(0)
        widths = [8, 40, 48, 56, 64, 1]
        return nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in itertools.pairwise(widths)))

    def run_rank(rank):
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power_sgd

        def compress_bucket(state, bucket):
            bucket_indexes.add(bucket.index())
            if (state.iter + bucket.index()) % 3 == rank:
                # With this delay, the call has completed on only one rank when its callback is added.
                sum(range(100_000))
            return power_sgd.powerSGD_hook(state, bucket)

        model, bucket_indexes = DDP(create_deep_model(), **SMALL_BUCKET_OPTIONS), set()
        hook_state = power_sgd.PowerSGDState(
            process_group=None, matrix_approximation_rank=1, start_powerSGD_iter=2, use_error_feedback=False
        )
        model.register_comm_hook(hook_state, compress_bucket)
        train_model(model, batches=[create_batch(step, rank) for step in range(20)])
        assert len(bucket_indexes) > 3
        expected_model = train_model(create_deep_model(), batches=[create_batch(step) for step in range(20)])
        assert_parameters_close(model, expected_model, tolerance=1e-4)

    run_on_torch(RANK_COUNT, run_rank)


def test_ddp_with_uneven_inputs_under_join_matches_single_process_training(run_on_torch):
    def run_rank(rank):
        model = DDP(create_model())
        with model.join(divide_by_initial_world_size=False):
            train_model(model, batches=[create_batch(step, rank) for step in range(2 + 2 * rank)])
        batches = [create_batch(0), create_batch(1), create_batch(2, rank=1), create_batch(3, rank=1)]
        assert_parameters_close(model, train_model(create_model(), batches=batches))

    run_on_torch(RANK_COUNT, run_rank)


def test_ddp_with_sparse_embeddings_matches_single_process_training(run_on_torch):
    def create_embedding_model():
        model = create_model()
        return nn.Sequential(nn.Embedding(50, 8, sparse=True), model)

    def create_token_batches(rank=None):
        return [(create_batch(step, rank).abs() * 5).long() for step in range(STEP_COUNT)]

    run_on_torch(
        RANK_COUNT,
        lambda rank: assert_parameters_close(
            train_model(DDP(create_embedding_model()), batches=create_token_batches(rank)),
            train_model(create_embedding_model(), batches=create_token_batches()),
        ),
    )


def test_ddp_raises_when_the_group_fails(run_on_torch):
    def run_rank(rank):
        model = DDP(create_model())
        with pytest.raises(RuntimeError, match=r"rank \d called"):
            dist.barrier() if rank else train_model(model, rank)

    run_on_torch(RANK_COUNT, run_rank, invalidates_group=True)


def test_zero_redundancy_optimizer_matches_single_process_training(run_on_torch):
    def run_rank(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model, reference_model, options = DDP(create_model()), create_model(), {"lr": 0.1, "momentum": 0.9}
        train_model(model, rank, optimizer := ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options))
        assert_parameters_close(
            model, train_model(reference_model, optimizer=torch.optim.SGD(reference_model.parameters(), **options))
        )
        optimizer.consolidate_state_dict()
        assert rank or len(optimizer.state_dict()["state"]) == len(list(model.parameters()))

    run_on_torch(RANK_COUNT, run_rank)


def apply_fsdp(model, mesh=None):
    from torch.distributed.fsdp import fully_shard

    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh or dist.init_device_mesh("cpu", (RANK_COUNT,)))
    return model


def test_fsdp2_matches_single_process_training(run_on_torch):
    run_on_torch(
        RANK_COUNT,
        lambda rank: assert_parameters_close(
            train_model(apply_fsdp(create_model()), rank), train_model(create_model())
        ),
    )


def apply_tensor_parallelism(model, mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def test_tensor_parallelism_matches_single_process_training(run_on_torch):
    run_on_torch(
        RANK_COUNT,
        lambda rank: assert_parameters_close(
            train_model(apply_tensor_parallelism(create_model(), dist.init_device_mesh("cpu", (RANK_COUNT,)))),
            train_model(create_model()),
        ),
    )


def test_a_dtensor_keeps_its_value_through_every_placement(run_on_torch):
    def run_rank(rank):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        full_tensor, mesh = torch.arange(35.0).view(5, 7), dist.init_device_mesh("cpu", (RANK_COUNT,))
        tensor = distribute_tensor(full_tensor * (rank == 0), mesh, [Shard(0)])
        for placement in (Shard(1), Replicate(), Shard(0)):
            tensor = tensor.redistribute(mesh, [placement])
            assert_equal_tensors([tensor.full_tensor(), tensor.sum().full_tensor()], [full_tensor, full_tensor.sum()])
        with pytest.raises((TypeError, NotImplementedError, RuntimeError, AssertionError)):
            dist.all_reduce(tensor)

    run_on_torch(RANK_COUNT, run_rank)


def test_a_sharded_tensor_is_gathered_on_the_cpu(run_on_torch):
    def run_rank(rank):
        from torch.distributed._shard import sharded_tensor, sharding_spec

        tensor = sharded_tensor.full(sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), (2,), rank + 1.0)
        tensor.gather(0, full_tensor := None if rank else torch.zeros(2))
        return rank or full_tensor.tolist()

    assert run_on_torch(RANK_COUNT, run_rank)[0] == [1, 2]


@pytest.mark.parametrize("schedule_name", ["ScheduleGPipe", "Schedule1F1B"])
def test_pipelining_matches_single_process_training(run_on_torch, schedule_name):
    def run_rank(rank):
        from torch.distributed import pipelining

        layer_slice = slice(2, 3) if rank else slice(0, 2)
        model = create_model()[layer_slice]
        stage = pipelining.PipelineStage(model, rank, RANK_COUNT, torch.device("cpu"))
        optimizer, schedule_type = create_optimizer(model), getattr(pipelining, schedule_name)
        pipeline = schedule_type(stage, n_microbatches=4, loss_fn=lambda output, _: compute_loss(output))
        for step in range(STEP_COUNT):
            optimizer.zero_grad()
            pipeline.step(target=create_batch(step)) if rank else pipeline.step(create_batch(step))
            optimizer.step()
        assert_parameters_close(model, train_model(create_model())[layer_slice])

    run_on_torch(RANK_COUNT, run_rank)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_distributed_checkpoint_loads_under_another_sharding(run_on_torch, tmp_path, is_async):
    def run_rank(rank):
        from torch.distributed import checkpoint

        state = train_model(apply_fsdp(create_model()), rank).state_dict()
        if is_async:
            checkpoint.async_save(state, checkpoint_id=tmp_path).result()
        else:
            checkpoint.save(state, checkpoint_id=tmp_path)
        model = apply_tensor_parallelism(create_model(), dist.init_device_mesh("cpu", (RANK_COUNT,)))
        checkpoint.load(model.state_dict(), checkpoint_id=tmp_path)
        assert_parameters_close(model, train_model(create_model()))

    run_on_torch(RANK_COUNT, run_rank)


def test_a_state_dict_is_broadcast_from_rank_0(run_on_torch):
    def run_rank(rank):
        from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

        model, trained_model = apply_fsdp(create_model()), train_model(create_model())
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
        set_model_state_dict(model, {} if rank else trained_model.state_dict(), options=options)
        assert_parameters_close(model, trained_model)

    run_on_torch(RANK_COUNT, run_rank)


def test_dataloader_workers_can_fork_and_exit_while_a_group_is_open(run_on_torch):
    class WorkerOnlyDataset(list):
        def __getitem__(self, index):
            assert os.getpid() != self.parent_pid
            return super().__getitem__(index)

    def run_rank(rank):
        model, dataset = DDP(create_model()), WorkerOnlyDataset(create_batch(step, rank) for step in range(STEP_COUNT))
        dataset.parent_pid = os.getpid()
        loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=2, multiprocessing_context="fork")
        for _ in range(2):
            train_model(model, batches=loader)
        assert_parameters_close(model, train_model(train_model(create_model())))

    run_on_torch(RANK_COUNT, run_rank)


def test_fsdp2_over_tensor_parallelism_matches_single_process_training(run_on_torch):
    def run_rank(rank):
        mesh = dist.init_device_mesh("cpu", (RANK_COUNT, 2), mesh_dim_names=("data", "tensor"))
        model = apply_fsdp(apply_tensor_parallelism(create_model(), mesh["tensor"]), mesh["data"])
        assert_parameters_close(train_model(model, mesh["data"].get_local_rank()), train_model(create_model()))

    run_on_torch(2 * RANK_COUNT, run_rank)
