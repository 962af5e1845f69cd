"""The header of the job file (a host's shared memfd): counters, rank states, and a JSON record per rank and topic."""

import ctypes
import os
import socket
import time
from typing import Any, Literal, get_args

import numpy as np

from shoal.core.memory_views import get_address
from shoal.core.polling import poll_until
from shoal.kernels import layout, native
from shoal.transport.shm.events import EventCount
from shoal.transport.shm.job_file import JobFile, JsonRecord, round_up_to_pages
from shoal.transport.shm.private_file import PrivateFile
from shoal.transport.system import processes

MAX_RANKS = 1024
ABSENT, JOINED, LEAVING, CRASHING = range(4)
"""A rank's state. LEAVING is a normal exit, and CRASHING follows an error. A rank that exits as JOINED was killed."""
STACK_TIMEOUT_SECONDS = 0.4  # for a rank to publish its stack on request
MAX_ANNOUNCEMENTS = 32  # the number of new groups that a rank can announce to its peers at a time
Topic = Literal["rank_info", "waits", "failure", "stack", "groups", "votes", "profile", "finalized"]
_TOPICS: tuple[Topic, ...] = get_args(Topic)
_TOPIC_BYTES = 128 << 10  # the capacity of one JSON record

_JOB_FIELD_NAMES = [
    "size",  # the number of ranks on this host
    "allocated_bytes",  # the offset at which the file's unallocated part begins
    "all_joined",  # an event count (a futex word), notified once every rank has joined
    "joined_count",  # the number of ranks that have joined
    "created_ns",  # the monotonic time at which the file was created
    "report_writer_count",  # the first rank to increment it writes the profile report
    "trace_writer_count",  # the first rank to increment it writes the trace
]
_JOB_FIELDS = np.dtype({"names": _JOB_FIELD_NAMES, "formats": ["i8"] * len(_JOB_FIELD_NAMES), "itemsize": 128})
# The fields at offsets 128 and 256 change often, so each starts its own 128-byte pair of cache lines.
_RANK_FIELD_LAYOUT: Any = {
    "state": ("i8", 0),
    "ring_count": ("i8", 8),  # the number of message ring buffers that peers have opened to the rank
    "stack_requests": ("i8", 16),  # an event count that peers notify to request the rank's Python stack
    "call_count": ("i8", 128),  # the number of collectives that the rank has started
    "time_counters": (np.dtype(layout.TimeCounters), 136),
    "events": ("i8", 256),  # the event count on which the rank sleeps
    "announcements": (("i8", (MAX_ANNOUNCEMENTS, 2)), 384),  # (group ID, segment offset) of groups that it creates
}
_RANK_FIELDS = np.dtype(_RANK_FIELD_LAYOUT)


def _compute_mapped_bytes(size: int) -> int:
    return round_up_to_pages(_JOB_FIELDS.itemsize + size * _RANK_FIELDS.itemsize + size * size * layout.WORD_BYTES)


def create_job_file(size: int, file: JobFile | None = None) -> JobFile:
    """Initialize `file`, or a new memfd, for a job with `size` ranks on this host, and return it."""
    file = file or JobFile()
    mapped_bytes = _compute_mapped_bytes(size)
    try:
        file.commit_range(0, mapped_bytes)
        fields = file.map_range(0, mapped_bytes)[: _JOB_FIELDS.itemsize].view(_JOB_FIELDS)
        fields["allocated_bytes"] = mapped_bytes + size * len(_TOPICS) * _TOPIC_BYTES
        fields["created_ns"], fields["size"] = time.monotonic_ns(), size
    except BaseException:
        file.close()
        raise
    return file


def create_private_header() -> "JobHeader":
    """Return the header of a rank that shares memory with no other rank."""
    header = JobHeader(create_job_file(1, PrivateFile()), rank=0)
    header.publish_topic("rank_info", {"pid": os.getpid(), "host": socket.gethostname()})
    header.rank_fields["state"][0] = JOINED
    return header


class JobHeader:
    """One process's mapping of the header. Ranks are local ranks. `rank` is None in `shoal status`."""

    def __init__(self, file: JobFile, rank: int | None = None) -> None:
        self.file, self.rank = file, rank
        self.size = size = file.read_word(0)
        if not 0 < size <= MAX_RANKS:
            raise ValueError(f"the file is not an initialized job file: its rank count is {size}, not 1 to {MAX_RANKS}")
        memory = file.map_range(0, _compute_mapped_bytes(size))
        rings_offset = _JOB_FIELDS.itemsize + size * _RANK_FIELDS.itemsize
        self.job_fields = memory[: _JOB_FIELDS.itemsize].view(_JOB_FIELDS)
        self.rank_fields = memory[_JOB_FIELDS.itemsize : rings_offset].view(_RANK_FIELDS)
        self.ring_offsets = np.ndarray((size, size), np.int64, memory, rings_offset)
        """The file offset of the message ring buffer for each [reader, writer], or 0 if it has not been opened."""
        self.fetch_add = native.get_function("fetch_add")
        self._rank_info_cache: dict[int, dict[str, Any]] = {}

    def get_counter(self, field: str, rank: int | None = None) -> ctypes.c_int64:
        """Return the word `field` of `rank`, or of the job if `rank` is None."""
        return ctypes.c_int64.from_buffer(self._get_field(field, rank).data)

    def get_field_address(self, field: str, rank: int | None = None) -> int:
        return get_address(self._get_field(field, rank))

    def get_event_count(self, field: str, rank: int | None = None) -> EventCount:
        return EventCount(self.get_field_address(field, rank), self)

    def get_allocated_bytes(self) -> int:
        return self.get_counter("allocated_bytes").value

    def allocate_offset(self, size_bytes: int) -> int:
        """Return the offset of an unused range of the file, which takes no memory until it is written."""
        return self.fetch_add(self.get_field_address("allocated_bytes"), round_up_to_pages(size_bytes))

    def publish_topic(self, topic: Topic, value: Any) -> bool:
        """Replace this rank's record for `topic` with `value`. Return False if its JSON is too long."""
        assert self.rank is not None
        return self.file.write_record(self._get_record(self.rank, topic), value)

    def read_topic(self, rank: int, topic: Topic) -> Any:
        """Return the latest value that `rank` has published for `topic`, or None."""
        return self.file.read_record(self._get_record(rank, topic))

    def get_rank_info(self, rank: int) -> dict[str, Any]:
        """Return the process details (pid, host, ...) that `rank` published on joining, or {} if it has not joined."""
        if rank not in self._rank_info_cache and (rank_info := self.read_topic(rank, "rank_info")):
            self._rank_info_cache[rank] = rank_info
        return self._rank_info_cache.get(rank, {})

    def get_state(self, rank: int) -> int:
        return int(self.rank_fields["state"][rank])

    def has_exited(self, rank: int, check_process: bool = True) -> bool:
        """Return whether `rank` has joined and then exited. A CRASHING rank counts, even if its process remains.

        `check_process` reads /proc, which also detects a killed process whose memory is still being freed.
        """
        if rank == self.rank or self.get_state(rank) == ABSENT:
            return False
        if self.get_state(rank) == CRASHING:
            return True
        pid = self.file.get_lock_holder(rank)  # a live rank locks byte `rank`. The pid is 0 in another pid namespace
        return pid is None or (check_process and pid != 0 and processes.has_exited(pid))

    def request_stacks(self, ranks: list[int]) -> dict[int, str]:
        """Return the Python stacks of those `ranks` that reply. A stopped rank, or one that holds the GIL, cannot."""
        request_time, stacks = time.monotonic(), dict[int, str]()

        def collect_replies() -> bool:
            for rank in set(ranks) - stacks.keys():
                if (reply := self.read_topic(rank, "stack")) and reply["time"] >= request_time:
                    stacks[rank] = reply["text"]
            return stacks.keys() == set(ranks)

        for rank in ranks:
            self.get_event_count("stack_requests", rank).notify_waiters()
        poll_until(collect_replies, timeout_seconds=STACK_TIMEOUT_SECONDS, max_interval_seconds=0.005)
        return stacks

    def _get_field(self, field: str, rank: int | None) -> np.ndarray:
        return self.job_fields[field] if rank is None else self.rank_fields[field][rank : rank + 1]

    def _get_record(self, rank: int, topic: Topic) -> JsonRecord:
        index = rank * len(_TOPICS) + _TOPICS.index(topic)
        return JsonRecord(_compute_mapped_bytes(self.size) + index * _TOPIC_BYTES, _TOPIC_BYTES)
