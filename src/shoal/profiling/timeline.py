"""Comparing the ranks' timestamps of each call, to find the rank that arrived last and how long the others waited."""

from collections.abc import Mapping, Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from shoal.profiling.rank_profile import MESSAGE_INDEX, RankProfile, TimedCall


class CallInterval(NamedTuple):
    """One rank's call on the first rank's clock. The rank waited until `transfer_start_ns`, then transferred data."""

    call: TimedCall
    start_ns: int
    transfer_start_ns: int
    end_ns: int
    awaited_rank: int  # a message's peer, or the last rank to arrive at a collective, which may be this rank


def compute_intervals(
    profiles: Sequence[RankProfile], arrays_by_rank: Mapping[int, np.ndarray]
) -> dict[int, list[CallInterval]]:
    """Return the interval of each call in `arrays_by_rank`, whose arrays have CALL_DTYPE."""
    calls_by_rank = {rank: list(map(TimedCall._make, array.tolist())) for rank, array in arrays_by_rank.items()}
    offsets_ns = _estimate_clock_offsets(profiles, calls_by_rank)
    last_arrivals: dict[tuple[int, int], tuple[int, int]] = {}  # (time, rank) by (group ID, collective index)
    for rank, calls in calls_by_rank.items():
        for call in calls:
            key = call.context, call.call_index
            arrival = call.start_ns + offsets_ns[rank], rank
            last_arrivals[key] = max(last_arrivals.get(key, arrival), arrival)

    intervals: dict[int, list[CallInterval]] = {rank: [] for rank in calls_by_rank}
    for rank, calls in calls_by_rank.items():
        for call in calls:
            ready_ns, end_ns = call.ready_ns + offsets_ns[rank], call.end_ns + offsets_ns[rank]
            # A message is ready once it is matched, and a collective once its group's earlier calls have completed.
            if call.call_index == MESSAGE_INDEX:
                interval = CallInterval(call, call.start_ns + offsets_ns[rank], ready_ns, end_ns, call.peer)
            else:
                arrival_ns, last_rank = last_arrivals[call.context, call.call_index]
                interval = CallInterval(call, ready_ns, min(max(ready_ns, arrival_ns), end_ns), end_ns, last_rank)
            intervals[rank].append(interval)
    return intervals


def _estimate_clock_offsets(
    profiles: Sequence[RankProfile], calls_by_rank: Mapping[int, list[TimedCall]]
) -> dict[int, int]:
    """Return the nanoseconds to add to each rank's times to convert them to the first rank's clock.

    Ranks end a collective at about the same time, which estimates the offset. None ends it before all have started it,
    which bounds the offset. Clocks that have no collective in common are aligned by their wall-clock times.
    """
    first_profile = profiles[0]
    reference_calls = _index_collectives(calls_by_rank[first_profile.rank])
    offsets_ns = {first_profile.clock_id: 0}
    for profile in profiles:
        if profile.clock_id not in offsets_ns:
            calls = _index_collectives(calls_by_rank[profile.rank])
            if pairs := [(reference_calls[key], calls[key]) for key in reference_calls.keys() & calls.keys()]:
                lower_bound = max(reference.start_ns - call.end_ns for reference, call in pairs)
                upper_bound = min(reference.end_ns - call.start_ns for reference, call in pairs)
                estimate = median_low(reference.end_ns - call.end_ns for reference, call in pairs)
                offsets_ns[profile.clock_id] = median_low([lower_bound, estimate, upper_bound])  # clamps `estimate`
    epoch_ns = first_profile.epoch_ns
    return {profile.rank: offsets_ns.get(profile.clock_id, profile.epoch_ns - epoch_ns) for profile in profiles}


def _index_collectives(calls: list[TimedCall]) -> dict[tuple[int, int], TimedCall]:
    return {(call.context, call.call_index): call for call in calls if call.call_index != MESSAGE_INDEX}
