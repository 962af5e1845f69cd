"""The state that all groups of one job share within a process."""

from shoal.kernels.layout.lists import HashTable, LinkedList
from shoal.kernels.layout.messaging import Channel
from shoal.kernels.layout.objects import SerializerStruct
from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.recording import InputRecorderStruct
from shoal.kernels.layout.structures import Embedded, Owned, Structure, structure
from shoal.kernels.layout.value_types import Address, Nanoseconds, StructArray, WordArray

MAX_ARENAS = 48
PLAN_TABLE_LENGTH = 256
CODE_CACHE_LENGTH = 256


@structure
class Arena(Structure):
    """A range of the job file (the shared memory of a host's ranks) that holds arrays of this rank."""

    address: Address  # of its mapping in this process
    size_bytes: int
    offset: int  # in the job file


@structure
class IoVector(Structure):
    """POSIX's `struct iovec`."""

    address: Address
    size_bytes: int


@structure
class PlanTableEntry(Structure):
    """An entry of the direct-mapped index of cached plans (validated call arguments). `plan` is borrowed, or NULL."""

    key: int
    plan: PyObject


@structure
class TimeCounters(Structure):
    """How long a rank has waited for its peers and has transferred data, in shared memory for `shoal status`."""

    waiting: Nanoseconds
    moving: Nanoseconds


@structure
class ProcessStruct(PyObject):
    """The base of `comm.progress.ProgressEngine`. The GIL protects its fields."""

    groups: Owned[PyObject]  # a dict from context ID to open communicator
    request_type: Owned[PyObject]  # the class of the requests of blocking calls
    plans: Owned[PyObject]  # a `comm.plans.PlanCache`
    plan_table: StructArray[PlanTableEntry]
    decode_hook: Owned[PyObject]  # for tests: called with each natively parsed request, instead of submitting it

    # Profiling and `shoal status`.
    request_recorder: Owned[PyObject]  # called with each completed request, if the job is profiled
    input_recorder: Owned[InputRecorderStruct]  # under `--record` or `--check-finite`
    library_file_cache: Owned[PyObject]  # a dict from file name to bool, to find the user's call site
    filename_attribute: Owned[PyObject]  # the string "co_filename"
    library_code_objects: Owned[PyObject]  # a list: the direct-mapped cache of code objects in library files
    user_code_objects: Owned[PyObject]  # a list: the direct-mapped cache of all other code objects
    call_counter: WordArray[int]  # this rank's number of calls, in shared memory
    time_counters: TimeCounters

    # Collectives of pickled objects.
    serializer: Owned[SerializerStruct]
    deserialize_hook: Owned[PyObject]  # the compiled function that unpickles a request's result

    # The network's callbacks, if the job spans hosts: poll the network, send queued packets, and wait for an event.
    poll_network_callback: Owned[PyObject]
    flush_network_callback: Owned[PyObject]
    wait_for_network_callback: Owned[PyObject]

    # Tuning for this host.
    spin_ns: Nanoseconds  # how long a wait spins before it yields the CPU
    step_spin_ns: Nanoseconds  # the limit on spinning within a step (one round) of a collective
    busy_wait_ns: Nanoseconds  # how long a wait polls before it sleeps
    has_idle_core: bool  # whether the progress thread has a core of its own
    cache_bytes: int  # this rank's share of the last-level cache
    max_chunk_bytes: int  # the maximum bytes that one step of a collective sends to one rank
    numa_nodes: WordArray[int]  # by CPU number

    # Shared arrays: this rank's arenas, and its mapping (`window`) of the job file, for reading its peers' arenas.
    arenas: StructArray[Arena]
    arena_count: int
    window: Address
    window_bytes: int

    # How a peer finds this process in order to read its private memory. `token` is random.
    pid: int
    token: int

    # Waiting, and the progress thread.
    events_address: Address  # of this rank's EventCount, the futex word on which waiting threads sleep
    wake_event_address: Address  # of the EventCount on which the progress thread sleeps. NULL until it starts.
    is_thread_idle: bool  # whether the progress thread sleeps without a timeout
    waiter_count: int  # threads that wait for a request
    iteration_count: int  # increases whenever a thread of the program progresses requests
    background_queue_count: int  # groups with pending collectives for which no thread waits
    background_drain_count: int  # how many times `background_queue_count` has reached 0
    completed_requests: Embedded[LinkedList]  # requests that `finalize_requests` has yet to process

    # Messages.
    pending_message_count: int  # incomplete point-to-point requests
    posted_message_count: int  # all point-to-point requests so far
    is_routing: bool  # a thread has locked the channels to send and receive on them
    is_routing_contended: bool
    incoming_channels: WordArray[Channel]  # the channels (one per peer) that are open for receiving
    incoming_channel_count: int
    first_channel_index: int  # of the incoming channel that is polled first
    ring_counter_address: Address  # of the number of rings that peers have created for this rank
    known_ring_count: int  # the number at `ring_counter_address` when it was last read
    wildcard_count: int  # posted receives with any source or any tag
    any_source_count: int  # posted receives with any source
    unexpected_bytes: int  # the memory that the messages in `unexpected` use
    max_unexpected_bytes: int
    posted: Embedded[HashTable]  # requests that wait for a message header from a peer
    unexpected: Embedded[HashTable]  # messages that no receive has matched
    busy_channels: Embedded[LinkedList]  # channels with pending sends
