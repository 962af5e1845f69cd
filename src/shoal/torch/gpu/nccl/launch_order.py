"""Keeps the NCCL launches of different groups in program order, although asynchronous calls launch after they return.

Kernels of two communicators can deadlock if ranks launch them in different orders and the GPU does not overlap them.
"""

from shoal.comm.communicator import Communicator
from shoal.comm.request import CommRequest

MAX_DELAY_SECONDS = 1.0
"""How long a launch waits for an earlier call. The limit prevents a deadlock if peers need the later result first."""

_deferred_calls: dict[Communicator, CommRequest] = {}
"""The request of each group's last asynchronous NCCL call. A request completes when its kernel is launched."""


def record_deferred_call(request: CommRequest) -> None:
    _deferred_calls[request.comm] = request


def list_unlaunched_calls(comm: Communicator | None) -> list[CommRequest]:
    """Return the last unlaunched call of each group other than `comm`, or of every group if `comm` is None."""
    for request in list(_deferred_calls.values()):
        if request.is_done:
            _remove_deferred_call(request)
    return [request for request in list(_deferred_calls.values()) if request.comm is not comm]


def wait_for_launches(requests: list[CommRequest]) -> None:
    """Pop each of `requests`, and wait up to MAX_DELAY_SECONDS for it. Later calls do not wait for it again."""
    while requests:
        request = requests.pop()
        request.wait(MAX_DELAY_SECONDS)
        _remove_deferred_call(request)


def _remove_deferred_call(request: CommRequest) -> None:
    if _deferred_calls.get(request.comm) is request:
        _deferred_calls.pop(request.comm, None)
