"""The interface that runs a group's collectives, one at a time. The caller polls, sleeps and enforces timeouts."""

from typing import Any, Protocol

from shoal.core.failure import Failure


class CollectiveBackend(Protocol):
    """One thread at a time calls `start`, `progress` and `abort`. Any thread may call the other methods."""

    blocks: int
    """The address of an array of `layout.Block`: each group rank's buffers, which the caller sets before `start`."""

    def start(self, plan: Any, counts: bytes) -> None:
        """Start the call that `plan`, a `comm.plans.Plan`, describes.

        `counts` is an int64 array of each rank's send count, followed by each rank's receive count. An input and an
        output must be disjoint or the same range, as in an in-place call or in the block that a rank sends to itself.
        """

    def progress(self) -> int:
        """Advance the call without blocking. Return `layout.BLOCKED`, `PROGRESSED` or `DONE`.

        If the ranks have made different calls, record a failure in the group's shared memory header.
        """

    def get_awaited_ranks(self) -> list[int]:
        """Return the group ranks that the current call is waiting for."""

    def abort(self, failure: Failure) -> None:
        """Release the buffers of a failed group, with or without a current call. Nothing accesses them afterwards."""

    def close(self) -> None: ...

    def describe(self) -> str:
        """Return a short description of the transports between the group's ranks."""
