"""The private names of torch that shoal reads, calls or overrides."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from shoal.torch.integration import private_api
from shoal.torch.methods import METHODS
from tests.support.torch_pool import assert_equal_tensors


@pytest.mark.parametrize(
    ("mixin", "base"),
    [
        (private_api.PrivateGroupMethods, dist.ProcessGroup),
        (private_api.PrivateBackendMethods, dist.ProcessGroupGloo),
        (private_api.PrivateWorkMethods, dist.Work),
    ],
)
def test_every_private_override_overrides_an_existing_method(mixin, base):
    assert [name for name in vars(mixin) if not name.startswith("__") and not hasattr(base, name)] == []


def test_every_c10d_operator_that_takes_a_group_is_forwarded_to_a_method():
    schemas = [schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("c10d::")]
    expected = {schema.name for schema in schemas if "ProcessGroup" in str(schema)}
    assert expected - {f"c10d::{method.operator_name}" for method in METHODS} == {"c10d::monitored_barrier_"}


def test_profiling_is_detected_and_an_event_lasts_until_its_future_is_done():
    assert not private_api.is_profiling()
    with torch.profiler.profile(record_shapes=True) as profiler:
        assert private_api.is_profiling()
        private_api.start_profiler_event(future := torch.futures.Future(), "event", [torch.ones(3)])
        torch.ones(1).cos()
        future.set_result(None)
    events = {event.name: event for event in profiler.events()}
    assert events["event"].input_shapes == [[3]]
    assert events["event"].time_range.end >= events["aten::cos"].time_range.end


def test_the_result_of_a_functional_collective_is_awaited_before_it_is_used(run_on_torch):
    def run_rank(rank):
        dist.all_reduce(pending_result := functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD))
        assert_equal_tensors(pending_result + 0, torch.full((2,), 4.0))

    run_on_torch(2, run_rank)


def test_the_group_reports_its_own_devices_and_backend(run_on_torch):
    def run_rank(rank):
        group, cpu_device = dist.group.WORLD, torch.device("cpu")
        backend = group._get_backend(cpu_device)
        assert group._device_types == [cpu_device] and not group._has_hooks()
        assert not (
            backend.supports_coalescing or backend.supports_time_estimate or backend.supports_tensor_alloc(cpu_device)
        )
        assert backend.options._timeout == timedelta(seconds=90)  # the timeout of `run_on_torch`'s groups
        group._enable_collectives_timing()
        initial_count = group._get_sequence_number_for_group()
        backend.allreduce([tensor := torch.tensor([rank + 1.0])]).wait()
        assert tensor.item() == 3 and backend._get_sequence_number_for_group() == initial_count + 1

    run_on_torch(2, run_rank)


def test_the_old_names_of_the_single_tensor_methods_gather_and_reduce(run_on_torch):
    def run_rank(rank):
        dist.group.WORLD._allgather_base(gathered := torch.empty(2), tensor := torch.tensor([rank + 1.0])).wait()
        dist.group.WORLD._reduce_scatter_base(tensor, gathered).wait()
        return tensor.item()

    assert run_on_torch(2, run_rank) == [2, 4]


def test_the_work_of_a_coalescing_block_waits_for_every_call_in_the_block(run_on_torch):
    def run_rank(rank):
        total, message = torch.ones(1), torch.full((300_000,), float(rank))
        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.isend(message, 0) if rank else dist.irecv(message, 1)
            dist.all_reduce(total)
        manager.wait()
        return total.item(), bool(message.all())

    assert run_on_torch(2, run_rank) == [(2, True)] * 2


def test_a_receive_from_any_source_returns_the_sender(run_on_torch):
    assert run_on_torch(2, lambda rank: dist.send(torch.ones(1), 0) if rank else dist.recv(torch.ones(1))) == [1, None]
