"""A transport on mpi4py, over whichever network the MPI library supports. If a rank dies, MPI ends the whole job."""

import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from shoal.transport.net.buffered import BufferedTransfer, BufferedTransport, PooledBuffer
from shoal.transport.net.interface import leak_reference

HEADER = struct.Struct("q56x")
"""A message starts with its tag, which has more bits than MPI's tags. The padding keeps the payload aligned."""
FINISHED_SEND = BufferedTransfer(is_finished=True)


class MpiTransport(BufferedTransport):
    name = "MPI"

    def __init__(self, mpi: Any, communicator: Any, global_ranks: Sequence[int]) -> None:
        """`mpi` is the module `mpi4py.MPI`. The transport owns `communicator`, whose ranks are `global_ranks`."""
        # The program may call MPI itself concurrently with shoal's background thread.
        if mpi.Query_thread() < mpi.THREAD_MULTIPLE:
            raise RuntimeError(
                f"MPI's thread level is {mpi.Query_thread()}, but shoal needs MPI_THREAD_MULTIPLE "
                f"({mpi.THREAD_MULTIPLE}): leave mpi4py.rc unchanged, or set SHOAL_LINK to ucx or gloo"
            )
        super().__init__()
        self._mpi, self._communicator, self._global_ranks = mpi, communicator, global_ranks
        self._status = mpi.Status()
        self._mpi_ranks = {global_rank: mpi_rank for mpi_rank, global_rank in enumerate(global_ranks)}
        self._sends: list[tuple[Any, PooledBuffer, BufferedTransfer]] = []
        self._receives: dict[int, deque[tuple[Any, PooledBuffer, int]]] = {}  # MPI rank: (request, buffer, size_bytes)
        self.before_finalize: Callable[[], None] = self.close
        """Called if the program finalizes MPI while the transport is open. The callback must close the transport."""
        # MPI_Finalize starts by deleting the attributes of COMM_SELF, while the rest of MPI still works.
        self._keyval = mpi.Comm.Create_keyval(delete_fn=self._handle_finalize)
        mpi.COMM_SELF.Set_attr(self._keyval, True)

    def send(self, peer: int, tag: int, address: int | bytes, size_bytes: int) -> BufferedTransfer:
        buffer = self.pool.acquire_buffer(HEADER.size + size_bytes)
        HEADER.pack_into(buffer.view, 0, tag)
        self.copy_bytes(buffer.address + HEADER.size, address, size_bytes)
        request = self._communicator.Isend(buffer.view[: HEADER.size + size_bytes], self._mpi_ranks[peer])
        if request.Test():  # a short send finishes immediately
            self.pool.release_buffer(buffer)
            return FINISHED_SEND
        transfer = BufferedTransfer()
        self._sends.append((request, buffer, transfer))
        return transfer

    def progress(self) -> int:
        """Start a receive for each message as it is probed, so that one stalled peer delays no other."""
        event_count = self._finish_sends() if self._sends else 0
        if message := self._communicator.Improbe(status=self._status):
            mpi_rank, size_bytes = self._status.source, self._status.count
            buffer = self.pool.acquire_buffer(size_bytes)
            request = message.Irecv(buffer.view)
            if mpi_rank not in self._receives and request.Test():
                self._unpack_message(mpi_rank, buffer, size_bytes)
            else:
                self._receives.setdefault(mpi_rank, deque()).append((request, buffer, size_bytes))
            event_count += 1
        if self._receives:
            event_count += self._finish_receives()
        if event_count:
            self.backoff.reset()
        return event_count

    def monitor_peer(self, peer: int) -> None:
        """Do nothing, since the launcher ends the job if `peer` dies."""

    def list_recipients(self) -> list[int]:
        """Return [], since MPI delivers finished sends even after `close`."""
        return []

    def close(self) -> None:
        keyval, self._keyval = self._keyval, None
        if keyval is not None:
            self._mpi.COMM_SELF.Delete_attr(keyval)
            self._mpi.Comm.Free_keyval(keyval)
        # The communicator is never freed: MPI could deliver a late message to a new communicator with the same ID.
        # Unfinished requests stay alive, since MPI may still access their buffers and cannot reliably cancel them.
        self._finish_sends()
        if self._sends or self._receives:
            leak_reference((self._sends, self._receives))

    def detach_after_fork(self) -> None:
        self._keyval = None

    def _handle_finalize(self, *_: object) -> None:
        if self._keyval is not None:
            self._keyval = None
            self.before_finalize()

    def _finish_sends(self) -> int:
        sends, self._sends = self._sends, []
        for request, buffer, transfer in sends:
            if request.Test():
                transfer.is_finished = True
                self.pool.release_buffer(buffer)
            else:
                self._sends.append((request, buffer, transfer))
        return len(sends) - len(self._sends)

    def _finish_receives(self) -> int:
        finished_count = 0
        for mpi_rank, receives in list(self._receives.items()):
            while receives and receives[0][0].Test():
                _, buffer, size_bytes = receives.popleft()
                self._unpack_message(mpi_rank, buffer, size_bytes)
                finished_count += 1
            if not receives:
                del self._receives[mpi_rank]
        return finished_count

    def _unpack_message(self, mpi_rank: int, buffer: PooledBuffer, size_bytes: int) -> None:
        (tag,) = HEADER.unpack_from(buffer.view)
        self.accept_message(self._global_ranks[mpi_rank], tag, buffer, HEADER.size, size_bytes - HEADER.size)
