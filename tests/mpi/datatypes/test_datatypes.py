"""Datatypes and buffer specifications, on a single rank."""

import array
import ctypes
import mmap
import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal import MPI

COMM_SELF = MPI.COMM_SELF
COUNTS, DISPLACEMENTS = st.integers(0, 3), st.lists(st.integers(-4, 8), max_size=4)


def list_byte_offsets(datatype, offsets, count, start):
    """Return the byte offsets of `count` elements at `start`. `offsets` are those of one element at offset 0."""
    return [start + index * datatype.extent + offset for index in range(count) for offset in offsets]


@st.composite
def draw_derived_datatype(draw, depth=3):
    """Return a datatype and the offsets of its bytes in packing order, computed independently of shoal."""
    if not depth:
        basic_type = draw(st.sampled_from([MPI.BYTE, MPI.SHORT, MPI.DOUBLE]))
        return basic_type, list(range(basic_type.size))
    base, offsets = draw(draw_derived_datatype(draw(st.integers(0, depth - 1))))
    count, length, stride, positions = draw(COUNTS), draw(COUNTS), draw(st.integers(-5, 5)), draw(DISPLACEMENTS)
    match draw(st.sampled_from(["vector", "hindexed", "struct", "resized"])):
        case "vector":
            blocks = [list_byte_offsets(base, offsets, length, block * stride * base.extent) for block in range(count)]
            datatype = base.Create_vector(count, length, stride)
        case "hindexed":
            lengths = [draw(COUNTS) for _ in positions]
            blocks = [list_byte_offsets(base, offsets, *block) for block in zip(lengths, positions, strict=True)]
            datatype = base.Create_hindexed(lengths, positions)
        case "struct":
            blocks = [list_byte_offsets(base, offsets, count, stride), list(range(9, 13))]
            datatype = MPI.Datatype.Create_struct([count, 1], [stride, 9], [base, MPI.INT])
        case _:
            blocks, datatype = [offsets], base.Create_resized(stride, draw(st.integers(-3, 12)))
    return datatype, [offset for block in blocks for offset in block]


@given(draw_derived_datatype(), COUNTS)
def test_a_derived_datatype_reads_and_writes_only_its_own_bytes(datatype_and_offsets, count):
    datatype, offsets = datatype_and_offsets
    positions = np.array(list_byte_offsets(datatype, offsets, count, 0), int)
    origin = -positions.min(initial=0)
    positions += origin
    memory = np.random.default_rng(0).integers(256, size=positions.max(initial=origin) + 2, dtype=np.uint8)
    message = np.empty(len(positions), np.uint8)
    assert datatype.size == len(offsets)
    assert (datatype.true_lb, datatype.true_ub) == (min(offsets, default=0), max(offsets, default=-1) + 1)
    for _ in range(2):  # the second call uses the compiled argument decoder
        message[:] = 0
        COMM_SELF.Sendrecv([memory[origin:], count, datatype], 0, 0, message)
        assert message.tolist() == memory[positions].tolist()
    if len(set(positions)) < len(positions):
        return  # MPI forbids a receive into overlapping bytes
    for _ in range(2):
        actual, expected = np.zeros((2, len(memory)), np.uint8)
        expected[positions] = message
        COMM_SELF.Sendrecv(message, 0, 0, [actual[origin:], count, datatype])
        assert actual.tolist() == expected.tolist()


def test_a_struct_is_padded_as_in_c_and_counts_the_elements_of_a_partial_message():
    struct_type = MPI.Datatype.Create_struct([1, 3], [0, 8], [MPI.DOUBLE, MPI.CHAR])
    status = MPI.Status()
    status.count = 11 + 9
    assert (struct_type.size, struct_type.extent, struct_type.true_extent) == (11, 16, 11)
    assert (status.Get_count(struct_type), status.Get_elements(struct_type)) == (MPI.UNDEFINED, 4 + 2)


@pytest.mark.parametrize(("element_count", "nbytes"), [(0, 0), (2, 9), (5, 19), (13, 37), (14, 45)])
def test_set_elements_counts_the_predefined_elements_of_a_nested_struct(element_count, nbytes):
    inner_type = MPI.Datatype.Create_struct([1, 3], [0, 8], [MPI.DOUBLE, MPI.CHAR])
    outer_type = MPI.Datatype.Create_struct([3, 1], [0, 48], [inner_type, MPI.INT]).Create_contiguous(2)
    status = MPI.Status()
    status.Set_elements(outer_type, element_count)
    assert (status.count, status.Get_elements(outer_type)) == (nbytes, element_count)


def test_a_contiguous_array_of_structs_takes_constant_memory():
    struct_type = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.DOUBLE, MPI.LONG])
    tracemalloc.start()
    try:
        assert struct_type.Create_contiguous(10**6).size == 16 * 10**6
        _, peak_bytes = tracemalloc.get_traced_memory()
        assert peak_bytes < 10**6
    finally:
        tracemalloc.stop()


def test_typestr_is_that_of_numpy():
    assert [datatype.typestr for datatype in (MPI.WCHAR, MPI.CHAR, MPI.INT.Dup())] == ["U1", "S1", "i4"]


def test_a_buffer_accepts_numpy_integers_and_slices_of_equal_length():
    memory = MPI.buffer(bytearray(b"abcd"))
    memory[0], memory[2:] = np.int64(0), b"xy"
    with pytest.raises(ValueError, match="different structures"):
        memory[:] = b"z"
    assert bytes(memory) == b"\0bxy"


def test_a_count_may_exceed_a_slice_of_a_tensor_but_not_its_storage():
    tensor = torch.zeros(4, dtype=torch.float64)
    for first_element in tensor[1:2], tensor[1:2].numpy():
        tensor.zero_()
        COMM_SELF.Sendrecv(np.ones(3), 0, 0, [first_element, 3, MPI.DOUBLE])
        assert tensor.tolist() == [0, 1, 1, 1]
        with pytest.raises(MPI.Exception, match="bytes 0 to 32 of a buffer that has 8"):
            COMM_SELF.Irecv([first_element, 4, MPI.DOUBLE])


def test_pack_and_unpack_start_at_position_and_return_the_end_position():
    subarray_type = MPI.INT.Create_subarray([3, 4], [2, 2], [1, 1])
    x, out, packed = np.arange(12, dtype="i").reshape(3, 4), np.zeros((3, 4), "i"), bytearray(20)
    assert subarray_type.Pack(x, packed, 4, COMM_SELF) == subarray_type.Unpack(packed, 4, out, COMM_SELF) == 20
    assert out.tolist() == [[0, 0, 0, 0], [0, 5, 6, 0], [0, 9, 10, 0]]


def test_datatypes_and_ops_can_be_pickled():
    column_type = pickle.loads(pickle.dumps(MPI.FLOAT.Create_vector(3, 1, 5).Create_resized(0, 4)))
    assert (column_type.size, column_type.extent, column_type.true_extent) == (12, 4, 44)
    assert pickle.loads(pickle.dumps([MPI.DOUBLE, MPI.MAX, MPI.IN_PLACE])) == [MPI.DOUBLE, MPI.MAX, MPI.IN_PLACE]


class DLPackOnlyArray:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_object_that_exports_memory_is_a_buffer():
    x = np.arange(3.0)
    outputs = [array.array("d", [0] * 3), (ctypes.c_double * 3)(), np.zeros(3), MPI.Alloc_mem(24)]
    specs = [outputs[0], outputs[1], DLPackOnlyArray(outputs[2]), [outputs[3], MPI.DOUBLE]]
    for out, spec in zip(outputs, specs, strict=True):
        COMM_SELF.Allreduce(x, spec)
        assert np.frombuffer(out).tolist() == [0, 1, 2]


def test_a_read_only_dlpack_tensor_can_only_be_sent():
    received = np.zeros(3, np.uint8)
    x, out = DLPackOnlyArray(np.frombuffer(b"abc", np.uint8)), DLPackOnlyArray(received)
    out.__dlpack__ = lambda: received.__dlpack__()  # an exporter that predates DLPack 1.0
    COMM_SELF.Sendrecv(x, 0, 0, out)
    assert received.tobytes() == b"abc"
    with pytest.raises(BufferError, match="DLPackOnlyArray is read-only"):
        COMM_SELF.Irecv(x)


def test_a_fortran_array_is_sent_in_memory_order():
    x, out = np.arange(6).reshape(2, 3), np.empty(6, int)
    for _ in range(2):  # the second call uses the compiled argument decoder
        COMM_SELF.Allgather(x, out)
        assert out.tolist() == [0, 1, 2, 3, 4, 5]
        COMM_SELF.Allgather(np.asfortranarray(x), out)
        assert out.tolist() == [0, 3, 1, 4, 2, 5]


def test_memory_on_a_device_is_rejected_without_a_crash():
    with mmap.mmap(-1, 4096) as page:
        address = MPI.Get_address(page)
        prot_none = 0  # the host cannot read this page, as it cannot read a device's memory
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), len(page), prot_none) == 0

        class DeviceArray:
            @property
            def __cuda_array_interface__(self):
                return {"data": (address, False), "typestr": "<f4", "shape": (4,)}

        with pytest.raises(BufferError, match="host memory"):
            COMM_SELF.Bcast(DeviceArray())


@pytest.mark.parametrize(
    ("spec", "error_type", "pattern"),
    [
        ({"a": 1}, TypeError, "lower-case"),
        (np.zeros(4)[::2], ValueError, "not contiguous"),
        (np.zeros(2, object), TypeError, "objects"),
        (np.zeros(2, ">i4"), KeyError, "MPI.BYTE"),
        (np.frombuffer(b"fixed", "B"), ValueError, "read-only"),
        (b"fixed", BufferError, "read-only"),
        ([np.zeros(4), 5, MPI.DOUBLE], MPI.Exception, "bytes 0 to 40 of a buffer that has 32"),
        ([bytearray(5), MPI.INT], ValueError, "cannot infer a count"),
        ([np.zeros(4), MPI.DATATYPE_NULL], MPI.Exception, "MPI_ERR_TYPE"),
    ],
)
def test_an_invalid_buffer_raises_an_error_that_gives_the_reason(spec, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        COMM_SELF.Irecv(spec)


@pytest.mark.parametrize(("nbytes", "element_count"), [(0, 0), (8, 1), (12, 2), (20, 3), (24, 4), (26, 5), (34, 6)])
def test_a_pair_type_has_two_basic_elements(nbytes, element_count):
    datatype = MPI.Datatype.Create_struct([2, 1], [0, 32], [MPI.DOUBLE_INT, MPI.SHORT])
    status = MPI.Status()
    status.Set_elements(datatype, element_count)
    assert (status.count, status.Get_elements(datatype)) == (nbytes, element_count)
    status.count = 36
    assert (status.Get_count(MPI.DOUBLE_INT), status.Get_elements(MPI.DOUBLE_INT)) == (3, 6)
    status.count = 16
    assert status.Get_elements(datatype) == MPI.UNDEFINED
