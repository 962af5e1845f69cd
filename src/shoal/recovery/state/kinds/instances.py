"""How instances of Python classes and built-in containers are captured, and restored by attribute and by item.

A `Kind` reads an object into a `Node`, whose entries are the attributes and items by label, such as `.name` or `[0]`.
`live` is the existing object to restore into, or `MISSING`. A step is an iteration of the recoverable loop.
"""

import array
import math
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from weakref import ReferenceType, WeakKeyDictionary

import numpy as np

from shoal.recovery.state import set_tables
from shoal.recovery.state.kinds import wrappers
from shoal.recovery.state.kinds.handles import get_qualified_name
from shoal.recovery.state.memory import Allocation
from shoal.recovery.state.nodes import (
    MISSING,
    STATE_PROTOCOLS,
    GraphBuilder,
    GraphReader,
    Kind,
    Node,
    Purpose,
    iterate_references,
    serialize_scalars,
)

BULK_ITEM_COUNT = 64
"""A container with more items than this, all of them scalars or tuples of scalars, is pickled as a single blob."""
NAMESPACE_OWNER_LABEL = "<object>"
"""In the node of a dict that is an object's `__dict__`, the label of the entry that refers to that object."""
_NON_STRING_ATTRIBUTES_LABEL = "<attributes with non-string names>"
_NAN_CONSTANTS = {"math": math.nan, "numpy": np.nan}
_MIN_ADDRESS = 1 << 20  # A smaller integer is not the `id` of an object.
_NATIVE_TYPE_FLAGS = 1 << 7 | 1 << 8  # Py_TPFLAGS_DISALLOW_INSTANTIATION and Py_TPFLAGS_IMMUTABLETYPE

_class_layouts: WeakKeyDictionary[type, tuple[int, list[str]]] = WeakKeyDictionary()


class InstanceKind(Kind):
    """An object whose state is its `__dict__` and its slots. Subclasses add the items of a container."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node | None:
        if (node := cls.read_items(value, reader)) is not None:
            node.entries.update(read_attributes(value))
        return node

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        if live is not MISSING:
            restore_class(node, live, builder)
            return live
        value = cls.create_instance(node, builder.find_class(node.class_name))
        if is_hashed_by_value(type(value)):  # In a cycle, a set or a dict may hash `value` before `fill_object` runs.
            scalars = {label: entry for label, entry in node.entries.items() if not list(iterate_references([entry]))}
            fill_attributes(node._replace(entries=scalars), value, builder)
        return value

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        fill_attributes(node, value, builder)
        cls.fill_items(node, value, builder)

    @classmethod
    def revert_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        cls.fill_object(node, live, builder)

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node | None:
        """Return the node of `value` without its attributes, or None to defer `value` until other objects are read."""
        return Node(cls, {})

    @classmethod
    def create_instance(cls, node: Node, value_type: type) -> Any:
        """Return an instance of `value_type`, without running any of its Python code."""
        return get_native_base(value_type).__new__(value_type)

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        """Replace the items of the container `value` with those in `node`."""


class ParallelModuleKind(InstanceKind):
    """A module under DDP or FSDP, whose gradient buckets and shards are in objects that are not captured."""

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node:
        wrappers.reshard_parameters(value)
        return Node(cls, {}, wrappers.read_buckets(value) if reader.purpose is Purpose.SNAPSHOT else None)

    @classmethod
    def prepare_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        if node.details:
            wrappers.rebuild_buckets(live, node.details)

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        if node.details:
            wrappers.move_gradients_to_buckets(value)


class WeakContainerKind(InstanceKind):
    """A container of weak references. Its items may depend on the garbage collector, so verification skips it."""

    is_verified = False


class SequenceKind(InstanceKind):
    """A list or a deque. `Node.details` is the `maxlen` of a deque."""

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node:
        base = get_native_base(type(value))
        return read_sequence(cls, list(base.__iter__(value)), reader, value.maxlen if base is deque else None)

    @classmethod
    def create_instance(cls, node: Node, value_type: type) -> Any:
        value = super().create_instance(node, value_type)
        if isinstance(value, deque):
            deque.__init__(value, (), node.details)
        return value

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        base = get_native_base(type(value))
        items = decode_sequence(node, builder)
        base.clear(value)
        base.extend(value, (item for item in items if item is not MISSING))


class DictionaryKind(InstanceKind):
    """A dict, an `OrderedDict` or a `defaultdict`.

    `Node.details` is each item's `(label, key)`, and whether the dict is its own `__dict__`.
    """

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node | None:
        base = get_native_base(type(value))
        entries: dict[str, Any] = {"[<default>]": value.default_factory} if base is defaultdict else {}
        if not (items := list(base.items(value))):
            return Node(cls, entries, ((), False))
        # A key that may be an `id` or is a NaN needs `_wrap_key`, which must run once the other objects are known.
        if any(key >= _MIN_ADDRESS if type(key) is int else type(key) is float and key != key for key, _ in items):
            if reader.is_deferring:
                return None
            items = [(_wrap_key(key, reader), item) for key, item in items]
        is_own_namespace = get_namespace(value) is value
        if _is_bulk(items, reader):
            return Node(cls, entries, ((), is_own_namespace), reader.store_blob(serialize_scalars(items)))
        keys = []
        for index, (key, item) in enumerate(items):
            if type(key) is str:
                label = f'["{key}"]'
            elif (type(key) is int or _are_scalars([key], reader)) and f"[{key!r}]" not in entries:
                label = f"[{key!r}]"  # Unequal keys, such as NaNs, may have one `repr`.
            else:
                label = f"[<value {index}>]"
                entries[f"[<key {index}>]"] = key
                key = None  # `details` may hold only scalars.
            entries[label] = item
            keys.append((label, key))
        return Node(cls, entries, (keys, is_own_namespace))

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        if live is MISSING and NAMESPACE_OWNER_LABEL in node.entries:
            return get_namespace(builder.decode_entry(node.entries[NAMESPACE_OWNER_LABEL]))
        return super().create_object(node, live, builder)

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        base = get_native_base(type(value))
        keys, is_own_namespace = node.details
        items = [] if node.digest is None else builder.image.load_blob(node.digest)
        for index, (label, key) in enumerate(keys):
            if label.startswith("[<value"):
                key = _unwrap_key(builder.decode_entry(node.entries[f"[<key {index}>]"]))
            item = builder.decode_entry(node.entries[label])
            items.append((key, dict.get(value, key, MISSING) if item is MISSING else item))
        base.clear(value)
        for key, item in items:
            if key is not MISSING and item is not MISSING:
                base.__setitem__(value, key, item)
        if base is defaultdict and (factory := builder.decode_entry(node.entries["[<default>]"])) is not MISSING:
            value.default_factory = factory
        if is_own_namespace:
            object.__setattr__(value, "__dict__", value)


class SetKind(InstanceKind):
    """A set. `Node.details` is the digest of its pickled `TableLayout`, which determines the order of iteration.

    The entries are sorted instead, since members that are hashed by address have another order in another process.
    """

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node | None:
        base = set if isinstance(value, set) else frozenset
        members = list(base.__iter__(value))
        if members and reader.is_deferring:
            return None
        members = [_wrap_key(member, reader) for member in members]
        order = sorted(range(len(members)), key=lambda index: _compute_sort_key(members[index], reader))
        layout = None if reader.purpose is Purpose.FINGERPRINT else set_tables.read_layout(value, order)
        layout_digest = reader.store_blob(pickle.dumps(layout)) if layout else None
        return read_sequence(cls, [members[index] for index in order], reader, layout_digest)

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        members, layout = _decode_members(node, builder)
        if layout or set.__ne__(value, set(members)):  # Without a layout, an equal set retains its order.
            set.clear(value)
            set.update(value, members)
        if layout:
            set_tables.apply_layout(value, members, layout)


class FrozenSetKind(SetKind):
    """A frozenset. It is immutable, so `create_object` adds its members."""

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        members, layout = _decode_members(node, builder)
        value = frozenset.__new__(builder.find_class(node.class_name), members)
        if layout:
            set_tables.apply_layout(value, members, layout)
        return value

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        pass


class ByteSequenceKind(InstanceKind):
    """A `bytearray` or an `array.array`. `Node.details` is the `typecode` of an array."""

    @classmethod
    def read_items(cls, value: Any, reader: GraphReader) -> Node:
        reader.allocations.setdefault(id(value), Allocation(value))  # A tensor that views it finds it by address.
        return Node(cls, {}, getattr(value, "typecode", None), reader.store_blob(value))

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        value = super().create_object(node, live, builder)
        cls.fill_items(node, value, builder)  # Once an array views `value`, its size cannot change.
        return value

    @classmethod
    def create_instance(cls, node: Node, value_type: Any) -> Any:
        return array.array.__new__(value_type, node.details) if node.details else bytearray.__new__(value_type)

    @classmethod
    def fill_items(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        assert node.digest is not None
        data = builder.image.blobs[node.digest].tobytes()
        if data or len(value):
            value[:] = array.array(node.details, data) if node.details else data


class _Address:
    """A key or a member that is the `id` of `target`, and so has another value in another process."""

    def __init__(self, target: object) -> None:
        self.target = target


class _NanConstant:
    """A key or a member that is the `nan` of the module `module_name`. A lookup finds a NaN only by its identity."""

    def __init__(self, module_name: str) -> None:
        self.module_name = module_name


KINDS_BY_NATIVE_BASE: dict[type, type[InstanceKind]] = {
    object: InstanceKind,
    SimpleNamespace: InstanceKind,
    list: SequenceKind,
    deque: SequenceKind,
    dict: DictionaryKind,
    OrderedDict: DictionaryKind,
    defaultdict: DictionaryKind,
    set: SetKind,
    frozenset: FrozenSetKind,
    bytearray: ByteSequenceKind,
    array.array: ByteSequenceKind,
}


def get_native_base(cls: type) -> Any:
    """Return the first class in the MRO of `cls` that is not written in Python."""
    native_base_index, _ = _get_class_layout(cls)
    return cls.__mro__[native_base_index]


def is_hashed_by_value(cls: type) -> bool:
    """Return whether `cls` overrides `__hash__`, which by convention means that its instances are immutable."""
    return cls.__hash__ not in (None, object.__hash__)


def read_attributes(value: Any) -> dict[str, Any]:
    """Return the entries for the `__dict__` and the slots of `value`."""
    attributes = get_attributes(value)
    entries = {f".{name}": attribute for name, attribute in attributes.items() if type(name) is str}
    if len(entries) < len(attributes):
        entries[_NON_STRING_ATTRIBUTES_LABEL] = tuple(item for item in attributes.items() if type(item[0]) is not str)
    return entries


def fill_attributes(node: Node, value: Any, builder: GraphBuilder) -> None:
    """Set the attributes of `value` to exactly those in `node`. An attribute that decodes to `MISSING` is unchanged."""
    entries = {
        label[1:]: entry for label, entry in node.entries.items() if label[0] == "." and label not in STATE_PROTOCOLS
    }
    for name, entry in node.entries.get(_NON_STRING_ATTRIBUTES_LABEL, ()):
        entries[builder.decode_entry(name)] = entry
    namespace, (_, slot_names) = get_namespace(value), _get_class_layout(type(value))
    for name in get_attributes(value).keys() - entries.keys():
        if name in slot_names:
            object.__delattr__(value, name)
        else:
            del namespace[name]
    for name, entry in entries.items():
        if (attribute := builder.decode_entry(entry)) is MISSING:
            continue
        if name in slot_names:
            object.__setattr__(value, name, attribute)
        else:
            namespace[name] = attribute


def restore_class(node: Node, value: Any, builder: GraphBuilder) -> None:
    """Set the class of `value` to `node.class_name`. A step may change a class, as a lazy module's first call does."""
    if get_qualified_name(type(value)) != node.class_name:
        object.__setattr__(value, "__class__", builder.find_class(node.class_name))


def read_sequence(kind: type[Kind], items: list[Any], reader: GraphReader, details: Any = None) -> Node:
    """Return a node of this `kind` that holds `items`."""
    if _is_bulk(items, reader):
        return Node(kind, {}, details, reader.store_blob(serialize_scalars(items)))
    return Node(kind, {f"[{index}]": item for index, item in enumerate(items)}, details)


def decode_sequence(node: Node, builder: GraphBuilder) -> list[Any]:
    """Return the items that `read_sequence` put into `node`."""
    if node.digest is not None:
        return builder.image.load_blob(node.digest)
    return [builder.decode_entry(entry) for label, entry in node.entries.items() if label[0] == "["]


def _decode_members(node: Node, builder: GraphBuilder) -> tuple[list[Any], set_tables.TableLayout | None]:
    """Return the members of a set's `node`, and its layout, or None if that is invalid for the restored members."""
    members = [_unwrap_key(member) for member in decode_sequence(node, builder) if member is not MISSING]
    layout = None if node.details is None else builder.image.load_blob(node.details)
    return members, layout if layout and set_tables.has_same_hashes(members, layout) else None


def _compute_sort_key(member: Any, reader: GraphReader) -> tuple[int, str]:
    """Return a key that sorts the members of a set independently of their hashes."""
    if isinstance(member, ReferenceType):
        return _compute_sort_key(member(), reader)
    if baseline_item := reader.find_baseline_object(id(member.target if type(member) is _Address else member)):
        return baseline_item[0], ""  # its node index, which is equal in every process
    if type(member) is tuple:
        return -1, repr([_compute_sort_key(item, reader) for item in member])
    if isinstance(member, frozenset):
        return -1, repr(sorted(_compute_sort_key(item, reader) for item in member))
    if type(member).__repr__ is object.__repr__:
        return -1, repr([item for item in get_attributes(member).values() if _are_scalars([item], reader)])
    return -1, repr(member)


def _get_class_layout(cls: type) -> tuple[int, list[str]]:
    """Return the index of the native base in the MRO of `cls`, and the names of the slots that Python classes add."""
    if (layout := _class_layouts.get(cls)) is None:
        is_native = [
            bool(base.__flags__ & _NATIVE_TYPE_FLAGS) or type(vars(base).get("__new__")) is type(object.__new__)
            for base in cls.__mro__
        ]
        slot_names = [
            name
            for base in cls.__mro__
            if "__slots__" in vars(base)
            for name, descriptor in vars(base).items()
            if type(descriptor) is MemberDescriptorType
        ]
        layout = _class_layouts[cls] = is_native.index(True), slot_names
    return layout


def get_namespace(value: Any) -> Any:
    """Return the `__dict__` of `value`, or None."""
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def get_attributes(value: Any) -> dict[str, Any]:
    namespace = get_namespace(value)
    attributes = {} if namespace is None or namespace is value else dict(namespace)
    _, slot_names = _get_class_layout(type(value))
    for name in slot_names:
        with suppress(AttributeError):
            attributes[name] = object.__getattribute__(value, name)
    return wrappers.omit_process_attributes(value, attributes) if attributes else attributes


def _is_bulk(items: Collection[Any], reader: GraphReader) -> bool:
    return len(items) > BULK_ITEM_COUNT and _are_scalars(items, reader)


def _are_scalars(items: Collection[Any], reader: GraphReader) -> bool:
    """Return whether all `items` are scalars, or tuples of scalars at any depth."""
    item_types = set(map(type, items))
    if not all(map(reader.is_scalar, item_types - {tuple})):
        return False
    nested_items = chain.from_iterable(item for item in items if type(item) is tuple)
    return tuple not in item_types or _are_scalars(list(nested_items), reader)


def _wrap_key(key: Any, reader: GraphReader) -> Any:
    """Return an `_Address` for the `id` of an object that existed before the first step, a `_NanConstant`, or `key`."""
    if type(key) is float:
        return next((_NanConstant(name) for name, constant in _NAN_CONSTANTS.items() if key is constant), key)
    baseline_item = reader.find_baseline_object(key) if type(key) is int else None
    return _Address(baseline_item[1]) if baseline_item else key


def _unwrap_key(key: Any) -> Any:
    if type(key) is _NanConstant:
        return _NAN_CONSTANTS[key.module_name]
    return id(key.target) if type(key) is _Address else key
