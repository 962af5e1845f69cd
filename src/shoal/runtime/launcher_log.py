"""The append-only log that the launcher, `shoal run`, shares with its ranks as a key-value store and for failures.

A launcher rank is the rank that `shoal run` assigned to a process. It stays the same if the program changes RANK.
An upstream failure is an error of one rank that another rank caused.

With `--hosts`, the ranks of each host share a replica of the log. They append requests, which the agent (the
launcher's process on that host) forwards. The launcher orders the records, and each agent appends them to its replica.
"""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shoal.core.errors import format_ranks
from shoal.core.os_errors import suppress_system_errors
from shoal.core.polling import poll_until
from shoal.runtime.stores import Store, StoreConnectionError

_DESCRIPTOR_VARIABLE = "SHOAL_STORE"  # "descriptor:inode", followed by `_REPLICA_SUFFIX` for a replica
_PATH_VARIABLE = "SHOAL_STORE_PATH"
_RANK_VARIABLE = "SHOAL_LAUNCHED_AS"  # "rank/size"
VARIABLE_NAMES = (_DESCRIPTOR_VARIABLE, _PATH_VARIABLE, _RANK_VARIABLE)
COMMIT_TIMEOUT_SECONDS = 60.0
_REQUEST_PREFIX, _REPLICA_SUFFIX = "?", ":replica"


class LogStore(Store):
    """A store in a file of JSON lines. Ranks inherit `descriptor`, so they can write even at RLIMIT_NOFILE.

    `uses_launcher_ranks` is false if the job renumbers its ranks, and `get_exited_ranks` then returns no ranks.
    """

    _record_prefix = ""

    def __init__(self, descriptor: int, uses_launcher_ranks: bool = True) -> None:
        self.descriptor, self._uses_launcher_ranks = descriptor, uses_launcher_ranks
        self._values: dict[str, str] = {}
        self._read_offset = 0

    def append(self, key: str, value: str) -> None:
        """Add a record, which takes effect unless `key` has an earlier one."""
        self.write_records(f"{self._record_prefix}{json.dumps([key, value])}\n")

    def write_records(self, lines: str) -> None:
        os.write(self.descriptor, lines.encode())

    def read_text(self, offset: int) -> str:
        """Return the complete lines from `offset` on. They are ASCII, so each character is one byte."""
        data = os.pread(self.descriptor, os.fstat(self.descriptor).st_size - offset, offset)
        return data[: data.rfind(b"\n") + 1].decode()

    def set_if_absent(self, key: str, value: str) -> str:
        self.append(key, value)
        return self.get(key) or value

    def get(self, key: str) -> str | None:
        return self._values.get(key) or self._read_records().get(key)

    def post_exit(self, rank: int, description: str) -> None:
        with suppress_system_errors():  # a full disk must not end the other ranks
            self.append(f"exited/{rank}", description)

    def get_exited_ranks(self) -> dict[int, str]:
        return dict(self._iterate_rank_records("exited")) if self._uses_launcher_ranks else {}

    def post_lost_rank(self, rank: int) -> None:
        """Record that the launcher has lost the connection to the host of `rank`."""
        with suppress_system_errors():
            self.append(f"lost/{rank}/{time.monotonic_ns()}", "yes")

    def list_lost_ranks(self) -> list[int]:
        return [rank for rank, _ in self._iterate_rank_records("lost")]

    def get_upstream_failures(self) -> dict[int, str]:
        """Return each rank's latest `post_upstream_failure`, ordered from the oldest to the newest."""
        failures: dict[int, str] = {}
        for rank, description in self._iterate_rank_records("upstream_failure"):
            failures.pop(rank, None)
            failures[rank] = description
        return failures

    def get_abort_codes(self) -> dict[int, int]:
        """Return the exit code for each rank in which a process has called `post_abort`."""
        return {rank: int(exit_code) for rank, exit_code in self._iterate_rank_records("aborted")}

    def iterate_new_groups(self) -> Iterator[tuple[int, list[int], list[int] | None]]:
        """Yield `(rank, ranks, parent_ranks)` for each call of `report_new_group`."""
        for rank, value in self._iterate_rank_records("new_group"):
            ranks, parent_ranks = json.loads(value)
            yield rank, ranks, parent_ranks

    def _iterate_rank_records(self, prefix: str) -> Iterator[tuple[int, str]]:
        """Yield `(rank, value)` for each key that starts with `prefix/rank`."""
        for key, value in list(self._read_records().items()):
            if key.startswith(f"{prefix}/"):
                yield int(key.split("/")[1]), value

    def _read_records(self) -> dict[str, str]:
        offset = self._read_offset  # concurrent threads may read the same records, which has no further effect
        text = self.read_text(offset)
        for line in text.splitlines():
            if not line.startswith(_REQUEST_PREFIX):
                self._values.setdefault(*json.loads(line))
        self._read_offset = offset + len(text)
        return self._values


class LogReplica(LogStore):
    """One host's copy of the launcher's log. A record takes effect once the launcher has sent it back."""

    _record_prefix = _REQUEST_PREFIX
    _request_offset = 0

    def set_if_absent(self, key: str, value: str) -> str:
        self.append(key, value)
        if (committed_value := poll_until(lambda: self.get(key), timeout_seconds=COMMIT_TIMEOUT_SECONDS)) is None:
            raise StoreConnectionError(f"shoal run did not reply to this host in {COMMIT_TIMEOUT_SECONDS:g} s")
        return committed_value

    def read_requests(self) -> str:
        """Return the records that the ranks have requested since the previous call. Only the agent calls it."""
        text = self.read_text(self._request_offset)
        self._request_offset += len(text)
        return "".join(line[1:] for line in text.splitlines(keepends=True) if line.startswith(_REQUEST_PREFIX))


def get_log_variables(log: LogStore, rank: int, size: int) -> dict[str, str]:
    """Return the environment variables for a rank that inherits the descriptor of `log`."""
    suffix = _REPLICA_SUFFIX if isinstance(log, LogReplica) else ""
    return {
        _DESCRIPTOR_VARIABLE: f"{log.descriptor}:{os.fstat(log.descriptor).st_ino}{suffix}",
        _PATH_VARIABLE: f"/proc/{os.getpid()}/fd/{log.descriptor}",
        _RANK_VARIABLE: f"{rank}/{size}",
    }


def open_launcher_log(uses_launcher_ranks: bool = True) -> LogStore | None:
    """Return the log of `shoal run`, or None if this process has not inherited its descriptor."""
    with suppress(KeyError, ValueError), suppress_system_errors():
        descriptor, inode = map(int, os.environ[_DESCRIPTOR_VARIABLE].split(":")[:2])
        if os.fstat(descriptor).st_ino == inode:
            return _get_log_class()(descriptor, uses_launcher_ranks)
    return None


def is_cluster_job() -> bool:
    """Return whether `shoal run --hosts` started this process."""
    return os.environ.get(_DESCRIPTOR_VARIABLE, "").endswith(_REPLICA_SUFFIX)


def _get_log_class() -> type[LogStore]:
    return LogReplica if is_cluster_job() else LogStore


def create_lost_rank_reader(global_ranks: Mapping[int | None, int]) -> Callable[[], list[int]]:
    """Return a function that lists the `global_ranks` (keyed by launcher rank) on hosts lost after this call."""
    if not (is_cluster_job() and (log := open_launcher_log())):
        return list
    earlier_count = len(log.list_lost_ranks())  # the processes that were lost earlier have been replaced
    return lambda: [global_ranks[rank] for rank in log.list_lost_ranks()[earlier_count:] if rank in global_ranks]


def get_launcher_rank() -> int | None:
    text = os.environ.get(_RANK_VARIABLE, "").partition("/")[0]
    return int(text) if text.isdecimal() else None


def is_launcher_rank(rank: int, size: int) -> bool:
    """Return whether `shoal run` started this process as `rank` in a job of `size` ranks."""
    return os.environ.get(_RANK_VARIABLE) == f"{rank}/{size}"


def post_upstream_failure(error_name: str, faulty_ranks: Sequence[int]) -> None:
    """Notify the launcher that `faulty_ranks` caused this rank's error, in case this rank exits before they do."""
    rank, log = get_launcher_rank(), open_launcher_log()
    if rank is not None and log:
        with suppress_system_errors():
            description = f"{error_name} named {format_ranks(faulty_ranks)}"
            log.append(f"upstream_failure/{rank}/{time.monotonic_ns()}", description)


def post_abort(exit_code: int) -> bool:
    """Have the launcher terminate this process's rank with `exit_code`, and return whether the request reached it.

    This also works in a descendant of the rank that did not inherit the log's descriptor.
    """
    with suppress(KeyError), suppress_system_errors():
        log = open_launcher_log()
        inode = os.environ[_DESCRIPTOR_VARIABLE].split(":")[1]
        if not log and str(Path(os.environ[_PATH_VARIABLE]).stat().st_ino) == inode:
            log = _get_log_class()(os.open(os.environ[_PATH_VARIABLE], os.O_RDWR | os.O_APPEND))
        if log and (rank := get_launcher_rank()) is not None:
            log.append(f"aborted/{rank}", str(exit_code))
            return True
    return False


def report_new_group(ranks: Sequence[int | None], parent_ranks: Sequence[int | None] | None = None) -> None:
    """Notify the launcher that this rank continues with only `ranks`, out of `parent_ranks`. Both hold launcher ranks.

    Without `parent_ranks` the group is a new world. A new world is reported only after an upstream failure, because a
    program may also split its job deliberately and still need every rank.
    """
    rank, log = get_launcher_rank(), open_launcher_log()
    with suppress_system_errors():
        if rank is not None and log and (parent_ranks or rank in log.get_upstream_failures()):
            log.append(f"new_group/{rank}/{time.monotonic_ns()}", json.dumps([ranks, parent_ranks]))
