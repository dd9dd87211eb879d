"""Sizes that do not fill a tile, a fractal or a 32-byte block, and memory that holds something else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import normal, numpy_softmax, softmax, whole
from tilefwk import nn

F16, F32 = tw.float16, tw.float32


@pytest.mark.parametrize("depth", [64, 128])
def test_the_last_tile_of_k_is_not_padded_with_what_the_one_before_left(depth):
    @tw.jit
    def product(a, b):
        with tw.tiling(cube=(64, 128, depth), buffers=1):
            return tw.matmul(a, b, out_dtype=F32)

    a, b = whole(64, 200), whole(200, 128)
    assert_array_equal(product(a.astype(np.float16), b.astype(np.float16)), a @ b)


def test_a_ragged_block_of_keys_brings_no_nan_into_attention():
    @tw.jit
    def attention(q, k, v, n: int):
        total, mixed = tw.zeros([33, 1]), tw.zeros([33, 64])
        for j in tw.loop(0, n, 32):
            keys, values = (tw.view(t, [32, 64], [j, 0], valid_shape=[n - j, 64]) for t in (k, v))
            weights = tw.exp(q @ keys.T / 8)
            total, mixed = total + tw.sum(weights, axis=1, keepdims=True), mixed + weights @ values
        return mixed / total

    q, (k, v) = normal(33, 64), normal(2, 64, 64)
    k[33:] = v[33:] = np.nan
    assert_allclose(attention(q, k, v, 33), numpy_softmax(q @ k[:33].T / 8) @ v[:33], atol=1e-5)


def test_an_accumulator_with_few_valid_rows_is_stored_whole():
    @tw.jit
    def product(a: tw.Tensor[F16, "M", 96], b: tw.Tensor[F16, 96, 128]):
        with tw.tiling(cube=(64, 128, 32)):
            return tw.matmul(a, b, out_dtype=F32)

    for rows in (16, 64, 80):
        a, b = whole(rows, 96), whole(96, 128)
        assert_array_equal(product(a.astype(np.float16), b.astype(np.float16)), a @ b)


def test_a_row_maximum_gets_all_the_scratch_it_needs():
    @tw.jit
    def peaks(x):
        with tw.tiling(vec=(16, 512)):
            return tw.max(x, axis=1, keepdims=True)

    assert_array_equal(peaks(normal(16, 512)), normal(16, 512).max(1, keepdims=True))


@pytest.mark.parametrize("rows", [1, 2, 16])
def test_column_halves_keep_the_stride_of_their_parent(rows):
    def rotate(x, scale):
        y = x * 2
        return y[:, :64] * scale, y[:, 64:] - scale, y

    x, scale = whole(rows, 128), whole(rows, 1)
    for pair in zip(tw.jit(rotate)(x, scale), rotate(x, scale), strict=True):
        assert_array_equal(*pair)


def test_a_column_window_leaves_the_rest_of_its_parent_alone():
    def add(x, y):
        x[:, 8:40] += y[:, 8:40]

    ours, theirs, y = whole(4, 64), whole(4, 64), whole(4, 64, seed=1)
    tw.jit(add)(ours, y)
    add(theirs, y)
    assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("columns", "value"),
    [
        (1, lambda xp, x, column: xp.max(x, axis=1, keepdims=True)),
        (128, lambda xp, x, column: x + column),
        (126, lambda xp, x, column: x[:, :126]),
    ],
    ids=["stored column", "loaded column", "126 wide"],
)
def test_rows_that_are_not_whole_blocks_touch_nothing_beside_them(columns, value):
    def store(xp, x, column, out):
        out[1:17, 1 : 1 + columns] = value(xp, x, column)

    ours, theirs = np.full((2, 18, 131), 9, np.float32)
    tw.jit(lambda *arrays: store(tw, *arrays))(whole(16, 128), whole(16, 1), ours)
    store(np, whole(16, 128), whole(16, 1), theirs)
    assert_array_equal(ours, theirs)


def test_a_product_over_no_terms_is_zero():
    result = tw.jit(tw.matmul)(np.ones((128, 0), np.float16), np.ones((0, 128), np.float16))
    assert_array_equal(result, np.zeros((128, 128), np.float16), strict=True)


@pytest.mark.parametrize("rows", ["M", 0])
def test_an_empty_result_asks_for_no_cores(rows):
    program, x = tw.jit(softmax).compile(tw.Tensor(F32, [rows, 64])), np.ones((0, 64), np.float32)
    assert program(x).shape == (0, 64)
    assert program.profile(x).launches == 0


def test_queries_that_see_no_key_give_zeros_and_spoil_no_others():
    q, k, v = normal(3, 1, 1, 40, 32)
    mask = np.ones((40, 40), bool)
    mask[:3] = False
    result = tw.jit(lambda q, k, v, mask: nn.attention(q, k, v, mask=mask))(q, k, v, mask)
    assert_array_equal(result[0, 0, :3], 0)
    assert_allclose(result[..., 3:, :], (numpy_softmax(q @ k.mT / 32**0.5) @ v)[..., 3:, :], atol=1e-5)
