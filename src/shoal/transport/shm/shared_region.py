"""A range of the job file (the host's shared memfd) that several ranks on a host map and write."""

import numpy as np

from shoal.core.os_errors import is_system_error
from shoal.transport.shm.job_file import discard_pages, round_up_to_pages
from shoal.transport.shm.job_header import JobHeader
from shoal.transport.shm.private_file import allocate_pages


class SharedRegion:
    """One rank creates the region, and the others map it by passing its `offset` in the file."""

    def __init__(self, header: JobHeader, size_bytes: int, offset: int | None = None) -> None:
        file, mapped_bytes = header.file, round_up_to_pages(size_bytes)
        self._owns_file_range = offset is None and file.is_shared
        try:
            if not file.is_shared:  # bypass the `PrivateFile`, which would keep the range until it closes
                self.offset, self._pages = 0, allocate_pages(mapped_bytes)
            else:
                if offset is None:
                    file.check_capacity(mapped_bytes)  # first, because allocating an offset cannot be undone
                    offset = header.allocate_offset(mapped_bytes)
                    file.commit_within_memory_limits(offset, mapped_bytes)
                self.offset, self._pages = offset, file.map_range(offset, mapped_bytes)
        except OSError as error:
            if not is_system_error(error):
                raise
            raise MemoryError(f"cannot allocate {size_bytes} bytes of shared memory: {error}") from error
        self.memory: np.ndarray = self._pages[:size_bytes]

    def free_memory(self) -> None:
        """Free the shared pages, once no rank uses the region. Private pages are freed with their last view."""
        if self._owns_file_range:
            discard_pages(self._pages)
