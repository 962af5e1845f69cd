"""A user's tests, which `test_plugin.py` runs. None of them fails."""

import os
import unittest
import warnings
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import shoal

IMPORTING_RANK = MPI.COMM_WORLD.rank


@pytest.fixture(scope="module")
def scattered_value(world):
    yield world.broadcast_object([10 * rank for rank in range(world.size)])[world.rank]
    Path(f"teardown_{world.all_reduce(1)}_{world.rank}").touch(exist_ok=False)


@pytest.fixture(scope="class")
def controller_resource():
    yield


class TestMixed:
    def test_unmarked(self, controller_resource):
        assert MPI.COMM_WORLD.size == 1

    @pytest.mark.ranks(2)
    def test_marked(self, world):
        assert world.size == 2


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("offset", [1, 5])
def test_sum(world, offset, scattered_value, record_property):
    assert world.all_reduce(scattered_value + offset) == sum(10 * rank + offset for rank in range(world.size))
    assert (IMPORTING_RANK, MPI.COMM_WORLD.allreduce(1)) == (world.rank, world.size)
    record_property("job", f"{world.size} ranks, pid {os.getpid()}")


def test_unmarked_between_marked_tests():
    assert shoal.init().size == 1


@pytest.mark.ranks(3)
def test_mpi_on_some_ranks():
    if MPI.COMM_WORLD.rank == 1:
        MPI.COMM_WORLD.send("hello", 2)
    if MPI.COMM_WORLD.rank == 2:
        assert MPI.COMM_WORLD.recv(source=1) == "hello"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("repetition", range(2))
def test_shared_directory(world, tmp_path, repetition):
    (tmp_path / str(world.rank)).touch(exist_ok=False)
    world.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.ranks(2)
def test_own_handle_and_capture(capsys):
    with shoal.init() as world:
        print(world.all_reduce(np.array([world.rank + 1])))
    assert capsys.readouterr().out == "[3]\n"
    warnings.warn("warning from a rank", stacklevel=1)


@pytest.mark.ranks(2, 3)
@pytest.mark.skipif(MPI.COMM_WORLD.size < 3, reason="needs three ranks")
def test_skip(world):
    assert world.size == 3


@pytest.mark.ranks(2)
@pytest.mark.xfail(strict=True, raises=AssertionError)
def test_expected_failure_on_one_rank(world):
    assert world.rank == 0


@pytest.mark.ranks(2)
class TestUnittest(unittest.TestCase):
    def test_size(self):
        self.assertEqual(MPI.COMM_WORLD.size, 2)
