"""Waiting for the ranks in torch's `env://` and `tcp://` rendezvous."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shoal
from shoal.core.polling import poll_until
from shoal.runtime.bootstrap.attempt import BootstrapAttempt
from shoal.runtime.bootstrap.master_store import is_listening
from shoal.torch.integration import patches
from tests.runtime.bootstrap.test_join import (
    find_free_port,
    gather_pids,
    run_in_child,
    set_manual_launch_variables,
    wait_for_rank_states,
)
from tests.support.assertions import (
    LONG_TIMEOUT_SECONDS,
    MAX_DETECTION_SECONDS,
    assert_faulty_ranks,
    catch_exception,
    set_attribute,
)


@pytest.fixture
def run_launched_job(run_torch_job):
    """Like `run_torch_job`, with the variables and patches of `shoal run`."""

    def run_rank(context, task, port):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(LOCAL_WORLD_SIZE=str(context.size), SHOAL_LAUNCHED_AS=f"{context.rank}/{context.size}")
        patches.serve_store_on_loopback()
        return task(context)

    return lambda size, task: run_torch_job(size, run_rank, task, find_free_port())


def run_all_reduce(backend="shoal", timeout_seconds=MAX_DETECTION_SECONDS, **arguments):
    """Create the default group, all-reduce ones in it and destroy it. Return the sum, which is the group's size."""
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout_seconds), **arguments)
    dist.all_reduce(tensor := torch.ones(1))
    dist.destroy_process_group()
    return int(tensor)


def time_out_without_rank(absent_rank, **arguments):
    """Call `run_all_reduce`, whose timeout expires once only `absent_rank` is awaited, however slow the others are."""
    check_timeout = BootstrapAttempt._check_timeout

    def check_after_delay(attempt, awaited_ranks, elapsed_seconds):
        delay_seconds = MAX_DETECTION_SECONDS if list(awaited_ranks) == [absent_rank] else 0
        check_timeout(attempt, awaited_ranks, elapsed_seconds + delay_seconds)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BootstrapAttempt, "_check_timeout", check_after_delay)
        run_all_reduce(timeout_seconds=MAX_DETECTION_SECONDS, **arguments)


@pytest.mark.parametrize("absent_rank", [0, 1])
def test_an_absent_rank_is_named_at_each_initialization_and_a_later_one_succeeds(run_launched_job, absent_rank):
    def run_rank(context):
        errors = []
        for _ in range(2):
            context.synchronize_ranks()
            if context.rank != absent_rank:
                errors.append(catch_exception(time_out_without_rank, absent_rank))
            context.synchronize_ranks()
            assert run_all_reduce(["shoal", "cpu:shoal", "SHOAL"][context.rank]) == 3
        return errors

    errors = [error for rank_errors in run_launched_job(3, run_rank) for error in rank_errors]
    assert len(errors) == 4
    assert_faulty_ranks(errors, shoal.RankStalled, absent_rank)


@pytest.mark.parametrize("absent_rank", [0, 1])
@pytest.mark.parametrize("scheme", ["tcp", "env"])
def test_an_absent_rank_is_named_without_shoal_run_and_a_later_initialization_succeeds(
    run_torch_job, scheme, absent_rank
):
    def run_rank(context, port):
        set_manual_launch_variables(port)
        init_method = f"tcp://127.0.0.1:{port}" if scheme == "tcp" else "env://"
        arguments = {"init_method": init_method, "rank": context.rank, "world_size": context.size}
        error = (
            None if context.rank == absent_rank else catch_exception(time_out_without_rank, absent_rank, **arguments)
        )
        context.synchronize_ranks()
        assert run_all_reduce(**arguments) == 3
        return error

    errors = run_torch_job(3, run_rank, find_free_port())
    assert_faulty_ranks(errors[:absent_rank] + errors[absent_rank + 1 :], shoal.RankStalled, absent_rank)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_status_shows_the_late_rank(run_launched_job, late_rank):
    def run_rank(context):
        pids = gather_pids(context)
        if context.rank == late_rank:
            states = ["absent" if rank == late_rank else "joining" for rank in range(context.size)]
            job = wait_for_rank_states(pids[2], states)
            assert job["holding_up"] == [late_rank]
        return run_all_reduce(timeout_seconds=LONG_TIMEOUT_SECONDS)

    assert run_launched_job(3, run_rank) == [3] * 3


@pytest.mark.parametrize("skipping_rank", [0, 1])
@pytest.mark.parametrize("reason", ["init_method", "no_log"])
def test_a_rank_that_skips_the_wait_still_joins_the_others(run_launched_job, reason, skipping_rank):
    def run_rank(context):
        if context.rank == skipping_rank and reason == "init_method":
            address = f"tcp://127.0.0.1:{os.environ['MASTER_PORT']}"
            return run_all_reduce(init_method=address, rank=context.rank, world_size=context.size)
        if context.rank == skipping_rank:
            del os.environ["SHOAL_STORE"]
        return run_all_reduce()

    assert run_launched_job(3, run_rank) == [3] * 3


def test_groups_of_a_subset_of_children_of_renumbered_ranks_and_of_gloo_initialize_in_sequence(run_launched_job):
    def run_rank(context):
        def check_group(expected_size, *arguments, **keywords):
            assert run_all_reduce(*arguments, **keywords) == expected_size

        if context.rank < 2:
            check_group(2, rank=context.rank, world_size=2)
        context.synchronize_ranks()
        assert run_in_child(lambda: check_group(3)) == 0
        for backend, rank in ("shoal", 2 - context.rank), ("gloo", context.rank), ("shoal", context.rank):
            context.synchronize_ranks()
            os.environ["RANK"] = str(rank)
            check_group(3, backend)

    assert run_launched_job(3, run_rank) == [None] * 3


def test_a_rank_can_use_the_store_on_master_port_before_it_arrives(run_launched_job):
    def run_rank(context):
        if context.rank == 1:
            port, timeout = int(os.environ["MASTER_PORT"]), timedelta(seconds=MAX_DETECTION_SECONDS)
            dist.TCPStore("127.0.0.1", port, timeout=timeout).set("key", "value")
            time.sleep(0.1)
        return run_all_reduce()

    assert run_launched_job(3, run_rank) == [3] * 3


def test_a_rank_of_shoal_run_that_exits_without_arriving_is_named(tmp_path):
    (program := tmp_path / "program.py").write_text("""
import datetime, os
if os.environ["RANK"] == "0":
    import torch.distributed as dist
    dist.init_process_group("shoal", timeout=datetime.timedelta(seconds=20))
""")
    command = [sys.executable, "-m", "shoal", "run", "-n", "2", program]
    process = subprocess.run(command, capture_output=True, text=True, timeout=LONG_TIMEOUT_SECONDS)
    assert "RankDied: rank 1" in process.stderr and "before it joined the job" in process.stderr


def make_tcp_arguments(context, port):
    return {"init_method": f"tcp://127.0.0.1:{port}", "rank": context.rank, "world_size": context.size}


def test_a_rank_can_reinitialize_before_rank_0_has_destroyed_the_previous_group(run_torch_job):
    def run_rank(context, port):
        dist.init_process_group("shoal", **make_tcp_arguments(context, port))
        if context.rank == 0:
            time.sleep(0.5)
        dist.destroy_process_group()
        return run_all_reduce(**make_tcp_arguments(context, port))

    assert run_torch_job(3, run_rank, find_free_port()) == [3] * 3


def test_a_client_reconnects_if_the_server_closes_during_the_construction_of_its_store(run_torch_job):
    def run_rank(context, port):
        rendezvous = sys.modules["torch.distributed.rendezvous"]
        create_store = rendezvous._create_c10d_store
        errors = [dist.DistNetworkError("Failed to recv, got 0 bytes")]

        def fail_once(*arguments):
            if errors:
                raise errors.pop()
            return create_store(*arguments)

        set_attribute(rendezvous, "_create_c10d_store", fail_once)
        return run_all_reduce(**make_tcp_arguments(context, port))

    assert run_torch_job(2, run_rank, find_free_port()) == [2] * 2


def test_an_absent_rank_is_named_even_if_rank_0_discards_its_error_and_its_store(run_torch_job):
    def run_rank(context, port):
        if context.rank == 0:
            with suppress(shoal.RankStalled):
                time_out_without_rank(2, **make_tcp_arguments(context, port))
        return catch_exception(run_all_reduce, **make_tcp_arguments(context, port)) if context.rank == 1 else None

    assert_faulty_ranks([run_torch_job(3, run_rank, find_free_port())[1]], shoal.RankStalled, 2)


def test_an_absent_rank_is_named_under_torchrun_on_a_port_that_its_agent_does_not_serve(run_torch_job):
    def run_rank(context, port):
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(port + 1))
        if context.rank == 0:
            return catch_exception(run_all_reduce, timeout_seconds=0.3, **make_tcp_arguments(context, port))
        return None

    assert_faulty_ranks(run_torch_job(2, run_rank, find_free_port())[:1], shoal.RankStalled, 1)


@pytest.mark.parametrize("frontend", ["torch", "numpy"])
def test_a_stopped_server_times_out_for_a_connected_rank_and_for_a_later_one(run_torch_job, frontend):
    def run_rank(context, port):
        set_manual_launch_variables(port)
        if context.rank == 0:
            server = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        server_pid = gather_pids(context)[0]
        error = None
        if context.rank == 0:
            poll_until(server.num_keys)  # until rank 1 has connected
            os.kill(server_pid, signal.SIGSTOP)
        else:
            if context.rank == 2:
                poll_until(lambda: "(stopped)" in Path(f"/proc/{server_pid}/status").read_text())
            set_attribute(BootstrapAttempt, "_check_timeout", lambda *_: None)  # rank 0 may be slow to stop itself
            initialize = run_all_reduce if frontend == "torch" else lambda timeout_seconds: shoal.init(timeout_seconds)
            error = catch_exception(initialize, timeout_seconds=1)
            Path(context.directory, f"done{context.rank}").touch()
        if context.rank == 1:
            poll_until(Path(context.directory, "done2").exists)
            os.kill(server_pid, signal.SIGCONT)
        context.synchronize_ranks()
        return error

    for error in run_torch_job(3, run_rank, find_free_port())[1:]:
        assert isinstance(error, shoal.RankStalled) and "the store did not answer" in str(error)


def test_a_rank_beyond_the_world_size_is_rejected(run_torch_job):
    def run_rank(_):
        return catch_exception(run_all_reduce, store=dist.HashStore(), rank=2, world_size=2)

    assert str(run_torch_job(1, run_rank)[0]) == "rank 2 is out of range for a job of size 2"


def test_a_probe_that_connects_to_itself_finds_no_server_and_leaves_the_port_free(monkeypatch):
    class SelfConnectingSocket(socket.socket):
        def connect_ex(self, address):
            self.bind(address)  # the kernel selects this source port once in about 14,000 probes
            return super().connect_ex(address)

    port = find_free_port()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", SelfConnectingSocket)
        assert not is_listening("127.0.0.1", port)
    with socket.create_server(("127.0.0.1", port)):
        assert is_listening("127.0.0.1", port)
