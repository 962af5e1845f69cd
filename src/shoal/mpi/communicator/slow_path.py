"""The slow path of a call: validate the arguments in Python, cache a plan, and make the call.

A plan is a call's validated description, with which the compiled argument decoder runs similar calls without Python.
`Steps` is a generator of collective calls, which the communicator runs consecutively.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.comm.communicator import Communicator
from shoal.core.call import Buffer, Call, Steps
from shoal.mpi.communicator import plan_caching
from shoal.mpi.communicator.rank_map import RankMap


class DirectCall(NamedTuple):
    """A collective that is a single call on the program's own memory, so that its plan can be cached."""

    call: Call
    source: Buffer
    target: Buffer


type PreparedCollective = DirectCall | Steps[None]


def run_slow_path(comm: Communicator, rank_map: RankMap, is_async: bool, arguments: list[Any]) -> Any:
    """Make the call with `arguments`, and return its request if `is_async`.

    `arguments[0]` is a `MessageOperation`, or a function from `(rank_map, *arguments[1:])` to a `PreparedCollective`.
    """
    operation = arguments[0]
    if not callable(operation):
        return operation.run(comm, rank_map, is_async, arguments)
    comm.check_open()
    prepared = validate_or_reject_call(comm, operation, rank_map, *arguments[1:])
    if type(prepared) is not DirectCall:
        return comm.start_steps(prepared) if is_async else comm.run_steps(prepared)
    if not rank_map.is_inter:  # the decoder does not support intercommunicators
        plan_caching.cache_collective_plan(comm, arguments, prepared.call)
    return comm.start_call(*prepared) if is_async else comm.run_call(*prepared)


def validate_or_reject_call(comm: Communicator, validate: Callable[..., Any], *arguments: Any) -> Any:
    """Return `validate(*arguments)`, which validates the arguments of a collective.

    If it raises, enqueue a placeholder, so that the peers' pending collective does not match this rank's next one.
    """
    try:
        return validate(*arguments)
    except Exception as error:
        comm.reject_call(error)
        raise
