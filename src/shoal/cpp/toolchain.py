"""Finding the headers and libraries that a C++ program needs, and formatting them for CMake and for a compiler."""

import os
import runpy
import sys
import sysconfig
from dataclasses import dataclass
from importlib.metadata import files
from importlib.util import find_spec
from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parent
_CXX_STANDARD = 20
_PIP_INSTALL = f"{sys.executable} -m pip install"
_PYTHON_LIBRARY_NAME = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
_EMBEDDING_ERROR = (
    f"an executable cannot embed this Python, which has no {_PYTHON_LIBRARY_NAME}. "
    "Use CMake, and replace add_executable with shoal_add_executable, which needs no such library"
)


class MissingDependencyError(Exception):
    """The environment lacks a required file. The message names the file and the command that installs it."""


@dataclass(frozen=True)
class Toolchain:
    torch_directory: Path
    include_directories: list[Path]
    torch_libraries: list[Path]
    python_library: Path | None
    """None if this Python has no shared library, so that a program cannot embed it."""
    summary_lines: list[str]
    """Descriptions of Python, torch and its GPU support, for CMake to print."""

    @property
    def python_path_macro(self) -> str:
        """The macro for the interpreter's path, as byte values: no quoting works in all of make, sh and CMake."""
        return f"SHOAL_PYTHON={','.join(map(str, os.fsencode(sys.executable)))}"

    def get_compiler_flags(self) -> list[str]:
        include_flags = [f"-isystem{directory}" for directory in self.include_directories]
        return [f"-std=c++{_CXX_STANDARD}", f"-D{self.python_path_macro}", *include_flags]

    def get_linker_flags(self) -> list[str]:
        """Return the linker's flags for an executable that embeds Python."""
        if self.python_library is None:
            raise MissingDependencyError(_EMBEDDING_ERROR)
        libraries = [*self.torch_libraries, self.python_library]
        return [*map(str, libraries), *_get_rpath_flags(libraries)]

    def format_cmake_variables(self) -> str:
        """Return the CMake code that sets the variables that `target.cmake` reads."""
        python_libraries = [self.python_library] if self.python_library else []
        variables: dict[str, list[str] | list[Path]] = {
            "target_file": [_PACKAGE_DIRECTORY / "target.cmake"],
            "torch": [self.torch_directory],
            "standard": [f"cxx_std_{_CXX_STANDARD}"],
            "definition": [self.python_path_macro],
            "includes": self.include_directories,
            "libraries": self.torch_libraries,
            "rpath_flags": _get_rpath_flags(self.torch_libraries),
            "python_library": python_libraries,
            "python_rpath_flags": _get_rpath_flags(python_libraries),
            "embedding_error": [_EMBEDDING_ERROR],
            "summary_lines": self.summary_lines,
        }
        return "\n".join(f"set(shoal_{name} [=[{';'.join(map(str, values))}]=])" for name, values in variables.items())


def find_toolchain() -> Toolchain:
    torch_directory = _find_torch_directory()
    version_info = runpy.run_path(str(torch_directory / "version.py"))  # Importing torch would take seconds.
    library_names = ["torch_python", "torch", "torch_cpu", "c10"]
    if version_info["cuda"]:
        library_names += ["torch_cuda", "c10_cuda"]
        gpu_summary = f"NCCL and CUDA {version_info['cuda']} come with this torch"
    elif version_info["hip"]:
        library_names += ["torch_hip", "c10_hip"]
        gpu_summary = f"RCCL and ROCm {version_info['hip']} come with this torch"
    else:
        gpu_summary = "NCCL skipped, this torch has no CUDA support"
    libraries = [torch_directory / "lib" / f"lib{name}.so" for name in library_names]
    for path in [torch_directory / "include/torch/csrc/distributed/c10d/ProcessGroup.hpp", *libraries]:
        if not path.is_file():
            command = f"{_PIP_INSTALL} torch --force-reinstall"
            raise MissingDependencyError(
                f"{path} is missing. C++ programs need Linux, and torch with its headers and libraries: {command}"
            )
    python_summary = f"Python {sys.version.split()[0]} at {sys.executable}"
    torch_summary = f"torch {version_info['__version__']} at {torch_directory}"
    torch_includes = [torch_directory / "include", torch_directory / "include/torch/csrc/api/include"]
    include_directories = [_PACKAGE_DIRECTORY / "include", *torch_includes, _find_python_headers()]
    summary_lines = [python_summary, torch_summary, gpu_summary]
    return Toolchain(torch_directory, include_directories, libraries, _find_python_library(), summary_lines)


def find_cmake_prefix() -> Path:
    """Return the directory that contains both `bin/shoal` and `share/cmake/shoal`."""
    for file in files("shoal") or []:
        if file.match("share/cmake/shoal/shoal-config.cmake"):
            return Path(os.path.normpath(str(file.locate()))).parents[3]
    command = f"{_PIP_INSTALL} --force-reinstall PATH_OF_THE_CLONE"
    raise MissingDependencyError(f"this installation of shoal has no CMake package. Install it again: {command}")


def _find_torch_directory() -> Path:
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        command = f"{_PIP_INSTALL} torch"
        raise MissingDependencyError(f"C++ programs link with the torch wheel, which is not installed: {command}")
    return Path(spec.origin).parent


def _find_python_headers() -> Path:
    directory = Path(sysconfig.get_path("include"))
    if not (directory / "Python.h").is_file():
        raise MissingDependencyError(
            f"{directory} has no Python.h. Install this Python's headers. For a system Python: "
            f"apt install python{sysconfig.get_python_version()}-dev, or dnf install python3-devel."
        )
    return directory


def _find_python_library() -> Path | None:
    # Py_ENABLE_SHARED is unreliable: conda-forge ships the shared library in a separate package.
    for directory in filter(None, [sysconfig.get_config_var("LIBDIR"), Path(sys.base_prefix, "lib")]):
        if (library := Path(directory, _PYTHON_LIBRARY_NAME)).is_file():
            return library
    return None


def _get_rpath_flags(libraries: list[Path]) -> list[str]:
    return [f"-Wl,-rpath,{directory}" for directory in dict.fromkeys(library.parent for library in libraries)]
