"""NumPy views of memory that is known only by its address."""

from collections.abc import Sequence

import numpy as np


def get_address(buffer: np.ndarray | int) -> int:
    """Return the address of the first element of `buffer`, or `buffer` itself if it is an address."""
    return buffer if isinstance(buffer, int) else buffer.__array_interface__["data"][0]


def view_bytes(address: int, nbytes: int) -> np.ndarray:
    """Return a `uint8` view of the `nbytes` at `address`, which does not own the memory."""
    return np.asarray(ExternalMemory(address, nbytes)) if nbytes else np.empty(0, np.uint8)


def view_strided(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> np.ndarray:
    """Return a view of untyped elements at `address`, which does not own the memory. `strides` are in bytes."""
    memory = ExternalMemory(address, 0)
    memory.__array_interface__ |= {"shape": tuple(shape), "strides": tuple(strides), "typestr": f"|V{itemsize}"}
    return np.asarray(memory)


class ExternalMemory:
    """Exports the `nbytes` at `address` to NumPy. Every view keeps this object and `owner` alive."""

    def __init__(self, address: int, nbytes: int, writable: bool = True, owner: object = None) -> None:
        self._owner = owner
        self.__array_interface__ = {"data": (address, not writable), "shape": (nbytes,), "typestr": "|u1", "version": 3}
