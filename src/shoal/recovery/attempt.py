"""Tracking and aborting the groups of an attempt: one execution of the body of a `shoal.resilient` function."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress

from shoal.comm.communicator import Communicator
from shoal.core.failure import Failure
from shoal.health.failures import get_active_exception
from shoal.recovery.loop import StepLoop
from shoal.recovery.snapshots import SnapshotStore
from shoal.recovery.state.traversal import Scope
from shoal.runtime.job import Job
from shoal.runtime.launcher_log import get_launcher_rank, open_launcher_log
from shoal.runtime.membership import fault_tolerance
from shoal.runtime.process import runtime
from shoal.runtime.stores import Store, StoreConnectionError


class Attempt:
    """A context manager for one attempt. It records each group that the process joins inside the `with` block."""

    def __init__(self, snapshots: SnapshotStore) -> None:
        self._snapshots = snapshots
        self._joins: list[tuple[Job, Communicator, Store | None]] = []
        self._snapshot_group: Communicator | None = None
        self._is_aborted = False
        self._run_progress: RunProgress | None = None
        self._loop: StepLoop | None = None

    def __enter__(self) -> "Attempt":
        runtime.on_join.append(self._record_join)
        return self

    def __exit__(self, *_: object) -> None:
        runtime.on_join.remove(self._record_join)
        self._joins.clear()
        self._loop = None
        if self._run_progress and not self._is_aborted:
            self._run_progress.mark_finished()
        if self._snapshot_group:
            self._snapshot_group.close(abort=get_active_exception() is not None)

    @property
    def has_joined(self) -> bool:
        return bool(self._joins)

    @property
    def has_reached_steps(self) -> bool:
        return self._snapshot_group is not None

    def create_step_iterator(self, step_count: int, scope: Scope) -> Iterator[int]:
        """Return the iterator of `shoal.steps`, which snapshots `scope`. Misuse raises here, before any iteration."""
        if self._snapshot_group:
            raise RuntimeError("a resilient function can have only one shoal.steps: merge the loops")
        open_joins = [(job, group, store) for job, group, store in self._joins if not group.is_closed]
        if not open_joins:
            raise RuntimeError("call shoal.init() or init_process_group() inside the resilient function, before steps")
        job, world, store = max(open_joins, key=lambda join: join[1].size)  # the largest group
        self._snapshot_group = world.create_subgroup(
            range(world.size), key="snapshots", name="snapshots", timeout=world.timeout
        )
        self._snapshot_group.is_internal = True
        self._run_progress = RunProgress(open_launcher_log() or store or Store())
        self._snapshots.has_started |= self._run_progress.has_started()
        self._loop = StepLoop(self._snapshot_group, job.group_by_host(world.ranks), self._snapshots, scope)
        return self._loop.run_steps(step_count, on_first_commit=self._run_progress.mark_started)

    def wait_for_all_ranks(self) -> None:
        """Wait until the function has returned on every rank. Until then, a recovery may need the local snapshots."""
        if group := self._snapshot_group:
            exited_ranks = fault_tolerance.wait_for_survivors(group)
            if crashed_ranks := list(filter(group.members.has_crashed, exited_ranks)):
                raise fault_tolerance.diagnose_exit(group, crashed_ranks).to_error()

    def find_rank_death(self, error: Exception) -> Failure | None:
        """Return the `Failure` of a killed rank, or None. `error` may have any type, since libraries wrap errors."""
        failures = [Failure.from_error(error), *(job.failures.last_failure for job, _, _ in self._joins)]
        for group in runtime.list_groups():
            if crashed_ranks := fault_tolerance.find_crashed_ranks(group):
                failures.append(fault_tolerance.diagnose_exit(group, crashed_ranks))
        return next((failure for failure in failures if failure and failure.is_killed), None)

    def abort_groups(self, failure: Failure) -> None:
        """Fail every group with `failure`, so that the other ranks start to recover too, then close the groups."""
        self._is_aborted = True
        for group in runtime.list_groups():
            group.fail_group(failure)
        if "torch" in sys.modules:
            from shoal.torch.groups import abort_all_groups

            abort_all_groups()
        for group in runtime.list_groups():
            group.close(abort=True)
        if self._loop:
            self._loop.revert_state()

    def _record_join(self, job: Job, group: Communicator, store: Store | None) -> None:
        self._joins.append((job, group, store))
        if (rank := get_launcher_rank()) is not None and (log := open_launcher_log()):
            RunProgress(log).mark_joined(rank)


class RunProgress:
    """The progress of a run (the first attempt and all its retries), in a `store` that outlives the ranks."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._run_index = 0  # the number of resilient calls that have finished with this store
        while store.get(self._format_key("finished")):
            self._run_index += 1

    def has_started(self) -> bool:
        """Return whether every rank has stored its first snapshot, so that a step may have run."""
        return bool(self._store.get(self._format_key("started")))

    def mark_started(self) -> None:
        self._store.set_if_absent(self._format_key("started"), "yes")

    def mark_joined(self, rank: int) -> None:
        """Record that this process has joined a group as `rank`."""
        self._store.set_if_absent(self._format_key(f"joined/{rank}"), str(os.getpid()))

    def has_predecessor(self, rank: int) -> bool:
        """Return whether another process has joined a group as `rank` in this run."""
        return self._store.get(self._format_key(f"joined/{rank}")) not in (None, str(os.getpid()))

    def mark_finished(self) -> None:
        with suppress(StoreConnectionError, OSError):
            self._store.set_if_absent(self._format_key("finished"), "yes")

    def _format_key(self, event: str) -> str:
        return f"shoal/resilient/{self._run_index}/{event}"
