"""The MPI frontend's kernels (functions compiled by Numba), which decode mpi4py's arguments without calling Python."""
