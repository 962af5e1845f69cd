"""Emitting vector conversions between float32 and narrower floats. Narrowing rounds to nearest, ties to even."""

from typing import Any, Literal, NamedTuple

from llvmlite import ir

from shoal.kernels.layout import IS_X86
from shoal.kernels.toolchain import machine

F32, I32 = ir.FloatType(), ir.IntType(32)
F32_MANTISSA_WIDTH, F32_EXPONENT_BIAS, F32_TOP_MANTISSA_BIT = 23, 127, 1 << 22
F32_INFINITY_BITS, F32_NAN_BITS = 0x7F800000, 0x7FC00000
BFLOAT16_SIGN_BIT, BFLOAT16_NAN_BITS = 0x8000, 0x7FC0


class FloatFormat(NamedTuple):
    """A float format, with widths in bits. Only the `nan_encoding` "ieee" has infinities.

    With "fn" (finite), NaN has every exponent and mantissa bit set. With "fnuz" (finite, unsigned zero), it is -0.
    """

    exponent_width: int
    mantissa_width: int
    exponent_bias: int
    nan_encoding: Literal["ieee", "fn", "fnuz"]

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_width + self.mantissa_width)

    @property
    def infinity_bits(self) -> int:
        return self.sign_bit - (1 << self.mantissa_width)


FORMATS = {
    "float16": FloatFormat(5, 10, 15, "ieee"),
    "float8_e3m4": FloatFormat(3, 4, 3, "ieee"),
    "float8_e4m3": FloatFormat(4, 3, 7, "ieee"),
    "float8_e4m3b11fnuz": FloatFormat(4, 3, 11, "fnuz"),
    "float8_e4m3fn": FloatFormat(4, 3, 7, "fn"),
    "float8_e4m3fnuz": FloatFormat(4, 3, 8, "fnuz"),
    "float8_e5m2": FloatFormat(5, 2, 15, "ieee"),
    "float8_e5m2fnuz": FloatFormat(5, 2, 16, "fnuz"),
}


def has_float16_instructions() -> bool:
    """Return whether the CPU converts float16. Otherwise LLVM would call a library function that may be absent."""
    return not IS_X86 or "+f16c" in machine.get_cpu_features().split(",")


class FloatConverter:
    """Emits conversions of `lane_count` SIMD lanes. Narrow floats are held as integers with the same bits."""

    def __init__(self, builder: ir.IRBuilder, lane_count: int) -> None:
        self._builder, self._lane_count = builder, lane_count
        self._float_type, self._int_type = ir.VectorType(F32, lane_count), ir.VectorType(I32, lane_count)

    def widen_floats(self, dtype_name: str, stored_bits: ir.Value) -> ir.Value:
        """Return the float32 vector for `stored_bits`, a vector of `dtype_name`."""
        builder, splat = self._builder, self._splat_constant
        if dtype_name == "float16" and has_float16_instructions():
            halves = builder.bitcast(stored_bits, ir.VectorType(ir.HalfType(), self._lane_count))
            return builder.fpext(halves, self._float_type)
        bits = builder.zext(stored_bits, self._int_type)
        if dtype_name == "bfloat16":
            result = builder.shl(bits, splat(16))
        elif dtype_name == "float8_e8m0fnu":  # 0 encodes 2**-127, whose float32 has only the top mantissa bit set
            shifted = builder.shl(bits, splat(F32_MANTISSA_WIDTH))
            result = self._select_lanes(bits, "==", 0, splat(F32_TOP_MANTISSA_BIT), shifted)
            result = self._select_lanes(bits, "==", 0xFF, splat(F32_NAN_BITS), result)
        else:
            result = self._widen_bits(FORMATS[dtype_name], bits)
        return builder.bitcast(result, self._float_type)

    def narrow_floats(self, dtype_name: str, value: ir.Value, stored_type: ir.VectorType) -> ir.Value:
        """Return the float32 vector `value`, rounded to `dtype_name`."""
        builder, splat = self._builder, self._splat_constant
        if dtype_name == "float16" and has_float16_instructions():
            return builder.bitcast(builder.fptrunc(value, ir.VectorType(ir.HalfType(), self._lane_count)), stored_type)
        bits = builder.bitcast(value, self._int_type)
        if dtype_name == "bfloat16":
            nan = builder.or_(
                builder.and_(builder.lshr(bits, splat(16)), splat(BFLOAT16_SIGN_BIT)), splat(BFLOAT16_NAN_BITS)
            )
            result = builder.select(builder.fcmp_unordered("uno", value, value), nan, self._round_bits(bits, 16))
        elif dtype_name == "float8_e8m0fnu":  # only powers of two: ties round up, and there is no zero and no sign
            exponent = builder.lshr(builder.add(bits, splat(F32_TOP_MANTISSA_BIT)), splat(F32_MANTISSA_WIDTH))
            result = self._select_lanes(bits, "<", F32_TOP_MANTISSA_BIT * 3 // 2, splat(0), exponent)
            # The unsigned subtraction wraps at 0, so zero, negative values, infinity and NaN all become NaN (0xFF).
            result = self._select_lanes(builder.sub(bits, splat(1)), ">=", F32_INFINITY_BITS - 1, splat(0xFF), result)
        else:
            result = self._narrow_bits(FORMATS[dtype_name], bits)
        return builder.trunc(result, stored_type)

    def _widen_bits(self, source: FloatFormat, bits: ir.Value) -> ir.Value:
        builder, splat = self._builder, self._splat_constant
        magnitude = builder.and_(bits, splat(source.sign_bit - 1))
        shifted = builder.shl(magnitude, splat(F32_MANTISSA_WIDTH - source.mantissa_width))
        smallest_subnormal = splat(2.0 ** (1 - source.exponent_bias - source.mantissa_width), self._float_type)
        subnormal = builder.fmul(builder.sitofp(magnitude, self._float_type), smallest_subnormal)
        subnormal = builder.bitcast(subnormal, self._int_type)
        normal = builder.add(shifted, splat((F32_EXPONENT_BIAS - source.exponent_bias) << F32_MANTISSA_WIDTH))
        result = self._select_lanes(magnitude, "<", 1 << source.mantissa_width, subnormal, normal)
        if source.nan_encoding == "ieee":
            non_finite = builder.or_(shifted, splat(F32_INFINITY_BITS))
            result = self._select_lanes(magnitude, ">=", source.infinity_bits, non_finite, result)
        elif source.nan_encoding == "fn":
            result = self._select_lanes(magnitude, "==", source.sign_bit - 1, splat(F32_NAN_BITS), result)
        else:
            result = self._select_lanes(bits, "==", source.sign_bit, splat(F32_NAN_BITS), result)
        sign = builder.shl(builder.xor(bits, magnitude), splat(31 - source.exponent_width - source.mantissa_width))
        return builder.or_(result, sign)

    def _narrow_bits(self, target: FloatFormat, bits: ir.Value) -> ir.Value:
        builder, splat = self._builder, self._splat_constant
        bias_difference = F32_EXPONENT_BIAS - target.exponent_bias
        dropped_bit_count = F32_MANTISSA_WIDTH - target.mantissa_width
        magnitude = builder.and_(bits, splat(0x7FFFFFFF))
        sign = builder.lshr(builder.xor(bits, magnitude), splat(31 - target.exponent_width - target.mantissa_width))
        # Adding a float32 whose ULP is the smallest subnormal of `target` rounds `magnitude` to a multiple of that.
        addend = splat((bias_difference + 1 + dropped_bit_count) << F32_MANTISSA_WIDTH)
        total = builder.fadd(builder.bitcast(magnitude, self._float_type), builder.bitcast(addend, self._float_type))
        subnormal = builder.sub(builder.bitcast(total, self._int_type), addend)
        rebiased = builder.sub(magnitude, splat(bias_difference << F32_MANTISSA_WIDTH))
        normal = self._round_bits(rebiased, dropped_bit_count)
        result = self._select_lanes(magnitude, "<", (bias_difference + 1) << F32_MANTISSA_WIDTH, subnormal, normal)
        # A value that overflows becomes infinity, or NaN in a format that has no infinity.
        limit = {"ieee": target.infinity_bits, "fn": target.sign_bit - 1, "fnuz": target.sign_bit}[target.nan_encoding]
        result = self._select_lanes(result, ">", limit, splat(limit), result)
        if target.nan_encoding == "ieee":
            nan = splat(target.infinity_bits | 1 << (target.mantissa_width - 1))
            if target == FORMATS["float16"]:  # keep the upper bits of the NaN's payload, as the CPU's conversion does
                payload = builder.and_(builder.lshr(magnitude, splat(dropped_bit_count)), splat(target.sign_bit - 1))
                nan = builder.or_(nan, payload)
            result = self._select_lanes(magnitude, ">", F32_INFINITY_BITS, nan, result)
        signed_bits = builder.or_(result, sign)
        if target.nan_encoding == "fnuz":  # there is no -0
            return self._select_lanes(result, "==", 0, result, signed_bits)
        return signed_bits

    def _round_bits(self, bits: ir.Value, shift: int) -> ir.Value:
        """Return `bits >> shift`, rounded to nearest, ties to even."""
        builder, splat = self._builder, self._splat_constant
        is_odd = builder.and_(builder.lshr(bits, splat(shift)), splat(1))
        return builder.lshr(builder.add(builder.add(bits, splat((1 << (shift - 1)) - 1)), is_odd), splat(shift))

    def _select_lanes(self, bits: ir.Value, op: str, constant: int, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        """Return `if_true` in the lanes where the unsigned comparison `bits op constant` holds, else `if_false`."""
        condition = self._builder.icmp_unsigned(op, bits, self._splat_constant(constant))
        return self._builder.select(condition, if_true, if_false)

    def _splat_constant(self, value: Any, vector_type: ir.VectorType | None = None) -> ir.Constant:
        return ir.Constant(vector_type or self._int_type, [value] * self._lane_count)
