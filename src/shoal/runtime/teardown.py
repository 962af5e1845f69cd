"""Keeping shoal usable from the destructors that run while CPython tears down the program's modules.

mpi4py finalizes MPI after the interpreter, so programs free their communicators, and even communicate, in `__del__`.
`finalize_modules` in CPython's `pylifecycle.c` has these steps:

1. It empties `sys.modules` and disables the import system.
2. It restores `builtins` to its initial contents.
3. It collects garbage, which destroys the modules that nothing else refers to.
4. It clears the globals of the remaining modules, in the reverse of their order in `sys.modules`.
"""

import builtins
import os
import sys
from collections.abc import Callable
from functools import partial
from types import ModuleType

_PACKAGES_FINALIZED_LAST = sys.stdlib_module_names | {"shoal", "numpy", "ml_dtypes", "llvmlite", "mpi4py", "torch"}
_MARKER_MODULE = ModuleType("shoal.runtime.teardown_marker")


class ReleaseHook:
    """Calls `callback` when the last reference to this object is released, except in a forked child."""

    def __init__(self, callback: Callable[[], object]) -> None:
        self._callback, self._pid = callback, os.getpid()
        self._get_pid = os.getpid  # this module's globals may be cleared before `__del__` runs

    def __del__(self) -> None:
        if self._get_pid() == self._pid:
            self._callback()


def call_after_destructors(callback: Callable[[], object]) -> None:
    """Reorder `sys.modules`, so that exit clears the program's modules, calls `callback`, and then clears the rest.

    Call this once, after the `atexit` handlers.
    """
    vars(_MARKER_MODULE)["hook"] = ReleaseHook(callback)
    sys.modules[_MARKER_MODULE.__name__] = _MARKER_MODULE
    for name in list(sys.modules):
        if not _is_finalized_last(name):
            sys.modules[name] = sys.modules.pop(name)
    # `dict(sys.modules)` keeps every module alive through step 1. Step 2 deletes this hook, which then runs.
    vars(builtins)["_shoal_teardown_hook"] = ReleaseHook(partial(_restore_modules, dict(sys.modules)))


def _restore_modules(modules: dict[str, ModuleType]) -> None:
    """Refill `sys.modules`, because pickle and NumPy methods such as `sum` import modules when they are called."""
    sys.modules.update({name: module for name, module in modules.items() if _is_finalized_last(name)})


def _is_finalized_last(module_name: str) -> bool:
    return module_name.partition(".")[0] in _PACKAGES_FINALIZED_LAST
