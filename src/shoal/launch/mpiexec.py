"""Starting a job's ranks through the `mpiexec` of a real MPI, for `shoal run --real-mpi4py`."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shoal.launch.mpiexec_rank import PLAN_VARIABLE
from shoal.launch.supervisor import ProcessPlan
from shoal.runtime import launcher_log
from shoal.transport.system.topology import count_usable_cores

# Prints the implementation and the library file of the real mpi4py, without initializing MPI.
_PROBE_SOURCE = """
import ctypes, json, mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
symbol_info = (ctypes.c_void_p * 4)()
ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Init, symbol_info)
print(json.dumps([MPI.get_vendor()[0], ctypes.string_at(symbol_info[0]).decode()]))
"""
# These tell a rank that its parent is shoal's supervisor process, which under `mpiexec` is only an ancestor.
_SUPERVISOR_VARIABLES = ("SHOAL_JOB", *launcher_log.VARIABLE_NAMES)


class MpiexecNotFoundError(RuntimeError):
    """mpi4py is installed, but no `mpiexec` can start its ranks."""


class Mpiexec(NamedTuple):
    """An `mpiexec` executable: Open MPI's, or else Hydra, which MPICH, MVAPICH and Intel MPI share."""

    path: Path
    is_open_mpi: bool
    has_mpi4py: bool
    """Whether the ranks can import the real mpi4py."""

    def adapt_command(self, command: Sequence[str]) -> list[str]:
        """Run a Python program under `-m mpi4py`, or an uncaught exception would deadlock in `MPI_Finalize`."""
        python, *arguments = command
        if self.has_mpi4py and python == sys.executable:
            match arguments:
                case ["--", *script_arguments]:
                    return [python, "-m", "mpi4py", *script_arguments]
                case ["-m", module, *_] if not module.startswith(("mpi4py", "shoal.mpi")):
                    return [python, "-m", "mpi4py", *arguments]
        return list(command)

    def create_plan(self, rank_plans: Sequence[ProcessPlan], supervisor_pid: int) -> ProcessPlan:
        """Return the `Popen` arguments of one `mpiexec` process, given those of each rank in `rank_plans`."""
        environments = [
            {name: value for name, value in plan["env"].items() if name not in _SUPERVISOR_VARIABLES}
            for plan in rank_plans
        ]
        shared_environment = dict(set.intersection(*(set(environment.items()) for environment in environments)))
        has_terminal = os.isatty(0)  # Open MPI forwards a terminal's input only from the foreground process group
        rank_settings = [
            {
                "variables": dict(environment.items() - shared_environment.items()),
                "streams": [0 if has_terminal else None, plan["stdout"], plan["stderr"]],
                "cpus": plan["cpus"],
            }
            for plan, environment in zip(rank_plans, environments, strict=True)
        ]
        job = {
            "command": rank_plans[0]["args"],
            "rank_variable": "OMPI_COMM_WORLD_RANK" if self.is_open_mpi else "PMI_RANK",
            "descriptor_directory": f"/proc/{supervisor_pid}/fd",
            "ranks": rank_settings,
        }
        rank_count = len(rank_plans)
        wrapper_command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("mpiexec_rank.py"))]
        return {
            "args": [str(self.path), *self._list_options(rank_count), "-n", str(rank_count), *wrapper_command],
            "env": shared_environment | {PLAN_VARIABLE: json.dumps(job)},
            "stdin": subprocess.DEVNULL if has_terminal else None,
            "cpus": None,
        }

    def _list_options(self, rank_count: int) -> list[str]:
        """Keep the ranks on this host even inside an allocation, and disable Open MPI's root check and CPU binding."""
        hosts = f"localhost:{max(rank_count, count_usable_cores())}"  # the slot count is MPI_UNIVERSE_SIZE
        if self.is_open_mpi:
            return ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--host", hosts]
        return ["-launcher", "fork", "-hosts", hosts]


def find_mpiexec(command: Sequence[str], environment: Mapping[str, str]) -> Mpiexec | None:
    """Return the `mpiexec` of the mpi4py that `command` would import in `environment`.

    Without mpi4py, return the first `mpiexec` in the interpreter's directory or on PATH, or else None.
    """
    python = command[0] if re.fullmatch(r"python[\d.]*", Path(command[0]).name) else sys.executable
    directories = [Path(python).parent, *map(Path, os.get_exec_path(environment))]
    probe = subprocess.run(
        [python, "-c", _PROBE_SOURCE], env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if probe.returncode:  # a program that needs this mpi4py will fail with the same error
        return next(_iterate_candidates(directories, has_mpi4py=False), None)
    vendor, library_path = json.loads(probe.stdout.splitlines()[-1])
    prefixes = Path(library_path).resolve().parents
    for mpiexec in _iterate_candidates([*(prefix / "bin" for prefix in prefixes), *directories], has_mpi4py=True):
        if mpiexec.is_open_mpi == (vendor == "Open MPI"):
            return mpiexec
    raise MpiexecNotFoundError(
        f"mpi4py uses {vendor} ({library_path}), but no mpiexec of that MPI is beside the library or on PATH. "
        "Add its directory to PATH, or start the job with that MPI's own launcher, such as srun"
    )


def _iterate_candidates(directories: Sequence[Path], *, has_mpi4py: bool) -> Iterator[Mpiexec]:
    for directory in dict.fromkeys(directories):
        for name in ("mpiexec", "mpiexec.openmpi", "mpiexec.hydra"):  # Debian installs several implementations
            if path := shutil.which(name, path=directory):
                result = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
                is_open_mpi = bool(re.search("Open MPI|OpenRTE", result.stdout))
                if is_open_mpi or re.search(r"HYDRA|Intel\(R\) MPI", result.stdout):
                    yield Mpiexec(Path(path), is_open_mpi, has_mpi4py)
