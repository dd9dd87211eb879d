"""The rebuilt schedules do the work that they claim to: a model calibrated on less would be too fast."""

import numpy as np
import pytest

from benchmarks import library, schedules
from benchmarks.calibration import DOUBLE, SINGLE, STAGGERED
from tests.sim.programs import call, random
from tilefwk.dtypes import float16, float32
from tilefwk.ir.tile import Layout


@pytest.mark.parametrize("addresses", [SINGLE, DOUBLE, STAGGERED])
def test_add(addresses):
    x, y = random(50, 700, dtype=float16), random(700, 50, dtype=float16).reshape(50, 700)
    np.testing.assert_array_equal(call(schedules.add(4, 1024, addresses, shape=x.shape), x, y), x + y)


@pytest.mark.parametrize(
    ("size", "order", "layout"),
    [
        ((256, 352, 256), schedules.panels(32, 64, rows_first=False, rounds=2), Layout.DN),
        ((500, 80, 256), schedules.swizzled(3), Layout.ND),
        ((40, 864, 256), schedules.swizzled(4), Layout.NZ),
    ],
)
def test_gemm(size, order, layout):
    tiles = schedules.gemm(size, (32, 32, 32), (128, 64), order, "910B2", b_layout=layout, out=float32, shuffled=True)
    a, b = random(size[0], size[2], dtype=float16), random(size[2], size[1], dtype=float16)
    stored = {Layout.ND: b, Layout.DN: b.T, Layout.NZ: b.reshape(size[2], -1, 16).swapaxes(0, 1)}[layout]
    np.testing.assert_allclose(call(tiles, a, stored.copy()), np.float64(a) @ np.float64(b), atol=1e-3)


@pytest.mark.parametrize("keys", [1024, 3072])
def test_attention(keys):
    q, (k, v) = random(256, 128, dtype=float16), random(2, keys, 128, dtype=float16)
    weights = np.exp(np.float64(q) @ np.float64(k).T / np.sqrt(128))
    expected = weights / weights.sum(axis=1, keepdims=True) @ v
    np.testing.assert_allclose(call(schedules.attention(256, keys, "910B2"), q, k, v), expected, atol=1e-3)


@pytest.mark.parametrize("to_cube", [False, True])
def test_hand_offs(to_cube):
    x, y = random(2, 3 if to_cube else 1, 24, 128, 128, dtype=float16)
    expected = x[-1] + y[-1] if to_cube else np.float64(x[0]) @ np.float64(y[0, 0])
    np.testing.assert_allclose(call(schedules.hand_offs(3, to_cube=to_cube), x, y), expected, rtol=1e-3, atol=1e-3)


def test_the_library_stand_ins():
    x, y = random(2, 200_000, dtype=float16)
    np.testing.assert_array_equal(call(library.elementwise("mul", x.size, float16, float16, "910B4"), x, y), x * y)
    np.testing.assert_array_equal(call(library.elementwise(None, x.size, float16, float32, "A3"), x), x)
    a, b = random(40, 512, dtype=float16), random(1000, 512, dtype=float16)
    product = call(library.matmul((40, 1000, 512), "910B4-1", out=float32), a, b)
    np.testing.assert_allclose(product, np.float64(a) @ np.float64(b).T, atol=1e-3)
