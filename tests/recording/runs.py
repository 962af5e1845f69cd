"""Programs to record with `record_run`. Each inverts the input bit that its `Flip` argument selects, if not None."""

import os
import sys
from typing import NamedTuple

import numpy as np

STEP_COUNT, LENGTH = 4, 50_000


class Flip(NamedTuple):
    rank: int
    step: int
    element_index: int


def record_run(run_job, rank_count, directory, program, *arguments):
    """Return each rank's result of `program(context, *arguments)`, which is recorded in `directory`."""

    def run_rank(context):
        os.environ["SHOAL_RECORD"] = str(directory)
        return program(context, *arguments)

    return run_job(rank_count, run_rank)


def flip_bit(array, flip, rank, step):
    if flip and (flip.rank, flip.step) == (rank, step):
        array[flip.element_index : flip.element_index + 1].view(f"u{array.itemsize}")[0] ^= 1


def get_next_line():
    """Return the number of the line after the caller's."""
    return sys._getframe(1).f_lineno + 1


def run_numpy_solver(world, flip):
    """Run sends and all-reduces. Return the line number of the call that first sends the bit that `flip` inverts."""
    state = np.random.default_rng(world.rank).random(LENGTH)
    with world.split(world.rank % 2) as subgroup:
        for step in range(STEP_COUNT):
            flip_bit(state, flip if step % 2 else None, world.rank, step)
            send_line = get_next_line()
            send_future = world.isend(state[::2], (world.rank + 1) % world.size, tag=step)
            halo = np.empty(LENGTH // 2)
            world.recv(halo, (world.rank - 1) % world.size, tag=step)
            send_future.result()
            state[::2] = halo
            flip_bit(state, None if step % 2 else flip, world.rank, step)
            reduce_line = get_next_line()
            subgroup.all_reduce(state, "avg")
            world.all_gather_object({"step": step, "names": {f"rank {rank}" for rank in range(9)}})
            noise = np.random.default_rng([step, world.rank]).random(LENGTH)
            state += world.all_reduce(state[:10].copy()).sum() % 1 + noise
    return send_line if flip and flip.step % 2 else reduce_line


def run_mpi_solver(flip):
    from shoal import MPI

    comm = MPI.COMM_WORLD
    subgroup, state = comm.Split(comm.rank % 2), np.random.default_rng(comm.rank).random(LENGTH)
    for step in range(STEP_COUNT):
        flip_bit(state, flip, comm.rank, step)
        line = get_next_line()
        subgroup.Allreduce(MPI.IN_PLACE, state, MPI.MAX)
        comm.Sendrecv_replace(state, (comm.rank + 1) % comm.size, source=(comm.rank - 1) % comm.size)
        state *= comm.allreduce(float(state.sum())) % 1 + np.random.default_rng([step, comm.rank]).random(LENGTH)
    # The ranks exchange addresses to create a window, and those differ between equal runs.
    MPI.Win.Allocate(8, comm=comm).Free()
    MPI.Finalize()
    return line


def run_ddp_training(dist, flip):
    import torch

    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(250, LENGTH // 250, bias=False))
    optimizer, rank = torch.optim.SGD(model.parameters(), lr=0.1), dist.get_rank()
    torch.manual_seed(1 + rank)
    for step in range(STEP_COUNT):
        hook = model.module.weight.register_hook(
            lambda gradient, step=step: flip_bit(gradient.view(-1).numpy(), flip, rank, step)
        )
        optimizer.zero_grad()
        line = get_next_line()
        model(torch.randn(4, 250)).square().mean().backward()
        optimizer.step()
        hook.remove()
        dist.all_gather_object([None] * dist.get_world_size(), {"tensor": torch.ones(1 + 50 * rank), "set": {"a", "b"}})
    dist.destroy_process_group()
    return line
