import ctypes
import mmap
import os
import subprocess
import sys

import llvmlite.binding as llvm
import pytest

from shoal.kernels.layout import IS_X86
from shoal.kernels.toolchain import machine

SVE2_SUM_SCRIPT = """
import llvmlite.binding as llvm, ml_dtypes, numpy as np
llvm.get_host_cpu_features = lambda: llvm.FeatureMap({"neon": True, "sve2": True})
from tests.kernels.reduction.test_reduction_codegen import run_reduction, compile_uncached_reduction
print(set(run_reduction([np.ones(1000, ml_dtypes.bfloat16)] * 2, get_address=compile_uncached_reduction).tolist()))
"""
CALLER_IR = """
declare i32 @get_answer()
define i32 @call_and_increment() {
  %answer = call i32 @get_answer()
  %result = add i32 %answer, 1
  ret i32 %result
}
"""
RETURN_41_X86_CODE = bytes.fromhex("b829000000c3")  # mov eax, 41; ret


@pytest.mark.skipif(not IS_X86, reason="the callee is x86-64 code")
def test_compiled_code_calls_a_function_at_a_32_bit_address():
    """CPython's functions have such addresses in the executables of Debian and Ubuntu, which are not PIE."""
    flags, protection = mmap.MAP_PRIVATE | mmap.MAP_32BIT, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
    page = mmap.mmap(-1, mmap.PAGESIZE, flags, protection)
    page.write(RETURN_41_X86_CODE)
    code = machine.emit_object_code(llvm.parse_assembly(CALLER_IR))
    imports = {"get_answer": ctypes.addressof(ctypes.c_char.from_buffer(page))}
    [address] = machine.link_object_code(code, ["call_and_increment"], imports).values()
    assert ctypes.CFUNCTYPE(ctypes.c_int)(address)() == 42


@pytest.mark.skipif(IS_X86, reason="SVE exists only on AArch64")
def test_a_cpu_that_reports_sve2_but_has_no_sve_sums_bfloat16():
    environment = os.environ | {"QEMU_CPU": "neoverse-n1"}  # a CPU without SVE
    result = subprocess.run([sys.executable, "-c", SVE2_SUM_SCRIPT], env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "{2.0}\n"), result.stderr
