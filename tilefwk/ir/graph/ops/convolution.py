"""Convolution, which the cube computes without making its patches in GM."""

from __future__ import annotations

import numpy as np

from tilefwk.dtypes import Array, DataType, float32
from tilefwk.errors import ShapeError
from tilefwk.frozen import frozen
from tilefwk.ir.common import Dims, TensorType
from tilefwk.ir.graph.ops.base import FLOATS, Op, check_dtype, check_shapes, numbers
from tilefwk.ir.graph.ops.index_maps import Flip, IndexMap, Permute, Reshape
from tilefwk.symbolic import maximum, product


@frozen
class Convolve(Op):
    """Images [N, C, *space] by filters [O, C / groups, *window], plus an optional [O] bias in float32, as in PyTorch.

    `before` and `after` count the zeros around the image, and crop it where they are negative. If `transposed`, the
    filters are [C, O / groups, *window], and those count what is cut from the result instead.
    """

    dtype: DataType
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]
    groups: int = 1
    transposed: bool = False
    relu: bool = False  # On the way out of the cube, which may make 0 of NaN.

    def space(self, image: Dims, window: Dims) -> Dims:
        """The result's. An axis that has no room for the window comes out below 1."""
        spans = (
            ((size - 1) * dilation + 1 - before - after)
            for size, dilation, before, after in zip(window, self.dilations, self.before, self.after, strict=True)
        )
        return tuple(
            (length - 1) * stride + span if self.transposed else (length - span) // stride + 1
            for length, stride, span in zip(image, self.strides, spans, strict=True)
        )

    def mirroring(self, filters: Dims) -> list[IndexMap]:
        """What makes the filters of a transpose, which have that shape, into those of an ordinary convolution."""
        (channels, outputs, *window), groups = filters, self.groups
        grouped, joined = (groups, channels // groups, outputs, product(window)), (groups * outputs, channels // groups)
        return [Reshape(grouped), Flip((3,)), Permute((0, 2, 1, 3)), Reshape((*joined, *window))]

    def infer(self, *inputs: TensorType) -> TensorType:
        image, filters, *bias = inputs
        rank = len(self.strides)
        check_dtype("a convolution", image.dtype, *FLOATS)
        check_dtype("a convolution", filters.dtype, image.dtype)
        check_dtype("the result of a convolution", self.dtype, *FLOATS)
        ranks = {len(image.shape) - 2, len(filters.shape) - 2, *map(len, (self.dilations, self.before, self.after))}
        if ranks != {rank} or not 1 <= rank <= 3 or len(bias) > 1:
            raise ShapeError("a convolution takes images, filters, settings for 1 to 3 axes and at most one bias")
        (batch, _, *space), (first, second, *window) = image.shape, filters.shape
        counts = *window, *self.strides, *self.dilations, self.groups
        if not all(isinstance(count, int) and count > 0 for count in counts):
            raise ShapeError("a convolution's window, strides, dilations and groups must be positive constants")
        channels, outputs = (first, second * self.groups) if self.transposed else (second * self.groups, first)
        check_shapes("a convolution's channels", image.shape[1:2], (channels,))
        for row in bias:
            check_dtype("a bias", row.dtype, float32)
            check_shapes("a bias", row.shape, (outputs,))
        counts = self.space(tuple(space), tuple(window))
        return TensorType(self.dtype, (batch, outputs, *(maximum(0, count) for count in counts)))

    def reference(self, *inputs: Array) -> Array:
        image, filters, *bias = (each.astype(np.float32) for each in inputs)
        (batch, channels, *space), (first, second, *window) = image.shape, filters.shape
        counts = [max(0, count) for count in numbers(self.space(tuple(space), tuple(window)))]
        image = image.reshape(batch, self.groups, channels // self.groups, *space)
        filters = filters.reshape(self.groups, first // self.groups, second, *window)
        filters = filters.swapaxes(1, 2) if self.transposed else filters
        total = np.zeros((batch, *filters.shape[:2], *counts), np.float32)
        # One side is walked a step at a time, and the other a stride at a time.
        sides = (space, counts) if self.transposed else (counts, space)
        with np.errstate(all="ignore"):
            for tap in np.ndindex(*window):
                near, far = zip(*map(_overlap, *sides, tap, self.strides, self.dilations, self.before), strict=True)
                read, written = (near, far) if self.transposed else (far, near)
                pixels, weights = image[(..., *read)], filters[(..., *tap)]
                total[(..., *written)] += np.einsum("ngc...,goc->ngo...", pixels, weights, optimize=True)
            result: Array = total.reshape(batch, self.groups * filters.shape[1], *counts)
            result = sum((row.reshape(-1, *[1] * len(space)) for row in bias), result)
            return (np.where(result > 0, result, 0) if self.relu else result).astype(self.dtype.numpy)


def _overlap(near: int, far: int, tap: int, stride: int, dilation: int, before: int) -> tuple[slice, slice]:
    """The indices i below `near` for which j = i * stride + tap * dilation - before is below `far`, and those j."""
    shift = tap * dilation - before
    start = max(0, -(shift // stride))
    stop = max(start, min(near, -((shift - far) // stride)))
    return slice(start, stop), slice(start * stride + shift, stop * stride + shift, stride)
