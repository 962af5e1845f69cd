"""The compiled methods of `Executor`, which runs the bytecode program of a collective between hosts.

A plan holds a call's validated properties, and its seed is their hash. A program starts with guards, which check
that it is valid for the call's lengths. An `@entry` docstring starts with the method's arguments.
"""

from typing import cast

from shoal.kernels.collectives.blocks import get_plan
from shoal.kernels.cpython.cpython_api import (
    PyList_GetItem,
    PyLong_FromLong,
    discard_result,
    get_bytes_data,
    get_dict_item,
    get_size,
    incref,
    set_reference,
)
from shoal.kernels.cpython.entry_points import return_none
from shoal.kernels.layout import (
    BLOCKED,
    MISMATCHED,
    NULL,
    PROGRESSED,
    RAISED,
    ExecutorStruct,
    PyObject,
    StatusCode,
    WordArray,
)
from shoal.kernels.network.executor import run_program
from shoal.kernels.primitives.hashing import compute_signature
from shoal.kernels.toolchain.declarations import entry, get_address, kernel
from shoal.kernels.upcalls import ExecutorUpcalls, bind_upcall

compile_program = bind_upcall(ExecutorUpcalls.compile_program)


@kernel
def select_program(executor: ExecutorStruct, programs: PyObject) -> StatusCode:
    """Set `executor.program` to the first of `programs` whose guards pass. Return DONE, MISMATCHED or RAISED."""
    for index in range(get_size(programs)):
        set_reference(get_address(executor.program), incref(PyList_GetItem(programs, index)))
        executor.instruction_offset = 0
        status = run_program(executor)
        if status != MISMATCHED:
            return status
    return MISMATCHED


@entry
def executor_start(self: ExecutorStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(plan, counts): start a call. Compile a program if no cached program's guards pass."""
    plan = get_plan(args[0])
    set_reference(get_address(self.plan), incref(args[0]))
    set_reference(get_address(self.counts), incref(args[1]))
    self.signature = compute_signature(plan.seed, plan.rank, plan.size, cast(WordArray[int], get_bytes_data(args[1])))
    self.has_checked_signatures, self.has_progressed = False, True
    while True:
        programs = get_dict_item(self.programs_by_seed, plan.seed)
        status = select_program(self, programs) if programs else MISMATCHED
        if status != MISMATCHED:
            return return_none(status)
        if discard_result(compile_program(self, plan.seed)) == RAISED:
            return NULL


@entry
def executor_progress(self: ExecutorStruct, args: WordArray[PyObject], arg_count: int) -> PyObject:
    """(): continue the call. Return BLOCKED, PROGRESSED, DONE, or MISMATCHED if the ranks made different calls."""
    status = run_program(self)
    if status == BLOCKED and self.has_progressed:
        status = PROGRESSED
    self.has_progressed = False
    return NULL if status == RAISED else PyLong_FromLong(status)
