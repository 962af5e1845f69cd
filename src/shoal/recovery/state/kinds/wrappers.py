"""Capture and restoration of the internal state of DDP and FSDP wrappers: gradient buckets and parameter shards."""

import sys
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from shoal.recovery.state.kinds.handles import is_subclass

# Classes as (module name, class name), so that this module need not import them.
_DDP = "torch.nn.parallel.distributed", "DistributedDataParallel"
_FSDP1 = "torch.distributed.fsdp", "FullyShardedDataParallel"
_FSDP2 = "torch.distributed.fsdp", "FSDPModule"
_COMPOSABLE_PREFIX = "__composable_api_"  # torch appends a random UUID, so these attributes differ between processes

_bucket_views: WeakKeyDictionary[Any, list[tuple[Any, Any]]] = WeakKeyDictionary()
"""For each DDP module with rebuilt buckets, the pairs of a parameter and its gradient's view of a bucket."""


class Buckets(NamedTuple):
    """DDP's gradient buckets. Each index is a position in `module.parameters()`."""

    order: list[int]
    """The order of the parameters in the buckets, on which a communication hook's state depends."""
    view_indexes: list[int]
    """The parameters whose gradients are views of a bucket."""


def is_wrapper(cls: type) -> bool:
    """Return whether `cls` is DDP, or the class of a module under FSDP2."""
    return is_subclass(cls, *_DDP) or is_subclass(cls, *_FSDP2)


def omit_process_attributes(value: object, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return the `attributes` of `value` without DDP's and FSDP's private ones, which are valid only in one process."""
    if "_forward_hooks" not in attributes:  # not a `torch.nn.Module`
        return attributes
    omitted_names = {name for name in attributes if name.startswith(_COMPOSABLE_PREFIX)}
    if is_subclass(type(value), *_DDP) or is_subclass(type(value), *_FSDP1):
        retained_names = {*vars(sys.modules["torch"].nn.Module()), "_comm_hooks"}
        omitted_names |= {name for name in attributes if name.startswith("_")} - retained_names
    return {name: attribute for name, attribute in attributes.items() if name not in omitted_names}


def reshard_parameters(module: Any) -> None:
    """Reshard an FSDP2 `module`, whose parameters remain unsharded after a forward pass with no backward pass."""
    if is_subclass(type(module), *_FSDP2):
        module.reshard()


def has_unreduced_gradients(module: Any) -> bool:
    """Return whether FSDP2 holds gradients of `module` that are in no `grad` of its parameters."""
    if not is_subclass(type(module), *_FSDP2):
        return False
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return any(
        group._partial_reduce_output is not None
        or parameter.unsharded_accumulated_grad is not None
        or getattr(getattr(parameter, "_unsharded_param", None), "grad", None) is not None
        for group in groups
        if group
        for parameter in group.fsdp_params
    )


def read_buckets(module: Any) -> Buckets | None:
    """Return the buckets of a DDP `module`, or None if they cannot affect training. This is a collective."""
    if not is_subclass(type(module), *_DDP) or module.static_graph:
        return None
    if not module._comm_hooks and not module.gradient_as_bucket_view:
        return None
    module._has_rebuilt_buckets |= module.reducer._rebuild_buckets()  # as the next forward pass would
    indexes = {parameter: index for index, parameter in enumerate(module.parameters())}
    buckets = module.reducer._get_zeros_like_grad_buckets()
    order = [indexes[parameter] for bucket in buckets for parameter in bucket.parameters()]
    gradients = {index: parameter.grad for parameter, index in indexes.items() if module.gradient_as_bucket_view}
    view_indexes = [index for index, gradient in gradients.items() if gradient is not None and gradient._is_view()]
    return Buckets(order, view_indexes) if module._has_rebuilt_buckets or view_indexes else None


def rebuild_buckets(module: Any, buckets: Buckets) -> None:
    """Make a new DDP `module` build `buckets`, by running a backward pass in `buckets.order`. This is a collective."""
    parameters = list(module.parameters())
    with sys.modules["torch"].enable_grad():
        outputs = [parameters[index].clone() for index in buckets.order]
    module.reducer.prepare_for_forward()
    module.reducer.prepare_for_backward(outputs)
    for output in outputs:
        output.backward(output.new_zeros(output.shape))
    module._has_rebuilt_buckets = module.reducer._rebuild_buckets()
    _bucket_views[module] = [(parameters[index], parameters[index].grad) for index in buckets.view_indexes]


def move_gradients_to_buckets(module: Any) -> None:
    """Make the restored gradients views of the buckets again, since DDP rounds differently if they are not views."""
    for parameter, view in _bucket_views.get(module, ()):
        parameter.grad = view.copy_(parameter.grad)
