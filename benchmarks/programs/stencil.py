"""Jacobi iteration on a periodic grid, partitioned into blocks of columns, so that each halo is strided.

A step exchanges two halos, relaxes the block, and finds the greatest change on any rank. A rank's result is its block,
followed by that change at each step.
"""

from typing import Any

import numpy as np

ROW_COUNT, COLUMN_COUNT, STEP_COUNT = 64, 64, 200
GRID = np.random.default_rng(0).random((ROW_COUNT, COLUMN_COUNT))


def run_on_shoal(world: Any) -> np.ndarray:
    block, changes = _create_block(world.rank, world.size), []
    left, right = (world.rank - 1) % world.size, (world.rank + 1) % world.size
    left_halo, left_edge, right_edge, right_halo = block[:, 0], block[:, 1], block[:, -2], block[:, -1]
    for _ in range(STEP_COUNT):
        futures = [
            world.irecv(left_halo, left, 0),
            world.irecv(right_halo, right, 1),
            world.isend(right_edge, right, 0),
            world.isend(left_edge, left, 1),
        ]
        for future in futures:
            future.result()
        changes.append(world.all_reduce(_relax_block(block), "max"))
    return np.append(block[:, 1:-1], changes)


def run_on_mpi(MPI: Any) -> np.ndarray:
    """Run with a derived datatype for one column, and with persistent requests."""
    comm = MPI.COMM_WORLD
    block, changes, change = _create_block(comm.rank, comm.size), [], np.empty(1)
    left, right = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size
    width, flat_block, change_buffer = block.shape[1], block.ravel(), (change, MPI.DOUBLE)
    column_type = MPI.DOUBLE.Create_vector(ROW_COUNT, 1, width).Commit()
    requests = [
        comm.Recv_init((flat_block, 1, column_type), left, 0),
        comm.Recv_init((flat_block[width - 1 :], 1, column_type), right, 1),
        comm.Send_init((flat_block[width - 2 :], 1, column_type), right, 0),
        comm.Send_init((flat_block[1:], 1, column_type), left, 1),
    ]
    for _ in range(STEP_COUNT):
        MPI.Prequest.Startall(requests)
        MPI.Request.Waitall(requests)
        change[0] = _relax_block(block)
        comm.Allreduce(MPI.IN_PLACE, change_buffer, MPI.MAX)
        changes.append(change[0])
    for handle in (*requests, column_type):
        handle.Free()
    return np.append(block[:, 1:-1], changes)


def compute_expected(rank: int, rank_count: int) -> np.ndarray:
    block, changes = _create_block(0, 1), []
    for _ in range(STEP_COUNT):
        block[:, 0], block[:, -1] = block[:, -2], block[:, 1]
        changes.append(_relax_block(block))
    return np.append(np.array_split(block[:, 1:-1], rank_count, axis=1)[rank], changes)


def _create_block(rank: int, rank_count: int) -> np.ndarray:
    """Return the columns of `rank`, with a halo column on each side."""
    return np.pad(np.array_split(GRID, rank_count, axis=1)[rank], ((0, 0), (1, 1)))


def _relax_block(block: np.ndarray) -> float:
    """Replace each inner point with the mean of its neighbours, and return the greatest change."""
    new_interior = 0.25 * (block[:-2, 1:-1] + block[2:, 1:-1] + block[1:-1, :-2] + block[1:-1, 2:])
    change = np.abs(new_interior - block[1:-1, 1:-1]).max()
    block[1:-1, 1:-1] = new_interior
    return change
