"""Exceeding one of shoal's limits, or running out of a resource, raises on every rank."""

import importlib
import os
import resource
from contextlib import contextmanager, nullcontext

import numpy as np
import psutil
import pytest

import shoal
from shoal.comm import router
from shoal.runtime import job
from shoal.transport.shm.job_header import MAX_RANKS
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
)


def test_too_many_ranks_on_a_host_are_rejected_immediately(run_job):
    def run_rank(context):
        del os.environ["SHOAL_STORE"]
        return catch_exception(shoal.init, LONG_TIMEOUT_SECONDS, rank=0, size=MAX_RANKS + 1)

    assert f"limit of {MAX_RANKS}" in str(run_job(1, run_rank)[0])


@pytest.mark.parametrize("limited_rank", [0, 1])
def test_too_many_groups_on_one_rank_are_rejected_on_every_rank_until_one_is_closed(run_job, limited_rank):
    def run_rank(context):
        world = context.init()
        extra_group = world.split(0)
        if context.rank == limited_rank:
            set_attribute(job, "MAX_GROUPS", 2)
        error = catch_exception(world.split, 0)
        extra_group.close()
        assert_group_works(world.split(0))
        return error

    errors = run_job(3, run_rank)
    assert_faulty_ranks(errors, shoal.Error, limited_rank)
    assert all("2 groups open, which is shoal's limit" in str(error) for error in errors)


def test_too_many_queued_messages_are_rejected_long_before_the_timeout(run_job):
    def send_forever(world):
        while True:
            world.send(np.ones(8000), 0)

    def run_rank(context):
        set_attribute(router, "UNEXPECTED_LIMIT_BYTES", 1 << 20)
        world = context.init()
        return catch_exception(send_forever, world) if context.rank else catch_exception(world.barrier)

    for error in run_job(2, run_rank):
        assert isinstance(error, shoal.Deadlock)
        assert "Rank 0 has reached shoal's limit of 1 MiB of queued messages" in str(error)


@contextmanager
def limit_resource(limit_kind, headroom):
    """Limit this process to `headroom` more descriptors or bytes of address space, as `limit_kind` selects."""
    original_limits, filler_descriptors = resource.getrlimit(limit_kind), []
    if limit_kind == resource.RLIMIT_NOFILE:  # the limit bounds a descriptor's number, so fill the unused lower numbers
        max_descriptor = max(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
        while not filler_descriptors or filler_descriptors[-1] < max_descriptor:
            filler_descriptors.append(os.dup(0))
    current_usage = filler_descriptors[-1] + 1 if filler_descriptors else psutil.Process().memory_info().vms
    resource.setrlimit(limit_kind, (current_usage + headroom, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(limit_kind, original_limits)


RESOURCE_LIMITS = [
    *((resource.RLIMIT_NOFILE, headroom) for headroom in range(4)),
    *((resource.RLIMIT_AS, headroom << 20) for headroom in (0, 2, 9, 11)),
]


@pytest.mark.parametrize("limited_ranks", [[0], [1], [0, 1, 2]], ids=str)
def test_resource_exhaustion_during_initialization_raises_on_every_rank_or_on_none(run_job, limited_ranks):
    def run_rank(context, limit_kind, headroom):
        error = None
        importlib.invalidate_caches()  # as after a change to a directory of `sys.path`, which is then opened again
        with limit_resource(limit_kind, headroom) if context.rank in limited_ranks else nullcontext():
            try:
                shoal.init(LONG_TIMEOUT_SECONDS)
            except Exception as init_error:
                error = init_error
        context.synchronize_ranks()
        assert_group_works(context.init())
        return error

    for limit_kind, headroom in RESOURCE_LIMITS:
        errors = run_job(3, run_rank, limit_kind, headroom)
        if any(errors) or not headroom:
            for error in errors:
                assert isinstance(error, shoal.Error) and not isinstance(error, shoal.RankStalled), errors
                assert error.ranks and set(error.ranks) <= set(limited_ranks), errors


@pytest.mark.parametrize("limited_rank", [0, 1])
def test_a_subgroup_that_runs_out_of_memory_raises_on_every_rank_and_leaves_its_parent_usable(run_job, limited_rank):
    def run_rank(context):
        world = context.init()
        world.all_gather_object(None)
        with limit_resource(resource.RLIMIT_AS, 1 << 20) if context.rank == limited_rank else nullcontext():
            error = catch_exception(world.split, 0)
        assert_group_works(world)
        return error

    assert_faulty_ranks(run_job(3, run_rank), shoal.Error, limited_rank)
