"""The memory that one buffer argument describes: a number of elements of a datatype, starting at an offset."""

import math
from dataclasses import dataclass

import numpy as np

from shoal.core.memory_views import get_address
from shoal.mpi.constants import ERR_BUFFER
from shoal.mpi.datatypes.memory import BYTE_DTYPE, EMPTY_BYTES, create_byte_view, get_allocation_bounds
from shoal.mpi.datatypes.typemap import EMPTY_TYPEMAP, TypeMap
from shoal.mpi.errors import MPIError

MIN_ADDRESS = 4096  # the first page is never mapped
_WORD_DTYPES = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


@dataclass(slots=True, eq=False)  # A NamedTuple or a frozen dataclass takes longer to create.
class Region:
    """Elements with the layout `typemap`. `memory` spans their lowest to highest byte, including any gaps.

    The packed data is the elements' `nbytes` bytes without the gaps, in the order in which they are sent.
    """

    memory: np.ndarray
    element_count: int
    typemap: TypeMap
    nbytes: int

    @property
    def is_contiguous(self) -> bool:
        """Whether `memory` is identical to the packed data."""
        typemap = self.typemap
        return typemap.is_contiguous or not self.nbytes or (self.element_count == 1 and len(typemap.runs) == 1)

    @property
    def origin_offset(self) -> int:
        """The offset in `memory` of the first element's origin. If extent < 0, later elements precede it."""
        return max(0, (1 - self.element_count) * self.typemap.extent) - self.typemap.true_bounds[0]

    def get_view(self) -> np.ndarray | None:
        """Return a strided view of the data in packing order, or None if strides cannot describe the layout."""
        if self.is_contiguous:
            return self.memory
        if not self.typemap.strided_runs:
            return None
        shape, strides, dtype = compute_view_layout(self.typemap, self.element_count)
        return np.ndarray(shape, dtype, self.memory, self.origin_offset + int(self.typemap.run_offsets[0]), strides)

    def pack(self) -> np.ndarray:
        """Return the packed bytes: `memory` itself if it is contiguous, and otherwise a copy."""
        if self.is_contiguous:
            return self.memory
        if (view := self.get_view()) is None:
            words, indices = self._compute_word_indices()
            view = words[indices]
        return np.ascontiguousarray(view).reshape(-1).view(BYTE_DTYPE)

    def unpack(self, packed: np.ndarray) -> None:
        """Copy the bytes of `packed` into the elements. Data beyond `len(packed)` bytes is unchanged."""
        if self.is_contiguous:
            self.memory[: len(packed)] = packed
            return
        if len(packed) < self.nbytes:
            packed = np.concatenate([packed, self.pack()[len(packed) :]])
        if (view := self.get_view()) is None:
            words, indices = self._compute_word_indices()
            words[indices] = packed.view(words.dtype)
        else:
            view[...] = packed.view(view.dtype).reshape(view.shape)

    def split(self, counts: list[int]) -> list["Region"]:
        """Return consecutive blocks of `counts` elements, starting at the first element."""
        blocks, offset = [], self.origin_offset
        for count in counts:
            blocks.append(make_region(self.memory, offset, count, self.typemap))
            offset += count * self.typemap.extent
        return blocks

    def _compute_word_indices(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `memory` as an array of words, and the indices of the data words in packing order."""
        word_bytes, indices = self.typemap.word_layout
        offsets = self.origin_offset + self.typemap.true_bounds[0] + np.arange(self.element_count) * self.typemap.extent
        return self.memory.view(_WORD_DTYPES[word_bytes]), np.add.outer(offsets // word_bytes, indices).ravel()


EMPTY_REGION = Region(EMPTY_BYTES, 0, EMPTY_TYPEMAP, 0)


def make_region(memory: np.ndarray | None, offset: int, count: int, typemap: TypeMap) -> Region:
    """Return `count` elements at `offset` bytes into `memory`. If `memory` is None, `offset` is an address."""
    if not (nbytes := count * typemap.size):
        return Region(EMPTY_BYTES, count, typemap, 0)
    start, end = compute_byte_range(offset, count, typemap)
    if memory is None:
        if start < MIN_ADDRESS:
            raise MPIError(ERR_BUFFER, f"the data of MPI.BOTTOM would start at address {start}: use MPI.Get_address")
        return Region(create_byte_view(start, end - start, writable=True), count, typemap, nbytes)
    if start >= 0 and end <= len(memory):
        return Region(memory if end - start == len(memory) else memory[start:end], count, typemap, nbytes)
    # As in C, a program may pass a slice only to specify the address at which the elements start in a larger array.
    address = get_address(memory)
    bounds = get_allocation_bounds(memory)
    if bounds and not bounds[0] <= address + start <= address + end <= bounds[1]:
        raise MPIError(ERR_BUFFER, f"the call would use bytes {start} to {end} of a buffer that has {len(memory)}")
    view = create_byte_view(address + start, end - start, memory.flags.writeable, owner=memory)
    return Region(view, count, typemap, nbytes)


def compute_byte_range(offset: int, count: int, typemap: TypeMap) -> tuple[int, int]:
    """Return the start and end offsets of the bytes of `count` elements at `offset`. `count` must be positive."""
    start, end = typemap.true_bounds
    span_bytes = (count - 1) * typemap.extent
    if span_bytes < 0:
        return offset + start + span_bytes, offset + end
    return offset + start, offset + end + span_bytes


def compute_view_layout(typemap: TypeMap, count: int) -> tuple[tuple[int, ...], tuple[int, ...], np.dtype]:
    """Return the shape, strides and dtype of a view of `count` elements of a `typemap` that has `strided_runs`."""
    assert typemap.strided_runs
    shape, strides, run_bytes = typemap.strided_runs
    word_bytes = math.gcd(8, run_bytes)
    return (count, *shape, run_bytes // word_bytes), (typemap.extent, *strides, word_bytes), _WORD_DTYPES[word_bytes]


def unpack_regions(regions: list[Region], packed: np.ndarray) -> None:
    """Copy consecutive ranges of the bytes `packed` into `regions`."""
    for region in regions:
        if region.nbytes:
            region.unpack(packed[: region.nbytes])
            packed = packed[region.nbytes :]


def pack_regions(regions: list[Region]) -> np.ndarray:
    """Return a new array with the packed bytes of `regions`, concatenated."""
    return np.concatenate([EMPTY_BYTES, *(region.pack() for region in regions)])
