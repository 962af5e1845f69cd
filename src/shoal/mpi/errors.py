"""`MPI.Exception`, its subclasses for shoal's errors, and the errors for unsupported features and wrong lengths."""

import operator
from collections.abc import Callable, Iterable, Sized
from functools import total_ordering
from typing import Any, NoReturn

from shoal.core import errors
from shoal.mpi import constants
from shoal.mpi.constants import ERR_OTHER, ERR_PROC_FAILED, ERR_UNKNOWN, ERR_UNSUPPORTED_OPERATION, SUCCESS

PUBLIC_MODULE_NAME = "shoal.mpi.MPI"
"""The `__module__` of the public classes, for tracebacks and for pickle."""
REAL_MPI_ADVICE = "run the program on a real MPI, with mpirun or with `shoal run --real-mpi4py`"

_ERROR_NAMES = {code: f"MPI_{name}" for name, code in vars(constants).items() if name.startswith(("ERR_", "SUCCESS"))}


def Get_error_class(errorcode: int) -> int:
    return errorcode if errorcode in _ERROR_NAMES else ERR_UNKNOWN


def Get_error_string(errorcode: int) -> str:
    return _ERROR_NAMES[Get_error_class(errorcode)]


@total_ordering
class MPIError(RuntimeError):
    """`MPI.Exception`, which compares and hashes as its error code."""

    ranks: tuple[int, ...] = ()
    """The global ranks that caused the error. Empty if this rank passed an invalid argument."""
    error_code = ERR_OTHER

    def __init__(self, ierr: int = SUCCESS, reason: str = "", /) -> None:
        super().__init__(ierr, reason)
        self.error_code = operator.index(ierr)

    def Get_error_code(self) -> int:
        return self.error_code

    def Get_error_class(self) -> int:
        return Get_error_class(self.error_code)

    def Get_error_string(self) -> str:
        return str(self)

    error_class = property(Get_error_class)
    error_string = property(Get_error_string)

    def __str__(self) -> str:
        name, reason = Get_error_string(self.error_code), self.args[1]
        return f"{name}: {reason}" if reason else name

    def __int__(self) -> int:
        return self.error_code

    def __bool__(self) -> bool:
        return self.error_code != SUCCESS

    def __hash__(self) -> int:
        return hash(self.error_code)

    def __eq__(self, other: object) -> bool:
        return self.error_code == other

    def __lt__(self, other: Any) -> bool:
        return self.error_code < other


MPIError.__module__, MPIError.__name__, MPIError.__qualname__ = PUBLIC_MODULE_NAME, "Exception", "Exception"


class UnsupportedOperation(MPIError, NotImplementedError):
    """A feature that shoal does not support. mpi4py raises `NotImplementedError` for a missing feature."""


class ConvertedError(errors.Error, MPIError):
    """A `shoal.Error` that is also an `MPI.Exception`."""

    def __init__(self, message: str, ranks: Iterable[int] = (), failure: Any = None) -> None:
        self.args = (message,)
        self.ranks, self.failure = tuple(ranks), failure

    __str__ = RuntimeError.__str__


_ERROR_CODES = {
    **dict.fromkeys([errors.Error, errors.RankStalled, errors.Deadlock], ERR_OTHER),
    errors.RankDied: ERR_PROC_FAILED,
    errors.CallMismatch: constants.ERR_NOT_SAME,
    errors.Revoked: constants.ERR_REVOKED,
}
_CONVERTED_CLASSES = {
    base: type(base.__name__, (ConvertedError, base), {"error_code": code}) for base, code in _ERROR_CODES.items()
}
globals().update({subclass.__name__: subclass for subclass in _CONVERTED_CLASSES.values()})  # pickle imports by name


def convert_error(error: errors.Error) -> ConvertedError:
    """Return a copy of `error` that is an instance of both `type(error)` and `MPI.Exception`."""
    if isinstance(error, ConvertedError):
        return error
    converted_error = _CONVERTED_CLASSES.get(type(error), _CONVERTED_CLASSES[errors.Error])("")
    converted_error.args = error.args
    vars(converted_error).update(vars(error))
    return converted_error


def check_length(parameter: str, values: Sized, expected_length: int, item_name: str) -> None:
    if len(values) != expected_length:
        raise ValueError(f"{parameter} has {len(values)} items, expected {expected_length}: one for each {item_name}")


def make_unsupported_error(feature: str, alternative: str = "") -> UnsupportedOperation:
    advice = f"{alternative}, or {REAL_MPI_ADVICE}" if alternative else REAL_MPI_ADVICE
    return UnsupportedOperation(ERR_UNSUPPORTED_OPERATION, f"shoal.MPI does not support {feature}: {advice}")


def make_unsupported_function(feature: str, alternative: str = "") -> Callable[..., NoReturn]:
    """Return a function or method that accepts any arguments and raises `UnsupportedOperation`."""

    def raise_unsupported(*_: Any, **__: Any) -> NoReturn:
        raise make_unsupported_error(feature, alternative)

    return raise_unsupported
