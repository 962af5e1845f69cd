"""The structures of the kernels that communicate between hosts. Each structure is private to a process."""

from typing import Annotated

from shoal.kernels.layout.collectives import Block
from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.structures import Owned, Structure, structure
from shoal.kernels.layout.value_types import Address, StructArray, WordArray

# A tag has TAG_BITS. Below PACKET_TAG_COUNT it marks a packet (an unsolicited message), and otherwise a bulk transfer.
# A packet's kind is below PACKET_KIND_COUNT. A transport may use the other packet tags for sequence numbers.
TAG_BITS, PACKET_TAG_COUNT, PACKET_KIND_COUNT = 44, 1 << 16, 4
MESSAGE_PACKET, CONTROL_PACKET = range(2)
LONG_TRANSFER_THRESHOLD_BYTES = 160 << 10  # from this size, a receive must have exactly the size of its send

# Instruction.opcode. Each opcode on the first line computes a register from two operands.
OP_ADD, OP_SUBTRACT, OP_MULTIPLY, OP_DIVIDE, OP_MINIMUM, OP_MAXIMUM, OP_IS_AT_MOST, OP_LOAD = range(8)
# OP_GUARD rejects the program unless two operands are equal. OP_WAIT awaits the transfers started before an OP_MARK.
OP_JUMP_UNLESS, OP_GUARD, OP_RESERVE_SCRATCH, OP_END = range(8, 12)
OP_COPY, OP_REDUCE, OP_SUM_SIGNATURES, OP_CHECK_SIGNATURES = range(12, 16)
OP_SEND, OP_RECEIVE, OP_MARK, OP_WAIT, OP_START_LOCAL_CALL, OP_WAIT_FOR_LOCAL_CALL = range(16, 22)


@structure
class Instruction(Structure):
    """An instruction of a program (a compiled collective algorithm). A register index for each operand follows it."""

    opcode: int
    result_register: int
    operand_count: int


@structure
class ExecutorStruct(PyObject):
    """The base of `backends.hosts.executor.Executor`: one group's state in its current collective between hosts."""

    transport: Owned[PyObject]
    local_backend: Owned[PyObject]  # makes the calls among the ranks of this host
    programs_by_seed: Owned[PyObject]  # a dict from a hash of a call's arguments (not counts) to a list of programs
    program: Owned[PyObject]  # an int64 array: the registers, of which the first is their count, then the instructions
    plan: Owned[PyObject]  # bytes that hold a PlanStruct: the call's validated arguments
    counts: Owned[PyObject]  # bytes that hold the send counts, then the receive counts
    transfers: Owned[PyObject]  # a list of (peer's global rank, uses scratch memory, transport's handle), oldest first

    tag: int  # of the call's transfers
    local_blocks: StructArray[Block]  # `local_backend`'s send and receive range for each rank
    operands: WordArray[int]  # the operand values of the current instruction
    scratch_address: Address
    scratch_bytes: int
    signature: int  # the checksum by which ranks verify that their calls match
    instruction_offset: int  # of the next instruction, in words from the first
    started_transfer_count: int
    is_in_local_call: bool  # a call on `local_backend` is pending
    has_checked_signatures: bool
    has_progressed: bool  # since the executor last returned


@structure
class TransportDriverStruct(PyObject):
    """The base of `backends.hosts.driver.TransportDriver`: a job's transport, and the lock that guards it."""

    transport: Owned[PyObject]
    network: Owned[PyObject]  # implements `upcalls.NetworkUpcalls`
    acquire_lock: Owned[PyObject]  # the methods of a reentrant lock
    release_lock: Owned[PyObject]
    outgoing_packets: Owned[PyObject]  # the list of unsent packets, which every remote Channel shares
    channel_addresses: Owned[PyObject]  # a dict from global rank to the address of each open remote Channel
    new_recipients: Owned[PyObject]  # a list of the global ranks that have just been sent their first message
    disconnected_ranks: Owned[PyObject]  # the set `transport.disconnected_ranks`

    events_address: Address  # of this rank's EventCount
    known_disconnect_count: int  # the size of `disconnected_ranks` that `network` has seen
    needs_poll: bool  # whether each round of progress must call `network.poll_peers`
    is_in_use: bool  # set under the lock, to detect reentry from a signal handler
    was_used: bool  # since the background thread last checked
    is_closed: bool


UCX_RANK_BITS = 64 - TAG_BITS  # the low bits of a UCX tag hold the sender's global rank
UCX_READY_FLAG = 1 << UCX_RANK_BITS - 1  # among those bits, marks the notification that a long receive is posted
UCS_OK, UCS_INPROGRESS, UCS_ERR_CONNECTION_RESET = 0, 1, -25


@structure
class UcxPeer(Structure):
    endpoint: Address
    global_rank: int
    disconnected_ranks: PyObject  # borrowed from the transport, for the endpoint's error handler
    endpoint_status: int  # the error with which the endpoint failed, or UCS_OK
    failed_tag: int  # of the latest send that failed immediately
    failed_status: int  # of that send, or UCS_OK
    deferred_packet_count: int  # received packets that wait behind an incomplete one
    sent_packet_counts: Annotated[WordArray[int], PACKET_KIND_COUNT]
    received_packet_counts: Annotated[WordArray[int], PACKET_KIND_COUNT]  # -1 after a packet of that kind was lost


@structure
class UcxTagInfo(Structure):
    """`ucp_tag_recv_info_t`."""

    sender_tag: int
    length: int


@structure
class UcxTransportStruct(PyObject):
    """The base of `transport.net.ucx.UcxTransport`. A `ucp_*` field is the address of that UCX function."""

    disconnected_ranks: Owned[PyObject]  # a set of global ranks

    worker: Address
    request_parameters: Address  # of a `ucp_request_param_t` with no options
    global_rank: int
    tag_key: int  # is XORed into every tag, so that no message of another job matches
    peers: StructArray[UcxPeer]  # by global rank
    peer_count: int
    has_deferred_packets: bool  # whether the Python subclass tracks a packet that is incomplete or lost
    uses_rdma: bool  # whether this host has an RDMA device, with which UCX registers the buffers that it sends
    libc_syscall: Address
    ucp_tag_send_nbx: Address
    ucp_tag_recv_nbx: Address
    ucp_tag_probe_nb: Address
    ucp_tag_msg_recv_nbx: Address
    ucp_request_check_status: Address
    ucp_request_free: Address
    ucp_worker_progress: Address
