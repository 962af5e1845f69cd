"""A real MPI under `shoal run`: the ranks form one world, or the job fails and names the cause.

A singleton is a process that initializes MPI as a world of size 1. The shim is shoal's replacement for mpi4py.
"""

import os
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from benchmarks import peers
from shoal.runtime import real_mpi4py

SHOAL_RUN = sys.executable, "-m", "shoal", "run"
PRINT_WORLD_SCRIPT = """
    from mpi4py import MPI
    print(MPI.get_vendor()[0], MPI.COMM_WORLD.allreduce(1))
"""


@pytest.fixture(params=["openmpi", "mpich"])
def mpi_python(request):
    """Return the path of a Python that has mpi4py and an MPI, but not shoal."""
    return peers.install_peer(request.param) / "python"


def test_real_mpi4py_option_starts_one_world_with_shoals_variables_and_logs(run_script, mpi_python, tmp_path):
    source = """
        import os, sys
        from mpi4py import MPI

        comm = MPI.COMM_WORLD
        assert MPI.get_vendor()[0] != "shoal" and int(os.environ["RANK"]) == comm.rank
        print(comm.allreduce(1), os.environ["WORLD_SIZE"], os.environ["COLOR"], len(os.sched_getaffinity(0)))
    """
    options = "--real-mpi4py", "--tag-output", "--log-dir", "logs", "-x", "COLOR=red", "--bind-to", "hwthread"
    result = run_script(source, *SHOAL_RUN, "-n", 2, *options, mpi_python)
    assert result.returncode == 0, result.stderr
    assert sorted(result.stdout.splitlines()) == ["[rank 0] 2 2 red 1", "[rank 1] 2 2 red 1"]
    assert "2 2 red 1" in (tmp_path / "logs/rank1.log").read_text()


def test_an_exception_ends_a_job_on_the_real_mpi4py(run_script, open_mpi):
    source = """
        from mpi4py import MPI
        assert MPI.COMM_WORLD.rank == 0, "a bad batch"
        MPI.COMM_WORLD.Barrier()
    """
    result = run_script(source, *open_mpi.python_command, "-m", "shoal", "run", "--real-mpi4py", "-n", 2)
    assert result.returncode == 1 and "a bad batch" in result.stderr
    assert "mpiexec (pid" in result.stderr.splitlines()[-1]


def test_the_real_mpi4py_cannot_start_as_a_singleton(run_script, mpi_python):
    """`python -I` ignores PYTHONPATH, and so imports the real mpi4py instead of the shim."""
    result = run_script(PRINT_WORLD_SCRIPT, *SHOAL_RUN, "-n", 2, mpi_python, "-I")
    assert (result.returncode, result.stdout) == (1, "")
    assert all(text in result.stderr for text in ("libmpi.so", "from MPI.", "PYTHONPATH", "--real-mpi4py"))


def test_the_mpiexec_of_another_mpi_cannot_start_singletons(run_script):
    path = f"{peers.install_peer('mpich')}{os.pathsep}{os.environ['PATH']}"
    command = "env", peers.install_peer("openmpi") / "python"
    result = run_script(PRINT_WORLD_SCRIPT, *SHOAL_RUN, "--real-mpi4py", "-n", 2, *command, PATH=path)
    assert result.returncode == 1 and "belongs to another MPI" in result.stderr


LOAD_LIBRARY_SCRIPT = """
    import ctypes, os
    from mpi4py import MPI

    library = ctypes.CDLL(os.environ["LIBRARY"], ctypes.RTLD_GLOBAL)
    print(MPI.COMM_WORLD.allreduce(1), flush=True)
    if "INITIALIZE" in os.environ:
        library.MPI_Init(None, None)
        library.MPI_Finalize()
"""


@pytest.fixture
def library_path():
    return str(peers.install_peer("openmpi").parent / "lib/libmpi.so.40")


def test_a_library_that_is_only_loaded_does_not_fail_the_job(run_script, library_path):
    result = run_script(LOAD_LIBRARY_SCRIPT, *SHOAL_RUN, "-n", 2, LIBRARY=library_path)
    assert (result.returncode, result.stdout) == (0, "2\n2\n")


@pytest.mark.parametrize("command_prefix", [[], ["env", "-u", "PMIX_SERVER_URI21"]], ids=["launcher", "exit handler"])
def test_a_library_that_initializes_mpi_fails_the_job(run_script, library_path, command_prefix):
    """`shoal run` detects `MPI_Init` through PMIX_SERVER_URI21. Without that variable, the rank's exit handler does."""
    variables = {"LIBRARY": library_path, "INITIALIZE": "1", "OMPI_MCA_btl": "self", "OMPI_MCA_pml": "ob1"}
    result = run_script(LOAD_LIBRARY_SCRIPT, *SHOAL_RUN, "-n", 2, *command_prefix, sys.executable, **variables)
    assert result.returncode == 1
    assert "libmpi.so.40" in result.stderr and "--real-mpi4py" in result.stderr


def test_a_nested_mpich_mpiexec_starts_a_separate_world(run_script):
    mpich_directory = peers.install_peer("mpich")
    only_on_rank_0 = "sh", "-c", '[ "$RANK" = 1 ] || exec "$@"', "sh"
    nested_command = mpich_directory / "mpiexec", "-n", 2, mpich_directory / "python"
    result = run_script(PRINT_WORLD_SCRIPT, *SHOAL_RUN, "-n", 2, *only_on_rank_0, *nested_command)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("MPICH") == result.stdout.count("2") == 2


def test_the_pth_file_enables_the_shim_when_pythonpath_is_overwritten(run_script, tmp_path):
    venv.create(tmp_path / "venv")
    site_directory = Path(site.getsitepackages([str(tmp_path / "venv")])[0])
    (site_directory / "_installed.pth").write_text("\n".join(filter(None, sys.path)))
    shutil.copy(Path(real_mpi4py.SHIM_DIRECTORY, "shoal-mpi4py.pth"), site_directory)
    python = tmp_path / "venv/bin/python"
    result = run_script(PRINT_WORLD_SCRIPT, *SHOAL_RUN, "-n", 2, "env", "PYTHONPATH=lib", python, "-I")
    assert (result.returncode, result.stdout) == (0, "shoal 2\n" * 2), result.stderr
    assert real_mpi4py.SHIM_DIRECTORY not in subprocess.check_output([python, "-I", "-m", "site"], text=True)
