"""Follow one axis of a tensor through the stages that pass it on, where a stage may take several indices at a time.

    vector [C, 8, W]: t[c, h, w] = f(x[c, h, w])                       rows 4 to 8 of t
    vector [C, 4, W]: y[c, h, w] = t[c, 2 h, w] + t[c, 2 h + 1, w]     give rows 2 to 4 of y

Strides and sizes may be multiples of an unknown count, such as that of the images, which is at least 1.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from tilefwk.ir import schedule as s
from tilefwk.ir.common import Dims
from tilefwk.symbolic import Expr, Facts, all_of, less, minimum, symbols_in, terms_of


def _divmod(value: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Term by term. The remainder is below the divisor if they are numbers, and otherwise has to be proved so."""
    (factor, unknown), *others = list(terms_of(divisor)) or [(0, 1)]
    if others or not factor:
        return 0, value
    quotient = sum(k // factor * (term // unknown) for k, term in terms_of(value) if unknown in (1, term))
    return quotient, value - quotient * divisor


def _is_less(a: Expr, b: Expr) -> bool:
    if isinstance(gap := b - a, int):
        return gap > 0
    return Facts().assume(all_of(*(less(0, count) for count in symbols_in(gap)))).proves(less(0, gap))


def _extents_within(stage: s.VectorStage, access: s.Access) -> Dims | None:
    """Those that the access has inside its tensor, if all that it is padded with comes after that."""
    extents = list(stage.extents)
    for coordinate in access.coordinates:
        if coordinate.size is not None:
            if coordinate.offset != 0 or [step for step in coordinate.strides if step != 0] != [1]:
                return None
            axis = coordinate.strides.index(1)
            extents[axis] = minimum(extents[axis], coordinate.size)
    return tuple(extents)


class Dimension(NamedTuple):
    """An axis of a buffer: `size` slices that are `pitch` elements apart. Other axes lie within a slice, or beyond."""

    pitch: Expr
    size: Expr

    @property
    def period(self) -> Expr:
        """The elements after which its index starts again."""
        return self.pitch * self.size

    def walked_by(self, stage: s.VectorStage, access: s.Access) -> tuple[int, int] | None:
        """The axis of the stage whose indices each keep to slices of their own, and how many slices that is."""
        extents, start = _extents_within(stage, access), _divmod(access.offset, self.period)[1]
        if extents is None or not access.is_plain or not _is_less(0, self.pitch) or not _is_less(-1, start):
            return None
        moving = {axis: step for axis, step in enumerate(access.strides) if _divmod(step, self.period)[1] != 0}
        last = start + sum((extents[axis] - 1) * step for axis, step in moving.items())
        for axis, step in moving.items():
            (slices, rest), reach = _divmod(step, self.pitch), last - (extents[axis] - 1) * step
            is_apart = rest == 0 and _is_less(reach, step) and _is_less(last, self.period)
            if is_apart and isinstance(slices, int) and extents[axis] == stage.extents[axis]:
                return axis, slices
        return None

    def separating(self, stage: s.VectorStage, buffer: str) -> s.VectorStage:
        """The stage, with any axis that runs on from within a slice of the buffer, or from the last, split in two."""
        for border in (self.pitch, self.period):
            strides = next(access.strides for access in stage.footprints if access.buffer == buffer)
            for axis, (extent, stride) in enumerate(zip(stage.extents, strides, strict=True)):
                length, rest = _divmod(border, stride)
                count, left_over = _divmod(extent, length)
                if rest == left_over == 0 and _is_less(0, stride) and 1 not in (length, count):
                    stage = _with_axis_split(stage, axis, count, length)
                    break
        return stage


def _with_axis_split(stage: s.VectorStage, axis: int, count: Expr, length: Expr) -> s.VectorStage:
    def split(dims: Dims, outer: Expr, inner: Expr) -> Dims:
        return *dims[:axis], outer, inner, *dims[axis + 1 :]

    extents = split(stage.extents, count, length)
    inner = (new for new in range(len(extents)) if new - (new > axis) in stage.inner)
    return stage.reindexed(extents, inner, lambda strides: split(strides, strides[axis] * length, strides[axis]))


class Excerpt(NamedTuple):
    """A buffer that holds only some slices of another, along each of a few of its dimensions."""

    name: str
    kept: tuple[tuple[Dimension, int, Expr], ...]  # For each, the most slices that it holds, and the first of them.

    def distance(self, elements: Expr) -> Expr:
        """What a stride or an offset becomes."""
        periods = [dimension.period for dimension, _, _ in self.kept]

        def depth(kept: tuple[Dimension, int, Expr]) -> int:
            return sum(_divmod(period, kept[0].period)[1] == 0 for period in periods)

        for dimension, most, _ in sorted(self.kept, key=depth):  # The outermost first.
            turns, rest = _divmod(elements, dimension.period)
            elements = turns * dimension.pitch * most + rest
        return elements

    @property
    def origin(self) -> Expr:
        return sum(first * self.distance(dimension.pitch) for dimension, _, first in self.kept)

    def holding(self, access: s.Access) -> s.Access:
        """For an access that has yet to be moved to a part's first index."""
        strides: Iterable[Expr] = map(self.distance, access.strides)
        coordinates = tuple(replace(each, pitch=self.distance(each.pitch)) for each in access.coordinates)
        offset = self.distance(access.offset) - self.origin
        return s.Access(self.name, access.dtype, offset, tuple(strides), coordinates=coordinates, fill=access.fill)
