"""The validation of RMA accesses and epochs on a single rank, in Python and in compiled code.

Python validates the first access of each format and caches a plan, with which compiled code makes later accesses.
"""

import array
import ctypes

import numpy as np
import pytest

from shoal import MPI
from tests.support.reference_counts import assert_no_leaks

STRIDED_TYPE, DESCENDING_TYPE = MPI.LONG.Create_vector(2, 1, 3), MPI.LONG.Create_vector(2, 1, -1)


@pytest.fixture
def window():
    """A window of 4 integers inside a larger array, whose values the test must leave unchanged."""
    memory = np.arange(12)
    window = MPI.Win.Create(memory[4:8], 8)
    yield window
    window.Free()
    assert memory.tolist() == list(range(12))


@pytest.mark.parametrize(
    ("call", "error_class"),
    [
        (lambda window, x: window.Put(x, 0, 3), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Put(x, 0, 2**61), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Get(x, 0, 2**70), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Put(x, 0, (1, 1, STRIDED_TYPE)), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Put(x, 0, (0, 1, DESCENDING_TYPE)), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Accumulate(x, 0, 3), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Fetch_and_op(x[:1], x[1:], 0, 4), MPI.ERR_RMA_RANGE),
        (lambda window, x: window.Put(x, 0, -1), MPI.ERR_DISP),
        (lambda window, x: window.Put(x, 0, (0, -1)), MPI.ERR_COUNT),
        (lambda window, x: window.Put(x, 0, (0, 1)), MPI.ERR_TRUNCATE),
        (lambda window, x: window.Get(x, 0, (0, 3)), MPI.ERR_TRUNCATE),
        (lambda window, x: window.Get_accumulate(x, x[:1].copy(), 0), MPI.ERR_TRUNCATE),
        (lambda window, x: window.Put([x, 3], 0), MPI.ERR_BUFFER),
        (lambda window, x: window.Put(x, 1), MPI.ERR_RANK),
        (lambda window, x: window.Put(x, MPI.ANY_SOURCE), MPI.ERR_RANK),
        (lambda window, x: window.Accumulate(x, 0, (0, 2, MPI.DOUBLE)), MPI.ERR_TYPE),
        (lambda window, x: window.Accumulate(x, 0, op=MPI.MAXLOC), MPI.ERR_OP),
        (lambda window, x: window.Accumulate(x, 0, op=MPI.Op.Create(print)), MPI.ERR_OP),
        (lambda window, x: window.Lock(0), MPI.ERR_RMA_SYNC),
        (lambda window, x: window.Start(window.group), MPI.ERR_RMA_SYNC),
        (lambda window, x: window.Complete(), MPI.ERR_RMA_SYNC),
        (lambda window, x: window.Wait(), MPI.ERR_RMA_SYNC),
        (lambda window, x: window.Post(MPI.GROUP_NULL), MPI.ERR_GROUP),
        (lambda window, x: window.Start(MPI.GROUP_NULL), MPI.ERR_GROUP),
        (lambda window, x: window.Lock(0, 7), MPI.ERR_LOCKTYPE),
        (lambda window, x: window.Flush(1), MPI.ERR_RANK),
        (lambda window, x: MPI.Win().Put(x, 0), MPI.ERR_WIN),
        (lambda window, x: MPI.Win.Allocate(-1), MPI.ERR_SIZE),
        (lambda window, x: MPI.Win.Allocate(8, 0), MPI.ERR_DISP),
    ],
)
def test_an_invalid_call_raises_and_changes_no_memory(window, call, error_class):
    values, zeros, x = np.array([4, 5]), np.zeros(2, int), np.full(2, -1)
    window.Lock(0)
    window.Put(values, 0)  # these cache plans that the invalid call could match
    window.Get(values, 0)
    window.Put(np.array([4, 7]), 0, (0, 1, STRIDED_TYPE))
    window.Accumulate(zeros, 0)
    window.Get_accumulate(zeros, values, 0)
    window.Fetch_and_op(zeros[:1], values[:1], 0)
    with pytest.raises(MPI.Exception) as exception_info:
        call(window, x)
    window.Unlock(0)
    assert (exception_info.value.error_class, x.tolist()) == (error_class, [-1, -1])


@pytest.mark.parametrize(
    "close_epoch",
    [
        lambda window: window.Fence(MPI.MODE_NOSUCCEED),
        lambda window: (window.Lock(0), window.Unlock(0)),
        lambda window: (window.Lock_all(MPI.MODE_NOCHECK), window.Unlock_all()),
        lambda window: (window.Post(window.group), window.Start(window.group), window.Complete(), window.Wait()),
    ],
)
def test_an_access_outside_an_epoch_raises(window, close_epoch):
    window.Fence()
    window.Put(np.array([4]), 0)
    close_epoch(window)
    for call in (lambda: window.Put(np.array([-1]), 0), lambda: window.Unlock(0)):
        with pytest.raises(MPI.Exception) as exception_info:
            call()
        assert exception_info.value.error_class == MPI.ERR_RMA_SYNC


@pytest.mark.parametrize(
    "make_buffer",
    [
        lambda code, value: array.array(code, [value]),
        lambda code, value: np.array([value], code)[:],
        lambda code, value: {"i": ctypes.c_int, "f": ctypes.c_float}[code](value),
    ],
)
def test_compiled_accesses_read_the_element_type_from_any_buffer(make_buffer, monkeypatch):
    window = MPI.Win.Allocate(8, 4)
    window.Fence()
    for _ in range(2):
        for displacement, code in enumerate("if"):
            window.Accumulate(make_buffer(code, 3), 0, displacement)
        monkeypatch.setattr("shoal.mpi.rma.window.run_access", lambda *_: pytest.fail("the plan was not cached"))
    assert np.frombuffer(window, "i,f").tolist() == [(6, 6.0)]


def test_a_destination_may_be_longer_than_its_source_and_no_op_ignores_its_origin():
    window, result = MPI.Win.Create(memory := np.arange(4), 8), np.full(3, -1)
    window.Fence()
    for _ in range(2):
        window.Accumulate(np.array([10]), 0, (0, 1, STRIDED_TYPE))
        window.Get(result, 0, (2, 2))
        window.Put(None, MPI.PROC_NULL)
    assert (memory.tolist(), result.tolist()) == ([20, 1, 2, 3], [2, 3, -1])
    for origin in [None, [None, 0, MPI.DATATYPE_NULL]] * 2:
        result[:] = -1
        window.Get_accumulate(origin, result, 0, (1, 3, MPI.LONG), MPI.NO_OP)
        assert result.tolist() == [1, 2, 3]


def test_one_buffer_may_be_both_the_origin_and_the_result():
    window = MPI.Win.Create(memory := np.array([100]), 8)
    window.Fence()
    for expected in (100, 103, 106):
        window.Fetch_and_op(value := np.array([3]), value, 0)
        assert (value[0], memory[0]) == (expected, expected + 3)


def test_the_target_datatype_may_be_a_type_code():
    window = MPI.Win.Create(memory := np.zeros(3, "i"), 4)
    window.Fence()
    for index in range(3):
        window.Put(np.array([index + 1], "i"), 0, (index, 1, "i4"))
    assert memory.tolist() == [1, 2, 3]


def test_a_repeated_post_or_start_raises_and_leaves_the_epoch_open(window):
    group = window.group
    for _ in range(2):
        for open_epoch in (window.Post, window.Start):
            open_epoch(group)
            with pytest.raises(MPI.Exception, match="epoch is already open"):
                open_epoch(group)
        assert window.Test() is False
        window.Complete()
        assert window.Test() is True


def test_the_entry_points_leak_no_references(window):
    zero, result, text = np.zeros(1, int), array.array("l", [0]), "not a number"
    strided_buffer, group = np.zeros(4, int), window.group

    def make_valid_calls():
        window.Lock(0)
        window.Get([result, MPI.LONG], 0, [0, 1, MPI.LONG])
        window.Rput(result, 0).Wait()
        window.Fetch_and_op(zero, result, 0)
        window.Compare_and_swap(zero, zero, result, 0)
        window.Accumulate(zero, 0, (0, 1, STRIDED_TYPE))
        window.Get([strided_buffer, 1, STRIDED_TYPE], 0, (0, 1, STRIDED_TYPE))
        window.Flush(0)
        window.Unlock(0)
        window.Post(group), window.Start(group), window.Complete(), window.Wait()

    objects = strided_buffer, strided_buffer.dtype, zero, result, text, MPI.LONG, MPI.SUM, window._window
    objects += group, window._window.translate_group(group)
    assert_no_leaks(make_valid_calls, *objects)
    assert_no_leaks(lambda: window.Post(text), *objects, raises=TypeError)
    window.Lock(0)
    assert_no_leaks(lambda: window.Start(group), *objects, raises=MPI.Exception)
    window.Unlock(0)
    window.Fence()
    assert_no_leaks(lambda: window.Fetch_and_op(zero, result, 0, 4), *objects, raises=MPI.Exception)
    assert_no_leaks(lambda: window.Get(result, 0, (0, text)), *objects, raises=TypeError)
    assert_no_leaks(lambda: window.Lock(text, text), *objects, raises=TypeError)
    result.append(0)  # raises BufferError if `result` is still exported


def test_creating_a_window_rejects_a_comm_or_an_info_of_another_type():
    with pytest.raises(TypeError, match=r"info must be an MPI\.Info, not Intracomm"):
        MPI.Win.Allocate(8, 8, MPI.COMM_SELF)
    with pytest.raises(TypeError, match=r"comm must be an MPI\.Intracomm, not NoneType"):
        MPI.Win.Allocate(8, comm=None)
