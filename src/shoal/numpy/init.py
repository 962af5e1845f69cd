"""`shoal.init`, which returns a handle on a world: the group of all the ranks of this process's job."""

import threading
import weakref
from typing import Any, NoReturn, cast

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error
from shoal.health.failures import get_active_exception
from shoal.numpy.group import Group
from shoal.runtime import timeouts
from shoal.runtime.bootstrap.join import join_job


def init(timeout: float | None = None, *, store: Any = None, rank: int | None = None, size: int | None = None) -> Group:
    """Return the group of all the job's ranks. Every rank must call it. With no launcher, that is a group of one.

    `timeout` is how many seconds a call waits for a rank that makes no progress. It defaults to SHOAL_TIMEOUT, or else
    1800. `rank` and `size` default to the launcher's values. Pass them to renumber the survivors of a failure, or with
    a `torch.distributed.Store` that the ranks share, to join processes that no launcher started.

    If a world (a group from `init`) is open and has not failed, a call without `store`, `rank` and `size` returns
    another handle on that world, and needs no other rank. Closing the last handle closes the world.

    Raise `TypeError` or `ValueError` for an invalid argument, and `RuntimeError` if the ranks cannot join the job.
    """
    global _default_world
    timeout_seconds = timeouts.resolve_timeout(timeout)
    if store is not None or rank is not None or size is not None:
        return _WorldHandle(_World(join_job(timeout_seconds, store, rank, size)))
    with _lock:
        world = next((world for world in list(_worlds) if world.is_healthy()), None)
        if not world:
            world = _default_world = _World(join_job(timeout_seconds))
        return _WorldHandle(world)


class _World:
    """The state that the handles on one world share. A garbage-collected handle no longer counts as open."""

    def __init__(self, comm: Communicator) -> None:
        self.group = Group(comm)
        self.comm = comm
        self.handles: weakref.WeakSet[_WorldHandle] = weakref.WeakSet()
        _worlds[self] = None

    def is_healthy(self) -> bool:
        return not self.comm.is_closed and not self.comm.get_failure()


class _WorldHandle(Group):
    __slots__ = ("_world",)

    def __init__(self, world: _World) -> None:
        self._attach_communicator(world.comm, world.group._split_indices)
        self._world = world
        world.handles.add(self)

    def _close(self, abort: bool) -> None:
        world = self._world
        if self not in world.handles:
            return
        if len(world.handles) == 1 or world.comm.is_closed:
            world.group._close(abort)
            return
        world.handles.discard(self)
        for group in self, self._async_proxy:
            group._is_native_enabled = False  # so that compiled methods fall back to Python, which uses `_comm`
            group._comm = cast(Communicator, _ClosedCommunicator(world.comm))
        if not abort and not get_active_exception():
            world.comm.flush()


_WorldHandle.__name__ = "Group"  # as users see it in an AttributeError


class _ClosedCommunicator:
    """Replaces the communicator of a handle that has been closed while other handles on its world are open."""

    def __init__(self, comm: Communicator) -> None:
        self.name, self.timeout, self.ranks = comm.name, comm.timeout, comm.ranks

    def __getattr__(self, _: str) -> NoReturn:
        raise Error(f'this handle on group "{self.name}" is closed, so it cannot be called: call shoal.init() again')


_worlds: weakref.WeakKeyDictionary[_World, None] = weakref.WeakKeyDictionary()
"""An ordered set of the worlds, oldest first."""
_default_world: _World | None = None
"""Keeps the world alive without handles. Otherwise GC timing would decide whether the next `init` is collective."""
_lock = threading.RLock()
