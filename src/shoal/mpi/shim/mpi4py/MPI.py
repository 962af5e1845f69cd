"""The replacement for `mpi4py.MPI`. This module replaces itself in `sys.modules` with `shoal.MPI`."""

import sys

try:
    from shoal.mpi import MPI, import_guard
except ImportError as error:
    error.add_note(f"shoal replaces mpi4py here: install it for {sys.executable}, or use shoal run --real-mpi4py.")
    raise

if MPI.COMM_WORLD.size > 1:
    import_guard.install_import_guard()
sys.modules[__name__] = MPI
