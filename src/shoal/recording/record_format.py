"""The format of a record, the directory that `--record` writes. A change needs a new VERSION, and a reader for both.

Each rank has a metadata file of checksummed JSON lines, a file with one fixed-size entry per call, and a file with the
digests of the blocks of large inputs. docs/comparing.md has the full specification.
"""

import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shoal.kernels.layout.recording import RecordEntry

VERSION = 1
ENTRY_DTYPE, DIGEST_DTYPE = np.dtype(RecordEntry), np.dtype(np.uint64)


class RecordError(Exception):
    """A record is missing, damaged or of a newer version."""


class RankPaths(NamedTuple):
    metadata: Path
    entries: Path
    block_digests: Path


class GroupDescriptor(NamedTuple):
    """A group. `context` identifies it within one run, and `hosts` lists the global ranks on each host, in order."""

    context: int
    name: str
    ranks: Sequence[int]
    hosts: Sequence[Sequence[int]]


class CallDescriptor(NamedTuple):
    """The fields shared by repeated calls from one source line."""

    context: int  # of its `GroupDescriptor`
    kind: str  # the name of the operation, such as "all_reduce"
    dtype: str
    itemsize: int
    op: str | None
    root: int | None  # a group rank
    detail: str  # any other arguments, as text
    file: str
    line: int


def get_rank_paths(directory: Path, global_rank: int) -> RankPaths:
    return RankPaths(*(directory / f"rank{global_rank}.{suffix}" for suffix in ("meta", "calls", "blocks")))


def encode_line(key: str, value: Any) -> bytes:
    """Return a line of a metadata file: the CRC-32 of a JSON object, a space and that object."""
    text = json.dumps({key: value}).encode()
    return b"%08x %s\n" % (zlib.crc32(text), text)


def decode_line(line: bytes) -> tuple[str, Any]:
    """Return the key and the value in `line`. Raise ValueError if `line` is damaged."""
    checksum, _, text = line.strip().partition(b" ")
    if checksum != b"%08x" % zlib.crc32(text):
        raise ValueError("the line does not match its CRC-32")
    [(key, value)] = json.loads(text).items()
    return key, value
