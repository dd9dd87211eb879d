"""Convolution, pooling and resizing against PyTorch. The fuzzer has many more convolutions."""

import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilefwk as tw
from tests.passes.support import instruction_names, launches, with_choices
from tilefwk import nn
from tilefwk.ir.schedule import VectorStage
from tilefwk.passes import candidates, run_passes, text_after

INDICES, CEIL = {"return_indices": True}, {"ceil_mode": True}

# The function, the sizes of an image, and its other arguments.
CASES = [
    ("max_pool1d", (300,), (8, 1, 4, 3), {}),
    ("max_pool1d", (200,), (43, 3, 20), CEIL),
    ("max_pool2d", (21, 140), (2,), {}),
    ("max_pool2d", (21, 30), (3, 2, 1), CEIL | INDICES),
    ("max_pool2d", (9, 9), (9, 9, 1), {}),
    ("max_pool3d", (9, 10, 23), (3, 2, 1, 2), {}),
    ("avg_pool1d", (150,), (40,), {}),
    ("avg_pool2d", (20, 37), (3, 2, 1, True, False), {}),
    ("avg_pool2d", (25, 40), ((7, 6), (3, 1), (3, 2), True), {}),
    ("avg_pool3d", (5, 6, 17), (2,), {"divisor_override": 3}),
    ("adaptive_avg_pool1d", (37,), (5,), {}),
    ("adaptive_avg_pool2d", (12, 20), ((None, 4),), {}),
    ("adaptive_avg_pool3d", (5, 3, 9), ((2, 4, 1),), {}),
    ("adaptive_max_pool2d", (11, 13), ((4, 3),), INDICES),
    ("adaptive_max_pool2d", (12, 20), (4,), INDICES),
    ("interpolate", (9, 70), (None, 2), {}),
    ("interpolate", (9, 20), ((13, 7),), {"mode": "nearest-exact"}),
    ("interpolate", (60,), (None, 1.5, "linear"), {}),
    ("interpolate", (19, 33), (None, 2, "bilinear"), {}),
    ("interpolate", (20, 33), (None, (0.5, 1.3), "bilinear"), {}),
    ("interpolate", (9, 12), ((14, 30), None, "bilinear", True), {}),
    ("interpolate", (7, 18), (None, (2, 3), "bicubic"), {}),
    ("interpolate", (7, 18), ((5, 25), None, "bicubic"), {}),
    ("interpolate", (2, 3, 5), (None, 3, "trilinear"), {}),
    ("interpolate", (12, 9), ((4, 2), None, "area"), {}),
    ("adaptive_max_pool1d", (37,), (5,), {}),
    ("adaptive_max_pool3d", (5, 4, 9), ((2, 2, 3),), {}),
]


def call(module, name, arguments, options):
    def function(x):
        results = getattr(module, name)(x, *arguments, **options)
        return results if isinstance(results, tuple) else (results,)

    return function


def image(name, sizes, dtype):
    """A maximum also meets ties, NaN and windows of -inf."""
    x = torch.randn(2, 3, *sizes, generator=torch.Generator().manual_seed(len(sizes)))
    if "max" in name:
        x = torch.where(x > 2.5, math.nan, torch.where(x < 0, -math.inf, x.round()))
    return x.to(dtype)


def assert_as_in_torch(results, function, x):
    tolerance = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[x.dtype]
    for got, expected in zip(results, function(x.float()), strict=True):
        expected = expected.to(x.dtype if expected.is_floating_point() else torch.int32)
        loose = tolerance * expected.is_floating_point()
        torch.testing.assert_close(torch.from_dlpack(got), expected, rtol=loose, atol=loose, equal_nan=True)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[f"{case[0]}-{n}" for n, case in enumerate(CASES)])
def test_with_constant_or_symbolic_sizes(number):
    name, sizes, *settings = CASES[number]
    ours, theirs, dtype = (
        call(nn, name, *settings),
        call(F, name, *settings),
        (torch.float32, torch.float16, torch.bfloat16)[number % 3],
    )
    x, kernel = image(name, sizes, dtype), tw.jit(ours)
    assert_as_in_torch(ours(x), theirs, x)
    if number % 4:
        assert_as_in_torch(kernel(x), theirs, x)
        return
    program = kernel.compile(tw.Tensor(getattr(tw, str(dtype).removeprefix("torch.")), ["N", 3, *"DHW"[: len(sizes)]]))
    for x in (image(name, [size + 2 for size in sizes], dtype), image(name, sizes, dtype)[:0]):
        assert_as_in_torch(program(x), theirs, x)


@pytest.mark.parametrize(
    ("shape", "filters", "settings"),
    [
        ((2, 3, 50, 131), (3, 1, 5, 5), (1, 2, 1)),
        ((2, 40, 7, 9), (80, 1, 3, 3), (2, 1, 1)),
        ((1, 5, 300), (5, 1, 4), (1, 3, 2)),
        ((1, 2, 4, 5, 20), (2, 1, 2, 3, 2), ((1, 2, 1), (0, 1, 1), 1)),
    ],
)
def test_a_depthwise_convolution_is_one_launch_with_no_workspace(shape, filters, settings):
    x, weight, bias = (torch.randint(-3, 4, each).half() for each in (shape, filters, filters[:1]))
    x.view(-1)[77] = math.inf  # It must reach only the windows that hold it.
    weight = torch.where(weight == 0, 1, weight)
    name = f"conv{len(shape) - 2}d"
    program = tw.jit(lambda *operands: getattr(nn, name)(*operands, *settings, shape[1])).compile(x, weight, bias)
    expected = getattr(F, name)(x.double(), weight.double(), bias.double(), *settings, shape[1])
    torch.testing.assert_close(program(x, weight, bias), expected.half(), rtol=0, atol=0, equal_nan=True)
    assert (len(launches(program)), program.tiles.workspace_size) == (1, 0)


@pytest.mark.parametrize(
    ("shape", "filters", "settings"),
    [
        ((2, 5, 14, 40), (5, 1, 3, 3), (2, 1, 1, 5)),
        ((1, 3, 70), (3, 2, 2), (3, 2, 1, 3, 3)),
        ((1, 2, 3, 4, 9), (2, 1, 2, 3, 4), ((1, 2, 2), (0, 0, 3), 0, 2)),
    ],
)
def test_a_depthwise_transpose_leaves_the_cube_alone(shape, filters, settings):
    x, weight, bias = (torch.randint(1, 4, each).half() for each in (shape, filters, [math.prod(filters[:2])]))
    x.view(-1)[77] = math.inf
    name = f"conv_transpose{len(shape) - 2}d"
    program = tw.jit(lambda *operands: getattr(nn, name)(*operands, *settings)).compile(x, weight, bias)
    expected = getattr(F, name)(x.double(), weight.double(), bias.double(), *settings)
    torch.testing.assert_close(program(x, weight, bias), expected.half(), rtol=0, atol=0)
    assert not any(kernel.cube for kernel in program.tiles.kernels)


@pytest.mark.parametrize(
    ("name", "stride", "groups"), [("conv2d", 2, 2), ("conv_transpose2d", 1, 1), ("conv_transpose2d", 2, 2)]
)
def test_filters_with_their_outputs_last_are_read_in_place(name, stride, groups):
    x, stored = (torch.randint(-2, 3, each).half() for each in ((2, 32 * groups, 7, 9), (32, 3, 2, 32)))
    stored, axis = (stored.repeat(1, 1, 1, groups), 0) if name == "conv2d" else (stored.repeat(groups, 1, 1, 1), 1)

    def layer(x, stored, xp=tw, module=nn):
        return getattr(module, name)(x, xp.moveaxis(stored, -1, axis), None, stride, groups=groups)

    program = tw.jit(lambda x, stored: layer(x, stored)).compile(x, stored)
    assert torch.equal(program(x, stored), layer(x.double(), stored.double(), torch, F).half())
    assert "* stored[" in text_after(program.graph, program.tiles.target, "fuse")


def test_relu_leaves_the_cube_with_a_convolution_if_nan_may_become_zero():
    x, weight = (torch.randint(-2, 3, each).half() for each in ((2, 16, 9, 11), (16, 16, 3, 3)))

    def twice(x, weight, relu=lambda y: tw.maximum(y, 0), module=nn):
        return relu(module.conv_transpose2d(relu(module.conv2d(x, weight)), weight, weight[:, 0, 0, 0], 4))

    for propagate_nan in (True, False):
        program = tw.jit(lambda x, weight: twice(x, weight), propagate_nan=propagate_nan).compile(x, weight)
        assert torch.equal(program(x, weight), twice(x.double(), weight.double(), F.relu, F).half())
        assert ("store_part" in instruction_names(program)) == propagate_nan


@pytest.mark.parametrize("rows", [12, 13], ids=["pooled whole", "a prime that the pool drops"])
def test_a_convolution_shares_a_launch_with_its_neighbours_for_any_batch(rows):
    def layer(x, weight, module=nn):
        return module.max_pool2d(abs(module.conv2d(x, weight, None, 1, 1)), 2)

    weight = torch.randint(-2, 3, (32, 16, 3, 3)).half()
    program = tw.jit(lambda x, weight: layer(x, weight)).compile(tw.Tensor(tw.float16, ["N", 16, rows, 22]), weight)
    work, names = max(candidates(program.graph, program.tiles.target).items(), key=lambda pair: len(pair[0]))
    assert "bands" in names[-1]
    for batch in (0, 1, 6):
        x = torch.randint(-2, 3, (batch, 16, rows, 22)).half()
        expected = layer(x.double(), weight.double(), F).half()
        assert torch.equal(with_choices(program, {work: names[-1]})(x, weight), expected)


@pytest.mark.parametrize("batch", [9, "N"])
def test_bands_take_in_both_copies_of_a_thin_image_and_a_reduction_over_its_pixels(batch):
    def layer(x, weight, xp=tw, module=nn):
        return xp.mean(abs(module.conv2d(x, weight)), (2, 3))

    x, weight = (torch.randint(1, 3, each).half() for each in ((9, 3, 13, 20), (16, 3, 3, 3)))
    x[4, 2, 12, 5] = math.inf  # In the last lane that is used, which the idle ones must not repeat.
    program = tw.jit(lambda x, w: layer(x, w)).compile(tw.Tensor(tw.float16, [batch, *x.shape[1:]]), weight)
    found = candidates(program.graph, program.tiles.target)
    work = next(each for each in found if re.fullmatch("map.*, map.*, convolution.*, reduce.*", each))
    for name in found[work][1:]:
        expected = layer(x.double(), weight.double(), torch, F).half()
        torch.testing.assert_close(with_choices(program, {work: name})(x, weight), expected)


@pytest.mark.parametrize(("batch", "shape"), [(101, (101, 16, 7, 7)), ("N", (9, 16, 29, 8))])
def test_bands_take_the_moments_of_a_result_that_is_stored_for_the_rest_of_a_norm(batch, shape):
    """The first has more bands than blocks, so they are pipelined. Those of the second are of uneven sizes."""

    def layer(x, weight):
        y = nn.conv2d(x, weight)
        wide = y.reshape(y.shape[0], 64, -1).astype(tw.float32)
        centred = wide - (mean := tw.mean(wide, 2, keepdims=True))
        return nn.max_pool2d(y, 2), mean[..., 0], tw.mean(centred * centred, 2)

    x, weight = (torch.randint(0, 3, each).half() for each in (shape, (64, 16, 3, 3)))
    y = F.conv2d(x.double(), weight.double())
    expected = F.max_pool2d(y, 2).half(), y.mean((2, 3)).float(), y.var((2, 3), correction=0).float()
    program = tw.jit(layer).compile(tw.Tensor(tw.float16, [batch, *x.shape[1:]]), weight)
    found = candidates(program.graph, program.tiles.target)
    work = next(each for each in found if re.fullmatch(r"map [^]]*], convolution [^]]*], reduce [^]]*]", each))
    for name in found[work][1:]:
        torch.testing.assert_close(tuple(with_choices(program, {work: name})(x, weight)), expected)


@pytest.mark.parametrize(("name", "filters"), [("conv2d", (24, 5, 3, 3)), ("conv_transpose2d", (5, 24, 3, 3))])
def test_a_ragged_count_of_channels_is_not_transposed_before_a_reduction_over_pixels(name, filters):
    x, weight, bias = (torch.randint(-2, 3, each).half() for each in ((3, 5, 14, 11), filters, (24,)))
    x[1, 2, 3, 4] = math.inf  # The idle channels make NaN of it.
    weight[weight == 0] = 1
    program = tw.jit(lambda *args: tw.min(getattr(nn, name)(*args) * 2, 2)).compile(x, weight, bias)
    expected = (getattr(F, name)(x.double(), weight.double(), bias.double()) * 2).amin(2).half()
    torch.testing.assert_close(program(x, weight, bias), expected)
    schedule = dict(run_passes(program.graph, program.tiles.target))["fuse"]
    stages = (each for each in schedule.steps if isinstance(each, VectorStage) and not each.inner)
    assert max(math.prod(each.extents) for each in stages) < expected.numel() * 12


def test_channels_stay_last_through_a_norm_and_a_pool():
    def layer(x, weight, module=nn):
        y = module.conv2d(x, weight)
        return module.avg_pool2d(nn.layer_norm(y) if module is nn else F.layer_norm(y, y.shape[-1:]), 2)

    x, weight = (torch.randint(-2, 3, each).half() for each in ((2, 16, 10, 22), (64, 16, 3, 3)))
    program = tw.jit(lambda x, weight: layer(x, weight)).compile(x, weight)
    torch.testing.assert_close(program(x, weight), layer(x.double(), weight.double(), F).half(), rtol=2e-3, atol=2e-3)
    schedule = dict(run_passes(program.graph, program.tiles.target))["fuse"]
    transposing = (each for each in schedule.steps if isinstance(each, VectorStage) and not each.contiguous_axes)
    assert max(math.prod(each.extents) for each in transposing) < 2 * 64 * 8 * 20


@pytest.mark.parametrize(
    ("name", "shape", "filters", "settings"),
    [
        ("conv2d", (2, 32, 20, 21), (64, 32, 5, 5), (1, 2)),
        ("conv2d", (2, 3, 41, 45), (64, 3, 7, 7), (2, 3)),
        ("conv3d", (3, 3, 6, 9, 11), (24, 3, 3, 3, 3), ()),
        ("conv_transpose2d", (2, 64, 9, 10), (64, 16, 4, 4), (4, 1)),
    ],
)
def test_a_convolution_has_no_patches_or_inserted_zeros_in_gm(name, shape, filters, settings):
    x, weight = (torch.randint(1, 3, each).half() for each in (shape, filters))
    x.view(-1)[77] = math.inf  # A product with a zero that is not the author's would make it NaN.
    program = tw.jit(lambda x, weight: getattr(nn, name)(x, weight, None, *settings)).compile(x, weight)
    expected = getattr(F, name)(x.double(), weight.double(), None, *settings).half()
    torch.testing.assert_close(program(x, weight), expected, rtol=0, atol=0)
    in_whole_fractals = x.nbytes * max(1, 16 / shape[1])
    assert program.tiles.workspace_size <= 2 * (in_whole_fractals + weight.nbytes + expected.nbytes)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: nn.conv2d(x, tw.ones((4, 3, 1, 1))), tw.ShapeError, "the weight is for 3 channels"),
        (lambda x: nn.conv2d(x, tw.ones((4, 2, 7, 1))), tw.ShapeError, "change the padding"),
        (lambda x: nn.conv2d(x, tw.ones((3, 1, 1, 1)), groups=2), tw.ShapeError, "the groups must divide"),
        (lambda x: nn.conv2d(x, tw.ones((4, 2, 3, 3), tw.float16)), tw.DTypeError, "convert one with astype"),
        (lambda x: nn.conv2d(x, tw.ones((4, 2, 3, 3)), None, 2, "same"), tw.ShapeError, "with a stride of 1"),
        (lambda x: nn.conv_transpose2d(x, tw.ones((2, 2, 3, 3)), None, 2, 0, 2), tw.ShapeError, "below the stride"),
        (lambda x: tw.pad(x[..., :0], 1, mode="edge"), tw.ShapeError, "no edge to pad with"),
        (lambda x: tw.pad(x, 1, mode="wrap"), tw.UnsupportedError, "not 'wrap'"),
        (lambda x: nn.max_pool2d(x, 9), tw.ShapeError, "spans 9 does not fit in an axis of 5"),
        (lambda x: nn.max_pool2d(x, 2, padding=2), tw.ShapeError, "at most half of kernel_size"),
        (lambda x: nn.avg_pool2d(x, (2, 2, 2)), tw.ShapeError, "one for each of the 2 axes"),
        (lambda x: nn.avg_pool2d(x, 2, 0), tw.ShapeError, "stride must be at least 1"),
        (lambda x: nn.avg_pool1d(x, 2), tw.ShapeError, "an image has channels"),
        (lambda x: nn.adaptive_avg_pool2d(x[..., :0], 2), tw.ShapeError, "axis -1 has none"),
        (lambda x: nn.interpolate(x, 4, 2), tw.ShapeError, "either size or scale_factor"),
        (lambda x: nn.interpolate(x, 4, mode="linear"), tw.ShapeError, "linear takes a batch, channels and 1 more"),
        (lambda x: nn.interpolate(x, 4, mode="bicubic", antialias=True), tw.UnsupportedError, "no antialias"),
        (lambda x: nn.interpolate(x, scale_factor=0.1), tw.ShapeError, "cannot resize an axis of 5 to 0"),
    ],
)
def test_mistakes(function, error, message):
    with pytest.raises(error, match=message):
        tw.jit(function)(torch.ones(1, 2, 5, 6))


@pytest.mark.parametrize(("convolve", "weight"), [(nn.conv2d, (3, 0, 3, 3)), (nn.conv_transpose2d, (0, 3, 3, 3))])
def test_a_convolution_of_no_channels_is_its_bias(convolve, weight):
    bias = np.float32([1, 2, 3])
    result = tw.jit(lambda *given: convolve(*given, padding=1))(tw.zeros((2, 0, 5, 5)), tw.zeros(weight), bias)
    np.testing.assert_array_equal(result, np.broadcast_to(bias[:, None, None], (2, 3, 5, 5)))
