"""`MPI.Op`: the predefined and user-defined reductions, on objects and on the elements of buffers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from shoal.core import dtypes
from shoal.mpi.constants import ERR_OP
from shoal.mpi.datatypes.buffer_spec import parse_typed_region
from shoal.mpi.datatypes.datatype import Datatype, DatatypeDefinition
from shoal.mpi.datatypes.memory import BYTE_DTYPE, buffer
from shoal.mpi.datatypes.region import Region, make_region
from shoal.mpi.errors import MPIError
from shoal.mpi.handle import MPIHandle, create_predefined_handle

type ArrayReducer = Callable[[np.ndarray, np.ndarray], np.ndarray]
MAX_UNPARTITIONED_BYTES = 1 << 20
"""The largest buffer that a user's op receives in one call. MPI allows partitioning any buffer, but programs assume
that small ones stay complete. The limit bounds memory use, because the reducing rank holds a copy from every rank."""


@dataclass(eq=False)
class OpDefinition:
    """The state of an `MPI.Op`. Only a user's op has a `user_function`."""

    name: str
    reduce_objects: Callable[[Any, Any], Any]
    reduce_arrays: ArrayReducer | None = None
    dtype_kinds: str = ""  # the values of NumPy's `dtype.kind` that `reduce_arrays` accepts
    kernel_op: str | None = None
    """The name of the equivalent op of shoal's reduction kernels, if there is one."""
    is_commutative: bool = True
    user_function: Callable[[Any, Any, Any], Any] | None = None


class BufferReduction(NamedTuple):
    """An op on packed elements, whose type is `dtype` for NumPy and `element_type` for shoal's calls.

    `kernel_op` names a compiled op, or is None to use `reduce_arrays`. `max_unpartitioned_bytes` is the largest buffer
    that must not be split among the ranks.
    """

    dtype: np.dtype
    element_type: dtypes.DType
    kernel_op: str | None
    reduce_arrays: ArrayReducer
    max_unpartitioned_bytes: int = 0

    def count_elements(self, region: Region) -> int:
        return region.nbytes // self.dtype.itemsize


class Op(MPIHandle):
    _error_class = ERR_OP

    @classmethod
    def Create(cls, function: Callable[[Any, Any, Any], Any], commute: bool = False) -> Self:
        if not callable(function):
            raise TypeError(f"function must be callable with (inbuf, inoutbuf, datatype), not {function!r}")
        definition = OpDefinition("a user's op", lambda x, y: function(x, y, None), user_function=function)
        definition.is_commutative = bool(commute)
        return cls._wrap(definition)

    def __call__(self, x: Any, y: Any, /) -> Any:
        if not self:
            raise ValueError("cannot call MPI.OP_NULL")
        return self._target.reduce_objects(x, y)

    def Is_commutative(self) -> bool:
        return self._checked_target.is_commutative

    is_commutative = property(Is_commutative)
    is_predefined = property(lambda self: not self or self._target.user_function is None)

    def Reduce_local(self, inbuf: Any, inoutbuf: Any) -> None:
        source, target, reduction = parse_operands(inbuf, inoutbuf, self)
        check_counts_match(source.element_count, target.element_count)
        if target.nbytes:
            result = reduction.reduce_arrays(source.pack().view(reduction.dtype), target.pack().view(reduction.dtype))
            target.unpack(result.view(BYTE_DTYPE))

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self.is_predefined:
            return super().__reduce__()
        return self.Create, (self._target.user_function, self._target.is_commutative)


def parse_operands(sendbuf: Any, recvbuf: Any, op: Op, block_count: int = 1) -> tuple[Region, Region, BufferReduction]:
    """Return the source of `block_count` blocks, the target and the reduction. The caller must check their counts."""
    source, send_type = parse_typed_region(sendbuf, writable=False, block_count=block_count)
    target, recv_type = parse_typed_region(recvbuf, writable=True)
    if send_type._target is not recv_type._target:
        raise ValueError(f"mismatch in send and receive datatypes: {send_type!r} and {recv_type!r}")
    return source, target, get_buffer_reduction(op, recv_type)


def check_counts_match(send_count: int, recv_count: int) -> None:
    if send_count != recv_count:
        raise ValueError(f"mismatch in send count {send_count} and receive count {recv_count}")


def get_buffer_reduction(op: Op, datatype: Datatype) -> BufferReduction:
    return _make_buffer_reduction(Op._unwrap(op, "op"), datatype._checked_target)


@lru_cache(256)
def _make_buffer_reduction(op: OpDefinition, datatype: DatatypeDefinition) -> BufferReduction:
    typemap = datatype.typemap
    if op.user_function:
        dtype = np.dtype(f"V{max(1, typemap.size)}")
        name = np.dtype(datatype.code).name if datatype.code else f"{typemap.size} bytes"
        reducer = _make_named_reducer(partial(_call_user_function, op.user_function, datatype), op.name)
        return BufferReduction(dtype, dtypes.DType(name, dtype.itemsize), None, reducer, MAX_UNPARTITIONED_BYTES)
    # A datatype that mixes predefined types gets the object dtype, which no op accepts.
    dtype = typemap.signature[0][0] if len(typemap.signature) == 1 else np.dtype(object)
    if dtype.names:
        dtype = np.dtype([(name, dtype[name]) for name in dtype.names])  # packed data has no padding
    elif dtype.kind == "S":  # MPI.CHAR, which MPI libraries reduce as an integer
        dtype = np.dtype(np.int8)
    if dtype.kind not in op.dtype_kinds or not op.reduce_arrays:
        raise MPIError(ERR_OP, f"MPI.{op.name} is not defined for {datatype.name or 'this derived datatype'}")
    element_type = dtypes.get_dtype(str(dtype), dtype.itemsize)
    kernel_op = None if element_type.family == "opaque" else op.kernel_op
    if dtype.kind == "b":
        kernel_op = _KERNEL_OPS_FOR_BOOL[op.name]
    return BufferReduction(dtype, element_type, kernel_op, _make_named_reducer(op.reduce_arrays, f"MPI.{op.name}"))


def _make_named_reducer(reducer: ArrayReducer, name: str) -> ArrayReducer:
    """Return a wrapper of `reducer` whose `__name__` is `name`, which the ranks compare to detect a mismatch."""
    wrapper: Any = partial(reducer)
    wrapper.__name__ = name
    return wrapper


def _call_user_function(function: Any, datatype: DatatypeDefinition, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Unpack copies of the packed `x` and `y`, call `function` on the copies, and return its output, packed."""
    typemap = datatype.typemap
    true_lb, true_ub = typemap.true_bounds
    origin_offset = max(0, -true_lb)
    nbytes = len(x) * typemap.extent
    memories = np.zeros((2, origin_offset + max(nbytes, nbytes - typemap.extent + true_ub)), BYTE_DTYPE)
    source, target = (make_region(memory, origin_offset, len(x), typemap) for memory in memories)
    source.unpack(x.view(BYTE_DTYPE))
    target.unpack(y.view(BYTE_DTYPE))
    function(*(buffer(memory[origin_offset : origin_offset + nbytes]) for memory in memories), Datatype._wrap(datatype))
    return target.pack().view(x.dtype)


def _define_logical_op(name: str, reduce_bools: Callable[[Any, Any], Any]) -> OpDefinition:
    def reduce_arrays(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return reduce_bools(x != 0, y != 0).astype(x.dtype)

    return OpDefinition(name, lambda x, y: reduce_bools(bool(x), bool(y)), reduce_arrays, "biu")


def _define_location_op(name: str, precedes: Callable[[Any, Any], Any]) -> OpDefinition:
    """Define an op on (value, index) pairs. It selects the value that `precedes` the other, then the lower index."""

    def reduce_objects(x: Any, y: Any) -> tuple[Any, Any]:
        (x_value, x_index), (y_value, y_index) = x, y
        selects_y = precedes(y_value, x_value) or (not precedes(x_value, y_value) and y_index < x_index)
        return (y_value, y_index) if selects_y else (x_value, x_index)

    def reduce_arrays(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        selects_y = precedes(y["value"], x["value"]) | (~precedes(x["value"], y["value"]) & (y["index"] < x["index"]))
        return np.where(selects_y, y, x)

    return OpDefinition(name, reduce_objects, reduce_arrays, "V")


_KERNEL_OPS_FOR_BOOL = {"LAND": "band", "LOR": "bor", "LXOR": "bxor"}
_DEFINITIONS = (
    # As in C, an overflow or an invalid operation neither warns nor raises, whatever the program's `np.seterr`.
    OpDefinition("SUM", operator.add, np.errstate(all="ignore")(np.add), "iufc", "sum"),
    OpDefinition("PROD", operator.mul, np.errstate(all="ignore")(np.multiply), "iufc", "prod"),
    OpDefinition("MAX", max, np.maximum, "iuf", "max"),
    OpDefinition("MIN", min, np.minimum, "iuf", "min"),
    OpDefinition("BAND", operator.and_, np.bitwise_and, "iu", "band"),
    OpDefinition("BOR", operator.or_, np.bitwise_or, "iu", "bor"),
    OpDefinition("BXOR", operator.xor, np.bitwise_xor, "iu", "bxor"),
    _define_logical_op("LAND", operator.and_),
    _define_logical_op("LOR", operator.or_),
    _define_logical_op("LXOR", operator.xor),
    _define_location_op("MAXLOC", operator.gt),
    _define_location_op("MINLOC", operator.lt),
    OpDefinition("REPLACE", lambda _, y: y, is_commutative=False),
    OpDefinition("NO_OP", lambda x, _: x, is_commutative=False),
)
OPS_BY_NAME = {op.name: create_predefined_handle(op.name, Op, op) for op in _DEFINITIONS}
OP_NULL = create_predefined_handle("OP_NULL", Op)
SUM = OPS_BY_NAME["SUM"]
