"""The types of the values in kernels (compiled functions). Each is one 64-bit word; only mypy checks types.

A structure class is a type too: it denotes a pointer to that structure. `typing.cast` converts between types.
"""

from typing import TYPE_CHECKING, Any, Self, overload

NULL: Any = 0  # the null pointer of every type

# Integers narrower than a word, for fields and for the results of C functions.
type Int32 = int
type UInt32 = int
type UInt16 = int
type UInt8 = int


class Address(int):
    """The address of untyped memory."""

    if TYPE_CHECKING:

        @overload
        def __sub__(self, other: Self) -> int: ...  # type: ignore[overload-overlap]
        @overload
        def __sub__(self, other: int) -> Self: ...
        def __sub__(self, other: int) -> int: ...
        def __add__(self, other: int) -> Self: ...


class Nanoseconds(int):
    """A duration, or a time on the monotonic clock."""

    if TYPE_CHECKING:

        def __add__(self, other: int) -> Self: ...
        def __sub__(self, other: int) -> Self: ...
        def __mul__(self, other: int) -> Self: ...
        def __rmul__(self, other: int) -> Self: ...


class StatusCode(int):
    """The result of a kernel that can raise or that makes progress. `constants` lists the values."""

    if TYPE_CHECKING:

        def __or__(self, other: int) -> Self: ...


class WordArray[T]:
    """A pointer to consecutive words, each of type T."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
        def __setitem__(self, index: int, value: T) -> None: ...


class StructArray[T]:
    """A pointer to consecutive structures of type T. Indexing gives a pointer to one of them."""

    if TYPE_CHECKING:

        def __getitem__(self, index: int) -> T: ...
