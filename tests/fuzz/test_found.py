"""What the fuzzer has found, shrunk."""

import numpy as np
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import verified, whole


def test_a_sum_over_an_axis_that_is_always_empty():
    x = whole(9, 33, 2)
    program = verified(tw.jit(lambda x: tw.sum(x[:, :, 2:7], axis=(0, 2))), tw.Tensor(tw.float32, ["B", 33, 2]))
    assert_array_equal(program(x), np.zeros(33))


def test_a_temporary_whose_size_is_a_product_with_a_ragged_tile():
    @tw.jit
    def project(x: tw.Tensor[tw.float32, "B", "B", 2, 3], w: tw.Tensor[tw.float32, 3, 3], n: int):
        for i in tw.loop(0, x.shape[1], 4):
            x[:, i : i + 4, :n] = (x[:, i : i + 4, :n] + 1) @ w

    x, w = whole(9, 9, 2, 3), whole(3, 3)
    expected = x.copy()
    expected[:, :, :1] = (x[:, :, :1] + 1) @ w
    project(x, w, 1)
    assert_array_equal(x, expected)


def test_a_nest_whose_inner_loop_never_runs():
    @tw.jit
    def nothing(x: tw.Tensor[tw.float32, "A", 4, 8]):
        for i in tw.loop(x.shape[0]):
            for j in tw.loop(x[0, 4:].shape[0]):
                x[i, j] = 1
        return x + 1

    assert_array_equal(nothing(whole(3, 4, 8)), whole(3, 4, 8) + 1)


def test_sorting_rows_whose_count_is_a_long_formula():
    @tw.jit(target="950PR")
    def corner(x: tw.Tensor[tw.float32, "A", "B", "C", 8], n: int):
        return tw.sort(x[:n, n:, -n:], axis=3)

    x = whole(4, 5, 3, 8)
    assert_array_equal(corner(x, 2), np.sort(x[:2, 2:, -2:], axis=3))


def test_sorting_rows_that_are_always_empty():
    assert verified(tw.jit(lambda x: tw.sort(x[:, 1:], axis=1)), whole(16, 1))(whole(16, 1)).shape == (16, 0)


def test_a_run_time_count_from_an_axis_that_is_always_empty():
    @tw.jit
    def least(x: tw.Tensor[tw.int32, 17, 0, "C"], n: int):
        return tw.topk(x, min(n, x.shape[1]), 1, largest=False)[0]

    assert least(np.zeros((17, 0, 2), np.int32), 3).shape == (17, 0, 2)


def test_pieces_of_int64_that_share_a_launch_stay_provably_apart():
    x, y = (whole(8, rows, 2, seed=rows).astype(np.int64) << 33 for rows in (7, 17))
    specs = (tw.Tensor(tw.int64, [8, rows, 2]) for rows in "AB")
    program = verified(tw.jit(lambda x, y: tw.concat([x + 1, y - 1], axis=1)), *specs)
    assert_array_equal(program(x, y), np.concatenate([x + 1, y - 1], axis=1))
