"""The hierarchical algorithm, for a large broadcast or all-gather. Each byte enters each cache domain only once.

A cache domain is a set of ranks that are bound to one last-level cache or NUMA node. Each chunk of the data takes two
steps (rounds). In step one, a rank reads the writers of its own domain directly, and copies one stripe (an equal share)
of every other writer's chunk to its next slot, a buffer in shared memory. In step two, the rank reads all the stripes
from the ranks of its domain. Nothing here needs the GIL.
"""

from shoal.kernels.collectives.chunks import copy_to_output, get_chunk_bytes, locate_chunk, try_copy_chunk, write_input
from shoal.kernels.collectives.slots import get_slot_address
from shoal.kernels.layout import (
    CACHE_LINE_BYTES,
    FROM_ROOT,
    SLOT_PAYLOAD_BYTES,
    Address,
    PlanStruct,
    SharedMemoryStruct,
)
from shoal.kernels.primitives.copying import copy_from_peer
from shoal.kernels.primitives.rounding import divide_rounding_up, round_down, round_up
from shoal.kernels.toolchain.declarations import kernel


@kernel
def is_in_own_domain(state: SharedMemoryStruct, rank: int) -> bool:
    return state.placements[rank].cache_domain == state.placements[state.rank].cache_domain


@kernel
def load_cache_domains(state: SharedMemoryStruct) -> None:
    """Set `domain_ranks`, `domain_size`, `domain_index` and `min_domain_size` from `state.placements`."""
    state.min_domain_size, state.domain_size = state.size, 0
    for rank in range(state.size):
        domain, member_count = state.placements[rank].cache_domain, 0
        for peer in range(state.size):
            member_count += state.placements[peer].cache_domain == domain
        state.min_domain_size = min(state.min_domain_size, member_count if domain else 1)  # 0: not bound
        if rank == state.rank:
            state.domain_index = state.domain_size
        if is_in_own_domain(state, rank):
            state.domain_ranks[state.domain_size] = rank
            state.domain_size += 1


@kernel
def get_stripe_capacity(state: SharedMemoryStruct, plan: PlanStruct) -> int:
    """Return the capacity in bytes that a slot reserves for the stripe of each writer."""
    writer_count = 1 if plan.pattern == FROM_ROOT else state.size
    return round_down(SLOT_PAYLOAD_BYTES // writer_count, CACHE_LINE_BYTES)


@kernel
def compute_hierarchical_chunk_bytes(state: SharedMemoryStruct, plan: PlanStruct) -> int:
    return min(SLOT_PAYLOAD_BYTES, get_stripe_capacity(state, plan) * state.min_domain_size)


@kernel
def get_stripe_address(state: SharedMemoryStruct, plan: PlanStruct, proxy_rank: int, writer: int) -> Address:
    """Return the address of the stripe of `writer`'s current chunk in the second step's slot of `proxy_rank`."""
    slot_address = get_slot_address(state, proxy_rank, state.sequence_number + 1 - (state.step_index & 1))
    stripe_offset = 0 if plan.pattern == FROM_ROOT else writer * get_stripe_capacity(state, plan)
    return slot_address + CACHE_LINE_BYTES + stripe_offset


@kernel
def write_hierarchical_step(state: SharedMemoryStruct) -> None:
    if state.step_index & 1 == 0:
        write_input(state)


@kernel
def read_hierarchical_step(state: SharedMemoryStruct, plan: PlanStruct) -> bool:
    """Read the peers' slots. Return False if a chunk is in memory that is not mapped yet: the caller must retry."""
    is_first_step = state.step_index & 1 == 0
    for writer in range(state.size):
        chunk_bytes = get_chunk_bytes(state, state.blocks[writer].recv_bytes)
        if not chunk_bytes:
            continue
        stripe_bytes = round_up(divide_rounding_up(chunk_bytes, state.domain_size), CACHE_LINE_BYTES)
        if is_in_own_domain(state, writer):
            if is_first_step and not try_copy_chunk(state, writer):
                return False
        elif is_first_step:
            source, offset = locate_chunk(state, writer, chunk_bytes), state.domain_index * stripe_bytes
            if not source:
                return False
            target = get_stripe_address(state, plan, state.rank, writer)
            copy_from_peer(target, source + offset, max(0, min(stripe_bytes, chunk_bytes - offset)))
        else:
            output = state.blocks[writer].recv_address + state.chunk_offset
            for offset in range(0, chunk_bytes, stripe_bytes):
                source = get_stripe_address(state, plan, state.domain_ranks[offset // stripe_bytes], writer)
                copy_to_output(state, writer, output + offset, source, min(stripe_bytes, chunk_bytes - offset))
    return True
