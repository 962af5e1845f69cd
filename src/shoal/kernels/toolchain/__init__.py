"""Declaring, compiling, caching and linking kernels: Python functions that Numba compiles to machine code."""
