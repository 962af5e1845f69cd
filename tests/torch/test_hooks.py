"""torch's debugging tools on a shoal group: hooks, the NaN check, the flight recorder and result futures."""

import json
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import shoal
from shoal.torch.integration.private_api import WorkResult, c10d
from tests.support.torch_pool import (
    all_gather_single,
    assert_equal_tensors,
    call_in_rank_order,
    reduce_scatter_single,
    wait_in_store_barrier,
)

requires_hooks = pytest.mark.skipif(not hasattr(c10d, "FlightRecorderHook"), reason="this torch has no such hooks")


def make_calls(rank, group):
    """Make each kind of call on `group`, and return the output tensors."""
    tensor, flat_output = torch.tensor([rank + 1.0]), torch.zeros(2)
    outputs = [torch.zeros(1), torch.zeros(1)]
    dist.all_reduce(tensor, group=group)
    dist.broadcast(tensor, 1, group, async_op=True).wait()
    dist.reduce(tensor.clone(), 0, dist.ReduceOp.MAX, group)
    dist.all_gather(outputs, tensor + rank, group)
    all_gather_single(flat_output, tensor, group)
    reduce_scatter_single(tensor, flat_output, group=group)
    dist.all_to_all_single(flat_output, flat_output + rank, group=group)
    dist.gather(tensor, None if rank else outputs, 0, group)
    dist.scatter(tensor, outputs if rank else None, 1, group)
    dist.recv(flat_output, 0, group) if rank else dist.send(flat_output, 1, group)
    dist.barrier(group)
    return [tensor, flat_output, *outputs, functional.all_reduce(tensor, "sum", group) + 0]


@requires_hooks
def test_hooks_get_the_same_events_as_on_gloo_and_run_no_python_once_unregistered(run_on_torch):
    def run_rank(rank):
        def record_hook_events(group):
            events = []

            def record_start(call):
                shapes = [[tensor.shape for tensor in tensors] for tensors in (call.input_tensors, call.output_tensors)]
                events.append((call.name, call.async_op, call.root, shapes))

            make_calls(rank, group)
            group.register_pre_hook(1, record_start)
            group.register_post_hook(1, lambda call: events.append((call.name, call.work is not None)))
            results = make_calls(rank, group)
            group.unregister_pre_hook(1)
            dist.barrier(group)
            group.unregister_post_hook(1)
            dist.barrier(group)
            return events, results

        group = dist.new_group()
        events, results = record_hook_events(group)
        expected_events, expected_results = record_hook_events(dist.new_group(backend="gloo"))
        for event, expected_event in zip(events, expected_events, strict=True):
            assert event == expected_event, (event, expected_event)
        assert len(events) == 25  # two for each of the 12 calls, and one for the barrier that has only a post-hook
        assert_equal_tensors(results, expected_results)
        filenames = set()
        sys.setprofile(lambda frame, *_: filenames.add(frame.f_code.co_filename))
        dist.all_reduce(torch.ones(1), group=group)
        sys.setprofile(None)
        assert not [name for name in filenames if "/shoal/torch/" in name]

    run_on_torch(2, run_rank, invalidates_group=True)


@requires_hooks
def test_a_call_that_the_nan_check_rejects_is_not_matched_with_the_next_call(run_on_torch):
    def run_rank(rank):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCH_DIST_NAN_CHECK", "1")
            group = dist.new_group()
        dist.all_reduce(tensor := torch.ones(2), group=group)
        with pytest.raises(RuntimeError, match="NaN"):
            dist.all_reduce(tensor * torch.nan, group=group)
        with pytest.raises(TypeError, match="device meta"):
            dist.all_reduce(tensor.to("meta"), group=group)
        dist.all_reduce(tensor, group=group)
        assert tensor.tolist() == [4, 4]
        if rank == 0:
            with pytest.raises(RuntimeError, match="NaN"):
                dist.all_reduce(tensor * torch.nan, group=group)
        with pytest.raises(shoal.CallMismatch, match="NaN"):
            dist.all_reduce(tensor, group=group)

    run_on_torch(2, run_rank, invalidates_group=True)


@requires_hooks
@pytest.mark.parametrize(("replace_gloo", "name"), [("0", "shoal"), ("1", "gloo")])
def test_the_flight_recorder_distinguishes_completed_from_pending_calls(run_on_torch, replace_gloo, name):
    def run_rank(rank):
        def get_entries():
            entries = json.loads(c10d._dump_fr_trace_json(backend=name)).get("entries", [])
            return [(entry["profiling_name"], entry["input_sizes"], entry["state"]) for entry in entries]

        def start_call():
            work = dist.broadcast(torch.ones(3), 0, group, async_op=True)
            assert rank or get_entries()[-1] == (f"{name}:broadcast", [[3]], "scheduled")
            return work

        c10d._reset_fr_trace(name)
        dist.barrier(dist.new_group())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCH_FR_BUFFER_SIZE", "100")
            patch.setenv("SHOAL_REPLACE_GLOO", replace_gloo)
            group = dist.new_group()
        dist.all_reduce(torch.ones(2), group=group)
        call_in_rank_order(rank, start_call).wait()
        dist.barrier(group)
        expected = [("all_reduce", [[2]]), ("broadcast", [[3]]), ("barrier", [])]
        assert get_entries() == [(f"{name}:{call}", sizes, "completed") for call, sizes in expected]

    run_on_torch(2, run_rank, invalidates_group=True)


def test_the_result_future_distinguishes_success_timeout_and_other_failures(run_on_torch):
    def run_rank(rank):
        def start_call():
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future_result()
            assert rank or not future.done()
            return future

        assert WorkResult(call_in_rank_order(rank, start_call).wait()) == WorkResult.SUCCESS
        mismatched_work = dist.all_reduce(torch.ones(1 + rank), group=dist.new_group(), async_op=True)
        assert WorkResult(mismatched_work.get_future_result().wait()) == WorkResult.COMM_ERROR
        group = dist.new_group()
        dist.barrier()  # Otherwise the timeout could fail rank 1's `new_group`.
        if rank == 0:
            work = group.allreduce(torch.ones(1), timeout=timedelta(seconds=0.05))
            assert WorkResult(work.get_future_result().wait()) == WorkResult.TIMEOUT
        wait_in_store_barrier()

    run_on_torch(2, run_rank, invalidates_group=True)


@pytest.mark.skipif(not hasattr(dist, "record_comm"), reason="this torch has no record_comm")
def test_record_comm_names_the_events_of_the_calls_inside_it(run_on_torch):
    def run_rank(rank):
        with torch.autograd.profiler.profile() as profile:
            with dist.record_comm("gradients"):
                dist.all_reduce(torch.ones(1), async_op=True).wait()
            dist.barrier()
        return [event.name for event in profile.function_events if not event.name.startswith(("aten::", "profiler::"))]

    assert run_on_torch(2, run_rank) == [["gradients", "shoal:barrier"]] * 2


@pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="this torch cannot reconfigure a group")
def test_reconfiguring_raises_an_error_that_names_the_alternatives(run_on_torch):
    def run_rank(rank):
        assert not dist._supports_reconfigure()
        for call in dist._get_reconfigure_handle, lambda: dist._reconfigure(1, ["0", "1"]):
            with pytest.raises(RuntimeError, match=r"shoal backend does not support _reconfigure.*shrink_group"):
                call()

    run_on_torch(2, run_rank)
