"""Recording each call's input for `--record`, and finding non-finite values in it for `--check-finite`.

Every kernel here needs the GIL, and borrows its arguments unless stated. Calls into Python let other threads run, so a
call's record entry is built on the stack, and appended in one step. `check_finite` and `extend_files` fail the group on
an error.

An input is hashed in up to MAX_BLOCK_COUNT equal blocks, so that a comparison of two runs can locate a difference. They
are unrelated to a collective's per-rank `comm.blocks`. `request.kind` is below SEND for a collective, from SEND for a
send, and from RECV for a receive.
"""

import ctypes
from typing import cast

import numpy as np
from numba import types

from shoal.kernels.collectives.blocks import copy_input, get_plan, sum_input_bytes
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    decref,
    discard_result,
    get_bytes_data,
    get_none,
    get_size,
    has_type_flag,
    release_gil_if_large,
    restore_gil,
)
from shoal.kernels.layout import (
    ANY_TAG,
    CHECKSUM_MULTIPLIER,
    DESCRIPTOR_CACHE_LENGTH,
    MAX_BLOCK_COUNT,
    MAYBE_PICKLE,
    NOT_RECORDED,
    OBJECTS,
    OK,
    RAISED,
    RECV,
    SEND,
    WORD_BYTES,
    Address,
    CachedDescriptor,
    InputRecorderStruct,
    PyObject,
    RecordEntry,
    RequestStruct,
    StatusCode,
    WordArray,
)
from shoal.kernels.primitives.clock import read_clock
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.primitives.float_summary import begin_summary, end_summary, extend_summary
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.primitives.packing import pack_buffer
from shoal.kernels.primitives.rounding import divide_rounding_up
from shoal.kernels.toolchain.declarations import external, kernel
from shoal.kernels.toolchain.intrinsics import (
    allocate_stack_words,
    copy_fixed,
    declare_indirect_call,
    fill_zeros,
    store_release,
)
from shoal.kernels.upcalls import RecorderUpcalls, bind_upcall

ENTRY_BYTES, DESCRIPTOR_BYTES = ctypes.sizeof(RecordEntry), ctypes.sizeof(CachedDescriptor)
CHECKSUM_OFFSET = ENTRY_BYTES - WORD_BYTES
PICKLE_PREFIX = 0x950480  # the opcodes PROTO 4 and FRAME, little-endian
PICKLE_PREFIX_MASK = 0xFFFEFF  # ignores the lowest bit of the protocol, so that PROTO 5 matches too
call_hash_function = declare_indirect_call(3, types.int64)
cache_descriptor = bind_upcall(RecorderUpcalls.cache_descriptor)
compute_value_digest = bind_upcall(RecorderUpcalls.compute_value_digest)
check_finite = bind_upcall(RecorderUpcalls.check_finite)
extend_files = bind_upcall(RecorderUpcalls.extend_files)


@external
def PyLong_AsUnsignedLongMask(value: PyObject) -> int: ...


@kernel
def find_descriptor(recorder: InputRecorderStruct, request: RequestStruct, descriptor: CachedDescriptor) -> StatusCode:
    """Fill `descriptor` with the cached description of the request's call, group and call site."""
    key = mix_words(start_digest(cast(int, request.plan)), request.comm.context)
    key = mix_words(mix_words(key, cast(int, request.call_site_code)), request.call_site_instruction)
    cache_index = (key >> 8) & (DESCRIPTOR_CACHE_LENGTH - 1)
    while recorder.descriptors[cache_index].key != key:
        if discard_result(cache_descriptor(recorder, request, key, cache_index)) == RAISED:
            return RAISED
    copy_fixed(cast(Address, descriptor), cast(Address, recorder.descriptors[cache_index]), DESCRIPTOR_BYTES)
    return OK


@kernel
def hash_blocks(
    recorder: InputRecorderStruct,
    descriptor: CachedDescriptor,
    entry: RecordEntry,
    digests: WordArray[int],
    address: Address,
) -> None:
    """Summarize the `entry.element_count` elements at `address` in `entry`, and store each block's digest."""
    size_bytes = entry.element_count * descriptor.itemsize
    block_length = max(divide_rounding_up(entry.element_count, MAX_BLOCK_COUNT), descriptor.min_block_length)
    end_address, block_count = address + size_bytes, 0
    is_writing = recorder.is_writing  # read before the GIL is released
    thread_state = release_gil_if_large(size_bytes)
    begin_summary(entry)
    while address < end_address:
        block_bytes = min(block_length * descriptor.itemsize, end_address - address)
        extend_summary(entry, descriptor, address, block_bytes)
        if is_writing:  # the block's index is the hash's seed
            digests[block_count] = call_hash_function(recorder.hash_function, address, block_bytes, block_count)
            entry.digest = np.uint64(entry.digest) + np.uint64(digests[block_count])  # type: ignore[assignment]
            block_count += 1
        address += block_bytes
    end_summary(entry, descriptor)
    restore_gil(thread_state)
    entry.stored_digest_count = block_count if block_count > 1 else 0


@kernel
def append_entry(request: RequestStruct, entry: RecordEntry, digests: WordArray[int]) -> StatusCode:
    """Append `entry` and its block digests to the mapped files, where they persist even if the process is killed."""
    recorder = request.comm.process.input_recorder
    digest_bytes = entry.stored_digest_count * WORD_BYTES
    while recorder.is_writing and (
        recorder.entry_address + ENTRY_BYTES > recorder.entry_end_address
        or recorder.digest_address + digest_bytes > recorder.digest_end_address
    ):
        if discard_result(extend_files(recorder, request)) == RAISED:
            return RAISED
    if not recorder.is_writing:
        return OK
    entry.time_ns = read_clock() + recorder.epoch_offset_ns
    checksum = np.uint64(1)
    for index in range(CHECKSUM_OFFSET // WORD_BYTES):
        word = cast(WordArray[int], entry)[index]
        cast(WordArray[int], recorder.entry_address)[index] = word
        checksum = checksum * np.uint64(CHECKSUM_MULTIPLIER) + np.uint64(word)
    if digest_bytes:
        copy_bytes(recorder.digest_address, cast(Address, digests), digest_bytes)
    store_release(recorder.entry_address + CHECKSUM_OFFSET, cast(int, np.int64(checksum)))
    recorder.digest_address += digest_bytes
    recorder.entry_address += ENTRY_BYTES
    return OK


@kernel
def record_input(request: RequestStruct, address: Address, size_bytes: int) -> StatusCode:
    """Record and check the current call of `request`, whose input is the contiguous memory at `address`."""
    recorder, plan = request.comm.process.input_recorder, get_plan(request.plan)
    descriptor, entry = cast(CachedDescriptor, allocate_stack_words()), cast(RecordEntry, allocate_stack_words())
    digests: WordArray[int] = allocate_stack_words()
    if find_descriptor(recorder, request, descriptor) == RAISED:
        return RAISED
    # Call 0 initializes its group and has no entry, but `find_descriptor` has registered the group, in creation order.
    if descriptor.mode == NOT_RECORDED or (request.kind < SEND and request.comm.call_index == 0):
        return OK
    fill_zeros(cast(Address, entry), ENTRY_BYTES)
    entry.descriptor_index, entry.call_index = descriptor.descriptor_index, request.comm.call_index
    if request.kind >= SEND:
        entry.peer, entry.call_index = request.peer, request.post_index
        entry.tag = ANY_TAG if plan.is_internal else request.tag  # an internal tag is an arbitrary ID
    if request.kind >= RECV:
        entry.element_count = request.nbytes // descriptor.itemsize
        return append_entry(request, entry, digests)
    may_be_pickle = descriptor.mode == MAYBE_PICKLE and size_bytes >= WORD_BYTES
    if descriptor.mode == OBJECTS or (
        may_be_pickle and cast(WordArray[int], address)[0] & PICKLE_PREFIX_MASK == PICKLE_PREFIX
    ):
        digest = compute_value_digest(recorder, request, address, size_bytes)
        if not digest:
            return RAISED
        has_digest = digest != get_none()
        entry.digest = PyLong_AsUnsignedLongMask(digest) if has_digest else 0
        decref(digest)
        if has_digest:
            return append_entry(request, entry, digests)
    if request.kind < SEND and plan.has_per_rank_input:
        for rank in range(plan.size):
            entry.counts_digest = mix_words(entry.counts_digest + 1, request.comm.blocks[rank].send_bytes)
    entry.element_count = size_bytes // descriptor.itemsize
    hash_blocks(recorder, descriptor, entry, digests, address)
    if append_entry(request, entry, digests) == RAISED:
        return RAISED
    if entry.non_finite_count and recorder.checks_finite:
        return discard_result(check_finite(recorder, request, address, size_bytes))
    return OK


@kernel
def record_copied_input(request: RequestStruct, input_copy: PyObject) -> StatusCode:
    """Call `record_input` on the bytes object `input_copy`. Steals that reference, which is NULL after an error."""
    if not input_copy:
        return RAISED
    status = record_input(request, get_bytes_data(input_copy), get_size(input_copy))
    decref(input_copy)
    return status


@kernel
def record_collective(request: RequestStruct, x: PyObject) -> StatusCode:
    """Record the collective whose input `x` has been divided into the per-rank `request.comm.blocks`."""
    plan, blocks = get_plan(request.plan), request.comm.blocks
    if request.strided_view and plan.reads_input:
        return record_copied_input(request, pack_buffer(request.input_buffer))
    if x and has_type_flag(x, LIST_SUBCLASS):
        return record_copied_input(request, copy_input(plan, blocks))
    return record_input(request, blocks[0].send_address, sum_input_bytes(plan, blocks))


@kernel
def record_message(request: RequestStruct) -> StatusCode:
    """Record a send before it is posted, or a receive that has succeeded."""
    if request.kind < RECV and request.strided_view:
        return record_copied_input(request, pack_buffer(request.input_buffer))
    return record_input(request, request.buffer_address, request.nbytes)
