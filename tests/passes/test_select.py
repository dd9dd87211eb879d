"""The dtypes that the vector unit lacks, on random bit patterns of every magnitude."""

import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import verified

INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64]


def patterns(dtype, seed=0, count=600):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True) >> rng.integers(
        0, limits.bits, count, dtype
    )
    values[:4] = np.roll([limits.min, limits.max, 0, 1], seed)
    return values


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_arithmetic_is_exact(dtype):
    names = ("add", "sub", "mul", "and_", "or_", "xor", "lt", "le", "eq", "ne")

    def everything(xp, a, b, count):
        results = [getattr(operator, name)(a, b) for name in names]
        return [*results, a << count, a >> count, abs(a), xp.maximum(a, b), xp.minimum(a, b), xp.max(a), xp.min(a)]

    a, b = patterns(dtype), patterns(dtype, 1)
    b[::7] = a[::7]
    count = (np.arange(a.size) % np.iinfo(dtype).bits).astype(dtype)
    program = verified(tw.jit(lambda a, b, count: everything(tw, a, b, count)), a, b, count)
    for got, expected in zip(program(a, b, count), everything(np, a, b, count), strict=True):
        assert_array_equal(got, expected, strict=True)


def test_an_int64_sum_carries_between_words():
    x = patterns(np.int64)
    assert tw.jit(lambda x: tw.sum(x))(x) == x.sum()


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integers_round_once_on_the_way_to_float32(dtype):
    x = patterns(dtype)
    x[4:40] |= 1  # Just off a tie.
    assert_array_equal(tw.jit(lambda x: x.astype(tw.float32))(x), x.astype(np.float32))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_truncate_and_saturate(dtype):
    limits = np.iinfo(dtype)
    x = np.concatenate([patterns(np.int64).astype(np.float32) / 3, np.float32([np.inf, -np.inf, 2.0**63, np.nan])])
    expected = [0 if np.isnan(v) else int(min(max(float(v), int(limits.min)), int(limits.max))) for v in x]
    assert tw.jit(lambda x: x.astype(dtype))(x).tolist() == expected


def test_a_fused_float16_value_compares_as_its_stored_copy_does():
    a, b = np.float16([1, 1, 2048]), np.float16([2**-12, 1, 0.5])
    assert_array_equal(tw.jit(lambda a, b: a + b == a)(a, b), a + b == a)
