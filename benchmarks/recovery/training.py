"""Endless DDP training of the MNIST net: with a checkpoint at the path in `argv[1]`, or else with `shoal.resilient`.

After each step, each rank prints its rank, its pid, the step, and its start and end times.
"""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

import shoal
from shoal.examples.mnist import GLOBAL_BATCH_SIZE, Net

CHECKPOINT_INTERVAL_STEPS = 20


def iterate_with_checkpoints(path: Path, *state: torch.nn.Module | torch.optim.Optimizer) -> Iterator[int]:
    first_step = 0
    if path.exists():
        first_step, *state_dicts = torch.load(path)
        for component, state_dict in zip(state, state_dicts, strict=True):
            component.load_state_dict(state_dict)
    for step in range(first_step, sys.maxsize):
        if step % CHECKPOINT_INTERVAL_STEPS == 0 and dist.get_rank() == 0:
            torch.save([step, *(component.state_dict() for component in state)], path.with_suffix(".new"))
            path.with_suffix(".new").replace(path)
        yield step


@shoal.resilient
def train_model(checkpoint: str = "") -> None:
    dist.init_process_group("gloo" if checkpoint else "shoal")
    rank, batch_size = dist.get_rank(), GLOBAL_BATCH_SIZE // dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    state = model, optimizer
    for step in iterate_with_checkpoints(Path(checkpoint), *state) if checkpoint else shoal.steps(sys.maxsize, *state):
        start_time = time.monotonic()
        optimizer.zero_grad()
        logits = model(torch.randn(batch_size, 1, 28, 28))
        torch.nn.functional.cross_entropy(logits, torch.randint(10, (batch_size,))).backward()
        optimizer.step()
        os.write(1, f"{rank} {os.getpid()} {step} {start_time} {time.monotonic()}\n".encode())


if __name__ == "__main__":
    train_model(*sys.argv[1:])
