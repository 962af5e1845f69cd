"""Generating `reduce(targets, sources, source_count, element_count, divisor, second_target)` for a dtype and an op.

`targets` and `sources` are arrays of addresses. The sources are combined in order and in registers, so a target may be
a source. The result goes to the first target, and also to the address `second_target` if it is not 0. A scan
stores the result of the first n + 1 sources in target n instead. `divisor` is for the op "avg".

The loops use explicit vectors, since LLVM's vectorizer rejects pointers that may alias. The same code emits the
main loop and the remainder loops, so an element's result is bitwise independent of its index.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import llvmlite.binding as llvm
from llvmlite import ir

from shoal.core.dtypes import DType
from shoal.kernels.layout import IS_X86
from shoal.kernels.reduction.float_conversion import FloatConverter
from shoal.kernels.toolchain import machine

I32, I64 = ir.IntType(32), ir.IntType(64)
# The vector size of the main loop, and of the first remainder loop. With AVX2, 256 bytes of floats spill to the stack,
# which measured 3 times slower in a process whose spills crossed a page boundary.
MAIN_VECTOR_BYTES, REMAINDER_VECTOR_BYTES = 128, 32
MXCSR_MODE_MASK = 0xE040  # x86-64: flush to zero, rounding mode, denormals are zero
FPCR_MODE_MASK = 0x7C80007  # AArch64: the same modes, default NaN, and the alternative float16 format and handling

_INTEGER_INSTRUCTIONS = {"sum": "add", "prod": "mul", "band": "and_", "bor": "or_", "bxor": "xor"}
_BOOLEAN_OPS = {"sum": "bor", "max": "bor", "prod": "band", "min": "band"}
_COMPARISONS = {"min": "<", "max": ">"}


class VectorEmitter:
    """Emits loads, arithmetic and stores for `element_count` elements of `dtype` at a time."""

    def __init__(self, builder: ir.IRBuilder, dtype: DType, element_count: int) -> None:
        self._builder, self._dtype = builder, dtype
        lanes_per_element = 2 if dtype.family == "complex" else 1
        lane_bits = 8 * dtype.itemsize // lanes_per_element
        self._lane_count = element_count * lanes_per_element
        self._is_float = dtype.family in ("float", "complex")
        self._is_narrow = self._is_float and lane_bits < 32  # such floats are accumulated as float32
        self._lane_dtype_name = "float16" if dtype.family == "complex" else dtype.name  # used only for narrow lanes
        float_type = ir.DoubleType() if lane_bits == 64 else ir.FloatType()
        integer_type = ir.VectorType(ir.IntType(lane_bits), self._lane_count)
        self._accumulator_type = ir.VectorType(float_type, self._lane_count) if self._is_float else integer_type
        self._stored_type = integer_type if self._is_narrow else self._accumulator_type
        self._converter = FloatConverter(builder, self._lane_count)

    def load_vector(self, address: ir.Value, index: ir.Value) -> ir.Value:
        value = self._builder.load(self._get_pointer(address, index), align=1)
        if self._dtype.family == "bool":
            is_true = self._builder.icmp_unsigned("!=", value, self._stored_type(None))
            return self._builder.zext(is_true, self._stored_type)
        return self._converter.widen_floats(self._lane_dtype_name, value) if self._is_narrow else value

    def round_to_dtype(self, value: ir.Value) -> ir.Value:
        if self._is_narrow:
            return self._converter.narrow_floats(self._lane_dtype_name, value, self._stored_type)
        return value

    def store_vector(self, rounded_value: ir.Value, address: ir.Value, index: ir.Value) -> None:
        self._builder.store(rounded_value, self._get_pointer(address, index), align=1)

    def apply_op(self, op: str, left: ir.Value, right: ir.Value) -> ir.Value:
        builder, family = self._builder, self._dtype.family
        if not self._is_float:
            op = _BOOLEAN_OPS.get(op, op) if family == "bool" else op
            if op in _INTEGER_INSTRUCTIONS:
                return getattr(builder, _INTEGER_INSTRUCTIONS[op])(left, right)
            compare = builder.icmp_signed if family == "int" else builder.icmp_unsigned
            return builder.select(compare(_COMPARISONS[op], left, right), left, right)
        if family == "complex" and op == "prod":
            return self._multiply_complex(left, right)
        # Of two NaNs the left one is the result, even if LLVM swaps the instruction's operands.
        right = builder.select(builder.fcmp_unordered("uno", left, left), left, right)
        if op in _COMPARISONS:
            return builder.select(builder.fcmp_ordered(_COMPARISONS[op], left, right), left, right)
        return builder.fmul(left, right) if op == "prod" else builder.fadd(left, right)

    def divide_vector(self, value: ir.Value, divisor: ir.Value) -> ir.Value:
        builder, vector_type = self._builder, self._accumulator_type
        divisors = builder.insert_element(vector_type(None), builder.sitofp(divisor, vector_type.element), I32(0))
        return builder.fdiv(value, self._shuffle_lanes(divisors, [0] * self._lane_count))

    def _multiply_complex(self, left: ir.Value, right: ir.Value) -> ir.Value:
        """Compute (a + bi)(c + di) as NumPy does: real = fma(a, c, -(b * d)) and imaginary = fma(a, d, b * c)."""
        builder, vector_type, lanes = self._builder, self._accumulator_type, range(self._lane_count)
        left_real = self._shuffle_lanes(left, [lane & ~1 for lane in lanes])
        left_imaginary = self._shuffle_lanes(left, [lane | 1 for lane in lanes])
        cross_terms = builder.fmul(left_imaginary, self._shuffle_lanes(right, [lane ^ 1 for lane in lanes]))
        cross_terms = builder.fmul(cross_terms, vector_type([-1.0, 1.0] * (self._lane_count // 2)))
        fma_name = f"fma.v{self._lane_count}{vector_type.element.intrinsic_name}"
        product = _call_intrinsic(builder, fma_name, vector_type, left_real, right, cross_terms)
        is_nan = builder.fcmp_unordered("uno", product, product)
        return builder.select(is_nan, vector_type([math.nan] * self._lane_count), product)

    def _shuffle_lanes(self, value: ir.Value, lanes: list[int]) -> ir.Value:
        return self._builder.shuffle_vector(value, value, ir.VectorType(I32, self._lane_count)(lanes))

    def _get_pointer(self, address: ir.Value, index: ir.Value) -> ir.Value:
        offset = self._builder.mul(index, I64(self._dtype.itemsize))
        return self._builder.inttoptr(self._builder.add(address, offset), self._stored_type.as_pointer())


def _call_intrinsic(builder: ir.IRBuilder, name: str, result_type: ir.Type, *args: ir.Value) -> ir.Value:
    function_type = ir.FunctionType(result_type, [argument.type for argument in args])
    return builder.call(builder.module.declare_intrinsic(f"llvm.{name}", fnty=function_type), args)


def _create_variable(builder: ir.IRBuilder, initial_value: ir.Value) -> ir.Value:
    with builder.goto_block(builder.function.entry_basic_block):
        variable = builder.alloca(initial_value.type)
    builder.store(initial_value, variable)
    return variable


@contextmanager
def _emit_loop(builder: ir.IRBuilder, counter: ir.Value, step: int, end: ir.Value) -> Iterator[ir.Value]:
    """Emit `while counter + step <= end: ...; counter += step` around the context, and yield the counter's value."""
    condition_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition_block)
    builder.position_at_end(condition_block)
    value = builder.load(counter)
    next_value = builder.add(value, I64(step))
    builder.cbranch(builder.icmp_signed("<=", next_value, end), body_block, exit_block)
    builder.position_at_end(body_block)
    yield value
    builder.store(next_value, counter)
    builder.branch(condition_block)
    builder.position_at_end(exit_block)


def read_float_control(builder: ir.IRBuilder) -> ir.Value:
    """Emit a read of the register that holds the thread's floating-point modes."""
    if not IS_X86:
        return _call_intrinsic(builder, "aarch64.get.fpcr", I64)
    variable = _create_variable(builder, I32(0))
    _call_intrinsic(builder, "x86.sse.stmxcsr", ir.VoidType(), variable)
    return builder.load(variable)


def write_float_control(builder: ir.IRBuilder, value: ir.Value) -> None:
    if IS_X86:
        _call_intrinsic(builder, "x86.sse.ldmxcsr", ir.VoidType(), _create_variable(builder, value))
    else:
        _call_intrinsic(builder, "aarch64.set.fpcr", ir.VoidType(), value)


@contextmanager
def _use_default_float_modes(builder: ir.IRBuilder) -> Iterator[None]:
    """Emit code that sets the default floating-point modes within the context, for thread-independent results."""
    saved_modes = read_float_control(builder)
    default_modes = builder.and_(saved_modes, saved_modes.type(~(MXCSR_MODE_MASK if IS_X86 else FPCR_MODE_MASK)))
    is_modified = builder.icmp_unsigned("!=", saved_modes, default_modes)
    with builder.if_then(is_modified, likely=False):
        write_float_control(builder, default_modes)
    yield
    with builder.if_then(is_modified, likely=False):
        write_float_control(builder, saved_modes)


def compile_reduction(source: DType, target: DType, op: str, is_scan: bool) -> bytes:
    """Return the object code of `reduce`. The two dtypes differ only if one is float32, for a partial result."""
    function_type = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64.as_pointer(), I64, I64, I64, I64])
    function = ir.Function(ir.Module(), function_type, "reduce")
    targets, sources, source_count, element_count, divisor, second_target = function.args
    for addresses in (targets, sources):
        addresses.add_attribute("noalias")  # no store changes them, so their loads can be hoisted out of the loops
    builder = ir.IRBuilder(function.append_basic_block())
    body_block = builder.append_basic_block()  # the entry block holds only the variables
    builder.branch(body_block)
    builder.position_at_end(body_block)
    element_counter = _create_variable(builder, I64(0))

    def emit_element_loop(vector_length: int, source_count: ir.Value, second_target: ir.Value) -> None:
        reader, writer = VectorEmitter(builder, source, vector_length), VectorEmitter(builder, target, vector_length)

        def load_source(source_index: ir.Value) -> ir.Value:
            return reader.load_vector(builder.load(builder.gep(sources, [source_index])), element_index)

        def store_result(target_index: ir.Value, term_count: ir.Value) -> ir.Value:
            total = builder.load(accumulator)
            result = writer.round_to_dtype(writer.divide_vector(total, term_count) if op == "avg" else total)
            writer.store_vector(result, builder.load(builder.gep(targets, [target_index])), element_index)
            return result

        with _emit_loop(builder, element_counter, vector_length, element_count) as element_index:
            accumulator = _create_variable(builder, load_source(I64(0)))
            if is_scan:
                store_result(I64(0), I64(1))
            with _emit_loop(builder, _create_variable(builder, I64(1)), 1, source_count) as source_index:
                builder.store(reader.apply_op(op, builder.load(accumulator), load_source(source_index)), accumulator)
                if is_scan:
                    store_result(source_index, builder.add(source_index, I64(1)))
            if not is_scan:
                result = store_result(I64(0), divisor)
                with builder.if_then(builder.icmp_unsigned("!=", second_target, I64(0))):
                    writer.store_vector(result, second_target, element_index)

    # Narrow floats are accumulated as float32.
    accumulated_itemsize = max(source.itemsize, {"float": 4, "complex": 8}.get(source.family, 0))
    # The loops share `element_counter`, so each handles the remainder of the previous loop.
    with _use_default_float_modes(builder) if source.family in ("float", "complex") else nullcontext():
        # Two sources get their own loop, without the source loop and `second_target`: a third of the instructions.
        has_two_sources = builder.icmp_signed("==", source_count, I64(2))
        with builder.if_then(builder.and_(has_two_sources, builder.icmp_unsigned("==", second_target, I64(0)))):
            emit_element_loop(MAIN_VECTOR_BYTES // accumulated_itemsize, I64(2), I64(0))
        for vector_bytes in MAIN_VECTOR_BYTES, REMAINDER_VECTOR_BYTES, accumulated_itemsize:
            emit_element_loop(vector_bytes // accumulated_itemsize, source_count, second_target)
    builder.ret_void()
    return machine.emit_object_code(llvm.parse_assembly(str(function.module)))
