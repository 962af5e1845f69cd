"""`Work`, its futures, its timeouts and its profiler events."""

import gc
import time
import weakref
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.profiler import profile

import shoal
from shoal.core.polling import poll_until
from tests.support.torch_pool import assert_equal_tensors, call_in_rank_order, wait_in_store_barrier


@pytest.fixture(params=[True, False], ids=["spare_core", "no_spare_core"])
def run_on_torch(run_on_torch, request):
    """Run each test in both progress modes. With an idle core, the progress thread starts large calls immediately."""
    return partial(run_on_torch, spare_core=request.param)


def test_the_group_uses_the_requested_progress_mode(run_on_torch):
    idle_core_flags = run_on_torch(2, lambda rank: bool(dist.group.WORLD._communicator.process.has_idle_core))
    assert idle_core_flags == [run_on_torch.keywords["spare_core"]] * 2


def test_polling_alone_completes_a_large_message(run_on_torch):
    def run_rank(rank):
        tensor = torch.full((16 << 20,), float(rank))
        work = dist.irecv(tensor, 0) if rank else dist.isend(tensor, 1)
        while not work.is_completed():
            pass
        return bool(tensor.any())

    assert run_on_torch(2, run_rank) == [False, False]


def test_a_call_is_incomplete_until_the_peer_makes_it(run_on_torch):
    def run_rank(rank):
        def start_call():
            work = dist.all_reduce(tensor, async_op=True)
            assert rank or not (work.is_completed() or work.get_future().done())
            return work

        tensor = torch.ones(1)
        work = call_in_rank_order(rank, start_call)
        while not work.is_completed():
            pass
        assert work.is_success() and work.exception() is None and work.wait() is True
        assert_equal_tensors(work.result(), [torch.tensor([2.0])])

    run_on_torch(2, run_rank)


def test_a_future_holds_the_outputs_and_completes_without_a_wait_on_the_work(run_on_torch):
    def run_rank(rank):
        tensor, outputs = torch.tensor([rank + 1.0]), [torch.empty(1), torch.empty(1)]
        future = call_in_rank_order(rank, lambda: dist.all_gather(outputs, tensor, async_op=True).get_future())
        assert future.then(lambda done: torch.cat(done.value()).tolist()).wait() == [1, 2]
        assert_equal_tensors(dist.broadcast(tensor, 1, async_op=True).get_future().wait(), [torch.tensor([2.0])])
        assert_equal_tensors(
            (dist.irecv(tensor, 0) if rank else dist.isend(tensor * 2, 1)).get_future().wait(), [torch.tensor([4.0])]
        )
        assert dist.barrier(async_op=True).get_future().wait() == []

    run_on_torch(2, run_rank)


def test_a_call_keeps_the_memory_alive_after_the_program_releases_it(run_on_torch):
    def run_rank(rank):
        def start_call():
            tensor = torch.ones(1 << 23)
            dist.broadcast(tensor, 0, async_op=True)
            if rank == 0:
                tensor.data = torch.zeros(1)
            gc.collect()
            return tensor

        tensor = call_in_rank_order(rank, start_call if rank == 0 else lambda: torch.zeros(1 << 23))
        if rank:
            dist.broadcast(tensor, 0)
            assert tensor.all()
        dist.barrier()

    run_on_torch(2, run_rank)


def test_only_a_receive_has_a_source_rank(run_on_torch):
    def run_rank(rank):
        work = dist.isend(torch.ones(1), 0) if rank else dist.irecv(torch.empty(1))
        work.wait()
        if rank == 0:
            assert work.source_rank() == 1
            return
        with pytest.raises(RuntimeError, match="only a receive"):
            work.source_rank()

    run_on_torch(2, run_rank)


SHORT_TIMEOUT = timedelta(seconds=0.1)
CALLS_WITH_TIMEOUT = {
    "wait on a collective": lambda group: dist.all_reduce(torch.ones(1), group=group, async_op=True).wait(
        SHORT_TIMEOUT
    ),
    "wait on a receive": lambda group: dist.irecv(torch.ones(1), 1, group).wait(timeout=SHORT_TIMEOUT),
    "allreduce argument": lambda group: group.allreduce(torch.ones(1), timeout=SHORT_TIMEOUT).wait(),
    "barrier argument": lambda group: group.barrier(SHORT_TIMEOUT).wait(),
    "group.set_timeout": lambda group: (group.set_timeout(SHORT_TIMEOUT), dist.barrier(group)),
    "_set_pg_timeout": lambda group: (dist.distributed_c10d._set_pg_timeout(SHORT_TIMEOUT, group), dist.barrier(group)),
    "backend._set_default_timeout": lambda group: (
        group._get_backend(torch.device("cpu"))._set_default_timeout(SHORT_TIMEOUT),
        dist.barrier(group),
    ),
    "wait on a future": lambda group: group.barrier(timeout=SHORT_TIMEOUT).get_future().wait(),
}


@pytest.mark.parametrize("name", CALLS_WITH_TIMEOUT)
def test_a_timeout_names_the_late_rank(run_on_torch, name):
    def run_rank(rank):
        group = dist.new_group()
        dist.barrier()  # Otherwise the timeout could fail rank 1's `new_group`.
        if rank == 0:
            with pytest.raises(RuntimeError, match=r"rank 1 held up .* timeout of 0\.1 s"):
                CALLS_WITH_TIMEOUT[name](group)
        wait_in_store_barrier()

    run_on_torch(2, run_rank, invalidates_group=True)


@pytest.mark.parametrize("kind", ["collective", "receive"])
def test_a_wait_that_expires_leaves_the_call_pending(run_on_torch, kind):
    def run_rank(rank):
        def start_call():
            if kind == "collective":
                work = dist.broadcast(tensor, 1, async_op=True)
            else:
                work = dist.isend(tensor, 0) if rank else dist.irecv(tensor, 1)
            for _ in range(0 if rank else 2):
                with pytest.raises(shoal.RankStalled, match="The call is still pending") as error_info:
                    work.wait(timedelta(seconds=0.02))
                assert error_info.value.ranks == (1,)
            return work

        tensor = torch.tensor([rank + 1.0])
        call_in_rank_order(rank, start_call).wait()
        return tensor.item()

    assert run_on_torch(2, run_rank) == [2, 2]


def test_a_wait_may_have_a_longer_timeout_than_the_group(run_on_torch):
    def run_rank(rank):
        group, tensor = dist.new_group(), torch.tensor([rank + 1.0])
        if rank:
            time.sleep(0.4)
            dist.send(tensor, 0, group)
        else:
            group.set_timeout(SHORT_TIMEOUT)
            dist.irecv(tensor, 1, group).wait(timedelta(seconds=60))
        return tensor.item()

    assert run_on_torch(2, run_rank) == [2, 2]


def test_a_failed_call_reports_its_error_through_the_work_and_its_future(run_on_torch):
    def run_rank(rank):
        work = dist.all_reduce(torch.ones(1 + rank), async_op=True)
        with pytest.raises(RuntimeError, match="CallMismatch"):
            work.get_future().wait()
        assert work.is_completed() and not work.is_success() and isinstance(work.exception(), shoal.CallMismatch)

    run_on_torch(2, run_rank, invalidates_group=True)


def test_a_failed_future_is_freed_with_its_group(run_on_torch):
    def wait_for_failure(rank, group):
        tensor = torch.ones(1 + rank)
        with pytest.raises(RuntimeError, match="CallMismatch"):
            dist.all_reduce(tensor, group=group, async_op=True).get_future().wait()
        dist.destroy_process_group(group)
        return weakref.ref(tensor)

    def run_rank(rank):
        tensor_reference = wait_for_failure(rank, dist.new_group())

        def is_tensor_freed():
            gc.collect()
            return tensor_reference() is None

        assert poll_until(is_tensor_freed, timeout_seconds=10)

    run_on_torch(2, run_rank, invalidates_group=True)


def test_the_profiler_shows_each_call_with_its_shapes_until_it_is_done(run_on_torch):
    def run_rank(rank):
        def start_call():
            work = dist.broadcast(torch.ones(5), 1, async_op=True)
            torch.ones(1).cos()
            return work

        with profile(record_shapes=True) as profiler:
            dist.all_reduce(torch.ones(2, 3))
            call_in_rank_order(rank, start_call).get_future().wait()
        events = {event.name: event for event in profiler.events()}
        assert events["shoal:all_reduce"].input_shapes == [[2, 3]]
        assert ("shoal:recv" if rank else "shoal:send") in events
        assert rank or events["shoal:broadcast"].time_range.end >= events["aten::cos"].time_range.end

    run_on_torch(2, run_rank)


def test_a_receive_may_begin_in_one_profile_and_end_in_the_next(run_on_torch):
    def run_rank(rank):
        for _ in range(5):
            tensors = [torch.zeros(2) for _ in range(5)]
            with profile() as first_profiler:
                works = [] if rank else [dist.irecv(tensor, 1) for tensor in tensors]
            gc.collect(0)
            with profile() as second_profiler:
                dist.barrier()
                for tensor in tensors:
                    dist.send(tensor.fill_(1), 0) if rank else works.pop(0).wait()
            assert torch.cat(tensors).all()
            has_receive_event = [
                "shoal:recv" in {event.name for event in profiler.events()}
                for profiler in (first_profiler, second_profiler)
            ]
            assert has_receive_event == [rank == 0, False]

    run_on_torch(2, run_rank)


def test_a_call_may_outlive_the_profiler(run_on_torch):
    def run_rank(rank):
        def start_call():
            with profile():
                return dist.all_reduce(tensor, async_op=True)

        tensor = torch.ones(1)
        call_in_rank_order(rank, start_call).wait()
        return tensor.item()

    assert run_on_torch(2, run_rank) == [2, 2]
