"""The decoder: compiled code that starts a call from the cached plan of an earlier call with equal dtypes and options.

Its results must agree with the slow path, which validates every argument in Python.
"""

import sys
from contextlib import contextmanager
from datetime import timedelta
from itertools import chain

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.distributed_c10d import AllgatherOptions

import shoal
from shoal.torch.operations import validation
from tests.support.decoder_check import compare_decoder
from tests.support.reference_counts import assert_no_leaks
from tests.support.torch_pool import (
    all_gather_single,
    assert_equal_tensors,
    call_in_rank_order,
    reduce_scatter_single,
    wait_in_store_barrier,
)


def create_input(rank, rows_per_rank, dtype=torch.float32):
    return (torch.arange(6 * rows_per_rank).view(-1, 3) * (rank + 1) % 7).to(dtype)


def copy_noncontiguous(tensor):
    """Return a copy of the matrix `tensor` whose elements are neither adjacent nor in row-major order."""
    return tensor.new_empty(*tensor.shape[::-1], 2)[..., 1].t().copy_(tensor)


def iterate_calls(rank, rows_per_rank, dtype, async_op, copy):
    """Make each kind of call on two ranks, with tensors that `copy` returns. Yield `(work, outputs, expected)`."""
    first_input, second_input = inputs = [create_input(peer, rows_per_rank, dtype) for peer in range(2)]
    own_input, total, options = copy(inputs[rank]), first_input + second_input, {"async_op": async_op}

    def allocate_like(*tensors):
        return [copy(torch.full_like(tensor, -1)) for tensor in tensors]

    yield dist.all_reduce(output := copy(own_input), **options), [output], [total]
    yield dist.all_reduce(output := copy(own_input), ReduceOp.MAX, **options), [output], [torch.maximum(*inputs)]
    for root in range(2):
        yield dist.broadcast(output := copy(own_input), root, **options), [output], [inputs[root]]
    yield dist.reduce(output := copy(own_input), 1, **options), [output], [total if rank else first_input]
    outputs = allocate_like(*(expected := [torch.cat(inputs)]))
    yield all_gather_single(*outputs, own_input, **options), outputs, expected
    outputs = allocate_like(*(expected := [total.chunk(2)[rank]]))
    yield reduce_scatter_single(*outputs, own_input, **options), outputs, expected
    for splits in None, [len(own_input) - 1, 1], [0, len(own_input)]:
        blocks = [[*map(copy, tensor.split(splits or rows_per_rank))] for tensor in inputs]
        outputs = allocate_like(*(expected := [torch.cat([blocks[0][rank], blocks[1][rank]])]))
        work = dist.all_to_all_single(*outputs, own_input, splits and [splits[rank]] * 2, splits, **options)
        yield work, outputs, expected
        outputs = allocate_like(*(expected := [blocks[0][rank], blocks[1][rank]]))
        yield dist.all_to_all(outputs, blocks[rank], **options), outputs, expected
        outputs = allocate_like(*(expected := [blocks[0][rank] + blocks[1][rank]]))
        yield dist.reduce_scatter(*outputs, blocks[rank], **options), outputs, expected
        outputs = allocate_like(*(expected := [blocks[1][rank]]))
        yield dist.scatter(*outputs, blocks[1] if rank else None, 1, **options), outputs, expected
        outputs = allocate_like(*(expected := [blocks[0][0], blocks[1][1]]))
        yield dist.all_gather(outputs, blocks[rank][rank], **options), outputs, expected
        outputs = allocate_like(*(expected := expected * rank))
        yield dist.gather(blocks[rank][rank], outputs or None, 1, **options), outputs, expected
    outputs = allocate_like(own_input) * 2  # outputs that overlap are written in rank order
    yield dist.all_gather(outputs, own_input, **options), outputs, [second_input] * 2
    for source in 0, None:
        output = copy(own_input)
        work = dist.irecv(output, source, tag=rows_per_rank) if rank else dist.isend(output, 1, tag=rows_per_rank)
        yield work if async_op else work.wait() and None, [output], [first_input]
    yield dist.barrier(**options), [], []


def iterate_coalesced_calls(rank, rows_per_rank, dtype, async_op, copy):
    """Like `iterate_calls`, for the coalesced methods of the group."""
    batches = [[create_input(peer, rows, dtype) + rows for rows in (rows_per_rank, 0, 2)] for peer in range(2)]
    group, totals = dist.group.WORLD, [first + second for first, second in zip(*batches, strict=True)]

    def call_method(name, options_type, *arguments):
        options = options_type()
        options.asyncOp = async_op
        return getattr(group, name)(*arguments, options)

    inputs, outputs = [*map(copy, batches[rank])], [*map(copy, batches[rank])]
    yield call_method("allreduce_coalesced", dist.AllreduceCoalescedOptions, outputs), outputs, totals
    expected = [total[len(total) // 2 * rank :][: len(total) // 2] for total in totals]
    outputs = [copy(-tensor) for tensor in expected]
    yield call_method("reduce_scatter_tensor_coalesced", dist.ReduceScatterOptions, outputs, inputs), outputs, expected
    expected = [torch.cat(pair) for pair in zip(*batches, strict=True)]
    outputs = [copy(-tensor) for tensor in expected]
    yield call_method("allgather_into_tensor_coalesced", AllgatherOptions, outputs, inputs), outputs, expected
    for length in 1, 3:
        lists = [[copy(-tensor) for tensor in batch[:length]] for batch in batches]
        work = call_method("allgather_coalesced", AllgatherOptions, lists, inputs[:length])
        yield work, lists[0] + lists[1], batches[0][:length] + batches[1][:length]


def check_calls(calls, async_op):
    """Check the results of `calls`, and return their number."""
    call_count = 0
    for work, outputs, expected in calls:
        assert (work is not None) == async_op
        if work:
            assert [*map(id, work.result())] == [*map(id, outputs)]
        for output, expected_output in zip(outputs, expected, strict=True):
            assert_equal_tensors(output, expected_output)
        call_count += 1
    return call_count


@contextmanager
def record_validators():
    """Yield the set of the functions of `validation` that run within the context."""
    names = set()
    sys.setprofile(lambda frame, *_: frame.f_globals is vars(validation) and names.add(frame.f_code.co_name))
    try:
        yield names
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_repeated_call_of_any_shape_skips_validation_and_agrees_with_the_slow_path(run_on_torch, async_op):
    def run_rank(rank):
        def check_all_calls(rows_per_rank, dtype, copy):
            # A coalesced call's signature includes its tensors' lengths, so only their strides vary.
            calls = iterate_calls(rank, rows_per_rank, dtype, async_op, copy)
            return check_calls(chain(calls, iterate_coalesced_calls(rank, 3, dtype, async_op, copy)), async_op)

        def copy_contiguous(tensor):
            return tensor.clone(memory_format=torch.contiguous_format)

        for dtype in torch.float32, torch.bfloat16, torch.int64:
            with record_validators() as validators:
                check_all_calls(1, dtype, copy_contiguous)
            assert "build_all_reduce" in validators
            with record_validators() as validators:
                check_all_calls(5, dtype, copy_noncontiguous)
                check_all_calls(3000, dtype, copy_noncontiguous if rank else copy_contiguous)
            assert not validators
            with compare_decoder(dist.group.WORLD._communicator) as checker:
                call_count = check_all_calls(4, dtype, copy_contiguous) + check_all_calls(2, dtype, copy_noncontiguous)
            assert checker.compared_count == call_count

    run_on_torch(2, run_rank, invalidates_group=True)


def test_a_cached_plan_is_not_applied_to_conjugate_sparse_or_scaled_inputs(run_on_torch):
    def run_rank(rank):
        def check_all_reduce(tensor, expected, op=ReduceOp.SUM):
            dist.group.WORLD.allreduce([tensor], op).wait()
            assert_equal_tensors(tensor.resolve_conj().resolve_neg().to_dense(), expected)

        complex_tensor, matrix = torch.tensor([1 + 2j]), create_input(0, 1).t()
        for _ in range(2):
            check_all_reduce(torch.ones(1), torch.tensor([2.0]))
            check_all_reduce(complex_tensor.clone(), 2 * complex_tensor)
            check_all_reduce(
                complex_tensor.clone().conj().imag if rank else complex_tensor.clone().imag, torch.zeros(1)
            )
            check_all_reduce(complex_tensor.clone().conj() if rank else complex_tensor.clone(), torch.tensor([2 + 0j]))
            check_all_reduce(matrix.clone() if rank else matrix.contiguous(), 2 * matrix)
            check_all_reduce(torch.ones(1), torch.tensor([6.0]), dist._make_nccl_premul_sum(3.0))
            check_all_reduce(torch.tensor([rank + 2]), torch.tensor([2]), ReduceOp.AVG)
            check_all_reduce(torch.eye(2).to_sparse(), 2 * torch.eye(2))
            check_all_reduce((original := torch.ones(1))._lazy_clone(), torch.tensor([2.0]))
            assert original.item() == 1

    run_on_torch(2, run_rank)


def test_invalid_arguments_are_rejected_although_a_similar_valid_call_has_cached_a_plan(run_on_torch):
    def run_rank(rank):
        tensor = torch.ones(4)
        dist.all_reduce(view := torch.ones(8)[4:])
        view.untyped_storage().resize_(31)  # one byte too few
        all_gather_single(torch.empty(8), tensor)
        dist.all_to_all_single(torch.empty(4), tensor, [2, 2], [2, 2])
        dist.all_gather([torch.empty(4), torch.empty(4)], tensor)
        dist.all_reduce(strided_view := torch.ones(8)[::2])
        strided_view.untyped_storage().resize_(27)  # one byte too few
        group, options = dist.group.WORLD, AllgatherOptions()
        group.allgather_coalesced([[torch.empty(4)] * 2] * 2, [tensor] * 2, options).wait()
        for call in (
            lambda: dist.all_reduce(view),
            lambda: dist.all_reduce(strided_view),
            lambda: dist.all_reduce(torch.ones(6).unfold(0, 3, 2)),
            lambda: dist.all_gather([torch.empty(4)], tensor),
            lambda: dist.all_gather([torch.empty(4), torch.empty(4), torch.empty(0)], tensor),
            lambda: dist.all_gather([torch.empty(3), torch.empty(3)], tensor),
            lambda: dist.all_gather([torch.empty(4), view], tensor),
            lambda: dist.all_gather([torch.empty(4), torch.empty(1).expand(4)], tensor),
            lambda: group.allgather([[torch.empty(4), torch.empty(4).int()]], [tensor], options),
            lambda: group.allgather([[torch.empty(4), None]], [tensor], options),
            lambda: group.allgather_coalesced([[torch.empty(4)] * 4], [tensor] * 2, options),
            lambda: group.allgather_coalesced([[torch.empty(4)], [torch.empty(4)] * 3], [tensor] * 2, options),
            lambda: dist.all_reduce(tensor.to("meta")),
            lambda: dist.all_reduce(tensor[:1].expand(4)),
            lambda: all_gather_single(torch.empty(7), tensor),
            lambda: all_gather_single(torch.empty(8).int(), tensor),
            lambda: dist.all_to_all_single(torch.empty(1, 4), tensor),
            lambda: dist.all_to_all_single(torch.empty(2, 2), tensor, [2, 2], [2, 2]),
            lambda: dist.all_to_all_single(torch.empty(4), tensor, [2, 2], [2, 1]),
        ):
            with pytest.raises((TypeError, ValueError)):
                call()
        dist.all_reduce(tensor)
        return tensor.tolist()

    assert run_on_torch(2, run_rank) == [[2] * 4] * 2


def test_the_entry_points_leak_no_references_on_any_path(run_on_torch):
    def run_rank(rank):
        group, tensor, output, splits = dist.group.WORLD, torch.zeros(4), torch.zeros(4), [4]
        shrunk_view = torch.zeros(8)[4:]
        shrunk_view.untyped_storage().resize_(20)
        blocking_options, options = dist.AllreduceOptions(), dist.AllToAllOptions()
        blocking_options.asyncOp = False
        coalesced_options = dist.AllreduceCoalescedOptions()
        operands = tensor, output, shrunk_view
        storages = [operand.untyped_storage() for operand in operands]
        tracked_objects = [*operands, *storages, splits, options, blocking_options, tensor.dtype, group._communicator]
        for call, error_type in [
            (lambda: group.allreduce([tensor], blocking_options), None),
            (lambda: group.allreduce([tensor], opts=blocking_options), None),
            (lambda: group.alltoall_base(output, tensor, splits, splits, options).wait(), None),
            (lambda: [work.wait() for work in (group.recv([output], 0, 1), group.send([tensor], 0, 1))], None),
            (lambda: group.alltoall_base(output[::2], tensor[:2], [], [], options).wait(), None),
            (lambda: group.alltoall([output], [tensor], options).wait(), None),
            (lambda: group.alltoall([output[::2]], [tensor[:2]], options).wait(), None),
            (lambda: group.allreduce_coalesced([output, tensor[::2]], coalesced_options).wait(), None),
            (lambda: group.allreduce_coalesced([output, shrunk_view], coalesced_options), ValueError),
            (lambda: group.alltoall([output[:1].expand(4)], [tensor], options), ValueError),
            (lambda: group.alltoall_base(output, tensor, splits, [3], options), ValueError),
            (lambda: group.alltoall_base(shrunk_view, tensor, splits, splits, options), ValueError),
            (lambda: group.send([tensor], 5, 1), ValueError),
        ]:
            assert_no_leaks(call, *tracked_objects, raises=error_type)

    run_on_torch(1, run_rank)


def test_a_repeated_call_keeps_its_memory_alive_after_the_program_releases_it(run_on_torch):
    def run_rank(rank):
        def start_call():
            tensor, output = torch.full((1 << 23,), rank + 1.0), torch.empty(1 << 24)
            work = all_gather_single(output, tensor, async_op=True)
            if rank == 0:
                tensor.data = output.data = torch.zeros(1)
            return work, output

        all_gather_single(torch.empty(2), torch.ones(1), async_op=True).wait()
        work, output = call_in_rank_order(rank, start_call)
        work.wait()
        return output[:: 1 << 23].tolist()

    assert run_on_torch(2, run_rank)[1] == [1, 2]


def test_the_timeout_of_a_call_applies_after_similar_calls_without_one(run_on_torch):
    def run_rank(rank):
        group = dist.new_group()
        group.allreduce(torch.ones(1)).wait()
        dist.barrier()  # Otherwise the timeout could fail rank 1's first call.
        if rank == 0:
            with pytest.raises(shoal.RankStalled, match=r"timeout of 0\.05 s"):
                group.allreduce(torch.ones(1), timeout=timedelta(seconds=0.05)).wait()
        wait_in_store_barrier()

    run_on_torch(2, run_rank, invalidates_group=True)
