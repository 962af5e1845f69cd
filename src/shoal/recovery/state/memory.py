"""How snapshots capture the memory of arrays and tensors. Views that shared an allocation share one when restored.

A `Node` is a captured object, and `live` is the existing object to restore into, or `MISSING`. A fingerprint has only
digests, with which a replay of training steps is verified. Baseline objects exist before the first step.
"""

import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from xxhash import xxh3_128_intdigest

from shoal.core import memory_views
from shoal.recovery.state.nodes import MISSING, GraphBuilder, GraphReader, Kind, Node, Purpose
from shoal.recovery.state.padding import clear_padding

_ALIGNMENT_BYTES = 64  # as in torch's allocator. The order of a vectorized sum may depend on the alignment.
_BYTE_SEQUENCE_TYPES = (bytearray, array.array)
_OWNER_LABEL = "<owner>"


class AllocationView(NamedTuple):
    """The elements of an array or a tensor within an allocation. `offset` and `strides` are in bytes."""

    offset: int
    shape: Sequence[int]
    strides: Sequence[int]
    item_bytes: int


class _ArrayLayout(NamedTuple):
    """The arguments that create an array with its own memory."""

    shape: tuple[int, ...]
    dtype: np.dtype
    strides: tuple[int, ...]


class Allocation:
    """The memory of `owner`: a torch storage, an array that is not a view, a `bytearray` or an `array.array`."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.omitted_bytes = 0
        """The size of the prefix of the captured allocation that a restore has omitted, because no view used it."""
        self.initial_layout = self.layout
        """The layout before any step has called `ndarray.resize`."""

    @property
    def is_array(self) -> bool:
        """Whether `owner` is anything but a torch storage."""
        return isinstance(self.owner, (np.ndarray, *_BYTE_SEQUENCE_TYPES))

    @property
    def has_objects(self) -> bool:
        return isinstance(self.owner, np.ndarray) and self.owner.dtype.hasobject

    @property
    def layout(self) -> _ArrayLayout | None:
        if self.has_objects or (isinstance(self.owner, np.ndarray) and self.owner.flags.owndata):
            return _ArrayLayout(self._array.shape, self._array.dtype, self._array.strides)
        return None

    @property
    def _array(self) -> np.ndarray:
        return np.asarray(self.owner) if isinstance(self.owner, np.ndarray) else np.frombuffer(self.owner, np.uint8)

    @property
    def device(self) -> str:
        return "cpu" if self.is_array else str(self.owner.device)

    @property
    def address(self) -> int:
        return byte_bounds(self._array)[0] if self.is_array else self.owner.data_ptr()

    @property
    def size_bytes(self) -> int:
        return byte_bounds(self._array)[1] - self.address if self.is_array else self.owner.nbytes()

    @property
    def is_writable(self) -> bool:
        """Whether the memory is writable. An array's own memory always is, whatever its `writeable` flag."""
        return not isinstance(self.owner, np.ndarray) or self.owner.flags.writeable or self.owner.flags.owndata

    def read_bytes(self, start: int, end: int) -> np.ndarray:
        """Return the bytes from offset `start` to `end`: a view of host memory, or a copy of device memory."""
        if self.device == "cpu":
            return memory_views.view_bytes(self.address + start, end - start)
        return self._view_as_tensor()[start:end].cpu().numpy()

    def write_bytes(self, start: int, data: np.ndarray) -> None:
        """Copy `data` to the offset `start`."""
        if self.device == "cpu":
            memory_views.view_bytes(self.address + start, data.size)[:] = data
        else:
            import torch

            self._view_as_tensor()[start : start + data.size].copy_(torch.from_numpy(data.copy()))

    def view_as_array(self) -> np.ndarray:
        """Return all the bytes of host memory, as an array whose chain of bases leads to `owner`."""
        if not self.size_bytes:
            return np.empty(0, np.uint8)
        if isinstance(self.owner, _BYTE_SEQUENCE_TYPES):
            return self._array
        return np.ndarray(self.size_bytes, np.uint8, _BufferExporter(self))

    def _view_as_tensor(self) -> Any:
        import torch

        return torch.empty(0, dtype=torch.uint8, device=self.owner.device).set_(self.owner)


class _BufferExporter:
    """The base of restored arrays. NumPy lets a program set `writeable` only if the base exports a writable buffer."""

    def __init__(self, allocation: Allocation) -> None:
        self.base = allocation.owner
        memory = memory_views.ExternalMemory(allocation.address, allocation.size_bytes, allocation.is_writable)
        self._bytes = np.asarray(memory)

    def __buffer__(self, flags: int) -> memoryview:
        return self._bytes.__buffer__(flags)


class _Extent(NamedTuple):
    """The `Node.details` of an allocation. Its captured views lie between the byte offsets `start` and `end`."""

    is_array: bool
    device: str
    size_bytes: int
    start: int
    end: int
    layout: _ArrayLayout | None
    initial_layout: _ArrayLayout | None


class AllocationKind(Kind):
    """An `Allocation`. Only its views are compared, since the bytes between views may be uninitialized."""

    is_verified = False

    @classmethod
    def read_node(cls, value: Allocation, reader: GraphReader) -> Node:
        if reader.purpose is not Purpose.SNAPSHOT:
            return Node(cls, {})
        if isinstance(value.owner, _BYTE_SEQUENCE_TYPES) and reader.has_object(value.owner):
            return Node(cls, {_OWNER_LABEL: value.owner})
        start, end = reader.extents.get(value, (0, 0))
        extent = _Extent(value.is_array, value.device, value.size_bytes, start, end, value.layout, value.initial_layout)
        return Node(cls, {}, extent, reader.store_blob(value.read_bytes(start, end)) if start < end else None)

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Allocation:
        if _OWNER_LABEL in node.entries:
            return Allocation(builder.decode_entry(node.entries[_OWNER_LABEL]))
        extent: _Extent = node.details
        initial_layout, layout = extent.initial_layout, extent.layout
        is_resized = layout and initial_layout and layout.dtype == initial_layout.dtype and layout != initial_layout
        if layout and is_resized and live is not MISSING and live.layout == initial_layout:
            np.ndarray.resize(live.owner, layout.shape, refcheck=False)  # Repeat a step's `resize` of the array.
        is_reusable = live is not MISSING and (live.is_array, live.device) == (extent.is_array, extent.device)
        is_reusable = is_reusable and live.size_bytes == extent.size_bytes
        if is_reusable and (live.has_objects or (layout and layout.dtype.hasobject)):
            is_reusable = live.layout == layout  # With another layout, non-pointer bytes could be read as pointers.
        if is_reusable and (live.is_writable or _has_contents(live, node, omitted_bytes=0)):
            live.omitted_bytes = 0
            return live
        omitted_bytes = extent.start - extent.start % _ALIGNMENT_BYTES
        size_bytes = (extent.end if omitted_bytes else extent.size_bytes) - omitted_bytes
        if layout and not omitted_bytes:
            allocation = Allocation(np.ndarray(layout.shape, layout.dtype, strides=layout.strides))
        elif extent.is_array:
            allocation = Allocation(np.empty(size_bytes, np.uint8))
        else:
            import torch

            allocation = Allocation(torch.UntypedStorage(size_bytes, device=torch.device(extent.device)))
        allocation.omitted_bytes = omitted_bytes
        return allocation

    @classmethod
    def fill_object(cls, node: Node, value: Allocation, builder: GraphBuilder) -> None:
        if node.digest is not None and not _has_contents(value, node, value.omitted_bytes):
            value.write_bytes(node.details.start - value.omitted_bytes, builder.image.blobs[node.digest])


def find_allocation(owner: Any, reader: GraphReader) -> Allocation | None:
    """Return the allocation of `owner`, an array or a storage, or None to defer it until all arrays are read."""
    base, visited = owner, {}
    while base is not None and id(base) not in visited:  # A Cython array is its own base.
        visited[id(base)] = base
        if hasattr(base, "untyped_storage"):
            base = base.untyped_storage()
        if isinstance(base, (np.ndarray, *_BYTE_SEQUENCE_TYPES)) or hasattr(base, "data_ptr"):
            owner = base
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    if known_allocation := reader.allocations.get(id(owner)):
        return known_allocation
    allocation = Allocation(owner)
    # The storage of `torch.from_numpy` has no accessible reference to its array, so the array is found by address.
    if not allocation.is_array and not owner.resizable() and allocation.device == "cpu":
        if reader.is_deferring:
            return None
        for other in reader.allocations.values():
            if other.is_array and 0 <= allocation.address - other.address <= other.size_bytes - allocation.size_bytes:
                return other
    reader.allocations[id(owner)] = allocation
    return allocation


def read_view(
    allocation: Allocation, view: AllocationView, reader: GraphReader, dtype: np.dtype | None = None
) -> int | None:
    """Record that the state uses the bytes of `view`. For a fingerprint, return the digest of its elements.

    The digest omits the padding of `dtype`, which is None for a tensor.
    """
    if reader.purpose is Purpose.BASELINE or 0 in view.shape or allocation.device == "meta":
        return None
    is_read_only_file = isinstance(allocation.owner, np.memmap) and allocation.owner.mode == "r"
    if is_read_only_file and reader.find_baseline_object(id(allocation)):
        return None
    spans = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
    start = view.offset + sum(span for span in spans if span < 0)
    end = view.offset + sum(span for span in spans if span > 0) + view.item_bytes
    if start < 0 or end > allocation.size_bytes:  # The view's storage has been freed.
        return None
    if reader.purpose is Purpose.SNAPSHOT:
        known_start, known_end = reader.extents.get(allocation, (start, end))
        reader.extents[allocation] = min(start, known_start), max(end, known_end)
        return None
    shape = [length if stride else 1 for length, stride in zip(view.shape, view.strides, strict=True)]
    data = allocation.read_bytes(start, end)
    elements = np.ndarray(shape, f"V{view.item_bytes}", data, view.offset - start, view.strides)
    data = elements.ravel().view(np.uint8)
    return xxh3_128_intdigest(data if dtype is None else clear_padding(data, dtype))


def _has_contents(allocation: Allocation, node: Node, omitted_bytes: int) -> bool:
    start, end = node.details.start - omitted_bytes, node.details.end - omitted_bytes
    return node.digest is None or xxh3_128_intdigest(allocation.read_bytes(start, end)) == node.digest
