"""Parsing of mpi4py's buffer specifications, such as `array`, `[array, MPI.INT]` or `[array, (counts, displs), "i"]`.

`native.buffer_spec_decoder` parses common specifications, and leaves the others and all errors to this module. A block
is one rank's data, and a `Region` is the validated memory of some elements of a datatype.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from shoal.core.call import Counts
from shoal.core.dtypes import DType
from shoal.mpi.constants import ERR_BUFFER, ERR_COUNT
from shoal.mpi.datatypes.datatype import BYTE, DATATYPES_BY_CODE, Datatype, convert_to_integers
from shoal.mpi.datatypes.memory import BOTTOM, IN_PLACE, get_bytes_and_type_code
from shoal.mpi.datatypes.region import EMPTY_REGION, Region, make_region
from shoal.mpi.errors import MPIError, check_length

type BufferSpec = tuple[np.ndarray | None, Any, Any, Datatype]
"""(memory, counts, displacements, datatype). An omitted field is None, and so is `memory` for `MPI.BOTTOM`."""


class BlockLayout(NamedTuple):
    """A buffer with a block for each rank: one region of consecutive blocks, or a list with a region for each."""

    regions: Region | list[Region]
    byte_counts: Counts

    @classmethod
    def from_blocks(cls, blocks: list[Region]) -> "BlockLayout":
        return cls(blocks, tuple([block.nbytes for block in blocks]))

    @property
    def byte_dtype(self) -> DType:
        """The `TypeMap.byte_dtype` that is common to all non-empty blocks, or untyped bytes if they differ."""
        regions = self.regions if isinstance(self.regions, list) else [self.regions]
        dtypes = {region.typemap.byte_dtype for region in regions if region.typemap.size}
        return dtypes.pop() if len(dtypes) == 1 else EMPTY_REGION.typemap.byte_dtype

    def list_blocks(self) -> list[Region]:
        if isinstance(self.regions, list):
            return self.regions
        element_bytes = max(1, self.regions.typemap.size)
        return self.regions.split([nbytes // element_bytes for nbytes in self.byte_counts])

    def exclude_rank(self, rank: int) -> "BlockLayout":
        """Return this layout with an empty block for `rank`."""
        blocks = self.list_blocks()
        return BlockLayout.from_blocks([*blocks[:rank], EMPTY_REGION, *blocks[rank + 1 :]])


class BlockParser(Protocol):
    """`parse_equal_blocks`, `parse_vector_blocks` or `parse_typed_blocks`."""

    def __call__(self, spec: Any, block_count: int, *, writable: bool) -> BlockLayout: ...


def parse_spec(spec: Any, writable: bool, pair_types: type | tuple[type, ...] = (tuple, list)) -> BufferSpec:
    """Split `spec` into its fields. A second item that is an instance of `pair_types` is (counts, displacements)."""
    counts = displacements = datatype = None
    if not isinstance(spec, (list, tuple)):
        buf = spec
    elif len(spec) == 2:
        buf, counts = spec
        if isinstance(counts, (Datatype, str)):
            counts, datatype = None, counts
    elif len(spec) == 3:
        buf, counts, datatype = spec
    elif len(spec) == 4:
        buf, counts, displacements, datatype = spec
        pair_types = ()
    else:
        raise ValueError(f"a buffer specification has 2 to 4 items, not {len(spec)}: pass lists of data as arrays")
    if counts is not None and isinstance(counts, pair_types):
        counts, displacements = counts  # type: ignore[misc]
    memory, type_code = (None, None) if buf is BOTTOM else get_bytes_and_type_code(buf, writable)
    if not isinstance(datatype, Datatype):
        type_code = datatype or type_code
        if type_code not in DATATYPES_BY_CODE:
            raise KeyError(f"cannot map {type_code!r} to an MPI datatype: specify one, as in [array, MPI.BYTE]")
        datatype = DATATYPES_BY_CODE[type_code]
    return memory, counts, displacements, datatype


def parse_typed_region(spec: Any, writable: bool, block_count: int = 1) -> tuple[Region, Datatype]:
    """Return the region and datatype of `block_count` equal, consecutive blocks. A count in `spec` is per block."""
    if spec is IN_PLACE:
        raise MPIError(ERR_BUFFER, "MPI.IN_PLACE is not valid for this buffer argument on this rank")
    memory, count, displacement, datatype = parse_spec(spec, writable)
    typemap = datatype._typemap
    offset = 0
    if displacement is not None:
        offset = operator.index(displacement) * typemap.extent
        if displacement < 0 or (memory is not None and offset > len(memory)):
            raise ValueError(f"displacement={displacement} is negative, or beyond the end of the buffer")
    if count is None:
        total_count = _infer_count(memory, offset, typemap.extent)
        if block_count > 1 and total_count % block_count:
            raise ValueError(
                f"cannot infer a count: cannot split {total_count} elements into {block_count} equal blocks"
            )
    else:
        total_count = operator.index(count) * block_count
        if total_count < 0:
            raise ValueError(f"count={count} must not be negative")
    return make_region(memory, offset, total_count if block_count else 0, typemap), datatype


def parse_region(spec: Any, writable: bool) -> Region:
    return parse_typed_region(spec, writable)[0]


def parse_equal_blocks(spec: Any, block_count: int, *, writable: bool) -> BlockLayout:
    """Parse a buffer of `Alltoall` and similar calls, whose blocks are equal and consecutive."""
    region, _ = parse_typed_region(spec, writable, block_count)
    return BlockLayout(region, (region.nbytes // max(1, block_count),) * block_count)


def parse_vector_blocks(spec: Any, block_count: int, *, writable: bool) -> BlockLayout:
    """Parse a buffer of `Alltoallv` and similar calls, with a count and a displacement in elements for each block."""
    memory, counts, displacements, datatype = parse_spec(spec, writable, pair_types=tuple)
    if counts is None:
        quotient, remainder = divmod(_infer_count(memory, 0, datatype._typemap.extent), max(1, block_count))
        counts = [quotient + (index < remainder) for index in range(block_count)]
    counts = parse_counts(counts if is_sequence(counts) else [counts] * block_count, block_count)
    if displacements is not None:
        if not is_sequence(displacements):  # one integer is the distance between the starts of consecutive blocks
            displacements = [displacements * index for index in range(block_count)]
        displacements = _parse_integers("displacements", displacements, block_count)
    typemap = datatype._typemap
    if displacements is None or displacements == list(itertools.accumulate(counts, initial=0))[:-1]:
        byte_counts = tuple([count * typemap.size for count in counts])
        return BlockLayout(make_region(memory, 0, sum(counts), typemap), byte_counts)
    blocks = zip([displacement * typemap.extent for displacement in displacements], counts, strict=True)
    return BlockLayout.from_blocks([make_region(memory, offset, count, typemap) for offset, count in blocks])


def parse_typed_blocks(spec: Sequence[Any], block_count: int, *, writable: bool) -> BlockLayout:
    """Parse a buffer of `Alltoallw`, with a count, a displacement in bytes and a datatype for each block."""
    if not isinstance(spec, (list, tuple)) or not spec:
        raise TypeError(f"expecting [buffer, (counts, displacements), datatypes], not {type(spec).__name__}")
    memory, counts, offsets, _ = parse_spec([*spec[:-1], BYTE], writable)
    counts = [1] * block_count if counts is None else parse_counts(counts, block_count)
    offsets = [0] * block_count if offsets is None else _parse_integers("displacements", offsets, block_count)
    datatypes = [spec[-1]] * block_count if isinstance(spec[-1], Datatype) else list(spec[-1])
    check_length("datatypes", datatypes, block_count, "block")
    # The datatype of an empty block is unused, and may be MPI.DATATYPE_NULL.
    typemaps = [(datatype if count else BYTE)._typemap for count, datatype in zip(counts, datatypes, strict=True)]
    blocks = zip(offsets, counts, typemaps, strict=True)
    return BlockLayout.from_blocks([make_region(memory, *block) for block in blocks])


def parse_counts(values: Any, block_count: int) -> list[int]:
    """Return `values` as a list of `block_count` non-negative integers."""
    counts = _parse_integers("counts", values, block_count)
    if min(counts, default=0) < 0:
        raise MPIError(ERR_COUNT, f"counts={counts} must not be negative")
    return counts


def is_sequence(value: Any) -> bool:
    return hasattr(value, "__len__") and getattr(value, "ndim", 1) > 0


def is_in_place(spec: Any) -> bool:
    """Return whether `spec` is `MPI.IN_PLACE`, a list that starts with `MPI.IN_PLACE`, or None, as in mpi4py."""
    return spec is IN_PLACE or spec is None or (type(spec) in (list, tuple) and bool(spec) and spec[0] is IN_PLACE)


def _infer_count(memory: np.ndarray | None, offset: int, extent: int) -> int:
    """Return the number of elements of `extent` bytes that fill `memory` from byte `offset` to its end."""
    nbytes = 0 if memory is None else len(memory) - offset
    if not nbytes:
        return 0
    if extent <= 0 or nbytes % extent:
        raise ValueError(f"cannot infer a count: {nbytes} bytes are not a multiple of the datatype's extent, {extent}")
    return nbytes // extent


def _parse_integers(parameter: str, values: Any, block_count: int) -> list[int]:
    check_length(parameter, values, block_count, "block")
    if type(values) is np.ndarray and values.ndim == 1 and values.dtype.kind in "iu":
        return values.tolist()
    return convert_to_integers(values)
