from types import SimpleNamespace

import pytest

from shoal.core import polling


@pytest.fixture
def sleep_durations(monkeypatch):
    """Replace the clock by one that advances only in `sleep`, and return the list of sleep durations."""
    durations = []
    monkeypatch.setattr(polling, "time", SimpleNamespace(sleep=durations.append, monotonic=lambda: sum(durations)))
    return durations


def test_the_interval_doubles_up_to_its_limit_until_the_timeout(sleep_durations):
    assert polling.poll_until(list, timeout_seconds=150 / 1024, max_interval_seconds=64 / 1024) == []
    assert [duration * 1024 for duration in sleep_durations] == [1, 2, 4, 8, 16, 32, 64, 64]


@pytest.mark.parametrize(
    ("gaps", "expected_seconds"),
    [([0.125, 1000, 0.125, 1000], 0.75), ([0.125, 1, 0.125], 1.25), ([10, 10, 10], 20.25)],
    ids=["suspensions", "short_delay", "slow_polls"],
)
def test_a_stopwatch_excludes_suspensions_but_counts_slow_polls(sleep_durations, gaps, expected_seconds):
    stopwatch = polling.Stopwatch()
    for gap_seconds in gaps:
        sleep_durations.append(gap_seconds)
        elapsed_seconds = stopwatch.read_seconds()
    assert elapsed_seconds == expected_seconds


def test_progress_skips_the_sleep_and_resets_the_interval(sleep_durations):
    results, progress_flags = iter([0, 0, 0, 0, "done"]), iter([False, False, True, False])
    assert (
        polling.poll_until(results.__next__, max_interval_seconds=64, make_progress=progress_flags.__next__) == "done"
    )
    assert sleep_durations == [1, 2, 1]
