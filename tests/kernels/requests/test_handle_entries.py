"""Waiting for a handle, the `MPI.Request` that wraps one of shoal's requests."""

import signal

import numpy as np
import pytest

import shoal
from shoal.comm.progress import ProgressEngine
from tests.support.assertions import set_attribute


def test_waiting_again_after_an_interrupted_wait_raises_instead_of_reporting_success(run_job):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    def run_rank(context):
        from shoal import MPI

        request = MPI.COMM_SELF.Irecv(np.zeros(1), source=0)  # no send matches it
        set_attribute(ProgressEngine, "report_wait", raise_interrupt)  # a wait calls this method periodically
        with pytest.raises(KeyboardInterrupt):
            request.Wait()
        with pytest.raises(shoal.Error, match="interrupted"):
            request.Wait()
        return request == MPI.REQUEST_NULL

    assert run_job(1, run_rank) == [True]


def test_a_generalized_request_stays_active_after_an_interrupted_wait(run_job):
    def run_rank(context):
        from shoal import MPI

        request = MPI.Grequest.Start()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            request.Wait()
        assert not request.Test()
        request.complete("result")
        return request.wait(), request == MPI.REQUEST_NULL

    assert run_job(1, run_rank) == [("result", True)]
