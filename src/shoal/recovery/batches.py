"""`shoal.batches`: an endless iterator over a data loader, for the training loop `shoal.steps`.

After a rank's death, that loop returns to a snapshot of the program's state, which includes this iterator's position.
"""

import pickle
import random
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

import numpy as np

from shoal.core import environment
from shoal.recovery.state.graph import StateGraph
from shoal.recovery.state.kinds.handles import is_subclass
from shoal.recovery.state.kinds.instances import get_native_base
from shoal.recovery.state.kinds.resumable import Resumable
from shoal.recovery.state.process_state import HOOK_COUNTER, load_process_state, save_process_state
from shoal.recovery.state.traversal import Scope

# Snapshots omit a data set's larger containers and arrays as samples. A random generator's state is below both limits.
_MAX_CAPTURED_ITEM_COUNT = 1024
_MAX_CAPTURED_BYTES = 16 << 10
# They also omit instances of extension types, such as an Arrow table, unless one of these packages defines the type.
_CAPTURED_PACKAGES = ("builtins", "collections", "types", "functools", "_random", "numpy", "torch")
_END: Any = object()


class Batches[T](Resumable, Iterator[T]):
    """The result of `shoal.batches`. To resume, it restarts the epoch from a snapshot, and skips `index` batches."""

    def __init__(self, loader: Iterable[T]) -> None:
        if not isinstance(loader, Iterable) or isinstance(loader, Iterator):
            raise TypeError(
                f"loader is an object of class {type(loader).__qualname__}, expected a DataLoader or another iterable "
                "that starts again at each iter()"
            )
        if not getattr(loader, "in_order", True):
            raise ValueError("loader has in_order=False, so its order depends on timing: expected in_order=True")
        self.epoch = 0
        """The zero-based epoch of the latest batch."""
        self.index = 0
        """The number of batches of `epoch` so far, including those for which the loader raised an exception."""
        self._failed_indexes: tuple[int, ...] = ()
        self._loader = loader
        self._iterator: Iterator[T] = iter(())
        # Without SHOAL_RESPAWN no dead rank is replaced, so no snapshot is needed.
        self._state_graphs = _create_state_graphs(loader) if environment.get_count("SHOAL_RESPAWN") else []
        self._epoch_snapshot = b""
        _instances.add(self)

    def __next__(self) -> T:
        if (batch := self._load_batch()) is _END:
            if self.index:
                self.epoch, self.index, self._failed_indexes = self.epoch + 1, 0, ()
            self._close_iterator()
            self._epoch_snapshot = self._capture_loader()
            self._iterator = self._start_epoch()
            if (batch := self._load_batch()) is _END:
                raise ValueError(f"the loader of shoal.batches has no batch in epoch {self.epoch}, expected at least 1")
        self.index += 1
        return batch

    def _load_batch(self) -> T:
        """Return the epoch's next batch, or `_END`. A `DataLoader` that raises has consumed a batch too."""
        try:
            return next(self._iterator, _END)
        except Exception:
            self._failed_indexes += (self.index,)
            self.index += 1
            raise

    def _save_position(self) -> tuple[dict[str, Any], bytes]:
        snapshot = self._epoch_snapshot if self.index else self._capture_loader()
        return {"epoch": self.epoch, "index": self.index, "_failed_indexes": self._failed_indexes}, snapshot

    def _resume_position(self, attributes: dict[str, Any], data: bytes) -> None:
        vars(self).update(attributes, _epoch_snapshot=data)
        self._close_iterator()
        for graph, snapshot in zip(self._state_graphs, pickle.loads(data), strict=True):
            graph.restore_snapshot(snapshot)
        if self.index:
            self._iterator = self._start_epoch()
        for index in range(self.index):
            try:
                next(self._iterator, _END)
            except Exception:
                if index not in self._failed_indexes:
                    raise

    def _capture_loader(self) -> bytes:
        """Return pickled snapshots of the loader, each of which includes the global random generators."""
        return pickle.dumps([graph.take_snapshot(known_blobs={}) for graph in self._state_graphs])

    def _start_epoch(self) -> Iterator[T]:
        loader = self._loader
        dataset, *samplers = (getattr(loader, name, None) for name in ("dataset", "sampler", "batch_sampler"))
        components = [loader, dataset, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)]
        for component in {id(item): item for item in components if hasattr(item, "set_epoch")}.values():
            component.set_epoch(self.epoch)  # type: ignore[union-attr]
        if is_subclass(type(dataset), "torch.utils.data", "IterableDataset") and not getattr(loader, "num_workers", 0):
            return _IsolatedRngIterator(loader)
        return iter(loader)

    def _close_iterator(self) -> None:
        """Stop the loader's workers. Persistent workers would retain their RNG states from one epoch to the next.

        The garbage collector must not do this: it closes the workers' queues first, and then waits 5 s for each worker.
        """
        self._iterator = iter(())
        for loader in (self._loader, *getattr(self._loader, "__dict__", {}).values()):
            if getattr(loader, "__dict__", {}).get("persistent_workers"):
                vars(loader)["_iterator"] = None


_instances: WeakSet[Batches[Any]] = WeakSet()


def batches[T](loader: Iterable[T]) -> Batches[T]:
    """Return an endless iterator over the epochs of `loader`, a `DataLoader` or another restartable iterable.

    Pass the iterator to `shoal.steps`, and a recovery resumes it at the same batch, with the same shuffling and
    augmentation. Its attribute `epoch` is the epoch of the latest batch, and `index` counts that epoch's batches so
    far. Each epoch starts with `set_epoch` on the loader, its samplers and its data set, if they have that method.

    Raise `TypeError` if `loader` is an iterator or is not iterable, and `ValueError` if it has `in_order=False`.
    `next` raises `ValueError` if an epoch has no batch.
    """
    return Batches(loader)


def get_loader_ids() -> set[int]:
    """Return the `id` of each loader that a `Batches` restores, and that a snapshot must therefore exclude."""
    return {id(instance._loader) for instance in _instances}


def _create_state_graphs(loader: Any) -> list[StateGraph]:
    """Return the object graphs to snapshot: the data set without its samples, and the rest of `loader`."""
    dataset = getattr(loader, "dataset", loader)
    return [
        StateGraph(Scope([dataset], is_excluded=_is_sample_data, is_best_effort=True)),
        StateGraph(Scope([loader], is_excluded=lambda value: value is dataset, is_best_effort=True)),
    ]


def _is_sample_data(value: Any) -> bool:
    if isinstance(value, list | tuple | str | bytes | dict | set | deque):
        return len(value) > _MAX_CAPTURED_ITEM_COUNT
    is_tensor = is_subclass(type(value), "torch", "Tensor")
    if is_tensor or isinstance(value, np.ndarray):
        return (value.numel() if is_tensor else value.size) * value.itemsize > _MAX_CAPTURED_BYTES
    return get_native_base(type(value)).__module__.partition(".")[0] not in _CAPTURED_PACKAGES


class _IsolatedRngIterator[T](Iterator[T]):
    """Iterates over `loader` with a separate state of the global random generators, as a worker process would.

    An `IterableDataset` may draw random numbers, which must not depend on the draws of the training steps.
    """

    def __init__(self, loader: Iterable[T]) -> None:
        import torch

        python_seed, numpy_seed = random.getrandbits(64), np.random.randint(1 << 32, dtype=np.uint32)
        torch_seed = int(torch.randint(1 << 62, ()))
        self._inactive_states = _save_rng_states()
        try:
            random.seed(python_seed)
            np.random.seed(numpy_seed)
            torch.default_generator.manual_seed(torch_seed)
            self._iterator = iter(loader)
        finally:
            self._swap_rng_states()

    def __next__(self) -> T:
        self._swap_rng_states()
        try:
            return next(self._iterator)
        finally:
            self._swap_rng_states()

    def _swap_rng_states(self) -> None:
        active_states = _save_rng_states()
        load_process_state(self._inactive_states)
        self._inactive_states = active_states


def _save_rng_states() -> dict[str, bytes]:
    """Return the states of the CPU's global generators. Swapping torch's hook counter too would repeat hook IDs."""
    return {name: state for name, state in save_process_state().items() if name not in (HOOK_COUNTER, "torch.cuda")}
