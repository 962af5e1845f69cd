"""Declaring a C structure once, with annotations that ctypes, mypy and the Numba-based compiler all read.

A field is 64 bits unless its annotation is a narrow integer, `Embedded[T]`, or `Annotated[array type, length]` for an
inline array. A field annotated with a structure class, or with its name in quotes, is a pointer.
"""

import ctypes
import inspect
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, get_args, get_origin

from shoal.kernels.layout.value_types import Int32, StructArray, UInt8, UInt16, UInt32

type Embedded[T] = T  # a structure stored by value, not as a pointer
type Owned[T] = T  # a strong reference to a Python object, or NULL, which Python reads as None

if TYPE_CHECKING:
    from _ctypes import _CData, _PyCStructType

    class Structure(_CData, metaclass=_PyCStructType):
        """`ctypes.Structure` without its `__getattr__`, so that mypy rejects a field that does not exist."""

        _fields_: ClassVar[list[tuple[str, Any]]]

        def __init__(self, *values: Any, **fields: Any) -> None: ...

else:
    Structure = ctypes.Structure

STRUCTURES: dict[str, type[Structure]] = {}  # by class name, to resolve quoted annotations
NARROW_INTEGERS = {Int32: ctypes.c_int32, UInt32: ctypes.c_uint32, UInt16: ctypes.c_uint16, UInt8: ctypes.c_uint8}
# A structure with Owned fields stores them first and pads them to this count, so one tp_traverse serves every type.
MAX_REFERENCE_FIELDS = 22


def structure[T: Structure](cls: type[T]) -> type[T]:
    """Lay out the annotated fields of `cls` in order, after those of its base class."""
    annotations = inspect.get_annotations(cls)
    owned_names = [name for name, annotation in annotations.items() if get_origin(annotation) is Owned]
    assert len(owned_names) <= MAX_REFERENCE_FIELDS, f"{cls.__name__} has {len(owned_names)} Owned fields"
    padding = [f"_unused{index}" for index in range(len(owned_names), MAX_REFERENCE_FIELDS)] if owned_names else []
    names = dict.fromkeys([*owned_names, *padding, *annotations])
    cls._fields_ = [(name, get_c_type(annotations.get(name, int))) for name in names]
    STRUCTURES[cls.__name__] = cls
    return cls


def get_offset(cls: type[Structure], field_name: str) -> int:
    return getattr(cls, field_name).offset


def get_c_type(annotation: Any) -> Any:
    if get_origin(annotation) is Embedded:
        return get_args(annotation)[0]
    if get_origin(annotation) is Annotated:
        array_type, length = get_args(annotation)
        return (get_args(array_type)[0] if get_origin(array_type) is StructArray else ctypes.c_int64) * length
    return NARROW_INTEGERS.get(annotation, ctypes.c_int64)
