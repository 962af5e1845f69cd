"""Complete jobs under `shoal run --replace-nccl`."""

import os
import subprocess
import sys

import pytest
import torch

with_shared_and_separate_gpus = pytest.mark.parametrize("has_separate_gpus", [False, True], ids=["shared", "NCCL"])


def run_job(rank_count, *arguments, has_separate_gpus=False, options=()):
    command = [sys.executable, "-m", "shoal", "run", "--replace-nccl", "-n", str(rank_count), *options, *arguments]
    environment = os.environ | {"SEPARATE_GPUS": "1" * has_separate_gpus}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=200)


def run_program(rank_count, *arguments, **options):
    return run_job(rank_count, "-m", "tests.torch.gpu.programs", *arguments, **options)


def test_nccl_is_replaced_and_an_out_of_range_local_rank_error_has_a_note(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import os, torch, torch.distributed as dist
dist.init_process_group("nccl")
for group in dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo,cuda:nccl"):
    print(dist.get_backend(group), group.name())
dist.destroy_process_group()
torch.cuda.device_count = lambda: 1
if os.environ["LOCAL_RANK"] == "1":
    raise RuntimeError("CUDA error: invalid device ordinal")
""")
    process = run_job(2, str(script))
    assert sorted(process.stdout.splitlines()) == ["cpu:gloo,cuda:nccl shoal"] * 2 + ["nccl shoal"] * 4, process.stderr
    assert process.stderr.count("shoal: standing in for NCCL") == 1
    assert "LOCAL_RANK is 1, but torch.cuda.device_count() is 1" in process.stderr


@pytest.mark.gpu
def test_an_out_of_range_local_rank_on_a_real_gpu_has_a_note_with_the_fix():
    process = run_program(torch.cuda.device_count() + 1, "use_local_rank_as_device")
    assert "LOCAL_RANK % torch.cuda.device_count()" in process.stderr, process.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("rank_count", "has_separate_gpus"), [(8, False), (2, True)], ids=["shared", "NCCL"])
def test_data_tensor_and_pipeline_parallelism_give_the_gradients_of_one_process(rank_count, has_separate_gpus):
    process = run_program(rank_count, "check_parallelisms", has_separate_gpus=has_separate_gpus)
    assert process.returncode == 0 and process.stdout.count("passed on nccl") == rank_count, process.stderr
    assert not has_separate_gpus or "through NCCL" in process.stdout


@pytest.mark.gpu
@with_shared_and_separate_gpus
@pytest.mark.parametrize(
    ("signal_name", "expected_error"),
    [("SIGKILL", "RankDied: rank 1 died"), ("SIGSTOP", "RankStalled: rank 1 held up")],
)
def test_no_rank_reads_the_output_of_a_call_in_which_a_peer_fails(has_separate_gpus, signal_name, expected_error):
    process = run_program(3, "fail_during_call", signal_name, has_separate_gpus=has_separate_gpus)
    assert process.returncode and not process.stdout and process.stderr.count(expected_error) >= 2, (
        process.stdout + process.stderr
    )


@pytest.mark.gpu
@with_shared_and_separate_gpus
def test_a_job_recovers_from_a_kill_during_a_call_with_bitwise_equal_weights(has_separate_gpus, tmp_path):
    outputs = []
    for _ in ("with a kill", "without"):
        arguments = "train_resiliently", str(tmp_path / "killed")
        process = run_program(3, *arguments, has_separate_gpus=has_separate_gpus, options=["--respawn", "1"])
        assert process.returncode == 0 and ("is replaced" in process.stderr) == (not outputs), process.stderr
        outputs += process.stdout.splitlines()
    assert len(outputs) == 6 and len(set(outputs)) == 1 and outputs[0].startswith("weights"), outputs
