import json
import os
import resource
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from shoal.cli import app, diagnostics
from shoal.transport.net import libucp, network_interfaces

NO_TORCH_SOURCE = "import sys; sys.modules.update(torch=None, mpi4py=None); from shoal.cli import app; app()"


def test_doctor_tests_two_ranks_without_torch_and_reports_installation_commands():
    result = subprocess.run([sys.executable, "-c", NO_TORCH_SOURCE, "doctor", "--json"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    report = json.loads(result.stdout)
    assert report["self_test"] == {"passed": True, "detail": "shared memory among 2 ranks on one host"}
    available = {name: transport["available"] for name, transport in report["engines"].items()}
    assert available == {"ucx": True, "shm": True, "gloo": False, "mpi": False, "nccl": False, "rccl": False}
    assert all(
        "pip install" in transport["reason"] for transport in report["engines"].values() if not transport["available"]
    )
    assert report["kernel_cache"]["kernels"] and report["versions"]["shoal"]
    assert report["cores"]["usable"] < 2 or report["core_distance"]["step_ns"] > 0


@pytest.fixture
def run_doctor(monkeypatch):
    """Return a function that runs the command, with a fake self-test that passes."""
    monkeypatch.setattr(diagnostics, "spawn", lambda *_, **__: [("a transport", {"cores": [0, 1], "step_ns": 200})])
    return lambda **env: CliRunner().invoke(app, ["doctor"], env=env)


def test_unavailable_transports_have_reasons_and_the_exit_code_is_0(run_doctor):
    result = run_doctor(SHOAL_SHARED_MEMORY="0", SHOAL_LINK="mpi", SHOAL_CACHE_DIR=os.devnull)
    assert result.exit_code == 0
    assert "shm: skipped, SHOAL_SHARED_MEMORY turns it off" in result.output
    assert "gloo: skipped, SHOAL_LINK" in result.output
    assert "ucx: skipped, SHOAL_LINK" in result.output
    assert "set SHOAL_CACHE_DIR" in result.output
    assert "has not run on several GPUs" in result.output
    assert torch.version.cuda or "nccl: skipped, this torch has no CUDA support" in result.output


def test_doctor_names_the_package_to_install_for_ucx(run_doctor, monkeypatch):
    monkeypatch.setattr(libucp, "load", libucp.load.__wrapped__)
    monkeypatch.setattr(libucp, "_list_library_paths", list)
    assert "pip install libucx-cu12" in run_doctor().output


def test_a_host_with_rdma_lists_the_device_and_reports_the_memlock_limit(run_doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (65536, 65536))
    monkeypatch.setattr(network_interfaces, "_RDMA_SYSFS_DIRECTORY", tmp_path)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    assert "RLIMIT_MEMLOCK" not in run_doctor().output
    (tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    assert "RLIMIT_MEMLOCK is 65536 bytes" in run_doctor().output
    assert network_interfaces.get_interface_variables("127.0.0.1")["UCX_NET_DEVICES"] == "lo,mlx5_0:1"


def test_an_invalid_setting_appears_in_the_report(run_doctor):
    assert "SHOAL_LINK must be ucx, mpi or gloo" in run_doctor(SHOAL_LINK="invalid").output


def test_the_exit_code_is_1_if_the_self_test_fails(run_doctor, monkeypatch):
    def fail_to_spawn(*_, **__):
        raise OSError("no more processes")

    monkeypatch.setattr(diagnostics, "spawn", fail_to_spawn)
    result = run_doctor()
    assert result.exit_code == 1 and "self-test: FAILED, OSError: no more processes" in result.output
