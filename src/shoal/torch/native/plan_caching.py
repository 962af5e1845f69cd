"""The interface of the decoder: compiled code that parses a process group method's arguments and starts the call.

A plan is the cached description of a validated call. `layout` is the method's `ArgumentLayout`, as bytes.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from shoal.comm import plans
from shoal.comm.communicator import Communicator
from shoal.core.call import Call, MessageCall
from shoal.kernels import native


def bind_decoder(
    comm: Communicator, layout: bytes, slow_method: Callable[..., Any], create_work: Callable[..., Any]
) -> Callable[..., Any]:
    """Return a decoder that replaces `slow_method`, and calls `slow_method` for arguments that have no cached plan.

    With a plan, the decoder returns `create_work(request, output_tensors)`, or None if the call is blocking.
    """
    return partial(native.get_function("call_method", accepts_keywords=True), comm, layout, slow_method, create_work)


def cache_plan(comm: Communicator, layout: bytes, args: Sequence[Any], call: Call | MessageCall) -> None:
    """Cache the plan of `call`, for later calls with the dtypes and options of `args` and tensors of any shape."""
    if not (key := comm.hash_tensor_call(layout, *args)):
        return
    if isinstance(call, Call):
        plan = plans.make_collective_plan(call, comm.rank)
    else:
        plan = plans.make_message_plan(call.kind, call.dtype)
    comm.process.plans.cache_plan(key, plan, layout)  # The cache retains `layout`, whose address `key` hashes.
