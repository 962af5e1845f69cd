"""Tests of the real `Device` that need no GPU. A CUDA build of torch has `ProcessGroupNCCL` even without a GPU."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from shoal.torch.gpu import device
from shoal.torch.gpu.device_info import DeviceInfo, get_staging_reason
from shoal.torch.integration import private_api
from tests.torch.gpu import fake_gpu


def test_the_fake_has_every_method_of_the_device():
    public_names = {name for name in vars(device.Device) if not name.startswith("_")}
    assert public_names - vars(fake_gpu.Device).keys() == set()


@pytest.mark.parametrize("name", ["ProcessGroupGloo", "ProcessGroupNCCL"])
def test_torch_backends_have_every_method_that_shoal_calls(name):
    backend = getattr(dist, name, None) or pytest.skip(f"this torch has no {name}")
    method_names = ["allreduce", "reduce", "broadcast", "alltoall_base", "send", "recv", "abort", "shutdown"]
    method_names += ["set_timeout", "eager_connect_single_device", "_start_coalescing", "_end_coalescing"]
    assert [method_name for method_name in method_names if not hasattr(backend, method_name)] == []
    assert name != "ProcessGroupNCCL" or backend.Options().config
    assert name != "ProcessGroupNCCL" or (backend.get_error and backend.Options()._timeout)
    assert dist.Work.block_current_stream
    for kind in ("all_gather", "reduce_scatter"):
        assert private_api.get_single_tensor_method(backend, kind)


@pytest.mark.parametrize("is_nccl2", [False, True])
def test_a_backend_is_created_with_the_device_and_timeout_and_without_torchs_error_handling(monkeypatch, is_nccl2):
    def construct_backend(*args, **kwargs):
        for name in ("ASYNC_ERROR_HANDLING", "DESYNC_DEBUG", "DUMP_ON_TIMEOUT", "WAIT_TIMEOUT_DUMP_MILSEC"):
            assert os.environ[f"TORCH_NCCL_{name}"] == "0"
        return mock.DEFAULT

    backend_class = mock.Mock(side_effect=construct_backend)
    torch_device = torch.device("cuda:3")
    timeout = timedelta(seconds=7)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    monkeypatch.setattr(dist, "ProcessGroupNCCL", backend_class, raising=False)
    monkeypatch.setattr(dist, "ProcessGroupNCCL2", backend_class if is_nccl2 else None, raising=False)
    with mock.patch.object(torch.cuda, "device"):
        backend = device.Device(torch_device).connect(dist.HashStore(), 0, [0, 1], "pair", timeout)
    options = backend_class.call_args.args[-1]
    assert options.config.blocking == 0 and options._timeout == timeout
    assert backend_class.call_args.kwargs == ({"device_id": torch_device} if is_nccl2 else {})
    backend.eager_connect_single_device.assert_called_once_with(torch_device)
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"


def test_a_rocm_build_has_rccl_and_not_nccl(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for module, name in ((torch.backends.cuda, "is_built"), (torch.cuda, "is_available"), (dist, "is_nccl_available")):
        monkeypatch.setattr(module, name, lambda: True)
    assert device.get_library_unavailable_reason("RCCL") is None
    assert "no CUDA support" in device.get_library_unavailable_reason("NCCL")
    monkeypatch.setenv("SHOAL_NCCL", "0")
    assert "SHOAL_NCCL" in device.get_library_unavailable_reason("RCCL")


def test_nccl_and_rccl_do_not_share_a_communicator():
    assert "RCCL" in get_staging_reason({0: DeviceInfo("a", "NCCL", None, ""), 1: DeviceInfo("b", "RCCL", None, "")})


def test_a_graph_is_found_until_it_is_deleted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    gpu, graph = device.Device(torch.device("cuda", 0)), torch.cuda.CUDAGraph()
    assert gpu.has_graphs()
    del graph
    assert not gpu.has_graphs()
