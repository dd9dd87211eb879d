import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilefwk as tw
from tests.passes.support import awkward, launches_run, normal, verified, whole
from tests.vendor.support import needs_toolchain

F32 = tw.float32
SCANS = {
    tw.cumulative_sum: np.add,
    tw.cumulative_prod: np.multiply,
    tw.cumulative_max: np.maximum,
    tw.cumulative_min: np.minimum,
}
# Rows side by side, one row in parts, the same split over cores, columns side by side, and the same split.
SHAPES = [(37, 300, 1), (3, 4500, 1), (1, 17_000, 1), (2, 70, 131), (1, 3300, 5)]


@pytest.fixture(scope="module")
def sums_of_rows():
    return verified(tw.jit(lambda x: tw.cumulative_sum(x, axis=1)), tw.Tensor(F32, ["M", "N"]))


def test_one_compile_scans_any_length(sums_of_rows):
    for shape in [(3, 0), (0, 9), (0, 20_000), (3, 1), (70, 3), (17, 257), (2, 1025), (3, 8192), (2, 16_385)]:
        assert_array_equal(sums_of_rows(x := whole(*shape)), x.cumsum(1))


def test_one_compile_scans_any_middle_axis():
    program = verified(tw.jit(lambda x: tw.cumulative_sum(x, axis=1)), tw.Tensor(F32, ["A", "N", "C"]))
    for shape in [(2, 0, 3), (2, 3, 0), (0, 500, 3), (3, 1, 1), (2, 33, 129), (2, 200, 7)]:
        assert_array_equal(program(x := whole(*shape)), x.cumsum(1))


@pytest.mark.parametrize("scan", SCANS, ids=lambda scan: scan.__name__)
def test_int64_is_exact(scan):
    for shape in SHAPES[::2] if scan is tw.cumulative_sum else [(3, 50, 5), (1, 1100, 1)]:
        x = awkward(tw.int64, *shape) | (scan is tw.cumulative_prod)  # An even factor would soon give 0.
        assert_array_equal(verified(tw.jit(lambda x: scan(x, axis=1)), x)(x), SCANS[scan].accumulate(x, 1))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_floats(shape):
    x, kernel = normal(*shape), tw.jit(lambda x, y: [scan(y if k == 1 else x, axis=1) for k, scan in enumerate(SCANS)])
    x[0, :2], x[-1, -9] = -0.0, np.nan
    factors, exponents = 1 + x / 64, np.zeros(shape, np.int32)
    exponents[:, 5:45], exponents[:, 45:85] = 100, -100  # Far past the range of float64, and back.
    factors[exponents != 0] = 1
    y = np.ldexp(factors, exponents)
    with np.errstate(all="ignore"):
        products = np.ldexp(factors.cumprod(1, np.float64), exponents.cumsum(1)).astype(np.float32)
    sums, found, greatest, least = verified(kernel, x, y)(x, y)
    assert_allclose(sums, x.cumsum(1, np.float64), atol=2e-4)
    assert np.signbit(np.asarray(sums)[0, :2]).all()
    assert_allclose(found, products, rtol=1e-4)
    assert_array_equal(greatest, np.maximum.accumulate(x, 1))
    assert_array_equal(least, np.minimum.accumulate(x, 1))


@pytest.mark.parametrize(
    ("source", "total"),
    [(tw.float16, None), (tw.bfloat16, F32), (tw.bool_, None), (tw.int8, tw.int64), (tw.int16, None)],
    ids=str,
)
def test_casts_take_no_launch(source, total):
    x = whole(20, 333, dtype=source.numpy)
    for axis in (0, 1):
        program = verified(tw.jit(lambda x: tw.cumulative_sum(x, axis=axis, dtype=total)), x)  # noqa: B023
        assert_array_equal(program(x), x.astype(np.float64).cumsum(axis))
        assert launches_run(program, x) == 1


@pytest.mark.parametrize("shape", [(1024, 4096), (1, 1 << 20), (1 << 14, 3)], ids=str)
def test_at_most_two_launches(shape):
    x = tw.empty(shape, dtype=F32, device="meta")
    program = tw.jit(lambda x: tw.cumulative_prod(x, axis=int(np.argmax(shape)))).compile(x)
    assert launches_run(program, x) <= 2


def test_inside_a_loop_with_lengths_from_data():
    @tw.jit
    def running(x: tw.Tensor[F32, "B", "N"], lengths: tw.Tensor[tw.int32, "B"]):
        for b in tw.loop(x.shape[0]):
            n = lengths[b].item()
            x[b, :n] = tw.cumulative_sum(x[b, :n])

    x, lengths = whole(4, 17_000), np.int32([0, 5, 2000, 17_000])
    expected = np.where(np.arange(17_000) < lengths[:, None], x.cumsum(1), x)
    verified(running)(x, lengths)
    assert_array_equal(x, expected)


@needs_toolchain
def test_through_the_device_headers():
    given = whole(19, 70, dtype=np.int64) << 31, whole(1, 17_000), whole(2, 40, 9, dtype=np.float16)
    kernel = tw.jit(lambda a, b, c: [tw.cumulative_sum(x, axis=1) for x in (a, b, c)], backend="pto-cpu")
    for found, x in zip(kernel(*given), given, strict=True):
        assert_array_equal(found, x.cumsum(1))


def test_many_rows_cost_no_more_for_being_just_too_long_to_count_as_short(sums_of_rows):
    short, longer = (sums_of_rows.profile(tw.Tensor(F32, [800, n])).time_us for n in (1000, 1100))
    assert longer <= 1.3 * short
    assert_array_equal(sums_of_rows(x := whole(120, 1100)), x.cumsum(1))


def test_many_rows_fill_wide_tiles_and_are_scanned_in_place(sums_of_rows):
    for shape in [(900, 1), (900, 23), (800, 64)]:
        assert_array_equal(sums_of_rows(x := whole(*shape)), x.cumsum(1))
    x = whole(3100, 131)
    assert_array_equal(verified(tw.jit(lambda x: tw.cumulative_max(x, axis=1)), x)(x), np.maximum.accumulate(x, 1))


def test_a_product_of_float16_comes_back_into_range():
    x = np.ones((3, 200), np.float16)
    x[0, 5:45], x[0, 45:85], x[1, 5:25], x[1, 25:65], x[2, 7], x[2, 9] = 2**12, 2**-12, 2**-24, -(2**12), np.inf, 0
    with np.errstate(all="ignore"):
        expected = x.astype(np.float64).cumprod(1).astype(np.float16)
    assert_array_equal(verified(tw.jit(lambda x: tw.cumulative_prod(x, axis=1)), x)(x), expected)
