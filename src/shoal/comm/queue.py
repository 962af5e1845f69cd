"""A group's pending requests, and the errors that they raise when the group fails. See `kernels.requests.queue`."""

import ctypes
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, NoReturn

from shoal.backends.backend import CollectiveBackend
from shoal.backends.shared_memory import SharedMemory
from shoal.comm import ordering, plans
from shoal.comm.members import Members
from shoal.comm.request import CommRequest
from shoal.core.call import CallBuilder, MessageCall, Steps
from shoal.core.dtypes import GPU_MESSAGE_HEADER, NUMERIC_DTYPES, OBJECT
from shoal.core.errors import Error
from shoal.core.failure import Failure, FailureKind, make_interruption_failure
from shoal.health import call_sites
from shoal.health.failures import make_incomplete_call_failure
from shoal.health.mismatch import MULTIPLE_THREADS_ADVICE, make_message_mismatch_failure
from shoal.health.rank_registry import RankRegistry
from shoal.kernels import layout, native

ALL_REQUESTS = 1 << 62  # as the `max_count` of `list_collectives` and `list_messages`
RECENT_CALL_COUNT = 16  # a mismatch error warns about threads if the calling thread changed within this many calls

ErrorConverter = Callable[[Error], BaseException]


class Queue(native.create_python_type(layout.QueueStruct, "queue_")):  # type: ignore[misc]
    """`ranks` are the group's global ranks, and `context` is an even number that identifies the group in messages.

    `local_backend` serves the ranks on this host, and `backend` serves all ranks. They may be the same object.
    `progress` is the process's `ProgressEngine`.
    """

    is_internal = False
    """Whether only shoal itself calls the group. `shoal run --record` omits such calls, as they depend on timing."""

    def __init__(
        self,
        progress: Any,
        context: int,
        ranks: Sequence[int],
        timeout: float,
        local_backend: SharedMemory,
        backend: CollectiveBackend,
        registry: RankRegistry,
    ) -> None:
        self.process, self._monitor = progress, progress.monitor
        self.local_backend, self.backend, self._header = local_backend, backend, local_backend.header
        self.context, self.ranks, self.timeout, self.name = context, tuple(ranks), timeout, local_backend.header.name
        self.rank, self.size = self.ranks.index(local_backend.header.ranks[local_backend.rank]), len(ranks)
        self.call_index = -1  # call 0 initializes the group
        self.builder = CallBuilder(self.rank, self.size)
        self.members = Members(context, self.ranks, registry, local_backend.header, backend)
        self._channels = (ctypes.c_int64 * self.size)(*progress.router.get_channel_addresses(ranks))
        self.channels, self.blocks = ctypes.addressof(self._channels), backend.blocks
        if backend is not local_backend:
            self.backend_start, self.backend_progress = backend.start, backend.progress
        self.insertion_points: dict[int, CommRequest] = {}  # by thread ID, the request that its collectives precede
        self.request_type = CommRequest
        self.convert_error: ErrorConverter | None = None
        """Converts shoal's errors to a frontend's exception types. Subgroups inherit it."""
        self.stalled_position: tuple[int, int] | None = None
        """The `call_index` and the kind of the first request when `ordering` last stopped waiting for peers."""
        self.closed_reason = f'group "{self.name}" is closed'

    def reject_call(self, error: Exception) -> None:
        """Enqueue a placeholder for a collective that raised `error`, so that peers do not match this rank's next."""
        if not self.is_closed:
            self.start_call(self.builder.rejection(error), None, None)  # with no input and no output

    def add_ordered_callback(self, request: CommRequest, callback: Callable[[], object]) -> None:
        ordering.add_ordered_callback(self, request, callback)

    def flush(self, timeout: float | None = None) -> None:
        """Wait for all pending collectives and their callbacks, without raising their errors."""
        if self.list_collectives(1) and self.owner_thread != threading.get_ident():
            self.start_steps(_make_empty_steps()).wait(timeout)  # completes after every earlier request

    def list_pending_requests(self) -> list[CommRequest]:
        """Return the requests that peers depend on: collectives, sends and matched receives."""
        collectives, messages = self.list_collectives(ALL_REQUESTS), self.list_messages(ALL_REQUESTS)
        requests = [request for request in collectives if request.kind == layout.COLLECTIVE]
        send_kinds = layout.SEND, layout.SSEND
        return requests + [request for request in messages if request.kind in send_kinds or request.is_started]

    def has_requests(self) -> bool:
        return bool(self.list_collectives(1) or self.list_messages(1))

    def finish_pending_requests(self, timeout: float | None) -> None:
        """Wait for the requests that peers depend on, for `timeout` seconds in total, without raising their errors."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self.flush(timeout)
        for request in self.list_pending_requests():
            if request.kind != layout.COLLECTIVE:
                request.wait(deadline and deadline - time.monotonic())

    # Failures.

    def get_failure(self) -> Failure | None:
        return self._header.get_failure()

    def fail_group(self, failure: Failure) -> None:
        """Fail the group on every rank, and abort its requests. Only the first failure is kept."""
        if not self.is_closed:
            self._header.fail_group(failure)
            self.progress_once()

    def interrupt_group(self) -> None:
        """Fail the group because this rank cannot complete a call."""
        self.fail_group(make_interruption_failure(self.ranks[self.rank], self.name))

    def check_open(self) -> None:
        if self.is_closed:
            raise_closed(self.closed_reason, self.convert_error)

    def check_usable(self) -> None:
        """Raise if the group is closed or has failed."""
        self.check_open()
        if failure := self.get_failure():
            self.progress_once()
            raise self.make_error(failure, request=None)

    def make_error(self, failure: Failure, request: CommRequest | None) -> BaseException:
        """Return the exception for `failure`, with the call site of `request`, or of the caller if that is None."""
        if not self.is_closed:  # peers ignore a published failure once its rank has started another call, so renew it
            self._monitor.failures.publish_failure(failure)
        has_changed_thread = self.calling_thread_start_index >= max(0, self.call_index - RECENT_CALL_COUNT)
        if failure.kind is FailureKind.CALL_MISMATCH and has_changed_thread:
            failure = failure.add_details(MULTIPLE_THREADS_ADVICE)
        error = failure.to_error(request.get_call_site() if request else call_sites.find_call_site())
        return self.convert_error(error) if self.convert_error else error

    def make_request_error(self, request: CommRequest) -> BaseException:
        """Return the exception for a failed or cancelled `request` whose `exception` is None."""
        if request.status == layout.CANCELLED:
            return CancelledError()
        if failure := self.get_failure():
            return self.make_error(failure, request)
        error = Error(f"{self.describe_request(request)} was in progress when its group was closed")
        return self.convert_error(error) if self.convert_error else error

    def describe_request(self, request: CommRequest) -> str:
        call = request.get_call()
        if isinstance(call, MessageCall):
            if layout.PlanStruct.from_buffer_copy(request.plan).is_internal:  # its tag and dtype are not the program's
                peer = f"{'to' if call.kind == 'send' else 'source'}={call.peer}"
                return f'{call.kind}(an object with a buffer of {call.nbytes} bytes, {peer}) in group "{self.name}"'
            return f'{call} in group "{self.name}"'
        if not request.is_started:
            return f'{call or "a call"} of group "{self.name}"'
        if not self.call_index:
            return f'the initialization of group "{self.name}"'
        return f'{call}, call {self.call_index} of group "{self.name}"'

    # Compiled code calls these methods by name: see `kernels.upcalls.QueueUpcalls`.

    def abort_backend(self) -> None:
        """Have the backend release all buffers, before the requests of a failed or closed group are completed."""
        if failure := self.get_failure():
            with suppress(OSError):
                self._monitor.failures.publish_failure(failure)
            self.backend.abort(failure)

    def handle_step_error(self, request: CommRequest, error: BaseException) -> None:
        """Handle `error` from the generator of `request`. Fail the group if the generator has yielded a collective."""
        if not isinstance(error, Exception):
            raise error
        request.exception = error
        if request.call_count:
            failure = Failure.from_error(error) or make_incomplete_call_failure(self.ranks[self.rank], self.name, error)
            self._header.fail_group(failure)
        else:
            with ordering.insert_before(self, request):
                self.reject_call(error)

    def reject_message(self, request: CommRequest) -> None:
        """Fail the group, because the message that `request` matched does not fit its buffer or cannot be stored."""
        global_rank = self.ranks[self.rank]
        expected = request.get_call()
        assert isinstance(expected, MessageCall)
        if request.pending_status == layout.NO_MEMORY:
            error = MemoryError(f"cannot allocate a message of {request.nbytes} bytes")
            failure = make_incomplete_call_failure(global_rank, self.name, error)
        else:
            sender, actual = self.ranks[request.peer], _describe_payload(request)
            failure = make_message_mismatch_failure(sender, global_rank, actual, request.tag, expected, self.name)
        self.fail_group(failure)

    def raise_invalid_envelope(self, plan: plans.Plan, peer: Any, tag: Any) -> NoReturn:
        """Raise the error for the invalid `peer` or `tag` of a message."""
        check_envelope = self.builder.send if plan.kind.endswith("send") else self.builder.recv
        check_envelope(plan.dtype, 0, peer, tag)
        raise ValueError(f"peer={peer!r} and tag={tag!r} are not a valid rank and tag")

    def raise_reentrancy_error(self) -> NoReturn:
        raise RuntimeError(
            f'a signal handler, a finalizer or an op cannot wait for a collective of group "{self.name}", '
            "because it runs inside another collective of that group"
        )

    def cache_object_plan(self, key: int, kind: str, root: Any, description: str | None) -> plans.Plan:
        return self.process.plans.cache_plan(key, plans.make_object_plan(self.rank, self.size, kind, root, description))


def raise_closed(reason: str, convert_error: ErrorConverter | None, *_slow_path_arguments: object) -> NoReturn:
    error = Error(f"{reason}, so it cannot be called: create a new group")
    raise convert_error(error) if convert_error else error


def _make_empty_steps() -> Steps[None]:
    yield from ()


def _describe_payload(request: CommRequest) -> str:
    """Return the dtype and the length of the message that the receive `request` has matched, as text."""
    for dtype, description in (GPU_MESSAGE_HEADER, "a GPU tensor"), (OBJECT, "an object"):
        if plans.compute_dtype_code(dtype) == request.dtype_code:
            return description
    for dtype in (request.plan.dtype, *NUMERIC_DTYPES.values()):
        if plans.compute_dtype_code(dtype) == request.dtype_code:
            return f"{dtype.name}[{request.nbytes // max(1, dtype.itemsize)}]"
    return f"{request.nbytes} bytes of another dtype"
