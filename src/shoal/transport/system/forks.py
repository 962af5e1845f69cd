"""Deferring the freeing of shared memory while a forked child may still be using it.

Each fork gets a pipe whose write end only the child keeps. The parent reads end-of-file once that child and all its
descendants have exited or called exec.
"""

import os
import select
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial

type FreeFunction = Callable[[], None]


class _ForkedChild:
    """A child process, and the frees that wait for its exit. If `os.pipe` fails, it is assumed never to exit."""

    def __init__(self) -> None:
        self.read_descriptor = self.write_descriptor = -1
        self.deferred_frees: list[tuple[int, FreeFunction]] = []  # (first_fork_index, free_memory)
        with suppress(OSError):
            self.read_descriptor, self.write_descriptor = os.pipe()
            weakref.finalize(self, os.close, self.read_descriptor).atexit = False

    def has_exited(self) -> bool:
        if self.read_descriptor < 0:
            return False
        poller = select.poll()
        poller.register(self.read_descriptor)
        return bool(poller.poll(0))


class ForkTracker:
    """Tracks the children that this process forks while it has tracked allocations."""

    def __init__(self) -> None:
        self._owner_pid = os.getpid()
        self._fork_count = self._allocation_count = 0
        self._children: dict[int, _ForkedChild] = {}  # by fork index, which counts from 0
        self._write_descriptors: dict[int, int] = {}  # of the forks in progress, by the ID of the forking thread
        _trackers.add(self)

    def track_allocation(self, free_memory: FreeFunction) -> FreeFunction:
        """Return a finalizer that calls `free_memory`, but only once the children forked from now on have exited."""
        self._allocation_count += 1
        return partial(self._finalize_allocation, self._fork_count, free_memory)

    def run_deferred_frees(self) -> None:
        for fork_index, child in list(self._children.items()):
            if child.has_exited() and self._children.pop(fork_index, None) is not None:
                for first_fork_index, free_memory in child.deferred_frees:
                    self._free_or_defer(first_fork_index, free_memory)

    def prepare_fork(self) -> None:
        if self._allocation_count and os.getpid() == self._owner_pid:
            self.run_deferred_frees()
            child = _ForkedChild()
            self._write_descriptors[threading.get_ident()] = child.write_descriptor
            self._children[self._fork_count] = child
            self._fork_count += 1

    def finish_fork(self) -> None:
        """Close the parent's write end of the new pipe. A child that forks again must keep its inherited write end."""
        descriptor = self._write_descriptors.pop(threading.get_ident(), -1)
        if descriptor >= 0 and os.getpid() == self._owner_pid:
            os.close(descriptor)

    def _finalize_allocation(self, first_fork_index: int, free_memory: FreeFunction) -> None:
        if os.getpid() == self._owner_pid:  # a child must not free its parent's pages
            self._allocation_count -= 1
            self.run_deferred_frees()
            self._free_or_defer(first_fork_index, free_memory)

    def _free_or_defer(self, first_fork_index: int, free_memory: FreeFunction) -> None:
        for fork_index, child in list(self._children.items()):
            if fork_index >= first_fork_index:
                child.deferred_frees.append((first_fork_index, free_memory))
                return
        free_memory()


_trackers: weakref.WeakSet[ForkTracker] = weakref.WeakSet()


def _call_on_trackers(method: Callable[[ForkTracker], None]) -> None:
    for tracker in list(_trackers):
        method(tracker)


os.register_at_fork(
    before=partial(_call_on_trackers, ForkTracker.prepare_fork),
    after_in_parent=partial(_call_on_trackers, ForkTracker.finish_fork),
)
