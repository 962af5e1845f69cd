"""Waiting and detecting failures during bootstrap, before the job's failure monitor exists."""

import json
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NoReturn, Self

from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind
from shoal.core.os_errors import is_system_error, suppress_system_errors
from shoal.core.polling import Stopwatch, poll_until
from shoal.health import monitor
from shoal.health.failures import make_initialization_failure
from shoal.health.join_wait import JOIN_WAIT_RECORD, JoinWait, get_command
from shoal.runtime.launcher_log import is_cluster_job, post_upstream_failure
from shoal.runtime.stores import StaleStoreError, Store, StoreConnectionError
from shoal.transport.shm.job_file import JobFile
from shoal.transport.system import processes

EXIT_CHECK_INTERVAL_SECONDS = 0.1
PUBLISH_INTERVAL_SECONDS = 0.25
FAILURE_KEY = "failure"
"""The store key whose value is the first `Failure` on any rank, as JSON, or the rank of a `SupersededError`."""

_COMPLETE = "complete"  # the outcome of an `all_gather` that has not failed
_RESTART_ADVICE = "Determine why that rank exited, then restart the job."
_TIMEOUT_ADVICE = "Check that every rank is started, and that it initializes."


class BootstrapError(Exception):
    """Propagates `failure` to `BootstrapAttempt.__exit__`, which raises it as a `shoal.Error`."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.cause)
        self.failure = failure


class RankExitedError(BootstrapError):
    def __init__(self, ranks: Sequence[int]) -> None:
        cause = f"{format_ranks(ranks)} died during the initialization of the job"
        super().__init__(Failure(FailureKind.RANK_DIED, ranks, cause, _RESTART_ADVICE, is_killed=True))


class SupersededError(RankExitedError):
    """A newer process has joined with a rank of this attempt, so that rank's old process has exited."""


_CONVERTED_ERROR_TYPES = BootstrapError, StoreConnectionError, MemoryError, ImportError, RuntimeError, ValueError
"""The exceptions, other than system errors, that `BootstrapAttempt` converts to a `shoal.Error`."""


class BootstrapAttempt:
    """A context manager that writes an exception to `store` for the peers, and raises the first one of any rank.

    `rank` and `ranks` are global ranks. `timeout`, in seconds, runs from the first `check_ranks`, and pauses while
    this process is suspended. `job_name` is the launcher's name for the job, or "", and `frontend` is the API that
    joins. Both are only for `shoal status`.
    """

    def __init__(self, rank: int, ranks: Sequence[int], timeout: float, job_name: str, frontend: str) -> None:
        self.rank, self.ranks, self.timeout = rank, ranks, timeout
        self._job_name, self._frontend = job_name, frontend
        self.store = Store()
        """The key-value store of this attempt, which `discovery.py` assigns."""
        self.pids: dict[int, int] = {}
        """The pid of each rank whose process is visible from this one."""
        self._start_time = self._exit_check_time = self._publish_time = 0.0
        self._wait_file: JobFile | None = None
        self._has_warned = False

    @cached_property
    def _stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def check_ranks(self, awaited_ranks: Sequence[int] = ()) -> None:
        """Raise `BootstrapError` if any rank has failed or died, or if the `awaited_ranks` have timed out."""
        now = time.monotonic()
        self._start_time = self._start_time or now
        elapsed_seconds = self._stopwatch.read_seconds()
        dead_ranks = []
        if now - self._exit_check_time > EXIT_CHECK_INTERVAL_SECONDS:
            self._exit_check_time = now
            dead_ranks = self._find_dead_ranks()
        exit_descriptions = self.store.get_exited_ranks()
        if text := self.store.get(FAILURE_KEY):  # read last, since a rank stores its failure before it exits
            raise _parse_failure(text)
        for rank, description in exit_descriptions.items():
            if rank in awaited_ranks:
                cause = f"{description} before it joined the job"
                raise BootstrapError(Failure(FailureKind.RANK_DIED, [rank], cause, _RESTART_ADVICE))
        if dead_ranks:
            raise RankExitedError(dead_ranks)
        if awaited_ranks:
            self._check_timeout(awaited_ranks, elapsed_seconds)
            self._publish_wait(awaited_ranks, now)

    def wait_for_ranks(
        self, get_awaited_ranks: Callable[[], Sequence[int]], make_progress: Callable[[], object] | None = None
    ) -> None:
        """Poll `get_awaited_ranks` until it returns no rank. Between polls, call `check_ranks` and `make_progress`."""

        def is_done() -> bool:
            if awaited_ranks := get_awaited_ranks():
                self.check_ranks(awaited_ranks)
            return not awaited_ranks

        poll_until(is_done, make_progress=make_progress)

    def all_gather(
        self,
        key: str,
        text: str,
        make_progress: Callable[[], object] | None = None,
        find_unresponsive_ranks: Callable[[], list[int]] = list,
    ) -> dict[int, str]:
        """Store `text` under `key`, and return every rank's text. A timeout names the unresponsive ranks, if any.

        The first rank whose wait ends stores the outcome, so either every rank returns or every rank raises. Otherwise
        a late rank would find every text, and then report as dead a peer that had already raised.
        """

        def get_awaited_ranks() -> list[int]:
            missing_ranks = self.read_missing_texts(key, texts)
            return missing_ranks and (find_unresponsive_ranks() or missing_ranks)

        texts = {self.rank: self.store.set_if_absent(f"{key}/{self.rank}", text)}
        outcome = _COMPLETE
        try:
            self.wait_for_ranks(get_awaited_ranks, make_progress)
        except SupersededError:
            raise
        except BootstrapError as error:
            outcome = json.dumps(error.failure)
        try:
            # Read first, because under `shoal run --hosts` each write is a round trip, and is copied to every host.
            outcome = self.store.get(f"{key}/outcome") or self.store.set_if_absent(f"{key}/outcome", outcome)
        except (BootstrapError, StoreConnectionError):
            if outcome == _COMPLETE:  # otherwise this rank's failure precedes that of the store
                raise
        if outcome != _COMPLETE:
            raise _parse_failure(outcome)
        self.read_missing_texts(key, texts)
        return {rank: texts[rank] for rank in self.ranks}

    def read_missing_texts(self, key: str, texts: dict[int, str]) -> list[int]:
        """Add to `texts` what the other ranks have stored under `key`, and return the ranks that are still missing."""
        for rank in self.ranks:
            if rank not in texts and (text := self.store.get(f"{key}/{rank}")):
                texts[rank] = text
        return [rank for rank in self.ranks if rank not in texts]

    def raise_timeout(self, ranks: Sequence[int], advice: str = _TIMEOUT_ADVICE) -> NoReturn:
        """Fail the attempt because `ranks` have not joined. `ranks` is empty if the missing ranks are unknown."""
        subject = format_ranks(ranks) if ranks else "some rank"
        cause = f"{subject} did not join the job before the timeout of {self.timeout:g} s"
        raise BootstrapError(Failure(FailureKind.RANK_STALLED, ranks, cause, advice))

    def make_failure(self, error: BaseException) -> Failure:
        """Return the failure to report to the other ranks when `error` ends this rank's attempt."""
        if isinstance(error, BootstrapError):
            return error.failure
        if not isinstance(error, StoreConnectionError):
            return make_initialization_failure(self.rank, "the job", error)
        if dead_ranks := self._find_dead_ranks():
            return RankExitedError(dead_ranks).failure
        cause = "the store was lost during the initialization of the job"
        advice = (
            "Its server, which is usually rank 0, has exited or closed it. If that was the store of an earlier group, "
            "add a barrier before creating the next group, or use another port for it."
        )
        return Failure(FailureKind.ERROR, [], cause, advice, [str(error)])

    def store_failure(self, failure: Failure) -> Failure:
        """Store `failure` unless a rank has stored one, and return the first. Return `failure` if the store fails."""
        with suppress(Exception):
            first_error = _parse_failure(self.store.set_if_absent(FAILURE_KEY, json.dumps(failure)))
            if not isinstance(first_error, SupersededError):
                return first_error.failure
        return failure

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if self._wait_file:
            self._wait_file.close()
        if not error:
            return
        failure = self.store_failure(self.make_failure(error))
        if self.rank not in failure.ranks and not isinstance(error, StaleStoreError):  # which the caller may retry
            post_upstream_failure(failure.kind, failure.ranks)  # so that the launcher reports the faulty ranks
        if is_system_error(error) or isinstance(error, _CONVERTED_ERROR_TYPES):
            raise failure.to_error() from (None if isinstance(error, BootstrapError) else error)

    def _find_dead_ranks(self) -> list[int]:
        return [rank for rank, pid in self.pids.items() if processes.has_exited(pid)]

    def _publish_wait(self, awaited_ranks: Sequence[int], now: float) -> None:
        """Record `awaited_ranks` in a memfd, which `shoal status` reads."""
        if sys.platform != "linux" or now - max(self._start_time, self._publish_time) < PUBLISH_INTERVAL_SECONDS:
            return
        self._publish_time = now
        lowest_pid = min([os.getpid(), *self.pids.values()])
        wait = JoinWait(
            job_id=f"{self._job_name or lowest_pid} {self._frontend} {socket.gethostname()}",
            size=len(self.ranks),
            rank=self.rank,
            awaited_ranks=list(awaited_ranks),
            start_time=self._start_time,
            publish_time=now,
            pid=os.getpid(),
            command=get_command(),
            is_cluster_job=is_cluster_job(),
        )
        with suppress_system_errors():  # a job can run without the record, as in a sandbox that forbids `memfd_create`
            self._wait_file = self._wait_file or JobFile()
            self._wait_file.write_record(JOIN_WAIT_RECORD, wait)

    def _check_timeout(self, awaited_ranks: Sequence[int], elapsed_seconds: float) -> None:
        if elapsed_seconds > self.timeout:
            self.raise_timeout(awaited_ranks)
        if elapsed_seconds > monitor.WARNING_DELAY_SECONDS and not self._has_warned:
            self._has_warned = True
            if self.rank == min(set(self.ranks) - set(awaited_ranks), default=self.rank):
                message = "%s did not join the job within %g s"
                monitor.log.warning(message, format_ranks(awaited_ranks), monitor.WARNING_DELAY_SECONDS)


def _parse_failure(text: str) -> BootstrapError:
    return SupersededError([int(text)]) if text.isdecimal() else BootstrapError(Failure.from_json(json.loads(text)))
