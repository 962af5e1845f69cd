"""Sending and receiving Python objects, and all-gathering them as a step of a longer operation.

A serialized object is a header, which holds its pickle, and any large out-of-band buffers: see `comm.serialization`.
A plan holds the validated arguments of a call. A step is one collective that a generator yields to a communicator.
"""

from functools import lru_cache
from pickle import loads
from typing import Any

from shoal.comm import plans
from shoal.comm.communicator import Communicator
from shoal.comm.serialization import allocate_buffers, deserialize_object, read_buffer_table, serialize_object
from shoal.core.call import CallBuilder, Steps
from shoal.core.dtypes import BYTE, OBJECT

_SEND_HEADER_PLAN = plans.make_message_plan("send", OBJECT)
_RECV_HEADER_PLAN = plans.make_message_plan("recv", OBJECT, returns_payload=True)
_SEND_BUFFER_PLAN = plans.make_message_plan("send", BYTE, is_internal=True)
_RECV_BUFFER_PLAN = plans.make_message_plan("recv", BYTE, is_internal=True)
_get_object_plan = lru_cache(256)(plans.make_object_plan)


def make_all_gather_steps(builder: CallBuilder, obj: Any, description: str) -> Steps[list[Any]]:
    """Serialize `obj` now, and return a generator that returns every rank's. All pass the same `description`."""
    plan = _get_object_plan(builder.rank, builder.size, "all_gather", root=None, description=description)
    serialized = serialize_object(obj)

    def gather_objects() -> Steps[list[Any]]:
        received = yield plan, [serialized]
        return list(map(deserialize_object, received))

    return gather_objects()


def send_object(comm: Communicator, obj: Any, to: Any, tag: Any) -> None:
    """Send the header with `tag`, and then each buffer as an internal message whose tag is the object's ID."""
    is_snapshot = False  # the call blocks, so the buffers of `obj` need no copy
    serialized = serialize_object(obj, is_snapshot, comm.rank)
    if isinstance(serialized, bytes):
        comm.run_message(_SEND_HEADER_PLAN, serialized, to, tag)
        return
    header, *buffers = serialized
    object_id = read_buffer_table(header).object_id
    requests = [comm.start_message(_SEND_HEADER_PLAN, header, to, tag)]
    requests += [comm.start_message(_SEND_BUFFER_PLAN, buffer, to, object_id) for buffer in buffers]
    for request in requests:
        request.wait_for_value()


def recv_object(comm: Communicator, source: Any, tag: Any) -> Any:
    header = comm.run_message(_RECV_HEADER_PLAN, None, source, tag)
    if header[-1]:  # a pickle never ends with a zero byte, and a header that lists out-of-band buffers always does
        return loads(header)
    try:
        table, serialized = read_buffer_table(header), allocate_buffers(header)  # `serialized[0]` is the header
        for buffer in serialized[1:]:
            comm.run_message(_RECV_BUFFER_PLAN, buffer, table.sender, table.object_id)
    except BaseException:
        comm.interrupt_group()  # otherwise the sender would wait for the remaining buffers to be received
        raise
    return deserialize_object(serialized)
