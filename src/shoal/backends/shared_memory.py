"""The backend of a group whose ranks share a host. A group of one rank uses it too, on private memory."""

import ctypes
import os
from collections.abc import Callable
from typing import Any

from shoal.core.failure import Failure
from shoal.core.polling import poll_until
from shoal.health.mismatch import CallDescription, diagnose_mismatch
from shoal.kernels import layout, native
from shoal.transport.shm.group_header import GroupHeader
from shoal.transport.system import topology

DESCRIPTION_TIMEOUT_SECONDS = 0.6  # for the peers to describe their calls after a mismatch

# A segment header whose first word, the failure code, is set. After `close`, it replaces the released memory.
_CLOSED_SEGMENT = (ctypes.c_int64 * (layout.GROUP_HEADER_BYTES // layout.WORD_BYTES))(-1)
_SingleCopyTrials = layout.SingleCopyTrial * (2 * layout.SINGLE_COPY_SIZE_CLASS_COUNT)


class SharedMemory(native.create_python_type(layout.SharedMemoryStruct, "shared_")):  # type: ignore[misc]
    """A `CollectiveBackend` whose `start` and `progress` are compiled kernels, which run without the interpreter.

    `process` is this rank's `layout.ProcessStruct`. `grow_window` maps the shared arrays that peers have allocated.
    """

    def __init__(self, process: Any, header: GroupHeader, grow_window: Callable[[], None]) -> None:
        assert header.segment
        size = len(header.ranks)
        self.process, self.header, self._grow_window = process, header, grow_window
        self.segment = header.segment.address
        self.slots_address = self.segment + layout.GROUP_HEADER_BYTES
        self.rank, self.size = header.rank, size
        self.call_index = -1  # no call has started
        self.event_addresses = ctypes.addressof(header.event_addresses)
        self._blocks, self._per_rank_tables = (layout.Block * size)(), (ctypes.c_int64 * size * 3)()
        self.blocks = ctypes.addressof(self._blocks)
        self.sources, self.targets, self.domain_ranks = map(ctypes.addressof, self._per_rank_tables)
        self.single_copy_header = self.segment + layout.SINGLE_COPY_HEADER_OFFSET
        self._single_copy_trials = _SingleCopyTrials()
        self.single_copy_trials = ctypes.addressof(self._single_copy_trials)
        if header.segment.has_arrival_tree:
            self.has_arrival_tree, self.arrival_nodes = True, self.segment + layout.ARRIVAL_NODES_OFFSET
            self.placements = self.segment + layout.PLACEMENTS_OFFSET
            cache_domain = topology.find_cache_domain(frozenset(os.sched_getaffinity(0)))
            placements = (layout.RankPlacement * size).from_address(self.placements)
            placements[self.rank] = layout.RankPlacement(cache_domain, process.oversubscribed_core_count)

    def get_awaited_ranks(self) -> list[int]:
        return self.header.find_pending_ranks(self.sequence_number)

    def abort(self, failure: Failure) -> None:
        """Do nothing: no peer writes to this rank's buffers, and one that reads them then checks for a failure."""

    def close(self) -> None:
        self.segment = ctypes.addressof(_CLOSED_SEGMENT)

    def describe(self) -> str:
        if not (self.header.segment and self.header.segment.file.is_shared) and self.size == 1:
            return "one rank, with no shared memory and no transport"
        return f"shared memory among {self.size} ranks on one host"

    def grow_window(self) -> None:
        self._grow_window()

    def report_mismatch(self) -> None:
        """Exchange descriptions of the ranks' calls, and fail the group. The kernels call this on every rank."""
        header = self.header
        descriptions = {self.rank: CallDescription.from_call(self.call_index, self.plan.make_call(self.counts))}
        header.publish_call(descriptions[self.rank])

        def collect_descriptions() -> bool:
            for rank in set(range(self.size)) - descriptions.keys():
                if fields := header.read_call(rank):
                    descriptions[rank] = CallDescription(*fields)
            return len(descriptions) == self.size or header.get_failure() is not None

        poll_until(collect_descriptions, timeout_seconds=DESCRIPTION_TIMEOUT_SECONDS, max_interval_seconds=0.001)
        header.fail_group(diagnose_mismatch(dict(sorted(descriptions.items())), header.ranks, header.name))
