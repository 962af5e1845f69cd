"""A user's tests, which `test_plugin.py` runs. Each scenario is followed by a check that the world is usable."""

import ctypes
import logging
import os
import signal
import sys
import time

import numpy as np
import pytest
from mpi4py import MPI


def fail_assertion(world):
    print(f"stdout of rank {world.rank}")
    logging.getLogger("user").warning("log of rank %d", world.rank)
    values = [1, 2 + (world.rank == 2)]
    assert values == [1, 2]
    world.barrier()


def cause_segfault(world):
    if world.rank == 1:
        print("output before the crash", file=sys.stderr)
        ctypes.string_at(0)
    MPI.COMM_WORLD.Barrier()


def exit_successfully(world):
    if world.rank == 1:
        os._exit(0)


def omit_collective(world):
    if world.rank != 1:
        world.all_reduce(np.ones(1))


def fail_while_peers_sleep(world):
    assert world.rank != 1
    time.sleep(600)


def leave_unreceived_message(world):
    if world.rank == 1:
        world.send(np.array([-1]), 0)


def leave_pending_receive(world):
    if world.rank == 0:
        world.irecv(np.array([-1]))


def close_world(world):
    world.close()


def finalize_mpi(world):
    MPI.Finalize()


SCENARIOS = [fail_assertion, cause_segfault, exit_successfully, omit_collective, fail_while_peers_sleep]
SCENARIOS += [leave_unreceived_message, leave_pending_receive, close_world, finalize_mpi]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", ["run", "check"])
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(world, scenario, stage):
    if stage == "run":
        scenario(world)
        return
    message = np.array([world.rank])
    world.send(message, (world.rank + 1) % 3)
    world.recv(message)
    assert (message[0], MPI.COMM_WORLD.allreduce(world.rank)) == ((world.rank - 1) % 3, 3)


@pytest.mark.ranks(3)
@pytest.mark.timeout(1, method="thread")
def test_hang(world):
    time.sleep(600 * (world.rank == 2))
    world.barrier()


@pytest.mark.ranks(3)
@pytest.mark.timeout(1)
def test_hang_without_signal(world):
    signal.signal(signal.SIGALRM, signal.SIG_IGN)
    time.sleep(600 * (world.rank == 2))


@pytest.mark.ranks(3)
def test_skip_on_one_rank(world):
    if world.rank == 1:
        pytest.skip("no GPU")
    world.barrier()


@pytest.mark.ranks(3)
def test_breakpoint():
    breakpoint()


@pytest.fixture
def failing_fixture(world):
    if world.rank == 1:
        raise OSError("no such data set")


@pytest.mark.ranks(3)
def test_fixture_error(failing_fixture):
    pass


@pytest.mark.ranks(3)
@pytest.mark.parametrize("size", [MPI.COMM_WORLD.size])
def test_parameter_depends_on_process(size):
    pass


@pytest.mark.parametrize("marker", [pytest.param(None, marks=pytest.mark.ranks(2, 3), id="several")])
def test_counts_on_parameter(marker):
    pass


@pytest.mark.ranks([2, 4])
def test_list_of_counts():
    pass


@pytest.mark.ranks(0)
def test_zero_count():
    pass


def test_missing_marker(world):
    pass
