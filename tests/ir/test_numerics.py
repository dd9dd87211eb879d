"""Every rounding, against exact rational arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from tilefwk.dtypes import COMPUTED, DataType, bfloat16, bool_, float16, float32, int8, int32, int64, uint32
from tilefwk.numerics import Rounding, cast, fill

# Bits of precision, and the least and greatest exponent of a normal number.
FORMATS = {float16: (11, -14, 15), bfloat16: (8, -126, 127), float32: (24, -126, 127)}
WHOLE_ROUNDINGS = [rounding for rounding in Rounding if rounding is not Rounding.ODD]
INTEGERS = [dtype for dtype in COMPUTED if dtype.is_integer]


def to_whole(x, rounding):
    low, high = math.floor(x), math.ceil(x)
    return {
        Rounding.RINT: round(x),
        Rounding.ROUND: math.floor(abs(x) + Fraction(1, 2)) * (-1 if x < 0 else 1),
        Rounding.FLOOR: low,
        Rounding.CEIL: high,
        Rounding.TRUNC: math.trunc(x),
        Rounding.ODD: low if low % 2 else high,
    }[rounding]


def to_float(x, dtype, rounding):
    if x == 0 or not math.isfinite(x):
        return float(x)
    precision, least, greatest = FORMATS[dtype]
    exponent = abs(x).bit_length() - 1 if isinstance(x, int) else math.frexp(x)[1] - 1
    step = Fraction(2) ** (max(exponent, least) - precision + 1)
    size = abs(to_whole(Fraction(x) / step, rounding) * step)
    largest = (2**precision - 1) * Fraction(2) ** (greatest - precision + 1)
    if size > largest:
        outwards = (Rounding.RINT, Rounding.ROUND, Rounding.CEIL if x > 0 else Rounding.FLOOR)
        size = math.inf if rounding in outwards else largest
    return math.copysign(size, x)


def floats():
    """Random bit patterns, ties of both 16-bit formats with their neighbours, and the edges of each range."""
    bits = np.random.default_rng(0).integers(0, 2**32, 400, np.uint32)
    in_half = bits & 0x8FFFFFFF | 0x38000000
    ties = np.concatenate([bits[:100] & 0xFFFF0000 | 0x8000, in_half[:100] & 0xFFFFE000 | 0x1000])
    edges = [0, 0.5, 1.5, 2.5, 0.49999997, 127.5, 255.5, 65504, 65519, 65520, 65536, 2**31, 2**32, 2**63, 3.4e38]
    edges += [2**-24, 2**-25, 3 * 2**-25, 1e-45, (2 - 2**-8) * 2**127, 8388607.5, math.inf, math.nan]
    patterns = np.concatenate([bits, in_half, ties - 1, ties, ties + 1]).view(np.float32)
    return np.concatenate([patterns, np.float32(edges), -np.float32(edges)])


def integers(dtype):
    limits = np.iinfo(dtype.numpy)
    near = [
        sign * (2**p + k * 2 ** max(p - 24, 0) + d)
        for sign in (1, -1)
        for p in range(64)
        for k in (0, 1, 3)
        for d in (-1, 0, 1)
    ]
    near += [2**p + 2 ** (p - 8) + d for p in range(8, 63) for d in (-1, 0, 1)]
    return np.array([n for n in (*near, limits.min, limits.max) if limits.min <= n <= limits.max], dtype.numpy)


def assert_same(actual, expected, inputs):
    pairs = zip(inputs.tolist(), actual.astype(np.float64).tolist(), expected, strict=True)
    assert [(x, ours, exact) for x, ours, exact in pairs if repr(ours) != repr(exact)] == []


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
def test_float_to_float(source, dtype, rounding):
    with np.errstate(all="ignore"):
        x = floats().astype(source.numpy)
        assert_same(cast(x, dtype, rounding), [to_float(float(item), dtype, rounding) for item in x], x)


@pytest.mark.parametrize("rounding", WHOLE_ROUNDINGS)
@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("source", [int32, uint32, int64])
def test_integer_to_float_goes_through_float32(source, dtype, rounding):
    x = integers(source)
    expected = [to_float(to_float(item, float32, rounding), dtype, rounding) for item in x.tolist()]
    assert_same(cast(x, dtype, rounding), expected, x)


@pytest.mark.parametrize("rounding", [None, *WHOLE_ROUNDINGS])
@pytest.mark.parametrize("dtype", INTEGERS)
def test_float_to_integer_saturates(dtype, rounding):
    x, limits = floats(), np.iinfo(dtype.numpy)
    whole = [to_whole(Fraction(v), rounding or Rounding.TRUNC) if math.isfinite(v) else v for v in x.tolist()]
    expected = [0 if math.isnan(n) else min(max(n, limits.min), limits.max) for n in whole]
    assert cast(x, dtype, rounding).tolist() == expected


@pytest.mark.parametrize("rounding", WHOLE_ROUNDINGS)
@pytest.mark.parametrize("dtype", DataType)
def test_rank_zero(dtype, rounding):
    for x in (np.array(2.7, np.float32), np.array(257, np.int32), np.array(True)):
        result = cast(x, dtype, rounding)
        assert result.shape == () and result.dtype == dtype.numpy and result == cast(x.reshape(1), dtype, rounding)[0]


def test_integers_wrap_and_truth_is_not_zero():
    assert cast(np.int32([128, -129, 256]), int8).tolist() == [-128, 127, 0]
    assert cast(np.float32([0, -0.0, 1e-45, math.nan]), bool_).tolist() == [False, False, True, True]


def test_fill():
    assert fill((2,), 2**53 + 1, int64).tolist() == [2**53 + 1] * 2
    assert fill((), 1e39, float32) == math.inf and np.signbit(fill((), -0.0, bfloat16))
