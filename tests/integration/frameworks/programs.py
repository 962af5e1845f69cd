"""Programs for `shoal run --replace-gloo`. Each rank prints `<name>` for each program that passes on shoal.

Each framework runs twice. With `backend=None` it requests Gloo. With `backend="shoal"` it also uses `torch.compile`.
"""

import os
import sys

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

from tests.torch.training import (
    STEP_COUNT,
    assert_parameters_close,
    compute_loss,
    create_batch,
    create_model,
    create_optimizer,
    train_model,
)

RANK, STORE_DIRECTORY = int(os.environ["RANK"]), sys.argv[1]
stores = []  # Keeps the stores alive, or a rank might connect to a previous store just before rank 0 closes it.


def report_success(name, *groups):
    assert all(group.name() == "shoal" for group in (dist.group.WORLD, *groups))
    stores.append(dist.group.WORLD.get_group_store())
    dist.monitored_barrier()
    print(f"<{name}>", flush=True)
    dist.destroy_process_group()


def train_with_ddp(backend):
    dist.init_process_group(backend, f"file://{STORE_DIRECTORY}/{backend}", rank=RANK, world_size=2)
    assert backend is None or dist.get_backend() == backend
    assert_parameters_close(train_model(DDP(create_model()), RANK), train_model(create_model()))
    report_success(f"ddp {backend}", dist.new_group(), dist.new_group(backend="gloo"))


def check_listeners():
    """Assert that the only TCP listener is rank 0's store for the default `init_method`, on the loopback address."""
    dist.init_process_group("gloo")
    dist.barrier()
    listeners = [
        connection.laddr
        for connection in psutil.Process().net_connections("tcp")
        if connection.status == psutil.CONN_LISTEN
    ]
    assert listeners == ([] if RANK else [("127.0.0.1", int(os.environ["MASTER_PORT"]))]), listeners
    report_success("loopback")


class FakeCudaTensor(torch.Tensor):
    """A tensor whose collectives only set `FakeCudaTensor.backend` to the backend that the dispatcher selects."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        cls.backend = dist.ProcessGroup.unbox(args[1])._get_backend(torch.device("cuda"))
        return args[0], torch._C._distributed_c10d.FakeWork().boxed()


def train_with_mixed_backends():
    """Use torch's fake backend for CUDA, in place of NCCL."""
    import torch.testing._internal.distributed.fake_pg

    dist.init_process_group("cpu:gloo,cuda:fake", f"file://{STORE_DIRECTORY}/mixed", rank=RANK, world_size=2)
    assert dist.get_backend() == dist.get_backend_config() == "cpu:gloo,cuda:fake"
    single_rank_group = dist.new_group([1])
    groups = [dist.group.WORLD, dist.new_group()]
    if RANK == 1:
        groups.append(single_rank_group)
    for group in groups:
        cuda_backend, FakeCudaTensor.backend = group._get_backend(torch.device("cuda")), None
        assert isinstance(cuda_backend, torch._C._distributed_c10d.FakeProcessGroup)
        group.allreduce([torch.Tensor._make_wrapper_subclass(FakeCudaTensor, (1,), device="cuda:0")])
        assert FakeCudaTensor.backend is cuda_backend and group.describe().endswith("cuda tensors through fake")
    assert_parameters_close(train_model(DDP(create_model()), RANK), train_model(create_model()))
    assert type(dist.new_group(backend="cuda:fake")) is dist.ProcessGroup
    report_success("mixed")


def compile_if_backend_is_set(model, backend):
    torch._dynamo.reset()
    return torch.compile(model, backend="aot_eager") if backend else model


def train_with_accelerate(backend):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    if backend:
        dist.init_process_group(backend)
    accelerator, model = Accelerator(cpu=True), create_model()
    model, optimizer = accelerator.prepare(model, create_optimizer(model))
    assert_parameters_close(
        train_model(compile_if_backend_is_set(model, backend), RANK, optimizer), train_model(create_model())
    )
    assert accelerator.gather(torch.tensor([RANK])).tolist() == [0, 1]
    report_success(f"accelerate {backend}")
    AcceleratorState._reset_state(reset_partial_state=True)


def train_with_transformers(backend):
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    class ModelWithLoss(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = create_model()

        def forward(self, rows):
            return {"loss": compute_loss(self.model(rows))}

    if backend:
        dist.init_process_group(backend)
    torch._dynamo.reset()
    arguments = TrainingArguments(
        STORE_DIRECTORY,
        use_cpu=True,
        max_steps=STEP_COUNT,
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        torch_compile_backend=backend and "aot_eager",
    )
    model = ModelWithLoss()
    Trainer(
        model,
        arguments,
        train_dataset=[{"rows": row} for row in create_batch(0)],
        optimizers=(create_optimizer(model), None),
    ).train()
    assert_parameters_close(model, train_model(create_model(), batches=[create_batch(0)] * STEP_COUNT))
    report_success(f"transformers {backend}")
    AcceleratorState._reset_state(reset_partial_state=True)


def train_with_fabric(backend):
    from lightning.fabric import Fabric
    from lightning.fabric.strategies import DDPStrategy
    from torchmetrics import CatMetric, MeanMetric

    fabric = Fabric(accelerator="cpu", devices=2, strategy=DDPStrategy(process_group_backend=backend))
    fabric.launch()
    model = create_model()
    model, optimizer = fabric.setup(compile_if_backend_is_set(model, backend), create_optimizer(model))
    for step in range(STEP_COUNT):
        optimizer.zero_grad()
        fabric.backward(compute_loss(model(create_batch(step, RANK))))
        optimizer.step()
    assert_parameters_close(model, train_model(create_model()))
    assert fabric.all_reduce(torch.tensor(2 + 3 * RANK)).item() == 3
    mean_metric, cat_metric = MeanMetric(), CatMetric()
    for metric in (mean_metric, cat_metric):
        metric.update(torch.full((1 + 2 * RANK,), 4.0 * RANK))
    assert (mean_metric.compute().item(), cat_metric.compute().tolist()) == (3, [0, 4, 4, 4])
    report_success(f"fabric {backend}")


def train_with_lightning(backend):
    import lightning
    from lightning.pytorch.strategies import DDPStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            # Only the inner model is compiled, because Dynamo fails on `self.log` with any backend.
            self.model = compile_if_backend_is_set(create_model(), backend)

        def training_step(self, rows):
            self.log("rank", float(RANK), on_step=False, on_epoch=True, sync_dist=True)
            return compute_loss(self.model(rows))

        def configure_optimizers(self):
            return create_optimizer(self)

    disabled_features = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    strategy = DDPStrategy(process_group_backend=backend)
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **disabled_features)
    trainer.fit(module := Module(), (create_batch(step, RANK) for step in range(STEP_COUNT)))
    assert_parameters_close(module, train_model(create_model()))
    assert trainer.callback_metrics["rank"] == 0.5
    report_success(f"lightning {backend}")


if __name__ == "__main__":
    for backend in ("gloo", None, "cpu:gloo"):
        train_with_ddp(backend)
    train_with_mixed_backends()
    check_listeners()
    for program in (train_with_accelerate, train_with_transformers, train_with_fabric, train_with_lightning):
        for backend in (None, "shoal"):
            program(backend)
