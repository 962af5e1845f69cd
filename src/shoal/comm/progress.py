"""A job's progress engine in this process. The progress thread advances the requests for which no thread waits."""

import ctypes
import logging
import os
import secrets
import threading
from collections.abc import Sequence

from shoal.comm import plans, serialization
from shoal.comm.callbacks import CallbackThreads
from shoal.comm.queue import Queue
from shoal.comm.request import CommRequest
from shoal.comm.router import Router
from shoal.comm.wait_tracker import WaitTracker
from shoal.core import threads
from shoal.health import call_sites
from shoal.health.monitor import CHECK_INTERVAL_SECONDS, Monitor
from shoal.health.rank_registry import RankRegistry
from shoal.kernels import layout, native
from shoal.transport.shm.events import EventCount
from shoal.transport.shm.job_header import JobHeader
from shoal.transport.system import topology

# Waking from a futex takes tens of microseconds, so a wait polls first, and for longer if each rank has its own core.
POLL_BEFORE_SLEEP_NS, OVERSUBSCRIBED_POLL_NS = 1_000_000, 200_000
SPIN_BEFORE_YIELD_NS = 5_000
# The most bytes that one round of a collective copies for a peer. 128 KiB is 3% slower, or 20% if oversubscribed.
MAX_CHUNK_BYTES = 256 << 10
BACKGROUND_WAIT_NS = int(CHECK_INTERVAL_SECONDS * 1e9)
JOIN_ATTEMPT_COUNT, JOIN_TIMEOUT_SECONDS = 20, 0.05  # each attempt wakes the thread, which may have missed a wakeup

log = logging.getLogger("shoal")


class ProgressEngine(native.create_python_type(layout.ProcessStruct, "process_")):  # type: ignore[misc]
    """The state that a job's groups share. Its native methods are in `kernels.requests.progress_entries`.

    The job sets three network callbacks. `poll_network_callback()` returns whether it made progress.
    `flush_network_callback()` sends the messages that are queued for other hosts.
    `wait_for_network_callback(event_count, timeout_ns)` waits for network I/O, or until `events` passes `event_count`.
    """

    groups: dict[int, Queue]
    wake_event_address: int

    def __init__(self, header: JobHeader, registry: RankRegistry, monitor: Monitor) -> None:
        self.groups = {}
        self.request_type = CommRequest
        self.plans = plans.PlanCache()
        self.plan_table = ctypes.addressof(self.plans.index)
        self.serializer, self.deserialize_hook = serialization.SERIALIZER, native.get_function("deserialize_value")
        self.library_file_cache, self.filename_attribute = call_sites.library_file_cache, "co_filename"
        self.library_code_objects = [None] * layout.CODE_CACHE_LENGTH
        self.user_code_objects = [None] * layout.CODE_CACHE_LENGTH
        self.events = header.get_event_count("events", header.rank)
        self.events_address = self.events.address
        self.call_counter = header.get_field_address("call_count", header.rank)
        self.time_counters = header.get_field_address("time_counters", header.rank)
        self.pid, self.token = os.getpid(), secrets.randbits(63)
        self._tune_for_host(header)
        self.router = Router(self, header, registry.ranks, registry.local_ranks)
        self.callbacks = CallbackThreads()
        self.monitor = monitor
        self._wait_tracker = WaitTracker(self, self.router, self.callbacks, monitor)
        event_word = ctypes.c_int64()
        self._wake_event = EventCount(ctypes.addressof(event_word), event_word)
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self.is_thread_idle = True
        self.allocate_tables()

    def stop(self) -> None:
        """Stop the threads. Afterwards, a request progresses only while a thread waits for it."""
        self._is_stopping = True
        for _ in range(JOIN_ATTEMPT_COUNT):
            if self._thread and self._thread.is_alive():
                self._wake_event.notify_waiters()
                self.events.notify_waiters()
                threads.join_thread(self._thread, JOIN_TIMEOUT_SECONDS)
        self.callbacks.stop_threads()

    def close(self) -> None:
        """Release all resources. Every group must already be closed."""
        self.stop()
        self.router.close()
        self.free_tables()

    # Compiled code calls these methods by name: see `kernels.upcalls.ProcessUpcalls`.

    def report_wait(self, requests: Sequence[CommRequest], has_no_timeout: bool) -> None:
        self._wait_tracker.report_wait(requests, bool(has_no_timeout))

    def end_wait(self) -> None:
        self._wait_tracker.end_wait()

    def open_incoming_rings(self) -> None:
        self.router.open_incoming_rings()

    def open_outgoing_channel(self, channel_address: int) -> None:
        self.router.open_outgoing_channel(channel_address)

    def start_thread(self) -> None:
        """Start the progress thread, unless it is already running or `stop` has been called."""
        if self._is_stopping or self.wake_event_address:
            return
        self.wake_event_address, self.is_thread_idle = self._wake_event.address, False
        try:
            threads.start_thread("progress", self._run_thread)
        except RuntimeError:  # the thread limit is reached or the interpreter is exiting, so waiters make all progress
            self.wake_event_address, self.is_thread_idle = 0, True

    def _run_thread(self) -> None:
        # `stop` sets `_is_stopping` and then reads `_thread`, so it either joins this thread or prevents its loop.
        self._thread = threading.current_thread()
        while not self._is_stopping:
            try:
                self._progress_in_background()
            except BaseException:  # a user's op may raise SystemExit, and other groups still need this thread
                log.exception("shoal's progress thread raised an exception")

    def _progress_in_background(self) -> None:
        """Progress the requests that have no waiter for up to BACKGROUND_WAIT_NS, or sleep if there are none."""
        queues = [queue for queue in list(self.groups.values()) if queue.has_no_waiter]
        if first_requests := [request for queue in queues for request in queue.list_collectives(1)]:
            self.wait_in_background(BACKGROUND_WAIT_NS, *first_requests)
        elif self.pending_message_count and not self.waiter_count:
            start_iteration = self.iteration_count
            self.wait_in_background(BACKGROUND_WAIT_NS)
            if self.iteration_count != start_iteration:  # a thread of the program has made progress meanwhile
                self.sleep_until_needed()
        else:
            self._wait_tracker.remove_completed_requests()
            self.sleep_until_needed()
        self._wait_tracker.scan_waits()

    def _tune_for_host(self, header: JobHeader) -> None:
        # A launcher may have bound each rank to its own core, so this counts the CPUs of all local ranks.
        cpus = {cpu for rank in range(header.size) for cpu in header.get_rank_info(rank).get("cpus", ())}
        core_count = topology.count_usable_cores(len(cpus))
        is_oversubscribed = core_count < header.size
        self.has_idle_core = topology.has_spare_core(core_count, header.size)
        self.spin_ns = 0 if is_oversubscribed else SPIN_BEFORE_YIELD_NS
        self.oversubscribed_core_count = core_count if is_oversubscribed else 0
        self.step_spin_ns = SPIN_BEFORE_YIELD_NS if core_count == len(cpus) else self.spin_ns
        self.busy_wait_ns = OVERSUBSCRIBED_POLL_NS if is_oversubscribed else POLL_BEFORE_SLEEP_NS
        self.cache_bytes = topology.compute_cache_bytes_per_rank(cpus, header.size)
        self.max_chunk_bytes = MAX_CHUNK_BYTES
        self._numa_nodes = (ctypes.c_int64 * layout.MAX_CPUS)(*topology.read_numa_nodes(layout.MAX_CPUS))
        self.numa_nodes = ctypes.addressof(self._numa_nodes)
