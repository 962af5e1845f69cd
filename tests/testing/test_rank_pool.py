import os
import sys
import tempfile
import time
from contextlib import closing

import psutil
import pytest

from shoal.testing.process_starters import CommandStarter
from shoal.testing.rank_pool import RankPool, RankPoolError


@pytest.mark.parametrize(
    ("fail_rank", "expected_text"),
    [
        (lambda: 1 / 0, "(?s)rank 1 raised.*ZeroDivisionError"),
        (lambda: os._exit(3), "rank 1 exited with code 3"),
        (lambda: time.sleep(600), r"ranks \[1\] did not reply within 1 s"),
    ],
    ids=["exception", "exit", "hang"],
)
def test_a_pool_reuses_its_processes_until_a_task_fails_and_then_replaces_them(fork_server, fail_rank, expected_text):
    with closing(RankPool(2, fork_server)) as pool:
        pids = pool.run(lambda _: os.getpid())
        assert pool.run(lambda _: os.getpid()) == pids
        if "reply" in expected_text:
            pool.timeout_seconds = 1
        with pytest.raises(RankPoolError, match=expected_text):
            pool.run(lambda worker: worker.rank == 1 and fail_rank())
        assert not any(map(psutil.pid_exists, pids))
        pool.timeout_seconds = 60
        assert pool.run(lambda worker: worker.rank) == [0, 1]


def test_a_pool_starts_if_the_temporary_directory_is_too_long_for_a_socket_path(fork_server, monkeypatch, tmp_path):
    (directory := tmp_path / ("a" * 108)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with closing(RankPool(2, fork_server)) as pool:
        assert pool.run(lambda worker: worker.rank) == [0, 1]


def test_a_launcher_that_exits_early_fails_the_pool_before_the_timeout(tmp_path):
    pool = RankPool(2, CommandStarter([sys.executable, "-c", "pass"], cwd=tmp_path), timeout_seconds=600)
    with pytest.raises(RankPoolError, match="only 0 of 2 ranks started"):
        pool.start()
