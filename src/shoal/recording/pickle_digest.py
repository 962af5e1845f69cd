"""Hashing the value that a pickle holds, independently of addresses, shared references or hash order.

The pickle is loaded with a stub in place of every class and function, so none of the program's code runs.
"""

import io
import pickle
import pickletools
from collections.abc import Iterable
from functools import cache
from typing import Any, Self

import xxhash

_SCALAR_PROTOCOL = 5  # fixed, since digests are stored and pickle's default protocol depends on Python's version
_TORCH_STORAGE_PICKLE_COUNT = 5  # torch.save's legacy format has this many pickles before the storage's bytes


class _Stub:
    """The result of calling the class or function `name`, with the arguments, items and state from the pickle."""

    name = ""
    arguments: tuple[Any, ...]
    items: list[Any]
    mapping: dict[Any, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        stub = super().__new__(cls)
        stub.arguments, stub.items, stub.mapping = _remove_addresses(cls.name, args), [], kwargs
        return stub

    def __call__(self, *args: Any) -> "_Stub":
        return _Stub(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.items.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.mapping[key] = value

    def extend(self, items: Iterable[Any]) -> None:
        self.items += items


def _remove_addresses(name: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the `arguments` of the function `name`, without the addresses, IDs and set order of one process."""
    if name in ("builtins.set", "builtins.frozenset", "__builtin__.set", "__builtin__.frozenset"):
        return tuple([{_Stub(item) for item in items} for items in arguments])  # a `_Stub` is always hashable
    if name == "torch.storage._load_from_bytes":  # the pickles in `arguments[0]` contain the storage's address
        file = io.BytesIO(arguments[0])
        for _ in range(_TORCH_STORAGE_PICKLE_COUNT):
            list(pickletools.genops(file))
        return (file.read(),)
    if name.endswith(("._make_skeleton_class", "._make_skeleton_enum")):
        return arguments[:-2]  # omits cloudpickle's random class ID, and the unused argument after it
    return arguments


@cache
def _create_stub_class(name: str) -> type[_Stub]:
    return type("Stub", (_Stub,), {"name": name})


class _StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Stub]:
        return _create_stub_class(f"{module}.{name}")


def compute_pickle_digest(file: io.BytesIO, buffers: Iterable[Any] = ()) -> bytes:
    """Read one pickle from `file`, with the out-of-band `buffers`, and return the digest of its value."""
    return _compute_digest(_StubUnpickler(file, buffers=map(memoryview, buffers)).load(), digests={}, depth=0)


def _compute_digest(value: Any, digests: dict[int, bytes], depth: int) -> bytes:
    """Return the digest of `value`, at nesting level `depth`. `digests` caches each container's digest by `id`."""
    if isinstance(value, bytes | bytearray | memoryview):
        return xxhash.xxh3_64_digest(value)
    if isinstance(value, type):
        return xxhash.xxh3_64_digest(vars(value)["name"].encode(), seed=1)  # a class must not hash like bytes
    if not isinstance(value, list | tuple | set | frozenset | dict | _Stub):
        return xxhash.xxh3_64_digest(pickle.dumps(value, _SCALAR_PROTOCOL))
    if id(value) not in digests:
        digests[id(value)] = depth.to_bytes(8)  # the placeholder for a cyclic reference to `value`

        def compute_child_digests(children: Iterable[Any]) -> bytes:
            return b"".join([_compute_digest(child, digests, depth + 1) for child in children])

        if isinstance(value, _Stub):
            child_digests = [compute_child_digests([type(value), value.arguments, value.items, value.mapping])]
        elif isinstance(value, dict):
            child_digests = sorted(map(compute_child_digests, value.items()))
        elif isinstance(value, set | frozenset):
            child_digests = sorted(compute_child_digests([item]) for item in value)
        else:
            child_digests = [compute_child_digests(value)]
        digests[id(value)] = xxhash.xxh3_64_digest(b"".join([type(value).__name__.encode(), *child_digests]))
    return digests[id(value)]
