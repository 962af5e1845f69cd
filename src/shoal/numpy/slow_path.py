"""The Python path of the calls that the kernels cannot make: those with no cached plan, or with arrays to convert.

Kernels are compiled functions. A plan is the cached result of validating similar arguments. A call of several
collectives is a generator of *steps*, each a `(call, input, output)`.
"""

from typing import Any

import numpy as np

from shoal.comm import plans
from shoal.comm.communicator import Communicator
from shoal.comm.user_reductions import make_reduction_steps
from shoal.core.call import CallBuilder, Steps
from shoal.kernels import native
from shoal.numpy import arrays, function_ops, integers, operations, row_shapes
from shoal.numpy.native.layout import ArrayPlanExtension
from shoal.numpy.operations import ArrayCall

_SCATTER_ARGUMENT_COUNT = 6  # operation, x, out, counts, out_counts and root
_IN_PLACE_OPERATIONS = (operations.all_reduce, operations.reduce, operations.scan, operations.broadcast)
# A plan's key contains the dtype's address, but converting one of these scalars may create a new dtype at every call.
# The kernels would also convert a structured `np.void` to a view of its base array, which a call must not overwrite.
_UNCACHEABLE_SCALAR_TYPES = (np.str_, np.bytes_, np.datetime64, np.timedelta64, np.void)
_unwrap_python_scalar = native.get_function("unwrap_python_scalar")
_unwrap_numpy_scalar = native.get_function("unwrap_numpy_scalar")


def make_call(comm: Communicator, is_async: bool, arguments: list[Any]) -> Any:
    """Make the call `(operation, x, out, counts, out_counts, *settings)` or `(operation, x, peer, tag)`.

    `operation` is a function of `operations`, and `settings` are its op and root. Return a request if `is_async`.
    """
    comm.check_open()
    operation, x = arguments[0], arguments[1]
    if operation is operations.send or operation is operations.recv:
        return _submit_message(comm, is_async, arguments)
    # If a kernel has already started a scatter's broadcast, it appends the buffer that receives the row shape.
    is_scatter = operation is operations.scatter
    root_row_shape = arguments.pop() if is_scatter and len(arguments) > _SCATTER_ARGUMENT_COUNT else None
    try:
        validated = _build_collective(comm.builder, *arguments)
    except Exception as error:
        comm.reject_call(error)
        raise
    submit_call, submit_steps = (comm.start_call, comm.start_steps) if is_async else (comm.run_call, comm.run_steps)
    if not isinstance(validated, ArrayCall):
        return submit_steps(validated)
    is_native = _can_run_natively(validated, x)
    if is_native and not isinstance(x, _UNCACHEABLE_SCALAR_TYPES):
        _cache_plan(comm, arguments, validated)
    if is_scatter and root_row_shape is None:
        is_root = validated.call.root == comm.rank
        root_row_shape = validated.row_shape if is_root else bytearray(row_shapes.ENCODED_BYTES)
        submit_call(row_shapes.make_shape_broadcast(comm.builder, validated.call), root_row_shape, root_row_shape)
    # `root_row_shape` is zeros while its broadcast is pending. The steps then compare it after the broadcast.
    if is_native and validated.row_shape in (None, root_row_shape):
        multiplier, keepalive = 1, None
        return submit_call(
            validated.call, validated.x, validated.out, multiplier, keepalive, validated.result, validated.finish_hook
        )
    return submit_steps(_make_steps(comm.builder, validated, root_row_shape), validated.finish_hook)


def _build_collective(
    builder: CallBuilder, operation: Any, x: Any, out: Any, counts: Any, out_counts: Any, *settings: Any
) -> ArrayCall | Steps[Any]:
    if out is None and operation in _IN_PLACE_OPERATIONS:
        out = x
    if not isinstance(x, arrays.SCALAR_TYPES):
        return operation(builder, x, out, counts, out_counts, *settings)
    if integers.is_exact_reduction(operation, x, settings):
        return integers.build_reduction(builder, operation, x, out, settings)
    array = arrays.get_readable_array(x, "x").copy()
    if out is not x:
        return operation(builder, array, out, counts, out_counts, *settings)
    finish_hook = _unwrap_numpy_scalar if isinstance(x, np.generic) else _unwrap_python_scalar
    return operation(builder, array, array, counts, out_counts, *settings)._replace(finish_hook=finish_hook)


def _cache_plan(comm: Communicator, arguments: list[Any], validated: ArrayCall) -> None:
    key = comm.hash_array_collective(*arguments)
    if not key or key in comm.process.plans:
        return
    references: dict[str, object] = {"finish_hook": validated.finish_hook} if validated.finish_hook else {}
    if validated.call.kind == "scatter":
        broadcast = row_shapes.make_shape_broadcast(comm.builder, validated.call)
        references["row_shape"] = validated.row_shape or row_shapes.encode_row_shape(())
        references["row_shape_plan"] = plans.make_collective_plan(broadcast, comm.rank)
        references["row_shape_counts"] = np.array(broadcast.send_counts + broadcast.recv_counts, np.int64).tobytes()
    addresses = {name: id(value) for name, value in references.items()}
    extension = ArrayPlanExtension(is_integer_sum=validated.is_integer_sum, **addresses)
    plan = plans.make_collective_plan(validated.call, comm.rank, bytes(extension))
    hashed_objects = _list_hashed_objects(*arguments[:3], validated.x, validated.out)  # operation, x and out
    comm.process.plans.cache_plan(key, plan, (references, hashed_objects))


def _list_hashed_objects(operation: object, *operands: object) -> list[object]:
    """Return the objects whose addresses a plan key may contain. No other object may reuse those addresses."""
    return [operation, *map(type, operands), *(getattr(operand, "dtype", None) for operand in operands)]


def _can_run_natively(validated: ArrayCall, x: Any) -> bool:
    """Return whether `validated` is a single collective that the kernels can make without converting an array."""
    if type(x) is np.ndarray and not arrays.has_native_order(x.dtype):
        return False  # in a scatter only the root reads `x`, but the kernels allocate the output with its dtype
    return not validated.function and arrays.can_copy_bytewise(validated.x) and arrays.can_copy_bytewise(validated.out)


def _make_steps(builder: CallBuilder, validated: ArrayCall, root_row_shape: Any) -> Steps[Any]:
    """Yield the steps of `validated`. Its arrays are converted only at the start, as earlier calls may write them."""
    call, x, out = validated.call, validated.x, validated.out
    if validated.row_shape:
        call = row_shapes.compare_row_shapes(call, validated.row_shape, root_row_shape)
    source = None if x is None else arrays.convert_to_native_order(x)
    target = None if out is None else arrays.prepare_receive_buffer(out)
    if validated.function:
        assert source is not None
        yield from function_ops.compare_functions(builder, call, validated.function, source)
        yield from make_reduction_steps(builder, call, validated.function, source, target)
    else:
        yield call, source, target
    if out is not None and target is not None and target is not out:
        np.copyto(out, target)
    return validated.result


def _submit_message(comm: Communicator, is_async: bool, arguments: list[Any]) -> Any:
    operation, x, peer, tag = arguments
    message, array = operation(comm.builder, x, peer, tag)
    if arrays.can_copy_bytewise(array) and (key := comm.hash_array_message(*arguments)):
        plan = plans.make_message_plan(message.kind, message.dtype)
        comm.process.plans.cache_plan(key, plan, _list_hashed_objects(operation, x))
    if operation is operations.send:
        request = comm.post_message(message, arrays.convert_to_native_order(array))
    elif (target := arrays.prepare_receive_buffer(array)) is array:
        request = comm.post_message(message, array)
    else:
        request = comm.post_message(message, target, finish_hook=lambda _: np.copyto(array, target))
    return request if is_async else request.wait_for_value()
