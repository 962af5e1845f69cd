"""Selection of the `Kind` for a class: the strategy that captures and restores its instances in a snapshot.

A handle, such as a lock, belongs to the process and is not captured. An opaque object has state that is inaccessible.
"""

import inspect
import io
import sys
import threading
import types
import weakref
from typing import Any

import numpy as np

from shoal.recovery.state.kinds import wrappers
from shoal.recovery.state.kinds.arrays import ArrayKind
from shoal.recovery.state.kinds.handles import ClassKind, FunctionKind, HandleKind, OpaqueKind, ThreadLocalKind
from shoal.recovery.state.kinds.instances import (
    KINDS_BY_NATIVE_BASE,
    InstanceKind,
    ParallelModuleKind,
    WeakContainerKind,
    get_native_base,
    is_hashed_by_value,
    read_attributes,
)
from shoal.recovery.state.kinds.reduced import ReducedKind, WeakReferenceKind
from shoal.recovery.state.kinds.resumable import Resumable, ResumableKind
from shoal.recovery.state.memory import Allocation, AllocationKind
from shoal.recovery.state.nodes import MISSING, PICKLE_STATE, STATE_DICT, Kind, StateProtocol

_SCALAR_TYPES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_NUMPY_SCALAR_TYPES = (np.number, np.bool_, np.character, np.datetime64, np.dtype)
_HANDLE_TYPES = (
    type(MISSING),
    types.ModuleType,
    types.CodeType,
    types.MappingProxyType,
    property,
    *weakref.ProxyTypes,
    *map(type, ({}.keys(), {}.values(), {}.items())),
)
_KINDS_BY_BASE: dict[Any, type[Kind]] = {
    type: ClassKind,
    types.FunctionType: FunctionKind,
    Allocation: AllocationKind,
    type(np.ma.masked): ReducedKind,  # a singleton array, whose pickle retains its identity
    np.ndarray: ArrayKind,
    Resumable: ResumableKind,
    threading.local: ThreadLocalKind,
    (weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet): WeakContainerKind,
    _HANDLE_TYPES: HandleKind,
}
# Prefixes of the qualified names of opaque classes and of handle classes. They apply to subclasses too.
_OPAQUE_PREFIXES = (
    *("threading.Thread", "queue.", "_queue.", "subprocess.", "torch.Script"),
    *(f"multiprocessing.{name}." for name in ("process", "queues", "sharedctypes", "shared_memory", "managers")),
)
_HANDLE_PREFIXES = (
    *("_thread.", "threading.", "_contextvars.", "concurrent.", "_socket.", "logging.", "weakref."),
    *("multiprocessing.", "shoal.Group", "shoal.numpy.", "shoal.comm.", "shoal.torch."),
    *("numba.core.dispatcher.", "numba.np.ufunc."),
    *("torch._C._distributed_c10d.", "torch.distributed.device_mesh.", "torch.distributed.fsdp."),
    *("torch.distributed._composable", "torch.Stream", "torch.Event", "torch.cuda.", "torch.cpu."),
    *("torch._dynamo.", "torch._inductor.", "torch._ops.", "torch.fx.", "torch.profiler.", "torch.autograd."),
    *("tqdm.", "rich.", "torch.utils.tensorboard.", "tensorboardX.", "wandb.", "mlflow."),
)


def classify_type(cls: type) -> type[Kind] | None:
    """Return the kind for instances of `cls`, or None for scalars: immutable objects that refer to no other."""
    if cls in _SCALAR_TYPES or issubclass(cls, _NUMPY_SCALAR_TYPES):
        return None
    if torch := sys.modules.get("torch"):
        from shoal.recovery.state.kinds import tensors

        if cls in tensors.SCALAR_TYPES:
            return None
        if issubclass(cls, torch.Tensor | torch.UntypedStorage | torch.TypedStorage):
            return tensors.TensorKind if issubclass(cls, torch.Tensor) else tensors.StorageKind
    if issubclass(cls, weakref.ref) and cls.__hash__ is weakref.ref.__hash__:  # Another hash may depend on an `id`.
        return WeakReferenceKind
    for base, kind in _KINDS_BY_BASE.items():
        if issubclass(cls, base):
            return kind
    if find_state_protocol(cls) is not STATE_DICT:
        names = [f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__]
        for prefixes, handle_kind in ((_OPAQUE_PREFIXES, OpaqueKind), (_HANDLE_PREFIXES, HandleKind)):
            if any(name.startswith(prefixes) for name in names):
                return handle_kind
    if has_native_state_dict(cls):
        return InstanceKind
    instance_kind = KINDS_BY_NATIVE_BASE.get(get_native_base(cls))
    is_immutable = instance_kind is InstanceKind and has_python_reduce_method(cls) and is_hashed_by_value(cls)
    if instance_kind is None or is_immutable:
        return ReducedKind
    return ParallelModuleKind if wrappers.is_wrapper(cls) else instance_kind


def classify_iterator(value: Any, holder: Any) -> type[Kind] | None:
    """Return the kind for `value`, a file or an iterator that `holder` refers to, or None to use `classify_type`."""
    if isinstance(value, io.IOBase):
        return HandleKind if value.closed or not value.readable() else None
    if hasattr(value, "state_dict") and hasattr(holder, "__iter__") and hasattr(holder, "load_state_dict"):
        return OpaqueKind  # `holder` is a stateful data loader, whose `load_state_dict` restores the position.
    if classify_type(type(value)) is InstanceKind and find_state_protocol(type(value)) is None:
        # An iterator cannot be restored from its attributes if it also holds a generator or worker processes.
        for attribute in read_attributes(value).values():
            if isinstance(attribute, types.GeneratorType) or classify_type(type(attribute)) is OpaqueKind:
                return OpaqueKind
    return None


def find_state_protocol(cls: type) -> StateProtocol | None:
    """Return how instances of `cls` save their own state, or None if they do not."""
    if hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict"):
        return STATE_DICT
    return PICKLE_STATE if hasattr(cls, "__setstate__") else None


def has_custom_state_dict(cls: Any) -> bool:
    """Return whether `cls` has a `state_dict` from outside torch, which may read more than instance attributes."""
    if find_state_protocol(cls) is not STATE_DICT:
        return False
    methods = [getattr(cls, name) for name in ("state_dict", "get_extra_state") if hasattr(cls, name)]
    return any(not str(getattr(method, "__module__", "")).startswith("torch.") for method in methods)


def has_native_state_dict(cls: type) -> bool:
    """Return whether `cls` has a `state_dict` for state that a native base class holds."""
    return find_state_protocol(cls) is STATE_DICT and get_native_base(cls) not in KINDS_BY_NATIVE_BASE


def has_python_reduce_method(cls: type) -> bool:
    """Return whether `cls` defines `__reduce__` or `__reduce_ex__` in Python."""
    return inspect.isfunction(cls.__reduce__) or inspect.isfunction(cls.__reduce_ex__)
