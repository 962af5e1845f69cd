"""`monitored_barrier`: an ordinary barrier whose error message also includes the phrases of Gloo's message."""

from datetime import timedelta

from shoal.comm.communicator import Communicator
from shoal.core import errors
from shoal.torch.work import convert_to_seconds


def run_monitored_barrier(comm: Communicator, timeout: timedelta | float | None, wait_all_ranks: bool) -> None:
    """Run a barrier. The group's timeout applies if `timeout` is None or negative, which is torch's unset value.

    The Gloo phrase in an error names every faulty rank if `wait_all_ranks`, and otherwise the first.
    """
    timeout_seconds = convert_to_seconds(timeout)
    request = comm.start_call(comm.builder.barrier(), None, None)
    if timeout_seconds is not None and timeout_seconds >= 0:
        request.timeout = timeout_seconds
    try:
        request.result()
    except (errors.RankStalled, errors.RankDied, errors.Deadlock) as error:
        global_rank, first_rank = comm.ranks[comm.rank], comm.ranks[0]
        faulty_ranks = [rank for rank in error.ranks if rank != global_rank]  # A deadlock lists this rank too.
        if not faulty_ranks:
            raise
        subject = f"Ranks {', '.join(map(str, faulty_ranks))}" if wait_all_ranks else f"Rank {faulty_ranks[0]}"
        lines = [f"{subject} failed to pass monitoredBarrier."]
        if global_rank != first_rank:
            prefix = f"Rank {global_rank} successfully reached monitoredBarrier, but received errors"
            lines.append(f"{prefix} while waiting for send/recv from rank {first_rank} or another.")
        elif isinstance(error, errors.RankStalled):
            lines.append(f"Rank {global_rank} timed out in monitoredBarrier.")
        raise error.failure.add_details(*lines).to_error(request.get_call_site()) from None
