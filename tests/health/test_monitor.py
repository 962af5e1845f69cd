"""The monitor's diagnoses, with no processes and no sleeps: monitors that share a fake registry and a fake clock."""

import json
import logging
import threading
from types import SimpleNamespace

import pytest

from shoal.core import polling
from shoal.core.failure import Failure, FailureKind
from shoal.health import failure_log, monitor, wait_graph
from shoal.health.failure_log import FailureLog
from shoal.health.monitor import Monitor, WaitDependency
from shoal.health.rank_registry import RankRegistry
from shoal.health.wait_graph import RankWaits, WaitGraph, WaitRecord
from shoal.transport.shm.job_header import CRASHING, JOINED, LEAVING

RANK_COUNT, TIMEOUT_SECONDS, STEP_SECONDS = 4, 20, 0.1


class FakeRegistry(RankRegistry):
    """One rank's view of a `FakeJob`."""

    def __init__(self, job, rank):
        super().__init__(rank, range(RANK_COUNT), None, range(RANK_COUNT))
        self._job = job

    def publish(self, topic, value):
        self._job.topics[self.rank, topic] = json.dumps(value)
        return True

    def read(self, rank, topic):
        return json.loads(self._job.topics.get((rank, topic), "null"))

    def get_call_count(self, rank):
        return self._job.call_counts[rank]

    def get_state(self, rank):
        return self._job.exit_states.get(rank, JOINED)

    def has_exited(self, rank, check_process=True):
        return rank in self._job.exit_states

    def collect_stacks(self, ranks):
        return {rank: f"the stack of rank {rank}" for rank in ranks}

    def describe_process(self, rank):
        return f"pid {100 + rank}"


class FakeJob:
    def __init__(self, monkeypatch):
        self.now, self.topics, self.call_counts, self.exit_states = 1000.0, {}, [0] * RANK_COUNT, {}
        for module in failure_log, monitor, polling, wait_graph:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(monitor, "sys", SimpleNamespace(_current_frames=lambda: {threading.get_ident(): None}))
        self.registries = [FakeRegistry(self, rank) for rank in range(RANK_COUNT)]
        self.monitors = [Monitor(registry, FailureLog(registry, lambda *_: None)) for registry in self.registries]

    def simulate_waits(self, seconds, dependencies, multithreaded_ranks=(), calling_ranks=()):
        """Return the first failure within `seconds` or None, and the elapsed time. `dependencies` is keyed by rank.

        The `multithreaded_ranks` have a thread that is not blocked. The `calling_ranks` start a call at every step.
        """
        start_time = self.now
        for rank in dependencies.keys() - multithreaded_ranks:
            self.monitors[rank].polling_thread_ids.add(threading.get_ident())
        while self.now - start_time < seconds:
            for rank, dependency in dependencies.items():
                if failures := self.monitors[rank].check_waits({"key": dependency}):
                    return failures["key"], self.now - start_time
            self.now += STEP_SECONDS
            for rank in calling_ranks:
                self.call_counts[rank] += 1
        return None, seconds


@pytest.fixture
def job(monkeypatch):
    return FakeJob(monkeypatch)


def create_dependency(*awaited_ranks, **fields):
    return WaitDependency("a call", awaited_ranks, TIMEOUT_SECONDS, **fields)


def test_a_stall_names_the_end_of_the_wait_chain_at_the_timeout(job):
    failure, seconds = job.simulate_waits(
        60, {0: create_dependency(1), 1: create_dependency(2), 2: create_dependency(3)}
    )
    assert (failure.kind, failure.ranks) == (FailureKind.RANK_STALLED, [3])
    assert "the stack of rank 3" in str(failure.to_error())
    assert seconds == pytest.approx(TIMEOUT_SECONDS, abs=2 * STEP_SECONDS)


def test_a_cycle_of_blocked_ranks_is_a_deadlock_before_the_timeout(job):
    failure, seconds = job.simulate_waits(
        60, {0: create_dependency(1), 1: create_dependency(2), 2: create_dependency(0), 3: create_dependency(0)}
    )
    assert (failure.kind, failure.ranks) == (FailureKind.DEADLOCK, [0, 1, 2])
    assert seconds < 1.5


def test_a_wait_that_ignores_deadlocks_leaves_the_failure_to_its_peer(job):
    cycle = {0: create_dependency(1, ignores_deadlock=True), 1: create_dependency(0, ignores_deadlock=True)}
    assert job.simulate_waits(3, cycle) == (None, 3)
    failure, _ = job.simulate_waits(3, cycle | {1: create_dependency(0)._replace(call="recv")})
    assert failure.cause == "ranks 0, 1 wait for each other in recv"


def test_a_cycle_that_a_thread_might_break_is_logged_after_five_seconds_and_raised_at_the_timeout(job, caplog):
    cycle = {0: create_dependency(1), 1: create_dependency(0)}
    with caplog.at_level(logging.WARNING, "shoal"):
        assert job.simulate_waits(4.5, cycle, multithreaded_ranks=[1]) == (None, 4.5) and not caplog.messages
        assert job.simulate_waits(1, cycle, multithreaded_ranks=[1])[0] is None
    assert caplog.messages[0].startswith("ranks 0, 1 wait for each other")
    assert job.simulate_waits(60, cycle, multithreaded_ranks=[1])[0].kind is FailureKind.DEADLOCK


def test_a_receive_from_any_source_is_not_a_deadlock_while_one_source_runs(job):
    failure, _ = job.simulate_waits(60, {0: create_dependency(1, 2, needs_any=True), 1: create_dependency(0)})
    assert (failure.kind, failure.ranks) == (FailureKind.RANK_STALLED, [2])


def test_a_receive_does_not_time_out_while_its_sender_makes_calls(job):
    dependencies = {0: create_dependency(1, is_receive=True)}
    assert job.simulate_waits(3 * TIMEOUT_SECONDS, dependencies, calling_ranks=[1])[0] is None
    assert job.simulate_waits(TIMEOUT_SECONDS + 2, dependencies)[0].ranks == [1]


def test_a_collective_times_out_although_the_late_rank_makes_other_calls(job):
    assert job.simulate_waits(TIMEOUT_SECONDS + 1, {0: create_dependency(1)}, calling_ranks=[1])[0].ranks == [1]


def test_the_timeout_pauses_while_the_waiting_rank_is_suspended(job):
    assert job.simulate_waits(TIMEOUT_SECONDS / 2, {0: create_dependency(1)})[0] is None
    job.now += 10 * TIMEOUT_SECONDS
    _, seconds = job.simulate_waits(60, {0: create_dependency(1)})
    assert seconds == pytest.approx(TIMEOUT_SECONDS / 2, abs=3 * STEP_SECONDS)


def test_progress_restarts_the_timeout_and_a_timeout_of_none_never_expires(job):
    for progress in range(4):
        assert job.simulate_waits(TIMEOUT_SECONDS - 1, {0: create_dependency(1, progress=progress)})[0] is None
    unlimited_wait = WaitDependency("a call", [3], timeout_seconds=None, is_blocking=False)
    assert job.simulate_waits(3 * TIMEOUT_SECONDS, {2: unlimited_wait})[0] is None


@pytest.mark.parametrize(
    ("exit_states", "expected_cause"),
    [
        ({1: LEAVING}, "rank 1 exited or closed"),
        ({1: LEAVING, 2: CRASHING}, "rank 2 exited with an uncaught"),
        ({1: CRASHING, 2: LEAVING, 3: JOINED}, "rank 3 died"),
    ],
)
def test_of_several_exited_ranks_the_likeliest_root_cause_is_named(job, exit_states, expected_cause):
    job.exit_states.update(exit_states)
    failure, seconds = job.simulate_waits(1, {0: create_dependency(1, exited_ranks=list(exit_states))})
    assert failure.cause.startswith(expected_cause) and seconds == 0


def test_a_rank_that_exited_after_an_upstream_failure_is_not_named_unless_it_made_another_call(job):
    job.monitors[1].failures.publish_failure(Failure(FailureKind.RANK_DIED, [3], "rank 3 died", "Read its log."))
    job.exit_states[1] = LEAVING
    assert job.simulate_waits(1, {0: create_dependency(1, exited_ranks=[1])})[0].ranks == [3]
    job.call_counts[1] += 1
    assert job.simulate_waits(1, {0: create_dependency(1, exited_ranks=[1])})[0].ranks == [1]


def test_the_first_failure_of_a_group_that_is_not_open_is_visible_to_the_peers_that_query_it(job):
    first, second = (Failure(FailureKind.ERROR, [1], cause, "Retry.", []) for cause in ("first", "second"))
    context, rank_0_log, rank_1_log = 6, job.monitors[0].failures, job.monitors[1].failures
    for failure in first, second:
        rank_1_log.record_group_failure(context, failure)
    assert rank_1_log.get_group_failure(context) == rank_0_log.get_group_failure(context, peers=[1]) == first
    assert rank_0_log.get_group_failure(context, peers=[2]) is None
    assert rank_0_log.get_group_failure(context + 2, peers=[1]) is None


def test_stale_waits_are_ignored(job):
    job.registries[1].publish("waits", RankWaits(job.now, waits=[WaitRecord("a call", job.now, job.now, [2])]))
    assert WaitGraph(job.registries[0]).find_late_ranks([1]) == [2]
    job.now += 1
    assert WaitGraph(job.registries[0]).find_late_ranks([1]) == [1]
