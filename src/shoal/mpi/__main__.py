"""`python -m shoal.mpi solver.py`: run a program with `shoal.MPI` as its mpi4py, under any launcher."""

import os
import runpy
import sys
from pathlib import Path
from types import ModuleType

from shoal.launch import shim_environment
from shoal.runtime.bootstrap import launchers

USAGE = "usage: python -m shoal.mpi (script.py | -m module | -c command) [argument ...]"


def install_shim() -> None:
    """Make `import mpi4py` load the shim, the package whose `MPI` module is `shoal.MPI`."""
    if not launchers.has_mpi_launcher() and (launch := launchers.detect_launch()).size > 1:
        # Many programs test PMI_RANK or PMI_SIZE before they import mpi4py.
        os.environ.update(shim_environment.get_pmi_variables(launch.rank, launch.size))
    shim_environment.install_shim_in_process()


def main() -> None:
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            install_shim()
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", command, *arguments]:
            install_shim()
            sys.argv = ["-c", *arguments]
            sys.modules["__main__"] = program = ModuleType("__main__")
            exec(command, vars(program))
        case [script, *_] if Path(script).exists():
            if not sys.flags.safe_path:  # like `python script.py`, search the script's directory first
                sys.path[0] = str(Path(script).resolve().parent)
            install_shim()
            del sys.argv[0]
            runpy.run_path(script, run_name="__main__")
        case [script, *_] if not script.startswith("-"):
            sys.exit(f"python -m shoal.mpi: no such script: {script}")
        case ["-h" | "--help"]:
            print(USAGE)
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()
