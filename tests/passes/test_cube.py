from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instructions, launches, launches_run, verified, whole, with_plan
from tests.vendor.support import sim_and_emulator
from tilefwk import nn
from tilefwk.target.chips import TARGETS

F16, F32 = tw.float16, tw.float32
RAGGED = [(1, 1, 1), (64, 128, 200), (37, 301, 777), (128, 128, 0), (0, 5, 3), (16, 300, 64), (300, 17, 33)]


@pytest.mark.parametrize("dtype", [F16, tw.bfloat16, F32, tw.int8])
@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, False), (True, False), (False, True), (True, True)])
def test_one_matmul_serves_every_size(dtype, flip_a, flip_b):
    kernel = tw.jit(lambda a, b: tw.matmul(a.T if flip_a else a, b.T if flip_b else b, out_dtype=wide))
    wide = F32 if dtype.is_float else tw.int32
    program = verified(
        kernel, tw.Tensor(dtype, list("KM" if flip_a else "MK")), tw.Tensor(dtype, list("NK" if flip_b else "KN"))
    )
    for m, n, k in RAGGED:
        a, b = whole(m, k), whole(k, n, seed=1)
        given = [(x.T if flip else x).astype(dtype.numpy, order="C") for x, flip in ((a, flip_a), (b, flip_b))]
        assert_array_equal(program(*given), a @ b)
        assert k > 200 or launches_run(program, *given) <= 1  # Only a split of K adds one.


def test_rows_further_apart_than_one_transfer_can_step():
    a, b = whole(3, 70_001, dtype=np.float16), whole(5, 70_001, dtype=np.float16)
    result = tw.jit(lambda a, b: tw.matmul(a, b.T, out_dtype=F32))(a, b)
    assert_array_equal(result, a.astype(np.float32) @ b.T.astype(np.float32))


@pytest.mark.parametrize(("dtype", "k"), [(F16, 1542), (tw.int8, 3100), (F32, 530)], ids=str)
def test_strips_of_a_weight_drain_in_turn(monkeypatch, dtype, k):
    """K ends inside a fractal. Each core takes several tiles, or one that has no second strip."""
    monkeypatch.setitem(TARGETS, "910B2", replace(TARGETS["910B2"], cube_cores=2))
    kernel = tw.jit(lambda a, w: tw.matmul(a, w.T, out_dtype=F32 if dtype.is_float else tw.int32))
    program = with_plan(kernel.compile(tw.Tensor(dtype, ["M", k]), tw.Tensor(dtype, ["N", k])), "tiles of 128 x 256")
    assert len({each.operands[1].slot for each in instructions(program) if each.name == "store"}) == 2
    for m, n in ((250, 700), (3, 5)):
        a, w = whole(m, k), whole(n, k, seed=1)
        assert_array_equal(program(a.astype(dtype.numpy), w.astype(dtype.numpy)), a @ w.T)


@sim_and_emulator
def test_each_strip_takes_its_part_of_a_bias(monkeypatch, backend):
    monkeypatch.setitem(TARGETS, "950PR", replace(TARGETS["950PR"], cube_cores=2))
    x, w, bias = (whole(*shape, dtype=np.float16) for shape in ((250, 1000), (700, 1000), (700,)))
    program = with_plan(tw.jit(nn.linear, target="950PR", backend=backend).compile(x, w, bias), "tiles of 256 x 256")
    assert len({each.operands[1].slot for each in instructions(program) if each.name == "store"}) == 2
    assert_array_equal(program(x, w, bias), np.float16(np.float32(x) @ np.float32(w).T + bias))


def test_ragged_groups_of_any_height_take_a_bias():
    @tw.jit
    def by_group(y, x, w, bias, edges):
        for group in tw.loop(8, parallel=True):
            start, end = (tw.get_tensor_data(edges, [group + side]) for side in (0, 1))
            y[start:end] = nn.linear(x[start:end], w[group % 2], bias)

    edges = np.cumsum([0, 130, 0, 1, 200, 273, 400, 129, 0], dtype=np.int32)
    x, w, bias = (whole(*shape, dtype=np.float16) for shape in ((edges[-1], 1024), (2, 2048, 1024), (2048,)))
    program = verified(by_group, y := np.zeros((edges[-1], 2048), np.float16), x, w, bias, edges)
    program(y, x, w, bias, edges)
    for group, (start, end) in enumerate(pairwise(edges)):
        assert_array_equal(y[start:end], np.float16(np.float32(x[start:end]) @ np.float32(w[group % 2]).T + bias))


def test_many_rows_of_tiles():
    a, b = whole(2300, 16), whole(16, 530)
    assert_array_equal(tw.jit(tw.matmul)(a, b), a @ b)


@pytest.mark.parametrize("k", [0, 70])
def test_a_bias_and_a_cast_are_done_by_the_cube(k):
    @tw.jit
    def linear(x: tw.Tensor[F16, "B", "S", "K"], w: tw.Tensor[F16, "K", 300], bias: tw.Tensor[F16, 300]):
        return (tw.matmul(x, w, out_dtype=F32) + bias.astype(F32)).astype(F16)

    x, w, bias = (whole(*shape, dtype=np.float16) for shape in ((3, 37, k), (k, 300), (300,)))
    assert_array_equal(linear(x, w, bias), x @ w + bias)
    assert launches_run(verified(linear), x, w, bias) == 1


def test_heads_are_split_and_joined_with_no_copy():
    @tw.jit
    def per_head(x: tw.Tensor[F32, "S", 4, 24], w: tw.Tensor[F32, 4, 24, 40]):
        return tw.permute_dims(tw.matmul(tw.permute_dims(x, (1, 0, 2)), w), (1, 0, 2))

    x, w = whole(37, 4, 24), whole(4, 24, 40)
    assert_array_equal(per_head(x, w), np.einsum("shk,hkn->shn", x, w))
    assert launches_run(verified(per_head), x, w) == 1


@pytest.mark.parametrize("start", [tw.empty, tw.ones])
@pytest.mark.parametrize("rows", [1, 37])
def test_a_tensor_that_loops_fill_lies_as_its_reader_wants(rows, start):
    def per_head(x: tw.Tensor[F32, 2, 4, "S", 24], w: tw.Tensor[F32, 24, 40]):
        out = start((2, 4, x.shape[2], 40))
        if x.shape[2] > 1:
            for b in tw.loop(2):
                for head in tw.loop(4):
                    out[b, head] = tw.abs(x[b, head] @ w)
        else:
            out[...] = 3
        return out

    @tw.jit
    def joined(x: tw.Tensor[F32, 2, 4, "S", 24], w: tw.Tensor[F32, 24, 40]):
        return tw.permute_dims(per_head(x, w), (2, 0, 1, 3)).reshape(-1, 320)

    x, w = whole(2, 4, rows, 24), whole(24, 40)
    expected = np.abs(x @ w).transpose(2, 0, 1, 3).reshape(-1, 320)
    assert_array_equal(joined(x, w), expected if rows > 1 else np.full_like(expected, 3))
    assert launches_run(verified(joined), x, w) <= launches_run(tw.jit(per_head).compile(), x, w)


@pytest.mark.parametrize("dtype", [F16, F32, tw.int8])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_nz_weight_is_loaded_as_it_lies(dtype, transposed):
    kernel = tw.jit(lambda x, w: tw.matmul(x, w.T if transposed else w, out_dtype=F32 if dtype.is_float else tw.int32))
    x, w = whole(20, 333), whole(333, 300)
    given = x.astype(dtype.numpy), tw.to_nz((w.T if transposed else w).astype(dtype.numpy, order="C"))
    assert_array_equal(np.asarray(kernel(*given)), x @ w)
    loads = [step for step in instructions(verified(kernel, *given)) if step.name == "load"]
    assert any(load.operands[0].layout is load.operands[1].layout for load in loads)


@pytest.mark.parametrize("transposed", [False, True])
def test_an_nz_weight_whose_strips_are_too_far_apart_for_one_load(transposed):
    def product(x, w):
        return tw.matmul(x, w[-80:].T if transposed else w[-80:], out_dtype=F32)

    x, w = whole(5, 40 if transposed else 80, dtype=np.float16), whole(66_000, 40, dtype=np.float16)
    assert_array_equal(tw.jit(product)(x, tw.to_nz(w)), x @ (w[-80:].T if transposed else w[-80:]))


def test_a_cube_tile_that_cannot_fit():
    @tw.jit
    def product(a):
        with tw.tiling(cube=(256, 256, 64)):
            return a @ a

    with pytest.raises(tw.CapacityError, match=r"262144 bytes of L0C, which has 131072; cube=\(128, 256, 64\) fits"):
        product(whole(512, 512, dtype=np.float16))


def test_identical_layers_share_kernels_and_workspace():
    def separate(x, a, b, c, d, e, f):
        for w in (a, b, c, d, e, f):
            with tw.tiling(buffers=2):  # The author's settings keep the stages apart.
                x = tw.minimum(tw.maximum(x @ w, 0), 3)
        return x

    x, weights = whole(128, 64), [whole(64, 64, seed=seed) for seed in range(6)]
    program = verified(tw.jit(separate), x, *weights)
    expected = x
    for w in weights:
        expected = np.clip(expected @ w, 0, 3)
    assert_array_equal(program(x, *weights), expected)
    assert len(program.tiles.kernels) <= 2 < len(launches(program))
    assert program.tiles.workspace_size <= 2 * x.nbytes


def test_a_bias_is_added_after_an_explicit_rounding():
    kernel = tw.jit(lambda a, b, bias: tw.matmul(a, b, out_dtype=F32).astype(F16) + bias)
    a, b, bias = np.float16([[2048, 1]] * 2), np.ones((2, 2), np.float16), np.full(2, -2048, np.float16)
    assert_array_equal(kernel(a, b, bias), (a.astype(np.float32) @ b).astype(np.float16) + bias)
