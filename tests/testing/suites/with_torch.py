"""A user's tests of torch, which `test_plugin.py` runs."""

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def test_early_return(process_group):
    if process_group.rank() == 0:
        dist.all_reduce(torch.ones(1))


def test_ddp(process_group):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
    model(torch.tensor([dist.get_rank() + 1.0])).backward()
    assert (dist.get_backend(), model.module.weight.grad.item()) == ("shoal", 1.5)


def test_no_default_group_without_the_fixture():
    assert not dist.is_initialized()
