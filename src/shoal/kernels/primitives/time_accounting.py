"""Accounting for the time in which a rank waits for its peers or transfers data. No function here needs the GIL.

Time is recorded only where the clock is read anyway, or where a call is large. A small call whose peers arrive within
about a microsecond therefore has no overhead, and is not counted.
"""

from shoal.kernels.layout import Nanoseconds, ProcessStruct
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.toolchain.declarations import kernel
from shoal.kernels.toolchain.intrinsics import unlikely


@kernel
def get_uncounted_time(process: ProcessStruct, now_ns: Nanoseconds) -> Nanoseconds:
    """Return `now_ns` minus all recorded time. The result is a clock that stops during recorded intervals."""
    return now_ns - process.time_counters.waiting - process.time_counters.moving


@kernel
def add_elapsed_time(process: ProcessStruct, elapsed_ns: Nanoseconds, is_transfer: bool) -> None:
    if is_transfer:
        process.time_counters.moving += max(0, elapsed_ns)
    else:
        process.time_counters.waiting += max(0, elapsed_ns)


@kernel
def add_time_since(process: ProcessStruct, start_ns: Nanoseconds, now_ns: Nanoseconds, is_transfer: bool) -> None:
    """Record the time since `start_ns`, a result of `get_uncounted_time`, excluding intervals already recorded."""
    add_elapsed_time(process, get_uncounted_time(process, now_ns) - start_ns, is_transfer)


@kernel
def read_clock_if_profiling(process: ProcessStruct) -> Nanoseconds:
    """Return the current time, or 0 if the process has no profiler."""
    return read_clock() if unlikely(process.request_recorder) else Nanoseconds(0)
