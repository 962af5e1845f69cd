"""The stages of a rank's shutdown: non-daemon threads, `atexit` handlers and destructors."""

import gc
import os
import subprocess
import sys
import threading
import time

import pytest

import shoal
from shoal.runtime import shutdown
from tests.support.assertions import LONG_TIMEOUT_SECONDS, assert_faulty_ranks, catch_exception, set_attribute
from tests.support.jobs import SimulatedCrash

SHUTDOWN_COMMUNICATION_SOURCE = """
import atexit, os, sys, threading

@atexit.register
def sum_in_exit_handler():
    os.write(1, f"handler {world.all_reduce(world.rank + 1)}\\n".encode())

import numpy as np
import shoal

class Solver:
    def __init__(self, group):
        self.group = group

    def __del__(self, np=np, os=os):
        product = self.group.all_reduce(np.full(2, self.group.rank + 2, np.int16), "prod").sum()
        arrays = self.group.all_gather_object(np.arange(2)[::-1])
        self.group.close()
        os.write(1, f"destructor {product} {len(arrays)}\\n".encode())

world = shoal.init(30)
solver, control_group = Solver(world.split(0)), world.split(0)
if world.rank:
    threading.Thread(target=control_group.recv, args=[np.empty(1)], daemon=True).start()
    shoal.main_module = sys.modules[__name__]  # so that shutdown clears the module instead of collecting it
    sys.exit(0)
"""

SUSPENDED_THREAD_SOURCE = """
import contextlib, os, sys, threading, time
import numpy as np
import shoal
from shoal.comm import callbacks
from shoal.core import threads
from shoal.runtime import teardown

class Solver:
    def __init__(self):
        self.group = shoal.init(30)

    def __del__(self, os=os):
        self.group.close()
        os.write(1, b"closed\\n")

def block_in_callback():
    callbacks.JOIN_TIMEOUT_SECONDS = 0
    group = solver.group
    receive = group.irecv(np.empty(1), group.rank)
    receive.add_done_callback(lambda _: (is_ready.set(), time.sleep(600)))
    group.send(np.ones(1), group.rank)
    is_ready.wait()

def start_progress_thread_during_exit():
    def start_delayed_thread(name, target):
        is_ready.set()
        is_exiting.wait()
        return start_thread(name, lambda: (time.sleep(600), target()))

    def resume_starter(callback):
        is_exiting.set()
        daemon_thread.join()
        call_after_destructors(callback)

    start_thread, threads.start_thread = threads.start_thread, start_delayed_thread
    call_after_destructors, teardown.call_after_destructors = teardown.call_after_destructors, resume_starter
    (daemon_thread := threading.Thread(target=solver.group.irecv, args=[np.empty(1)], daemon=True)).start()
    is_ready.wait()

def run_collectives_in_daemon_thread():
    def run_collectives(group=solver.group, x=np.zeros(1 << 22)):
        with contextlib.suppress(shoal.Error):
            while True:
                group.all_reduce(x)
                is_ready.set()

    threading.Thread(target=run_collectives, daemon=True).start()
    is_ready.wait()

solver, is_ready, is_exiting = Solver(), threading.Event(), threading.Event()
shoal.main_module = sys.modules[__name__]  # so that shutdown clears the module, although a thread refers to it
{statement}
"""

LIVE_THREAD_FAILURE_SOURCE = """
import sys, time
from concurrent.futures import ThreadPoolExecutor
import shoal
from shoal.runtime import shutdown

shutdown.NOTIFY_DELAY_SECONDS, shutdown.JOIN_TIMEOUT_SECONDS = 0.1, 0.5

def main():
    world = shoal.init(30)
    if world.rank:
        ThreadPoolExecutor(1, "listener").submit(time.sleep, 600)
        {statement}

main()
"""


def run_two_ranks(source, directory, **variables):
    script = directory / "script.py"
    script.write_text(source)
    command = [sys.executable, "-m", "shoal", "run", "-n", "2", script]
    return subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=LONG_TIMEOUT_SECONDS
    )


@pytest.mark.parametrize("variables", [{}, {"SHOAL_SHARED_MEMORY": "0", "SHOAL_LINK": "ucx"}], ids=["shm", "ucx"])
def test_exit_handlers_and_destructors_can_communicate(tmp_path, variables):
    process = run_two_ranks(SHUTDOWN_COMMUNICATION_SOURCE, tmp_path, **variables)
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("handler 3") == process.stdout.count("destructor 12 2") == 2, process.stderr
    assert "Exception" not in process.stderr


@pytest.mark.parametrize(
    ("statement", "exit_code"),
    [
        ("block_in_callback()", 0),
        ("start_progress_thread_during_exit()", 0),
        ("run_collectives_in_daemon_thread()", 0),
        ("raise KeyError", 1),
    ],
)
def test_a_destructor_closes_a_job_whose_threads_interpreter_exit_has_suspended(tmp_path, statement, exit_code):
    process = run_two_ranks(SUSPENDED_THREAD_SOURCE.format(statement=statement), tmp_path)
    assert process.returncode == exit_code, process.stderr
    assert process.stdout.count("closed") == 2 and "Exception ignored" not in process.stderr, process.stderr


def test_a_rank_exits_cleanly_with_its_gloo_transport_open(tmp_path):
    source = "import shoal; world = shoal.init(30); world.barrier()"
    process = run_two_ranks(source, tmp_path, SHOAL_SHARED_MEMORY="0", SHOAL_LINK="gloo", GLOO_SOCKET_IFNAME="lo")
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    ("statement", "exit_code"),
    [("raise KeyError('batch')", 1), *([("sys.exit(3)", 3)] if sys.version_info >= (3, 15) else [])],
)
def test_a_thread_cannot_keep_a_failed_rank_alive(tmp_path, statement, exit_code):
    process = run_two_ranks(LIVE_THREAD_FAILURE_SOURCE.format(statement=statement), tmp_path)
    assert process.returncode == exit_code
    assert "still waits for thread 'listener_0'" in process.stderr


def test_peers_detect_a_crash_while_a_thread_of_the_rank_runs(run_job):
    def run_rank(context):
        set_attribute(shutdown, "NOTIFY_DELAY_SECONDS", 0.1)
        set_attribute(shutdown, "JOIN_TIMEOUT_SECONDS", LONG_TIMEOUT_SECONDS)
        world = context.init()
        if context.rank:
            threading.Thread(target=context.wait_for_exit, args=[0]).start()
            raise SimulatedCrash("invalid batch")
        return catch_exception(world.barrier)

    error, exit_code = run_job(2, run_rank)
    assert exit_code == 1
    assert_faulty_ranks([error], shoal.RankDied, 1)
    assert "uncaught exception" in str(error) and "Crash: invalid batch" in str(error)


def test_a_failed_rank_still_flushes_the_files_that_its_frames_held(run_job, tmp_path):
    def run_rank(context):
        context.init()
        gc.collect()  # so that no garbage of the initialization refers to this frame
        file = (tmp_path / "results").open("w")
        file.write("step 1")
        raise SimulatedCrash

    assert run_job(1, run_rank) == [1]
    assert (tmp_path / "results").read_text() == "step 1"


def test_a_thread_can_communicate_after_the_main_thread_has_exited(run_job):
    def run_rank(context):
        set_attribute(shutdown, "NOTIFY_DELAY_SECONDS", 0)
        set_attribute(shutdown, "JOIN_TIMEOUT_SECONDS", 0)
        world = context.init()
        if not context.rank:
            return world.all_reduce(1)

        def sum_after_main_thread():
            threading.main_thread().join()
            time.sleep(0.1)  # longer than both delays above
            world.all_reduce(2)

        threading.Thread(target=sum_after_main_thread).start()
        sys.exit(0)

    assert run_job(2, run_rank) == [3, 0]
