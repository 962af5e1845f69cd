"""Waiting for the ranks of `shoal run` before torch's `env://` rendezvous, whose timeout error names no rank.

Each rank stores an entry in the launcher's key-value log, and waits for the others'. A correct program may have a rank
that stores none, such as one that passes another `init_method` or is a subprocess without the log. So rank 0 serves
torch's store during the wait, and all ranks stop waiting once that store shows that some rank has skipped the wait.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from shoal.runtime.bootstrap.attempt import FAILURE_KEY, BootstrapAttempt, SupersededError
from shoal.runtime.bootstrap.discovery import enter_round
from shoal.runtime.bootstrap.loopback import restrict_server
from shoal.runtime.bootstrap.master_store import MAX_PORT, is_listening
from shoal.runtime.launcher_log import is_launcher_rank, open_launcher_log
from shoal.runtime.stores import PrefixStore

PROBE_DELAY_SECONDS = 0.25  # until then, a server on MASTER_PORT may be an earlier group's, and about to close


@contextmanager
def wait_for_arrivals(rank: int, size: int, timeout: float) -> Iterator[None]:
    """Wait up to `timeout` seconds for all `size` ranks. Run torch's rendezvous in this context, to share the server.

    There is no wait unless `rank` and `size` are the launcher's. As in torch, -1 selects RANK or WORLD_SIZE.
    """
    # The children of one rank may form a job of their own, which the exit of another rank does not affect.
    log = open_launcher_log(uses_launcher_ranks=multiprocessing.parent_process() is None)
    try:
        rank = int(os.environ["RANK"]) if rank == -1 else rank
        size = int(os.environ["WORLD_SIZE"]) if size == -1 else size
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except (KeyError, ValueError):  # torch reports the missing or invalid variable
        log = None
    with ExitStack() as stack:
        if log and size != 1 and is_launcher_rank(rank, size) and 0 < port <= MAX_PORT:
            job_name = f"{os.environ.get('SHOAL_JOB')} {port}"
            with BootstrapAttempt(rank, range(size), timeout, job_name, "torch") as attempt, suppress(SupersededError):
                entries = {rank: enter_round(attempt, PrefixStore(log, f"arrival/{port}/"))}
                probe_time = time.monotonic() + PROBE_DELAY_SECONDS

                def has_rank_0_skipped() -> bool:
                    if 0 in entries or time.monotonic() < probe_time or not is_listening(host, port):
                        return False
                    return 0 in attempt.read_missing_texts("entry", entries)  # it is stored before rank 0 listens

                if rank == 0:
                    use_libuv = os.environ.get("USE_LIBUV", "1") == "1"
                    server = stack.enter_context(restrict_server(host, port, size, use_libuv=use_libuv))
                    # Only a rank that has skipped the wait can have written a key to torch's store.
                    _wait_for_entries(attempt, entries, lambda: server is None or server.num_keys() > 0)
                else:
                    _wait_for_entries(attempt, entries, has_rank_0_skipped)
        yield


def _wait_for_entries(attempt: BootstrapAttempt, entries: dict[int, str], should_stop: Callable[[], bool]) -> None:
    """Wait until `entries` has every rank. If `should_stop()` is true first, end the other ranks' waits too."""

    def get_awaited_ranks() -> list[int]:
        missing_ranks = attempt.read_missing_texts("entry", entries)
        if missing_ranks and should_stop():
            attempt.store.set_if_absent(FAILURE_KEY, str(attempt.rank))  # ends their waits with `SupersededError`
            return []
        return missing_ranks

    attempt.wait_for_ranks(get_awaited_ranks)
