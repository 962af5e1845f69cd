"""Preparing this process's file descriptor table for the descriptors that shoal opens."""

import errno
import os
import resource
from pathlib import Path

RESERVED_DESCRIPTOR_COUNT = 64  # headroom for the rest of the process


def open_standard_descriptors() -> None:
    """Open the null device as each of stdin, stdout and stderr that is closed, as it may be in a daemon.

    One of shoal's files would otherwise get that descriptor, and any library that prints would corrupt the file.
    """
    for descriptor in range(3):
        try:
            os.fstat(descriptor)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)  # `open` returns the lowest free descriptor


def raise_descriptor_limit(new_descriptor_count: int) -> None:
    """Raise the soft limit, as far as the hard limit allows, so that `new_descriptor_count` more can be opened."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    required_count = len(list(Path("/dev/fd").glob("*"))) + new_descriptor_count + RESERVED_DESCRIPTOR_COUNT
    if soft_limit != resource.RLIM_INFINITY and soft_limit < required_count:
        soft_limit = required_count if hard_limit == resource.RLIM_INFINITY else min(required_count, hard_limit)
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
