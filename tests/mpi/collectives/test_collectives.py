"""Collectives: the buffers that a user-defined op receives, periodic neighbors, and mismatched calls.

A `run_on_*` fixture calls `run_rank(MPI)` on three ranks, and lists the results by rank.
"""

import numpy as np
import pytest


@pytest.mark.parametrize(("count", "is_unpartitioned"), [(2, True), (1 << 17, True), ((1 << 17) + 1, False)])
def test_a_user_op_receives_buffers_of_up_to_one_mebibyte_unpartitioned(run_on_shoal, count, is_unpartitioned):
    def run_rank(MPI):
        world, lengths = MPI.COMM_WORLD, set()

        def add_arrays(source, target, _):
            lengths.add(len(np.frombuffer(target)))
            np.frombuffer(target)[:] += np.frombuffer(source)

        op, x, outputs = MPI.Op.Create(add_arrays, commute=True), np.full(count, world.rank + 1.0), np.zeros((4, count))
        world.Allreduce(x, outputs[0], op)
        world.Reduce(x, outputs[1], op, root=2)
        world.Scan(x, outputs[2], op)
        world.Exscan(x, outputs[3], op)
        return lengths, np.unique(outputs, axis=1).ravel().tolist()

    lengths, results = zip(*run_on_shoal(run_rank), strict=True)
    assert results == ([6, 0, 1, 0], [6, 0, 3, 1], [6, 6, 6, 3])
    assert (set().union(*lengths) == {count}) is is_unpartitioned


def test_neighbor_alltoall_swaps_the_blocks_of_a_periodic_axis_of_size_2(run_on_shoal):
    def run_rank(MPI):
        cart_comm = MPI.COMM_WORLD.Create_cart([2], [True])
        if cart_comm:
            cart_comm.Neighbor_alltoall(np.array([1, 2]) + 10 * cart_comm.rank, out := np.zeros(2, int))
            return out.tolist()
        return None

    assert run_on_shoal(run_rank) == [[12, 11], [2, 1], None]


@pytest.mark.parametrize(
    "call",
    [
        lambda MPI, comm, differs: comm.Bcast(np.zeros(3 if differs else 2)),
        lambda MPI, comm, differs: comm.Allreduce(MPI.IN_PLACE, np.zeros(2, "i8" if differs else "f8")),
        lambda MPI, comm, differs: comm.Iallreduce(MPI.IN_PLACE, np.zeros(2), MPI.MAX if differs else MPI.SUM).Wait(),
        lambda MPI, comm, differs: comm.Allreduce(MPI.IN_PLACE, np.zeros(2, int), MPI.LOR if differs else MPI.LAND),
        lambda MPI, comm, differs: comm.allreduce(1, MPI.MAX if differs else MPI.SUM),
        lambda MPI, comm, differs: comm.Dup() if differs else comm.Barrier(),
    ],
    ids=["byte count", "dtype", "op", "logical op", "op on objects", "collective"],
)
def test_mismatched_calls_raise_call_mismatch_with_the_differing_rank(run_on_shoal, call):
    def run_rank(MPI):
        import shoal

        comm = MPI.COMM_WORLD.Dup()
        with pytest.raises(MPI.Exception) as exception_info:
            call(MPI, comm, comm.rank == 1)
        return isinstance(exception_info.value, shoal.CallMismatch), exception_info.value.ranks

    assert run_on_shoal(run_rank) == [(True, (1,))] * 3


def test_a_dictionary_of_counts_is_indexed_by_rank(run_on_each_mpi):
    def run_rank(MPI):
        comm, counts = MPI.COMM_WORLD, {2: 0, 1: 1, 0: 2}
        block, blocking_result, persistent_result = np.full(counts[comm.rank], comm.rank + 1), *np.zeros((2, 3), int)
        comm.Allgatherv(block, [blocking_result, counts, {0: 1, 1: 0, 2: 3}, MPI.LONG])
        request = comm.Allgatherv_init(block, [persistent_result, counts, {0: 1, 1: 0, 2: 3}, MPI.LONG])
        request.Start()
        request.Wait()
        request.Free()
        return blocking_result.tolist(), persistent_result.tolist()

    assert run_on_each_mpi(run_rank) == [([2, 1, 1], [2, 1, 1])] * 3


def test_an_overflow_in_a_reduction_ignores_numpy_errstate(run_on_each_mpi):
    def run_rank(MPI):
        operand, prefix_sum, product = np.array([1e308]), np.zeros(1), np.array([1e308])
        with np.errstate(all="raise"):
            MPI.COMM_WORLD.Dup().Exscan(operand, prefix_sum)
            MPI.PROD.Reduce_local(operand, product)
        return prefix_sum[0], product[0]

    assert run_on_each_mpi(run_rank)[2] == (np.inf, np.inf)


def test_the_datatype_of_a_pending_reduce_scatter_may_be_freed(run_on_shoal):
    def run_rank(MPI):
        comm, datatype, result = MPI.COMM_WORLD.Dup(), MPI.LONG.Dup(), np.zeros(1, int)
        if comm.rank > 0:
            comm.recv(source=0)  # so that rank 0 frees its datatype before it receives the other ranks' counts
        request = comm.Ireduce_scatter([np.arange(3), datatype], [result, datatype])
        datatype.Free()
        if comm.rank == 0:
            for destination in (1, 2):
                comm.send(None, destination)
        request.Wait()
        return result[0]

    assert run_on_shoal(run_rank) == [0, 3, 6]
