"""Key-value stores, through which ranks communicate before they share memory or a transport."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class StoreConnectionError(Exception):
    """The connection to the store's server was lost."""


class StaleStoreError(StoreConnectionError):
    """The server closed before the rank that runs it had joined, so it probably served that rank's previous group."""


class Store:
    """A non-blocking store in which each key is written once. This base class stores nothing."""

    def set_if_absent(self, key: str, text: str) -> str:
        """Store `text` under `key` unless `key` already has a value. Return the resulting value of `key`."""
        return text

    def get(self, key: str) -> str | None:
        return None

    def get_exited_ranks(self) -> dict[int, str]:
        """Return a description of the exit of each rank whose process the launcher has reaped."""
        return {}

    def try_connect(self) -> bool:
        """Try once to connect to the server, if there is one. No other method works until a call has returned True."""
        return True

    def reset_connection(self) -> bool:
        """Discard a lost connection, and return whether `try_connect` can reconnect."""
        return False


class PrefixStore(Store):
    """The keys of `store` that start with `prefix`."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix

    def set_if_absent(self, key: str, text: str) -> str:
        return self._store.set_if_absent(self._prefix + key, text)

    def get(self, key: str) -> str | None:
        return self._store.get(self._prefix + key)

    def get_exited_ranks(self) -> dict[int, str]:
        return self._store.get_exited_ranks()


class TorchStore(Store):
    """Adapts a `torch.distributed.Store`, or any object with its methods."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set_if_absent(self, key: str, text: str) -> str:
        with _convert_torch_errors():
            return self._store.compare_set(key, "", text).decode()

    def get(self, key: str) -> str | None:
        with _convert_torch_errors():
            return self._store.get(key).decode() if self._store.check([key]) else None


@contextmanager
def _convert_torch_errors() -> Iterator[None]:
    try:
        yield
    except getattr(sys.modules.get("torch.distributed"), "DistError", ()) as error:
        raise StoreConnectionError(str(error).partition("\n")[0]) from error
