"""Caching the plans of validated calls, so that similar calls run without Python.

A plan is a call's validated description. The decoder is compiled code that looks up a plan by a hash of the arguments.
That key includes the addresses of objects, such as datatypes and ops, so the plan keeps those objects alive.
"""

from types import FunctionType, NoneType
from typing import Any

import numpy as np

from shoal.comm import plans
from shoal.comm.communicator import Communicator
from shoal.core.call import Call, MessageCall
from shoal.mpi.datatypes.buffer_spec import is_in_place, parse_spec, parse_vector_blocks
from shoal.mpi.datatypes.datatype import Datatype
from shoal.mpi.datatypes.op import Op
from shoal.mpi.datatypes.region import compute_view_layout
from shoal.mpi.datatypes.typemap import TypeMap
from shoal.mpi.errors import MPIError
from shoal.mpi.native.layout import SpecFormat, SpecPlanExtension
from shoal.mpi.status import Status

MAX_ELEMENT_BYTES = 1 << 22  # so that the decoder's products of counts and sizes cannot overflow


def cache_collective_plan(comm: Communicator, arguments: list[Any], call: Call) -> None:
    """Cache the plan of `call`. `arguments` is (prepare function, sendbuf, recvbuf, *settings)."""
    key = comm.hash_spec_collective(*arguments)
    cache = comm.process.plans
    _, sendbuf, recvbuf, *settings = arguments
    # `settings` (such as op, root and recvcounts) are hashed by address, which does not identify a list's contents.
    if key and key not in cache and all(type(setting) in (int, Op, FunctionType) for setting in settings):
        is_vector = parse_vector_blocks in settings
        allows_strides = call.kind == "broadcast"
        keepalive = [*settings]
        extension = SpecPlanExtension(
            describe_spec(sendbuf, keepalive, is_vector and call.has_per_rank_input, allows_strides),
            describe_spec(recvbuf, keepalive, is_vector and call.kind != "scatter", allows_strides),
            is_in_place=is_in_place(sendbuf) and call.kind not in ("broadcast", "gather", "scatter", "reduce_scatter"),
        )
        cache.cache_plan(key, plans.make_collective_plan(call, comm.rank, bytes(extension)), keepalive)


def cache_message_plan(comm: Communicator, arguments: list[Any], call: MessageCall) -> None:
    """Cache the plan of the point-to-point `call`. `arguments` starts with (operation, buffer specification)."""
    key = comm.hash_spec_message(*arguments)
    cache = comm.process.plans
    if key and key not in cache:
        keepalive: list[Any] = []
        spec_format = describe_spec(arguments[1], keepalive, allows_strides=True)
        extension = SpecPlanExtension(spec_format, status_type=id(Status))
        cache.cache_plan(key, plans.make_message_plan(call.kind, call.dtype, extension=bytes(extension)), keepalive)


def is_decodable(spec: Any) -> bool:
    """Return False for [buffer, count] with a count of an unusual type, which the decoder would parse as a datatype."""
    is_pair = isinstance(spec, list | tuple) and len(spec) == 2
    return not is_pair or isinstance(spec[1], Datatype | str | int | list | tuple | np.ndarray | NoneType)


def describe_spec(spec: Any, keepalive: list[Any], is_vector: bool = False, allows_strides: bool = False) -> SpecFormat:
    """Return the format of the buffer specification `spec`, and append the objects that it references to `keepalive`.

    `is_vector` means a count for each rank, as in Alltoallv. Return an empty format if the decoder does not support
    `spec`. Calls with an empty format run in Python.
    """
    items = spec if isinstance(spec, list | tuple) else [spec]
    keepalive.append(getattr(items[0], "dtype", None))
    if len(items) > 1 or isinstance(spec, int):
        keepalive.append(items[-1])  # a datatype, or a constant such as MPI.IN_PLACE
    if not is_decodable(spec):
        return SpecFormat()
    try:
        *_, datatype = parse_spec(spec, writable=False, pair_types=())
        typemap = datatype._typemap
    except (TypeError, ValueError, KeyError, BufferError, MPIError):  # the call is valid, so it ignores `spec`
        return SpecFormat()
    if typemap.is_contiguous and not typemap.true_bounds[0]:
        return SpecFormat(typemap.size if typemap.size <= MAX_ELEMENT_BYTES else 0, is_vector)
    return describe_strided_typemap(typemap, keepalive) if allows_strides else SpecFormat()


def describe_strided_typemap(typemap: TypeMap, keepalive: list[Any]) -> SpecFormat:
    """Return the strided format of `typemap`, or an empty format if strides cannot describe `typemap`."""
    if not (typemap.strided_runs and typemap.extent > 0 and typemap.true_bounds[0] >= 0):
        return SpecFormat()
    # The first axis has two elements, because NumPy may change the stride of an axis of length 1.
    shape, strides, dtype = compute_view_layout(typemap, count=2)
    template = np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides)
    keepalive.append(template)
    start_offset, end_offset = int(typemap.run_offsets[0]), typemap.true_bounds[1]
    return SpecFormat(strided_template=id(template), strided_start_offset=start_offset, strided_end_offset=end_offset)
