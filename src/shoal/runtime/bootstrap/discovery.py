"""Exchanging each rank's `RankInfo` through a store, to find which ranks share a host and which transports they have.

A store outlives a bootstrap attempt. It may hold the keys of failed or killed attempts, of this program or an earlier
one, and each rank may have made a different number of attempts. So the store is divided into numbered rounds, and an
attempt enters the first round that has not failed and has no entry for its rank. A round that has such an entry is
marked as superseded, which moves the ranks that still wait there to the next round.
"""

import itertools
import json
import operator
import os
import secrets
import socket
import sys
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from shoal.core import environment
from shoal.runtime.bootstrap.attempt import FAILURE_KEY, BootstrapAttempt, SupersededError
from shoal.runtime.bootstrap.rendezvous import probe_shared_memory
from shoal.runtime.stores import PrefixStore, StaleStoreError, Store, StoreConnectionError
from shoal.transport.system import processes

type RankInfo = dict[str, Any]
"""A JSON object that describes a rank's process, host and transports."""


def get_shared_memory_unavailable_reason() -> str | None:
    if not environment.get_flag("SHOAL_SHARED_MEMORY", default=True):
        return "SHOAL_SHARED_MEMORY turns it off"
    if not hasattr(os, "sched_getaffinity") or sys.platform != "linux":
        return f"it needs Linux and os.sched_getaffinity, and sys.platform is {sys.platform}"
    return probe_shared_memory()


def build_rank_info(transports: list[str]) -> RankInfo:
    """Describe this rank. Ranks with the same non-null "host_id" can share memory, through abstract Unix sockets."""
    hostname, rank_info = socket.gethostname(), _describe_process()
    host_id = None
    if not get_shared_memory_unavailable_reason():
        host_id = f"{processes.get_namespace_id('net') or hostname} {rank_info['addresses']} {os.geteuid()}"
    return rank_info | {"host": hostname, "host_id": host_id, "transports": transports}


def exchange_rank_infos(
    attempt: BootstrapAttempt, store: Store, prefix: str, build_info: Callable[[], RankInfo]
) -> dict[int, RankInfo]:
    """Return every rank's result of `build_info()`, exchanged through the keys of `store` that start with `prefix`.

    `build_info` does not run until all ranks are in the same round. So its exceptions reach every rank, and no result
    can come from an earlier attempt.
    """
    while True:
        entries: dict[int, str] = {}
        try:
            attempt.wait_for_ranks(lambda: [] if store.try_connect() else attempt.ranks[:1])
            entries[attempt.rank] = enter_round(attempt, PrefixStore(store, prefix))
            _wait_for_entries(attempt, entries)
            texts = attempt.all_gather("rank_info", json.dumps(build_info()))
            return {rank: json.loads(text) for rank, text in texts.items()}
        except SupersededError as error:
            if attempt.rank in error.failure.ranks:
                raise RuntimeError(f"another process has joined with the same rank, {attempt.rank}") from None
        except StoreConnectionError as error:
            if attempt.ranks[0] in entries:  # the first rank runs the server
                raise
            if not store.reset_connection():
                raise StaleStoreError(str(error)) from error
        attempt.store, attempt.pids = Store(), {}


def isolate_thread_ranks(rank_infos: dict[int, RankInfo]) -> None:
    """Clear the "host_id" of ranks that are threads of one process, since shared memory needs a process per rank."""
    get_process_key = operator.itemgetter("host_id", "pid_namespace", "host", "pid")
    rank_counts = Counter(map(get_process_key, rank_infos.values()))
    for rank_info in rank_infos.values():
        if rank_counts[get_process_key(rank_info)] > 1:
            rank_info["host_id"] = None


def make_hostnames_unique(rank_infos: dict[int, RankInfo]) -> None:
    """Append an index to the "host" of ranks that have equal hostnames but share no memory, as containers may."""
    hostnames = {rank_info["host_id"] or rank: rank_info["host"] for rank, rank_info in rank_infos.items()}
    host_counts = Counter(hostnames.values())
    host_indices = {host_id: index for index, host_id in enumerate(hostnames)}
    for rank, rank_info in rank_infos.items():
        host_id = rank_info["host_id"] or rank
        suffix = f"#{host_indices[host_id]}" if host_counts[hostnames[host_id]] > 1 else ""
        rank_info["host"] = hostnames[host_id] + suffix


def _describe_process() -> dict[str, Any]:
    pid_namespace = processes.get_namespace_id("pid")
    return {"pid": os.getpid(), "pid_namespace": pid_namespace, "addresses": processes.list_ip_addresses()}


def enter_round(attempt: BootstrapAttempt, store: Store) -> str:
    """Store and return this rank's entry in the current round, and set `attempt.store` to that round's keys."""
    fields = _describe_process()
    fields["time"] = time.clock_gettime(time.CLOCK_BOOTTIME) if fields["pid_namespace"] else 0
    fields["net_namespace"] = processes.get_namespace_id("net")
    entry = json.dumps(fields | {"nonce": secrets.token_hex(8)})
    round_stores = (PrefixStore(store, f"{round_index}/") for round_index in itertools.count())
    while True:
        round_store = next(candidate for candidate in round_stores if not candidate.get(FAILURE_KEY))
        if round_store.set_if_absent(f"entry/{attempt.rank}", entry) == entry:
            attempt.store = round_store
            return entry
        round_store.set_if_absent(FAILURE_KEY, str(attempt.rank))


def _wait_for_entries(attempt: BootstrapAttempt, entries: dict[int, str]) -> None:
    """Read every rank's entry into `entries`. Meanwhile, `attempt` monitors the peers in this PID namespace."""
    local_entry = json.loads(entries[attempt.rank])

    def read_entries() -> list[int]:
        known_ranks = set(entries)
        missing_ranks = attempt.read_missing_texts("entry", entries)
        for rank in entries.keys() - known_ranks:
            entry = json.loads(entries[rank])
            if _is_same_pid_namespace(local_entry, entry) and not _is_from_earlier_run(entry):
                attempt.pids[rank] = entry["pid"]
        return missing_ranks

    attempt.wait_for_ranks(read_entries)


def _is_same_pid_namespace(local: dict[str, Any], peer: dict[str, Any]) -> bool:
    # Virtual machines that were cloned from one snapshot have equal namespace IDs, but different addresses.
    is_cloned_machine = local["net_namespace"] == peer["net_namespace"] and local["addresses"] != peer["addresses"]
    return bool(local["pid_namespace"]) and local["pid_namespace"] == peer["pid_namespace"] and not is_cloned_machine


def _is_from_earlier_run(entry: dict[str, Any]) -> bool:
    """Return whether the entry's process has exited, and stored `entry` before this process started."""
    return processes.has_exited(entry["pid"]) and entry["time"] < processes.read_start_time()
