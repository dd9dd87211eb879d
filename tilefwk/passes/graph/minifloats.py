"""Floats of 8 and 4 bits, to and from float32, by arithmetic on their bits. The numbers are ml_dtypes'.

A code's exponent and fraction, put at the same places in a float32, are its value over 2 ** (127 - bias). That holds
for subnormal codes too, which make subnormal float32s.
"""

from __future__ import annotations

from typing import NamedTuple

from tilefwk.dtypes import DataType, float4_e2m1fn, float8_e4m3fn, float8_e5m2, float8_e8m0fnu, float32, int32
from tilefwk.ir.graph import Value, ops
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH, INFINITY_BITS, SIGN_BIT
from tilefwk.passes.graph.builder import GraphBuilder

_HALF = 1 << (FRACTION_WIDTH - 1)  # The top bit of the fraction.


class _Minifloat(NamedTuple):
    exponent_bits: int
    fraction_bits: int
    overflow: int  # The code of whatever is too large, without its sign.
    nan: int | None

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign(self) -> int:
        return 1 << (self.exponent_bits + self.fraction_bits)

    @property
    def dropped(self) -> int:
        return FRACTION_WIDTH - self.fraction_bits


_FORMATS = {
    float8_e4m3fn: _Minifloat(4, 3, overflow=0x7F, nan=0x7F),
    float8_e5m2: _Minifloat(5, 2, overflow=0x7C, nan=0x7E),
    float4_e2m1fn: _Minifloat(2, 1, overflow=0x7, nan=None),
}


class Codec:
    def __init__(self, builder: GraphBuilder) -> None:
        self.builder, self.map = builder, builder.map

    def decoded(self, codes: Value, dtype: DataType) -> Value:
        """`codes` are integers, with their sign extended."""
        words = self.builder.apply(ops.Cast(int32), codes)
        if dtype is float8_e8m0fnu:  # Code 0 is 2 ** -127, and not 0.
            exponent = self.map("and", self.map("shift_left", words, FRACTION_WIDTH), INFINITY_BITS)
            power = self._float(self.map("maximum", exponent, _HALF))
            return self._nan_where_infinite(power, power)
        fields = _FORMATS[dtype]
        own_bits = SIGN_BIT | ((fields.sign - 1) << fields.dropped)
        placed = self.map("and", self.map("shift_left", words, fields.dropped), own_bits)
        if dtype is float8_e5m2:  # Its greatest exponent has to become float32's.
            is_special = self.map("equal", self.map("and", words, fields.overflow), fields.overflow)
            placed = self._where(is_special, self.map("or", placed, INFINITY_BITS), placed)
        value = self.map("multiply", self._float(placed), 2.0 ** (EXPONENT_BIAS - fields.bias))
        if dtype is float8_e4m3fn:  # Its NaN reads as 480, and its greatest number is 448.
            return self._nan_where_infinite(value, self.map("multiply", value, 2.0**128 / 464))
        return value

    def encoded(self, value: Value, dtype: DataType) -> Value:
        """The codes, in int32, of the nearest to each float32."""
        if dtype is float8_e8m0fnu:
            return self._exponents(value)
        fields, bits = _FORMATS[dtype], self._bits(value)
        size = self.map("minimum", self.builder.apply(ops.Map("abs"), value), 2.0 ** (fields.bias + 2))
        # Adding a number whose last place is the format's rounds to that place.
        least_normal = (EXPONENT_BIAS + 1 - fields.bias) << FRACTION_WIDTH
        binade = self.map("maximum", self.map("and", self._bits(size), INFINITY_BITS), least_normal)
        large = self._float(self.map("add", binade, fields.dropped << FRACTION_WIDTH))
        rounded = self.map("subtract", self.map("add", size, large), large)
        placed = self._bits(self.map("multiply", rounded, 2.0 ** (fields.bias - EXPONENT_BIAS)))
        code = self.map("minimum", self.map("shift_right", placed, fields.dropped), fields.overflow)
        sign = self.map("and", self.map("shift_right", bits, 31), fields.sign)
        # With no NaN of its own, a format gives the zero of the other sign.
        nan = self.map("xor", sign, fields.sign) if fields.nan is None else self.map("or", sign, fields.nan)
        return self._where(self.map("equal", value, value), self.map("or", code, sign), nan)

    def _exponents(self, value: Value) -> Value:
        """Ties go up. Whatever is not a positive number gives NaN."""
        bits, like = self._bits(value), self.builder.full
        nearest = self.map(
            "shift_right", self.map("add", self.map("minimum", bits, INFINITY_BITS), _HALF), FRACTION_WIDTH
        )
        code = self._where(self.map("less", bits, _HALF + _HALF // 2), like(int32, bits.shape, 0), nearest)
        return self._where(self.map("less", bits, 1), like(int32, bits.shape, 0xFF), code)

    def _nan_where_infinite(self, value: Value, probe: Value) -> Value:
        """Infinity times 0 is NaN, and this needs no mask. `probe` has the sign of `value`, so that -0.0 stays."""
        return self.map("add", value, self.map("multiply", probe, 0.0))

    def _where(self, condition: Value, then: Value, otherwise: Value) -> Value:
        return self.builder.apply(ops.Where(), condition, then, otherwise)

    def _bits(self, value: Value) -> Value:
        return self.builder.apply(ops.Bitcast(int32), value)

    def _float(self, bits: Value) -> Value:
        return self.builder.apply(ops.Bitcast(float32), bits)
