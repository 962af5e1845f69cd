"""The loop of `shoal.steps`, which restores the program's state after a rank's death, and verifies the replayed steps.

A snapshot is a restorable copy of the state. A fingerprint has only the values and digests needed to compare states.
"""

import logging
import os
import signal
import time
from collections.abc import Callable, Iterator
from itertools import islice

from shoal.comm.communicator import Communicator
from shoal.core import environment
from shoal.core.errors import format_ranks
from shoal.core.failure import Failure, FailureKind
from shoal.launch import standby
from shoal.recovery.quiescence import check_no_pending_calls, wait_for_quiescence
from shoal.recovery.snapshot_schedule import SnapshotSchedule
from shoal.recovery.snapshots import ImageKey, RanksByHost, SnapshotStore
from shoal.recovery.state.graph import StateGraph
from shoal.recovery.state.nodes import Image, Purpose
from shoal.recovery.state.traversal import Scope

MAX_REPORTED_DIFFERENCES = 5
_INJECTION_VARIABLE = "SHOAL_INJECT_FAILURE"

log = logging.getLogger("shoal")


class StepLoop:
    """The loop in one call of a `shoal.resilient` function. `group` has all ranks. `scope` has the objects to save."""

    def __init__(self, group: Communicator, hosts: RanksByHost, snapshots: SnapshotStore, scope: Scope) -> None:
        self._group, self._hosts, self._snapshots, self._scope = group, hosts, snapshots, scope
        self._graph: StateGraph | None = None

    def run_steps(self, step_count: int, on_first_commit: Callable[[], None]) -> Iterator[int]:
        """Yield each step index. `on_first_commit` runs once every rank has its initial or restored snapshot.

        No snapshot is taken after the last step, so a replay always runs a step before the code that follows the loop.
        """
        graph = self._graph = StateGraph(self._scope)
        first_step = self._restore_or_take_snapshot(graph)
        on_first_commit()
        failure_step = self._read_failure_step(step_count)
        schedule = SnapshotSchedule(first_step, failure_step)
        uncommitted_step = None  # a new snapshot's step. Older ones are discarded once it has a fingerprint.
        step_seconds = overhead_seconds = 0.0
        try:
            for step in range(first_step, step_count):
                start_time = time.monotonic()
                check_no_pending_calls(step)
                expected = self._snapshots.get_image(self._group.rank, ImageKey(Purpose.FINGERPRINT, step))
                if schedule.is_fingerprint_due(step) or expected:
                    self._check_fingerprint(graph, expected, first_step, step)
                if uncommitted_step is not None:
                    self._snapshots.commit_step(uncommitted_step)
                    uncommitted_step = None
                if step == first_step + 1 and self._group.rank == 0:
                    standby.post_imports("stepped")  # so that a replacement process preloads what a step imports
                if schedule.is_snapshot_due(step):
                    measurements = [not graph.can_take_snapshot(), step_seconds, overhead_seconds]
                    unready_rank_fraction, *mean_seconds = wait_for_quiescence(self._group, step, measurements)
                    if unready_rank_fraction == 0:
                        schedule.record_snapshot(step, *mean_seconds)
                        step_seconds = overhead_seconds = 0.0
                        uncommitted_step = step
                        self._store_snapshot(graph, step)
                if step == failure_step:
                    failure_step = None
                    self._inject_failure(step)
                yield_time = time.monotonic()
                overhead_seconds += yield_time - start_time
                yield step
                step_seconds += time.monotonic() - yield_time
        finally:
            if failure_step is not None and self._group.rank == self._group.size - 1:
                log.warning("the loop ended before step %d, so --inject-failure has killed no rank", failure_step)

    def revert_state(self) -> None:
        """Undo the steps' assignments to the state's objects, which may outlive this call of the resilient function."""
        if self._graph:
            self._graph.revert_to_baseline()

    def _restore_or_take_snapshot(self, graph: StateGraph) -> int:
        """Restore the latest snapshot, or take one at step 0 if there is none. Return the snapshot's step."""
        check_no_pending_calls(step=0)
        recovered_step = self._snapshots.recover_images(self._group, self._hosts)
        step = recovered_step or 0
        if recovered_step is None:
            self._store_snapshot(graph, step)
        wait_for_quiescence(self._group, step)
        self._snapshots.commit_step(step)
        if recovered_step is not None:
            snapshot = self._snapshots.get_image(self._group.rank, ImageKey(Purpose.SNAPSHOT, step))
            assert snapshot
            graph.restore_snapshot(snapshot)
        return step

    def _store_snapshot(self, graph: StateGraph, step: int) -> None:
        snapshot = graph.take_snapshot(self._snapshots.get_blobs(self._group.rank))
        self._snapshots.store_image(self._group, ImageKey(Purpose.SNAPSHOT, step), snapshot)

    def _check_fingerprint(self, graph: StateGraph, expected: Image | None, first_step: int, step: int) -> None:
        """Compare the state before `step` with the fingerprint `expected`. If that is None, store a new one."""
        if expected is None:
            fingerprint = graph.take_fingerprint(self._snapshots.get_blobs(self._group.rank))
            self._snapshots.store_image(self._group, ImageKey(Purpose.FINGERPRINT, step), fingerprint)
            wait_for_quiescence(self._group, step)
            return
        local_differences = list(islice(graph.iterate_differences(expected), MAX_REPORTED_DIFFERENCES))
        differences_by_rank = self._group.run_object_collective(local_differences, "all_gather", None)
        differences = {rank: lines for rank, lines in zip(self._group.ranks, differences_by_rank, strict=True) if lines}
        if differences:
            raise _describe_mismatch(differences, first_step, step - 1).to_error()

    def _read_failure_step(self, step_count: int) -> int | None:
        """Return the step of --inject-failure, or None if that option is unset or a rank has been replaced already."""
        if not os.environ.get(_INJECTION_VARIABLE, "").strip() or self._snapshots.replacement_count:
            return None
        step = environment.get_count(_INJECTION_VARIABLE)
        if step >= step_count:
            raise ValueError(f"--inject-failure is {step}, expected less than the {step_count} steps of shoal.steps")
        if self._group.size < 2:
            raise ValueError("the job has 1 rank, but --inject-failure needs at least 2, so that a snapshot survives")
        return step

    def _inject_failure(self, step: int) -> None:
        if self._group.rank == self._group.size - 1:
            log.warning("rank %d is killed at step %d, for --inject-failure", self._group.ranks[-1], step)
            os.kill(os.getpid(), signal.SIGKILL)


def _describe_mismatch(differences: dict[int, list[str]], first_step: int, step: int) -> Failure:
    ranks = list(differences)
    first_difference, *other_differences = differences[ranks[0]]
    cause = f"{format_ranks(ranks)} replayed step {step} with another result: on rank {ranks[0]}, {first_difference}"
    details = [
        *(f"Also, {difference}." for difference in other_differences),
        f"The replay began at step {first_step}. Something that the steps use was not passed to shoal.steps, or is not "
        "deterministic.",
    ]
    advice = "Pass it to shoal.steps. If a value may differ, as timings do, pass its container in unverified=[...]."
    return Failure(FailureKind.REPLAY_MISMATCH, ranks, cause, advice, details)
