"""Persistent collectives. A `run_on_*` fixture calls `run_rank(MPI)` on three ranks, and lists the results by rank."""

import array

import numpy as np
import pytest


def test_requests_match_by_creation_order_regardless_of_start_order(run_on_each_mpi):
    def run_rank(MPI):
        comm, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank
        inputs, outputs = np.array([[1], [10], [100]]) * (rank + 1), np.zeros((3, 1), int)
        requests = [comm.Allreduce_init(x, out) for x, out in zip(inputs, outputs, strict=True)]
        results = []
        for _ in range(2):
            requests[rank].Start()
            results.append(comm.allreduce(rank))  # a blocking collective, at a different position on each rank
            MPI.Prequest.Startall(requests[rank + 1 :] + requests[:rank])
            MPI.Request.Waitall(requests)
            results.append(outputs.ravel().tolist())
            inputs *= 2
        return results

    assert run_on_each_mpi(run_rank) == [[3, [6, 60, 600], 3, [12, 120, 1200]]] * 3


def test_each_persistent_collective_gives_the_result_of_its_blocking_call(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD.Create_cart([3], periods=[True])
        x, out = np.arange(6.0) + 10 * comm.rank, np.zeros(6)

        def describe_vector(buffer, block_count=3):
            return [buffer, [1] * block_count, [4, 2, 0][:block_count], MPI.DOUBLE]

        def describe_typed(buffer, block_count=3):
            return [buffer, ([1] * block_count, [32, 16, 0][:block_count]), [MPI.DOUBLE] * block_count]

        arguments_by_name = {
            "Bcast": (x if comm.rank == 1 else out, 1),
            "Gather": (x[:2], out, 1),
            "Gatherv": (x[:1], describe_vector(out), 1),
            "Scatter": (x, out[:2], 1),
            "Scatterv": (describe_vector(x), out[:1], 1),
            "Allgather": (x[:2], out),
            "Allgatherv": (x[:1], describe_vector(out)),
            "Alltoall": (x, out),
            "Alltoallv": (describe_vector(x), describe_vector(out)),
            "Alltoallw": (describe_typed(x), describe_typed(out)),
            "Reduce": (x, out, MPI.MAX, 1),
            "Allreduce": (x, out),
            "Reduce_scatter_block": (x, out[:2]),
            "Reduce_scatter": (x, out[: comm.rank + 1], [1, 2, 3]),
            "Scan": (x, out),
            "Exscan": (x, out),
            "Neighbor_allgather": (x[:3], out),
            "Neighbor_allgatherv": (x[:1], describe_vector(out, 2)),
            "Neighbor_alltoall": (x, out),
            "Neighbor_alltoallv": (describe_vector(x, 2), describe_vector(out, 2)),
            "Neighbor_alltoallw": (describe_typed(x, 2), describe_typed(out, 2)),
        }
        for name, arguments in arguments_by_name.items():
            request = getattr(comm, f"{name}_init")(*arguments)
            for _ in range(2):  # the second start uses a cached plan
                x += 1
                out[:] = 0
                getattr(comm, name)(*arguments)
                expected = out.tolist()
                out[:] = 0
                request.Start()
                request.Wait()
                assert out.tolist() == expected, name

    run_on_shoal(run_rank)


def test_counts_and_displacements_are_copied_at_creation(run_on_each_mpi):
    def run_rank(MPI):
        comm, x = MPI.COMM_WORLD, np.full(3, MPI.COMM_WORLD.rank + 1.0)
        counts, displacements, byte_offsets = np.ones(3, int), array.array("i", [2, 1, 0]), np.array([0, 8, 16])
        outputs, datatypes = np.zeros((3, 3)), [MPI.DOUBLE] * 3
        requests = [
            comm.Allgatherv_init(x[:1], recvbuf=[outputs[0], counts, displacements, MPI.DOUBLE]),
            comm.Alltoallw_init(*([buffer, (counts, byte_offsets), datatypes] for buffer in (x, outputs[1]))),
            comm.Reduce_scatter_init(x, outputs[2, :1], counts, MPI.SUM, MPI.INFO_NULL),
        ]
        counts[:], byte_offsets[:], displacements[0], datatypes[0] = 0, 0, 0, MPI.BYTE
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        return outputs.tolist()

    assert run_on_each_mpi(run_rank) == [[[3, 2, 1], [1, 2, 3], [6, 0, 0]]] * 3


def test_an_unused_datatype_may_be_null(run_on_shoal):
    def run_rank(MPI):
        comm, gathered = MPI.COMM_WORLD, np.zeros(3)
        recvbuf = gathered if comm.rank == 0 else [None, 0, MPI.DATATYPE_NULL]
        empty_spec = [None, ([0] * 3, [0] * 3), [MPI.DATATYPE_NULL] * 3]
        requests = [comm.Gather_init(np.full(1, comm.rank + 1.0), recvbuf), comm.Alltoallw_init(empty_spec, empty_spec)]
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        return gathered.tolist()

    assert run_on_shoal(run_rank) == [[1, 2, 3], [0, 0, 0], [0, 0, 0]]


def test_requests_beyond_the_duplication_limit_raise_if_their_start_orders_differ(run_on_shoal):
    def run_rank(MPI):
        comm, outputs = MPI.COMM_WORLD.Dup(), np.zeros((2, 1))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("shoal.mpi.communicator.persistent.MAX_GROUPS_FOR_DUPLICATION", 0 if comm.rank == 1 else 512)
            requests = [comm.Allreduce_init(np.full(1, index + 1.0), outputs[index]) for index in range(2)]
            MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        totals = outputs.ravel().tolist()
        MPI.COMM_WORLD.Barrier()
        with pytest.raises(MPI.Exception, match="persistent collective 1, Allreduce_init"):
            MPI.Prequest.Startall(requests[::-1] if comm.rank else requests)
            MPI.Request.Waitall(requests)
        return totals

    assert run_on_shoal(run_rank) == [[3, 6]] * 3


def test_persistent_collectives_of_a_revoked_communicator_raise_err_revoked(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD.Dup()
        request = comm.Barrier_init()
        MPI.COMM_WORLD.Barrier()
        request.Start()
        request.Wait()
        MPI.COMM_WORLD.Barrier()
        if comm.rank == 0:
            comm.Revoke()
        with pytest.raises(MPI.Exception) as exception_info:
            request.Start()
            request.Wait()
        return exception_info.value.error_class == MPI.ERR_REVOKED

    assert run_on_shoal(run_rank) == [True] * 3


def test_an_invalid_argument_on_one_rank_raises_on_its_peers(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD.Dup()
        with pytest.raises(MPI.Exception, match="root=5"):
            comm.Bcast_init(np.zeros(1), 5 if comm.rank == 1 else 0).Start()
        MPI.COMM_WORLD.Barrier()

    run_on_shoal(run_rank)
