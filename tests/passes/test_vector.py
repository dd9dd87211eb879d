import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import launches, normal, numpy_softmax, softmax, verified, whole
from tests.vendor.support import sim_and_emulator

F32 = tw.float32


@tw.jit
def any_softmax(x: tw.Tensor[F32, "M", "N"]):
    return softmax(x)


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (37, 1001), (3, 100_000), (300, 512), (5, 513), (2, 4097)])
def test_one_softmax_serves_every_size(shape):
    x = normal(*shape)
    assert_allclose(any_softmax(x), numpy_softmax(x), rtol=2e-5)
    assert any_softmax.compile_count == 1


@pytest.mark.parametrize("shape", [(1, 1), (37, 1001), (64, 4096), (3, 16_384)])
def test_a_softmax_whose_rows_fit_is_one_launch_that_moves_each_byte_once(shape):
    x = normal(*shape)
    for program in (verified(any_softmax), verified(tw.jit(softmax), x)):
        profile = program.profile(x)
        assert (profile.launches, profile.gm_bytes) == (1, 2 * x.nbytes)


def test_an_elementwise_chain_is_one_launch_that_moves_each_byte_once():
    @tw.jit
    def chain(x: tw.Tensor[F32, "M", "N"], y: tw.Tensor[tw.float16, "M", "N"]):
        shared = tw.tanh(x * 2 + y.astype(F32))
        return tw.where(shared > 0, shared, x), (shared * shared).astype(tw.float16)

    x, y = normal(77, 333), normal(77, 333, dtype=np.float16)
    first, second = chain(x, y)
    shared = np.tanh(x * 2 + y)
    assert_allclose(first, np.where(shared > 0, shared, x), atol=1e-6)
    assert_allclose(second, shared * shared, atol=1e-3)
    profile = verified(chain).profile(x, y)
    assert (profile.launches, profile.gm_bytes) == (1, 2 * (x.nbytes + y.nbytes))


def test_a_long_chain_is_still_one_launch():
    @tw.jit
    def chain(x: tw.Tensor[F32, "N"]):
        y = x
        for _ in range(300):
            y = tw.maximum(y + 1, x)
        return y

    assert_array_equal(chain(whole(100)), whole(100) + 300)
    assert len(launches(chain.compile())) == 1


@pytest.mark.parametrize("width", [512, 513, 126, 1])
def test_a_norm_counts_exactly_its_own_elements(width):
    @tw.jit
    def norm(x, weight):
        return x * tw.rsqrt(tw.mean(x * x, axis=-1, keepdims=True) + 1e-6) * weight

    x, weight = normal(301, width), normal(width)
    expected = x / np.sqrt((x.astype(np.float64) ** 2).mean(-1, keepdims=True) + 1e-6) * weight
    assert_allclose(norm(x, weight), expected, rtol=1e-5)
    assert len(launches(verified(norm, x, weight))) == 1


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)])
@pytest.mark.parametrize("name", ["sum", "max", "min"])
def test_reductions_over_any_axes(name, axes):
    @tw.jit
    def reduce(x: tw.Tensor[F32, "A", "B", "C"]):
        return getattr(tw, name)(x, axis=axes)

    for shape in [(1, 1, 1), (3, 70, 301), (130, 2, 9)] + [(0, 3, 0)] * (name == "sum"):
        assert_array_equal(reduce(whole(*shape)), getattr(np, name)(whole(*shape), axis=axes))


def test_a_softmax_down_columns():
    x = normal(700, 45)
    assert_allclose(tw.jit(lambda x: softmax(x, 0))(x), numpy_softmax(x, 0), rtol=2e-5)


def test_nan_survives_a_row_maximum():
    x = normal(16, 512)
    x[3, 77] = np.nan
    assert_array_equal(tw.jit(lambda x: tw.max(x, axis=1))(x), x.max(1))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x.T + 1,
        lambda x: x[:, 8:40] * 2,
        lambda x: x[1::3, ::2],
        lambda x: x[:, 5],
        lambda x: x[:, :1] + x[:1],
        lambda x: x[:, :64] - x[:, 64:128],
        lambda x: (x + 1).T.reshape((-1,)),
        lambda x: x[:67, :67] + x[:67, :67].T,
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
def test_strided_reads(view, dtype):
    x = whole(67, 131, dtype=dtype)
    assert_array_equal(tw.jit(view)(x), view(x))


def test_rank_eight():
    x, order = whole(2, 3, 2, 1, 3, 2, 5, 7), (7, 0, 5, 2, 4, 1, 6, 3)
    result = tw.jit(lambda x: tw.sum(tw.permute_dims(x, order) * 2, axis=(1, 6)))(x)
    assert_array_equal(result, (x.transpose(order) * 2).sum((1, 6)))


def test_a_write_that_overlaps_what_it_reads():
    @tw.jit
    def shift(x: tw.Tensor[F32, "N"]):
        before = x[:-1] * 2
        x[1:] = x[:-1] + 1
        return before

    x = whole(50_000)
    original = x.copy()
    assert_array_equal(shift(x), original[:-1] * 2)
    assert_array_equal(x[1:], original[:-1] + 1)


def test_a_tile_that_cannot_fit_names_the_line_the_bytes_and_one_that_can():
    def doubled(x, vec):
        with tw.tiling(vec=vec):
            x[...] = x * 2

    x = np.ones((512, 512), np.float32)
    with pytest.raises(tw.CapacityError, match=r"needs \d+ bytes of UB, which has 188416") as caught:
        tw.jit(doubled)(x, (512, 512))
    assert "x[...] = x * 2" in str(caught.value)
    assert (x == 1).all()
    tw.jit(doubled)(x, tuple(map(int, caught.value.message.split("; vec=(")[1].split(")")[0].split(","))))
    assert (x == 2).all()


def test_a_symbol_may_have_a_name_that_kernels_reserve():
    @tw.jit
    def doubled(x: tw.Tensor[F32, "block", "blocks"]):
        return x * 2

    assert_array_equal(doubled(whole(70, 90)), whole(70, 90) * 2)


@sim_and_emulator
@pytest.mark.parametrize("dtype", [tw.float32, tw.int32])
@pytest.mark.parametrize(
    ("spec", "axis", "shapes"),
    [
        (["M", tw.symbol("N", 1, 14_000)], 1, [(3, 5), (3, 1153), (1, 1543), (60, 14_000)]),
        ([130, 5003], 1, [(130, 5003)]),
        ([2, 70_003], 1, [(2, 70_003)]),
        ([23, 70], 0, [(23, 70)]),
    ],
)
def test_a_reduction_leaves_out_no_element(spec, axis, shapes, dtype, backend):
    extremes = tw.jit(lambda x: (tw.sum(x, axis=axis), tw.max(x, axis=axis)), backend=backend)
    program = verified(extremes, tw.Tensor(dtype, spec))
    for shape in shapes:
        x = whole(*shape, dtype=dtype.numpy)
        x[-1, -1] = 9
        for got, expected in zip(program(x), (x.sum(axis, np.float64), x.max(axis)), strict=True):
            np.testing.assert_array_equal(got, expected)


def test_many_updates_in_place_each_go_over_memory_once():
    @tw.jit
    def step(weights, momenta, rate):
        for weight, momentum in zip(weights, momenta, strict=True):
            momentum[...] = momentum * 0.5 + weight
            weight[...] = weight - momentum * rate

    weights, momenta = ([np.full(256 + 8 * k, start, np.float32) for k in range(40)] for start in (4, 2))
    arguments = weights, momenta, np.array(0.25, np.float32)
    step(*arguments)
    assert (np.concatenate(weights) == 2.75).all()
    assert (np.concatenate(momenta) == 5).all()
    assert step.compile(*arguments).tiles.workspace_size == 0


def test_a_large_transpose_of_int64():
    x = np.random.default_rng(0).integers(-(2**62), 2**62, (530, 501))
    assert_array_equal(tw.jit(lambda x: x.T)(x), x.T)
