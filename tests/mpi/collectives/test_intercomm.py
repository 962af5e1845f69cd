"""Collectives and communicator creation on an intercommunicator.

`run_on_shoal(run_rank)` calls `run_rank(MPI)` on three ranks, and returns the results in rank order. A test that takes
`run_on_each_mpi` does that once on shoal and once on Open MPI.
"""

import numpy as np
import pytest


def create_intercomm(MPI):
    """Return an intercommunicator between world rank 0 and world ranks 1 and 2, and the remote world ranks."""
    world = MPI.COMM_WORLD
    local_comm = world.Split(color=min(world.rank, 1))
    remote_ranks = [0] if world.rank else [1, 2]
    return local_comm.Create_intercomm(local_leader=0, peer_comm=world, remote_leader=remote_ranks[0]), remote_ranks


@pytest.mark.parametrize("root_world_rank", [0, 2])
def test_a_rooted_collective_transfers_data_between_the_root_and_the_remote_group(run_on_each_mpi, root_world_rank):
    def run_rank(MPI):
        comm, remote_ranks = create_intercomm(MPI)
        rank = MPI.COMM_WORLD.rank
        if rank == root_world_rank:
            gathered, total = np.zeros((comm.remote_size, 2)), np.zeros(2)
            comm.Gather(None, gathered, MPI.ROOT)
            comm.Ireduce(None, total, MPI.SUM, MPI.ROOT).Wait()
            assert gathered.tolist() == [[peer, 10 + peer] for peer in remote_ranks]
            assert total.tolist() == gathered.sum(0).tolist()
            counts = [1 + peer for peer in remote_ranks]
            comm.Scatterv([np.repeat(np.array(remote_ranks) + 0.5, counts), counts], None, MPI.ROOT)
        elif root_world_rank in remote_ranks:
            root = remote_ranks.index(root_world_rank)
            values = np.array([rank, 10.0 + rank])
            received = np.zeros(1 + rank)
            comm.Gather(values, None, root)
            comm.Ireduce(values, None, MPI.SUM, root).Wait()
            comm.Scatterv(None, received, root)
            assert received.tolist() == [rank + 0.5] * (1 + rank)
        else:
            comm.Gather(None, None, MPI.PROC_NULL)
            comm.Ireduce(None, None, MPI.SUM, MPI.PROC_NULL).Wait()
            comm.Scatterv(None, None, MPI.PROC_NULL)

    run_on_each_mpi(run_rank)


def test_each_group_receives_the_data_of_the_remote_group(run_on_each_mpi):
    def run_rank(MPI):
        comm, remote_ranks = create_intercomm(MPI)
        rank = MPI.COMM_WORLD.rank
        gathered, exchanged = np.zeros((2, comm.remote_size), int)
        comm.Allgather(np.array([rank]), gathered)
        comm.Alltoall(np.array([10 * rank + peer for peer in remote_ranks]), exchanged)
        assert (gathered.tolist(), exchanged.tolist()) == (remote_ranks, [10 * peer + rank for peer in remote_ranks])
        values, total = np.arange(4) + 10**rank, sum(np.arange(4) + 10**peer for peer in remote_ranks)
        comm.Reduce_scatter_block(values, block := np.zeros(4 // comm.size, int))
        assert block.tolist() == total.reshape(comm.size, -1)[comm.rank].tolist()
        counts = [1, 3] if rank else [4]
        comm.Reduce_scatter(values, block := np.zeros(counts[comm.rank], int), counts)
        assert block.tolist() == np.split(total, counts[:-1])[comm.rank].tolist()

    run_on_each_mpi(run_rank)


def test_split_and_create_make_smaller_intercommunicators(run_on_each_mpi):
    def run_rank(MPI):
        comm, _ = create_intercomm(MPI)
        rank = MPI.COMM_WORLD.rank
        children = comm.Split(0, -rank), comm.Split(rank % 2), comm.Create(comm.group.Incl([0]))
        return [child.allgather(rank) if child else None for child in children]

    assert run_on_each_mpi(run_rank) == [[[2, 1], [2], [1]], [[0], None, [0]], [[0], [0], None]]


def test_different_counts_or_dtypes_in_the_two_groups_raise_err_not_same(run_on_shoal):
    def run_rank(MPI):
        rank, error_classes = MPI.COMM_WORLD.rank, []
        for values in np.ones(2 if rank else 3), np.ones(2, np.float64 if rank else np.int64):
            comm, _ = create_intercomm(MPI)
            with pytest.raises(MPI.Exception) as exception_info:
                comm.Allreduce(values, values.copy())
            error_classes.append(exception_info.value.error_class)
        assert error_classes == [MPI.ERR_NOT_SAME] * 2

    run_on_shoal(run_rank)


def test_an_invalid_sendrecv_sends_nothing(run_on_shoal):
    def run_rank(MPI):
        comm, _ = create_intercomm(MPI)
        with pytest.raises(MPI.Exception, match="source=5"):
            comm.sendrecv("invalid", 0, source=5)
        return None if comm.rank else comm.sendrecv(MPI.COMM_WORLD.rank, 0, source=0)

    assert run_on_shoal(run_rank) == [1, 0, None]


def test_agree_and_shrink_are_unsupported(run_on_shoal):
    def run_rank(MPI):
        comm, _ = create_intercomm(MPI)
        for call in (comm.Shrink, lambda: comm.Agree(1)):
            with pytest.raises(NotImplementedError, match="on an intercommunicator"):
                call()

    run_on_shoal(run_rank)
