"""Positions of extremes, and reductions of integers and bools, under every plan."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import (
    checked,
    every_plan,
    instructions,
    launches_run,
    normal,
    numpy_softmax,
    verified,
    whole,
    with_choices,
)
from tests.vendor.support import needs_toolchain
from tilefwk import nn
from tilefwk.passes import candidates


def with_ties(rows, cols, dtype):
    """Whole numbers, so many are equal. Rows of floats have NaN, only infinities, or zeros of both signs."""
    x = np.minimum(whole(rows, cols), 2) * 30
    x[0, cols * 3 // 4 :: 50], x[0, cols // 2 :: 70] = 100, -100
    if np.dtype(dtype).kind == "f":
        x[1, cols * 2 // 3 :: 7], x[1, 0] = np.nan, np.inf
        x[2], x[3] = -np.inf, np.where(x[3] > 0, 0.0, -0.0)
    return x.astype(dtype)


@pytest.mark.parametrize(
    "dtype, cols, axis",
    [(np.float32, 30001, 1), (np.float16, 2777, 1), (np.int32, 2777, 1), (np.float32, 2777, 0), (np.bool_, 19, 1)],
)
def test_the_first_extreme_or_nan_is_found(dtype, cols, axis):
    x = with_ties(5 if cols > 99 else 301, cols, dtype)
    x = x if axis else x.T.copy()
    for name, program in every_plan(tw.jit(lambda x: (tw.argmax(x, axis), tw.argmin(x, axis))), x):
        assert_array_equal(program(x), (x.argmax(axis), x.argmin(axis)), name)


def test_a_split_argmax_reads_its_rows_once():
    x = tw.Tensor(tw.float32, [4, 100_000])
    program = tw.jit(lambda x: tw.argmax(x, axis=1)).compile(x)
    (work,) = candidates(program.graph, program.tiles.target)
    assert launches_run(with_choices(program, {work: "reduction split"}), x) <= 2


@pytest.mark.parametrize("rows", [333, 1900])
def test_a_sum_of_gathered_elements_is_shared_among_cores(rows):
    x, labels = normal(rows, 700), np.arange(rows, dtype=np.int32)[:, None] * 37 % 700
    kernel = tw.jit(lambda x, labels: tw.sum(tw.take_along_axis(x, labels, 1)))
    assert_allclose(kernel(x, labels), np.take_along_axis(x, labels, 1).sum(), rtol=1e-4, atol=1e-3)
    one_core = rows * 60 / 1800  # In us, at 60 cycles for each transfer.
    assert kernel.compile(x, labels).profile(x, labels).time_us < 0.6 * one_core


def test_parts_that_stay_on_chip_serve_every_size():
    def peaks(x):
        top = tw.max(x, axis=1, keepdims=True)
        return tw.argmax(x, axis=1), tw.sum(tw.exp(x - top), axis=1)

    program = tw.jit(peaks).compile(tw.Tensor(tw.float32, ["M", "N"]))
    choices = dict.fromkeys(candidates(program.graph, program.tiles.target), "reduction split to stay on chip")
    program = checked(with_choices(program, choices))
    for shape in ((4, 3), (7, 4097), (4, 200_003)):  # The last has more parts than there are cores.
        x = with_ties(*shape, np.float32)
        first, total = program(x)
        assert_array_equal(first, x.argmax(axis=1))
        with np.errstate(invalid="ignore"):
            assert_allclose(total, np.exp(x - x.max(axis=1, keepdims=True)).sum(axis=1), rtol=1e-5)
    assert launches_run(program, x) <= 2


def reduced(xp, x):
    flags = x > 0
    return [
        *(xp.sum(x, axis=1, dtype=dtype) for dtype in (np.int32, np.int64)),
        *(function(x, axis=1) for function in (xp.max, xp.min, xp.count_nonzero)),
        *(function(flags, axis=1) for function in (xp.any, xp.all)),
    ]


def extreme_integers(rows, cols, dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(cols).integers(limits.min, limits.max, (rows, cols), dtype, endpoint=True)
    x[0], x[1] = limits.max, limits.min
    x[2, ::3] = 0
    return x


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integer_rows_of_any_length_stay_on_the_vector_unit(dtype):
    program = verified(tw.jit(lambda x: reduced(tw, x)), tw.Tensor(dtype, ["M", "N"]))
    by_rows = [each for each in instructions(program) if each.name in ("row_sum", "row_max", "row_min")]
    assert all(each.operands[0].dtype.is_float for each in by_rows)
    for shape in ((3, 1), (19, 32), (3, 33), (4, 47), (3, 1001)):
        x = extreme_integers(*shape, dtype)
        assert_array_equal(program(x), reduced(np, x), str(shape))


@pytest.mark.parametrize("cols", [2, 65536, 65537])
def test_an_int64_sum_of_a_known_length_carries_far_enough(cols):
    x = extreme_integers(3, cols, np.int32)
    x[2] = -1
    assert_array_equal(tw.jit(lambda x: tw.sum(x, axis=1, dtype=tw.int64))(x), x.sum(axis=1, dtype=np.int64))


@pytest.mark.parametrize("dtype", [tw.float32, tw.float16])
def test_a_fold_takes_each_column_once_at_any_width(dtype):
    kernel = tw.jit(lambda x: (tw.sum(x, axis=1), tw.max(x, axis=1)))
    program = verified(kernel, tw.Tensor(dtype, [200, tw.symbol("N", 1, 3000)]))
    assert any(slot.overhang for each in program.tiles.kernels for slot in each.slots)
    for cols in 448, 449, 575, 705, 768, 897, 1024, 1151, 1537, 2239, 3000:
        x = whole(200, cols, dtype=dtype.numpy)
        x[np.arange(200), np.linspace(0, cols - 1, 200).astype(int)] = 9
        assert_array_equal(program(x), (x.sum(axis=1), x.max(axis=1)))


@needs_toolchain
def test_the_device_headers_reduce_alike():
    x, y = extreme_integers(19, 333, np.int32), with_ties(5, 2777, np.float32)
    *results, first = tw.jit(lambda x, y: [*reduced(tw, x), tw.argmax(y, axis=1)], backend="pto-cpu")(x, y)
    assert_array_equal(results, reduced(np, x))
    assert_array_equal(first, y.argmax(axis=1))


@pytest.mark.parametrize("length", [0, 5, 239, 241, 1_000_003])
def test_one_sum_of_many_elements_is_shared_out(length):
    @tw.jit
    def total(x: tw.Tensor[tw.float32, "N"]):
        return tw.sum(x)

    x = normal(length)
    assert_allclose(verified(total)(x), x.sum(dtype=np.float64), atol=1e-3)
    # Past half of the cores, one more takes longer to start than it saves on four megabytes.
    assert length < 10**6 or max(launch.blocks for launch in total.compile().profile(x).timeline) >= 24


@pytest.mark.parametrize(("dtype", "rows"), [(tw.float32, ("M",)), (tw.float16, ("M",)), (tw.float32, ("B", "M"))])
def test_a_few_huge_rows_are_shared_out_though_no_size_is_known(dtype, rows):
    kernel = tw.jit(lambda x: tw.sum(x, axis=-1))
    program = kernel.compile(tw.Tensor(dtype, [*map(tw.symbol, rows), tw.symbol("N")]))
    huge = tw.Tensor(dtype, [1, 2, 1 << 21][-len(rows) - 1 :])
    assert program.profile(huge).time_us <= 1.2 * kernel.compile(huge).profile(huge).time_us
    x = np.zeros([1, 2, 300_001][-len(rows) - 1 :], dtype.numpy)
    x[..., ::1000] = 1
    np.testing.assert_array_equal(program(x), x.sum(-1))


def test_only_a_huge_row_that_nothing_reads_again_is_folded_in_place():
    def kernel(xp, x):
        doubled = x * 2
        return doubled - xp.sum(doubled, axis=1, keepdims=True) + xp.max(doubled * doubled, axis=1, keepdims=True)

    x = whole(3, 8101)
    assert_array_equal(checked(tw.jit(lambda x: kernel(tw, x)).compile(x))(x), kernel(np, x))


@pytest.mark.parametrize(("shape", "axis"), [(("M", "N"), 1), ((9001, 8), 0)])
def test_equal_elements_have_no_variance_however_large_and_an_overflow_is_not_nan(shape, axis):
    x = np.repeat(np.float32([1e30, 3e30, 1.1e30, 1e25, 1e10, 3e38, 1e35, 1])[:, None], 9001, 1)
    x[6, ::2], x[7, 5000] = 2e35, np.inf
    x = x if axis else x.T.copy()
    for name, program in every_plan(tw.jit(lambda x: tw.var(x, axis)), tw.Tensor(tw.float32, shape)):
        assert_array_equal(program(x), [*[0] * 6, np.inf, np.nan], name)


def test_a_split_norm_of_huge_equal_elements_is_zero():
    x = np.repeat(np.float32([1e30, 3e30, 1.1e30, -7e29])[:, None], 30_000, 1)
    for name, program in every_plan(tw.jit(nn.layer_norm), x):
        assert_array_equal(program(x), 0, name)


def test_no_group_of_cores_is_left_without_a_row():
    x = whole(23, 150_000)  # 24 groups would share these most evenly.
    for name, program in every_plan(tw.jit(lambda x: tw.sum(x, axis=1)), x):
        assert_array_equal(program(x), x.sum(axis=1), name)


def moments_and_peaks(xp, x, axes):
    centred = x - xp.mean(x, axis=axes, keepdims=True)
    return centred * xp.max(x, axis=axes, keepdims=True), xp.sum(centred * centred, axis=axes)


@pytest.mark.parametrize(
    ("shape", "declared", "axes"),
    [((701, 5, 3), (701, 5, 3), 1), ((701, 5, 3), ("A", 5, "C"), (0, 2)), ((3, 301, 2, 7), (3, "B", 2, 7), (1, 3))],
)
def test_narrow_tiles_may_go_down_any_axis(shape, declared, axes):
    x = normal(*shape)
    plans = dict(every_plan(tw.jit(lambda x: moments_and_peaks(tw, x, axes)), tw.Tensor(tw.float32, declared)))
    assert any("narrow tiles down" in name for name in plans)
    for name, program in plans.items():
        for found, expected in zip(program(x), moments_and_peaks(np, x.astype(np.float64), axes), strict=True):
            assert_allclose(found, expected, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1), (0, 2)])
def test_short_last_axes_stay_within_ten_times_a_launch(axes):
    x, kernel = tw.Tensor(tw.float32, [30_011, 4, 3]), tw.jit(lambda x: tw.mean(x, axis=axes))
    for declared in x, tw.Tensor(tw.float32, ["A", "B", "C"]):
        assert kernel.compile(declared).profile(x).time_us <= 10 * 3


def test_columns_of_a_height_known_at_run_time_take_each_row_once():
    kernel = tw.jit(lambda x: (tw.sum(x, axis=0), tw.min(x, axis=0)))
    program = verified(kernel, tw.Tensor(tw.int32, [tw.symbol("M", 1, 37), 41]))
    for rows in range(1, 38):
        x = np.random.default_rng(rows).integers(1, 1 << 20, (rows, 41), np.int32)
        assert_array_equal(program(x), (x.sum(axis=0), x.min(axis=0)))


def test_each_part_of_a_few_long_rows_may_combine_the_partials_itself():
    def in_place(x, weight):
        x[...] = nn.softmax(x) * weight

    x, weight = normal(3, 20_011), normal(20_011)
    x[1, :15_000], x[2, 7] = -np.inf, np.nan
    plans = [each for each in every_plan(tw.jit(in_place), x, weight) if "two launches" in each[0]]
    assert plans
    for name, program in plans:
        program(found := x.copy(), weight)
        assert_allclose(found, numpy_softmax(x) * weight, rtol=1e-4, atol=1e-12, err_msg=name)
        assert launches_run(program, x, weight) <= 2
