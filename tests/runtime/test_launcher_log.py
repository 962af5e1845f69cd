"""The key-value log that `shoal run` shares with its ranks, and its replica on each host of a cluster."""

import os

import pytest

from shoal.core.futures import run_in_thread
from shoal.launch.local_ranks import create_log
from shoal.runtime import launcher_log
from shoal.runtime.launcher_log import LogReplica, LogStore
from shoal.runtime.stores import StoreConnectionError


def test_concurrent_reads_lose_no_later_record(monkeypatch):
    """Gloo's initialization reads the log from two threads."""
    with create_log(LogStore) as log:
        log.append("first", "1")

        def pread_after_concurrent_read(*arguments):
            monkeypatch.undo()
            assert log.get("first") == "1"
            return os.pread(*arguments)

        monkeypatch.setattr(os, "pread", pread_after_concurrent_read)
        assert log.get("missing") is None
        assert log.set_if_absent("second", "2") == log.get("second") == "2"


def test_a_replica_returns_the_value_that_the_launcher_committed_first():
    with create_log(LogReplica) as replica:
        future = run_in_thread("rank", lambda: replica.set_if_absent("key", "local"))
        while not (request := replica.read_requests()):
            assert not future.done()
        assert replica.get("key") is None
        replica.write_records(f'["key", "remote"]\n{request}')
        assert future.result(60) == "remote"
        assert replica.read_requests() == ""


def test_a_replica_raises_if_the_launcher_does_not_reply(monkeypatch):
    monkeypatch.setattr(launcher_log, "COMMIT_TIMEOUT_SECONDS", 0.01)
    with create_log(LogReplica) as replica, pytest.raises(StoreConnectionError, match="did not reply"):
        replica.set_if_absent("key", "value")


@pytest.mark.parametrize(("has_rank_variable", "expected_codes"), [(True, {1: 7}), (False, {})])
def test_an_abort_is_posted_only_by_a_process_that_knows_its_rank(monkeypatch, has_rank_variable, expected_codes):
    with create_log(LogStore) as log:
        for name, value in launcher_log.get_log_variables(log, rank=1, size=2).items():
            monkeypatch.setenv(name, value)
        if not has_rank_variable:
            monkeypatch.delenv("SHOAL_LAUNCHED_AS")
        assert launcher_log.post_abort(7) == has_rank_variable
        assert log.get_abort_codes() == expected_codes
