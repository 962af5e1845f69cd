from functools import partial

import pytest

import shoal
from shoal.comm.request import make_handle_factory


def test_a_handle_class_whose_request_is_not_its_first_slot_is_rejected():
    """Compiled code reads a handle's request at a fixed offset, 16, directly after the object's header.

    The factories are created when shoal is imported, so a class with another layout raises `ImportError`.
    """

    class Handle:
        __slots__ = ("first", "second")

    assert make_handle_factory(Handle, "first")("request").first == "request"
    with pytest.raises(ImportError, match=r"Handle\.second at offset 16"):
        make_handle_factory(Handle, "second")


def test_a_timeout_that_is_not_a_number_raises_type_error_with_its_value(run_on_group):
    def run_rank(group):
        future = group.submit(group.barrier)
        for wait in (future.result, future.exception, partial(shoal.wait_any, [future])):
            with pytest.raises(TypeError, match="timeout must be a number of seconds or None, not '1'"):
                wait("1")
        future.result()

    run_on_group(2, run_rank)
