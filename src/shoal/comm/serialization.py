"""The wire format of Python objects, in the messages and collectives of the NumPy, MPI and torch interfaces.

A serialized object is a header, followed by the large buffers that its pickle leaves out of band (protocol 5), which
are not copied. Without buffers, the header is just the pickle. With them, it ends with their sizes and a
`layout.BufferTable`. That table ends with a zero byte and no pickle does, so the last byte identifies the format.
"""

import copyreg
import ctypes
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from shoal.kernels import layout, native

type SerializedObject = bytes | list[Any]
"""A header, or a list of a header and then each buffer as an array of bytes."""


class _Pickler(pickle.Pickler):
    """A subclass, so that an instance can have its own `reducer_override`."""


class Serializer(native.create_python_type(layout.SerializerStruct, "serializer_")):  # type: ignore[misc]
    """A reusable pickler, since creating one costs more than pickling a small object. Any thread may use it.

    Its native methods are in `kernels.objects.serializer_entries`.
    """

    def __init__(self) -> None:
        self.written_chunks: list[Any] = []
        self.buffers: list[np.ndarray] = []
        output_file = SimpleNamespace(write=self.written_chunks.append)
        pickler = _Pickler(output_file, protocol=5, buffer_callback=self.select_in_band)
        vars(pickler)["reducer_override"] = self.reduce_object
        self.dump, self.clear_memo = pickler.dump, pickler.clear_memo
        self.replace_memo = partial(setattr, pickler, "memo", {})
        self.reduce_array = _reduce_array
        self.loads, self.loads_keywords = pickle.loads, ("buffers",)

    def create_next_serializer(self) -> None:
        """Create the serializer that another thread, or a nested call, uses while this one is busy."""
        new_serializer = Serializer()
        self.next_serializer: Serializer = self.next_serializer or new_serializer  # another thread may have set it

    def handle_pickling_error(self, obj: Any, error: BaseException) -> bytes:
        """Pickle `obj` with cloudpickle if `error` may be due to an unsupported name or type. Else raise `error`."""
        if not isinstance(error, pickle.PicklingError | AttributeError | TypeError):
            raise error
        import cloudpickle

        return cloudpickle.dumps(obj, protocol=5)

    def resolve_per_rank_objects(self, objs: Any, rank_count: int) -> Sequence[Any]:
        """Return the argument `objs` of a scatter or an all-to-all as a list with an object for each rank."""
        if isinstance(objs, str | bytes | dict) or not hasattr(objs, "__iter__"):
            raise TypeError(f"objs must be a list with an object for each rank, not {type(objs).__name__}")
        objs = list(objs)
        if len(objs) != rank_count:
            raise ValueError(f"objs has {len(objs)} objects, but the group has {rank_count} ranks")
        return objs


def _reduce_array(array: np.ndarray) -> Any:
    """Return a `__reduce__` value for `array` that omits its dtype object, which costs more than copying 100 kB."""
    dtype = array.dtype
    is_native_numeric = dtype.isbuiltin == 1 and dtype.kind in "biufc"
    if is_native_numeric and array.flags.c_contiguous and array.size and np.ndarray not in copyreg.dispatch_table:
        return np.ndarray, (array.shape, dtype.char, pickle.PickleBuffer(array))
    return NotImplemented


def read_buffer_table(header: bytes) -> layout.BufferTable:
    return layout.BufferTable.from_buffer_copy(header, len(header) - ctypes.sizeof(layout.BufferTable))


def get_pickle(header: bytes) -> bytes:
    """Return `header` without its table of buffers."""
    return header if header[-1] else header[: read_buffer_table(header).pickle_bytes]


SERIALIZER = Serializer()
serialize_object: Callable[..., Any] = SERIALIZER.serialize_object
deserialize_object: Callable[[SerializedObject], Any] = SERIALIZER.deserialize_object
allocate_buffers: Callable[[bytes], SerializedObject] = SERIALIZER.allocate_buffers
