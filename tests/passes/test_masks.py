"""Masks as bits, and comparisons of indices that the scalar unit decides for a whole tile."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilefwk as tw
from tests.passes.support import instruction_names, normal, verified, whole
from tests.vendor.support import needs_toolchain

LARGEST = 2**31 - 1

# Of the row and column indices, two run-time ints, and a mask that is data.
INDEX_MASKS = {
    "causal": lambda r, c, i, j, data: c + j <= r + i,
    "window": lambda r, c, i, j, data: (r + i - c >= 0) & (r + i - c < j),
    "padding": lambda r, c, i, j, data: c < j,
    "last rows": lambda r, c, i, j, data: r >= i,
    "sinks": lambda r, c, i, j, data: (c < 3) | ((c <= r + i) & (c > r + j)),
    "diagonal": lambda r, c, i, j, data: c - r != j,
    "steep": lambda r, c, i, j, data: 3 * c + j > 7 * r,
    "falling": lambda r, c, i, j, data: r - 5 * c >= i,
    "with data": lambda r, c, i, j, data: (c > r + i) & data & (i < j),
    "against data": lambda r, c, i, j, data: (c > r + i) ^ data,
}
SHIFTS = [(0, 0), (17, 100), (-3, -40), (1000, 1), (LARGEST - 20, LARGEST - 150), (-LARGEST + 9, LARGEST)]


def indexed(xp, x, y, i, j, names):
    r, c = xp.arange(x.shape[0], dtype=np.int32)[:, None], xp.arange(x.shape[1], dtype=np.int32)
    results = []
    for turn, name in enumerate(names):
        sides = [(x, -np.inf), (0.0, x), (x, y * 2)][turn % 3]
        results.append(xp.where(INDEX_MASKS[name](r, c, i, j, y > 0), *sides))
    return results


def kernel_of(names, **options):
    def kernel(x, y, i: int, j: int):
        return indexed(tw, x, y, i, j, names)

    return tw.jit(kernel, **options)


def with_nan(*shape, dtype=np.float32):
    return np.where(whole(*shape) == 3, np.nan, normal(*shape)).astype(dtype)


def test_comparisons_of_indices_wrap_around_and_hide_nan():
    spec = tw.Tensor(tw.float32, ["M", "N"])
    program = verified(kernel_of(INDEX_MASKS), spec, spec, 0, 0)
    for shape, shifts in (((37, 301), SHIFTS), ((1, 1), SHIFTS[:2]), ((0, 5), SHIFTS[:1]), ((3, 2100), SHIFTS[1:2])):
        x, y = with_nan(*shape), normal(*shape, seed=1)
        for shift in shifts:
            results = program(x, y, *shift), indexed(np, x, y, *shift, INDEX_MASKS)
            for name, got, expected in zip(INDEX_MASKS, *results, strict=True):
                assert_array_equal(got, expected, f"{name} of {shape} at {shift}")


def test_an_index_that_is_known_to_wrap_around():
    x, arguments = with_nan(21, 150), (*SHIFTS[-2], ["window", "steep"])
    assert_array_equal(tw.jit(lambda x: indexed(tw, x, x, *arguments))(x), indexed(np, x, x, *arguments))


@needs_toolchain
def test_the_device_headers_make_the_same_bits():
    x, y, names = with_nan(21, 150), normal(21, 150, seed=1), ("window", "steep", "against data")
    kernel = kernel_of(names, backend="pto-cpu")
    for shift in SHIFTS:
        assert_array_equal(kernel(x, y, *shift), indexed(np, x, y, *shift, names))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int8, np.int64])
def test_masks_of_rows_columns_and_single_elements_combine(dtype):
    def combined(xp, x, flags):
        row, column, one = x[1] > 0, x[:, :1] <= 1, x[2, 3] != 9
        mixed = (x < 2) & ~row | column & one ^ flags
        small = xp.where(column, row, one) == flags
        return xp.where(mixed, x, 1), xp.where(column, 2, x), xp.where(~one, x[0], x), mixed, small, flags & flags[0]

    x, flags = whole(19, 77, dtype=dtype), whole(19, 77, seed=1) > 0
    if x.dtype.kind == "f":
        x[::3, ::5] = np.nan
    program = verified(tw.jit(lambda x, flags: combined(tw, x, flags)), x, flags)
    for got, expected in zip(program(x, flags), combined(np, x, flags), strict=True):
        assert_array_equal(got, expected, strict=True)


def test_logic_makes_no_tile_of_flags_and_a_scalar_fills_none():
    program = tw.jit(lambda x: tw.where((x > 0) & ~(x > 1) | (x < -2), x, -np.inf)).compile(normal(8, 64))
    assert instruction_names(program) <= {"load", "compares", "and", "or", "not", "selects", "store"}


def test_tiles_that_a_mask_keeps_or_hides_cost_no_more_than_a_copy():
    def causal(x, i: int):
        return tw.where(tw.arange(512) <= tw.arange(512)[:, None] + i, x, -np.inf)

    x = tw.Tensor(tw.float32, [512, 512])
    program, plain = tw.jit(causal).compile(x, 0), tw.jit(lambda x: x * 2).compile(x).profile(x).time_us
    kept, hidden, crossed = (program.profile(x, i).time_us for i in (512, -512, 0))
    assert max(kept, hidden) < min(crossed, 1.05 * plain)
    assert crossed < 1.25 * plain


def test_a_mask_between_two_matmuls():
    @tw.jit
    def windowed(q, k, reach: int):
        out = tw.empty((q.shape[0], 1))
        for i in tw.loop(0, q.shape[0], 48):
            rows = q[i : i + 48]
            best = tw.full((rows.shape[0], 1), -np.inf)
            for j in tw.loop(0, k.shape[0], 64):
                scores = tw.matmul(rows, k[j : j + 64].T, out_dtype=tw.float32)
                back = tw.arange(scores.shape[0])[:, None] + i - (tw.arange(scores.shape[1]) + j)
                scores = tw.where((back >= 0) & (back < reach), scores, -np.inf)
                best = tw.maximum(best, tw.max(scores, axis=1, keepdims=True))
            out[i : i + 48] = best
        return out

    q, k, spec = whole(201, 16, dtype=np.float16), whole(190, 16, dtype=np.float16), tw.Tensor(tw.float16, ["M", 16])
    program = verified(windowed, spec, tw.Tensor(tw.float16, ["N", 16]), 0)
    back = np.arange(201)[:, None] - np.arange(190)
    for reach in (0, 5, 150):
        expected = np.where((back >= 0) & (back < reach), q @ k.T, -np.inf).max(axis=1, keepdims=True)
        assert_array_equal(program(q, k, reach), expected)


def test_indices_in_int64_are_decided_by_tile_too():
    def lower(xp, x):
        return xp.where(xp.arange(40, dtype=np.int64) - 2 <= xp.arange(9, dtype=np.int64)[:, None], x, 0)

    program = verified(tw.jit(lambda x: lower(tw, x)), x := normal(9, 40))
    assert "compare" not in instruction_names(program)
    assert_array_equal(program(x), lower(np, x))


@pytest.mark.parametrize("dtype", [tw.float32, tw.float16, tw.bfloat16, tw.int32, tw.int16, tw.int8])
def test_rows_are_zeroed_by_data_with_no_select_between_tiles(dtype):
    def kernel(x, keys):
        keeps = keys[:, None] > 0
        return tw.where(keeps, x, 0), tw.where(keeps, 0, x * x)

    x, keys = whole(37, 200, dtype=dtype.numpy), normal(37)
    if dtype.is_float:
        x[:, :3] = np.nan, -np.inf, -0.0
    program, keeps, zero = verified(tw.jit(kernel), x, keys), keys[:, None] > 0, dtype.numpy.type(0)
    for ours, expected in zip(program(x, keys), (np.where(keeps, x, zero), np.where(keeps, zero, x * x)), strict=True):
        assert np.asarray(ours).tobytes() == expected.tobytes()
    assert "select" not in instruction_names(program)
