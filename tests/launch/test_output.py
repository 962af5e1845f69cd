import fcntl
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from shoal.launch import output
from shoal.launch.output import wait_until_writable, write_all
from shoal.runtime.descriptors import raise_descriptor_limit

FD_SETSIZE = 1024


@pytest.fixture
def pipe():
    """Yield the reader and the non-blocking writer of a pipe. The writer's descriptor is too high for `select`."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    raise_descriptor_limit(FD_SETSIZE)
    read_descriptor, write_descriptor = os.pipe()
    high_descriptor = fcntl.fcntl(write_descriptor, fcntl.F_DUPFD_CLOEXEC, FD_SETSIZE)
    os.close(write_descriptor)
    os.set_blocking(high_descriptor, False)
    with os.fdopen(read_descriptor, "rb") as reader, os.fdopen(high_descriptor, "wb") as writer:
        yield reader, writer
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_write_all_waits_on_a_descriptor_above_the_limit_of_select(pipe):
    reader, writer = pipe
    data = os.urandom(4 << 20)
    with ThreadPoolExecutor() as executor, writer:
        received = executor.submit(reader.read)
        write_all(writer.fileno(), data)
    assert received.result() == data


def test_wait_until_writable_returns_false_for_a_full_pipe_after_a_stop_request(pipe, monkeypatch):
    _, writer = pipe
    descriptor = writer.fileno()
    monkeypatch.setattr(output, "is_stop_requested", lambda: True)
    assert wait_until_writable(descriptor)
    with suppress(BlockingIOError):
        while True:
            os.write(descriptor, bytes(4096))
    assert not wait_until_writable(descriptor)
