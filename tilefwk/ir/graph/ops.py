"""The graph's primitive ops. Each record holds its type rule and its NumPy reference.

Nothing here broadcasts or promotes by itself, and sizes that must agree are taken from the first input: whoever builds
the graph adds the guards. Everything else, tanh or attention alike, is written in terms of these.
"""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import EllipsisType
from typing import Any

import numpy as np

from tilefwk.dtypes import Array, DataType, accumulator_of, bfloat16, bool_, float16, float32, int8, int32, int64
from tilefwk.errors import BoundsError, DTypeError, ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, Scalar, TensorType, exactly
from tilefwk.numerics import Rounding, cast, fill, widen
from tilefwk.symbolic import Expr, product


@frozen
class Op(ABC):
    @abstractmethod
    def infer(self, *inputs: TensorType) -> TensorType:
        """The result's type. Raises for inputs that can never be right."""

    @abstractmethod
    def reference(self, *inputs: Array) -> Array:
        """The result, on logical (never NZ-packed) arrays, for an op whose expressions are all numbers."""


def _numbers(dims: Dims) -> tuple[int, ...]:
    assert all(isinstance(dim, int) for dim in dims)
    return dims  # type: ignore[return-value]


def _check_shapes(what: str, first: Dims, second: Dims) -> None:
    pairs = zip(first, second, strict=False)
    if len(first) != len(second) or any(a != b and isinstance(a - b, int) for a, b in pairs):
        raise ShapeError(f"{what} needs matching sizes, but got {list(first)} and {list(second)}")


def _check_dtype(what: str, dtype: DataType, *allowed: DataType) -> None:
    if dtype not in allowed:
        raise DTypeError(f"{what} takes {' or '.join(map(str, allowed))}, not {dtype}; convert with astype")


def _check_axes(what: str, axes: tuple[int, ...], shape: Dims) -> None:
    if len(set(axes)) != len(axes) or any(not 0 <= axis < len(shape) for axis in axes):
        raise ShapeError(f"{what} got axes {list(axes)} for a tensor of rank {len(shape)}")


FLOATS = tuple(dtype for dtype in DataType if dtype.is_float)
INTEGERS = tuple(dtype for dtype in DataType if dtype.is_integer)
NUMBERS = INTEGERS + FLOATS
ANY = tuple(DataType)


# Sources


@frozen
class Full(Op):
    dtype: DataType
    shape: Dims
    value: Scalar

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Full) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.dtype, self.shape, exactly(self.value)

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        assert isinstance(self.value, int | float)
        return fill(_numbers(self.shape), self.value, self.dtype)


@frozen
class Empty(Op):
    """Elements that may not be read until an Update or a Scatter has replaced them."""

    dtype: DataType
    shape: Dims

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.zeros(_numbers(self.shape), self.dtype.numpy)


@frozen
class Iota(Op):
    """The int32 values 0, 1, ..., length - 1."""

    length: Expr

    def infer(self, *inputs: TensorType) -> TensorType:
        return TensorType(int32, (self.length,))

    def reference(self, *inputs: Array) -> Array:
        return np.arange(*_numbers((self.length,)), dtype=np.int32)


# Elementwise


@frozen
class Function:
    """An elementwise primitive. Integers wrap around, and NaN propagates."""

    numpy: Callable[..., Array]
    arity: int
    dtypes: tuple[DataType, ...]
    is_predicate: bool = False


FUNCTIONS = {
    "add": Function(np.add, 2, NUMBERS),
    "subtract": Function(np.subtract, 2, NUMBERS),
    "multiply": Function(np.multiply, 2, NUMBERS),
    "divide": Function(np.divide, 2, FLOATS),
    "maximum": Function(np.maximum, 2, ANY),
    "minimum": Function(np.minimum, 2, ANY),
    "abs": Function(np.abs, 1, NUMBERS),
    "exp": Function(np.exp, 1, FLOATS),
    "log": Function(np.log, 1, FLOATS),
    "sqrt": Function(np.sqrt, 1, FLOATS),
    "floor": Function(np.floor, 1, FLOATS),
    "ceil": Function(np.ceil, 1, FLOATS),
    "trunc": Function(np.trunc, 1, FLOATS),
    "round": Function(np.rint, 1, FLOATS),
    # These never give -0.0. Nor does the vector unit's rounding, so they are cheaper.
    "floor_plus_zero": Function(lambda x: np.floor(x) + x.dtype.type(0), 1, FLOATS),
    "trunc_plus_zero": Function(lambda x: np.trunc(x) + x.dtype.type(0), 1, FLOATS),
    "round_plus_zero": Function(lambda x: np.rint(x) + x.dtype.type(0), 1, FLOATS),
    "less": Function(np.less, 2, ANY, is_predicate=True),
    "less_equal": Function(np.less_equal, 2, ANY, is_predicate=True),
    "equal": Function(np.equal, 2, ANY, is_predicate=True),
    "not_equal": Function(np.not_equal, 2, ANY, is_predicate=True),
    "and": Function(np.bitwise_and, 2, (bool_, *INTEGERS)),
    "or": Function(np.bitwise_or, 2, (bool_, *INTEGERS)),
    "xor": Function(np.bitwise_xor, 2, (bool_, *INTEGERS)),
    "shift_left": Function(np.left_shift, 2, INTEGERS),  # Both shifts need an amount from 0 to the width less one.
    "shift_right": Function(np.right_shift, 2, INTEGERS),
}


@frozen
class Map(Op):
    """One of FUNCTIONS, on inputs of one dtype and shape."""

    function: str

    def infer(self, *inputs: TensorType) -> TensorType:
        record, first = FUNCTIONS[self.function], inputs[0]
        if len(inputs) != record.arity:
            raise ShapeError(f"{self.function} takes {record.arity} inputs, not {len(inputs)}")
        _check_dtype(self.function, first.dtype, *record.dtypes)
        for other in inputs[1:]:
            _check_dtype(self.function, other.dtype, first.dtype)
            _check_shapes(self.function, first.shape, other.shape)
        return TensorType(bool_ if record.is_predicate else first.dtype, first.shape)

    def reference(self, *inputs: Array) -> Array:
        record = FUNCTIONS[self.function]
        with np.errstate(all="ignore"):
            result = np.asarray(record.numpy(*map(widen, inputs)))
            return result if record.is_predicate else result.astype(inputs[0].dtype, copy=False)


@frozen
class Where(Op):
    def infer(self, *inputs: TensorType) -> TensorType:
        condition, then, otherwise = inputs
        _check_dtype("the condition of where", condition.dtype, bool_)
        _check_dtype("where", otherwise.dtype, then.dtype)
        _check_shapes("where", condition.shape, then.shape)
        _check_shapes("where", condition.shape, otherwise.shape)
        return TensorType(then.dtype, condition.shape)

    def reference(self, *inputs: Array) -> Array:
        condition, then, otherwise = inputs
        return np.where(condition, then, otherwise)


@frozen
class Cast(Op):
    """Convert values, as `numerics.cast` defines."""

    dtype: DataType
    rounding: Rounding | None = None

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        return TensorType(self.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return cast(inputs[0], self.dtype, self.rounding)


@frozen
class Bitcast(Op):
    """The bits of each element as another dtype of the same size."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        _check_dtype("bitcast", self.dtype, *NUMBERS)
        _check_dtype("bitcast", source.dtype, *(each for each in ANY if each.itemsize == self.dtype.itemsize))
        return TensorType(self.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].view(self.dtype.numpy)


@frozen
class Repack(Op):
    """The bytes along the last axis, little-endian, as elements of another size. They must make a whole number."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        _check_dtype("repack", self.dtype, *(each for each in NUMBERS if each.itemsize != source.dtype.itemsize))
        _check_axes("repack", (len(source.shape) - 1,), source.shape)
        *outer, last = source.shape
        return TensorType(self.dtype, (*outer, last * source.dtype.itemsize // self.dtype.itemsize))

    def reference(self, *inputs: Array) -> Array:
        return np.ascontiguousarray(inputs[0]).view(self.dtype.numpy)


# Index maps: each element of the result is an element of the input, so they fold into strided accesses.


@frozen
class IndexMap(Op):
    """`restride` is the lowering rule: where the result lies in memory, given where the input does."""

    @abstractmethod
    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims] | None:
        """The result's offset from the input's, and its strides; None if it needs a copy."""


@frozen
class Slice(IndexMap):
    """`extents` elements from `starts`, by positive `steps`. It is in range unless it is empty."""

    starts: Dims
    extents: Dims
    steps: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        if {len(self.starts), len(self.extents), len(self.steps)} != {len(source.shape)} or min((1, *self.steps)) < 1:
            raise ShapeError(f"a slice of rank {len(source.shape)} needs a start, extent and positive step per axis")
        return TensorType(source.dtype, self.extents)

    def reference(self, *inputs: Array) -> Array:
        if 0 in self.extents:
            return np.zeros(_numbers(self.extents), inputs[0].dtype)
        return inputs[0][self.key()]

    def slices(self) -> list[slice]:
        axes = zip(_numbers(self.starts), _numbers(self.extents), self.steps, strict=True)
        return [slice(start, start + extent * step, step) for start, extent, step in axes]

    def key(self) -> tuple[slice | EllipsisType, ...]:
        """The NumPy index. The ellipsis keeps a result of rank 0 an array."""
        return (*self.slices(), ...)

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims]:
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return offset, tuple(step * stride for step, stride in zip(self.steps, strides, strict=True))


@frozen
class Permute(IndexMap):
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        if sorted(self.axes) != list(range(len(source.shape))):
            raise ShapeError(f"{list(self.axes)} is not an order of the axes of a tensor of rank {len(source.shape)}")
        return TensorType(source.dtype, tuple(source.shape[axis] for axis in self.axes))

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].transpose(self.axes)

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims]:
        return 0, tuple(strides[axis] for axis in self.axes)


@frozen
class Broadcast(IndexMap):
    """Repeat along new leading axes, and along those whose size is the constant 1."""

    shape: Dims

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        aligned = self.shape[max(len(self.shape) - len(source.shape), 0) :]
        kept = tuple(1 if have == 1 else want for have, want in zip(source.shape, aligned, strict=False))
        _check_shapes("broadcast", source.shape, kept)
        return TensorType(source.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], _numbers(self.shape))

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims]:
        kept = tuple(0 if extent == 1 else stride for extent, stride in zip(shape, strides, strict=True))
        return 0, (0,) * (len(self.shape) - len(shape)) + kept


@frozen
class Reshape(IndexMap):
    shape: Dims

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        gap = product(source.shape) - product(self.shape)
        if isinstance(gap, int) and gap != 0:
            raise ShapeError(f"cannot reshape {list(source.shape)} to {list(self.shape)}: the element counts differ")
        return TensorType(source.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        return inputs[0].reshape(_numbers(self.shape))

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims] | None:
        runs: list[tuple[Expr, Expr]] = []  # Evenly strided stretches of the input, innermost first.
        for extent, stride in reversed(list(zip(shape, strides, strict=True))):
            if runs and runs[-1][0] * runs[-1][1] == stride:
                runs[-1] = (runs[-1][0] * extent, runs[-1][1])
            elif extent != 1:
                runs.append((extent, stride))
        result: list[Expr] = []
        covered: Expr = 1
        for extent in reversed(self.shape):
            result.append(runs[0][1] * covered if runs else 1)
            covered = covered * extent
            if len(runs) > 1 and covered == runs[0][0]:
                runs, covered = runs[1:], 1
        return (0, tuple(reversed(result))) if len(runs) <= 1 else None


@frozen
class Flip(IndexMap):
    """DMA cannot step backwards, so the compiler expands this one into copies."""

    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        _check_axes("flip", self.axes, source.shape)
        return TensorType(source.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(np.flip(inputs[0], self.axes))

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims]:
        offset = sum((shape[axis] - 1) * strides[axis] for axis in self.axes)
        return offset, tuple(-stride if axis in self.axes else stride for axis, stride in enumerate(strides))


@frozen
class Update(Op):
    """The first input with the second, of the same rank, written over it from `starts` by positive `steps`."""

    starts: Dims
    steps: tuple[int, ...]

    def window(self, extents: Dims) -> Slice:
        return Slice(self.starts, extents, self.steps)

    def infer(self, *inputs: TensorType) -> TensorType:
        base, piece = inputs
        _check_dtype("an update", piece.dtype, base.dtype)
        self.window(piece.shape).infer(base)
        return TensorType(base.dtype, base.shape)

    def reference(self, *inputs: Array) -> Array:
        base, piece = inputs
        result = base.copy()
        if piece.size:
            result[self.window(piece.shape).key()] = piece
        return result


# Ops along axes


class Reduction(enum.Enum):
    """The value is the elementwise function that combines two partial results."""

    SUM = "add"
    PROD = "multiply"
    MAX = "maximum"
    MIN = "minimum"

    def identity(self, dtype: DataType) -> int | float:
        if self in (Reduction.SUM, Reduction.PROD):
            return int(self is Reduction.PROD)
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            return int(limits.min if self is Reduction.MAX else limits.max)
        if dtype is bool_:
            return int(self is Reduction.MIN)
        return float("-inf" if self is Reduction.MAX else "inf")


@frozen
class Reduce(Op):
    """Combine along `axes`, which stay with size 1. Floats accumulate in float32; no elements give the identity."""

    kind: Reduction
    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        _check_axes("a reduction", self.axes, source.shape)
        _check_dtype(self.kind.name.lower(), source.dtype, *FUNCTIONS[self.kind.value].dtypes)
        return TensorType(source.dtype, tuple(1 if axis in self.axes else n for axis, n in enumerate(source.shape)))

    def reference(self, *inputs: Array) -> Array:
        (source,) = inputs
        wide = widen(source)
        # NumPy sums pairwise only along contiguous axes; float64 keeps the reference accurate along the others too.
        exact = np.float64 if self.kind is Reduction.SUM and wide.dtype == np.float32 else wide.dtype
        combine: Any = FUNCTIONS[self.kind.value].numpy
        start = self.kind.identity(DataType(wide.dtype.name))
        with np.errstate(all="ignore"):
            total = combine.reduce(wide, self.axes, exact, keepdims=True, initial=start)
            return np.asarray(total).astype(wide.dtype).astype(source.dtype)


@frozen
class Scan(Op):
    """The running total along an axis. A kernel combines the elements in the order of a tree."""

    axis: int
    kind: Reduction = Reduction.SUM

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        _check_axes("a scan", (self.axis,), source.shape)
        _check_dtype("a scan", source.dtype, float32, int32, int64)
        return TensorType(source.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        (source,) = inputs
        with np.errstate(all="ignore"):
            exact = np.float64 if source.dtype == np.float32 else source.dtype
            combine: Any = FUNCTIONS[self.kind.value].numpy
            return np.asarray(combine.accumulate(source, self.axis, exact)).astype(source.dtype)


@frozen
class Argsort(Op):
    """The int32 positions of the `count` least of int32 keys along the last axis, in order. Ties keep their order."""

    count: Expr

    def infer(self, *inputs: TensorType) -> TensorType:
        (keys,) = inputs
        _check_axes("a sort", (len(keys.shape) - 1,), keys.shape)
        _check_dtype("a sort", keys.dtype, int32)
        return TensorType(int32, (*keys.shape[:-1], self.count))

    def reference(self, *inputs: Array) -> Array:
        (count,) = _numbers((self.count,))
        return np.argsort(inputs[0], kind="stable")[..., :count].astype(np.int32)


@frozen
class Matmul(Op):
    """[..., M, K] times [..., K, N], with equal batch axes, plus an optional [N] bias in the accumulator's dtype."""

    dtype: DataType

    def infer(self, *inputs: TensorType) -> TensorType:
        a, b, *bias = inputs
        if len(bias) > 1:
            raise ShapeError(f"matmul takes at most one bias, not {len(bias)}")
        _check_dtype("matmul", a.dtype, float16, bfloat16, float32, int8)
        _check_dtype("matmul", b.dtype, a.dtype)
        _check_dtype(f"the result of a {a.dtype} matmul", self.dtype, *(FLOATS if a.dtype.is_float else (int32,)))
        if min(len(a.shape), len(b.shape)) < 2:
            raise ShapeError(f"matmul needs matrices, but got {list(a.shape)} and {list(b.shape)}")
        _check_shapes("matmul", (*a.shape[:-2], a.shape[-1]), b.shape[:-1])
        for row in bias:
            _check_dtype("a bias", row.dtype, accumulator_of(a.dtype))
            _check_shapes("a bias", row.shape, b.shape[-1:])
        return TensorType(self.dtype, (*a.shape[:-1], b.shape[-1]))

    def reference(self, *inputs: Array) -> Array:
        a, b, *bias = inputs
        # float64 holds every sum of int8 products exactly, and BLAS has no integer matmul.
        wide = np.float32 if self.dtype.is_float else np.float64
        with np.errstate(all="ignore"):
            total: Array = sum(bias, np.matmul(a.astype(wide, copy=False), b.astype(wide, copy=False)))
            return (total if self.dtype.is_float else total.astype(np.int64)).astype(self.dtype.numpy, copy=False)


INDEX_OUT_OF_RANGE = "index {} is out of range for an axis of size {}; clip the indices, or fix their source"


def _checked_key(indices: tuple[Array, ...], shape: tuple[int, ...]) -> tuple[Array, ...]:
    for index, size in zip(indices, shape, strict=False):
        wide = index.astype(np.int64)
        if (outside := wide[(wide < -size) | (wide >= size)]).size:
            raise BoundsError(INDEX_OUT_OF_RANGE.format(outside[0], size))
    return indices


def _indexed_shape(source: TensorType, indices: list[TensorType]) -> Dims:
    if not 0 < len(indices) <= len(source.shape):
        raise ShapeError(f"{len(indices)} index tensors were given for a tensor of rank {len(source.shape)}")
    for index in indices:
        _check_dtype("an index", index.dtype, *INTEGERS)
        _check_shapes("indexing", indices[0].shape, index.shape)
    return (*indices[0].shape, *source.shape[len(indices) :])


@frozen
class Gather(Op):
    """`source[i, j, ...]`, for index tensors of one shape on the leading axes. Negative indices count from the end."""

    def infer(self, *inputs: TensorType) -> TensorType:
        source, *indices = inputs
        return TensorType(source.dtype, _indexed_shape(source, indices))

    def reference(self, *inputs: Array) -> Array:
        return np.array(inputs[0][_checked_key(inputs[1:], inputs[0].shape)])


@frozen
class Scatter(Op):
    """`base[i, j, ...] = values`, or `+=`, one index after another. The inputs are base, values and the indices."""

    accumulate: bool = False

    def infer(self, *inputs: TensorType) -> TensorType:
        base, values, *indices = inputs
        _check_dtype("scatter", values.dtype, base.dtype)
        _check_shapes("scatter", _indexed_shape(base, indices), values.shape)
        if self.accumulate:
            _check_dtype("scatter_add", base.dtype, *NUMBERS)
        return TensorType(base.dtype, base.shape)

    def reference(self, *inputs: Array) -> Array:
        base, values = inputs[:2]
        result, key = base.copy(), _checked_key(inputs[2:], base.shape)
        if self.accumulate:
            with np.errstate(all="ignore"):
                np.add.at(result, key, values)
        else:
            result[tuple(index.reshape(-1) for index in key)] = values.reshape(key[0].size, *base.shape[len(key) :])
        return result


OPS: dict[str, type[Op]] = {
    op.__name__.lower(): op
    for op in (
        *(Full, Empty, Iota, Map, Where, Cast, Bitcast, Repack),
        *(Slice, Permute, Broadcast, Reshape, Flip, Update),
        *(Reduce, Scan, Argsort, Matmul, Gather, Scatter),
    )
}
