"""User Level Failure Mitigation (ULFM): `Revoke`, `Agree`, `Shrink` and the acknowledgement of failed ranks."""

import sys

PROGRAM = """
import os, signal
from mpi4py import MPI

def get_error_class(call, *args):
    try:
        call(*args)
    except MPI.Exception as error:
        return error.Get_error_class()

world = MPI.COMM_WORLD
duplicate = world.Dup()
assert (duplicate.Is_revoked(), world.Get_failed().size, world.Agree(~(1 << world.rank))) == (False, 0, ~7)
if world.rank == 2:
    duplicate.Revoke()
assert get_error_class(duplicate.Barrier) == MPI.ERR_REVOKED and duplicate.Is_revoked()
assert duplicate.Shrink().allreduce(1) == 3
world.Agree(1)

if world.rank == 0:
    os.kill(os.getpid(), signal.SIGKILL)
assert get_error_class(world.Barrier) == get_error_class(world.Agree, 1) == MPI.ERR_PROC_FAILED
assert world.Get_failed().Translate_ranks() == [0] and world.Ack_failed() == 1
assert world.Agree(4 + world.rank) == 4
survivor_comm = world.Shrink()
print(survivor_comm.rank, survivor_comm.allgather(world.rank), survivor_comm.Dup().allreduce(world.rank))
"""


def test_a_ulfm_program_continues_without_a_killed_rank(run_script):
    result = run_script(PROGRAM, sys.executable, "-m", "shoal", "run", "-n", 3)
    assert (result.returncode, sorted(result.stdout.splitlines())) == (0, ["0 [1, 2] 3", "1 [1, 2] 3"]), result.stderr
