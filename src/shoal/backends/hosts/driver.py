"""Progressing the transport between hosts, from a thread that waits for a call or else from a background thread."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from shoal.backends.hosts.executor import HANDLE_INDEX, ActiveTransfer
from shoal.core.threads import join_thread, start_thread
from shoal.kernels import layout, native
from shoal.transport.net.interface import Transport
from shoal.transport.shm.events import EventCount

CHECK_INTERVAL_SECONDS = 0.01  # between the background thread's checks of whether another thread is polling
MAX_SLEEP_SECONDS = 0.25
SOCKET_SCAN_INTERVAL_SECONDS = 1.0  # UCX opens and accepts connections at any time, without a notification
POLL_INTERVAL_SECONDS = 0.001  # between a waiting thread's polls, once the background thread has stopped


class RemoteChannels(Protocol):
    """The kernels' message channels to ranks on other hosts."""

    outgoing_packets: list[Any]  # each is a packet as bytes, or the request of a large message to transfer
    new_recipients: list[int]  # the global ranks that have just been sent their first message

    def open_remote_channel(self, global_rank: int) -> layout.Channel: ...


class TransportDriver(native.create_python_type(layout.TransportDriverStruct, "driver_")):  # type: ignore[misc]
    """Serializes access to the transport. `call_locked`, `progress` and `flush_messages` are compiled kernels.

    `call_locked(function)` returns `function()` under the lock, or None if the transport is closed or `is_reentered()`.
    An exception under the lock, such as Ctrl-C, may have lost a packet or a transfer's handle. The only safe action is
    then to close the transport, which `network.handle_transport_error` must do.
    """

    was_used: bool  # set whenever a kernel acquires the lock

    def __init__(self, transport: Transport, network: object, channels: RemoteChannels, events: EventCount) -> None:
        self.transport, self.disconnected_ranks, self.network = transport, transport.disconnected_ranks, network
        self.outgoing_packets, self.new_recipients = channels.outgoing_packets, channels.new_recipients
        self.channel_addresses: dict[int, int] = {}
        self._events, self.events_address = events, events.address
        self._lock = threading.RLock()
        self._resume_event = threading.Event()  # ends the background thread's pause while another thread polls
        self._is_reserved = False  # see `reserve_for_current_thread`
        self._retained_buffers: list[tuple[object, Sequence[list[ActiveTransfer]]]] = []
        self.acquire_lock, self.release_lock = self._lock.acquire, self._lock.release

    def start_background_thread(self) -> None:
        self.thread = start_thread("network", self._progress_in_background)

    def is_reentered(self) -> bool:
        """Return whether this thread is using the transport further up its stack, as in a signal handler."""
        with self._lock:
            return bool(self.is_in_use)

    def sleep(self, event_count: int, timeout_seconds: float) -> None:
        """Sleep until this rank's EventCount exceeds `event_count`. The background thread progresses meanwhile."""
        self.call_locked(self.transport.wake)
        self.was_used = False
        self._resume_event.set()
        if self._is_reserved:
            timeout_seconds = min(timeout_seconds, POLL_INTERVAL_SECONDS)
        self._events.wait_for_event(event_count, timeout_seconds)

    def progress_until(self, is_done: Callable[[], bool], deadline: float) -> None:
        """Poll until `is_done()` is true, the monotonic time `deadline` passes, or the transport is unusable."""
        while True:
            event_count = self._events.prepare_wait()
            has_progressed = self.progress()
            remaining_seconds = deadline - time.monotonic()
            if is_done() or remaining_seconds <= 0 or self.is_closed or self.is_reentered():
                return
            if not has_progressed:
                self.sleep(event_count, min(remaining_seconds, CHECK_INTERVAL_SECONDS))

    def cancel_transfers(self, transfer_lists: Sequence[list[ActiveTransfer]]) -> bool:
        """Try to cancel each transfer, and remove those that have ended. Return whether all have. Needs the lock."""
        for transfers in transfer_lists:
            transfers[:] = [transfer for transfer in transfers if not self.transport.cancel(transfer[HANDLE_INDEX])]
        return not any(transfer_lists)

    def retain_buffers(self, buffers: object, transfer_lists: Sequence[list[ActiveTransfer]]) -> None:
        """Keep `buffers` alive until the transfers that use them, which could not be cancelled, have ended."""
        with self._lock:
            if any(transfer_lists) and not self.is_closed:
                self._retained_buffers.append((buffers, transfer_lists))

    def reserve_for_current_thread(self) -> None:
        """Stop the background thread, and block every other thread that uses the transport from now on.

        A finalizing interpreter suspends daemon threads at any point, so no daemon thread may hold the lock.
        """
        self._is_reserved = True
        self._resume_event.set()
        self.call_locked(self.transport.wake)
        join_thread(self.thread)
        self._lock.acquire()

    def close(self) -> None:
        """Close the transport. This may be called with the lock held."""
        with self._lock:
            if not self.is_closed:
                self.is_closed: bool = True
                self._resume_event.set()
                self.transport.wake()
                self.transport.close()
                self._retained_buffers.clear()
        self._events.notify_waiters()

    def _release_buffers(self) -> None:
        self._retained_buffers = [
            (buffers, transfer_lists)
            for buffers, transfer_lists in self._retained_buffers
            if not self.cancel_transfers(transfer_lists)
        ]

    def _progress_in_background(self) -> None:
        socket_scan_time = time.monotonic()
        while not (self.is_closed or self._is_reserved):
            was_used_by_other_thread = self.was_used
            if time.monotonic() - socket_scan_time > SOCKET_SCAN_INTERVAL_SECONDS:
                socket_scan_time = time.monotonic()
                self.call_locked(self.transport.set_close_on_exec)
            is_idle = not self.progress()  # even while a collective polls, since a collective receives no packets
            if self._retained_buffers:
                self.call_locked(self._release_buffers)
            can_sleep = is_idle and not was_used_by_other_thread and self.call_locked(self.transport.prepare_to_sleep)
            self.was_used = False
            if can_sleep:
                self.transport.sleep(MAX_SLEEP_SECONDS)
            elif was_used_by_other_thread:  # waking for each packet would only take the GIL from the polling thread
                self._resume_event.wait(CHECK_INTERVAL_SECONDS)
                self._resume_event.clear()
