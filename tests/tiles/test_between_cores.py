"""On the 950, an explicit kernel passes tiles between the cube and the vector cores without going through GM."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import whole
from tests.vendor.support import needs_toolchain
from tilefwk import tiles


def layers(depth, lag=0, at_once=True, **options):
    """abs(2 * x @ w), where each vector core takes 32 of a tile's 64 rows."""

    @tiles.kernel(target="950PR", **options)
    def kernel(x: tw.Tensor[tw.float16, "B", 320, depth], w: tw.Tensor[tw.float16, depth, 48]):
        out = tw.empty((x.shape[0], 320, 48), tw.float32)
        right = tiles.extract(tiles.load(w, "L1"), "L0B")
        mine = slice(tiles.vector_core() * 32, tiles.vector_core() * 32 + 32)
        for b in tiles.grid(0, x.shape[0]):
            for i in tw.loop(0, 320, 64):
                doubled = tiles.muls(tiles.load(x[b, i : i + 64][mine], "UB"), 2.0, "UB")
                left = tiles.empty((64, depth), tw.float16, "L1")
                tiles.insert(left[mine], tiles.to_fractals(doubled, "UB"))
                tiles.lag(lag)
                product = tiles.matmul(tiles.extract(left, "L0A"), right, "L0C")
                sums = tiles.empty((32, 48), tw.float32)
                if at_once:
                    tiles.drain_halves(sums, product)
                else:
                    tiles.drain_out(sums, product, 0, mode="to_first")
                    tiles.drain_out(sums, product, 32, mode="to_second")
                tiles.lag(lag)
                tiles.store(out[b, i : i + 64][mine], tiles.abs(sums, "UB"))
        return out

    return kernel


def check(kernel, batch, depth):
    x, w = whole(batch, 320, depth, dtype=np.float16), whole(depth, 48, dtype=np.float16)
    assert_array_equal(kernel(x, w), np.abs(2 * np.float32(x) @ np.float32(w)))


@pytest.mark.parametrize(("depth", "lag", "at_once"), [(64, 0, True), (70, 1, False), (64, 2, True)])
def test_there_and_back(depth, lag, at_once):
    kernel = layers(depth, lag, at_once)
    check(kernel, 35, depth)
    assert kernel.compile().tiles.workspace_size == 0


@needs_toolchain
def test_through_the_device_headers():
    check(layers(70, 1, backend="pto-cpu"), 2, 70)


def product_of(x):
    a = tiles.load(x, "L1")
    return tiles.matmul(tiles.extract(a, "L0A"), tiles.extract(a, "L0B"), "L0C")


def stored_after_a_change(x, out):
    sums = tiles.drain_halves(tiles.empty((32, 64), tw.float32), product_of(x))
    tiles.store(out[tiles.vector_core() * 32 :][:32], tiles.abs(sums, sums))


def made_outside_its_loop(x, out):
    sums = tiles.empty((32, 64), tw.float32)
    for _ in tw.loop(2):
        tiles.drain_halves(sums, product_of(x))
        tiles.store(out[tiles.vector_core() * 32 :][:32], sums)


def not_half(x, out):
    tiles.store(out[:16], tiles.drain_halves(tiles.empty((16, 64), tw.float32), product_of(x)))


def ragged_down_the_rows(x, out):
    right = tiles.empty((24, 64), tw.float16, "L1")
    mine = slice(tiles.vector_core() * 12, tiles.vector_core() * 12 + 12)
    tiles.insert(right[mine], tiles.to_fractals(tiles.load(x[mine], "UB"), "UB"))
    left = tiles.extract(tiles.load(x[:, :24], "L1"), "L0A")
    tiles.store(out, tiles.matmul(left, tiles.extract(right, "L0B"), "L0C"))


@pytest.mark.parametrize(
    ("function", "target", "message"),
    [
        (stored_after_a_change, "950PR", "used by one pipe"),
        (made_outside_its_loop, "950PR", "inside the loop that fills it"),
        (not_half, "950PR", "16 rows are not half"),
        (ragged_down_the_rows, "950PR", "a multiple of 16, not 24"),
        (not_half, "910B2", "A2 chips have no instruction drain_halves"),
    ],
)
def test_a_mistake_is_refused(function, target, message):
    with pytest.raises(tw.Error, match=message) as raised:
        tiles.kernel(function, target=target)(whole(64, 64, dtype=np.float16), whole(64, 64))
    assert raised.value.location.file == __file__
