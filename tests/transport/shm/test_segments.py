import errno
import sys
import threading
from contextlib import closing

import pytest

from shoal.transport.shm import private_file
from shoal.transport.shm.job_header import create_private_header
from shoal.transport.shm.segments import MAX_CACHED_MAPPINGS, SegmentPool


@pytest.fixture
def segment_pool():
    header = create_private_header()
    with closing(header.file):
        yield SegmentPool(header)


def test_a_segment_can_be_created_after_a_mapping_has_failed(segment_pool, monkeypatch):
    def raise_out_of_memory(_size_bytes):
        raise OSError(errno.ENOMEM, "out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(private_file, "allocate_pages", raise_out_of_memory)
        with pytest.raises(OSError, match="out of memory"):
            segment_pool.create_segment(1)
    assert segment_pool.create_segment(1).rank_count == 1


def test_a_thread_can_map_a_segment_while_another_evicts_its_cached_mapping(segment_pool):
    *cached_segments, last_segment = (segment_pool.create_segment(1) for _ in range(MAX_CACHED_MAPPINGS + 1))
    for segment in cached_segments:
        segment_pool.release_segment(segment, has_dirty_pages=False)
    mapping_thread = threading.Thread(target=segment_pool.map_segment, args=[cached_segments[0].offset, 1])

    def switch_threads(_frame, event, function):
        if event == "c_return" and function is next:  # the eviction has selected the oldest mapping
            sys.setprofile(None)
            mapping_thread.start()
            mapping_thread.join(0.05)  # times out if the thread waits for the pool's lock

    sys.setprofile(switch_threads)
    try:
        segment_pool.release_segment(last_segment, has_dirty_pages=False)
    finally:
        sys.setprofile(None)
    mapping_thread.join()
