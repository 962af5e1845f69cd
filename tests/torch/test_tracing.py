"""Compilers, tracers, dispatch modes and tensor subclasses intercept shoal's collectives as they do Gloo's."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.support.torch_pool import all_gather_single, assert_equal_tensors, call_in_rank_order, reduce_scatter_single
from tests.torch.training import assert_parameters_close, create_model, train_model

FUNCTION_CALLS = [
    lambda group, rank, tensor, blocks, concatenated: dist.all_reduce(tensor, ReduceOp.MAX, group),
    lambda group, rank, tensor, blocks, concatenated: dist.all_reduce(
        tensor, ReduceOp.PRODUCT, group, async_op=True
    ).wait(),
    lambda group, rank, tensor, blocks, concatenated: dist.broadcast(tensor, 1, group),
    lambda group, rank, tensor, blocks, concatenated: dist.reduce(
        tensor if rank else tensor + 0, 1, ReduceOp.MIN, group
    ),
    lambda group, rank, tensor, blocks, concatenated: dist.all_gather(blocks, tensor, group),
    lambda group, rank, tensor, blocks, concatenated: all_gather_single(concatenated, tensor, group),
    lambda group, rank, tensor, blocks, concatenated: dist.gather(tensor, blocks if rank else None, 1, group),
    lambda group, rank, tensor, blocks, concatenated: dist.scatter(tensor, blocks if rank else None, 1, group),
    lambda group, rank, tensor, blocks, concatenated: dist.reduce_scatter(tensor, blocks, ReduceOp.MAX, group),
    lambda group, rank, tensor, blocks, concatenated: reduce_scatter_single(tensor, concatenated, ReduceOp.MIN, group),
    lambda group, rank, tensor, blocks, concatenated: dist.all_to_all_single(tensor, blocks[0], [1, 1], [1, 1], group),
    lambda group, rank, tensor, blocks, concatenated: (
        dist.send(tensor, 0, group, tag=3) if rank else dist.recv(tensor, 1, group, tag=3)
    ),
    lambda group, rank, tensor, blocks, concatenated: (
        dist.send(tensor, 0, group) if rank else assert_equal_tensors(dist.recv(tensor, group=group), 1)
    ),
    lambda group, rank, tensor, blocks, concatenated: dist.barrier(group),
]
CALLS = [
    *FUNCTION_CALLS,
    lambda group, rank, tensor, blocks, concatenated: group.allreduce_coalesced(blocks).wait(),
    lambda group, rank, tensor, blocks, concatenated: group.allgather_into_tensor_coalesced(
        [concatenated], [tensor]
    ).wait(),
]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operator_names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            self.operator_names.append(operator.name())
        return operator(*args, **(kwargs or {}))


class WrapperTensor(torch.Tensor):
    """A tensor with no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return operator(*tree_map_only(cls, lambda tensor: tensor.inner, args), **(kwargs or {}))


def create_operands(rank):
    tensor, *blocks = (torch.arange(2.0) + 10 * rank + index for index in range(3))
    return tensor, blocks, torch.cat(blocks)


def test_a_dispatch_mode_records_the_same_operators_as_on_gloo(run_on_torch):
    def record_operators(call, group, rank):
        tensors = create_operands(rank)
        with OperatorRecorder() as recorder:
            call(group, rank, *tensors)
        return recorder.operator_names, tensors

    def run_rank(rank):
        gloo_group = dist.new_group(backend="gloo")
        for call in CALLS:
            operator_names, tensors = record_operators(call, dist.group.WORLD, rank)
            expected_names, expected_tensors = record_operators(call, gloo_group, rank)
            assert operator_names == expected_names != []
            assert_equal_tensors(tensors, expected_tensors)

    run_on_torch(2, run_rank)


def test_a_tensor_subclass_handles_its_own_collectives(run_on_torch):
    def run_rank(rank):
        for call in CALLS:
            call(dist.group.WORLD, rank, *(expected := create_operands(rank)))
            call(dist.group.WORLD, rank, *tree_map_only(torch.Tensor, WrapperTensor, actual := create_operands(rank)))
            assert_equal_tensors(actual, expected)

    run_on_torch(2, run_rank)


def test_under_a_dispatch_mode_a_work_can_be_polled_and_a_premultiplied_sum_keeps_its_factor(run_on_torch):
    def run_rank(rank):
        tensor = torch.tensor([rank + 1.0])
        with OperatorRecorder():
            op = dist._make_nccl_premul_sum(rank + 2.0)
            work = call_in_rank_order(rank, lambda: dist.all_reduce(tensor, op, async_op=True))
            while not work.is_completed():
                pass
        return tensor.item()

    assert run_on_torch(2, run_rank) == [8, 8]


def test_fake_tensors_start_no_collective(run_on_torch):
    def run_rank(rank):
        import torch.distributed._tools.fake_collectives
        from torch._subclasses.fake_tensor import FakeTensorMode

        if rank:
            with FakeTensorMode():
                dist.all_reduce(tensor := torch.ones(4))
                all_gather_single(torch.empty(8), tensor)
                dist.barrier()
        dist.all_reduce(tensor := torch.tensor([rank + 1.0]))
        return tensor.item()

    assert run_on_torch(2, run_rank) == [3, 3]


def test_a_collective_inside_torch_func_grad_gives_the_expected_gradient(run_on_torch):
    def run_rank(rank):
        def compute_loss(weights, tensor):
            dist.all_reduce(count := (tensor > 0).sum())
            return (weights * tensor).sum() / count

        tensor = torch.tensor([1.0, rank])
        assert_equal_tensors(torch.func.grad(compute_loss)(torch.ones(2), tensor), tensor / 3)

    run_on_torch(2, run_rank)


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_a_traced_graph_still_reduces(run_on_torch, pre_dispatch):
    def run_rank(rank):
        from torch.fx.experimental.proxy_tensor import make_fx

        def run_step(tensor):
            dist.all_reduce(result := tensor * 2, ReduceOp.MAX)
            return result + 1

        return make_fx(run_step, pre_dispatch=pre_dispatch)(torch.zeros(1))(torch.tensor([rank + 1.0])).item()

    assert run_on_torch(2, run_rank) == [5, 5]


def test_compiled_code_may_call_any_function_of_torch_distributed(run_on_torch):
    def run_rank(rank):
        for call in FUNCTION_CALLS:

            def run_step(tensor, blocks, concatenated, call=call):
                call(dist.group.WORLD, rank, tensor := tensor * 2, blocks, concatenated)
                return tensor + 1, blocks, concatenated

            torch._dynamo.reset()
            assert_equal_tensors(
                torch.compile(run_step, backend="eager")(*create_operands(rank)), run_step(*create_operands(rank))
            )

    run_on_torch(2, run_rank)


@pytest.mark.parametrize("placement", ["inside DDP", "around DDP", "around FSDP2"])
def test_a_compiled_model_matches_single_process_training(run_on_torch, placement):
    def run_rank(rank):
        from torch.distributed.fsdp import fully_shard

        torch._dynamo.reset()
        if placement == "inside DDP":
            model = DDP(torch.compile(create_model(), backend="aot_eager"))
        elif placement == "around DDP":
            model = torch.compile(DDP(create_model()), backend="aot_eager")
        else:
            mesh = dist.init_device_mesh("cpu", (2,))
            model = torch.compile(fully_shard(create_model(), mesh=mesh), backend="aot_eager")
        assert_parameters_close(train_model(model, rank), train_model(create_model()))

    run_on_torch(2, run_rank)


def test_compiled_code_waits_for_an_eager_call_which_is_then_unregistered(run_on_torch):
    def run_rank(rank):
        compute_square = torch.compile(
            lambda result: functional.wait_tensor(result) * result, backend="aot_eager", fullgraph=True
        )
        count_registered_works = torch._C._distributed_c10d._get_work_registry_size
        with functional.allow_inflight_collective_as_graph_input_ctx():
            compute_square(torch.ones(2))
            initial_count, result = count_registered_works(), torch.full((2,), rank + 1.0)
            works = [dist.all_reduce(element, async_op=True) for element in result.split(1)]
            assert count_registered_works() == initial_count + 2
            del works
            gc.collect(0)
            assert_equal_tensors(compute_square(result), torch.full((2,), 9.0))
            for work in [dist.all_reduce(element, async_op=True) for element in result.split(1)]:
                work.wait()
            assert count_registered_works() == initial_count

    run_on_torch(2, run_rank)
