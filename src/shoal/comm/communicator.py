"""One rank's endpoint in one group. The frontends (the NumPy, mpi4py and torch APIs) make every call through it.

Any thread may call a communicator, but every rank must make the same collectives in the same order. They run in that
order, one at a time, whether they block or not. Messages are matched independently of them, by source and tag.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Protocol

import numpy as np

from shoal.backends.backend import CollectiveBackend
from shoal.backends.shared_memory import SharedMemory
from shoal.comm import ordering, plans
from shoal.comm.progress import ProgressEngine
from shoal.comm.queue import ALL_REQUESTS, Queue, raise_closed
from shoal.comm.request import CommRequest
from shoal.core.call import Buffer, MessageCall
from shoal.core.errors import Error
from shoal.core.failure import Failure, make_interruption_failure
from shoal.core.polling import poll_until
from shoal.health.failures import get_active_exception, make_early_close_failure
from shoal.health.rank_registry import RankRegistry
from shoal.kernels import layout
from shoal.transport.shm.group_header import ABORTED, CLOSED, CLOSING

FinishHook = Callable[[CommRequest], object] | None
CLOSE_TIMEOUT_SECONDS = 2.0  # for pending requests, at exit or when a group is closed in an `except` block

get_message_plan = lru_cache(256)(plans.make_message_plan)


class GroupOwner(Protocol):
    """The job, which creates groups and owns their shared memory. See `Communicator.create_subgroup`."""

    def open_group(
        self, ranks: Sequence[int], key: str, name: str, timeout: float, serial_number: int | None
    ) -> "Communicator": ...

    def allocate(self, nbytes: int) -> np.ndarray: ...

    def get_initialization_failure(self, context: int, ranks: Sequence[int]) -> Failure | None:
        """Return the failure with which one of `ranks` has aborted the creation of the group with ID `context`."""

    def release_group(self, group: "Communicator") -> None: ...


class Communicator(Queue):
    """Calls are submitted through native methods, which are defined in `kernels.requests.queue_entries`.

    | Arguments | Blocking | Returns a request |
    |---|---|---|
    | A `Call` and its buffers | `run_call` | `start_call` |
    | A generator of calls | `run_steps` | `start_steps` |
    | Python objects | `run_object_collective` | `start_object_collective` |
    | A message | `run_message` | `start_message`, `post_message` |
    """

    def __init__(
        self,
        owner: GroupOwner,
        progress: ProgressEngine,
        registry: RankRegistry,
        context: int,
        ranks: Sequence[int],
        timeout: float,
        local_backend: SharedMemory,
        backend: CollectiveBackend,
    ) -> None:
        super().__init__(progress, context, ranks, timeout, local_backend, backend, registry)
        self.owner = owner
        self._close_lock = threading.Lock()

    def bind_frontend(
        self, slow_path: Callable[[bool, list[Any]], Any], request_type: type[CommRequest] = CommRequest
    ) -> None:
        """Set the frontend's Python fallback, and the class of its requests, which are created without `__init__`.

        `slow_path(is_async, arguments)` makes a call whose arguments the frontend's native code cannot parse. It
        validates them, may cache a plan (see `comm.plans`), and returns the call's value, or its request if `is_async`.
        """
        self.slow_path, self.request_type = slow_path, request_type

    def post_message(
        self, message: MessageCall, buffer: Buffer, keepalive: object = None, finish_hook: FinishHook = None
    ) -> CommRequest:
        """Start `message`, and keep `keepalive` alive until it completes. Call `finish_hook` if it succeeds."""
        plan = get_message_plan(message.kind, message.dtype)
        return self.start_message(plan, buffer, message.peer, message.tag, message.length, keepalive, finish_hook)

    def receive_matched(
        self, probe: CommRequest, message: MessageCall, buffer: Buffer, finish_hook: FinishHook = None
    ) -> CommRequest:
        """Start to receive the message that `probe`, a completed "mprobe", has matched."""
        matched, probe.matched_message = probe.matched_message, None
        if matched is None:
            raise ValueError(f"{probe.get_call()} has matched no message, or its message has already been received")
        plan, keepalive = get_message_plan(message.kind, message.dtype), None
        return self.start_message(plan, buffer, probe.peer, probe.tag, message.length, keepalive, finish_hook, matched)

    def create_subgroup(
        self, group_ranks: Sequence[int], key: str, name: str, timeout: float, serial_number: int | None = None
    ) -> "Communicator":
        """Return a new group of `group_ranks`. Only those ranks call this, with a `key` no concurrent call uses.

        `serial_number`, unless None, is equal on those ranks, and differs from that of earlier groups with that `key`.
        """
        self.check_open()
        global_ranks = [self.ranks[group_rank] for group_rank in group_ranks]
        group = self.owner.open_group(global_ranks, f"{self.context} {key}", name, timeout, serial_number)
        group.convert_error = self.convert_error
        return group

    def allocate(self, nbytes: int) -> np.ndarray:
        """Return an array of `nbytes` bytes that the ranks on this host read without a copy."""
        self.check_open()
        return self.owner.allocate(nbytes)

    def list_local_group_ranks(self) -> list[int]:
        """Return the group ranks that share memory with this rank, including itself."""
        local_ranks = set(self._header.ranks)
        return [group_rank for group_rank, global_rank in enumerate(self.ranks) if global_rank in local_ranks]

    def get_initialization_failure(self) -> Failure | None:
        """Return the failure with which a rank that this rank waits for has aborted the group's creation, or None."""
        return self.owner.get_initialization_failure(self.context, self.members.list_awaited_ranks())

    def describe(self) -> str:
        return self.backend.describe()

    def check_for_crashes(self, call_description: str) -> None:
        """Fail the group if a rank has crashed. Only calls that have no request, such as GPU calls, need this."""
        members = self.members
        if crashed_ranks := [rank for rank in self.ranks if members.has_exited(rank) and members.has_crashed(rank)]:
            self.fail_group(self._monitor.diagnose_exit(crashed_ranks, call_description))

    def close(self, abort: bool = False, *, ignores_exception: bool = False) -> None:
        """Complete the pending requests and leave the group. With `abort`, leave at once, and peers report a crash.

        Unless `ignores_exception`, an exception that is being handled limits the wait to CLOSE_TIMEOUT_SECONDS. If that
        exception is a `shoal.Error`, or a non-`Exception` such as KeyboardInterrupt, it implies `abort`.
        """
        if self.is_closed:
            return
        if sys.is_finalizing() and (self.owner_thread or self.process.is_routing):
            return  # interpreter exit has suspended a daemon thread inside a call, so the peers see this rank exit
        error = None if ignores_exception else get_active_exception()
        abort = abort or not isinstance(error, Exception | None) or isinstance(error, Error)
        try:
            if error:
                self._monitor.failures.publish_exception(error)
            if self.has_requests():
                timeout_seconds = CLOSE_TIMEOUT_SECONDS if error else None
                self._drain_requests(0 if abort else timeout_seconds)
            if self.list_pending_requests():
                if failure := self._monitor.failures.find_upstream_failure(f'its calls in group "{self.name}"'):
                    self.fail_group(failure)
                elif error:
                    self.fail_group(make_early_close_failure(self.ranks[self.rank], self.name, error))
                else:
                    self.interrupt_group()
        finally:
            if self._close_lock.acquire(blocking=False):  # a signal handler or another thread may be closing too
                self._leave_group(ABORTED if abort else CLOSED)

    def close_after_fork(self) -> None:
        """Close the group in a forked child, where a wait would receive or send the parent's data."""
        self.closed_reason = f'group "{self.name}" belongs to the process that this one was forked from'
        self.is_closed = True
        for request in (*self.list_collectives(ALL_REQUESTS), *self.list_messages(ALL_REQUESTS)):
            request.exception = Error(self.closed_reason)
            request.pending_status = request.status = layout.ERRORED

    def _drain_requests(self, timeout: float | None) -> None:
        """Fail the unmatched receives, and wait up to `timeout` seconds for the other requests."""
        ordering.release_thread_barrier(self)
        for request in self.list_messages(ALL_REQUESTS):
            if request.kind >= layout.RECV and not request.is_started and not self.get_failure():
                reason = f'{request.get_call()} had not been matched when group "{self.name}" was closed'
                request.fail_unmatched(RuntimeError(reason))
        if timeout != 0:
            self.members.publish_close_state(CLOSING)
            self.finish_pending_requests(timeout)

    def _leave_group(self, close_state: int) -> None:
        self.is_closed = True
        if self.list_pending_requests():  # another thread has just submitted one
            self._header.fail_group(make_interruption_failure(self.ranks[self.rank], self.name))
        del self.process.groups[self.context]
        self.get_failure()  # the header caches the failure, for use after the shared memory is released
        self.local_backend.close()
        poll_until(self._try_abort_requests, max_interval_seconds=0.001)
        self.members.publish_close_state(close_state)
        self.backend.close()
        # Break the reference cycles through `cached_request` and `slow_path`, so that reference counting frees `self`.
        self.cached_request = None
        self.slow_path = partial(raise_closed, self.closed_reason, self.convert_error)
        self.owner.release_group(self)

    def _try_abort_requests(self) -> bool:
        """Abort the remaining requests. Return False if another thread is progressing collectives or messages."""
        was_routing = self.process.is_routing  # a thread has locked the message channels, which `progress_once` skips
        self.progress_once()
        is_reentered = self.owner_thread == threading.get_ident()  # if so, the outer call aborts the requests later
        return not was_routing and (is_reentered or not (self.owner_thread or self.has_requests()))
