"""A pool of ranks that keep NumPy groups of every size open between tests."""

import os
import secrets
from contextlib import contextmanager

import numpy as np

import shoal
from shoal.comm.progress import MAX_CHUNK_BYTES
from shoal.testing.rank_pool import RankPool
from tests.support.assertions import LONG_TIMEOUT_SECONDS, set_attribute

MAX_RANK_COUNT = 5
SMALL_PEER_BUFFER_BYTES = 64
_ORDERING_TAG = 99


class NumpyPool:
    def __init__(self, fork_server):
        job_token = secrets.token_hex()
        self._pool = RankPool(MAX_RANK_COUNT, fork_server, lambda worker: _RankGroups(worker.rank, job_token))

    def run(self, size, task, *arguments, peer_buffer_bytes=None, new_group=False, spare_core=True):
        """Return the results of `task(group, *arguments)` on a group of `size` ranks.

        With `peer_buffer_bytes=SMALL_PEER_BUFFER_BYTES`, short arrays take many chunks. A task that makes its group
        fail, or closes it, needs `new_group=True`. `spare_core` is whether shoal assumes an idle core.
        """
        options = size, peer_buffer_bytes, new_group, spare_core
        return self._pool.run(_RankGroups.run_task, task, arguments, *options, ranks=range(size))

    def close(self):
        self._pool.close()


class _RankGroups:
    def __init__(self, rank, job_token):
        os.environ.update(SHOAL_JOB=job_token, RANK=str(rank), WORLD_SIZE=str(MAX_RANK_COUNT))
        self._world = shoal.init(LONG_TIMEOUT_SECONDS)
        # A group caches call parameters that depend on its buffer size, so each size has its own groups.
        self._groups = {
            (size, peer_buffer_bytes): self._world.split(0 if rank < size else None)
            for size in range(1, MAX_RANK_COUNT + 1)
            for peer_buffer_bytes in (None, SMALL_PEER_BUFFER_BYTES)
        }

    def run_task(self, task, arguments, size, peer_buffer_bytes, new_group, spare_core):
        set_attribute(self._world._comm.process, "has_idle_core", spare_core)
        set_attribute(self._world._comm.process, "max_chunk_bytes", peer_buffer_bytes or MAX_CHUNK_BYTES)
        if not new_group:
            return task(self._groups[size, peer_buffer_bytes], *arguments)
        with self._groups[size, peer_buffer_bytes].split(0) as group:
            return task(group, *arguments)


@contextmanager
def delay_other_ranks(group, first_rank=0):
    """Run the `with` block on `first_rank` before the other ranks, so that the calls it starts remain pending."""
    if group.rank != first_rank:
        group.recv(np.empty(0), first_rank, tag=_ORDERING_TAG)
    yield
    if group.rank == first_rank:
        for peer in set(range(group.size)) - {first_rank}:
            group.send(np.empty(0), peer, tag=_ORDERING_TAG)
