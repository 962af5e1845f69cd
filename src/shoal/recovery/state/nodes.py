"""The captured form of a program's state, which is a graph with a `Node` for each object, and the `Kind` interface.

The baseline is the set of objects that exist before the first step. A handle is a process resource, such as a lock.
"""

import copyreg
import io
import pickle
from collections.abc import Buffer, Callable, Iterable, Iterator, Mapping
from enum import Enum, auto
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.recovery.state.padding import reduce_without_padding

type Blobs = Mapping[int, np.ndarray]
"""Arrays of bytes, by their 128-bit XXH3 digests."""

MISSING: Any = type("Missing", (), {"__slots__": ()})()
"""The sentinel for an object that this process does not have and cannot create."""
PADDED_SCALAR_REDUCERS = dict.fromkeys((np.longdouble, np.clongdouble, np.void, np.record), reduce_without_padding)


class Purpose(Enum):
    """What a traversal of the graph records."""

    BASELINE = auto()
    """The objects before the first step, without the contents of arrays and tensors."""
    SNAPSHOT = auto()
    """Everything that a restore needs."""
    FINGERPRINT = auto()
    """Everything that a comparison needs: digests in place of the contents of arrays and tensors."""


class NodeReference(NamedTuple):
    """A reference to the node at `node_index` of `Image.load_nodes()`."""

    node_index: int


class Node(NamedTuple):
    """One object, without the objects that it refers to."""

    kind: type["Kind"]
    entries: dict[str, Any]
    """The object's attributes and items, by a label that extends its path, such as `.weight` or `[0]`.

    `Kind.read_node` returns the objects. In an `Image`, each is a scalar, a `NodeReference`, or a tuple of those.
    """
    details: Any = None
    """Other data that `kind` needs to restore the object. A comparison ignores this field."""
    digest: int | None = None
    """The digest of contents that are too large for `entries`."""
    class_name: tuple[str, str] = ("", "")
    """The module and the qualified name of the object's class."""
    is_complete: bool = True
    """False if the object holds an uncapturable object, so that a restore depends on `state_dict` or `__getstate__`."""


class Origin(NamedTuple):
    """The edge through which a traversal first reached an object, which identifies the object in another process."""

    parent_index: int | None  # None for a root
    label: str
    kind: type["Kind"]
    owner_index: int | None
    """The nearest ancestor that saves its own state, through `state_dict` or `__getstate__`."""


class StateProtocol(NamedTuple):
    """The pair of methods with which an object saves and loads its own state."""

    label: str
    """The label of the saved state in `Node.entries`."""
    save_state: Callable[[Any], Any]
    load_method_name: str


STATE_DICT = StateProtocol(".state_dict()", methodcaller("state_dict"), "load_state_dict")
PICKLE_STATE = StateProtocol(".__getstate__()", methodcaller("__getstate__"), "__setstate__")
STATE_PROTOCOLS = {protocol.label: protocol for protocol in (STATE_DICT, PICKLE_STATE)}


class Image(NamedTuple):
    """A snapshot or a fingerprint. Images that hold equal bytes can share a blob."""

    header_digest: int
    origins_digest: int
    chunk_digests: list[int]
    """The blobs that hold the nodes, in order."""
    blobs: Blobs

    def load_blob(self, digest: int) -> Any:
        return pickle.loads(self.blobs[digest].data)

    def load_nodes(self) -> list[Node]:
        """Return every node. The baseline's nodes come first."""
        return [node for digest in self.chunk_digests for node in self.load_blob(digest)]


class ImageHeader(NamedTuple):
    """The roots of an `Image`, and the global state that is outside the graph."""

    roots: list[Any]
    """The objects to verify, in the form of `Node.entries`."""
    unverified_indexes: set[int]  # the nodes of the objects that are restored but not verified
    process_state: dict[str, bytes]
    delegated_paths: set[str]
    """In a fingerprint, the path of each uncapturable object that its owner must recreate when it loads its state."""


class NotCapturable(Exception):
    """`Kind.read_node` raises this for an object whose state is inaccessible."""


class GraphReader(Protocol):
    """The methods of `Traversal` that `Kind.read_node` uses."""

    purpose: Purpose
    is_deferring: bool
    """Whether `Kind.read_node` may return None, to defer an object until the others have been read."""
    allocations: dict[int, Any]
    """Each `memory.Allocation` found so far, by the `id` of its owner."""
    extents: dict[Any, tuple[int, int]]
    """For each allocation, the start and end byte offsets of the range that its views cover."""

    def find_baseline_object(self, object_id: int) -> tuple[int, Any] | None:
        """Return the index and the object whose `id` is `object_id`, if it belongs to the baseline."""

    def has_object(self, value: object) -> bool:
        """Return whether the traversal has reached `value`."""

    def is_new(self, value: object) -> bool:
        """Return whether a step has created `value`, or attached it to the state."""

    def is_unrestorable(self, value: object) -> bool:
        """Return whether `value` is a new handle that cannot be recreated, or a new callable that is bound to one."""

    def is_scalar(self, cls: type) -> bool:
        """Return whether instances of `cls` are immutable and refer to no other object."""

    def store_blob(self, data: Buffer) -> int:
        """Return the digest of `data`. Unless the image is a fingerprint or has that digest, copy `data` into it."""


class GraphBuilder(Protocol):
    """The methods of `Restoration` that `Kind.create_object` and `Kind.fill_object` use."""

    image: Image
    find_class: Callable[[tuple[str, str]], Any]
    """`handles.find_class`, with a cache."""

    def decode_entry(self, entry: Any) -> Any:
        """Return the object for a value of `Node.entries`, or `MISSING`."""


class Kind:
    """How a family of objects is captured and restored. `live` is the object to restore into, or `MISSING`."""

    is_verified = True
    """Whether a comparison of fingerprints includes objects of this kind."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node | None:
        """Return the node of `value`, or None to be called again once `reader.is_deferring` is false."""
        raise NotImplementedError

    @classmethod
    def prepare_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        """Restore state by calling methods of `live`, which is never `MISSING`, before any object is created."""

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        """Return `live` if it can hold the contents of `node`, and otherwise a new object or `MISSING`."""
        raise NotImplementedError

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        """Assign the contents of `node` to `value`, which `create_object` returned. This must be idempotent."""

    @classmethod
    def revert_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        """After a failure, reset the attributes and items of `live` to those in its baseline `node`."""


def serialize_scalars(value: object) -> bytes:
    """Pickle the acyclic `value` without a memo, so that equal values give equal bytes whatever their identities."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.fast = True
    pickler.dispatch_table = copyreg.dispatch_table | PADDED_SCALAR_REDUCERS
    pickler.dump(value)
    return file.getvalue()


def iterate_references(entries: Iterable[Any]) -> Iterator[int]:
    """Yield the index of each `NodeReference` among `entries`, which are values of `Node.entries`."""
    for entry in entries:
        if type(entry) is NodeReference:
            yield entry.node_index
        elif type(entry) is tuple:
            yield from iterate_references(entry)
