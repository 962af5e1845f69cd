"""The script that `mpiexec` starts for each rank. It applies that rank's settings, and executes the command.

It uses only the standard library. `Mpiexec.create_plan` stores the settings as JSON in `PLAN_VARIABLE`.
"""

import json
import os
import signal
import sys
from contextlib import suppress

PLAN_VARIABLE = "SHOAL_MPIEXEC_PLAN"


def execute_rank() -> None:
    job = json.loads(os.environ.pop(PLAN_VARIABLE))
    rank_settings = job["ranks"][int(os.environ[job["rank_variable"]])]
    os.environ.update(rank_settings["variables"])
    if rank_settings["cpus"]:
        os.sched_setaffinity(0, rank_settings["cpus"])
    # mpiexec does not pass on its parent's descriptors, so reopen them in /proc. If that fails, mpiexec forwards I/O.
    for standard_descriptor, descriptor in enumerate(rank_settings["streams"]):
        if descriptor is not None:
            mode = os.O_WRONLY if standard_descriptor else os.O_RDONLY
            with suppress(OSError):
                os.dup2(os.open(f"{job['descriptor_directory']}/{descriptor}", mode | os.O_NOCTTY), standard_descriptor)
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, which the command would inherit
        signal.signal(signum, signal.SIG_DFL)
    try:
        os.execv(job["command"][0], job["command"])
    except OSError as error:
        sys.exit(f"shoal run: cannot start {job['command'][0]}: {error.strerror}")


if __name__ == "__main__":
    execute_rank()
