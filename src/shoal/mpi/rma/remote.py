"""RMA on remote targets, whose memory this process cannot access: each access or lock is sent as a message.

A request is one message: the pickle of (command, reply tag, data size, *arguments), followed by the data. A target
executes an origin's requests in order, so a reply implies that the earlier ones are complete. A target keeps a
receive posted, whose callback (finish hook) runs on any thread that waits in shoal, or else on the progress thread.
"""

import itertools
import pickle
import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from shoal.comm.queue import ALL_REQUESTS
from shoal.comm.request import CommRequest
from shoal.core.call import MessageCall
from shoal.core.dtypes import BYTE, OBJECT
from shoal.core.errors import Error
from shoal.core.polling import Backoff
from shoal.kernels import layout, native
from shoal.mpi.communicator.rank_map import MAX_TAG
from shoal.mpi.datatypes.memory import BYTE_DTYPE, EMPTY_BYTES
from shoal.mpi.datatypes.region import Region
from shoal.mpi.native.window_layout import ATOMIC, COMPLETE_SIGNAL, RESERVING
from shoal.mpi.point_to_point.operations import RECEIVE_PICKLE, SEND, PreparedMessage
from shoal.mpi.rma import locks
from shoal.mpi.rma.execution import Access, execute_access
from shoal.mpi.rma.state import Window

REQUEST_TAG = 0
FIRST_REPLY_TAG = 1 + COMPLETE_SIGNAL  # the tags in between are the signals of `Post` and `Complete`
ACCESS, TRY_LOCK, UNLOCK, FLUSH = range(4)  # the commands
_RECEIVE_REQUEST = MessageCall("recv_up_to", OBJECT, length=0, peer=None, tag=REQUEST_TAG)  # any length and any rank
_join_buffers = native.get_function("join_buffers")


@dataclass
class _PendingAccesses:
    """The accesses to one target: counts of sent and confirmed updates (puts and accumulates), and pending gets."""

    sent_update_count: int = 0
    confirmed_update_count: int = 0
    receives: deque[CommRequest] = field(default_factory=deque)

    def discard_receive(self, receive: CommRequest) -> None:
        with suppress(ValueError):  # another thread has already removed it
            self.receives.remove(receive)


class RemoteAccess:
    """The origin's side of the protocol. `server` is the target's side on this rank."""

    def __init__(self, window: Window) -> None:
        self._window = window
        self._reply_indices = itertools.count()
        self._pending = {rank: _PendingAccesses() for rank, target in enumerate(window.targets) if not target.is_direct}
        self.deferred_lock = threading.RLock()
        """Held while the first access after `Lock_all` locks a target, so that no other thread accesses it earlier."""
        self.server = WindowServer(window)

    def start_access(self, rank: int, access: Access, data: np.ndarray, result: Region) -> CommRequest | None:
        """Send `access` with a copy of `data`. Return the receive into `result`, or None if nothing is fetched."""
        pending = self._pending[rank]
        tag = self._allocate_reply_tag()
        if not access.returns_data:
            self._send_request(rank, ACCESS, tag, data, *access)
            pending.sent_update_count += 1
            return None
        if pending.receives and (oldest := pending.receives[0]).status == layout.SUCCEEDED:
            pending.discard_receive(oldest)  # a program that waits for each `Rget` may never flush
        call = MessageCall("recv_up_to", BYTE, result.nbytes, rank, tag)
        receive = PreparedMessage(call, result).post(self._window.comm)
        pending.receives.append(receive)
        self._send_request(rank, ACCESS, tag, data, *access)
        return receive

    def acquire_lock(self, rank: int, mode: int) -> None:
        attempt = partial(self._run_command, rank, TRY_LOCK, mode)
        locks.wait_for_lock(self._window, rank, mode, attempt, Backoff(locks.MAX_RETRY_INTERVAL_SECONDS))

    def release_lock(self, rank: int, mode: int) -> None:
        self.flush_target(rank, is_local=True)  # a get's reply is read from the window, so it needs the lock too
        self._run_command(rank, UNLOCK, mode)

    def flush_target(self, rank: int, is_local: bool) -> None:
        """Wait for the data fetched from `rank`, and unless `is_local`, until `rank` has applied every update."""
        if not (pending := self._pending.get(rank)):
            return
        if not is_local and pending.confirmed_update_count < pending.sent_update_count:
            self._run_command(rank, FLUSH)
        for receive in pending.receives.copy():
            receive.wait_for_value()
            pending.discard_receive(receive)

    def _run_command(self, rank: int, command: int, *arguments: Any) -> Any:
        """Send a request, and return its reply."""
        pending = self._pending[rank]
        tag = self._allocate_reply_tag()
        update_count = pending.sent_update_count
        self._send_request(rank, command, tag, EMPTY_BYTES, *arguments)
        reply = self._window.context.run_message(RECEIVE_PICKLE, None, rank, tag)
        pending.confirmed_update_count = max(pending.confirmed_update_count, update_count)
        return pickle.loads(reply.payload)

    def _send_request(self, rank: int, command: int, reply_tag: int, data: np.ndarray, *arguments: Any) -> None:
        header = pickle.dumps((command, reply_tag, len(data), *arguments))
        self._window.context.start_message(SEND, _join_buffers(header, data), rank, REQUEST_TAG)

    def _allocate_reply_tag(self) -> int:
        return FIRST_REPLY_TAG + next(self._reply_indices) % (MAX_TAG - FIRST_REPLY_TAG)


class WindowServer:
    """The target's side of the protocol. The server acquires this rank's locks on behalf of the origin.

    The next receive is posted only after a request has been executed, which preserves the order. Its callback is a
    `finish_hook`, because stall detection treats a receive with `completion_hooks` as one that the program waits for.
    """

    def __init__(self, window: Window) -> None:
        self._window = window
        self._is_stopped = False
        self._request: tuple[int, bytes] | None = None  # the origin and the message of the request to execute
        self._serving_lock = threading.Lock()
        self._post_receive()

    def stop(self) -> None:
        """Cancel the posted receive. No rank may send another request."""
        self._is_stopped = True
        for request in self._window.comm.list_messages(ALL_REQUESTS):
            request.cancel()

    def _post_receive(self) -> None:
        self._window.comm.post_message(_RECEIVE_REQUEST, None, finish_hook=self._accept_request)
        if self._is_stopped:  # by another thread, which may not have seen this receive
            self.stop()

    def _accept_request(self, receive: CommRequest) -> None:
        self._request = receive.peer, receive.payload
        self._serve_requests(may_wait=False)

    def _serve_requests(self, may_wait: bool) -> None:
        """Execute each request that has arrived. A nested or concurrent call leaves its request to this loop."""
        while self._request and self._serving_lock.acquire(blocking=False):
            try:
                if not self._request:  # another thread has executed it
                    continue
                is_executed = self._try_execute(*self._request, may_wait)
                if is_executed:
                    self._request = None
                    self._post_receive()
            except Error:  # the window's communicator has failed or closed, which the origins detect too
                return
            except BaseException:
                self._window.comm.interrupt_group()  # the request is lost, so no origin may wait for its reply
                raise
            finally:
                self._serving_lock.release()
            if not is_executed:  # a finish hook must not block, so a callback thread waits for the atomic lock
                self._window.comm.process.callbacks.schedule_callback(partial(self._serve_requests, may_wait=True))
                return

    def _try_execute(self, origin_rank: int, request: bytes, may_wait: bool) -> bool:
        """Execute `request` and return True, unless it needs a busy atomic lock and `may_wait` is False."""
        window = self._window
        command, reply_tag, data_bytes, *arguments = pickle.loads(request)
        reply = None
        if command == TRY_LOCK:
            reply = locks.try_lock(window, window.rank, origin_rank, *arguments)
        elif command == UNLOCK:
            window.release_lock(window.rank, origin_rank, *arguments)
        if command != ACCESS:
            window.try_flush()  # a memory fence, so that the earlier accesses are visible before the reply
            window.context.start_message(SEND, pickle.dumps(reply), origin_rank, reply_tag)
            return True
        access = Access(*arguments)
        data = np.frombuffer(request, BYTE_DTYPE)[len(request) - data_bytes :]
        if access.is_atomic and may_wait:
            locks.acquire_lock(window, window.rank, window.rank, ATOMIC)
        elif access.is_atomic and not window.try_acquire_lock(window.rank, window.rank, ATOMIC, RESERVING):
            return False
        try:
            previous_bytes = execute_access(window, window.rank, access, data)
        finally:
            if access.is_atomic:
                window.release_lock(window.rank, window.rank, ATOMIC)
        if access.returns_data:
            window.context.start_message(SEND, previous_bytes, origin_rank, reply_tag)
        return True
