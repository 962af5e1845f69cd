"""The program of each rank of a `BenchmarkJob`: `python -m shoal.bench.worker MODULE:FRONTEND SOCKET`.

FRONTEND is the class that times one library. SOCKET is the address from which benchmark cases are received.
"""

import os
import sys
from contextlib import closing, suppress
from multiprocessing.connection import Client
from pkgutil import resolve_name


def move_to_core(core: int) -> None:
    """Move this process to `core`, because the scheduler tends to put ranks that wake together on the same core."""
    allowed_cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    if core in allowed_cores:  # Otherwise the previous mask would move the process back.
        os.sched_setaffinity(0, allowed_cores)


def serve_requests(frontend_name: str, address: str) -> None:
    with closing(resolve_name(frontend_name)()) as frontend, Client(address) as connection, suppress(EOFError):
        while True:
            case, budget_seconds, cores = connection.recv()
            if cores:
                move_to_core(cores[frontend.rank % len(cores)])
            connection.send(frontend.measure_case(case, budget_seconds))


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])
