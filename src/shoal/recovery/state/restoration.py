"""Conversion of a snapshot's nodes, each of which is a captured object, back into objects.

The baseline is the set of objects that exist before the first iteration of `shoal.steps`. A live object is this
process's copy of a baseline object. A node's `kind` is the class that captures and restores objects of that type.
A node that is not `is_complete` has uncapturable members, so `load_state_dict` or `__setstate__` restores it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from shoal.recovery.state.kinds.handles import find_class
from shoal.recovery.state.nodes import MISSING, STATE_PROTOCOLS, Image, NodeReference, Origin, iterate_references


class Restoration:
    """Restores the snapshot `image`. `live_objects` has the live object, or `MISSING`, for each baseline node."""

    def __init__(self, image: Image, live_objects: Sequence[Any]) -> None:
        self.image, self._live_objects = image, live_objects
        self._nodes = image.load_nodes()
        self.find_class: Callable[[tuple[str, str]], Any] = cache(find_class)
        self._objects: dict[int, Any] = {}

    def restore_objects(self) -> list[Any]:
        """Restore every node, and return the objects of the baseline."""
        for node, live in zip(self._nodes, self._live_objects, strict=False):
            if live is not MISSING:
                node.kind.prepare_object(node, live, self)
        order = list(self._iterate_children_first())
        for index in order:
            self._fill_object(index)
        if self._load_saved_states(order):
            # `load_state_dict` may have cast or replaced values, so assign the captured attributes again.
            for index in order:
                if self._nodes[index].is_complete:
                    self._fill_object(index)
        return [self._get_object(index) for index in range(len(self._live_objects))]

    def revert_objects(self) -> None:
        """Reset the attributes and items of the live objects to those in `image`, which must be their baseline."""
        self._objects = dict(enumerate(self._live_objects))
        for index in self._iterate_children_first():
            self._nodes[index].kind.revert_object(self._nodes[index], self._objects[index], self)

    def decode_entry(self, entry: Any) -> Any:
        """Return the object for `entry`, a captured attribute or item of a node."""
        if type(entry) is NodeReference:
            return self._get_object(entry.node_index)
        if type(entry) is tuple:
            return tuple(None if item is MISSING else item for item in map(self.decode_entry, entry))
        return entry

    def _get_object(self, index: int) -> Any:
        if index not in self._objects:
            live = self._live_objects[index] if index < len(self._live_objects) else MISSING
            self._objects[index] = self._nodes[index].kind.create_object(self._nodes[index], live, self)
        return self._objects[index]

    def _fill_object(self, index: int) -> None:
        if (value := self._get_object(index)) is not MISSING:
            self._nodes[index].kind.fill_object(self._nodes[index], value, self)

    def _load_saved_states(self, order: Sequence[int]) -> bool:
        """Call `load_state_dict` or `__setstate__` for each node that has a saved state. Return whether any has."""
        calls = [
            (protocol, self._get_object(index), self._nodes[index].entries[protocol.label])
            for index in order
            for protocol in STATE_PROTOCOLS.values()
            if protocol.label in self._nodes[index].entries
        ]
        for protocol, value, entry in calls:
            getattr(value, protocol.load_method_name)(self.decode_entry(entry))
            # Saving completes a lazy load, which would otherwise advance a random generator after its restoration.
            protocol.save_state(value)
        return bool(calls)

    def _iterate_children_first(self) -> Iterator[int]:
        """Yield the node indexes in post-order, without recursion, so that the graph may have any depth."""
        visited: set[int] = set()
        stack = [(index, False) for index in reversed(range(len(self._nodes)))]
        while stack:
            index, are_children_done = stack.pop()
            if are_children_done:
                yield index
            elif index not in visited:
                visited.add(index)
                children = list(iterate_references(self._nodes[index].entries.values()))
                stack += [(index, True), *((child, False) for child in reversed(children))]


def match_origins(saved: Sequence[Origin], live: Sequence[Origin], live_objects: Sequence[Any]) -> list[Any]:
    """Return, for each of the `saved` origins, the live object at the same path, or `MISSING`.

    An origin is the last edge of an object's path: its parent, and a label such as `.weight` or `[0]`.
    Where a container's keys differ between processes, as counters and random names do, its items are paired in order.
    """
    saved_children, live_children = _group_by_parent(saved), _group_by_parent(live)
    matched_objects = [MISSING] * len(saved)
    pending: list[tuple[int | None, int | None]] = [(None, None)]  # The parent index of a root is None.
    while pending:
        saved_parent, live_parent = pending.pop()
        saved_indexes, live_indexes = saved_children[saved_parent], live_children[live_parent]
        pairs = [(index, live_indexes[label]) for label, index in saved_indexes.items() if label in live_indexes]
        if _has_renamed_keys(saved_indexes, live_indexes):
            pairs = list(zip(saved_indexes.values(), live_indexes.values(), strict=True))
        for saved_index, live_index in pairs:
            if saved[saved_index].kind is live[live_index].kind:
                matched_objects[saved_index] = live_objects[live_index]
                pending.append((saved_index, live_index))
    return matched_objects


def _group_by_parent(origins: Sequence[Origin]) -> defaultdict[int | None, dict[str, int]]:
    """Return, for each parent, the index of each of its children by the child's label."""
    children: defaultdict[int | None, dict[str, int]] = defaultdict(dict)
    for index, origin in enumerate(origins):
        children[origin.parent_index][origin.label] = index
    return children


def _has_renamed_keys(saved_indexes: dict[str, int], live_indexes: dict[str, int]) -> bool:
    """Return whether two containers have equally many children, under different keys."""
    is_container = all(label.startswith("[") for label in (*saved_indexes, *live_indexes))
    return is_container and len(saved_indexes) == len(live_indexes) and saved_indexes.keys() != live_indexes.keys()
