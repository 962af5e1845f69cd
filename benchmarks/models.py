"""Complete workloads through torch.distributed: training steps, and tensor-parallel decoding."""

from collections.abc import Callable
from functools import cache
from itertools import cycle
from tempfile import TemporaryDirectory
from timeit import Timer
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from shoal.bench.case import BenchmarkCase
from shoal.bench.timing import Timing, time_statement
from shoal.bench.torch_frontend import TorchFrontend
from shoal.examples.mnist import Net

GLOBAL_BATCH_SIZE = 64
TOKEN_COUNT = 8
# A Llama model with 98M parameters.
LLAMA_CONFIG: dict[str, Any] = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "vocab_size": 8192,
}


class Workload(NamedTuple):
    run: Callable[[], object]
    count_wrong_elements: Callable[[], int]
    unit_count: int = 1  # Steps or tokens in one run.


class ModelFrontend(TorchFrontend):
    def measure_case(self, case: BenchmarkCase, budget_seconds: float) -> Timing:
        """Time `case.call`, which is "token" for decoding, or a model and a synchronization method, as in "mlp ddp"."""
        # The momentum of an inactive ReLU unit decays into denormals, which would be timed instead of the backend.
        torch.set_flush_denormal(True)
        workload = create_decoding_workload() if case.call == "token" else create_training_workload(*case.call.split())
        seconds = time_statement(self, Timer(workload.run), budget_seconds)
        return Timing(seconds / workload.unit_count, workload.count_wrong_elements())


class GlooModelFrontend(ModelFrontend):
    backend = "gloo"


def create_mlp() -> nn.Module:
    """Return a perceptron with 6.0M parameters."""
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 2080), nn.ReLU(), nn.Linear(2080, 2080), nn.ReLU(), nn.Linear(2080, 10)
    )


@cache
def create_training_workload(model_name: str, sync_method: str) -> Workload:
    rank_count = dist.get_world_size()
    torch.manual_seed(0)
    model: Any = Net() if model_name == "mnist" else create_mlp()
    if sync_method == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif sync_method == "fsdp2":
        mesh = init_device_mesh("cpu", (rank_count,))
        for module in (*(layer for layer in model.children() if list(layer.parameters())), model):
            fully_shard(module, mesh=mesh)
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, lr=0.01, momentum=0.9)
    torch.manual_seed(1 + dist.get_rank())
    batch_size = GLOBAL_BATCH_SIZE // rank_count
    batches = cycle([(torch.randn(batch_size, 1, 28, 28), torch.randint(10, (batch_size,))) for _ in range(32)])

    def run_step() -> None:
        images, labels = next(batches)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        if sync_method == "by_hand":
            works: list[Any] = [dist.all_reduce(parameter.grad, async_op=True) for parameter in parameters]
            for work, parameter in zip(works, parameters, strict=True):
                work.wait()
                parameter.grad /= rank_count
        optimizer.step()

    @torch.no_grad()
    def count_wrong_elements() -> int:
        """Count the weights that are NaN or differ from rank 0's weights. The ranks trained on different data."""
        weights = torch.cat([_get_full_tensor(parameter).flatten() for parameter in parameters])
        dist.broadcast(root_weights := weights.clone(), 0)
        return int((weights != root_weights).sum())

    return Workload(run_step, count_wrong_elements)


@cache
def create_decoding_workload() -> Workload:
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.distributed import DistributedConfig

    torch.manual_seed(0)
    reference_model: Any = LlamaForCausalLM(LlamaConfig(**LLAMA_CONFIG)).eval()
    # transformers shards a model as it loads it, so the random weights are saved and loaded again.
    with TemporaryDirectory() as directory:
        dist.broadcast_object_list(paths := [directory])
        reference_model.save_pretrained(paths[0])
        dist.barrier()
        config = DistributedConfig(tp_size=dist.get_world_size())
        model: Any = LlamaForCausalLM.from_pretrained(paths[0], distributed_config=config, dtype=torch.float32)
        dist.barrier()

    def generate_tokens(model: Any) -> torch.Tensor:
        """Decode from a prompt of one token, so that every forward pass is a decoding step."""
        return model.generate(
            torch.tensor([[5]]), min_new_tokens=TOKEN_COUNT, max_new_tokens=TOKEN_COUNT, do_sample=False
        )

    expected = generate_tokens(reference_model)
    return Workload(
        lambda: generate_tokens(model), lambda: int((generate_tokens(model) != expected).sum()), TOKEN_COUNT
    )


def _get_full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
