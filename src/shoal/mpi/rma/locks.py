"""Waiting for a window's locks. If a holder exits or stalls, the wait raises an error that names it.

A target is direct if this process can access its memory. A lock's `mode` is SHARED or EXCLUSIVE for an epoch, and
ATOMIC for one accumulation. A waiter's `priority` is first RESERVING, which reserves the lock's next acquisition, and
after a delay OVERTAKING, which ignores other ranks' reservations.
"""

import ctypes
import time
from collections.abc import Callable
from functools import partial

from shoal.core.polling import Backoff
from shoal.mpi.native.window_layout import ATOMIC, EXCLUSIVE, OVERTAKING, RESERVING, LockWords
from shoal.mpi.rma.state import Window
from shoal.runtime.job import wait_for_ranks

OVERTAKING_DELAY_SECONDS = 0.01  # a wait reports an exited rank after 50 ms, so ignore its reservation sooner
MAX_RETRY_INTERVAL_SECONDS = 0.001


def try_lock(window: Window, target_rank: int, origin_rank: int, mode: int, priority: int) -> list[int]:
    """Try to lock a direct target for `origin_rank`. Return the window ranks that block it, or [] on success."""
    if window.try_acquire_lock(target_rank, origin_rank, mode, priority):
        return []
    target = window.targets[target_rank]
    lock = LockWords.from_address(target.atomic_lock if mode == ATOMIC else target.epoch_lock)
    if holder := lock.exclusive_holder:  # each field of a lock is 1 + a rank, or 0
        return [holder - 1]
    # Each rank has a word in shared memory that is nonzero while it holds this target's lock in SHARED mode.
    flag_addresses = [target.pair_words + rank * window.pair_stride_bytes for rank in range(window.size)]
    shared_holders = [rank for rank, address in enumerate(flag_addresses) if ctypes.c_int64.from_address(address).value]
    if shared_holders and mode == EXCLUSIVE:
        return shared_holders
    if reservation := lock.reserved_for:
        return [reservation - 1]
    return [origin_rank]  # the lock has just been released, so the origin waits only for its own retry


def acquire_lock(window: Window, target_rank: int, origin_rank: int, mode: int) -> None:
    """Lock a direct target for `origin_rank`, waiting up to the timeout of the window's communicator."""
    if not window.try_acquire_lock(target_rank, origin_rank, mode, RESERVING):
        wait_for_lock(window, target_rank, mode, partial(try_lock, window, target_rank, origin_rank, mode))


def wait_for_lock(
    window: Window,
    target_rank: int,
    mode: int,
    attempt_lock: Callable[[int], list[int]],
    backoff: Backoff | None = None,
) -> None:
    """Call `attempt_lock(priority)` until it returns no blocking rank. `backoff` limits the rate of attempts."""
    start_time = next_attempt_time = time.monotonic()
    blocking_ranks: list[int] = []

    def get_blocking_ranks() -> list[int]:
        nonlocal blocking_ranks, next_attempt_time
        now = time.monotonic()
        if now >= next_attempt_time:
            priority = OVERTAKING if now - start_time > OVERTAKING_DELAY_SECONDS else RESERVING
            blocking_ranks = [window.comm.ranks[rank] for rank in attempt_lock(priority)]
            if backoff:
                next_attempt_time = time.monotonic() + backoff.advance_interval()
        return blocking_ranks

    call_name = f"an atomic access to rank {target_rank}" if mode == ATOMIC else f"Win.Lock({target_rank})"
    description = window.describe_call(call_name)
    wait_for_ranks(window.comm, description, get_blocking_ranks, max_interval_seconds=MAX_RETRY_INTERVAL_SECONDS)
