"""Follow one axis of a tensor through the stages that pass it on, where a stage may take several indices at a time.

    vector [C, 8, W]: t[c, h, w] = f(x[c, h, w])                       rows 4 to 8 of t
    vector [C, 4, W]: y[c, h, w] = t[c, 2 h, w] + t[c, 2 h + 1, w]     give rows 2 to 4 of y

Strides and sizes are numbers here.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.ir.graph.ops import numbers
from tilefwk.symbolic import Expr


class Dimension(NamedTuple):
    """An axis of a buffer: `size` slices that are `pitch` elements apart. Other axes lie within a slice, or beyond."""

    pitch: int
    size: int

    @property
    def period(self) -> int:
        """The elements after which its index starts again."""
        return self.pitch * self.size

    def walked_by(self, stage: s.VectorStage, access: s.Access) -> tuple[int, int] | None:
        """The axis of the stage whose indices each keep to slices of their own, and how many slices that is."""
        (offset,), extents, strides = numbers((access.offset,)), numbers(stage.extents), numbers(access.strides)
        moving = [axis for axis, stride in enumerate(strides) if stride % self.period != 0]
        if not moving or not access.is_plain or access.is_padded:
            return None
        axis = max(moving, key=strides.__getitem__)
        reach = offset % self.period + sum((extents[other] - 1) * strides[other] for other in moving if other != axis)
        step, last = strides[axis], reach + (extents[axis] - 1) * strides[axis]
        is_apart = step % self.pitch == 0 and reach < step and last < self.period
        return (axis, step // self.pitch) if is_apart and axis not in stage.inner else None

    def separating(self, stage: s.VectorStage, buffer: str) -> s.VectorStage:
        """The stage, with any axis that runs on from within a slice of the buffer, or from the last, split in two."""
        for border in (self.pitch, self.period):
            strides = next(numbers(access.strides) for access in stage.footprints if access.buffer == buffer)
            for axis, (extent, stride) in enumerate(zip(numbers(stage.extents), strides, strict=True)):
                if 0 < stride < border < stride * extent and border % stride == 0 == stride * extent % border:
                    stage = _with_axis_split(stage, axis, border // stride)
                    break
        return stage


def _with_axis_split(stage: s.VectorStage, axis: int, length: int) -> s.VectorStage:
    def split(dims: Dims, outer: Expr, inner: Expr) -> Dims:
        return *dims[:axis], outer, inner, *dims[axis + 1 :]

    extents = split(stage.extents, stage.extents[axis] // length, length)
    inner = (new for new in range(len(extents)) if new - (new > axis) in stage.inner)
    return stage.reindexed(extents, inner, lambda strides: split(strides, strides[axis] * length, strides[axis]))


class Excerpt(NamedTuple):
    """A buffer that holds only some slices of another, along each of a few of its dimensions."""

    name: str
    kept: tuple[tuple[Dimension, int, Expr], ...]  # For each, the most slices that it holds, and the first of them.

    def distance(self, elements: Expr) -> Expr:
        """What a stride or an offset becomes."""
        for dimension, most, _ in sorted(self.kept, key=lambda each: each[0].period, reverse=True):
            elements = elements // dimension.period * dimension.pitch * most + elements % dimension.period
        return elements

    @property
    def origin(self) -> Expr:
        return sum(first * self.distance(dimension.pitch) for dimension, _, first in self.kept)

    def holding(self, access: s.Access) -> s.Access:
        """For an access that has yet to be moved to a part's first index."""
        strides: Iterable[Expr] = map(self.distance, access.strides)
        coordinates = tuple(replace(each, pitch=self.distance(each.pitch)) for each in access.coordinates)
        offset = self.distance(access.offset) - self.origin
        return s.Access(self.name, access.dtype, offset, tuple(strides), coordinates=coordinates)
