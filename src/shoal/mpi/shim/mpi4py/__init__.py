"""The shim: the package that `import mpi4py` finds first in a job that runs on shoal.

If mpi4py is installed, the shim loads it and prepends this directory to `mpi4py.__path__`, which replaces only
`mpi4py.MPI`. Any interpreter that a rank starts may import this module, which therefore must not import shoal.
"""

import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

__version__ = "4.1.0"
__all__ = ["MPI"]


class Rc:
    """mpi4py's options. shoal needs none of them, but programs set them."""

    initialize = threads = fast_reduce = recv_mprobe = True
    thread_level, errors, finalize, irecv_bufsz = "multiple", "exception", None, 32768

    def __call__(self, **options: Any) -> None:
        vars(self).update(options)


def get_config() -> dict[str, str]:
    return {}


def _is_shim_enabled() -> bool:
    """Return False if the shim is disabled, or if a nested launcher has changed a variable recorded in SHOAL_MPI4PY."""
    variables = json.loads(os.environ.get("SHOAL_MPI4PY", "null"))
    return variables is not None and all(os.environ.get(name) == value for name, value in variables.items())


def _load_installed_package() -> None:
    shim_directory = Path(__file__).parent
    search_path = [entry for entry in sys.path if not Path(entry, __name__, "MPI.py").is_file()]
    spec = PathFinder.find_spec(__name__, search_path)
    if spec and spec.loader:
        installed_package = sys.modules[__name__] = module_from_spec(spec)
        spec.loader.exec_module(installed_package)
        if _is_shim_enabled():
            installed_package.__path__.insert(0, str(shim_directory))
    elif _is_shim_enabled():
        sys.modules[f"{__name__}.rc"] = rc
    else:
        raise ModuleNotFoundError(f"No module named {__name__!r}", name=__name__)


rc = Rc()
_load_installed_package()
