"""A private-memory substitute for `JobFile`, a host's shared memory file, for a rank with no peers on its host."""

import json
import mmap
from collections.abc import Iterable
from typing import Any

import numpy as np

from shoal.transport.shm.job_file import JobFile, JsonRecord


def allocate_pages(size_bytes: int) -> np.ndarray:
    """Return page-aligned zeros, which take no memory until they are written."""
    return np.frombuffer(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY), np.uint8)


class PrivateFile(JobFile):
    """Each mapped range is a separate allocation, keyed by its file offset, and lives until `close`."""

    is_shared = False

    def __init__(self) -> None:
        self.descriptor = -1
        self._ranges: dict[int, np.ndarray] = {}
        self._records: dict[int, str] = {}

    def close(self) -> None:
        self._ranges.clear()

    def commit_range(self, offset: int, size_bytes: int) -> None:
        pass

    def discard_range(self, offset: int, size_bytes: int, records: Iterable[JsonRecord]) -> None:
        for record in records:
            self._records.pop(record.offset, None)

    def map_range(self, offset: int, size_bytes: int, writable: bool = True) -> np.ndarray:
        if offset not in self._ranges:
            self._ranges[offset] = allocate_pages(size_bytes)
        return self._ranges[offset]

    def read_word(self, range_offset: int, field_offset: int = 0) -> int:
        return int(np.frombuffer(self._ranges[range_offset].data, np.int64, 1, field_offset)[0])

    def write_record(self, record: JsonRecord, value: Any) -> bool:
        text = json.dumps(value)
        if is_within_capacity := len(text) <= record.capacity_bytes:
            self._records[record.offset] = text
        return is_within_capacity

    def read_record(self, record: JsonRecord) -> Any:
        return json.loads(self._records.get(record.offset, "null"))
