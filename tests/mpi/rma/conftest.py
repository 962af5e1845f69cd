"""Fixtures that run an RMA test with each way of accessing a target: shared memory, system calls and messages."""

import pytest


def run_without_process_access(MPI, run_rank, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("shoal.mpi.rma.state.Window.transfer_runs", lambda *_: False)
        return run_rank(MPI, *arguments)


@pytest.fixture(scope="session")
def run_in_sandbox(run_on_shoal):
    """Run on three ranks of one host without `process_vm_readv`, so that `Win.Create` windows use messages."""
    return lambda run_rank, *arguments: run_on_shoal(run_without_process_access, run_rank, *arguments)


@pytest.fixture(params=["run_on_shoal", "run_in_sandbox", "run_on_two_hosts"])
def run_on_each_path(request):
    return request.getfixturevalue(request.param)
