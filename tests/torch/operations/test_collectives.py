"""Collectives and messages on CPU tensors: special views, sparse tensors, overlaps, subgroups and barriers."""

import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import shoal
import shoal.torch
from tests.support.torch_pool import (
    all_gather_single,
    assert_equal_tensors,
    reduce_scatter_single,
    wait_in_store_barrier,
)

sync_and_async = pytest.mark.parametrize("async_op", [False, True])


def wait_if_async(work):
    if work is not None:
        work.wait()


def test_broadcasting_a_column_changes_only_that_column(run_on_torch):
    def run_rank(rank):
        matrix = torch.full((4, 3), float(rank))
        dist.broadcast(matrix[:, 1], 0)
        return matrix.tolist()

    assert run_on_torch(2, run_rank)[1] == [[1, 0, 1]] * 4


def test_reduce_does_not_modify_the_inputs_of_other_ranks(run_on_torch):
    def run_rank(rank):
        tensor = torch.full((2, 2), rank + 1)
        dist.reduce(tensor, 0)
        return tensor.tolist()

    assert run_on_torch(2, run_rank) == [[[3, 3]] * 2, [[2, 2]] * 2]


def test_conjugate_and_negative_views_are_sent_as_their_logical_values(run_on_torch):
    def run_rank(rank):
        tensor = torch.tensor([1 + 2j * (rank + 1)])
        dist.reduce(tensor.conj() if rank else tensor, 1)
        other_tensor = torch.tensor([1 + 2j * (rank + 1)])
        dist.all_reduce(other_tensor.conj().imag if rank else other_tensor.imag)
        return tensor.item(), other_tensor.item()

    assert run_on_torch(2, run_rank) == [(1 + 2j, 1 - 2j), (2 + 2j, 1 + 2j)]


def test_scalars_expanded_inputs_and_channels_last_keep_their_logical_order(run_on_torch):
    def run_rank(rank):
        scalar = torch.tensor(rank + 1.0)
        dist.all_reduce(scalar)
        all_gather_single(gathered := torch.empty(4), torch.tensor(float(rank)).expand(2))
        image = torch.arange(24.0).view(1, 2, 3, 4)
        converted_image = image.clone(memory_format=torch.channels_last if rank else torch.contiguous_format)
        dist.all_reduce(converted_image)
        assert_equal_tensors(
            [scalar, gathered, converted_image], [torch.tensor(3.0), torch.tensor([0.0, 0, 1, 1]), 2 * image]
        )

    run_on_torch(2, run_rank)


def test_premul_sum_takes_its_factor_from_a_tensor(run_on_torch):
    def run_rank(rank):
        dist.all_reduce(tensor := torch.ones(2), dist._make_nccl_premul_sum(torch.tensor([rank + 0.25])))
        return tensor.tolist()

    assert run_on_torch(2, run_rank) == [[1.5, 1.5]] * 2


def test_a_product_of_complex_numbers_is_not_computed_part_by_part(run_on_torch):
    def run_rank(rank):
        dist.reduce(tensor := torch.tensor([1j]), 0, ReduceOp.PRODUCT)
        return tensor.item()

    assert run_on_torch(2, run_rank)[0] == -1


def test_an_async_call_reads_the_output_of_the_previous_call(run_on_torch):
    def run_rank(rank):
        tensor = torch.ones(300_000, 2)
        works = [dist.all_reduce(view, async_op=True) for view in (tensor, tensor[:, 0], tensor.t(), tensor)]
        works[-1].wait()
        assert_equal_tensors(tensor, torch.tensor([16.0, 8.0]).expand_as(tensor))

    run_on_torch(2, run_rank)


def test_threads_use_their_own_groups_concurrently(run_on_torch):
    def run_rank(rank):
        def reduce_repeatedly(group, tensor):
            for _ in range(20):
                dist.all_reduce(tensor, group=group)

        pairs = [(dist.new_group(), torch.ones(1)) for _ in range(2)]
        threads = [threading.Thread(target=reduce_repeatedly, args=pair) for pair in pairs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        return [tensor.item() for _, tensor in pairs]

    assert run_on_torch(2, run_rank) == [[2**20] * 2] * 2


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64", "uint8", "uint16", "uint32", "uint64"])
def test_the_average_of_integers_is_their_sum_divided_toward_zero(run_on_torch, dtype):
    dtype = getattr(torch, dtype)
    large_value, sign = torch.iinfo(dtype).max // 3, -1 if dtype.is_signed else 1
    rows = [
        [
            rank * rank,
            sign * (2 + 3 * (rank == 1)),
            large_value - rank,
            large_value,
            large_value - (rank > 0),
            sign * (rank == 2),
        ]
        for rank in range(3)
    ]
    means = [abs(sum(column)) // 3 * (1 if sum(column) > 0 else -1) for column in zip(*rows, strict=True)]

    def run_rank(rank):
        def create_input():
            return torch.tensor(rows[rank], dtype=dtype)

        average_op = dist.ReduceOp.AVG
        dist.all_reduce(contiguous_tensor := create_input(), average_op)
        dist.all_reduce(strided_tensor := create_input().view(2, 3).t(), average_op, async_op=True).wait()
        dist.reduce(root_tensor := create_input(), 1, average_op)
        dist.reduce_scatter(own_block := torch.empty(2, dtype=dtype), list(create_input().split(2)), average_op)
        dist.all_reduce_coalesced(coalesced_tensors := list(create_input().split([1, 5])), average_op)
        assert (
            contiguous_tensor.tolist()
            == strided_tensor.t().flatten().tolist()
            == torch.cat(coalesced_tensors).tolist()
            == means
        )
        assert root_tensor.tolist() == (means if rank == 1 else rows[rank])
        assert own_block.tolist() == means[2 * rank : 2 * rank + 2]

    run_on_torch(3, run_rank)


@pytest.mark.parametrize("op", ["AVG", "MAX", "MIN"])
def test_reduce_scatter_supports_avg_max_and_min(run_on_torch, op):
    def run_rank(rank):
        dist.reduce_scatter(
            output := torch.empty(1),
            [torch.tensor([rank + 10.0 * destination]) for destination in range(3)],
            getattr(ReduceOp, op),
        )
        return output.item() - 10 * rank

    assert run_on_torch(3, run_rank) == [{"AVG": 1, "MAX": 2, "MIN": 0}[op]] * 3


def test_a_sum_of_booleans_stays_zero_or_one(run_on_torch):
    def run_rank(rank):
        dist.all_reduce(tensor := torch.tensor([True, rank == 1, False]))
        return tensor.view(torch.uint8).tolist()

    assert run_on_torch(3, run_rank) == [[1, 1, 0]] * 3


@sync_and_async
@pytest.mark.parametrize("op", ["SUM", "AVG", "MAX"])
def test_a_sparse_all_reduce_equals_the_dense_one(run_on_torch, op, async_op):
    def create_rows(rank):
        indices = torch.tensor([[[1, 3, 1]], [[0, 3, 4]], [[]]][rank], dtype=torch.int64)
        return torch.sparse_coo_tensor(indices, torch.arange(-2.0, 4).view(3, 2)[: indices.shape[1]], (5, 2))

    def run_rank(rank):
        for create_sparse in (
            create_rows,
            lambda peer: create_rows(peer).to_dense().to_sparse(),
            lambda peer: create_rows(2),
        ):
            wait_if_async(dist.all_reduce(tensor := create_sparse(rank), getattr(ReduceOp, op), async_op=async_op))
            dense = torch.stack([create_sparse(peer).to_dense() for peer in range(3)])
            assert_equal_tensors(
                tensor.to_dense(), {"SUM": dense.sum(0), "AVG": dense.sum(0) / 3, "MAX": dense.amax(0)}[op]
            )

    run_on_torch(3, run_rank)


@sync_and_async
def test_uneven_and_empty_blocks_are_delivered(run_on_torch, async_op):
    def run_rank(rank):
        received = [torch.empty(peer + rank) for peer in range(3)]
        wait_if_async(
            dist.all_to_all(
                received,
                [torch.full((rank + destination,), float(rank)) for destination in range(3)],
                async_op=async_op,
            )
        )
        assert_equal_tensors(received, [torch.full((peer + rank,), float(peer)) for peer in range(3)])
        gathered = [torch.empty(peer + 1, 2) for peer in range(3)]
        wait_if_async(dist.all_gather(gathered, torch.full((rank + 1, 2), float(rank)), async_op=async_op))
        assert_equal_tensors(gathered, [torch.full((peer + 1, 2), float(peer)) for peer in range(3)])

    run_on_torch(3, run_rank)


@pytest.mark.parametrize("length", [2, 200_000])
def test_inputs_may_overlap_outputs(run_on_torch, length):
    def run_rank(rank):
        def create_input(peer):
            return torch.arange(3.0 * length) + peer

        blocks = [create_input(peer).split(length) for peer in range(3)]
        for block_index in (rank, (rank + 1) % 3):
            tensor = create_input(rank)
            all_gather_single(tensor, tensor.split(length)[block_index])
            assert_equal_tensors(
                tensor, torch.cat([blocks[peer][(peer + block_index - rank) % 3] for peer in range(3)])
            )
            tensor = create_input(rank)
            reduce_scatter_single(tensor.split(length)[block_index], tensor)
            assert_equal_tensors(tensor.split(length)[block_index], sum(peer_blocks[rank] for peer_blocks in blocks))
        tensor = create_input(rank)
        dist.all_to_all_single(tensor, tensor)
        assert_equal_tensors(tensor, torch.cat([peer_blocks[rank] for peer_blocks in blocks]))
        tensor = create_input(rank)
        dist.all_to_all(list(tensor.split(length))[::-1], list(tensor.split(length)))
        assert_equal_tensors(tensor, torch.cat([peer_blocks[rank] for peer_blocks in blocks][::-1]))

    run_on_torch(3, run_rank)


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_gather_single_fills_the_roots_tensor(run_on_torch):
    def run_rank(rank):
        output = torch.empty(3) if rank == 1 else None
        dist.gather_single(torch.tensor([float(rank)]), output, dst=1)
        return output

    assert_equal_tensors(run_on_torch(3, run_rank)[1], torch.arange(3.0))


def test_the_object_collectives_deliver_their_objects(run_on_torch):
    def run_rank(rank):
        dist.all_gather_object(all_gathered := [None] * 3, "x" * rank)
        dist.gather_object(rank, gathered := [None] * 3 if rank == 1 else None, dst=1)
        dist.broadcast_object_list(broadcast_objects := [{"from": rank}], src=2)
        dist.scatter_object_list(scattered := [None], ["a", "bb", None] if rank == 0 else None)
        message = [rank]
        if rank < 2:
            dist.recv_object_list(message, src=0) if rank else dist.send_object_list(message, dst=1)
        assert (all_gathered, broadcast_objects, scattered) == (
            ["", "x", "xx"],
            [{"from": 2}],
            [["a", "bb", None][rank]],
        )
        return gathered, message

    assert run_on_torch(3, run_rank)[1] == ([0, 1, 2], [0])


def test_receives_match_by_tag_and_name_their_source(run_on_torch):
    def run_rank(rank):
        if rank:
            for work in [dist.isend(torch.tensor([rank, tag]), 0, tag=tag) for tag in (1, 2)]:
                work.wait()
            return None
        tensor = torch.empty(2, dtype=torch.int64)
        return [(dist.recv(tensor, tag=tag), *tensor.tolist()) for tag in (2, 2, 1, 1)]

    received = run_on_torch(3, run_rank)[0]
    assert (sorted(received[:2]), sorted(received[2:])) == ([(1, 1, 2), (2, 2, 2)], [(1, 1, 1), (2, 2, 1)])


def test_a_batch_of_sends_and_receives_completes_in_any_order_and_may_include_this_rank(run_on_torch):
    def run_rank(rank):
        received = torch.empty(3, 100_000)
        sends = [dist.P2POp(dist.isend, torch.full((100_000,), float(rank)), destination) for destination in range(3)]
        for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, received[peer], peer) for peer in range(3)]):
            work.wait()
        assert_equal_tensors(received, torch.arange(3.0)[:, None].expand_as(received))

    run_on_torch(3, run_rank)


@pytest.mark.parametrize("backend", ["shoal", "gloo"])
def test_subgroups_number_ranks_as_torch_does(run_on_torch, backend):
    def run_rank(rank):
        for is_local in (False, True):
            group = dist.new_group([1, 2], backend="shoal", use_local_synchronization=is_local)
            if rank:
                dist.broadcast(tensor := torch.tensor([rank]), src=2, group=group)
                assert tensor.item() == 2
                assert dist.recv(tensor, group=group) == 2 if rank == 1 else dist.send(tensor, 1, group=group) is None
                dist.destroy_process_group(group)
        dist.all_reduce(tensor := torch.tensor([rank]), group=dist.new_subgroups(1, backend="shoal")[0])
        return tensor.item()

    assert run_on_torch(3, run_rank, backend=backend, invalidates_group=True) == [0, 1, 2]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="this torch splits only groups of an accelerator")
def test_a_split_numbers_the_ranks_of_its_parent_in_the_order_given(run_on_torch):
    def run_rank(rank):
        parent = dist.split_group(split_ranks=[[3, 1, 2], [0]])
        dist.all_gather(ranks := [torch.tensor(0) for _ in range(parent.size())], torch.tensor(rank), parent)
        assert ranks == dist.get_process_group_ranks(parent) == ([3, 1, 2] if rank else [0])
        if rank == 0:
            return None
        if (pair := dist.split_group(parent, [[0, 2]])) == dist.GroupMember.NON_GROUP_MEMBER:
            return None
        dist.all_reduce(tensor := torch.tensor([rank]), group=pair)
        dist.destroy_process_group(pair)
        return tensor.item()

    assert run_on_torch(4, run_rank, invalidates_group=True) == [None, None, 5, 5]


def test_a_world_can_be_destroyed_and_recreated_on_the_same_store(run_on_torch, tmp_path):
    def run_rank(rank):
        store = dist.FileStore(str(tmp_path / "store"))
        for _ in range(3):
            old_group = dist.group.WORLD
            dist.destroy_process_group()
            with pytest.raises(shoal.Error, match="closed"):
                old_group.allreduce(torch.ones(1)).wait()
            dist.init_process_group("cpu:shoal", store=store, rank=rank, world_size=3)
            dist.all_reduce(tensor := torch.ones(1), group=dist.new_group())
            assert tensor.item() == 3

    run_on_torch(3, run_rank, invalidates_group=True)


@pytest.mark.parametrize("wait_all_ranks", [False, True])
def test_a_monitored_barrier_names_the_faulty_rank_and_then_uses_gloos_phrases(run_on_torch, wait_all_ranks):
    def run_rank(rank):
        dist.monitored_barrier()
        group, message = dist.new_group(), None
        dist.barrier()  # Otherwise the timeout could fail a peer's `new_group`.
        if rank == 0:
            with pytest.raises(shoal.RankStalled) as error_info:
                dist.monitored_barrier(group, timedelta(seconds=0.1), wait_all_ranks=wait_all_ranks)
            message = str(error_info.value)
        wait_in_store_barrier()
        return message

    first_line, other_lines = run_on_torch(3, run_rank, invalidates_group=True)[0].split("\n", 1)
    assert first_line.startswith("ranks 1, 2 ")
    assert f"{'Ranks 1, 2' if wait_all_ranks else 'Rank 1'} failed to pass monitoredBarrier" in other_lines


def test_a_monitored_barrier_with_torchs_unset_timeout_waits_for_a_late_rank(run_on_torch):
    def run_rank(rank):
        time.sleep(0.3 * rank)
        dist.group.WORLD.monitored_barrier(dist.BarrierOptions().timeout)

    run_on_torch(2, run_rank)


def test_a_monitored_barrier_names_a_rank_that_is_blocked_in_another_call(run_on_torch):
    def run_rank(rank):
        group = dist.new_group()
        with pytest.raises(shoal.Error, match="Rank 1 failed to pass monitoredBarrier" if rank == 0 else None):
            dist.recv(torch.empty(1), 0) if rank else dist.monitored_barrier(group)

    run_on_torch(2, run_rank, invalidates_group=True)


def test_a_shared_memory_tensor_is_reduced_and_outlives_its_group(run_on_torch):
    def run_rank(rank):
        for size, dtype in [((300, 1000), None), (((2, 3),), torch.bfloat16), (((),), torch.int64), ((0, 2), None)]:
            tensor = shoal.torch.empty(*size, dtype=dtype).fill_(rank)
            dist.all_reduce(tensor)
            assert_equal_tensors(tensor, torch.empty(*size, dtype=dtype).fill_(3))
        retained_tensor = shoal.torch.empty(3).fill_(1)
        dist.destroy_process_group()
        assert_equal_tensors(retained_tensor, torch.ones(3))
        with pytest.raises(RuntimeError, match="init_process_group"):
            shoal.torch.empty(1)

    run_on_torch(3, run_rank, invalidates_group=True)


def test_a_bfloat16_sum_is_rounded_only_after_the_last_addition(run_on_torch):
    def run_rank(rank):
        dist.all_reduce(tensor := torch.tensor([1 if rank else 256], dtype=torch.bfloat16))
        return tensor.item()

    assert run_on_torch(5, run_rank) == [260] * 5  # In bfloat16, 256 + 1 would round to 256.
