"""Pools and sums that move ahead of pointwise work, or into a convolution, against PyTorch."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefwk as tw
from tilefwk import nn
from tilefwk.frontend.ops.core import call
from tilefwk.ir.graph import Apply, Call, ops, walk
from tilefwk.ir.text import parse_text
from tilefwk.passes.graph.pools import pool_early


def convolved_elements(program):
    """How many elements its convolutions give, once the pools have moved, if none falls back."""
    nodes = (node for node in pool_early(program.graph).body.nodes if isinstance(node, Apply))
    return sum(math.prod(node.output.shape) for node in nodes if isinstance(node.op, ops.Convolve))


def whole_numbers(*shapes, dtype=torch.float16):
    return [torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(7)).to(dtype) for shape in shapes]


def check(function, *arguments, compiled_for=None, tolerance=1e-3):
    program = tw.jit(lambda *operands: function(tw, nn, *operands)).compile(*(compiled_for or arguments))
    expected = function(torch, F, *(each.double() for each in arguments)).to(arguments[0].dtype)
    torch.testing.assert_close(program(*arguments), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return program


class TorchOnArrays:
    """`nn` for NumPy's float16 arrays. Between these calls, numbers are promoted by NumPy's rules, which are ours."""

    def __getattr__(self, name):
        def function(*arguments):
            wide = (torch.from_numpy(x).double() if isinstance(x, np.ndarray) else x for x in arguments)
            return getattr(F, name)(*wide).half().numpy()

        return function


def random_case(seed):
    pick = random.Random(seed).choice
    rank, groups, is_transposed = pick((1, 2, 2, 3)), pick((1, 1, 2)), pick((False, True))

    def each(*options):
        return tuple(pick(options) for _ in range(rank))

    window, strides, padding, outputs = each(2, 3, 4), each(1, 2), each(0, 1), pick((3, 16))
    space, dilations = each(*{1: (70, 91), 2: (19, 24), 3: (11, 12)}[rank]), pick([each(1)] * 3 + [each(1, 2)])
    inputs, size, axes = pick((3, 16)), each(2, 2, 4), tuple({pick((-1, 2)) % (rank + 2), pick(range(rank + 2))})
    filters = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    extra, ending = tuple(pick(range(stride)) for stride in strides), pick(("avg", "avg", "max", "sum"))
    settings = (strides, padding, extra, groups, dilations) if is_transposed else (strides, padding, dilations, groups)

    def function(xp, module, x, weight, bias):
        y = getattr(module, f"conv{'_transpose' * is_transposed}{rank}d")(x, weight, bias, *settings)
        column = bias.reshape(-1, *[1] * rank)
        y = 1 - (y * column + column) / 2
        return xp.mean(y, axes) if ending == "sum" else getattr(module, f"{ending}_pool{rank}d")(y, size)

    shapes = (pick((1, 3)), groups * inputs, *space), (*filters, *window), (groups * outputs,)
    return function, whole_numbers(*shapes, dtype=pick((torch.float16, torch.float16, torch.float32)))


@pytest.mark.parametrize("seed", range(5))
def test_random_convolutions_and_pools(seed):
    function, arguments = random_case(seed)
    check(function, *arguments)


@pytest.mark.parametrize(
    "function, pixels",
    [
        (lambda _, m, x, w: m.avg_pool2d(m.avg_pool2d(m.conv_transpose2d(x, w, None, 2, 1) * 3, 2), 2), 9 * 10),
        (lambda xp, m, x, w: xp.mean(m.conv2d(x, w, None, 1, 1) - 1, (2, 3)), 1),
    ],
)
def test_only_what_is_left_after_a_linear_pool_is_computed(function, pixels):
    x, weight = whole_numbers((2, 16, 20, 21), (16, 16, 3, 3))
    assert convolved_elements(check(function, x, weight)) == 2 * 16 * pixels
    check(function, x, weight, compiled_for=(tw.Tensor(tw.float16, ["N", 16, "H", "W"]), weight))


def test_a_convolution_that_is_needed_whole_is_not_computed_again_for_its_sum():
    def centred(xp, module, x, weight):
        y = module.conv1d(x, weight) * 2
        return y - xp.mean(y, (2,))[..., None]

    assert convolved_elements(check(centred, *whole_numbers((1, 16, 66), (4, 16, 3)))) == 4 * 64


def test_weights_whose_sum_is_past_float16_are_scaled():
    x, weight = whole_numbers((1, 16, 8, 8), (4, 16, 3, 3))
    check(lambda _, m, x, w: m.avg_pool2d(m.conv2d(x, w), 2), x / 2**14, weight.abs() * 2**14, tolerance=5e-3)


def test_a_pixel_that_no_tap_reads_may_be_infinite():
    x, weight = whole_numbers((1, 16, 40), (4, 16, 2))
    x[..., 2::3] = math.inf
    check(lambda _, m, x, w: m.avg_pool1d(m.conv1d(x, w, None, 3), 2), x, weight)


def test_a_maximum_goes_ahead_of_steps_that_rise_or_fall_and_keeps_nan():
    x, weight, addends = whole_numbers((2, 16, 14, 15), (32, 16, 3, 3), (32, 1, 1))
    x[0, 0, 5, 5] = math.nan
    program = check(lambda xp, m, x, w, c: m.max_pool2d(xp.tanh(m.conv2d(x, w) / 32) * -2 + c, 3), x, weight, addends)
    nodes = (node for node in walk(pool_early(program.graph).body) if isinstance(node, Apply))
    assert {node.output.shape[2:] for node in nodes if node.op == ops.Map("multiply")} == {(4, 4)}


@pytest.mark.parametrize(
    "step",
    [lambda y: y * math.inf, lambda y: y / 0.0, lambda y: y * 1e6, lambda y: (y * 30000) * 1e-10],
    ids=["infinity", "over zero", "infinity in float16", "zero in float16"],
)
@pytest.mark.parametrize("pool", ["max_pool2d", "avg_pool2d"])
@np.errstate(all="ignore")
def test_a_pool_stays_after_a_constant_that_makes_nan_of_some_elements(step, pool):
    def layer(module, x, weight):
        return getattr(module, pool)(step(module.conv2d(x, weight)), 3)

    x, weight = (each.numpy() for each in whole_numbers((1, 16, 11, 11), (16, 16, 3, 3)))
    expected = layer(TorchOnArrays(), x, weight)
    assert np.isnan(expected).any()
    np.testing.assert_array_equal(tw.jit(lambda x, weight: layer(nn, x, weight))(x, weight), expected)


def normalised(y):
    return y - y.max((2, 3), keepdims=True) + 20


@pytest.mark.parametrize(
    "after",
    [
        lambda xp, m, y, c: m.max_pool2d(xp.tanh(y * c), 3),
        lambda xp, m, y, c: m.max_pool2d(y + c, 3),
        lambda xp, m, y, c: m.max_pool2d(xp.tanh(normalised(y) * c), 3),
        lambda xp, m, y, c: m.max_pool2d(normalised(y) / c, 3),
        lambda xp, m, y, c: m.avg_pool2d(m.avg_pool2d(y * c, 2), 2),
        lambda xp, m, y, c: xp.mean(y / c, (2, 3)),
        lambda xp, m, y, c: (m.avg_pool2d(y * c, 2) - c) * c + 1,
    ],
    ids=["factor", "addend", "factor after a norm", "divisor after a norm", "average", "mean", "steps after"],
)
@np.errstate(all="ignore")
def test_a_pool_gives_the_same_answer_whatever_is_infinite(after):
    def layer(xp, module, x, weight, operand):
        return after(xp, module, module.conv2d(x, weight), operand)

    shapes = (2, 16, 14, 14), (16, 16, 3, 3), (16, 1, 1)
    program = tw.jit(lambda *operands: layer(tw, nn, *operands)).compile(*whole_numbers(*shapes))
    for odd in range(3):
        x, weight, operand = arguments = [each.numpy() for each in whole_numbers(*shapes)]
        operand[:] = 2
        arguments[odd].reshape(-1)[[3, 4, 5]] = math.inf, -math.inf, 0
        if odd == 2:  # For an infinite addend to meet.
            x[1, 0, 6, 6], weight[:, 0] = -math.inf, np.eye(3)
        expected = layer(np, TorchOnArrays(), x, weight, operand)
        assert np.isnan(expected).any()
        np.testing.assert_allclose(program(x, weight, operand), expected, rtol=2e-3, atol=2e-3)


def test_only_data_that_are_not_finite_take_the_time_of_a_fallback():
    x, weight = whole_numbers((1, 16, 66), (4, 16, 3))
    program = tw.jit(lambda x, w: tw.sum(nn.conv1d(x, w), 2)).compile(x, weight)
    blank = program.profile(tw.Tensor(tw.float16, x.shape), weight).time_us
    assert program.profile(x, weight).time_us == blank < program.profile(x / 0, weight).time_us


def test_a_sum_stays_after_a_cast_that_is_coarser_than_its_convolution():
    x, weight = whole_numbers((1, 16, 66), (4, 16, 3), dtype=torch.float32)
    total = tw.jit(lambda x, w: tw.sum(nn.conv1d(x, w).astype(tw.bfloat16).astype(tw.float32), 2))(x * 257, weight)
    assert torch.equal(total, F.conv1d(x * 257, weight).bfloat16().float().sum(2))


def test_a_call_rises_because_it_says_so_and_not_by_its_name():
    def layer(x, weight):
        return nn.max_pool1d(call("tanh", abs, nn.conv1d(x, weight)), 2)

    x, weight = whole_numbers((1, 16, 66), (4, 16, 3))
    assert torch.equal(tw.jit(layer)(x, weight), F.max_pool1d(F.conv1d(x.float(), weight.float()).abs(), 2).half())


def test_a_call_still_rises_when_it_is_read_from_text():
    graph = tw.jit(lambda x: tw.tanh(x)).compile(tw.Tensor(tw.float32, [8])).graph
    assert [node.rises for node in parse_text(str(graph)).body.nodes if isinstance(node, Call)] == [True]
    flipped = tw.jit(lambda x: call("flip", tw.flip, x, rises=True)).compile(tw.Tensor(tw.float32, [8])).graph
    with pytest.raises(tw.Error, match="rises, so it must be elementwise"):
        parse_text(str(flipped))
