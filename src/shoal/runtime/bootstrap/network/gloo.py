"""Connecting the Gloo transport. Gloo's constructor runs in a thread, so that this rank can detect failed peers."""

import base64
import os
from collections.abc import Sequence
from concurrent.futures import wait
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal.core.futures import run_in_thread
from shoal.core.polling import DEFAULT_MAX_INTERVAL_SECONDS, Stopwatch, poll_until
from shoal.runtime.bootstrap.attempt import BootstrapAttempt, RankExitedError
from shoal.transport.net import sockets
from shoal.transport.net.gloo import INFINITE_TIMEOUT, MAX_RANKS, GlooTransport

HEARTBEAT_INTERVAL_SECONDS = 0.25
HEARTBEAT_TIMEOUT_SECONDS = 2.0


def connect_gloo(
    attempt: BootstrapAttempt, remote_ranks: Sequence[int], mpi_comm: Any, address: str | None
) -> GlooTransport:
    """Return a transport to `remote_ranks`. Addresses are exchanged through `mpi_comm`, or if None, `attempt.store`.

    Gloo listens on `address`, unless that is None or GLOO_SOCKET_IFNAME is set.
    """
    if len(attempt.ranks) > MAX_RANKS:
        raise ValueError(f"{len(attempt.ranks)} ranks exceed shoal's limit of {MAX_RANKS} on Gloo: use UCX or MPI")
    store = _AddressStore(attempt, mpi_comm)
    heartbeats = _Heartbeats(attempt)
    old_sockets = sockets.list_open_sockets()
    peers = [rank for rank in attempt.ranks if rank != attempt.rank]
    future = run_in_thread("gloo", lambda: _create_process_group(attempt, store, address))
    try:
        while not wait([future], DEFAULT_MAX_INTERVAL_SECONDS).done:
            unresponsive_ranks = heartbeats.find_unresponsive_ranks()
            attempt.check_ranks(store.awaited_ranks or unresponsive_ranks or peers)
        if future.exception() and mpi_comm is None:  # if a peer's death caused the error, report that peer instead
            timeout_seconds = 2 * HEARTBEAT_TIMEOUT_SECONDS
            if dead_ranks := poll_until(
                heartbeats.find_unresponsive_ranks, timeout_seconds=timeout_seconds, make_progress=attempt.check_ranks
            ):
                raise RankExitedError(dead_ranks)
    except BaseException as error:
        attempt.store_failure(attempt.make_failure(error))  # before the peers notice that the heartbeats have stopped
        store.is_cancelled = True
        wait([future], timeout=1)
        raise
    group = future.result()
    if mpi_comm is None:
        # A rank that cannot connect to a dead peer closes its other connections. Without this wait, it would seem dead.
        attempt.all_gather("gloo/connected", "connected", find_unresponsive_ranks=heartbeats.find_unresponsive_ranks)
    return GlooTransport(group, attempt.ranks, remote_ranks, sockets.list_open_sockets() - old_sockets)


def _create_process_group(attempt: BootstrapAttempt, store: "_AddressStore", address: str | None) -> Any:
    # Gloo's thread inherits SCHED_BATCH, under which a waking thread does not preempt. It spins on a lock, so if it
    # preempted the lock's holder on the same core, a 60 µs exchange would take 4 ms.
    with suppress(AttributeError, OSError):
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        options: Any = INFINITE_TIMEOUT
        if address and not os.environ.get("GLOO_SOCKET_IFNAME"):
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._timeout, options._devices = INFINITE_TIMEOUT, [dist.ProcessGroupGloo.create_device(address)]
        return dist.ProcessGroupGloo(store, attempt.ranks.index(attempt.rank), len(attempt.ranks), options)
    except Exception as error:
        advice = "If the host names do not resolve to reachable addresses, set GLOO_SOCKET_IFNAME"
        raise RuntimeError(f"Gloo could not connect. {advice}. {' '.join(str(error).split())[:500]}") from None


class _Heartbeats:
    """Each connecting rank writes consecutively numbered keys to the store, so that its peers notice if it stops."""

    def __init__(self, attempt: BootstrapAttempt) -> None:
        self._attempt = attempt
        self._sent_count = 0
        self._stopwatch = Stopwatch()
        self._last_poll_time = 0.0
        self._received_counts = {rank: 0 for rank in attempt.ranks if rank != attempt.rank}
        self._receive_times: dict[int, float] = {}
        self._send_heartbeat()

    def find_unresponsive_ranks(self) -> list[int]:
        """Exchange heartbeats if they are due, and return the ranks that have stopped sending them."""
        now = self._stopwatch.read_seconds()
        if now - self._last_poll_time > HEARTBEAT_INTERVAL_SECONDS:
            self._last_poll_time = now
            self._send_heartbeat()
            for rank in self._received_counts:
                self._receive_heartbeats(rank)
        cutoff_time = self._last_poll_time - HEARTBEAT_TIMEOUT_SECONDS
        return sorted(rank for rank, receive_time in self._receive_times.items() if receive_time < cutoff_time)

    def _send_heartbeat(self) -> None:
        self._attempt.store.set_if_absent(f"gloo/heartbeat/{self._attempt.rank}/{self._sent_count}", "alive")
        self._sent_count += 1

    def _receive_heartbeats(self, rank: int) -> None:
        while self._attempt.store.get(f"gloo/heartbeat/{rank}/{self._received_counts[rank]}"):
            self._received_counts[rank] += 1
            self._receive_times[rank] = self._last_poll_time


class _AddressStore(dist.Store):
    """The store through which Gloo exchanges addresses. `get` publishes `awaited_ranks`, and ends on `is_cancelled`."""

    def __init__(self, attempt: BootstrapAttempt, mpi_comm: Any) -> None:
        super().__init__()
        self._attempt, self._mpi_comm = attempt, mpi_comm
        self._values: dict[str, bytes] = {}
        self.awaited_ranks: list[int] = []
        self.is_cancelled = False

    def set(self, key: str, value: Any) -> None:
        if self._mpi_comm is None:
            self._attempt.store.set_if_absent(f"gloo/{key}", base64.b64encode(value).decode())
        else:  # every rank sets one key, its address, before it gets any
            self._values.update(self._mpi_comm.allgather((key, bytes(value))))

    def get(self, key: str) -> bytes:
        if key not in self._values:
            group_rank = key.rpartition("/")[2]  # Gloo ends the key of an address with the rank that sets it
            self.awaited_ranks = [self._attempt.ranks[int(group_rank)]] if group_rank.isdigit() else []
            text = poll_until(lambda: self._attempt.store.get(f"gloo/{key}") or self.is_cancelled)
            if not isinstance(text, str):
                raise RuntimeError("the initialization of the job was cancelled")
            self._values[key] = base64.b64decode(text)
            self.awaited_ranks = []
        return self._values[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> "_AddressStore":
        return self
