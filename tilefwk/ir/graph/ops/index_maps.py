"""Each element of the result is an element of the input, so these fold into strided accesses."""

from __future__ import annotations

from abc import abstractmethod
from types import EllipsisType

import numpy as np

from tilefwk.dtypes import Array, as_dtype, bfloat16, float16, float32, int16, int32
from tilefwk.errors import ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType, exactly
from tilefwk.ir.graph.ops.base import Op, check_axes, check_dtype, check_shapes, numbers
from tilefwk.numerics import fill
from tilefwk.symbolic import Expr, product

PADDED = (float16, bfloat16, float32, int16, int32)  # The dtypes that the vector unit can fill a tile with.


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
            return np.zeros(numbers(self.extents), inputs[0].dtype)
        return inputs[0][self.key()]

    def slices(self) -> list[slice]:
        axes = zip(numbers(self.starts), numbers(self.extents), self.steps, strict=True)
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
        check_shapes("broadcast", source.shape, kept)
        return TensorType(source.dtype, self.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.broadcast_to(inputs[0], numbers(self.shape))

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
        return inputs[0].reshape(numbers(self.shape))

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims] | None:
        runs: list[tuple[Expr, Expr]] = []  # The extent and stride of each evenly strided run of axes, inner first.
        for extent, stride in reversed(list(zip(shape, strides, strict=True))):
            if runs and runs[-1][0] * runs[-1][1] == stride:
                runs[-1] = (runs[-1][0] * extent, runs[-1][1])
            elif extent != 1:
                runs.append((extent, stride))
        # The new axes, inner first, must use up each run exactly: none can step from one run into the next.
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
    """DMA cannot step backwards, so only a vector stage reads through this one."""

    axes: tuple[int, ...]

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_axes("flip", self.axes, source.shape)
        return TensorType(source.dtype, source.shape)

    def reference(self, *inputs: Array) -> Array:
        return np.asarray(np.flip(inputs[0], self.axes))

    def restride(self, shape: Dims, strides: Dims) -> tuple[Expr, Dims]:
        offset = sum((shape[axis] - 1) * strides[axis] for axis in self.axes)
        return offset, tuple(-stride if axis in self.axes else stride for axis, stride in enumerate(strides))


@frozen
class Pad(Op):
    """The input with margins around it, which hold `value`, or the nearest element if that is None."""

    before: Dims
    after: Dims
    value: int | float | None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pad) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self._key())

    def _key(self) -> tuple[object, ...]:
        return self.before, self.after, exactly(self.value)

    def infer(self, *inputs: TensorType) -> TensorType:
        (source,) = inputs
        check_dtype("pad", source.dtype, *PADDED)
        if {len(self.before), len(self.after)} != {len(source.shape)}:
            raise ShapeError(f"padding of rank {len(source.shape)} needs two margins for each axis")
        return TensorType(source.dtype, tuple(map(sum, zip(self.before, source.shape, self.after, strict=True))))

    def reference(self, *inputs: Array) -> Array:
        (source,), margins = inputs, list(zip(numbers(self.before), numbers(self.after), strict=True))
        if self.value is None:
            return np.pad(source, margins, "edge") if margins else source
        shape = tuple(before + size + after for size, (before, after) in zip(source.shape, margins, strict=True))
        return Update(self.before, (1,) * source.ndim).reference(
            fill(shape, self.value, as_dtype(source.dtype)), source
        )


@frozen
class Update(Op):
    """The first input with the second, of the same rank, written over it from `starts` by positive `steps`."""

    starts: Dims
    steps: tuple[int, ...]

    def window(self, extents: Dims) -> Slice:
        return Slice(self.starts, extents, self.steps)

    def infer(self, *inputs: TensorType) -> TensorType:
        base, piece = inputs
        check_dtype("an update", piece.dtype, base.dtype)
        self.window(piece.shape).infer(base)
        return TensorType(base.dtype, base.shape)

    def reference(self, *inputs: Array) -> Array:
        base, piece = inputs
        result = base.copy()
        if piece.size:
            result[self.window(piece.shape).key()] = piece
        return result
