"""When snapshots (copies of the state) and fingerprints (its digests) are taken, and which rank stores the backup."""

import pytest

from shoal.recovery.snapshot_schedule import (
    FIRST_INTERVAL_STEPS,
    TARGET_OVERHEAD_RATIO,
    SnapshotSchedule,
    compute_interval_steps,
)
from shoal.recovery.snapshots import get_backup_rank


@pytest.mark.parametrize("hosts", [[[0, 1, 2]], [[0, 1], [2, 3]], [[0, 2, 3, 4], [1]], [[0], [1], [2, 3]]])
def test_the_backup_rank_is_on_another_host_or_else_is_another_rank(hosts):
    for ranks in hosts:
        for rank in ranks:
            assert get_backup_rank(rank, hosts) not in (ranks if len(hosts) > 1 else [rank])


@pytest.mark.parametrize(("step_seconds", "overhead_seconds"), [(1, 0.001), (0.01, 0.003), (1e-5, 0.5)])
def test_snapshots_are_as_frequent_as_their_time_budget_allows(step_seconds, overhead_seconds):
    interval = FIRST_INTERVAL_STEPS
    for _ in range(20):
        interval = compute_interval_steps(interval, interval * step_seconds, overhead_seconds)
    assert interval - 1.01 < overhead_seconds / TARGET_OVERHEAD_RATIO / step_seconds <= interval + 0.01


def list_due_steps(step_count, failure_step=None):
    schedule, snapshot_steps, fingerprint_steps = SnapshotSchedule(0, failure_step), [], []
    for step in range(step_count):
        if schedule.is_fingerprint_due(step):
            fingerprint_steps.append(step)
        if schedule.is_snapshot_due(step):
            schedule.record_snapshot(step, step_seconds=1, overhead_seconds=1)
            snapshot_steps.append(step)
    return snapshot_steps, fingerprint_steps


def test_fingerprints_follow_each_snapshot_at_exponential_offsets():
    assert list_due_steps(41) == ([4, 36], [1, 4, 5, 8, 20, 37, 40])


@pytest.mark.parametrize(("failure_step", "snapshot_steps"), [(1, []), (2, [1]), (3, [1]), (40, [21])])
def test_an_injected_failure_replays_half_of_the_steps_and_verifies_the_last(failure_step, snapshot_steps):
    actual_steps, fingerprint_steps = list_due_steps(failure_step + 1, failure_step)
    assert (actual_steps, fingerprint_steps[-1]) == (snapshot_steps, failure_step)
