"""Finding the rank that delays the others, from each rank's total waiting time.

Waits propagate: a rank that waits for a straggler then delays its own peers. So the rank that was waited for is often
not the cause. The straggler is the rank that waits least.
"""

from collections.abc import Mapping
from statistics import median

STRAGGLER_THRESHOLD = 0.04
"""A straggler's minimum delay, as a fraction of the run time. A rank with 10% more work causes 0.1 / 1.1 = 0.09."""


def compute_excess(values: Mapping[int, float], rank: int) -> float:
    """Return `values[rank]` minus the median of the other ranks' values."""
    peer_values = [value for peer, value in values.items() if peer != rank]
    return values[rank] - median(peer_values) if peer_values else 0.0


def compute_delay(waiting_times: Mapping[int, float], rank: int) -> float:
    """Return the delay that `rank` has caused: the other ranks' median waiting time minus its own, or 0."""
    return max(0.0, -compute_excess(waiting_times, rank))


def find_straggler(waiting_times: Mapping[int, float], min_delay: float) -> int | None:
    """Return the rank that has delayed the others most, or None if its delay does not exceed `min_delay`."""
    rank = min(waiting_times, key=waiting_times.__getitem__, default=None)
    return rank if rank is not None and compute_delay(waiting_times, rank) > min_delay else None
