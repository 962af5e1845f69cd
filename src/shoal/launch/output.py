"""Forwarding the ranks' output to this process's `sys.stdout` and `sys.stderr` in complete lines, and to log files.

Python buffers what it prints to a pipe or a file, and loses the buffer when killed. Unbuffered, it writes a line in
fragments, which interleave with those of other ranks. So each rank writes unbuffered to its own pipes, and the lines
are reassembled here. Forwarding also works with a notebook's streams, which have no descriptor to inherit.
"""

import codecs
import os
import re
import select
import selectors
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Thread
from typing import TextIO

from shoal.core.threads import start_thread
from shoal.launch.signals import is_stop_requested

PARTIAL_LINE_TIMEOUT_SECONDS = 0.25  # the delay before writing an unterminated line, such as a prompt
STOP_FLUSH_TIMEOUT_SECONDS = 5.0  # for the output that remains when the ranks have exited after a stop signal
POLL_INTERVAL_SECONDS = 0.1
MAX_PARTIAL_LINE_BYTES = 16 << 20
READ_BYTES = 1 << 16
_STREAM_NAMES = ("stdout", "stderr")
# Matches the empty string after each line terminator (LF, CRLF or a lone CR) that is followed by more data.
_LINE_START = re.compile(rb"(?:(?<=\n)|(?<=\r)(?!\n))(?=.)", re.DOTALL)

type WriteFunction = Callable[[bytes], None]


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data`, even if another program has made `descriptor` non-blocking."""
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:
            _poll_writable(descriptor)


def wait_until_writable(descriptor: int) -> bool:
    """Return True once `descriptor` accepts a short write, or False if it is still full after a stop signal."""
    while not _poll_writable(descriptor, POLL_INTERVAL_SECONDS):
        if is_stop_requested():
            return False
    return True


def _poll_writable(descriptor: int, timeout_seconds: float | None = None) -> bool:
    """Wait until a write to `descriptor` would not block, and return False on a timeout."""
    poller = select.poll()  # `select.select` rejects a descriptor of 1024 or more
    poller.register(descriptor, select.POLLOUT)
    return bool(poller.poll(None if timeout_seconds is None else timeout_seconds * 1000))


class _Destination:
    """A stream or a descriptor that receives output. Data that cannot be written is dropped, and `error` is set."""

    def __init__(self, target: TextIO | int) -> None:
        self._target = target
        self.error: Exception | None = None
        self._partial_line_tag: bytes | None = None  # the tag of the last line, if it is unterminated
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def write(self, data: bytes, tag: bytes = b"") -> None:
        """Write `data`, with `tag` at the start of each line. Raise only `BrokenPipeError`."""
        if tag:
            data = _LINE_START.sub(tag, data)
            if self._partial_line_tag is None:
                data = tag + data
            elif self._partial_line_tag != tag:  # terminate another rank's partial line
                data = b"\n" + tag + data
            self._partial_line_tag = None if data.endswith(b"\n") else tag
        try:
            self._write_to_target(data)
        except BrokenPipeError:
            raise
        except (OSError, ValueError) as error:
            self.error = self.error or error

    def _write_to_target(self, data: bytes) -> None:
        if isinstance(self._target, int):
            write_all(self._target, data)
            return
        if hasattr(self._target, "buffer"):
            self._target.buffer.write(data)
        else:
            self._target.write(self._decoder.decode(data))
        self._target.flush()


class OutputSink(ExitStack):
    """The destinations of a job's output. With `tag_lines`, each line starts with its rank.

    With a `log_directory`, each rank's output is also written to a file there. Exiting the context closes those files.
    A slow reader may block the output indefinitely, until a stop signal such as SIGTERM arrives.
    """

    def __init__(self, *, tag_lines: bool = False, log_directory: Path | None = None) -> None:
        super().__init__()
        self._tag_lines, self._log_directory = tag_lines, log_directory
        self._destinations: dict[str, _Destination] = {}
        self._has_timed_out = False

    def join_writer(self, thread: Thread) -> None:
        """Wait for `thread` to write the remaining output. After a stop signal, abandon the thread on a timeout."""
        while thread.is_alive() and not is_stop_requested():
            thread.join(POLL_INTERVAL_SECONDS)
        thread.join(STOP_FLUSH_TIMEOUT_SECONDS)
        self._has_timed_out = thread.is_alive()

    def select_streams(self, *, can_inherit: bool = True) -> Sequence[str | None]:
        """Return the names of the streams that receive a rank's stdout and stderr. None means an inherited stream."""
        stdout_name, stderr_name = (name if self._needs_pipe(name, can_inherit) else None for name in _STREAM_NAMES)
        are_original = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__ and sys.stderr is not None
        if stdout_name and are_original and os.path.sameopenfile(sys.stdout.fileno(), sys.stderr.fileno()):
            return stdout_name, stdout_name  # a single pipe preserves the order between the two
        return stdout_name, stderr_name

    def open_stream(self, rank: int, stream_name: str) -> WriteFunction:
        """Return the function that writes the output of `rank` to `sys.stdout` or `sys.stderr`, and to its log file."""
        stream = getattr(sys, stream_name)
        stream.flush()
        target = stream.fileno() if stream is getattr(sys, f"__{stream_name}__") else stream
        destination = self._destinations.setdefault(stream_name, _Destination(target))
        tag = f"[rank {rank}] ".encode() if self._tag_lines else b""
        log_file = self._open_log_file(rank)

        def write_output(data: bytes) -> None:
            if log_file:
                log_file.write(data)
            destination.write(data, tag)

        return write_output

    def list_errors(self) -> list[str]:
        """Return a message for each destination to which some output could not be written."""
        errors = {name: destination.error for name, destination in self._destinations.items()}
        messages = [f"output to {name} was lost: {error}" for name, error in errors.items() if error]
        if self._has_timed_out:
            reason = f"it was not read within {STOP_FLUSH_TIMEOUT_SECONDS:g} s after a stop signal"
            messages.append(f"the remaining output was lost: {reason}")
        return messages

    def _needs_pipe(self, stream_name: str, can_inherit: bool) -> bool:
        if (stream := getattr(sys, stream_name)) is None:
            return False
        stream.flush()
        # Python writes complete lines to a terminal, and colors and pdb need direct access to it.
        is_terminal = stream is getattr(sys, f"__{stream_name}__") and stream.isatty()
        return not (is_terminal and can_inherit) or self._tag_lines or bool(self._log_directory)

    def _open_log_file(self, rank: int) -> _Destination | None:
        if self._log_directory is None:
            return None
        path = self._log_directory / f"rank{rank}.log"
        if str(path) not in self._destinations:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._destinations[str(path)] = _Destination(self.enter_context(path.open("w")).fileno())
        return self._destinations[str(path)]


class _LineBuffer:
    """The unterminated last line of one pipe."""

    def __init__(self, write: WriteFunction) -> None:
        self._write = write
        self._partial_line = b""
        self._line_start_time = 0.0

    def add_data(self, data: bytes, poll_time: float) -> None:
        """Add the possibly empty `data` that was read at `poll_time`. Write complete lines and timed-out ones.

        A read of PIPE_BUF bytes or more causes no timeout: the rank may have been blocked by a slow destination.
        """
        lines, newline, tail = data.rpartition(b"\n")
        if newline or not self._partial_line:
            self._partial_line += lines + newline
            self._line_start_time = time.monotonic()
            self.flush()
            self._partial_line = tail
            return
        self._partial_line += tail
        has_timed_out = poll_time - self._line_start_time > PARTIAL_LINE_TIMEOUT_SECONDS and len(data) < select.PIPE_BUF
        if has_timed_out or len(self._partial_line) > MAX_PARTIAL_LINE_BYTES:
            self.flush()

    def flush(self) -> None:
        data, self._partial_line = self._partial_line, b""
        if data:
            self._write(data)


class OutputForwarder:
    """A thread that copies from the ranks' pipes to `sink`. `close` forwards what remains in the pipes."""

    def __init__(self, sink: OutputSink) -> None:
        self._sink = sink
        self._selector = selectors.DefaultSelector()
        self.write_descriptors: list[int] = []
        self._is_draining = False
        self._thread: Thread | None = None

    def close(self) -> None:
        self._is_draining = True
        self._sink.join_writer(self._thread or self.start())

    def create_pipes(self, rank: int) -> list[int | None]:
        """Return the descriptors for the stdout and stderr of `rank`. None means an inherited stream."""
        stream_names = self._sink.select_streams()
        descriptors: dict[str | None, int] = {}
        for name in filter(None, set(stream_names)):
            line_buffer = _LineBuffer(self._sink.open_stream(rank, name))
            read_descriptor, descriptors[name] = os.pipe()
            self.write_descriptors.append(descriptors[name])
            self._selector.register(read_descriptor, selectors.EVENT_READ, line_buffer)
        return [descriptors.get(name) for name in stream_names]

    def start(self) -> Thread:
        """Close `write_descriptors`, which the ranks' parent process must have inherited, and start the thread."""
        while self.write_descriptors:
            os.close(self.write_descriptors.pop())
        self._thread = start_thread("output", self._forward_pipes)
        return self._thread

    def _forward_pipes(self) -> None:
        with self._selector as selector:
            while selector.get_map():
                is_draining = self._is_draining  # read before polling: once it is set, an empty pipe stays empty
                events = selector.select(0 if is_draining else PARTIAL_LINE_TIMEOUT_SECONDS / 2)
                poll_time = time.monotonic()
                data_by_descriptor = {key.fd: os.read(key.fd, READ_BYTES) for key, _ in events}
                for _, descriptor, _, line_buffer in list(selector.get_map().values()):
                    data = data_by_descriptor.get(descriptor, b"")
                    is_end_of_file = not data and (descriptor in data_by_descriptor or is_draining)
                    # The reader may have exited, as `head` does. Closing the pipe passes that error on to the rank.
                    with suppress(BrokenPipeError):
                        if not is_end_of_file:
                            line_buffer.add_data(data, poll_time)
                            continue
                        line_buffer.flush()
                    selector.unregister(descriptor)
                    os.close(descriptor)
