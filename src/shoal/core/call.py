"""The description of a call, and the argument checks that the NumPy, MPI and torch interfaces share.

A collective is described by the number of elements that this rank sends to each rank and receives from each. With a
reduction `op`, the received blocks are reduced in rank order. If `op` is None, they are concatenated.
"""

import operator
from collections.abc import Generator, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from shoal.core.dtypes import BYTE, OBJECT, DType, check_op

Counts = tuple[int, ...]
"""A number of elements for each rank of a group."""
MAX_TAG = 2**63 - 1
_MAX_REASON_LENGTH = 1000  # in characters, for the error text in a rejection
RENDEZVOUS_DETAIL = "the server address"
"""The `Call.detail` of shoal's own broadcasts of a server address. `shoal run --record` omits them."""


class Call(NamedTuple):
    """One rank's description of a collective. It holds no address, so it can be cached and reused."""

    kind: str  # the name of the collective, such as "all_reduce"
    dtype: DType
    send_counts: Counts
    recv_counts: Counts
    op: str | None = None
    root: int | None = None
    detail: str = ""
    """Any other argument that must be equal on every rank, formatted for an error message."""

    @property
    def has_per_rank_input(self) -> bool:
        """Whether each rank is sent its own block of the input, rather than the complete input."""
        return self.kind in {"scatter", "reduce_scatter", "all_to_all"}

    @property
    def is_in_place(self) -> bool:
        """Whether the call supports one buffer as both input and output, which then have equal lengths."""
        return self.kind in {"broadcast", "all_reduce", "reduce", "scan"}

    def __str__(self) -> str:
        if self.kind in ("barrier", "rejection"):
            return f"{self.kind}({self.detail})"
        root_field = "" if self.root is None else f"root={self.root}"
        if self.dtype == OBJECT:
            return f"{self.kind}({', '.join(filter(None, (self.detail, root_field)))})"
        count = sum(self.send_counts) if self.has_per_rank_input else max(self.send_counts)
        if self.kind in ("broadcast", "scatter") and not count:
            count = max(self.recv_counts)
        fields = (f"{self.dtype.name}[{count}]", self.op, root_field, self.detail)
        return f"{self.kind}({', '.join(filter(None, fields))})"


class MessageCall(NamedTuple):
    """A send or a receive of `length` elements. In a receive, a `peer` or a `tag` of None matches any.

    | kind | Semantics |
    |---|---|
    | send | Completes once its buffer may be modified |
    | ssend | Completes only once a receive has matched it |
    | recv | Receives a message of this dtype and length. Any other message fails the group |
    | recv_up_to | Receives a message of any dtype and length, truncated to the buffer |
    | probe | Completes once a message has arrived, and leaves it for a receive |
    | mprobe | Completes once a message has arrived, and reserves it for `Communicator.receive_matched` |
    """

    kind: str
    dtype: DType
    length: int
    peer: int | None
    tag: int | None

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def __str__(self) -> str:
        peer_parameter = "to" if self.kind.endswith("send") else "source"
        peer, tag = ("any" if value is None else value for value in (self.peer, self.tag))
        payload = "" if self.kind.endswith("probe") else f"{self.dtype.name}[{self.length}], "
        if self.dtype == OBJECT:
            payload = "an object, "
        return f"{self.kind.removesuffix('_up_to')}({payload}{peer_parameter}={peer}, tag={tag})"


class Concatenation(NamedTuple):
    """A collective's input or output that consists of several `parts`: addresses or arrays, with `element_counts`.

    Each part has `row_count` rows of equal length. The order is row 0 of every part, then row 1, and so on.
    """

    parts: list[Any]
    element_counts: list[int]
    itemsize: int
    row_count: int


Buffer = np.ndarray | bytes | bytearray | int | list[int] | Concatenation | None
"""An array with any strides, bytes, an address, the address of each rank's block, a `Concatenation`, or None.

An in-place call may be passed its buffer as the input, as the output or as both.
"""
type Steps[T] = Generator[tuple[Call, Buffer, Buffer] | tuple[Any, Any], Any, T]
"""A generator of one operation's calls. It yields each `(call, input, output)`, whose buffers live until it resumes.

For a collective of objects, it yields a `comm.plans.Plan` and the serialized objects, and is sent the received objects.
"""


def parse_integer(value: Any, parameter_name: str) -> int:
    """Return `value` as an `int`, or raise a `TypeError` that names the parameter."""
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{parameter_name} must be an integer, not {value!r}") from None


class CallBuilder:
    """Validates the arguments of `rank` in a group of `size`. A method named after a call returns its description."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._zero_counts = (0,) * size

    def check_rank(self, rank: Any, parameter_name: str) -> int:
        """Return `rank` as an `int`, or raise if the group has no such rank."""
        rank = parse_integer(rank, parameter_name)
        if not 0 <= rank < self.size:
            raise ValueError(
                f"{parameter_name}={rank} is out of range for a group of {self.size}: use 0 to {self.size - 1}"
            )
        return rank

    def compute_block_counts(
        self, row_count: int, row_length: int, counts: Iterable[Any] | None, counts_name: str, array_name: str
    ) -> Counts:
        """Return each rank's element count when `row_count` rows are split by `counts`, or evenly if it is None.

        `row_length` is in elements. `counts_name` and `array_name` are the parameters to name in an error.
        """
        if counts is None:
            if row_count % self.size:
                raise ValueError(
                    f"{array_name} has {row_count} rows, which {self.size} ranks cannot share evenly: "
                    f"pass {counts_name}"
                )
            return (row_count // self.size * row_length,) * self.size
        row_counts = self.check_counts(counts, counts_name)
        if sum(row_counts) != row_count:
            raise ValueError(
                f"{counts_name} {list(row_counts)} add up to {sum(row_counts)}, but {array_name} has {row_count} rows"
            )
        return tuple([count * row_length for count in row_counts])

    def check_counts(self, counts: Iterable[Any], parameter_name: str) -> Counts:
        """Return `counts` as a tuple, or raise unless it holds a non-negative integer for each rank."""
        try:
            checked_counts = tuple(map(operator.index, counts))
        except TypeError:
            raise TypeError(f"{parameter_name} must be a sequence of integers, not {counts!r}") from None
        if len(checked_counts) != self.size:
            raise ValueError(f"{parameter_name} has {len(checked_counts)} entries, but the group has {self.size} ranks")
        if min(checked_counts) < 0:
            raise ValueError(f"{parameter_name} must not be negative: {list(checked_counts)}")
        return checked_counts

    def barrier(self, detail: str = "") -> Call:
        return Call("barrier", BYTE, self._zero_counts, self._zero_counts, detail=detail)

    def rejection(self, error: BaseException) -> Call:
        """Build the placeholder for a call whose arguments raised `error`, so that later calls still match."""
        reason = (str(error).strip() or type(error).__name__).splitlines()[0][:_MAX_REASON_LENGTH]
        return Call("rejection", BYTE, self._zero_counts, self._zero_counts, detail=reason)

    def broadcast(self, dtype: DType, count: int, root: Any) -> Call:
        root = self.check_rank(root, "root")
        send_counts = (count,) * self.size if self.rank == root else self._zero_counts
        return Call("broadcast", dtype, send_counts, _make_root_counts(root, count, self.size), root=root)

    def all_gather(self, dtype: DType, count: int, recv_counts: Counts) -> Call:
        return self._check_local_block(Call("all_gather", dtype, (count,) * self.size, recv_counts))

    def gather(self, dtype: DType, count: int, recv_counts: Counts | None, root: int) -> Call:
        send_counts = _make_root_counts(root, count, self.size)
        return self._check_local_block(Call("gather", dtype, send_counts, recv_counts or self._zero_counts, root=root))

    def scatter(self, dtype: DType, send_counts: Counts | None, count: int, root: int) -> Call:
        recv_counts = _make_root_counts(root, count, self.size)
        return self._check_local_block(Call("scatter", dtype, send_counts or self._zero_counts, recv_counts, root=root))

    def all_to_all(self, dtype: DType, send_counts: Counts, recv_counts: Counts) -> Call:
        return self._check_local_block(Call("all_to_all", dtype, send_counts, recv_counts))

    def all_reduce(self, dtype: DType, count: int, op: Any) -> Call:
        check_op(op, dtype)
        return Call("all_reduce", dtype, (count,) * self.size, (count,) * self.size, op)

    def reduce(self, dtype: DType, count: int, op: Any, root: Any) -> Call:
        check_op(op, dtype)
        root = self.check_rank(root, "root")
        recv_counts = (count,) * self.size if self.rank == root else self._zero_counts
        return Call("reduce", dtype, _make_root_counts(root, count, self.size), recv_counts, op, root)

    def scan(self, dtype: DType, count: int, op: Any) -> Call:
        check_op(op, dtype)
        send_counts = (0,) * self.rank + (count,) * (self.size - self.rank)
        recv_counts = (count,) * (self.rank + 1) + (0,) * (self.size - self.rank - 1)
        return Call("scan", dtype, send_counts, recv_counts, op)

    def reduce_scatter(self, dtype: DType, send_counts: Counts, count: int, op: Any) -> Call:
        check_op(op, dtype)
        return self._check_local_block(Call("reduce_scatter", dtype, send_counts, (count,) * self.size, op))

    def send(self, dtype: DType, count: int, to: Any, tag: Any) -> MessageCall:
        return MessageCall("send", dtype, count, self.check_rank(to, "to"), _parse_tag(tag))

    def recv(self, dtype: DType, count: int, source: Any, tag: Any) -> MessageCall:
        tag = None if tag is None else _parse_tag(tag)
        return MessageCall("recv", dtype, count, None if source is None else self.check_rank(source, "source"), tag)

    def _check_local_block(self, call: Call) -> Call:
        """Return `call`, after checking the size of the block that this rank sends to itself, which no peer checks."""
        send_count, recv_count = call.send_counts[self.rank], call.recv_counts[self.rank]
        if send_count != recv_count:
            raise ValueError(
                f"this rank's own block has {send_count} elements in the input of {call.kind}, "
                f"but {recv_count} in the output"
            )
        return call


@lru_cache(1024)
def _make_root_counts(root: int, count: int, size: int) -> Counts:
    """Return `count` for `root`, and 0 for every other rank."""
    return (0,) * root + (count,) + (0,) * (size - root - 1)


def _parse_tag(tag: Any) -> int:
    tag = parse_integer(tag, "tag")
    if abs(tag) > MAX_TAG:
        raise ValueError(f"tag={tag} does not fit in 64 bits: its magnitude must be below 2**63")
    return tag
