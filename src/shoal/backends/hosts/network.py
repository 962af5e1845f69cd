"""A process's control traffic with ranks on other hosts. All ranks in this module are global ranks.

A report is a rank's description of its current state. A context is the integer ID of a group, and a close state is how
far a rank has closed a group (OPEN, CLOSING, ...). A rank's neighbors are the remote ranks nearest to it in rank order.
Its connected peers are the neighbors and every rank with which it has exchanged a packet. An exiting rank sends each
connected peer a disconnect, so a peer whose connection breaks without a disconnect was killed.
"""

import ctypes
import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from shoal.backends.hosts.driver import RemoteChannels, TransportDriver
from shoal.backends.hosts.message_transfers import TRANSFER_FAILED, LargeMessage, MessageTransfers, end_message_transfer
from shoal.core.failure import Failure
from shoal.core.threads import join_thread
from shoal.health.failure_log import FailureLog
from shoal.health.failures import make_transfer_failure, make_transport_abort_failure
from shoal.kernels.layout import BLOCKED, CONTROL_PACKET, PACKET_TAG_COUNT, TAG_BITS, Channel
from shoal.transport.net.interface import PacketError, Transport
from shoal.transport.shm.events import EventCount
from shoal.transport.shm.group_header import CLOSING, OPEN
from shoal.transport.shm.job_header import LEAVING, STACK_TIMEOUT_SECONDS

NEIGHBOR_COUNT = 32  # in each direction of the rank order
REPORT_LIFETIME_SECONDS = 0.1  # a report this recent is not requested again
DISCONNECT_TIMEOUT_SECONDS = 2.0
ABORT_DELAY_SECONDS = 0.1  # lets a failure be sent before the transport closes, or peers would report a kill
MAX_CLOSED_GROUP_COUNT = 1024  # groups whose close states are retained for ranks that subscribe late


class NetworkGroup(ABC):
    """The network's view of a group that spans hosts. Its methods run with the transport's lock held."""

    def __init__(self, messages: MessageTransfers) -> None:
        self.messages = messages
        self.has_failed = False
        self.finished_call_count = 0
        self.subscribed_ranks: set[int] = set()  # the ranks that were asked to send their close state
        self.close_states: dict[int, Sequence[int]] = {}
        """For each remote rank that has started to close the group: its close state, and how many calls it finished."""

    @abstractmethod
    def fail_group(self, failure: Failure) -> None: ...

    @abstractmethod
    def progress_messages(self) -> int: ...


class Network:
    """A job's transport, and what remote ranks have reported over it.

    `rank_infos` has what each rank published at initialization, and `reports` the latest reply to `request_reports`.
    """

    def __init__(
        self,
        transport: Transport,
        global_rank: int,
        rank_infos: dict[int, dict[str, Any]],
        events: EventCount,
        channels: RemoteChannels,
        failures: FailureLog,
        build_report: Callable[[bool], dict[str, Any]],
        list_lost_ranks: Callable[[], Collection[int]],
    ) -> None:
        """`build_report(with_stack)` returns this rank's report, and `list_lost_ranks()` the ranks of dead hosts."""
        self.transport, self.rank_infos, self.failures = transport, rank_infos, failures
        self._global_rank, self._channels = global_rank, channels
        self._build_report, self._list_lost_ranks = build_report, list_lost_ranks
        self.reports: dict[int, dict[str, Any]] = {}
        self.exit_times: dict[int, float] = {}
        """The monotonic time at which each rank's exit was detected, after all its packets had been received."""
        ranks, host = list(rank_infos), rank_infos[global_rank]["host"]
        index = ranks.index(global_rank)
        nearest_ranks = {ranks[(index + offset) % len(ranks)] for offset in range(-NEIGHBOR_COUNT, NEIGHBOR_COUNT + 1)}
        self.neighbors = {rank for rank in nearest_ranks if rank_infos[rank]["host"] != host}
        self._connected_peers = set(self.neighbors)
        self._message_recipients: set[int] = set()
        self._disconnecting_ranks: set[int] = set()  # the ranks that have sent or acknowledged a disconnect
        self._faulty_ranks: set[int] = set()  # the ranks that caused a failure, which `close` does not wait long for
        self._killed_ranks: set[int] = set()
        self._request_times: dict[int, float] = {}  # when each rank was last asked for a report
        self._reply_times: dict[int, float] = {}
        self._has_new_send = False  # whether a large send has started since the last `poll_peers`
        # The next four dicts are keyed by context.
        self._groups: dict[int, NetworkGroup] = {}
        self._transferring_groups: dict[int, NetworkGroup] = {}
        self._local_close_states: dict[int, tuple[int, int]] = {}
        self._subscribers: dict[int, set[int]] = {}
        self._final_close_states: dict[int, dict[str, list[int]]] = {}
        """The close states and call counts in each rank's disconnect, by rank and then by context."""
        self.driver = TransportDriver(transport, self, channels, events)
        self.progress, self.flush_messages = self.driver.progress, self.driver.flush_messages
        self.driver.start_background_thread()

    def sleep(self, event_count: int, timeout_ns: int) -> None:
        """Sleep until the transport progresses, or until this rank's EventCount passes `event_count`."""
        self.driver.sleep(event_count, timeout_ns / 1e9)

    # Groups.

    def add_group(self, context: int, group: NetworkGroup) -> None:
        def register_group() -> None:
            self._groups[context] = group
            if failure := self.failures.get_group_failure(context):
                group.fail_group(failure)

        self.driver.call_locked(register_group)

    def remove_group(self, context: int) -> None:
        self._groups.pop(context, None)
        self._subscribers.pop(context, None)
        self.driver.call_locked(partial(self._discard_transfers, context))

    def publish_close_state(self, context: int, close_state: int) -> None:
        """Send this rank's `close_state` in a group to its current and future subscribers, after all its messages."""

        def notify_subscribers() -> None:
            if group := self._groups.get(context):
                self._local_close_states[context] = close_state, group.finished_call_count
                if len(self._local_close_states) > MAX_CLOSED_GROUP_COUNT:
                    del self._local_close_states[next(iter(self._local_close_states))]
            for rank in list(self._subscribers.get(context, ())):
                self._on_subscribe(rank, context)

        self.flush_messages()
        self.driver.call_locked(notify_subscribers)

    def get_close_state(self, context: int, rank: int) -> int:
        return self._poll_close_state(context, rank)[0]

    def get_finished_call_count(self, context: int, rank: int) -> int | None:
        """Return how many of a group's calls the remote `rank` finished before closing it, or None if unknown."""
        close_state, call_count = self._poll_close_state(context, rank)
        return None if close_state == CLOSING else call_count

    def abort_group_creation(self, context: int, ranks: Iterable[int], failure: Failure) -> None:
        """Send `failure` to the remote `ranks` of a group that this rank cannot create, even if they arrive later."""
        recipients = self.neighbors.intersection(ranks) or ranks
        self.driver.call_locked(partial(self.send_failure, context, recipients, failure))

    def send_failure(self, context: int, ranks: Iterable[int], failure: Failure) -> None:
        """Tell `ranks` that a group has failed, so that they discard its transfers. This needs the transport's lock."""
        self._faulty_ranks.update(failure.ranks)
        self._send_control(ranks, "failure", context, failure)

    def disconnect_killed_ranks(self, ranks: Iterable[int] = ()) -> None:
        """Disconnect from the killed `ranks`, and the ranks of dead hosts. This needs the transport's lock."""
        for rank in {*ranks, *self._list_lost_ranks()}.difference(self.transport.disconnected_ranks):
            self._killed_ranks.add(rank)
            self.transport.disconnect_peer(rank)

    def abort_transport(self, failure: Failure) -> None:
        """Fail every group that spans hosts, and close the transport. This needs the transport's lock."""
        self.failures.transport_failure = failure
        try:
            for group in list(self._groups.values()):
                group.fail_group(failure)
            time.sleep(ABORT_DELAY_SECONDS)
        finally:
            self.driver.close()

    def _poll_close_state(self, context: int, rank: int) -> Sequence[Any]:
        """Return the latest close state and finished call count of a remote `rank`, or else (OPEN, None).

        This does not wait. The first call subscribes to the changes of `rank`, and starts to monitor its connection.
        """
        group = self._groups.get(context)
        if not group:
            return OPEN, None

        def subscribe() -> None:
            if rank not in self.exit_times:
                self.transport.monitor_peer(rank)
            if rank not in group.subscribed_ranks:
                group.subscribed_ranks.add(rank)
                self._send_control([rank], "subscribe", context)

        self.driver.call_locked(subscribe)
        return self._final_close_states.get(rank, {}).get(str(context)) or group.close_states.get(rank, (OPEN, None))

    # Reports and exits.

    def request_reports(self, ranks: Sequence[int], with_stack: bool) -> None:
        """Refresh the `reports` of `ranks`. Wait for the replies for up to STACK_TIMEOUT_SECONDS after the request."""
        self.driver.call_locked(partial(self._send_report_requests, ranks, with_stack))
        if request_times := [self._request_times[rank] for rank in ranks if self.is_unresponsive(rank)]:
            deadline = max(request_times) + STACK_TIMEOUT_SECONDS
            self.driver.progress_until(lambda: not any(map(self.is_unresponsive, ranks)), deadline)
        # Query the other ranks of an unresponsive rank's host, so that a timeout can report an unreachable host.
        if hosts := {self.rank_infos[rank]["host"] for rank in ranks if self.is_unresponsive(rank)}:
            host_ranks = [rank for rank, rank_info in self.rank_infos.items() if rank_info["host"] in hosts]
            self.driver.call_locked(partial(self._send_report_requests, host_ranks, with_stack=False))

    def send_report(self, ranks: Sequence[int]) -> None:
        """Send this rank's report to `ranks` without a request."""
        self.driver.call_locked(lambda: self._send_control(ranks, "report", self._build_report(False)))

    def is_unresponsive(self, rank: int) -> bool:
        return self._request_times.get(rank, 0) > self._reply_times.get(rank, 0) and rank not in self.exit_times

    def has_timed_out(self, rank: int) -> bool:
        return self.transport.has_timed_out(rank)

    def get_unresponsive_time(self, rank: int) -> float:
        """Return the monotonic time since which `rank` has been unresponsive, or the current time if it is not."""
        return self._request_times[rank] if self.is_unresponsive(rank) else time.monotonic()

    def close(self, timeout_seconds: float) -> None:
        """Send each peer a disconnect, wait for its acknowledgement of all earlier sends, and close the transport.

        Wait up to `timeout_seconds` for a peer that may still need this rank's data, and otherwise up to
        DISCONNECT_TIMEOUT_SECONDS. After a failure, a peer can need only point-to-point messages, not collective data.
        """

        def poll_acknowledgements(ranks: Collection[int]) -> bool:
            pending_ranks = set(ranks) - self._disconnecting_ranks - self.exit_times.keys()
            self.driver.call_locked(self.disconnect_killed_ranks)
            for rank in pending_ranks:
                self.driver.call_locked(partial(self.transport.monitor_peer, rank))
            return not pending_ranks

        def send_disconnects() -> None:
            open_states = {context: (OPEN, group.finished_call_count) for context, group in self._groups.items()}
            self._send_control(peers, "disconnect", self._build_report(False), self._local_close_states | open_states)

        if self.driver.is_reentered():  # the transport is in the middle of an operation, so leave it to process exit
            return
        try:
            self.flush_messages()
            deadline = time.monotonic() + timeout_seconds
            transfer_recipients = self.driver.call_locked(self.transport.list_recipients) or ()
            recipients = self._message_recipients - self._faulty_ranks
            if not self._faulty_ranks:
                recipients.update(transfer_recipients)
            peers = self._connected_peers.union(self._message_recipients, transfer_recipients)
            # A peer that is only slow must receive the disconnect, or it would report this rank as killed.
            awaited_peers = peers - set(filter(self.is_unresponsive, self._faulty_ranks))
            self.driver.call_locked(send_disconnects)
            disconnect_deadline = time.monotonic() + DISCONNECT_TIMEOUT_SECONDS
            self.driver.progress_until(partial(poll_acknowledgements, awaited_peers), disconnect_deadline)
            self.driver.progress_until(partial(poll_acknowledgements, recipients), deadline)
        finally:
            self.driver.close()
            join_thread(self.driver.thread)

    def detach_after_fork(self) -> None:
        if not self.driver.is_closed:
            self.driver.is_closed = True
            self.transport.detach_after_fork()

    def confirm_connections(self) -> None:
        """Wait for a reply from each rank that was just sent its first message. Runs without the transport's lock.

        The transport sends that message only once it has connected, so a kill of this rank before then would lose it.
        """
        ranks = self._channels.new_recipients[:]
        del self._channels.new_recipients[: len(ranks)]
        self._message_recipients.update(ranks)
        self.request_reports(ranks, with_stack=False)

    # The remaining methods run with the transport's lock. The kernels call the public ones.

    def open_channel(self, rank: int) -> int:
        self.driver.channel_addresses[rank] = address = ctypes.addressof(self._channels.open_remote_channel(rank))
        return address

    def start_transfer(
        self, request: Any, context: int, peer: int, is_send: bool, address: int, size_bytes: int
    ) -> None:
        """Start to transfer `size_bytes` at `address`, the payload of a large message that has been matched."""
        group = self._groups.get(context)
        if not group or group.has_failed:
            end_message_transfer(request, TRANSFER_FAILED)
            return
        channel = Channel.from_address(self.driver.channel_addresses[peer])
        group.messages.add_message(LargeMessage(request, channel, bool(is_send), address, size_bytes))
        self._transferring_groups[context] = group
        self.driver.needs_poll = True
        self._has_new_send = is_send
        group.progress_messages()

    def poll_peers(self, has_progressed: bool) -> bool:
        """Progress large messages and record exits. Return True if either happened or if `has_progressed`."""
        if self._has_new_send:  # let the kernels reply to packets that arrived during the send's first chunk
            self._has_new_send = False
            return True
        for context, group in list(self._transferring_groups.items()):
            has_progressed |= group.progress_messages() != BLOCKED
            if not group.messages:
                del self._transferring_groups[context]
        self.driver.known_disconnect_count = len(self.transport.disconnected_ranks)
        exited_ranks = {*self._disconnecting_ranks, *self.transport.disconnected_ranks} - self.exit_times.keys()
        # An exit is recorded only once nothing progresses, since the rank's last packets may still be arriving.
        self.driver.needs_poll = bool(self._transferring_groups or (exited_ranks and has_progressed))
        if has_progressed:
            return True
        for rank in exited_ranks:
            if rank not in self.neighbors and rank not in self.reports and rank not in self._killed_ranks:
                self.reports[rank] = {"state": LEAVING}  # not a connected peer, so it sends no disconnect
            self.exit_times[rank] = time.monotonic()
        return bool(exited_ranks)

    def handle_transport_error(self, error: BaseException) -> bool:
        """Abort the transport, since the lost data may belong to any group. Re-raise all but a `PacketError`."""
        if not isinstance(error, PacketError):
            self.abort_transport(make_transport_abort_failure(self._global_rank, error))
            raise error
        self.abort_transport(make_transfer_failure(self._global_rank, error.peer, self.transport.name, str(error)))
        return True

    def handle_control_packet(self, sender: int, packet: bytes) -> None:
        """Decode `packet`, the JSON list [name, *arguments], and call the method `_on_<name>`."""
        self._connected_peers.add(sender)
        name, *arguments = json.loads(packet)
        getattr(self, f"_on_{name}")(sender, *arguments)

    def _send_control(self, ranks: Iterable[int], name: str, *arguments: object) -> None:
        packet = json.dumps([name, *arguments]).encode()
        for rank in ranks:
            if rank not in self.exit_times:
                self._connected_peers.add(rank)
                self.transport.send_packet(rank, CONTROL_PACKET, packet)

    def _send_report_requests(self, ranks: Iterable[int], with_stack: bool) -> None:
        self.disconnect_killed_ranks()
        now = time.monotonic()
        for rank in ranks:
            if rank not in self.exit_times:
                self.transport.monitor_peer(rank)
                is_stale = with_stack or now - self._reply_times.get(rank, 0) > REPORT_LIFETIME_SECONDS
                if is_stale and not self.is_unresponsive(rank):
                    self._request_times[rank] = now
                    self._send_control([rank], "report_request", with_stack)

    def _discard_transfers(self, context: int) -> None:
        for tag in compute_transfer_tags(context):
            self.transport.discard_unmatched(tag)

    def _on_report_request(self, sender: int, with_stack: bool) -> None:
        self._send_control([sender], "report", self._build_report(with_stack))

    def _on_report(self, sender: int, report: dict[str, Any]) -> None:
        self._reply_times[sender] = now = time.monotonic()
        self.reports[sender] = report | {"skew": now - report["now"]}  # this host's clock minus the sender's

    def _on_disconnect(self, sender: int, report: dict[str, Any], close_states: dict[str, list[int]]) -> None:
        self._on_report(sender, report)
        self._final_close_states[sender] = close_states
        self._send_control([sender], "disconnect_ack")
        self._on_disconnect_ack(sender)

    def _on_disconnect_ack(self, sender: int) -> None:
        self._disconnecting_ranks.add(sender)
        self.driver.needs_poll = True

    def _on_subscribe(self, sender: int, context: int) -> None:
        if context in self._local_close_states:
            self._send_control([sender], "close_state", context, self._local_close_states[context])
        if context not in self._local_close_states or context in self._groups:
            self._subscribers.setdefault(context, set()).add(sender)

    def _on_close_state(self, sender: int, context: int, state_and_call_count: list[int]) -> None:
        if group := self._groups.get(context):
            group.close_states[sender] = state_and_call_count

    def _on_failure(self, sender: int, context: int, fields: list[Any]) -> None:
        if group := self._groups.get(context):
            group.fail_group(Failure.from_json(fields))
        elif context not in self._local_close_states:  # the group has yet to be created on this rank
            self.failures.record_group_failure(context, Failure.from_json(fields))
        self._discard_transfers(context)


def compute_transfer_tags(context: int) -> tuple[int, int]:
    """Return the transport tags of a group's collectives and of its large messages.

    A context is an even hash, so two open groups have equal tags with a probability of 2**-43.
    """
    tag = PACKET_TAG_COUNT + context % ((1 << TAG_BITS) - PACKET_TAG_COUNT)
    return tag, tag + 1
