"""The error bounds in docs/reference/ops.md, against float64. Run this file as a script for a longer measurement."""

import re
from pathlib import Path

import numpy as np
import pytest

import tilefwk as tw
from tests.ops.table import ELEMENTWISE, INTEGERS
from tilefwk.frontend import ops
from tilefwk.frontend.ops.elementwise.dispatch import TABLE

PAGE = Path(__file__).parents[2] / "docs/reference/ops.md"
INEXACT = {row.op: row for row in ELEMENTWISE if row.ulps and not row.variant}
# The float32 values that lie closest to multiples of pi / 2, where reducing the angle cancels most.
NEAR_AXES = [16367173 * 2.0**72, 16573937 * 2.0**-16, 10741887 * 2.0**11, np.pi, np.pi / 2, 3 * np.pi / 2]


def samples(seed, count):
    """A quarter each: any bits, moderate sizes, up to where exp overflows, and close to 1 or -1."""
    rng, size = np.random.default_rng(seed), count // 4
    bits = rng.integers(0, 1 << 32, size, np.uint32).view(np.float32)
    near_one = rng.choice([-1, 1], size) * (1 + rng.uniform(-1, 1, size) * 2.0 ** -rng.integers(0, 24, size))
    moderate = rng.standard_normal(size) * 2.0 ** rng.integers(-4, 4, size)
    parts = [np.where(np.isnan(bits), np.float32(0), bits), moderate, rng.uniform(-105, 105, size), near_one, NEAR_AXES]
    return rng.permutation(np.concatenate(parts).astype(np.float32))


def worst_error(row, count, seed=0):
    """In units in the last place of the exact result."""
    x, y = samples(2 * seed, count), samples(2 * seed + 1, count)
    with np.errstate(all="ignore"):
        if row.op == "pow":  # Exponents that spread the results over the whole range.
            y[::2] = np.random.default_rng(seed).uniform(-150, 128, y[::2].size) / np.log2(np.abs(x[::2]))
        wide = (x.astype(np.float64), y.astype(np.float64))
        exact = row.numpy(*wide[: getattr(row.numpy, "nin", 2 if row.op == "pow" else 1)])
        ours = row.ours(x, y, None).numpy().astype(np.float64)
        assert np.array_equal(np.isnan(ours), np.isnan(exact))
        ours, exact = np.clip(ours, -(2.0**128), 2.0**128), np.clip(exact, -(2.0**128), 2.0**128)
        unit = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(exact), 2.0**-126))) - 23)
        return np.nanmax(np.maximum(np.abs(ours - exact) - row.atol, 0) / unit)


def documented_rows():
    rows = re.findall(r"^\| `(\w+)` \| (.+?) \| (.+?) \| (.+?) \|$", PAGE.read_text(), re.MULTILINE)
    return {name: cells for name, *cells in rows}


@pytest.mark.parametrize("op", INEXACT)
def test_error_is_within_the_documented_bound(op):
    assert worst_error(INEXACT[op], 1 << 16) <= INEXACT[op].ulps


def test_the_page_has_the_elementwise_table():
    def cells(recipe):
        kinds = [("float", recipe.floats), ("int", recipe.integers), ("bool", recipe.bools)]
        bound = f"{INEXACT[recipe.name].ulps:g}" if recipe.name in INEXACT else "exact"
        if recipe.name in INEXACT and INEXACT[recipe.name].atol:
            bound += f", plus {INEXACT[recipe.name].atol:.1e}"
        return [recipe.meaning.replace("*", r"\*"), ", ".join(kind for kind, body in kinds if body), bound]

    assert documented_rows() == {name: cells(recipe) for name, recipe in TABLE.items()}


def test_the_page_has_every_other_op():
    text = PAGE.read_text()
    assert [name for name in ops.__all__ if name not in TABLE and f"`{name}(" not in text] == []


def test_float_remainder_is_exact():
    x, y = samples(0, 1 << 16), samples(1, 1 << 16)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(tw.remainder(x, y).numpy(), np.remainder(x, y))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integer_division_is_exact(dtype):
    rng, limits, count = np.random.default_rng(0), np.iinfo(dtype.numpy), 1 << 16
    x, y = rng.integers(limits.min, limits.max, (2, count), dtype.numpy, endpoint=True)
    y >>= rng.integers(0, limits.bits, count).astype(dtype.numpy)
    with np.errstate(all="ignore"):
        x[::2] = (x // y * y + rng.integers(-1, 2, count).astype(dtype.numpy))[::2]  # Where the quotient steps.
        np.testing.assert_array_equal(tw.floor_divide(x, y).numpy(), x // y)
        np.testing.assert_array_equal(tw.remainder(x, y).numpy(), x % y)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_gcd_takes_enough_steps(dtype):
    """Neighbours in sequences like Pell's and Fibonacci's take the most, and a common factor changes no quotient."""
    rng, top, pairs = np.random.default_rng(0), np.iinfo(dtype.numpy).max, []
    for odds in np.linspace(0, 0.3, 2000):
        small, large = 0, int(2 ** (rng.random() ** 4 * np.log2(top) / 2))
        while (larger := small + large * (int(rng.integers(1, 4)) if rng.random() < odds else 2)) <= top:
            small, large = large, larger
        pairs += [(small, large), (large, small), (large, large - small)]
    x, y = np.array(pairs, dtype.numpy).T
    np.testing.assert_array_equal(tw.gcd(x, y).numpy(), np.gcd(x, y))


def test_whole_logarithms_and_powers_are_exact():
    exponents = np.arange(-149, 128, dtype=np.float32)
    powers = np.ldexp(np.float32(1), exponents.astype(np.int32))
    np.testing.assert_array_equal(tw.log2(powers).numpy(), exponents)
    np.testing.assert_array_equal(tw.pow(2.0, exponents).numpy(), powers)
    np.testing.assert_array_equal(tw.exp2(exponents).numpy(), powers)
    assert tw.log10([10.0**n for n in range(11)]).tolist() == list(range(11))


def test_bounded_functions_reach_their_limits_and_stay_within_them():
    x = samples(0, 1 << 16)
    for function in (tw.tanh, tw.erf, tw.sin, tw.cos, tw.sigmoid):
        assert np.abs(function(x).numpy()).max() == 1
    assert tw.tanh([-10.0, 10.0]).tolist() == tw.erf([-10.0, 10.0]).tolist() == [-1, 1]


if __name__ == "__main__":
    for row in INEXACT.values():
        print(f"{row.op:14} {max(worst_error(row, 1 << 16, seed) for seed in range(64)):.2f} of {row.ulps}")
