"""The source files of the compiled code: `shoal.kernels`, and each `native` package, such as `shoal.mpi.native`."""

from pathlib import Path

PACKAGE_ROOT = Path(__file__).parents[2]
_PATTERNS = ("kernels/**/*.py", "*/native/**/*.py", "core/dtypes.py", "core/signature.py")


def list_source_files() -> list[Path]:
    return sorted(path for pattern in _PATTERNS for path in PACKAGE_ROOT.glob(pattern))
