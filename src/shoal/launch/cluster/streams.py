"""Forwarding the ranks' standard streams between the launcher and an agent, the process that runs one host's ranks.

Both directions have flow control, so that a slow reader blocks only the ranks that write. Output never delays the
signals and log records that share the channel. Data is encoded as Base64.
"""

import os
import queue
import select
import threading
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress

from shoal.core.polling import poll_until
from shoal.core.threads import start_thread
from shoal.launch.cluster.channel import MessageChannel
from shoal.launch.output import READ_BYTES, OutputSink, WriteFunction, write_all

MAX_UNACKNOWLEDGED_COUNT = 16  # the "output" messages that one agent may send before an acknowledgment
FOREGROUND_POLL_INTERVAL_SECONDS = 0.2


class ChannelSink(OutputSink):
    """The agent's side of the output. `stream_names` is the result of the launcher's `select_streams`."""

    def __init__(self, channel: MessageChannel, stream_names: Sequence[str | None]) -> None:
        super().__init__()
        self._channel, self._stream_names = channel, stream_names
        self._credits = threading.Semaphore(MAX_UNACKNOWLEDGED_COUNT)
        self._closed_stream_names: Sequence[str] = ()

    def select_streams(self, *, can_inherit: bool = True) -> Sequence[str | None]:
        return self._stream_names

    def open_stream(self, rank: int, stream_name: str) -> WriteFunction:
        def send_output(data: bytes) -> None:
            if stream_name in self._closed_stream_names:
                raise BrokenPipeError
            self._credits.acquire()
            self._channel.send("output", rank, stream_name, b64encode(data).decode())

        return send_output

    def join_writer(self, thread: threading.Thread) -> None:
        self.disable_flow_control()  # the calling thread reads the acknowledgments, and cannot during the join
        thread.join()

    def acknowledge_output(self, closed_stream_names: Sequence[str]) -> None:
        self._closed_stream_names = closed_stream_names
        self._credits.release()

    def disable_flow_control(self) -> None:
        self._credits.release(1 << 30)  # effectively unlimited


class OutputReceiver:
    """The launcher's side of the output: a thread that writes to `sink`. `close` writes what is queued."""

    def __init__(self, sink: OutputSink, rank_count: int) -> None:
        self._sink = sink
        self.stream_names = sink.select_streams(can_inherit=False)
        names = {name for name in self.stream_names if name}
        self._writers = {(rank, name): sink.open_stream(rank, name) for rank in range(rank_count) for name in names}
        self._queue: queue.SimpleQueue[tuple[MessageChannel, int, str, str] | None] = queue.SimpleQueue()
        self._thread = start_thread("output", self._write_queued_output)

    def close(self) -> None:
        self._queue.put(None)
        self._sink.join_writer(self._thread)

    def add_output(self, channel: MessageChannel, rank: int, stream_name: str, encoded_data: str) -> None:
        self._queue.put((channel, rank, stream_name, encoded_data))

    def _write_queued_output(self) -> None:
        closed_stream_names = set()
        while entry := self._queue.get():
            channel, rank, stream_name, encoded_data = entry
            try:
                self._writers[rank, stream_name](b64decode(encoded_data))
            except BrokenPipeError:
                closed_stream_names.add(stream_name)
            channel.send("output_written", list(closed_stream_names))


class InputSender:
    """The launcher's side of the input: a thread that sends this process's stdin, one block at a time."""

    def __init__(self, channel: MessageChannel) -> None:
        self._channel = channel
        self._acknowledgments = threading.Semaphore(0)
        start_thread("input", self._send_input)

    def acknowledge_input(self) -> None:
        self._acknowledgments.release()

    def _send_input(self) -> None:
        while data := _read_stdin():
            self._channel.send("input", b64encode(data).decode())
            self._acknowledgments.acquire()
        self._channel.send("input", "")


class InputReceiver:
    """The agent's side of the input. It replaces this process's stdin, which rank 0 inherits, with a pipe."""

    def __init__(self, channel: MessageChannel) -> None:
        self._channel = channel
        read_descriptor, self._write_descriptor = os.pipe()
        os.dup2(read_descriptor, 0)
        os.close(read_descriptor)

    def write_input(self, encoded_data: str) -> None:
        """Write to the pipe in the background, and then acknowledge. Empty data means end of file."""

        def write_and_acknowledge() -> None:
            write_all(self._write_descriptor, b64decode(encoded_data))
            self._channel.send("input_written")

        if encoded_data:
            start_thread("input", write_and_acknowledge)
        else:
            os.close(self._write_descriptor)


def _read_stdin() -> bytes:
    """Return the next block of stdin, which is empty at end of file or if stdin cannot be read, as under nohup."""
    with suppress(OSError):
        poll_until(_can_read_stdin, max_interval_seconds=FOREGROUND_POLL_INTERVAL_SECONDS)
        return os.read(0, READ_BYTES)
    return b""


def _can_read_stdin() -> bool:
    """Wait for input. Return False in a background job whose stdin is the terminal, where a read causes SIGTTIN."""
    select.select([0], [], [])
    with suppress(OSError):  # stdin is not the controlling terminal
        return os.tcgetpgrp(0) == os.getpgrp()
    return True
