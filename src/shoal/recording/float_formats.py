"""The bit layout of each floating-point dtype, for finding non-finite inputs and decoding recorded values."""

import math
from typing import NamedTuple

from shoal.core.dtypes import NUMERIC_DTYPES, DType


class FloatEncoding(NamedTuple):
    """A value is not finite if its bits without the sign are at least `non_finite_bits`."""

    size_bytes: int
    mantissa_bit_count: int
    exponent_bias: int
    non_finite_bits: int
    has_infinity: bool = True

    def decode_value(self, bits: int) -> float:
        """Return the value that `bits` encodes. `bits` is negative if the sign bit is set."""
        magnitude = bits % (1 << (8 * self.size_bytes - 1))
        sign = -1 if bits < 0 else 1
        if self.has_infinity and magnitude == self.non_finite_bits:
            return sign * math.inf
        if magnitude >= self.non_finite_bits:
            return math.nan
        exponent, mantissa = divmod(magnitude, 1 << self.mantissa_bit_count)
        significand = mantissa + (1 << self.mantissa_bit_count if exponent else 0)
        return sign * math.ldexp(significand, max(1, exponent) - self.exponent_bias - self.mantissa_bit_count)


_HALF = FloatEncoding(size_bytes=2, mantissa_bit_count=10, exponent_bias=15, non_finite_bits=0x7C00)
_SINGLE = FloatEncoding(4, 23, 127, 0x7F80_0000)
_DOUBLE = FloatEncoding(8, 52, 1023, 0x7FF0_0000_0000_0000)
FLOAT_FORMATS = {
    "float8_e3m4": FloatEncoding(1, 4, 3, 0x70),
    "float8_e4m3": FloatEncoding(1, 3, 7, 0x78),
    "float8_e4m3fn": FloatEncoding(1, 3, 7, 0x7F, has_infinity=False),
    "float8_e5m2": FloatEncoding(1, 2, 15, 0x7C),
    "bfloat16": FloatEncoding(2, 7, 127, 0x7F80),
    "float16": _HALF,
    "float32": _SINGLE,
    "float64": _DOUBLE,
    "complex32": _HALF,
    "complex64": _SINGLE,
    "complex128": _DOUBLE,
}


def get_element_dtype(dtype: DType) -> DType:
    """Return the dtype of a call's elements, which is `dtype` unless an MPI call transfers them as bytes."""
    return NUMERIC_DTYPES.get(dtype.content_name, dtype)
