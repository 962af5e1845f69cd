import weakref
from contextlib import closing
from types import SimpleNamespace

import pytest

from shoal.transport.shm.heap import Heap
from shoal.transport.shm.job_file import JobFile
from shoal.transport.shm.job_header import JobHeader, create_job_file, create_private_header
from shoal.transport.shm.shared_region import SharedRegion


@pytest.fixture
def private_header():
    header = create_private_header()
    with closing(header.file):
        yield header


def test_a_freed_region_of_a_rank_without_local_peers_is_unmapped(private_header):
    region = SharedRegion(private_header, 1 << 20)
    mapping = weakref.ref(region.memory.base)
    region.free_memory()
    del region
    assert mapping() is None


def test_a_region_that_cannot_be_mapped_raises_memory_error(private_header):
    with pytest.raises(MemoryError, match=f"cannot allocate {1 << 60} bytes"):
        SharedRegion(private_header, 1 << 60)


def test_a_signal_handlers_exception_propagates_unchanged_from_an_allocation(monkeypatch):
    def raise_timeout(*_):
        raise TimeoutError("the program's own limit")

    with closing(create_job_file(1)) as file:
        header = JobHeader(file, 0)
        monkeypatch.setattr(JobFile, "commit_range", raise_timeout)
        with pytest.raises(TimeoutError):
            SharedRegion(header, 1 << 20)
        with pytest.raises(TimeoutError):
            Heap(header, SimpleNamespace()).allocate_array(1 << 20)
