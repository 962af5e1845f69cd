"""The interface of a transport between hosts. There are implementations on UCX, MPI and Gloo."""

import ctypes
from collections.abc import Collection
from typing import Any, Protocol

type TransferHandle = Any
"""Identifies a send or a receive that is in progress."""


class TransferError(Exception):
    """A send or a receive failed. The exception's message is the text of the transport's error status.

    If the cause is the peer's death, `Transport.disconnected_ranks` lists the peer within `delay_seconds`.
    """

    peer: int  # the global rank at the other end, which the caller of `Transport.test` may set

    def __init__(self, status: str, delay_seconds: float) -> None:
        super().__init__(status)
        self.delay_seconds = delay_seconds


class PacketError(Exception):
    """A packet to or from the live rank `peer` was lost with the error `status`."""

    def __init__(self, peer: int, status: str) -> None:
        super().__init__(status)
        self.peer = peer


class Transport(Protocol):
    """Carries transfers and packets between the ranks of a job, which it identifies by global rank.

    A transfer moves bytes between two buffers, with a tag in range(layout.PACKET_TAG_COUNT, 2**layout.TAG_BITS).
    A packet is a bytes object that needs no posted receive, and has an integer kind below `layout.PACKET_KIND_COUNT`.
    Between two ranks, packets keep their order, and so do the transfers of one tag. A transfer with a disconnected rank
    may never finish.

    One thread at a time may call the methods, plus one other thread in `sleep`. Only `sleep` blocks.
    """

    name: str

    @property
    def disconnected_ranks(self) -> Collection[int]:
        """The ranks with broken connections, whose remaining packets have all arrived. Always the same object."""

    def send(self, peer: int, tag: int, address: int, size_bytes: int) -> TransferHandle:
        """Start a send. Once it has finished, its buffer is reusable, but its last bytes may still be on this host."""

    def receive(self, peer: int, tag: int, address: int, size_bytes: int) -> TransferHandle:
        """Start a receive. The send may be shorter only if `size_bytes` is below LONG_TRANSFER_THRESHOLD_BYTES."""

    def test(self, handle: TransferHandle) -> bool:
        """Return whether the transfer has finished, after which `handle` must not be used.

        Raise `TransferError` if the transfer has failed. The caller must then still call `cancel`.
        """

    def cancel(self, handle: TransferHandle) -> bool:
        """Try to cancel a transfer. Return whether its buffer is reusable, after which `handle` must not be used."""

    def discard_unmatched(self, tag: int) -> None:
        """Discard the transfers with `tag` that have arrived and have no receive, so that their sends can end."""

    def send_packet(self, peer: int, kind: int, packet: bytes) -> None: ...

    def receive_packet(self) -> tuple[int, int, bytes] | None:
        """Return the sender, the kind and the bytes of the next packet that has arrived, or None.

        Raise `PacketError` on the rank that lost a packet. No later packet of that sender and kind is delivered.
        """

    def progress(self) -> int:
        """Advance all communication. Return the number of events, which is 0 if nothing happened."""

    def monitor_peer(self, peer: int) -> None:
        """Ensure that the death of `peer` is detected. A long wait calls this repeatedly."""

    def disconnect_peer(self, peer: int) -> None:
        """Release the memory of all transfers with `peer`, which is known to be dead, and list it as disconnected.

        InfiniBand reports a death only after seconds of retries, and TCP does not report a host that has lost power.
        """

    def list_recipients(self) -> list[int]:
        """Return every rank for which `close` could discard the bytes of a finished send."""

    def has_timed_out(self, peer: int) -> bool:
        """Return whether a timeout broke the connection to `peer`, which may then be alive but unreachable."""

    def prepare_to_sleep(self) -> bool:
        """Return False if `progress` must be called again before `sleep`."""

    def sleep(self, timeout_seconds: float) -> None:
        """Block for up to `timeout_seconds`. Return soon after `progress` has work to do, or spuriously."""

    def wake(self) -> None:
        """Make the current or the next `sleep` return soon."""

    def close(self) -> None:
        """Release the memory of every transfer. Bytes that have not arrived may be lost."""

    def set_close_on_exec(self) -> None:
        """Set FD_CLOEXEC on any new socket, since a child that inherited it would hide this rank's death."""

    def detach_after_fork(self) -> None:
        """Release the transport in a forked child, whose copies of the sockets would hide the parent's death."""


def leak_reference(value: object) -> None:
    """Leak a reference to `value`, so that it survives even the interpreter's finalization."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
