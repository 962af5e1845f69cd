"""Detecting reference-counting errors in shoal's compiled code."""

import gc
import sys

import pytest

CALL_COUNT = 1000
WARMUP_CALL_COUNT = 20
# The progress thread and the monitor may refer to the latest requests. A leak gives a difference of CALL_COUNT.
MAX_TRANSIENT_REFERENCES = 4
MAX_TRANSIENT_BLOCKS = CALL_COUNT // 4

_clear_type_cache = sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache


def assert_no_leaks(call, *objects, raises=None):
    """Assert that repeating `call()` changes neither the reference counts of `objects` nor the allocated block count.

    With `raises`, every call must raise an exception of that type.
    """

    def measure_counts_after_calls(call_count):
        for _ in range(call_count):
            if raises:
                with pytest.raises(raises):
                    call()
            else:
                call()
        gc.collect()
        _clear_type_cache()  # the cache retains the names of methods that compiled code has called
        return [sys.getrefcount(item) for item in objects], sys.getallocatedblocks()

    gc.freeze()  # collections then visit only new objects, which is fast even with torch loaded
    try:
        expected_counts, initial_block_count = measure_counts_after_calls(WARMUP_CALL_COUNT)
        actual_counts, final_block_count = measure_counts_after_calls(CALL_COUNT)
    finally:
        gc.unfreeze()
    for item, expected, actual in zip(objects, expected_counts, actual_counts, strict=True):
        assert abs(actual - expected) <= MAX_TRANSIENT_REFERENCES, f"{item!r} had {expected} references, now {actual}"
    leaked_block_count = final_block_count - initial_block_count
    assert leaked_block_count <= MAX_TRANSIENT_BLOCKS, f"{CALL_COUNT} calls leaked {leaked_block_count} memory blocks"
