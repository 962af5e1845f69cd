"""Kernels: Python functions that Numba compiles to machine code. llvmlite compiles the reduction loops.

A rank calls the compiled code through `native`, and both use the structures in `layout`. Modules that import
Numba are loaded only by `toolchain.build`, in a separate process, when the cache is cold.
"""
