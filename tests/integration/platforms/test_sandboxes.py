"""Sandboxes and cloned virtual machines. Each test simulates one difference from standard Linux."""

import errno
import os
import socket

import numpy as np
import pytest

import shoal
from shoal.runtime.bootstrap import discovery, rendezvous
from shoal.transport.shm import job_file
from shoal.transport.system import processes


def test_shared_memory_does_not_need_unix_socket_autobind(monkeypatch):
    def reject_autobind(self, address, bind=socket.socket.bind):
        if not address:
            raise OSError(errno.EINVAL, "Invalid argument")
        bind(self, address)

    monkeypatch.setattr(socket.socket, "bind", reject_autobind)
    assert rendezvous.probe_shared_memory() is None


def test_without_hole_punching_a_closed_groups_segment_is_cleared_and_reused(run_on_group):
    def run_rank(group):
        def cause_mismatch(length):
            with pytest.raises(shoal.CallMismatch) as raised, group.split(0) as subgroup:
                subgroup.all_reduce(np.ones(length + group.rank))
            group.barrier()
            return str(raised.value)

        header = group._comm.owner.header
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job_file._libc, "fallocate", lambda *_: -1)
            cause_mismatch(1000)
            end_offset = header.get_counter("allocated_bytes").value
            for length in range(2000, 2040, 2):  # a segment that was not cleared would report the previous lengths
                assert str(length) in cause_mismatch(length)
            assert header.get_counter("allocated_bytes").value == end_offset

    run_on_group(2, run_rank)


def test_the_ip_addresses_include_the_loopback_address():
    assert "127.0.0.1" in processes.list_ip_addresses()


@pytest.fixture
def simulate_clone(monkeypatch):
    """Return a function that simulates a clone of this machine, which differs only in its IP address."""
    return lambda index: monkeypatch.setattr(processes, "list_ip_addresses", lambda: ["127.0.0.1", f"127.0.1.{index}"])


def test_cloned_virtual_machines_are_separate_hosts_although_their_pids_are_equal(simulate_clone, monkeypatch):
    rank_infos = {}
    for rank in range(4):
        simulate_clone(rank // 2)
        monkeypatch.setattr(os, "getpid", lambda pid=100 + rank % 2: pid)
        rank_infos[rank] = discovery.build_rank_info([])
    discovery.isolate_thread_ranks(rank_infos)
    discovery.make_hostnames_unique(rank_infos)
    host_suffixes = [info["host"].partition("#")[2] for info in rank_infos.values()]  # as in "name#0"
    assert host_suffixes == ["0", "0", "1", "1"]
