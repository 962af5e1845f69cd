"""Translating between addresses and offsets in the job file (a host's shared memory). Nothing here needs the GIL."""

from shoal.kernels.layout import NULL, Address, ProcessStruct
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import load_acquire

NOT_SHARED = -2


@kernel
def find_file_offset(process: ProcessStruct, address: Address, size_bytes: int) -> int:
    """Return the offset in the job file of `size_bytes` at `address`, or NOT_SHARED if they are not in that file."""
    for index in range(process.arena_count):  # an arena is a range of the file from which shared arrays are allocated
        arena = process.arenas[index]
        if arena.address <= address and address + size_bytes <= arena.address + arena.size_bytes:
            return address - arena.address + arena.offset
    return NOT_SHARED


@kernel
def find_mapped_address(process: ProcessStruct, file_offset: int, size_bytes: int) -> Address:
    """Return the address of a range of the job file, or NULL if it ends beyond this process's mapping."""
    # The acquire load orders the read of `window`, the mapping's address, which another thread may have just replaced.
    is_mapped = file_offset + size_bytes <= load_acquire(get_address(process.window_bytes))
    return process.window + file_offset if is_mapped else NULL
