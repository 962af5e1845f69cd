"""Protection of pending calls against the reallocation or release of their tensors' memory.

A request has raw addresses, which a transport may be using at any time, so it keeps its storages alive. But
`share_memory_` and `resize_` replace the allocation of a storage (move it), as does a write after a copy-on-write
clone. shoal intercepts those functions and searches the pending requests there, so a call pays nothing for the check.
"""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from shoal.comm.communicator import Communicator
from shoal.comm.queue import ALL_REQUESTS
from shoal.comm.request import CommRequest
from shoal.core import memory_views
from shoal.core.call import Steps
from shoal.torch.integration import private_api

staged_tensors: WeakKeyDictionary[Steps[None], list[Tensor]] = WeakKeyDictionary()
"""The tensors of each multi-step call, keyed by its generator, which reads their addresses only when it runs."""


class StorageGuard:
    """Replacements for torch's functions that move a storage. `get_communicators()` lists the groups to search."""

    def __init__(self, get_communicators: Callable[[], Iterable[Communicator]]) -> None:
        self._get_communicators = get_communicators

    def share_storage(self, storage: UntypedStorage, operation: Callable[[], Any]) -> Any:
        """Return `operation()`, which moves `storage` to shared memory unless it is there already."""
        requests = self._find_requests(storage)
        return _reallocate(storage, requests, operation) if requests and not storage.is_shared() else operation()

    def resize_storage(self, target: Tensor | UntypedStorage, operation: Callable[[], Any]) -> Any:
        """Return `operation()`, which resizes `target`, and may move its storage."""
        storage = private_api.get_storage(target) if isinstance(target, Tensor) else target
        if storage is None:
            return operation()
        requests = self._find_requests(storage)
        return _reallocate(storage, requests, operation) if requests and storage.resizable() else operation()

    def clone_lazily(self, lazy_clone: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """Return `lazy_clone(tensor)`, a copy-on-write clone, or an eager copy if a pending call uses its storage."""
        storage = private_api.get_storage(tensor)
        if storage is None or not self._find_requests(storage):
            return lazy_clone(tensor)
        return tensor.new_empty(0).set_(storage.clone(), tensor.storage_offset(), tensor.shape, tensor.stride())

    def _find_requests(self, storage: UntypedStorage) -> list[CommRequest]:
        """Return the pending requests that use `storage`, or [] unless `storage` is in host memory."""
        return [
            request
            for comm in self._get_communicators()
            if not comm.is_closed and comm.has_requests() and storage.device.type == "cpu"
            for request in (*comm.list_collectives(ALL_REQUESTS), *comm.list_messages(ALL_REQUESTS))
            if any(used_storage is storage for used_storage in _list_storages(request))
        ]


def _reallocate(storage: UntypedStorage, requests: list[CommRequest], operation: Callable[[], Any]) -> Any:
    """Return `operation()`, which may move `storage`. Retain the old allocation for `requests`, or wait for them."""
    forwarder = None
    if all(request.steps is None for request in requests):  # a multi-step call may read the addresses again
        with suppress(RuntimeError):  # torch cannot retain memory that it did not allocate, such as NumPy's
            forwarder = private_api.run_untraced(partial(_WriteForwarder, storage))
    if forwarder is None:
        for request in requests:
            CommRequest.wait(request)
        return operation()
    try:
        return operation()
    finally:
        forwarder.attach_requests(requests)


def _list_storages(request: CommRequest) -> list[Any]:
    """Return the storages of `request`. Each of its keepalive fields is None, a storage or a list of storages."""
    if (steps := request.steps) is not None:
        return [private_api.get_storage(tensor) for tensor in staged_tensors.get(steps, ())]
    owners = request.keepalive, request.output_keepalive
    return [storage for owner in owners for storage in (owner if isinstance(owner, list) else [owner])]


class _WriteForwarder:
    """Retains the current allocation of `storage`, and copies pending calls' writes to the next allocation."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = storage
        self._retained_bytes = storage.nbytes()  # the storage's smallest size so far
        self._view = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self._old_memory = memory_views.view_bytes(storage.data_ptr(), storage.nbytes())
        self._snapshot = self._old_memory.copy()  # the old allocation's contents that the new one already has
        self._lock = threading.RLock()
        self._clone = private_api.clone_lazily(self._view)  # keeps the old allocation when the storage moves

    def attach_requests(self, requests: list[CommRequest]) -> None:
        """If the storage has moved, forward writes before each of `requests` completes and before later collectives."""
        if private_api.get_storage_address(self._view) == private_api.get_storage_address(self._clone):
            del self._clone  # otherwise the next write would trigger a copy-on-write, and move the storage
            return
        new_memory = self._get_new_memory()
        self._snapshot[: len(new_memory)] = new_memory
        for request in requests:
            request.finish_hook = partial(self._finish_request, request.finish_hook)
        for comm in {request.comm for request in requests if not request.comm.is_closed}:
            comm.start_steps(self._forward_writes_in_order())
        self._forward_writes()  # for the requests that have completed meanwhile

    def _finish_request(self, previous_hook: Callable[[CommRequest], object] | None, request: CommRequest) -> None:
        if previous_hook:
            previous_hook(request)
        if not self._forward_writes():
            raise RuntimeError(
                f"a storage was resized from {len(self._old_memory)} to {self._retained_bytes} bytes while "
                f"{CommRequest.get_call(request)} was writing to it: wait for the call before resizing its tensors"
            )

    def _forward_writes_in_order(self) -> Steps[None]:
        """Forward the writes as a queued request that makes no call, so that later collectives read them."""
        self._forward_writes()
        yield from ()

    def _forward_writes(self) -> bool:
        """Copy the newly changed bytes to the new allocation. Return False if any lie beyond its end."""
        with self._lock:
            new_memory = self._get_new_memory()
            new_size = len(new_memory)
            old_contents = self._old_memory.copy()  # a transport may still be writing
            is_changed = old_contents != self._snapshot
            np.copyto(new_memory, old_contents[:new_size], where=is_changed[:new_size])
            self._snapshot[:new_size] = old_contents[:new_size]
            return not is_changed[new_size:].any()

    def _get_new_memory(self) -> np.ndarray:
        self._retained_bytes = min(self._retained_bytes, self._storage.nbytes())
        return memory_views.view_bytes(self._storage.data_ptr(), self._retained_bytes)
