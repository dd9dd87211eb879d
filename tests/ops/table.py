"""A row for nearly every public op: a call of it, and the same in NumPy.

Both take x and y, of the dtype under test, and int32 positions i along the last axis; all three are [M, N]. NumPy gets
floats as float64, and its float results are rounded to the dtype that ours should have.
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import tilefwk as tw

ALL = tuple(dtype for dtype in tw.DataType if not dtype.is_storage)
FLOATS = tuple(dtype for dtype in ALL if dtype.is_float)
INTEGERS = tuple(dtype for dtype in ALL if dtype.is_integer)
NUMBERS = INTEGERS + FLOATS
BITS = (tw.bool_, *INTEGERS)


@dataclass(frozen=True)
class Row:
    op: str
    numpy: Callable
    call: Callable | None = None  # None calls the op on x, or on x and y.
    dtypes: tuple = ALL  # The others must be refused.
    eager_only: tuple = ()  # The hardware has no exact way, so compiling must be refused.
    ulps: float = 0  # In float32. A 16-bit result may then be off by one unit of its own.
    atol: float = 0
    in_floats: bool = False  # Integers and bools are taken as float32.
    sums: bool = False  # It rounds many times, so it gets moderate values and an absolute tolerance too.
    native: bool = False  # NumPy gets floats in their own dtype.
    signed_zeros: bool = True
    needs_columns: bool = False  # It raises if N is 0.
    variant: str = ""

    @property
    def name(self):
        return f"{self.op}-{self.variant}" if self.variant else self.op

    def ours(self, x, y, i):
        return _call(self.call or getattr(tw, self.op), x, y, i)

    def expected(self, x, y, i):
        dtype = tw.DataType(x.dtype.name)
        result_float = dtype.numpy if dtype.is_float else np.float32
        # NumPy takes a bool and a Python int to its default integer, and so do we.
        result_int = np.int32 if dtype is tw.bool_ and self.op not in ("astype", "bitcast") else np.int64
        with np.errstate(all="ignore"):
            if (dtype.is_float and not self.native) or self.in_floats:
                x, y = (each.astype(np.float32).astype(np.float64) for each in (x, y))
            results = [np.asarray(each) for each in as_tuple(_call(self.numpy, x, y, i))]
            narrowed = {np.dtype(np.float64): result_float, np.dtype(np.int64): result_int}
            return [each.astype(narrowed.get(each.dtype, each.dtype)) for each in results]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def _call(function, *arguments):
    count = function.nin if isinstance(function, np.ufunc) else len(inspect.signature(function).parameters)
    return function(*arguments[:count])


def maths(op, numpy, ulps, atol=0):
    return Row(op, numpy, ulps=ulps, atol=atol, in_floats=True)


def erf(x):
    return np.vectorize(math.erf, otypes=[np.float64])(x)


def _same(numpy):
    """NumPy turns some integers and bools into floats where the array API keeps them."""
    return lambda x: numpy(x) if x.dtype.kind == "f" else x


def _power(x, y):
    if x.dtype.kind != "i":
        return np.power(x, y)
    return np.where(y < 0, np.where(np.abs(x) == 1, x ** (y & 1), 0), x ** np.maximum(y, 0))  # As PyTorch has it.


def _total(x):
    return np.int32 if x.dtype.itemsize < 4 else x.dtype


def _order(x, axis=-1, descending=False):
    if not descending:
        return np.argsort(x, axis, kind="stable").astype(np.int32)
    return x.shape[axis] - 1 - np.flip(_order(np.flip(x, axis), axis), axis)


def _top(x, k, largest):
    order = _order(x, descending=largest)[:, :k]
    return np.take_along_axis(x, order, -1), order


def _put(x, y, i):
    result = x.copy()
    np.put_along_axis(result, i, y, -1)
    return result


def _combined_at(ufunc):
    def combined(x, y, i):
        result = x.copy()
        ufunc.at(result, (np.arange(len(x))[:, None], i), y)
        return result

    return combined


def _scatter_by(name):
    return lambda x, y, i: tw.scatter(x, i, y, reduce=name)


def _mean(x, axis, keepdims=False):
    return np.sum(x, axis, keepdims=keepdims) / np.float64(x.size if axis is None else x.shape[axis])


def _variance(x, correction):
    return np.sum((x - _mean(x, -1, True)) ** 2, -1) / np.float64(max(x.shape[-1] - correction, 0))


def _product(a, b):
    return a.astype(np.int32) @ b.astype(np.int32) if a.dtype == np.int8 else a @ b


def _requantised(xp, sums):
    return xp.astype(xp.clip(xp.round(xp.astype(xp.maximum(sums, 0), xp.float32) * (3 / 512)), -128, 127), xp.int8)


def _cast(x, dtype):
    """NumPy's own cast, with saturation where it leaves the result undefined."""
    if x.dtype.kind != "f" or not dtype.is_integer:
        return (x.astype(np.float32) if dtype.is_float else x).astype(dtype.numpy)
    low, high = np.iinfo(dtype.numpy).min, np.iinfo(dtype.numpy).max
    whole = [0 if math.isnan(v) else int(min(max(v, low), high)) for v in x.ravel().tolist()]
    return np.array(whole, dtype.numpy).reshape(x.shape)


def _bits(x):
    """Floats as integers, so that the payload of a NaN counts."""
    if tw.DataType(str(x.dtype)).is_integer:
        return x
    return tw.bitcast(x, f"int{8 * x.dtype.itemsize}") if isinstance(x, tw.Tensor) else x.view(f"i{x.itemsize}")


def _search(unsorted, values, side):
    return tw.searchsorted(unsorted, values, side=side, sorter=tw.argsort(unsorted))


def _window(xp, x):
    ahead = xp.arange(x.shape[1]) - xp.arange(x.shape[0])[:, None]
    return (ahead >= -2) & (ahead < 17)


def _written(empty, y):
    empty[...] = y
    return empty


_ROUNDINGS = {
    "rint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
}
_SIDES = ("left", "right")

ELEMENTWISE = [
    Row("add", np.add),
    Row("subtract", np.subtract, dtypes=NUMBERS),
    Row("multiply", np.multiply),
    maths("divide", np.divide, 0),
    Row("floor_divide", np.floor_divide, dtypes=NUMBERS, ulps=3),
    Row("floor_divide", lambda x: x // 4, lambda x: x // 4, ulps=2, variant="by 4"),
    Row("remainder", np.remainder, dtypes=NUMBERS),
    Row("remainder", lambda x: x % 8, lambda x: x % 8, variant="by 8"),
    Row("gcd", np.gcd, dtypes=INTEGERS),
    Row("pow", _power, dtypes=NUMBERS, ulps=6),
    Row(
        "pow",
        lambda x: tuple(np.power(x, n) for n in (0, 1, 2, 7)),
        lambda x: (x**0, x**1, x**2, x**7),
        ulps=4,
        variant="whole",
    ),
    Row(
        "pow",
        lambda x: (np.sqrt(x), 1 / np.sqrt(x), 1 / x, 1 / (x * x)),
        lambda x: (x**0.5, x**-0.5, x**-1.0, x**-2.0),
        ulps=3,
        in_floats=True,
        variant="roots",
    ),
    Row("negative", np.negative, dtypes=NUMBERS),
    Row("positive", np.positive, dtypes=NUMBERS),
    Row("abs", np.abs),
    Row("real", lambda x: x.real, dtypes=NUMBERS),
    Row("conj", np.conj, dtypes=NUMBERS),
    Row("imag", lambda x: x.imag, dtypes=NUMBERS),
    Row("square", np.square, dtypes=NUMBERS),
    maths("reciprocal", np.reciprocal, 0),
    maths("sqrt", np.sqrt, 0),
    maths("rsqrt", lambda x: 1 / np.sqrt(x), 2),
    maths("hypot", np.hypot, 3),
    Row("maximum", np.maximum, signed_zeros=False),
    Row("minimum", np.minimum, signed_zeros=False),
    Row("fmax", np.fmax, signed_zeros=False),
    Row("fmin", np.fmin, signed_zeros=False),
    Row("floor", _same(np.floor)),
    Row("ceil", _same(np.ceil)),
    Row("trunc", _same(np.trunc)),
    Row("round", _same(np.rint)),
    Row("sign", np.sign, dtypes=NUMBERS, signed_zeros=False),
    maths("signbit", np.signbit, 0),
    maths("copysign", np.copysign, 0),
    Row(
        "nextafter",
        lambda x, y: np.nextafter(*(v.astype(np.float32) if v.dtype.kind in "biu" else v for v in (x, y))),
        native=True,
        signed_zeros=False,
    ),
    Row("isnan", np.isnan),
    Row("isinf", np.isinf),
    Row("isfinite", np.isfinite),
    maths("exp", np.exp, 3),
    maths("exp2", np.exp2, 3),
    maths("expm1", np.expm1, 6),
    maths("log", np.log, 4),
    maths("log1p", np.log1p, 5),
    maths("log2", np.log2, 5),
    maths("log10", np.log10, 6),
    maths("logaddexp", np.logaddexp, 4, atol=2.0**-22),
    maths("sigmoid", lambda x: 1 / (1 + np.exp(-x)), 5, atol=2.0**-126),
    maths("erf", erf, 8),
    maths("erfc", lambda x: np.vectorize(math.erfc, otypes=[np.float64])(x), 10),
    maths("sinh", np.sinh, 6),
    maths("cosh", np.cosh, 5),
    maths("tanh", np.tanh, 7),
    maths("asinh", np.arcsinh, 6),
    maths("acosh", np.arccosh, 6),
    maths("atanh", np.arctanh, 6),
    maths("sin", np.sin, 4),
    maths("cos", np.cos, 4),
    maths("tan", np.tan, 6),
    maths("asin", np.arcsin, 6),
    maths("acos", np.arccos, 6),
    maths("atan", np.arctan, 5),
    maths("atan2", np.arctan2, 5),
    Row("equal", np.equal),
    Row("not_equal", np.not_equal),
    Row("less", np.less),
    Row("less_equal", np.less_equal),
    Row("greater", np.greater),
    Row("greater_equal", np.greater_equal),
    Row("logical_and", np.logical_and),
    Row("logical_or", np.logical_or),
    Row("logical_xor", np.logical_xor),
    Row("logical_not", np.logical_not),
    Row("bitwise_and", np.bitwise_and, dtypes=BITS),
    Row("bitwise_or", np.bitwise_or, dtypes=BITS),
    Row("bitwise_xor", np.bitwise_xor, dtypes=BITS),
    Row("bitwise_invert", np.invert, dtypes=BITS),
    Row("bitwise_left_shift", np.left_shift, dtypes=INTEGERS),
    Row("bitwise_left_shift", lambda x: (x << 3, x << 70), lambda x: (x << 3, x << 70), BITS, variant="constant"),
    Row("bitwise_right_shift", np.right_shift, dtypes=INTEGERS),
    Row("bitwise_right_shift", lambda x: (x >> 3, x >> 70), lambda x: (x >> 3, x >> 70), BITS, variant="constant"),
]

CHOOSING = [
    Row("astype", lambda x: tuple(_cast(x, to) for to in ALL), lambda x: tuple(tw.astype(x, to) for to in ALL)),
    Row(
        "astype",
        lambda x: tuple(_cast(f(x) if x.dtype.kind == "f" else x, tw.int32) for f in _ROUNDINGS.values()),
        lambda x: tuple(tw.astype(x, tw.int32, rounding=mode) for mode in _ROUNDINGS),
        variant="rounded",
    ),
    Row(
        "bitcast",
        lambda x: tuple(_bits(x[:, : x.shape[1] // 8 * 8].copy().view(to.numpy)) for to in NUMBERS),
        lambda x: tuple(_bits(tw.bitcast(x[:, : x.shape[1] // 8 * 8], to)) for to in NUMBERS),
        native=True,
    ),
    Row("where", lambda x, y, i: np.where(i < 0, x, y), lambda x, y, i: tw.where(i < 0, x, y)),
    Row(
        "where",
        lambda x, y: np.where(_window(np, x) ^ (x < y), x, y),
        lambda x, y: tw.where(_window(tw, x) ^ (x < y), x, y),
        variant="window",
    ),
    Row("clip", lambda x, y: np.clip(x, y, True), lambda x, y: tw.clip(x, y, True), signed_zeros=False),
    Row("tril", lambda x: np.tril(x, 2), lambda x: tw.tril(x, 2)),
    Row("triu", lambda x: np.triu(x, -1), lambda x: tw.triu(x, k=-1)),
]

CREATION = [
    Row("asarray", lambda x: x, lambda x: tw.asarray(x, copy=True)),
    Row("empty", lambda x, y: y, lambda x, y: _written(tw.empty(x.shape, x.dtype), y)),
    Row("empty_like", lambda x, y: y, lambda x, y: _written(tw.empty_like(x), y)),
    Row("zeros", lambda x: np.zeros(x.shape, x.dtype), lambda x: tw.zeros(x.shape, x.dtype)),
    Row("ones", lambda x: np.ones(x.shape, x.dtype), lambda x: tw.ones(x.shape, dtype=x.dtype)),
    Row("full", lambda x: np.full(x.shape, len(x), x.dtype), lambda x: tw.full(x.shape, x.shape[0], x.dtype)),
    Row("zeros_like", lambda x: np.zeros_like(x), lambda x: tw.zeros_like(x)),
    Row("ones_like", lambda x: np.ones_like(x), lambda x: tw.ones_like(x)),
    Row("full_like", lambda x: np.full_like(x, 7), lambda x: tw.full_like(x, 7)),
    Row(
        "arange",
        lambda x: (np.arange(x.shape[1], dtype=x.dtype), np.arange(x.shape[1], 2, -3).astype(x.dtype)),
        lambda x: (tw.arange(x.shape[1], dtype=x.dtype), tw.arange(x.shape[1], 2, -3, dtype=x.dtype)),
        NUMBERS,
    ),
    Row(
        "linspace",
        lambda x: np.linspace(1, 3, x.shape[1]),
        lambda x: tw.linspace(1, 3, x.shape[1], x.dtype if x.dtype.is_float else None),
        ulps=2,
    ),
    Row("eye", lambda x: np.eye(*x.shape, k=1, dtype=x.dtype), lambda x: tw.eye(*x.shape, k=1, dtype=x.dtype)),
]

REDUCTIONS = [
    Row(
        "sum",
        lambda x: tuple(np.sum(x, axis, _total(x)) for axis in (0, 1, None)),
        lambda x: tuple(tw.sum(x, axis=axis) for axis in (0, 1, None)),
        sums=True,
    ),
    Row(
        "prod",
        lambda x: (np.prod(x, 0, _total(x)), np.prod(x, -1, _total(x), keepdims=True)),
        lambda x: (tw.prod(x, axis=0), tw.prod(x, axis=-1, keepdims=True)),
        eager_only=(tw.int64,),
        sums=True,
    ),
    Row(
        "mean",
        lambda x: (_mean(x, 0), _mean(x, 1, True)),
        lambda x: (tw.mean(x, axis=0), tw.mean(x, axis=1, keepdims=True)),
        in_floats=True,
        sums=True,
    ),
    Row("var", lambda x: _variance(x, 1), lambda x: tw.var(x, axis=-1, correction=1), in_floats=True, sums=True),
    Row("std", lambda x: np.sqrt(_variance(x, 0)), lambda x: tw.std(x, axis=-1), in_floats=True, sums=True),
    Row("max", lambda x: np.max(x, 1), lambda x: tw.max(x, axis=1), signed_zeros=False, needs_columns=True),
    Row("max", lambda x: np.max(x, 0, initial=1), lambda x: tw.max(x, axis=0, initial=1), variant="initial"),
    Row("min", lambda x: np.min(x.T, 0), lambda x: tw.min(x.T, axis=0), signed_zeros=False, needs_columns=True),
    Row("argmax", lambda x: np.argmax(x, 1).astype(np.int32), lambda x: tw.argmax(x, axis=1), needs_columns=True),
    Row("argmin", lambda x: np.argmin(x.T, 0).astype(np.int32), lambda x: tw.argmin(x.T, axis=0), needs_columns=True),
    Row(
        "argmax",
        lambda x, y: tuple(np.argmax(v, 1).astype(np.int32) for v in (np.minimum(x, True), x < y)),
        lambda x, y: tuple(tw.argmax(v, axis=1) for v in (tw.minimum(x, True), x < y)),
        needs_columns=True,
        variant="ties",
    ),
    Row("any", lambda x: (np.any(x, 0), np.any(x, 1)), lambda x: (tw.any(x, axis=0), tw.any(x, axis=1))),
    Row("all", lambda x: (np.all(x, 1), np.all(x)), lambda x: (tw.all(x, axis=1), tw.all(x))),
    Row("count_nonzero", lambda x: np.count_nonzero(x, 1).astype(np.int32), lambda x: tw.count_nonzero(x, axis=1)),
    Row(
        "cumulative_sum",
        lambda x: (np.cumsum(x, 0, _total(x)), np.cumulative_sum(x, axis=1, dtype=_total(x), include_initial=True)),
        lambda x: (tw.cumulative_sum(x, axis=0), tw.cumulative_sum(x, axis=1, include_initial=True)),
        sums=True,
    ),
    Row(
        "cumulative_prod",
        lambda x: np.cumulative_prod(x, axis=0, dtype=_total(x), include_initial=True),
        lambda x: tw.cumulative_prod(x, axis=0, include_initial=True),
        sums=True,
    ),
    Row(
        "cumulative_max",
        lambda x: np.maximum.accumulate(x, 1),
        lambda x: tw.cumulative_max(x, axis=1),
        signed_zeros=False,
    ),
    Row("cumulative_min", lambda x: np.minimum.accumulate(x, 0), lambda x: tw.cumulative_min(x, 0), signed_zeros=False),
    Row("diff", lambda x: np.diff(x), lambda x: tw.diff(x)),
]

MOVING = [
    Row(
        "concat",
        lambda x, y: (np.concat([x, y]), np.concat([x, y[:, :3], x], axis=1)),
        lambda x, y: (tw.concat([x, y]), tw.concat([x, y[:, :3], x], axis=1)),
    ),
    Row("stack", lambda x, y: np.stack([x, y], -1), lambda x, y: tw.stack([x, y], axis=-1)),
    Row("unstack", lambda x, y: (x, y), lambda x, y: tw.unstack(tw.stack([x, y], axis=1), axis=1)),
    Row(
        "pad",
        lambda x: np.pad(x, [(1, 0), (2, 3)], constant_values=1),
        lambda x: tw.pad(x, [(1, 0), (2, 3)], constant_values=1),
    ),
    Row(
        "pad",
        lambda x: np.pad(x, [(1, 0), (2, 3)], "edge") if x.size else x,
        lambda x: tw.pad(x, [(1, 0), (2, 3)], mode="edge") if x.size else x,
        variant="edge",
    ),
    Row("roll", lambda x: np.roll(x, (2, -3), (0, 1)), lambda x: tw.roll(x, (2, -3), axis=(0, 1))),
    Row("tile", lambda x: np.tile(x, (2, 1, 3)), lambda x: tw.tile(x, (2, 1, 3))),
    Row("repeat", lambda x: np.repeat(x, 3, 1), lambda x: tw.repeat(x, 3, axis=1)),
    Row("take", lambda x, y, i: np.take(x, i[:2], 1), lambda x, y, i: tw.take(x, i[:2], axis=1)),
    Row("take_along_axis", lambda x, y, i: np.take_along_axis(x, i, 1), lambda x, y, i: tw.take_along_axis(x, i)),
    Row("scatter", _put, lambda x, y, i: tw.scatter(x, i, y)),
    Row("scatter_add", _combined_at(np.add), lambda x, y, i: tw.scatter_add(x, i, y), NUMBERS, sums=True),
    *(
        Row(
            "scatter",
            _combined_at(ufunc),
            _scatter_by(name),
            NUMBERS,
            sums=name == "multiply",
            signed_zeros=False,
            variant=name,
        )
        for name, ufunc in (("multiply", np.multiply), ("max", np.maximum), ("min", np.minimum))
    ),
    Row("argsort", lambda x: _order(x, descending=True), lambda x: tw.argsort(x, descending=True)),
    Row("sort", lambda x: np.sort(x, 0, kind="stable"), lambda x: tw.sort(x, axis=0)),
    Row("topk", lambda x: _top(x, 5, True), lambda x: tw.topk(x, tw.minimum(5, x.shape[1]))),
    Row(
        "searchsorted",
        lambda x, y: tuple(np.searchsorted(np.sort(x[:1], None), y, side).astype(np.int32) for side in _SIDES),
        lambda x, y: tuple(_search(x[:1].reshape(x[:1].size), y, side) for side in _SIDES),
    ),
    Row("isin", lambda x, y: np.isin(x, y[:2, :9]), lambda x, y: tw.isin(x, y[:2, :9])),
    Row("matmul", lambda x, y: _product(x, y.T), lambda x, y: tw.matmul(x, y.T), sums=True),
    Row(
        "matmul",
        lambda x, y: _product(np.stack([x.T, y.T])[:, None], np.stack([y, x, y])),
        lambda x, y: tw.stack([x.T, y.T])[:, None] @ tw.stack([y, x, y]),
        sums=True,
        variant="batched",
    ),
    Row(
        "matmul",
        lambda x, y: _requantised(np, _product(*(_cast(each, tw.int8) for each in (x, y.T)))),
        lambda x, y: _requantised(tw, x.astype(tw.int8) @ y.T.astype(tw.int8)),
        variant="requantised",
    ),
]

TESTED_ELSEWHERE = {"einsum", "tensordot", "vecdot", "random_normal", "random_uniform", "meshgrid", "nonzero"}
TESTED_ELSEWHERE |= {"unique_all", "unique_counts", "unique_inverse", "unique_values"}

ROWS = ELEMENTWISE + CHOOSING + CREATION + REDUCTIONS + MOVING
