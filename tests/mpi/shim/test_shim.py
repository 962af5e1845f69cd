"""The shim, which makes `import mpi4py` load `shoal.MPI`: which processes use it, and how their job exits."""

import sys

import shoal

SHOAL_RUN = sys.executable, "-m", "shoal", "run"
PRINT_VENDOR_SCRIPT = """
    from mpi4py import MPI
    print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))
"""


def get_sorted_lines(result):
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def test_an_executable_gets_the_shim_with_no_mpi4py_installed(run_script):
    source = """
        import mpi4py.rc
        mpi4py.rc.initialize = False
        from mpi4py import MPI
        import shoal

        assert MPI is shoal.MPI and not MPI.Is_initialized()
        MPI.Init()
        print(MPI.COMM_WORLD.allreduce(1))
        MPI.Finalize()
    """
    assert get_sorted_lines(run_script(source, *SHOAL_RUN, "-n", 2, "env", sys.executable)) == ["2", "2"]


def test_python_m_shoal_mpi_runs_a_script_as_python_would(run_script, tmp_path):
    source = """
        import os, sys
        assert "numpy" not in sys.modules and os.environ["PMI_SIZE"] == "2"
        from mpi4py import MPI
        print(__name__, sys.path[0], len(sys.argv), MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))
    """
    result = run_script(source, *SHOAL_RUN, "--real-mpi4py", "-n", 2, "-m", "shoal.mpi")
    assert get_sorted_lines(result) == [f"__main__ {tmp_path} 1 shoal 2"] * 2


def test_spawned_ranks_get_the_shim():
    def run_rank(world):
        from mpi4py import MPI

        return MPI.COMM_WORLD.allgather(world.rank)

    assert shoal.spawn(run_rank, 2) == [[0, 1], [0, 1]]


def test_real_mpi4py_option_and_a_nested_mpirun_disable_the_shim(run_script, open_mpi):
    shoal_run = *open_mpi.python_command, "-m", "shoal", "run", "-n", 1
    assert get_sorted_lines(run_script(PRINT_VENDOR_SCRIPT, *shoal_run, "--real-mpi4py")) == ["Open MPI 1"]
    # This command omits `open_mpi.env_command`, so that mpiexec inherits the rank's PYTHONPATH, which has the shim.
    nested_command = *open_mpi.mpiexec_command, "-n", 2, open_mpi.python_path
    assert get_sorted_lines(run_script(PRINT_VENDOR_SCRIPT, *shoal_run, *nested_command)) == ["Open MPI 2"] * 2


def test_mpi4pys_own_modules_run_on_the_shim(run_script, open_mpi):
    source = """
        import numpy as np
        from mpi4py import MPI
        from mpi4py.futures import MPIPoolExecutor
        from mpi4py.util import dtlib

        def describe_worker(x):
            return MPI.get_vendor()[0], MPI.COMM_WORLD.rank > 0, int(x.sum())

        if __name__ == "__main__":
            record_dtype = np.dtype("i1,f8", align=True)
            assert dtlib.to_numpy_dtype(dtlib.from_numpy_dtype(record_dtype)) == record_dtype
            with MPIPoolExecutor(use_pkl5=True) as pool:
                print(*pool.map(describe_worker, [np.ones(100_000), np.ones(3)]))
    """
    result = run_script(source, *open_mpi.python_command, "-m", "shoal", "run", "-n", 3, "-m", "mpi4py.futures")
    assert get_sorted_lines(result) == ["('shoal', True, 100000) ('shoal', True, 3)"]


def test_a_pool_that_cannot_start_its_workers_ends_the_job_rather_than_hang(run_script, open_mpi):
    source = """
        from mpi4py.futures import MPIPoolExecutor
        MPIPoolExecutor(2, python_exe="no-such-python").submit(abs, 1).result()
    """
    result = run_script(source, *open_mpi.python_command, "-m", "shoal", "run", "-n", 1)
    assert result.returncode == 1
    assert "could not start its workers" in result.stderr and "no-such-python" in result.stderr


def test_reading_the_rank_and_size_does_not_communicate(run_script):
    source = """
        import os, pathlib, time

        if os.environ["RANK"] == "1":
            from mpi4py import MPI
            pathlib.Path("rank_and_size").write_text(f"{MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size}")
        else:
            while not pathlib.Path("rank_and_size").exists() or not pathlib.Path("rank_and_size").read_text():
                time.sleep(0.01)
            print(pathlib.Path("rank_and_size").read_text())
    """
    assert get_sorted_lines(run_script(source, *SHOAL_RUN, "-n", 2)) == ["1 of 2"]


def test_exit_completes_a_pending_send_while_another_rank_never_communicates(run_script):
    source = """
        import time
        from mpi4py import MPI
        from shoal.runtime import job

        job.CLOSE_TIMEOUT_SECONDS *= 0  # this timeout for pending requests at exit must not apply to an MPI send
        world = MPI.COMM_WORLD
        if world.rank == 0:
            time.sleep(0.3)  # rank 2 reaches its exit handler meanwhile
            world.isend(bytes(1 << 22), 1)
        elif world.rank == 1:
            world.probe()
            time.sleep(0.3)  # rank 0 reaches its exit handler meanwhile
            print(len(world.recv()))
    """
    assert get_sorted_lines(run_script(source, *SHOAL_RUN, "-n", 3)) == [str(1 << 22)]


def test_polling_for_a_message_from_an_exited_rank_does_not_raise(run_script):
    source = """
        from mpi4py import MPI
        from shoal.mpi.request import is_orphaned_receive

        world, status = MPI.COMM_WORLD, MPI.Status()
        world.Barrier()
        if world.rank == 0:
            request, has_detected_exit = world.irecv(source=1), False
            while not has_detected_exit:
                has_detected_exit = is_orphaned_receive(request._target)
                assert not request.Test() and not world.Iprobe(1) and MPI.Request.Testsome([request]) == []
            request.Cancel()
            request.Wait(status)
            print(status.cancelled)
    """
    assert get_sorted_lines(run_script(source, *SHOAL_RUN, "-n", 2)) == ["True"]


def test_petsc_is_rejected_because_it_would_run_as_singletons(run_script, tmp_path):
    (tmp_path / "petsc4py").mkdir()
    (tmp_path / "petsc4py" / "PETSc.py").touch()
    source = """
        import os
        for name in ["mpi4py.MPI", "petsc4py.PETSc"][:: 1 if os.environ["RANK"] == "0" else -1]:
            try:
                __import__(name)
            except NotImplementedError as error:
                print(name, "--real-mpi4py" in str(error))
    """
    assert get_sorted_lines(run_script(source, *SHOAL_RUN, "-n", 2)) == ["mpi4py.MPI True", "petsc4py.PETSc True"]


RECEIVE_FROM_FAILING_RANK = """
    import pathlib, time
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    world.Barrier()
    if world.rank == 1:
        {}
    else:
        try:
            world.recv(source=1)
        except MPI.Exception as error:
            print(type(error).__name__, error.ranks, str(error).splitlines()[0])
            pathlib.Path("error_reported").touch()
"""


def test_an_uncaught_exception_raises_rank_died_on_a_waiting_rank(run_script):
    result = run_script(RECEIVE_FROM_FAILING_RANK.format("raise KeyError('lost')"), *SHOAL_RUN, "-n", 2)
    assert result.returncode == 1
    assert result.stdout.startswith("RankDied (1,) rank 1 ")


def test_abort_ends_the_job_with_its_code(run_script):
    result = run_script(RECEIVE_FROM_FAILING_RANK.format("world.Abort(7)"), *SHOAL_RUN, "-n", 2)
    assert result.returncode == 7
    assert result.stdout.startswith("RankDied (1,) rank 1 ") and "MPI.Abort(7)" in result.stderr


def test_a_receive_raises_rank_stalled_after_shoal_timeout(run_script):
    source = RECEIVE_FROM_FAILING_RANK.format("while not pathlib.Path('error_reported').exists(): time.sleep(0.01)")
    assert run_script(source, *SHOAL_RUN, "-n", 2, SHOAL_TIMEOUT="3").stdout.startswith("RankStalled (1,)")
