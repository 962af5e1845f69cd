"""Measuring the core distance: whether the first two cores share a cache. A hypervisor may change it at any time."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import intrinsic

from benchmarks.results import DIFFERENT_CACHE, SAME_CACHE
from shoal.transport.system.topology import get_allowed_cpus

# A step, one exchange of counters, takes about 55 ns if the cores share a cache, and about 280 ns otherwise.
SHARED_CACHE_THRESHOLD_NS = 150
STEP_COUNT, BURST_COUNT = 1000, 4
COUNTER_STRIDE = 64  # Words between the two counters, so that no prefetcher pairs their cache lines.


@intrinsic
def _load_acquire(_: Any, address: Any) -> Any:
    """Load the word at `address` atomically, so that the compiler cannot hoist the load out of a loop."""

    def emit_load(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(builder.inttoptr(args[0], args[0].type.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit_load


@njit("void(int64[::1], int64)", nogil=True)
def _exchange_counters(counters: np.ndarray, thread_index: int) -> None:
    peer_address = np.int64(counters.ctypes.data) + (1 - thread_index) * COUNTER_STRIDE * 8
    for _ in range(STEP_COUNT):
        counters[thread_index * COUNTER_STRIDE] += 1
        while _load_acquire(peer_address) < counters[thread_index * COUNTER_STRIDE]:
            pass


def measure_core_latency_ns() -> float:
    """Return the time in which two pinned threads see each other's store, from the fastest of several bursts."""
    cores, counters = get_allowed_cpus()[:2], np.zeros(2 * COUNTER_STRIDE, np.int64)
    if len(cores) < 2:
        return 0

    def time_bursts(thread_index: int) -> float:
        os.sched_setaffinity(0, {cores[thread_index]})
        timestamps = [time.perf_counter()]
        for _ in range(BURST_COUNT):
            _exchange_counters(counters, thread_index)
            timestamps.append(time.perf_counter())
        return np.diff(timestamps).min()

    with ThreadPoolExecutor(2) as executor:
        return min(executor.map(time_bursts, (0, 1))) / STEP_COUNT * 1e9


def classify_distance(before_ns: float, after_ns: float) -> str | None:
    """Return the core distance from the latencies before and after a sample, or None if the distance changed."""
    if (before_ns > SHARED_CACHE_THRESHOLD_NS) != (after_ns > SHARED_CACHE_THRESHOLD_NS):
        return None
    return DIFFERENT_CACHE if before_ns > SHARED_CACHE_THRESHOLD_NS else SAME_CACHE
