"""Pairing of one rank's entries in two recorded runs. An entry is one call, and its counterpart is the paired entry.

Calls of different groups, and the completions of receives, may interleave differently in equal runs. Entries are
therefore paired by their position in a stream: a group's collectives, its sends, or its receives in posting order.
A descriptor holds the fields that the entries from one call site share, such as the dtype.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from enum import IntEnum

import numpy as np

from shoal.recording.reader import RankRecord
from shoal.recording.record_format import CallDescriptor, GroupDescriptor

NO_COUNTERPART = -1
_POSITION_BITS = 40  # A key has the entry's position in its stream in the low bits, and the stream's ID above them.


class Stream(IntEnum):
    COLLECTIVES = 0
    SENDS = 1
    RECEIVES = 2


class Difference(IntEnum):
    """How an entry differs from its counterpart in the other run."""

    NONE = 0
    INPUT = 1  # the data or its length
    MATCH = 2  # the sender or tag that a receive matched
    CALL = 3  # the kind of call, or an argument other than the data
    MISSING = 4  # the entry has no counterpart


def get_stream(descriptor: CallDescriptor) -> Stream:
    if descriptor.kind.endswith("send"):
        return Stream.SENDS
    return Stream.RECEIVES if descriptor.kind.endswith(("recv", "probe")) else Stream.COLLECTIVES


class AlignedRecord:
    """A rank's entries in one run. Each array attribute has one element per entry.

    `keys` are equal for the same collective on all ranks, and for the entries that are paired between the runs.
    `pair_entries` sets `counterparts` and `differences`. `ids` numbers all groups and calls of both runs.
    """

    counterparts: np.ndarray
    differences: np.ndarray

    def __init__(self, record: RankRecord, ids: defaultdict[Hashable, int]) -> None:
        self.record, self.entries = record, record.entries
        self.streams = self.map_descriptors([get_stream(call) for call in record.descriptors])
        self._groups_by_key = {key: record.groups[context] for context, key in record.group_keys.items()}
        group_keys = [record.group_keys[call.context] for call in record.descriptors]
        self.group_ids = self.map_descriptors([ids[key] for key in group_keys])
        self._call_ids = self.map_descriptors(
            [ids[call.kind, call.dtype, call.op, call.root, call.detail] for call in record.descriptors]
        )
        stream_ids = self.group_ids * len(Stream) + self.streams
        posting_order = np.where(self.streams == Stream.RECEIVES, self.entries["call_index"], 0)
        self._key_order = np.lexsort((posting_order, stream_ids))
        sorted_ids = stream_ids[self._key_order]
        stream_positions = np.arange(len(sorted_ids)) - sorted_ids.searchsorted(sorted_ids)
        self.keys = np.empty(len(sorted_ids), np.int64)
        self.keys[self._key_order] = (sorted_ids << _POSITION_BITS) | stream_positions

    def map_descriptors(self, values: Sequence[int]) -> np.ndarray:
        """Return for each entry the element of `values` that belongs to its descriptor."""
        return np.array(values, np.int64)[self.entries["descriptor_index"]]

    def find_group(self, record: RankRecord, context: int) -> GroupDescriptor | None:
        """Return this run's group that corresponds to the group whose ID in `record` is `context`."""
        return self._groups_by_key.get(record.group_keys[context])

    def get_stream_position(self, index: int) -> int:
        """Return the number of entries that precede the one at `index` in its stream."""
        return int(self.keys[index]) % (1 << _POSITION_BITS)

    def has_equal_entry(self, key: int) -> bool:
        """Return whether an entry has this `key` and equals its counterpart."""
        return bool((self.differences[self.keys == key] == Difference.NONE).any())

    def pair_entries(self, other: "AlignedRecord") -> None:
        """Find the counterpart in `other` of each entry, and how the two differ."""
        self.counterparts = np.full(len(self.keys), NO_COUNTERPART)
        self.differences = np.full(len(self.keys), Difference.MISSING)
        if not len(other.keys):
            return
        counterparts = other._key_order.take(other.keys[other._key_order].searchsorted(self.keys), mode="clip")

        def has_different_fields(*names: str) -> np.ndarray:
            return np.logical_or.reduce([self.entries[name] != other.entries[name][counterparts] for name in names])

        is_receive = self.streams == Stream.RECEIVES
        is_missing = other.keys[counterparts] != self.keys
        has_different_envelope = has_different_fields("peer", "tag")
        conditions = {
            Difference.MISSING: is_missing,
            Difference.CALL: (self._call_ids != other._call_ids[counterparts]) | (~is_receive & has_different_envelope),
            Difference.MATCH: is_receive & has_different_envelope,
            Difference.INPUT: ~is_receive & has_different_fields("digest", "element_count", "counts_digest"),
        }
        self.differences = np.select(list(conditions.values()), list(conditions), Difference.NONE)
        self.counterparts = np.where(is_missing, NO_COUNTERPART, counterparts)
