"""The state that a group's ranks on one host share: the group's failure, and each rank's close state and progress."""

import ctypes
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from shoal.core.failure import Failure, make_interruption_failure
from shoal.kernels import native
from shoal.transport.shm.segments import Segment

OPEN, CLOSING, CLOSED, ABORTED = range(4)
"""A rank's close state. A CLOSING rank receives no more messages, and an ABORTED rank closed because of an error."""
_TRUNCATED_CAUSE_LENGTH = 4000  # the characters of `Failure.cause` to store if the complete failure does not fit


class GroupHeader:
    """One rank's access to the header of a segment: the range of shared memory that belongs to one group.

    `ranks` has the global ranks of the group's members on this host, and `event_addresses` the futex words that wake
    them. `rank` and every `local_rank` are indices into both sequences.
    """

    def __init__(
        self, segment: Segment, rank: int, ranks: Sequence[int], event_addresses: Sequence[int], group_name: str
    ) -> None:
        self.segment: Segment | None = segment
        self.rank, self.ranks, self.name = rank, ranks, group_name
        self.event_addresses = (ctypes.c_int64 * len(event_addresses))(*event_addresses)
        self._failure: Failure | None = None
        self._failure_lock = threading.RLock()
        self._issue_fence = native.get_function("full_fence")

    def get_failure(self) -> Failure | None:
        segment = self.segment
        if not self._failure and segment and (failure_code := segment.header.failure_code):
            local_rank = abs(failure_code) - 1  # a negative code means that the rank wrote no failure record
            if failure_code > 0 and (fields := segment.file.read_record(segment.get_failure_record(local_rank))):
                self._failure = Failure.from_json(fields)
            else:
                self._failure = make_interruption_failure(self.ranks[local_rank], self.name)
        return self._failure

    def fail_group(self, failure: Failure) -> None:
        """Fail the group for every rank on this host, unless it has already failed. Any thread may call this."""
        with self._failure_lock:
            segment = self.segment
            if not segment or self.get_failure():
                return
            record = segment.get_failure_record(self.rank)
            with suppress(OSError):
                if not segment.file.write_record(record, failure):
                    truncated_cause = failure.cause[:_TRUNCATED_CAUSE_LENGTH]
                    segment.file.write_record(record, failure._replace(cause=truncated_cause, details=()))
            failure_code, events_address = 1 + self.rank, ctypes.addressof(self.event_addresses)
            native.get_function("fail_group")(segment.address, failure_code, events_address, len(self.ranks))

    def find_pending_ranks(self, sequence_number: int) -> list[int]:
        """Return the local ranks that have not yet published their data for collective step `sequence_number`."""
        if not (segment := self.segment):
            return []
        published_numbers = segment.sequence_numbers[: segment.rank_count, sequence_number % 2]  # slots alternate
        return np.flatnonzero(published_numbers < sequence_number).tolist()

    def get_close_state(self, local_rank: int) -> int:
        close_state = self.segment.close_states[local_rank] if self.segment else OPEN
        self._issue_fence()  # later loads see everything that the rank stored before its state
        return close_state

    def set_close_state(self, close_state: int) -> None:
        self._issue_fence()  # publishes this rank's last messages before its state
        if self.segment:
            self.segment.close_states[self.rank] = close_state

    def publish_call(self, description: Any) -> None:
        """Store the JSON-serializable `description` of this rank's mismatched call for `read_call`."""
        if segment := self.segment:
            segment.file.write_record(segment.get_call_record(self.rank), description)

    def read_call(self, local_rank: int) -> Any:
        """Return what `local_rank` has passed to `publish_call`, or None."""
        segment = self.segment
        return segment.file.read_record(segment.get_call_record(local_rank)) if segment else None

    def detach_segment(self) -> Segment | None:
        """Stop using the segment and return it, or None if already detached. Cache any failure for `get_failure`."""
        with self._failure_lock:
            self.get_failure()
            segment, self.segment = self.segment, None
        return segment
