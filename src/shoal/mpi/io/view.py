"""File views: which bytes of a file are visible to a rank, and the file offsets of its accesses."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from shoal.mpi.constants import ERR_ARG, ERR_TYPE, ERR_UNSUPPORTED_DATAREP
from shoal.mpi.datatypes.datatype import Datatype, convert_to_integer
from shoal.mpi.datatypes.typemap import TypeMap
from shoal.mpi.errors import MPIError
from shoal.mpi.io.byte_ranges import ByteRanges

_DATA_REPRESENTATIONS = ("native", "internal")
_MAX_FILE_OFFSET = 2**63 - 1

type RangeFinder = Callable[[TypeMap, int, int], tuple[int, ByteRanges | None]]


class FileView:
    """Consecutive copies of `filetype`, called tiles, starting at the file offset `displacement`.

    A *position* counts the bytes that are visible through the view. `previous` is the view that this one replaces.
    """

    def __init__(
        self, displacement: int, etype: Datatype, filetype: Datatype, datarep: str, previous: "FileView | None" = None
    ) -> None:
        self.displacement = convert_to_integer(displacement)
        self.datarep = datarep
        self.definitions = Datatype(etype)._checked_target, Datatype(filetype)._checked_target
        """The definitions of `etype` and `filetype`, retained because the program may free their handles."""
        self.etype_bytes = etype.size
        self._typemap = filetype._typemap
        if datarep not in _DATA_REPRESENTATIONS:
            raise MPIError(ERR_UNSUPPORTED_DATAREP, f'datarep is {datarep!r}, expected "native" or "internal"')
        if not 0 <= displacement <= _MAX_FILE_OFFSET:
            raise MPIError(ERR_ARG, f"disp is {displacement}, expected 0 to {_MAX_FILE_OFFSET}")
        if not etype.size or filetype.size % etype.size:
            raise MPIError(ERR_TYPE, f"filetype has {filetype.size} bytes, expected a multiple of etype's {etype.size}")
        if filetype.size and (filetype.true_lb < 0 or filetype.extent <= 0):
            raise MPIError(
                ERR_TYPE,
                f"filetype has true_lb={filetype.true_lb} and extent={filetype.extent}, expected at least 0 and 1",
            )
        self._tile_bytes, self._tile_extent = filetype.size, filetype.extent
        self._max_etype_offset = _MAX_FILE_OFFSET // etype.size
        self._contiguous_offset = self.displacement + filetype.true_lb if self._typemap.is_contiguous else None
        """The file offset of position 0 if the view has no gaps, and otherwise None."""
        # Programs often set the same filetype again at another displacement, so the cache outlives the view.
        self._find_ranges: RangeFinder = previous._find_ranges if previous else lru_cache(4)(_find_ranges)

    def locate_access(self, position: int, size_bytes: int) -> tuple[int, ByteRanges | None]:
        """Return (file offset, byte ranges relative to it) of an access. The ranges are None if it is contiguous."""
        if not size_bytes:
            return self.displacement, None
        if self._contiguous_offset is not None:
            return self._contiguous_offset + position, None
        if not self._tile_bytes:
            raise MPIError(ERR_TYPE, f"the view's filetype is empty, so it cannot hold {size_bytes} bytes")
        offset, ranges = self._find_ranges(self._typemap, position % self._tile_bytes, size_bytes)
        offset += self.displacement + position // self._tile_bytes * self._tile_extent
        if ranges and offset + ranges.end_offset > _MAX_FILE_OFFSET:  # A collective write would overflow int64.
            raise make_offset_error(offset)
        return offset, ranges

    def convert_offset(self, offset: int) -> int:
        """Return the position for the `offset` argument of a call, which counts elements of `etype`."""
        offset = convert_to_integer(offset)
        if not 0 <= offset <= self._max_etype_offset:
            raise MPIError(ERR_ARG, f"offset is {offset}, expected 0 to {self._max_etype_offset}")
        return offset * self.etype_bytes

    def compute_end_offset(self, file_bytes: int) -> int:
        """Return the offset, in etypes, of the first etype that starts at or after the end of the file."""
        typemap = self._typemap
        if not typemap.size:
            return 0
        distances = np.maximum(file_bytes - self.displacement - typemap.run_offsets, 0)
        tile_counts, remainders = np.divmod(distances, typemap.extent)
        visible_bytes = int((tile_counts * typemap.run_lengths + np.minimum(remainders, typemap.run_lengths)).sum())
        return -(-visible_bytes // self.etype_bytes)


def make_offset_error(file_offset: int) -> MPIError:
    return MPIError(ERR_ARG, f"the access at byte {file_offset} exceeds the largest file offset, {_MAX_FILE_OFFSET}")


def _find_ranges(typemap: TypeMap, position: int, size_bytes: int) -> tuple[int, ByteRanges | None]:
    """Return the result of `FileView.locate_access` for a `position` in the first tile, and no displacement."""
    tile_count = -(-(position + size_bytes) // typemap.size)
    tiles = typemap.repeat(tile_count, [0]) if tile_count > 1 else typemap
    end_positions = np.cumsum(tiles.run_lengths)
    first_run, last_run = np.searchsorted(end_positions, [position, position + size_bytes - 1], "right").tolist()
    offsets, lengths = tiles.runs[first_run : last_run + 1].T.copy()
    skipped_bytes = position - (end_positions[first_run] - lengths[0])
    offsets[0] += skipped_bytes
    lengths[0] -= skipped_bytes
    lengths[-1] -= end_positions[last_run] - (position + size_bytes)
    lowest_offset = int(offsets.min())
    ranges = ByteRanges(offsets - lowest_offset, lengths) if first_run < last_run else None
    return lowest_offset, ranges
