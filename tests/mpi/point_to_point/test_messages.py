"""Point-to-point messages: send modes, cancellation, persistent requests, `Waitany` and `Waitsome`.

A `run_on_*` fixture calls `run_rank(MPI)` on three ranks, and lists the results by rank.
"""

import pickle
import time
import warnings

import numpy as np
import pytest


def test_requests_outlive_their_freed_communicator_and_datatype(run_on_each_mpi):
    def run_rank(MPI):
        duplicate, pair_type = MPI.COMM_WORLD.Dup(), MPI.LONG.Create_vector(2, 1, 2).Commit()
        x, out = np.full(3, duplicate.rank), np.full(3, -1)
        requests = [
            duplicate.Recv_init([out, 1, pair_type], (duplicate.rank - 1) % 3),
            duplicate.Send_init(x[:2], (duplicate.rank + 1) % 3),
        ]
        pair_type.Free()
        results = []
        for iteration in range(3):
            x += 10
            MPI.Prequest.Startall(requests)
            if iteration == 2:
                duplicate.Free()
            MPI.Request.Waitall(requests)
            results.append(out.tolist())
        return results

    assert run_on_each_mpi(run_rank)[1] == [[10, -1, 10], [20, -1, 20], [30, -1, 30]]


def test_proc_null_and_a_cancelled_receive_leave_the_buffer_unchanged(run_on_each_mpi):
    def run_rank(MPI):
        world, out, status = MPI.COMM_WORLD, np.ones(2), MPI.Status()
        world.Sendrecv(np.zeros(2), MPI.PROC_NULL, 0, out, MPI.PROC_NULL, 0, status)
        assert (status.source, status.tag, status.count) == (MPI.PROC_NULL, MPI.ANY_TAG, 0)
        request = world.Irecv(out, tag=77)
        assert not request.Test() and not world.Iprobe(tag=77)
        request.Cancel()
        request.Wait(status)
        return status.cancelled, bool(request), out.tolist()

    assert run_on_each_mpi(run_rank) == [(True, False, [1, 1])] * 3


def test_an_object_for_proc_null_is_not_pickled(run_on_each_mpi):
    def run_rank(MPI):
        world, unpicklable = MPI.COMM_WORLD, (item for item in ())
        for send in world.send, world.ssend, world.bsend:
            send(unpicklable, MPI.PROC_NULL)
        for start_send in world.isend, world.issend, world.ibsend:
            start_send(unpicklable, MPI.PROC_NULL).wait()
        return world.sendrecv(unpicklable, MPI.PROC_NULL, source=MPI.PROC_NULL)

    assert run_on_each_mpi(run_rank) == [None] * 3


def test_a_synchronous_send_waits_for_its_receive_and_a_buffered_one_does_not(run_on_each_mpi):
    def run_rank(MPI):
        world, x = MPI.COMM_WORLD, np.arange(1 << 17)
        MPI.Attach_buffer(bytearray(x.nbytes + MPI.BSEND_OVERHEAD))
        if world.rank == 0:
            request = world.issend("text", 1)
            world.Bsend(x, 1, 1)
            x[:] = 0
            time.sleep(0.05)  # a standard send would complete meanwhile
            assert not request.Test()
        world.Barrier()
        if world.rank == 0:
            request.wait()
        elif world.rank == 1:
            x[:] = 0
            world.Recv(x, 0, 1)
            assert world.recv() == "text" and (x == np.arange(1 << 17)).all()
        MPI.Detach_buffer()

    run_on_each_mpi(run_rank)


def test_waitsome_returns_the_completed_requests_and_their_statuses(run_on_each_mpi):
    def run_rank(MPI):
        world, statuses = MPI.COMM_WORLD, []
        requests = [world.irecv(source=world.rank, tag=tag) for tag in range(3)]
        assert MPI.Request.testany(requests) == (MPI.UNDEFINED, False, None)
        for tag in (2, 0):
            world.ssend(str(tag), world.rank, tag)
        results_and_tags = MPI.Request.waitsome(requests, statuses), [status.tag for status in statuses]
        world.send("1", world.rank, 1)
        return results_and_tags, MPI.Request.waitall(requests), MPI.Request.Waitsome(requests)

    assert run_on_each_mpi(run_rank) == [((([0, 2], ["0", "2"]), [0, 2]), [None, "1", None], None)] * 3


def test_waitany_skips_inactive_requests_and_spans_communicators(run_on_each_mpi):
    def run_rank(MPI):
        world, self_comm, out = MPI.COMM_WORLD, MPI.COMM_SELF, np.zeros(1)
        requests = [MPI.Request(), world.Recv_init(out, tag=8), self_comm.irecv(), world.irecv(tag=9)]
        assert MPI.Request.Testany(requests) == (MPI.UNDEFINED, False)
        world.Barrier()
        world.send("world", (world.rank + 1) % 3, 9)
        results = [MPI.Request.waitany(requests)]
        requests[0] = world.Irecv(out, MPI.PROC_NULL)
        results.append(MPI.Request.Waitany(requests))
        self_comm.send("self", 0)
        results += [MPI.Request.waitany(requests), MPI.Request.Waitany(requests) == MPI.UNDEFINED]
        requests[1].Free()
        return results

    assert run_on_each_mpi(run_rank) == [[(3, "world"), 0, (2, "self"), True]] * 3


def test_a_persistent_request_sends_its_buffers_contents_at_each_start(run_on_each_mpi):
    def run_rank(MPI):
        world, indexed_type = MPI.COMM_WORLD, MPI.BYTE.Create_indexed([1, 2], [0, 2]).Commit()
        x, out, status, results = bytearray(4), bytearray(4), MPI.Status(), []
        requests = [world.Send_init([x, 1, indexed_type], world.rank), world.Recv_init([out, 1, indexed_type])]
        requests.append(world.Recv_init(out, MPI.PROC_NULL))
        for x[:] in (b"abcd", b"efgh"):
            MPI.Prequest.Startall(requests)
            MPI.Request.Waitall(requests, [MPI.Status(), status, MPI.Status()])
            results.append((bytes(out), status.source == world.rank, status.count))
        return results

    assert run_on_each_mpi(run_rank) == [[(b"a\0cd", True, 3), (b"e\0gh", True, 3)]] * 3


def test_irecv_accepts_an_object_of_any_size(run_on_shoal):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        request = world.irecv(source=(world.rank - 1) % 3)
        world.send(bytes([world.rank]) * 5_000_000, (world.rank + 1) % 3)
        return request.wait() == bytes([(world.rank - 1) % 3]) * 5_000_000

    assert run_on_shoal(run_rank) == [True] * 3


def test_exchanges_shift_large_buffers_along_a_chain_that_ends_in_proc_null(run_on_each_mpi):
    def run_rank(MPI):
        chain, status, results = MPI.COMM_WORLD.Create_cart([3]), MPI.Status(), []
        source, dest = chain.Shift(0, 1)
        for _ in range(2):  # Python parses the arguments of the first iteration, and compiled code those of the second
            x, out = np.full(1 << 17, chain.rank + 1), np.zeros(1 << 17, int)
            chain.Sendrecv(x, dest, 4, out, source, 4, status)
            x += 10
            chain.Sendrecv_replace(x, dest, 5, source, 5)
            received = chain.sendrecv(chain.rank, dest, source=source)
            results.append((set(out.tolist()), set(x.tolist()), received, status.source == source))
        return results

    expected = [({0}, {11}, None, True), ({1}, {11}, 0, True), ({2}, {12}, 1, True)]
    assert run_on_each_mpi(run_rank) == [[result] * 2 for result in expected]


def test_a_persistent_buffered_send_copies_its_buffer_at_each_start(run_on_each_mpi):
    def run_rank(MPI):
        comm, x, outputs = MPI.COMM_SELF, np.zeros(1 << 17), np.zeros((2, 1 << 17))
        MPI.Attach_buffer(bytearray(2 * (x.nbytes + MPI.BSEND_OVERHEAD)))
        request = comm.Bsend_init(x, 0)
        for x[:] in (1, 2):
            request.Start()
            request.Wait()
        x[:] = 0
        for out in outputs:
            comm.Recv(out)
        MPI.Detach_buffer()
        return outputs.mean(axis=1).tolist()

    assert run_on_each_mpi(run_rank) == [[1, 2]] * 3


def test_a_receive_leaves_the_error_field_of_its_status_unchanged(run_on_each_mpi):
    def run_rank(MPI):
        status = MPI.Status()
        status.error = MPI.ERR_OTHER
        MPI.COMM_SELF.Sendrecv(b"ab", 0, recvbuf=bytearray(2), status=status)
        return status.count, status.error == MPI.ERR_OTHER

    assert run_on_each_mpi(run_rank) == [(2, True)] * 3


def test_an_object_receive_writes_the_message_to_its_buffer(run_on_each_mpi):
    def run_rank(MPI):
        world = MPI.COMM_WORLD
        source, dest = (world.rank - 1) % 3, (world.rank + 1) % 3
        array, buffers = np.zeros(2), [bytearray(100) for _ in range(3)]
        requests = [world.irecv(array, source), world.irecv(buffers[0], source), world.irecv(100, source)]
        world.Send(np.full(2, world.rank + 0.5), dest)
        for _ in range(3):
            world.send(world.rank, dest)
        MPI.Request.Waitall(requests)
        with warnings.catch_warnings(action="ignore"):
            assert world.recv(buffers[1], source) == source
        assert world.sendrecv(world.rank, dest, recvbuf=buffers[2], source=source) == source
        return array.tolist(), list(map(pickle.loads, buffers))

    assert run_on_each_mpi(run_rank)[0] == ([2.5, 2.5], [2, 2, 2])


def test_the_buffer_of_irecv_limits_only_the_uppercase_wait(run_on_shoal):
    def run_rank(MPI):
        comm = MPI.COMM_SELF
        requests = [comm.irecv(bytearray(size_bytes)) for size_bytes in (0, 8, 8)]
        for _ in requests:
            comm.send("x" * 100_000, 0)
        with pytest.raises(MPI.Exception, match="exceeds the receive buffer of 8 bytes"):
            requests.pop().Wait()
        comm.send("x" * 100, 0)
        with pytest.raises(MPI.Exception, match="MPI_ERR_TRUNCATE"):
            comm.Irecv(bytearray(8)).wait()
        return MPI.Request.waitall(requests, [])

    assert run_on_shoal(run_rank)[0] == ["x" * 100_000] * 2
