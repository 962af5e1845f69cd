"""Remote memory access (RMA): `MPI.Win` and its synchronization."""
