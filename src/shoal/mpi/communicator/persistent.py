"""The `*_init` collectives, whose requests repeat a nonblocking call with the arguments that they were created with.

MPI matches persistent collectives by the order of their creation, and lets each rank start them in any order. A shoal
communicator matches calls by the order of their start, so each persistent collective gets a duplicate communicator.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any

from shoal.comm import objects
from shoal.mpi.communicator import creation
from shoal.mpi.communicator.comm_handle import CommHandle
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.slow_path import PreparedCollective, validate_or_reject_call
from shoal.mpi.datatypes.buffer_spec import is_sequence
from shoal.mpi.datatypes.datatype import Datatype, convert_to_sequence
from shoal.mpi.datatypes.op import Op
from shoal.mpi.info import parse_hints
from shoal.mpi.request import Prequest, Request
from shoal.runtime.job import MAX_GROUPS

MAX_GROUPS_FOR_DUPLICATION = MAX_GROUPS // 2
"""With this many communicators open, a new request gets no duplicate, so that the program can still create its own."""


def make_persistent_collective(
    method: Callable[..., Request], prepare: Callable[..., PreparedCollective], *constants: Any
) -> Callable[..., Prequest]:
    """Return the `*_init` variant of the nonblocking collective `method`, with the extra parameter `info`.

    `prepare(rank_map, *arguments, *constants)` validates the arguments, as it does in `method`.
    """
    name = f"{method.__name__.removeprefix('I').capitalize()}_init"
    _, *parameters = inspect.signature(method).parameters.values()
    info_parameter = inspect.Parameter("info", inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
    signature = inspect.Signature([*parameters, info_parameter])

    def parse_arguments(context: CommContext, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        bound_arguments = signature.bind(*args, **kwargs)
        bound_arguments.apply_defaults()
        parse_hints(bound_arguments.arguments.pop("info"))  # only validates, because no hint has an effect
        arguments = [
            _copy_buffer_spec(value) if parameter_name.endswith("buf") else _copy_argument(value)
            for parameter_name, value in bound_arguments.arguments.items()
        ]
        if "buf" in signature.parameters:  # a broadcast's buffer is both `sendbuf` and `recvbuf`
            arguments.insert(0, arguments[0])
        prepare(context.rank_map, *arguments, *constants)
        return [prepare, *arguments, *constants]

    def create_request(self: CommHandle, *args: Any, **kwargs: Any) -> Prequest:
        context = self._context
        arguments = validate_or_reject_call(context.get_communicator(), parse_arguments, context, args, kwargs)
        return Prequest._from_starter(_PersistentCall(context, name, arguments).start, context.keepalive)

    return create_request


class _PersistentCall:
    """A collective on `parent` or its duplicate. The first `start` waits until every rank has created the request."""

    def __init__(self, parent: CommContext, name: str, arguments: list[Any]) -> None:
        """`arguments` are those of `CommContext.start_collective`."""
        self._parent, self._arguments = parent, arguments
        self._context: CommContext | None = None
        self._description = f"Start of persistent collective {next(parent.persistent_counter)}, {name}"
        self._duplication = parent.start_steps(_duplicate_if_below_limit(parent, name))

    def start(self) -> Any:
        if self._context is None:
            self._context = self._duplication.result() or self._parent
        if self._context is self._parent:  # this barrier turns different start orders into a CallMismatch
            barrier = self._parent.rank_map.builder.barrier(self._description)
            self._parent.get_communicator().start_call(barrier, None, None)
        return self._context.start_collective(*self._arguments)


def _duplicate_if_below_limit(parent: CommContext, name: str) -> creation.CreationSteps:
    """Return a duplicate of `parent`, or None if a rank has `MAX_GROUPS_FOR_DUPLICATION` communicators open."""
    is_below_limit = len(parent.get_communicator().process.groups) < MAX_GROUPS_FOR_DUPLICATION
    if not all((yield from objects.make_all_gather_steps(parent.rank_map.builder, is_below_limit, name))):
        return None
    duplicate = CommContext(parent.process_ids, parent.remote_process_ids, parent.topology)
    parent.persistent_duplicates.add(duplicate)
    return creation.try_open_child(parent, duplicate, name)


def _copy_buffer_spec(spec: Any) -> Any:
    """Copy the counts, displacements and datatypes in `spec`, but not its buffer."""
    if isinstance(spec, list | tuple) and spec:
        return [spec[0], *map(_copy_argument, spec[1:])]
    return spec


def _copy_argument(value: Any) -> Any:
    """Copy `value`, because a program may free its handles and overwrite its counts after creating a request."""
    if isinstance(value, Datatype | Op):
        return type(value)._wrap(value._target)  # a null handle is valid where the collective does not use it
    if isinstance(value, tuple):  # in a buffer specification, only a tuple means (counts, displacements)
        return tuple(map(_copy_argument, value))
    if is_sequence(value) and not isinstance(value, str):
        return list(map(_copy_argument, convert_to_sequence(value)))
    return operator.index(value) if hasattr(value, "__index__") else value
