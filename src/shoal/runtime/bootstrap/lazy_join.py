"""Joining a job only at a rank's first call, for a frontend (API) that programs also import just to read their rank.

Every rank must join before any can communicate, yet a correct program may give some ranks no calls. So a rank that ends
without having joined waits, as it would in MPI_Finalize, until another rank joins or no rank can join. If all the
ranks end that way, they join, because a destructor may still communicate when it is too late to join.
"""

import os
import sys
from contextlib import suppress

from shoal.comm.communicator import Communicator
from shoal.core.polling import Backoff, Stopwatch
from shoal.runtime import timeouts
from shoal.runtime.bootstrap.join import join_job
from shoal.runtime.launcher_log import LogStore, open_launcher_log
from shoal.runtime.process import runtime

STARTUP_SKEW_SECONDS = 5.0
"""How long an idle rank (one that ends without joining) waits for ranks that have not imported the frontend."""


class LazyJoin:
    """Under `shoal run`, each rank sets `loaded`, then `joining` or `idle`, in the launcher's key-value log."""

    def __init__(self, frontend: str, rank: int, size: int) -> None:
        self._frontend, self._rank, self._size = frontend, rank, size
        self._log = open_launcher_log()
        self._is_decided = False
        """Whether this process has already joined, or has determined that it will not join at its exit."""
        self.communicator: Communicator | None = None
        """The communicator of all ranks, once this rank has joined."""
        if self._log and self._log.set_if_absent(f"{frontend}/loaded/{rank}", str(os.getpid())) != str(os.getpid()):
            self._is_decided = True  # this may be a child of the rank, which must not join as that rank

    def join(self, timeout: float | None = None) -> Communicator:
        """Return the communicator of all ranks, joining the job at the first call."""
        if not self.communicator:
            self._is_decided = True
            self._set_flag("joining")
            # The frontend has reported this rank and size, even if the program has changed the environment since.
            self.communicator = join_job(
                timeouts.resolve_timeout(timeout), rank=self._rank, size=self._size, frontend=self._frontend
            )
        return self.communicator

    def join_if_needed(self, *, wait_for_all: bool = False) -> None:
        """Join if the other ranks may need this one. Call this when the program has finished with the frontend.

        Without `wait_for_all`, stop waiting for ranks that have not loaded the frontend after `STARTUP_SKEW_SECONDS`.
        """
        # A member of another frontend's group must not wait here, since its peers may be waiting for it to exit.
        if self._is_decided or _is_in_any_group():
            return
        self._is_decided = True
        with suppress(Exception):  # the ranks that do communicate report any failure
            if self._log:
                if self._wait_until_join_is_needed(self._log, wait_for_all):
                    self.join()
            elif "SHOAL_JOB" not in os.environ:  # under `shoal run`, only a rank's own child lacks the log
                self.join(timeout=None if wait_for_all else STARTUP_SKEW_SECONDS)

    def _wait_until_join_is_needed(self, log: LogStore, wait_for_all: bool) -> bool:
        """Return True once a rank joins or all are idle, and False once no remaining rank is expected to join."""
        self._set_flag(f"idle/{self._rank}")
        stopwatch = Stopwatch()
        backoff = Backoff()
        while not self._has_flag("joining"):
            busy_ranks = [rank for rank in range(self._size) if not self._has_flag(f"idle/{rank}")]
            exited_ranks = log.get_exited_ranks()  # a join needs every rank, so it fails after any exit
            if not busy_ranks:
                return not exited_ranks
            if wait_for_all:
                busy_ranks = [rank for rank in busy_ranks if rank not in exited_ranks]
            elif exited_ranks:
                return False
            elif stopwatch.read_seconds() > STARTUP_SKEW_SECONDS:
                busy_ranks = [rank for rank in busy_ranks if self._has_flag(f"loaded/{rank}")]
            if not busy_ranks:
                return False
            backoff.sleep()
        return True

    def _set_flag(self, key: str) -> None:
        if self._log:
            self._log.set_if_absent(f"{self._frontend}/{key}", "yes")

    def _has_flag(self, key: str) -> bool:
        return bool(self._log and self._log.get(f"{self._frontend}/{key}"))


def _is_in_any_group() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return runtime.has_peers() or bool(distributed and distributed.is_available() and distributed.is_initialized())
