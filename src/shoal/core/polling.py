"""Polling with exponential backoff, for conditions that have no notification.

After initialization, wait for other ranks with `runtime.job.Job.wait_until` instead, which detects their failures.
"""

import math
import time
from collections.abc import Callable

DEFAULT_MAX_INTERVAL_SECONDS = 0.02
SUSPENSION_THRESHOLD_SECONDS = 1.0
MIN_COUNTED_GAP_SECONDS = 0.25  # of a suspension, so that a timeout still expires if slow and fast polls alternate


class Stopwatch:
    """Measures the duration of a polling loop, excluding the time for which this process is suspended, as by Ctrl-Z.

    A suspension is one gap of over `SUSPENSION_THRESHOLD_SECONDS` between two polls. Consecutive long gaps mean that
    each poll is slow, as for an unreachable host, and must count. So only the excess over the previous gap is excluded.
    """

    def __init__(self) -> None:
        self._start_time = self.poll_time = time.monotonic()
        self._previous_gap_seconds = self._suspended_seconds = 0.0

    def record_poll(self) -> float:
        """Set `poll_time` to the current time, and return the seconds of suspension since the previous poll."""
        previous_time, self.poll_time = self.poll_time, time.monotonic()
        gap_seconds = self.poll_time - previous_time
        counted_seconds = max(MIN_COUNTED_GAP_SECONDS, self._previous_gap_seconds)
        is_suspension = gap_seconds > max(SUSPENSION_THRESHOLD_SECONDS, counted_seconds)
        suspended_seconds = gap_seconds - counted_seconds if is_suspension else 0.0
        self._previous_gap_seconds = gap_seconds
        self._suspended_seconds += suspended_seconds
        return suspended_seconds

    def read_seconds(self) -> float:
        """Record a poll, and return the time since construction. Call this method or `record_poll` at every poll."""
        self.record_poll()
        return self.poll_time - self._start_time - self._suspended_seconds


class Backoff:
    """Sleep intervals that start at 1/64 of `max_interval_seconds`, and grow by `growth_factor` up to that maximum."""

    def __init__(self, max_interval_seconds: float = DEFAULT_MAX_INTERVAL_SECONDS, growth_factor: float = 2) -> None:
        self._max_interval_seconds, self._growth_factor = max_interval_seconds, growth_factor
        self.reset()

    def reset(self) -> None:
        self._interval_seconds = self._max_interval_seconds / 64

    def advance_interval(self) -> float:
        """Return the current interval in seconds, and increase the next one."""
        interval_seconds = self._interval_seconds
        self._interval_seconds = min(self._growth_factor * interval_seconds, self._max_interval_seconds)
        return interval_seconds

    def sleep(self) -> None:
        time.sleep(self.advance_interval())


def poll_until[T](
    get_result: Callable[[], T],
    *,
    timeout_seconds: float = math.inf,
    max_interval_seconds: float = DEFAULT_MAX_INTERVAL_SECONDS,
    make_progress: Callable[[], object] | None = None,
) -> T:
    """Return the first true value of `get_result()`, or its last false value after `timeout_seconds` on a `Stopwatch`.

    `make_progress()` runs after each false value. If it returns true, the next poll follows without a sleep.
    """
    stopwatch = Stopwatch()
    backoff = Backoff(max_interval_seconds)
    while not (result := get_result()) and stopwatch.read_seconds() < timeout_seconds:
        if make_progress and make_progress():
            backoff.reset()
        else:
            backoff.sleep()
    return result
