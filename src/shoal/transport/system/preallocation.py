"""Reserving disk space for a file."""

import os


def preallocate_range(descriptor: int, offset: int, size_bytes: int) -> None:
    """Reserve `size_bytes` at `offset`, and extend the file if needed. On macOS, this only extends the file."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size_bytes)
    elif offset + size_bytes > os.fstat(descriptor).st_size:
        os.ftruncate(descriptor, offset + size_bytes)
