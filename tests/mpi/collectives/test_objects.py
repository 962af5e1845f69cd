"""mpi4py's lowercase collectives, which pickle Python objects.

`run_on_shoal` calls `run_rank(MPI)` on three ranks, and lists the results by rank. `run_on_each_mpi` adds Open MPI.
"""

import pytest


def test_allreduce_calls_the_op_size_minus_one_times_in_rank_order(run_on_shoal):
    def run_rank(MPI):
        def join_in_parentheses(left, right):
            calls.append(right)
            return f"({left} {right})"

        calls = []
        return MPI.COMM_WORLD.allreduce(MPI.COMM_WORLD.rank, join_in_parentheses), len(calls)

    results, call_counts = zip(*run_on_shoal(run_rank), strict=True)
    assert results == ("((0 1) 2)",) * 3 and sum(call_counts) == 2


def test_an_exception_of_the_op_is_raised_on_every_rank_and_the_communicator_stays_usable(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD
        with pytest.raises(TypeError, match="unsupported operand"):
            comm.allreduce("text" if comm.rank == 2 else 1)
        return comm.allreduce([comm.rank])

    assert run_on_shoal(run_rank) == [[0, 1, 2]] * 3


def test_neighbor_allgather_does_not_call_an_overridden_neighbor_alltoall(run_on_each_mpi):
    def run_rank(MPI):
        class OverridingCartcomm(MPI.Cartcomm):
            neighbor_alltoall = None

        return OverridingCartcomm(MPI.COMM_WORLD.Create_cart([3])).neighbor_allgather(MPI.COMM_WORLD.rank)

    assert run_on_each_mpi(run_rank) == [[None, 1], [0, 2], [1, None]]
