"""Reading and validating a record, the directory that `--record` writes. Nothing in it is executed or unpickled.

An entry describes one call. It has the digest of the input, which is hashed in blocks, and the index of a descriptor,
which holds the fields that the calls from one source line share.
"""

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shoal.kernels.layout.recording import CHECKSUM_MULTIPLIER
from shoal.recording.record_format import (
    DIGEST_DTYPE,
    ENTRY_DTYPE,
    VERSION,
    CallDescriptor,
    GroupDescriptor,
    RankPaths,
    RecordError,
    decode_line,
    get_rank_paths,
)


@dataclass
class RankRecord:
    """One rank's calls, in the order in which it recorded them. `is_closed` is false if the rank was killed."""

    paths: RankPaths
    rank_count: int = 0
    is_closed: bool = False
    groups: dict[int, GroupDescriptor] = field(default_factory=dict)
    group_keys: dict[int, Hashable] = field(default_factory=dict)
    """Maps a group's context ID to a key that is equal in every run: its name, its ranks and an occurrence count."""
    descriptors: list[CallDescriptor] = field(default_factory=list)
    entries: np.ndarray = field(default_factory=lambda: np.empty(0, ENTRY_DTYPE))

    def get_descriptor(self, entry_index: int) -> CallDescriptor:
        return self.descriptors[self.entries["descriptor_index"][entry_index]]

    def read_block_digests(self, index: int) -> np.ndarray:
        """Return the digest of each block of the entry at `index`. A single block's digest is in the entry itself."""
        counts = self.entries["stored_digest_count"]
        if not counts[index]:
            return self.entries["digest"][index : index + 1].view(DIGEST_DTYPE)
        offset = int(counts[:index].sum()) * DIGEST_DTYPE.itemsize
        return np.fromfile(self.paths.block_digests, DIGEST_DTYPE, counts[index], offset=offset)


def read_record(directory: Path) -> list[RankRecord]:
    """Return the record of each rank in `directory`. Raise RecordError unless all of them are present and intact."""
    if not get_rank_paths(directory, 0).metadata.is_file():
        problem = "has no file rank0.meta" if directory.is_dir() else "is not a directory"
        raise RecordError(f"{directory} {problem}: pass a directory that `shoal run --record` has written")
    first_record = _read_rank(directory, 0)
    return [first_record, *(_read_rank(directory, global_rank) for global_rank in range(1, first_record.rank_count))]


def _read_rank(directory: Path, global_rank: int) -> RankRecord:
    record = RankRecord(get_rank_paths(directory, global_rank))
    try:
        closed_entry_count = _read_metadata(record, global_rank)
        _assign_group_keys(record)
        _read_entries(record, closed_entry_count)
        _check_block_digests(record)
    except FileNotFoundError as error:
        raise RecordError(f"{error.filename} is missing: copy every host's files into {directory}") from None
    except OSError as error:
        raise RecordError(f"cannot read {error.filename}: {error.strerror}") from None
    return record


def _read_metadata(record: RankRecord, global_rank: int) -> int:
    """Read the metadata file into `record`. Return the entry count at which the rank closed the record, or 0."""
    path, closed_entry_count = record.paths.metadata, 0
    *lines, _unfinished_line = path.read_bytes().split(b"\n")
    for line_number, line in enumerate(lines or [b""], 1):
        try:
            key, value = decode_line(line)
            match key:
                case "shoal_record" if line_number == 1:
                    if value["version"] != VERSION:
                        raise RecordError(
                            f"{path} has format version {value['version']}, and this shoal reads version {VERSION}: "
                            "it was written by a newer shoal, so upgrade this one"
                        )
                    if value["rank"] != global_rank:
                        raise ValueError(f"expected rank {global_rank}, but found rank {value['rank']}")
                    record.rank_count = value["rank_count"]
                case "group" if record.rank_count:
                    record.groups[value["context"]] = GroupDescriptor(**value)
                case "call" if value["context"] in record.groups:
                    record.descriptors.append(CallDescriptor(**value))
                case "end" if record.rank_count:
                    record.is_closed, closed_entry_count = True, value
                case "resume" if record.is_closed:
                    record.is_closed = False
                case _:
                    raise ValueError(f"unexpected key {key!r}")
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise RecordError(f"{path} is damaged at line {line_number}: {error}") from None
    return closed_entry_count


def _assign_group_keys(record: RankRecord) -> None:
    counts = Counter[Hashable]()
    for context, group in record.groups.items():
        key = group.name, *group.ranks
        counts[key] += 1
        record.group_keys[context] = key, counts[key]


def _read_entries(record: RankRecord, closed_entry_count: int) -> None:
    """Read the entries. A killed rank's file ends with preallocated zeros, perhaps after a partly written entry."""
    path = record.paths.entries
    entries = np.fromfile(path, ENTRY_DTYPE)
    words = entries.view(np.uint64).reshape(-1, ENTRY_DTYPE.itemsize // 8)  # The last word is the checksum.
    checksums = np.ones(len(entries), np.uint64)
    for column in words.T[:-1]:
        checksums *= np.uint64(CHECKSUM_MULTIPLIER)
        checksums += column
    is_valid = (checksums == words[:, -1]) & (entries["descriptor_index"] < len(record.descriptors))
    entry_count = len(entries) if is_valid.all() else int(is_valid.argmin())
    has_valid_end = entry_count == len(entries) if record.is_closed else not words[entry_count:, -1].any()
    if entry_count < closed_entry_count or not has_valid_end or words[entry_count + 1 :].any():
        raise RecordError(f"{path} is damaged or truncated at entry {entry_count}")
    record.entries = entries[:entry_count]


def _check_block_digests(record: RankRecord) -> None:
    """Check that the block digests of each entry add up to its `digest`."""
    path = record.paths.block_digests
    counts = record.entries["stored_digest_count"].astype(np.int64)
    digests = np.fromfile(path, DIGEST_DTYPE, counts.sum())
    if len(digests) < counts.sum():
        raise RecordError(f"{path} is truncated: it has {len(digests)} of {counts.sum()} digests")
    indices = np.flatnonzero(counts)
    sums = np.add.reduceat(digests, (counts.cumsum() - counts)[indices])
    if len(damaged_indices := indices[sums != record.entries["digest"][indices].view(DIGEST_DTYPE)]):
        raise RecordError(f"{path} is damaged in the digests of entry {damaged_indices[0]}")
