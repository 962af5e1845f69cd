"""Exchanging short blocks among H hosts in ⌈log₂ H⌉ rounds, with Bruck's algorithms.

Each rank passes its input, in a padded buffer called a frame, to its leader: the first rank of its host. In round k, a
leader sends to the leader 2**k hosts ahead in the ring, and receives from the one 2**k hosts behind. After the last
round, each leader broadcasts on its host.

Every call starts with the signature exchange, a Bruck exchange that also sums the ranks' signatures (checksums of the
call). That exchange has fixed-size frames, and receives that accept any length up to a limit. So ranks that made
different calls still complete it, and detect the mismatch before any transfer depends on their differing lengths.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from shoal.algorithms.expressions import Integer, maximum
from shoal.algorithms.schedule import EMPTY, BufferSlice, CheckSignaturesStep, ScheduleBuilder, SumSignaturesStep
from shoal.kernels.layout import LONG_TRANSFER_THRESHOLD_BYTES, WORD_BYTES

# A leader gathers a frame from each rank, so above FULL_FRAME_RANK_COUNT ranks per host, frames shrink in proportion.
FULL_FRAME_RANK_COUNT, MIN_FRAME_BYTES = 4, 256

type BlockSizes = Mapping[Any, Integer]
"""The bytes reserved for each block, by a key that the algorithm chooses. Blocks are packed in this order."""
type KeyedBlocks = dict[Any, BufferSlice]


@dataclass
class BruckPayload:
    """The data of a Bruck exchange. All fields except `inputs`, this rank's blocks, must be equal on all ranks."""

    inputs: KeyedBlocks = field(default_factory=dict)
    get_input_sizes: Callable[[int], BlockSizes] = lambda rank: {}
    combine_inputs: Callable[[KeyedBlocks], KeyedBlocks] = dict
    """Adds the steps by which a leader turns its ranks' inputs into the blocks that its host sends."""
    get_broadcast_sizes: Callable[[int], BlockSizes] = lambda host_index: {}
    """Maps a host index to the sizes of the blocks that the host sends to every host."""
    get_unicast_sizes: Callable[[int, int], BlockSizes] | None = None
    """Maps (origin, target) host indices to the sizes of the blocks that the origin sends only to the target."""


def compute_frame_bytes(builder: ScheduleBuilder) -> int:
    """Return how many bytes of input a rank can pass to its leader in the signature exchange."""
    limit_bytes = builder.limits.max_frame_bytes
    scaled_bytes = limit_bytes * FULL_FRAME_RANK_COUNT // builder.placement.max_local_size
    return min(limit_bytes, max(MIN_FRAME_BYTES, scaled_bytes))


def add_signature_exchange(builder: ScheduleBuilder, signature: BufferSlice, payload: BruckPayload) -> KeyedBlocks:
    """Add the signature exchange, which also carries `payload`. Return the blocks that arrive for this host."""
    frame_bytes = WORD_BYTES + compute_frame_bytes(builder)

    def get_frame_block_sizes(rank: int) -> BlockSizes:
        return {("signature", rank): WORD_BYTES, **payload.get_input_sizes(rank)}

    frame_blocks = {("signature", builder.rank): signature, **payload.inputs}
    blocks = _gather_at_leader(builder, frame_blocks, get_frame_block_sizes, frame_bytes)
    total = builder.allocate_scratch(WORD_BYTES)
    if builder.is_leader:
        host_signatures = builder.allocate_scratch(WORD_BYTES * builder.placement.host_count)
        signature_sizes = {("signature", rank): WORD_BYTES for rank in builder.host_ranks}
        local_signatures, _ = _pack_at_leader(builder, signature_sizes, blocks)
        builder.steps.append(SumSignaturesStep(host_signatures, local_signatures))
        blocks = payload.combine_inputs(blocks)
        _add_rounds(builder, payload, blocks, host_signatures)
        builder.steps.append(SumSignaturesStep(total, host_signatures))
    if builder.local_size == 1:
        builder.steps.append(CheckSignaturesStep(total))
        return blocks
    sizes = {"total": WORD_BYTES, **_get_sizes_from_all_hosts(builder, payload)}
    packed, blocks = _pack_at_leader(builder, sizes, blocks | {"total": total}, frame_bytes)
    # Only a fixed length is broadcast before the check, since mismatched ranks disagree on `packed.size_bytes`.
    builder.add_local_broadcast(packed.resize(frame_bytes), local_root=0)
    builder.steps.append(CheckSignaturesStep(blocks["total"]))
    builder.add_local_broadcast(packed.get_range(frame_bytes, packed.size_bytes), local_root=0)
    return blocks


def add_bruck_exchange(builder: ScheduleBuilder, payload: BruckPayload) -> KeyedBlocks:
    """Add an exchange of any size, after the signature exchange. Return the blocks that arrive for this host."""
    frame_bytes = maximum(*(sum(payload.get_input_sizes(rank).values()) for rank in builder.host_ranks))
    blocks = _gather_at_leader(builder, payload.inputs, payload.get_input_sizes, frame_bytes)
    if builder.is_leader:
        blocks = payload.combine_inputs(blocks)
        _add_rounds(builder, payload, blocks, signatures=EMPTY)
    if builder.local_size > 1:
        packed, blocks = _pack_at_leader(builder, _get_sizes_from_all_hosts(builder, payload), blocks)
        builder.add_local_broadcast(packed, local_root=0)
    return blocks


def _gather_at_leader(
    builder: ScheduleBuilder, inputs: KeyedBlocks, get_input_sizes: Callable[[int], BlockSizes], frame_bytes: Integer
) -> KeyedBlocks:
    """Gather the `inputs` of the host's ranks. Return all their blocks on the leader, and {} on other ranks."""
    if builder.local_size == 1:
        return dict(inputs)
    frames = [builder.allocate_scratch(frame_bytes) for _ in range(builder.local_size if builder.is_leader else 1)]
    _copy_blocks(builder, _assign_addresses(frames[0].address, get_input_sizes(builder.rank)), inputs)
    empty_blocks = [frames[0].resize(0)] * builder.local_size
    outputs = frames if builder.is_leader else empty_blocks
    builder.add_local_call("gather", [frames[0], *empty_blocks[1:]], outputs, frame_bytes, root=0)
    blocks: KeyedBlocks = {}
    if builder.is_leader:
        for rank, frame in zip(builder.host_ranks, frames, strict=True):
            blocks |= _assign_addresses(frame.address, get_input_sizes(rank))
    return blocks


def _add_rounds(builder: ScheduleBuilder, payload: BruckPayload, blocks: KeyedBlocks, signatures: BufferSlice) -> None:
    """Add the steps of a leader's rounds, and insert the received blocks into `blocks`.

    `signatures` is EMPTY or has one word per host. Word 0 is this host's signature sum. The rounds write the others.
    """
    placement, host_index, host_count = builder.placement, builder.host_index, builder.placement.host_count
    for distance in placement.list_round_distances():
        header_bytes = 0 if signatures.is_always_empty else WORD_BYTES * min(distance, host_count - distance)
        send_sizes = _get_message_sizes(payload, host_count, host_index, distance)
        recv_sizes = _get_message_sizes(payload, host_count, host_index - distance, distance)
        capacity_bytes = builder.limits.bruck_message_bytes if header_bytes else sum(recv_sizes.values())
        # With signatures, a send may be shorter than its receive, which a transport allows only for short transfers.
        assert header_bytes + builder.limits.bruck_message_bytes < LONG_TRANSFER_THRESHOLD_BYTES
        send_buffer = builder.allocate_scratch(header_bytes + sum(send_sizes.values()))
        recv_buffer = builder.allocate_scratch(header_bytes + capacity_bytes)
        builder.add_copy(send_buffer.resize(header_bytes), signatures)
        payload_bytes = _copy_blocks(builder, _assign_addresses(send_buffer.address + header_bytes, send_sizes), blocks)
        builder.add_receive(placement.get_leader(host_index - distance), recv_buffer)
        builder.add_send(placement.get_leader(host_index + distance), send_buffer.resize(header_bytes + payload_bytes))
        builder.add_wait()
        builder.add_copy(signatures.get_range(WORD_BYTES * distance, header_bytes), recv_buffer.resize(header_bytes))
        blocks |= _assign_addresses(recv_buffer.address + header_bytes, recv_sizes)


def _get_message_sizes(payload: BruckPayload, host_count: int, sender: int, distance: int) -> BlockSizes:
    """Return the sizes of the blocks that host index `sender` sends to the host `distance` ahead."""
    sizes: dict[Any, Integer] = {}
    for offset in range(min(distance, host_count - distance)):
        sizes.update(payload.get_broadcast_sizes((sender - offset) % host_count))
    if payload.get_unicast_sizes:
        # A block takes one hop for each set bit of its total distance, the lowest bit first.
        for total_distance in range(distance, host_count):
            if total_distance & distance:
                origin = sender - total_distance % distance
                sizes.update(payload.get_unicast_sizes(origin % host_count, (origin + total_distance) % host_count))
    return sizes


def _get_sizes_from_all_hosts(builder: ScheduleBuilder, payload: BruckPayload) -> BlockSizes:
    sizes: dict[Any, Integer] = {}
    for host_index in range(builder.placement.host_count):
        sizes.update(payload.get_broadcast_sizes(host_index))
        if payload.get_unicast_sizes:
            sizes.update(payload.get_unicast_sizes(host_index, builder.host_index))
    return sizes


def _pack_at_leader(
    builder: ScheduleBuilder, sizes: BlockSizes, blocks: KeyedBlocks, min_bytes: int = 0
) -> tuple[BufferSlice, KeyedBlocks]:
    """Allocate a buffer for `sizes`, into which the leader copies `blocks`. Return the buffer and its slices."""
    total_bytes = sum(sizes.values())
    packed = builder.allocate_scratch(maximum(min_bytes, total_bytes)).resize(total_bytes)
    targets = _assign_addresses(packed.address, sizes)
    if builder.is_leader:
        _copy_blocks(builder, targets, blocks)
    return packed, targets


def _assign_addresses(address: Integer, sizes: BlockSizes) -> KeyedBlocks:
    blocks = {}
    for key, size_bytes in sizes.items():
        blocks[key] = BufferSlice(address, size_bytes)
        address += size_bytes
    return blocks


def _copy_blocks(builder: ScheduleBuilder, targets: KeyedBlocks, sources: KeyedBlocks) -> Integer:
    """Copy `sources` to the consecutive `targets`. Return the bytes used: the last block may not fill its target."""
    offset: Integer = 0
    used_bytes: Integer = 0
    for key, target in targets.items():
        builder.add_copy(target, sources[key])
        used_bytes = offset + sources[key].size_bytes
        offset += target.size_bytes
    return used_bytes
