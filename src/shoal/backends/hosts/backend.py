"""The backend of a group whose ranks are on several hosts.

A plan holds the validated properties of a call. A context is the integer ID of a group. A rank's neighbors are the
remote ranks nearest to it in rank order, which always report their exit to it. Every call starts by comparing
the ranks' signatures, which are checksums of the call.
"""

import ctypes
import json
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from shoal.algorithms.placement import Placement
from shoal.backends.backend import CollectiveBackend
from shoal.backends.hosts.executor import Executor
from shoal.backends.hosts.message_transfers import MessageTransfers
from shoal.backends.hosts.network import REPORT_LIFETIME_SECONDS, Network, NetworkGroup, compute_transfer_tags
from shoal.core.call import Call, CallBuilder
from shoal.core.dtypes import BYTE
from shoal.core.failure import Failure
from shoal.core.memory_views import get_address
from shoal.health.failures import make_call_after_exit_failure, make_transfer_failure
from shoal.health.mismatch import CallDescription, diagnose_mismatch
from shoal.kernels.layout import BLOCKED, DONE, MISMATCHED, PROGRESSED, WORD_BYTES, Block
from shoal.transport.net.interface import TransferError
from shoal.transport.shm.group_header import GroupHeader

COMPLETION_SKEW_SECONDS = 0.3  # a call that has finished on one rank should finish on the others within this time
CANCEL_TIMEOUT_SECONDS = 5.0  # for an unresponsive peer to cancel its side of a failed group's transfers
REENTRY_MESSAGE = (
    "a signal handler made a call between hosts while its thread was inside the transport for another call. "
    "Set a flag in the signal handler, and make the call after the handler returns"
)
TRANSPORT_CLOSED_DETAIL = "A transfer could not be cancelled, so rank {} has closed its transport to the other hosts."


class MultiHostBackend(NetworkGroup):
    """A `CollectiveBackend` that runs each call in an `Executor`, and cancels all transfers if the group fails.

    It must not be in a reference cycle, or a closed group would hold its scratch memory until a garbage collection.
    """

    def __init__(
        self,
        network: Network,
        context: int,
        global_ranks: Sequence[int],
        local_backend: CollectiveBackend,
        header: GroupHeader,
        make_plan: Callable[[Call, int], Any],
    ) -> None:
        """`local_backend` and `header` cover this host's ranks. `make_plan(call, rank)` returns a call's plan."""
        self._network, self._context, self._global_ranks = network, context, global_ranks
        self._local_backend, self._header, self._make_plan = local_backend, header, make_plan
        self._global_rank = header.ranks[header.rank]
        self._group_rank = global_ranks.index(self._global_rank)
        self._placement = Placement([network.rank_infos[rank]["host"] for rank in global_ranks])
        self._neighbors = [index for index, rank in enumerate(global_ranks) if rank in network.neighbors]
        collective_tag, message_tag = compute_transfer_tags(context)
        self.executor = Executor(
            network.transport, collective_tag, local_backend, self._placement, global_ranks, self._group_rank, make_plan
        )
        self.start = self.executor.start
        self.blocks = ctypes.addressof(self.executor.block_table)
        # Generators that diagnose a mismatch or a transfer error without blocking, and then fail the group.
        self._mismatch_reporter: Iterator[int] | None = None
        self._error_reporter: Iterator[int] | None = None
        self._monitored_call_index, self._monitored_start_time = -1, 0.0
        super().__init__(MessageTransfers(network.transport, message_tag))
        network.add_group(context, self)

    def progress(self) -> int:
        status = self._network.driver.call_locked(self._progress_collective)
        if status is not None:
            return status
        if self._network.driver.is_reentered():
            raise RuntimeError(REENTRY_MESSAGE)
        failure = self._network.failures.transport_failure or make_call_after_exit_failure(self._global_rank)
        self._header.fail_group(failure)
        return PROGRESSED

    def get_awaited_ranks(self) -> list[int]:
        if self.executor.is_in_local_call:
            host_ranks = self._placement.hosts[self._placement.host_indices[self._group_rank]]
            awaited_ranks = [host_ranks[local_rank] for local_rank in self._local_backend.get_awaited_ranks()]
        else:
            awaited_ranks = [self._global_ranks.index(peer) for peer, _, _ in self.executor.transfers[:1]]
        return self._find_exited_neighbors() or awaited_ranks

    def abort(self, failure: Failure) -> None:
        """Cancel the transfers. Close the transport if a peer has stalled mid-transfer, to release the buffer."""
        network = self._network
        if self.messages and network.driver.is_reentered():  # a signal handler interrupted a use of the buffers
            raise RuntimeError(REENTRY_MESSAGE)
        is_cancelled = False
        try:
            network.driver.call_locked(partial(self.fail_group, failure))
            self._local_backend.abort(failure)
            is_cancelled = self._cancel_transfers(failure)
        finally:
            if not is_cancelled:
                failure = failure.add_details(TRANSPORT_CLOSED_DETAIL.format(self._global_rank))
                network.driver.call_locked(partial(network.abort_transport, failure))
            self.messages.release_messages()

    def close(self) -> None:
        self._network.remove_group(self._context)
        self._local_backend.close()

    def describe(self) -> str:
        hosts, transport_name = self._placement.hosts, self._network.transport.name
        sizes = "+".join(str(len(ranks)) for ranks in hosts)
        local_description = "shared memory inside each and " if self._placement.max_local_size > 1 else ""
        return f"{sizes} ranks on {len(hosts)} hosts, with {local_description}{transport_name} between them"

    def _progress_collective(self) -> int:
        if self.has_failed or self._error_reporter:
            return self._progress_error_reporter()
        try:
            status = next(self._mismatch_reporter, PROGRESSED) if self._mismatch_reporter else self.executor.progress()
        except TransferError as error:
            peer, _, _ = self.executor.transfers[0]
            self._error_reporter = self._report_transfer_error(error, peer)
            return PROGRESSED
        if status == MISMATCHED:
            self._mismatch_reporter = self._report_mismatch()
            return PROGRESSED
        self.finished_call_count += status == DONE
        return status

    def progress_messages(self) -> int:
        if self.has_failed or self._error_reporter:
            return self._progress_error_reporter()
        try:
            return self.messages.progress()
        except TransferError as error:
            self._error_reporter = self._report_transfer_error(error, error.peer)
            return PROGRESSED

    def _progress_error_reporter(self) -> int:
        """Advance only `_error_reporter`: after a lost transfer, a new transfer could match the wrong receive."""
        return next(self._error_reporter, PROGRESSED) if self._error_reporter and not self.has_failed else BLOCKED

    def _report_transfer_error(self, error: TransferError, peer: int) -> Iterator[int]:
        """Fail the group after `error.delay_seconds`, unless `peer` has died, which the health monitor reports."""
        transport = self._network.transport
        deadline = time.monotonic() + error.delay_seconds
        transport.monitor_peer(peer)
        while peer in transport.disconnected_ranks or time.monotonic() < deadline:
            yield BLOCKED
        self.fail_group(make_transfer_failure(self._global_rank, peer, transport.name, str(error)))

    def _report_mismatch(self) -> Iterator[int]:
        """All-gather the ranks' calls and fail the group. Every rank detects the mismatch and runs this too."""
        call = self.executor.plan.make_call(self.executor.counts)
        text = json.dumps(CallDescription.from_call(self.finished_call_count, call)).encode()
        encoded_size = len(text).to_bytes(WORD_BYTES)
        encoded_sizes = yield from self._all_gather_bytes(encoded_size, [WORD_BYTES] * self._placement.size)
        texts = yield from self._all_gather_bytes(text, [int.from_bytes(size) for size in encoded_sizes])
        descriptions = {rank: CallDescription(*json.loads(text)) for rank, text in enumerate(texts)}
        self.fail_group(diagnose_mismatch(descriptions, self._global_ranks, self._header.name))

    def _all_gather_bytes(self, data: bytes, sizes: list[int]) -> Generator[int, None, list[bytes]]:
        """All-gather `data`, which has `sizes[rank]` bytes on each rank. Yield the status of each poll."""
        source, outputs = np.frombuffer(data, np.uint8), [np.empty(size, np.uint8) for size in sizes]
        for rank, output in enumerate(outputs):
            self.executor.block_table[rank] = Block(get_address(source), len(data), get_address(output), len(output))
        call = CallBuilder(self._group_rank, len(sizes)).all_gather(BYTE, len(data), tuple(sizes))
        counts = np.array(call.send_counts + call.recv_counts, np.int64).tobytes()
        self.executor.start(self._make_plan(call, self._group_rank), counts)
        while (status := self.executor.progress()) != DONE:
            yield status
        return [output.tobytes() for output in outputs]

    def fail_group(self, failure: Failure) -> None:
        """Record `failure`, and forward it to other hosts. The caller must hold the transport's lock."""
        if self.has_failed:
            return
        self.has_failed = True
        self._header.fail_group(failure)
        # Each host forwards to the hosts at power-of-two distances, so the failure reaches all in logarithmic time.
        placement = self._placement
        local_host_index = placement.host_indices[self._group_rank]
        host_indices = [local_host_index + distance for distance in placement.list_round_distances()]
        targets = {*self._neighbors, *map(placement.get_leader, host_indices)}
        targets.update(placement.get_proxy_rank(self._group_rank, host_index) for host_index in host_indices)
        global_ranks = [self._global_ranks[group_rank] for group_rank in targets]
        self._network.send_failure(self._context, global_ranks, self._header.get_failure() or failure)

    def _cancel_transfers(self, failure: Failure) -> bool:
        """Cancel transfers, and send `failure` so that the peers do too. Return whether user buffers are released."""
        network, transport = self._network, self._network.transport
        messages = self.messages.list_messages()
        transfer_lists = [self.executor.transfers, *(message.transfers for message in messages)]

        def find_blocking_peers() -> set[int]:
            """Try to cancel each transfer. Return the live peers of the transfers that still use user buffers."""
            network.driver.cancel_transfers(transfer_lists)
            peers = {peer for transfers in transfer_lists for peer, is_internal, _ in transfers if not is_internal}
            return peers - set(transport.disconnected_ranks)

        peers = network.driver.call_locked(find_blocking_peers) or set()
        if failure.is_killed:
            network.driver.call_locked(partial(network.disconnect_killed_ranks, peers.intersection(failure.ranks)))
        unresponsive_time = min(map(network.get_unresponsive_time, peers), default=0)
        deadline = max(unresponsive_time + CANCEL_TIMEOUT_SECONDS, time.monotonic() + REPORT_LIFETIME_SECONDS)
        while peers and time.monotonic() < deadline:
            network.driver.call_locked(partial(network.send_failure, self._context, peers, failure))
            resend_time = time.monotonic() + REPORT_LIFETIME_SECONDS
            network.driver.progress_until(lambda: not network.driver.call_locked(find_blocking_peers), resend_time)
            peers = network.driver.call_locked(find_blocking_peers) or set()
        internal_buffers = [self.executor.scratch, *(message.staged_chunks for message in messages)]
        network.driver.retain_buffers(internal_buffers, transfer_lists)
        return not peers

    def _find_exited_neighbors(self) -> list[int]:
        """Return the neighbors that exited before the current call, if the call has stalled at its signature check.

        The ranks that wait directly for such a neighbor may not be polling. A killed rank cannot report whether it
        finished the call, but if it had, this rank would have finished within COMPLETION_SKEW_SECONDS of its exit.
        """
        call_index, now = self.finished_call_count, time.monotonic()
        if self._monitored_call_index != call_index:
            self._monitored_call_index, self._monitored_start_time = call_index, now
        if self.executor.has_checked_signatures or now - self._monitored_start_time < COMPLETION_SKEW_SECONDS:
            return []

        def has_missed_call(global_rank: int) -> bool:
            finished_count = self._network.get_finished_call_count(self._context, global_rank)
            if finished_count is None:
                return now - self._network.exit_times.get(global_rank, now) > COMPLETION_SKEW_SECONDS
            return finished_count <= call_index

        return [group_rank for group_rank in self._neighbors if has_missed_call(self._global_ranks[group_rank])]
