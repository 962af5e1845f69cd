"""The process that compiles the kernels with Numba. It prints the exported functions' names, then the object code.

Ranks wait for this process if no compiled code is cached, so it uses several cores and only the required Numba passes.
"""

import ctypes
import os
import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import __version__ as numba_version
from numba import types
from numba.core import compiler, typed_passes, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.registry import cpu_target

from shoal.kernels.toolchain import abi_checks, machine, sources
from shoal.kernels.toolchain.declarations import INLINE_KERNELS, KERNELS
from shoal.kernels.toolchain.pointers import ResolveAddresses

MAX_WORKER_COUNT = 8  # each process uses about 100 MB of memory
_PASSES = (
    untyped_passes.TranslateByteCode,
    untyped_passes.FixupArgs,
    untyped_passes.IRProcessing,
    ResolveAddresses,
    untyped_passes.ReconstructSSA,
    typed_passes.NopythonTypeInference,
    typed_passes.PreLowerStripPhis,
    typed_passes.IRLegalization,
    typed_passes.AnnotateTypes,
    typed_passes.NativeLowering,
    typed_passes.NoPythonBackend,
)


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        manager = PassManager("shoal")
        for compiler_pass in _PASSES:
            manager.add_pass(compiler_pass, compiler_pass.name())
        manager.finalize()
        return [manager]


def import_kernels() -> None:
    """Populate KERNELS by importing every `*_entries` module, and thereby every other module of kernels."""
    for path in sources.list_source_files():
        if path.stem.endswith("_entries"):
            parts = path.relative_to(sources.PACKAGE_ROOT.parent).with_suffix("").parts
            package = ".".join(parts[:2])
            # Skip the `__init__` of a frontend such as `shoal.torch`: it needs compiled kernels and a framework.
            if package not in sys.modules and (spec := find_spec(package)):
                sys.modules[package] = module_from_spec(spec)
            import_module(".".join(parts))


def _cache_call_signatures() -> None:
    """Make Numba resolve each pair of a function and argument types once, which halves type inference time."""
    typing_context = cpu_target.typing_context
    resolve_call = typing_context.resolve_function_type
    resolve_positional_call = cache(lambda function, argument_types: resolve_call(function, argument_types, {}))
    typing_context.resolve_function_type = lambda function, args, keywords: (
        resolve_call(function, args, keywords) if keywords else resolve_positional_call(function, tuple(args))
    )


def _compile_kernel(name: str, context: Any, library: Any) -> ir.Module:
    """Add the kernel `name` to `library`. Return a module with a wrapper of that name and C's calling convention."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt = False  # kernels do not use Numba's runtime
    flags.error_model = "numpy"  # a division by zero does not raise
    flags.forceinline = True  # into its wrapper, so that LLVM optimizes the kernel once, not before and after inlining
    function, signature, _is_entry_point = KERNELS[name]
    argument_types, result_type = signature.args, signature.return_type
    compilation = compiler.compile_extra(
        context.typing_context, context, function, argument_types, result_type, flags, {}, library, _Pipeline
    )
    # Numba types a variable as float64 if it is assigned both signed and unsigned values.
    assert types.float64 not in compilation.fndesc.typemap.values(), f"{name} mixes signed and unsigned words"
    module = context.create_module(name)
    callee_type = context.call_conv.get_function_type(result_type, argument_types)
    callee = ir.Function(module, callee_type, compilation.fndesc.mangled_name)
    c_result_type = ir.VoidType() if result_type is types.void else context.get_value_type(result_type)
    wrapper = ir.Function(module, ir.FunctionType(c_result_type, [*map(context.get_value_type, argument_types)]), name)
    if function in INLINE_KERNELS:
        wrapper.attributes.add("alwaysinline")
    builder = ir.IRBuilder(wrapper.append_basic_block())
    _status, value = context.call_conv.call_function(builder, callee, result_type, argument_types, wrapper.args)
    if result_type is types.void:
        builder.ret_void()
    else:
        builder.ret(value)
    return module


def _internalize_symbols(module: llvm.ModuleRef, exported_names: list[str]) -> llvm.ModuleRef:
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name not in exported_names and not symbol.is_declaration:
            symbol.linkage = "internal"
    return module


@global_compiler_lock
def _compile_to_bitcode(names: list[str]) -> bytes:
    context = cpu_target.target_context.with_aot_codegen("shoal")
    library = context.codegen().create_library("shoal")
    wrappers = llvm.parse_assembly("")  # linking takes time in proportion to the destination, so link these first
    for name in names:
        wrappers.link_in(llvm.parse_assembly(str(_compile_kernel(name, context, library))))
    library.finalize()
    module = llvm.parse_assembly(library.get_llvm_str())
    module.link_in(wrappers)
    return _internalize_symbols(module, names).as_bitcode()


def _start_worker(names: list[str]) -> Callable[[], bytes]:
    """Fork a process that compiles the kernels `names`, and return a function that waits for their bitcode.

    Unlike the worker of a process pool, the child exits by itself if its parent is killed.
    """
    read_descriptor, write_descriptor = os.pipe()
    try:
        child_pid = os.fork()
    except OSError:
        return lambda: _compile_to_bitcode(names)
    if not child_pid:
        try:
            os.close(read_descriptor)
            with os.fdopen(write_descriptor, "wb") as pipe:
                pipe.write(_compile_to_bitcode(names))
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(write_descriptor)
    return os.fdopen(read_descriptor, "rb").read


def _compile_in_parallel() -> list[bytes]:
    first_name, *names = KERNELS
    first_bitcode = _compile_to_bitcode([first_name])  # makes Numba load what every worker needs, before the forks
    worker_count = min(MAX_WORKER_COUNT, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1)
    readers = [_start_worker(names[index::worker_count]) for index in range(1, worker_count)]
    return [first_bitcode, _compile_to_bitcode(names[::worker_count]), *(read() for read in readers)]


def _verify_object_code(code: bytes) -> None:
    """Run one entry point. A change in the Numba internals that the build uses then fails here, not in a rank."""
    name = "shoal_function_fetch_add"
    address = machine.link_object_code(code, [name], abi_checks.get_numpy_symbols())[name]
    fetch_add = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_ssize_t)(address)
    word = ctypes.c_int64(-5)
    arguments: list[Any] = [ctypes.addressof(word), 1 << 40]
    previous_value = fetch_add(None, (ctypes.py_object * 2)(*arguments), 2)
    if (previous_value, word.value) != (-5, (1 << 40) - 5):
        sys.exit(f"Numba {numba_version} miscompiles the kernels: install a version that shoal's requirements allow")


def main() -> None:
    import_kernels()
    _cache_call_signatures()
    module, *other_modules = map(llvm.parse_bitcode, _compile_in_parallel())
    for other_module in other_modules:
        module.link_in(other_module)
    entry_points = [name for name, kernel in KERNELS.items() if kernel.is_entry_point]
    # Start each function on a cache line, 2**6 bytes. The option is global, so only this process may set it.
    llvm.set_option("shoal", "-align-all-functions=6")
    # With every other symbol internal, LLVM proves that nothing raises, and removes all references to Numba's runtime.
    code = machine.emit_object_code(_internalize_symbols(module, entry_points))
    _verify_object_code(code)
    sys.stdout.buffer.write(machine.OUTPUT_MARKER + " ".join(entry_points).encode() + b"\n" + code)
    sys.stdout.buffer.flush()
    os._exit(0)  # Numba's teardown is slow
