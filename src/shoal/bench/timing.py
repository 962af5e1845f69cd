"""The timing loop, which is the same for every benchmarked library."""

from collections.abc import Callable
from statistics import median
from timeit import Timer
from typing import NamedTuple, Protocol

MIN_BATCH_COUNT, MAX_BATCH_COUNT = 3, 25
MIN_BATCH_FRACTION = 0.05  # A batch of runs takes at least this fraction of `budget_seconds`.


class Timing(NamedTuple):
    seconds: float  # Per call, on the slowest rank.
    mismatch_count: int  # Elements that differ from the expected output.


class TimedGroup(Protocol):
    def barrier(self) -> None: ...
    def reduce_max(self, seconds: float) -> float: ...


def time_statement(
    group: TimedGroup, timer: Timer, budget_seconds: float, rewrite_input: Callable[[], None] | None = None
) -> float:
    """Return the median seconds per run of `timer`'s statement, from about `budget_seconds` of runs.

    With `rewrite_input`, each run is timed separately after a call of that function. Every decision here depends only
    on the slowest rank's time, so that all ranks make the same calls.
    """

    def time_batch(run_count: int) -> float:
        if rewrite_input:
            rewrite_input()
        group.barrier()
        return group.reduce_max(timer.timeit(run_count))

    time_batch(1)  # A warm-up, for JIT compilation and page faults.
    run_count = 1
    while not rewrite_input and time_batch(run_count) < budget_seconds * MIN_BATCH_FRACTION:
        run_count *= 3
    batch_seconds = [time_batch(run_count) for _ in range(MIN_BATCH_COUNT)]
    while sum(batch_seconds) < budget_seconds and len(batch_seconds) < MAX_BATCH_COUNT:
        batch_seconds.append(time_batch(run_count))
    return median(batch_seconds) / run_count
