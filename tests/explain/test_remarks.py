"""The reasons that no slow kernel shows: each pass records its own, on the line that is marked."""

import pytest

import tilefwk as tw
from tests.explain.slow import DOUBLED
from tilefwk.ir.remarks import Reason
from tilefwk.ir.tile import Launch, walk

Matrix = tw.Tensor[tw.float32, 4096, 2048]
Halves = tw.Tensor[tw.float16, 4096, 1024]


def ends_early(x: Matrix, stops: tw.Tensor[tw.int32, 64]):
    for i in tw.loop(64):  # here
        if stops[i].item():
            break
        x[i] *= 2


def prints(x: Matrix):
    for i in tw.loop(64):  # here
        x[i] *= 2
        tw.print_tensor("row", x[i])


def calls(x: Matrix):
    for i in tw.loop(0, 4096, 64):  # here
        x[i : i + 64] = DOUBLED(x[i : i + 64])


def marked_sequential(x: Matrix):
    for i in tw.loop(4, parallel=False):  # here
        x[...] = x.T.reshape(x.shape) + i


def no_strides(x: Matrix):
    return x.T.reshape(8, -1)[:, 1:] + 1  # here


def other_axes(x: Matrix):
    rows = x - tw.max(x, axis=1, keepdims=True)
    return rows - tw.max(rows, axis=0, keepdims=True)  # here


def other_tiling(x: Matrix):
    with tw.tiling(vec=(8, 256)):
        peak = tw.max(x, axis=1, keepdims=True)
    with tw.tiling(vec=(4, 512)):
        return tw.sum(x - peak, axis=1)  # here


def row_fills_ub(x: tw.Tensor[tw.float32, 96, 16384]):
    return x / tw.sum(x, axis=1, keepdims=True)  # here


def not_kept(x: Halves, w: tw.Tensor[tw.float16, 1024, 1024], out: Halves):
    for i in tw.loop(0, 4096, 16, parallel=True):
        for j in tw.loop(2):
            out[i + 8 * j : i + 8 * j + 8] += x[i + 8 * j : i + 8 * j + 8] @ w  # here
        out[i] = 0


def not_skewed(x: Halves, w: tw.Tensor[tw.float16, 8, 64, 64], out: Halves):
    for i in tw.loop(0, 4096, 256):
        h = x[i : i + 256, :64]
        for layer in tw.loop(8):  # here
            h = tw.tanh(h @ w[layer])
        out[i : i + 256, :64] = h


def short_axis(x: tw.Tensor[tw.float32, 500, 8]):
    return x[:, :3] + 1  # here


FUNCTIONS = (
    *(ends_early, prints, calls, marked_sequential, no_strides, other_axes, other_tiling),
    *(row_fills_ub, not_kept, not_skewed, short_axis),
)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_the_pass_that_decides_says_why(function):
    launches = [each for each in walk(tw.jit(function).compile().tiles.host) if isinstance(each, Launch)]
    found = {(each.reason, each.location.text) for launch in launches for each in launch.remarks if each.location}
    assert any(reason is Reason[function.__name__.upper()] and "# here" in line for reason, line in found), found
