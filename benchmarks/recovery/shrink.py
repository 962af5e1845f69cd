"""The last rank kills itself, and rank 0 prints the seconds until the shrunk communicator completes an all-reduce."""

import os
import signal
import time

import numpy as np
from mpi4py import MPI

world, x = MPI.COMM_WORLD.Dup(), np.ones(1)
kill_time = world.bcast(time.monotonic() + 0.2)
try:
    while True:
        if world.rank == world.size - 1 and time.monotonic() >= kill_time:
            os.kill(os.getpid(), signal.SIGKILL)
        world.Allreduce(np.ones(1), x)
except MPI.Exception:
    world.Revoke()
    world = world.Shrink()
    world.Allreduce(np.ones(1), x)
seconds = time.monotonic() - kill_time
assert x[0] == world.size == MPI.COMM_WORLD.size - 1
if world.rank == 0:
    print(seconds, flush=True)
