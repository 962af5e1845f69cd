"""How a snapshot treats objects that belong to the process and not to its state: handles, classes and functions.

A `Kind` captures an object as a `Node`, and restores it. A restore retains `live`, the object that the new call of the
`shoal.resilient` function has created, unless that is `MISSING`.
"""

import _thread
import marshal
import pickle
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from operator import attrgetter
from pkgutil import resolve_name
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

from shoal.recovery.state.nodes import MISSING, GraphBuilder, GraphReader, Kind, Node
from shoal.recovery.state.process_state import find_global_generators

_FUNCTION_ATTRIBUTES = ("__name__", "__defaults__", "__kwdefaults__", "__dict__")
_CELL_LABEL = ".__closure__[{}]"
_REENTRANT_LOCK_TYPE = type(threading.RLock())


class HandleKind(Kind):
    """A handle, such as a process group, a lock or a logger.

    For a handle that a training step created, `Node.details` is a pickled function that recreates it, if there is one.
    """

    is_verified = False  # Replayed steps need not reproduce a handle.

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        if reader.is_new(value) or type(value) is ModuleType:
            with suppress(Exception):  # Unpicklable classes raise many types of exception.
                if factory := _find_factory(value):
                    return Node(HandleKind, {}, pickle.dumps(factory))
        return Node(HandleKind, {})

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        return pickle.loads(node.details)() if live is MISSING and node.details else live


class OpaqueKind(HandleKind):
    """An object whose state cannot be captured, such as a generator, a thread or a file that is open for reading."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        return Node(OpaqueKind, {})


class ThreadLocalKind(HandleKind):
    """A `threading.local`. It is a handle, but the attributes of the current thread are state."""

    is_verified = True

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        return HandleKind.read_node(value, reader) if reader.is_new(value) else Node(cls, {".__dict__": vars(value)})


class ClassKind(Kind):
    """A class, which is found by its name."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        return Node(cls, {".__qualname__": value.__qualname__}, get_qualified_name(value))

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        return builder.find_class(node.details) if live is MISSING else live


class FunctionKind(Kind):
    """A Python function. Its code and closure are captured only if a step created it and it has no global name."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        if has_global_name(value):
            return Node(cls, {}, (*get_qualified_name(value), None))
        if not reader.is_new(value):
            return Node(HandleKind, {})
        entries = {f".{attribute}": getattr(value, attribute) for attribute in _FUNCTION_ATTRIBUTES}
        for index, cell in enumerate(value.__closure__ or ()):
            with suppress(ValueError):  # The variable has no value yet.
                entries[_CELL_LABEL.format(index)] = cell.cell_contents
        return Node(cls, entries, (value.__globals__["__name__"], value.__qualname__, marshal.dumps(value.__code__)))

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        if live is not MISSING:
            return live
        module_name, qualified_name, marshalled_code = node.details
        module = import_module(module_name)
        if marshalled_code is None:
            return attrgetter(qualified_name)(module)
        code = marshal.loads(marshalled_code)
        return FunctionType(code, vars(module), closure=tuple(CellType() for _ in code.co_freevars))

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        if not node.entries:
            return
        for attribute in _FUNCTION_ATTRIBUTES:
            setattr(value, attribute, builder.decode_entry(node.entries[f".{attribute}"]))
        for index, cell in enumerate(value.__closure__ or ()):
            if (label := _CELL_LABEL.format(index)) in node.entries:
                cell.cell_contents = builder.decode_entry(node.entries[label])


def get_qualified_name(definition: Any) -> tuple[str, str]:
    """Return the module's name and the qualified name of a class or a function."""
    return str(definition.__module__), definition.__qualname__


def iterate_bound_objects(value: Any) -> Iterator[Any]:
    """Yield the free variables of a function or `__self__` of a method, following `__wrapped__` from `value`."""
    if type(value) is MethodType:
        yield value.__self__
    elif type(value) is FunctionType:
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
    elif callable(value) and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__")) is not None:
        yield from iterate_bound_objects(wrapped)


def find_class(name: tuple[str, str]) -> Any:
    """Return the class named `(module_name, qualified_name)`. If several local classes match, return the newest."""
    module_name, qualified_name = name
    with suppress(ImportError, ValueError):
        import_module(module_name)
    if isinstance(global_class := _find_global(module_name, qualified_name), type):
        return global_class
    for cls in iterate_classes():
        if cls.__qualname__ == qualified_name and cls.__module__ == module_name:
            return cls
    raise TypeError(f"shoal.steps cannot restore an object of class {'.'.join(name)}, which this call has not defined")


def has_global_name(definition: Any) -> bool:
    """Return whether a class or a function is an attribute of its module, under its qualified name."""
    return _find_global(*get_qualified_name(definition)) is definition


def is_subclass(cls: type, module_name: str, class_name: str) -> bool:
    """Return whether `cls` derives from `module_name.class_name`, without importing that module."""
    return issubclass(cls, getattr(sys.modules.get(module_name), class_name, ()))


def is_defined_by_torch(value: Any) -> bool:
    """Return whether torch defines the class of `value`, or its code if `value` is a function or a method."""
    if type(value) is MethodType:
        return is_defined_by_torch(value.__func__)
    module_name = value.__globals__.get("__name__") if type(value) is FunctionType else type(value).__module__
    return str(module_name).partition(".")[0] == "torch"


def iterate_classes() -> Iterator[type]:
    """Yield every class of this process. Among the subclasses of one class, the newest comes first."""
    visited: set[int] = set()
    pending: deque[type] = deque([object])
    while pending:
        subclasses: list[type] = type.__subclasses__(pending.popleft())
        for subclass in reversed(subclasses):
            if id(subclass) not in visited:
                visited.add(id(subclass))
                pending.append(subclass)
                yield subclass


def _find_factory(handle: Any) -> Callable[[], Any] | None:
    """Return a function that creates an equivalent of `handle` in any process, or None."""
    handle_type = type(handle)
    if handle_type is ModuleType:
        return partial(import_module, handle.__name__)
    if generator_name := find_global_generators().get(id(handle)):
        return partial(resolve_name, generator_name)
    if handle_type is _thread.LockType and not handle.locked():
        return threading.Lock
    if handle_type is _REENTRANT_LOCK_TYPE and not handle._is_owned():
        return threading.RLock
    has_custom_pickle = hasattr(handle_type, "__setstate__") or handle_type.__reduce__ is not object.__reduce__
    return partial(pickle.loads, pickle.dumps(handle)) if has_custom_pickle else None


def _find_global(module_name: str, qualified_name: str) -> Any:
    with suppress(KeyError, AttributeError):
        return attrgetter(qualified_name)(sys.modules[module_name])
