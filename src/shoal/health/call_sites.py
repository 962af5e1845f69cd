"""Finding the line of the user's code that made a call."""

import os
import sys
import sysconfig
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType

from shoal.core.failure import CallSite

_SHOAL_DIRECTORY = Path(__file__).parent.parent
_STANDARD_LIBRARY_DIRECTORY = Path(os.__file__).parent
_SITE_DIRECTORY_NAMES = ("site-packages", "dist-packages")
_TRAMPOLINE_FILENAMES = ("<shim>", "__init__")  # of CPython's internal frames, visible only to compiled code


def _is_library(filename: str) -> bool:
    """Return whether `filename` belongs to shoal, to Python, or to an installed package other than the program."""
    path = Path(filename)
    if path.is_relative_to(_SHOAL_DIRECTORY):
        return not path.is_relative_to(_SHOAL_DIRECTORY / "examples")
    torch_file = getattr(sys.modules.get("torch"), "__file__", None)
    if torch_file and path.is_relative_to(Path(torch_file).parent):  # a source build is outside site-packages
        return True
    for directory, package in reversed(list(pairwise(path.parts))):
        if directory in _SITE_DIRECTORY_NAMES:
            return package.removesuffix(".py") != _find_main_package()
    return is_standard_library(filename)


def is_standard_library(filename: str) -> bool:
    path = Path(filename)
    is_installed = any(directory in _SITE_DIRECTORY_NAMES for directory in path.parts)
    return (path.is_relative_to(_STANDARD_LIBRARY_DIRECTORY) and not is_installed) or filename.startswith("<frozen ")


def _find_main_package() -> str:
    """Return the package that `python -m` or a console script runs, or "" if the program is a plain script."""
    main = sys.modules.get("__main__")
    if spec := getattr(main, "__spec__", None):
        return spec.name.partition(".")[0]
    if Path(getattr(main, "__file__", "")).parent != Path(sysconfig.get_path("scripts")):
        return ""
    # A console script imports its entry point last, so the last callable of `__main__` is from the program's package.
    functions = [value for name, value in vars(main).items() if callable(value) and not name.startswith("__")]
    return str(getattr(functions[-1], "__module__", "")).partition(".")[0] if functions else ""


class _LibraryFileCache(dict[str, bool]):
    def __missing__(self, filename: str) -> bool:
        return self.setdefault(filename, _is_library(filename))


library_file_cache = _LibraryFileCache.fromkeys(_TRAMPOLINE_FILENAMES, True)
"""Maps `filename` to `_is_library(filename)`. It is a dict so that compiled code can read it without a Python call."""


def get_instruction_site(code: CodeType, instruction_offset: int) -> CallSite:
    """Return the source location of the bytecode at `instruction_offset` in `code`."""
    line_number = next((line for start, end, line in code.co_lines() if start <= instruction_offset < end), None)
    return code.co_filename, line_number or code.co_firstlineno


def find_call_site() -> CallSite:
    """Return the innermost line of the user's code on this thread's stack, or None if there is none."""
    frame: FrameType | None = sys._getframe(1)
    while frame and library_file_cache[frame.f_code.co_filename]:
        frame = frame.f_back
    return (frame.f_code.co_filename, frame.f_lineno) if frame else None
