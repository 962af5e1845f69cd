"""MPI-IO: `MPI.File` on a POSIX file that every rank of the communicator can open."""
