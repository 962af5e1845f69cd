"""The collectives on Python objects, with mpi4py's arguments and `MPI.pickle`.

On an intercommunicator, each collective is an all-to-all in which a rank sends None to the ranks of its own group.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from shoal.comm.communicator import Communicator
from shoal.mpi.communicator.context import CommContext
from shoal.mpi.communicator.slow_path import validate_or_reject_call
from shoal.mpi.constants import PROC_NULL, ROOT
from shoal.mpi.datatypes.op import Op
from shoal.mpi.datatypes.pickling import CustomPickle, pickle
from shoal.mpi.errors import check_length

type ReduceFunction = Callable[[Any, Any], Any]


def broadcast_object(context: CommContext, obj: Any, root: int) -> Any:
    if context.is_inter:
        return scatter_objects(context, [obj] * context.rank_map.peer_count, root)
    comm = context.get_communicator()
    root = _resolve_root(context, root)
    return comm.run_object_collective(_wrap_object(comm, obj) if root == context.rank else None, "broadcast", root)


def scatter_objects(context: CommContext, objs: Iterable[Any] | None, root: int) -> Any:
    comm = context.get_communicator()
    if context.is_inter and root in (ROOT, PROC_NULL):
        all_to_all_objects(context, objs if root == ROOT else None)
        return None
    root_rank = _resolve_root(context, root)
    if context.is_inter:
        return all_to_all_objects(context, None)[root_rank - context.first_peer_rank]
    items = validate_or_reject_call(comm, _wrap_objects, objs, context.size) if root_rank == comm.rank else None
    return comm.run_object_collective(items, "scatter", root_rank)


def gather_objects(context: CommContext, obj: Any, root: int, description: str = "objects") -> list[Any] | None:
    """Gather each rank's `obj` on `root`. If `description` differs between ranks, they raise `CallMismatch`."""
    comm = context.get_communicator()
    if context.is_inter and root in (ROOT, PROC_NULL):
        received = all_to_all_objects(context, None)
        return received if root == ROOT else None
    root_rank = _resolve_root(context, root)
    if context.is_inter:
        all_to_all_objects(context, [obj if peer == root_rank else None for peer in context.rank_map.peer_ranks])
        return None
    return comm.run_object_collective(_wrap_object(comm, obj), "gather", root_rank, description)


def all_gather_objects(context: CommContext, obj: Any, description: str = "objects") -> list[Any]:
    if context.is_inter:
        return all_to_all_objects(context, [obj] * context.rank_map.peer_count)
    comm = context.get_communicator()
    return comm.run_object_collective(_wrap_object(comm, obj), "all_gather", None, description)


def all_to_all_objects(context: CommContext, objs: Iterable[Any] | None) -> list[Any]:
    comm = context.get_communicator()
    peers = context.rank_map.peer_ranks
    items = [None] * comm.size
    items[peers.start : peers.stop] = validate_or_reject_call(comm, _wrap_objects, objs, len(peers))
    return comm.run_object_collective(items, "all_to_all", None)[peers.start : peers.stop]


def neighbor_all_to_all_objects(context: CommContext, objs: Iterable[Any] | None) -> list[Any]:
    """Send `objs` along the outgoing edges, as one list per rank. Return an object for each incoming edge."""
    comm = context.get_communicator()
    sources, destinations = context.rank_map.get_neighbors()
    incoming_edges, outgoing_edges = context.rank_map.group_edges_by_rank()
    items = validate_or_reject_call(comm, _wrap_objects, objs, len(destinations))
    items_by_rank = [[items[edge] for edge in edges] for edges in outgoing_edges]
    received = comm.run_object_collective(items_by_rank, "all_to_all", None)
    objects_by_edge: dict[int, Any] = {}
    for edges, received_objects in zip(incoming_edges, received, strict=True):
        objects_by_edge.update(zip(edges, received_objects, strict=True))
    return [objects_by_edge.get(edge) for edge in range(len(sources))]


def reduce_objects(context: CommContext, obj: Any, op: ReduceFunction, root: int) -> Any:
    function, description = validate_or_reject_call(context.get_communicator(), _resolve_op, "reduce", op)
    operands = gather_objects(context, obj, root, description)
    return functools.reduce(function, operands) if operands else None


def all_reduce_objects(context: CommContext, obj: Any, op: ReduceFunction) -> Any:
    """Reduce on rank 0 and broadcast the result, so that the total work is linear in the rank count.

    A tree would change the order in which `op` is applied. On two ranks, one all-gather costs no more, so each rank
    reduces by itself. Rank 0 broadcasts `(result, error)`, so that every rank raises an exception of `op`.
    """
    if context.size <= 2 or context.is_inter:
        return reduce_object_prefix(context, obj, op, "allreduce")
    comm = context.get_communicator()
    function, description = validate_or_reject_call(comm, _resolve_op, "allreduce", op)
    operands = gather_objects(context, obj, 0, description)
    if operands is None:  # on every rank but 0
        result, op_error = comm.run_object_collective(None, "broadcast", 0, description)
        if op_error is not None:
            raise op_error
        return result
    try:
        result = functools.reduce(function, operands)
    except Exception as error:
        comm.run_object_collective((None, error), "broadcast", 0, description)
        raise
    comm.run_object_collective((_wrap_object(comm, result), None), "broadcast", 0, description)
    return result


def reduce_object_prefix(
    context: CommContext, obj: Any, op: ReduceFunction, call_name: str, rank_count: int | None = None
) -> Any:
    """Reduce, in rank order, the objects of the first `rank_count` ranks, or of all if `rank_count` is None."""
    function, description = validate_or_reject_call(context.get_communicator(), _resolve_op, call_name, op)
    operands = all_gather_objects(context, obj, description)[:rank_count]
    return functools.reduce(function, operands) if operands else None


def _resolve_root(context: CommContext, root: int) -> int:
    """Validate `root`, and return its rank in shoal's communicator, which has both groups of an intercommunicator."""
    if type(root) is int and 0 <= root < context.rank_map.peer_count:
        return context.first_peer_rank + root
    return validate_or_reject_call(context.get_communicator(), context.rank_map.resolve_root, root)


def _wrap_object(comm: Communicator, obj: Any) -> Any:
    """Return `obj`, or if `MPI.pickle` is customized, a wrapper that is serialized with its `dumps` and `loads`."""
    return obj if pickle._is_standard else validate_or_reject_call(comm, CustomPickle, obj)


def _wrap_objects(objs: Iterable[Any] | None, expected_count: int) -> list[Any]:
    if objs is None:
        return [None] * expected_count
    items = list(objs if pickle._is_standard else map(CustomPickle, objs))
    check_length("sendobj", items, expected_count, "destination")
    return items


def _resolve_op(call_name: str, op: ReduceFunction) -> tuple[ReduceFunction, str]:
    """Return the function of `op`, and a description of the call, which must be equal on all ranks."""
    if isinstance(op, Op):
        return op._checked_target.reduce_objects, f"objects for {call_name} by {op._target.name}"
    if not callable(op):
        raise TypeError(f"op must be an MPI.Op or a function of two objects, not {op!r}")
    return op, f"objects for {call_name} by a function"
