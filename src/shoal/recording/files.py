"""Writing one rank's files for `shoal run --record`. Each call's entry is written through mmap, to survive SIGKILL."""

import mmap
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from shoal.recording.record_format import (
    ENTRY_DTYPE,
    VERSION,
    CallDescriptor,
    GroupDescriptor,
    encode_line,
    get_rank_paths,
)
from shoal.transport.system.preallocation import preallocate_range

MAX_CACHED_DESCRIPTOR_COUNT = 4096  # an evicted descriptor is written to the metadata file again
WINDOW_BYTES = 1 << 20  # the length of each file's current mapping


class MappedFile:
    """A new file that is written through a sliding mmap window. Space is preallocated on Linux, to avoid SIGBUS."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("xb+", buffering=0)
        self._window: mmap.mmap | None = None
        self._file_address = 0  # the address that corresponds to file offset 0 in the current window

    def move_window(self, end_address: int) -> range:
        """Map free space after the data, which ends at `end_address`. Return the addresses of that space."""
        length = end_address - self._file_address
        offset = length - length % mmap.ALLOCATIONGRANULARITY
        preallocate_range(self._file.fileno(), offset, WINDOW_BYTES)
        self._window = mmap.mmap(self._file.fileno(), WINDOW_BYTES, offset=offset)
        window_address = np.frombuffer(self._window, np.uint8).ctypes.data
        self._file_address = window_address - offset
        return range(self._file_address + length, window_address + WINDOW_BYTES)

    def truncate(self, end_address: int) -> int:
        """Release the space after the data, which ends at `end_address`, and return the file's length."""
        self._file.truncate(length := end_address - self._file_address)
        return length


class RankFiles:
    """The files of `global_rank` in `directory`. Raises FileExistsError rather than overwrite one."""

    def __init__(self, directory: Path, global_rank: int, rank_count: int) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.paths = get_rank_paths(directory, global_rank)
        self._metadata = self.paths.metadata.open("xb", buffering=0)
        self.entries, self.block_digests = MappedFile(self.paths.entries), MappedFile(self.paths.block_digests)
        self._write_line("shoal_record", {"version": VERSION, "rank": global_rank, "rank_count": rank_count})
        self._descriptor_count = 0
        self._is_closed = False
        self._register_group = lru_cache(MAX_CACHED_DESCRIPTOR_COUNT)(self._write_group)
        self._register_call = lru_cache(MAX_CACHED_DESCRIPTOR_COUNT)(self._write_call)

    def register_call(self, group: GroupDescriptor, call: CallDescriptor) -> int:
        """Return the index of `call` among the metadata file's descriptors. Write `call` and `group` there if new."""
        self._register_group(group)
        return self._register_call(call)

    def close(self, entries_end_address: int, digests_end_address: int) -> None:
        """Truncate the files to their data, and write the number of entries."""
        if not self._is_closed:
            self.block_digests.truncate(digests_end_address)
            self._write_line("end", self.entries.truncate(entries_end_address) // ENTRY_DTYPE.itemsize)
            self._is_closed = True

    def resume_recording(self) -> None:
        """Undo `close`, if it has been called."""
        if self._is_closed:
            self._write_line("resume", None)
            self._is_closed = False

    def _write_group(self, group: GroupDescriptor) -> None:
        self._write_line("group", group._asdict())

    def _write_call(self, call: CallDescriptor) -> int:
        self._write_line("call", call._asdict())
        self._descriptor_count += 1
        return self._descriptor_count - 1

    def _write_line(self, key: str, value: Any) -> None:
        """Append a line to the metadata file, with no buffering."""
        unwritten_data = encode_line(key, value)
        while unwritten_data:
            unwritten_data = unwritten_data[self._metadata.write(unwritten_data) :]
