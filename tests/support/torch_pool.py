"""A pool of ranks that have imported torch, in which each task gets a default process group of the requested size."""

import itertools
import os
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from shoal.testing.rank_pool import RankPool

MAX_RANK_COUNT = 5
_ORDERING_TAG = 99

all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _GroupOptions(NamedTuple):
    size: int
    backend: str
    spare_core: bool


class TorchPool:
    """`store_directory` holds the file stores through which the ranks rendezvous."""

    def __init__(self, fork_server, store_directory):
        self._pool = RankPool(MAX_RANK_COUNT, fork_server, lambda worker: worker.rank)
        self._store_paths = (str(store_directory / str(index)) for index in itertools.count())
        self._reusable_options = None  # those of the ranks' current default group, if the next task may use it

    def run(self, size, task, *arguments, backend="shoal", invalidates_group=False, spare_core=True):
        """Return the results of `task(rank, *arguments)`. The group is reused, unless `invalidates_group`."""
        options, previous_options = _GroupOptions(size, backend, spare_core), self._reusable_options
        self._reusable_options = None
        if options != previous_options:
            self._pool.run(_replace_default_group, options, next(self._store_paths), ranks=range(size))
        results = self._pool.run(task, *arguments, ranks=range(size))
        if not invalidates_group:
            self._reusable_options = options
        return results

    def close(self):
        self._pool.close()


def _replace_default_group(rank, options, store_path):
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ["SHOAL_SPARE_CORE"] = str(int(options.spare_core))
    store, timeout = dist.FileStore(store_path), timedelta(seconds=90)
    dist.init_process_group(options.backend, store=store, rank=rank, world_size=options.size, timeout=timeout)


def assert_equal_tensors(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def wait_in_store_barrier():
    """Wait for every rank through the default group's store, with no collective. Call at most once per group."""
    store = dist.group.WORLD.get_group_store()
    store.set(f"arrived/{dist.get_rank()}", "")
    store.wait([f"arrived/{rank}" for rank in range(dist.get_world_size())])


def call_in_rank_order(rank, function):
    """Return `function()`, which rank 1 calls only after rank 0's call has returned."""
    if rank:
        dist.recv(torch.empty(1), 0, tag=_ORDERING_TAG)
    result = function()
    if not rank:
        dist.send(torch.empty(1), 1, tag=_ORDERING_TAG)
    return result
