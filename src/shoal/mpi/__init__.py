"""The mpi4py frontend. `shoal.mpi.MPI` exports its public names, and `shim/` installs that module as `mpi4py.MPI`.

Names, arguments and semantics are those of mpi4py 4, so a method that follows mpi4py's reference has no docstring.
"""

from shoal.core.platform_support import check_platform

check_platform()
