"""Iterators, such as `shoal.batches`, that a recovery restores by running code, not by assigning attributes."""

from abc import ABC, abstractmethod
from typing import Any

from shoal.recovery.state.nodes import GraphBuilder, GraphReader, Kind, Node, NotCapturable, Purpose


class Resumable(ABC):
    """An iterator with a saved position. Resuming may modify the program's other state, which is restored later."""

    @abstractmethod
    def _save_position(self) -> tuple[dict[str, Any], bytes]:
        """Return `(attributes, data)` for `_resume_position`. Replayed steps must reproduce only `attributes`."""

    @abstractmethod
    def _resume_position(self, attributes: dict[str, Any], data: bytes) -> None:
        """Advance this new object to the position that `_save_position` returned as `attributes` and `data`."""

    @abstractmethod
    def _close_iterator(self) -> None:
        """Release the underlying iterator and its resources, such as worker processes."""


class ResumableKind(Kind):
    """Captures a `Resumable`, which must predate the `shoal.steps` loop. `live` is the instance to restore into."""

    @classmethod
    def read_node(cls, value: Resumable, reader: GraphReader) -> Node:
        if reader.is_new(value):
            raise NotCapturable
        attributes, data = value._save_position()
        digest = reader.store_blob(data) if reader.purpose is Purpose.SNAPSHOT else None
        return Node(cls, {f".{name}": attribute for name, attribute in attributes.items()}, digest)

    @classmethod
    def prepare_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        attributes = {label[1:]: builder.decode_entry(entry) for label, entry in node.entries.items()}
        live._resume_position(attributes, builder.image.blobs[node.details].tobytes())

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        return live

    @classmethod
    def revert_object(cls, node: Node, live: Any, builder: GraphBuilder) -> None:
        live._close_iterator()
