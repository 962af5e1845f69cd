"""Invalid arguments, and calls that differ between ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import ones
from torch.distributed import ReduceOp

import shoal
from tests.support.torch_pool import all_gather_single, assert_equal_tensors, reduce_scatter_single


def get_world():
    return dist.group.WORLD


def create_xpu_tensor():
    return ones(4).as_subclass(FakeXpuTensor)


class FakeXpuTensor(torch.Tensor):
    """A CPU tensor that reports an unsupported device."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    is_cpu, device = False, torch.device("xpu:0")


def resize_storage(view, nbytes):
    view.untyped_storage().resize_(nbytes)
    return view


def create_quantized_tensor():
    return torch.quantize_per_tensor(ones(2), 0.1, 0, torch.qint8)


INVALID_CALLS = {
    "meta input": (lambda tensor: dist.all_reduce(tensor.to("meta")), "tensor is on the device meta"),
    "meta output": (
        lambda tensor: all_gather_single(ones(8, device="meta"), tensor),
        "output_tensor is on the device meta",
    ),
    "meta in a list": (
        lambda tensor: dist.all_gather([tensor, tensor.to("meta")], ones(4)),
        "tensor_list is on the device meta",
    ),
    "xpu input": (lambda tensor: dist.all_reduce(create_xpu_tensor()), "tensor is on the device xpu"),
    "xpu send": (lambda tensor: dist.isend(create_xpu_tensor(), 1 - dist.get_rank()), "tensor is on the device xpu"),
    "xpu receive": (lambda tensor: dist.irecv(create_xpu_tensor()), "tensor is on the device xpu"),
    "short tensor_list": (lambda tensor: dist.all_gather([tensor], ones(4)), "tensor_list has 1 tensors"),
    "long input_list": (lambda tensor: dist.reduce_scatter(tensor, [ones(4)] * 3), "input_list has 3 tensors"),
    "short output list": (lambda tensor: dist.all_to_all([tensor], [ones(4)] * 2), "output_tensor_list has 1 tensors"),
    "short gather_list": (lambda tensor: dist.gather(ones(4), [tensor], dist.get_rank()), "gather_list"),
    "short scatter_list": (lambda tensor: dist.scatter(tensor, [ones(4)], dist.get_rank()), "scatter_list"),
    "too few coalesced output lists": (
        lambda tensor: dist.all_gather_coalesced([[tensor]], [ones(4)]),
        "output_tensor_lists has 1",
    ),
    "coalesced output lists of unequal length": (
        lambda tensor: dist.all_gather_coalesced([[tensor], []], [ones(4)]),
        "output_tensor_lists must",
    ),
    "all_gather dtype mismatch": (lambda tensor: all_gather_single(tensor, ones(2).int()), "output_tensor has dtype"),
    "reduce_scatter dtype mismatch": (
        lambda tensor: reduce_scatter_single(tensor, ones(8).double()),
        "input has dtype",
    ),
    "input_list dtype mismatch": (
        lambda tensor: get_world().reduce_scatter(tensor, [ones(4), ones(4).int()]),
        "input_list has dtype",
    ),
    "coalesced dtype mismatch": (
        lambda tensor: get_world().allreduce_coalesced([tensor, ones(4).int()]),
        "tensors has dtype",
    ),
    "small output": (lambda tensor: all_gather_single(tensor, ones(3)), "output_tensor has 4 elements"),
    "wrong sum of split sizes": (
        lambda tensor: dist.all_to_all_single(tensor, ones(4), [2, 2], [1, 2]),
        r"input_split_sizes \[1, 2\] add up to 3",
    ),
    "too few split sizes": (
        lambda tensor: dist.all_to_all_single(tensor, ones(4), [4], [2, 2]),
        "output_split_sizes has 1",
    ),
    "negative splits": (lambda tensor: dist.all_to_all_single(tensor, ones(4), [5, -1]), "output_split_sizes must not"),
    "indivisible row count": (lambda tensor: dist.all_to_all_single(tensor, ones(3)), "input has 3 rows"),
    "expanded output": (lambda tensor: dist.all_reduce(tensor[:1].expand(4)), "tensor is expanded"),
    "unfolded output": (
        lambda tensor: dist.all_reduce(tensor.unfold(0, 2, 1)),
        r"unfolded \(shape \[3, 2\], strides \[1, 1\]\)",
    ),
    "sparse broadcast": (lambda tensor: dist.broadcast(tensor.to_sparse(), 0), "tensor is sparse"),
    "quantized broadcast": (lambda tensor: dist.broadcast(create_quantized_tensor(), 0), "tensor is quantized"),
    "mkldnn all_reduce": (lambda tensor: dist.all_reduce(tensor.to_mkldnn()), "tensor is _mkldnn"),
    "broadcast root out of range": (lambda tensor: dist.broadcast(tensor, 2), "src=2"),
    "reduce root out of range": (lambda tensor: dist.reduce(tensor, 2), "dst=2"),
    "destination out of range": (lambda tensor: dist.isend(tensor, 2), "dst=2"),
    "source out of range": (lambda tensor: dist.irecv(tensor, 2), "src=2"),
    "duplicate split rank": (lambda tensor: get_world().split_group([0, 0, 1]), r"split_ranks \[0, 0, 1\]"),
    "bitwise op on floats": (lambda tensor: dist.all_reduce(tensor, ReduceOp.BAND), "op 'band'"),
    "average of bools": (lambda tensor: dist.all_reduce(tensor.view(torch.bool), ReduceOp.AVG), "op 'avg'"),
    "freed storage": (
        lambda tensor: dist.all_reduce(resize_storage(ones(64)[16:32], nbytes=0)),
        "tensor views a storage that has been freed",
    ),
    "shrunk storage": (
        lambda tensor: dist.broadcast(resize_storage(ones(64)[16:32], nbytes=127), 0),
        "tensor views a storage .* 127 bytes, expected at least 128",
    ),
    "shrunk storage of a strided view": (
        lambda tensor: dist.isend(resize_storage(ones(64)[::2], nbytes=251), 1 - dist.get_rank()),
        "tensor views a storage .* 251 bytes, expected at least 252",
    ),
    "two tensors": (lambda tensor: get_world().allreduce([tensor, tensor]), "tensor must be a list of one"),
    "int instead of a tensor": (lambda tensor: get_world().allreduce([3]), "tensor must be a tensor"),
    "unexpected keyword": (lambda tensor: get_world().allreduce(tensor, root=1), "unexpected argument root"),
}


@pytest.mark.parametrize("name", INVALID_CALLS)
def test_an_invalid_argument_is_named_before_any_transfer_and_the_group_stays_usable(run_on_torch, name):
    call, message = INVALID_CALLS[name]

    def run_rank(rank):
        tensor = torch.full((4,), float(rank))
        with pytest.raises((TypeError, ValueError), match=message):
            call(tensor)
        assert_equal_tensors(tensor, torch.full((4,), float(rank)))
        dist.all_reduce(tensor)
        assert_equal_tensors(tensor, ones(4))

    run_on_torch(2, run_rank)


def test_a_call_that_one_rank_rejects_is_not_matched_with_its_next_call(run_on_torch):
    def run_rank(rank):
        if rank:
            with pytest.raises(TypeError):
                dist.all_reduce(ones(1, device="meta"))
        with pytest.raises(shoal.CallMismatch, match=r"^rank 1 re(fused|jected)"):
            dist.all_reduce(ones(1))

    run_on_torch(2, run_rank, invalidates_group=True)


MISMATCHED_CALLS = {
    "length": lambda rank: dist.all_reduce(ones(1 + rank)),
    "coalesced lengths": lambda rank: dist.all_reduce_coalesced([ones(1 + rank), ones(2 - rank)]),
    "sparse shape": lambda rank: dist.all_reduce(ones(2 + rank, 3 - rank).to_sparse()),
    "average and sum": lambda rank: dist.all_reduce(ones(1).int(), ReduceOp.AVG if rank else ReduceOp.SUM),
    "sparse and dense": lambda rank: dist.all_reduce(ones(2).to_sparse() if rank else ones(2)),
}


@pytest.mark.parametrize("name", MISMATCHED_CALLS)
def test_mismatched_calls_raise_on_every_rank(run_on_torch, name):
    def run_rank(rank):
        with pytest.raises(shoal.CallMismatch):
            MISMATCHED_CALLS[name](rank)

    run_on_torch(2, run_rank, invalidates_group=True)


SHAPE_CHECKED_CALLS = {
    "all_reduce": lambda tensor, group: dist.all_reduce(tensor, group=group),
    "broadcast": lambda tensor, group: dist.broadcast(tensor, 0, group),
    "all_gather": lambda tensor, group: all_gather_single(ones(12), tensor, group),
    "reduce_scatter": lambda tensor, group: reduce_scatter_single(tensor, ones(12), group=group),
}


@pytest.mark.parametrize("name", SHAPE_CHECKED_CALLS)
def test_the_detail_debug_level_also_compares_shapes(run_on_torch, name):
    def run_rank(rank):
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        group = dist.new_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
        SHAPE_CHECKED_CALLS[name](ones(2, 3), group)
        with pytest.raises(shoal.CallMismatch, match=r"shape \[3, 2\]"):
            SHAPE_CHECKED_CALLS[name](ones(2 + rank, 3 - rank), group)

    run_on_torch(2, run_rank, invalidates_group=True)
