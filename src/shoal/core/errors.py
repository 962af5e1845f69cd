"""The exceptions for failures between ranks. Invalid arguments raise `TypeError` or `ValueError` instead."""

from collections.abc import Iterable
from typing import Any


class Error(RuntimeError):
    """A failure between ranks, and the base class of the specific ones. Later calls on a failed group raise it too.

    The first line of `message` names the faulty rank and the call, and the last gives advice. The attribute `ranks` is
    the tuple of the faulty global ranks, and `failure` is for shoal's internal use only. This class itself is raised
    for an interrupted call, a failed initialization, a transport error, an exceeded limit or a closed group.
    """

    __module__ = "shoal"

    def __init__(self, message: str, ranks: Iterable[int] = (), failure: Any = None) -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self.failure = failure  # the `core.failure.Failure` that the message was derived from, or None


class RankDied(Error):
    """The `ranks`, which the call needs, have been killed, have exited or have closed the group. See `Error`."""

    __module__ = "shoal"


class RankStalled(Error):
    """The `ranks` are alive, but the call timed out waiting for them. The message has a stack trace. See `Error`."""

    __module__ = "shoal"


class CallMismatch(Error):
    """The `ranks` made a different call than their peers, or a receive got a mismatched message. See `Error`."""

    __module__ = "shoal"


class Deadlock(Error):
    """The `ranks` wait for each other in a cycle. The message lists their calls. See `Error`."""

    __module__ = "shoal"


class Revoked(Error):
    """A rank has begun to shrink the group, so the group's calls fail. Call `shrink` to continue. See `Error`."""

    __module__ = "shoal"


class ReplayMismatch(Error):
    """On the `ranks`, a step that was replayed after a recovery changed its result. See `shoal.steps` and `Error`."""

    __module__ = "shoal"


def format_ranks(ranks: Iterable[int]) -> str:
    """Return a phrase such as "rank 3" or "ranks 1, 2"."""
    numbers = [str(rank) for rank in ranks]
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(numbers)}"
