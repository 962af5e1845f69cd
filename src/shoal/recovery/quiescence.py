"""Checks that no call or message is in flight between two steps of `shoal.steps`, since a replay would omit it."""

from collections.abc import Sequence

import numpy as np

from shoal.comm.communicator import ALL_REQUESTS, Communicator
from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.core.polling import Backoff
from shoal.kernels import layout
from shoal.runtime.process import runtime

# About 4 s, for messages in transit. The limit is a count because each poll is a collective that all ranks must make.
MAX_POLL_COUNT = 70
_MAX_POLL_INTERVAL_SECONDS = 0.064


def check_no_pending_calls(step: int) -> None:
    """Raise `RuntimeError` for a pending collective or receive. A pending send is allowed, as it may have arrived."""
    for group in filter(Communicator.has_requests, runtime.list_groups()):
        for request in (*group.list_collectives(ALL_REQUESTS), *group.list_messages(ALL_REQUESTS)):
            is_receive_or_probe = request.kind >= layout.RECV
            if (request.kind == layout.COLLECTIVE or is_receive_or_probe) and not request.is_done:
                raise _create_error(f"{group.describe_request(request)} is pending", step)


def wait_for_quiescence(group: Communicator, step: int, values: Sequence[float] = ()) -> list[float]:
    """Wait for every rank and for the receipt of every message. Return the mean over ranks of each of `values`."""
    process = group.process
    backoff = Backoff(_MAX_POLL_INTERVAL_SECONDS)
    for _ in range(MAX_POLL_COUNT):
        process.drain_messages()
        has_pending = any(comm.list_messages(1) for comm in list(process.groups.values())) or process.unexpected_bytes
        sent_minus_received = process.router.compute_envelope_balance()
        sums = np.array([sent_minus_received, has_pending, *values], np.float64)
        group.run_call(group.builder.all_reduce(NUMERIC_DTYPES["float64"], len(sums), "sum"), sums, sums)
        in_transit_count, pending_count, *value_sums = sums.tolist()
        if in_transit_count == pending_count == 0:
            return [value_sum / group.size for value_sum in value_sums]
        backoff.sleep()
    raise _create_error("a message has been sent and not received", step)


def _create_error(cause: str, step: int) -> RuntimeError:
    return RuntimeError(
        f"{cause} at the start of step {step}, so shoal.steps could not replay from there\n"
        "  Complete every call, and receive every message, in the step that starts it."
    )
