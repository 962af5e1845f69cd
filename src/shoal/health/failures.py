"""Constructors for the failures that a rank reports about itself or about a shrink. Ranks are global ranks."""

import sys
from collections.abc import Sequence
from contextlib import suppress

from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind

TRACEBACK_ADVICE = "Read that rank's traceback, then restart the job."
MAX_SUMMARY_LENGTH = 1000


def summarize_exception(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message, or only the type if `str(error)` raises."""
    with suppress(Exception):
        return ": ".join([type(error).__name__, *str(error).strip().splitlines()[:1]])[:MAX_SUMMARY_LENGTH]
    return type(error).__name__


def get_active_exception() -> BaseException | None:
    """Return the exception that this thread is handling, or None. A successful `SystemExit` gives None."""
    error = sys.exception()
    return None if isinstance(error, SystemExit) and not error.code else error


def make_exception_failure(rank: int, error: BaseException) -> Failure:
    return Failure(FailureKind.RANK_DIED, [rank], f"rank {rank} raised {summarize_exception(error)}", TRACEBACK_ADVICE)


def make_early_close_failure(rank: int, group_name: str, error: BaseException) -> Failure:
    cause = f'rank {rank} closed group "{group_name}" after an exception, with calls in progress'
    detail = f"Rank {rank} raised {summarize_exception(error)}"
    return Failure(FailureKind.RANK_DIED, [rank], cause, TRACEBACK_ADVICE, [detail])


def make_incomplete_call_failure(rank: int, group_name: str, error: BaseException) -> Failure:
    cause = f'rank {rank} raised {summarize_exception(error)} in the middle of a call of group "{group_name}"'
    return Failure(FailureKind.ERROR, [rank], cause, TRACEBACK_ADVICE)


def make_initialization_failure(rank: int, subject: str, error: BaseException) -> Failure:
    """Describe the `error` that `rank` raised while initializing `subject`, which is the job or a group."""
    cause = f"rank {rank} could not initialize {subject}: {summarize_exception(error)}"
    advice = "Remove that cause, or free memory and descriptors (see ulimit -a), and initialize again on every rank."
    return Failure(FailureKind.ERROR, [rank], cause, advice)


def make_transport_abort_failure(rank: int, error: BaseException) -> Failure:
    cause = f"rank {rank} was interrupted by {summarize_exception(error)} during a transfer between hosts"
    advice = "Its transport is closed, so its groups that span hosts are unusable: close them, and initialize again."
    return Failure(FailureKind.ERROR, [rank], cause, advice)


def make_transfer_failure(rank: int, peer: int, transport_name: str, status: str) -> Failure:
    """Describe a send or a receive between `rank` and `peer` that the transport ended with the error `status`."""
    cause = f"rank {rank} lost a message to or from rank {peer}, because {transport_name} reported: {status}"
    advice = (
        "On InfiniBand, raise `ulimit -l`, and copy arrays that map a read-only file. UCX_LOG_LEVEL=warn logs details."
    )
    return Failure(FailureKind.ERROR, [rank], cause, advice)


def make_call_after_exit_failure(rank: int) -> Failure:
    cause = f"rank {rank} made a call between hosts after it had left the job"
    return Failure(FailureKind.ERROR, [rank], cause, "Make every such call before the process exits or finalizes MPI.")


def make_revocation_failure(rank: int, group_name: str, context_id: int) -> Failure:
    cause = f'rank {rank} revoked group "{group_name}"'
    advice = "Shrink that group on every rank, and use the new group."
    return Failure(FailureKind.REVOKED, [rank], cause, advice, revoked_context=context_id)


def make_exclusion_failure(rank: int, group_name: str) -> Failure:
    cause = f'rank {rank} was unresponsive, so the other ranks of group "{group_name}" have excluded it'
    advice = "Let this rank exit. Increase the timeout if it was only slow."
    return Failure(FailureKind.RANK_STALLED, [rank], cause, advice)


def make_no_majority_failure(unresponsive_ranks: Sequence[int], survivors: Sequence[int], group_name: str) -> Failure:
    cause = (
        f'{format_ranks(unresponsive_ranks)} did not participate in shrinking group "{group_name}", and may be alive'
    )
    detail = f"Only a majority can exclude a live rank, but the survivors are only {format_ranks(survivors)}."
    advice = "Kill the unresponsive ranks, or increase the timeout."
    return Failure(FailureKind.RANK_STALLED, unresponsive_ranks, cause, advice, [detail])


def make_shrink_failure(group_name: str) -> Failure:
    cause = f'a member of group "{group_name}" could not initialize the shrunk group'
    return Failure(FailureKind.ERROR, [], cause, TRACEBACK_ADVICE)
