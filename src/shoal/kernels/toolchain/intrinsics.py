"""Numba intrinsics for kernels (compiled functions): atomics, fences, prefetches, copies, indirect calls."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from shoal.kernels.layout import IS_X86, WORD_BYTES, Address, WordArray
from shoal.kernels.toolchain.declarations import get_signature

I8, I32, I64, VOID = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.VoidType()
STACK_WORDS = 64  # the maximum number of axes that a NumPy array can have


def declare_intrinsic(argument_count: int, result_type: Any, emit: Callable[..., Any]) -> Any:
    """Return a function for kernels to call, whose inline code is what `emit(builder, *arguments)` generates."""

    def get_type(*_: Any) -> tuple[Any, Any]:
        signature = result_type(*[types.int64] * argument_count)
        return signature, lambda _context, builder, _signature, args: emit(builder, *args)

    # Numba takes the intrinsic's arity from the signature of `get_type`.
    names = ["context", *(f"argument{index}" for index in range(argument_count))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    get_type.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(get_type)


def declare_instruction[**P, R](emit: Callable[Concatenate[ir.IRBuilder, P], R]) -> Callable[P, R]:
    """Declare an inline function. The annotations of `emit` are the kernels' types, but `emit` receives LLVM values."""
    signature = get_signature(emit)
    return declare_intrinsic(len(signature.args) - 1, signature.return_type, emit)


def declare_symbol(name: str, result_type: Any = types.int64) -> Any:
    """Return a function that returns the address of the C variable `name` of CPython or NumPy."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        variable = builder.module.globals.get(name) or ir.GlobalVariable(builder.module, I64, name)
        return builder.ptrtoint(variable, I64)

    return declare_intrinsic(0, result_type, emit)


def declare_static_memory(name: str, size_bytes: int) -> Callable[[], Address]:
    """Return a function, which only one kernel may call, that returns the address of `size_bytes` zeroed bytes."""

    def emit(builder: ir.IRBuilder) -> ir.Value:
        variable = ir.GlobalVariable(builder.module, ir.ArrayType(I64, size_bytes // WORD_BYTES), f"shoal.{name}")
        variable.initializer = variable.value_type(None)
        return builder.ptrtoint(variable, I64)

    return declare_intrinsic(0, types.int64, emit)


def declare_indirect_call(argument_count: int, result_type: Any = types.void) -> Any:
    """Return a function that calls the C function at its first argument, passing `argument_count` further words."""
    is_void = result_type is types.void
    function_type = ir.FunctionType(VOID if is_void else ir.IntType(result_type.bitwidth), [I64] * argument_count)

    def emit(builder: ir.IRBuilder, address: ir.Value, *args: ir.Value) -> ir.Value | None:
        value = builder.call(_emit_pointer(builder, address, function_type), args)
        return None if is_void else value

    return declare_intrinsic(1 + argument_count, result_type, emit)


def _emit_pointer(builder: ir.IRBuilder, address: ir.Value, pointee: ir.Type = I64) -> ir.Value:
    return builder.inttoptr(address, pointee.as_pointer())


def _call_llvm(builder: ir.IRBuilder, name: str, *args: ir.Value) -> None:
    function_type = ir.FunctionType(VOID, [argument.type for argument in args])
    builder.call(cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{name}"), args)


@declare_instruction
def allocate_stack_words(builder: ir.IRBuilder) -> WordArray[Any]:
    """Return STACK_WORDS uninitialized words that are valid until the calling kernel returns."""
    return builder.ptrtoint(cgutils.alloca_once(builder, I64, STACK_WORDS), I64)


@declare_instruction
def load_acquire(builder: ir.IRBuilder, address: Address) -> int:
    return builder.load_atomic(_emit_pointer(builder, address), "acquire", WORD_BYTES)


@declare_instruction
def store_release(builder: ir.IRBuilder, address: Address, value: int) -> None:
    builder.store_atomic(value, _emit_pointer(builder, address), "release", WORD_BYTES)


@declare_instruction
def fetch_add(builder: ir.IRBuilder, address: Address, value: int) -> int:
    return builder.atomic_rmw("add", _emit_pointer(builder, address), value, "seq_cst")


@declare_instruction
def fetch_max(builder: ir.IRBuilder, address: Address, value: int) -> int:
    return builder.atomic_rmw("max", _emit_pointer(builder, address), value, "seq_cst")


@declare_instruction
def fetch_or(builder: ir.IRBuilder, address: Address, value: int) -> int:
    return builder.atomic_rmw("or", _emit_pointer(builder, address), value, "seq_cst")


@declare_instruction
def compare_and_swap(builder: ir.IRBuilder, address: Address, expected: int, desired: int) -> int:
    """Store `desired` if the word at `address` equals `expected`. Return the word's previous value."""
    result = builder.cmpxchg(_emit_pointer(builder, address), expected, desired, "seq_cst", "seq_cst")
    return builder.extract_value(result, 0)


@declare_instruction
def full_fence(builder: ir.IRBuilder) -> None:
    builder.fence("seq_cst")


@declare_instruction
def load_fence(builder: ir.IRBuilder) -> None:
    builder.fence("acquire")


@declare_instruction
def stream_fence(builder: ir.IRBuilder) -> None:
    """Order streaming (non-temporal) stores before later stores. On x86-64, a release store does not order them."""
    if IS_X86:
        _call_llvm(builder, "x86.sse.sfence")


def _declare_branch_hint(expected: bool) -> Callable[[object], bool]:
    def emit(builder: ir.IRBuilder, condition: ir.Value) -> ir.Value:
        is_true = builder.icmp_unsigned("!=", condition, I64(0))
        # The empty assembly statement keeps LLVM from removing this branch before it has merged it with the caller's.
        with builder.if_then(builder.not_(is_true) if expected else is_true, likely=False):
            builder.asm(ir.FunctionType(VOID, []), "", "", [], side_effect=True)
        return is_true

    return declare_intrinsic(1, types.boolean, emit)


likely, unlikely = _declare_branch_hint(True), _declare_branch_hint(False)
"""Each returns `bool(condition)`. Hint at the value in a small collective: LLVM moves the other branch out of line."""


@declare_instruction
def pause(builder: ir.IRBuilder) -> None:
    """Delay one iteration of a spin loop."""
    if IS_X86:
        _call_llvm(builder, "x86.sse2.pause")
    else:
        _call_llvm(builder, "aarch64.isb", I32(15))  # `isb sy`, because `yield` does nothing on cores without SMT


@declare_instruction
def copy_fixed(builder: ir.IRBuilder, target: Address, source: Address, size_bytes: int) -> None:
    """Copy a constant `size_bytes` of at most a cache line, which compiles to loads and stores."""
    cgutils.raw_memcpy(builder, _emit_pointer(builder, target, I8), _emit_pointer(builder, source, I8), size_bytes, 1)


@declare_instruction
def copy_string(builder: ir.IRBuilder, target: Address, source: Address, size_bytes: int) -> None:
    """Copy with `rep movsb`, whose stores precede every later store. On AArch64, this does nothing."""
    if IS_X86:
        signature = ir.FunctionType(ir.LiteralStructType([I64] * 3), [I64] * 3)
        constraints = "={di},={si},={cx},0,1,2,~{memory},~{dirflag}"
        builder.asm(signature, "rep movsb", constraints, [target, source, size_bytes], side_effect=True)


@declare_instruction
def fill_zeros(builder: ir.IRBuilder, target: Address, size_bytes: int) -> None:
    cgutils.memset(builder, _emit_pointer(builder, target, I8), size_bytes, 0)


@declare_instruction
def stream_line(builder: ir.IRBuilder, target: Address, source: Address) -> None:
    """Copy one cache line to an aligned `target`, with a store that bypasses the cache."""
    line_type = ir.VectorType(I64, 8)
    value = builder.load(_emit_pointer(builder, source, line_type), align=1)
    store = builder.store(value, _emit_pointer(builder, target, line_type), align=64)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def _emit_prefetch(builder: ir.IRBuilder, address: Address, *, is_write: bool, locality: int) -> None:
    pointer = _emit_pointer(builder, address, I8)
    _call_llvm(builder, "prefetch.p0", pointer, I32(int(is_write)), I32(locality), I32(1))  # 1 selects the data cache


def emit_read_prefetch(builder: ir.IRBuilder, address: Address) -> None:
    """Start to load the cache line at `address` into L2. A prefetch never faults."""
    _emit_prefetch(builder, address, is_write=False, locality=2)


prefetch_to_read = declare_instruction(emit_read_prefetch)


@declare_instruction
def prefetch_to_write(builder: ir.IRBuilder, address: Address) -> None:
    """Start to take exclusive ownership of the cache line at `address`. A prefetch never faults."""
    _emit_prefetch(builder, address, is_write=True, locality=3)


# Calls a compiled reduction loop.
# Arguments: (function_address, targets, sources, source_count, element_count, divisor, second_target).
call_reduction: Callable[[Address, WordArray[Address], WordArray[Address], int, int, int, Address], None] = (
    declare_indirect_call(6)
)
