"""The launcher's side of `--hosts`: exchanging messages with each host's agent process, and replacing lost hosts."""

import math
import selectors
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass

from shoal.core.polling import Stopwatch
from shoal.launch.cluster.channel import ChannelMessage
from shoal.launch.cluster.connection import HostConnection
from shoal.launch.cluster.hosts import HostError
from shoal.launch.cluster.status_server import StatusServer
from shoal.launch.cluster.streams import InputSender, OutputReceiver
from shoal.launch.environment import HostPlacement, create_job_id
from shoal.launch.output import POLL_INTERVAL_SECONDS, OutputSink
from shoal.launch.plans import JobSpec
from shoal.launch.signals import is_stop_requested
from shoal.launch.supervisor import START_TIMEOUT_AFTER_SIGNAL_SECONDS, TERMINATION_TIMEOUT_SECONDS, RankEvent
from shoal.runtime.launcher_log import LogStore

KILL_TIMEOUT_SECONDS = 5.0  # a host that sends nothing for this long after a SIGKILL request is lost
START_TIMEOUT_SECONDS = 60.0  # a host that has not started its ranks this long after the request is lost
EXIT_TIMEOUT_SECONDS = TERMINATION_TIMEOUT_SECONDS + 5


@dataclass(eq=False)
class ClusterHost:
    """A connected host. `slot_count` is its maximum number of ranks. A spare host has no `ranks`."""

    connection: HostConnection
    address: str
    free_port: int
    """A TCP port that was unused when the network was selected. The first host's becomes MASTER_PORT."""
    slot_count: int
    ranks: range
    index: int
    """The index among the hosts that have ranks. A spare host inherits the index of the replaced host."""
    is_connected: bool = True
    log_offset: int = 0
    """The number of bytes of the launcher's key-value log that were sent to this host."""
    reply_deadline: float = math.inf
    """The time on the stopwatch of `ClusterRanks` by which the host must send a message after a SIGKILL request."""
    start_request_time: float = math.inf
    """When the host was asked to start its ranks, or infinity if no such request is pending."""


class ClusterRanks(ExitStack):
    """The ranks of `spec` on `hosts`, with the interface `RunningRanks`. Exiting the context terminates them."""

    def __init__(
        self,
        hosts: Sequence[ClusterHost],
        spec: JobSpec,
        log: LogStore,
        print_message: Callable[[str], None],
        *,
        can_respawn: bool,
    ) -> None:
        super().__init__()
        self._hosts = hosts
        self._spec = spec
        self._log = log
        self._print_message = print_message
        self._can_respawn = can_respawn
        self._job_id = create_job_id()
        self._stopwatch = Stopwatch()
        self._hosts_by_rank = {rank: host for host in hosts for rank in host.ranks}
        self._events: deque[RankEvent] = deque()
        self._selector = self.enter_context(selectors.DefaultSelector())
        self._running_ranks: set[int] = set()  # includes the ranks that an agent has been asked to start
        self.initial_pids: dict[int, int] = {}

    def start_ranks(self, sink: OutputSink) -> None:
        """Return once every rank has started. Raise `OSError` if the command cannot start, or else `HostError`."""
        self._output = self.enter_context(closing(OutputReceiver(sink, len(self._spec.programs))))
        self._status_server = self.enter_context(StatusServer(self._list_active_hosts))
        self.callback(self._disconnect_hosts)
        for host in self._hosts:
            self._selector.register(host.connection.channel, selectors.EVENT_READ, host)
            if host.ranks:
                self._send_start(host)
        self._input = InputSender(self._hosts[0].connection.channel)
        while len(self.initial_pids) < len(self._spec.programs):
            self._poll_hosts(POLL_INTERVAL_SECONDS)
            if lost_names := [host.connection.name for host in self._hosts if host.ranks and not host.is_connected]:
                raise HostError(f"host {lost_names[0]} was lost while the ranks were starting")

    def receive_event(self, timeout_seconds: float) -> RankEvent | None:
        if not self._events:
            self._poll_hosts(timeout_seconds)
        return self._events.popleft() if self._events else None

    def signal_rank(self, rank: int, signum: int) -> None:
        host = self._hosts_by_rank[rank]
        host.connection.channel.send("signal", rank, signum)
        if signum == signal.SIGKILL and rank in self._running_ranks:
            host.reply_deadline = min(host.reply_deadline, self._stopwatch.read_seconds() + KILL_TIMEOUT_SECONDS)
        elif signum == signal.SIGTSTP:  # this process is about to stop, and the channel's thread with it
            host.connection.channel.flush(timeout_seconds=1)

    def replace_ranks(self, ranks: Sequence[int]) -> bool:
        host = self._hosts_by_rank[ranks[0]]
        if host.is_connected:
            self._running_ranks.update(ranks)
            host.connection.channel.send("replace", ranks)
            return True
        spares = [spare for spare in self._hosts if spare.is_connected and not spare.ranks]
        spare = next((spare for spare in spares if spare.slot_count >= len(host.ranks)), None)
        if spare is None:
            self._print_message(f"no spare host with {len(host.ranks)} slots can replace host {host.connection.name}")
            return False
        self._print_message(f"host {spare.connection.name} replaces host {host.connection.name}")
        spare.ranks, spare.index = host.ranks, host.index
        self._hosts_by_rank |= dict.fromkeys(spare.ranks, spare)
        self._send_start(spare)
        return True

    def get_host_name(self, rank: int) -> str:
        return self._hosts_by_rank[rank].connection.name

    def _send_start(self, host: ClusterHost) -> None:
        placement = HostPlacement(
            job_id=self._job_id,
            world_size=len(self._spec.programs),
            first_rank=host.ranks.start,
            host_index=host.index,
            host_count=len(set(self._hosts_by_rank.values())),
            address=host.address,
            master_address=self._hosts[0].address,
            master_port=self._hosts[0].free_port,
        )
        job = {
            "program": self._spec.programs[0],
            "rank_count": len(host.ranks),
            "placement": placement,
            "binding": self._spec.binding,
            "stream_names": self._output.stream_names,
            "can_respawn": self._can_respawn,
        }
        self._running_ranks.update(host.ranks)
        self._send_log_records(host)
        host.start_request_time = self._stopwatch.read_seconds()
        host.connection.channel.send("start", job)
        if 0 in host.ranks and host is not self._hosts[0]:
            host.connection.channel.send("input", "")  # end of file, because stdin is sent only to the first host

    def _send_log_records(self, host: ClusterHost) -> None:
        if records := self._log.read_text(host.log_offset):
            host.log_offset += len(records)
            host.connection.channel.send("log", records)

    def _poll_hosts(self, timeout_seconds: float) -> None:
        for host in self._hosts:
            if host.is_connected and host.ranks:
                self._send_log_records(host)
        for key, _ in self._selector.select(timeout_seconds):
            host = key.data
            try:
                messages = host.connection.channel.receive()
            except EOFError:
                self._remove_host(host, host.connection.get_disconnection_reason())
                continue
            for message in messages:
                self._handle_message(host, message)
        self._remove_unresponsive_hosts()

    def _remove_unresponsive_hosts(self) -> None:
        start_timeout_seconds = START_TIMEOUT_AFTER_SIGNAL_SECONDS if is_stop_requested() else START_TIMEOUT_SECONDS
        now = self._stopwatch.read_seconds()
        for host in self._hosts:
            if host.is_connected and host.reply_deadline < now:
                self._remove_host(host, f"no reply in {KILL_TIMEOUT_SECONDS:g} s")
            elif host.is_connected and host.start_request_time + start_timeout_seconds < now:
                self._remove_host(host, f"it did not start its ranks in {start_timeout_seconds:g} s")

    def _handle_message(self, host: ClusterHost, message: ChannelMessage) -> None:
        host.reply_deadline = math.inf
        match message:
            case ["started", rank, pid]:
                if rank == host.ranks[-1]:  # an agent reports its ranks in order
                    host.start_request_time = math.inf
                if rank in self.initial_pids:
                    self._events.append(("started", rank, pid))
                else:
                    self.initial_pids[rank] = pid
            case ["replacement_error", rank, description]:
                self._running_ranks.discard(rank)
                self._events.append(("replacement_error", rank, description))
            case ["exited", ranks, code]:
                self._running_ranks.difference_update(ranks)
                self._events.append(("exited", ranks, code))
            case ["log", records]:
                self._log.write_records(records)
            case ["output", *arguments]:
                self._output.add_output(host.connection.channel, *arguments)
            case ["input_written"]:
                self._input.acknowledge_input()
            case ["status", request_id, jobs]:
                self._status_server.add_reply(request_id, host.connection.name, jobs)
            case ["start_error", error_code, description, filename]:
                raise OSError(error_code, f"{description} on host {host.connection.name}", filename)
            case ["error", description]:
                raise HostError(f"on host {host.connection.name}, {description}")

    def _remove_host(self, host: ClusterHost, reason: str) -> None:
        """Disconnect from `host`, and report its running ranks as killed."""
        self._selector.unregister(host.connection.channel)
        host.connection.close()
        host.is_connected = False
        self._print_message(f"lost the connection to host {host.connection.name}: {reason}")
        if ranks := sorted(self._running_ranks.intersection(host.ranks)):
            self._running_ranks.difference_update(ranks)
            self._events.append(("exited", ranks, -signal.SIGKILL))
        for rank in ranks:
            self._log.post_lost_rank(rank)

    def _list_active_hosts(self) -> list[tuple[HostConnection, range]]:
        return [(host.connection, host.ranks) for host in self._hosts if host.is_connected and host.ranks]

    def _disconnect_hosts(self) -> None:
        """Send end of file to each agent, and forward the remaining output until all agents have exited."""
        for host in self._hosts:
            host.connection.channel.close_output()
        while self._selector.get_map() and (events := self._selector.select(EXIT_TIMEOUT_SECONDS)):
            for key, _ in events:
                host = key.data
                try:
                    messages = host.connection.channel.receive()
                except EOFError:
                    self._selector.unregister(host.connection.channel)
                    host.connection.close(timeout_seconds=1)
                    continue
                for message in messages:
                    if message[0] == "output":
                        self._handle_message(host, message)
