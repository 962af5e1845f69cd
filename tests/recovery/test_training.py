"""Training programs on three ranks, with and without a failure that `--inject-failure` causes."""

import contextlib
import io
import os
import re
import signal
from pathlib import Path

import pytest

import shoal
from tests.support import jobs
from tests.support.preloading import import_modules, preload_torch, start_fork_server

RANK_COUNT = 3  # x / 3 and x * (1 / 3) round differently, so a changed averaging method is detected.
DOCS_PATH = Path(__file__).parents[2] / "docs" / "recovery.md"


def preload_frameworks():
    preload_torch()
    import_modules("accelerate", "lightning.fabric", "benchmarks.recovery.gpt2")


def run_rank(context, program, failure_step):
    """Return `program()`. Process RANK_COUNT replaces the last rank, which is killed at `failure_step` if set."""
    if context.rank == RANK_COUNT:
        context.wait_for_exit(RANK_COUNT - 1)
    rank, size = str(min(context.rank, RANK_COUNT - 1)), str(RANK_COUNT)
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(SHOAL_RESPAWN=str(int(bool(failure_step))), SHOAL_INJECT_FAILURE=str(failure_step or ""))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    return program()


@pytest.fixture(scope="module")
def assert_equal_results():
    def compare_runs(program, failure_step):
        expected = jobs.run_job(fork_server, RANK_COUNT, run_rank, program, None)
        *survivor_results, killed_exit_code, replacement_result = jobs.run_job(
            fork_server, RANK_COUNT + 1, run_rank, program, failure_step
        )
        assert killed_exit_code == -signal.SIGKILL
        assert all(expected) and [*survivor_results, replacement_result] == expected

    with contextlib.closing(start_fork_server(preload_frameworks, SHOAL_RESPAWN="1")) as fork_server:
        yield compare_runs


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_gpt2_survives_a_kill_during_gradient_accumulation(assert_equal_results, wrapper):
    def run_program():
        from benchmarks.recovery.gpt2 import train

        return train(wrapper, step_count=10, width=8)

    assert_equal_results(run_program, failure_step=8)


@pytest.mark.parametrize("framework", ["Accelerator", "Fabric"])
def test_the_examples_in_the_docs_survive_a_kill(assert_equal_results, framework):
    examples = re.findall(r"^```python\n(.*?)^```", DOCS_PATH.read_text(), re.M | re.S)
    [code] = [example for example in examples if framework in example]

    def run_program():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(code, {"__name__": "example"})
        return output.getvalue()

    assert_equal_results(run_program, failure_step=18)


def test_power_sgd_bucket_views_and_a_sharded_optimizer_survive_a_kill(assert_equal_results):
    @shoal.resilient
    def run_program():
        import torch
        from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook
        from torch.distributed.optim import ZeroRedundancyOptimizer
        from torch.nn.parallel import DistributedDataParallel

        torch.distributed.init_process_group("shoal")
        torch.manual_seed(torch.distributed.get_rank())
        network = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4))
        model = torch.nn.Sequential(
            DistributedDataParallel(network),
            DistributedDataParallel(torch.nn.Linear(4, 9), gradient_as_bucket_view=True),
            DistributedDataParallel(torch.nn.Linear(9, 9), gradient_as_bucket_view=True, find_unused_parameters=True),
        )
        model[0].register_comm_hook(PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=1), powerSGD_hook)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        for _ in shoal.steps(12, model, optimizer):
            optimizer.zero_grad(set_to_none=False)
            model(torch.randn(16, 8)).square().mean().backward()
            optimizer.step()
        torch.distributed.destroy_process_group()
        return [parameter.tolist() for parameter in model.parameters()]

    assert_equal_results(run_program, failure_step=10)
