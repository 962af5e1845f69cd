"""The results of validating the arguments of a process group method."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from shoal.core.call import Call, MessageCall, Steps
from shoal.torch.operations.reduce_ops import Scaling
from shoal.torch.operations.tensors import Tensors

TensorCall = tuple[Call, Tensors, Tensors, Scaling | None]
"""A collective, its input, its output, and the scaling for AVG or PREMUL_SUM. Plain tuples are created fastest."""


class CompositeCall(NamedTuple):
    """A call that runs the generator `steps`. GPU tensors use the equivalent `tensor_calls` instead, if there are any.

    `name` and `inputs` are shown in the profiler, and `results` is the value of the `Work`'s future.
    """

    name: str
    steps: Steps[None]
    inputs: list[Tensor]
    results: list[Tensor]
    tensor_calls: Sequence[TensorCall] = ()


class TensorMessage(NamedTuple):
    """A send or a receive of `tensor`."""

    message: MessageCall
    tensor: Tensor


Validator = Callable[..., TensorCall | CompositeCall | TensorMessage]
"""A function of a `CallBuilder` and a method's normalized arguments. It raises if they are invalid."""
