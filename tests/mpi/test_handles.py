"""Groups, topologies, attributes, errors and unsupported features, on a single rank."""

import pickle

import numpy as np
import pytest

import shoal
from shoal import MPI
from shoal.mpi.errors import convert_error

COMM_SELF = MPI.COMM_SELF


@pytest.mark.parametrize(
    ("rank_count", "dims", "expected"),
    [(12, 2, [4, 3]), (72, 2, [9, 8]), (7, 3, [7, 1, 1]), (24, [0, 2, 0], [4, 2, 3]), (1, 0, []), (360, 3, [10, 6, 6])],
)
def test_compute_dims_balances_the_dimensions(rank_count, dims, expected):
    assert MPI.Compute_dims(rank_count, dims) == expected


def test_attributes_are_copied_and_deleted_by_their_keys_callbacks():
    deleted_values = []
    doubling_keyval = MPI.Comm.Create_keyval(
        lambda comm, key, value: 2 * value, lambda comm, key, value: deleted_values.append(value)
    )
    uncopied_keyval = MPI.Comm.Create_keyval()
    comm = COMM_SELF.Dup()
    comm.Set_attr(doubling_keyval, 5)
    comm.Set_attr(uncopied_keyval, "not copied")
    duplicate = comm.Dup()
    assert (duplicate.Get_attr(doubling_keyval), duplicate.Get_attr(uncopied_keyval)) == (10, None)
    duplicate.Free()
    comm.Set_attr(doubling_keyval, 6)
    comm.Free()
    assert deleted_values == [10, 5, 6]
    assert comm == MPI.COMM_NULL


def test_info_is_a_mapping():
    info = MPI.Info.Create({"a": "1"})
    info["b"] = "2"
    copy = pickle.loads(pickle.dumps(info))
    info.Delete("a")
    assert (info.items(), dict(copy), len(MPI.INFO_NULL)) == ([("b", "2")], {"a": "1", "b": "2"}, 0)
    assert copy.popitem() == ("b", "2")


def test_buffers_compare_by_identity():
    first, second = MPI.buffer(b"ab"), MPI.buffer(b"cd")
    assert (first == second, first != second, first == first) == (False, True, True)


@pytest.mark.parametrize(
    ("call", "error_class"),
    [
        (lambda x: COMM_SELF.Send(x, 1), MPI.ERR_RANK),
        (lambda x: COMM_SELF.Send(x, MPI.ANY_SOURCE), MPI.ERR_RANK),
        (lambda x: COMM_SELF.Isend(x, 0, MPI.ANY_TAG), MPI.ERR_TAG),
        (lambda x: COMM_SELF.Irecv(x, 0, -5), MPI.ERR_TAG),
        (lambda x: COMM_SELF.Bcast(x, 1), MPI.ERR_ROOT),
        (lambda x: COMM_SELF.bcast(x, -1), MPI.ERR_ROOT),
        (lambda x: COMM_SELF.Allreduce(MPI.IN_PLACE, x, MPI.BAND), MPI.ERR_OP),
        (lambda x: COMM_SELF.Allreduce(MPI.IN_PLACE, x, MPI.OP_NULL), MPI.ERR_OP),
        (lambda x: COMM_SELF.Allgather(x, x[:1].copy()), MPI.ERR_TRUNCATE),
        (lambda x: COMM_SELF.Sendrecv(x, 0, 0, x[:1].copy()), MPI.ERR_TRUNCATE),
        (lambda x: COMM_SELF.Alltoallv([x, [-1]], x), MPI.ERR_COUNT),
        (lambda x: COMM_SELF.Create_cart([2]), MPI.ERR_ARG),
        (lambda x: COMM_SELF.group.Incl([1]), MPI.ERR_RANK),
        (lambda x: COMM_SELF.group.Range_incl([(1, 0, 1)]), MPI.ERR_ARG),
        (lambda x: COMM_SELF.group.Range_incl([(0, 2**31 - 1, 1)]), MPI.ERR_RANK),
        (lambda x: COMM_SELF.Create_graph([3], [0]), MPI.ERR_TOPOLOGY),
        (lambda x: COMM_SELF.Split_type(77), MPI.ERR_ARG),
        (lambda x: COMM_SELF.Irecv([MPI.BOTTOM, 1, MPI.INT.Create_hindexed([1], [8])]), MPI.ERR_BUFFER),
        (lambda x: MPI.COMM_NULL.Barrier(), MPI.ERR_COMM),
        (lambda x: MPI.COMM_WORLD.Free(), MPI.ERR_COMM),
        (lambda x: MPI.Request.Waitall([COMM_SELF.Isend(x, 0), COMM_SELF.Irecv(x[:1].copy())]), MPI.ERR_TRUNCATE),
        (lambda x: MPI.Prequest().Start(), MPI.ERR_REQUEST),
        (lambda x: MPI.Compute_dims(7, [2, 0]), MPI.ERR_DIMS),
    ],
)
def test_an_invalid_argument_raises_the_standard_error_class(call, error_class):
    valid_buffer = np.zeros(2)
    COMM_SELF.Sendrecv(valid_buffer, 0, 0, valid_buffer.copy())  # so that compiled code also checks later calls
    with pytest.raises(MPI.Exception) as exception_info:
        call(np.zeros(2))
    assert exception_info.value.Get_error_class() == error_class


@pytest.mark.parametrize(
    ("call", "feature"),
    [
        (lambda: COMM_SELF.Connect("port"), "Connect"),
        (lambda: MPI.Win.Create_dynamic(), "dynamic windows"),
        (lambda: MPI.Session.Init(), "sessions"),
        (lambda: MPI.Remove_error_class(100), "Remove_error_class"),
        (lambda: MPI._addressof(COMM_SELF), "mpi4jax"),
        (lambda: MPI.__pyx_capi__, "petsc4py"),
    ],
)
def test_an_unsupported_feature_raises_an_error_that_names_it(call, feature):
    with pytest.raises(MPI.Exception, match=f"{feature}.*--real-mpi4py") as exception_info:
        call()
    assert exception_info.value.error_class == MPI.ERR_UNSUPPORTED_OPERATION


@pytest.mark.parametrize(
    "error_type", [shoal.Error, shoal.RankDied, shoal.RankStalled, shoal.CallMismatch, shoal.Deadlock]
)
def test_shoals_errors_are_mpi_exceptions_that_survive_pickling(error_type):
    error = pickle.loads(pickle.dumps(convert_error(error_type("rank 2 failed", [2]))))
    assert isinstance(error, error_type) and isinstance(error, MPI.Exception)
    assert (str(error), error.ranks, bool(error)) == ("rank 2 failed", (2,), True)


@pytest.mark.parametrize("method_name", ["Waitall", "waitall", "Testall", "testall", "Waitany", "Waitsome"])
def test_a_wait_rejects_an_item_that_is_not_a_request(method_name):
    with pytest.raises(TypeError, match=r"expecting an MPI\.Request, not NoneType"):
        getattr(MPI.Request, method_name)([MPI.REQUEST_NULL, None])


@pytest.mark.parametrize(
    "method",
    [
        COMM_SELF.Create_group,
        COMM_SELF.Compare,
        COMM_SELF.Set_errhandler,
        COMM_SELF.group.Compare,
        MPI.Status().Get_count,
    ],
)
def test_a_handle_parameter_rejects_another_type(method):
    with pytest.raises(TypeError, match=r"\w+ must be an MPI\.\w+, not \[0\]"):
        method([0])


def test_op_create_rejects_a_function_that_is_not_callable():
    with pytest.raises(TypeError, match=r"function must be callable.*not None"):
        MPI.Op.Create(None)


def test_a_persistent_request_is_null_only_once_it_is_freed():
    request = COMM_SELF.Send_init(b"", MPI.PROC_NULL)
    request.Start()
    request.Wait()
    assert request and request != MPI.REQUEST_NULL and request == MPI.Request(request)
    request.Free()
    assert not request and request == MPI.REQUEST_NULL


def test_free_makes_a_copy_of_a_predefined_communicator_null():
    copy = MPI.Comm(COMM_SELF)
    copy.free()
    with pytest.raises(MPI.Exception, match="is null, or has been freed"):
        copy.Barrier()
    COMM_SELF.Barrier()


def test_a_handle_converts_to_an_integer_and_back_until_it_is_freed():
    handles = [COMM_SELF.Create_cart([1]), COMM_SELF.Dup(), MPI.INT.Dup(), COMM_SELF.Recv_init(bytearray(1), 0)]
    integers = [handle.py2f() for handle in handles]
    assert len({*integers, COMM_SELF.handle, MPI.COMM_NULL.handle, MPI.INT.handle}) == 7
    assert type(MPI.Comm.f2py(integers[0])) is MPI.Cartcomm and MPI.Comm(COMM_SELF).handle == COMM_SELF.toint()
    for handle, integer in zip(handles, integers, strict=True):
        assert type(handle).fromhandle(integer) == handle
        handle.Free()
        with pytest.raises(MPI.Exception, match="not the integer of an existing"):
            type(handle).fromint(integer)


def test_a_handle_has_no_integer_once_a_library_has_loaded_a_real_mpi(monkeypatch):
    monkeypatch.setattr("shoal.runtime.mpi_libraries.find_mpi_libraries", lambda _: ["/usr/lib/libmpi.so.40"])
    with pytest.raises(MPI.Exception, match=r"C or Fortran.*--real-mpi4py"):
        COMM_SELF.Dup().py2f()


def test_the_groups_of_a_communicator_are_equal_and_are_freed_separately(run_on_each_mpi):
    def run_rank(MPI):
        first, second = MPI.COMM_WORLD.group, MPI.COMM_WORLD.group
        assert first == second != second.Dup()
        integer = second.py2f()
        first.Free()
        return MPI.Group.f2py(integer).size, MPI.COMM_WORLD.group.size

    assert run_on_each_mpi(run_rank) == [(3, 3)] * 3
