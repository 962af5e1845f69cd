"""Creating groups, communicators and topologies.

A `run_on_*` fixture calls `run_rank(MPI)` on three ranks, and lists the results by rank.
"""

import numpy as np
import pytest


def test_groups_are_ordered_sets_from_which_communicators_are_created(run_on_each_mpi):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        outer_group, last_group = world.group.Range_incl([(2, 0, -2)]), world.group.Excl([0, 1])
        assert MPI.Group.Union(last_group, world.group).Translate_ranks(None, world.group) == [2, 0, 1]
        assert MPI.Group.Difference(outer_group, last_group).Compare(world.group.Incl([0])) == MPI.IDENT
        if not (group_comm := world.Create(outer_group)):
            return None
        return group_comm.allgather(world.rank), world.Create_group(outer_group).Compare(group_comm) == MPI.CONGRUENT

    assert run_on_each_mpi(run_rank) == [([2, 0], True), None, ([2, 0], True)]


def test_messages_on_a_duplicate_do_not_match_receives_on_its_parent(run_on_each_mpi):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        duplicate, request = world.Idup()
        request.Wait()
        send_requests = [world.isend("world", (world.rank + 1) % 3), duplicate.isend("duplicate", (world.rank + 1) % 3)]
        received = duplicate.recv(), world.recv()
        MPI.Request.waitall(send_requests)
        duplicate.Free()
        return received

    assert run_on_each_mpi(run_rank) == [("duplicate", "world")] * 3


@pytest.mark.parametrize("method", ["Dup", "Split", "Idup", "Create_cart", "Create_group"])
def test_reaching_the_limit_of_communicators_on_one_rank_leaves_the_parent_usable(run_on_shoal, method):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        create_communicator = {
            "Dup": world.Dup,
            "Split": world.Split,
            "Idup": lambda: world.Idup()[1].Wait(),
            "Create_cart": lambda: world.Create_cart([3]),
            "Create_group": lambda: world.Create_group(world.group),
        }[method]
        world.Barrier()
        with pytest.MonkeyPatch.context() as patch, pytest.raises(MPI.Exception, match=r"rank 1 .* limit"):
            if world.rank == 1:
                patch.setattr("shoal.runtime.job.MAX_GROUPS", 1)
            create_communicator()
        return bool(create_communicator()), world.allreduce(1)

    assert run_on_shoal(run_rank) == [(True, 3)] * 3


def test_an_intercommunicator_supports_collectives_messages_and_merge(run_on_each_mpi):
    def run_rank(MPI):
        world, status = MPI.COMM_WORLD, MPI.Status()
        is_rank_1 = world.rank == 1
        intercomm = world.Split(is_rank_1).Create_intercomm(0, world, 0 if is_rank_1 else 1)
        root = 1 if is_rank_1 else MPI.ROOT if intercomm.rank == 1 else MPI.PROC_NULL
        x, total = np.array([world.rank + 1]), np.zeros(1, int)
        intercomm.Allreduce(x, total)
        intercomm.Bcast(x, root)
        if world.rank == 2:
            intercomm.send("hello", 0)
        received = (intercomm.recv(status=status), status.source) if is_rank_1 else None
        merged_comm = intercomm.Merge(high=not is_rank_1)
        return (
            total[0],
            x[0],
            received,
            intercomm.bcast("news", root),
            intercomm.allgather(world.rank),
            merged_comm.rank,
        )

    assert run_on_each_mpi(run_rank) == [
        (2, 1, None, None, [1], 1),
        (4, 3, ("hello", 1), "news", [0, 2], 0),
        (2, 3, None, None, [1], 2),
    ]


def test_grids_and_graphs_report_their_neighbors(run_on_each_mpi):
    def run_rank(MPI):
        world, out = MPI.COMM_WORLD, np.zeros(2, int)
        row_comm = world.Create_cart([1, 3], [False, True]).Sub([False, True])
        star_comm = world.Create_graph([2, 3, 4], [1, 2, 0, 0])
        chain_comm = (
            world.Create_dist_graph([0, 1], [1, 1], [1, 2]) if world.rank == 0 else world.Create_dist_graph([], [], [])
        )
        row_comm.Neighbor_allgather(np.array([world.rank]), out)
        return row_comm.Shift(0, 1), out.tolist(), star_comm.neighbor_allgather(world.rank), chain_comm.inoutedges

    assert run_on_each_mpi(run_rank) == [
        ((2, 1), [2, 1], [1, 2], ([], [1])),
        ((0, 2), [0, 2], [0], ([0], [2])),
        ((1, 0), [1, 0], [0], ([1], [])),
    ]


def test_garbage_collected_communicators_do_not_count_against_the_group_limit(run_on_shoal):
    """The limit is 1024 open groups in a process."""
    assert run_on_shoal(lambda MPI: sum(MPI.COMM_WORLD.Dup().size for _ in range(1100))) == [3300] * 3


def test_a_scalar_parameter_accepts_a_float(run_on_each_mpi):
    def run_rank(MPI):
        world, x = MPI.COMM_WORLD, np.full(1, MPI.COMM_WORLD.rank)
        for root in (1.0, 2.0):
            world.Bcast(x, root)
        received = world.sendrecv(world.rank, float((world.rank + 1) % 3), 5.0)
        neighbors = world.Create_cart([3], [True]).Shift(0.0, 1.0)
        return world.Split(world.rank / 2).size, x[0], world.bcast(world.rank, 2.0), received, neighbors

    assert run_on_each_mpi(run_rank) == [(2, 1, 2, 2, (2, 1)), (2, 1, 2, 0, (0, 2)), (1, 1, 2, 1, (1, 0))]


def test_dup_keeps_a_users_subclass_and_split_does_not(run_on_each_mpi):
    def run_rank(MPI):
        subclass = type("Subclass", (MPI.Intracomm,), {})
        comm = subclass(MPI.COMM_WORLD)
        return type(comm.Dup()) is subclass, type(comm.Split()) is MPI.Intracomm

    assert run_on_each_mpi(run_rank) == [(True, True)] * 3


def test_creation_does_not_use_the_programs_pickler(run_on_each_mpi):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        MPI.pickle.__init__(lambda text: text.encode(), lambda data: bytes(data).decode())
        try:
            intercomm = world.Split(min(world.rank, 1)).Create_intercomm(0, world, 0 if world.rank else 1)
            graph_comm = world.Create_dist_graph([world.rank], [1], [(world.rank + 1) % 3], [10 + world.rank])
        finally:
            MPI.pickle.__init__()
        return intercomm.remote_size, graph_comm.Get_dist_neighbors()

    assert run_on_each_mpi(run_rank) == [
        (2, ([2], [1], ([12], [10]))),
        (1, ([0], [2], ([10], [11]))),
        (1, ([1], [0], ([11], [12]))),
    ]


@pytest.mark.parametrize("method", ["Sub", "Create_dist_graph", "Dup"])
def test_peers_do_not_match_the_call_after_a_creation_that_was_invalid_on_one_rank(run_on_shoal, method):
    def run_rank(MPI):
        def create_communicator(is_valid):
            comm.Set_attr(keyval, "1" if is_valid else "not an integer")
            arguments = {
                "Sub": [[True] * (1 if is_valid else 2)],
                "Create_dist_graph": [[0], [0 if is_valid else 1], []],
            }
            return getattr(comm, method)(*arguments.get(method, []))

        comm, keyval = MPI.COMM_WORLD.Create_cart([3]), MPI.Comm.Create_keyval(lambda comm, key, value: int(value))
        if comm.rank == 1:
            with pytest.raises(ValueError, match=r"remain_dims|degrees|not an integer"):
                create_communicator(is_valid=False)
        with pytest.raises(MPI.Exception) as exception_info:
            create_communicator(is_valid=True)
        return exception_info.value.ranks

    assert run_on_shoal(run_rank) == [(1,)] * 3


def test_split_truncates_a_fractional_or_boolean_color_and_key(run_on_each_mpi):
    def run_rank(MPI):
        rank = MPI.COMM_WORLD.rank
        by_bool = MPI.COMM_WORLD.Split(np.int64(rank) > 0, -1.5 * rank)
        by_float = MPI.COMM_WORLD.Split(np.float32(rank / 2), -0.25 * rank)
        return by_bool.allgather(rank), by_float.allgather(rank)

    assert run_on_each_mpi(run_rank) == [([0], [0, 1]), ([2, 1], [0, 1]), ([2, 1], [2])]


def test_create_intercomm_uses_only_the_tag_of_the_leaders(run_on_each_mpi):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        local_comm = world.Split(min(world.rank, 1))
        tag = 7 if local_comm.rank == 0 else 0
        return local_comm.Create_intercomm(0, world, 0 if world.rank else 1, tag).allgather(world.rank)

    assert run_on_each_mpi(run_rank) == [[1, 2], [0], [0]]


def test_a_matched_message_can_be_received_after_its_communicator_is_freed(run_on_each_mpi):
    def run_rank(MPI):
        comm = MPI.COMM_WORLD.Dup()
        comm.send(comm.rank, (comm.rank + 1) % 3)
        message = comm.mprobe()
        comm.Free()
        return message.recv()

    assert run_on_each_mpi(run_rank) == [2, 0, 1]


def test_a_persistent_request_can_start_after_its_communicator_is_freed(run_on_each_mpi):
    def run_rank(MPI):
        comm, received = MPI.COMM_WORLD.Dup(), np.zeros(1, int)
        requests = [comm.Recv_init(received), comm.Send_init(np.array([comm.rank]), (comm.rank + 1) % 3)]
        comm.Free()
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        for request in requests:
            request.Free()
        return received[0]

    assert run_on_each_mpi(run_rank) == [2, 0, 1]


def test_a_freed_communicator_closes_after_its_persistent_request_is_freed(run_on_shoal):
    def run_rank(MPI):
        handle = MPI.COMM_WORLD.Dup()
        alias, request = MPI.Comm(handle), handle.Recv_init(np.zeros(1))
        handle.Free()
        request.Free()
        MPI.COMM_WORLD.Dup().Free()  # closes the unreferenced communicators
        return alias._context.get_communicator().is_closed

    assert run_on_shoal(run_rank) == [True] * 3
