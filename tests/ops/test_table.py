"""Every public op, on every dtype and back end, against NumPy."""

import itertools
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import tilefwk as tw
from tests.ops.table import ALL, ROWS, TESTED_ELSEWHERE, as_tuple
from tests.vendor.support import needs_toolchain
from tilefwk.frontend import ops
from tilefwk.runtime.program import Options
from tilefwk.testing import assert_close

SPECIAL_FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-7, -1e-40, 88.0, -1e4, 3e38, np.inf, -np.inf, np.nan]
# The 950's division and transcendentals have no subnormals. With `--target`, it gets the least normal number.
FLUSHES = Options().for_this_machine().target.startswith("950")
LEAST_NORMAL = 2.0**-126
SHAPES = [(11, 45), (1, 1), (0, 5), (3, 0)]


def _special_values(dtype):
    if dtype.is_float:
        return np.array([-LEAST_NORMAL if FLUSHES and each == -1e-40 else each for each in SPECIAL_FLOATS])
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    values = [0, 1, 2, 3, 7, 31, 32, 100, high, high - 1, high // 2 + 1, *((low, low + 1, -1, -7) if low else ())]
    return np.array(values, dtype.numpy)


def _random(rng, dtype, shape, moderate):
    if dtype is tw.bool_:
        return rng.random(shape) < np.linspace(1, 0, shape[0])[:, None]
    if not dtype.is_float:
        limits = np.iinfo(dtype.numpy)
        values = rng.integers(limits.min, limits.max, shape, dtype.numpy, endpoint=True)
        return values >> rng.integers(0, limits.bits, shape).astype(dtype.numpy)
    if moderate:
        return rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape)
    return rng.standard_normal(shape) * 4.0 ** rng.integers(-3, 4, shape)


@cache
def inputs(dtype, shape, moderate):
    """x, y and i. Large ones start with every pair of special values, or hold a few if they must be moderate."""
    rng = np.random.default_rng(0)
    x, y = (_random(rng, dtype, shape, moderate) for _ in range(2))
    if x.size > 1 and dtype.is_float and moderate:
        x[0, 3], x[1, 7], x[2, 7], x[2, 20] = np.nan, np.inf, -np.inf, np.inf
    elif x.size > 1 and dtype is not tw.bool_:
        for array, values in zip((x, y), np.meshgrid(*[_special_values(dtype)] * 2), strict=True):
            array.flat[: values.size] = values
    if moderate and dtype is tw.int64:
        x >>= 8  # A sum of squares must fit float32.
    i = rng.integers(-shape[1], max(shape[1], 1), shape, np.int32)
    with np.errstate(over="ignore"):
        return x.astype(dtype.numpy), y.astype(dtype.numpy), i


def check(row, results, arguments):
    expected = row.expected(*arguments)
    assert [result.dtype for result in results] == [each.dtype for each in expected]
    for result, wanted in zip(results, expected, strict=True):
        rtol = atol = 0
        if tw.DataType(result.dtype.name).is_float:
            limits = ml_dtypes.finfo(result.dtype)
            if row.sums:
                largest = np.abs(arguments[0].astype(np.float64)).max(initial=1) if row.in_floats else 1
                rtol, atol = max(float(limits.eps), 4e-6), 4e-6 * (largest if np.isfinite(largest) else 1)
            elif row.ulps:
                rtol = max(float(limits.eps), row.ulps * 2.0**-23)
                atol = max(float(limits.smallest_subnormal), row.ulps * 2.0**-149, row.atol)
            if row.signed_zeros and not row.sums:
                zeros = (wanted == 0) & (result == 0)
                assert np.array_equal(np.signbit(result[zeros]), np.signbit(wanted[zeros])), "a zero's sign is wrong"
            atol = max(atol, LEAST_NORMAL * FLUSHES)
        assert_close(result, wanted, rtol=rtol, atol=atol)


def kernel_of(rows, dtype, backend):
    """One kernel for all the rows and every shape."""
    matrix = tw.Tensor[dtype, "M", "N"]

    @tw.jit(backend=backend)
    def kernel(x: matrix, y: matrix, i: tw.Tensor[tw.int32, "M", "N"]):
        return [as_tuple(row.ours(x, y, i)) for row in rows]

    return kernel


def test_every_op_has_a_row():
    assert {row.op for row in ROWS} | TESTED_ELSEWHERE == set(ops.__all__)


def is_worth_compiling(row, dtype):
    """An op that takes integers as float32 adds only a cast to its float32 form, and casts have their own row."""
    if row.name == "matmul-batched" and dtype is tw.int64:
        return False  # It is slow to simulate, and test_contractions.py has a smaller one.
    if row.op == "gcd" and dtype is tw.int64:
        return False  # uint32 takes the same steps in int64, but fewer of them.
    return dtype.is_float or not row.in_floats or row.op in ("divide", "mean")


@pytest.mark.parametrize(
    "row, dtype, backend",
    [
        pytest.param(row, dtype, backend, id=f"{row.name}-{dtype}-{backend}")
        for row, dtype, backend in itertools.product(ROWS, ALL, ["eager", "sim"])
        if backend == "eager" or is_worth_compiling(row, dtype)
    ],
)
def test_op(row, dtype, backend):
    kernel = kernel_of([row], dtype, backend)
    for shape in SHAPES:
        arguments = inputs(dtype, shape, row.sums)
        if dtype not in row.dtypes or (dtype in row.eager_only and backend != "eager"):
            with pytest.raises((tw.DTypeError, tw.UnsupportedError), match=str(dtype)):
                kernel(*arguments)
        elif row.needs_columns and not shape[1]:
            with pytest.raises(tw.ShapeError, match="has 0 elements"):
                kernel(*arguments)
        else:
            check(row, kernel(*arguments)[0], arguments)


def is_worth_building(row, dtype):
    """A long composite is the same instructions between two casts for every dtype, so it is built for the widest."""
    is_long = (row.ulps > 0 and row.op not in ("exp", "log")) or row.op == "remainder"
    widest = (tw.float32, tw.int32) if row.op == "pow" else (tw.float32, tw.int32, tw.int64)
    is_taken = dtype in row.dtypes and dtype not in row.eager_only
    return is_taken and is_worth_compiling(row, dtype) and (dtype in widest or not is_long)


@pytest.mark.parametrize("dtype", ALL, ids=str)
@needs_toolchain
def test_ops_through_the_device_headers(dtype):
    rows = [row for row in ROWS if is_worth_building(row, dtype)]
    kernel = kernel_of(rows, dtype, "pto-cpu")  # A build costs seconds, so the rows share one.
    for shape, moderate in itertools.product(SHAPES[:3], [False, True]):
        arguments = inputs(dtype, shape, moderate)
        failures = []
        for row, results in zip(rows, kernel(*arguments), strict=True):
            try:
                if row.sums == moderate:
                    check(row, results, arguments)
            except AssertionError as error:
                failures.append(f"{row.name} at {shape}: {error}")
        assert not failures, "\n".join(failures)
