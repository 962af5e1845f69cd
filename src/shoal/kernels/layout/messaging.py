"""The structures of point-to-point messages."""

import ctypes
from typing import Annotated

from shoal.kernels.layout.constants import CACHE_LINE_BYTES, PAGE_BYTES
from shoal.kernels.layout.lists import HashEntry, LinkedList, ListNode
from shoal.kernels.layout.python_objects import PyObject
from shoal.kernels.layout.structures import Embedded, Structure, structure
from shoal.kernels.layout.value_types import Address, StructArray

ANY_SOURCE, ANY_TAG = -1, -(2**63)
MATCH_PATTERN_COUNT = 4  # a receive has no wildcard, ANY_SOURCE, ANY_TAG, or both
# The kinds of envelope. CHUNK occurs only within a host, and CREDIT (flow control) only between hosts.
EAGER, CHUNK, REQUEST_TO_SEND, CLEAR_TO_SEND, CREDIT = range(5)
FIRST_KIND_WITHOUT_PAYLOAD = CLEAR_TO_SEND


@structure
class MessageEnvelope(Structure):
    """The header of an entry in a ring (a circular buffer in shared memory), and of a packet to another host."""

    # From the most significant bit: 32 bits of a ring's sequence number or a packet's destination, 24 bits of the
    # sender's group rank, and 8 bits of the kind.
    label: int
    context: int  # identifies the group
    tag: int  # in a CLEAR_TO_SEND or a CHUNK, identifies the large message instead
    size_bytes: int
    dtype_code: int  # 32 bits of a hash of the dtype's name, then its item size


@structure
class PayloadState(Structure):
    """The rest of an envelope's cache line in a ring, unless the payload is short enough to be stored there."""

    written_bytes: int  # the prefix of the payload that the reader may read
    # The writer times some copies, to select the fastest copy instructions: see `primitives.copying`.
    timed_bytes: int  # the prefix whose read the reader must time, or 0
    read_cost_offset: int  # where in the ring's table of copy timings the reader records that time


@structure
class RingTail(Structure):
    """The cumulative counts of envelopes and payload bytes that the reader of a ring has released."""

    envelope_count: int
    byte_count: int


# A ring is shared by one writer and one reader: a RingTail, copy timings, a cache line per envelope, and payloads.
ENVELOPE_BYTES = ctypes.sizeof(MessageEnvelope)
RING_ENVELOPE_COUNT, RING_PAYLOAD_BYTES = 256, 512 << 10
RING_COPY_TABLE_OFFSET, RING_ENVELOPES_OFFSET = PAGE_BYTES // 2, PAGE_BYTES
RING_PAYLOADS_OFFSET = RING_ENVELOPES_OFFSET + RING_ENVELOPE_COUNT * CACHE_LINE_BYTES
RING_BYTES = RING_PAYLOADS_OFFSET + RING_PAYLOAD_BYTES
EAGER_LIMIT_BYTES = RING_PAYLOAD_BYTES // 2  # a larger message is transferred only after a receive has matched it


@structure
class RingCursor(Structure):
    """The private state of a ring's writer or reader. A channel to another host uses only `envelope_count`."""

    ring_address: Address
    peer_events_address: Address  # of the futex word on which the other end sleeps
    packing_address: Address  # of EAGER_LIMIT_BYTES of private memory, in which a writer may pack a strided payload
    envelope_count: int  # written or read so far
    byte_count: int  # of the payloads written or read so far
    read_bytes: int  # the prefix of the current payload that the reader has read
    released_envelope_count: int  # the writer's cached copy of the RingTail
    released_byte_count: int


@structure
class Channel(Structure):
    """The messages to and from one rank of the job."""

    incoming: Embedded[RingCursor]
    outgoing: Embedded[RingCursor]
    is_open_for_sending: bool
    posted_request_count: int  # of the requests that wait for an envelope from this rank
    outbox: Embedded[LinkedList]  # requests with an envelope to send
    accepted_sends: Embedded[LinkedList]  # large sends within a host that have a CLEAR_TO_SEND
    finished_transfers: Embedded[LinkedList]  # large messages between hosts that the network has transferred
    busy_node: Embedded[ListNode]  # in `ProcessStruct.busy_channels` while any of the three lists above is not empty

    # Only for a rank on another host. `comm.router.Router` owns the two Python lists.
    global_rank: int
    incoming_packets: PyObject
    outgoing_packets: PyObject  # shared by all channels
    unacknowledged_bytes: int  # sent, and not yet returned in a CREDIT
    consumed_bytes: int  # received, and not yet returned in a CREDIT
    active_transfers: Embedded[LinkedList]  # large messages whose buffers the network is using
    transferred_chunk_count: int  # of large messages, as a measure of progress


@structure
class UnexpectedMessage(Structure):
    """A message that no receive has matched. The bytes object `owner` holds this structure and the payload."""

    entries: Annotated[StructArray[HashEntry], MATCH_PATTERN_COUNT]  # its hash table entry for each match pattern
    owner: PyObject
    channel: Channel
    envelope: Embedded[MessageEnvelope]
