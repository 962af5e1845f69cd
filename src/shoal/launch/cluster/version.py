"""Identifying an installation of shoal, so that the launcher can check that every host has the same one."""

import os
import zlib
from functools import cache
from pathlib import Path


@cache
def compute_source_checksum() -> int:
    """Return a checksum of the package's source, which also distinguishes commits with the same version number."""
    checksum = 0
    for directory, subdirectory_names, file_names in os.walk(Path(__file__).parents[2]):
        subdirectory_names[:] = sorted(set(subdirectory_names) - {"__pycache__"})
        for name in sorted(name for name in file_names if name.endswith(".py")):
            with open(f"{directory}/{name}", "rb", buffering=0) as file:  # noqa: PTH123 (pathlib doubles the time)
                checksum = zlib.crc32(file.read(), checksum)
    return checksum


def describe_version() -> str:
    """Return the version number and the source checksum, for an error message."""
    from importlib import metadata  # a top-level import would add 25% to the start-up time on each host

    try:
        version = metadata.version("shoal")
    except metadata.PackageNotFoundError:  # a source tree on PYTHONPATH
        version = "without package metadata"
    return f"{version} (source checksum {compute_source_checksum():08x})"
