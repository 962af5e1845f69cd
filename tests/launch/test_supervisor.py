"""A supervisor stays stopped if `pkill -STOP -f shoal` stops it with the launcher, and `fg` resumes only the latter."""

import os
import signal
from pathlib import Path

import pytest

from tests.cli.test_run import get_process_state, have_exited, read_integers, start_job, wait_until  # noqa: F401
from tests.support.assertions import MAX_DETECTION_SECONDS


@pytest.fixture
def job_with_stopped_supervisor(start_job):  # noqa: F811
    """Return a launcher, which is stopped too, and the pids of its ranks and of its supervisor."""
    launcher = start_job("print(os.getpid(), os.getppid()); wait_for_file('done')")
    pids = read_integers(launcher)
    _, supervisor_pid, *_ = pids
    for pid in launcher.pid, supervisor_pid:
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda pid=pid: get_process_state(pid) == "T")
    return launcher, pids


def test_the_job_ends_when_its_ranks_exit(job_with_stopped_supervisor):
    launcher, _ = job_with_stopped_supervisor
    launcher.send_signal(signal.SIGCONT)
    Path("done").touch()
    assert launcher.wait(MAX_DETECTION_SECONDS) == 0


def test_ctrl_c_ends_the_job(job_with_stopped_supervisor):
    launcher, pids = job_with_stopped_supervisor
    launcher.send_signal(signal.SIGCONT)
    launcher.send_signal(signal.SIGINT)
    assert launcher.wait(MAX_DETECTION_SECONDS) == 128 + signal.SIGINT
    assert have_exited(pids)


def test_a_killed_launcher_leaves_no_running_process(job_with_stopped_supervisor):
    launcher, pids = job_with_stopped_supervisor
    launcher.kill()
    wait_until(lambda: have_exited(pids))


def test_the_launcher_exits_if_the_supervisor_is_stopped_while_it_terminates_descendants(start_job):  # noqa: F811
    launcher = start_job(
        """
        supervisor_pid = os.getppid()
        signal.signal(signal.SIGTERM, lambda *_: (os.kill(supervisor_pid, signal.SIGSTOP), os._exit(0)))
        if not os.fork():
            time.sleep(200)
        """,
        rank_count=1,
    )
    assert launcher.wait(MAX_DETECTION_SECONDS) == 0
