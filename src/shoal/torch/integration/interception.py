"""Reversible ways to intercept torch's attributes, functions and operators, and to exclude code from Dynamo."""

import functools
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

type Function = Callable[..., Any]

OPERANDS_AFTER_GROUP = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")
"""The parameters of the operators in `torch.ops.c10d` that follow `process_group` and are not `*Options` fields."""


def get_argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


@contextmanager
def replace_attribute(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = vars(owner).get(name)  # None if the attribute is inherited
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextmanager
def intercept_function(function: Any, replacement: Function) -> Iterator[None]:
    """Make `function` call `replacement(original, *args, **kwargs)`, where `original` is an unpatched copy.

    This replaces `function.__code__`, because the program may already have imported `function` by name.
    """
    original = types.FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    original.__kwdefaults__ = function.__kwdefaults__

    def call_replacement(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    def forward_call(*args: Any, _call_replacement: Function, **kwargs: Any) -> Any:
        return _call_replacement(*args, **kwargs)

    function.__kwdefaults__ = {"_call_replacement": disable_dynamo(call_replacement)}
    function.__code__, function.__wrapped__ = forward_call.__code__, original
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = original.__code__, original.__kwdefaults__
        del function.__wrapped__


def intercept_method(owner: type, name: str, wrapper: Function) -> AbstractContextManager[None]:
    """Make the method `name` of `owner` return `wrapper(self, operation)`, where `operation()` is the original call."""
    return replace_attribute(owner, name, _InterceptedMethod(owner, name, wrapper))


@contextmanager
def intercept_operator(operator: Any, replacement: Function) -> Iterator[None]:
    """Make the dispatcher call `replacement(original, *args)` for `operator`, on every device but meta."""

    def dispatch_call(keys: Any, *args: Any) -> Any:
        # Redispatching releases the GIL. A direct call of the replaced kernel would not, and Gloo would deadlock.
        original = functools.partial(operator.redispatch, keys.remove(torch.DispatchKey.BackendSelect))
        return original(*args) if keys.has(torch.DispatchKey.Meta) else replacement(original, *args)

    with torch.library._scoped_library(operator.namespace, "IMPL") as library:
        library.impl(operator, disable_dynamo(dispatch_call), "BackendSelect", with_keyset=True)
        yield


def disable_dynamo(function: Any) -> Any:
    """Make `torch.compile` break its graph at `function`, and run it and its callees uncompiled. Return `function`.

    Its tracer, Dynamo, fails on any attribute of a process group. Unlike `torch.compiler.disable`, this adds no
    wrapper to each call, and does not import the compiler.
    """
    eval_frame: Any = torch._C._dynamo.eval_frame
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True
    return function


def disable_dynamo_in_methods[T](cls: type[T]) -> type[T]:
    for attribute in vars(cls).values():
        if isinstance(attribute, types.FunctionType):
            disable_dynamo(attribute)
    return cls


class _InterceptedMethod:
    """A method's replacement. It compares equal to the original, which is a key in `__torch_function__` tables."""

    def __init__(self, owner: type, name: str, wrapper: Function) -> None:
        self._original = getattr(owner, name)
        functools.update_wrapper(self, self._original)
        self._owner, self._name, self._wrapper = owner, name, wrapper
        disable_dynamo(type(self).__call__)

    def __call__(self, instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(instance, functools.partial(self._original, instance, *args, **kwargs))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __eq__(self, other: object) -> bool:
        return self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._owner, self._name)
