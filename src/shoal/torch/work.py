# mypy: disable-error-code="override"
"""torch's `Work` interface over shoal's requests."""

import math
import time
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.futures import Future

from shoal.comm.request import CommRequest
from shoal.core.call import MessageCall
from shoal.core.errors import RankStalled, format_ranks
from shoal.torch.integration import private_api
from shoal.torch.integration.interception import disable_dynamo_in_methods

_registered_works: dict[UntypedStorage, list["Work"]] = {}
"""The works that shoal has added to torch's registry for `torch.compile`, keyed by the storages of their outputs."""


def convert_to_seconds(timeout: timedelta | float | None) -> float | None:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def wait_for_requests(requests: Sequence[CommRequest], timeout_seconds: float | None) -> None:
    """Wait for `requests`, and raise the first error.

    After `timeout_seconds`, raise `RankStalled` and leave them pending. None and 0 (torch's default) mean no timeout.
    """
    deadline = time.monotonic() + timeout_seconds if timeout_seconds else math.inf
    for request in requests:
        if timeout_seconds and not _wait_with_timeout(request, deadline - time.monotonic()):
            raise _create_timeout_error(request, timeout_seconds)
        request.result()


def _wait_with_timeout(request: CommRequest, timeout_seconds: float) -> bool:
    """Return whether `request` completes within `timeout_seconds`, which as on Gloo overrides the group's timeout."""
    request_timeout = request.timeout
    if request_timeout is None and timeout_seconds > request.comm.timeout:
        request.timeout = math.inf
    try:
        return request.wait(timeout_seconds)
    finally:
        request.timeout = request_timeout


def _create_timeout_error(request: CommRequest, timeout_seconds: float) -> RankStalled:
    comm = request.comm
    call = request.get_call()
    if not isinstance(call, MessageCall):
        awaited_ranks = comm.members.list_awaited_ranks()
    elif call.peer is None:
        awaited_ranks = [rank for rank in comm.ranks if rank != comm.ranks[comm.rank]]
    else:
        awaited_ranks = [comm.ranks[call.peer]]
    subject = format_ranks(awaited_ranks) if awaited_ranks else "an earlier call or callback"
    cause = f"{subject} held up {comm.describe_request(request)} until this wait's timeout of {timeout_seconds:g} s"
    advice = "The call is still pending, and may still write to its tensors: wait for it again."
    return RankStalled(f"{cause}\n  {advice}", awaited_ranks)


@disable_dynamo_in_methods
class Work(private_api.PrivateWorkMethods, dist.Work):
    """The handle of an asynchronous call, which completes with its last request. Its future's value is `outputs`."""

    _future: Future[list[Tensor]] | None = None
    _result_future: Future[int] | None = None
    _is_registered = False

    def __init__(self, requests: Sequence[CommRequest], outputs: list[Tensor]) -> None:
        if private_api.is_profiling():
            private_api.initialize_work_without_event(self)
        else:
            dist.Work.__init__(self)
        self._requests, self.outputs = requests, outputs

    def wait(self, timeout: timedelta | float | None = None) -> bool:
        wait_for_requests(self._requests, convert_to_seconds(timeout))
        if self._is_registered:
            self._unregister_outputs()
        if self._result_future is not None:  # so that the flight recorder shows this call as completed
            self._result_future.wait()
        return True

    def register_outputs(self) -> None:
        """Allow compiled code to wait for this call by applying `wait_tensor` to any of its outputs."""
        self._is_registered = True
        for output in self._list_dense_outputs():
            _registered_works.setdefault(output.untyped_storage(), []).append(self)
            private_api.register_work(output, self)

    def _unregister_outputs(self) -> None:
        """Remove the outputs' storages from torch's registry, except those for which another work is registered.

        torch removes a storage only in `wait_tensor`, which would block until that other work completed too.
        """
        self._is_registered = False
        for output in self._list_dense_outputs():
            storage = output.untyped_storage()
            works = _registered_works.get(storage, [])
            if works and not any(work._is_registered for work in works):
                _registered_works.pop(storage, [])
                private_api.wait_for_tensor(output)

    def _list_dense_outputs(self) -> list[Tensor]:
        return [output for output in self.outputs if not output.is_sparse]

    def is_completed(self) -> bool:
        return all(request.test() for request in self._requests)

    def is_success(self) -> bool:
        return not self.exception()

    def exception(self) -> BaseException | None:
        return next((request.error for request in self._requests if request.error), None)

    def result(self) -> list[Tensor]:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        """Do nothing, since a call on CPU tensors has no stream."""

    def source_rank(self) -> int:
        call = self._requests[0].get_call() if len(self._requests) == 1 else None
        if not call or call.kind != "recv":
            raise RuntimeError("only a receive has a source rank, and this Work is not that of a single receive")
        self.wait()
        return self._requests[0].peer

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            future = self._create_future()
            self._call_on_completion(lambda: self._complete_future(future))
            self._future = future if future.done() and self.is_success() else future.then(self._get_value_or_raise)
        return self._future

    def get_future_result(self) -> Future[int]:
        """Return a future that holds the value of a `WorkResult` once the call has succeeded or failed."""
        if self._result_future is None:
            future: Future[int] = Future()
            self._call_on_completion(lambda: future.set_result(_classify_error(self.exception())))
            self._result_future = future
        return self._result_future

    def _call_on_completion(self, callback: Callable[[], None]) -> None:
        for request in reversed(self._requests):
            if not request.is_done:
                return request.add_callback(lambda: self._call_on_completion(callback))
        return callback()

    def _complete_future(self, future: Future[list[Tensor]]) -> None:
        # `_get_value_or_raise` raises the error. `set_exception` would store it as the value, which C++ reads as
        # tensors, and which the garbage collector cannot see, so the frames of the error's traceback would leak.
        if self.is_success():
            self._set_future_result(future)
        else:
            future.set_result([])

    def _get_value_or_raise(self, completed_future: Future[list[Tensor]]) -> list[Tensor]:
        if error := self.exception():
            raise error
        return completed_future.wait()

    def _create_future(self) -> Future[list[Tensor]]:
        return Future()

    def _set_future_result(self, future: Future[list[Tensor]]) -> None:
        future.set_result(self.outputs)


def _classify_error(error: BaseException | None) -> int:
    if error is None:
        return int(private_api.WorkResult.SUCCESS)
    is_timeout = isinstance(error, RankStalled)
    return int(private_api.WorkResult.TIMEOUT if is_timeout else private_api.WorkResult.COMM_ERROR)


class _WorkReturningGroup(dist.ProcessGroup):
    """A dummy group whose `barrier` returns `work` to C++."""

    work: Work

    def barrier(self, opts: dist.BarrierOptions) -> Work:
        return self.work


def create_cpp_work(work: dist.Work) -> dist.Work:
    """Return a C++ `Work` that keeps `work` alive. torch creates such a wrapper only for a group method's result."""
    if not isinstance(work, Work):
        return work
    group = _WorkReturningGroup(0, 1)  # rank 0 of 1
    group.work = work
    return dist.ProcessGroup.barrier(group, dist.BarrierOptions())
