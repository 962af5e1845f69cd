"""Importing, in a rank of `shoal.spawn`, the modules that its parent loaded from outside `sys.path`.

Pickle refers to a function or a class by its module's name. `pytest --import-mode=importlib` and plugin loaders
register a module under a name that no other process can import.
"""

import inspect
import sys
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location


def locate_loaded_modules() -> dict[str, str]:
    """Return the path of each module in `sys.modules` that was loaded from a file, by name."""
    # An ordinary attribute access would load a lazy module.
    paths = {name: inspect.getattr_static(module, "__file__", None) for name, module in list(sys.modules.items())}
    return {name: path for name, path in paths.items() if isinstance(path, str)}


class ParentModuleFinder:
    """The last entry of `sys.meta_path`. `paths` is the parent's result of `locate_loaded_modules`."""

    def __init__(self, paths: dict[str, str]) -> None:
        self._paths = paths

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        """Return the spec of `name` if it is in `paths`, an empty package's spec if a submodule is, or else None."""
        if name in self._paths:
            return spec_from_file_location(name, self._paths[name])
        if any(module_name.startswith(f"{name}.") for module_name in self._paths):
            return ModuleSpec(name, None, is_package=True)
        return None
