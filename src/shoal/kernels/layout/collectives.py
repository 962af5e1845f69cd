"""The structures that describe a call, and a rank's progress in a collective on one host.

A block is the data for one rank. A step (round) copies one chunk of each block through the ranks' slots, their buffers
in the group's shared segment. A signature is a checksum by which ranks verify that their calls match.
"""

from shoal.kernels.layout.process import ProcessStruct
from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.segment import ArrivalNode, RankPlacement, SegmentHeader, SingleCopyHeader
from shoal.kernels.layout.structures import Owned, Structure, structure
from shoal.kernels.layout.value_types import Address, Nanoseconds, StructArray, WordArray

# PlanStruct.operation: what the call computes. For values >= ALL_REDUCE, each rank's input is a single block.
COPY, REDUCE_SCATTER, ALL_REDUCE, REDUCE, SCAN = range(5)
# SharedMemoryStruct.algorithm. See `kernels.collectives`. Values >= PARTITIONED take 2 steps per chunk.
DIRECT, COMBINED, PARTITIONED, HIERARCHICAL = range(4)
# PlanStruct.pattern: which ranks send to which.
ALL_TO_ALL, FROM_ROOT, TO_ROOT, TO_HIGHER_RANKS = range(4)
# SharedMemoryStruct.input_location: where peers read a rank's input. The job file has the arrays of `Group.empty`.
IN_SLOT, IN_JOB_FILE, IN_PROCESS = range(3)
SINGLE_COPY_SIZE_CLASS_COUNT = 10  # each has twice the chunks of the previous one
ZERO_COPY_THRESHOLD_BYTES = 8 << 10  # below this, a zero-copy call's extra step costs more than the copy


@structure
class PlanStruct(Structure):
    """A plan: the validated properties of a call that do not depend on its length, stored in a bytes object."""

    kind: int  # COLLECTIVE, SEND, RECV or another value of RequestStruct.kind
    itemsize: int
    dtype_code: int  # of a message: 32 bits of a hash of the dtype's name, then the item size
    is_internal: bool  # a message of shoal's own protocols, which the program's receives cannot match
    rank: int
    size: int
    seed: int  # a hash of the arguments other than the counts, from which the signature is computed
    operation: int
    reduction_address: Address  # of the compiled function that applies the op
    scan_address: Address  # of the variant of that function that also stores every prefix
    pattern: int
    root: int  # the last rank if the call has no root, since that rank receives every input even in a scan
    has_per_rank_input: bool  # each rank is sent a different block of the input
    is_in_place: bool
    reads_input: bool
    writes_output: bool
    returns_value: bool  # a collective returns its output, not None; a receive returns its payload, not its sender
    # A collective of pickled objects is one call of fixed-size frames, then more calls for data that does not fit.
    payload_plan: PyObject  # a borrowed reference to the plan of those later calls
    frame_bytes: int


@structure
class Block(Structure):
    """The bytes that the current call sends to one rank, and those that it receives from that rank."""

    send_address: Address
    send_bytes: int
    recv_address: Address
    recv_bytes: int


@structure
class StridedView(Structure):
    """Strided memory, as runs of contiguous bytes. A StridedAxis follows for each axis, the innermost first."""

    data: Address
    run_bytes: int
    axis_count: int


@structure
class StridedAxis(Structure):
    length: int
    stride_bytes: int


@structure
class ProcessAddress(Structure):
    """An `address` in the process `pid`. A reader in another PID namespace does not find `token` at `token_address`."""

    pid: int
    address: Address
    token: int
    token_address: Address


@structure
class SingleCopyTrial(Structure):
    """The timings of calls of similar size: see `collectives.single_copy`. Costs are in ns per MiB, 0 if unmeasured."""

    index_in_period: int  # of the next call
    slot_cost: int
    single_copy_cost: int
    is_single_copy_faster: bool  # the result of the latest trial
    group_trial: "SingleCopyTrial"  # the entry that counted this rank's last call of this size, or NULL


@structure
class SharedMemoryStruct(PyObject):
    """One rank's state in the collectives of a group on one host."""

    process: Owned[ProcessStruct]
    plan: Owned[PyObject]  # bytes that hold the PlanStruct of the current call
    counts: Owned[PyObject]  # bytes that hold that call's send counts, then its receive counts
    strided_view: Owned[PyObject]  # bytes that hold a StridedView, if the call is in place on a strided array

    segment: SegmentHeader
    slots_address: Address
    rank: int
    size: int
    event_addresses: WordArray[Address]  # each rank's event count: the futex word on which it sleeps
    blocks: StructArray[Block]  # for each rank
    sources: WordArray[Address]  # where the current step reads each rank's data
    targets: WordArray[Address]  # the outputs of a reduction

    single_copy_header: SingleCopyHeader  # in the segment. Unlike `segment`, closing the group does not replace it
    single_copy_trials: StructArray[SingleCopyTrial]  # for each size class: that of a scatter, then of the other calls
    local_trial: SingleCopyTrial  # for the size of this rank's blocks in the current call, or NULL for one chunk

    has_arrival_tree: bool  # ranks count arrivals at a step in a tree of counters, instead of polling every peer
    arrival_nodes: StructArray[ArrivalNode]
    placements: StructArray[RankPlacement]
    # Derived from `placements` after the first step, if the group has an arrival tree.
    oversubscribed_core_count: int  # the job's cores on this host if they are oversubscribed, or 0
    domain_ranks: WordArray[int]  # the `domain_size` ranks of this rank's last-level cache or NUMA node
    domain_size: int
    domain_index: int  # of this rank in `domain_ranks`
    min_domain_size: int  # over all ranks. An unbound rank counts as a domain of 1

    call_index: int
    sequence_number: int  # of the step that this rank published last
    is_published: bool  # this rank has published the current step
    awaited_rank: int  # the next rank to poll in the current step, or `size` for the slot of the last rank to arrive
    cpu_id: int  # this rank's entry in the segment's CPU table
    migration_check_ns: Nanoseconds  # when this rank last considered moving to another CPU
    has_dirty_pages: bool  # this rank has written beyond the first cache line of a slot

    # `begin_collective` sets these for each call.
    algorithm: int
    reduction_address: Address
    has_per_rank_input: bool
    is_one_way_pair: bool  # the group has two ranks, and only one sends
    is_small: bool  # the call takes a few microseconds, so it keeps the GIL
    input_location: int  # IN_SLOT, IN_JOB_FILE or IN_PROCESS
    has_two_steps_per_chunk: bool
    exceeds_cache: bool  # the output is larger than this rank's share of the last-level cache
    chunk_bytes: int  # the maximum bytes of a block that one step transfers
    chunk_offset: int  # of the current chunk in each block
    step_index: int
    step_count: int
    signature: int
    stride_bytes: int  # between the buffers of two readers in a slot, or 0 if all read the same buffer
    payload_offset: int  # in the slot
    staging_address: Address  # of the contiguous buffer to which `strided_view` is packed
