"""`MPI.Pickle`, and `MPI.pickle`, the instance that the lower-case methods use and that a program may customize."""

import os
import pickle as standard_pickle
from collections.abc import Callable, Iterable
from typing import Any

from shoal.comm.serialization import serialize_object
from shoal.mpi.datatypes.memory import buffer

_DEFAULT_PROTOCOL = int(os.environ.get("MPI4PY_PICKLE_PROTOCOL", standard_pickle.HIGHEST_PROTOCOL))
_DEFAULT_THRESHOLD_BYTES = int(os.environ.get("MPI4PY_PICKLE_THRESHOLD", 256 << 10))


class Pickle:
    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        self._dumps: Callable[..., bytes] = dumps or standard_pickle.dumps
        self.loads: Callable[..., Any] = loads or standard_pickle.loads
        self._is_standard = self._dumps is standard_pickle.dumps and self.loads is standard_pickle.loads
        self.PROTOCOL, self.THRESHOLD = protocol, threshold

    @property
    def PROTOCOL(self) -> int | None:
        """The pickle protocol. If it is None, a custom `dumps` is called without a protocol argument."""
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        self._protocol = _DEFAULT_PROTOCOL if protocol is None and self._dumps is standard_pickle.dumps else protocol
        # `serialize_object` is faster for arrays. Its message is a standard pickle, which a program may `Recv` itself.
        is_default = self._is_standard and self._protocol == 5
        self._serialize: Callable[[Any], Any] = serialize_object if is_default else self.dumps

    @property
    def THRESHOLD(self) -> int:
        """The minimum size in bytes of a buffer that `dumps_oob` returns out of band."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = _DEFAULT_THRESHOLD_BYTES if threshold is None else threshold

    def dumps(self, obj: Any) -> bytes:
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[buffer]]:
        buffers = []

        def collect_if_large(memory: standard_pickle.PickleBuffer) -> bool:
            if memory.raw().nbytes < self._threshold:
                return True  # the pickler then writes the buffer in band
            buffers.append(buffer(memory.raw()))
            return False

        return self._dumps(obj, max(5, self._protocol or _DEFAULT_PROTOCOL), buffer_callback=collect_if_large), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        return self.loads(data, buffers=buffers)


class CustomPickle:
    """A wrapper of `MPI.pickle.dumps(obj)`, which the standard unpickler loads with `MPI.pickle.loads`."""

    def __init__(self, obj: Any) -> None:
        self._data = pickle.dumps(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_custom_pickle, (self._data,)


def _load_custom_pickle(data: bytes) -> Any:
    return pickle.loads(data)


pickle = Pickle()
