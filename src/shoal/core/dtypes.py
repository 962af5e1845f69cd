"""Element types, by the names that NumPy, ml_dtypes and torch share, and the reduction ops that each supports."""

from typing import Literal, NamedTuple

Family = Literal["bool", "int", "uint", "float", "complex", "opaque"]


class DType(NamedTuple):
    """An element type. An opaque one can be copied, but not reduced."""

    name: str
    itemsize: int
    family: Family = "opaque"
    content_name: str = ""
    """For raw bytes, the name of the numeric dtype they hold, or "". Only `--record` and `--check-finite` use it."""


_FLOAT8_LAYOUTS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
NUMERIC_DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("bool", 1, "bool"),
        *(DType(f"int{8 * size}", size, "int") for size in (1, 2, 4, 8)),
        *(DType(f"uint{8 * size}", size, "uint") for size in (1, 2, 4, 8)),
        *(DType(f"float8_{layout}", 1, "float") for layout in _FLOAT8_LAYOUTS),
        DType("bfloat16", 2, "float"),
        *(DType(f"float{8 * size}", size, "float") for size in (2, 4, 8)),
        *(DType(f"complex{8 * size}", size, "complex") for size in (4, 8, 16)),
    )
}
BYTE, INT64 = NUMERIC_DTYPES["uint8"], NUMERIC_DTYPES["int64"]
GPU_MESSAGE_HEADER = DType("GPU tensor", 1)
"""The type of the message that announces a GPU tensor, whose data is sent separately."""
OBJECT = DType("object", 1)
"""The type of a message that holds a pickle."""

OPS = ("sum", "avg", "prod", "min", "max", "band", "bor", "bxor")
OVERFLOWING_OPS = frozenset({"sum", "prod"})
"""The ops whose result may not fit in an integer dtype that holds every operand."""
_INTEGER_OPS = tuple(op for op in OPS if op != "avg")
_OPS_BY_FAMILY: dict[Family, tuple[str, ...]] = {
    "bool": _INTEGER_OPS,
    "int": _INTEGER_OPS,
    "uint": _INTEGER_OPS,
    "float": ("sum", "avg", "prod", "min", "max"),
    "complex": ("sum", "avg", "prod"),
}


def get_dtype(name: str, itemsize: int) -> DType:
    """Return the numeric dtype called `name`, or else an opaque one of `itemsize` bytes."""
    return NUMERIC_DTYPES.get(name) or DType(name, itemsize)


def check_op(op: object, dtype: DType) -> None:
    """Raise `ValueError` if `op` is unknown, and `TypeError` if it cannot reduce `dtype`."""
    if not isinstance(op, str) or op not in OPS:
        raise ValueError(f"unknown op {op!r}: use one of {', '.join(OPS)}")
    if dtype.family == "opaque":
        raise TypeError(f"cannot reduce dtype {dtype.name}: convert it to bool, an integer, a float or a complex type")
    if op not in _OPS_BY_FAMILY[dtype.family]:
        advice = f"use {', '.join(_OPS_BY_FAMILY[dtype.family])}" + (", or convert to floats" if op == "avg" else "")
        raise TypeError(f"op {op!r} is not defined for dtype {dtype.name}: {advice}")
