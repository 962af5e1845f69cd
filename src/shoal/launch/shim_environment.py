"""The environment variables under which `from mpi4py import MPI` imports `shoal.MPI`.

The shim is a package named mpi4py in `SHIM_DIRECTORY`. It takes effect only where that directory is on `sys.path`, so
installing shoal does not change the installed mpi4py. PYTHONPATH adds the directory, and so does `shoal-mpi4py.pth` in
a process that has SHOAL_MPI4PY but whose PYTHONPATH was overwritten or is ignored.
"""

import json
import os
import sys
from collections.abc import Mapping

from shoal.runtime.real_mpi4py import PMI_MARKER_VARIABLE, SHIM_DIRECTORY

# SHOAL_MPI4PY records the values of these. An mpirun or srun that a rank starts changes them, which disables the shim.
_MPI_LAUNCHER_VARIABLES = (
    *("OMPI_COMM_WORLD_RANK", "OMPI_MCA_ess_base_jobid", "PMIX_NAMESPACE", "PMIX_RANK"),
    *("PMI_RANK", "PMI_FD", "PMI_PORT", "SLURM_STEP_ID"),
)
DISABLE_SHIM_VARIABLES = {"SHOAL_MPI4PY": "null"}


def get_shim_variables(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Return the variables to add to `environment`, so that any Python that starts in it imports the shim."""
    other_entries = [entry for entry in environment.get("PYTHONPATH", "").split(os.pathsep) if entry != SHIM_DIRECTORY]
    return {
        "PYTHONPATH": os.pathsep.join([SHIM_DIRECTORY, *other_entries] if any(other_entries) else [SHIM_DIRECTORY]),
        "SHOAL_MPI4PY": json.dumps({name: environment.get(name) for name in _MPI_LAUNCHER_VARIABLES}),
    }


def get_pmi_variables(rank: int, size: int) -> dict[str, str]:
    """Return the variables by which programs recognize an MPI launch. Add them before calling `get_shim_variables`.

    PMI_FD must stay unset, because a real MPI or a nested mpirun would use that descriptor.
    """
    return {"PMI_RANK": str(rank), "PMI_SIZE": str(size), PMI_MARKER_VARIABLE: f"{rank}/{size}"}


def install_shim_in_process() -> None:
    """Enable the shim in this process and in the processes that it starts."""
    os.environ.update(get_shim_variables())
    sys.path.insert(0 if sys.flags.safe_path else 1, SHIM_DIRECTORY)  # programs expect their own directory at index 0
