"""Loading the compiled kernels, and exposing their entry points (exported functions) as Python functions and types."""

__lazy_modules__ = ["subprocess", "tempfile"]  # only a cold cache needs them

import ctypes
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from shoal.core.dtypes import DType
from shoal.core.errors import Error
from shoal.core.futures import run_in_thread
from shoal.kernels import layout
from shoal.kernels.toolchain import abi_checks, machine
from shoal.kernels.toolchain.cache import load_or_compile

# The compiler disables garbage collection, which would take a tenth of its time.
_BUILD_PROGRAM = "import gc; gc.disable(); from shoal.kernels.toolchain.build import main; main()"
_COMPILE_TIMEOUT_SECONDS = 120  # a rank waits this long for another rank's compilation, then compiles by itself
_llvm_lock = threading.RLock()

# From CPython's methodobject.h, structmember.h, object.h and typeslots.h.
_METH_FASTCALL, _METH_KEYWORDS = 0x80, 0x2
_T_OBJECT, _T_LONGLONG, _T_PYSSIZET, _READONLY = 6, 17, 19, 1
_IMMUTABLETYPE, _BASETYPE, _HAVE_VECTORCALL, _HAVE_GC, _METHOD_DESCRIPTOR = 1 << 8, 1 << 10, 1 << 11, 1 << 14, 1 << 17
_TP_CALL, _TP_CLEAR, _TP_DEALLOC, _TP_DESCR_GET, _TP_METHODS, _TP_TRAVERSE, _TP_MEMBERS = 50, 51, 52, 54, 64, 71, 72


class _MethodDef(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), ("code", ctypes.c_void_p), ("flags", ctypes.c_int), ("doc", ctypes.c_char_p))


class _MemberDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("type", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _TypeSlot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("value", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    )


_PyType_FromSpec = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(("PyType_FromSpec", ctypes.pythonapi))
_PyCFunction_NewEx = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def _leak_definition(definition: Any) -> int:
    """Return the address of the ctypes object `definition`, and never free it: CPython keeps pointers into it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))
    return ctypes.addressof(definition)


def _compile_kernels() -> bytes:
    logging.getLogger("shoal").warning("shoal is compiling its kernels for this machine, which takes some seconds")
    # The compiler has its own process and working directory, so that ranks never import Numba, and so that neither
    # the user's NUMBA_ variables nor a .numba_config.yaml affect the code.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {"NUMBA_OPT": "0", "PYTHONPATH": os.pathsep.join(map(os.path.abspath, map(str, sys.path)))}
    environment["PYTHON_LAZY_IMPORTS"] = "normal"  # Numba cannot type a global that is an unresolved lazy import
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-Pc", _BUILD_PROGRAM]
        result = subprocess.run(command, env=environment, cwd=directory, capture_output=True)
    if result.returncode:
        output = result.stderr.decode(errors="replace")
        raise Error(f"shoal could not compile its kernels: the compiler ended with code {result.returncode}\n{output}")
    return result.stdout.partition(machine.OUTPUT_MARKER)[2]


@cache
def load_entry_points() -> dict[str, int]:
    """Return the address of each entry point by name. Compile the kernels if the cache is cold."""
    numpy_symbols = abi_checks.get_numpy_symbols()
    abi_checks.check_abi(numpy_symbols)
    with _llvm_lock:
        names, _, code = load_or_compile("entries", _compile_kernels, _COMPILE_TIMEOUT_SECONDS).partition(b"\n")
        addresses = machine.link_object_code(code, names.decode().split(), numpy_symbols)
    return {name.removeprefix("shoal_"): address for name, address in addresses.items()}


@cache
def get_function(name: str, accepts_keywords: bool = False) -> Callable[..., Any]:
    """Return the entry point `function_<name>`. With `accepts_keywords`, CPython also passes it `kwnames`."""
    flags = _METH_FASTCALL | (_METH_KEYWORDS if accepts_keywords else 0)
    definition = _MethodDef(name.encode(), load_entry_points()[f"function_{name}"], flags)
    return _PyCFunction_NewEx(_leak_definition(definition), None, None)


def create_python_type(structure: type[layout.PyObject], method_prefix: str, attribute_prefix: str = "") -> Any:
    """Return a base class with the instance layout `structure`. It must have an Owned (strong reference) field.

    The methods are the entry points whose names start with `method_prefix`. Each one-word field becomes an attribute,
    with `attribute_prefix` before its name: an Owned field holds an object or None, and any other holds an integer.
    """
    methods = [
        _MethodDef(name.removeprefix(method_prefix).encode(), address, _METH_FASTCALL)
        for name, address in load_entry_points().items()
        if name.startswith(method_prefix)
    ]
    method_table = _leak_definition((_MethodDef * (len(methods) + 1))(*methods))
    return _create_type(structure, _BASETYPE, {_TP_METHODS: method_table}, _list_members(structure, attribute_prefix))


def create_method_type(structure: type[layout.PyObject], bind_entry_point: str) -> Any:
    """Return a type whose instances are method descriptors, which CPython calls without creating a bound method.

    The fields `vectorcall` and `attributes` of `structure` hold an instance's vectorcall function and its `__dict__`.
    `bind_entry_point` is the name of the entry point that implements tp_descr_get.
    """
    dict_offset = layout.get_offset(structure, "attributes")
    members = [
        _MemberDef(b"__vectorcalloffset__", _T_PYSSIZET, layout.get_offset(structure, "vectorcall"), _READONLY),
        _MemberDef(b"__dictoffset__", _T_PYSSIZET, dict_offset, _READONLY),
        _MemberDef(b"__dict__", _T_OBJECT, dict_offset, _READONLY),
    ]
    call_address = ctypes.cast(ctypes.pythonapi.PyVectorcall_Call, ctypes.c_void_p).value
    slots = {_TP_CALL: call_address, _TP_DESCR_GET: load_entry_points()[bind_entry_point]}
    flags = _IMMUTABLETYPE | _HAVE_VECTORCALL | _METHOD_DESCRIPTOR
    return _create_type(structure, flags, slots, members + _list_members(structure, prefix="_"))


def _list_members(structure: type[layout.PyObject], prefix: str) -> list[_MemberDef]:
    members = []
    for name, c_type, *_ in structure._fields_:
        offset = layout.get_offset(structure, name)
        if c_type is ctypes.c_int64 and not name.startswith("_"):
            is_owned = offset < layout.REFERENCE_FIELDS_OFFSET + layout.MAX_REFERENCE_FIELDS * layout.WORD_BYTES
            members.append(_MemberDef((prefix + name).encode(), _T_OBJECT if is_owned else _T_LONGLONG, offset))
    return members


def _create_type(structure: type[layout.PyObject], flags: int, slots: dict[int, Any], members: list[_MemberDef]) -> Any:
    entry_points = load_entry_points()
    slots = slots | {
        _TP_MEMBERS: _leak_definition((_MemberDef * (len(members) + 1))(*members)),  # a zeroed entry ends each table
        _TP_TRAVERSE: entry_points["traverse_object"],
        _TP_CLEAR: entry_points["clear_object"],
        _TP_DEALLOC: entry_points["free_object"],
    }
    slot_table = (_TypeSlot * (len(slots) + 1))(*(_TypeSlot(*slot) for slot in slots.items()))
    type_name = f"shoal.kernels.{structure.__name__}".encode()
    spec = _TypeSpec(type_name, ctypes.sizeof(structure), 0, flags | _HAVE_GC, slot_table)
    return _PyType_FromSpec(_leak_definition(spec))


def load_reduction_compiler() -> Callable[[DType, DType, str, bool], bytes]:
    """Import and return the compiler of reductions, which a rank needs only after a miss in the disk cache."""
    from shoal.kernels.reduction.reduction_codegen import compile_reduction

    return compile_reduction


@cache
def get_reduction_address(source: DType, target: DType, op: str, is_scan: bool = False) -> int:
    """Return the address of the loop that reduces `source` elements with `op` into `target`. Compile on first use."""
    name = f"{'scan' if is_scan else 'reduce'}-{op}-{source.name}-{target.name}"

    def compile_code() -> bytes:
        return load_reduction_compiler()(source, target, op, is_scan)

    def link_code() -> int:
        with _llvm_lock:
            # At exit, the cache cannot import `tempfile`. The timeout is 0, as compiling is faster than waiting.
            code = compile_code() if sys.is_finalizing() else load_or_compile(name, compile_code, timeout_seconds=0)
            return machine.link_object_code(code, ["reduce"], {})["reduce"]

    # Ctrl-C inside llvmlite can make it free memory twice, and only the main thread runs signal handlers.
    try:
        future = run_in_thread("compiler", link_code, is_daemon=False)
    except RuntimeError:  # the process is at its limit of threads, or the interpreter is exiting
        return link_code()
    return future.result()
