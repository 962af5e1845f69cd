"""The entry points for collectives of Python objects, which serialize, transfer and deserialize the objects.

An object is serialized when the call is made, even if the call is queued. Deserialization follows the last transfer,
with no lock held, so an error there affects only this rank. Each kernel returns a new reference or NULL.

A plan is a cached, validated call. `args` are (obj, kind, root, description=None), where `kind` names the collective
and `description` names the objects in a mismatch error.
"""

from typing import cast

from shoal.kernels.calls.plan_lookup import find_plan, mix_settings
from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    LIST_SUBCLASS,
    PyErr_GetRaisedException,
    PyList_GetItem,
    PyList_New,
    PyList_SetItem,
    PySequence_GetItem,
    decref,
    discard_result,
    get_none,
    get_size,
    has_type_flag,
    incref,
    is_exception_instance,
    raise_exception,
    set_reference,
)
from shoal.kernels.layout import (
    FROM_ROOT,
    NULL,
    OK,
    RAISED,
    PlanStruct,
    ProcessStruct,
    PyObject,
    QueueStruct,
    RequestStruct,
    WordArray,
)
from shoal.kernels.objects.object_collectives import start_object_collective
from shoal.kernels.objects.serializer_entries import deserialize_object, serialize_object
from shoal.kernels.primitives.hashing import start_digest
from shoal.kernels.requests.creation import create_request
from shoal.kernels.requests.submission import ASYNC, BLOCKING, submit
from shoal.kernels.toolchain.declarations import entry, get_address, kernel
from shoal.kernels.upcalls import QueueUpcalls, SerializerUpcalls, bind_upcall

OBJECT_ARGUMENT, KIND_ARGUMENT, ROOT_ARGUMENT, DESCRIPTION_ARGUMENT = range(4)
cache_object_plan, reject_call = bind_upcall(QueueUpcalls.cache_object_plan), bind_upcall(QueueUpcalls.reject_call)
resolve_per_rank_objects = bind_upcall(SerializerUpcalls.resolve_per_rank_objects)


@kernel
def get_object_plan(queue: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """Return the cached plan of the collective's first call, which exchanges a fixed-size block for each object."""
    settings = cast(WordArray[PyObject], get_address(args[KIND_ARGUMENT]))
    key = mix_settings(start_digest(queue.size << 32 | queue.rank), settings, arg_count - KIND_ARGUMENT)
    description = args[DESCRIPTION_ARGUMENT] if arg_count > DESCRIPTION_ARGUMENT else get_none()
    plan = find_plan(queue.process, key)
    return plan or cache_object_plan(queue, key, args[KIND_ARGUMENT], args[ROOT_ARGUMENT], description)


@kernel
def serialize_input(process: ProcessStruct, plan: PlanStruct, value: PyObject, is_snapshot: bool) -> PyObject:
    """Return the list of serialized objects that this rank sends. `value` is one object, or one for each rank.

    With `is_snapshot`, copy the objects' buffers, so that `value` may change before the transfer.
    """
    is_per_rank = plan.has_per_rank_input and plan.reads_input
    is_valid = not is_per_rank or (has_type_flag(value, LIST_SUBCLASS) and get_size(value) == plan.size)
    source = incref(value) if is_valid else resolve_per_rank_objects(process.serializer, value, plan.size)
    objects = PyList_New(plan.size if is_per_rank else plan.reads_input) if source else NULL
    index = 0
    while objects and index < get_size(objects):
        item = PySequence_GetItem(source, index) if is_per_rank else incref(source)
        # `sender` is 0, since only the receiver of a point-to-point message reads it.
        serialized = serialize_object(process.serializer, item, is_snapshot, 0) if item else NULL
        decref(item)
        if serialized:
            PyList_SetItem(objects, index, serialized)
            index += 1
        else:
            decref(objects)
            objects = NULL
    decref(source)
    return objects


@kernel
def deserialize_result(process: ProcessStruct, plan: PlanStruct, objects: PyObject) -> PyObject:
    """Return the root's object, the list of every rank's object, or None if the list `objects` is empty."""
    if not get_size(objects):
        return incref(get_none())
    if plan.pattern == FROM_ROOT:
        return deserialize_object(process.serializer, PyList_GetItem(objects, 0))
    for index in range(get_size(objects)):
        value = deserialize_object(process.serializer, PyList_GetItem(objects, index))
        if not value:
            return NULL
        PyList_SetItem(objects, index, value)
    return incref(objects)


@kernel
def reject_object_call(queue: QueueStruct) -> None:
    """Enqueue a placeholder for a collective whose arguments are invalid, and leave an exception set."""
    error = PyErr_GetRaisedException()
    if not is_exception_instance(error) or discard_result(reject_call(queue, error)) == OK:
        raise_exception(error)
    decref(error)


@kernel
def submit_objects(queue: QueueStruct, plan: PyObject, objects: PyObject, is_async: bool) -> PyObject:
    """Transfer the serialized `objects`. Return the request if `is_async`, and otherwise the deserialized result."""
    request = create_request(queue, is_async)
    if not request or start_object_collective(request, plan, objects) == RAISED:
        decref(request)
        return NULL
    if is_async:
        request.finish_hook = incref(queue.process.deserialize_hook)
        return submit(request, is_async)
    received = submit(request, is_async)
    result = deserialize_result(queue.process, get_plan(plan), received) if received else NULL
    decref(received)
    return result


@kernel
def call_object_collective(queue: QueueStruct, args: WordArray[PyObject], arg_count: int, is_async: bool) -> PyObject:
    plan = get_object_plan(queue, args, arg_count)
    objects = serialize_input(queue.process, get_plan(plan), args[OBJECT_ARGUMENT], is_async) if plan else NULL
    if not objects:
        reject_object_call(queue)
    result = submit_objects(queue, plan, objects, is_async) if objects else NULL
    decref(objects)
    decref(plan)
    return result


@entry
def queue_run_object_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(obj, kind, root, description=None): run the collective, and return its result."""
    return call_object_collective(self, args, arg_count, BLOCKING)


@entry
def queue_start_object_collective(self: QueueStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(obj, kind, root, description=None): start the collective, and return its request."""
    return call_object_collective(self, args, arg_count, ASYNC)


@entry
def function_deserialize_value(self: PyObject, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(request): deserialize the value of a request from `start_object_collective`. This is its finish hook."""
    request = cast(RequestStruct, args[0])
    value = deserialize_result(request.comm.process, get_plan(request.object_plan), request.value)
    set_reference(get_address(request.value), value)
    return incref(get_none()) if value else NULL
