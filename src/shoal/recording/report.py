"""The text and JSON output of `shoal diff`, which compares two recorded runs.

An entry is one recorded call, and its counterpart is the corresponding entry of the other run. A deviation is a rank's
first differing entry. A divergence is the causally earliest deviation, plus others with the same call and cause.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shoal.core.errors import format_ranks
from shoal.kernels.layout.recording import MAX_BLOCK_COUNT, MIN_BLOCK_BYTES
from shoal.recording.alignment import NO_COUNTERPART, AlignedRecord, Difference, Stream
from shoal.recording.divergence import Cause, Divergence, find_divergence
from shoal.recording.float_formats import FLOAT_FORMATS
from shoal.recording.reader import read_record
from shoal.recording.record_format import CallDescriptor

MAX_RANGE_COUNT = 3  # the number of differing element ranges that the text lists
_SUMMARY_FIELDS = ["minimum_bits", "maximum_bits", "non_finite_count"]


@dataclass
class ComparisonReport:
    """The result of `shoal diff`. Its fields are the keys of the JSON, which docs/comparing.md lists."""

    equal: bool
    message: str
    cause: str | None = None
    ranks: list[int] = field(default_factory=list)
    group: str | None = None
    call: int | None = None
    kind: str | None = None
    file: str | None = None
    line: int | None = None


def compare_records(first_directory: Path, second_directory: Path) -> ComparisonReport:
    """Compare the records in two directories. Raise RecordError if either cannot be read."""
    first, second = read_record(first_directory), read_record(second_directory)
    if len(first) != len(second):
        counts = f"{len(first)} in {first_directory}, and {len(second)} in {second_directory}"
        return ComparisonReport(False, f"The runs have different numbers of ranks: {counts}.", "rank_count")
    if not (divergence := find_divergence(first, second)):
        call_count = sum(len(record.entries) for record in first)
        counts = f"{_format_count(call_count, 'call')} on {_format_count(len(first), 'rank')}"
        return ComparisonReport(True, f"The runs are equal, in {counts}.")
    deviation = divergence.deviations[0]
    record = divergence.runs[deviation.run_index][deviation.rank]
    descriptor = record.record.get_descriptor(deviation.entry_index)
    group = record.record.groups[descriptor.context].name
    lines = [
        f'The runs first differ at {_format_position(record, deviation.entry_index)} of group "{group}": '
        f"{_format_call(record, deviation.entry_index)}",
        *_Explanation(divergence, (str(first_directory), str(second_directory))).generate_lines(),
    ]
    return ComparisonReport(
        equal=False,
        message="\n  ".join(lines),
        cause=deviation.cause,
        ranks=[deviation.rank for deviation in divergence.deviations],
        group=group,
        call=_get_call_number(record, deviation.entry_index),
        kind=descriptor.kind,
        file=descriptor.file,
        line=descriptor.line,
    )


class _Explanation:
    """The sentences that explain `divergence`. The details describe `divergence.deviations[0]`."""

    def __init__(self, divergence: Divergence, run_names: Sequence[str]) -> None:
        self._deviation = deviation = divergence.deviations[0]
        self._ranks = [deviation.rank for deviation in divergence.deviations]
        self._run = divergence.runs[deviation.run_index]
        self._record = self._run[deviation.rank]
        self._other_record = divergence.runs[1 - deviation.run_index][deviation.rank]
        self._run_name, self._other_run_name = run_names[deviation.run_index], run_names[1 - deviation.run_index]
        self._entry_index = deviation.entry_index
        self._counterpart_index = int(self._record.counterparts[deviation.entry_index])
        self._descriptor = self._record.record.get_descriptor(deviation.entry_index)

    def generate_lines(self) -> Iterator[str]:
        match self._deviation.cause:
            case Cause.INPUT:
                yield from self._explain_input()
                yield self._explain_cause_location()
            case Cause.SEQUENCE:
                yield self._explain_sequence()
                yield self._explain_cause_location()
            case Cause.WILDCARD:
                yield self._explain_wildcard()
                yield "The message that a wildcard matches depends on timing. Specify the source and the tag."
            case Cause.PLACEMENT:
                yield self._explain_placement()
                yield "A reduction runs within each host and then across hosts, so its rounding depends on placement."
            case Cause.ENDED_EARLY:
                is_closed = self._other_record.record.is_closed
                outcome = "finished (or raised an exception)" if is_closed else "was killed (or is still running)"
                yield f"The run {self._other_run_name} ended early: {format_ranks(self._ranks)} never made this call."
                end_position = _format_after_previous_call(self._other_record, len(self._other_record.entries))
                yield f"In that run, rank {self._ranks[0]} {outcome} {end_position}."

    def _explain_input(self) -> Iterator[str]:
        rank, *other_ranks = self._ranks
        sentences = [f"Rank {rank}'s input differs{self._describe_input_difference()}."]
        if other_ranks:
            sentences.append(f"The input differs on {format_ranks(other_ranks)} too.")
        key = self._record.keys[self._entry_index]  # a collective has the same key on every rank
        is_collective = self._record.streams[self._entry_index] == Stream.COLLECTIVES
        equal_ranks = [peer for peer, record in enumerate(self._run) if record.has_equal_entry(key)]
        if equal_ranks and is_collective and self._descriptor.root is None:
            *others, last = map(str, equal_ranks)
            subject = f"inputs of ranks {', '.join(others)} and {last} are" if others else f"input of rank {last} is"
            sentences.append(f"The {subject} equal.")
        yield " ".join(sentences)
        entry, counterpart = self._get_entries()
        if self._descriptor.dtype in FLOAT_FORMATS and entry[_SUMMARY_FIELDS] != counterpart[_SUMMARY_FIELDS]:
            yield f"In {self._run_name}, {_summarize_values(entry, self._descriptor)}."
            yield f"In {self._other_run_name}, {_summarize_values(counterpart, self._descriptor)}."

    def _describe_input_difference(self) -> str:
        entry, counterpart = self._get_entries()
        count, other_count = int(entry["element_count"]), int(counterpart["element_count"])
        if count == other_count == 0:
            return " in the value of its object"
        if count != other_count:
            return f" in length: {count:,} elements in {self._run_name}, and {other_count:,} in {self._other_run_name}"
        if entry["digest"] == counterpart["digest"]:
            return " in its per-rank send or receive counts"
        if count == 1:
            return ", in its only element"
        # The input was hashed in blocks of `block_length` elements.
        digests = self._record.record.read_block_digests(self._entry_index)
        is_different = digests != self._other_record.record.read_block_digests(self._counterpart_index)
        block_length = math.ceil(max(count / MAX_BLOCK_COUNT, MIN_BLOCK_BYTES / self._descriptor.itemsize))
        edges = np.flatnonzero(np.diff(is_different, prepend=False, append=False)) * block_length
        ranges = [f"{start:,} to {min(end, count) - 1:,}" for start, end in itertools.batched(edges.tolist(), 2)]
        omitted_count = len(ranges) - MAX_RANGE_COUNT
        suffix = f", and {_format_count(omitted_count, 'more range')}" if omitted_count > 0 else ""
        return f", in elements {', '.join(ranges[:MAX_RANGE_COUNT])}{suffix}"

    def _explain_sequence(self) -> str:
        other_index = self._counterpart_index
        if other_index == NO_COUNTERPART and self._other_record.differences.any():
            other_index = int((self._other_record.differences != Difference.NONE).argmax())
        action = "does not make it"
        if other_index != NO_COUNTERPART:
            action = f"calls {_format_call(self._other_record, other_index)}"
        return (
            f"The sequence of calls differs on {format_ranks(self._ranks)}. The call above is from {self._run_name}. "
            f"In {self._other_run_name}, rank {self._ranks[0]} {action}."
        )

    def _explain_wildcard(self) -> str:
        ranks = self._record.record.groups[self._descriptor.context].ranks
        first, second = (f"rank {ranks[entry['peer']]} with tag {entry['tag']}" for entry in self._get_entries())
        return (
            f"Rank {self._ranks[0]}'s wildcard receive matched another sender or tag: "
            f"{first} in {self._run_name}, and {second} in {self._other_run_name}."
        )

    def _explain_placement(self) -> str:
        records = self._record, self._other_record
        groups = [record.find_group(self._record.record, self._descriptor.context) for record in records]
        first, second = (" | ".join(" ".join(map(str, ranks)) for ranks in group.hosts) for group in groups if group)
        placements = f"{first} in {self._run_name}, {second} in {self._other_run_name}"
        return f"The placement of the ranks on hosts differs: {placements}."

    def _explain_cause_location(self) -> str:
        rank = self._ranks[0]
        if self._deviation.follows_remote_difference:
            return f"This is the earliest difference, but rank {rank} had started a call that differs on a peer."
        position = _format_after_previous_call(self._record, self._entry_index)
        return f"Everything that rank {rank} had received was equal, so the cause is in its own code {position}."

    def _get_entries(self) -> tuple[np.void, np.void]:
        """Return the deviating entry and its counterpart, which must exist."""
        return self._record.entries[self._entry_index], self._other_record.entries[self._counterpart_index]


def _summarize_values(entry: np.void, call: CallDescriptor) -> str:
    """Describe the floating-point input of `entry`. The two parts of a complex number count as two values."""
    float_format = FLOAT_FORMATS[call.dtype]
    *extremes, non_finite_count = entry[_SUMMARY_FIELDS].item()
    if non_finite_count * float_format.size_bytes == entry["element_count"] * call.itemsize:
        return "no value is finite" if non_finite_count else "the input is empty"
    digit_count = 17 if float_format.size_bytes == 8 else 9  # enough to distinguish any two values
    minimum, maximum = (f"{float_format.decode_value(bits):.{digit_count}g}" for bits in extremes)
    values = "1 value is" if non_finite_count == 1 else f"{non_finite_count:,} values are"
    return f"the minimum is {minimum} and the maximum {maximum}, and {values} not finite"


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _get_call_number(record: AlignedRecord, index: int) -> int:
    """Return a collective's `call_index`, or a message's 1-based position among its group's sends or receives."""
    if record.streams[index] == Stream.COLLECTIVES:
        return int(record.entries["call_index"][index])
    return record.get_stream_position(index) + 1


def _format_position(record: AlignedRecord, index: int) -> str:
    noun = {Stream.COLLECTIVES: "call", Stream.SENDS: "send", Stream.RECEIVES: "receive"}[record.streams[index]]
    return f"{noun} {_get_call_number(record, index)}"


def _format_call(record: AlignedRecord, index: int) -> str:
    """Format the entry at `index`, as in `all_reduce(float64[50000], sum), solver.py:8`."""
    call, entry = record.record.get_descriptor(index), record.entries[index]
    arguments = [call.op, None if call.root is None else f"root={call.root}", call.detail]
    if record.streams[index] != Stream.COLLECTIVES:
        role = "to" if record.streams[index] == Stream.SENDS else "source"
        arguments += [f"{role}={entry['peer']}", None if call.detail else f"tag={entry['tag']}"]
    if call.dtype != "object" and entry["element_count"]:
        arguments.insert(0, f"{call.dtype}[{entry['element_count']}]")
    return f"{call.kind}({', '.join(filter(None, arguments))}), {_format_call_site(record, index)}"


def _format_call_site(record: AlignedRecord, index: int) -> str:
    call = record.record.get_descriptor(index)
    return f"{Path(call.file).name}:{call.line}" if call.file else "unknown call site"


def _format_after_previous_call(record: AlignedRecord, index: int) -> str:
    if not index:
        return "before its first call"
    return f"after {_format_position(record, index - 1)}, {_format_call_site(record, index - 1)}"
