"""The kernels' interface to the CPython interpreter."""
