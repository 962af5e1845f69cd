"""The allocator of shared arrays, which peers read without a copy from the job file (the host's shared memfd)."""

import ctypes
import threading
import weakref
from collections import deque
from functools import partial
from typing import Any

import numpy as np

from shoal.core.memory_views import ExternalMemory, get_address
from shoal.core.os_errors import is_system_error
from shoal.kernels import layout, native
from shoal.transport.shm.extents import Extent, FreeExtents
from shoal.transport.shm.job_file import discard_pages, round_up_to_pages
from shoal.transport.shm.job_header import JobHeader
from shoal.transport.system.forks import ForkTracker

MIN_ARENA_BYTES = 64 << 20


class Heap:
    """Allocates arrays from arenas: mapped ranges of the job file, whose pages take memory only while allocated.

    `process` is this rank's `layout.ProcessStruct`, from which the compiled collectives (the kernels) read the arenas
    and the `window`: a read-only mapping of the entire job file, through which they read the peers' arrays.
    """

    def __init__(self, header: JobHeader, process: Any) -> None:
        self._header, self._process = header, process
        self._arena_table = (layout.Arena * layout.MAX_ARENAS)()
        process.arenas = ctypes.addressof(self._arena_table)
        self._arenas: list[np.ndarray] = []
        self._windows: list[np.ndarray] = []
        self._free_extents = FreeExtents()
        self._released_extents: deque[Extent] = deque()  # finalizers append here, even during an allocation
        self._fork_tracker = ForkTracker()  # defers a free while a forked child, which shares the pages, is alive
        # A destructor or a signal handler may call shoal on a thread that holds either lock.
        self._allocation_lock, self._window_lock = threading.RLock(), threading.RLock()
        self._is_allocating = False

    def allocate_array(self, size_bytes: int) -> np.ndarray:
        """Return a shared array of `size_bytes`, which is freed with its last view. Raise MemoryError on failure.

        A call that interrupts another on the same thread returns a private array, as the allocator is not reentrant.
        """
        extent_bytes = round_up_to_pages(size_bytes)
        try:
            self._fork_tracker.run_deferred_frees()
            with self._allocation_lock:
                if self._is_allocating:
                    return np.empty(size_bytes, np.uint8)
                try:
                    self._is_allocating = True
                    while self._released_extents:
                        self._free_extents.add_extent(self._released_extents.popleft())
                    extent = self._free_extents.allocate_extent(extent_bytes) or self._add_arena(extent_bytes)
                finally:
                    self._is_allocating = False
            pages = self._arenas[extent.arena_index][extent.start : extent.end]
            memory = ExternalMemory(get_address(pages), size_bytes, owner=pages)
            free_memory = partial(_free_extent, pages, extent, self._released_extents)
            weakref.finalize(memory, self._fork_tracker.track_allocation(free_memory)).atexit = False
            file_offset = self._arena_table[extent.arena_index].offset + extent.start
            self._header.file.commit_within_memory_limits(file_offset, extent_bytes)
        except OSError as error:
            if not is_system_error(error):
                raise
            raise MemoryError(f"cannot allocate a shared array of {size_bytes} bytes: {error}") from error
        return np.asarray(memory)

    def grow_window(self) -> None:
        """Map every range that peers have allocated. Earlier windows stay mapped, as another thread may be reading."""
        with self._window_lock:
            if (file_bytes := self._header.get_allocated_bytes()) > self._process.window_bytes:
                window = self._header.file.map_range(0, 2 * file_bytes, writable=False)
                self._windows.append(window)
                window_address = get_address(window)
                if window.nbytes <= self._process.window_bytes:  # a nested call has published a window meanwhile
                    return
                self._process.window = window_address
                # Orders the two stores for the kernel `find_mapped_address`, which loads both without the GIL.
                native.get_function("full_fence")()
                self._process.window_bytes = window.nbytes

    def close(self) -> None:
        """Release the mappings. An array that is still in use keeps its arena mapped."""
        self._process.arena_count = self._process.window_bytes = 0
        self._arenas, self._windows = [], []

    def _add_arena(self, extent_bytes: int) -> Extent:
        """Map a new arena, and return its first `extent_bytes`."""
        # Check before allocating an offset, or every rank would grow its window over an unused arena.
        self._header.file.check_capacity(extent_bytes)
        arena_bytes = max(extent_bytes, MIN_ARENA_BYTES, sum(arena.nbytes for arena in self._arenas))
        offset, index = self._header.allocate_offset(arena_bytes), len(self._arenas)
        self._arenas.append(self._header.file.map_range(offset, arena_bytes))
        self._arena_table[index] = layout.Arena(get_address(self._arenas[index]), arena_bytes, offset)
        self._process.arena_count = index + 1
        if extent_bytes < arena_bytes:
            self._free_extents.add_extent(Extent(index, extent_bytes, arena_bytes))
        return Extent(index, 0, extent_bytes)


def _free_extent(pages: np.ndarray, extent: Extent, released_extents: deque[Extent]) -> None:
    discard_pages(pages)
    released_extents.append(extent)
