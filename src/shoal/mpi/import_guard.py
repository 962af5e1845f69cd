"""Rejection of libraries that initialize a real MPI while shoal replaces mpi4py.

No MPI launcher has started the job, so each rank would become a singleton: a separate MPI world of size 1.
"""

import ctypes
import os
import sys
from pathlib import Path
from typing import Any

from shoal.mpi import lifetime
from shoal.mpi.errors import REAL_MPI_ADVICE, make_unsupported_error
from shoal.runtime import mpi_libraries, shutdown
from shoal.runtime.bootstrap import launchers

REJECTED_MODULES = ("petsc4py.PETSc",)


class _RejectingFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name in REJECTED_MODULES:
            raise make_unsupported_error(f"{name}, which calls MPI_Init")


def install_import_guard() -> None:
    """Reject `REJECTED_MODULES`, even if they are already imported, and check at exit whether `MPI_Init` ran."""
    for name in REJECTED_MODULES:
        if name in sys.modules:
            _RejectingFinder.find_spec(name)
    sys.meta_path.insert(0, _RejectingFinder())
    shutdown.add_exit_handler(_abort_if_singleton_ran, has_peers=True)


def _abort_if_singleton_ran(error: BaseException | None) -> None:
    """Abort if a library called `MPI_Init`.

    `shoal run` intercepts `MPI_Init` itself. Under torchrun or `shoal.spawn`, only the rank can detect the call.
    """
    pid = os.getpid()
    has_initialized_mpi = any(map(_is_initialized, mpi_libraries.find_mpi_libraries(pid)))
    if has_initialized_mpi and not (error or launchers.has_mpi_launcher()):
        reason = f"it called {mpi_libraries.describe_mpi_init(pid)}, which ran as an MPI singleton on each rank"
        lifetime.abort_job(code=1, reason=f"{reason}: {REAL_MPI_ADVICE}")


def _is_initialized(library_path: Path) -> bool:
    """Call the library's `MPI_Initialized`, which is valid at any time and stays true after `MPI_Finalize`."""
    flag = ctypes.c_int()
    ctypes.CDLL(library_path).MPI_Initialized(ctypes.byref(flag))
    return bool(flag.value)
