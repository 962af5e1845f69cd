"""The modes, pointers and errors of `MPI.File`, on three ranks."""

import os
import resource
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from shoal import MPI
from tests.support.reference_counts import assert_no_leaks


@pytest.fixture(params=["run_on_shoal", "run_on_two_hosts"])
def run_on_each_placement(request):
    """A function that returns `run_rank(MPI)` of each of three ranks, which are on one host or on two."""
    return request.getfixturevalue(request.param)


@contextmanager
def expect_error(MPI, error_class, pattern=None):
    with pytest.raises(MPI.Exception, match=pattern) as raised:
        yield raised
    assert raised.value.Get_error_class() == error_class, raised.value


def open_new_file(MPI, path):
    return MPI.File.Open(MPI.COMM_WORLD, path, MPI.MODE_CREATE | MPI.MODE_EXCL | MPI.MODE_RDWR)


def count_write_calls():
    return psutil.Process().io_counters().write_count


def set_column_view(MPI, file, matrix, displacement=0):
    """Give each rank a third of the columns of `matrix`, and return a copy of its block."""
    width, rank = matrix.shape[1] // 3, MPI.COMM_WORLD.rank
    filetype = MPI.DOUBLE.Create_subarray(matrix.shape, (len(matrix), width), (0, rank * width)).Commit()
    file.Set_view(displacement, MPI.DOUBLE, filetype)
    return matrix[:, rank * width :][:, :width].copy()


def test_modes_sizes_and_seeks_follow_the_standard(run_on_each_mpi, tmp_path):
    def run_rank(MPI):
        comm, path, status = MPI.COMM_WORLD, tmp_path / "file", MPI.Status()
        for amode, error_class in (MPI.MODE_RDONLY, MPI.ERR_NO_SUCH_FILE), (MPI.MODE_CREATE, MPI.ERR_AMODE):
            with expect_error(MPI, error_class):
                MPI.File.Open(comm, path, amode)
        with expect_error(MPI, MPI.ERR_NO_SUCH_FILE):
            MPI.File.Open(comm, "")
        file = open_new_file(MPI, path)
        file.Set_size(40.0)
        file.Preallocate(8)
        assert file.size == 40
        file.Close()
        assert file == MPI.FILE_NULL
        with expect_error(MPI, MPI.ERR_FILE_EXISTS):
            open_new_file(MPI, path)
        file = MPI.File.Open(comm, os.fsencode(path), MPI.MODE_RDWR | MPI.MODE_APPEND | MPI.MODE_DELETE_ON_CLOSE)
        assert file.Get_position() == file.Get_position_shared() == 40
        file.Set_view(8, MPI.INT)
        assert file.Get_position() == 0 and file.Get_view() == (8, MPI.INT, MPI.INT, "native")
        file.Seek(-3, MPI.SEEK_END)
        file.Seek(np.float64(1), MPI.SEEK_CUR)
        assert file.Get_position() == 6
        file.Read(received := np.full(4, -1, "i"), status)
        assert (status.Get_count(MPI.INT), received.tolist()) == (2, [0, 0, -1, -1])
        file.Close()
        comm.Barrier()
        assert not path.exists()

    run_on_each_mpi(run_rank)


def test_successive_frames_are_written_in_two_phases_and_gaps_keep_their_contents(run_on_each_placement, tmp_path):
    frames = np.arange(3.0 * 500 * 602).reshape(3, 500, 602)  # The last two columns belong to no rank.
    (path := tmp_path / "file").write_bytes(bytes([7]) * frames.nbytes)

    def run_rank(MPI):
        file = MPI.File.Open(MPI.COMM_WORLD, path, MPI.MODE_RDWR)
        initial_write_count = count_write_calls()
        block = set_column_view(MPI, file, frames[0])
        file.Write_all(block)
        MPI.Request.Waitall([file.Iwrite_all(block + index * frames[0].size) for index in (1, 2)])
        write_count = count_write_calls() - initial_write_count
        file.Read_at_all(block.size, received := np.empty_like(block))
        file.Close()
        assert (received == block + frames[0].size).all()
        return write_count

    assert sum(run_on_each_placement(run_rank)) < 2 * 3 * 500  # about one write per row, not one per rank and row
    expected = frames.copy()
    expected[:, :, 600:].view(np.uint8)[...] = 7
    assert path.read_bytes() == expected.tobytes()


def test_a_nonblocking_collective_does_not_wait_for_the_other_ranks(run_on_shoal, tmp_path):
    matrix = np.arange(60.0).reshape(10, 6)

    def run_rank(MPI):
        comm, file, status = MPI.COMM_WORLD, open_new_file(MPI, tmp_path / "file"), MPI.Status()
        block = set_column_view(MPI, file, matrix)
        if comm.rank:
            comm.recv(source=comm.rank - 1)
        request = file.Iwrite_all(block)
        if comm.rank < 2:
            assert not request.Test()
            comm.send(None, comm.rank + 1)
        request.Wait(status)
        file.Close()
        return status.Get_count(MPI.DOUBLE)

    assert run_on_shoal(run_rank) == [20] * 3
    assert (tmp_path / "file").read_bytes() == matrix.tobytes()


def test_the_shared_file_pointer_gives_each_record_its_own_position(run_on_each_placement, tmp_path):
    def run_rank(MPI):
        comm, file = MPI.COMM_WORLD, open_new_file(MPI, tmp_path / "file")
        for index in range(40):
            file.Write_shared(np.full(3, 40 * comm.rank + index))
        file.Seek_shared(-120 * 24, MPI.SEEK_CUR)  # There are 120 records of 24 bytes.
        records, record, status = [], np.empty(3, np.int64), MPI.Status()
        while file.Iread_shared(record).Wait(status) and status.count:
            records.append(record.tolist())
        file.Seek_shared(0, MPI.SEEK_END)
        file.Set_view(MPI.DISPLACEMENT_CURRENT)
        assert file.Get_view()[0] == 120 * 24
        file.Close()
        return records

    records = [record for records in run_on_each_placement(run_rank) for record in records]
    assert sorted(records) == [[index] * 3 for index in range(120)]


def test_in_atomic_mode_no_read_sees_part_of_a_write(run_on_shoal, tmp_path):
    def run_rank(MPI):
        file, received = open_new_file(MPI, tmp_path / "file"), np.empty(200, "i")
        file.Set_atomicity(True)
        file.Set_view(0, MPI.INT, MPI.INT.Create_resized(0, 8).Commit())
        for _ in range(60):
            file.Write_at(0, np.full(200, MPI.COMM_WORLD.rank, "i"))
            file.Read_at(0, received)
            assert len(set(received)) == 1
        file.Close()

    run_on_shoal(run_rank)


@pytest.mark.parametrize("row_count", [1, 3000], ids=["direct", "two_phase"])
def test_a_short_write_on_one_rank_raises_on_every_rank_and_the_file_stays_usable(
    run_on_each_placement, tmp_path, row_count
):
    matrix = np.arange(row_count * 30.0).reshape(-1, 30)

    def run_rank(MPI):
        file, limits = open_new_file(MPI, tmp_path / "file"), resource.getrlimit(resource.RLIMIT_FSIZE)
        block = set_column_view(MPI, file, matrix, displacement=1 << 40)  # The limit must exceed shoal's own files.
        if MPI.COMM_WORLD.rank == 1:  # The limit lies within the range that this rank writes.
            resource.setrlimit(resource.RLIMIT_FSIZE, ((1 << 40) + matrix.nbytes // 2, limits[1]))
        try:
            for write in file.Write_at_all, lambda *args: file.Iwrite_at_all(*args).Wait():
                with expect_error(MPI, MPI.ERR_IO, "cannot write to .*file': File too large") as raised:
                    write(0, block)
                assert raised.value.ranks == (1,)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        file.Set_size(0)
        file.Write_all(set_column_view(MPI, file, matrix))
        file.Close()

    run_on_each_placement(run_rank)
    assert (tmp_path / "file").read_bytes() == matrix.tobytes()


def test_an_invalid_argument_on_one_rank_raises_on_every_rank_and_leaks_nothing(run_on_shoal, tmp_path):
    def run_rank(MPI):
        comm, path, data = MPI.COMM_WORLD, tmp_path / "file", np.zeros(4)
        is_faulty = comm.rank == 2
        file = open_new_file(MPI, path)
        with expect_error(MPI, MPI.ERR_NO_SUCH_FILE, "cannot open .*absent"):
            MPI.File.Open(comm, tmp_path / "absent" if is_faulty else path)
        for call, error_class, pattern in [
            (lambda: file.Write_at_all(-1 if is_faulty else 0, data), MPI.ERR_ARG, "offset is -1"),
            (lambda: file.Set_view(0, MPI.INT, MPI.SHORT if is_faulty else MPI.INT), MPI.ERR_TYPE, "has 2 bytes"),
            (lambda: file.Set_view(datarep="external32"), MPI.ERR_UNSUPPORTED_DATAREP, "external32"),
            (lambda: file.Set_size(-1), MPI.ERR_ARG, "size is -1"),
            (lambda: file.Seek_shared(-1), MPI.ERR_ARG, "offset is -1"),
            (lambda: file.Write_all_end(data), MPI.ERR_IO, "no split collective has begun"),
        ]:
            with expect_error(MPI, error_class, pattern):
                call()
        for method in file.Read_all, file.Write_ordered:
            with pytest.raises(ValueError if is_faulty else MPI.Exception, match="not contiguous"):
                method(data[::2] if is_faulty else data)
        file.Close()
        for amode, method, error_class in (
            (MPI.MODE_RDONLY, "Write", MPI.ERR_READ_ONLY),
            (MPI.MODE_WRONLY, "Read", MPI.ERR_ACCESS),
        ):
            file = MPI.File.Open(comm, path, amode)
            with expect_error(MPI, error_class, "was opened with"):
                getattr(file, method)(data)
            file.Close()
        with expect_error(MPI, MPI.ERR_FILE):
            file.Get_size()
        return [entry.path for entry in psutil.Process().open_files() if entry.path == str(path)]

    assert run_on_shoal(run_rank) == [[]] * 3


def test_repeated_accesses_validate_each_buffer_and_leak_no_references(tmp_path):
    file = MPI.File.Open(MPI.COMM_SELF, tmp_path / "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    file.Set_view(0, MPI.INT, MPI.INT.Create_resized(0, 8))
    data, received, status = np.arange(4, dtype="i"), np.zeros(4, "i"), MPI.Status()
    assert_no_leaks(lambda: file.Write_at(0, [data, 3, MPI.INT]), data)
    assert_no_leaks(lambda: file.Read_at(0, [received, 4, MPI.INT], status), received, received.dtype)
    assert (status.Get_count(MPI.INT), received.tolist()) == (3, [0, 1, 2, 0])
    file.Read_at(0, [received, (1, 3), MPI.INT])
    file.Read_at(2, [received, 1, MPI.INT])
    assert received.tolist() == [2, 1, 2, 0]
    with expect_error(MPI, MPI.ERR_BUFFER, "bytes 0 to 20 of a buffer that has 16"):
        file.Read_at(0, [received, 5, MPI.INT])
    received.flags.writeable = False
    file.Write_at(0, [received, 4, MPI.INT])
    with pytest.raises(ValueError, match="read-only"):
        file.Read_at(0, [received, 4, MPI.INT])
    file.Close()


def test_ranks_that_make_different_collective_calls_raise_a_mismatch(run_on_shoal, tmp_path):
    def run_rank(MPI):
        file, rank = open_new_file(MPI, tmp_path / "file"), MPI.COMM_WORLD.rank
        with expect_error(MPI, MPI.ERR_NOT_SAME, r"File.Set_size\(1\)"):
            file.Set_size(min(rank, 1))
        with pytest.raises(MPI.Exception):
            file.Close()
        with expect_error(MPI, MPI.ERR_NOT_SAME, "amode"):
            MPI.File.Open(MPI.COMM_WORLD, tmp_path / "file", MPI.MODE_RDWR if rank else MPI.MODE_RDONLY)

    run_on_shoal(run_rank)


def test_an_invalid_info_is_rejected_before_the_file_is_created(tmp_path):
    with pytest.raises(TypeError, match=r"info must be an MPI\.Info, not int"):
        MPI.File.Open(MPI.COMM_SELF, tmp_path / "file", MPI.MODE_CREATE | MPI.MODE_RDWR, 0o644)
    assert not (tmp_path / "file").exists()


def test_closing_a_file_invalidates_its_integer_handle(tmp_path):
    file = MPI.File.Open(MPI.COMM_SELF, tmp_path / "file", MPI.MODE_CREATE | MPI.MODE_RDWR)
    integer = file.toint()
    file.Close()
    with expect_error(MPI, MPI.ERR_FILE, "not the integer of an existing"):
        MPI.File.fromint(integer)


def test_preallocate_extends_but_never_truncates_without_posix_fallocate(run_on_shoal, tmp_path):
    def run_rank(MPI):
        file = open_new_file(MPI, tmp_path / "file")
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(os, "posix_fallocate")
            file.Preallocate(40)
            file.Preallocate(8)
        size_bytes = file.size
        file.Close()
        return size_bytes

    assert run_on_shoal(run_rank) == [40] * 3


def test_an_offset_beyond_64_bits_raises_err_arg(run_on_shoal, tmp_path):
    def run_rank(MPI):
        file = MPI.File.Open(MPI.COMM_WORLD, tmp_path / "data", MPI.MODE_CREATE | MPI.MODE_RDWR)
        array = np.zeros(64, np.int32)
        for filetype in MPI.INT, MPI.INT.Create_resized(0, 8).Commit():
            file.Set_view(1 << 62, MPI.INT, filetype)
            for method in file.Read_at, file.Write_at, file.Read_at_all, file.Write_at_all:
                for offset in 1 << 60, 1 << 62:
                    with pytest.raises(MPI.Exception, match="MPI_ERR_ARG"):
                        method(offset, array)
        with pytest.raises(MPI.Exception, match=f"offset is {1 << 62}"):
            file.Seek_shared(1 << 62)
        file.Close()

    run_on_shoal(run_rank)
