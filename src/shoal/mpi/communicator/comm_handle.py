"""The base class of `MPI.Comm` and of the mixins that define its methods."""

from collections.abc import Callable
from typing import Any, Self

from shoal.comm.native_methods import create_native_method
from shoal.mpi.communicator.context import ENTRY_NAMES, CommContext
from shoal.mpi.constants import ERR_COMM
from shoal.mpi.errors import MPIError
from shoal.mpi.handle import MPIHandle
from shoal.mpi.request import wrap_request


class NullContext:
    """The context of a null `MPI.Comm`. Any use raises, so that no method needs to check for a null handle."""

    def __getattr__(self, name: str) -> Any:
        raise MPIError(ERR_COMM, "this MPI.Comm is null, or has been freed")


NULL_CONTEXT: Any = NullContext()


class CommHandle(MPIHandle):
    """A handle to a `CommContext`. `_context` is that context, or `NULL_CONTEXT` in a null handle."""

    _error_class = ERR_COMM
    _context: CommContext

    @classmethod
    def _wrap(cls, target: CommContext | None) -> Self:
        handle = super()._wrap(target)
        handle._context = target or NULL_CONTEXT
        return handle

    def _clear_target(self) -> None:
        self._target, self._context = None, NULL_CONTEXT


def native_method[F: Callable[..., Any]](function: F) -> F:
    """Return a native equivalent of `function`, whose body is one call of a `_context` method in `ENTRY_NAMES`."""
    return create_native_method(function, "_context", wrap_request, CommHandle, ENTRY_NAMES)
