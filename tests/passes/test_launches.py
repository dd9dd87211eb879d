"""What spares a decoding layer a launch."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import (
    checked,
    every_plan,
    instructions,
    launches,
    normal,
    reads_on_the_host,
    verified,
    whole,
    with_choices,
)
from tilefwk import nn
from tilefwk.passes import candidates


def residual(x, w):
    h = x * 0.3
    return h + (h > 0).astype(h.dtype) @ w


@pytest.mark.parametrize("dtype", [tw.float16, tw.bfloat16, tw.float32])
def test_a_residual_that_the_cube_adds_has_numpys_bits(dtype):
    x, w = normal(3, 7, 600, dtype=dtype.numpy), whole(600, 600, dtype=dtype.numpy) * dtype.numpy.type(37)
    h = x * dtype.numpy.type(0.3)
    expected = h + (np.float32(h > 0) @ np.float32(w)).astype(dtype.numpy)
    program = tw.jit(residual).compile(x, w)
    plans = candidates(program.graph, program.tiles.target).items()
    choice = next({work: name} for work, names in plans for name in names if name.endswith("added as it is stored"))
    program = checked(with_choices(program, choice))
    assert any(each.name == "store_add" for each in instructions(program))
    assert_array_equal(program(x, w), expected)


def test_a_residual_that_is_needed_again_or_is_an_operand_is_not_added_to():
    def again(x, w):
        h = x * 2
        return h + (h * h) @ w, tw.sum(h, axis=0) @ w

    def operand(x, w):
        h = x * 2
        return h + h @ w

    x, w = whole(20, 48), whole(48, 48)
    for _, program in every_plan(tw.jit(operand), x, w):
        assert_array_equal(program(x, w), 2 * x + 2 * x @ w)
    total, other = verified(tw.jit(again), x, w)(x, w)
    assert_array_equal(total, 2 * x + 4 * x * x @ w)
    assert_array_equal(other, 2 * x.sum(0) @ w)


@pytest.mark.parametrize("view", [lambda y: y.T, lambda y: y[0]], ids=["transposed", "a row"])
def test_a_product_is_not_its_own_residual(view):
    def kernel(x, w):
        y = x @ w
        return view(y) + y

    x, w = whole(300, 64), whole(64, 300)
    assert_array_equal(verified(tw.jit(kernel), x, w)(x, w), kernel(x, w))


def test_a_decoding_mlp_takes_at_most_three_launches():
    @tw.jit
    def mlp(x, y, gate, up, down):
        h = x + y
        normed = nn.rms_norm(h)
        return h + nn.swiglu(normed @ gate, normed @ up) @ down

    rows = [tw.Tensor(tw.bfloat16, [24, 4096])] * 2
    shapes = [4096, 12288], [4096, 12288], [12288, 4096]
    weights = (tw.Tensor(tw.bfloat16, shape, format=tw.TileOpFormat.NZ) for shape in shapes)
    assert len(launches(mlp.compile(*rows, *weights))) <= 3


@pytest.mark.parametrize("batch", [1, 9, "B"])
def test_writes_at_one_position_share_the_launch_of_what_makes_them(batch):
    @tw.jit
    def step(kv, gain, keys, values, at):
        keys[:, :, at] = nn.rms_norm(kv[:, :3, None], gain)
        values[:, :, at] = kv[:, 3:, None]

    size = 9 if batch == "B" else batch
    kv, gain, keys, values = normal(size, 6, 128), normal(128), normal(size, 3, 5, 128), normal(size, 3, 5, 128, seed=1)
    specs = [tw.Tensor(tw.float32, [batch, *each.shape[1:]]) for each in (kv, keys, values)]
    program = verified(step, specs[0], gain, *specs[1:], at := np.array([-2]))
    expected = keys.copy(), values.copy()
    normed = kv / np.sqrt(np.mean(kv * kv, axis=-1, keepdims=True) + 2.0**-23) * gain
    expected[0][:, :, -2], expected[1][:, :, -2] = normed[:, :3], kv[:, 3:]
    program(kv, gain, keys, values, at)
    assert_allclose((keys, values), expected, rtol=1e-5)
    assert len(launches(program)) == 1
    assert not reads_on_the_host(program)
    with pytest.raises(tw.BoundsError):
        program(kv, gain, keys, values, np.array([5]))


@pytest.mark.parametrize(("overlap", "most"), [(0, 1), (3, 4)])
def test_products_that_are_joined_and_cut_apart_again_go_straight_to_the_results(overlap, most):
    def grouped(x, w):
        y = tw.zeros([40, 32], tw.float32)
        y[:16], y[16 - overlap :] = x[:16] @ w[0], x[16 - overlap :] @ w[1]
        return y[:16], y[16 - overlap :]

    x, w, y = whole(40, 48), whole(2, 48, 32), np.zeros((40, 32), np.float32)
    y[:16], y[16 - overlap :] = x[:16] @ w[0], x[16 - overlap :] @ w[1]
    program = verified(tw.jit(grouped), x, w)
    for ours, expected in zip(program(x, w), (y[:16], y[16 - overlap :]), strict=True):
        assert_array_equal(ours, expected)
    assert len(launches(program)) <= most


def test_few_float32_rows_meet_a_bfloat16_weight_as_it_is_and_lose_nothing():
    x, w = normal(5, 1024) * 1e10, normal(1024, 2048, dtype=tw.bfloat16.numpy)
    x[1], x[2, 0], x[3, 0], x[4] = 1, -np.inf, np.nan, np.eye(1024)[1] * np.float32(np.pi)
    w[0, 0], w[0, 1], w[:, 2] = np.inf, 0, 1
    program = verified(tw.jit(lambda x, w: x @ w.astype(tw.float32)), x, w)
    assert {each.operands[1].dtype for each in instructions(program) if each.name == "matmul"} == {tw.bfloat16}
    with np.errstate(invalid="ignore"):
        expected = np.einsum("mk,kn->mn", x.astype(np.float64), w.astype(np.float64))
    ours = program(x, w)
    assert_allclose(ours[0], expected[0], atol=3e-6 * 1e10 * 32)
    assert_allclose(ours[1:4], expected[1:4], atol=1e-4)
    assert_allclose(ours[4], expected[4], rtol=2**-23)


@pytest.mark.parametrize(("dtype", "value"), [(np.int16, 257), (np.float16, 257), (np.uint8, 255), (np.int8, -127)])
def test_few_float32_rows_meet_every_bit_of_a_widened_weight(dtype, value):
    x, w = whole(2, 1024), np.full((1024, 2048), value, dtype)
    assert_array_equal(tw.jit(lambda x, w: x @ w.astype(tw.float32))(x, w), x @ np.float32(w))


def test_long_reductions_of_different_tensors_share_their_launches():
    x, y = whole(300_001), whole(3, 70_000)
    program = verified(tw.jit(lambda x, y: (tw.sum(x), tw.max(y, axis=1))), x, y)
    assert len(launches(program)) <= 2
    total, greatest = program(x, y)
    assert_array_equal(total, x.sum())
    assert_array_equal(greatest, y.max(axis=1))
