"""The files that `--record` writes: an old format version stays readable, and a corrupt file is rejected."""

import ctypes
import errno
import os
import shutil
from contextlib import closing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import shoal
from shoal.recording.files import MappedFile
from shoal.recording.reader import read_record
from shoal.recording.record_format import ENTRY_DTYPE, RecordError, encode_line
from shoal.recording.report import compare_records
from tests.recording.runs import record_run
from tests.support.assertions import assert_faulty_ranks, catch_exception, set_attribute

SAMPLE_DIRECTORY = Path(__file__).with_name("version1")  # a record of `run_sample_program`. Never regenerate it.


def run_sample_program(context):
    with closing(context.init()) as world:
        world.all_reduce(np.arange(1000, dtype=np.float32) - world.rank)
        world.all_gather_object({"rank": world.rank, "names": {"a", "b"}})
        world.send(np.array([np.inf, 2]), 0, tag=7) if world.rank else world.recv(np.empty(2), None, tag=7)
        world.barrier()


def test_a_record_of_version_1_equals_a_new_record_of_the_same_program(run_job, tmp_path):
    record_run(run_job, 2, tmp_path, run_sample_program)
    assert compare_records(SAMPLE_DIRECTORY, tmp_path).message == "The runs are equal, in 8 calls on 2 ranks."
    entries = read_record(SAMPLE_DIRECTORY)[1].entries
    assert entries[["element_count", "non_finite_count", "tag"]].tolist() == [
        (1000, 0, 0),
        (0, 0, 0),
        (2, 1, 7),
        (0, 0, 0),
    ]
    assert np.float32([-1, 998]).view(np.int32).tolist() == [entries[0]["minimum_bits"], entries[0]["maximum_bits"]]
    assert (tmp_path / "rank0.calls").stat().st_size == 4 * ENTRY_DTYPE.itemsize  # no preallocated space remains


@pytest.fixture
def sample_copy(tmp_path):
    return Path(shutil.copytree(SAMPLE_DIRECTORY, tmp_path / "copy"))


@pytest.mark.parametrize("suffix", ["meta", "calls", "blocks"])
def test_a_change_to_any_byte_is_reported_as_corruption(sample_copy, suffix):
    original = (path := sample_copy / f"rank1.{suffix}").read_bytes()
    for index in range(len(original) - (suffix == "meta")):  # a killed rank may omit the last newline
        path.write_bytes(original[:index] + bytes([original[index] ^ 0x10]) + original[index + 1 :])
        with pytest.raises(RecordError, match=f"rank1.{suffix} is damaged"):
            read_record(sample_copy)


@pytest.mark.parametrize("suffix", ["calls", "blocks"])
def test_a_truncated_or_missing_file_is_named_in_the_error(sample_copy, suffix):
    path = sample_copy / f"rank1.{suffix}"
    for length in (path.stat().st_size - 8, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(RecordError, match=f"rank1.{suffix} .*truncated"):
            read_record(sample_copy)
    path.unlink()
    with pytest.raises(RecordError, match=f"rank1.{suffix} is missing"):
        read_record(sample_copy)


def test_a_newer_version_is_named_in_the_error(sample_copy):
    (sample_copy / "rank0.meta").write_bytes(encode_line("shoal_record", {"version": 2}))
    with pytest.raises(RecordError, match=r"format version 2.*newer shoal"):
        read_record(sample_copy)


def test_an_existing_record_is_not_overwritten(run_job, sample_copy):
    errors = record_run(run_job, 1, sample_copy, lambda context: catch_exception(context.init))
    assert "never overwritten" in str(errors[0])
    assert compare_records(SAMPLE_DIRECTORY, sample_copy).equal


def test_a_full_disk_fails_every_rank_and_leaves_a_readable_record(run_job, tmp_path):
    def run_program(context):
        world = context.init()
        world.barrier()
        if context.rank == 1:
            set_attribute(os, "posix_fallocate", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
        return catch_exception(lambda: [world.barrier() for _ in range(20_000)])

    errors = record_run(run_job, 2, tmp_path, run_program)
    assert_faulty_ranks(errors, shoal.Error, 1)
    assert all("rank 1 cannot write its record" in str(error) for error in errors)
    assert len(read_record(tmp_path)[1].entries) > 10_000


def test_a_file_is_written_on_a_platform_without_posix_fallocate(monkeypatch, tmp_path):
    monkeypatch.delattr(os, "posix_fallocate")
    file, end_address = MappedFile(tmp_path / "file"), 0
    for data in (b"first", b"second"):
        address = file.move_window(end_address).start
        ctypes.memmove(address, data, len(data))
        end_address = address + len(data)
    file.truncate(end_address)
    assert (tmp_path / "file").read_bytes() == b"firstsecond"


def test_a_torch_world_of_one_rank_with_its_own_store_is_recorded(run_torch_job, tmp_path):
    def run_program(context):
        dist = context.init_torch()
        dist.barrier()
        dist.destroy_process_group()

    record_run(run_torch_job, 1, tmp_path, run_program)
    assert read_record(tmp_path)[0].get_descriptor(-1).kind == "barrier"
