"""A task farm: rank 0 sends a task to each worker that has finished its previous task, as a pickled object.

A task is to count the primes in a short range. Rank 0's result is the count for each task, and a worker's is empty.
"""

from collections.abc import Iterator
from math import isqrt
from typing import Any

import numpy as np

TASK_COUNT = 400
WIDTHS = np.random.default_rng(0).integers(2, 20, TASK_COUNT).tolist()


def run_on_shoal(world: Any) -> np.ndarray:
    rank = world.rank
    if rank > 0:
        while task := world.recv_object(0):
            world.send_object(_find_primes(task, rank), 0)
        return np.empty(0)
    tasks, counts = _generate_tasks(), np.zeros(TASK_COUNT)
    for worker in range(1, world.size):
        world.send_object(next(tasks, None), worker)
    for _ in range(TASK_COUNT):
        result = world.recv_object()
        world.send_object(next(tasks, None), result["worker"])
        counts[result["task"]] = len(result["primes"])
    return counts


def run_on_mpi(MPI: Any) -> np.ndarray:
    comm = MPI.COMM_WORLD
    rank = comm.rank
    if rank > 0:
        while task := comm.recv(None, 0):
            comm.send(_find_primes(task, rank), 0)
        return np.empty(0)
    tasks, counts = _generate_tasks(), np.zeros(TASK_COUNT)
    for worker in range(1, comm.size):
        comm.send(next(tasks, None), worker)
    for _ in range(TASK_COUNT):
        result = comm.recv()
        comm.send(next(tasks, None), result["worker"])
        counts[result["task"]] = len(result["primes"])
    return counts


def compute_expected(rank: int, rank_count: int) -> np.ndarray:
    return np.empty(0) if rank > 0 else np.array([len(_find_primes(task, 0)["primes"]) for task in _generate_tasks()])


def _generate_tasks() -> Iterator[dict[str, int]]:
    return ({"task": index, "start": 2 + index, "stop": 2 + index + width} for index, width in enumerate(WIDTHS))


def _find_primes(task: dict[str, int], worker: int) -> dict[str, Any]:
    candidates = range(task["start"], task["stop"])
    primes = [number for number in candidates if all(number % divisor for divisor in range(2, isqrt(number) + 1))]
    return {"task": task["task"], "worker": worker, "primes": primes}
