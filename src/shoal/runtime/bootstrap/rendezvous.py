"""Passing the job file, the shared memory of a job, to every rank on a host.

The first rank to bind an abstract Unix socket creates the file, and sends its descriptor to the others. The socket is
closed afterwards, so no socket name outlives a rendezvous. Both ends check that the other has the same user ID.

The creator also binds a datagram socket whose name contains its rank, so that peers can identify a stopped creator.
"""

import errno
import hashlib
import os
import secrets
import select
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from shoal.core.failure import Failure
from shoal.core.os_errors import is_system_error
from shoal.core.polling import DEFAULT_MAX_INTERVAL_SECONDS, poll_until
from shoal.health.join_wait import get_command
from shoal.kernels.toolchain import cache
from shoal.runtime.bootstrap.attempt import BootstrapAttempt, BootstrapError, RankExitedError
from shoal.transport.shm.job_file import JobFile
from shoal.transport.shm.job_header import ABSENT, JOINED, LEAVING, MAX_RANKS, JobHeader, create_job_file
from shoal.transport.system.unix_sockets import is_same_user

_ACCEPT_TIMEOUT_SECONDS = 0.002
_MAX_SIGNATURE_BYTES = 256


def probe_shared_memory() -> str | None:
    """Return the error text if a sandbox forbids a system call for sharing memory. A resource shortage returns None."""
    try:
        JobFile().close()
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as probe:
            probe.bind(_make_address(secrets.token_hex()))  # gVisor may not support autobind
    except OSError as error:
        if not is_system_error(error):
            raise
        if error.errno not in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
            return str(error)
    return None


def bind_name(name: str, socket_type: int = socket.SOCK_SEQPACKET) -> socket.socket | None:
    """Return an abstract socket that reserves `name` among this user's processes, or None if it is in use."""
    bound_socket = socket.socket(socket.AF_UNIX, socket_type | socket.SOCK_NONBLOCK)
    try:
        bound_socket.bind(_make_address(name))
    except OSError as error:
        bound_socket.close()
        if error.errno == errno.EADDRINUSE:
            return None
        raise
    return bound_socket


def join_host(attempt: BootstrapAttempt, name: str, ranks: Sequence[int], rank_info: dict[str, Any]) -> JobHeader:
    """Return the job file's header once each of the global `ranks` on this host has published its `rank_info` there.

    `name` must be equal on those ranks, and differ from that of any concurrent rendezvous.
    """
    if len(ranks) > MAX_RANKS:
        raise ValueError(f"{len(ranks)} ranks on one host exceed shoal's limit of {MAX_RANKS}")
    rendezvous = _Rendezvous(attempt, name, ranks, rank_info)
    with ExitStack() as stack:
        try:
            return rendezvous.wait_for_header(stack)
        except BaseException as error:
            failure = attempt.make_failure(error)
            rendezvous.abort_join(failure)
            attempt.store_failure(failure)  # before the socket closes, or a late rank would report the creator as dead
            raise


class _Rendezvous:
    """One call of `join_host`. No socket has a timeout, so any `TimeoutError` comes from a signal handler."""

    def __init__(self, attempt: BootstrapAttempt, name: str, ranks: Sequence[int], rank_info: dict[str, Any]) -> None:
        self._attempt, self._name, self._ranks, self._rank_info = attempt, name, ranks, rank_info
        self._local_rank = ranks.index(attempt.rank)
        self._creator_key = f"creator/{ranks[0]}"
        self._file_signature = f"kernel hash {cache.compute_source_hash()} and local_size={len(ranks)}"
        self._listener: socket.socket | None = None
        self._file: JobFile | None = None
        self._header: JobHeader | None = None

    def wait_for_header(self, stack: ExitStack) -> JobHeader:
        """Return the header once every rank has joined. The creator's sockets stay bound until `stack` exits."""
        file = poll_until(lambda: self._try_open_file(stack))
        assert file
        header = self._publish_rank_info(file)
        all_joined = header.get_event_count("all_joined")
        joined_count = header.get_counter("joined_count")
        while True:
            event_count = all_joined.prepare_wait()
            if joined_count.value == header.size:
                return header
            self._check_ranks()
            if self._listener:
                self._send_file(self._listener, file)
            else:
                all_joined.wait_for_event(event_count, DEFAULT_MAX_INTERVAL_SECONDS)

    def abort_join(self, failure: Failure) -> None:
        """Close the job file, after publishing `failure` for the ranks that have joined."""
        if self._header:
            with suppress(OSError):
                call_count = 0
                self._header.publish_topic("failure", (time.monotonic(), call_count, failure))
            self._header.rank_fields["state"][self._local_rank] = LEAVING
        if self._file:
            self._file.close()

    def _try_open_file(self, stack: ExitStack) -> JobFile | None:
        self._check_ranks()
        self._listener = bind_name(self._name)
        if not self._listener:
            self._receive_file()
            return self._file
        stack.enter_context(self._listener).listen(MAX_RANKS)
        if creator_socket := bind_name(f"{self._name} creator {self._attempt.rank}", socket.SOCK_DGRAM):
            stack.enter_context(creator_socket)
        creator_rank = int(self._attempt.store.set_if_absent(self._creator_key, str(self._attempt.rank)))
        if creator_rank != self._attempt.rank:  # the earlier creator has released the socket's name, so it has failed
            self._check_ranks()
            raise RankExitedError([creator_rank])
        self._file = create_job_file(len(self._ranks))
        return self._file

    def _receive_file(self) -> None:
        """Try once to get the job file from its creator."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK) as connection:
            try:
                connection.connect(_make_address(self._name))
                if not is_same_user(connection):
                    raise RuntimeError("another user's process has bound this job's rendezvous socket")
                while not _wait_until_readable(connection, DEFAULT_MAX_INTERVAL_SECONDS):
                    self._check_ranks()
                signature, descriptors, flags, _ = socket.recv_fds(connection, _MAX_SIGNATURE_BYTES, maxfds=1)
            except (ConnectionError, BlockingIOError):  # the creator is not listening yet, or no longer
                return
        if flags & socket.MSG_CTRUNC:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        if not descriptors:
            return
        os.set_inheritable(descriptors[0], False)
        self._file = file = JobFile(descriptors[0])
        if signature != self._file_signature.encode():
            raise RuntimeError(
                f"rank {self._attempt.rank} has {self._file_signature}, "
                f"but the job file was created with {signature.decode()}: "
                "use the same version of shoal and the same world size on every rank"
            )
        if JobHeader(file).get_state(self._local_rank) != ABSENT and file.get_lock_holder(self._local_rank) is None:
            self._file = None  # an earlier attempt of this rank has abandoned this file, so wait for a new one
            file.close()

    def _send_file(self, listener: socket.socket, file: JobFile) -> None:
        if _wait_until_readable(listener, _ACCEPT_TIMEOUT_SECONDS):
            with suppress(BlockingIOError, ConnectionError), listener.accept()[0] as connection:
                if is_same_user(connection):
                    socket.send_fds(connection, [self._file_signature.encode()], [file.descriptor])

    def _publish_rank_info(self, file: JobFile) -> JobHeader:
        try:
            file.lock_byte(self._local_rank)
        except (BlockingIOError, PermissionError):
            raise RuntimeError(f"another process has joined with the same rank, {self._attempt.rank}") from None
        self._header = header = JobHeader(file, self._local_rank)
        rank_info = self._rank_info | {
            "rank": self._attempt.rank,
            "size": len(self._attempt.ranks),
            "command": get_command(),
            "cpus": sorted(os.sched_getaffinity(0)),
            "kernel_hash": cache.compute_source_hash(),
        }
        header.publish_topic("rank_info", rank_info)
        header.rank_fields["state"][self._local_rank] = JOINED
        if header.fetch_add(header.get_field_address("joined_count"), 1) + 1 == header.size:
            header.get_event_count("all_joined").notify_waiters()
        return header

    def _find_creator_ranks(self) -> list[int]:
        """Return the rank of the job file's creator in a list, or all the peers if there is no creator yet."""
        if creator := self._attempt.store.get(self._creator_key):
            return [int(creator)]
        peers = [rank for rank in self._ranks if rank != self._attempt.rank]
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
            for rank in peers:
                if probe.connect_ex(_make_address(f"{self._name} creator {rank}")) == 0:
                    return [rank]
        return peers

    def _check_ranks(self) -> None:
        header, attempt, ranks = self._header, self._attempt, self._ranks
        if not header:  # this rank is waiting for the file's creator
            attempt.check_ranks(self._find_creator_ranks())
            return
        exited_indices = list(filter(header.has_exited, range(header.size)))
        attempt.check_ranks([rank for index, rank in enumerate(ranks) if header.get_state(index) == ABSENT])
        if exited_indices and header.get_counter("joined_count").value < header.size:
            for *_, failure_fields in filter(None, (header.read_topic(index, "failure") for index in exited_indices)):
                raise BootstrapError(Failure.from_json(failure_fields))
            raise RankExitedError([ranks[index] for index in exited_indices])


def _make_address(name: str) -> str:
    return f"\0shoal-{hashlib.blake2b(os.fsencode(f'{os.geteuid()} {name}'), digest_size=16).hexdigest()}"


def _wait_until_readable(connection: socket.socket, timeout_seconds: float) -> bool:
    poll = select.poll()  # unlike epoll it opens no descriptor, and unlike select it accepts any descriptor
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(timeout_seconds * 1000))
