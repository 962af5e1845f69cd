"""A small GPT-2 with the state of a real training run, under DDP or FSDP2.

After each step, each rank prints its rank, its pid, the step, and its start and end times. At the end, each rank
writes a digest of its state to the directory that `--output` names.
"""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import shoal

VOCABULARY_SIZE, SEQUENCE_LENGTH, SEQUENCE_COUNT, BATCH_SIZE = 256, 32, 512, 4
ACCUMULATION_STEPS = 3


class GPT2(nn.Module):
    """Two pre-norm blocks with dropout, learned positions, and an output layer that is tied to the embedding."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY_SIZE, width), nn.Embedding(SEQUENCE_LENGTH, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 4 * width, activation="gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY_SIZE, bias=False)
        self.tokens.weight = self.head.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each next token."""
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(SEQUENCE_LENGTH, dtype=hidden.dtype)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        logits = self.head(self.norm(hidden))[:, :-1].float()
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


class AugmentedSequences(Dataset[torch.Tensor]):
    """Random crops of fixed sequences, with some tokens masked at random."""

    def __init__(self) -> None:
        shape = SEQUENCE_COUNT, 2 * SEQUENCE_LENGTH
        self.tokens = torch.randint(VOCABULARY_SIZE, shape, generator=torch.Generator().manual_seed(0))

    def __len__(self) -> int:
        return SEQUENCE_COUNT

    def __getitem__(self, index: int) -> torch.Tensor:
        start = int(torch.randint(SEQUENCE_LENGTH, ()))
        return self.tokens[index, start : start + SEQUENCE_LENGTH] * (torch.rand(SEQUENCE_LENGTH) > 0.1)


class MovingAverage:
    """An exponential moving average with a warm-up, and no `state_dict`."""

    def __init__(self, weights: list[torch.Tensor]) -> None:
        self.averages, self.update_count = [weight.detach().clone() for weight in weights], 0

    def update(self, weights: list[torch.Tensor]) -> None:
        self.update_count += 1
        for average, weight in zip(self.averages, weights, strict=True):
            average.lerp_(weight.detach(), max(0.01, 1 / self.update_count))


def create_model(wrapper: str, width: int) -> tuple[nn.Module, list[torch.Tensor]]:
    """Return a model that computes in bfloat16, and its float32 master weights."""
    torch.manual_seed(0)
    model = GPT2(width)
    if wrapper == "ddp":
        master_weights = [parameter.detach().clone() for parameter in model.parameters()]
        return nn.parallel.DistributedDataParallel(model.bfloat16()), master_weights
    mesh, policy = init_device_mesh("cpu", (dist.get_world_size(),)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model, list(model.parameters())


def update_weights(model: nn.Module, master_weights: list[torch.Tensor], optimizer: torch.optim.AdamW) -> None:
    pairs = zip(model.parameters(), master_weights, strict=True)
    copies = [(parameter, weight) for parameter, weight in pairs if parameter is not weight]  # FSDP2 has no copies
    for parameter, master_weight in copies:
        master_weight.grad = parameter.grad.float()
    optimizer.step()
    for parameter, master_weight in copies:
        parameter.detach().copy_(master_weight)
    model.zero_grad()


@shoal.resilient
def train(wrapper: str, step_count: int, width: int) -> str:
    """Return a digest of the weights, their averages and the losses."""
    dist.init_process_group("shoal")
    rank = dist.get_rank()
    model, master_weights = create_model(wrapper, width)
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.AdamW(master_weights, 1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    average, losses, dataset = MovingAverage(master_weights), [], AugmentedSequences()
    sampler = DistributedSampler(dataset)
    batches = shoal.batches(
        DataLoader(dataset, BATCH_SIZE, sampler=sampler, num_workers=2, multiprocessing_context="fork")
    )
    for step in shoal.steps(step_count, model, optimizer, scheduler, average, batches, losses):
        start_time, tokens = time.monotonic(), next(batches)
        is_update = (step + 1) % ACCUMULATION_STEPS == 0
        if wrapper == "ddp":
            model.require_backward_grad_sync = is_update
        else:
            model.set_requires_gradient_sync(is_update)
        (loss := model(tokens)).backward()
        losses.append(loss.item())
        if is_update:
            update_weights(model, master_weights, optimizer)
            scheduler.step()
            average.update(master_weights)
        os.write(1, f"{rank} {os.getpid()} {step} {start_time} {time.monotonic()}\n".encode())
    tensors = [
        tensor.to_local() if isinstance(tensor, DTensor) else tensor for tensor in (*master_weights, *average.averages)
    ]
    dist.destroy_process_group()
    return hashlib.sha256(
        repr(losses).encode() + b"".join(tensor.detach().numpy().tobytes() for tensor in tensors)
    ).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("wrapper", choices=["ddp", "fsdp2"])
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    (args.output / os.environ["RANK"]).write_text(train(args.wrapper, args.steps, args.width))


if __name__ == "__main__":
    main()
