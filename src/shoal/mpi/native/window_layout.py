"""The structures of a window, which `mpi.rma` shares with compiled code and with the other ranks on the host.

A target is one rank's window memory. It is direct if this process can access that memory, and otherwise remote.
"""

from shoal.kernels.layout import Address, Embedded, Owned, PyObject, QueueStruct, StructArray, Structure, structure
from shoal.mpi.native.layout import SpecFormat

# WindowTarget.epoch. The first two are also lock modes, and equal MPI.LOCK_EXCLUSIVE and MPI.LOCK_SHARED.
EXCLUSIVE, SHARED = 1, 2
NO_EPOCH = 0
UNCHECKED = 3  # a passive-target epoch with MPI.MODE_NOCHECK, which holds no lock
DEFERRED = 4  # an epoch of `Lock_all` on a remote target, whose shared lock is acquired at the first access
ACTIVE = 5  # an epoch of `Start`
ATOMIC = 6  # the mode of the lock that makes an accumulation atomic

# The priority of an attempt to lock. A RESERVING waiter reserves the lock, so that the holder cannot reacquire it
# indefinitely. After a delay, a waiter is OVERTAKING: it ignores another rank's reservation, because that rank may be
# waiting for a lock that this waiter holds.
FIRST_ATTEMPT, RESERVING, OVERTAKING = range(3)

# For each pair of a rank and a local target there are PAIR_WORDS in shared memory: a flag that the rank holds a
# shared lock on the target, and the counts of the rank's `Post` and `Complete` calls whose group includes the target.
SHARED_FLAG, POST_SIGNAL, COMPLETE_SIGNAL, PAIR_WORDS = range(4)

# The kinds of access. FETCH_AND_OP is a GET_ACCUMULATE of one element. Kernels rely on the order: the kinds after
# ACCUMULATE have a result buffer, and those from FETCH_AND_OP on access a single element.
PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP, COMPARE_AND_SWAP = range(6)


@structure
class LockWords(Structure):
    """A lock in shared memory. Each field is 1 + a rank of the window, or 0 for none."""

    exclusive_holder: int
    reserved_for: int


@structure
class WindowTarget(Structure):
    """This process's view of one rank's window memory. A remote target has no address and no locks."""

    is_direct: bool  # this process can access the memory and the locks; otherwise the target is remote
    pid: int  # the process in which `address` is valid, or 0 for this process
    address: Address
    size_bytes: int
    unit_bytes: int  # the displacement unit
    epoch: int
    epoch_lock: LockWords
    atomic_lock: LockWords
    pair_words: Address  # the PAIR_WORDS of the pair (rank 0, this target); see `pair_stride_bytes`
    # How many of this target's calls of `Post` and `Complete` have been matched by this rank's `Start` and `Wait`.
    consumed_post_count: int
    consumed_complete_count: int


@structure
class WindowStruct(PyObject):
    comm: Owned[QueueStruct]  # the window's private shoal communicator
    group_type: Owned[PyObject]  # MPI.Group
    ranks_by_group: Owned[PyObject]  # a dict from the process IDs of recent groups to tuples of window ranks
    start_ranks: Owned[PyObject]  # the tuple of the targets of the open epoch of `Start`, or NULL
    post_ranks: Owned[PyObject]  # the tuple of the origins of the open epoch of `Post`, or NULL
    pending_origin_count: int  # the length of the prefix of `post_ranks` whose `Complete` has not been consumed
    target_table: StructArray[WindowTarget]  # for each rank
    pair_stride_bytes: int  # between the `pair_words` of consecutive ranks, so that each writes its own cache lines
    is_fence_open: bool  # an epoch of `Fence` is open on every target
    has_remote_targets: bool  # on any rank of the window


@structure
class AccessPlan(Structure):
    """The validated properties of an access. Each `*_element_bytes` is a datatype's size, or 0 if non-contiguous."""

    origin_element_bytes: int
    result_element_bytes: int
    target_element_bytes: int
    reads_origin: bool  # false for MPI.NO_OP
    reduction_address: Address  # the reduction kernel, or NULL if the origin's data replaces the target's
    itemsize: int  # the size in bytes of one operand of the reduction
    # Set for a put or a get in which either datatype is strided. Both formats are then strided.
    origin_format: Embedded[SpecFormat]
    target_format: Embedded[SpecFormat]


@structure
class AccessBuffer(Structure):
    """The memory of a buffer specification, and its count."""

    data: Address
    size_bytes: int
    counts: PyObject
    exported_array: PyObject  # owned: the array that keeps a buffer-protocol export of `data` alive, or NULL
