"""Generate tokens from a small random transformer whose layers are split across ranks.

    shoal run -n 2 -m shoal.examples.tensor_parallel

Each rank holds a shard of the attention heads and of the hidden units, so a block costs two all-reduces.
"""

import argparse
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import gelu, rms_norm, scaled_dot_product_attention

VOCABULARY_SIZE = 1000
MODEL_DIM = 256
HEAD_COUNT = 8
HIDDEN_SIZE = 1024
BLOCK_COUNT = 4
PROMPT = [1, 2, 3]
LAUNCHER_VARIABLES = {"RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "FLUX_TASK_RANK", "SLURM_STEP_NUM_TASKS"}


class TransformerBlock(NamedTuple):
    """The weights of one block. Axis 0 of each indexes the heads or the hidden units, and is split across ranks."""

    query_key_value: Tensor
    attention_output: Tensor
    up_projection: Tensor
    down_projection: Tensor

    @classmethod
    def create_random(cls) -> "TransformerBlock":
        head_size = MODEL_DIM // HEAD_COUNT
        shapes = (
            (HEAD_COUNT, MODEL_DIM, 3 * head_size),
            (HEAD_COUNT, head_size, MODEL_DIM),
            (HIDDEN_SIZE, MODEL_DIM),
            (HIDDEN_SIZE, MODEL_DIM),
        )
        return cls(*(torch.randn(shape) / MODEL_DIM**0.5 for shape in shapes))

    def get_shard(self, rank: int, world_size: int) -> "TransformerBlock":
        return TransformerBlock(*(weight.tensor_split(world_size)[rank].clone() for weight in self))

    def __call__(self, x: Tensor, all_reduce: Callable[[Tensor], Tensor]) -> Tensor:
        query, key, value = (rms_norm(x, [MODEL_DIM]) @ self.query_key_value).chunk(3, dim=-1)
        attention = scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + all_reduce((attention @ self.attention_output).sum(0))
        return x + all_reduce(gelu(rms_norm(x, [MODEL_DIM]) @ self.up_projection.T) @ self.down_projection)


def sum_over_ranks(partial_sum: Tensor) -> Tensor:
    dist.all_reduce(partial_sum)
    return partial_sum


def generate_tokens(
    embeddings: Tensor, blocks: list[TransformerBlock], token_count: int, all_reduce: Callable[[Tensor], Tensor]
) -> list[int]:
    """Decode greedily. A sum has the same bits on every rank, so all select the same token with no broadcast."""
    embedding, unembedding = embeddings
    tokens = list(PROMPT)
    for _ in range(token_count):
        x = embedding[tokens]
        for block in blocks:
            x = block(x, all_reduce)
        tokens.append(int((unembedding @ x[-1]).argmax()))
    return tokens[len(PROMPT) :]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description="Generate tokens from a random transformer split across ranks.")
    parser.add_argument("--tokens", type=int, default=16, help="the number of tokens to generate (default: 16)")
    token_count = parser.parse_args().tokens
    if os.environ.keys() & LAUNCHER_VARIABLES:
        dist.init_process_group("shoal")
    else:  # No launcher: a job of one rank.
        dist.init_process_group("shoal", store=dist.HashStore(), rank=0, world_size=1)
    rank, world_size = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # Every rank gets the same weights, as from a checkpoint.
    embeddings = torch.randn(2, VOCABULARY_SIZE, MODEL_DIM)
    blocks = [TransformerBlock.create_random() for _ in range(BLOCK_COUNT)]
    shards = [block.get_shard(rank, world_size) for block in blocks]
    tokens = generate_tokens(embeddings, shards, token_count, sum_over_ranks)
    dist.destroy_process_group()

    if rank == 0:
        if tokens != generate_tokens(embeddings, blocks, token_count, lambda total: total):
            sys.exit("error: the tokens differ from a single process's")
        print("tokens:", *tokens)
        print(f"ranks: {world_size}, with the same answer as a single process")


if __name__ == "__main__":
    main()
