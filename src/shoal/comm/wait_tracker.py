"""Reporting each pending request's dependency to the `Monitor`, and failing the requests that can never complete.

A dependency is the ranks that a request waits for, and its timeout. Kinds of request are ordered: collectives < SEND <=
sends < RECV <= receives. An ordering barrier is a placeholder in a group's queue: later collectives wait behind it
until a callback returns.
"""

import threading
import time
from collections.abc import Hashable, Sequence
from typing import Any

from shoal.comm.callbacks import CallbackThreads
from shoal.comm.queue import ALL_REQUESTS, Queue
from shoal.comm.request import CommRequest
from shoal.comm.router import Router
from shoal.core.failure import Failure
from shoal.health.monitor import CHECK_INTERVAL_SECONDS, Monitor, WaitDependency
from shoal.kernels import layout

MAX_SCANNED_MESSAGES = 64  # in each group, oldest first, in addition to those that a thread waits for
MAX_SCANNED_COLLECTIVES = 8  # in each group, unless all of those are ordering barriers
# A check for exited ranks costs system calls, so after a request's first two scans, only every third scan makes one.
INITIAL_EXIT_CHECK_COUNT, EXIT_CHECK_PERIOD = 2, 3


class WaitTracker:
    """A thread in a long wait scans every request of the job, since its own request may depend on any other."""

    def __init__(self, engine: Any, router: Router, callbacks: CallbackThreads, monitor: Monitor) -> None:
        self._engine, self._router, self._callbacks, self._monitor = engine, router, callbacks, monitor
        self._waits_by_thread: dict[int, tuple[Sequence[CommRequest], bool]] = {}  # (requests, can_deadlock)
        self._scan_counts: dict[CommRequest, int] = {}
        self._scan_time = 0.0
        self._scan_lock = threading.RLock()

    def report_wait(self, requests: Sequence[CommRequest], has_no_timeout: bool) -> None:
        """Record that this thread waits for one of `requests`, with no timeout of its own if `has_no_timeout`."""
        # A request that is not scanned could end the wait.
        can_deadlock = has_no_timeout and len(requests) <= MAX_SCANNED_MESSAGES
        self._waits_by_thread[threading.get_ident()] = requests[:MAX_SCANNED_MESSAGES], can_deadlock
        self.scan_waits()

    def end_wait(self) -> None:
        """Record that this thread no longer waits, which also stops the timeouts of the messages that it waited for."""
        awaited, _ = self._waits_by_thread.pop(threading.get_ident(), ((), False))
        self._monitor.blocked_thread_ids.discard(threading.get_ident())
        self._remove_requests([request for request in awaited if request.kind >= layout.SEND])
        self.remove_completed_requests()

    def remove_completed_requests(self) -> None:
        """Release the references to completed requests, which keep their results alive."""
        self._remove_requests([request for request in list(self._scan_counts) if request.is_done])

    def scan_waits(self) -> None:
        """Have the monitor check every pending request, unless another thread is doing so or has just done so."""
        is_recent = time.monotonic() - self._scan_time < CHECK_INTERVAL_SECONDS / 2
        if is_recent or not self._scan_lock.acquire(blocking=False):
            return
        try:
            self._scan_time = time.monotonic()
            self._check_requests()
        finally:
            self._scan_lock.release()

    def _check_requests(self) -> None:
        engine, monitor = self._engine, self._monitor
        waits = dict(self._waits_by_thread)
        awaited = {request for requests, _ in waits.values() for request in requests}
        dependencies: dict[Any, WaitDependency] = {}
        is_scan_complete = not self._callbacks.is_busy  # a deadlock is certain only if nothing unscanned can break it
        for group in list(engine.groups.values()):
            messages = group.list_messages(MAX_SCANNED_MESSAGES + 1)
            is_scan_complete &= len(messages) <= MAX_SCANNED_MESSAGES
            if group.get_failure():
                group.progress_once()
                continue
            group_awaited = {request for request in awaited if request.comm is group}
            dependencies |= self._get_collective_dependency(group, group_awaited)
            for request in {*messages, *(request for request in group_awaited if request.kind >= layout.SEND)}:
                dependencies[request] = self._get_message_dependency(group, request, request in awaited)
        dependencies = {request: dependency for request, dependency in dependencies.items() if not request.is_done}
        monitor.blocked_thread_ids = {
            thread_id for thread_id, (_, can_deadlock) in waits.items() if can_deadlock and is_scan_complete
        }
        is_unexpected_queue_full = engine.unexpected_bytes >= engine.max_unexpected_bytes
        monitor.message_limit_bytes = engine.max_unexpected_bytes if is_unexpected_queue_full else None
        self._remove_requests([request for request in list(self._scan_counts) if request not in dependencies])
        if dependencies:
            required_requests = {requests[0] for requests, _ in waits.values() if len(requests) == 1}
            for request, failure in monitor.check_waits(dependencies).items():
                self._fail_request(request, dependencies[request], failure, request in required_requests)  # type: ignore[arg-type]

    def _remove_requests(self, requests: list[CommRequest]) -> None:
        for request in requests:
            self._scan_counts.pop(request, None)
        self._monitor.remove_waits(*requests)

    def _count_scan(self, request: CommRequest) -> bool:
        """Count a scan of `request`, and return whether this scan should check for exited ranks."""
        scan_count = self._scan_counts[request] = self._scan_counts.get(request, 0) + 1
        return scan_count <= INITIAL_EXIT_CHECK_COUNT or scan_count % EXIT_CHECK_PERIOD == 0

    def _get_collective_dependency(self, group: Queue, awaited: set[CommRequest]) -> dict[Hashable, WaitDependency]:
        """Return the first collective's dependency. It times out even if not `awaited`: DDP waits on a torch future."""
        queued = group.list_collectives(MAX_SCANNED_COLLECTIVES)
        if queued and all(request.kind == layout.ORDERING_BARRIER for request in queued):
            queued = group.list_collectives(ALL_REQUESTS)
        request = next((request for request in queued if request.kind == layout.COLLECTIVE), None)
        if not request:
            return {}
        timeout = group.timeout if request.timeout is None else request.timeout
        is_exit_check_due = self._count_scan(request)
        if request is not queued[0]:
            description = group.describe_request(request)
            return {request: WaitDependency(description, [], timeout, progress=queued[0], is_behind_callback=True)}
        exited_ranks = group.members.list_exited_ranks() if is_exit_check_due and request.is_started else []
        progress_count = request.progress_count
        if is_exit_check_due and group.call_index == 0 and (failure := group.get_initialization_failure()):
            group.fail_group(failure)
        if exited_ranks:  # they may have sent their data just before they exited
            self._engine.drain_messages()
            if not group.progress_once():  # another thread has locked the queue
                exited_ranks = []
        awaited_ranks = group.members.list_awaited_ranks() if request.is_started else []
        if not awaited_ranks or request.progress_count != progress_count:
            exited_ranks = []
        has_callback = any(entry.kind == layout.ORDERING_BARRIER for entry in queued)
        is_blocking = has_callback or any(entry.kind == layout.COLLECTIVE for entry in awaited)
        dependency = WaitDependency(group.describe_request(request), awaited_ranks, timeout, exited_ranks)
        return {request: dependency._replace(progress=request.progress_count, is_blocking=is_blocking)}

    def _get_message_dependency(self, group: Queue, request: CommRequest, is_awaited: bool) -> WaitDependency:
        """Return the dependency of a send or a receive. The group's timeout applies only while it `is_awaited`."""
        own_rank = group.ranks[group.rank]
        is_receive, is_any_source = request.kind >= layout.RECV, request.peer == layout.ANY_SOURCE
        peers = [rank for rank in group.ranks if rank != own_rank] if is_any_source else [group.ranks[request.peer]]
        exited_ranks = []
        if self._count_scan(request) or is_any_source:
            # An unmatched send fails once its peer starts to close the group, as the peer then posts no more receives.
            is_unmatched_send = not is_receive and not request.is_started
            exited_ranks = [
                rank for rank in peers if group.members.has_exited(rank, includes_closing=is_unmatched_send)
            ]
        awaited_ranks = [rank for rank in peers if not is_any_source or rank not in exited_ranks] or [own_rank]
        if is_any_source and exited_ranks != peers:  # while one peer remains, only a crash fails the receive
            exited_ranks = list(filter(group.members.has_crashed, exited_ranks))
        if exited_ranks and not self._drain_senders(exited_ranks):
            exited_ranks = []
        default_timeout = group.timeout if is_awaited else None
        description = group.describe_request(request)
        if is_receive and not request.is_started and (other_tag := request.find_unmatched_tag()) is not None:
            description += f" (a message with tag {other_tag} has arrived)"
        return WaitDependency(
            description,
            awaited_ranks,
            default_timeout if request.timeout is None else request.timeout,
            exited_ranks,
            progress=(is_awaited, 0 if is_any_source else self._router.count_envelopes(peers[0])),
            needs_any=is_any_source,
            is_blocking=is_awaited or bool(request.completion_hooks),
            is_receive=is_receive,
        )

    def _drain_senders(self, ranks: list[int]) -> bool:
        """Receive the messages that the exited `ranks` sent. Return False if another thread is receiving messages."""
        while not self._engine.is_routing:
            envelope_counts = list(map(self._router.count_envelopes, ranks))
            self._engine.drain_messages()
            if envelope_counts == list(map(self._router.count_envelopes, ranks)):
                return not self._engine.is_routing
        return False

    def _fail_request(
        self, request: CommRequest, dependency: WaitDependency, failure: Failure, is_required: bool
    ) -> None:
        """Fail the request's group, or only `request` if it is an unmatched receive whose senders exited normally.

        A request `is_required` if a thread waits for it and for no other. A required receive fails the group.
        """
        group: Queue = request.comm
        if request.is_done or request.pending_status != layout.PENDING:
            return
        is_optional_receive = request.kind >= layout.RECV and not request.is_started and not is_required
        exited_ranks = dependency.exited_ranks
        if is_optional_receive and exited_ranks and not any(map(group.members.has_crashed, exited_ranks)):
            request.fail_unmatched(group.make_error(failure, request))
        else:
            group.fail_group(failure)
