"""Rejecting Windows. `import torch` imports `shoal` to find its backend, so the import itself must not raise."""

import sys


def check_platform() -> None:
    """Raise `NotImplementedError` on Windows. Call this before importing any module that needs POSIX."""
    if sys.platform == "win32":
        raise NotImplementedError("shoal does not run on Windows: use WSL 2")
