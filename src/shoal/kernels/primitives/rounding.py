"""Rounding of sizes, which must not be negative. Nothing here needs the GIL."""

from shoal.kernels.toolchain.declarations import kernel


@kernel
def round_down(size_bytes: int, alignment: int) -> int:
    """Return `size_bytes` rounded down to a multiple of `alignment`, which must be a power of two."""
    return size_bytes & -alignment


@kernel
def round_up(size_bytes: int, alignment: int) -> int:
    """Return `size_bytes` rounded up to a multiple of `alignment`, which must be a power of two."""
    return round_down(size_bytes + alignment - 1, alignment)


@kernel
def divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor
