import ctypes
import functools
from fractions import Fraction

import llvmlite.binding as llvm
import numpy as np
import pytest
from llvmlite import ir

from shoal.core.dtypes import NUMERIC_DTYPES
from shoal.kernels import native
from shoal.kernels.layout import IS_X86
from shoal.kernels.reduction import float_conversion
from shoal.kernels.reduction.reduction_codegen import compile_reduction, read_float_control, write_float_control
from shoal.kernels.toolchain import machine
from tests.numpy import cases
from tests.support import oracle

NARROW_FLOAT_NAMES = [
    dtype_name
    for dtype_name in cases.NUMERIC_DTYPE_NAMES
    if NUMERIC_DTYPES[dtype_name].family == "float" and NUMERIC_DTYPES[dtype_name].itemsize < 4
]
REDUCTION_PROTOTYPE = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 4)


def run_reduction(arrays, op="sum", target_name=None, is_scan=False, get_address=native.get_reduction_address):
    """Reduce `arrays` with the kernel that `get_address` returns, into the dtype `target_name` or else their own."""
    source_dtype = arrays[0].dtype
    target_dtype = oracle.get_dtype(target_name) if target_name else source_dtype
    results = np.empty((len(arrays) if is_scan else 1, arrays[0].size), target_dtype)
    targets, sources = (np.array([row.ctypes.data for row in rows], np.int64) for rows in (results, arrays))
    function = REDUCTION_PROTOTYPE(
        get_address(NUMERIC_DTYPES[source_dtype.name], NUMERIC_DTYPES[target_dtype.name], op, is_scan)
    )
    count = len(arrays)
    second_target = np.empty_like(results[0])  # receives a copy of the result
    function(targets.ctypes.data, sources.ctypes.data, count, arrays[0].size, count, second_target.ctypes.data)
    assert is_scan or second_target.tobytes() == results.tobytes()
    if count == 2 and not is_scan:  # two sources and no second target have a loop of their own
        results.view(np.uint8).fill(0xAA)
        function(targets.ctypes.data, sources.ctypes.data, count, arrays[0].size, count, 0)
        assert second_target.tobytes() == results.tobytes()
    return results if is_scan else results[0]


def compile_uncached_reduction(*arguments):
    return machine.link_object_code(compile_reduction(*arguments), ["reduce"], {})["reduce"]


def generate_all_values(dtype_name):
    dtype = oracle.get_dtype(dtype_name)
    return np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)


def generate_rounding_boundaries():
    """Return a float32 for every pattern of the upper 20 bits, combined with the lower bits 0, 1 and 0xFFF."""
    return (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1, 0xFFF])).ravel().view(np.float32)


def assert_conversions_match_numpy(dtype_name, get_address):
    with np.errstate(all="ignore"):
        for values, target_name in (
            (generate_all_values(dtype_name), "float32"),
            (generate_rounding_boundaries(), dtype_name),
        ):
            actual = run_reduction([values], target_name=target_name, get_address=get_address)
            oracle.assert_same_bits(actual, values.astype(oracle.get_dtype(target_name)), any_nan=True)


@pytest.mark.parametrize("dtype_name", NARROW_FLOAT_NAMES)
def test_narrow_floats_are_converted_as_in_numpy_and_ml_dtypes(dtype_name):
    assert_conversions_match_numpy(dtype_name, native.get_reduction_address)


def test_a_cpu_with_no_float16_instructions_gets_the_same_bits(monkeypatch):
    operands = [generate_all_values("float16"), np.random.default_rng(0).permutation(generate_all_values("float16"))]
    expected = run_reduction(operands)
    monkeypatch.setattr(float_conversion, "has_float16_instructions", lambda: False)
    assert_conversions_match_numpy("float16", compile_uncached_reduction)
    oracle.assert_same_bits(run_reduction(operands, get_address=compile_uncached_reduction), expected)


@pytest.mark.parametrize("dtype_name", cases.NUMERIC_DTYPE_NAMES)
def test_every_op_equals_numpy_at_any_length_and_offset(dtype_name):
    for op in cases.list_supported_ops(dtype_name):
        generator = np.random.default_rng(0)
        arrays = [cases.generate_values(generator, dtype_name, (1500,), op) for _ in range(3)]
        full_result = run_reduction(arrays, op)
        oracle.assert_same_bits(full_result, oracle.reduce_arrays(arrays, op), any_nan=True)
        for start, length in (0, 0), (1, 1), (3, 7), (5, 33), (11, 255), (17, 1023):
            element_range = slice(start, start + length)
            oracle.assert_same_bits(
                run_reduction([array[element_range] for array in arrays], op), full_result[element_range]
            )


@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("op", ["sum", "prod", "min", "max"])
def test_nan_propagates_and_signed_zeros_and_nan_payloads_do_not_depend_on_the_index(dtype_name, op):
    special_values = np.array([0.0, -0.0, 1, np.inf, -np.inf, np.nan, -np.nan]).astype(oracle.get_dtype(dtype_name))
    left, right = np.repeat(special_values, 7), np.tile(special_values, 7)
    full_result = run_reduction([np.tile(left, 5), np.tile(right, 5)], op)
    oracle.assert_same_bits(full_result[:49], oracle.reduce_arrays([left, right], op), any_nan=True)
    assert np.isnan(full_result[:49][np.isnan(left) | np.isnan(right)]).all()
    single_results = np.concatenate([run_reduction([left[i : i + 1], right[i : i + 1]], op) for i in range(49)])
    oracle.assert_same_bits(full_result, np.tile(single_results, 5))


@pytest.mark.parametrize(("dtype_name", "op"), [("bfloat16", "avg"), ("float32", "sum"), ("bool", "bxor")])
def test_scan_result_n_equals_the_reduction_of_the_first_n_sources(dtype_name, op):
    arrays = list(cases.generate_values(np.random.default_rng(0), dtype_name, (4, 301)))
    for count, prefix in enumerate(run_reduction(arrays, op, is_scan=True), 1):
        oracle.assert_same_bits(prefix, run_reduction(arrays[:count], op))


def test_a_complex_product_uses_fused_multiply_add():
    left, right = np.random.default_rng(0).standard_normal((2, 100)).view(np.complex128)
    for x, y, product in zip(left, right, run_reduction([left, right], "prod"), strict=True):
        assert product.real == float(Fraction(x.real) * Fraction(y.real) - Fraction(x.imag * y.imag))
        assert product.imag == float(Fraction(x.real) * Fraction(y.imag) + Fraction(x.imag * y.real))


@functools.cache
def compile_float_control_swap():
    """Return a function that sets this thread's floating-point control register, and returns its previous value."""
    register_type = ir.IntType(32 if IS_X86 else 64)
    function = ir.Function(ir.Module(), ir.FunctionType(register_type, [register_type]), "swap")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.branch(body_block := builder.append_basic_block())
    builder.position_at_end(body_block)
    previous_modes = read_float_control(builder)
    write_float_control(builder, *function.args)
    builder.ret(previous_modes)
    address = machine.link_object_code(
        machine.emit_object_code(llvm.parse_assembly(str(function.module))), ["swap"], {}
    )["swap"]
    return ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint64)(address)


FLOAT_MODES = {
    "flush to zero": 0x9FC0 if IS_X86 else 1 << 24 | 1 << 19,
    "round toward zero": 0x7F80 if IS_X86 else 3 << 22,
    **({} if IS_X86 else {"default NaN": 1 << 25}),
}


@pytest.mark.parametrize("dtype_name", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("mode", FLOAT_MODES)
def test_a_thread_with_other_float_modes_gets_the_same_bits_and_keeps_its_modes(dtype_name, mode):
    dtype, swap_modes = oracle.get_dtype(dtype_name), compile_float_control_swap()
    denormals = np.arange(1, 100, dtype=f"u{dtype.itemsize}").view(dtype)
    inexact_rows = np.random.default_rng(0).standard_normal((2, 99)).astype(dtype)
    arrays = [np.concatenate([denormals, row, np.array([-np.nan]).astype(dtype)]) for row in inexact_rows]
    expected = run_reduction(arrays)
    oracle.assert_same_bits(expected, oracle.reduce_arrays(arrays, "sum"), any_nan=True)
    default_modes = swap_modes(FLOAT_MODES[mode])
    try:
        changed_modes = swap_modes(FLOAT_MODES[mode])  # the bits of the mode that this CPU implements
        result = run_reduction(arrays)
    finally:
        final_modes = swap_modes(default_modes)
    oracle.assert_same_bits(result, expected)
    assert final_modes >> 6 == changed_modes >> 6 != default_modes >> 6  # x86 keeps exception flags in the lower bits
