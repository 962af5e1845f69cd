"""Finding the MPI libraries, such as MPICH, that a process has loaded, and the loaded files that call `MPI_Init`."""

import re
from pathlib import Path

from shoal.core.os_errors import suppress_system_errors
from shoal.transport.system import processes

_MPI_LIBRARY_NAME = re.compile(r"libmpi(ch|_abi|_cray|_gnu\w*)?(-[0-9a-f]+)?\.so")  # wheels add a hash to the name
_MPI_COMPONENT_PREFIXES = ("libmpi", "libopen-", "libpmi", "mca_")
_SYMBOL_SEARCH_BYTES = 16 << 20  # the file prefix to search: ELF dynamic symbol names precede the code


def find_mpi_libraries(pid: int) -> list[Path]:
    """Return the MPI libraries that process `pid` has loaded."""
    return [path for path in _list_executable_files(pid) if _MPI_LIBRARY_NAME.match(path.name)]


def find_mpi_init_callers(pid: int) -> list[Path]:
    """Return the executable and the libraries of process `pid` that refer to `MPI_Init`, other than MPI's own."""
    paths = [path for path in _list_executable_files(pid) if not path.name.startswith(_MPI_COMPONENT_PREFIXES)]
    return list(filter(_has_mpi_init_symbol, paths))


def describe_mpi_init(pid: int) -> str | None:
    """Return a phrase such as "MPI_Init of /lib/libmpi.so.40 from libpetsc.so", or None if `pid` has loaded no MPI."""
    library_paths = ", ".join(map(str, find_mpi_libraries(pid)))
    caller_names = ", ".join(path.name for path in find_mpi_init_callers(pid))
    if not (library_paths or caller_names):
        return None
    return "MPI_Init" + (library_paths and f" of {library_paths}") + (caller_names and f" from {caller_names}")


def _list_executable_files(pid: int) -> list[Path]:
    """Return the files that process `pid` has mapped as executable."""
    memory_map = processes.read_system_file(f"/proc/{pid}/maps") or ""  # psutil reads smaps, which is slower
    return list(map(Path, dict.fromkeys(re.findall(r"^\S+ ..x. \S+ \S+ \S+ +(/.*)$", memory_map, re.MULTILINE))))


def _has_mpi_init_symbol(path: Path) -> bool:
    with suppress_system_errors(), path.open("rb") as file:
        return bool(re.search(rb"MPI_Init(_thread)?\0", file.read(_SYMBOL_SEARCH_BYTES)))
    return False
