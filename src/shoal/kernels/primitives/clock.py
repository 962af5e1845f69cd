"""Reading the monotonic clock, sleeping and yielding the CPU. Nothing here needs the GIL."""

import time

from shoal.kernels.layout import NULL, Address, Int32, Nanoseconds, WordArray
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words

SECOND_NS, MILLISECOND_NS = Nanoseconds(10**9), Nanoseconds(10**6)
CLOCK_MONOTONIC = time.CLOCK_MONOTONIC


@external
def sched_yield() -> Int32: ...
@external
def nanosleep(duration: WordArray[int], remainder: Address) -> Int32: ...
@external
def clock_gettime(clock_id: int, timespec: WordArray[int]) -> Int32: ...


@kernel
def read_clock() -> Nanoseconds:
    timespec = allocate_stack_words()
    clock_gettime(CLOCK_MONOTONIC, timespec)
    return timespec[0] * SECOND_NS + timespec[1]


@kernel
def fill_timespec(timespec: WordArray[int], duration_ns: Nanoseconds) -> None:
    timespec[0], timespec[1] = duration_ns // SECOND_NS, duration_ns % SECOND_NS


@kernel
def sleep_for(duration_ns: Nanoseconds) -> None:
    timespec = allocate_stack_words()
    fill_timespec(timespec, duration_ns)
    nanosleep(timespec, NULL)
