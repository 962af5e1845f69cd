"""Training state that `state_dict` omits. `assert_recovers` compares results with and without simulated failures."""

import copy
import threading
from collections import deque

import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

from tests.recovery.replay import assert_recovers, create_graph


def create_network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))


def train_step(network, optimizer, dtype=torch.float32):
    optimizer.zero_grad()
    (loss := network(torch.randn(8, 4, dtype=dtype)).square().mean()).backward()
    optimizer.step()
    return loss


def list_values(*modules):
    return [(tensor.dtype, tensor.tolist()) for module in modules for tensor in module.state_dict().values()]


def test_layers_groups_and_parameters_that_steps_add_or_unfreeze_are_restored():
    def run_program(steps):
        network = create_network()
        network[0].requires_grad_(False)
        optimizer = torch.optim.Adam(network[3].parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
        for step in steps(network, optimizer, scheduler):
            if step == 0:
                scheduler.step = lambda: None
                network[2].eval()
                optimizer.add_param_group({"params": network[0].requires_grad_().parameters()})
            if step == 2:
                network.append(nn.Linear(1, 1))
                optimizer.add_param_group({"params": network[4].parameters(), "lr": 0.1})
            train_step(network, optimizer)
            scheduler.step()
        return list_values(network)

    assert_recovers(run_program)


def test_master_weights_counters_metrics_and_accumulated_gradients_are_restored():
    def run_program(steps):
        network = create_network().bfloat16()
        optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
        ema_network, metric = copy.deepcopy(network), torchmetrics.MetricCollection([torchmetrics.CatMetric()])
        ema_network.update_count, history = 0, []
        sobol, generator = torch.quasirandom.SobolEngine(4, scramble=True), torch.Generator()
        for step in steps(network, optimizer, scheduler, ema_network, metric, sobol, generator, history):
            inputs = sobol.draw(8) + torch.rand(8, 4, generator=generator)
            (loss := network(inputs.bfloat16()).square().mean()).backward()
            metric.update(loss.detach().float()), history.append(loss)
            if step % 2:
                optimizer.step(), scheduler.step()
                ema_network.update_count += 1
                for weight, ema_weight in zip(network.parameters(), ema_network.parameters(), strict=True):
                    master_weight = optimizer.state[weight].setdefault("master", weight.detach().float())
                    weight.data = master_weight.sub_(weight.grad, alpha=2**-12).bfloat16()
                    ema_weight.detach().lerp_(weight.detach(), 1 / ema_network.update_count)
                optimizer.zero_grad()
        master_weights = [state["master"].tolist() for state in optimizer.state.values()]
        return list_values(network, ema_network), master_weights, metric.compute()["CatMetric"].tolist(), len(history)

    assert_recovers(run_program)


def test_hooks_that_steps_add_or_remove_are_restored():
    def run_program(steps):
        network = create_network()
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        handle = network[0].register_forward_hook(lambda module, inputs, output: output + 1)
        for step in steps(network, optimizer):
            if step == 0:
                network[0].register_forward_hook(lambda module, inputs, output, scale=3: output**scale)
                network[3].weight.register_hook(lambda gradient: gradient * 2)
            if step == 5:
                handle.remove()
            train_step(network, optimizer)
        return list_values(network)

    assert_recovers(run_program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "create_module",
    [
        lambda: nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d()),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: torch.compile(create_network(), backend="eager"),
    ],
    ids=["lazy", "parametrized", "weight_norm", "compiled"],
)
def test_lazy_parametrized_and_compiled_modules_are_restored(create_module):
    def run_program(steps):
        module = create_module()
        optimizer = torch.optim.AdamW(module.parameters())
        for _ in steps(module, optimizer):
            train_step(module, optimizer)
        return list_values(module)

    assert_recovers(run_program)


def test_sparse_gradients_and_conjugate_strided_empty_and_meta_tensors_are_restored():
    def run_program(steps):
        embedding, tensors = nn.Embedding(5, 2, sparse=True), []
        optimizer = torch.optim.SGD(embedding.parameters(), 0.1, momentum=0.9)
        for step in steps(embedding, optimizer, tensors):
            embedding(torch.tensor([step % 5])).square().sum().backward()
            optimizer.step()
            values = torch.randn(2, 3, 2, 2, dtype=torch.complex64)
            tensors += values.conj(), values.conj().imag, values.to(memory_format=torch.channels_last), values[1:, 2]
            tensors += torch.empty(0, 3), torch.ones(2, device="meta"), torch.ones(1).expand(4), torch.tensor(step)
        return list_values(embedding), repr(tensors), [tensor.stride() for tensor in tensors]

    assert_recovers(run_program)


def test_arrays_and_tensors_still_share_memory_after_a_restore():
    def run_program(steps):
        state = {}
        for step in steps(state):
            if step == 0:
                array, tensor = np.zeros(40), torch.zeros(40)
                state.update(from_array=torch.from_numpy(array[20:]), array=array)
                state.update(from_tensor=tensor.numpy()[20:], tensor=tensor)
            state["array"] += state["from_array"].sum().item() + 1
            state["tensor"] += float(state["from_tensor"].sum()) + 1
        return repr(state)

    assert_recovers(run_program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("worker_count", [0, 1])
def test_a_stateful_loader_resumes(worker_count):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def run_program(steps):
        start_method = "fork" if worker_count else None
        loader = StatefulDataLoader(range(20), 2, True, num_workers=worker_count, multiprocessing_context=start_method)
        iterator, samples = None, []
        for _ in steps(loader, samples):
            iterator = iterator or iter(loader)
            samples += next(iterator).tolist()
        return samples

    assert_recovers(run_program)


def test_the_iterator_of_a_data_loader_is_rejected_with_its_path():
    loader = DataLoader(range(4), num_workers=1, persistent_workers=True, multiprocessing_context="fork")
    iter(loader)
    with pytest.raises(TypeError, match=r'state\[0\]\["loader"\]\._iterator, .*shoal.batches'):
        create_graph({"loader": loader})


def test_locks_that_steps_add_to_a_module_are_restored():
    def run_program(steps):
        network = create_network()
        network.locks = []
        for step in steps(network):
            network.locks.append(threading.RLock() if step % 2 else threading.Lock())
            network.last_locks = tuple(network.locks[-2:])
        return [(type(lock), lock in network.last_locks) for lock in network.locks]

    assert_recovers(run_program)


@pytest.mark.parametrize("create_value", [threading.Event, threading.Thread, lambda: (item for item in "ab")])
@pytest.mark.parametrize(
    "wrap_value",
    [lambda x: x, lambda x: [x], lambda x: (x,), lambda x: {x}, lambda x: {"key": x}, lambda x: deque([x])],
    ids=["attribute", "list", "tuple", "set", "dict", "deque"],
)
def test_an_uncapturable_object_that_a_step_adds_to_a_module_is_rejected(create_value, wrap_value):
    graph = create_graph(network := create_network())
    network[0].extra = wrap_value(create_value())
    with pytest.raises(TypeError, match=r"cannot capture state\[0\]\[0\]\.extra"):
        graph.take_snapshot(known_blobs={})


def test_a_hook_that_a_step_binds_to_a_new_handle_is_rejected():
    graph = create_graph(network := create_network())
    stream = torch.Stream("cpu")
    network.register_forward_hook(lambda *_: stream.synchronize())
    with pytest.raises(TypeError, match=r"cannot capture state\[0\]\._forward_hooks"):
        graph.take_snapshot(known_blobs={})


def test_a_generator_in_a_module_is_rejected_before_the_first_step():
    network = create_network()
    network.scales = (0.9**step for step in range(9))
    with pytest.raises(TypeError, match=r"cannot capture state\[0\]\.scales, an object of class generator"):
        create_graph(network)


def test_a_module_may_create_a_stream_and_a_compiled_function_on_first_use():
    def run_program(steps):
        network = create_network()
        network.stream = network.activation = None
        outputs = []
        for _ in steps(network, outputs):
            network.stream = network.stream or torch.Stream("cpu")
            network.activation = network.activation or torch.compile(torch.tanh, backend="eager")
            outputs.append(network.activation(torch.randn(2)).tolist())
        return outputs

    assert_recovers(run_program)


def test_a_tensor_still_shares_the_memory_of_a_bytearray_after_a_restore():
    def run_program(steps):
        state = {}
        for step in steps(state):
            if step == 0:
                state["bytes"] = bytearray(16)
                state["tensor"] = torch.frombuffer(state["bytes"], dtype=torch.int32, offset=4)
            state["tensor"] += step
        return state["bytes"]

    assert_recovers(run_program)
