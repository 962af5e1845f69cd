"""The table of the process group methods that communicate tensors."""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.distributed_c10d import AllgatherOptions

from shoal.torch.native.argument_layout import create_argument_layout
from shoal.torch.native.structures import (
    BATCH,
    BLOCKS,
    NESTED,
    NO_FLAGS,
    PARTITIONED,
    ROOT_ONLY,
    SPLIT,
    WRAPPED,
    WRITTEN,
)
from shoal.torch.operations import coalesced, validation
from shoal.torch.operations.overloads import MethodSignature
from shoal.torch.operations.tensor_calls import Validator

_IRREGULAR_OPERATOR_NAMES = {"barrier": "barrier", "send": "send", "recv_anysource": "recv_any_source_"}


class GroupMethod(NamedTuple):
    names: tuple[str, ...]
    """The current name, and then its older aliases."""
    operator_name: str
    """The name in `torch.ops.c10d`. Usually, this is the oldest of `names` followed by an underscore."""
    signature: MethodSignature
    validate: Validator
    argument_layout: bytes | None
    """Where the compiled argument decoder finds each argument, or None if it cannot read this torch's structures."""


def _define_method(names: str, options_type: type, validate: Validator, **operands: int) -> GroupMethod:
    """Create a row of `METHODS`. `names` are space-separated.

    `operands` maps each argument but the last to its flags, which `native/structures.py` defines. The last argument
    has the type `options_type`, and is a collective's options or a message's tag.
    """
    oldest_name = names.split()[-1]
    operator_name = _IRREGULAR_OPERATOR_NAMES.get(oldest_name, f"{oldest_name}_")
    signature = MethodSignature(options_type, {name: _get_list_depth(flags) for name, flags in operands.items()})
    layout = create_argument_layout(options_type, **operands)
    return GroupMethod(tuple(names.split()), operator_name, signature, validate, layout)


def _get_list_depth(flags: int) -> int:
    """Return the number of lists that enclose the tensors of an operand, or 0 if no overload omits the outer list."""
    if not flags & WRAPPED:
        return 0
    return 2 if flags & BLOCKS else 1


METHODS = (
    _define_method("barrier", dist.BarrierOptions, validation.build_barrier),
    _define_method("broadcast", dist.BroadcastOptions, validation.build_broadcast, tensor=WRAPPED | WRITTEN),
    _define_method("reduce", dist.ReduceOptions, validation.build_reduce, tensor=WRAPPED | WRITTEN),
    _define_method("allreduce", dist.AllreduceOptions, validation.build_all_reduce, tensor=WRAPPED | WRITTEN),
    _define_method("allgather", AllgatherOptions, validation.build_all_gather, output=WRAPPED | BLOCKS, input=WRAPPED),
    _define_method(
        "gather", dist.GatherOptions, validation.build_gather, output=WRAPPED | BLOCKS | ROOT_ONLY, input=WRAPPED
    ),
    _define_method(
        "scatter", dist.ScatterOptions, validation.build_scatter, output=WRAPPED, input=WRAPPED | BLOCKS | ROOT_ONLY
    ),
    _define_method(
        "reduce_scatter",
        dist.ReduceScatterOptions,
        validation.build_reduce_scatter,
        output=WRAPPED,
        input=WRAPPED | BLOCKS,
    ),
    _define_method("alltoall", dist.AllToAllOptions, validation.build_all_to_all, output=BLOCKS, input=BLOCKS),
    _define_method("send", int, validation.build_send, tensor=WRAPPED, dst=NO_FLAGS),
    _define_method("recv", int, validation.build_recv, tensor=WRAPPED | WRITTEN, src=NO_FLAGS),
    _define_method("recv_anysource", int, validation.build_recv_any_source, tensor=WRAPPED | WRITTEN),
    _define_method(
        "all_gather_single _allgather_base",
        AllgatherOptions,
        validation.build_all_gather_single,
        output=NO_FLAGS,
        input=NO_FLAGS,
    ),
    _define_method(
        "gather_single gather_into_tensor",
        dist.GatherOptions,
        validation.build_gather_single,
        output=ROOT_ONLY,
        input=NO_FLAGS,
    ),
    _define_method(
        "reduce_scatter_single _reduce_scatter_base",
        dist.ReduceScatterOptions,
        validation.build_reduce_scatter_single,
        output=NO_FLAGS,
        input=NO_FLAGS,
    ),
    _define_method(
        "all_to_all_single alltoall_base",
        dist.AllToAllOptions,
        validation.build_all_to_all_single,
        output=SPLIT,
        input=SPLIT,
        output_split_sizes=NO_FLAGS,
        input_split_sizes=NO_FLAGS,
    ),
    _define_method(
        "allreduce_coalesced", dist.AllreduceCoalescedOptions, coalesced.build_all_reduce, tensor=BATCH | WRITTEN
    ),
    _define_method(
        "allgather_coalesced", AllgatherOptions, coalesced.build_all_gather, output=BATCH | NESTED, input=BATCH
    ),
    _define_method(
        "all_gather_single_coalesced allgather_into_tensor_coalesced",
        AllgatherOptions,
        coalesced.build_all_gather_single,
        output=BATCH | PARTITIONED,
        input=BATCH,
    ),
    _define_method(
        "reduce_scatter_single_coalesced reduce_scatter_tensor_coalesced",
        dist.ReduceScatterOptions,
        coalesced.build_reduce_scatter_single,
        output=BATCH,
        input=BATCH | PARTITIONED,
    ),
)
