"""A call with an invalid argument raises at once, and transfers no data."""

import numpy as np
import pytest

from shoal import MPI


@pytest.fixture
def comm():
    comm = MPI.COMM_SELF.Dup()
    yield comm
    comm.Free()


@pytest.fixture
def file(tmp_path):
    file = MPI.File.Open(MPI.COMM_SELF, tmp_path / "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    yield file
    file.Close()


EXCHANGE_METHODS = ["Sendrecv", "Isendrecv", "sendrecv", "Sendrecv_replace", "Isendrecv_replace"]
INVALID_EXCHANGE_ARGUMENTS = [
    *((name, "source", 5, MPI.Exception) for name in EXCHANGE_METHODS),
    *((name, "recvtag", -5, MPI.Exception) for name in EXCHANGE_METHODS),
    *((name, "dest", 5, MPI.Exception) for name in EXCHANGE_METHODS),
    *((name, "sendtag", -5, MPI.Exception) for name in EXCHANGE_METHODS),
    *((name, "status", 3, TypeError) for name in ["Sendrecv", "sendrecv", "Sendrecv_replace"]),
    *((name, "recvbuf", "text", TypeError) for name in ["Sendrecv", "Isendrecv"]),
]


@pytest.mark.parametrize(("method_name", "parameter", "value", "error_type"), INVALID_EXCHANGE_ARGUMENTS)
def test_an_invalid_exchange_neither_sends_nor_receives(comm, method_name, parameter, value, error_type):
    method, x = getattr(comm, method_name), np.ones(2)
    arguments = {"dest": 0, "sendtag": 1} | ({} if "replace" in method_name else {"recvbuf": np.zeros(2)})
    if isinstance(request := method(x, **arguments), MPI.Request):  # caches the plans of both messages
        request.Wait()
    comm.Send(x, 0, 2)
    with pytest.raises(error_type):
        method(x, **arguments | {parameter: value})
    assert not comm.Iprobe(tag=1) and comm.Iprobe(tag=2)


@pytest.mark.parametrize(
    "receive",
    [
        lambda comm, status: comm.Recv(bytearray(99), status=status),
        lambda comm, status: comm.recv(status=status),
        lambda comm, status: comm.mprobe(status=status).recv(),
    ],
)
@pytest.mark.parametrize("status", [3, MPI.Status])
def test_a_receive_with_an_invalid_status_leaves_the_message_pending(comm, receive, status):
    for _ in range(2):
        comm.send("text", 0)
    receive(comm, MPI.Status())  # caches the plan
    with pytest.raises(TypeError, match=r"status must be an MPI\.Status or None, not"):
        receive(comm, status)
    assert comm.Iprobe()


def test_an_invalid_status_leaves_a_message_handle_and_a_request_active(comm):
    comm.send("text", 0)
    message = comm.mprobe()
    with pytest.raises(TypeError, match="status must be"):
        message.recv(3)
    request = message.irecv()
    with pytest.raises(TypeError, match="status must be"):
        request.wait(3)
    assert request.wait() == "text"


@pytest.mark.parametrize(
    ("create_request", "error_type", "pattern"),
    [
        (lambda comm, x: comm.Bsend_init(x, 5), MPI.Exception, "dest=5"),
        (lambda comm, x: comm.Bsend_init(x, 0, -5), MPI.Exception, "tag=-5"),
        (lambda comm, x: comm.Bcast_init(x, 5), MPI.Exception, "root=5"),
        (lambda comm, x: comm.Allreduce_init(MPI.IN_PLACE, x, MPI.BAND), MPI.Exception, "MPI_ERR_OP"),
        (lambda comm, x: comm.Allreduce_init(MPI.IN_PLACE, x, MPI.OP_NULL), MPI.Exception, "MPI_ERR_OP"),
        (lambda comm, x: comm.Bcast_init([x, MPI.DATATYPE_NULL]), MPI.Exception, "MPI_ERR_TYPE"),
        (lambda comm, x: comm.Allgather_init(x, np.zeros(1)), MPI.Exception, "MPI_ERR_TRUNCATE"),
        (lambda comm, x: comm.Create_cart([1]).Neighbor_alltoall_init(x, x[:1]), ValueError, "2 equal blocks"),
        (lambda comm, x: comm.Barrier_init(3), TypeError, "info must be"),
        (lambda comm, x: comm.Barrier_init(MPI.INFO_NULL, MPI.INFO_NULL), TypeError, "too many"),
    ],
)
def test_a_persistent_request_is_validated_at_its_creation(comm, create_request, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        create_request(comm, np.zeros(2))
    comm.Barrier()


@pytest.mark.parametrize(
    "call",
    [
        lambda comm, file: comm.Set_info(3),
        lambda comm, file: comm.Dup(3),
        lambda comm, file: comm.Split_type(MPI.COMM_TYPE_HW_GUIDED, 0, 3),
        lambda comm, file: file.Set_info(3),
        lambda comm, file: file.Set_view(8, info=3),
    ],
)
def test_an_invalid_info_raises_a_type_error(comm, file, call):
    with pytest.raises(TypeError, match=r"info must be an MPI\.Info, not int"):
        call(comm, file)
    assert file.Get_view()[0] == 0


@pytest.mark.parametrize("verb", ["Read", "Write"])
@pytest.mark.parametrize("suffix", ["", "_at", "_all", "_at_all", "_shared", "_ordered"])
def test_a_file_access_with_an_invalid_status_transfers_nothing(file, verb, suffix):
    file.Write_at(0, b"ab")
    data, offset = bytearray(b"xy"), [0] if "_at" in suffix else []
    with pytest.raises(TypeError, match="status must be"):
        getattr(file, verb + suffix)(*offset, data, 3)
    assert (data, file.Get_position(), file.Get_position_shared()) == (b"xy", 0, 0)
    file.Read_at(0, data)
    assert data == b"ab"


def test_a_split_collective_is_ended_only_by_its_own_end_method(file):
    file.Write_all_begin(b"ab")
    with pytest.raises(MPI.Exception, match="Read_all_end cannot end Write_all_begin"):
        file.Read_all_end(bytearray(2))
    file.Write_all_end(b"ab", status := MPI.Status())
    assert status.count == 2
