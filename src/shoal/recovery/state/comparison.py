"""Comparison of two fingerprints, which describe a program's state as a graph with one node for each object.

An entry is an attribute or an item of a node. `image_index` selects the `_EXPECTED` or the `_ACTUAL` fingerprint.
"""

import reprlib
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shoal.recovery.state.nodes import STATE_PROTOCOLS, Image, ImageHeader, Node, NodeReference, serialize_scalars
from shoal.recovery.state.traversal import format_path

_ABSENT = object()
_EXPECTED, _ACTUAL = 0, 1


class Comparison:
    """Compares values and not identities, so a restored copy of a constant equals the constant."""

    def __init__(self, expected: Image, actual: Image) -> None:
        self._headers: list[ImageHeader] = [image.load_blob(image.header_digest) for image in (expected, actual)]
        self._nodes = expected.load_nodes(), actual.load_nodes()
        self._pending: deque[tuple[str, Any, Any]] = deque()
        self._visited: set[tuple[NodeReference, NodeReference]] = set()

    def iterate_differences(self, root_names: Sequence[str], generator_names: Collection[str]) -> Iterator[str]:
        """Describe the differences under each root, breadth first, then in the random generators `generator_names`."""
        expected_header, actual_header = self._headers
        for path_and_entries in zip(root_names, expected_header.roots, actual_header.roots, strict=False):
            self._pending.append(path_and_entries)
            while self._pending:
                path, expected, actual = self._pending.popleft()
                if difference := self._compare_entries(path, expected, actual):
                    yield f"{format_path(path)} {difference}"
        for name in sorted(generator_names):
            if expected_header.process_state.get(name) != actual_header.process_state.get(name):
                yield f"the global generator of {name} has another state"

    def list_lost_paths(self) -> list[str]:
        """Return the path of each uncapturable object, such as a generator, that only the expected state has."""
        expected_header, actual_header = self._headers
        return sorted(expected_header.delegated_paths - actual_header.delegated_paths)

    def _compare_entries(self, path: str, expected: Any, actual: Any) -> str | None:
        """Return how `actual` differs from `expected`, or else enqueue their nested entries and return None."""
        if not (self._is_verified(expected, _EXPECTED) and self._is_verified(actual, _ACTUAL)):
            return None
        if type(expected) is type(actual) is NodeReference:
            if (expected, actual) in self._visited:
                return None
            self._visited.add((expected, actual))
            expected_node = self._nodes[_EXPECTED][expected.node_index]
            actual_node = self._nodes[_ACTUAL][actual.node_index]
            if expected_node.class_name == actual_node.class_name:
                if expected_node.digest != actual_node.digest:
                    return "has other values"
                self._pending += ((path + label, *pair) for label, pair in _pair_entries(expected_node, actual_node))
                return None
            if _is_builtin_iterator(expected_node) and _is_builtin_iterator(actual_node):
                return None  # The iterator of a dict or a set is restored as the iterator of a list.
        elif type(expected) is type(actual) is tuple and len(expected) == len(actual):
            self._pending += ((f"{path}[{index}]", expected[index], actual[index]) for index in range(len(expected)))
            return None
        elif serialize_scalars(expected) == serialize_scalars(actual):
            return None
        return f"is {self._describe_entry(actual, _ACTUAL)}, and was {self._describe_entry(expected, _EXPECTED)}"

    def _is_verified(self, entry: Any, image_index: int) -> bool:
        """Return False for an entry that the comparison skips, such as a lock or an object in `unverified=[...]`."""
        if type(entry) is not NodeReference:
            return True
        is_exempt = entry.node_index in self._headers[image_index].unverified_indexes
        return not is_exempt and self._nodes[image_index][entry.node_index].kind.is_verified

    def _describe_entry(self, entry: Any, image_index: int) -> str:
        if type(entry) is NodeReference:
            return f"an object of class {self._nodes[image_index][entry.node_index].class_name[1]}"
        return "absent" if entry is _ABSENT else reprlib.repr(entry)


def _is_builtin_iterator(node: Node) -> bool:
    module_name, class_name = node.class_name
    return module_name == "builtins" and class_name.endswith("iterator")


def _pair_entries(expected: Node, actual: Node) -> Iterator[tuple[str, tuple[Any, Any]]]:
    """Yield `(label, (expected_entry, actual_entry))` for each entry to compare.

    An incomplete node has uncapturable members, so only its `state_dict` or `__getstate__` result is compared.
    """
    if expected.is_complete and actual.is_complete:
        labels = [label for label in expected.entries | actual.entries if label not in STATE_PROTOCOLS]
    else:
        labels = [label for label in STATE_PROTOCOLS if label in expected.entries and label in actual.entries]
    for label in labels:
        yield label, (expected.entries.get(label, _ABSENT), actual.entries.get(label, _ABSENT))
