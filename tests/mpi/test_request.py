"""Generalized requests, and the errors of `Waitall`. The tests that take `run_on_each_mpi` also run on Open MPI."""

import threading

import numpy as np
import pytest

from shoal import MPI


def test_a_generalized_request_calls_its_callbacks_as_mpi_specifies(run_on_each_mpi):
    def run_rank(MPI):
        def query_status(status, name):
            status.tag = 7
            events.append(f"query {name}")

        def start_request(name):
            record_cancel = lambda is_complete, name: events.append(f"cancel {name} {is_complete}")  # noqa: E731
            return MPI.Grequest.Start(query_status, lambda name: events.append(f"free {name}"), record_cancel, [name])

        events, status = [], MPI.Status()
        request = start_request("a")
        request.Cancel()
        assert not request.Test() and MPI.Request.Testany([request]) == (MPI.UNDEFINED, False)
        request.complete(events)
        assert request.Get_status() and request.wait(status) is events and status.tag == 7 and not request
        threading.Timer(0.02, (request := start_request("b")).Complete).start()
        MPI.Request.Waitall([MPI.COMM_WORLD.Ibarrier(), MPI.Request(request)])
        threading.Timer(0.02, (request := start_request("c")).Complete).start()
        receive_request = MPI.COMM_SELF.Irecv(np.zeros(1), 0)
        assert MPI.Request.Waitany([receive_request, request]) == 1
        MPI.COMM_SELF.Send(np.ones(1), 0)
        request = start_request("d")
        assert MPI.Request.Waitany([request, receive_request]) == 1
        request.Complete()
        request.Free()
        return [event for event in events if not event.startswith("query")]

    assert run_on_each_mpi(run_rank) == [["cancel a False", "free a", "free b", "free c", "free d"]] * 3


def test_a_generalized_request_that_is_freed_early_calls_free_fn_at_its_completion():
    events = []
    request = MPI.Grequest.Start(free_fn=events.append, args=["free"])
    request.Free()
    assert not events
    request.Complete()
    assert events == ["free"]


def test_an_exception_in_a_callback_becomes_an_mpi_exception():
    request = MPI.Grequest.Start(lambda _: 1 / 0)
    request.Complete()
    with pytest.raises(MPI.Exception, match="ZeroDivisionError"):
        request.Wait()


@pytest.mark.parametrize("wait_method", [MPI.Request.Waitall, MPI.Request.Testall, MPI.Request.Waitsome])
def test_each_status_has_the_error_of_its_request(wait_method):
    buffers, statuses = [np.zeros(2), np.zeros(1), np.zeros(2)], []
    requests = [MPI.COMM_SELF.Irecv(buffer, 0, tag) for tag, buffer in enumerate(buffers)]
    for tag in range(3):
        MPI.COMM_SELF.Ssend(np.full(2, tag + 1.0), 0, tag)
    with pytest.raises(MPI.Exception, match=r"statuses\[1\] failed with MPI_ERR_TRUNCATE") as exception_info:
        wait_method(requests, statuses)
    assert exception_info.value.error_class == MPI.ERR_IN_STATUS and not any(requests) and buffers[2].tolist() == [3, 3]
    assert [status.error for status in statuses] == [MPI.SUCCESS, MPI.ERR_TRUNCATE, MPI.SUCCESS]


def test_all_handles_of_a_persistent_request_share_its_state(run_on_each_mpi):
    def run_rank(MPI):
        comm, out, results = MPI.COMM_SELF, np.zeros(1), []
        request = comm.Recv_init(out, 0, 6)
        copy = MPI.Prequest(request)
        pairs = [(request, copy), (copy, request), (request, MPI.Request(copy))]
        pairs.append((request, MPI.Prequest.fromhandle(request.handle)))
        for value, (started, waited) in enumerate(pairs):
            started.Start()
            is_done = waited.Test()
            comm.Send(np.full(1, value + 1.0), 0, 6)
            waited.Wait()
            results.append((is_done, out[0]))
        request.Free()
        return results

    assert run_on_each_mpi(run_rank) == [[(False, 1), (False, 2), (False, 3), (False, 4)]] * 3


def test_a_request_or_a_status_of_the_wrong_type_raises_a_type_error(run_on_each_mpi):
    def run_rank(MPI):
        for method in MPI.Prequest.Startall, MPI.Request.Get_status_all, MPI.Request.Get_status_any:
            with pytest.raises(TypeError, match="NoneType"):
                method([None])
        with pytest.raises(TypeError, match="Status"):
            MPI.Request.Waitall([MPI.Request()], [None])

    run_on_each_mpi(run_rank)
