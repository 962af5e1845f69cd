"""shoal against Gloo, for ranks that share one GPU: all-reduce, and an FSDP2 training step of GPT-2 small.

shoal run -n 2 -m benchmarks.gpu
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

SIZES = (4, 4 << 10, 256 << 10, 4 << 20, 16 << 20, 64 << 20, 256 << 20)
LARGE_THRESHOLD_BYTES = 4 << 20
SMALL_MIN_SPEEDUP, LARGE_MIN_SPEEDUP, STEP_MIN_SPEEDUP = 1, 10, 3  # over Gloo
LAYER_COUNT, WIDTH, HEAD_COUNT, VOCABULARY_SIZE, SEQUENCE_LENGTH = 12, 768, 12, 50257, 256


class Gpt2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY_SIZE, WIDTH), nn.Embedding(SEQUENCE_LENGTH, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, HEAD_COUNT, 4 * WIDTH, 0, "gelu", batch_first=True, norm_first=True)
            for _ in range(LAYER_COUNT)
        )
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """Return the loss of predicting each of `tokens` from those before it."""
        x = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(SEQUENCE_LENGTH, tokens.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        logits = self.norm(x[:, :-1]) @ self.tokens.weight.T
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def create_training_step(group: dist.ProcessGroup) -> Callable[[], None]:
    mesh = dist.DeviceMesh.from_group(group, "cuda")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = Gpt2(), torch.randint(VOCABULARY_SIZE, (1, SEQUENCE_LENGTH))
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    def run_step() -> None:
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def run_all_reduce(x: torch.Tensor, group: dist.ProcessGroup) -> None:
    """All-reduce `x` after a GPU kernel, as in training, so that the GPU has to switch between the processes."""
    x[:16].mul_(0.5)
    dist.all_reduce(x, group=group)


def time_calls(call: Callable[[], None], call_count: int) -> float:
    """Return the seconds per call on the slowest rank, until the result is on the device."""
    torch.cuda.synchronize()
    dist.barrier()
    start_time = time.perf_counter()
    for _ in range(call_count):
        call()
    torch.cuda.synchronize()
    dist.all_reduce(seconds := torch.tensor(time.perf_counter() - start_time), dist.ReduceOp.MAX)
    return seconds.item() / call_count


def compare_calls(
    name: str, calls: Sequence[Callable[[], None]], round_count: int, call_count: int, min_speedup: int
) -> None:
    """Print the median times of `calls`, which are shoal's and Gloo's. They alternate, so that noise affects both."""
    rounds = [[time_calls(call, call_count) for call in calls] for _ in range(1 + round_count)]  # one is a warm-up
    shoal_seconds, gloo_seconds = map(statistics.median, zip(*rounds[1:], strict=True))
    ratio = gloo_seconds / shoal_seconds
    status = "" if ratio >= min_speedup else f"  below the target of {min_speedup}x"
    if dist.get_rank() == 0:
        print(f"{name:>12} {shoal_seconds * 1e6:10.0f} {gloo_seconds * 1e6:10.0f} {ratio:8.1f}x{status}", flush=True)


def main() -> None:
    torch.cuda.set_device(0)
    dist.init_process_group("shoal")
    groups = dist.group.WORLD, dist.new_group(backend="gloo")
    for group in groups:
        dist.all_reduce(x := torch.ones(4 << 20, device="cuda"), group=group)
        assert (x == dist.get_world_size()).all()
    if dist.get_rank() == 0:
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {groups[0].describe()}")
        print(f"{'bytes':>12} {'shoal µs':>10} {'Gloo µs':>10} {'speed-up':>9}")
    for nbytes in SIZES:
        calls = [partial(run_all_reduce, torch.zeros(nbytes // 4, device="cuda"), group) for group in groups]
        round_count, call_count = (5, 10) if nbytes <= LARGE_THRESHOLD_BYTES else (3, 1)
        min_speedup = SMALL_MIN_SPEEDUP if nbytes < LARGE_THRESHOLD_BYTES else LARGE_MIN_SPEEDUP
        compare_calls(str(nbytes), calls, round_count, call_count, min_speedup)
    steps = [create_training_step(group) for group in groups]
    compare_calls("FSDP2 step", steps, round_count=3, call_count=1, min_speedup=STEP_MIN_SPEEDUP)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
