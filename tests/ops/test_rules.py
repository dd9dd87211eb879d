"""What the table does not show: promotion, numbers as operands, other ranks and arguments, and refusals."""

import itertools

import numpy as np
import pytest
import torch

import tilefwk as tw
from tests.ops.table import ALL, ELEMENTWISE, ROWS, as_tuple
from tests.passes.support import eager_and_sim
from tilefwk.testing import assert_close

CUBE = np.random.default_rng(0).standard_normal((3, 4, 5)).astype(np.float32)
PICKS = np.random.default_rng(1).integers(-3, 3, (3, 4, 5), np.int32)


def torch_dtype(dtype):
    return getattr(torch, str(dtype))


def test_promotion_is_numpys_for_integers_and_pytorchs_otherwise():
    for a, b in itertools.product(ALL, repeat=2):
        if a.is_float or b.is_float:
            a_, b_ = (tw.int32 if each is tw.uint32 else each for each in (a, b))  # PyTorch does not promote uint32.
            expected = str(torch.promote_types(torch_dtype(a_), torch_dtype(b_))).removeprefix("torch.")
        else:
            expected = np.promote_types(a.numpy, b.numpy).name
        assert str((tw.ones(2, a) + tw.ones((), b)).dtype) == expected


@pytest.mark.parametrize("dtype", ALL, ids=str)
def test_a_number_takes_the_tensors_dtype_unless_it_is_of_a_higher_kind(dtype):
    x = tw.Tensor(dtype, [3])
    assert (x * True).dtype is dtype
    for whole in (2, np.int64(2), tw.symbol("n")):
        assert (whole * x).dtype is (tw.int32 if dtype is tw.bool_ else dtype)
    for fraction in (0.5, np.float64(0.5), tw.symbol("n") ** -0.5):
        assert (x * fraction).dtype is (dtype if dtype.is_float else tw.float32)


def test_a_number_that_does_not_fit_compares_but_does_not_add():
    x = tw.asarray([0, 200], tw.uint8)
    assert (x > -1).tolist() == (x < 2**40).tolist() == (x != 456).tolist() == [True, True]
    with pytest.raises(tw.DTypeError, match="300 does not fit uint8"):
        x + 300


def test_ops_on_scalars_give_scalars():
    n = tw.symbol("n")
    results = [tw.minimum(n, 8), tw.maximum(3, n), tw.where(n > 9, n, -1), tw.clip(n, 10, 20), tw.ceil_div(n, 4)]
    assert [result.evaluate(n=9) for result in results] == [8, 9, -1, 10, 3]
    assert tw.minimum(2, 3) == 2 and isinstance(tw.minimum(2, 3), int)


def test_no_result_shares_memory_with_an_operand():
    for row, dtype in itertools.product(ROWS, (np.float32, np.int32)):
        if tw.DataType(np.dtype(dtype).name) in row.dtypes:
            x, i = np.ones((1, 1), dtype), np.zeros((1, 1), np.int32)
            for result in as_tuple(row.ours(tw.asarray(x), tw.asarray(x), tw.asarray(i))):
                assert not np.shares_memory(result.numpy(), x), row.name


def test_elementwise_ops_take_rank_0_and_broadcast():
    for row in (row for row in ELEMENTWISE if not row.variant):
        dtype = np.float32 if tw.float32 in row.dtypes else np.int32
        for x, y in [(np.array(1, dtype), np.array(2, dtype)), (np.ones((2, 1), dtype), np.arange(3, dtype=dtype))]:
            assert_close(row.ours(x, y, None), row.expected(x, y, None)[0])


SAME_AS_NUMPY = {
    "sum": lambda xp, x, i: xp.sum(x, axis=(2, 0)),
    "sum of no axes": lambda xp, x, i: xp.sum(x, axis=()),
    "sum as a dtype": lambda xp, x, i: xp.sum(x * 9, axis=1, dtype=np.int32),
    "var": lambda xp, x, i: xp.var(x, axis=(0, 1), keepdims=True),
    "max of all": lambda xp, x, i: xp.max(x),
    "flat argmax": lambda xp, x, i: xp.argmax(x, keepdims=True),
    "middle argmin": lambda xp, x, i: xp.argmin(x, axis=1),
    "middle scan": lambda xp, x, i: xp.cumulative_sum(x, axis=1),
    "middle sort": lambda xp, x, i: xp.argsort(i, axis=1, stable=True),
    "flat take": lambda xp, x, i: xp.take(x, i[0]),
    "take by a scalar": lambda xp, x, i: xp.take(x, -1, axis=1),
    "take rows along an axis": lambda xp, x, i: xp.take_along_axis(x, i[:, :2, :1], axis=1),
    "take from a broadcast tensor": lambda xp, x, i: xp.take_along_axis(x[:1, :, :1], i, axis=1),
    "flat concat": lambda xp, x, i: xp.concat([x, x[0]], axis=None),
    "flat roll": lambda xp, x, i: xp.roll(x, 67),
    "flat repeat": lambda xp, x, i: xp.repeat(x, 2),
    "tile no times": lambda xp, x, i: xp.tile(x, (0, 2)),
    "pad by one size": lambda xp, x, i: xp.pad(x, 1),
    "pad by one pair": lambda xp, x, i: xp.pad(x, (0, 2), constant_values=-np.inf),
    "batched tril": lambda xp, x, i: xp.tril(x),
    "clip from above": lambda xp, x, i: xp.clip(x, None, x[0, 0]),
    "where between numbers": lambda xp, x, i: xp.where(x > 0, 1.5, -1),
    "dot": lambda xp, x, i: xp.matmul(x[0, 0], x[1, 1]),
    "batch by vector": lambda xp, x, i: xp.matmul(x, x[0, 0]),
    "vector by batch": lambda xp, x, i: xp.matmul(x[0, :, 0], x),
    "batch by matrix": lambda xp, x, i: xp.matmul(x.mT, x[0]),
    "third diff": lambda xp, x, i: xp.diff(x, axis=1, n=3, prepend=0.5, append=x[:, :2]),
    "diff to nothing": lambda xp, x, i: xp.diff(i > 0, axis=0, n=4),
    "search for a number": lambda xp, x, i: xp.searchsorted(x[0, 0], 0.1, sorter=xp.argsort(x[0, 0])),
    "not a number's": lambda xp, x, i: xp.isin(i, 2, invert=True),
    "a number among": lambda xp, x, i: xp.isin(2, i),
    "meshgrid": lambda xp, x, i: xp.stack(xp.meshgrid(x[0, 0], x[0, :, 0], x[:, 0, 0])),
    "matrix meshgrid": lambda xp, x, i: xp.stack(xp.meshgrid(x[0, 0], x[0, :, 0], indexing="ij")),
    "broadcast_arrays": lambda xp, x, i: xp.stack(xp.broadcast_arrays(x[:1, :, :1], x[:, :1], x[0, 0])),
    "float arange": lambda xp, x, i: xp.arange(1, -0.3, -0.25),
    "wide arange": lambda xp, x, i: xp.arange(2**40, 2**40 + 9, 2, dtype=np.int64),
    "whole linspace": lambda xp, x, i: xp.linspace(-3, 3, 5, dtype=np.int32),
    "open linspace": lambda xp, x, i: xp.linspace(-1, 2, 7, endpoint=False),
}


@eager_and_sim
@pytest.mark.parametrize("name", SAME_AS_NUMPY)
def test_other_ranks_and_arguments(name, backend):
    call = SAME_AS_NUMPY[name]
    assert_close(tw.jit(lambda x, i: call(tw, x, i), backend=backend)(CUBE, PICKS), call(np, CUBE, PICKS))


@eager_and_sim
def test_float16_statistics_do_not_overflow(backend):
    x = np.tile(np.float16([60000, 59808]), 500)
    mean, variance = tw.jit(lambda x: (tw.mean(x), tw.var(x)), backend=backend)(x)
    assert (mean, variance) == (59904, 96**2)


@eager_and_sim
def test_a_running_product_overflows_only_where_its_value_does(backend):
    rows = [[1e-30, 1e30, 1e30, 1e-35, 1e-35, 1e38], [0, 1e30, 1e30, -1e30, 1e30, 1], [2, 1e38, 9, 1, 0, 1]]
    x = np.float32([*rows, [1e-44, 1e38, 1e38, -np.inf, 1e-30, np.nan]])
    with np.errstate(all="ignore"):
        expected = np.cumprod(x.astype(np.float64), 1).astype(np.float32)
    assert_close(tw.jit(lambda x: tw.cumulative_prod(x, axis=1), backend=backend)(x), expected, rtol=1e-5, atol=0)


@eager_and_sim
def test_roundings_to_float16(backend):
    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-10 + 2**-12])
    steps = dict(rint=[0, 0, 1], round=[1, 1, 1], floor=[0, 1, 1], ceil=[1, 0, 2], trunc=[0, 0, 1], odd=[1, 1, 1])  # noqa: C408
    results = tw.jit(lambda x: [tw.astype(x, tw.float16, rounding=mode) for mode in steps], backend=backend)(x)
    for result, expected in zip(results, steps.values(), strict=True):
        assert_close(result, np.sign(x) * (1 + np.array(expected) / 1024), rtol=0, atol=0)


@eager_and_sim
@pytest.mark.parametrize("op", [tw.take, tw.take_along_axis, lambda x, i: tw.scatter(x, i, 0)])
@pytest.mark.parametrize("index", [4, -5])
def test_an_index_out_of_range_raises(index, op, backend):
    with pytest.raises(tw.BoundsError, match=f"index {index} .* size 4"):
        tw.jit(lambda x, i: op(x, i), backend=backend)(np.zeros(4, np.float32), np.int32([0, index]))


@eager_and_sim
def test_an_integer_to_a_negative_number_raises(backend):
    @tw.jit(backend=backend)
    def power(x, n: int):
        return x**n

    assert_close(power(PICKS, 3), PICKS**3)
    with pytest.raises(ValueError, match="power -1 is not an integer"):
        power(PICKS, -1)


@pytest.mark.parametrize(
    "call, error, words",
    [
        (lambda x: tw.matmul(x, x), tw.ShapeError, "inner sizes 5 and 4"),
        (lambda x: tw.matmul(x, 2.0), tw.ShapeError, "rank 0"),
        (lambda x: tw.matmul(x, x.mT, tw.int32), tw.DTypeError, "gives a float"),
        (lambda x: x + x[..., :2], tw.ShapeError, r"\[3, 4, 5\] with \[3, 4, 2\]"),
        (lambda x: tw.concat([x, x[:, :1]]), tw.ShapeError, "except along axis 0"),
        (lambda x: tw.concat([]), tw.ShapeError, "at least one"),
        (lambda x: tw.stack([x, x[0]]), tw.ShapeError, "cannot stack"),
        (lambda x: tw.sum(x, axis=3), tw.ShapeError, "no axis 3"),
        (lambda x: tw.sum(x, dtype=tw.bool_), tw.DTypeError, "tw.any"),
        (lambda x: tw.cumulative_sum(x), tw.ShapeError, "needs an axis"),
        (lambda x: tw.topk(x, 6), tw.ShapeError, "6 of 5"),
        (lambda x: tw.take(x, x), tw.DTypeError, "must be integers"),
        (lambda x: tw.take_along_axis(x, [0]), tw.ShapeError, "must have the rank"),
        (lambda x: tw.scatter(PICKS, PICKS, 0.5), tw.DTypeError, "floats cannot be put"),
        (lambda x: tw.astype(x, tw.int8, rounding="up"), tw.DTypeError, "one of rint"),
        (lambda x: tw.astype(x, tw.bfloat16, rounding="odd"), tw.DTypeError, "only for float32 to float16"),
        (lambda x: tw.asarray(x, tw.int8, copy=False), tw.DTypeError, "needs a copy"),
        (lambda x: tw.pad(x, [(1, 1), (1, 1)]), tw.ShapeError, "or 3 of them"),
        (lambda x: tw.pad(x, -1), tw.ShapeError, "negative"),
        (lambda x: tw.repeat(x, [1, -2, 3], axis=0), tw.ShapeError, "a count is -2"),
        (lambda x: tw.searchsorted(x, 1), tw.ShapeError, "searches a vector"),
        (lambda x: tw.diff(x, n=-1), tw.ShapeError, "-1 times"),
        (lambda x: tw.meshgrid(x, indexing="yx"), tw.ShapeError, "not 'yx'"),
        (lambda x: tw.sum(x, dim=1, keepdim=True), tw.DTypeError, "write axis= for dim= and keepdims= for keepdim="),
        (lambda x: x.max(1, keepdim=True), tw.DTypeError, "write keepdims= for keepdim="),
        (lambda x: tw.nn.softmax(x, dim=1), tw.DTypeError, "write axis= for dim="),
        (lambda x: tw.roll(x, (1, 2), axis=0), tw.ShapeError, "2 shifts for 1"),
        (lambda x: tw.tril(x[0, 0]), tw.ShapeError, "only a matrix"),
        (lambda x: tw.arange(0, 5, 0), tw.ShapeError, "cannot be 0"),
        (lambda x: tw.arange(300, dtype=tw.uint8), tw.CapacityError, "299, which does not fit uint8"),
        (lambda x: tw.unstack(tw.Tensor(tw.int8, ["n"])), tw.TraceError, "tw.loop"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call(tw.asarray(CUBE))
