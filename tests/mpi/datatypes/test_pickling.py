"""Replacing the functions of `MPI.pickle`."""

import pickle


def test_a_program_may_replace_the_pickler(run_on_each_mpi):
    def run_rank(MPI):
        MPI.pickle.__init__(lambda obj: obj.encode(), lambda data: bytes(data).decode().upper())
        try:
            return MPI.COMM_WORLD.bcast("all"), MPI.COMM_SELF.sendrecv("one", 0)
        finally:
            MPI.pickle.__init__()

    assert run_on_each_mpi(run_rank) == [("ALL", "ONE")] * 3


def test_a_program_may_replace_the_unpickler_alone(run_on_each_mpi):
    def run_rank(MPI):
        MPI.pickle.__init__(loads=lambda data: [pickle.loads(data)])
        try:
            return MPI.COMM_WORLD.allgather("all")
        finally:
            MPI.pickle.__init__()

    assert run_on_each_mpi(run_rank) == [[["all"]] * 3] * 3
