"""`shoal.batches`. `assert_recovers` compares a program's result with and without simulated failures."""

import multiprocessing
import random
from contextlib import suppress
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

import shoal
from tests.recovery.replay import assert_recovers, create_graph, seed_generators

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture(autouse=True)
def enable_respawn(monkeypatch):
    monkeypatch.setenv("SHOAL_RESPAWN", "1")


class AugmentedSamples:
    """A data set whose samples depend on each global random generator, and on `self.generator`."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return index + (torch.rand(()).item() + random.random() + np.random.random() + self.generator.random()) / 4


class ShuffledDataset(IterableDataset):
    def __iter__(self):
        remaining_samples = list(range(6))
        while remaining_samples:
            yield remaining_samples.pop(torch.randint(len(remaining_samples), ()))


WORKER_OPTIONS = {"num_workers": 2, "multiprocessing_context": "fork"}
LOADERS = {
    "shuffled": lambda: DataLoader(AugmentedSamples(), 2, shuffle=True),
    "own generator": lambda: DataLoader(AugmentedSamples(), 2, shuffle=True, generator=torch.Generator()),
    "distributed": lambda: DataLoader(data := AugmentedSamples(), sampler=DistributedSampler(data, 2, 1)),
    "workers": lambda: DataLoader(AugmentedSamples(), 2, shuffle=True, **WORKER_OPTIONS),
    "persistent workers": lambda: DataLoader(
        AugmentedSamples(), 2, shuffle=True, persistent_workers=True, **WORKER_OPTIONS
    ),
    "iterable dataset": lambda: DataLoader(ShuffledDataset(), 2),
    "list": lambda: list(torch.rand(3, 2)),
}


@pytest.mark.parametrize("loader_name", LOADERS)
def test_batches_resume_exactly_within_and_between_epochs(loader_name):
    def run_program(steps):
        batches, samples = shoal.batches(LOADERS[loader_name]()), []
        for _ in steps(batches, samples):
            samples.append((next(batches).tolist(), batches.epoch, torch.rand(()).item()))
        return samples

    assert_recovers(run_program, snapshot_steps=[3, 5], step_count=8)


@pytest.mark.parametrize("loader_name", ["shuffled", "distributed", "workers"])
@pytest.mark.parametrize("respawn_count", ["0", "1"])
def test_batches_equal_those_of_an_explicit_epoch_loop(monkeypatch, loader_name, respawn_count):
    monkeypatch.setenv("SHOAL_RESPAWN", respawn_count)
    seed_generators(0)
    loader, expected = LOADERS[loader_name](), []
    for epoch in range(2):
        if loader_name == "distributed":
            loader.sampler.set_epoch(epoch)
        expected += [batch.tolist() for batch in loader]
    seed_generators(0)
    assert [batch.tolist() for batch in islice(shoal.batches(LOADERS[loader_name]()), 6)] == expected


@pytest.mark.parametrize("corrupt_sample", [0, 1, 5])
@pytest.mark.parametrize("dataset_name", ["map-style", "iterable"])
def test_an_epoch_continues_and_resumes_after_a_loader_error_that_the_program_catches(dataset_name, corrupt_sample):
    def collate_samples(samples):
        if samples == [corrupt_sample]:
            raise OSError
        return samples[0]

    def run_program(steps):
        dataset = ShuffledDataset() if dataset_name == "iterable" else range(6)
        batches, samples = shoal.batches(DataLoader(dataset, collate_fn=collate_samples)), []
        for _ in steps(batches, samples):
            with suppress(OSError):
                samples.append((next(batches), batches.epoch))
        assert sorted(samples) == [
            (sample, epoch) for sample in range(6) if sample != corrupt_sample for epoch in (0, 1)
        ]
        return samples

    assert_recovers(run_program, snapshot_steps=[1, 4, 6], step_count=12)


def test_a_loader_that_outlives_the_call_returns_to_its_first_batch():
    loader = LOADERS["own generator"]()
    snapshot = create_graph(batches := shoal.batches(loader)).take_snapshot(known_blobs={})
    expected = next(batches).tolist()
    create_graph(batches := shoal.batches(loader)).restore_snapshot(snapshot)
    assert next(batches).tolist() == expected


def test_reverting_the_state_stops_the_workers_immediately():
    other_children = set(multiprocessing.active_children())
    graph = create_graph(batches := shoal.batches(LOADERS["persistent workers"]()))
    next(batches)
    workers = set(multiprocessing.active_children()) - other_children
    graph.revert_to_baseline()
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_a_snapshot_holds_no_samples():
    batches = shoal.batches(DataLoader(torch.utils.data.TensorDataset(torch.rand(1 << 18)), 2))
    graph = create_graph(batches)
    next(batches)
    assert sum(blob.nbytes for blob in graph.take_snapshot(known_blobs={}).blobs.values()) < 100_000


def test_an_iterator_an_unordered_loader_and_an_empty_loader_are_rejected():
    with pytest.raises(TypeError, match="list_iterator, expected a DataLoader"):
        shoal.batches(iter([1]))
    with pytest.raises(ValueError, match="in_order=False"):
        shoal.batches(DataLoader([1], in_order=False))
    with pytest.raises(ValueError, match="no batch in epoch 0"):
        next(shoal.batches(DataLoader([1], 2, drop_last=True)))
