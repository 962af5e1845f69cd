"""When `shoal.steps` takes a snapshot (a copy of the state) or a fingerprint (digests of it, to verify a replay).

Every rank computes the same schedule, from the mean timings of all ranks.
"""

import math

TARGET_OVERHEAD_RATIO = 0.02
"""The target ratio of snapshot and fingerprint time to step time. It omits the CPU cache misses that copies cause."""
FIRST_INTERVAL_STEPS = 4  # The first step includes initialization, so its time is not representative.
MAX_INTERVAL_GROWTH = 8  # the largest ratio of a snapshot interval to the previous interval
FINGERPRINT_OFFSET_GROWTH = 4  # Fingerprints follow a snapshot by 1, 4, 16, ... steps, to verify long replays too.


class SnapshotSchedule:
    """The schedule of a loop with a snapshot at `first_step`. `failure_step` is --inject-failure's step, or None."""

    def __init__(self, first_step: int, failure_step: int | None) -> None:
        self._failure_step = failure_step
        self._snapshot_step = first_step
        self._next_snapshot_step = first_step + FIRST_INTERVAL_STEPS
        self._fingerprint_offset_steps = 1
        if failure_step is not None:
            # Halfway to the failure, so that the recovery restores modified state and replays many steps. The step is
            # odd, because a snapshot at a gradient accumulation boundary would not reveal uncaptured gradients.
            self._next_snapshot_step = (failure_step // 2 | 1) if failure_step > 1 else failure_step + 1

    def is_snapshot_due(self, step: int) -> bool:
        """Return whether to take a snapshot before `step`."""
        return step >= self._next_snapshot_step

    def is_fingerprint_due(self, step: int) -> bool:
        """Return whether to take a fingerprint before `step`. Call this once for each step, in order."""
        if step == self._snapshot_step + self._fingerprint_offset_steps:
            self._fingerprint_offset_steps *= FINGERPRINT_OFFSET_GROWTH
            return True
        return step == self._failure_step and step != self._snapshot_step

    def record_snapshot(self, step: int, step_seconds: float, overhead_seconds: float) -> None:
        """Record a snapshot before `step`. `step_seconds` and `overhead_seconds` are totals since the last snapshot."""
        interval_steps = compute_interval_steps(step - self._snapshot_step, step_seconds, overhead_seconds)
        self._snapshot_step, self._fingerprint_offset_steps = step, 1
        self._next_snapshot_step = step + interval_steps if self._failure_step is None else self._failure_step + 1


def compute_interval_steps(step_count: int, step_seconds: float, overhead_seconds: float) -> int:
    """Return the steps until the next snapshot, if `step_count` steps took `step_seconds` plus `overhead_seconds`."""
    min_step_count = math.ceil(overhead_seconds / TARGET_OVERHEAD_RATIO * step_count / max(step_seconds, 1e-9))
    return max(1, min(min_step_count, MAX_INTERVAL_GROWTH * step_count))
