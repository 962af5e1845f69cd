"""The messages between the launcher and the agent, its process on another host, over the streams of ssh or srun.

A message is one line of JSON: a list of its type, such as "start" or "exited", followed by its arguments.
"""

import json
import os
import queue
from contextlib import suppress
from typing import Any

from shoal.core.threads import start_thread
from shoal.launch.output import write_all

type ChannelMessage = list[Any]

KEEPALIVE_INTERVAL_SECONDS = 5
_MESSAGE_PREFIX = b"\x1eshoal "  # separates a message from text that a login script prints
_READ_BYTES = 1 << 18


class MessageChannel:
    """Owns both descriptors. A background thread writes the messages, so `send` is thread-safe and never blocks."""

    def __init__(self, read_descriptor: int, write_descriptor: int) -> None:
        self._read_descriptor, self._write_descriptor = read_descriptor, write_descriptor
        self._receive_buffer = bytearray()
        self._outgoing: queue.Queue[bytes | None] = queue.Queue()
        start_thread("channel", self._write_messages)

    def fileno(self) -> int:
        return self._read_descriptor

    def send(self, message_type: str, *arguments: Any) -> None:
        self._outgoing.put(_MESSAGE_PREFIX + json.dumps([message_type, *arguments]).encode() + b"\n")

    def send_keepalive(self) -> None:
        """Send an empty line, which `receive` ignores."""
        self._outgoing.put(b"\n")

    def receive(self) -> list[ChannelMessage]:
        """Read once, and return the messages that are now complete. Raise `EOFError` if the peer has disconnected."""
        data = b""
        with suppress(ConnectionError):
            data = os.read(self._read_descriptor, _READ_BYTES)
        if not data:
            raise EOFError
        self._receive_buffer += data
        if b"\n" not in data:
            return []
        *lines, self._receive_buffer = self._receive_buffer.split(b"\n")
        return [json.loads(line.partition(_MESSAGE_PREFIX)[2]) for line in lines if _MESSAGE_PREFIX in line]

    def flush(self, timeout_seconds: float) -> None:
        """Wait for the queued messages. Use no other shoal module, which an exiting agent may be unable to import."""
        with self._outgoing.all_tasks_done:
            self._outgoing.all_tasks_done.wait_for(lambda: not self._outgoing.unfinished_tasks, timeout_seconds)

    def close_output(self) -> None:
        """Send end of file after the messages that are queued. Later messages are discarded."""
        self._outgoing.put(None)

    def _write_messages(self) -> None:
        while (data := self._outgoing.get()) is not None:
            with suppress(OSError):  # `receive` reports the disconnection
                write_all(self._write_descriptor, data)
            self._outgoing.task_done()
        os.close(self._write_descriptor)
        self._outgoing.task_done()
