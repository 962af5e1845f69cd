"""`Finalize`, `Abort`, and calls that a program makes while its process exits."""

import signal
import sys

import pytest

SHOAL_RUN = sys.executable, "-m", "shoal", "run"
# Remove the variables of `shoal run`, so that the rank has only those that torchrun sets.
WITHOUT_LAUNCHER_LOG = "env", "-u", "SHOAL_JOB", "-u", "SHOAL_STORE", "-u", "SHOAL_LAUNCHED_AS", sys.executable


@pytest.mark.parametrize(("first_call", "shared_memory"), [("pass", 1), ("comm.Barrier()", 1), ("comm.Barrier()", 0)])
def test_finalize_waits_for_a_slow_rank_after_another_rank_has_exited(run_script, first_call, shared_memory):
    source = f"""
        import pathlib, sys, time
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        rank = comm.rank
        {first_call}
        if rank == 0:
            sys.exit()
        if rank == 2:
            time.sleep(1)
            pathlib.Path("result").write_text("written")
        MPI.Finalize()
        print(rank, pathlib.Path("result").read_text())
    """
    result = run_script(source, *SHOAL_RUN, "-n", 3, SHOAL_SHARED_MEMORY=str(shared_memory))
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, ["1 written", "2 written"]), result.stderr


def test_a_collective_with_a_rank_in_finalize_raises(run_script):
    source = """
        from mpi4py import MPI

        MPI.COMM_WORLD.Barrier()
        if MPI.COMM_WORLD.rank:
            try:
                MPI.COMM_WORLD.Barrier()
            except MPI.Exception as error:
                print(type(error).__name__, error.ranks)
        MPI.Finalize()
    """
    result = run_script(source, *SHOAL_RUN, "-n", 2)
    assert (result.returncode, result.stdout) == (0, "RankDied (0,)\n"), result.stderr


@pytest.mark.parametrize(
    ("start_method", "command", "exit_code"),
    [("fork", (), 3), ("spawn", (), 3), ("fork", WITHOUT_LAUNCHER_LOG, 128 + signal.SIGTERM)],
)
def test_abort_in_a_child_process_terminates_the_parent_rank(run_script, start_method, command, exit_code):
    source = f"""
        import multiprocessing, os, time

        def abort_job():
            from mpi4py import MPI
            MPI.COMM_WORLD.Abort(3)

        if __name__ == "__main__":
            if os.environ["RANK"] == "1":
                multiprocessing.get_context("{start_method}").Process(target=abort_job).start()
            time.sleep(100)
    """
    result = run_script(source, *SHOAL_RUN, "-n", 2, "--grace", 0, *command)
    assert result.returncode == exit_code
    assert result.stderr.splitlines()[-1].startswith("shoal run: rank 1 ")


@pytest.mark.parametrize(("size", "has_exit_handler"), [(2, True), (2, False), (1, False)])
def test_the_first_collective_may_be_in_an_exit_handler_or_a_destructor(run_script, size, has_exit_handler):
    source = f"""
        import atexit

        if {has_exit_handler}:
            atexit.register(lambda: print("handler", MPI.COMM_WORLD.allreduce(1)))
        from mpi4py import MPI

        class Solver:
            def __del__(self, MPI=MPI):
                comm = MPI.COMM_WORLD.Dup()
                print("destructor", comm.allreduce(MPI.COMM_SELF.allreduce(1)))
                comm.Free()
                MPI.Finalize()

        solver = Solver()
    """
    result = run_script(source, *SHOAL_RUN, "-n", size)
    expected = [f"destructor {size}"] * size + [f"handler {size}"] * size * has_exit_handler
    assert (result.returncode, sorted(result.stdout.splitlines()), result.stderr) == (0, expected, "")
