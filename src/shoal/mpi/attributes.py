"""The name and the user-defined attributes of a communicator, a datatype or a window."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from shoal.mpi.constants import ERR_KEYVAL, KEYVAL_INVALID
from shoal.mpi.errors import MPIError


class KeyvalCallbacks(NamedTuple):
    copy_callback: Callable[[Any, int, Any], Any] | bool | None
    delete_callback: Callable[[Any, int, Any], None] | None


# A keyval (attribute key) stays here after `Free_keyval`, because existing attributes still need its callbacks.
_callbacks_by_keyval: dict[int, KeyvalCallbacks] = {}
_keyval_counter = itertools.count(100)  # above the predefined keyvals, such as MPI.TAG_UB


class AttributeMethods:
    """Methods for a handle whose `_checked_target`, the object that it refers to, has a `name` and `attributes`."""

    __slots__ = ()
    _checked_target: Any

    def Get_name(self) -> str:
        return self._checked_target.name

    def Set_name(self, name: str) -> None:
        self._checked_target.name = name

    name = property(lambda self: self.Get_name(), Set_name)

    @classmethod
    def Create_keyval(cls, copy_fn: Any = None, delete_fn: Any = None, nopython: bool = False) -> int:
        keyval = next(_keyval_counter)
        _callbacks_by_keyval[keyval] = KeyvalCallbacks(copy_fn, delete_fn)
        return keyval

    @classmethod
    def Free_keyval(cls, keyval: int) -> int:
        _get_callbacks(keyval)  # raises for an unknown `keyval`
        return KEYVAL_INVALID

    def Get_attr(self, keyval: int) -> Any:
        if keyval == KEYVAL_INVALID:
            raise MPIError(ERR_KEYVAL, "keyval is MPI.KEYVAL_INVALID")
        return self._checked_target.attributes.get(keyval)

    def Set_attr(self, keyval: int, attrval: Any) -> None:
        self.Delete_attr(keyval)
        self._checked_target.attributes[keyval] = attrval

    def Delete_attr(self, keyval: int) -> None:
        delete_callback = _get_callbacks(keyval).delete_callback
        attributes = self._checked_target.attributes
        if keyval in attributes:
            if delete_callback:
                delete_callback(self, keyval, attributes[keyval])
            attributes.pop(keyval, None)

    def _copy_attributes(self) -> dict[int, Any]:
        """Return the attributes for a duplicate of this object, as their copy callbacks determine.

        The value is copied unchanged if the callback is True or the keyval is predefined. It is omitted if the callback
        is None or False, or returns NotImplemented.
        """
        copies = {}
        for keyval, value in list(self._checked_target.attributes.items()):
            copy_callback = _callbacks_by_keyval[keyval].copy_callback if keyval in _callbacks_by_keyval else True
            if callable(copy_callback):
                value = copy_callback(self, keyval, value)
            if copy_callback and value is not NotImplemented:
                copies[keyval] = value
        return copies

    def _delete_attributes(self) -> None:
        for keyval in reversed(list(self._checked_target.attributes)):
            if keyval in _callbacks_by_keyval:
                self.Delete_attr(keyval)


def _get_callbacks(keyval: int) -> KeyvalCallbacks:
    if keyval not in _callbacks_by_keyval:
        raise MPIError(ERR_KEYVAL, f"keyval={keyval!r} was not returned by Create_keyval")
    return _callbacks_by_keyval[keyval]
