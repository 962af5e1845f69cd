"""The native (compiled) methods of `Group` behave like Python methods."""

import inspect
import pydoc
import sys
import typing
from unittest import mock

import numpy as np
import pytest

import shoal
from tests.support.reference_counts import assert_no_leaks


@pytest.fixture
def world():
    with shoal.init() as world:
        yield world


def test_a_method_has_a_signature_type_hints_and_help(world):
    assert list(inspect.signature(shoal.Group.gather).parameters) == ["self", "x", "out", "root", "counts"]
    assert inspect.signature(world.all_reduce).parameters["op"].default == "sum"
    assert typing.get_type_hints(world.reduce)["root"] is typing.get_type_hints(shoal.Group.recv)["return"] is int
    assert inspect.ismethod(world.barrier) and world.barrier.__qualname__ == "Group.barrier"
    for documented_object in world.broadcast, shoal.Group:
        text = pydoc.plain(pydoc.render_doc(documented_object))
        assert "root: int = 0" in text and "A scalar `x` returns the root's value" in text


def test_arguments_bind_by_position_and_by_keyword(world):
    x, out = np.arange(3), np.zeros(3, int)
    dynamic_keyword = "".join(["o", "ut"])  # not interned
    for call in (
        lambda: world.reduce(x, "max", 0, out),
        lambda: world.reduce(out=out, root=0, x=x),
        lambda: world.reduce(x, **{dynamic_keyword: out}),
        lambda: shoal.Group.reduce(self=world, x=x, out=out),
        lambda: world.submit(world.reduce, x, out=out).result(),
    ):
        out[:] = 0
        assert call() is out and out.tolist() == [0, 1, 2]
        assert_no_leaks(call, x, out, world, shoal.Group.reduce, dynamic_keyword)


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((), {"op": "sum"}, "missing 1 required positional argument: 'x'"),
        ((1, "sum", None, None), {}, "takes from 2 to 4 positional arguments but 5 were given"),
        ((1,), {"x": 1}, "multiple values for argument 'x'"),
        ((1,), {"root": 0}, "unexpected keyword argument 'root'"),
    ],
)
def test_arguments_that_do_not_bind_raise_pythons_own_error(world, arguments, keywords, message):
    with pytest.raises(TypeError, match=rf"Group.all_reduce\(\).* {message}"):
        world.all_reduce(*arguments, **keywords)


def test_a_method_rejects_a_self_that_is_not_an_open_group(world):
    with shoal.init() as closed_handle:
        pass
    with pytest.raises(shoal.Error, match=r"handle .* is closed"):
        closed_handle.barrier()
    with pytest.raises(shoal.Error, match=r"handle .* is closed"):
        closed_handle.submit(closed_handle.barrier)
    for value in None, shoal.Group.__new__(shoal.Group):
        with pytest.raises(AttributeError):
            shoal.Group.barrier(value)


def test_a_method_can_be_patched(world):
    with mock.patch.object(world, "barrier", return_value="instance"):
        assert world.barrier() == "instance"
    with mock.patch.object(shoal.Group, "all_reduce") as patched:
        world.all_reduce(1)
    patched.assert_called_once_with(1)


def test_a_repeated_call_runs_no_python_function(world):
    x, function_names = np.ones(2), []

    def make_calls():
        world.all_reduce(x, op="max")
        world.scatter(x)
        world.all_reduce(2**62)
        world.scan(np.int64(3))
        world.isend(x, 0)
        world.recv(x)

    make_calls()
    sys.setprofile(lambda frame, event, _: event == "call" and function_names.append(frame.f_code.co_name))
    try:
        make_calls()
    finally:
        sys.setprofile(None)
    assert function_names == ["make_calls"]
