"""Ending accesses to a window, in `Win.Free` or when a rank finalizes or exits without having called `Win.Free`."""

import math
from contextlib import suppress

from shoal.comm.request import CommRequest
from shoal.core.errors import Error
from shoal.mpi import lifetime
from shoal.mpi.constants import WIN_FLAVOR_CREATE
from shoal.mpi.rma.epochs import flush_targets
from shoal.mpi.rma.state import Window

_exposed_windows: dict[Window, CommRequest | None] = {}
"""The windows that peers can access only while this process runs. Each maps to its final barrier, if started."""


def register_window(window: Window) -> None:
    if window.size > 1 and (window.has_remote_targets or window.flavor == WIN_FLAVOR_CREATE):
        _exposed_windows[window] = None


def free_window(window: Window) -> None:
    """Wait until no rank accesses `window`, and release its resources."""
    if window.comm.is_closed:  # after `Finalize`, or in a forked child
        return
    try:
        (_exposed_windows.get(window) or _start_final_barrier(window)).wait_for_value()
    finally:
        _exposed_windows.pop(window, None)
        if window.remote:
            window.remote.server.stop()
    window.free_memory()


def _start_final_barrier(window: Window) -> CommRequest:
    flush_targets(window, range(window.size))
    return window.comm.start_call(window.comm.builder.barrier("Win.Free"), None, None)


def _wait_for_origins() -> None:
    """Wait until every rank has freed each window or is exiting, because this rank may still be a passive target."""
    for window, barrier in list(_exposed_windows.items()):
        with suppress(Error):
            _exposed_windows[window] = barrier = barrier or _start_final_barrier(window)
            barrier.timeout = math.inf
    for barrier in filter(None, list(_exposed_windows.values())):
        barrier.wait()


lifetime.finalize_hooks.append(_wait_for_origins)
