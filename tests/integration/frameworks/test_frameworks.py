"""Unmodified programs under `shoal run --replace-gloo`. One job runs all, and prints `<name>` for each success."""

import os
import subprocess
import sys

import pytest

from tests.support.preloading import REPOSITORY_ROOT

FRAMEWORKS = ("accelerate", "transformers", "fabric", "lightning")
TRAINING_PROGRAMS = [
    *(f"ddp {backend}" for backend in ("gloo", None, "cpu:gloo")),
    *(f"{framework} {backend}" for framework in FRAMEWORKS for backend in (None, "shoal")),
]


@pytest.fixture(scope="module")
def completed_job(tmp_path_factory):
    launcher = [sys.executable, "-m", "shoal", "run", "--replace-gloo", "-n", "2"]
    command = [*launcher, "-m", "tests.integration.frameworks.programs", tmp_path_factory.mktemp("stores")]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


@pytest.mark.parametrize("program", TRAINING_PROGRAMS)
def test_an_unmodified_program_uses_shoal_and_matches_single_process_training(completed_job, program):
    assert completed_job.stdout.count(f"<{program}>") == 2


def test_other_devices_keep_their_backends_when_gloo_is_replaced(completed_job):
    assert completed_job.stdout.count("<mixed>") == 2


def test_the_replacement_of_gloo_is_logged_once(completed_job):
    assert completed_job.stderr.count("standing in for Gloo") == 1


def test_a_job_on_one_host_listens_only_on_loopback_addresses(completed_job):
    assert completed_job.stdout.count("<loopback>") == 2
