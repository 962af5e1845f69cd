"""Initializing the installed MPI library through mpi4py, for ranks that an MPI launcher started."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from shoal.core.polling import poll_until
from shoal.runtime import real_mpi4py

if TYPE_CHECKING:  # `python -m shoal.mpi` imports this module, and must not load NumPy before the program configures it
    from shoal.runtime.bootstrap.attempt import BootstrapAttempt

POLL_INTERVAL_SECONDS = 0.0003  # MPI and UCX make progress only while they are polled
MAX_PUBLISH_DELAY_SECONDS = 30.0  # a rank that waits less than the delay never uses the launcher's name service
_PORT_NAME = "none"  # the value of a published name, which no rank reads

_pending_duplicates: list[tuple[Any, Any]] = []
"""The `Idup` of a failed bootstrap attempt. MPI cannot cancel it, and a late rank's first `Idup` matches it."""


def get_world(size: int | None = None) -> Any:
    """Return MPI's `COMM_WORLD`, or None unless MPI is running with `size` ranks (any number if `size` is None).

    This may initialize MPI. An MPI library that does not support this process's launcher runs with one rank.
    """
    try:
        MPI = real_mpi4py.import_mpi()
    except (ImportError, RuntimeError):
        return None
    is_running = MPI.Is_initialized() and not MPI.Is_finalized()
    return MPI.COMM_WORLD if is_running and size in (None, MPI.COMM_WORLD.size) else None


def duplicate_world(attempt: "BootstrapAttempt", world: Any) -> Any:
    """Return a duplicate of the mpi4py communicator `world`, whose messages cannot match the program's."""
    if not _pending_duplicates:
        _pending_duplicates.append(world.Idup())
    duplicate, request = _pending_duplicates[0]
    wait_for_request(attempt, request, attempt.check_ranks)
    _pending_duplicates.clear()
    return duplicate


def wait_for_request(attempt: "BootstrapAttempt", request: Any, make_progress: Callable[[], object] | None) -> None:
    """Wait for the `request` of a nonblocking MPI collective. At the timeout of `attempt`, name the missing ranks.

    A collective does not show which ranks are in it, and a message on `COMM_WORLD` could match the program's receive.
    So a rank that waits a long time publishes a name in MPI's name service, which its peers look up at the timeout.
    """
    poll_request = partial(
        poll_until, request.Test, max_interval_seconds=POLL_INTERVAL_SECONDS, make_progress=make_progress
    )
    publish_delay_seconds = min(attempt.timeout / 10, MAX_PUBLISH_DELAY_SECONDS)
    if poll_request(timeout_seconds=publish_delay_seconds):
        return
    _call_name_service("Publish_name", attempt.rank, _PORT_NAME)
    if poll_request(timeout_seconds=attempt.timeout - publish_delay_seconds):
        _call_name_service("Unpublish_name", attempt.rank, _PORT_NAME)
        return
    missing_ranks = [rank for rank in attempt.ranks if not _call_name_service("Lookup_name", rank)]
    if not missing_ranks or attempt.rank in missing_ranks:  # this rank seems missing if there is no name service
        attempt.raise_timeout([], "MPI does not report which rank is missing. Check that every rank initializes.")
    attempt.raise_timeout(missing_ranks)


def _call_name_service(function_name: str, rank: int, *arguments: str) -> bool:
    """Call mpi4py's `function_name` with the service name of `rank`, and return whether it succeeded."""
    MPI = real_mpi4py.import_mpi()
    if any(comm.Get_errhandler() != MPI.ERRORS_RETURN for comm in (MPI.COMM_WORLD, MPI.COMM_SELF)):
        return False  # an error would abort the job
    try:
        getattr(MPI, function_name)(f"shoal-waiting-{rank}", *arguments)
    except (MPI.Exception, NotImplementedError):
        return False
    return True
