"""Synchronisation and buffer reuse. The simulator raises on a race, so a right answer here is right at any timing."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import normal, numpy_softmax, softmax, whole

F32 = tw.float32


def in_both_scopes(body):
    """`body` as kernels that take a leading axis of 1: across launches, and within one launch."""

    def at_top_level(x, n: int):
        return body(x[0], n)[None]

    def in_one_block(x: tw.Tensor[F32, "B", "R", 64], n: int):
        out = tw.zeros([x.shape[0], 64])
        for b in tw.loop(x.shape[0]):
            out[b] = body(x[b], n)
        return out

    return tw.jit(at_top_level), tw.jit(in_one_block)


def check(body, sizes):
    x = whole(1, 8, 64) + 4
    for kernel in in_both_scopes(body):
        for n in sizes:
            assert_allclose(kernel(x, n)[0], np.asarray(body(x[0].copy(), n)), rtol=1e-6)


def test_a_wait_is_not_left_in_a_loop_that_makes_no_trips():
    def body(x, n):
        a, b = x[0] + 0, x[1] + 0
        for i in tw.loop(1, n):
            a, b = a + x[i], b * 2
        return a / b

    check(body, range(4))


def test_a_barrier_in_a_branch_does_not_count_after_it():
    def body(x, n):
        a, other = tw.ones([64]), x[0] + 0
        if n > 0:
            other = other * x[1]
        return (a + a) + 100 * other

    check(body, (0, 1))


@pytest.mark.parametrize("buffers", [1, 2, 3])
@pytest.mark.parametrize("from_start", [True, False], ids=["from 0", "up to 8"])
def test_a_pipeline_runs_each_trip_once_however_few_there_are(buffers, from_start):
    def body(x, n):
        with tw.tiling(buffers=buffers):
            total = tw.zeros([64])
            for i in tw.loop(0, n) if from_start else tw.loop(8 - n, 8):
                total = total * 2 + x[i]
            return total

    check(body, range(6))


def test_scratch_is_not_written_again_before_it_has_been_read():
    def body(x, n):
        scratch, total = tw.zeros([8, 64]), tw.zeros([64])
        for i in tw.loop(n):
            scratch[...] = x * (i + 1)
            total = total + tw.sum(scratch[::-1], axis=0)
        return total

    check(body, (2, 3))


def test_swapped_carries_do_not_overwrite_each_other():
    def body(x, n):
        a, b = x[0] + 0, x[1] + 0
        for _ in tw.loop(n):
            a, b = b, a
        return a - 10 * b

    check(body, range(4))


def test_a_store_ends_before_the_next_trip_reuses_its_tile():
    @tw.jit
    def rows(x: tw.Tensor[F32, "B", 5, 16, 64], doubled: tw.Tensor[F32, "B", 5, 16, 64]):
        out = tw.empty_like(x)
        for b in tw.loop(x.shape[0]):
            for i in tw.loop(5):
                doubled[b, i] = x[b, i] * 2
                out[b, i] = softmax(x[b, i])
        return out

    x, tiles = normal(2, 5, 16, 64), rows.compile().tiles
    # The same overlaps, with every slot elsewhere.
    moved = [
        replace(kernel, slots=tuple(replace(s, addresses=tuple(a + 4096 for a in s.addresses)) for s in kernel.slots))
        for kernel in tiles.kernels
    ]
    for program in (rows, tw.Program(replace(tiles, kernels=tuple(moved)))):
        doubled = np.zeros_like(x)
        assert_allclose(program(x, doubled), numpy_softmax(x), rtol=1e-5)
        assert_array_equal(doubled, x * 2)


def test_a_reload_sees_the_store_before_it():
    @tw.jit
    def route(scores: tw.Tensor[F32, "T", 16], weights: tw.Tensor[F32, "T", 4]):
        for t in tw.loop(scores.shape[0]):
            weights[t] = tw.topk(scores[t], 4)[0]
            weights[t] = weights[t] / tw.sum(weights[t])

    scores, weights = np.exp(normal(5, 16)), np.zeros((5, 4), np.float32)
    route(scores, weights)
    best = -np.sort(-scores)[:, :4]
    assert_allclose(weights, best / best.sum(1, keepdims=True), rtol=1e-6)


def test_cores_that_share_a_cache_line_keep_each_others_scalars():
    @tw.jit
    def number(out: tw.Tensor[tw.int32, 16]):
        for i in tw.loop(16, parallel=True):
            tw.set_tensor_data(i * i + 1, [i], out)

    out = np.zeros(16, np.int32)
    number(out)
    assert_array_equal(out, np.arange(16) ** 2 + 1)
    assert "TSTORE" in number.compile().source  # DMA writes single bytes, where the scalar cache writes lines.


def test_a_remainder_may_overwrite_its_dividend():
    @tw.jit
    def wrap(x, y):
        x %= y

    x, y = normal(8, 64) * 10, whole(8, 64) + 4
    expected = x % y
    wrap(x, y)
    assert_array_equal(x, expected)


@pytest.mark.parametrize("size", [8, 200])
def test_a_transpose_may_overwrite_its_source(size):
    @tw.jit
    def transpose(x):
        x[...] = x.T

    x = normal(size, size)
    transpose(x)
    assert_array_equal(x, normal(size, size).T)
