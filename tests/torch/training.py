"""A small model, its data and a training loop, to compare distributed with single-process training."""

import torch
from torch import nn

STEP_COUNT, RANK_COUNT = 4, 2


def create_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def create_batch(step, rank=None):
    """Return the rows of `step` for `rank`, or if that is None, for all ranks."""
    rows = torch.randn(4 * RANK_COUNT, 8, generator=torch.Generator().manual_seed(step))
    return rows if rank is None else rows.chunk(RANK_COUNT)[rank]


def compute_loss(output):
    return (output - 1).square().mean()


def create_optimizer(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def train_model(model, rank=None, optimizer=None, batches=None):
    optimizer = optimizer or create_optimizer(model)
    for rows in batches or (create_batch(step, rank) for step in range(STEP_COUNT)):
        optimizer.zero_grad()
        compute_loss(model(rows)).backward()
        optimizer.step()
    return model


def assert_parameters_close(model, expected_model, tolerance=1e-5):
    parameters = [
        parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter for parameter in model.parameters()
    ]
    torch.testing.assert_close(parameters, list(expected_model.parameters()), atol=tolerance, rtol=0)
