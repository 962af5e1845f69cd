"""The Python path of an RMA access: validate the arguments, cache a plan, and execute or send the access.

A plan lets compiled code (the kernels) run similar accesses. `kind` is the constant named for the method of `MPI.Win`,
such as PUT. A target is direct if this process can access its memory. Any other receives the access as a message.
"""

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.comm.plans import Plan
from shoal.kernels import native
from shoal.kernels.layout import WORD_BYTES, Address
from shoal.mpi import constants
from shoal.mpi.communicator.plan_caching import describe_spec, describe_strided_typemap, is_decodable
from shoal.mpi.constants import ERR_COUNT, ERR_RMA_RANGE, ERR_RMA_SYNC, ERR_TRUNCATE, ERR_TYPE, PROC_NULL
from shoal.mpi.datatypes.buffer_spec import parse_typed_region
from shoal.mpi.datatypes.datatype import Datatype
from shoal.mpi.datatypes.op import OPS_BY_NAME, BufferReduction, Op, get_buffer_reduction
from shoal.mpi.datatypes.region import EMPTY_REGION, Region, compute_byte_range, pack_regions
from shoal.mpi.errors import MPIError
from shoal.mpi.native.window_layout import (
    ACCUMULATE,
    ATOMIC,
    COMPARE_AND_SWAP,
    DEFERRED,
    FETCH_AND_OP,
    GET,
    GET_ACCUMULATE,
    NO_EPOCH,
    PUT,
    SHARED,
    AccessPlan,
)
from shoal.mpi.request import CompletedRequest
from shoal.mpi.rma.execution import Access, execute_access
from shoal.mpi.rma.locks import acquire_lock
from shoal.mpi.rma.state import Window

COMPLETED_REQUEST = CompletedRequest()
_KINDS_WITH_OP = (ACCUMULATE, GET_ACCUMULATE, FETCH_AND_OP)


def run_access(
    window: Window, kind: int, origin_spec: Any, target_rank: int, target_spec: Any, op: Any = None, *other_specs: Any
) -> Any:
    """Execute or send an access, and return the request of its local completion.

    `other_specs` are the buffer specifications `result` and `compare`, for the kinds that have those arguments.
    """
    window.comm.check_open()
    if target_rank == PROC_NULL:
        return COMPLETED_REQUEST
    target_rank = window.resolve_rank(target_rank, "target_rank")
    target = window.targets[target_rank]
    if target.epoch == NO_EPOCH and not window.is_fence_open:
        advice = "call Fence, Start, Lock or Lock_all first"
        raise MPIError(ERR_RMA_SYNC, f"no access epoch is open on target_rank={target_rank}: {advice}")
    if kind == GET_ACCUMULATE and op == OPS_BY_NAME["NO_OP"] and _has_null_datatype(origin_spec):
        origin_spec = None  # MPI ignores the origin's datatype
    origin, origin_type = parse_typed_region(origin_spec, writable=kind == GET)
    displacement, count, target_type = _parse_target(target_spec, origin.element_count, origin_type)
    typemap = target_type._typemap
    op_name, reduction = _resolve_op(op, target_type) if kind in _KINDS_WITH_OP else (None, None)
    operands = {"origin": (origin, origin_type)}
    result = origin if kind == GET else EMPTY_REGION
    if other_specs:
        result, result_type = parse_typed_region(other_specs[0], writable=True)
        operands["result"] = result, result_type
    if kind == COMPARE_AND_SWAP:
        operands["compare"] = parse_typed_region(other_specs[1], writable=False)
    if kind in (FETCH_AND_OP, COMPARE_AND_SWAP):
        _check_single_elements(operands)
    if kind == GET or op_name == "NO_OP":  # the origin's data is not read
        del operands["origin"]
    sources = [region for name, (region, _) in operands.items() if name != "result"]
    target_bytes = count * typemap.size
    _check_sizes(kind, sources, result, target_bytes)
    if not target_bytes:
        return COMPLETED_REQUEST
    if reduction:
        _check_basic_types(operands, target_type)
    offset = displacement * target.unit_bytes
    start_offset, end_offset = compute_byte_range(offset, count, typemap)
    if start_offset < 0 or end_offset > target.size_bytes:
        limit = f"the window of rank {target_rank} has {target.size_bytes} bytes"
        raise MPIError(ERR_RMA_RANGE, f"the access covers bytes {start_offset} to {end_offset}, but {limit}")

    data = sources[0].pack() if len(sources) == 1 else pack_regions(sources)
    access = Access(kind, offset, count, typemap, op_name, reduction.dtype if reduction else None)
    if typemap.is_contiguous:
        access = access._replace(offset=start_offset, element_count=end_offset - start_offset, typemap=None)
    if not target.is_direct:
        return _send_access(window, target_rank, access, data, result)
    arguments = kind, origin_spec, target_rank, target_spec, op, *other_specs
    _cache_plan(window, arguments, origin_type, target_type, reduction)
    if access.is_atomic:
        acquire_lock(window, target_rank, window.rank, ATOMIC)
    try:
        previous_bytes: Any = execute_access(window, target_rank, access, data)
    finally:
        if access.is_atomic:
            window.release_lock(target_rank, window.rank, ATOMIC)
    if access.returns_data:
        result.unpack(previous_bytes)
    return COMPLETED_REQUEST


def _send_access(window: Window, target_rank: int, access: Access, data: np.ndarray, result: Region) -> Any:
    target = window.targets[target_rank]
    with window.remote.deferred_lock:
        if target.epoch == DEFERRED:
            window.remote.acquire_lock(target_rank, SHARED)
            target.epoch = SHARED
    if access.typemap:  # send neither the type signature nor the cached properties, which the target ignores
        access = access._replace(typemap=replace(access.typemap, signature=()))
    return window.remote.start_access(target_rank, access, data, result) or COMPLETED_REQUEST


def _has_null_datatype(spec: Any) -> bool:
    return isinstance(spec, list | tuple) and any(isinstance(field, Datatype) and not field for field in spec)


def _parse_target(spec: Any, origin_count: int, origin_type: Datatype) -> tuple[int, int, Datatype]:
    """Return the displacement, count and datatype of the argument `target`, whose trailing items are optional."""
    if spec is None:
        return 0, origin_count, origin_type
    is_sequence = isinstance(spec, list | tuple)
    fields = list(spec) if is_sequence else [spec]
    if len(fields) > 3 or not all(hasattr(field, "__index__") for field in fields[:2]):
        error_type = TypeError if is_sequence and len(fields) <= 3 else ValueError  # as in mpi4py
        raise error_type(f"target must be a displacement or (displacement, count, datatype), not {spec!r}")
    displacement, count, datatype = fields + [0, origin_count, origin_type][len(fields) :]
    if isinstance(datatype, str):
        datatype = Datatype.fromcode(datatype)
    elif not isinstance(datatype, Datatype):
        raise TypeError(f"the third item of target must be an MPI.Datatype or a type code, not {datatype!r}")
    if displacement < 0:
        raise MPIError(constants.ERR_DISP, f"the target displacement must not be negative, but is {displacement}")
    if count < 0:
        raise MPIError(ERR_COUNT, f"the target count must not be negative, but is {count}")
    return operator.index(displacement), operator.index(count), datatype


def _resolve_op(op: Op, datatype: Datatype) -> tuple[str, BufferReduction | None]:
    """Return the name of `op`, and its reduction on `datatype` unless it is MPI.REPLACE or MPI.NO_OP."""
    name = op._checked_target.name if isinstance(op, Op) else ""
    if name in ("REPLACE", "NO_OP"):
        return name, None
    reduction = get_buffer_reduction(op, datatype)
    if not op.is_predefined:
        raise MPIError(constants.ERR_OP, f"op={op!r} is user-defined, but MPI allows only predefined ops on a window")
    return name, reduction


def _check_single_elements(operands: dict[str, tuple[Region, Datatype]]) -> None:
    _, origin_type = operands["origin"]
    for name, (region, datatype) in operands.items():
        if region.element_count != 1:
            raise ValueError(f"{name}: expecting a single element, got {region.element_count}")
        if datatype != origin_type:
            raise ValueError(f"mismatch in origin and {name} datatypes: {origin_type.typestr} and {datatype.typestr}")


def _check_basic_types(operands: dict[str, tuple[Region, Datatype]], target_type: Datatype) -> None:
    """Require the predefined type of `target_type` in all `operands`: a reduction must not reinterpret bytes."""
    expected = {dtype for dtype, _ in target_type._typemap.signature}
    for name, (region, _) in operands.items():
        actual = {dtype for dtype, _ in region.typemap.signature}
        if actual != expected:
            actual_text, expected_text = (" and ".join(sorted(map(str, dtypes))) for dtypes in (actual, expected))
            raise MPIError(ERR_TYPE, f"{name} has elements of {actual_text}, but the target's are of {expected_text}")


def _check_sizes(kind: int, sources: list[Region], result: Region, target_bytes: int) -> None:
    """Raise ERR_TRUNCATE if the data exceeds the target or `result`. As in a receive, shorter data is valid."""
    if sources and sources[0].nbytes > target_bytes:
        raise MPIError(ERR_TRUNCATE, f"origin has {sources[0].nbytes} bytes, but the target only {target_bytes}")
    if kind not in (PUT, ACCUMULATE) and target_bytes > result.nbytes:
        name = "origin" if kind == GET else "result"
        raise MPIError(ERR_TRUNCATE, f"the target has {target_bytes} bytes, but {name} only {result.nbytes}")


def _cache_plan(window: Window, arguments: Any, origin_type: Datatype, target_type: Datatype, reduction: Any) -> None:
    """Cache the plan of a valid access. If the kernels do not support the access, its plan's sizes are all 0."""
    key = window.hash_access(*arguments)
    cache = window.comm.process.plans
    if not key or key in cache:
        return
    kind, origin_spec, _, target_spec, op, *other_specs = arguments
    target_types = target_spec[2:] if isinstance(target_spec, list | tuple) else ()
    keepalive = [*target_types, op]  # the objects whose addresses are in `key`
    plan = AccessPlan(reads_origin=op != OPS_BY_NAME["NO_OP"])
    specs = origin_spec, *other_specs, [None, target_type]
    element_sizes = [describe_spec(spec, keepalive).element_bytes for spec in specs]
    has_compiled_op = not reduction or reduction.kernel_op
    if all(element_sizes) and has_compiled_op and (kind != COMPARE_AND_SWAP or element_sizes[0] <= WORD_BYTES):
        plan.origin_element_bytes = element_sizes[0]
        plan.result_element_bytes, plan.target_element_bytes = element_sizes[-2:]
        if reduction:
            dtype = reduction.element_type
            plan.itemsize = reduction.dtype.itemsize
            plan.reduction_address = Address(native.get_reduction_address(dtype, dtype, reduction.kernel_op))
    elif kind in (PUT, GET) and is_decodable(origin_spec):
        formats = [describe_strided_typemap(datatype._typemap, keepalive) for datatype in (origin_type, target_type)]
        if all(spec_format.strided_template for spec_format in formats):
            plan.origin_format, plan.target_format = formats
    cache.cache_plan(key, Plan(bytes(plan)), keepalive)
