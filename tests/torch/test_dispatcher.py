"""The calls that reach a group through torch's dispatcher."""

import gc

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.support.torch_pool import assert_equal_tensors

# Operator namespaces cannot be pickled, so the rank functions that use them are defined at module level.
c10d, functional_ops = torch.ops.c10d, torch.ops._c10d_functional


def create_boxed_sum():
    """Return SUM, the default of a new boxed op."""
    return torch.classes.c10d.ReduceOp()


# After the group and the op, an operator's integers are its root or peer rank, then a tensor index or a tag.
# 60_000 is a timeout in milliseconds.
OPERATOR_CALLS = [
    lambda group, rank, tensor, blocks, concatenated: c10d.allreduce_([tensor], group, create_boxed_sum(), None),
    lambda group, rank, tensor, blocks, concatenated: c10d.allreduce_coalesced_(
        blocks, group, create_boxed_sum(), False, 60_000
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.broadcast_([tensor], group, 1, 0),
    lambda group, rank, tensor, blocks, concatenated: c10d.reduce_(
        [tensor if rank else tensor.clone()], group, create_boxed_sum(), 1, 0
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.allgather_([blocks], [tensor], group),
    lambda group, rank, tensor, blocks, concatenated: c10d._allgather_base_(concatenated, tensor, group),
    lambda group, rank, tensor, blocks, concatenated: c10d.allgather_coalesced_(
        [[blocks[0]], [blocks[1]]], [tensor], group
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.allgather_into_tensor_coalesced_(
        [concatenated], [tensor], group
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.gather_([blocks] if rank else [], [tensor], group, 1),
    lambda group, rank, tensor, blocks, concatenated: c10d.scatter_([tensor], [blocks] if rank else [], group, 1),
    lambda group, rank, tensor, blocks, concatenated: c10d.reduce_scatter_(
        [tensor], [blocks], group, create_boxed_sum()
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d._reduce_scatter_base_(
        tensor, concatenated, group, create_boxed_sum()
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.reduce_scatter_tensor_coalesced_(
        [tensor], [concatenated], group, create_boxed_sum()
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.alltoall_base_(tensor, blocks[0], group, [1, 1], [1, 1]),
    lambda group, rank, tensor, blocks, concatenated: (
        c10d.send([tensor], group, 0, 1) if rank else c10d.recv_([tensor], group, 1, 1)
    ),
    lambda group, rank, tensor, blocks, concatenated: (
        c10d.send([tensor], group, 0, 1) if rank else c10d.recv_any_source_([tensor], group, 1)
    ),
    lambda group, rank, tensor, blocks, concatenated: c10d.barrier(tensor, group, []),
    lambda group, rank, tensor, blocks, concatenated: c10d.monitored_barrier_(tensor, group, [], 60_000, False),
]


def wait_for_result(result):
    """Wait for the boxed `Work` in an operator's `result`. Only C++ refers to it, and it must survive a collection."""
    gc.collect(0)
    if result is not None:
        dist.Work.unbox(result[1] if isinstance(result, tuple) else result).wait()


def run_operator(call, group):
    tensor, *blocks = (torch.arange(2.0) + 10 * group.rank() + index for index in range(3))
    wait_for_result(call(group.boxed(), group.rank(), tensor, blocks, concatenated := torch.cat(blocks)))
    return [tensor, *blocks, concatenated]


def call_raw_operators(rank):
    gloo_group, boxed_group = dist.new_group(backend="gloo"), dist.group.WORLD.boxed()
    for call in OPERATOR_CALLS:
        assert_equal_tensors(run_operator(call, dist.group.WORLD), run_operator(call, gloo_group))
    wait_for_result(
        c10d.alltoall_(list((output := torch.empty(2)).split(1)), [torch.tensor([float(rank)])] * 2, boxed_group)
    )
    wait_for_result(c10d.allreduce_([sparse_tensor := torch.eye(2).to_sparse()], boxed_group, create_boxed_sum(), None))
    assert_equal_tensors([output, sparse_tensor.to_dense()], [torch.arange(2.0), 2 * torch.eye(2)])


def test_raw_operators_give_the_same_results_as_on_gloo(run_on_torch):
    run_on_torch(2, call_raw_operators)


def run_functional_collectives(tensor, group):
    """Return the result of each functional collective. Adding 0 to a result waits for it."""
    return [
        functional.all_reduce(tensor, "max", group) + 0,
        functional.broadcast(tensor, 1, group) + 0,
        functional.all_gather_tensor(tensor, 0, group) + 0,
        functional.reduce_scatter_tensor(tensor, "avg", 0, group) + 0,
        functional.all_to_all_single(tensor, None, None, group) + 0,
        *(result + 0 for result in functional.all_reduce_coalesced([tensor, 2 * tensor], "sum", group)),
        *(result + 0 for result in functional.all_gather_into_tensor_coalesced([tensor, tensor[:1]], group)),
    ]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_functional_collectives_give_the_single_process_result(run_on_torch, is_compiled):
    def run_rank(rank):
        first, second = inputs = torch.tensor([[1.0, 8.0], [3.0, 4.0]])
        function = (
            torch.compile(run_functional_collectives, backend="aot_eager", fullgraph=True)
            if is_compiled
            else run_functional_collectives
        )
        expected = [first.maximum(second), second, inputs.flatten(), inputs.mean(0)[rank, None], inputs[:, rank]]
        expected += [first + second, 2 * (first + second), inputs.flatten(), inputs[:, 0]]
        assert_equal_tensors(function(inputs[rank].clone(), dist.group.WORLD), expected)

    run_on_torch(2, run_rank)


def call_in_place_operators(rank):
    group_name, tensor = dist.group.WORLD.group_name, torch.tensor([rank + 1.0])
    functional_ops.wait_tensor(
        functional_ops.all_gather_into_tensor_out(tensor, 2, group_name, out=(output := torch.empty(2)))
    )
    assert_equal_tensors(output, torch.tensor([1.0, 2.0]))
    functional_ops.wait_tensor(functional_ops.reduce_scatter_tensor_out(output, "sum", 2, group_name, out=tensor))
    functional_ops.wait_tensor(functional_ops.all_reduce_(tensor, "sum", group_name))
    assert_equal_tensors(tensor, torch.tensor([6.0]))


def test_the_functional_operators_that_compiled_code_uses_write_in_place(run_on_torch):
    run_on_torch(2, call_in_place_operators)


def exchange_messages(rank, backend):
    group_name, peer = dist.new_group(backend=backend).group_name, 1 - rank
    tensor, received = torch.tensor([float(rank)]), [torch.empty(1), torch.empty(1)]
    pending_tensors = [
        functional_ops.isend(tensor, peer, 0, group_name),
        functional_ops.irecv(received[0], peer, 0, group_name),
    ]
    pending_tensors += functional_ops.batch_p2p_ops(
        ["isend", "irecv"], [peer, peer], [1, 1], [tensor + 2, received[1]], group_name
    )
    for tensor in pending_tensors:
        functional_ops.wait_tensor(tensor)
    return torch.cat(received).tolist()


@pytest.mark.skipif(not hasattr(functional_ops, "batch_p2p_ops"), reason="this torch has no functional send")
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_functional_sends_arrive_singly_and_in_batches(run_on_torch, backend):
    assert run_on_torch(2, exchange_messages, backend) == [[1, 3], [0, 2]]
