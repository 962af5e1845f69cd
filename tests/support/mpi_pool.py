"""A pool of ranks that run tasks on the `mpi4py.MPI` that their launcher provides. Each rank runs this module."""

import sys
from contextlib import closing, contextmanager
from importlib import import_module

from shoal.testing.process_starters import CommandStarter
from shoal.testing.rank_pool import RankPool
from shoal.testing.worker import run_worker
from tests.support.preloading import REPOSITORY_ROOT


@contextmanager
def open_mpi_pool(rank_count, launcher_command):
    """Yield `run(task, *arguments)`, which returns the results of `task(MPI, *arguments)` in rank order.

    `launcher_command` starts `rank_count` Python processes, and lacks only the final `-m module`.
    """
    pool = RankPool(rank_count, create_mpi_starter(launcher_command), lambda _: import_module("mpi4py.MPI"))
    with closing(pool):
        yield pool.run


def create_mpi_starter(launcher_command):
    return CommandStarter([*launcher_command, "-m", __name__], cwd=REPOSITORY_ROOT)


if __name__ == "__main__":
    from mpi4py import MPI

    run_worker(sys.argv[1], MPI.COMM_WORLD.rank)
