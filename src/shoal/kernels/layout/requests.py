"""The process-private structures of a request, a group's queue of requests, and a buffer argument."""

from shoal.kernels.layout.collectives import Block, SharedMemoryStruct
from shoal.kernels.layout.lists import HashEntry, LinkedList, ListNode
from shoal.kernels.layout.messaging import Channel
from shoal.kernels.layout.process import ProcessStruct
from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.structures import Embedded, Owned, Structure, structure
from shoal.kernels.layout.value_types import Address, Nanoseconds, StructArray, WordArray

# RequestStruct.kind and PlanStruct.kind. Messages are SEND and above, and those that receive are RECV and above.
# An ORDERING_BARRIER reserves a position in a group's queue for the collectives of a callback.
# A RECV_UP_TO accepts a message that is shorter than its buffer.
COLLECTIVE, ORDERING_BARRIER, SEND, SSEND, RECV, RECV_UP_TO, PROBE, MPROBE = range(8)
# RequestStruct.status. MESSAGE_MISMATCH and NO_MEMORY occur only as a `pending_status`, and become GROUP_FAILED.
PENDING, SUCCEEDED, GROUP_FAILED, ERRORED, CANCELLED, MESSAGE_MISMATCH, NO_MEMORY = range(7)
INFERRED = -1  # an `Operand.element_count` that the kernels must derive


@structure
class Operand(Structure):
    """The input or the output of a call, as a frontend (NumPy, MPI or torch) parsed it. References are borrowed."""

    buffer: PyObject  # a `core.call.Buffer`, or NULL
    owner: PyObject  # an object that the request must keep alive for `buffer` to stay valid, or NULL
    counts: PyObject  # a sequence with the row count of each rank's block, or NULL if the blocks are equal
    element_count: int  # of the call's dtype, or INFERRED from `counts` or else from the other operand
    row_length: int  # elements in a row. A block consists of complete rows.


@structure
class RequestStruct(PyObject):
    """A message, a collective, or a generator of collectives, from its submission until its result is read."""

    comm: Owned["QueueStruct"]
    plan: Owned[PyObject]  # bytes that hold a PlanStruct: the call's validated arguments
    kind: int
    status: int
    pending_status: int  # set at completion, and copied to `status` once the finish hook has run
    is_started: bool  # peers depend on the request: its collective has been launched, or its message matched
    value: Owned[PyObject]  # the result. For a generator: the result of its current collective, to send to it
    exception: Owned[PyObject]
    finish_hook: Owned[PyObject]  # called with the request after a success, before `status` is set
    completion_hooks: Owned[PyObject]  # a list of functions to call after `status` is set
    timeout: Owned[PyObject]  # in seconds. If set, it overrides the group's timeout
    entry: Embedded[HashEntry]  # links the request into one queue, hash table or list of completed requests

    input_buffer: Owned[PyObject]  # a send or a receive has only this buffer
    output_buffer: Owned[PyObject]
    keepalive: Owned[PyObject]  # the `Operand.owner` of `input_buffer`
    output_keepalive: Owned[PyObject]  # the `Operand.owner` of `output_buffer`
    packed_input: Owned[PyObject]  # a contiguous copy of an input that is strided or overlaps the output
    staging_buffer: Owned[PyObject]  # contiguous memory that is unpacked to a strided output
    strided_view: Owned[PyObject]  # a StridedView of a buffer that is copied one chunk at a time

    # Collectives.
    counts: Owned[PyObject]  # bytes: the element count that is sent to each rank, then the receive counts
    steps: Owned[PyObject]  # a `core.call.Steps` generator
    call_count: int  # collectives launched so far
    progress_count: int  # increases whenever data has been transferred

    # Collectives of objects.
    object_plan: Owned[PyObject]
    outgoing_objects: Owned[PyObject]  # a list of serialized objects
    object_stage: int  # see `objects.object_collectives`. It is 0 if no such collective is in progress.
    object_buffer_count: int  # the maximum number of out-of-band pickle buffers of any object

    # Messages. Matching replaces a receive's wildcards with the `peer` and the `tag` of its message.
    payload: Owned[PyObject]  # the received bytes, if the receive has no buffer
    matched_message: Owned[PyObject]  # the UnexpectedMessage that an MPROBE has taken
    peer: int
    tag: int
    dtype_code: int
    buffer_address: Address
    capacity_bytes: int  # of the buffer
    nbytes: int  # of the message
    transfer_bytes: int  # min(capacity_bytes, nbytes)
    transferred_bytes: int
    transfer_id: int  # the `post_index` of the send, which identifies a rendezvous transfer on both ranks
    post_index: int  # increases with each message that this process posts
    channel: Channel
    posted_counter: WordArray[int]  # while this request awaits an envelope, the counter that includes it, or NULL
    message_node: Embedded[ListNode]  # links the request into `QueueStruct.messages`

    # The user's call site, if the request outlives its call or the job is profiled or recorded. Then profiling data.
    call_site_code: Owned[PyObject]
    call_site_instruction: int  # the bytecode position in `call_site_code`
    call_index: int  # of its first collective, in the group
    created_ns: Nanoseconds
    ready_ns: Nanoseconds  # when its first collective was launched, or its message matched
    wait_start_ns: Nanoseconds


@structure
class QueueStruct(PyObject):
    """One rank's pending requests in one group: its collectives in call order, and its messages."""

    process: Owned[ProcessStruct]
    local_backend: Owned[SharedMemoryStruct]  # the backend of the ranks on this host
    backend_start: Owned[PyObject]  # methods of the group's backend, or NULL if that is `local_backend`
    backend_progress: Owned[PyObject]
    insertion_points: Owned[PyObject]  # a dict from a thread's id to the request that its new collectives precede
    request_type: Owned[PyObject]  # the class of the requests that are returned to the frontend
    slow_path: Owned[PyObject]  # the frontend's Python code for calls that the kernels cannot parse
    cached_request: Owned[RequestStruct]  # a cleared request for the next blocking call

    context: int  # identifies the group in messages
    rank: int
    size: int
    channels: WordArray[Channel]  # by group rank
    blocks: StructArray[Block]  # of the current collective, by group rank
    call_index: int  # of the latest collective. Collective 0 initializes the group.
    owner_thread: int  # the thread that has locked the queue to progress its first collective, or 0
    is_contended: bool  # whether another thread has found the queue locked, and must be woken
    waiter_count: int
    has_no_waiter: bool  # whether the queue has collectives and no waiting thread
    is_aborted: bool  # whether the backend has released the buffers of a failed or closed group
    is_closed: bool
    calling_thread: int  # the thread that has made every collective since `calling_thread_start_index`
    calling_thread_start_index: int
    collectives: Embedded[LinkedList]
    messages: Embedded[LinkedList]


@structure
class HandleStruct(PyObject):
    """The first fields of a handle: a frontend's wrapper of a request. `comm.request` verifies this layout."""

    target: PyObject  # a strong reference to the request, or to None
