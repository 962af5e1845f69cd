"""Keeping a second process, such as a worker that inherited a rank's environment, from joining as that rank."""

import os
import socket
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from shoal.runtime.bootstrap.rendezvous import bind_name


class RankLocks:
    """Named locks among this user's processes on this host. A process may acquire the same name several times."""

    def __init__(self) -> None:
        self._sockets: dict[str, socket.socket] = {}
        self._acquire_counts: Counter[str] = Counter()
        self._lock = threading.RLock()

    def try_acquire(self, name: str) -> Callable[[], None] | None:
        """Return the function that releases `name`, or None if another process holds it."""
        with self._lock:
            if name not in self._sockets:
                if not (bound_socket := bind_name(name)):
                    return None
                self._sockets[name] = bound_socket
            self._acquire_counts[name] += 1
        return partial(self._release_name, name)

    def close_after_fork(self) -> None:
        for bound_socket in self._sockets.values():
            bound_socket.close()
        self._sockets, self._acquire_counts, self._lock = {}, Counter(), threading.RLock()

    def _release_name(self, name: str) -> None:
        with self._lock:
            self._acquire_counts -= Counter([name])
            if not self._acquire_counts[name] and name in self._sockets:
                self._sockets.pop(name).close()


rank_locks = RankLocks()
os.register_at_fork(after_in_child=rank_locks.close_after_fork)
