"""Two resilient programs, whose ranks `chaos.py` kills. Each rank prints a digest of its final state.

    shoal run -n 4 --respawn 9 training.py heat|torch STEPS [PID ...]

Ranks are spread over the network namespaces of the PIDs. A rank prints its pid at each call and each step.
If CHAOS_RELEASE_FILE is set, the last step starts only once that file exists.
"""

import ctypes
import hashlib
import os
import random
import sys
import time
from pathlib import Path

import numpy as np

import shoal
from shoal.examples.heat import create_plate, exchange_halos, relax_grid

PROGRAM_NAME, STEP_COUNT, HOST_PIDS = sys.argv[1], int(sys.argv[2]), sys.argv[3:]
RANK, RANK_COUNT = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def report_event(event, value=0):
    os.write(1, f"{event} {RANK} {os.getpid()} {value}\n".encode())  # one write, so a kill cannot truncate the line
    if (event, value) == ("step", STEP_COUNT - 1) and (release_path := os.environ.get("CHAOS_RELEASE_FILE")):
        while not Path(release_path).exists():
            time.sleep(0.001)


def compute_digest(*arrays):
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()[:16]


@shoal.resilient
def solve_heat_equation():
    report_event("called")
    random.seed(RANK), np.random.seed(RANK)
    with shoal.init(60) as world:
        local_rows = create_plate(8 * RANK_COUNT)[8 * RANK : 8 * RANK + 10].copy()
        rng, totals = np.random.default_rng(RANK), {}
        for step in shoal.steps(STEP_COUNT, local_rows, rng, totals):
            report_event("step", step)
            local_rows[4] += rng.random() + np.random.random() + random.random()
            totals["change"] = totals.get("change", 0) + world.all_reduce(np.array([relax_grid(local_rows)]))[0]
            exchange_halos(world, local_rows)
            time.sleep(0.002)
        return compute_digest(world.all_gather(local_rows), totals["change"])


def train_models():
    """Train one model under DDP and one under FSDP2."""
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    report_event("called")
    dist.init_process_group("shoal")
    torch.manual_seed(0)
    dataset = TensorDataset(torch.randn(40 * RANK_COUNT, 9), torch.randn(40 * RANK_COUNT, 3))
    ddp_model, fsdp_model = (
        nn.Sequential(nn.Linear(9, 33), nn.BatchNorm1d(33), nn.ReLU(), nn.Dropout(), nn.Linear(33, 3)) for _ in range(2)
    )
    ddp_model, mesh = nn.parallel.DistributedDataParallel(ddp_model), init_device_mesh("cpu", (RANK_COUNT,))
    for module in (fsdp_model[0], fsdp_model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + RANK)
    optimizer = torch.optim.Adam([{"params": model.parameters()} for model in (ddp_model, fsdp_model)], 0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.99)
    batches = shoal.batches(DataLoader(dataset, 8, sampler=DistributedSampler(dataset)))
    for step in shoal.steps(STEP_COUNT, ddp_model, fsdp_model, optimizer, scheduler, batches):
        report_event("step", step)
        inputs, targets = next(batches)
        loss = sum(nn.functional.mse_loss(model(inputs), targets) for model in (ddp_model, fsdp_model))
        loss.backward()
        if step % 3 == 2:  # so that most snapshots include accumulated gradients
            optimizer.step(), scheduler.step(), optimizer.zero_grad()
    tensors = [*ddp_model.state_dict().values(), *fsdp_model.state_dict().values()]
    tensors = [getattr(tensor, "full_tensor", tensor.detach)() for tensor in tensors]
    dist.destroy_process_group()
    return compute_digest(*tensors, loss.item())


if HOST_PIDS:
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    with Path(f"/proc/{HOST_PIDS[RANK * len(HOST_PIDS) // RANK_COUNT]}/ns/net").open("rb") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
report_event("result", solve_heat_equation() if PROGRAM_NAME == "heat" else shoal.resilient(train_models)())
