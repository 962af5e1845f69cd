"""The record from which `shoal status` learns which ranks a process waits for before its job exists.

The record is in a memfd of the waiting process, which `shoal status` finds in /proc as it finds a job's shared memory.
"""

import sys
from collections.abc import Sequence
from typing import NamedTuple

from shoal.kernels.layout import WORD_BYTES
from shoal.transport.shm.job_file import JsonRecord

JOIN_WAIT_RECORD = JsonRecord(offset=WORD_BYTES, capacity_bytes=1 << 20)
"""The memfd's first word stays 0, which distinguishes it from a job's memfd, whose first word is a rank count."""
_MAX_ARGUMENT_COUNT, _MAX_ARGUMENT_LENGTH = 32, 200


class JoinWait(NamedTuple):
    """Global rank `rank` waits for `awaited_ranks` to join a job of `size` ranks. Times are `time.monotonic()`."""

    job_id: str
    """Equal on the job's ranks on one host. It is unique to the job and the host, as containers may share /proc."""
    size: int
    rank: int
    awaited_ranks: Sequence[int]
    start_time: float
    publish_time: float
    pid: int
    command: list[str]
    is_cluster_job: bool
    """Whether `shoal run --hosts` started the job. `shoal status` then merges the reports of its hosts."""


def get_command() -> list[str]:
    """Return this process's command line, truncated for display."""
    return [argument[:_MAX_ARGUMENT_LENGTH] for argument in sys.orig_argv[:_MAX_ARGUMENT_COUNT]]
