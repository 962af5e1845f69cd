"""One breadth-first traversal of a program's state, in which each object's `Kind` (capture strategy) creates its node.

The baseline is the set of objects that exist before the first step. A handle, such as a lock, is not captured.
An object's owner is its nearest ancestor with `state_dict` or `__getstate__`. Blobs are byte arrays keyed by digest.
An incomplete node has uncapturable members, so it is restored from the result of one of those methods.
"""

import gc
import pickle
import re
from collections import deque
from collections.abc import Buffer, Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from io import IOBase
from itertools import groupby
from types import GeneratorType, SimpleNamespace
from typing import Any

import numpy as np
from xxhash import xxh3_128_intdigest

from shoal.recovery.state import classification
from shoal.recovery.state.kinds import handles
from shoal.recovery.state.kinds.handles import HandleKind, OpaqueKind, iterate_bound_objects, iterate_classes
from shoal.recovery.state.kinds.instances import NAMESPACE_OWNER_LABEL, DictionaryKind, InstanceKind, get_namespace
from shoal.recovery.state.kinds.reduced import LongConstantKind, ReducedKind, has_position_in_arguments
from shoal.recovery.state.memory import Allocation, AllocationKind
from shoal.recovery.state.nodes import (
    PICKLE_STATE,
    STATE_DICT,
    STATE_PROTOCOLS,
    Blobs,
    Image,
    ImageHeader,
    Kind,
    Node,
    NodeReference,
    NotCapturable,
    Origin,
    Purpose,
    iterate_references,
)
from shoal.recovery.state.process_state import find_global_generators, save_process_state

_CONSTANT_TYPES = frozenset([str, bytes, tuple])  # These get a node only if they are long.
_CHUNK_NODE_COUNT = 256  # Nodes are stored in chunks, so that an unchanged chunk has the same digest again.


@dataclass
class Scope:
    """The objects to capture. `roots` are restored and verified, and `unverified` are only restored."""

    roots: Sequence[object]
    unverified: Sequence[object] = ()
    root_names: Sequence[str] = ()
    """How error messages name `roots` and then `unverified`."""
    local_ids: Collection[int] = ()
    """The `id` of each object that a local variable of the program refers to."""
    is_excluded: Callable[[Any], bool] = lambda _: False
    """Selects further objects to treat as handles."""
    is_best_effort: bool = False
    """If true, an uncapturable object is left unchanged and raises no error, and no `state_dict` is called."""
    classify_type: Callable[[type], type[Kind] | None] = field(
        default_factory=lambda: cache(classification.classify_type)
    )
    class_names: set[str] = field(default_factory=set)
    """The qualified name of each class that existed before the first step. The baseline traversal adds these."""


class Traversal:
    """Implements `GraphReader`. It starts from every baseline object, even one that the roots no longer reach."""

    def __init__(
        self, scope: Scope, purpose: Purpose, objects: Sequence[Any], origins: Sequence[Origin], known_blobs: Blobs
    ) -> None:
        self.purpose = purpose
        self.is_deferring = True
        self.objects, self.origins = list(objects), list(origins)
        self.allocations = {id(value.owner): value for value in objects if type(value) is Allocation}
        self.extents: dict[Any, tuple[int, int]] = {}
        self._scope, self._known_blobs = scope, known_blobs
        self._baseline_count = len(objects)
        self._indexes = {id(value): index for index, value in enumerate(objects)}
        self._nodes: dict[int, Node] = {}
        self._blobs: dict[int, np.ndarray] = {}
        self._incomplete_indexes: set[int] = set()
        self._delegated_indexes: set[int] = set()  # the new, uncapturable objects that their owners must recreate
        self._suspended_indexes: set[int] = set()  # the baseline's suspended generators that their owners must recreate
        self._global_generators = find_global_generators()
        self._traits: dict[type, _TypeTraits] = {}

    def create_image(self) -> Image:
        """Read every object. Raise `TypeError` for one that cannot be captured."""
        was_gc_enabled = gc.isenabled()
        gc.disable()  # The nodes form no cycle, and allocating so many would trigger a full collection.
        try:
            return self._create_image()
        finally:
            self._nodes.clear()
            if was_gc_enabled:
                gc.enable()

    def _create_image(self) -> Image:
        scope = self._scope
        if self.purpose is Purpose.BASELINE and not scope.is_best_effort:
            scope.class_names.update(cls.__qualname__ for cls in iterate_classes())
        roots = [*scope.roots, *scope.unverified]
        entries = [self._encode_entry(root, None, str(index)) for index, root in enumerate(roots)]
        self._read_all_objects()
        self._check_saved_states()
        self._link_namespaces()
        unverified_indexes = set(iterate_references(entries[len(scope.roots) :]))
        delegated = self._delegated_indexes | self._suspended_indexes if self.purpose is Purpose.FINGERPRINT else ()
        delegated_paths = set(map(self._format_path, delegated))
        header = ImageHeader(entries[: len(scope.roots)], unverified_indexes, save_process_state(), delegated_paths)
        chunks = groupby(range(len(self.objects)), self._get_chunk_key)
        chunk_digests = [self._store_pickle([self._nodes[index] for index in indexes]) for _, indexes in chunks]
        origins = self.origins[: self._baseline_count] if self.purpose is Purpose.SNAPSHOT else []
        return Image(self._store_pickle(header), self._store_pickle(origins), chunk_digests, self._blobs)

    def find_baseline_object(self, object_id: int) -> tuple[int, Any] | None:
        index = self._indexes.get(object_id)
        return (index, self.objects[index]) if index is not None and self._is_baseline(index) else None

    def has_object(self, value: object) -> bool:
        return id(value) in self._indexes

    def is_new(self, value: object) -> bool:
        return self.purpose is not Purpose.BASELINE and not self.find_baseline_object(id(value))

    def is_unrestorable(self, value: object) -> bool:
        if not self.is_new(value):
            return False
        candidates = (value, *iterate_bound_objects(value))
        used_handles = [item for item in candidates if self._scope.classify_type(type(item)) is HandleKind]
        return any(self.is_new(item) and HandleKind.read_node(item, self).details is None for item in used_handles)

    def is_scalar(self, cls: type) -> bool:
        return self._scope.classify_type(cls) is None

    def store_blob(self, data: Buffer) -> int:
        return xxh3_128_intdigest(data) if self.purpose is Purpose.FINGERPRINT else self._store_bytes(data)

    def _read_all_objects(self) -> None:
        """Read deferred objects after the others, and each `Allocation` last, once the extent of its views is known."""
        deferred: deque[int] = deque()
        allocation_indexes = []
        index = 0
        while index < len(self.objects) or deferred or self._add_saved_states():
            if index < len(self.objects):
                self.is_deferring = True
                if type(self.objects[index]) is Allocation:
                    allocation_indexes.append(index)
                elif not self._read_object(index):
                    deferred.append(index)
                index += 1
            elif deferred:
                self.is_deferring = False
                self._read_object(deferred.popleft())
        for index in allocation_indexes:
            node = AllocationKind.read_node(self.objects[index], self)
            self._nodes[index] = node._replace(entries=self._encode_entries(node.entries, index))

    def _link_namespaces(self) -> None:
        """For each non-baseline dict that is the `__dict__` of a captured object, add an entry for that object."""
        for index, node in self._nodes.items():
            if node.kind is InstanceKind and type(namespace := get_namespace(self.objects[index])) is dict:
                namespace_index = self._indexes.get(id(namespace))
                if namespace_index is not None and not self._is_baseline(namespace_index):
                    self._nodes[namespace_index].entries[NAMESPACE_OWNER_LABEL] = NodeReference(index)

    def _read_object(self, index: int) -> bool:
        """Record the node of `objects[index]`. Return False if the object's kind has deferred reading it."""
        value = self.objects[index]
        traits = self._get_traits(value)
        kind = self._select_kind(value, index, traits)
        saved_state = {}
        if traits.has_native_state_dict and kind is InstanceKind:
            self._incomplete_indexes.add(index)
        if traits.has_custom_state_dict and self._can_save_state() and issubclass(kind, InstanceKind):
            # `state_dict` runs first, as it may create attributes. `_add_saved_states` raises if a required one fails.
            with suppress(Exception):
                saved_state = {STATE_DICT.label: STATE_DICT.save_state(value)}
        try:
            node = kind.read_node(value, self)
        except NotCapturable:
            node = Node(OpaqueKind, {})
        if node is None:
            return False
        is_unrestorable_handle = node.kind is HandleKind and node.details is None and not self._is_baseline(index)
        if self._is_local_iterator(index) and has_position_in_arguments(value, node):
            node = Node(OpaqueKind, {})  # A restore creates a new iterator, and cannot rebind the local variable.
        if node.kind is OpaqueKind or is_unrestorable_handle:
            self._delegate_to_owner(index, node.kind)
        entries = self._encode_entries(node.entries | saved_state, index)
        self._nodes[index] = Node(node.kind, entries, node.details, node.digest, traits.class_name)
        return True

    def _select_kind(self, value: Any, index: int, traits: "_TypeTraits") -> type[Kind]:
        kind = LongConstantKind if type(value) in _CONSTANT_TYPES else self._scope.classify_type(type(value))
        assert kind is not None
        if self._scope.is_excluded(value) or (callable(value) and self.is_unrestorable(value)):
            return HandleKind
        if id(value) in self._global_generators:  # `load_process_state` restores it. A copy would diverge from it.
            return HandleKind
        if traits.is_iterator:
            parent_index = self.origins[index].parent_index
            parent = None if parent_index is None else self.objects[parent_index]
            kind = classification.classify_iterator(value, parent) or kind
        _, qualified_name = traits.class_name
        is_class_known = traits.has_global_name or qualified_name in self._scope.class_names
        if not is_class_known and issubclass(kind, InstanceKind) and self._can_save_state():
            raise TypeError(
                f"shoal.steps cannot capture {self._format_path(index)}, since a step has defined its class "
                f"{qualified_name}, which a replacement would not have. Define it before the loop."
            )
        if kind is InstanceKind and traits.uses_reduce_method and not self._is_baseline(index):
            return ReducedKind
        return kind

    def _delegate_to_owner(self, index: int, kind: type[Kind]) -> None:
        """Make the owner of the uncapturable `objects[index]` restore it. Raise `TypeError` if no owner can."""
        if self._scope.is_best_effort:
            return
        origin = self.origins[index]
        if origin.owner_index is None or self._is_local_iterator(index):
            raise self._describe_uncapturable(index, kind)
        owner_traits = self._get_traits(self.objects[origin.owner_index])
        if owner_traits.has_custom_state_dict or owner_traits.protocol is PICKLE_STATE:
            if not self._is_baseline(index):
                self._delegated_indexes.add(index)
            elif type(value := self.objects[index]) is GeneratorType and value.gi_suspended:
                self._suspended_indexes.add(index)
            # The containers in between are incomplete too, so that a restore retains what the owner loads into them.
            ancestor_index = origin.parent_index
            while ancestor_index is not None and ancestor_index != origin.owner_index:
                ancestor_origin = self.origins[ancestor_index]
                if issubclass(ancestor_origin.kind, InstanceKind):
                    self._incomplete_indexes.add(ancestor_index)
                ancestor_index = ancestor_origin.parent_index
        elif not self._can_omit_object(index, kind, owner_traits):
            raise self._describe_uncapturable(index, kind)
        elif kind is HandleKind:
            return
        self._incomplete_indexes.add(origin.owner_index)

    def _can_omit_object(self, index: int, kind: type[Kind], owner_traits: "_TypeTraits") -> bool:
        """Return whether a snapshot may omit `objects[index]`, although its owner has no method to load it.

        For example, the `state_dict` of a `torch.nn.Module` covers only parameters, buffers and torch's native objects.
        A handle of torch in an attribute or a dict, such as a stream or a hook of FSDP2, is created again on first use.
        """
        value, origin = self.objects[index], self.origins[index]
        if self._is_baseline(index):  # A restarted function recreates it, which loses only an iterator's position.
            return isinstance(value, IOBase) or not self._get_traits(value).is_iterator
        if owner_traits.uses_reduce_method:  # Its pickle omits caches, such as the hash table of a pandas index.
            return not origin.label.startswith("[")
        if self._get_traits(value).is_iterator or not handles.is_defined_by_torch(value):
            return False
        assert origin.parent_index is not None
        is_dict_item = self.origins[origin.parent_index].kind is DictionaryKind and "][" not in origin.label
        is_keyed = is_dict_item or origin.label.removeprefix(".").isidentifier()
        return is_keyed and (kind is OpaqueKind or self._is_baseline(origin.parent_index))

    def _check_saved_states(self) -> None:
        """Raise `TypeError` if a result of `state_dict` or `__getstate__` contains an uncapturable object itself."""
        if not self._delegated_indexes:
            return
        nodes = [self._nodes[index] for index in self._incomplete_indexes]
        pending = list(iterate_references(node.entries.get(label) for node in nodes for label in STATE_PROTOCOLS))
        visited = {self.origins[index].owner_index for index in self._delegated_indexes}
        while pending:
            if (index := pending.pop()) in self._delegated_indexes:
                raise self._describe_uncapturable(index, self._nodes[index].kind)
            if index not in visited:
                visited.add(index)
                pending += iterate_references(self._nodes[index].entries.values())

    def _describe_uncapturable(self, index: int, kind: type[Kind]) -> TypeError:
        path, cls = self._format_path(index), type(self.objects[index])
        if kind is HandleKind:
            advice = "A step created this handle, so a replacement would not have it: create it before the loop"
        elif hasattr(cls, "__next__"):
            advice = "Iterate with shoal.batches(loader), created before the loop, or derive items from the step number"
        else:
            advice = "Remove it from the state, or define state_dict and load_state_dict on the object that contains it"
        return TypeError(f"shoal.steps cannot capture {path}, an object of class {cls.__qualname__}. {advice}.")

    def _add_saved_states(self) -> bool:
        """Add the result of `state_dict` or `__getstate__` to each newly incomplete node. Return whether any exist."""
        indexes = sorted(index for index in self._incomplete_indexes if self._nodes[index].is_complete)
        for index in indexes:
            node = self._nodes[index] = self._nodes[index]._replace(is_complete=False)
            protocol = self._get_traits(self.objects[index]).protocol
            if protocol and protocol.label not in node.entries and self._can_save_state():
                saved_state = protocol.save_state(self.objects[index])
                node.entries[protocol.label] = self._encode_entry(saved_state, index, protocol.label)
        return bool(indexes)

    def _encode_entries(self, entries: dict[str, Any], index: int) -> dict[str, Any]:
        return {label: self._encode_entry(value, index, label) for label, value in entries.items()}

    def _encode_entry(self, value: Any, parent_index: int | None, label: str) -> Any:
        """Return `value` in the form of `Node.entries`, and enqueue the objects in it that are new."""
        kind: type[Kind] | None
        if type(value) in _CONSTANT_TYPES and len(value) >= LongConstantKind.MIN_LENGTH:
            kind = LongConstantKind
        elif type(value) is tuple:
            return tuple(self._encode_entry(item, parent_index, f"{label}[{i}]") for i, item in enumerate(value))
        elif (kind := self._scope.classify_type(type(value))) is None:
            return value
        index = self._indexes.setdefault(id(value), len(self.objects))
        if index == len(self.objects):
            self.objects.append(value)
            self.origins.append(Origin(parent_index, label, kind, self._find_owner(parent_index)))
        return NodeReference(index)

    def _find_owner(self, parent_index: int | None) -> int | None:
        if parent_index is None:
            return None
        origin = self.origins[parent_index]
        traits = self._get_traits(self.objects[parent_index])
        saves_itself = traits.protocol or (origin.kind is InstanceKind and traits.uses_reduce_method)
        return parent_index if saves_itself and issubclass(origin.kind, InstanceKind) else origin.owner_index

    def _format_path(self, index: int) -> str:
        origin, path = self.origins[index], ""
        while origin.parent_index is not None:
            path = origin.label + path
            origin = self.origins[origin.parent_index]
        root_index = origin.label.partition("[")[0]  # An item of a root tuple has a label such as "0[1]".
        return format_path(self._scope.root_names[int(root_index)] + origin.label.removeprefix(root_index) + path)

    def _get_traits(self, value: Any) -> "_TypeTraits":
        if type(value) is SimpleNamespace and hasattr(value, "load_state_dict"):  # Its methods are instance attributes.
            return _TypeTraits(type(value), method_owner=value)
        if type(value) not in self._traits:
            self._traits[type(value)] = _TypeTraits(type(value), method_owner=type(value))
        return self._traits[type(value)]

    def _is_baseline(self, index: int) -> bool:
        return self.purpose is Purpose.BASELINE or index < self._baseline_count

    def _is_local_iterator(self, index: int) -> bool:
        """Return whether `objects[index]` is a baseline iterator that a local variable of the program refers to."""
        value = self.objects[index]
        return id(value) in self._scope.local_ids and self._is_baseline(index) and self._get_traits(value).is_iterator

    def _can_save_state(self) -> bool:
        return self.purpose is not Purpose.BASELINE and not self._scope.is_best_effort

    def _get_chunk_key(self, index: int) -> int:
        """Return the `groupby` key of the chunk of node `index`. A node with many entries has its own chunk."""
        return -1 - index if len(self._nodes[index].entries) > _CHUNK_NODE_COUNT else index // _CHUNK_NODE_COUNT

    def _store_pickle(self, value: object) -> int:
        return self._store_bytes(pickle.dumps(value, pickle.HIGHEST_PROTOCOL))

    def _store_bytes(self, data: Buffer) -> int:
        digest = xxh3_128_intdigest(data)
        if digest not in self._blobs:
            known_blob = self._known_blobs.get(digest)
            self._blobs[digest] = np.frombuffer(data, np.uint8).copy() if known_blob is None else known_blob
        return digest


class _TypeTraits:
    """The properties of `cls` that a traversal uses. Methods are looked up on `method_owner`: `cls` or an instance."""

    def __init__(self, cls: type, method_owner: Any) -> None:
        self.class_name = handles.get_qualified_name(cls)
        self.has_global_name = handles.has_global_name(cls)
        self.is_iterator = hasattr(cls, "__next__")
        self.protocol = classification.find_state_protocol(method_owner)
        self.has_custom_state_dict = classification.has_custom_state_dict(method_owner)
        self.has_native_state_dict = classification.has_native_state_dict(cls)
        self.uses_reduce_method = classification.has_python_reduce_method(cls) and not hasattr(cls, "state_dict")


def format_path(path: str) -> str:
    """Return `path` with the submodules, parameters and buffers of modules written as a program would write them."""
    path = re.sub(r'\._modules\["(\d+)"\]', r"[\1]", path)
    return re.sub(r'\._(?:modules|parameters|buffers)\["(\w+)"\]', r".\1", path)
