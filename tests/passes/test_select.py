"""The dtypes that the vector unit lacks, on random bit patterns of every magnitude."""

import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instruction_names, instructions, verified
from tests.vendor.support import sim_and_emulator

BFLOAT16 = tw.bfloat16.numpy
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64]


def patterns(dtype, seed=0, count=600):
    rng, limits = np.random.default_rng(seed), np.iinfo(dtype)
    values = rng.integers(limits.min, limits.max, count, dtype, endpoint=True)
    values >>= rng.integers(0, limits.bits, count, dtype)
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


@sim_and_emulator
def test_floats_are_stored_as_narrow_integers_with_no_clamp(backend):
    edges = np.array([0, 127, 128, 255, 256, 2049, 32767, 32768, 70000, np.inf, np.nan])[:, None]
    x = (np.concatenate([edges, -edges]) + np.array([-0.501, -0.5, -0.499, 0, 0.499, 0.5, 0.501])).astype(np.float32)
    with np.errstate(over="ignore"):
        sources = x, x.astype(np.float16), x.astype(BFLOAT16)
    ways = list(itertools.product(range(3), INTEGERS[:3], [np.rint, np.floor, np.trunc]))
    kernel = tw.jit(lambda xs: [xs[k].astype(to, rounding=how.__name__) for k, to, how in ways], backend=backend)
    assert instruction_names(kernel.compile(sources)) == {"load", "convert", "store"}
    for (k, to, how), result in zip(ways, kernel(sources), strict=True):
        whole = np.nan_to_num(how(sources[k].astype(np.float64)))
        assert_array_equal(result, whole.clip(np.iinfo(to).min, np.iinfo(to).max).astype(to), strict=True)


READERS = {
    "a cast up": lambda xp, x, y: (x * x).astype(np.float32),
    "a cast across": lambda xp, x, y: (x * y).astype(np.float16).astype(BFLOAT16),
    "a cast to an integer": lambda xp, x, y: xp.clip(x + y - y, -99, 99).astype(np.int32)[4:],
    "promotion": lambda xp, x, y: x / y + y.astype(np.float32),
    "a comparison": lambda xp, x, y: x + y - y == x,
    "a sign": lambda xp, x, y: xp.sign(x * x * y),
    "a test for infinity": lambda xp, x, y: xp.isinf(x * x / x),
    "a sort": lambda xp, x, y: xp.argsort((x + y[1]).astype(np.float32)[4:], stable=True),
    "a position": lambda xp, x, y: xp.argmax((x + y[1])[4:]),
    "a store after an overflow": lambda xp, x, y: xp.sqrt(x * x),
    "a store after a cancellation": lambda xp, x, y: -(x + y[1]) + y[1],
    "a store after a choice": lambda xp, x, y: xp.where(x < y, x * y, xp.maximum(x / y, x)) - abs(x),
}


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16])
def test_fused_16_bit_floats_round_as_numpys_do(dtype):
    x, y = (np.random.default_rng(seed).standard_normal(300) for seed in (0, 1))
    x[:4], y[:4] = [300, 1e-4, 1e-23, np.inf], [1, 2048, 1, 0]
    x, y = x.astype(dtype), y.astype(dtype)
    results = verified(tw.jit(lambda x, y: [read(tw, x, y) for read in READERS.values()]), x, y)(x, y)
    for (name, read), result in zip(READERS.items(), results, strict=True):
        with np.errstate(all="ignore"):
            assert_array_equal(result.astype(np.float64), read(np, x, y).astype(np.float64), name)


def test_a_16_bit_sum_is_rounded_before_it_is_used():
    x = np.float16([[2048, 0.5], [60000, 60000]])
    rest = tw.jit(lambda x: tw.sum(x, axis=1, keepdims=True) - x)(x)
    assert rest.tolist() == [[0, 2048], [np.inf, np.inf]]


def test_float16_arithmetic_needs_no_conversions():
    x = np.float16([3, 0.1, -7])
    program = verified(tw.jit(lambda x: tw.maximum(x * x - 0.3, abs(x))), x)
    assert "convert" not in instruction_names(program)
    assert_array_equal(program(x), np.maximum(x * x - 0.3, abs(x)))


SCALED_SUMS = {
    "a product": (1, lambda x, y, h, s: x * y + 0.3 * y),
    "a run-time factor": (1, lambda x, y, h, s: y * s + abs(x)),
    "a difference": (1, lambda x, y, h, s: abs(x) - y * 1e30),
    "a widened source": (1, lambda x, y, h, s: abs(x) - h.astype(np.float32)),
    "a factor that float16 holds": (1, lambda x, y, h, s: abs(x) + h.astype(np.float32) * 3),
    "one that it does not": (1, lambda x, y, h, s: abs(x) + h.astype(np.float32) * 0.1),
    "float16": (1, lambda x, y, h, s: abs(h) + h * 1.7),
    "a total that is needed again": (0, lambda x, y, h, s: (x - h.astype(np.float32) * 2) * x),
    "a total that is also the source": (0, lambda x, y, h, s: (lambda a: a + a * 0.3)(abs(x))),
}


@pytest.mark.parametrize("name", SCALED_SUMS)
def test_a_scaled_sum_is_one_instruction_with_the_same_bits(name):
    count, function = SCALED_SUMS[name]
    x, y, h = (np.random.default_rng(seed).standard_normal(300).astype(np.float32) for seed in range(3))
    x[:3], y[:3], h[:3] = [np.inf, -0.0, np.nan], [1e30, 0, 1], [60000, -0.0, 1]
    arguments = x, y, h.astype(np.float16), 0.7

    def kernel(x, y, h, s: float):
        return function(x, y, h, s)

    program = verified(tw.jit(kernel), *arguments)
    assert sum(instruction.name == "axpy" for instruction in instructions(program)) == count
    with np.errstate(all="ignore"):
        assert_array_equal(program(*arguments), function(*arguments), strict=True)


@pytest.mark.parametrize("narrow", [False, True])
def test_int64_shifts_by_numbers_stay_on_the_vector_unit(narrow):
    def kernel(x):
        x = tw.astype(x, tw.int64) if isinstance(x, tw.Tensor) else x.astype(np.int64)
        return [shift(x, count) for shift in (operator.lshift, operator.rshift) for count in (0, 1, 31, 32, 33, 63, 64)]

    x = patterns(np.int32 if narrow else np.int64)
    program = verified(tw.jit(kernel), x)
    assert_array_equal(program(x), kernel(x))
    assert not {"shl", "shr"} & set(instruction_names(program))
