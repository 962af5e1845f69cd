"""`Spawn`, and the lifetime of the spawned processes."""

import sys

import numpy as np
import psutil
import pytest

from shoal import MPI
from shoal.core.polling import poll_until
from shoal.mpi.communicator.spawn import parse_command

SHOAL_RUN = sys.executable, "-m", "shoal", "run"
RUN_WITHOUT_LAUNCHER = sys.executable, "-m", "shoal.mpi"


def test_args_may_be_an_array_of_strings():
    command = parse_command(sys.executable, np.array(["a", "b"]), maxprocs=1, info=MPI.INFO_NULL)
    assert command.argv[1:] == ["a", "b"]


def test_parents_and_children_communicate_and_the_launcher_waits_for_the_children(run_script):
    source = """
        import os, sys, time
        from mpi4py import MPI

        world, comm = MPI.COMM_WORLD, MPI.Comm.Get_parent()
        name = f"parent {world.rank}"
        if comm:
            appnum = world.Get_attr(MPI.APPNUM)
            name = f"child {world.rank} of {world.allreduce(1)}: {appnum} {sys.argv[1]} {os.getcwd() == '/'}"
            assert comm.remote_group.Translate_ranks() == [MPI.UNDEFINED] * 2
        else:
            for command, reason in ("no-such-program", "No such file"), ("false", "spawned process 0"):
                try:
                    world.Spawn(command)
                except MPI.Exception as error:
                    assert error.error_class == MPI.ERR_SPAWN and reason in str(error), error
                else:
                    sys.exit(f"{command} was spawned")
            infos, errcodes = [MPI.INFO_NULL, MPI.Info.Create({"wdir": "/"})], []
            arguments = [[__file__, "a"], [__file__, "b"]]
            comm = world.Spawn_multiple([sys.executable] * 2, arguments, None, infos, 1, errcodes)
            assert errcodes == [[MPI.SUCCESS]] * 2
        merged_comm = comm.Merge()
        names = merged_comm.allgather(name)
        assert merged_comm.Split(0, -merged_comm.rank).allgather(name) == names[::-1] and merged_comm.Shrink().size == 4
        comm.Disconnect()
        assert not MPI.Comm.Get_parent()
        if merged_comm.rank == 3:
            MPI.Finalize()
            time.sleep(0.3)  # the parents reach their exit meanwhile
            print(*names, sep="\\n")
    """
    result = run_script(source, *SHOAL_RUN, "-n", 2)
    expected = ["parent 0", "parent 1", "child 0 of 2: 0 a False", "child 1 of 2: 1 b True"]
    assert (result.returncode, result.stdout.splitlines()) == (0, expected), result.stderr


def test_a_pool_executor_returns_results_and_a_killed_worker_terminates_the_job(run_script, open_mpi):
    source = """
        import os, signal
        from mpi4py.futures import MPIPoolExecutor
        from shoal.launch import tracker

        if __name__ == "__main__":
            tracker.GRACE_SECONDS *= 0.05
            with MPIPoolExecutor() as pool:
                print(pool.num_workers, *pool.map(pow, [2, 3], [3, 2]), flush=True)
                pool.submit(signal.raise_signal, signal.SIGKILL).result()
    """
    result = run_script(source, *open_mpi.python_command, "-m", "shoal.mpi", MPIEXEC_UNIVERSE_SIZE="3")
    assert (result.returncode, result.stdout) == (137, "2 8 9\n"), result.stderr
    assert "its spawned process" in result.stderr and "was killed by SIGKILL" in result.stderr


@pytest.mark.parametrize(
    ("last_statement", "exit_code", "message"),
    [
        ("os.kill(os.getpid(), 9)", -9, ""),
        ("1 / 0", 1, "ZeroDivisionError"),
        ("comm.send('receive', 0)", 1, "rank 0 exited or closed the group"),
        ("comm.send('abort', 0)", 7, "spawned process 0 called MPI.Abort(7)"),
    ],
)
def test_no_child_outlives_its_parent(run_script, last_statement, exit_code, message):
    source = f"""
        import os, sys, time
        from mpi4py import MPI

        if comm := MPI.Comm.Get_parent():
            comm.send(os.getpid(), 0)
            try:
                command = comm.recv()
            except MPI.Exception:
                time.sleep(1000)
            comm.Abort(7) if command == "abort" else comm.recv()
        comm = MPI.COMM_SELF.Spawn(sys.executable, __file__)
        print(comm.recv(), flush=True)
        {last_statement}
    """
    result = run_script(source, *RUN_WITHOUT_LAUNCHER)
    assert result.returncode == exit_code and message in result.stderr, result.stderr
    assert poll_until(lambda: not psutil.pid_exists(int(result.stdout)), timeout_seconds=10)
