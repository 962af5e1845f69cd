"""An event count (Reed and Kanodia, 1979): a word on which threads of any process sleep until a condition may hold.

A waiter calls `prepare_wait`, checks its condition again, and then calls `wait_for_event`. A thread that changes the
condition calls `notify_waiters`, which writes to the word only if a waiter has prepared. So no change is missed, and
the word's cache line stays shared while there is no waiter. Nothing here needs the GIL.
"""

from shoal.kernels.layout import IS_LINUX, IS_X86, NULL, Address, Nanoseconds, WordArray
from shoal.kernels.primitives.clock import fill_timespec, read_clock, sched_yield, sleep_for
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import (
    allocate_stack_words,
    compare_and_swap,
    fetch_or,
    full_fence,
    load_acquire,
    pause,
    unlikely,
)

SYS_FUTEX = 202 if IS_X86 else 98
FUTEX_WAIT, FUTEX_WAKE, ALL_WAITERS = 0, 1, 2**31 - 1
PREPARED, ASLEEP, COUNT_UNIT = 1, 2, 4  # the word has two flags for waiters, and above them the count of events
STORE_VISIBILITY_NS = Nanoseconds(2_000)  # several times as long as a store takes to reach another core
POLL_INTERVAL_NS = Nanoseconds(200_000)  # on a system that has no futex
SPIN_ITERATIONS = 32  # about a microsecond


@external
def syscall(number: int, futex_address: Address, operation: int, value: int, timeout: WordArray[int]) -> int: ...


@kernel
def prepare_wait(event_address: Address) -> int:
    """Register a waiter, and return the `last_event_count` to pass to `wait_for_event`."""
    # This is a full fence: either the waiter then sees the change, or the notifier sees the flag.
    return fetch_or(event_address, PREPARED) // COUNT_UNIT


@kernel
def notify_without_fence(event_address: Address) -> None:
    """Wake the waiters, without the fence that would stall until this thread's stores have reached other cores.

    A waiter that prepares at the same moment may see neither the change nor a wake-up. So it must keep checking its
    condition for STORE_VISIBILITY_NS after `prepare_wait`, and must sleep with a deadline.
    """
    word = load_acquire(event_address)
    while unlikely(word & PREPARED):
        previous_word = compare_and_swap(event_address, word, (word // COUNT_UNIT + 1) * COUNT_UNIT)
        if previous_word == word:
            if IS_LINUX and word & ASLEEP:
                syscall(SYS_FUTEX, event_address, FUTEX_WAKE, ALL_WAITERS, NULL)
            return
        word = previous_word


@kernel
def notify_waiters(event_address: Address) -> None:
    full_fence()
    notify_without_fence(event_address)


@kernel
def spin_until(address: Address, minimum: int) -> bool:
    """Return whether the word at `address` reaches `minimum` within SPIN_ITERATIONS, without reading the clock."""
    for _ in range(SPIN_ITERATIONS):
        if load_acquire(address) >= minimum:
            return True
        pause()
    return False


@kernel
def wait_for_event(
    event_address: Address, last_event_count: int, yield_end_ns: Nanoseconds, deadline_ns: Nanoseconds
) -> bool:
    """Wait for the count at `event_address` to differ from `last_event_count`, and return True.

    Yield the CPU until the time `yield_end_ns`, and then sleep. Return False at `deadline_ns` or after a signal.
    """
    while True:
        word = load_acquire(event_address)
        if word // COUNT_UNIT != last_event_count:
            return True
        now_ns = read_clock()
        if now_ns >= deadline_ns:
            return False
        if now_ns < yield_end_ns:
            sched_yield()
        elif not IS_LINUX:
            sleep_for(min(POLL_INTERVAL_NS, deadline_ns - now_ns))
        elif compare_and_swap(event_address, word, word | ASLEEP) == word:
            timeout = allocate_stack_words()
            fill_timespec(timeout, deadline_ns - now_ns)
            syscall(SYS_FUTEX, event_address, FUTEX_WAIT, (word | ASLEEP) & 0xFFFFFFFF, timeout)
            return load_acquire(event_address) // COUNT_UNIT != last_event_count
