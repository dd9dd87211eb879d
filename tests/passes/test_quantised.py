"""What the cube does on a product's way out, and weights that are widened on their way in. NumPy is the reference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import checked, every_plan, instructions, verified, whole, with_choices
from tests.vendor.support import needs_toolchain
from tilefwk import nn
from tilefwk.passes import candidates
from tilefwk.target import Core, get_target


def integers(*shape, high=128, dtype=np.int8):
    return np.random.default_rng(shape).integers(-high, high, shape).astype(dtype)


def rounded(xp, x, dtype="int8"):
    limits = np.iinfo(dtype)
    return xp.astype(xp.clip(xp.round(x), int(limits.min), int(limits.max)), getattr(xp, dtype))


def single(xp, x):
    return xp.astype(x, xp.float32)


# What is done to the sums, and whether the cube can do all of it.
FINISHES = {
    "relu": (lambda xp, t, bias: xp.maximum(t, 0), True),
    "bias and relu": (lambda xp, t, bias: xp.maximum(0, (t + bias).reshape(-1)), True),
    "ties": (lambda xp, t, bias: rounded(xp, single(xp, t + bias) / 4), True),
    "eleven bits": (lambda xp, t, bias: rounded(xp, single(xp, t) * (2047 / 4096), "uint8"), True),
    "relu first": (lambda xp, t, bias: rounded(xp, single(xp, xp.maximum(t, 0)) * 0.375), True),
    "relu last": (lambda xp, t, bias: xp.maximum(rounded(xp, single(xp, t) * 0.375), 0), True),
    "float16": (lambda xp, t, bias: xp.astype(single(xp, t) * 2.0**-10, xp.float16), True),
    "relu before the bias": (lambda xp, t, bias: xp.maximum(t, 0) + bias, False),
    "twelve bits": (lambda xp, t, bias: rounded(xp, single(xp, t) * (4095 / 8192)), False),
    "negative": (lambda xp, t, bias: rounded(xp, single(xp, xp.maximum(t, 0)) * -0.5), False),
    "truncated": (lambda xp, t, bias: xp.astype(xp.clip(single(xp, t) * 0.5, -128, 127), xp.int8), False),
    "wrapped": (lambda xp, t, bias: xp.astype(xp.maximum(t, 0), xp.int8), False),
    "overflowing": (lambda xp, t, bias: xp.astype(single(xp, t) * 512.0, xp.float16), False),
}


def has_vector_work(program):
    return any(Core.VECTOR in kernel.parts for kernel in program.tiles.kernels)


@pytest.mark.parametrize("name", FINISHES)
@np.errstate(over="ignore")
def test_the_cube_finishes_a_product_where_that_changes_no_bit(name):
    (finish, by_the_cube), bias = FINISHES[name], integers(70, dtype=np.int32)
    a, b = integers(37, 45, high=8), integers(45, 70, high=8)
    program = verified(tw.jit(lambda a, b, bias: finish(tw, a @ b, bias)), a, b, bias)
    assert has_vector_work(program) != by_the_cube
    for run in program, tw.parse(str(program.graph), "eager"):
        assert_array_equal(run(a, b, bias), finish(np, a.astype(np.int32) @ b, bias), strict=True)


@needs_toolchain
def test_finishes_through_the_device_headers():
    finishes = [finish for finish, by_the_cube in FINISHES.values() if by_the_cube]
    lefts, b, bias = integers(len(finishes), 37, 45, high=8), integers(45, 70, high=8), integers(70, dtype=np.int32)

    @tw.jit(backend="pto-cpu")
    def kernel(lefts, b, bias):
        return [finish(tw, lefts[at] @ b, bias) for at, finish in enumerate(finishes)]

    for found, finish, a in zip(kernel(lefts, b, bias), finishes, lefts, strict=True):
        assert_array_equal(found, finish(np, a.astype(np.int32) @ b, bias), strict=True)


def test_a_split_of_k_finishes_the_whole_sum():
    a, b, bias = integers(20, 3000, high=3), integers(3000, 40, high=3), integers(40, dtype=np.int32)

    def finish(xp, t):
        return rounded(xp, single(xp, xp.maximum(t, 0)) / 8)

    plans = dict(every_plan(tw.jit(lambda a, b, bias: finish(tw, a @ b + bias)), a, b, bias))
    assert any("K split" in name for name in plans)
    for program in plans.values():
        assert_array_equal(program(a, b, bias), finish(np, a.astype(np.int32) @ b + bias), strict=True)


def test_a_loop_does_not_add_up_in_l0c_what_has_been_rectified():
    def kernel(a, b):
        total = tw.zeros((20, 40), tw.int32)
        for k in tw.loop(0, 96, 32):
            total = total + tw.maximum(a[:, k : k + 32] @ b[k : k + 32], 0)
        return total

    a, b = integers(20, 96), integers(96, 40)
    expected = sum(np.maximum(a[:, k : k + 32].astype(np.int32) @ b[k : k + 32], 0) for k in (0, 32, 64))
    assert_array_equal(tw.jit(kernel)(a, b), expected, strict=True)


def test_nan_survives_relu_and_becomes_0_in_an_integer():
    a, b = whole(20, 33, dtype=np.float16), whole(33, 40, dtype=np.float16)
    a[3, 4] = np.nan
    assert_array_equal(tw.jit(lambda a, b: tw.maximum(a @ b, 0))(a, b), np.maximum(a @ b, 0), strict=True)
    program = tw.jit(lambda a, b: rounded(tw, tw.maximum(tw.matmul(a, b, out_dtype=tw.float32), 0) * 4.5)).compile(a, b)
    assert not has_vector_work(program)
    assert_array_equal(program(a, b), rounded(np, np.nan_to_num(np.maximum(single(np, a @ b), 0)) * 4.5), strict=True)


@pytest.mark.parametrize("backend", ["sim", pytest.param("pto-cpu", marks=needs_toolchain)])
def test_an_author_who_has_no_nan_gets_layers_with_no_vector_work(backend):
    def layers(xp, x, w1, bias, w2):
        return xp.maximum(xp.maximum(x @ w1 + bias, 0) @ w2, 0)

    arrays = [np.sign(whole(*shape, dtype=np.float16)) for shape in ((2, 150, 33), (33, 48), (48,), (48, 21))]
    strict = tw.jit(lambda *args: layers(tw, *args), backend=backend).compile(*arrays)
    program = checked(strict.with_options(propagate_nan=False))
    assert has_vector_work(strict)
    assert not has_vector_work(program)
    assert {"drain_relu", "store_relu"} <= {each.name for each in instructions(program)}
    assert not tw.parse(str(program.graph)).options.propagate_nan
    assert_array_equal(program(*arrays), layers(np, *arrays), strict=True)


def test_widened_weights_are_not_transposed_on_the_vector_unit():
    x, w = whole(5, 200, dtype=np.float16), integers(70, 200, high=4)
    for kernel in (lambda x, w: x @ w.astype(tw.float16).T), (lambda x, w: x @ w.T):
        program = verified(tw.jit(kernel), x, w)
        assert "transpose" not in {each.name for each in instructions(program)}
        assert_array_equal(program(x, w), x @ w.T, strict=True)


@pytest.mark.parametrize("backend", ["sim", pytest.param("pto-cpu", marks=needs_toolchain)])
def test_weights_made_in_pieces(backend):
    def kernel(xp, x, w, scale, bias):
        weights = (xp.astype(w.reshape(-1, 64, 300), xp.float32) * scale[:, None]).reshape(-1, 300)
        return xp.abs(x @ weights + bias)

    others = integers(1088, 300, high=8, dtype=tw.int4.numpy), whole(17, 300), whole(300)
    program = tw.jit(lambda *args: kernel(tw, *args), backend="eager").compile(
        tw.Tensor(tw.float32, ["M", 1088]), *others
    )
    found = candidates(program.graph, get_target(program.options.target))
    work = [work for work, names in found.items() if "B made in pieces" in names][-1]
    program = checked(with_choices(program, {work: "B made in pieces"})).with_options(backend=backend)
    assert any(each.name.startswith("partial") for each in program.tiles.temporaries)
    for x in whole(0, 1088), whole(5, 1088), whole(64, 1088), whole(65, 1088):
        assert_array_equal(program(x, *others), kernel(np, x, *others), strict=True)


@pytest.mark.parametrize("dtype", [tw.int8, tw.int4])
def test_a_quantised_layer_may_have_symbolic_inputs_and_groups(dtype):
    specs = tw.Tensor(tw.float32, ["M", "K"]), tw.Tensor(dtype, [5, "K"]), tw.Tensor(tw.float32, [5, "G"])
    program = tw.jit(nn.quantized_linear).compile(*specs)
    for rows, inputs, groups in ((1, 512, 2), (50, 96, 3)):  # By digits, and by widened weights.
        x, weight, scale = whole(rows, inputs), whole(5, inputs), whole(5, groups) / 8
        expected = x @ (weight * scale.repeat(inputs // groups, 1)).T
        np.testing.assert_allclose(program(x, weight.astype(np.int8).astype(dtype.numpy), scale), expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [tw.int8, tw.int4])
def test_each_part_widens_its_own_few_columns(dtype):
    def kernel(xp, x, w, scale):
        return x @ (single(xp, w.reshape(900, 2, 64)) * scale[..., None]).reshape(900, 128).T

    arrays = whole(3, 128), integers(900, 128, high=8, dtype=dtype.numpy), whole(900, 2)
    program = tw.jit(lambda *args: kernel(tw, *args)).compile(*arrays)
    found, name = candidates(program.graph, get_target(program.options.target)), "one launch, in parts of 32"
    program = checked(with_choices(program, {work: name for work, names in found.items() if name in names}))
    assert program.profile(*arrays).launches == 1
    assert_array_equal(program(*arrays), kernel(np, *arrays), strict=True)
