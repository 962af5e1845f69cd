"""The collective methods of `MPI.Comm`, and the validation of their arguments."""
