"""The state behind an `MPI.Comm`: its ranks, its topology and the shoal communicator that executes its calls."""
