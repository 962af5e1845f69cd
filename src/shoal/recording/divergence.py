"""The search for the first cause of the differences between two recorded runs. An entry is one recorded call.

A rank's first differing entry is a cause unless the rank had received differing data before it. A difference propagates
only in that way, so no vector clock is needed. Of several independent causes, the earliest is reported.
A placement is the assignment of ranks to hosts, which determines the order of a floating-point reduction.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from shoal.recording.alignment import NO_COUNTERPART, AlignedRecord, Difference, Stream
from shoal.recording.reader import RankRecord
from shoal.recording.record_format import CallDescriptor

type Run = Sequence[AlignedRecord]


class Cause(StrEnum):
    INPUT = "input"
    SEQUENCE = "sequence"  # the rank made different calls
    WILDCARD = "wildcard"  # a receive matched a different sender or tag
    PLACEMENT = "placement"
    ENDED_EARLY = "ended_early"


class Deviation(NamedTuple):
    """The first differing entry of `rank`: the one at `entry_index` in the run `run_index`, which is 0 or 1."""

    cause: Cause
    rank: int
    run_index: int
    entry_index: int
    follows_remote_difference: bool = False
    """Whether `rank` had received differing data before that entry, so that the difference may be inherited."""


class Divergence(NamedTuple):
    """The `deviations` at the first cause, which all belong to one call, and the two aligned `runs`."""

    deviations: list[Deviation]
    runs: tuple[Run, Run]


def find_divergence(first: Sequence[RankRecord], second: Sequence[RankRecord]) -> Divergence | None:
    """Return the first cause of the differences between two runs of equally many ranks, or None if they are equal."""
    ids: defaultdict[Hashable, int] = defaultdict(itertools.count().__next__)  # of groups and calls, in both runs
    runs = [AlignedRecord(record, ids) for record in first], [AlignedRecord(record, ids) for record in second]
    for first_record, second_record in zip(*runs, strict=True):
        first_record.pair_entries(second_record)
        second_record.pair_entries(first_record)
    receive_positions = [_find_first_differing_receives(run) for run in runs]
    deviations = []
    for rank in range(len(first)):
        if deviation := _find_first_deviation(runs, rank):
            follows_remote_difference = min(positions[rank] for positions in receive_positions) < deviation.entry_index
            deviations.append(deviation._replace(follows_remote_difference=follows_remote_difference))
    if not deviations:
        return None

    def get_sort_key(deviation: Deviation) -> tuple[bool, float]:
        times = runs[0][deviation.rank].entries["time_ns"]
        time_ns = times[min(deviation.entry_index, len(times) - 1)] if len(times) else -math.inf
        return deviation.follows_remote_difference, time_ns

    def identify_call(deviation: Deviation) -> tuple[object, ...]:
        record = runs[deviation.run_index][deviation.rank]
        is_collective = record.streams[deviation.entry_index] == Stream.COLLECTIVES
        message_rank = None if is_collective else deviation.rank
        return deviation.cause, deviation.follows_remote_difference, record.keys[deviation.entry_index], message_rank

    first_call = identify_call(min(deviations, key=get_sort_key))
    deviations = [deviation for deviation in deviations if identify_call(deviation) == first_call]
    # If a rank was killed inside a call, its peers end early too. Only the killed rank's record is not closed.
    killed_deviations = [
        deviation
        for deviation in deviations
        if deviation.cause is Cause.ENDED_EARLY and not runs[1 - deviation.run_index][deviation.rank].record.is_closed
    ]
    return Divergence(killed_deviations or deviations, runs)


def _find_first_deviation(runs: tuple[Run, Run], rank: int) -> Deviation | None:
    """Return the first entry of `rank` that differs, or whose result depends on a placement that differs."""
    deviations = []
    for run_index, run in enumerate(runs):
        record, other = run[rank], runs[1 - run_index][rank]
        if (index := _find_first_true(record.differences != Difference.NONE)) is not None:
            causes = {Difference.INPUT: Cause.INPUT, Difference.MATCH: Cause.WILDCARD}
            cause = causes.get(record.differences[index], Cause.SEQUENCE)
            if record.differences[index] == Difference.MISSING:
                has_later_calls = other.record.is_closed and (record.counterparts[index:] != NO_COUNTERPART).any()
                cause = Cause.SEQUENCE if has_later_calls or other.differences.any() else Cause.ENDED_EARLY
            deviations.append(Deviation(cause, rank, run_index, index))
    record, other = runs[0][rank], runs[1][rank]
    is_affected = [_depends_on_placement(call, record.record, other) for call in record.record.descriptors]
    if (index := _find_first_true(record.map_descriptors(is_affected) > 0)) is not None:
        deviations.append(Deviation(Cause.PLACEMENT, rank, 0, index))
    return min(deviations, key=lambda deviation: deviation.entry_index, default=None)


def _depends_on_placement(call: CallDescriptor, record: RankRecord, other: AlignedRecord) -> bool:
    """Return whether `call` is a floating-point reduction that the two runs' placements associate differently."""
    if call.op not in ("sum", "avg", "prod") or not any(word in call.dtype for word in ("float", "complex")):
        return False
    first, second = record.groups[call.context], other.find_group(record, call.context)
    return second is not None and _normalize_placement(first.hosts) != _normalize_placement(second.hosts)


def _normalize_placement(hosts: Sequence[Sequence[int]]) -> list[list[int]]:
    """Merge into `hosts[0]` the one-rank hosts that directly follow it, which leaves the reduction order unchanged."""
    first, *others = map(list, hosts)
    while others and len(others[0]) == 1:
        first += others.pop(0)
    return [first, *others]


def _find_first_differing_receives(run: Run) -> list[float]:
    """Return for each rank the position of the first entry through which it received something that differs.

    The position is `index + 0.5` for a collective, whose result follows its input, `index - 0.5` for a receive, and
    infinity if the rank received nothing that differs.
    """
    positions = [math.inf] * len(run)

    def find_collective_keys(*differences: Difference) -> np.ndarray:
        masks = [(record.streams == Stream.COLLECTIVES) & np.isin(record.differences, differences) for record in run]
        return np.concatenate([record.keys[mask] for record, mask in zip(run, masks, strict=True)])

    input_keys = find_collective_keys(Difference.INPUT)
    call_keys = find_collective_keys(Difference.CALL, Difference.MISSING)
    for rank, record in enumerate(run):
        calls = record.record.descriptors
        has_output = record.map_descriptors([_has_output(call, record.record, rank) for call in calls])
        is_affected = np.isin(record.keys, call_keys) | (np.isin(record.keys, input_keys) & (has_output > 0))
        if (index := _find_first_true(is_affected)) is not None:
            positions[rank] = index + 0.5
    for receiver, index in _find_receives_of_differing_sends(run):
        positions[receiver] = min(positions[receiver], index - 0.5)
    return positions


def _has_output(call: CallDescriptor, record: RankRecord, rank: int) -> bool:
    if call.kind in ("reduce", "gather") and call.root is not None:
        return record.groups[call.context].ranks[call.root] == rank
    return True


def _find_receives_of_differing_sends(run: Run) -> Iterator[tuple[int, int]]:
    """Yield the rank and the entry index of each receive that matched a differing send.

    Messages do not overtake each other, so the nth receive with one group, sender and tag matched the nth such send.
    """
    differing_sends = set()
    for sender, record in enumerate(run):
        is_send = record.streams == Stream.SENDS
        if record.differences[is_send].any():
            for index, (group_id, receiver, tag), ordinal in _enumerate_messages(record, is_send):
                if record.differences[index]:
                    differing_sends.add((group_id, sender, receiver, tag, ordinal))
    # A receiver beyond the run's ranks is a spawned process, which has no record.
    for receiver in {receiver for _, _, receiver, _, _ in differing_sends if receiver < len(run)}:
        record = run[receiver]
        is_probe = record.map_descriptors([call.kind == "probe" for call in record.record.descriptors]) > 0
        is_receive = record.streams == Stream.RECEIVES
        for index, (group_id, sender, tag), ordinal in _enumerate_messages(record, is_receive, is_probe):
            if (group_id, sender, receiver, tag, ordinal) in differing_sends:
                yield receiver, index


def _enumerate_messages(
    record: AlignedRecord, mask: np.ndarray, is_probe: np.ndarray | None = None
) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Yield the index, the (group ID, peer, tag) and the ordinal among equal triples of each entry in `mask`."""
    indices = np.flatnonzero(mask)
    indices = indices[record.keys[indices].argsort()]
    group_ranks = [record.record.groups[call.context].ranks for call in record.record.descriptors]
    columns = record.group_ids, record.entries["descriptor_index"], record.entries["peer"], record.entries["tag"]
    counts = Counter[tuple[int, ...]]()
    rows = zip(indices.tolist(), *(column[indices].tolist() for column in columns), strict=True)
    for index, group_id, descriptor_index, peer, tag in rows:
        envelope = group_id, group_ranks[descriptor_index][peer], tag
        yield index, envelope, counts[envelope]
        if is_probe is None or not is_probe[index]:  # a probe leaves its message for a receive
            counts[envelope] += 1


def _find_first_true(mask: np.ndarray) -> int | None:
    return int(mask.argmax()) if mask.any() else None
