"""A segment: the memory that the ranks of a group on one host share. It has a header, tables, and two slots per rank.

A slot is the buffer that a rank writes in a step (one round) of a collective. A signature is a checksum of a call.
Each slot ends with a copy table: the timings from which its writer selects the fastest copy instructions.
"""

import ctypes
from typing import Annotated

from shoal.kernels.layout.constants import PAGE_BYTES
from shoal.kernels.layout.structures import Structure, structure
from shoal.kernels.layout.value_types import Nanoseconds, UInt16, UInt32, WordArray


@structure
class SegmentHeader(Structure):
    failure_code: int  # 1 + the group rank that failed the group, negated if that rank wrote no failure record
    has_sleepers: bool  # a rank sleeps until every rank has published the current step
    closed_count: int  # the ranks that have released the segment
    has_dirty_pages: bool  # a rank has written beyond the first cache line of a slot
    is_reusable: bool  # a later group may use the segment


@structure
class SingleCopyHeader(Structure):
    """The state that a group's ranks share for `collectives.single_copy`."""

    failed_read_sequence_number: int  # of a step in which a rank could not read a peer's private memory, or 0
    call_start_ns: Annotated[WordArray[Nanoseconds], 2]  # by call parity: the latest start among ranks that time it


@structure
class RankPlacement(Structure):
    cache_domain: UInt16  # identifies the cache or NUMA node to which the rank is bound, or is 0 if there is none
    oversubscribed_core_count: UInt16  # the number of the job's cores on this host if they are oversubscribed, or 0


@structure
class ArrivalNode(Structure):
    """A node of the arrival tree, a tree barrier. Each field aggregates the children that have arrived."""

    arrival_count: int
    signature: int  # the sum of the children's signatures
    step_count: int  # the largest of the children's step counts, or 0 if none exceeds 1
    _padding: Annotated[WordArray[int], 13]  # to two cache lines, which CPUs may prefetch as a pair


# These two values come from counting cache line transfers (benchmarks/cache_lines.py), not from timings.
MAX_FLAT_GROUP_SIZE = 8  # a larger group has an arrival tree, and two more slots for the last rank to arrive
ARRIVAL_TREE_RADIX = 8  # the maximum number of children of a node

# The tables, as offsets in the segment. The slots follow at GROUP_HEADER_BYTES.
SINGLE_COPY_HEADER_OFFSET = 512
CLOSE_STATES_OFFSET = 1024  # a byte for each rank: OPEN, CLOSING, CLOSED or ABORTED
CPU_TABLE_OFFSET = PAGE_BYTES  # a word for each rank: 1 + the CPU on which it last published a step, or 0
PLACEMENTS_OFFSET = 3 * PAGE_BYTES  # a RankPlacement for each rank
ARRIVAL_NODES_OFFSET = 4 * PAGE_BYTES  # level by level from the leaves: 147 nodes for 1,024 ranks
GROUP_HEADER_BYTES = 9 * PAGE_BYTES


@structure
class SlotHeader(Structure):
    """The first half of a slot's first cache line. A payload that is short enough takes the second half."""

    sequence_number: int  # of the step, counted over all calls of the group. Storing it publishes the slot
    signature: int
    step_count: UInt32  # the steps that the writer needs for this call
    stride_bytes: UInt32  # between the payload's buffers, one per reader, or 0 if all readers share one buffer
    payload_offset: UInt32
    data_location: UInt16  # unless it is IN_SLOT, each buffer holds only an offset in the job file or a ProcessAddress
    read_cost_offset: UInt16  # where in the copy table the first buffer's reader records its read time, or 0


INLINE_PAYLOAD_OFFSET = ctypes.sizeof(SlotHeader)
SLOT_PAYLOAD_BYTES = 480 << 10  # so that a rank's two slots take under 1 MB
SLOT_BYTES = PAGE_BYTES + SLOT_PAYLOAD_BYTES
SLOT_COPY_TABLE_OFFSET = SLOT_BYTES - PAGE_BYTES // 2  # the payload ends before this offset
