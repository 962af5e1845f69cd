"""The loops that copy `size_bytes` from `source` to `target`, which must not overlap. `copying` selects among them.

The loops replace libc's `memcpy`, which selects by CPU model: on AMD Zen 3, glibc 2.34 to 2.39 uses `rep movsb` even at
page offsets where that instruction is 12 times slower than a vector loop. No loop needs the GIL.
"""

from shoal.kernels.layout import CACHE_LINE_BYTES, IS_X86, PREFETCHING_LOOP, STREAMING_LOOP, STRING_LOOP, Address
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import (
    copy_fixed,
    copy_string,
    prefetch_to_read,
    prefetch_to_write,
    stream_fence,
    stream_line,
)

PREFETCH_DISTANCE_BYTES = 1024


@kernel
def copy_vectors(target: Address, source: Address, size_bytes: int) -> None:
    """Copy any number of bytes with ordinary stores. For a remainder, the last store overlaps the previous one."""
    if size_bytes >= CACHE_LINE_BYTES:
        copy_fixed(target, source, CACHE_LINE_BYTES)
        aligned_offset = CACHE_LINE_BYTES - (target & (CACHE_LINE_BYTES - 1))
        for offset in range(aligned_offset, size_bytes - CACHE_LINE_BYTES, CACHE_LINE_BYTES):
            copy_fixed(target + offset, source + offset, CACHE_LINE_BYTES)
        copy_fixed(target + size_bytes - CACHE_LINE_BYTES, source + size_bytes - CACHE_LINE_BYTES, CACHE_LINE_BYTES)
    elif size_bytes >= 32:
        copy_fixed(target, source, 32)
        copy_fixed(target + size_bytes - 32, source + size_bytes - 32, 32)
    elif size_bytes >= 16:
        copy_fixed(target, source, 16)
        copy_fixed(target + size_bytes - 16, source + size_bytes - 16, 16)
    elif size_bytes >= 8:
        copy_fixed(target, source, 8)
        copy_fixed(target + size_bytes - 8, source + size_bytes - 8, 8)
    elif size_bytes >= 4:
        copy_fixed(target, source, 4)
        copy_fixed(target + size_bytes - 4, source + size_bytes - 4, 4)
    elif size_bytes > 0:
        copy_fixed(target, source, 1)
        copy_fixed(target + (size_bytes >> 1), source + (size_bytes >> 1), 1)
        copy_fixed(target + size_bytes - 1, source + size_bytes - 1, 1)


@kernel
def run_copy_loop(loop: int, target: Address, source: Address, size_bytes: int, next_source: Address) -> None:
    """Copy `size_bytes`, at least CACHE_LINE_BYTES, with `loop`, which is one of the `*_LOOP` constants.

    STREAMING_LOOP also prefetches `size_bytes` from `next_source`, so that memory reads overlap the writes.
    """
    offset = -target & (CACHE_LINE_BYTES - 1)  # of the first cache line boundary in the target
    copy_fixed(target, source, CACHE_LINE_BYTES)
    if loop == PREFETCHING_LOOP:
        # The prefetches stop at the end of the target, since the lines after it may be in use on another core.
        while offset + PREFETCH_DISTANCE_BYTES < size_bytes:
            prefetch_to_write(target + offset + PREFETCH_DISTANCE_BYTES)
            copy_fixed(target + offset, source + offset, CACHE_LINE_BYTES)
            offset += CACHE_LINE_BYTES
    elif loop == STREAMING_LOOP:
        while offset + CACHE_LINE_BYTES <= size_bytes:
            prefetch_to_read(next_source + offset)
            stream_line(target + offset, source + offset)
            offset += CACHE_LINE_BYTES
        stream_fence()
    elif loop == STRING_LOOP and IS_X86:
        copy_string(target + offset, source + offset, size_bytes - offset)  # `rep movsb`
        return
    copy_vectors(target + offset, source + offset, size_bytes - offset)
