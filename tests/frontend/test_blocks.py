"""Loops over fixed-size views, whose last block is cut short, and carries that the first trip sets."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.frontend.harness import F32, check, compiled_ways, every_way, numbers, refused, runner

Rows = tw.Tensor[F32, "M", 8]


@every_way
def test_a_matmul_by_blocks(way):
    def kernel(a: tw.Tensor[F32, "M", "K"], b: tw.Tensor[F32, "K", "N"], out: tw.Tensor[F32, "M", "N"]):
        for i in tw.loop(0, a.shape[0], 32):
            total = tw.Tensor(F32, [32, 48])
            for k in tw.loop(0, a.shape[1], 64):
                part = tw.view(a, [32, 64], [i, k]) @ tw.view(b, [64, 48], [k, 0])
                if tw.is_loop_begin(k):
                    total[:] = part
                else:
                    total[:] = total + part
            tw.assemble(total, [i, 0], out)

    run = runner(kernel, way)
    for m, k, n in [(1, 1, 1), (33, 130, 40), (64, 64, 48)]:
        run(numbers(m, k), numbers(k, n), out := np.zeros((m, n), np.float32))
        assert_array_equal(out, numbers(m, k) @ numbers(k, n))


@every_way
def test_a_short_block_adds_to_its_own_rows_only(way):
    def kernel(x: Rows):
        total = tw.zeros([4, 8])
        for i in tw.loop(0, x.shape[0], 4):
            block = tw.view(x, [4, 8], [i, 0])
            total += (block - tw.max(block, axis=1, keepdims=True)) * tw.arange(4)[:, None] + 1
            total[:, 0] += tw.sum(block, axis=1)
        return total

    run = runner(kernel, way)
    for rows in (8, 9, 10):
        x, expected = numbers(rows, 8), np.zeros((4, 8))
        for i, row in enumerate(x):
            expected[i % 4] += (row - row.max()) * (i % 4) + 1
            expected[i % 4, 0] += row.sum()
        assert_array_equal(run(x), expected)


@every_way
def test_two_views_meet_where_both_are_valid(way):
    def kernel(x: Rows):
        return tw.view(x, [4, 8], [0, 0]) - tw.view(x, [4, 8], [2, 0])

    run = runner(kernel, way)
    for rows in (2, 3, 5, 9):
        x = numbers(rows, 8)
        assert_array_equal(run(x), (x[:-2] - x[2:])[:4])


@every_way
def test_axes_of_size_one_come_and_go_in_a_short_block(way):
    def kernel(x: tw.Tensor[F32, "B", "S", 8]):
        for b in tw.loop(x.shape[0]):
            for s in tw.loop(0, x.shape[1], 16):
                block = tw.reshape(tw.view(x, [1, 16, 8], [b, s, 0]), [16, 8])
                tw.assemble(tw.reshape(block + 1, [1, 16, 8]), [b, s, 0], x)

    run = runner(kernel, way)
    for length in (17, 21, 32):
        run(x := numbers(2, length, 8))
        assert_array_equal(x, numbers(2, length, 8) + 1)


def set_on_the_first_trip(x: Rows):
    for i in tw.loop(x.shape[0]):
        if tw.is_loop_begin(i):
            total, count = x[i], 1
        else:
            total, count = total + x[i], count + i
    return total * count


def cleared_on_the_first_trip(x: Rows):
    for outer in tw.loop(2):
        for i in tw.loop(x.shape[0] - 1, -1, -1):
            if tw.is_loop_begin(i):
                total = x[outer] * 0
            total += x[i]
        x[outer] = total


@compiled_ways
@pytest.mark.parametrize("function", [set_on_the_first_trip, cleared_on_the_first_trip])
def test_the_first_trip_may_set_a_carry(function, way):
    check(function, way, (numbers(2, 8),), (numbers(5, 8),))


@every_way
def test_the_first_trip_may_fill_an_empty_tensor(way):
    def kernel(x: Rows):
        total = tw.Tensor()
        for i in tw.loop(0, x.shape[0], 4):
            part = tw.sum(tw.view(x, [4, 8], [i, 0]), axis=0)
            if i == 0:
                total.assign(part)
            else:
                total.assign(total + part)
        return total

    assert_array_equal(runner(kernel, way)(numbers(9, 8)), numbers(9, 8).sum(0))


def test_without_a_first_trip_there_is_no_value():
    with pytest.raises(tw.ShapeError, match="first set in a loop that makes no trips"):
        tw.jit(set_on_the_first_trip)(numbers(0, 8))

    def kernel(x: Rows):
        for i in tw.loop(x.shape[0]):
            if i == 1:
                total = x[i]
            x[i] = total

    refused(kernel, tw.TraceError, "total has no value here", "x[i] = total")
