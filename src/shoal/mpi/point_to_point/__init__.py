"""The point-to-point methods of `MPI.Comm`, the validation of their arguments, and `MPI.Message`."""
