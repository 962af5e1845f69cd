"""The tables of timings from which `primitives.copying` selects a copy loop."""

import ctypes
from typing import Annotated

from shoal.kernels.layout.structures import Structure, structure
from shoal.kernels.layout.value_types import Nanoseconds, WordArray

COPY_LOOP_COUNT = 4
VECTOR_LOOP, PREFETCHING_LOOP, STRING_LOOP, STREAMING_LOOP = range(COPY_LOOP_COUNT)  # STRING_LOOP is `rep movsb`
# The direction of a copy. A peer is another rank on this host. With TO_MEMORY, the target is too large for the cache.
WITHIN_PROCESS, FROM_PEER, TO_MEMORY, TO_PEER = range(4)


@structure
class CopyClass(Structure):
    """The timings of copies of similar size and alignment. Costs are in ns per MiB for each loop, 0 if unmeasured."""

    copy_index: int  # the number of copies since the start of the latest trial, which times each loop
    warmup_bytes: int  # copied without timing before the latest trial
    trial_end_ns: Nanoseconds
    selected_loop: int
    write_costs: Annotated[WordArray[int], COPY_LOOP_COUNT]  # of the copy itself
    read_costs: Annotated[WordArray[int], COPY_LOOP_COUNT]  # of a read of the target after the copy


COPY_SIZE_CLASS_COUNT, COPY_DISTANCE_CLASS_COUNT = 4, 4  # the distance is (target - source) modulo the page size
COPY_TABLE_BYTES = COPY_SIZE_CLASS_COUNT * COPY_DISTANCE_CLASS_COUNT * ctypes.sizeof(CopyClass)
