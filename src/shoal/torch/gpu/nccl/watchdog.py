"""A group's NCCL communicators, and the thread that stops the program when one of their kernels cannot finish.

A kernel that waits for a dead rank ends only when its communicator is aborted. After an abort, the stream continues
with incomplete outputs, so the watchdog first interrupts the program with the failure's exception.
"""

import multiprocessing.util
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch.distributed as dist

from shoal.comm.communicator import Communicator
from shoal.core.errors import Error, format_ranks
from shoal.core.failure import Failure, FailureKind, make_interruption_failure
from shoal.core.futures import run_in_thread
from shoal.core.polling import poll_until
from shoal.core.threads import join_thread, start_thread
from shoal.health import call_sites, interruption
from shoal.health.failures import summarize_exception
from shoal.health.monitor import log
from shoal.runtime.job import get_job
from shoal.torch.gpu.device import Device, get_library_name
from shoal.torch.gpu.device_info import DeviceInfo
from shoal.torch.gpu.nccl.communicator import NcclCommunicator

POLL_INTERVAL_SECONDS = 0.1  # multiplied by size / 8 above 8 ranks, as a poll makes system calls for each rank
ROOT_CAUSE_TIMEOUT_SECONDS = 1.0  # NCCL may report a broken connection this long before a dead rank is detected
ABORT_TIMEOUT_SECONDS = 10.0  # an abort does not return while a captured CUDA graph exists
CAPTURED_SHUTDOWN_TIMEOUT_SECONDS = 3.0  # a shutdown does not return while a captured CUDA graph exists
NCCL_TIMEOUT_MARGIN_SECONDS = 60.0  # added to the group's timeout to get NCCL's timeout, whose error names no rank
MAX_TIMEOUT_SECONDS = 1e9  # replaces an infinite timeout, which a timedelta cannot represent
DRAIN_TIMEOUT_SECONDS = 2.0  # for the kernels of earlier calls to finish, after a later call has failed
ABORT_DELAY_SECONDS = 1.0  # a peer may detect a failure this much later than this rank
_ADVICE = "Fix the cause, then create the group again on every rank. NCCL_DEBUG=WARN prints NCCL's own errors."
_GRAPH_ADVICE = "Delete any CUDA graph that captured its calls."


class Watchdog:
    """The owner of a group's NCCL communicators. A failure of any CPU or GPU call fails the whole group."""

    def __init__(self, comm: Communicator, store: dist.Store) -> None:
        self._comm, self._store = comm, store
        self._shoal_comms = [comm]  # shoal's communicators of this group: for CPU calls, and then for GPU collectives
        self._nccl_communicators: list[NcclCommunicator] = []
        self._thread: threading.Thread | None = None
        self._stop_event = threading.Event()

    def add_communicator(self, comm: Communicator) -> None:
        self._shoal_comms.append(comm)
        self.update_timeout()

    def create_nccl_communicator(
        self, device: Device, infos: Mapping[int, DeviceInfo], purpose: str
    ) -> NcclCommunicator:
        """Return an NCCL communicator of the global ranks that are the keys of `infos`, in that order.

        `purpose` distinguishes the store keys of this group's communicators that have the same first rank.
        """
        comm, ranks = self._comm, list(infos)
        self._start_thread()
        key_prefix = f"shoal {infos[ranks[0]].token} {purpose}"
        store = dist.PrefixStore(key_prefix, self._store)
        rank = ranks.index(comm.ranks[comm.rank])
        create_backend = partial(device.connect, store, rank, ranks, key_prefix, self._get_nccl_timeout())
        backend_future = run_in_thread("gpu", create_backend)
        if not self._wait_for_futures([backend_future], comm.timeout):
            self.raise_if_failed()
            raise TimeoutError(f"the NCCL communicator was not created within the timeout of {comm.timeout:g} s")
        communicator = NcclCommunicator(device, backend_future.result())
        self._nccl_communicators.append(communicator)
        self.update_timeout()
        self.raise_if_failed()
        return communicator

    def update_timeout(self) -> None:
        """Apply the timeout of the group's CPU communicator to its other communicators."""
        for comm in self._shoal_comms:
            comm.timeout = self._comm.timeout
        for communicator in list(self._nccl_communicators):
            communicator.backend.set_timeout(self._get_nccl_timeout(NCCL_TIMEOUT_MARGIN_SECONDS))

    def get_error(self) -> Error | None:
        failure = self._get_failure()
        return failure and failure.to_error(call_sites.find_call_site())

    def raise_if_failed(self) -> None:
        if error := self.get_error():
            raise error

    @contextmanager
    def fail_group_on_error(self, call: object) -> Iterator[None]:
        """Fail the group on any exception, because the peers depend on this rank's part of `call`."""
        comm = self._comm
        try:
            yield
        except GeneratorExit:
            raise
        except Exception as error:
            global_rank = comm.ranks[comm.rank]
            cause = f'rank {global_rank} could not execute {call} in group "{comm.name}": {summarize_exception(error)}'
            known_failure = Failure.from_error(error)
            local_failure = known_failure or Failure(FailureKind.ERROR, [global_rank], cause, _ADVICE)
            self._fail_group(self._wait_for_failure() or local_failure)
            if known_failure:
                raise
            raise self.get_error() or error from error
        except BaseException:
            for group_comm in self._shoal_comms:
                group_comm.interrupt_group()
            raise

    def close(self, device: Device, abort: bool) -> None:
        """Close the NCCL communicators. Unless `abort`, first wait for their kernels, with the watchdog running."""
        try:
            if self._nccl_communicators and not abort:
                device.synchronize()  # a shutdown would wait too, but inside NCCL, where no abort may interrupt it
        finally:
            self._stop_thread()
        communicators, self._nccl_communicators = self._nccl_communicators, []
        if abort:
            if not _wait_until_idle(communicators):
                self._fail_group(make_interruption_failure(self._comm.ranks[self._comm.rank], self._comm.name))
                time.sleep(DRAIN_TIMEOUT_SECONDS)  # the peers start their own drain timeout only now
                self._wait_for_peer_watchdogs()
            _abort_communicators(communicators)
        else:
            self._shut_down_communicators(device, communicators)

    def _shut_down_communicators(self, device: Device, communicators: Sequence[NcclCommunicator]) -> None:
        # Concurrently, because each shutdown waits for peers, whose communicators may be in another order.
        shutdowns = [run_in_thread("gpu", communicator.backend.shutdown) for communicator in communicators]
        if not (any(communicator.is_captured for communicator in communicators) and device.has_graphs()):
            self._wait_for_futures(shutdowns, self._comm.timeout)
        elif not self._wait_for_futures(shutdowns, CAPTURED_SHUTDOWN_TIMEOUT_SECONDS):
            log.warning(
                'NCCL is still shutting down in the background for group "%s". %s', self._comm.name, _GRAPH_ADVICE
            )

    def _get_nccl_timeout(self, margin_seconds: float = 0) -> timedelta:
        return timedelta(seconds=min(self._comm.timeout, MAX_TIMEOUT_SECONDS) + margin_seconds)

    def _wait_for_futures(self, futures: Sequence[Future[Any]], timeout_seconds: float) -> bool:
        """Return whether `futures` finish within `timeout_seconds`, and before the group fails."""
        deadline = time.monotonic() + timeout_seconds
        while wait(futures, POLL_INTERVAL_SECONDS).not_done:
            if self._get_failure() or time.monotonic() > deadline:
                return False
        return True

    def _start_thread(self) -> None:
        if not self._thread:
            self._thread = start_thread("gpu watchdog", self._monitor_communicators)
            # Runs before the job's exit hook: a thread that is inside torch at interpreter exit aborts the process.
            self._exit_finalizer = multiprocessing.util.Finalize(None, self._stop_thread, exitpriority=1)

    def _stop_thread(self) -> None:
        self._stop_event.set()
        if self._thread:
            self._exit_finalizer.cancel()
            join_thread(self._thread)

    def _monitor_communicators(self) -> None:
        is_stopped = False
        while not is_stopped:
            is_stopped = self._stop_event.wait(self._get_poll_interval_seconds())
            if failure := self._poll_failure() or self._diagnose_communicators():
                self._fail_group(failure)
                self._abort_after_failure(failure)

    def _diagnose_communicators(self) -> Failure | None:
        """Return the failure of a kernel that has timed out, or of a communicator that has reported an error."""
        comm = self._comm
        for communicator in list(self._nccl_communicators):
            if call := communicator.find_overdue_call(comm.timeout):
                return self._diagnose_stall(call)
            if communicator.has_failed():
                global_rank = comm.ranks[comm.rank]
                cause = f'rank {global_rank} had an error from {get_library_name()} in group "{comm.name}"'
                return self._wait_for_failure() or Failure(FailureKind.ERROR, [global_rank], cause, _ADVICE)
        return None

    def _diagnose_stall(self, call: object) -> Failure:
        comm = self._comm
        stacks = get_job(comm).registry.collect_stacks(comm.ranks)
        description = f'{call} in group "{comm.name}" on the GPU until the timeout of {comm.timeout:g} s'
        if unresponsive_ranks := [rank for rank in comm.ranks if rank not in stacks]:
            advice = "That rank made the call and is unresponsive: find out what stopped it, or raise the timeout."
            cause = f"{format_ranks(unresponsive_ranks)} held up {description}"
            return Failure(FailureKind.RANK_STALLED, unresponsive_ranks, cause, advice)
        advice = "Every rank made the call. Check the GPUs, the network, and the kernels that were enqueued before it."
        cause = f"one of {format_ranks(comm.ranks)} held up {description}"
        return Failure(FailureKind.RANK_STALLED, comm.ranks, cause, advice)

    def _abort_after_failure(self, failure: Failure) -> None:
        communicators, self._nccl_communicators = self._nccl_communicators, []
        if not _stop_launches(communicators):
            interruption.exit_process(failure.to_error())
        if not _wait_until_idle(communicators):
            if any(communicator.has_unfinished_outputs() for communicator in communicators):
                interruption.interrupt_program(failure.to_error())
            self._wait_for_peer_watchdogs()
        _abort_communicators(communicators)

    def _wait_for_peer_watchdogs(self) -> None:
        """Sleep while peers interrupt their programs, since an abort here may end a peer's kernel with invalid data."""
        time.sleep(self._get_poll_interval_seconds() + ABORT_DELAY_SECONDS)

    def _get_poll_interval_seconds(self) -> float:
        return POLL_INTERVAL_SECONDS * max(1, self._comm.size / 8)

    def _wait_for_failure(self) -> Failure | None:
        """Poll for the group's failure, since NCCL may report a broken connection before a rank's death is detected."""
        return poll_until(self._poll_failure, timeout_seconds=ROOT_CAUSE_TIMEOUT_SECONDS if self._thread else 0)

    def _poll_failure(self) -> Failure | None:
        """Check for dead ranks, which no CPU wait detects once a call is launched. Return the failure or None."""
        if not self._get_failure():
            self._comm.check_for_crashes(f'the GPU calls of group "{self._comm.name}"')
        return self._get_failure()

    def _get_failure(self) -> Failure | None:
        return next(filter(None, (comm.get_failure() for comm in reversed(self._shoal_comms))), None)

    def _fail_group(self, failure: Failure) -> None:
        for comm in self._shoal_comms:
            comm.fail_group(failure)


def _stop_launches(communicators: Sequence[NcclCommunicator]) -> bool:
    """Reject further launches. Return False if a thread is still inside NCCL, which forbids an abort."""
    return all(communicator.stop_launches(DRAIN_TIMEOUT_SECONDS) for communicator in communicators)


def _wait_until_idle(communicators: Sequence[NcclCommunicator]) -> bool:
    """Return whether all the kernels finish within DRAIN_TIMEOUT_SECONDS."""
    return poll_until(lambda: all(map(NcclCommunicator.is_idle, communicators)), timeout_seconds=DRAIN_TIMEOUT_SECONDS)


def _abort_communicators(communicators: Sequence[NcclCommunicator]) -> None:
    # Concurrently, because each abort waits for the kernels of the other communicators.
    aborts = wait([run_in_thread("gpu", communicator.abort) for communicator in communicators], ABORT_TIMEOUT_SECONDS)
    for error in filter(None, (abort.exception() for abort in aborts.done)):
        log.error("NCCL could not abort: %s", summarize_exception(error))
    if aborts.not_done:
        log.error("NCCL has not aborted within %g s. %s", ABORT_TIMEOUT_SECONDS, _GRAPH_ADVICE)
