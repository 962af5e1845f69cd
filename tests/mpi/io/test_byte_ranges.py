"""Byte ranges, file views and the transfers of one rank, against the list of the individual bytes that they cover."""

import ctypes
import errno
import itertools
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import MPI
from shoal.mpi.io import descriptor
from shoal.mpi.io.byte_ranges import ByteRanges, compute_union
from shoal.mpi.io.view import FileView
from tests.support.reference_counts import assert_no_leaks

GAPS_AND_LENGTHS = st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9)), min_size=1, max_size=12)


def create_ranges(gaps_and_lengths):
    gaps, lengths = np.array(gaps_and_lengths).T
    return ByteRanges(np.cumsum(gaps + lengths) - lengths, lengths)


def list_offsets(ranges, base_offset=0):
    return [base_offset + offset + index for offset, length in ranges.table.tolist() for index in range(length)]


@given(st.lists(GAPS_AND_LENGTHS, min_size=1, max_size=3))
def test_a_union_has_each_byte_once_and_no_adjacent_ranges(range_lists):
    operands = [*map(create_ranges, range_lists)]
    union = compute_union(operands)
    assert list_offsets(union) == sorted({offset for operand in operands for offset in list_offsets(operand)})
    assert (union.offsets[1:] > (union.offsets + union.lengths)[:-1]).all()


@given(GAPS_AND_LENGTHS, st.integers(0, 5), st.integers(0, 100), st.integers(1, 100), st.integers(0, 400))
def test_a_view_repeats_its_filetype(gaps_and_lengths, padding_bytes, position, size_bytes, file_bytes):
    tile = create_ranges(gaps_and_lengths)
    extent = tile.end_offset + padding_bytes
    view = FileView(
        3, MPI.BYTE, MPI.BYTE.Create_hindexed(tile.lengths, tile.offsets).Create_resized(0, extent), "native"
    )
    visible_offsets = np.add.outer(3 + extent * np.arange(400), list_offsets(tile)).ravel()
    offset, ranges = view.locate_access(position, size_bytes)
    actual = list_offsets(ranges, offset) if ranges else list(range(offset, offset + size_bytes))
    assert actual == visible_offsets[position : position + size_bytes].tolist()
    assert view.compute_end_offset(file_bytes) == np.count_nonzero(visible_offsets < file_bytes)


def make_short_system_call(address):
    """Wrap the pread or pwrite at `address` in a C function that alternates EINTR with a transfer of up to 3 bytes."""
    function_type = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5, use_errno=True)
    is_interrupted = itertools.cycle([True, False])

    def transfer_bytes(file_descriptor, data, size_bytes, offset):
        if next(is_interrupted):
            ctypes.set_errno(errno.EINTR)
            return -1
        return function_type(address)(file_descriptor, data, min(size_bytes, 3), offset)

    return function_type(transfer_bytes)


@given(GAPS_AND_LENGTHS, st.integers(0, 150), st.sampled_from([0, 10, 100]))
def test_short_system_calls_are_resumed_and_a_read_stops_at_the_end(
    tmp_path, gaps_and_lengths, file_bytes, sieving_threshold_bytes
):
    ranges, path = create_ranges(gaps_and_lengths), tmp_path / "file"
    functions = {name: make_short_system_call(getattr(descriptor, name)) for name in ("_PREAD", "_PWRITE")}
    path.write_bytes(bytes([255]) * 300)
    packed, expected = np.arange(ranges.total_bytes, dtype=np.uint8), np.full(300, 255, np.uint8)
    expected[list_offsets(ranges, 2)] = packed
    file = descriptor.FileDescriptor(str(path), os.O_RDWR, spans_hosts=False, timeout_seconds=1)
    received = np.full_like(packed, 254)
    with pytest.MonkeyPatch.context() as patch:
        for name, function in functions.items():
            patch.setattr(descriptor, name, ctypes.cast(function, ctypes.c_void_p).value)
        patch.setattr(descriptor, "SIEVING_CHUNK_BYTES", 30)
        patch.setattr(descriptor, "SIEVING_THRESHOLD_BYTES", sieving_threshold_bytes)
        assert file.write(2, ranges, packed) == len(packed)
        assert path.read_bytes() == expected.tobytes()
        file.resize(file_bytes)
        read_bytes = file.read(2, ranges, received)
    assert read_bytes == sum(offset < file_bytes for offset in list_offsets(ranges, 2))
    assert received.tolist() == [*packed[:read_bytes], *[254] * (len(packed) - read_bytes)]


def test_the_scatter_loop_leaks_no_references():
    ranges, packed, unpacked = create_ranges([(1, 2), (3, 4)]), np.arange(7, dtype=np.uint8), np.zeros(10, np.uint8)
    assert_no_leaks(lambda: ranges.scatter_bytes(packed, 1, unpacked), ranges.table, unpacked, packed)
    assert unpacked.tolist() == [0, 1, 2, 0, 0, 0, 3, 4, 5, 6]
