"""The agent: the process that the launcher (`shoal run --hosts`) starts on each host to run that host's ranks.

Its standard streams are a `MessageChannel`. The agent first sends its source checksum, and then handles these:

    version, inspect,          the checks before a job starts, each answered by one "reply" or "error"
    listen, probe
    start                      start the ranks, and then send "started", "exited", "output", "log" and "error",
                               or only "start_error"
    signal, replace            passed to the supervisor, which is the ranks' parent process. "replace" is answered
                               by "started" or "replacement_error"
    log                        new records for this host's replica of the launcher's key-value log
    input, output_written      data for rank 0's stdin, and the acknowledgment of one "output"
    status                     answered by "status", for `shoal status`

At end of file, the agent terminates the ranks and their descendants, and exits.
"""

import ctypes
import gc
import os
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import Any

from shoal.core.threads import start_thread
from shoal.launch.binding import Binding
from shoal.launch.cluster.channel import KEEPALIVE_INTERVAL_SECONDS, ChannelMessage, MessageChannel
from shoal.launch.cluster.streams import ChannelSink, InputReceiver
from shoal.launch.cluster.version import compute_source_checksum, describe_version
from shoal.launch.environment import HostPlacement, detect_rank_count
from shoal.launch.local_ranks import LocalRanks, create_log, start_local_ranks
from shoal.launch.plans import JobSpec, RankProgram
from shoal.launch.singleton_guard import SingletonError, SingletonGuard
from shoal.launch.supervisor import ignore_job_signals
from shoal.runtime.descriptors import raise_descriptor_limit
from shoal.runtime.launcher_log import LogReplica
from shoal.transport.net import network_interfaces

POLL_INTERVAL_SECONDS = 0.1
FLUSH_TIMEOUT_SECONDS = 60.0  # for the messages that are still queued at exit
GC_THRESHOLD = 100_000  # objects. With the default, collections during the imports take 7% of the start-up time.
_IN_MODIFY = 2


class Agent(ExitStack):
    def __init__(self, channel: MessageChannel) -> None:
        super().__init__()
        self._channel = channel
        self._input = InputReceiver(channel)
        self._log = self.enter_context(create_log(LogReplica))
        self._inotify_descriptor = _create_inotify_watch(self._log.descriptor)
        self._listener = socket.socket()
        self._sink: ChannelSink | None = None
        self._ranks: LocalRanks | None = None

    def serve_launcher(self) -> None:
        """Handle messages until `EOFError`."""
        self._channel.send("reply", compute_source_checksum())
        keepalive_time = time.monotonic()
        while True:
            # sshd notices that the launcher's host has crashed or has dropped the connection only by sending to it.
            if time.monotonic() - keepalive_time > KEEPALIVE_INTERVAL_SECONDS:
                keepalive_time = time.monotonic()
                self._channel.send_keepalive()
            connections = [self._ranks.connection] if self._ranks else []
            readable = wait([self._channel.fileno(), self._inotify_descriptor, *connections], POLL_INTERVAL_SECONDS)
            if self._inotify_descriptor in readable:
                os.read(self._inotify_descriptor, 4096)
            if self._channel.fileno() in readable:
                for message in self._channel.receive():
                    self._handle_message(message)
            event = self._ranks and self._ranks.receive_event(timeout_seconds=0)
            if records := self._log.read_requests():  # a rank's records must reach the launcher before its exit
                self._channel.send("log", records)
            if self._ranks and not self._ranks.is_connected:
                raise SystemExit("the supervisor process was killed")
            if event:
                self._channel.send(*event)

    def _handle_message(self, message: ChannelMessage) -> None:
        match message:
            case ["version"]:
                self._channel.send("reply", describe_version())
            case ["inspect", *arguments]:
                self._channel.send("reply", _inspect_host(*arguments))
            case ["listen", peer_address]:
                self._channel.send("reply", self._open_listener(peer_address))
            case ["probe", endpoints, timeout_seconds]:
                raise_descriptor_limit(len(endpoints))
                reasons = network_interfaces.probe_listeners(list(map(tuple, endpoints)), timeout_seconds)
                self._channel.send("reply", reasons)
            case ["start", job]:
                self._start_ranks(job)
            case ["signal", rank, signum] if self._ranks:
                self._ranks.signal_rank(rank, signum)
            case ["replace", ranks] if self._ranks:
                self._ranks.replace_ranks(ranks)
            case ["log", records]:
                self._log.write_records(records)
            case ["input", data]:
                self._input.write_input(data)
            case ["output_written", closed_stream_names] if self._sink:
                self._sink.acknowledge_output(closed_stream_names)
            case ["status", request_id]:
                start_thread("status", lambda: self._send_status(request_id))

    def _send_status(self, request_id: int) -> None:
        with suppress(Exception):  # `shoal status` reports the missing reply, and must not end the job
            self._channel.send("status", request_id, _list_descendant_jobs())

    def _open_listener(self, peer_address: str) -> tuple[str, int] | None:
        """Listen for probes on the interface that routes to `peer_address`. Return None if there is no route."""
        self._listener.close()
        try:
            configured_address = network_interfaces.find_configured_address()
            address = configured_address or network_interfaces.find_source_address(peer_address)
        except OSError:
            return None
        # The kernel completes a probe's handshake, so no connection is ever accepted or read.
        self._listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        return self._listener.getsockname()

    def _start_ranks(self, job: dict[str, Any]) -> None:
        self._listener.close()
        placement = HostPlacement(*job["placement"])
        programs = [RankProgram(*job["program"])] * job["rank_count"]
        spec = JobSpec(programs, binding=Binding(job["binding"]), placement=placement)
        self._sink = sink = ChannelSink(self._channel, job["stream_names"])
        guard = self.enter_context(SingletonGuard()) if placement.world_size > 1 else None
        try:
            ranks = start_local_ranks(
                spec, self._log, sink, can_respawn=job["can_respawn"], guard=guard, forks_supervisor=True
            )
            self._ranks = self.enter_context(ranks)
        except OSError as error:
            self._channel.send("start_error", error.errno, error.strerror, error.filename)
            return
        self.callback(sink.disable_flow_control)  # no acknowledgment is read while the remaining output is sent
        for rank, pid in self._ranks.initial_pids.items():
            self._channel.send("started", rank, pid)


class _UnusableHostError(Exception):
    """This host cannot run the job."""


def _inspect_host(name: str, directory: str, variables: dict[str, str], detects_rank_count: bool) -> list[Any]:
    """Change to `directory` and set `variables`. Return `[addresses, rank count or None]` for this host, `name`."""
    os.environ.update(variables, PWD=directory)
    try:
        os.chdir(directory)
    except OSError as error:
        raise _UnusableHostError(f"the working directory {directory} is not available: {error.strerror}") from None
    variable_name = network_interfaces.INTERFACE_VARIABLE
    interface = os.environ.get(variable_name)
    if interface and not network_interfaces.find_configured_address():
        raise _UnusableHostError(f"{variable_name}={interface} names no interface with an IPv4 address")
    addresses = list(network_interfaces.map_addresses_to_interfaces())
    preferred_addresses = os.environ.get("SSH_CONNECTION", "").split()[2:3]  # the third field is the server's address
    if not set(preferred_addresses) & set(addresses):
        with suppress(OSError):
            preferred_addresses = [socket.gethostbyname(name.rpartition("@")[2])]
    addresses.sort(key=lambda address: address not in preferred_addresses)
    return [addresses[:1] if interface else addresses, detect_rank_count(variables) if detects_rank_count else None]


def _list_descendant_jobs() -> list[dict[str, Any]]:
    """Return the `JobStatus` of each job that has a rank among the descendants of this process."""
    from dataclasses import asdict

    import psutil

    from shoal.health.job_status import list_jobs

    pids = {process.pid for process in psutil.Process().children(recursive=True)}
    return [asdict(job) for job in list_jobs() if any(rank.pid in pids for rank in job.ranks)]


def _create_inotify_watch(descriptor: int) -> int:
    """Return a descriptor that becomes readable after a write to `descriptor`, or never if inotify is unavailable."""
    libc = ctypes.CDLL(None)
    inotify_descriptor = libc.inotify_init1(os.O_CLOEXEC)
    if inotify_descriptor < 0:  # the user's limit on inotify instances is reached, and the log is only polled
        return os.eventfd(0)
    libc.inotify_add_watch(inotify_descriptor, f"/proc/self/fd/{descriptor}".encode(), _IN_MODIFY)
    return inotify_descriptor


def _exit_with_error(_type: object, error: BaseException | None, _traceback: object) -> None:
    """Exit after an uncaught exception in any thread. The launcher reports the last line of stderr as the cause."""
    try:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


def main() -> None:
    gc.set_threshold(GC_THRESHOLD)
    sys.excepthook = _exit_with_error
    threading.excepthook = lambda arguments: _exit_with_error(*arguments[:3])
    ignore_job_signals()  # Slurm signals every process of a step, and the ranks may need time to save a checkpoint
    channel = MessageChannel(os.dup(0), os.dup(1))
    os.dup2(2, 1)  # keeps any other writer to stdout out of the channel
    try:
        with suppress(EOFError), Agent(channel) as agent:
            try:
                agent.serve_launcher()
            except (_UnusableHostError, SingletonError) as error:
                channel.send("error", str(error))
    finally:
        channel.flush(FLUSH_TIMEOUT_SECONDS)


if __name__ == "__main__":
    main()
