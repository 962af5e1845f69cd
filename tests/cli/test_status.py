import json
import os
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from shoal.cli.status import _format_command, _print_jobs
from shoal.core.polling import poll_until
from shoal.health import job_status
from shoal.health.job_status import JobStatus, RankStatus

SHOAL = [sys.executable, "-m", "shoal"]
TIMEOUT_SECONDS = 120
MARKUP_ARGUMENT = "[bold red]x[/] \x1b[2J"

# Rank 0 waits for rank 1, which waits for rank 2, which waits for a line on its input.
WAIT_CHAIN_SOURCE = """
import numpy as np, shoal
world = shoal.init()
pair = world.split(world.rank < 2)
world.barrier()
def read_the_next_batch():
    input()  # é
if world.rank == 0:
    pair.barrier()
elif world.rank == 1:
    world.recv(np.ones(1), 2)
    pair.barrier()
else:
    read_the_next_batch()
    world.send(np.ones(1), 1)
"""

# The timer's thread could still send a message, so no Deadlock is raised before the timeout.
WAIT_CYCLE_SOURCE = """
import numpy as np, shoal, threading
threading.Timer(600, int).start()
world = shoal.init()
world.recv(np.ones(1), 1 - world.rank)
"""

ALL_REDUCE_LOOP_SOURCE = """
import time, numpy as np, shoal
world, x = shoal.init(), np.ones(100_000)  # a small call is not timed unless it waits
while True:
    time.sleep(0.015 if world.rank == {slow_rank} else 0.010)
    world.all_reduce(x, "max")
"""

# Runs `shoal status` once as the job's owner, which imports every module, and then as a user that owns no files.
OTHER_USER_SOURCE = """
import os, sys
from shoal.cli import app
app(["status", "--json"], standalone_mode=False)
os.setgroups([]), os.setgid(int(sys.argv[1])), os.setuid(int(sys.argv[1]))
for path in sys.argv[2:]:
    try:
        os.open(path, os.O_RDONLY)
    except PermissionError:
        print("denied")
app(["status", "--json"])
"""


@contextmanager
def start_ranks(directory, script, size, ranks=None):
    (path := directory / "job.py").write_text(script)
    environment = os.environ | {"SHOAL_JOB": secrets.token_hex(), "WORLD_SIZE": str(size)}
    processes = [
        subprocess.Popen(
            [sys.executable, path, MARKUP_ARGUMENT], env=environment | {"RANK": str(rank)}, stdin=subprocess.PIPE
        )
        for rank in ranks or range(size)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with process:
                process.kill()


def run_status(*options):
    environment = os.environ | {"COLUMNS": "250"}
    return subprocess.run(
        [*SHOAL, "status", *options], capture_output=True, text=True, check=True, env=environment
    ).stdout


def filter_jobs(jobs, processes):
    """Return the `jobs` that contain the first of `processes`. Other tests may be running jobs too."""
    return [job for job in jobs if processes[0].pid in [rank["pid"] for rank in job["ranks"]]]


def wait_for_states(processes, states):
    """Return the job's status once `--watch` shows its ranks in `states`."""
    return wait_for_status(processes, lambda job: [rank["state"] for rank in job["ranks"]] == states)


def wait_for_status(processes, condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    with subprocess.Popen([*SHOAL, "status", "--json", "--watch"], stdout=subprocess.PIPE) as status_process:
        try:
            for line in status_process.stdout:
                jobs = filter_jobs(json.loads(line), processes)
                if jobs and condition(jobs[0]):
                    return jobs[0]
                assert time.monotonic() < deadline, jobs
        finally:
            status_process.kill()
    raise AssertionError("shoal status --watch exited unexpectedly")


@pytest.fixture(scope="module")
def waiting_ranks(tmp_path_factory):
    with start_ranks(tmp_path_factory.mktemp("waiting_ranks"), WAIT_CHAIN_SOURCE, 3) as processes:
        wait_for_states(processes, ["waiting", "waiting", "running"])
        yield processes


def test_a_character_that_stdout_cannot_encode_is_escaped(waiting_ranks, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert poll_until(lambda: "# \\xe9" in run_status(), timeout_seconds=TIMEOUT_SECONDS)


def test_the_json_has_each_ranks_call_or_stack_and_the_blocking_rank(waiting_ranks):
    job = wait_for_states(waiting_ranks, ["waiting", "waiting", "running"])
    assert (job["holding_up"], job["deadlocked"], job["size"]) == ([2], False, 3)
    assert [(rank["pid"], rank["calls_done"]) for rank in job["ranks"]] == [
        (process.pid, 2) for process in waiting_ranks
    ]
    [barrier], [receive], [] = (rank["calls"] for rank in job["ranks"])
    assert barrier["call"].startswith("barrier()") and barrier["waiting_for"] == [1] and barrier["seconds"] > 0
    assert receive["call"].startswith("recv(") and receive["waiting_for"] == [2]
    assert "read_the_next_batch" in job["ranks"][2]["stack"]


def test_the_table_names_the_blocking_rank_and_escapes_markup_and_control_characters(waiting_ranks):
    def get_text_if_blocked():
        text = run_status()
        return text if "Holding up the job: rank 2" in text else ""

    text = poll_until(get_text_if_blocked, timeout_seconds=TIMEOUT_SECONDS)
    assert "[bold red]x[/] \\x1b[2J" in text
    assert "\x1b" not in text


def test_a_job_is_listed_once_although_another_process_has_just_closed_its_file(waiting_ranks, monkeypatch):
    files = list(job_status._find_job_files())
    closed_files = [(inode, Path(f"/proc/{pid}/fd/999999")) for inode, _ in files for pid in (0, "self")]
    monkeypatch.setattr(job_status, "_find_job_files", lambda: files + closed_files)
    assert [job.ranks[0].pid for job in job_status.list_jobs()].count(waiting_ranks[0].pid) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_sees_no_job_and_cannot_open_its_memory(waiting_ranks):
    descriptors = [path for process in waiting_ranks for path in Path(f"/proc/{process.pid}/fd").iterdir()]
    files = [path for path in descriptors if "shoal-job" in str(path.readlink())]
    assert [path.stat().st_mode & 0o777 for path in files] == [0o600] * 3
    command = [sys.executable, "-c", OTHER_USER_SOURCE, str(40_000 + os.getpid() % 20_000), *files]
    result = subprocess.run(command, capture_output=True, text=True)
    as_owner, *as_other_user = result.stdout.splitlines()
    assert filter_jobs(json.loads(as_owner), waiting_ranks)
    assert as_other_user == ["denied"] * 3 + ["[]"], result.stderr


def test_a_stopped_rank_is_unresponsive_and_an_inspected_job_still_finishes(tmp_path):
    with start_ranks(tmp_path, WAIT_CHAIN_SOURCE, 3) as processes:
        wait_for_states(processes, ["waiting", "waiting", "running"])
        processes[1].send_signal(signal.SIGSTOP)
        assert wait_for_states(processes, ["waiting", "silent", "running"])["holding_up"] == [1]
        processes[1].send_signal(signal.SIGCONT)
        processes[2].communicate(b"\n")
        assert [process.wait() for process in processes] == [0, 0, 0]
        assert not filter_jobs(json.loads(run_status("--json")), processes)


def test_ranks_that_wait_for_each_other_are_shown_as_deadlocked(tmp_path):
    with start_ranks(tmp_path, WAIT_CYCLE_SOURCE, 2) as processes:
        job = wait_for_status(processes, lambda job: job["deadlocked"])
    assert (job["holding_up"], [rank["state"] for rank in job["ranks"]]) == ([0, 1], ["waiting", "waiting"])


def test_the_slowest_rank_is_named_although_no_wait_is_long(tmp_path):
    def is_rank_1_slowest(job):
        """This eventually holds, since delays from start-up or other programs matter less the longer the job runs."""
        wait_times, delay_times = ([rank[f"seconds_{key}"] for rank in job["ranks"]] for key in ("waiting", "awaited"))
        slow_wait, slow_delay = wait_times.pop(1), delay_times.pop(1)
        return job["slowest"] == 1 and slow_wait < min(wait_times) and slow_delay > 5 * max(delay_times)

    with start_ranks(tmp_path, ALL_REDUCE_LOOP_SOURCE.format(slow_rank=1), 3) as processes:
        job = wait_for_status(processes, is_rank_1_slowest)
        # During a wait, the summary names the blocking rank instead.
        assert poll_until(lambda: "Slowest: rank 1" in run_status(), timeout_seconds=TIMEOUT_SECONDS)
    assert all(rank["seconds_moving"] > 0 and rank["seconds_waiting"] < job["seconds"] for rank in job["ranks"])


def test_no_rank_of_a_balanced_job_is_the_slowest(tmp_path):
    with start_ranks(tmp_path, ALL_REDUCE_LOOP_SOURCE.format(slow_rank=None), 2) as processes:
        assert wait_for_status(processes, lambda job: job["seconds"] > 2 and job["slowest"] is None)


def test_a_rank_that_has_not_joined_is_the_blocking_rank(tmp_path):
    with start_ranks(tmp_path, WAIT_CHAIN_SOURCE, 3, ranks=[0, 2]) as processes:
        assert wait_for_states(processes, ["joining", "absent", "joining"])["holding_up"] == [1]


def test_a_jobs_title_omits_the_interpreters_directory_and_the_inserted_separator():
    assert _format_command(["/venv/bin/python", "--", "train.py", "--", "a b"]) == "python train.py -- 'a b'"
    assert _format_command(["python3", "-m", "train"]) == "python3 -m train"


def test_a_narrow_terminal_does_not_truncate_a_pid(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "30")
    rank = RankStatus(1000, pid=4194303, state="running", stack="File train.py, line 4", calls_done=10**11)
    job = JobStatus(["python"], size=1, holding_up=[], deadlocked=False, ranks=[rank], slowest=None, seconds=1.0)
    _print_jobs([job], clears_screen=False)
    assert "1000  4194303  100000000000  running" in capsys.readouterr().out


def test_a_full_disk_is_reported_without_a_traceback():
    with Path("/dev/full").open("w") as output:
        result = subprocess.run([*SHOAL, "status"], stdout=output, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (2, "shoal: cannot write to the output: No space left on device\n")
