"""Programs that request the NCCL backend, for `shoal run --replace-nccl`. `sys.argv[1]` is the function to run."""

import copy
import hashlib
import os
import signal
import sys
import threading
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import shoal


def join_job(timeout_seconds=120):
    """Return the rank and the world size. With SEPARATE_GPUS set, each rank reports its own GPU, so NCCL is used."""
    rank = int(os.environ["RANK"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    if os.environ.get("SEPARATE_GPUS"):
        from tests.torch.gpu.machines import GPU_NAMES, use_real_gpu

        use_real_gpu(rank, GPU_NAMES[rank], force_sockets=True)  # Sockets stall on a stopped rank.
    dist.init_process_group("nccl", device_id=device, timeout=timedelta(seconds=timeout_seconds))
    return rank, dist.get_world_size()


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16)).cuda()


def check_parallelisms():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    rank, size = join_job()
    reference, batches = create_model(), torch.randn(size, 4, 16).cuda()
    reference(batches).square().mean().backward()

    def check_gradients(model, batch):
        model(batch).square().mean().backward()
        for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(getattr(actual.grad, "full_tensor", actual.grad.clone)(), expected.grad)

    check_gradients(nn.parallel.DistributedDataParallel(create_model()), batches[rank])
    check_gradients(fully_shard(create_model()), batches[rank])
    mesh = dist.init_device_mesh("cuda", (size // 2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(create_model(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    check_gradients(fully_shard(model, mesh=mesh["data"]), batches.chunk(size // 2)[rank // 2])

    layers = nn.Sequential(*[nn.Linear(16, 16) for _ in range(size)]).cuda()
    layer = copy.deepcopy(layers[rank])
    stage = PipelineStage(layer, rank, size, batches.device)
    rows = batches.flatten(0, 1)
    inputs = [rows] if rank == 0 else []
    Schedule1F1B(stage, size, nn.functional.mse_loss).step(*inputs, target=rows if rank == size - 1 else None)
    nn.functional.mse_loss(layers(rows), rows).backward()
    torch.testing.assert_close(layer.weight.grad, layers[rank].weight.grad)
    print(f"passed on {dist.get_backend()}: {dist.group.WORLD.describe()}")
    dist.destroy_process_group()


def use_local_rank_as_device():
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))


def signal_during_call(tensor, signal_number):
    """Start an all-reduce of `tensor`, and send this process `signal_number` before the GPU runs the kernel."""
    torch.cuda._sleep(10_000_000_000)
    # The delay lets the peers make the call. A staged call may block this thread until the GPU is idle.
    timer = threading.Timer(1, os.kill, [os.getpid(), signal_number])
    timer.start()
    dist.all_reduce(tensor, async_op=True)
    timer.join()


def fail_during_call(signal_name):
    rank, _ = join_job()
    dist.all_reduce(tensor := torch.ones(1 << 20, device="cuda"))
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=8))
    if rank == 1:
        signal_during_call(tensor, signal.Signals[signal_name])
    dist.all_reduce(tensor)
    print(f"read {tensor.sum().item()}", flush=True)


@shoal.resilient
def train_resiliently(marker_path):
    """Rank 1 is killed in the middle of a call, unless `marker_path` exists."""
    rank, size = join_job()
    torch.use_deterministic_algorithms(True, warn_only=True)
    model = nn.parallel.DistributedDataParallel(create_model())
    optimizer = torch.optim.Adam(model.parameters())
    for step in shoal.steps(12, model, optimizer):
        batch = torch.randn(4, 16, generator=torch.Generator().manual_seed(step * size + rank)).cuda()
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
        ones = torch.ones(1 << 16, device="cuda")
        if (step, rank) == (7, 1) and not Path(marker_path).exists():
            Path(marker_path).touch()
            signal_during_call(ones, signal.SIGKILL)
        dist.all_reduce(ones)
        if ones.min().item() != size:
            print("read an incomplete output", flush=True)
    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print("weights", hashlib.sha256(weights).hexdigest(), flush=True)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
