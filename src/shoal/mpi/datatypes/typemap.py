"""The MPI standard's type map, stored as runs: ranges of consecutive bytes, relative to an element's origin."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from shoal.core.dtypes import BYTE, NUMERIC_DTYPES, DType
from shoal.kernels import native

_repeat_runs = native.get_function("repeat_runs")  # (runs, extent, counts, offsets, output); merges adjacent runs

type TypeSignature = tuple[tuple[np.dtype, int], ...]
"""A sequence of predefined types, in which (dtype, count) stands for `count` consecutive items of `dtype`."""


class StridedRuns(NamedTuple):
    """Runs of `run_bytes` each, whose offsets form an array with this `shape` and these `strides` in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    run_bytes: int


@dataclass(eq=False)  # Instances are immutable, but a frozen dataclass takes longer to create.
class TypeMap:
    """The layout of one element. `lb` is its lower bound, and consecutive elements are `extent` bytes apart."""

    runs: np.ndarray
    """A row (offset, length) of int64 for each run, in the order in which they are sent."""
    size: int
    """The number of data bytes."""
    true_bounds: tuple[int, int]
    """The offsets of the lowest data byte, and of the byte after the highest."""
    lb: int
    extent: int
    alignment: int
    signature: TypeSignature
    signature_repeats: int = 1
    """The predefined types of the element are `signature`, repeated this many times."""
    has_explicit_bounds: bool = False
    """Whether `resize` set the bounds. In a struct, such bounds override those of the other members."""

    run_offsets = property(lambda self: self.runs[:, 0])
    run_lengths = property(lambda self: self.runs[:, 1])

    @cached_property
    def byte_dtype(self) -> DType:
        """`BYTE`, with `content_name` set to the numeric dtype of the packed data if all of it has the same one."""
        names = {dtype.name for dtype, _ in self.signature}
        return BYTE._replace(content_name=names.pop()) if len(names) == 1 and names < NUMERIC_DTYPES.keys() else BYTE

    @classmethod
    def from_dtype(cls, dtype: np.dtype) -> Self:
        """Return the type map of a scalar `dtype`, or of a structured one with scalar fields."""
        fields = [(offset, field.itemsize) for field, offset in _list_fields(dtype)]
        runs = _merge_adjacent_runs(np.array(fields, np.int64))
        size, true_bounds = sum(length for _, length in fields), (0, sum(fields[-1]))
        return cls(runs, size, true_bounds, 0, dtype.itemsize, dtype.alignment, ((dtype, 1),))

    @classmethod
    def from_members(cls, members: Sequence["TypeMap"]) -> "TypeMap":
        """Return the type map of a struct. The offsets of `members` include their displacements."""
        members = [member for member in members if member.size or member.has_explicit_bounds]
        if not members:
            return EMPTY_TYPEMAP
        bounding_members = [member for member in members if member.has_explicit_bounds] or members
        has_explicit_bounds = bounding_members[0].has_explicit_bounds
        lb = min([member.lb for member in bounding_members])
        ub = max([member.lb + member.extent for member in bounding_members])
        alignment = max([member.alignment for member in members])
        extent = _pad_extent(ub - lb, alignment, has_explicit_bounds)
        runs = _merge_adjacent_runs(np.concatenate([member.runs for member in members]))
        offsets = [offset for member in members if member.size for offset in member.true_bounds] or [0]
        size = sum([member.size for member in members])
        signature = _concatenate_signatures(members)
        return cls(runs, size, (min(offsets), max(offsets)), lb, extent, alignment, signature, 1, has_explicit_bounds)

    def repeat(self, counts: list[int] | int, offsets: Sequence[int] | np.ndarray) -> "TypeMap":
        """Return the type map of blocks at `offsets` in bytes, with `counts` elements: one count, or one per block."""
        total_count = sum(counts) if isinstance(counts, list) else counts * len(offsets)
        if not total_count:
            return EMPTY_TYPEMAP
        if (size := total_count * self.size) >= 2**63:
            raise OverflowError(f"{total_count} elements of {self.size} bytes exceed the limit of 2**63 - 1 bytes")
        runs = np.empty((len(offsets) if self.is_contiguous else total_count * len(self.runs), 2), np.int64)
        blocks = np.ascontiguousarray(counts, np.int64), np.ascontiguousarray(offsets, np.int64)
        min_offset, max_offset, run_count = _repeat_runs(self.runs, self.extent, *blocks, runs)
        return TypeMap(
            runs if run_count == len(runs) else runs[:run_count].copy(),
            size,
            (self.true_bounds[0] + min_offset, self.true_bounds[1] + max_offset) if size else (0, 0),
            self.lb + min_offset,
            _pad_extent(max_offset - min_offset + self.extent, self.alignment, self.has_explicit_bounds),
            self.alignment,
            self.signature,
            self.signature_repeats * total_count,
            self.has_explicit_bounds,
        )

    def resize(self, lb: int, extent: int) -> "TypeMap":
        signature, repeats = self.signature, self.signature_repeats
        return TypeMap(self.runs, self.size, self.true_bounds, lb, extent, self.alignment, signature, repeats, True)

    @cached_property
    def is_contiguous(self) -> bool:
        """Whether any number of consecutive elements form a single run."""
        return len(self.runs) == 1 and self.size == self.extent

    @cached_property
    def strided_runs(self) -> StridedRuns | None:
        """The runs as a strided array that starts at the first run, or None if they are irregular."""
        if not self.size or (self.run_lengths != self.run_lengths[0]).any():
            return None
        shape, strides, offsets = [], [], self.run_offsets
        while len(offsets) > 1:
            offset_differences = np.diff(offsets)
            irregular_indices = np.flatnonzero(offset_differences != offset_differences[0])
            axis_length = int(irregular_indices[0]) + 1 if len(irregular_indices) else len(offsets)
            if len(offsets) % axis_length or (np.diff(offsets.reshape(-1, axis_length)) != offset_differences[0]).any():
                return None
            shape.append(axis_length)
            strides.append(int(offset_differences[0]))
            offsets = offsets[::axis_length]
        return StridedRuns(tuple(shape[::-1]), tuple(strides[::-1]), int(self.run_lengths[0]))

    @cached_property
    def word_layout(self) -> tuple[int, np.ndarray]:
        """The size of the widest word that divides every run, and each word's index from the lowest data byte."""
        offsets = self.run_offsets - self.true_bounds[0]
        word_bytes = math.gcd(8, self.extent, int(np.gcd.reduce(offsets)), int(np.gcd.reduce(self.run_lengths)))
        return word_bytes, _concatenate_ranges(offsets // word_bytes, self.run_lengths // word_bytes)

    @cached_property
    def _basic_sizes_and_counts(self) -> list[tuple[list[int], int]]:
        """`signature`, with each dtype replaced by the sizes of its basic elements. A pair type has two of those."""
        return [([field.itemsize for field, _ in _list_fields(dtype)], count) for dtype, count in self.signature]

    @cached_property
    def _signature_length(self) -> int:
        return sum(len(sizes) * count for sizes, count in self._basic_sizes_and_counts)

    def count_basic_elements(self, nbytes: int) -> int | None:
        """Return the number of basic elements in the first `nbytes` of a message, or None if one is incomplete."""
        repeats, remaining_bytes = divmod(nbytes, self.size // self.signature_repeats) if self.size else (0, 0)
        element_count = repeats * self._signature_length
        for sizes, count in self._basic_sizes_and_counts:
            if not remaining_bytes:
                break
            complete_count = min(count, remaining_bytes // sum(sizes))
            element_count += complete_count * len(sizes)
            remaining_bytes -= complete_count * sum(sizes)
            if complete_count < count and remaining_bytes:  # The message may end between the two elements of a pair.
                return element_count + 1 if remaining_bytes == sizes[0] else None
        return element_count

    def count_prefix_bytes(self, element_count: int) -> int:
        """Return the size of the first `element_count` basic elements of a message."""
        repeats, remaining_count = divmod(element_count, self._signature_length or 1)
        nbytes = repeats * self.size // self.signature_repeats
        for sizes, count in self._basic_sizes_and_counts:
            if remaining_count < count * len(sizes):
                complete_count, field_count = divmod(remaining_count, len(sizes))
                return nbytes + complete_count * sum(sizes) + sum(sizes[:field_count])
            nbytes += count * sum(sizes)
            remaining_count -= count * len(sizes)
        return nbytes


EMPTY_TYPEMAP = TypeMap(np.empty((0, 2), np.int64), 0, (0, 0), 0, 0, 1, ())
_SINGLE_BLOCK = np.array([1], np.int64), np.array([0], np.int64)  # (counts, offsets): one element at offset 0


def _list_fields(dtype: np.dtype) -> list[tuple[np.dtype, int]]:
    """Return the scalar dtypes that make up `dtype`, each with its offset."""
    return [field[:2] for field in dtype.fields.values()] if dtype.fields else [(dtype, 0)]


def _pad_extent(extent: int, alignment: int, has_explicit_bounds: bool) -> int:
    """Round `extent` up to a multiple of `alignment`, as C does for a struct, unless the bounds are explicit."""
    return extent if has_explicit_bounds else extent + -extent % alignment


def _concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each start and count."""
    preceding_counts = np.cumsum(counts) - counts
    return np.repeat(starts - preceding_counts, counts) + np.arange(counts.sum())


def _merge_adjacent_runs(runs: np.ndarray) -> np.ndarray:
    merged_runs = np.empty_like(runs)
    *_, run_count = _repeat_runs(runs, 0, *_SINGLE_BLOCK, merged_runs)  # one element needs no extent
    return merged_runs[:run_count]


def _concatenate_signatures(members: Sequence[TypeMap]) -> TypeSignature:
    entries: list[tuple[np.dtype, int]] = []
    for member in members:
        signature, repeats = member.signature, member.signature_repeats
        expanded = [(signature[0][0], signature[0][1] * repeats)] if len(signature) == 1 else signature * repeats
        for dtype, count in expanded:
            if entries and entries[-1][0] == dtype:
                count += entries.pop()[1]
            entries.append((dtype, count))
    return tuple(entries)
