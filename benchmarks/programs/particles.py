"""Particles that move in a periodic interval, which is partitioned among the ranks.

A step moves the particles, exchanges the counts and then the particles that change rank, and finds the maximum load
(the particle count of any rank). A rank's result is its particles, followed by the maximum load at each step.
"""

from typing import Any

import numpy as np

PARTICLE_COUNT, STEP_COUNT = 400, 200
PARTICLE_ID, POSITION, VELOCITY = range(3)  # the columns of an array of particles
FIELD_COUNT = 3
_generator = np.random.default_rng(0)
INITIAL_PARTICLES = np.column_stack(
    [np.arange(PARTICLE_COUNT), _generator.random(PARTICLE_COUNT), _generator.normal(0, 0.05, PARTICLE_COUNT)]
)


def run_on_shoal(world: Any) -> np.ndarray:
    rank, rank_count = world.rank, world.size
    particles = _select_local_particles(INITIAL_PARTICLES, rank, rank_count)
    loads = []
    out_counts = np.empty(rank_count, np.int64)
    for _ in range(STEP_COUNT):
        local_particles, outgoing, counts = _run_step(particles, rank, rank_count)
        world.all_to_all(counts, out_counts)
        incoming = world.all_to_all(outgoing, counts=counts.tolist(), out_counts=out_counts.tolist())
        particles = np.concatenate([local_particles, incoming])
        loads.append(world.all_reduce(len(particles), "max"))
    return _pack_result(particles, loads)


def run_on_mpi(MPI: Any) -> np.ndarray:
    """Run with a datatype for one particle, so that the counts need no scaling."""
    comm = MPI.COMM_WORLD
    rank, rank_count = comm.rank, comm.size
    particles = _select_local_particles(INITIAL_PARTICLES, rank, rank_count)
    loads = []
    out_counts = np.empty(rank_count, np.int64)
    particle_type, load = MPI.DOUBLE.Create_contiguous(FIELD_COUNT).Commit(), np.empty(1, np.int64)
    for _ in range(STEP_COUNT):
        local_particles, outgoing, counts = _run_step(particles, rank, rank_count)
        comm.Alltoall((counts, MPI.INT64_T), (out_counts, MPI.INT64_T))
        recv_counts = out_counts.tolist()
        incoming = np.empty((sum(recv_counts), FIELD_COUNT))
        comm.Alltoallv((outgoing, counts.tolist(), particle_type), (incoming, recv_counts, particle_type))
        particles = np.concatenate([local_particles, incoming])
        load[0] = len(particles)
        comm.Allreduce(MPI.IN_PLACE, (load, MPI.INT64_T), MPI.MAX)
        loads.append(load[0])
    particle_type.Free()
    return _pack_result(particles, loads)


def compute_expected(rank: int, rank_count: int) -> np.ndarray:
    particles, loads = INITIAL_PARTICLES.copy(), []
    for _ in range(STEP_COUNT):
        _move_particles(particles)
        loads.append(np.bincount(_compute_owner_ranks(particles, rank_count)).max())
    return _pack_result(_select_local_particles(particles, rank, rank_count), loads)


def _move_particles(particles: np.ndarray) -> None:
    positions = particles[:, POSITION] + particles[:, VELOCITY]
    particles[:, POSITION] = positions - np.floor(positions)


def _compute_owner_ranks(particles: np.ndarray, rank_count: int) -> np.ndarray:
    return (particles[:, POSITION] * rank_count).astype(np.int64)


def _select_local_particles(particles: np.ndarray, rank: int, rank_count: int) -> np.ndarray:
    return particles[_compute_owner_ranks(particles, rank_count) == rank]


def _run_step(particles: np.ndarray, rank: int, rank_count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Move `particles`. Return the local ones, the outgoing ones sorted by new rank, and the count for each rank."""
    _move_particles(particles)
    owners = _compute_owner_ranks(particles, rank_count)
    is_staying = owners == rank
    leaving_indices = np.flatnonzero(~is_staying)
    destinations = owners[leaving_indices]
    outgoing = particles.take(leaving_indices[destinations.argsort()], axis=0)
    return particles.compress(is_staying, axis=0), outgoing, np.bincount(destinations, minlength=rank_count)


def _pack_result(particles: np.ndarray, loads: list[int]) -> np.ndarray:
    return np.append(particles[particles[:, PARTICLE_ID].argsort()], loads)
