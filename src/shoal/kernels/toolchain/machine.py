"""LLVM's back end for the host CPU: compiling IR to object code, and linking object code into this process."""

import ctypes
import itertools
from collections.abc import Collection, Mapping
from functools import cache

import llvmlite
import llvmlite.binding as llvm

OUTPUT_MARKER = b"\0shoal kernels\0"  # precedes the compiler subprocess's output, as sitecustomize may also print
INLINING_THRESHOLD = 500  # LLVM's default of 225 leaves calls of short kernels on the path of a small collective
_library_indices = itertools.count()


@cache
def get_cpu_features() -> str:
    """Return the features of the host CPU that the code may use, in LLVM's comma-separated form."""
    try:
        features = llvm.get_host_cpu_features().flatten().split(",")
    except RuntimeError:  # LLVM cannot detect the features, so it will derive them from the CPU's name
        features = []
    if get_architecture() != "x86_64":
        # The code uses fixed-width vectors. Also, a virtual machine may report a feature or a CPU name that implies
        # SVE or SME although their instructions fault. The last entry for a feature takes precedence.
        features += ["-sve", "-sme"]
    return ",".join(filter(None, features))


def get_architecture() -> str:
    return llvm.get_process_triple().partition("-")[0]


def describe_target() -> str:
    """Return every property of this machine that the object code depends on."""
    return f"{llvmlite.__version__} {llvm.get_process_triple()} {llvm.get_host_cpu_name()} {get_cpu_features()}"


def _create_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()  # for inline assembly
    target = llvm.Target.from_triple(llvm.get_process_triple())
    cpu_name = llvm.get_host_cpu_name()
    return target.create_target_machine(cpu_name, get_cpu_features(), opt=2, reloc="pic", codemodel="small")


def emit_object_code(module: llvm.ModuleRef) -> bytes:
    """Optimize `module` and return its object code.

    No function may be `nonlazybind`: JITLink mislinks such a call to an address below 2 GiB, as in a non-PIE CPython.
    """
    target_machine = _create_target_machine()
    module.triple, module.data_layout = target_machine.triple, str(target_machine.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The loops over data use explicit vectors, and the other loops have one iteration per rank.
    options.loop_vectorization = options.loop_unrolling = options.slp_vectorization = False
    options.inlining_threshold = INLINING_THRESHOLD
    pass_builder = llvm.create_pass_builder(target_machine, options)
    pass_builder.getModulePassManager().run(module, pass_builder)
    return target_machine.emit_object(module)


@cache
def _get_linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(_create_target_machine(), use_jit_link=True, suppress_errors=True)


def link_object_code(code: bytes, names: Collection[str], imports: Mapping[str, int]) -> dict[str, int]:
    """Load `code`, and return the addresses of `names`. `imports` resolves symbols that no library exports."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in names:
        builder.export_symbol(name)
    library = builder.link(_get_linker(), f"shoal{next(_library_indices)}")
    # The code is never unloaded: a daemon thread may be sleeping in it while the interpreter exits.
    for owner in (library, _get_linker()):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    return {name: library[name] for name in names}
