"""The special functions against float64, over the whole range of float32. Errors are in units of 2 ** -23."""

from functools import partial

import mpmath
import numpy as np
import pytest
import torch
from torch import special

import tilefwk as tw
from tests.ops.test_accuracy import samples
from tilefwk.nn.special import bessel, gamma, incomplete, normal

EDGES = np.float32([0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 6, 9, 1e-45, -1e-40, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan])
X, Y = (np.concatenate([samples(seed, 1 << 13), EDGES]) for seed in (0, 1))
FINITE = X[np.isfinite(X)]  # Where torch gives NaN at an infinity, ours give the limit.
BETWEEN_POLES = X[(abs(X) < 200) & (np.round(X) != X)]


def precisely(function):
    """torch's own J and Y are good to only seven digits, and its incomplete gamma to fewer for a tiny `a`."""
    return lambda *xs: torch.tensor(np.vectorize(lambda *x: float(function(*x)))(*xs))


def check(ours, reference, *arguments, units, atol=0):
    with np.errstate(all="ignore"):
        exact = reference(*(torch.tensor(x).double() for x in arguments)).numpy()
        got = ours(*map(tw.asarray, arguments)).numpy().astype(np.float64)
    got, exact = (np.clip(x, -(2.0**128), 2.0**128) for x in (got, exact))
    np.testing.assert_allclose(got, exact, rtol=units * 2.0**-23, atol=max(atol, units * 2.0**-149))


def test_the_normal_distribution():
    check(normal.erfcx, special.erfcx, X, units=6)
    check(normal.erfinv, special.erfinv, X, units=4)
    check(normal.ndtri, special.ndtri, X, units=4)


def test_the_gamma_function_and_its_derivatives():
    check(gamma.gammaln, special.gammaln, abs(X), units=6)
    check(gamma.gammaln, special.gammaln, X, units=6, atol=2e-6)
    check(gamma.digamma, special.digamma, abs(X), units=6, atol=1e-6)
    check(gamma.digamma, special.digamma, X, units=6, atol=1e-5)
    for n in (1, 2, 3, 12):
        check(partial(gamma.polygamma, n), partial(special.polygamma, n), abs(FINITE), units=4 + n)
    for n in (1, 2, 3):
        check(partial(gamma.polygamma, n), partial(special.polygamma, n), BETWEEN_POLES, units=4 + n, atol=1e-5)
    assert gamma.polygamma(1, tw.asarray([-3.0, np.inf])).tolist() == [np.inf, 0]


def test_zeta():
    check(gamma.zeta, special.zeta, np.minimum(abs(FINITE), 1e6), abs(FINITE[::-1]), units=32)
    check(gamma.zeta, special.zeta, np.round(abs(BETWEEN_POLES[::-1]) / 2) / 4, BETWEEN_POLES, units=32, atol=1e-5)


def test_the_incomplete_gamma_functions():
    rng = np.random.default_rng(0)
    a = np.exp(rng.uniform(-8, 14, 1 << 13)).astype(np.float32)
    near = abs(a + 3 * np.sqrt(a) * rng.standard_normal(a.size)).astype(np.float32)
    edges = [each.ravel() for each in np.meshgrid(*[np.float32([0, -1, 0.25, 1, 10, 3e38, np.inf])] * 2)]
    for ours, reference in ((incomplete.gammainc, special.gammainc), (incomplete.gammaincc, special.gammaincc)):
        check(ours, reference, a, near, units=0, atol=2e-6)
        check(ours, reference, a, near, units=256)
        check(ours, reference, np.maximum(abs(FINITE), 1e-6), abs(FINITE[::-1]), units=256)
        check(ours, reference, *edges, units=16)
    tiny, x = np.float32([1e-20, 1e-20, 1e-9]), np.float32([0.5, 1.5, 1e-30])
    check(incomplete.gammaincc, precisely(lambda a, x: mpmath.gammainc(a, x, regularized=True)), tiny, x, units=16)


@pytest.mark.parametrize("order", [0, 1])
def test_bessel_functions(order):
    check(partial(bessel.iv, order), getattr(special, f"i{order}"), FINITE, units=6)
    check(partial(bessel.ive, order), getattr(special, f"i{order}e"), X, units=6)
    check(partial(bessel.kv, order), getattr(special, f"modified_bessel_k{order}"), X, units=6)
    check(partial(bessel.kve, order), getattr(special, f"scaled_modified_bessel_k{order}"), X, units=6)
    for ours, name in ((bessel.jv, "j"), (bessel.yv, "y")):
        exact = precisely(partial(getattr(mpmath, f"bessel{name}"), order))
        check(partial(ours, order), exact, abs(FINITE[:40]), units=4, atol=1e-7)
        check(partial(ours, order), getattr(special, f"bessel_{name}{order}"), X, units=4, atol=2e-6)
