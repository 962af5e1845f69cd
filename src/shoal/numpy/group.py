"""`shoal.Group`, the public API of the NumPy frontend."""

import concurrent.futures
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from shoal.comm import deferred_close, objects
from shoal.comm.communicator import Communicator, get_message_plan
from shoal.comm.native_methods import FrontendBase, create_native_method
from shoal.comm.request import raise_if_exception
from shoal.core.call import Steps, parse_integer
from shoal.core.dtypes import BYTE
from shoal.core.errors import Error
from shoal.numpy import operations, slow_path
from shoal.numpy.arrays import convert_dtype
from shoal.numpy.future import wrap_request
from shoal.runtime.membership import fault_tolerance

RowCounts = Sequence[int] | None
Op = str | Callable[[np.ndarray, np.ndarray], Any]

_MAX_GROUP_NAME_LENGTH = 100
_PROBE_PLAN = get_message_plan("probe", BYTE)


def native_method[F: Callable[..., Any]](function: F) -> F:
    """Replace a method whose body is one call on `self._comm` with a compiled one, which needs no Python frame."""
    return create_native_method(function, "_comm", wrap_request)


class Probed(NamedTuple):
    """The result of `Group.probe`: the sender's rank, the tag and the length of a message that has not been received.

    `length` counts elements, or the bytes of an object's pickle.
    """

    source: int
    tag: int
    length: int


class Group(FrontendBase):
    """Ranks that make the same collective calls in the same order. Get one from `shoal.init`, `spawn` or `split`.

    `rank` is this process's number in the group, from 0 to `size - 1`. Any thread may call a group, but it cannot be
    pickled or used in a forked child. As a context manager, it closes on exit.

    Parameters that the collectives share:
        x: A NumPy array with any strides, any object that exports a CPU buffer or DLPack, or a scalar, which counts as
            one row. Its dtype, and its shape after axis 0, must be the same on every rank.
        out: A writable array for the result, with the dtype of `x` and any shape with the result's number of
            elements. It may overlap `x`.
        op: "sum", "avg", "prod", "min", "max", "band", "bor", "bxor", or an elementwise function of two arrays that
            keeps the dtype. Operands are in rank order, but a named op first reduces within each host.
        root: The rank that has the input or receives the result. Every rank passes the same value.
        counts: The number of rows (the length of axis 0) of each rank's block, or None if all blocks are equal.

    An invalid argument raises `TypeError` or `ValueError` and changes no buffer. If only some ranks reject a
    collective, that is a mismatch. A call on a closed group raises `shoal.Error`. These subclasses of `shoal.Error`
    fail the group, so that later collectives and messages raise too:
        CallMismatch: The ranks made different calls, or a message does not fit its buffer.
        RankDied: A rank that the call needs was killed, exited or closed the group.
        RankStalled: A rank made no progress for `timeout` seconds.
        Deadlock: Ranks wait for each other in a cycle.
        Revoked: A rank has called `shrink`.
    """

    __module__ = "shoal"
    # Every attribute is a slot, because CPython specializes (speeds up) method calls only while `__dict__` is unused.
    __slots__ = ("__dict__", "__weakref__", "_async_proxy", "_finalizer", "_split_indices", "rank", "size")
    _comm: Communicator
    _async_proxy: "Group"  # `submit` calls a collective on this object, which then returns a request
    _split_indices: Iterator[int]  # numbers this rank's calls of `split`

    def __init__(self, comm: Communicator) -> None:
        self._attach_communicator(comm, itertools.count())
        comm.bind_frontend(partial(slow_path.make_call, comm))
        self._finalizer = deferred_close.close_when_collected(self, comm)

    def _attach_communicator(self, comm: Communicator, split_indices: Iterator[int]) -> None:
        self.rank, self.size = comm.rank, comm.size
        self._async_proxy = Group.__new__(Group)
        for group in self, self._async_proxy:
            group._comm = comm
            group._is_native_enabled = True  # lets the native methods skip their Python bodies
            group._split_indices = split_indices
        self._async_proxy._is_async = True

    @property
    def timeout(self) -> float:
        """The seconds for which a call waits for a rank that makes no progress."""
        return self._comm.timeout

    @property
    def ranks(self) -> tuple[int, ...]:
        """The global rank of each rank of the group, which no `split` or `shrink` changes."""
        return self._comm.ranks

    # `run_array_collective` takes (operation, x, out, send counts, receive counts), and then any op and root.
    @native_method
    def barrier(self) -> None:
        """Wait until every rank has called `barrier`. See `Group` for the errors."""
        return self._comm.run_array_collective(operations.barrier, None, None, None, None)

    @native_method
    def all_reduce[X](self, x: X, op: Op = "sum", out: Any = None) -> X:
        """Reduce every rank's `x` with `op` into `out`, or into `x` if `out` is None, and return that array.

        A scalar `x` with no `out` returns a scalar of its type. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.all_reduce, x, out, None, None, op)

    @native_method
    def reduce[X](self, x: X, op: Op = "sum", root: int = 0, out: Any = None) -> X:
        """Reduce every rank's `x` with `op` into the `out` of rank `root`, or into its `x` if `out` is None.

        Every rank returns `out`, or `x` if `out` is None, but only the root's array changes. A scalar `x` with no `out`
        returns a scalar of its type. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.reduce, x, out, None, None, op, root)

    @native_method
    def scan[X](self, x: X, op: Op = "sum", out: Any = None) -> X:
        """Reduce the `x` of ranks 0 to this one, inclusive, with `op` into `out`, or into `x` if `out` is None.

        Return that array, or a scalar for a scalar `x` with no `out`. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.scan, x, out, None, None, op)

    @native_method
    def broadcast[X](self, x: X, root: int = 0) -> X:
        """Overwrite `x` with the `x` of rank `root`, and return `x`.

        A scalar `x` returns the root's value. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.broadcast, x, None, None, None, root)

    @native_method
    def all_gather(self, x: Any, out: Any = None, counts: RowCounts = None) -> Any:
        """Concatenate every rank's `x` along axis 0, and return the result: `out`, or a new array if `out` is None.

        `counts[r]` is the row count of rank r's `x`. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.all_gather, x, out, None, counts)

    @native_method
    def gather(self, x: Any, out: Any = None, root: int = 0, counts: RowCounts = None) -> Any:
        """Concatenate every rank's `x` along axis 0 on rank `root`. `counts[r]` is the row count of rank r's `x`.

        Return `out`, or a new array if `out` is None, on the root, and None on the other ranks. See `Group` for the
        parameters and errors.
        """
        return self._comm.run_array_collective(operations.gather, x, out, None, counts, root)

    @native_method
    def scatter(self, x: Any, out: Any = None, root: int = 0, counts: RowCounts = None) -> Any:
        """Split the `x` of rank `root` along axis 0, and return this rank's block: `out`, or else a new array.

        Rank r receives `counts[r]` rows. The other ranks pass `x=None` and an `out`, or an `x` of the root's shape and
        dtype. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.scatter, x, out, counts, None, root)

    @native_method
    def reduce_scatter(self, x: Any, op: Op = "sum", out: Any = None, counts: RowCounts = None) -> Any:
        """Reduce every rank's `x` with `op`, split the result along axis 0, and return this rank's block.

        Rank r receives `counts[r]` rows, in `out` or else in a new array. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.reduce_scatter, x, out, counts, None, op)

    @native_method
    def all_to_all(self, x: Any, out: Any = None, counts: RowCounts = None, out_counts: RowCounts = None) -> Any:
        """Send block r of `x` to rank r, and return the received blocks in rank order, in `out` or else a new array.

        This rank sends `counts[r]` rows to rank r, and receives `out_counts[r]` rows from it. `counts` needs
        `out_counts`, or an `out` that divides into equal blocks. See `Group` for the parameters and errors.
        """
        return self._comm.run_array_collective(operations.all_to_all, x, out, counts, out_counts)

    @native_method
    def broadcast_object(self, obj: Any = None, root: int = 0) -> Any:
        """Return a copy, made with pickle, of the `obj` of rank `root`. The other ranks' `obj` is ignored.

        Raise pickle's error if `obj` cannot be pickled. See `Group` for the other errors.
        """
        return self._comm.run_object_collective(obj, "broadcast", root)

    @native_method
    def all_gather_object(self, obj: Any) -> list[Any]:
        """Return a list of copies, made with pickle, of every rank's `obj`, in rank order.

        Raise pickle's error if `obj` cannot be pickled. See `Group` for the other errors.
        """
        return self._comm.run_object_collective(obj, "all_gather", None)

    @native_method
    def gather_object(self, obj: Any, root: int = 0) -> list[Any] | None:
        """Return a list of copies of every rank's `obj`, in rank order, on rank `root`, and None on the other ranks.

        Raise pickle's error if `obj` cannot be pickled. See `Group` for the other errors.
        """
        return self._comm.run_object_collective(obj, "gather", root)

    @native_method
    def scatter_object(self, objs: Sequence[Any] | None = None, root: int = 0) -> Any:
        """Return a copy, made with pickle, of item `rank` of the `objs` of rank `root`. Other ranks' `objs` is ignored.

        Raise `ValueError` unless the root's `objs` has `size` items. See `Group` for the other errors.
        """
        return self._comm.run_object_collective(objs, "scatter", root)

    def split(self, color: Any, key: int = 0) -> "Group | None":
        """Return the group of the ranks that pass an equal `color`, ordered by the integer `key` and then by rank.

        Every rank must call it. `color` is any picklable value, and `color=None` returns None. The new group inherits
        `timeout`. See `Group` for the errors.
        """
        comm = self._comm
        try:
            split_arguments = color, parse_integer(key, "key"), next(self._split_indices)
            all_gather = objects.make_all_gather_steps(comm.builder, split_arguments, "split")
        except Exception as error:
            comm.reject_call(error)
            raise
        steps = _make_split_steps(comm, color, all_gather)
        if self._is_async:
            return comm.start_steps(steps, lambda request: raise_if_exception(request.value))
        return raise_if_exception(comm.run_steps(steps))

    def shrink(self) -> "Group":
        """Close this group, and return a new group of its surviving ranks, in their old order.

        Every survivor must call it. It first fails this group on every rank, so that no call stays blocked.
        Raise `shoal.Error` if this group is closed.
        """
        fault_tolerance.revoke(self._comm)
        survivors = Group(fault_tolerance.shrink(self._comm))
        self._comm.close()
        return survivors

    def agree(self, flag: object) -> bool:
        """Return whether `flag` is true on every live rank. Each of them must call it, and gets the same result.

        It works in a failed group too. Raise `shoal.Error` if the group is closed.
        """
        return bool(fault_tolerance.agree(self._comm, bool(flag)).flag)

    @native_method
    def send(self, x: Any, to: int, tag: int = 0) -> None:
        """Send the array `x` to rank `to`, with an integer `tag` below 2**63 in magnitude.

        Return once `x` may be changed. Above 256 KiB, that is after a receive has matched the message. Messages with
        the same sender and tag arrive in order. See `Group` for the errors.
        """
        return self._comm.run_array_message(operations.send, x, to, tag)

    @native_method
    def recv(self, x: Any, source: int | None = None, tag: int | None = 0) -> int:
        """Receive the oldest message from rank `source` with `tag` into the array `x`, and return the sender's rank.

        `source=None` matches any rank, and `tag=None` any tag. Raise `CallMismatch` unless the message has the dtype
        and the number of elements of `x`. See `Group` for the other errors.
        """
        return self._comm.run_array_message(operations.recv, x, source, tag)

    @native_method
    def isend(self, x: Any, to: int, tag: int = 0) -> concurrent.futures.Future[None]:
        """Start `send(x, to, tag)`, and return a future of None. Leave `x` unchanged until the future is done.

        Invalid arguments raise at once. The future raises the other errors, which `Group` lists.
        """
        return wrap_request(self._comm.start_array_message(operations.send, x, to, tag))

    @native_method
    def irecv(self, x: Any, source: int | None = None, tag: int | None = 0) -> concurrent.futures.Future[int]:
        """Start `recv(x, source, tag)`, and return a future of the sender's rank. It can be cancelled until matched.

        Invalid arguments raise at once. The future raises the other errors, which `Group` lists.
        """
        return wrap_request(self._comm.start_array_message(operations.recv, x, source, tag))

    def probe(self, source: int | None = None, tag: int | None = 0) -> Probed:
        """Wait for a message from rank `source` with `tag`, and return `(source, tag, length)` without receiving it.

        `source=None` matches any rank, and `tag=None` any tag. `length` counts elements. See `Group` for the errors.
        """
        request = self._comm.start_message(_PROBE_PLAN, None, source, tag)
        return Probed(request.wait_for_value(), request.tag, request.nbytes // max(1, request.itemsize))

    def send_object(self, obj: Any, to: int, tag: int = 0) -> None:
        """Send a copy of `obj`, made with pickle, to rank `to` with the integer `tag`, for `recv_object` to receive.

        Raise pickle's error if `obj` cannot be pickled. See `Group` for the other errors.
        """
        objects.send_object(self._comm, obj, to, tag)

    def recv_object(self, source: int | None = None, tag: int | None = 0) -> Any:
        """Return the oldest object that rank `source` has sent with `send_object` and `tag`.

        `source=None` matches any rank, and `tag=None` any tag. See `Group` for the errors.
        """
        return objects.recv_object(self._comm, source, tag)

    def submit[X](self, collective: Callable[..., X], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[X]:
        """Start `collective(*args, **kwargs)`, as in `world.submit(world.all_reduce, x)`, and return its future.

        Submitted and blocking calls run in call order. Leave the arrays unchanged until the future is done. Raise
        `TypeError` unless `collective` is a collective or the `split` of this group. Invalid arguments raise at once,
        and the future raises the other errors, which `Group` lists.
        """
        function = getattr(collective, "__func__", None)
        if function not in _COLLECTIVES or collective.__self__ is not self:  # type: ignore[attr-defined]
            raise TypeError(f"submit takes a collective of this group, such as its all_reduce, not {collective!r}")
        return wrap_request(function(self._async_proxy, *args, **kwargs))

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> np.ndarray:
        """Return an uninitialized array of `shape` and `dtype` that the ranks on this host read without a copy.

        This call is local. Below 8 KiB, the array is an ordinary one. Raise `TypeError` if `dtype` holds objects, and
        `shoal.Error` if the group is closed.
        """
        dtype, lengths = np.dtype(dtype), np.empty(shape, dtype=[]).shape  # elements of 0 bytes need no memory
        convert_dtype(dtype)  # raises for a dtype that holds objects
        return np.ndarray(lengths, dtype, self._comm.allocate(math.prod(lengths) * dtype.itemsize))

    def describe(self) -> str:
        """Return a one-line description of the transport that this group's calls use."""
        return self._comm.describe()

    def close(self) -> None:
        """Complete the pending calls, then leave the group. Groups that were split from it stay open.

        Unmatched receives fail with `RuntimeError`. Closing a closed group has no effect.
        """
        self._close(abort=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._close(abort=error is not None and not (isinstance(error, SystemExit) and not error.code))

    def __repr__(self) -> str:
        return f"<shoal.Group {self._comm.name!r}, rank {self.rank} of {self.size}>"

    def __reduce__(self) -> str:
        raise TypeError("a shoal.Group belongs to one process, so it cannot be pickled or copied")

    def _close(self, abort: bool) -> None:
        self._comm.close(abort)
        self._finalizer.detach()


_COLLECTIVES = {
    *(Group.barrier, Group.all_reduce, Group.reduce, Group.scan, Group.broadcast, Group.all_gather, Group.gather),
    *(Group.scatter, Group.reduce_scatter, Group.all_to_all, Group.broadcast_object, Group.all_gather_object),
    *(Group.gather_object, Group.scatter_object, Group.split),
}


def _make_split_steps(comm: Communicator, color: Any, all_gather: Steps[list[Any]]) -> Steps[Group | Error | None]:
    """Yield the steps of a split. `all_gather` returns each rank's color, key and number of earlier splits."""
    colors, keys, split_indices = zip(*(yield from all_gather), strict=True)
    if color is None:
        return None
    local_color = colors[comm.rank]
    group_ranks = [rank for rank in range(comm.size) if colors[rank] is local_color or colors[rank] == local_color]
    group_ranks.sort(key=keys.__getitem__)
    name = f"{comm.name}/{colors[group_ranks[0]]}"[-_MAX_GROUP_NAME_LENGTH:]
    try:
        return Group(comm.create_subgroup(group_ranks, "split", name, comm.timeout, split_indices[group_ranks[0]]))
    except Error as error:  # every rank of the subgroup gets it. Raising it here would fail the parent group too.
        return error
