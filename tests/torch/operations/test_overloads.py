"""The overloads of a process group's methods, compared with the results on Gloo."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from tests.support.torch_pool import assert_equal_tensors

TIMEOUT = timedelta(seconds=60)
OVERLOADS = [
    lambda group, tensor, blocks: group.broadcast(tensor, 1),
    lambda group, tensor, blocks: group.broadcast(tensor=tensor, root=1, timeout=TIMEOUT),
    lambda group, tensor, blocks: group.broadcast([tensor]),
    lambda group, tensor, blocks: group.allreduce(tensor),
    lambda group, tensor, blocks: group.allreduce(tensor, ReduceOp.MAX, TIMEOUT),
    lambda group, tensor, blocks: group.allreduce([tensor], op=ReduceOp.PRODUCT),
    lambda group, tensor, blocks: group.allreduce(tensors=[tensor], opts=dist.AllreduceOptions()),
    lambda group, tensor, blocks: group.allreduce_coalesced(blocks),
    lambda group, tensor, blocks: (
        group.reduce(tensor, 1, ReduceOp.MAX) if group.rank() else group.reduce(tensor.clone(), root=1, op=ReduceOp.MAX)
    ),
    lambda group, tensor, blocks: group.allgather(blocks, tensor),
    lambda group, tensor, blocks: group.allgather([blocks], [tensor]),
    lambda group, tensor, blocks: group.allgather(output_tensors=blocks, input_tensor=tensor, timeout=TIMEOUT),
    lambda group, tensor, blocks: group.gather(blocks if group.rank() else [], tensor, 1),
    lambda group, tensor, blocks: group.scatter(tensor, blocks if group.rank() else [], 1),
    lambda group, tensor, blocks: group.reduce_scatter(tensor, blocks, op=ReduceOp.SUM),
    lambda group, tensor, blocks: group.alltoall_base(tensor, blocks[0], [], []),
    lambda group, tensor, blocks: group.alltoall_base(
        output=tensor, input=blocks[0], output_split_sizes=[1, 1], input_split_sizes=[1, 1]
    ),
    lambda group, tensor, blocks: (
        group.send([tensor], dstRank=0, tag=3) if group.rank() else group.recv([tensor], srcRank=1, tag=3)
    ),
    lambda group, tensor, blocks: group.barrier(),
    lambda group, tensor, blocks: group.barrier(timeout=TIMEOUT),
]


def test_every_overload_gives_the_same_result_as_on_gloo(run_on_torch):
    def run_overload(call, group):
        tensor, *blocks = (torch.arange(2.0) + 10 * group.rank() + index for index in range(3))
        call(group, tensor, blocks).wait()
        return [tensor, *blocks]

    def run_rank(rank):
        gloo_group = dist.new_group(backend="gloo")
        for call in OVERLOADS:
            assert_equal_tensors(run_overload(call, dist.group.WORLD), run_overload(call, gloo_group))

    run_on_torch(2, run_rank)
