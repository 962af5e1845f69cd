"""Collective communication for PyTorch, mpi4py and NumPy.

Start a program on several processes (ranks) with `shoal run -n 4 script.py`. In that program:

- NumPy: `shoal.init()` returns the `Group` of all ranks, whose methods communicate. `shoal.spawn` needs no launcher.
- PyTorch: call `torch.distributed.init_process_group("shoal")`.
- mpi4py: `from mpi4py import MPI` gives `shoal.MPI`.

A failure between ranks raises a subclass of `Error`. `resilient`, `steps` and `batches` let a job survive a killed
rank. The manual is README.md and docs/ in shoal's repository.

PYTEST_DONT_REWRITE: pytest would otherwise warn when this package, which has a plugin, is imported before it starts.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.core.errors import CallMismatch, Deadlock, Error, RankDied, RankStalled, ReplayMismatch, Revoked
from shoal.core.platform_support import check_platform

if TYPE_CHECKING:
    from shoal.numpy.future import wait_any
    from shoal.numpy.group import Group
    from shoal.numpy.init import init
    from shoal.numpy.spawn import spawn
    from shoal.recovery.batches import batches
    from shoal.recovery.resilient import resilient, steps
    from shoal.runtime.membership.fault_tolerance import failure

__all__ = [
    "CallMismatch",
    "Deadlock",
    "Error",
    "Group",
    "RankDied",
    "RankStalled",
    "ReplayMismatch",
    "Revoked",
    "batches",
    "failure",
    "init",
    "resilient",
    "spawn",
    "steps",
    "wait_any",
]

# `import torch` imports this package to find the backend, so everything heavy loads on first use.
_DEFINING_MODULES = {
    "Group": "shoal.numpy.group",
    "batches": "shoal.recovery.batches",
    "failure": "shoal.runtime.membership.fault_tolerance",
    "init": "shoal.numpy.init",
    "resilient": "shoal.recovery.resilient",
    "spawn": "shoal.numpy.spawn",
    "steps": "shoal.recovery.resilient",
    "wait_any": "shoal.numpy.future",
}


def __getattr__(name: str) -> Any:
    if name == "MPI":  # not in __all__, since importing it makes this process an MPI rank
        return import_module("shoal.mpi.MPI")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'shoal' has no attribute {name!r}")
    check_platform()
    return globals().setdefault(name, getattr(import_module(_DEFINING_MODULES[name]), name))


def __dir__() -> list[str]:
    return __all__
