"""An array's summary: its finite minimum, finite maximum and non-finite count, for any floating-point format.

Values are compared as integers. Flipping the magnitude bits of a negative value gives a key in numeric order, and the
same operation turns a key back into the value's bits.
"""

from collections.abc import Callable

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.kernels.layout import PAGE_BYTES, Address, CachedDescriptor, RecordEntry
from shoal.kernels.toolchain.declarations import get_address, kernel
from shoal.kernels.toolchain.intrinsics import I32, I64, declare_intrinsic, emit_read_prefetch

VECTOR_BYTES = 64
INITIAL_MINIMUM_KEY, INITIAL_MAXIMUM_KEY = (1 << 63) - 1, -(1 << 63) + 1


def _emit_loop(builder: ir.IRBuilder, vector_type: ir.VectorType, *arguments: ir.Value) -> None:
    """Emit a loop over `vector_count` vectors at `address` that updates the summary at `summary_address`.

    A summary is three consecutive words. A value is non-finite if its magnitude bits are at least `non_finite_bits`.
    """
    address, vector_count, non_finite_bits, summary_address = arguments
    element_type, lane_count = vector_type.element, vector_type.count
    max_key = (1 << element_type.width - 1) - 1

    def broadcast(word: ir.Value) -> ir.Value:
        vector = builder.insert_element(vector_type(ir.Undefined), builder.trunc(word, element_type), I32(0))
        return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lane_count)(None))

    def select_extreme(comparison: str, left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed(comparison, left, right), left, right)

    magnitude_mask = max_keys = broadcast(I64(max_key))
    min_keys = broadcast(I64(-max_key - 1))
    minimum = cgutils.alloca_once_value(builder, max_keys)
    maximum = cgutils.alloca_once_value(builder, min_keys)
    non_finite_count = cgutils.alloca_once_value(builder, I64(0))
    with cgutils.for_range(builder, vector_count) as loop:
        pointer = builder.gep(builder.inttoptr(address, vector_type.as_pointer()), [loop.index])
        emit_read_prefetch(builder, builder.add(builder.ptrtoint(pointer, I64), I64(PAGE_BYTES)))
        bits = builder.load(pointer, align=1)
        is_non_finite = builder.icmp_signed(">=", builder.and_(bits, magnitude_mask), broadcast(non_finite_bits))
        signs = builder.ashr(bits, broadcast(I64(element_type.width - 1)))
        keys = builder.xor(bits, builder.and_(signs, magnitude_mask))
        for variable, comparison, neutral in ((minimum, "<", max_keys), (maximum, ">", min_keys)):
            finite_keys = builder.select(is_non_finite, neutral, keys)
            builder.store(select_extreme(comparison, builder.load(variable), finite_keys), variable)
        mask = builder.bitcast(is_non_finite, ir.IntType(lane_count))
        builder.store(
            builder.add(builder.load(non_finite_count), builder.ctpop(builder.zext(mask, I64))), non_finite_count
        )
    words = builder.inttoptr(summary_address, I64.as_pointer())
    outputs = [builder.gep(words, [I64(index)]) for index in range(3)]
    for pointer, variable, comparison, name in ((outputs[0], minimum, "<", "smin"), (outputs[1], maximum, ">", "smax")):
        function_name = f"llvm.vector.reduce.{name}.v{lane_count}i{element_type.width}"
        function_type = ir.FunctionType(element_type, [vector_type])
        function = cgutils.get_or_insert_function(builder.module, function_type, function_name)
        key = builder.sext(builder.call(function, [builder.load(variable)]), I64)
        builder.store(select_extreme(comparison, builder.load(pointer), key), pointer)
    builder.store(builder.add(builder.load(outputs[2]), builder.load(non_finite_count)), outputs[2])


def _declare_summarizer(value_bytes: int) -> Callable[[Address, int, int, Address], None]:
    """Return a function of (address, size_bytes, non_finite_bits, summary_address) for values of `value_bytes`."""

    def emit_loops(builder: ir.IRBuilder, address: ir.Value, size_bytes: ir.Value, *arguments: ir.Value) -> None:
        element_type = ir.IntType(8 * value_bytes)
        vector_count = builder.udiv(size_bytes, I64(VECTOR_BYTES))
        _emit_loop(builder, ir.VectorType(element_type, VECTOR_BYTES // value_bytes), address, vector_count, *arguments)
        tail_bytes = builder.urem(size_bytes, I64(VECTOR_BYTES))
        tail_address = builder.sub(builder.add(address, size_bytes), tail_bytes)
        tail_count = builder.udiv(tail_bytes, I64(value_bytes))
        _emit_loop(builder, ir.VectorType(element_type, 1), tail_address, tail_count, *arguments)

    return declare_intrinsic(4, types.void, emit_loops)


_summarize_float8, _summarize_float16, _summarize_float32, _summarize_float64 = map(_declare_summarizer, (1, 2, 4, 8))


@kernel
def begin_summary(entry: RecordEntry) -> None:
    entry.minimum_bits, entry.maximum_bits, entry.non_finite_count = INITIAL_MINIMUM_KEY, INITIAL_MAXIMUM_KEY, 0


@kernel
def extend_summary(entry: RecordEntry, descriptor: CachedDescriptor, address: Address, size_bytes: int) -> None:
    """Add the values at `address` to the summary in `entry`, which holds keys until `end_summary`."""
    summary_address = get_address(entry.minimum_bits)
    threshold = descriptor.non_finite_bits
    if descriptor.float_bytes == 8:
        _summarize_float64(address, size_bytes, threshold, summary_address)
    elif descriptor.float_bytes == 4:
        _summarize_float32(address, size_bytes, threshold, summary_address)
    elif descriptor.float_bytes == 2:
        _summarize_float16(address, size_bytes, threshold, summary_address)
    elif descriptor.float_bytes == 1:
        _summarize_float8(address, size_bytes, threshold, summary_address)


@kernel
def end_summary(entry: RecordEntry, descriptor: CachedDescriptor) -> None:
    """Replace the keys in `entry` with the values' bits, sign-extended, or with 0 if there was no finite value."""
    if entry.minimum_bits > entry.maximum_bits:
        entry.minimum_bits = entry.maximum_bits = 0
        return
    magnitude_mask = INITIAL_MINIMUM_KEY >> (64 - 8 * descriptor.float_bytes)
    entry.minimum_bits ^= entry.minimum_bits >> 63 & magnitude_mask
    entry.maximum_bits ^= entry.maximum_bits >> 63 & magnitude_mask
