"""This process's state in a job (a set of connected ranks): shared resources, group creation, and waits for peers.

A context is the integer ID of a group, and a segment is the shared memory of a group's ranks on one host.
"""

import hashlib
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import numpy as np

from shoal.algorithms.placement import Placement
from shoal.backends.backend import CollectiveBackend
from shoal.backends.hosts.backend import MultiHostBackend
from shoal.backends.hosts.network import Network
from shoal.backends.shared_memory import SharedMemory
from shoal.comm.communicator import CLOSE_TIMEOUT_SECONDS, Communicator
from shoal.comm.plans import make_collective_plan
from shoal.comm.progress import ProgressEngine
from shoal.core.failure import Failure
from shoal.core.os_errors import is_system_error
from shoal.core.polling import Backoff
from shoal.health.failure_log import FailureLog
from shoal.health.failures import make_initialization_failure
from shoal.health.monitor import CHECK_INTERVAL_SECONDS, FIRST_CHECK_DELAY_SECONDS, Monitor, WaitDependency
from shoal.health.rank_registry import RankRegistry
from shoal.health.stack_server import StackServer
from shoal.kernels.layout import WORD_BYTES, ZERO_COPY_THRESHOLD_BYTES
from shoal.runtime.launcher_log import create_lost_rank_reader, get_launcher_rank, post_upstream_failure
from shoal.runtime.segment_exchange import SegmentExchange
from shoal.transport.net.interface import Transport
from shoal.transport.net.mpi import MpiTransport
from shoal.transport.shm.group_header import GroupHeader
from shoal.transport.shm.heap import Heap
from shoal.transport.shm.job_header import CRASHING, LEAVING, JobHeader, create_private_header
from shoal.transport.shm.segments import Segment

MAX_GROUPS = 1024
SPIN_SECONDS = 0.0002  # how long `wait_until` spins and yields the CPU before its first sleep


class Job:
    """All ranks are global ranks. The `local_ranks` share `header`, which is None if this rank shares no memory."""

    def __init__(
        self, rank: int, ranks: Sequence[int], header: JobHeader | None = None, local_ranks: Sequence[int] = ()
    ) -> None:
        self.rank = rank
        self.header = header or create_private_header()
        self.registry = RankRegistry(rank, ranks, self.header, local_ranks if header else [rank])
        self.failures = FailureLog(self.registry, post_upstream_failure)
        self.monitor = Monitor(self.registry, self.failures)
        try:
            self.progress = ProgressEngine(self.header, self.registry, self.monitor)
            self._heap = Heap(self.header, self.progress)
            self._event_counts = {
                global_rank: self.header.get_event_count("events", local_rank)
                for global_rank, local_rank in self.registry.local_ranks.items()
            }
            self._segment_exchange = SegmentExchange(
                self.header, self.registry, self.failures, self.wait_until, self.wake_ranks
            )
            self._stack_server = StackServer(header) if header else None
        except BaseException as error:  # the peers already count this rank as joined
            self.failures.publish_failure(make_initialization_failure(rank, "the job", error))
            self.registry.set_state(LEAVING)
            self.header.file.close()
            raise
        self.groups: dict[int, Communicator] = self.progress.groups
        self.network: Network | None = None
        self.on_close: list[Callable[[], object]] = []
        self._serial_numbers: Counter[str] = Counter()
        self._lock = threading.RLock()
        self._keep_open_count = 0
        self._is_closed = False
        self._last_closed_group_timeout = 0.0

    @contextmanager
    def keep_open(self) -> Iterator[bool]:
        """Keep the job from closing inside this context. Yield False if the job has already closed."""
        with self._lock:
            self._keep_open_count += 1
        try:
            yield not self._is_closed
        finally:
            with self._lock:
                self._keep_open_count -= 1
            self._close_if_unused()

    def attach_transport(self, transport: Transport, rank_infos: dict[int, dict[str, Any]]) -> None:
        """Use `transport` for the ranks on other hosts. `rank_infos` has what each rank published at bootstrap."""
        progress = self.progress
        network = Network(
            transport,
            self.rank,
            rank_infos,
            progress.events,
            progress.router,
            self.failures,
            self.registry.build_report,
            create_lost_rank_reader({info["launcher_rank"]: rank for rank, info in rank_infos.items()}),
        )
        self.network = self.registry.network = network
        progress.poll_network_callback = network.progress
        progress.wait_for_network_callback = network.sleep
        progress.flush_network_callback = network.flush_messages
        if isinstance(transport, MpiTransport):
            transport.before_finalize = self.announce_exit

    def open_group(
        self, ranks: Sequence[int], key: str, name: str, timeout: float, serial_number: int | None = None
    ) -> Communicator:
        """Create a group. All `ranks` must call this method with the same `key`, and it blocks until they have.

        `serial_number` distinguishes groups with the same ranks and key. It defaults to the count of such calls.
        """
        key = f"{key} {list(ranks)}"
        if serial_number is None:
            serial_number = self._serial_numbers[key] = self._serial_numbers[key] + 1
        digest = hashlib.blake2b(f"{key} {serial_number}".encode(), digest_size=WORD_BYTES).digest()
        context = int.from_bytes(digest) >> 2 << 1  # below 2**63, and even, since internal messages use `context + 1`
        local_ranks = [rank for rank in ranks if rank in self.registry.local_ranks]
        with self.keep_open():
            try:
                if len(self.groups) >= MAX_GROUPS:
                    raise OSError(f"{MAX_GROUPS} groups open, which is shoal's limit: close the unused groups")
                with self._segment_exchange.share_segment(context, local_ranks, name, timeout) as segment:
                    local_backend = self._create_local_backend(segment, local_ranks, name)
                    return self._create_communicator(context, ranks, local_backend, timeout)
            except BaseException as error:
                failure = Failure.from_error(error) or make_initialization_failure(self.rank, f'group "{name}"', error)
                self.failures.publish_failure(failure)
                self.failures.record_group_failure(context, failure)
                self.wake_ranks(local_ranks)
                if self.network:
                    self.network.abort_group_creation(context, list(filter(self.registry.is_remote, ranks)), failure)
                if is_system_error(error) or isinstance(error, MemoryError):
                    raise failure.to_error() from error
                raise

    def wait_until(
        self,
        is_done: Callable[[], object],
        get_dependency: Callable[[], WaitDependency],
        *,
        max_interval_seconds: float = CHECK_INTERVAL_SECONDS,
    ) -> Failure | None:
        """Wait for other ranks until `is_done()`, and return None. If the monitor fails the wait, return the failure.

        `is_done` is called after every event, such as `wake_ranks`, and at least every `max_interval_seconds`, since
        an exit causes no event. `get_dependency()` tells the monitor which ranks are awaited. Messages still progress.
        """
        if is_done():
            return None
        events = self.progress.events
        thread_id = threading.get_ident()
        wait_key = object()
        backoff = Backoff(max_interval_seconds)
        check_time = time.monotonic() + FIRST_CHECK_DELAY_SECONDS
        spin_seconds = SPIN_SECONDS
        try:
            while True:
                event_count = events.prepare_wait()  # before `is_done`, so that no later event is missed
                has_progressed = self.progress.drain_messages()
                if is_done():
                    return None
                if time.monotonic() >= check_time:
                    self.monitor.polling_thread_ids.add(thread_id)
                    if failure := self.monitor.check_waits({wait_key: get_dependency()}).get(wait_key):
                        self.failures.publish_failure(failure)  # before `remove_waits`, or this rank seems stalled
                        return failure
                    check_time = time.monotonic() + CHECK_INTERVAL_SECONDS
                if has_progressed:
                    continue
                if self.network:
                    self.network.sleep(event_count, int(backoff.advance_interval() * 1e9))
                else:
                    events.wait_for_event(event_count, backoff.advance_interval(), spin_seconds)
                    spin_seconds = 0
        finally:
            self.monitor.polling_thread_ids.discard(thread_id)
            self.monitor.remove_waits(wait_key)

    def wake_ranks(self, ranks: Sequence[int]) -> None:
        """Wake any `wait_until` on `ranks`, and send what this rank has published to those that are remote."""
        for rank in self._event_counts.keys() & ranks:
            self._event_counts[rank].notify_waiters()
        if self.network and (remote_ranks := list(filter(self.registry.is_remote, ranks))):
            self.network.send_report(remote_ranks)

    def allocate(self, nbytes: int) -> np.ndarray:
        """Return an array of `nbytes`, which is in shared memory if `nbytes >= ZERO_COPY_THRESHOLD_BYTES`."""
        if self.header.file.is_shared and nbytes >= ZERO_COPY_THRESHOLD_BYTES:
            return self._heap.allocate_array(nbytes)
        return np.empty(nbytes, np.uint8)

    def get_initialization_failure(self, context: int, ranks: Sequence[int]) -> Failure | None:
        """Return the failure with which one of `ranks` aborted the creation of the group `context`, or None."""
        return self.failures.get_group_failure(context, ranks)

    def get_launcher_ranks(self, ranks: Sequence[int]) -> list[int | None]:
        """Return the rank that `shoal run` assigned to each of `ranks`, which the program may have renumbered."""
        get_info = self.registry.get_rank_info
        return [get_launcher_rank() if rank == self.rank else get_info(rank)["launcher_rank"] for rank in ranks]

    def group_by_host(self, ranks: Sequence[int]) -> list[list[int]]:
        """Return, for each host, the indices in `ranks` of the ranks on it."""
        return Placement([self.registry.get_rank_info(rank)["host"] if self.network else "" for rank in ranks]).hosts

    def release_group(self, group: Communicator) -> None:
        """Release the segment of a closed `group`, and close the job if that was its last group."""
        # A signal handler may have closed the group in the middle of a collective, which still needs the segment.
        if not group.owner_thread and (segment := group.local_backend.header.detach_segment()):
            self._segment_exchange.segment_pool.release_segment(segment, group.local_backend.has_dirty_pages)
        self._last_closed_group_timeout = group.timeout
        self._close_if_unused()

    def finish_pending_requests(self) -> None:
        """At exit, wait up to `CLOSE_TIMEOUT_SECONDS` for the requests that peers depend on."""
        deadline = time.monotonic() + CLOSE_TIMEOUT_SECONDS
        for group in list(self.groups.values()):
            with suppress(RuntimeError):
                group.finish_pending_requests(max(0, deadline - time.monotonic()))

    def stop_threads(self) -> None:
        """Stop the job's threads before interpreter exit suspends them. The calling thread can still make calls."""
        # Close Gloo now: during finalization, torch ignores C++ references to a tensor, and aborts on their release.
        if self.network and self.network.transport.name == "Gloo":
            self.announce_exit()
        self.registry.set_state(LEAVING)
        self.progress.stop()
        if self._stack_server:
            self._stack_server.stop_thread()
        if self.network:
            self.network.driver.reserve_for_current_thread()

    def announce_exit(self, error: BaseException | None = None) -> None:
        """Tell the peers that this process exits, normally or because of `error`. Groups on one host remain usable."""
        if error:
            self.failures.publish_exception(error)
        self.registry.set_state(CRASHING if error else LEAVING)
        self.progress.stop()
        if self.network:
            timeouts = [self._last_closed_group_timeout, *(group.timeout for group in self.groups.values())]
            self.network.close(timeout_seconds=0 if error else max(timeouts))

    def close_after_fork(self) -> None:
        """Close the job in a forked child, without any effect on the parent or its peers."""
        self._is_closed = True
        self.header.file.close()
        if self.network:
            self.network.detach_after_fork()
        for group in self.groups.values():
            group.close_after_fork()

    def _close_if_unused(self) -> None:
        with self._lock:
            if self.groups or self._keep_open_count or self._is_closed:
                return
            self._is_closed = True
        for callback in self.on_close:
            callback()
        self.announce_exit()
        if self._stack_server:
            self._stack_server.stop_thread()
        for resource in (self.progress, self._heap, self._segment_exchange.segment_pool, self.header.file):
            resource.close()

    def _create_local_backend(self, segment: Segment, local_ranks: Sequence[int], name: str) -> SharedMemory:
        event_addresses = [self._event_counts[rank].address for rank in local_ranks]
        header = GroupHeader(segment, local_ranks.index(self.rank), local_ranks, event_addresses, name)
        return SharedMemory(self.progress, header, self._heap.grow_window)

    def _create_communicator(
        self, context: int, ranks: Sequence[int], local_backend: SharedMemory, timeout: float
    ) -> Communicator:
        """Create the communicator, and run its first call: a barrier that completes once every rank has created it."""
        backend: CollectiveBackend = local_backend
        if self.network and len(ranks) > local_backend.size:
            backend = MultiHostBackend(
                self.network, context, ranks, local_backend, local_backend.header, make_collective_plan
            )
        group = Communicator(self, self.progress, self.registry, context, ranks, timeout, local_backend, backend)
        self.groups[context] = group
        try:
            group.run_call(group.builder.barrier(), None, None)
        except BaseException as error:
            # A rank that has revoked this group has completed the barrier, and expects this rank to shrink the group.
            failure = Failure.from_error(error)
            if not failure or failure.revoked_context != context:
                group.close(abort=True)
                raise
        return group


def get_job(group: Communicator) -> Job:
    return cast(Job, group.owner)


def wait_for_ranks(
    group: Communicator,
    description: str,
    get_blocking_ranks: Callable[[], Sequence[int]],
    *,
    max_interval_seconds: float = CHECK_INTERVAL_SECONDS,
) -> None:
    """Poll `get_blocking_ranks` in `Job.wait_until` until it returns no global rank. `description` names the wait.

    If a blocking rank exits, or the result is unchanged for `group.timeout`, fail the group and raise its error.
    """
    blocking_ranks: Sequence[int] = ()
    exited_ranks: list[int] = []

    def is_done() -> bool:
        nonlocal blocking_ranks
        blocking_ranks = get_blocking_ranks()
        return not blocking_ranks

    def get_dependency() -> WaitDependency:
        nonlocal exited_ranks
        group.check_usable()
        # A rank may unblock this one and then exit, so its exit counts only if it still blocks at the next check.
        dead_ranks = [rank for rank in exited_ranks if rank in blocking_ranks]
        exited_ranks = list(filter(group.members.has_exited, blocking_ranks))
        return WaitDependency(description, blocking_ranks, group.timeout, dead_ranks, progress=tuple(blocking_ranks))

    if failure := get_job(group).wait_until(is_done, get_dependency, max_interval_seconds=max_interval_seconds):
        group.fail_group(failure)
        raise group.make_error(failure, request=None)
