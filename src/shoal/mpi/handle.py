"""The base class of the handles of MPI's opaque objects, and the registry of the predefined handles."""

import itertools
import operator
import os
from typing import Any, ClassVar, NoReturn, Self

from shoal.mpi.constants import ERR_ARG
from shoal.mpi.errors import PUBLIC_MODULE_NAME, MPIError, make_unsupported_error
from shoal.runtime import mpi_libraries
from shoal.runtime.bootstrap import launchers


def reject_c_handle(*_: Any) -> NoReturn:
    raise make_unsupported_error("handles for C or Fortran code, such as parallel h5py, petsc4py or mpi4jax")


class MPIHandle:
    """A reference to an MPI object, which is called the target. A null handle has no target, and is false.

    Calling a handle class with a handle, as in `MPI.Comm(comm)`, returns an equal handle with the same target.
    """

    __slots__ = ("__weakref__", "_target")  # compiled code reads `_target` by its slot offset
    _target: Any
    _error_class: ClassVar[int] = ERR_ARG
    """The MPI error class that is raised when a null handle is used."""
    _handle_class: ClassVar[type["MPIHandle"]]
    """The ancestor of this class that derives directly from `MPIHandle`, such as `Comm` for `Cartcomm`."""
    _owns_integer_handle = True
    """Whether `Free` invalidates the result of `toint`. False if an equal handle stays valid after that call."""

    def __init_subclass__(cls) -> None:
        if MPIHandle in cls.__bases__:
            cls._handle_class = cls

    def __new__(cls, handle: "MPIHandle | None" = None) -> Self:
        if handle is not None and not isinstance(handle, cls._handle_class):
            raise TypeError(f"expecting an MPI.{cls._handle_class.__name__}, not {type(handle).__name__}")
        return cls._wrap(None if handle is None else handle._target)

    @classmethod
    def _wrap(cls, target: Any) -> Self:
        handle = object.__new__(cls)
        handle._target = target
        return handle

    @property
    def _checked_target(self) -> Any:
        """The target. Raise `MPI.Exception` if this handle is null."""
        if self._target is None:
            raise MPIError(self._error_class, f"this MPI.{self._handle_class.__name__} is null, or has been freed")
        return self._target

    @classmethod
    def _unwrap(cls, handle: object, parameter: str) -> Any:
        """Return the target of `handle`, which the program passed as `parameter`. Raise if it has another class."""
        if not isinstance(handle, cls._handle_class):
            raise TypeError(f"{parameter} must be an MPI.{cls._handle_class.__name__}, not {handle!r}")
        return handle._checked_target

    def Free(self) -> None:
        if name := _predefined_names_by_id.get(id(self)):
            raise MPIError(self._error_class, f"MPI.{name} is predefined, and cannot be freed")
        key = self._get_integer_key()
        owns_integer = key in _integers_by_key and self._owns_integer_handle and self._find_predefined() is None
        self._release_target(self._checked_target)
        if owns_integer:
            release_integer(key)
        self._clear_target()

    def free(self) -> None:
        """Like `Free`, but a null or predefined handle is not an error."""
        if self and self._find_predefined() is None:
            self.Free()
        elif id(self) not in _predefined_names_by_id:
            self._clear_target()

    def _clear_target(self) -> None:
        self._target = None

    def _release_target(self, target: Any) -> None:
        """Release the resources of `target`, when this handle is freed."""

    def _find_predefined(self) -> "MPIHandle | None":
        """Return the predefined handle that is equal to this one, if there is one."""
        return _predefined_by_target.get((self._handle_class, id(self._target)))

    def __bool__(self) -> bool:
        return self._target is not None

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, self._handle_class):
            return NotImplemented
        return self._target is other._target

    def __reduce__(self) -> str | tuple[Any, ...]:
        if id(self) in _predefined_names_by_id:
            return _get_predefined_handle, (_predefined_names_by_id[id(self)],)
        if (predefined := self._find_predefined()) is None:
            raise ValueError(f"cannot pickle an MPI.{type(self).__name__}, which is valid only in this process")
        return type(self), (predefined,)

    def __repr__(self) -> str:
        name = _predefined_names_by_id.get(id(self._find_predefined()), f"{type(self).__name__} at {id(self):#x}")
        return f"<{PUBLIC_MODULE_NAME}.{name}>"

    def toint(self) -> int:
        """Return an integer that identifies the target in this process until `Free`. It is not a valid C handle."""
        key = self._get_integer_key()
        if key not in _integers_by_key:
            _check_no_real_mpi()
            integer = _integers_by_key.setdefault(key, next(_unused_integers))
            _handles_by_integer[integer] = self._retain_for_integer()
        return _integers_by_key[key]

    @classmethod
    def fromint(cls, arg: int, /) -> Self:
        """Return a handle that is equal to the one whose `toint()` was `arg`."""
        handle = _handles_by_integer.get(operator.index(arg))
        if not isinstance(handle, cls._handle_class):
            reason = f"{arg} is not the integer of an existing MPI.{cls._handle_class.__name__}"
            raise MPIError(cls._error_class, reason)
        return handle._copy_as(type(handle) if isinstance(handle, cls) else cls)

    py2f = toint
    handle = property(toint)
    f2py = fromhandle = fromint

    def _get_identity(self) -> object:
        """Return the object that this handle and all equal handles refer to."""
        return self._target

    def _get_integer_key(self) -> tuple[type, int]:
        return self._handle_class, id(self._get_identity())

    def _retain_for_integer(self) -> Self:
        """Return the handle that keeps the target alive while the result of `toint` is valid."""
        return self._copy_as(type(self))

    def _copy_as[H: MPIHandle](self, handle_class: type[H]) -> H:
        """Return an equal handle of `handle_class`, with the same instance attributes."""
        copy = handle_class._wrap(self._target)
        vars(copy).update(vars(self))
        return copy


_predefined_by_name: dict[str, MPIHandle] = {}
_predefined_names_by_id: dict[int, str] = {}
_predefined_by_target: dict[tuple[type, int], MPIHandle] = {}
"""The predefined handles, by their `_handle_class` and the `id` of their target."""
_integers_by_key: dict[tuple[type, int], int] = {}
"""The results of `toint`, by `_get_integer_key()`."""
_handles_by_integer: dict[int, MPIHandle] = {}
_unused_integers = itertools.count(1 << 24)  # neither MPICH nor Open MPI accepts such a Fortran handle


def create_predefined_handle[H: MPIHandle](name: str, handle_class: type[H], target: Any = None) -> H:
    """Create and register the handle `MPI.<name>`."""
    handle = handle_class._wrap(target)
    _predefined_by_name[name] = handle
    _predefined_names_by_id[id(handle)] = name
    _predefined_by_target.setdefault((handle_class._handle_class, id(target)), handle)
    return handle


def release_integer(key: tuple[type, int]) -> None:
    """Invalidate the result of `toint`, if any, of the handles whose `_get_integer_key()` is `key`."""
    _handles_by_integer.pop(_integers_by_key.pop(key, 0), None)


def _check_no_real_mpi() -> None:
    """Raise if a library has loaded a real MPI, because the program may pass the result of `toint` to that MPI.

    Do not raise under an MPI launcher, where shoal may have loaded that MPI as its transport.
    """
    if mpi_libraries.find_mpi_libraries(os.getpid()) and not launchers.has_mpi_launcher():
        reject_c_handle()


def _get_predefined_handle(name: str) -> MPIHandle:
    return _predefined_by_name[name]
