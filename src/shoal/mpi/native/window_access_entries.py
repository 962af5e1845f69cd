"""Compiled RMA accesses with contiguous or strided datatypes. Each `window_*` function is a method of `Window`.

The target must be direct: on this host, with memory that this process can access. The arguments of an access are
`(kind, origin, target_rank, target, op, result, compare)`, without unused trailing ones. `kind` identifies the method,
as PUT does `Win.Put`. A plan is the cached result of validating similar arguments, a `spec` is one of mpi4py's buffer
specifications, and a run is a contiguous byte range. The kernels need the GIL unless they only copy or reduce raw
memory. No kernel raises: after a result of False, `rma.access` makes the access in Python.
"""

from typing import cast

from shoal.kernels.calls.operands import INVALID_COUNT
from shoal.kernels.calls.plan_lookup import NO_KEY, find_plan
from shoal.kernels.collectives.slots import has_group_failed
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    TUPLE_SUBCLASS,
    PyBytes_FromStringAndSize,
    PyErr_Clear,
    PyLong_AsLong,
    PyLong_FromLong,
    decref,
    get_buffer_address,
    get_bytes_data,
    get_none,
    get_size,
    has_type_flag,
    release_gil_if_large,
    restore_gil,
)
from shoal.kernels.cpython.entry_points import PyBool_FromLong, get_address_argument
from shoal.kernels.layout import NULL, Address, IoVector, PyArrayObject, PyObject, StructArray, WordArray
from shoal.kernels.primitives.copying import copy_bytes
from shoal.kernels.primitives.hashing import mix_words, start_digest
from shoal.kernels.primitives.process_memory import transfer_runs
from shoal.kernels.primitives.strides import (
    PACK,
    UNPACK,
    copy_view_range,
    count_array_bytes,
    create_strided_view,
    is_strided,
)
from shoal.kernels.toolchain.declarations import entry, kernel
from shoal.kernels.toolchain.intrinsics import allocate_stack_words, call_reduction
from shoal.mpi.native.buffer_spec_decoder import (
    count_spec_bytes,
    count_strided_elements,
    create_element_view,
    get_capacity_bytes,
    get_optional_item,
    is_count_list,
    mix_spec,
)
from shoal.mpi.native.layout import SpecFields
from shoal.mpi.native.window_layout import (
    ACCUMULATE,
    ATOMIC,
    COMPARE_AND_SWAP,
    FETCH_AND_OP,
    FIRST_ATTEMPT,
    GET,
    NO_EPOCH,
    PUT,
    AccessBuffer,
    AccessPlan,
    WindowStruct,
    WindowTarget,
)
from shoal.mpi.native.window_lock_entries import find_direct_target, try_lock_target, unlock_target

KIND, ORIGIN, TARGET_RANK, TARGET, OP, RESULT, COMPARE = range(7)  # indices of the arguments
ORIGIN_BUFFER, RESULT_BUFFER, COMPARE_BUFFER, BUFFER_COUNT = range(4)  # indices of `buffers`
DISPLACEMENT, COUNT, DATATYPE, EXCESS_FIELD = range(4)  # indices of the argument `target`
UNLIMITED_BYTES = 1 << 62
STAGING_BYTES = 256 << 10  # the chunk size of `accumulate_into_process`: fits in L2, and a multiple of every item size


@kernel
def mix_access_buffer(key: int, spec: PyObject, buffer: AccessBuffer) -> int:
    """Fill in `buffer` from `spec`, and return `key` hashed with the format of `spec`, or NO_KEY if unsupported.

    Whatever the result, the caller must decref `buffer.exported_array`.
    """
    fields = cast(SpecFields, allocate_stack_words())
    key = mix_spec(key, spec, fields)
    buffer.exported_array = fields.exported_array
    if key == NO_KEY or is_count_list(fields.counts):
        return NO_KEY
    buffer.data, buffer.size_bytes = get_buffer_address(fields.memory), get_capacity_bytes(fields.memory)
    buffer.counts = fields.counts
    return key


@kernel
def get_target_field(target: PyObject, index: int) -> PyObject:
    """Return a borrowed reference to a field of `target` (displacement, count, datatype), or NULL if omitted."""
    if has_type_flag(target, LIST_SUBCLASS | TUPLE_SUBCLASS):
        return (get_optional_item(target, index) or get_none()) if index < get_size(target) else NULL
    return target if index == 0 and target != get_none() else NULL


@kernel
def hash_access(args: WordArray[PyObject], arg_count: int, buffers: StructArray[AccessBuffer]) -> int:
    """Return the plan key of an access, and fill in `buffers` from its origin, result and compare arguments."""
    for index in range(BUFFER_COUNT):
        buffers[index].exported_array = NULL
    key = mix_words(start_digest(cast(int, args[KIND])), cast(int, get_target_field(args[TARGET], DATATYPE)))
    key = mix_words(key, cast(int, args[OP] if arg_count > OP else get_none()))
    if get_target_field(args[TARGET], EXCESS_FIELD):
        return NO_KEY
    key = mix_access_buffer(key, args[ORIGIN], buffers[ORIGIN_BUFFER])
    for index in range(RESULT, arg_count):
        key = mix_access_buffer(key, args[index], buffers[RESULT_BUFFER + index - RESULT])
    return key


@kernel
def copy_target(pid: int, address: Address, data: Address, size_bytes: int, is_put: bool) -> bool:
    """Copy `data` to `address` in process `pid` (0: this process) if `is_put`, or else back. Return True on success."""
    if not pid:
        copy_bytes(address if is_put else data, data if is_put else address, size_bytes)
        return True
    runs = cast(StructArray[IoVector], allocate_stack_words())
    runs[0].address, runs[0].size_bytes = address, size_bytes
    return transfer_runs(is_put, pid, data, runs, 1)


@kernel
def fetch_and_apply_op(plan: AccessPlan, memory: Address, origin: Address, result: Address, size_bytes: int) -> None:
    """Copy `memory` to `result` unless that is NULL, and then apply the op of `plan` to `memory` and `origin`."""
    if result:
        copy_bytes(result, memory, size_bytes)
    if plan.reduction_address:
        operands: WordArray[Address] = allocate_stack_words()
        operands[0], operands[1] = memory, origin
        # (function, targets, sources, source_count, element_count, divisor, second_target)
        call_reduction(plan.reduction_address, operands, operands, 2, size_bytes // plan.itemsize, 1, NULL)
    elif plan.reads_origin:
        copy_bytes(memory, origin, size_bytes)


@kernel
def accumulate_into_process(
    plan: AccessPlan,
    pid: int,
    address: Address,
    origin: Address,
    result: Address,
    size_bytes: int,
) -> bool:
    """Run `fetch_and_apply_op` on `address` in process `pid`, through a staging buffer. Return whether it succeeded."""
    storage = PyBytes_FromStringAndSize(NULL, min(size_bytes, STAGING_BYTES))
    if not storage:
        PyErr_Clear()
        return False
    staging, offset = get_bytes_data(storage), 0
    thread_state = release_gil_if_large(size_bytes)
    while offset < size_bytes:
        chunk_bytes = min(size_bytes - offset, STAGING_BYTES)
        if not copy_target(pid, address + offset, staging, chunk_bytes, False):
            break
        fetch_and_apply_op(plan, staging, origin + offset, result + offset if result else NULL, chunk_bytes)
        if plan.reads_origin and not copy_target(pid, address + offset, staging, chunk_bytes, True):
            break
        offset += chunk_bytes
    restore_gil(thread_state)
    decref(storage)
    return offset == size_bytes


@kernel
def swap_if_equal(pid: int, address: Address, buffers: StructArray[AccessBuffer], size_bytes: int) -> bool:
    """Do a compare-and-swap of at most a word at `address` in process `pid`. Return False if the copy fails."""
    old_value, expected_value = allocate_stack_words(), allocate_stack_words()
    old_value[0] = expected_value[0] = 0
    copy_bytes(cast(Address, expected_value), buffers[COMPARE_BUFFER].data, size_bytes)
    if not copy_target(pid, address, cast(Address, old_value), size_bytes, False):
        return False
    origin = buffers[ORIGIN_BUFFER].data
    if old_value[0] == expected_value[0] and not copy_target(pid, address, origin, size_bytes, True):
        return False
    copy_bytes(buffers[RESULT_BUFFER].data, cast(Address, old_value), size_bytes)
    return True


@kernel
def copy_between_arrays(target: PyArrayObject, source: PyArrayObject) -> bool:
    """Copy the bytes of `source` to `target` in C order. Return False if their sizes differ or allocation fails."""
    size_bytes = count_array_bytes(source)
    if size_bytes != count_array_bytes(target):
        return False
    needs_staging = is_strided(source) and is_strided(target)
    source_view, target_view = create_strided_view(source), create_strided_view(target)
    storage = PyBytes_FromStringAndSize(NULL, size_bytes if needs_staging else 0)
    is_allocated = source_view != NULL and target_view != NULL and storage != NULL
    if is_allocated:
        contiguous_array = target if is_strided(source) else source
        packed = get_bytes_data(storage) if needs_staging else contiguous_array.data
        thread_state = release_gil_if_large(size_bytes)
        if is_strided(source):
            copy_view_range(source_view, 0, packed, size_bytes, PACK)
        if needs_staging or not is_strided(source):
            copy_view_range(target_view, 0, packed, size_bytes, UNPACK)
        restore_gil(thread_state)
    else:
        PyErr_Clear()
    decref(source_view)
    decref(target_view)
    decref(storage)
    return is_allocated


@kernel
def copy_strided(
    plan: AccessPlan, origin: AccessBuffer, address: Address, capacity_bytes: int, counts: PyObject, is_put: bool
) -> bool:
    """Copy between `origin` and `counts` elements at `address` in this process. Return False if the sizes differ."""
    count = count_strided_elements(origin.counts, origin.size_bytes, plan.origin_format)
    origin_view = create_element_view(plan.origin_format, origin.data, origin.size_bytes, count)
    if counts:
        count = count_strided_elements(counts, capacity_bytes, plan.target_format)
    target_view = create_element_view(plan.target_format, address, capacity_bytes, count)
    is_done = False
    if origin_view and target_view:
        is_done = copy_between_arrays(target_view if is_put else origin_view, origin_view if is_put else target_view)
    decref(origin_view)
    decref(target_view)
    return is_done


@kernel
def count_access_bytes(plan: AccessPlan, kind: int, target_count: PyObject, buffers: StructArray[AccessBuffer]) -> int:
    """Return the size of an access, or INVALID_COUNT if `buffers` and a non-NULL `target_count` disagree on it."""
    origin = buffers[ORIGIN_BUFFER]
    size_bytes = count_spec_bytes(origin.counts, origin.size_bytes, plan.origin_element_bytes, 1)
    if size_bytes == INVALID_COUNT or (kind >= FETCH_AND_OP and size_bytes != plan.origin_element_bytes):
        return INVALID_COUNT
    if target_count:
        target_bytes = count_spec_bytes(target_count, UNLIMITED_BYTES, plan.target_element_bytes, 1)
        size_bytes = target_bytes if target_bytes == size_bytes or not plan.reads_origin else INVALID_COUNT
    # The kinds after ACCUMULATE have a result buffer, and those from FETCH_AND_OP on access a single element.
    for index in range(RESULT_BUFFER, RESULT_BUFFER + (kind > ACCUMULATE) + (kind == COMPARE_AND_SWAP)):
        buffer = buffers[index]
        if count_spec_bytes(buffer.counts, buffer.size_bytes, plan.result_element_bytes, 1) != size_bytes:
            return INVALID_COUNT
    return size_bytes


@kernel
def try_planned_access(
    window: WindowStruct,
    target: WindowTarget,
    plan: AccessPlan,
    args: WordArray[PyObject],
    buffers: StructArray[AccessBuffer],
) -> bool:
    """Make an access whose plan is cached, and return True. Return False if it is invalid, unsupported or blocked."""
    kind = PyLong_AsLong(args[KIND])
    displacement_object = get_target_field(args[TARGET], DISPLACEMENT)
    displacement = PyLong_AsLong(displacement_object) if displacement_object else 0
    if not 0 <= displacement <= target.size_bytes // target.unit_bytes:
        PyErr_Clear()
        return False
    offset = displacement * target.unit_bytes
    address, capacity_bytes = target.address + offset, target.size_bytes - offset
    counts = get_target_field(args[TARGET], COUNT)
    origin = buffers[ORIGIN_BUFFER].data
    if plan.origin_format.strided_template:
        return not target.pid and copy_strided(
            plan, buffers[ORIGIN_BUFFER], address, capacity_bytes, counts, kind == PUT
        )
    size_bytes = count_access_bytes(plan, kind, counts, buffers)
    if not 0 < size_bytes <= capacity_bytes:
        return False
    if target.pid and has_group_failed(window.comm.local_backend):  # the pid of a rank that has died may be reused
        return False
    if kind in (PUT, GET):
        thread_state = release_gil_if_large(size_bytes)
        is_done = copy_target(target.pid, address, origin, size_bytes, kind == PUT)
        restore_gil(thread_state)
        return is_done
    result = NULL if kind == ACCUMULATE else buffers[RESULT_BUFFER].data
    if result and abs(result - origin) < size_bytes:  # writing the result would change the operand
        return False
    if not try_lock_target(window, target, window.comm.rank, ATOMIC, FIRST_ATTEMPT):
        return False
    if kind == COMPARE_AND_SWAP:
        is_done = swap_if_equal(target.pid, address, buffers, size_bytes)
    elif target.pid:
        is_done = accumulate_into_process(plan, target.pid, address, origin, result, size_bytes)
    else:
        thread_state = release_gil_if_large(size_bytes)
        fetch_and_apply_op(plan, address, origin, result, size_bytes)
        restore_gil(thread_state)
        is_done = True
    unlock_target(window, target, window.comm.rank, ATOMIC)
    return is_done


@entry
def window_try_access(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Make an access if its plan is cached and no lock is busy. Return whether the access was made."""
    target = find_direct_target(self, args[TARGET_RANK])
    if not target or (target.epoch == NO_EPOCH and not self.is_fence_open):
        return PyBool_FromLong(False)
    buffers = cast(StructArray[AccessBuffer], allocate_stack_words())
    plan = find_plan(self.comm.process, hash_access(args, arg_count, buffers))
    is_done = plan != NULL and try_planned_access(self, target, cast(AccessPlan, get_bytes_data(plan)), args, buffers)
    decref(plan)
    for index in range(BUFFER_COUNT):
        decref(buffers[index].exported_array)
    return PyBool_FromLong(is_done)


@entry
def window_hash_access(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the plan key of an access, or NO_KEY if its plan cannot be cached."""
    buffers = cast(StructArray[AccessBuffer], allocate_stack_words())
    key = hash_access(args, arg_count, buffers)
    for index in range(BUFFER_COUNT):
        decref(buffers[index].exported_array)
    return PyLong_FromLong(key)


@entry
def window_transfer_runs(self: WindowStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(is_put, pid, data_address, runs_address, run_count): return the result of `transfer_runs`."""
    is_put = PyLong_AsLong(args[0]) != 0
    pid, data, run_count = PyLong_AsLong(args[1]), get_address_argument(args[2]), PyLong_AsLong(args[4])
    runs = cast(StructArray[IoVector], get_address_argument(args[3]))
    return PyBool_FromLong(transfer_runs(is_put, pid, data, runs, run_count))
