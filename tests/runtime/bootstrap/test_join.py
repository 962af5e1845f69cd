"""Joining a job, including after earlier attempts that failed or were killed."""

import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest

import shoal
from shoal.core.polling import poll_until
from shoal.runtime import mpi_libraries, real_mpi4py, timeouts
from shoal.runtime.bootstrap import connect, loopback, mpi, rendezvous
from shoal.runtime.bootstrap.attempt import BootstrapAttempt
from shoal.runtime.bootstrap.network import routing
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    MAX_DETECTION_SECONDS,
    assert_faulty_ranks,
    assert_group_works,
    catch_exception,
    set_attribute,
)

RENDEZVOUS_METHODS = ["log", "socket", "store", "master"]
"""The log of `shoal run`, a Unix socket on one host, the program's own store, and a store at MASTER_ADDR."""


def find_free_port():
    """Return an unused port below the ephemeral range, which Linux could assign to another socket meanwhile."""
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", random.randrange(10_000, 30_000))) as probe:
            return probe.getsockname()[1]


def set_manual_launch_variables(port, **variables):
    """Replace the variables of `shoal run` by those that a user exports to start each rank without a launcher."""
    del os.environ["SHOAL_STORE"], os.environ["SHOAL_JOB"]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), **variables)


def make_init_function(context, method, port):
    """Return a `shoal.init` that uses one of the `RENDEZVOUS_METHODS`."""
    if method == "socket":
        del os.environ["SHOAL_STORE"]
    elif method == "master":
        set_manual_launch_variables(port)
    elif method == "store":
        from torch.distributed import FileStore

        return lambda timeout: shoal.init(
            timeout, store=FileStore(f"{context.directory}/store"), rank=context.rank, size=context.size
        )
    return shoal.init


def raise_timeout(*_, **__):
    """Raise the exception with which a program's SIGALRM handler limits its run time."""
    raise TimeoutError("the program's own limit")


def gather_pids(context):
    """Return the pid of each rank, once every rank has called this function."""
    Path(context.directory, f"pid{context.rank}").write_text(str(os.getpid()))
    context.synchronize_ranks()
    return [int(Path(context.directory, f"pid{rank}").read_text()) for rank in range(context.size)]


def run_in_child(function):
    """Run `function` in a forked child, which has this rank's variables, and return its exit code."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    return child.exitcode


@pytest.mark.parametrize("method", RENDEZVOUS_METHODS)
def test_an_init_that_only_one_rank_made_does_not_fail_the_next(run_torch_job, method):
    def run_rank(context, port):
        init, errors = make_init_function(context, method, port), []
        for calling_rank in (1, 1, 2, 0):
            if context.rank == calling_rank:
                errors.append(catch_exception(init, 0.05))
            context.synchronize_ranks()
        for _ in range(2):
            with init(LONG_TIMEOUT_SECONDS) as world:
                assert_group_works(world)
        return [(type(error), context.rank in error.ranks) for error in errors]

    assert run_torch_job(3, run_rank, find_free_port()) == [[(shoal.RankStalled, False)] * count for count in (1, 2, 1)]


@pytest.mark.parametrize("method", RENDEZVOUS_METHODS)
def test_the_timeout_of_initialization_excludes_one_long_gap_between_polls(run_torch_job, method):
    def run_rank(context, port):
        init = make_init_function(context, method, port)
        check_timeout, read_clock, poll_count = BootstrapAttempt._check_timeout, time.monotonic, 0

        def check_timeout_and_advance_clock(attempt, awaited_ranks, elapsed_seconds):
            nonlocal poll_count
            check_timeout(attempt, awaited_ranks, elapsed_seconds)
            poll_count += 1
            if poll_count == 3:
                set_attribute(time, "monotonic", lambda: read_clock() + 10 * LONG_TIMEOUT_SECONDS)
            elif poll_count == 6:
                context.synchronize_ranks()

        if context.rank == 0:
            set_attribute(BootstrapAttempt, "_check_timeout", check_timeout_and_advance_clock)
        else:
            context.synchronize_ranks()
        assert_group_works(init(LONG_TIMEOUT_SECONDS))

    assert run_torch_job(2, run_rank, find_free_port()) == [None, None]


def test_the_timeout_of_initialization_pauses_while_the_job_is_suspended(run_torch_job):
    timeout_seconds = 2

    def run_rank(context):
        init = make_init_function(context, "socket", port=None)
        pids = gather_pids(context)
        if context.rank == 1:
            suspend_peer_after_it_waits(pids[0])
        assert_group_works(init(timeout_seconds))

    def suspend_peer_after_it_waits(pid):
        time.sleep(0.3)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(timeout_seconds)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.1)

    assert run_torch_job(2, run_rank) == [None, None]


def wait_for_rank_states(pid, expected_states):
    """Return the `shoal status --json` of the job of process `pid`, once its ranks are in `expected_states`."""

    def find_job():
        jobs = json.loads(subprocess.check_output([sys.executable, "-m", "shoal", "status", "--json"]))
        jobs = [job for job in jobs if pid in [rank["pid"] for rank in job["ranks"]]]
        return jobs if jobs and [rank["state"] for rank in jobs[0]["ranks"]] == expected_states else None

    [job] = poll_until(find_job, timeout_seconds=LONG_TIMEOUT_SECONDS / 2)
    return job


@pytest.mark.parametrize("late_rank", [0, 1])
@pytest.mark.parametrize("method", RENDEZVOUS_METHODS)
def test_status_shows_the_rank_that_the_others_wait_for_during_initialization(run_torch_job, method, late_rank):
    def run_rank(context, port):
        init = make_init_function(context, method, port)
        pids = gather_pids(context)
        job = None
        if context.rank == late_rank:
            states = ["absent" if rank == late_rank else "joining" for rank in range(context.size)]
            job = wait_for_rank_states(pids[2], states)
        assert_group_works(init(LONG_TIMEOUT_SECONDS))
        return job

    job = run_torch_job(3, run_rank, find_free_port())[late_rank]
    assert (job["size"], job["holding_up"], job["deadlocked"]) == (3, [late_rank], False)
    assert [call["waiting_for"] for call in job["ranks"][2]["calls"]] == [[late_rank]]


@pytest.mark.parametrize("method", RENDEZVOUS_METHODS)
def test_a_second_program_joins_although_a_peer_is_still_in_its_first(run_torch_job, method):
    def run_rank(context, port):
        init = make_init_function(context, method, port)

        def run_program():
            with init(MAX_DETECTION_SECONDS) as world:
                assert_group_works(world)
            time.sleep(0.3 if context.rank == 0 else 0)

        return [run_in_child(run_program) for _ in range(2)]

    assert run_torch_job(2, run_rank, find_free_port()) == [[0, 0]] * 2


@pytest.mark.parametrize("first_rank", [0, 1])
def test_a_run_that_was_killed_during_bootstrap_does_not_fail_the_next_in_the_same_store(run_torch_job, first_rank):
    def run_rank(context):
        init = make_init_function(context, "store", port=None)

        def die_during_init():
            set_attribute(BootstrapAttempt, "check_ranks", lambda *_: context.kill_process())
            init(LONG_TIMEOUT_SECONDS)

        if context.rank == 1:
            assert run_in_child(die_during_init) == -signal.SIGKILL
        context.synchronize_ranks()
        time.sleep(0.05 if context.rank == first_rank else 0.35)  # process start times have a resolution of 10 ms
        return run_in_child(lambda: assert_group_works(init(MAX_DETECTION_SECONDS)))

    assert run_torch_job(2, run_rank) == [0, 0]


@pytest.mark.parametrize("method", RENDEZVOUS_METHODS)
def test_a_signal_handlers_exception_propagates_unchanged_from_a_waiting_init(run_torch_job, method):
    def run_rank(context, port):
        if context.rank == 0:
            return context.wait_for_exit()
        init = make_init_function(context, method, port)
        context.call_when_blocked(raise_timeout)
        return repr(catch_exception(init, LONG_TIMEOUT_SECONDS))

    assert run_torch_job(2, run_rank, find_free_port())[1] == repr(TimeoutError("the program's own limit"))


@pytest.mark.parametrize("step", ["name_lookup", "server_start", "library_search"])
def test_a_signal_handlers_exception_propagates_from_a_step_that_ignores_system_errors(monkeypatch, step):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with monkeypatch.context() as patch, pytest.raises(TimeoutError, match="own limit"):
        if step == "name_lookup":
            patch.setattr(socket, "gethostbyname", raise_timeout)
            routing.find_routed_address({0: {"host": "localhost", "addresses": ["127.0.0.1"]}})
        elif step == "server_start":
            patch.setattr(loopback, "serve_store", raise_timeout)
            with loopback.restrict_server("127.0.0.1", find_free_port(), world_size=2):
                pass
        else:
            mpi_libraries._has_mpi_init_symbol(SimpleNamespace(open=raise_timeout))


def test_a_stopped_creator_of_the_job_file_is_named_without_a_store(run_job):
    def run_rank(context):
        init = make_init_function(context, "socket", port=None)
        if context.rank == 1:
            set_attribute(rendezvous._Rendezvous, "_send_file", lambda *_: context.stop_process())
            init(LONG_TIMEOUT_SECONDS)
        context.wait_for_exit(1)
        return catch_exception(init, 0.2)

    results = run_job(3, run_rank)
    assert_faulty_ranks([results[0], results[2]], shoal.RankStalled, 1)


def test_a_creator_of_the_job_file_that_times_out_is_not_reported_as_dead_by_the_late_rank(run_job):
    def run_rank(context):
        join_host, exit_attempt = connect.join_host, BootstrapAttempt.__exit__

        def join_host_in_rank_order(attempt, *arguments):
            if context.rank == 0:
                set_attribute(attempt, "timeout", 0)
                set_attribute(rendezvous._Rendezvous, "_find_creator_ranks", lambda _: [])  # times out only as creator
            else:
                context.synchronize_ranks()
            return join_host(attempt, *arguments)

        def exit_after_peer(*arguments):
            context.synchronize_ranks()
            context.wait_for_exit()
            exit_attempt(*arguments)

        set_attribute(connect, "join_host", join_host_in_rank_order)
        if context.rank == 0:
            set_attribute(BootstrapAttempt, "__exit__", exit_after_peer)
        return catch_exception(context.init)

    assert_faulty_ranks(run_job(2, run_rank), shoal.RankStalled, 1)


def test_a_store_whose_server_dies_raises_long_before_the_timeout(run_torch_job):
    def run_rank(context, port):
        from torch.distributed import TCPStore

        timeout = timedelta(seconds=LONG_TIMEOUT_SECONDS)
        store = TCPStore("127.0.0.1", port, world_size=2, is_master=context.rank == 0, timeout=timeout)
        context.synchronize_ranks()
        if context.rank == 0:
            context.kill_process()
        return catch_exception(shoal.init, LONG_TIMEOUT_SECONDS, store=store)

    error = run_torch_job(2, run_rank, find_free_port())[1]
    assert isinstance(error, shoal.Error) and "the store was lost" in str(error)


@pytest.mark.parametrize("variables", [{}, {"LOCAL_WORLD_SIZE": "2"}], ids=["master", "socket"])
def test_a_second_process_with_a_ranks_variables_is_rejected_and_the_job_continues(run_torch_job, variables):
    def run_rank(context, port):
        def join_as_duplicate():
            message = str(catch_exception(shoal.init, LONG_TIMEOUT_SECONDS))
            assert f"already rank {context.rank}" in message
            assert f"MASTER_PORT={port}" in message and "worker" in message

        set_manual_launch_variables(port, **variables)
        world = context.init()
        exit_code = run_in_child(join_as_duplicate)
        assert_group_works(world)
        return exit_code

    assert run_torch_job(2, run_rank, find_free_port()) == [0, 0]


def test_a_port_that_another_program_holds_is_named(run_torch_job):
    def run_rank(_):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            set_manual_launch_variables(port := listener.getsockname()[1])
            return port, catch_exception(shoal.init, LONG_TIMEOUT_SECONDS, rank=0, size=2)

    port, error = run_torch_job(1, run_rank)[0]
    assert_faulty_ranks([error], shoal.Error, 0)
    assert f"MASTER_PORT={port} is in use" in str(error)


def test_ranks_that_are_threads_of_one_process_join_through_a_store(run_torch_job):
    def run_rank(_):
        from torch.distributed import HashStore

        def run_thread_rank(rank):
            with shoal.init(LONG_TIMEOUT_SECONDS, store=store, rank=rank, size=2) as world:
                return world.all_gather_object(rank)

        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = HashStore()
        with ThreadPoolExecutor(2) as executor:
            return list(executor.map(run_thread_rank, range(2)))

    assert run_torch_job(1, run_rank) == [[[0, 1], [0, 1]]]


def test_a_thread_that_outlives_a_multiprocessing_target_can_still_make_calls(run_job):
    def run_rank(context):
        def save_result(world):
            threading.main_thread().join()
            time.sleep(0.1 * context.rank)
            future = world.submit(world.all_gather_object, context.rank)
            future.add_done_callback(lambda _: is_done.set())
            if is_done.wait(MAX_DETECTION_SECONDS):
                Path(context.directory, str(context.rank)).write_text(str(future.result()))

        is_done = threading.Event()
        run_in_child(lambda: threading.Thread(target=save_result, args=[context.init()]).start())
        return Path(context.directory, str(context.rank)).read_text()

    assert run_job(2, run_rank) == ["[0, 1]"] * 2


@pytest.mark.parametrize("method", ["log", "master"])
def test_no_file_or_socket_of_shoal_gets_the_descriptor_of_a_closed_stdout(run_torch_job, method):
    def run_rank(context, port):
        init = make_init_function(context, method, port)
        os.closerange(0, 3)
        assert_group_works(init(LONG_TIMEOUT_SECONDS))
        return [os.path.realpath(f"/proc/self/fd/{descriptor}") for descriptor in range(3)]

    assert run_torch_job(2, run_rank, find_free_port()) == [[os.devnull] * 3] * 2


def test_mpi_is_not_started_for_a_job_on_one_host(run_job):
    def run_rank(context):
        for name in ("SHOAL_STORE", "SHOAL_JOB", "RANK", "WORLD_SIZE"):
            del os.environ[name]
        variables = {"RANK": context.rank, "SIZE": 2, "LOCAL_SIZE": 2}
        os.environ.update({f"OMPI_COMM_WORLD_{name}": str(value) for name, value in variables.items()})
        os.environ["PMIX_NAMESPACE"] = context.directory
        set_attribute(real_mpi4py, "is_installed", lambda: True)
        set_attribute(mpi, "get_world", lambda *_: sys.exit("MPI was started"))
        assert_group_works(context.init())

    assert run_job(2, run_rank) == [None, None]


def test_the_environment_sets_the_timeout_if_the_argument_is_none(monkeypatch):
    monkeypatch.delenv("SHOAL_TIMEOUT", raising=False)
    assert timeouts.resolve_timeout(None) == 1800
    monkeypatch.setenv("SHOAL_TIMEOUT", "2.5")
    for timeout, expected in (None, 2.5), (7, 7):
        with shoal.init(timeout, rank=0, size=1) as world:
            assert world.timeout == expected
    for invalid_text in ("soon", "0", "nan"):
        monkeypatch.setenv("SHOAL_TIMEOUT", invalid_text)
        with pytest.raises(
            ValueError, match=f"SHOAL_TIMEOUT must be a number of seconds above 0, not '{invalid_text}'"
        ):
            timeouts.resolve_timeout(None)


@pytest.mark.parametrize("waiting_rank", [0, 1])
def test_a_signal_handlers_exception_propagates_unchanged_from_the_creation_of_a_group(run_torch_job, waiting_rank):
    def run_rank(context):
        dist = context.init_torch()
        if context.rank != waiting_rank:
            return context.wait_for_exit()
        context.call_when_blocked(raise_timeout)
        return repr(catch_exception(dist.new_group))

    assert run_torch_job(2, run_rank)[waiting_rank] == repr(TimeoutError("the program's own limit"))


def test_the_mpi_world_keeps_the_size_that_it_had_at_import():
    program = f"""
import os
from shoal import MPI
os.environ.update(RANK="0", WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", SHOAL_TIMEOUT="1")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{find_free_port()}")
print(MPI.COMM_WORLD.allgather(MPI.COMM_WORLD.size))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[1]\n"
