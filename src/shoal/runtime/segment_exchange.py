"""Sharing a new group's shared-memory segment. The group's first rank on the host creates and announces the segment."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from shoal.core.failure import Failure
from shoal.health.failure_log import FailureLog
from shoal.health.monitor import WaitDependency
from shoal.health.rank_registry import RankRegistry
from shoal.kernels.layout import WORD_BYTES
from shoal.transport.shm.job_header import MAX_ANNOUNCEMENTS, JobHeader
from shoal.transport.shm.segments import Segment, SegmentPool

_CONTEXT_INDEX, _OFFSET_INDEX = 0, 1


class SegmentExchange:
    """An announcement is two words in the creator's record of `header`: the group's ID (`context`) and segment offset.

    `wait_until` and `wake_ranks` are the methods of `Job`. `ranks` are a group's global ranks on this host.
    """

    def __init__(
        self,
        header: JobHeader,
        registry: RankRegistry,
        failures: FailureLog,
        wait_until: Callable[[Callable[[], object], Callable[[], WaitDependency]], Failure | None],
        wake_ranks: Callable[[Sequence[int]], None],
    ) -> None:
        self._header, self._registry, self._failures = header, registry, failures
        self._wait_until, self._wake_ranks = wait_until, wake_ranks
        self.segment_pool = SegmentPool(header)
        self._announcements = header.rank_fields["announcements"]
        self._announcements_address = header.get_field_address("announcements", header.rank)
        self._free_indices = list(range(MAX_ANNOUNCEMENTS))

    @contextmanager
    def share_segment(self, context: int, ranks: Sequence[int], group_name: str, timeout: float) -> Iterator[Segment]:
        """Yield the group's segment. Stay in the `with` block until every rank has mapped it, or the group fails."""
        if ranks[0] != self._registry.rank:
            offset = self._wait_for_offset(context, ranks, group_name, timeout)
            yield self.segment_pool.map_segment(offset, len(ranks))
            return
        if not self._free_indices:
            raise OSError(f"{MAX_ANNOUNCEMENTS} groups are being created concurrently, which is shoal's limit")
        segment = self.segment_pool.create_segment(len(ranks))
        index = self._free_indices.pop()
        announcement = self._announcements[self._header.rank, index]
        try:
            announcement[_OFFSET_INDEX] = segment.offset
            # The context word is 0, so this atomic addition writes `context`, which publishes the offset.
            self._header.fetch_add(self._announcements_address + index * 2 * WORD_BYTES, context)
            self._wake_ranks(ranks[1:])
            yield segment
        except BaseException:
            if not segment.header.closed_count:  # no rank has released the segment
                segment.discard()
            raise
        finally:
            announcement[_CONTEXT_INDEX] = 0
            self._free_indices.append(index)

    def _wait_for_offset(self, context: int, ranks: Sequence[int], group_name: str, timeout: float) -> int:
        announcements = self._announcements[self._registry.local_ranks[ranks[0]]]
        offsets: list[int] = []

        def is_announced() -> bool:
            if context in (contexts := announcements[:, _CONTEXT_INDEX].tolist()):
                self._header.fetch_add(self._announcements_address, 0)  # a fence, which makes the offset visible
                offsets.append(int(announcements[contexts.index(context), _OFFSET_INDEX]))
            return bool(offsets)

        def get_dependency() -> WaitDependency:
            exited_ranks = list(filter(self._registry.has_exited, ranks))
            if failure := self._failures.get_group_failure(context, [ranks[0], *exited_ranks]):
                self._failures.publish_failure(failure)
                raise failure.to_error()
            return WaitDependency(f'the initialization of group "{group_name}"', ranks[:1], timeout, exited_ranks)

        if failure := self._wait_until(is_announced, get_dependency):
            raise failure.to_error()
        return offsets[0]
