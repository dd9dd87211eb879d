"""int64 as two int32 words. The vector unit has no 64-bit arithmetic."""

from __future__ import annotations

from tilefwk.dtypes import float32, int32
from tilefwk.frozen import frozen
from tilefwk.numerics import SIGN_BIT, Rounding
from tilefwk.passes.select.lanes import Lane, Test

_WORD = float(1 << 32)


@frozen
class Wide:
    low: Lane
    high: Lane

    @staticmethod
    def signed(low: Lane) -> Wide:
        return Wide(low, low >> 31)

    @property
    def is_narrow(self) -> bool:
        """Whether it is known to be a widened int32."""
        return self == Wide.signed(self.low)

    def __add__(self, other: Wide) -> Wide:
        a, b, low = self.low, other.low, self.low + other.low
        carry = ((a & b) | ((a | b) & ~low)) >> 31  # -1 where the low words overflowed.
        return Wide(low, self.high + other.high - carry)

    def __sub__(self, other: Wide) -> Wide:
        a, b, low = ~self.low, other.low, self.low - other.low
        borrow = ((a & b) | ((a | b) & low)) >> 31
        return Wide(low, self.high - other.high + borrow)

    def __neg__(self) -> Wide:
        return Wide(self.low.like(0), self.low.like(0)) - self

    def __mul__(self, other: Wide) -> Wide:
        """A multiply keeps 32 bits, so the high half of the low words' product is built from 16-bit pieces."""
        (a0, a1), (b0, b1) = ((word & 0xFFFF, word.shifted_in_zeros(16)) for word in (self.low, other.low))
        first = a1 * b0 + (a0 * b0).shifted_in_zeros(16)
        second = a0 * b1 + (first & 0xFFFF)
        overflow = a1 * b1 + first.shifted_in_zeros(16) + second.shifted_in_zeros(16)
        return Wide(self.low * other.low, overflow + self.low * other.high + self.high * other.low)

    def shifted(self, count: Lane, left: bool) -> Wide:
        if count.known is not None:
            return self._shifted_by(int(count.known) & 63, left)
        within, is_far = count & 31, ~(count & 32).compare("eq", 0)
        back = count.like(31) - within
        if left:
            spill = self.low.shifted_in_zeros(1) >> back
            near, far = Wide(self.low << within, (self.high << within) | spill), Wide(count.like(0), self.low << within)
        else:
            kept = ~((count.like(SIGN_BIT) >> within) << 1)
            near = Wide(((self.low >> within) & kept) | ((self.high << 1) << back), self.high >> within)
            far = Wide(self.high >> within, self.high >> 31)
        return choose(is_far, far, near)

    def _shifted_by(self, count: int, left: bool) -> Wide:
        """Only a shift by a number runs on the vector unit. One by a tensor is a loop on the scalar unit."""
        low, high, within = self.low, self.high, count % 32
        if count >= 32:
            if left:
                return Wide(low.like(0), low << within if within else low)
            return Wide(high >> within if within else high, high >> 31)
        if count == 0:
            return self
        if left:
            return Wide(low << count, (high << count) | low.shifted_in_zeros(32 - count))
        return Wide(low.shifted_in_zeros(count) | (high << (32 - count)), high >> count)

    def equals(self, other: Wide) -> Test:
        if self.is_narrow and other.is_narrow:
            return self.low.compare("eq", other.low)
        return ((self.low - other.low) | (self.high - other.high)).compare("eq", 0)

    def is_below(self, other: Wide) -> Test:
        if self.is_narrow and other.is_narrow:
            return self.low.compare("lt", other.low)
        same_high = self.high.compare("eq", other.high)
        a = same_high.choose(self.low.signed_order(), self.high)
        return a.compare("lt", same_high.choose(other.low.signed_order(), other.high))

    def to_float(self, rounding: Rounding) -> Lane:
        """Rounded once. The top bits, with the last one set if any below are, round as the whole number would."""
        if self.is_narrow:
            return self.low.to(float32, rounding)
        low, high, sign = self.low, self.high, self.high >> 31

        def any_bit(bits: Lane) -> Lane:
            return bits.compare("eq", 0).choose(bits.like(0), bits.like(1))

        result = (high | any_bit(low)).to(float32, rounding) * _WORD
        for shift in (30, 24, 18, 12, 6):  # Steps of 6 leave at least 26 bits: a float's 24, and two to round by.
            top = low.shifted_in_zeros(shift) | (high << (32 - shift)) | any_bit(low << (32 - shift))
            result = (high >> (shift - 1)).compare("eq", sign).choose(top.to(float32, rounding) * (1 << shift), result)
        return high.compare("eq", low >> 31).choose(low.to(float32, rounding), result)

    @staticmethod
    def from_float(whole: Lane) -> Wide:
        """From a float32 that is a whole number. It saturates, and NaN gives 0."""
        size = whole.op("abs").op("min", 2.0**63)
        high = (size * (1 / _WORD)).to(float32, Rounding.FLOOR)
        magnitude = Wide(unsigned_bits(size - high * _WORD), unsigned_bits(high))
        largest = Wide(magnitude.low.like(-1), magnitude.low.like(~SIGN_BIT))
        return choose(whole.compare("ge", 2.0**63), largest, choose(whole.compare("lt", 0), -magnitude, magnitude))


def choose(test: Test, then: Wide, otherwise: Wide) -> Wide:
    low = test.choose(then.low, otherwise.low)
    if then.is_narrow and otherwise.is_narrow:
        return Wide.signed(low)
    return Wide(low, test.choose(then.high, otherwise.high))


def unsigned_bits(whole: Lane) -> Lane:
    """The bits of a whole float32 in [0, 2**32), as an int32."""
    return whole.compare("ge", _WORD / 2).choose(whole - _WORD, whole).to(int32, Rounding.TRUNC)
