"""The cause of a failure, as a JSON-serializable value from which every rank derives its exception."""

import linecache
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from shoal.core import errors

type CallSite = tuple[str, int] | None
"""The file name and line number of the user's code that made a call, or None if that is unknown."""


class FailureKind(StrEnum):
    """Each value is the name of the class in `shoal.core.errors` that the failure is raised as."""

    ERROR = "Error"
    RANK_DIED = "RankDied"
    RANK_STALLED = "RankStalled"
    CALL_MISMATCH = "CallMismatch"
    DEADLOCK = "Deadlock"
    REVOKED = "Revoked"
    REPLAY_MISMATCH = "ReplayMismatch"


class Failure(NamedTuple):
    """`ranks` are the faulty global ranks. The error message consists of `cause`, the `details` and `advice`."""

    kind: FailureKind
    ranks: Sequence[int]
    cause: str
    advice: str
    details: Sequence[str] = ()
    is_killed: bool = False
    """Whether `ranks` terminated without running their exit handlers, so that restarting them may succeed."""
    revoked_context: int | None = None
    """The context ID of the revoked group. The failure also propagates to groups that wait for its ranks."""

    @classmethod
    def from_error(cls, error: BaseException) -> "Failure | None":
        """Return the failure that `error` was derived from, or None for any other exception."""
        return error.failure if isinstance(error, errors.Error) else None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Failure":
        """Rebuild a failure from `fields`, the decoded JSON list of its fields."""
        return cls(FailureKind(fields[0]), *fields[1:])

    def add_details(self, *details: str) -> "Failure":
        """Return a copy with `details` appended."""
        return self._replace(details=[*self.details, *details])

    def to_error(self, call_site: CallSite = None) -> errors.Error:
        """Build the exception to raise. It quotes the source line at `call_site`."""
        details = list(self.details)
        if call_site:
            filename, line_number = call_site
            source_line = linecache.getline(filename, line_number).strip()
            details += [f"This rank's call is at {filename}:{line_number}", f"  {source_line}"]
        lines = [line for detail in (*details, self.advice) for line in detail.splitlines() if line.strip()]
        return getattr(errors, self.kind)("\n  ".join([self.cause, *lines]), self.ranks, self)


def make_interruption_failure(global_rank: int, group_name: str) -> Failure:
    """Describe a call that Ctrl-C or a signal handler's exception left incomplete on `global_rank`."""
    cause = f'rank {global_rank} was interrupted in a call of group "{group_name}"'
    advice = "The call is incomplete, so the group cannot be used again: close it and create a new one."
    return Failure(FailureKind.ERROR, [global_rank], cause, advice)
