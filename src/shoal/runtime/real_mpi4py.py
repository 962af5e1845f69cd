"""Finding and importing the installed mpi4py, even if shoal's own `mpi4py` package, the shim, shadows it."""

import sys
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

SHIM_DIRECTORY = str(Path(__file__).parents[1] / "mpi" / "shim")
PMI_MARKER_VARIABLE = "SHOAL_PMI"  # set to "<rank>/<size>" whenever shoal sets PMI_RANK and PMI_SIZE


def has_shim_pmi_variables(environment: Mapping[str, str]) -> bool:
    """Return whether shoal set PMI_RANK and PMI_SIZE for the shim. Return False if a PMI launcher set them."""
    values = f"{environment.get('PMI_RANK')}/{environment.get('PMI_SIZE')}"
    return environment.get(PMI_MARKER_VARIABLE) == values and "PMI_FD" not in environment


def is_installed() -> bool:
    if SHIM_DIRECTORY not in sys.path:
        return bool(find_spec("mpi4py"))
    spec = PathFinder.find_spec("mpi4py", [entry for entry in sys.path if entry != SHIM_DIRECTORY])
    return bool(spec and spec.loader)


def import_mpi() -> ModuleType:
    """Return the real `mpi4py.MPI`, whose first import initializes MPI. The program's `mpi4py.MPI` is unchanged."""
    package = import_module("mpi4py")
    search_path = [entry for entry in package.__path__ if str(Path(entry).parent) != SHIM_DIRECTORY]
    if len(search_path) == len(package.__path__):
        return import_module("mpi4py.MPI")
    return _load_extension(package, tuple(search_path))


@cache
def _load_extension(package: ModuleType, search_path: tuple[str, ...]) -> ModuleType:
    # mpi4py's wheels add a finder to `sys.meta_path`, which selects the build for the installed MPI.
    specs = (finder.find_spec("mpi4py.MPI", search_path) for finder in sys.meta_path if search_path)
    spec = next(filter(None, specs), None)
    if not spec or not spec.loader:
        raise ModuleNotFoundError("mpi4py is not installed", name="mpi4py")
    options = dict(vars(package.rc))  # the program has set these for the shim, so they are hidden from the extension
    was_imported = "mpi4py.MPI" in sys.modules  # if not, the extension registers itself there, in place of the shim
    vars(package.rc).clear()
    try:
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
    finally:
        vars(package.rc).update(options)
        if not was_imported:
            sys.modules.pop("mpi4py.MPI", None)
    return module
