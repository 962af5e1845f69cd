"""The NumPy frontend's decoder: kernels that turn the arguments of a `Group` method into a request."""
