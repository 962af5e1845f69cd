"""A static search of a `shoal.resilient` function for a reference to `shoal.steps`.

The search matters if a rank dies before any step. If the function has such a reference, the ranks were still
initializing, so a restart is safe. Otherwise their progress is unknown, and a restart might discard it.
"""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from shoal.recovery.state.kinds.handles import iterate_bound_objects


def can_reach_function(call: partial[Any], target: Callable[..., Any]) -> bool:
    """Return whether `call` refers to `target`, a function of `shoal`, directly or through the program's code."""
    program_package = _get_package_name(call.func)
    pending: list[Any] = [call]
    visited: dict[int, Any] = {}  # It holds the objects, so that no `id` is reused.
    while pending:
        if (value := pending.pop()) is target:
            return True
        if id(value) in visited:
            continue
        visited[id(value)] = value
        if type(value) is partial:
            pending += [value.func, *value.args, *value.keywords.values()]
        elif type(value) is MethodType:
            pending += [value.__func__, type(value.__self__)]
        elif type(value) in (staticmethod, classmethod):
            pending.append(value.__func__)
        elif type(value) is property:
            pending.append(value.fget)
        elif type(value) is FunctionType:
            if _is_program_code(value, program_package, target):
                pending += _iterate_referents(value, target)
        elif not issubclass(type(value), type):
            pending.append(type(value))
        elif _is_program_code(value, program_package, target):
            pending += [*vars(value).values(), *value.__bases__]
    return False


def _get_package_name(definition: Any) -> str:
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def _is_program_code(definition: Any, program_package: str, target: Callable[..., Any]) -> bool:
    """Return whether `definition` is in `program_package`, or in a module that imports shoal or `target`."""
    if _get_package_name(definition) == program_package:
        return True
    namespace = getattr(sys.modules.get(str(definition.__module__)), "__dict__", {})
    return any(value is target or value is sys.modules["shoal"] for value in list(namespace.values()))


def _iterate_referents(function: FunctionType, target: Callable[..., Any]) -> Iterator[Any]:
    """Yield the globals, the modules' attributes, the defaults and the free variables that `function` names."""
    names = set(_iterate_names(function.__code__))
    values = [function.__globals__.get(name) for name in names]
    values += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    values += iterate_bound_objects(function)
    yield from values
    modules = [value for value in values if type(value) is ModuleType]
    package_prefix = f"{function.__globals__.get('__package__')}."
    imported_names = [prefix + name for name in names for prefix in ("", package_prefix)]  # for function-level imports
    modules += [module for name in imported_names if type(module := sys.modules.get(name)) is ModuleType]
    for module in modules:  # the loop appends submodules
        if module.__name__ == "shoal" and target.__name__ in names:  # shoal imports its attributes lazily
            yield target
        attributes = [vars(module).get(name) for name in names]
        yield from attributes
        modules += [value for value in attributes if type(value) is ModuleType and value not in modules]


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
