"""The abstract Unix socket over which `shoal status` queries a launcher for the state of its ranks on every host."""

import itertools
import json
import os
import queue
import re
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from shoal.core.threads import start_thread
from shoal.launch.cluster.connection import HostConnection
from shoal.transport.system.unix_sockets import is_same_user

REPLY_TIMEOUT_SECONDS = 10.0

type HostReport = dict[str, Any]
"""The "name" and "ranks" of a host, and its "jobs": a list of `JobStatus` as JSON, or None if it did not reply."""


class StatusServer(ExitStack):
    """Serves clients of the same user until `close`. `list_hosts` returns each connection and its ranks."""

    def __init__(self, list_hosts: Callable[[], list[tuple[HostConnection, range]]]) -> None:
        super().__init__()
        self._list_hosts = list_hosts
        self._replies: queue.SimpleQueue[tuple[int, str, list[Any]]] = queue.SimpleQueue()
        self._listener = self.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(f"\0{_get_name_prefix()}{os.urandom(8).hex()}")
        self._listener.listen()
        self.callback(self._listener.shutdown, socket.SHUT_RDWR)  # interrupts `accept`
        start_thread("status", self._serve_clients)

    def add_reply(self, request_id: int, host_name: str, jobs: list[Any]) -> None:
        self._replies.put((request_id, host_name, jobs))

    def _serve_clients(self) -> None:
        for request_id in itertools.count():
            try:
                client = self._listener.accept()[0]
            except OSError:
                return
            with client, suppress(OSError):
                if is_same_user(client):
                    client.settimeout(REPLY_TIMEOUT_SECONDS)
                    client.sendall(json.dumps(self._collect_reports(request_id)).encode())

    def _collect_reports(self, request_id: int) -> list[HostReport]:
        hosts = self._list_hosts()
        jobs_by_host: dict[str, list[Any]] = {}
        for connection, _ in hosts:
            connection.channel.send("status", request_id)
        deadline = time.monotonic() + REPLY_TIMEOUT_SECONDS
        with suppress(queue.Empty):
            while len(jobs_by_host) < len(hosts):
                reply_id, host_name, jobs = self._replies.get(timeout=max(0, deadline - time.monotonic()))
                if reply_id == request_id:
                    jobs_by_host[host_name] = jobs
        return [{"name": host.name, "ranks": list(ranks), "jobs": jobs_by_host.get(host.name)} for host, ranks in hosts]


def query_launchers() -> Iterator[list[HostReport]]:
    """Yield the reports of each `shoal run --hosts` of this user on this host."""
    names = []
    with suppress(OSError):
        names = re.findall(rf"@({_get_name_prefix()}\w+)$", Path("/proc/net/unix").read_text(errors="replace"), re.M)
    for name in dict.fromkeys(names):
        with suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:  # a launcher may exit
            connection.settimeout(REPLY_TIMEOUT_SECONDS + 2)
            connection.connect(f"\0{name}")
            if is_same_user(connection):
                with connection.makefile("rb") as stream:
                    yield json.load(stream)


def _get_name_prefix() -> str:
    return f"shoal-launcher-{os.geteuid()}-"
