"""How snapshots capture native objects and immutable values, mostly through pickle's `__reduce_ex__` protocol.

Each `Kind` reads an object into a `Node`. `live` is the existing object to restore into, or `MISSING`.
"""

import ast
import copyreg
import inspect
import pickle
import weakref
from collections import deque
from itertools import count, islice
from operator import length_hint
from types import MethodType
from typing import Any

from xxhash import xxh3_128_intdigest

from shoal.recovery.state.kinds import instances, native_objects
from shoal.recovery.state.kinds.handles import HandleKind
from shoal.recovery.state.kinds.instances import decode_sequence, fill_attributes, read_attributes, read_sequence
from shoal.recovery.state.nodes import (
    MISSING,
    PADDED_SCALAR_REDUCERS,
    GraphBuilder,
    GraphReader,
    Kind,
    Node,
    NotCapturable,
    Purpose,
    serialize_scalars,
)

_PICKLE_PROTOCOL = 4  # the latest pickle protocol without out-of-band buffers
_REDUCE_LABELS = tuple(f".__reduce__()[{index}]" for index in range(6))  # for the items of `_reduce_object`'s result
_ARGUMENTS_LABEL, _STATE_LABEL = _REDUCE_LABELS[1:3]
_EXCEPTION_REDUCERS = [cls.__reduce__ for cls in (BaseException, OSError, ImportError, AttributeError)]


class ReducedKind(Kind):
    """An object that `__reduce_ex__` describes. `live` is reused if it has the same constructor arguments."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        if reader.purpose is Purpose.FINGERPRINT and (entries := native_objects.read_comparable_entries(value)):
            return Node(cls, entries)
        try:
            reduce_value = _reduce_object(value)
            if isinstance(reduce_value, str):
                data = pickle.dumps(value)
                return Node(SingletonKind, {}, data, xxh3_128_intdigest(data))
        except Exception as error:  # Unpicklable classes raise many types of exception.
            if callable(value):
                return Node(HandleKind, {})
            raise NotCapturable from error
        is_sequence_iterator = reduce_value[0] in (iter, reversed) and hasattr(value, "__setstate__")
        remaining_count = length_hint(value) if is_sequence_iterator else None
        return Node(cls, dict(zip(_REDUCE_LABELS, reduce_value, strict=True)), remaining_count)

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        constructor, arguments = (builder.decode_entry(node.entries[label]) for label in _REDUCE_LABELS[:2])
        remaining_count = node.details
        if remaining_count is not None and node.entries[_STATE_LABEL] is None:
            # A range's iterator and an exhausted one have no state to set, so only consuming items advances them.
            iterator = constructor(*arguments) if live is MISSING else live
            skipped_count = max(0, length_hint(iterator) - remaining_count) if remaining_count else None
            deque(islice(iterator, skipped_count), maxlen=0)
            if not remaining_count:
                return iterator
        if live is not MISSING and _can_fill_object(live, node) and _is_same_value(_reduce_object(live)[1], arguments):
            return live
        return live if constructor is MISSING else constructor(*arguments)

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        entries = (node.entries[label] for label in _REDUCE_LABELS[2:])
        state, list_items, dict_items, set_state = map(builder.decode_entry, entries)
        if list_items and not len(value):
            value.extend(list_items)
        for key, item in dict_items or ():
            value[key] = item
        if state is None:
            return
        if set_state:
            set_state(value, state)
        elif hasattr(value, "__setstate__"):
            value.__setstate__(state)
        else:
            namespace, slots = state if isinstance(state, tuple) else (state, None)
            for name, attribute in {**(namespace or {}), **(slots or {})}.items():
                object.__setattr__(value, name, attribute)


class SingletonKind(Kind):
    """An object that pickle finds by its global name, such as a built-in function."""

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        return pickle.loads(node.details)


class LongConstantKind(Kind):
    """A long string, bytes object or tuple. As a separate node, it is not stored again when its parent changes."""

    MIN_LENGTH = 4096

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        if type(value) is tuple:
            return read_sequence(cls, list(value), reader, details=True)  # `details` is `is_tuple`
        return Node(cls, {}, details=False, digest=reader.store_blob(serialize_scalars([value])))

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        is_tuple, items = node.details, decode_sequence(node, builder)
        value = tuple(items) if is_tuple else items[0]
        return live if _is_same_value(live, value) else value


class WeakReferenceKind(Kind):
    """A weak reference. Its target's lifetime may depend on the garbage collector, so replays do not compare it."""

    is_verified = False

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        target = weakref.ref.__call__(value)
        if reader.is_unrestorable(target):
            return Node(HandleKind, {})
        return Node(cls, {"()": target, "<callback>": value.__callback__, **read_attributes(value)})

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        target = builder.decode_entry(node.entries["()"])
        if live is not MISSING and weakref.ref.__call__(live) is target:
            return live
        reference_type, callback = builder.find_class(node.class_name), builder.decode_entry(node.entries["<callback>"])
        if target is None or target is MISSING:
            return weakref.ref.__new__(reference_type, set())  # a dead reference, since the set is freed at once
        return weakref.ref.__new__(reference_type, target, None if callback is MISSING else callback)

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        fill_attributes(node, value, builder)


def has_position_in_arguments(iterator: Any, node: Node) -> bool:
    """Return whether the position of `iterator` is only in a constructor argument: a count or the remaining items."""
    if node.kind is not ReducedKind or hasattr(iterator, "__setstate__"):
        return False
    return any(type(argument) in (int, float, list) for argument in node.entries[_ARGUMENTS_LABEL])


def _reduce_object(value: Any) -> Any:
    """Return the global name of `value`, or all six items of `__reduce_ex__`, with tuples in place of iterators."""
    if type(value) is MethodType:  # `MethodType.__reduce__` finds the function by name, which fails for a wrapper.
        reduce_value: Any = MethodType, (value.__func__, value.__self__)
    elif type(value) is count:  # Since Python 3.14, only its `repr` shows its arguments.
        reduce_value = count, ast.literal_eval(repr(value).removeprefix("count").replace(")", ",)"))
    elif reducer := PADDED_SCALAR_REDUCERS.get(type(value)) or copyreg.dispatch_table.get(type(value)):
        reduce_value = reducer(value)
    elif type(value).__reduce__ in _EXCEPTION_REDUCERS and type(value).__reduce_ex__ is object.__reduce_ex__:
        _, arguments, *extra = value.__reduce__()  # `extra` may have a dict of attributes, which omits slots.
        attributes = _get_native_fields(value) | instances.get_attributes(value) | dict(*extra)
        reduce_value = _create_exception, (type(value), *arguments), attributes
    else:  # `reduce_block` returns None except for the internal blocks of pandas.
        reduce_value = native_objects.reduce_block(value) or value.__reduce_ex__(_PICKLE_PROTOCOL)
    if isinstance(reduce_value, str):
        return reduce_value
    constructor, arguments, state, list_items, dict_items, set_state = (*reduce_value, None, None, None, None)[:6]
    return constructor, arguments, state, tuple(list_items or ()), tuple(dict_items or ()), set_state


def _create_exception(cls: type, *arguments: Any) -> BaseException:
    """Create an exception without the `__init__` of a Python subclass, whose parameters may differ from `args`."""
    base = instances.get_native_base(cls)
    base.__init__(exception := base.__new__(cls, *arguments), *arguments)
    return exception


def _get_native_fields(error: BaseException) -> dict[str, Any]:
    """Return the writable C members that are set, such as `OSError.errno`, which a subclass's `__init__` may assign."""
    if isinstance(error, BaseExceptionGroup):  # its members are read-only
        return {}
    members = inspect.getmembers(instances.get_native_base(type(error)), inspect.ismemberdescriptor)
    fields = {name: member.__get__(error) for name, member in members if not name.startswith("_")}
    fields.pop("obj", None)  # pickle omits `AttributeError.obj` too, since it can be any object
    return {name: value for name, value in fields.items() if value is not None}


def _can_fill_object(live: Any, node: Node) -> bool:
    """Return whether `fill_object` can update `live`. pybind11 ignores `__setstate__` on an initialized object."""
    _, _, state, list_items, dict_items, _ = (node.entries[label] for label in _REDUCE_LABELS)
    is_pybind = type(type(live)).__name__.startswith("pybind11")
    return not (list_items or dict_items or (is_pybind and state is not None))


def _is_same_value(first: Any, second: Any) -> bool:
    """Return whether two constructor arguments are one object, or equal immutable values."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if type(first) is tuple:
        return len(first) == len(second) and all(map(_is_same_value, first, second))
    if type(first) in (float, complex):
        return serialize_scalars(first) == serialize_scalars(second)
    return type(first).__hash__ is not None and (first == second) is True
