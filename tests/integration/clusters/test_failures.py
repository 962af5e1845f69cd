"""Killed ranks, stalls, mismatches and interruptions in jobs that span hosts."""

import gc
import itertools
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from torch.distributed import FileStore

import shoal
from shoal.backends.hosts import backend, network
from shoal.core.failure import Failure, FailureKind, make_interruption_failure
from shoal.core.polling import poll_until
from shoal.runtime import job
from shoal.runtime.bootstrap.attempt import BootstrapAttempt
from shoal.runtime.bootstrap.network import gloo, transports
from shoal.runtime.stores import PrefixStore
from shoal.transport.system import processes
from tests.support.assertions import LONG_TIMEOUT_SECONDS, MAX_DETECTION_SECONDS, set_attribute
from tests.support.cluster_pool import EXITED

HOST_INDICES = (0, 0, 1, 1)
"""The host index of each rank."""


def catch_failure(function, *arguments, **keywords):
    """Return the class name, the faulty ranks and the message of the `shoal.Error` that `function` raises."""
    with pytest.raises(shoal.Error) as raised:
        function(*arguments, **keywords)
    return type(raised.value).__name__, raised.value.ranks, str(raised.value)


def catch_all_reduce_failure(world, length=4):
    return catch_failure(world.all_reduce, np.ones(length))


def assert_failures(results, error_name, faulty_ranks, *phrases):
    for actual_name, actual_ranks, message, *_ in results:
        assert (actual_name, actual_ranks) == (error_name, faulty_ranks), message
        assert all(phrase in message for phrase in phrases), message


def list_other_ranks(excluded_rank):
    return [rank for rank in range(len(HOST_INDICES)) if rank != excluded_rank]


@pytest.mark.parametrize("faulty_rank", [0, 3])
@pytest.mark.parametrize("length", [5, 1_000_000])
def test_every_rank_names_the_rank_that_made_a_mismatched_call(start_job_on_each_link, faulty_rank, length):
    results = start_job_on_each_link(HOST_INDICES).run(
        lambda world: catch_all_reduce_failure(world, length if world.rank == faulty_rank else 4)
    )
    assert_failures(results, "CallMismatch", (faulty_rank,), f"float64[{length}]", "float64[4]", "call 1 ")


def test_counts_that_disagree_across_hosts_are_a_mismatch(start_cluster_job):
    def run_rank(world):
        counts = [2, 1, 1, 1] if world.rank == 3 else [1] * 4
        return catch_failure(world.all_to_all, np.ones(sum(counts)), counts=counts, out_counts=[1] * 4)

    assert_failures(start_cluster_job(HOST_INDICES).run(run_rank), "CallMismatch", (3,), "sends 2 elements to rank 0")


def test_a_call_that_every_rank_rejects_leaves_the_group_usable(start_job_on_each_link):
    def run_rank(world):
        with pytest.raises(ValueError, match="unknown op"):
            world.all_reduce(np.ones(1), "mean")
        return world.all_reduce(np.ones(1))[0]

    assert start_job_on_each_link(HOST_INDICES).run(run_rank) == [4] * 4


def test_a_call_that_one_rank_rejects_is_a_mismatch_although_it_makes_no_further_call(start_cluster_job):
    def run_rank(world):
        if world.rank != 3:
            return catch_all_reduce_failure(world)
        with pytest.raises(ValueError, match="unknown op"):
            world.all_reduce(np.ones(4), "mean")
        return None

    assert_failures(start_cluster_job(HOST_INDICES).run(run_rank)[:3], "CallMismatch", (3,), "refused", "unknown op")


def test_a_message_of_the_wrong_size_fails_the_group_on_every_host(start_job_on_each_link):
    def run_rank(world):
        if world.rank == 3:
            world.send(np.ones(3), 0)
        return catch_failure(world.recv, np.ones(4), 3) if world.rank == 0 else catch_all_reduce_failure(world)

    assert_failures(start_job_on_each_link(HOST_INDICES).run(run_rank), "CallMismatch", (3,), "float64[3]")


@pytest.mark.parametrize("killed_rank", [0, 3])
@pytest.mark.parametrize("length", [4, 1_000_000])
def test_every_survivor_names_a_rank_that_is_killed_during_a_call(start_killable_job, killed_rank, length):
    def run_calls(world):
        for iteration in itertools.count():
            if world.rank == killed_rank and iteration == 3:
                threading.Timer(0.005, os.kill, (os.getpid(), signal.SIGKILL)).start()
            assert world.all_reduce(np.ones(length)).min() == 4

    results = start_killable_job(HOST_INDICES).run(lambda world: catch_failure(run_calls, world))
    assert results.pop(killed_rank) == EXITED
    assert_failures(results, "RankDied", (killed_rank,), "died", f"on host{killed_rank // 2}")


@pytest.mark.parametrize("calling_rank", [0, 1])
def test_a_death_is_detected_while_the_other_survivors_are_busy(start_killable_job, calling_rank):
    pool = start_killable_job(HOST_INDICES)
    pool.processes[3].kill()
    assert_failures(pool.run(catch_all_reduce_failure, ranks=[calling_rank]), "RankDied", (3,))


def test_neither_a_forked_child_nor_a_subprocess_hides_its_parents_death(start_killable_job):
    def start_children(_):
        if not (child_pid := os.fork()):
            time.sleep(100)
            os._exit(0)
        return [child_pid, os.posix_spawnp("sleep", ["sleep", "100"], os.environ)]

    pool = start_killable_job((0, 1))
    (child_pids,) = pool.run(start_children, ranks=[1])
    try:
        pool.processes[1].kill()
        assert_failures(pool.run(catch_all_reduce_failure, ranks=[0]), "RankDied", (1,))
    finally:
        for child_pid in child_pids:
            os.kill(child_pid, signal.SIGKILL)


def test_a_forked_child_may_exit_normally(start_killable_job):
    def run_rank(world):
        if not (child_pid := os.fork()):
            raise SystemExit
        return os.waitpid(child_pid, 0)[1], world.all_reduce(np.ones(1))[0]

    assert start_killable_job((0, 1)).run(run_rank) == [(0, 2)] * 2


def test_a_death_during_a_message_is_detected_and_the_group_closes(start_killable_job, cluster):
    def overflow_socket_buffer(world):
        world.sends = [world.isend(np.ones(30_000), 0, tag) for tag in range(1, 16)]

    pool = start_killable_job((0, 1), timeout=20)
    pool.run(lambda world: world.send(np.ones(1), 0) if world.rank else world.recv(np.ones(1)))
    with cluster.disconnect_host(cluster.hosts[1]):
        pool.run(overflow_socket_buffer, ranks=[1])
        pool.processes[1].kill()
        pool.processes[1].wait()
    assert_failures(pool.run(lambda world: catch_failure(world.recv, np.ones(1), 1), ranks=[0]), "RankDied", (1,))
    pool.run(lambda world: world.close(), ranks=[0])


def test_a_receive_from_any_source_detects_a_remote_death(start_killable_job):
    pool = start_killable_job(HOST_INDICES)
    pool.processes[3].kill()
    assert_failures(pool.run(lambda world: catch_failure(world.recv, np.ones(1)), ranks=[0]), "RankDied", (3,))


def test_a_rank_that_closes_early_is_named(start_job_on_each_link):
    results = start_job_on_each_link(HOST_INDICES).run(
        lambda world: world.close() if world.rank == 3 else catch_all_reduce_failure(world)
    )
    assert_failures(results[:3], "RankDied", (3,), "closed the group")


def test_a_rank_that_exited_after_its_last_call_does_not_fail_a_slow_peer(start_killable_job):
    def run_rank(world):
        transport, delayed_peers = world._comm.owner.network.transport, []
        original_send = transport.send

        def send_with_delay(peer, *arguments):
            if peer == 1:  # rank 0 receives its message and exits during this delay
                time.sleep(1)
                delayed_peers.append(peer)
            return original_send(peer, *arguments)

        if world.rank == 2:
            set_attribute(transport, "send", send_with_delay)
        world.barrier()
        if world.rank == 0:
            raise SystemExit
        return delayed_peers

    assert start_killable_job((0, 1, 2)).run(run_rank) == [EXITED, [], [1]]


def test_a_group_without_the_killed_rank_stays_usable(start_killable_job):
    pool = start_killable_job(HOST_INDICES)
    pool.run(lambda world: setattr(world, "survivors", world.split(None if world.rank == 0 else 0)))
    pool.processes[0].kill()
    survivors = list_other_ranks(0)
    assert_failures(pool.run(catch_all_reduce_failure, ranks=survivors), "RankDied", (0,))
    assert pool.run(lambda world: world.survivors.all_reduce(np.ones(10**6)).min(), ranks=survivors) == [3] * 3


@pytest.mark.parametrize("late_rank", [2, 3])
def test_a_stall_names_the_late_rank_and_shows_its_stack(start_job_on_each_link, late_rank):
    def wait_for_failure(world):
        poll_until(world._comm.get_failure)

    def run_rank(world):
        world.barrier()
        return wait_for_failure(world) if world.rank == late_rank else catch_all_reduce_failure(world)

    results = start_job_on_each_link(HOST_INDICES, timeout=2).run(run_rank)
    del results[late_rank]
    assert_failures(results, "RankStalled", (late_rank,), "in wait_for_failure", "on host1")


def test_a_deadlock_across_hosts_is_raised_before_the_timeout(start_job_on_each_link):
    def run_rank(world):
        return catch_failure(world.recv, np.ones(1), 0) if world.rank == 3 else catch_failure(world.barrier)

    for error_name, ranks, message in start_job_on_each_link(HOST_INDICES).run(run_rank):
        assert error_name == "Deadlock" and {0, 3} <= set(ranks), message
        assert "timeout" not in message


@pytest.mark.parametrize("length", [4, 1_000_000])
def test_a_network_partition_raises_at_the_timeout_and_names_the_host(start_killable_job, cluster, length):
    def run_rank(world):
        set_attribute(network, "STACK_TIMEOUT_SECONDS", 0.3)
        start_time = time.monotonic()
        result = catch_all_reduce_failure(world, length)
        world.close()
        return (*result, time.monotonic() - start_time)

    pool = start_killable_job(HOST_INDICES, timeout=2)
    with cluster.disconnect_host(cluster.hosts[1]):
        results = pool.run(run_rank)
    assert_failures(results[:2], "RankStalled", (2, 3), "on host1 cannot be reached")
    assert_failures(results[2:], "RankStalled", (0, 1), "on host0 cannot be reached")
    assert max(elapsed_seconds for *_, elapsed_seconds in results) >= 2


def test_a_network_partition_that_ends_before_the_timeout_is_not_a_failure(start_killable_job, cluster):
    pool = start_killable_job(HOST_INDICES)
    with cluster.disconnect_host(cluster.hosts[1]):
        pool.run(lambda world: setattr(world, "future", world.submit(world.all_reduce, np.ones(10**6))))
        time.sleep(0.3)  # the duration of the partition
        assert not any(pool.run(lambda world: world.future.done()))
    assert pool.run(lambda world: world.future.result().min()) == [4] * 4


def call_during_transfer(world, action):
    """Have `action` run once this rank has sent or received a few chunks of its next large call."""
    transport, executor = world._comm.owner.network.transport, world._comm.backend.executor
    test_transfer, chunk_indices = transport.test, itertools.count()

    def test_transfer_with_hook(transfer):
        if not any(transfer is pending for _, _, pending in executor.transfers):
            return test_transfer(transfer)
        if world._comm.get_failure() or not test_transfer(transfer):
            return False
        if next(chunk_indices) == 8:
            action()
        return True

    set_attribute(transport, "test", test_transfer_with_hook)


@pytest.mark.parametrize("call", ["broadcast", "all_reduce"])
@pytest.mark.parametrize("failing_rank", [0, 1])
def test_a_call_that_fails_during_a_transfer_releases_its_buffer_and_no_other_group_fails(
    start_killable_job, call, failing_rank
):
    def run_call(world, array):
        getattr(world, call)(array)
        assert world.rank != failing_rank
        world.barrier()  # the call may complete before this rank learns of the failure

    def run_rank(world):
        other_group, array = world.split(0), np.ones(3_000_000)
        if world.rank == failing_rank:
            call_during_transfer(
                world,
                lambda: world._comm.local_backend.header.fail_group(make_interruption_failure(failing_rank, "world")),
            )
        result = catch_failure(run_call, world, array)
        array[:] = 7
        assert other_group.all_reduce(np.ones(10**6)).min() == 2
        assert (array == 7).all()
        return result

    assert_failures(start_killable_job((0, 1)).run(run_rank), "Error", (failing_rank,), "interrupted")


def test_a_death_that_ucx_has_not_detected_closes_only_the_dead_ranks_endpoint(start_cluster_pool):
    """As on InfiniBand, another rank reports the death first. Rank 1 is stopped instead, so TCP reports nothing."""

    def prepare_groups(world):
        set_attribute(network, "STACK_TIMEOUT_SECONDS", 0.3)
        world.pair, world.survivors = world.split(world.rank == 2), world.split(world.rank == 1)
        world.pair.barrier()
        if world.rank == 1:
            call_during_transfer(world.pair, lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def report_death(world):
        poll_until(lambda: psutil.Process(stopped_pid).status() == psutil.STATUS_STOPPED)
        poll_until(lambda: world._comm.owner.network.is_unresponsive(1))  # the broadcast is blocked on rank 1
        world.pair._comm.local_backend.header.fail_group(
            Failure(FailureKind.RANK_DIED, [1], "rank 1 died", "", is_killed=True)
        )

    def run_broadcast(world):
        if world.rank == 0:
            threading.Thread(target=report_death, args=[world]).start()
            assert_failures([catch_failure(world.pair.broadcast, np.ones(3_000_000))], "RankDied", (1,))
            assert set(world._comm.owner.network.transport.disconnected_ranks) == {1}
            os.kill(stopped_pid, signal.SIGKILL)
        elif world.rank == 1:
            world.pair.broadcast(np.ones(3_000_000))
        return world.survivors.all_reduce(np.ones(1)).item()

    pool = start_cluster_pool(3)
    pool.run_with_context(lambda _: os.environ.update(UCX_RNDV_THRESH="160K"))  # as with RDMA: no send can be cancelled
    pool.join((0, 1, 2), "ucx")
    stopped_pid = pool.processes[1].pid
    pool.run(prepare_groups)
    assert pool.run(run_broadcast) == [2, EXITED, 2]


@pytest.mark.parametrize("stopped_rank", [0, 1])
def test_a_rank_that_is_stopped_during_a_transfer_never_accesses_a_released_buffer(start_killable_job, stopped_rank):
    def prepare_buffer(world):
        set_attribute(network, "STACK_TIMEOUT_SECONDS", 0.3)
        set_attribute(backend, "CANCEL_TIMEOUT_SECONDS", 0.3)
        world.buffer = np.full(3_000_000, world.rank + 1.0)
        world.barrier()
        if world.rank == stopped_rank:
            call_during_transfer(world, lambda: os.kill(os.getpid(), signal.SIGSTOP))

    def broadcast_and_wait(world):
        world.broadcast(world.buffer)
        world.barrier()  # a receiver that starts late may have buffered the whole broadcast before it stops

    def run_broadcast(world):
        result = catch_failure(broadcast_and_wait, world)
        if world.rank != stopped_rank:
            world.buffer[:] = 7
            os.kill(stopped_pid, signal.SIGCONT)
        return result

    pool = start_killable_job((0, 1), timeout=1.5)
    stopped_pid = pool.processes[stopped_rank].pid
    pool.run(prepare_buffer)
    assert_failures([pool.run(run_broadcast)[1 - stopped_rank]], "RankStalled", (stopped_rank,))
    overwritten_counts = pool.run(lambda world: np.count_nonzero(world.buffer == 7))
    assert (overwritten_counts[stopped_rank], overwritten_counts[1 - stopped_rank]) == (0, 3_000_000)


def test_an_interrupted_call_fails_the_group_on_every_host(start_cluster_job):
    def interrupt_call(world):
        def interrupt_when_blocked():
            poll_until(lambda: world._comm.owner.monitor.blocked_thread_ids)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGALRM)

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        threading.Thread(target=interrupt_when_blocked).start()
        with pytest.raises(KeyboardInterrupt):
            world.all_reduce(np.ones(4))

    pool = start_cluster_job(HOST_INDICES)
    pool.run(interrupt_call, ranks=[3])
    assert_failures(pool.run(catch_all_reduce_failure), "Error", (3,), "interrupted")


def test_ctrl_c_inside_the_transport_fails_every_group(start_killable_job):
    def run_rank(world):
        other_group, array = world.split(0), np.ones(3_000_000)
        if world.rank == 0:
            return catch_failure(world.all_reduce, array), catch_all_reduce_failure(other_group)
        call_during_transfer(world, lambda: signal.default_int_handler(signal.SIGINT, None))
        with pytest.raises(KeyboardInterrupt):
            world.all_reduce(array)
        return catch_all_reduce_failure(world), catch_all_reduce_failure(other_group)

    peer_results, own_results = start_killable_job((0, 1)).run(run_rank)
    assert_failures(own_results, "Error", (1,), "interrupted by KeyboardInterrupt")
    assert [ranks for _, ranks, _ in peer_results] == [(1,)] * 2


def test_a_rank_that_cannot_create_a_group_is_named_on_the_other_hosts(start_cluster_job):
    def run_rank(world):
        if world.rank == 2:
            set_attribute(job, "MAX_GROUPS", 1)
        return catch_failure(world.split, 0)

    assert_failures(start_cluster_job((0, 0, 1)).run(run_rank), "Error", (2,), "shoal's limit")


def die_after_publishing_address(rank):
    publish_address, find_unresponsive_ranks = gloo._AddressStore.set, gloo._Heartbeats.find_unresponsive_ranks

    def publish_address_and_die(*arguments):
        publish_address(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    def find_ranks_and_expire_timeout(heartbeats):
        """Gloo may wait forever for the dead rank to connect, so only the timeout ends the initialization."""
        if unresponsive_ranks := find_unresponsive_ranks(heartbeats):
            set_attribute(heartbeats._attempt, "timeout", 0)
        return unresponsive_ranks

    set_attribute(gloo._Heartbeats, "find_unresponsive_ranks", find_ranks_and_expire_timeout)
    if rank == 1:
        set_attribute(gloo._AddressStore, "set", publish_address_and_die)


def die_after_connecting_to_rank_0(rank):
    """Rank 0 connects to both peers. Rank 2 fails to connect and closes its sockets, before rank 1 closes its own."""
    create_process_group = gloo._create_process_group

    def create_process_group_and_fail(*arguments):
        group = create_process_group(*arguments)
        time.sleep(0.3 if rank == 2 else 0.8)
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        del group
        raise RuntimeError("Connection refused")

    if rank != 0:
        set_attribute(gloo, "_create_process_group", create_process_group_and_fail)


@pytest.mark.parametrize("inject_fault", [die_after_publishing_address, die_after_connecting_to_rank_0])
def test_only_the_rank_that_dies_while_gloo_connects_is_named(start_cluster_pool, tmp_path, inject_fault):
    def run_rank(context):
        os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK="gloo", GLOO_SOCKET_IFNAME="lo")
        set_attribute(processes, "has_exited", lambda _: False)  # as between machines
        inject_fault(context.rank)
        store = FileStore(str(tmp_path / "store"))
        _, faulty_ranks, _ = catch_failure(shoal.init, LONG_TIMEOUT_SECONDS, store=store, rank=context.rank, size=3)
        return faulty_ranks

    assert start_cluster_pool(3).run_with_context(run_rank) == [(1,), EXITED, (1,)]


def test_a_rank_stores_its_failure_before_it_waits_for_gloo_to_stop_connecting(start_cluster_pool, tmp_path):
    """Rank 0 sends no heartbeat during that wait. Rank 1 fails to connect, and must not report rank 0 as dead."""

    def create_process_group(attempt, *_):
        if attempt.rank == 1:
            raise RuntimeError("Connection refused")
        set_attribute(attempt, "timeout", 0)
        poll_until((tmp_path / "raised").exists)

    def run_rank(context):
        os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK="gloo", GLOO_SOCKET_IFNAME="lo")
        set_attribute(gloo, "_create_process_group", create_process_group)
        wait = gloo.wait  # an unlimited wait below stands for a delay of over HEARTBEAT_TIMEOUT_SECONDS
        set_attribute(gloo, "wait", lambda futures, timeout: wait(futures, timeout if timeout < 1 else None))
        store = FileStore(str(tmp_path / "store"))
        result = catch_failure(shoal.init, LONG_TIMEOUT_SECONDS, store=store, rank=context.rank, size=2)
        (tmp_path / "raised").touch()
        return result

    assert_failures(start_cluster_pool(2).run_with_context(run_rank), "RankStalled", (1,))


@pytest.mark.parametrize("fault", ["death", "timeout"])
@pytest.mark.parametrize(("link", "last_key"), [("ucx", "ucx/reached"), ("gloo", "gloo/connected")])
def test_the_last_rank_to_connect_does_not_name_a_peer_that_has_already_raised(
    start_cluster_pool, tmp_path, link, last_key, fault
):
    """Rank 0 stores its `last_key` only after rank 2 has raised, for the death of rank 1 or for the delay of rank 0."""

    def have_peers_connected(attempt):
        return all(attempt.store.get(f"{last_key}/{rank}") for rank in (1, 2))

    def run_rank(context):
        set_if_absent, check_ranks = PrefixStore.set_if_absent, BootstrapAttempt.check_ranks
        probe_next_host = transports._probe_next_host

        def probe_and_answer_peers(transport, attempt, rank_infos):
            """Keep rank 0 progressing UCX until its peers' probes have ended, since it then blocks."""
            result = probe_next_host(transport, attempt, rank_infos)
            if context.rank == 0:
                poll_until(lambda: have_peers_connected(attempt), make_progress=transport.progress)
            return result

        def set_after_delay(store, key, text):
            if key == f"{last_key}/0":
                (tmp_path / "delayed").touch()
                assert poll_until((tmp_path / "raised").exists, timeout_seconds=LONG_TIMEOUT_SECONDS)
            return set_if_absent(store, key, text)

        def inject_fault_and_check(attempt, awaited_ranks=()):
            if (tmp_path / "delayed").exists() and have_peers_connected(attempt):
                if (fault, context.rank) == ("death", 1):
                    os.kill(os.getpid(), signal.SIGKILL)
                if (fault, context.rank, awaited_ranks) == ("timeout", 2, [0]):
                    set_attribute(attempt, "timeout", 0)
            check_ranks(attempt, awaited_ranks)

        os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK=link, GLOO_SOCKET_IFNAME="lo", UCX_NET_DEVICES="lo")
        set_attribute(transports, "_probe_next_host", probe_and_answer_peers)
        set_attribute(PrefixStore, "set_if_absent", set_after_delay)
        set_attribute(BootstrapAttempt, "check_ranks", inject_fault_and_check)
        store = FileStore(str(tmp_path / "store"))
        result = catch_failure(shoal.init, MAX_DETECTION_SECONDS, store=store, rank=context.rank, size=3)
        if context.rank == 2:
            gc.collect()  # closes Gloo's connections, as the exit of the process would
            (tmp_path / "raised").touch()
        return result

    results = start_cluster_pool(3).run_with_context(run_rank)
    if fault == "death":
        assert results.pop(1) == EXITED
        assert_failures(results, "RankDied", (1,))
    else:
        assert_failures(results, "RankStalled", (0,))


def test_a_rank_that_closes_after_a_death_delivers_the_failure_to_a_peer_that_was_unresponsive(
    start_cluster_pool, tmp_path
):
    """Rank 1 dies once Gloo has connected. Rank 0 posts no receive until rank 2 has started to close."""

    def run_rank(context):
        attach_transport, close_network = job.Job.attach_transport, network.Network.close
        create_transport = gloo.GlooTransport

        def create_transport_after_delay(*arguments):
            if context.rank == 0:
                assert poll_until((tmp_path / "closing").exists, timeout_seconds=LONG_TIMEOUT_SECONDS)
                time.sleep(0.3)  # long enough for rank 2 to close, unless it waits for this rank
            return create_transport(*arguments)

        def inject_fault_and_attach(new_job, *arguments):
            if context.rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            attach_transport(new_job, *arguments)
            if context.rank == 2:
                set_attribute(network, "STACK_TIMEOUT_SECONDS", 0.05)
                new_job.network.request_reports([0], with_stack=False)  # as a search for a deadlock does

        def announce_and_close(*arguments, **keywords):
            (tmp_path / "closing").touch()
            close_network(*arguments, **keywords)

        os.environ.update(SHOAL_SHARED_MEMORY="0", SHOAL_LINK="gloo", GLOO_SOCKET_IFNAME="lo")
        set_attribute(gloo, "GlooTransport", create_transport_after_delay)
        set_attribute(network, "DISCONNECT_TIMEOUT_SECONDS", MAX_DETECTION_SECONDS)
        set_attribute(job.Job, "attach_transport", inject_fault_and_attach)
        set_attribute(network.Network, "close", announce_and_close)
        store = FileStore(str(tmp_path / "store"))
        return catch_failure(shoal.init, MAX_DETECTION_SECONDS, store=store, rank=context.rank, size=3)

    results = start_cluster_pool(3).run_with_context(run_rank)
    assert results.pop(1) == EXITED
    assert_failures(results, "RankDied", (1,))


def test_a_peer_that_closes_after_its_call_is_not_reported_while_another_thread_locks_the_queue(start_cluster_job):
    def start_call(context):
        context.world._comm.process.stop()  # so that no real thread locks the queue
        context.future = context.world.submit(context.world.barrier)
        set_attribute(context.world._comm, "owner_thread", 1)

    def finish_call(context):
        comm = context.world._comm
        assert poll_until(lambda: comm.members.has_exited(0), timeout_seconds=LONG_TIMEOUT_SECONDS)
        comm.process._wait_tracker._check_requests()
        set_attribute(comm, "owner_thread", 0)
        context.future.result()
        return comm.get_failure()

    pool = start_cluster_job((0, 1))
    pool.run_with_context(start_call, ranks=[1])
    pool.run(lambda world: (world.barrier(), world.close()), ranks=[0])
    assert pool.run_with_context(finish_call, ranks=[1]) == [None]
