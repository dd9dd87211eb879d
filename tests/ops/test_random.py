"""Random numbers: the generator's published answers, the distributions, and the same bits everywhere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.ops.table import erf
from tests.vendor.support import needs_toolchain

SEEDS = [0, 42, -1, (0x13198A2E << 32) + 0x03707344]


def threefry(key, block):
    """Threefry-2x32-20, as its paper gives it."""
    keys = np.uint32([*key, key[0] ^ key[1] ^ 0x1BD11BDA])
    a, b = (np.array(word, np.uint32, ndmin=1) + k for word, k in zip(block, keys, strict=False))
    for turn in range(20):
        count = (13, 15, 26, 6, 17, 29, 16, 24)[turn % 8]
        a = a + b
        b = a ^ (b << count | b >> (32 - count))
        if turn % 4 == 3:
            a, b = a + keys[(turn // 4 + 1) % 3], b + keys[(turn // 4 + 2) % 3] + (turn // 4 + 1)
    return a, b


def test_the_reference_gives_random123s_known_answers():
    ones = 0xFFFFFFFF
    assert np.ravel(threefry((0, 0), (0, 0))).tolist() == [0x6B200159, 0x99BA4EFE]
    assert np.ravel(threefry((ones, ones), (ones, ones))).tolist() == [0x1CB996FC, 0xBB002BE7]
    assert np.ravel(threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3))).tolist() == [0xC4923A9C, 0x483DF7A0]


@pytest.mark.parametrize("seed", [*SEEDS, 2**64 - 2])
def test_the_numbers_are_threefrys(seed):
    a, b = threefry(divmod(seed % 2**64, 2**32), (0, np.arange(60_000)))
    assert_array_equal(tw.random_uniform(seed, (200, 300)).numpy().ravel(), ((a ^ b) >> 9) / 2**23)
    a, b = threefry(divmod(seed % 2**64, 2**32), (1, np.arange(60_000)))
    radius = np.sqrt(-2 * np.log((a & 0x7FFFFFFF | 1).astype(np.float32).astype(np.float64) / 2**31))
    assert_allclose(tw.random_normal(seed, 60_000), radius * np.sin(np.pi * b.view(np.int32) / 2**32), rtol=1e-6)


def test_the_distributions():
    count = 100_000
    uniform, normal = tw.random_uniform(1, count).numpy(), tw.random_normal(1, count).numpy()
    for quantiles in (uniform, (1 + erf(normal / np.sqrt(2))) / 2):  # Kolmogorov and Smirnov's test, at 1%.
        assert np.abs(np.sort(quantiles) - np.arange(count) / count).max() < 1.63 / np.sqrt(count)
    related = np.corrcoef([uniform, normal, np.roll(uniform, 1), tw.random_uniform(2, count).numpy()])
    assert np.abs(related - np.eye(4)).max() < 4 / np.sqrt(count)


def check_against_eager(**options):
    @tw.jit(**options)
    def draw(seed: int, seeds: tw.Tensor[tw.int64, 1], rows: int):
        with tw.tiling(vec=(2, 64)):
            uniform = tw.random_uniform(seed, (rows, 70))
        return uniform, tw.random_normal(seeds, 70 * rows)

    for seed, rows in zip(SEEDS, (5, 1, 0, 3), strict=True):
        uniform, normal = draw(seed, np.int64([seed]), rows)
        assert_array_equal(uniform, tw.random_uniform(seed, (rows, 70)).numpy(), strict=True)
        assert_array_equal(normal, tw.random_normal(seed, 70 * rows).numpy(), strict=True)
    assert draw.compile_count == 1


def test_a_kernel_draws_the_same_bits():
    check_against_eager(target="910B4")


@needs_toolchain
def test_the_device_headers_draw_the_same_bits():
    check_against_eager(backend="pto-cpu")


def test_a_seed_is_one_integer():
    with pytest.raises(tw.DTypeError, match="an integer, not float32"):
        tw.random_uniform(0.5, 3)
    with pytest.raises(tw.ShapeError, match=r"its shape is \[2\]"):
        tw.random_normal([1, 2], 3)
