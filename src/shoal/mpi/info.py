"""`MPI.Info`: a dictionary of hints. shoal stores the hints, and uses only those for `Split_type` and `Spawn`."""

from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from shoal.mpi.constants import ERR_ARG, ERR_INFO, ERR_INFO_NOKEY
from shoal.mpi.errors import MPIError
from shoal.mpi.handle import MPIHandle, create_predefined_handle


class Info(MPIHandle, MutableMapping[str, str]):
    _error_class = ERR_INFO

    @classmethod
    def Create(cls, items: Mapping[str, str] | Iterable[tuple[str, str]] | None = None) -> Self:
        info = cls._wrap({})
        info.update(items or ())
        return info

    @classmethod
    def Create_env(cls, args: Any = None) -> Self:
        return cls.Create()

    def Dup(self) -> Self:
        return self.Create(self._checked_target)

    def Get(self, key: str) -> str | None:
        return self._checked_target.get(key)

    def Set(self, key: str, value: str) -> None:
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"the keys and values of an MPI.Info are strings, not {key!r} and {value!r}")
        self._checked_target[key] = value

    def Delete(self, key: str) -> None:
        if self._checked_target.pop(key, None) is None:
            raise MPIError(ERR_INFO_NOKEY, f"this MPI.Info has no key {key!r}")

    def Get_nkeys(self) -> int:
        return len(self._checked_target)

    def Get_nthkey(self, n: int) -> str:
        if not 0 <= n < self.Get_nkeys():
            raise MPIError(ERR_ARG, f"n={n} is out of range for an MPI.Info with {len(self)} keys")
        return list(self)[n]

    def copy(self) -> Self:
        return self.Dup() if self else type(self)()

    def keys(self) -> list[str]:  # type: ignore[override]
        return list(self._entries)

    def values(self) -> list[str]:  # type: ignore[override]
        return list(self._entries.values())

    def items(self) -> list[tuple[str, str]]:  # type: ignore[override]
        return list(self._entries.items())

    def popitem(self) -> tuple[str, str]:
        return self._entries.popitem()  # the last item, whereas `MutableMapping` removes the first

    @property
    def _entries(self) -> dict[str, str]:
        """The dictionary of hints, or an empty dictionary for a null handle."""
        return {} if self._target is None else self._target

    def __getitem__(self, key: str) -> str:
        return self._entries[key]

    __setitem__ = Set

    def __delitem__(self, key: str) -> None:
        del self._entries[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return (self.Create, (self.items(),)) if self._find_predefined() is None else super().__reduce__()


def parse_hints(info: Info | None) -> dict[str, str]:
    """Return a copy of the hints in the argument `info`."""
    if not isinstance(info, Info | None):
        raise TypeError(f"info must be an MPI.Info, not {type(info).__name__}")
    return {} if info is None else dict(info._entries)


INFO_NULL = create_predefined_handle("INFO_NULL", Info)
INFO_ENV = create_predefined_handle("INFO_ENV", Info, {})
