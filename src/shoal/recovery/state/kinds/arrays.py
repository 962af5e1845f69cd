"""How a NumPy array is captured as a `Node` of a snapshot, and restored into `live`, the current array or `MISSING`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from numpy.dtypes import StringDType

from shoal.core import memory_views
from shoal.recovery.state.kinds.instances import decode_sequence, fill_attributes, read_attributes, read_sequence
from shoal.recovery.state.memory import Allocation, AllocationView, find_allocation, read_view
from shoal.recovery.state.nodes import MISSING, GraphBuilder, GraphReader, Kind, Node

_MEMORY_LABEL = "<memory>"


class _ArrayDetails(NamedTuple):
    """The `Node.details` of an array. An allocation is the memory that an array shares with its views."""

    view: AllocationView
    is_writable: bool
    is_owner: bool
    """Whether the array is the `owner` of its allocation. Only such an array can be resized."""


class ArrayKind(Kind):
    """Captures an array's view of its allocation, its instance attributes, and any elements that are Python objects."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node | None:
        array = np.asarray(value)
        if (allocation := find_allocation(value, reader)) is None:
            return None
        offset = memory_views.get_address(array) - allocation.address if array.size else 0
        view = AllocationView(offset, array.shape, array.strides, array.itemsize)
        details = _ArrayDetails(view, array.flags.writeable, value is allocation.owner)
        if allocation.has_objects:
            node = read_sequence(cls, array.ravel().tolist(), reader, details)
        else:
            node = Node(cls, {}, details, read_view(allocation, view, reader, array.dtype))
        node.entries.update({"<shape>": array.shape, "<dtype>": array.dtype, _MEMORY_LABEL: allocation})
        if not isinstance(value, np.memmap):  # A memmap's attributes only describe its file.
            node.entries.update(read_attributes(value))
        return node

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        view, _, is_owner = node.details
        dtype = node.entries["<dtype>"]
        allocation = builder.decode_entry(node.entries[_MEMORY_LABEL])
        # A restored allocation lacks its first `omitted_bytes`, which no captured view covers.
        address = allocation.address + view.offset - allocation.omitted_bytes
        layout = view.shape, dtype, view.strides
        has_layout = live is not MISSING and (live.shape, live.dtype, live.strides) == layout
        if has_layout and (not live.size or memory_views.get_address(np.asarray(live)) == address):
            return live
        array_type = builder.find_class(node.class_name)
        if is_owner and type(allocation.owner) is array_type and allocation.layout == layout:
            return allocation.owner
        return _create_view(allocation, view, dtype).view(array_type)

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        view, is_writable, _ = node.details
        allocation = builder.decode_entry(node.entries[_MEMORY_LABEL])
        array, dtype = np.asarray(value), value.dtype
        with _make_writable(allocation.owner if allocation.layout else None):  # Only a NumPy owner has a `layout`.
            if allocation.has_objects:
                elements = array if isinstance(dtype, StringDType) else _create_view(allocation, view, dtype)
                with _make_writable(elements):
                    for index, item in zip(np.ndindex(view.shape), decode_sequence(node, builder), strict=True):
                        elements[index] = item
            if is_writable and not array.flags.writeable:
                np.ndarray.setflags(value, write=True)
        if not is_writable or value is allocation.owner:
            np.ndarray.setflags(value, write=is_writable)
        if not isinstance(value, np.memmap):
            fill_attributes(node, value, builder)


def _create_view(allocation: Allocation, view: AllocationView, dtype: np.dtype) -> np.ndarray:
    """Return a new array for `view`, which is writable if the memory of `allocation` is."""
    if isinstance(dtype, StringDType):  # NumPy cannot construct such a view, so the result owns its memory.
        return np.empty(view.shape, dtype)
    offset = 0 if 0 in view.shape else view.offset - allocation.omitted_bytes
    return np.ndarray(view.shape, dtype, allocation.view_as_array(), offset, view.strides)


@contextmanager
def _make_writable(array: np.ndarray | None) -> Iterator[None]:
    """Make `array` writable temporarily. NumPy lets a view become writable only while its base is."""
    if array is None or array.flags.writeable:
        yield
        return
    array.setflags(write=True)
    try:
        yield
    finally:
        array.setflags(write=False)
