"""Timeouts and assertions for tests of failures."""

import time

import numpy as np
import pytest

from shoal.core.errors import format_ranks

LONG_TIMEOUT_SECONDS = 60
"""A timeout that no test should reach."""
SHORT_TIMEOUT_SECONDS = 1.5
"""A timeout that a test intends to reach."""
MAX_DETECTION_SECONDS = 10
"""Separates an immediate failure from one at LONG_TIMEOUT_SECONDS, even on an overloaded machine."""


def set_attribute(target, name, value):
    """Set the attribute `name` of `target` permanently. Raise `AttributeError` if the attribute does not exist."""
    pytest.MonkeyPatch().setattr(target, name, value)


def set_timeout(group, timeout_seconds):
    """Set the timeout of an open `shoal.Group`, and return the group."""
    set_attribute(group._comm, "timeout", timeout_seconds)
    return group


def catch_exception(function, *arguments, **keywords):
    """Return the exception that `function` raises, and assert that it raises within MAX_DETECTION_SECONDS."""
    start_time = time.monotonic()
    try:
        function(*arguments, **keywords)
    except BaseException as error:
        elapsed_seconds = time.monotonic() - start_time
        assert elapsed_seconds < MAX_DETECTION_SECONDS, f"{error!r} was raised only after {elapsed_seconds:.1f} s"
        return error
    raise AssertionError(f"{function} raised no exception")


def assert_faulty_ranks(errors, error_type, *faulty_ranks):
    """Assert that each of `errors` is an `error_type` that names exactly `faulty_ranks`."""
    for error in errors:
        assert (type(error), getattr(error, "ranks", None)) == (error_type, faulty_ranks), repr(error)
        assert str(error).startswith(format_ranks(faulty_ranks)), error


def assert_group_works(group):
    """Assert that an all-reduce on `group` gives the correct sum."""
    assert group.all_reduce(np.full(3, group.rank + 1.0))[0] == group.size * (group.size + 1) / 2
