"""The messages between the controller, which is pytest's own process, and the pytest sessions of the ranks."""

from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

import pytest


def get_test_id(item: pytest.Item) -> str:
    """Return an ID of `item` that is equal in all sessions. `item.nodeid` depends on pytest's arguments and xdist."""
    _file_name, *names_in_file = [node.name for node in item.listchain() if node.path == item.path]
    return "::".join([str(item.path), *names_in_file])


class SessionOptions(NamedTuple):
    """The options with which each rank starts its pytest session."""

    arguments: list[str]  # pytest's command-line arguments
    test_files: list[str]  # the files to collect
    environments: list[dict[str, str]]  # by rank
    directory: Path  # holds the ranks' temporary files
    is_capturing: bool  # whether pytest captures stdout and stderr

    def get_output_path(self, rank: int, stream_name: str) -> Path:
        """Return the file to which "stdout" or "stderr" of `rank` is redirected."""
        return self.directory / f"rank{rank}.{stream_name}"


class Severity(IntEnum):
    """The precedence of a rank's report. The controller shows the rank with the highest as the test's result."""

    SKIPPED = 0
    PASSED = 1
    UNEXPECTEDLY_PASSED = 2  # under a strict xfail marker
    INTERRUPTED = 3  # by the controller, after a timeout or another rank's failure
    RAISED_SHOAL_ERROR = 4  # usually a consequence of another rank's failure
    XFAILED = 5
    FAILED = 6


class DeadlockSite(NamedTuple):
    """The `ranks` of a `shoal.Deadlock`, and the `location`, as "file:line", of the call that raised it."""

    ranks: tuple[int, ...]
    location: str


class PhaseReport(NamedTuple):
    """A serialized `pytest.TestReport` of one rank."""

    data: dict[str, Any]
    severity: Severity
    deadlock: DeadlockSite | None


class TimerUpdate(NamedTuple):
    """pytest-timeout has set a rank's timer to `timeout_seconds`, which is infinite if it has cancelled the timer."""

    timeout_seconds: float


class Interruption(NamedTuple):
    """A `KeyboardInterrupt` or `pytest.exit` that ends a rank's session, and its `location` as "file:line"."""

    error: BaseException
    location: str


class RankWarning(NamedTuple):
    text: str
    category: type[Warning]
    filename: str
    line_number: int


class CompletedTest(NamedTuple):
    """A rank's last message about a test."""

    is_reusable: bool  # whether the rank can run another test: false after a group failure, or with pending messages
    warnings: list[RankWarning]
