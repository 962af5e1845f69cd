"""How snapshots capture and restore torch tensors on any device, with their gradients, hooks and attributes.

Each `Kind` reads a tensor into a `Node`. `live` is the existing tensor to restore into, or `MISSING`.
"""

import pickle
from typing import Any

import torch

from shoal.recovery.state.kinds.instances import restore_class
from shoal.recovery.state.memory import AllocationView, find_allocation, read_view
from shoal.recovery.state.nodes import MISSING, GraphBuilder, GraphReader, Kind, Node, Purpose

SCALAR_TYPES = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.qscheme, torch.Size)
_HOOK_NAMES = ("_backward_hooks", "_post_accumulate_grad_hooks")
_AUTOGRAD_LABELS = tuple(f".{name}" for name in ("requires_grad", "grad", *_HOOK_NAMES))


class TensorKind(Kind):
    """A tensor's attributes and autograd state. Subclasses handle the data. `__torch_function__` is disabled."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node | None:
        with torch._C.DisableTorchFunctionSubclass():
            if (node := _select_kind(value).read_data(value, reader)) is None:
                return None
            node.entries.update({"<shape>": None if value.is_nested else value.size(), "<dtype>": value.dtype})
            node.entries.update({f".{name}": attribute for name, attribute in vars(value).items()})
            autograd_state: tuple[Any, ...] = (False, None, None, None)  # The autograd graph is not captured.
            if value.is_leaf:
                autograd_state = (value.requires_grad, value.grad, *(getattr(value, name) for name in _HOOK_NAMES))
            node.entries.update(zip(_AUTOGRAD_LABELS, autograd_state, strict=True))
            return node

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        with torch._C.DisableTorchFunctionSubclass(), torch.no_grad():
            data = cls.create_data(node, live, builder)
            if live is MISSING:
                value_type = builder.find_class(node.class_name)
                return data if type(data) is value_type else torch.Tensor._make_subclass(value_type, data)
            if data is not live:
                live.data = data
            restore_class(node, live, builder)
            return live

    @classmethod
    def fill_object(cls, node: Node, value: Any, builder: GraphBuilder) -> None:
        attributes = {
            label[1:]: builder.decode_entry(entry)
            for label, entry in node.entries.items()
            if label[0] == "." and label not in _AUTOGRAD_LABELS
        }
        for name in vars(value).keys() - attributes.keys():
            del vars(value)[name]
        vars(value).update({name: attribute for name, attribute in attributes.items() if attribute is not MISSING})
        with torch._C.DisableTorchFunctionSubclass():
            for label in _AUTOGRAD_LABELS if value.is_leaf else ():
                if getattr(value, label[1:]) is not (saved_value := builder.decode_entry(node.entries[label])):
                    setattr(value, label[1:], saved_value)

    @classmethod
    def read_data(cls, value: Any, reader: GraphReader) -> Node | None:
        """Return the node for the data of `value`, or None to defer `value` until all arrays are read."""
        raise NotImplementedError

    @classmethod
    def create_data(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        """Return `live` if it is a view of the restored data, and otherwise a new view of that data."""
        raise NotImplementedError


class StridedTensorKind(TensorKind):
    """A dense tensor, as a view of an allocation: the memory of a storage or of a NumPy array."""

    @classmethod
    def read_data(cls, value: Any, reader: GraphReader) -> Node | None:
        storage, item_bytes = value.untyped_storage(), value.element_size()
        if (allocation := find_allocation(storage, reader)) is None:
            return None
        offset = value.storage_offset() * item_bytes
        if allocation.owner is not storage:
            offset += storage.data_ptr() - allocation.address
        byte_strides = tuple(stride * item_bytes for stride in value.stride())
        view = AllocationView(offset, tuple(value.size()), byte_strides, item_bytes)
        entries = {"<memory>": allocation, "<conjugate and negative bits>": (value.is_conj(), value.is_neg())}
        return Node(cls, entries, view, read_view(allocation, view, reader))

    @classmethod
    def create_data(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        view: AllocationView = node.details
        allocation, dtype = builder.decode_entry(node.entries["<memory>"]), node.entries["<dtype>"]
        is_conjugate, is_negative = bits = node.entries["<conjugate and negative bits>"]
        offset = max(0, view.offset - allocation.omitted_bytes)  # A restore may omit an unreferenced prefix.
        strides = tuple(stride // view.item_bytes for stride in view.strides)
        if live is not MISSING and _select_kind(live) is cls:
            live_storage = live.untyped_storage()
            live_address = live_storage.data_ptr() + live.storage_offset() * live.element_size()
            live_view = live_address, live.size(), live.stride(), live.dtype, (live.is_conj(), live.is_neg())
            if live_view == (allocation.address + offset, view.shape, strides, dtype, bits):
                return live
        storage = allocation.owner
        if allocation.is_array:
            storage, offset = torch.from_numpy(allocation.view_as_array()[offset:]).untyped_storage(), 0
        data = torch.empty(0, dtype=dtype, device=storage.device)
        data.set_(storage, offset // view.item_bytes, view.shape, strides)
        data = data.conj() if is_conjugate else data
        return (data._neg_view() if is_negative else data).detach()


class WrapperTensorKind(TensorKind):
    """A subclass that holds other tensors and lists them in `__tensor_flatten__`, as `DTensor` does."""

    @classmethod
    def read_data(cls, value: Any, reader: GraphReader) -> Node:
        names, context = value.__tensor_flatten__()
        details = (names, pickle.dumps(context), value.stride()) if reader.purpose is Purpose.SNAPSHOT else None
        return Node(cls, {f"<{name}>": getattr(value, name) for name in names}, details)

    @classmethod
    def create_data(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        names, context, strides = node.details
        inner_tensors = {name: builder.decode_entry(node.entries[f"<{name}>"]) for name in names}
        if live is MISSING:
            unflatten = builder.find_class(node.class_name).__tensor_unflatten__
            return unflatten(inner_tensors, pickle.loads(context), node.entries["<shape>"], strides)
        for name, inner_tensor in inner_tensors.items():
            if isinstance(inner_tensor, torch.Tensor) and getattr(live, name) is not inner_tensor:
                setattr(live, name, inner_tensor)
        return live


class ReducedTensorKind(TensorKind):
    """A sparse, quantized or other tensor that is captured through pickle's reduce protocol."""

    @classmethod
    def read_data(cls, value: Any, reader: GraphReader) -> Node:
        data = value.detach() if type(value) is torch.nn.Parameter else value
        return Node(cls, {"<data>": torch.Tensor._reduce_ex_internal(data, pickle.DEFAULT_PROTOCOL)})

    @classmethod
    def create_data(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        constructor, arguments = builder.decode_entry(node.entries["<data>"])
        return constructor(*arguments).detach()


class StorageKind(Kind):
    """A storage that an object, or the pickle of a quantized tensor, refers to directly."""

    @classmethod
    def read_node(cls, value: Any, reader: GraphReader) -> Node:
        storage, dtype = (value._untyped_storage, value.dtype) if type(value) is torch.TypedStorage else (value, None)
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return Node(cls, {"<bytes>": data, "<dtype>": dtype})

    @classmethod
    def create_object(cls, node: Node, live: Any, builder: GraphBuilder) -> Any:
        storage, dtype = builder.decode_entry(node.entries["<bytes>"]).untyped_storage(), node.entries["<dtype>"]
        return storage if dtype is None else torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _select_kind(tensor: Any) -> type[TensorKind]:
    if hasattr(type(tensor), "__tensor_flatten__"):
        return WrapperTensorKind
    has_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested or has_dispatch:
        return ReducedTensorKind
    return StridedTensorKind
