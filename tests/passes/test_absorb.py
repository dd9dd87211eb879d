"""A loop becomes one stage only where that stage touches what the loop did, in a way that transfers can."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import every_plan, schedule_after, whole
from tilefwk.ir import schedule as s


def check(function, *shapes, batch=None):
    """`function(xp, loop, ...)` updates its arguments. `batch` is the size of the axes that are named "B"."""
    arguments = [whole(*(batch if n == "B" else n for n in shape), seed=seed) for seed, shape in enumerate(shapes)]
    function(np, range, *(expected := [each.copy() for each in arguments]))
    kernel = tw.jit(lambda *args: function(tw, tw.loop, *args))
    for name, program in every_plan(kernel, *(tw.Tensor(tw.float32, shape) for shape in shapes)):
        program(*(got := [each.copy() for each in arguments]))
        for ours, theirs in zip(got, expected, strict=True):
            assert_array_equal(ours, theirs, name)
    return program


def frames(xp, loop, y, x):
    for i in loop(300):
        y[i] = x[2 * i : 2 * i + 50] + 1


def pooling(xp, loop, y, x):
    x[:600] *= 2
    for i in loop(600):
        y[i] = xp.sum(x[i : i + 3], axis=0)


def filter_bank(xp, loop, y, x, w):
    for i in loop(100):
        y[i : i + 1] = x[None, 3 * i : 3 * i + 40] @ w


def folded_tiles(xp, loop, y, x):
    for i in loop(0, 160, 16):
        y[:, i : i + 16] = x[i : i + 64].reshape(4, 16) + 1


WINDOWS = {
    frames: [(300, 50), (700,)],
    pooling: [(600, 64), (602, 64)],
    filter_bank: [(100, 20), (400,), (40, 20)],
    folded_tiles: [(4, 160), (208,)],
}


@pytest.mark.parametrize("function", WINDOWS)
def test_windows_that_overlap(function):
    check(function, *WINDOWS[function])


@pytest.mark.parametrize("shifts_rows", [True, False])
def test_a_sum_over_windows_is_still_one_matmul(shifts_rows):
    def convolution(xp, loop, y, x, w):
        x[:150] *= 2
        for j in loop(3):
            y += (x[j : j + 150, :259] if shifts_rows else x[:150, j : j + 259]) @ w[j]

    program = check(convolution, (150, 16), (152, 261), (3, 259, 16))
    assert not any(isinstance(step, s.LoopStep) for step in schedule_after(program, "accumulate").steps)


def total_in_the_first(xp, loop, y, a, b):
    for i in loop(a.shape[0]):
        y[0] += a[i] @ b[i]


def times_the_first(xp, loop, y, a, w):
    for i in loop(a.shape[0]):
        y[i] = a[i] @ w[0]


def plus_the_first(xp, loop, y, a, other):
    for i in loop(a.shape[0]):
        y[i] = a[i] + a[0]
    other *= 2


FIRSTS = {
    total_in_the_first: [("B", 16, 16), ("B", 16, 32), ("B", 32, 16)],
    times_the_first: [("B", 20, 300), ("B", 20, 141), ("B", 141, 300)],
    plus_the_first: [("B", 64), ("B", 64), (100,)],
}


@pytest.mark.parametrize("batch", [0, 3])
@pytest.mark.parametrize("function", FIRSTS)
def test_an_index_that_is_in_range_only_if_there_is_a_trip(function, batch):
    check(function, *FIRSTS[function], batch=batch)
