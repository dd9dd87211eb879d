"""A comparison of two indices on one tile: whether it keeps or hides all of the tile, and otherwise its bits.

The bits are worked out sixteen at a time, and no index is ever made. Along a row the comparison changes once. If that
is k columns into a halfword, with k held between 0 and 16, the halfword is -2**k or its complement:

    row 0    1111 1000 0000 0000   0000 ...         k = 5, 0
    row 1    1111 1100 0000 0000   0000 ...         k = 6, 0
"""

from __future__ import annotations

from dataclasses import replace

from tilefwk.dtypes import DataType, float32, int16, int32
from tilefwk.frozen import frozen
from tilefwk.ir.common import Scalar
from tilefwk.ir.schedule import Ramp
from tilefwk.ir.tile import Tile
from tilefwk.numerics import EXPONENT_BIAS, FRACTION_WIDTH, Rounding
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.frame import TileFrame, Varies
from tilefwk.symbolic import Expr, align_up, all_of, bounds, ceil_div, less, less_equal, maximum, minimum
from tilefwk.target import Space, block_elements
from tilefwk.target.isa.functions import EXACT_PLANE

_HALFWORD = 16
_INT32_END = 1 << 31
_MINUS_ONE = 256 + EXPONENT_BIAS  # The sign and the exponent of that float32. Adding k gives those of -2**k.


@frozen
class Plane:
    """`start + down * row + across * column`, within a tile."""

    start: Expr
    down: int
    across: int

    def __sub__(self, other: Plane) -> Plane:
        return Plane(self.start - other.start, self.down - other.down, self.across - other.across)

    def reach(self, rows: Expr, cols: Expr) -> tuple[Expr, Expr]:
        """Its least and greatest values, which are at corners."""
        spans = (self.down, rows - 1), (self.across, cols - 1)
        return (
            self.start + sum(min(0, step) * span for step, span in spans),
            self.start + sum(max(0, step) * span for step, span in spans),
        )

    def as_row(self) -> Plane:
        """For a tile that holds a column as a row."""
        return Plane(self.start, 0, self.down)


@frozen
class HalfPlane:
    """Where `left < right`."""

    left: Plane
    right: Plane
    varies: Varies
    is_exact: Expr  # Neither side wraps around within the tile.
    keeps_all: Expr
    hides_all: Expr

    @staticmethod
    def of(frame: TileFrame, left: Ramp, right: Ramp) -> HalfPlane:
        varies, axes = frame.varies_with(left.strides) | frame.varies_with(right.strides), frame.axes
        rows = frame.position.along(axes.row).length if Varies.DOWN in varies else 1
        cols = frame.position.along(axes.col).length if Varies.ACROSS in varies else 1
        sides, in_range = list[Plane](), list[Expr]()
        for ramp in (left, right):
            down, across = axes.steps(ramp.strides)
            assert isinstance(down, int) and isinstance(across, int)
            sides.append(side := Plane(ramp.offset + frame.position.offset(ramp.strides), down, across))
            if ramp.dtype is int32:
                low, high = side.reach(rows, cols)
                in_range += less_equal(-_INT32_END, low), less(high, _INT32_END)
        is_exact = frame.builder.let("exact", all_of(*in_range))
        low, high = (sides[1] - sides[0]).reach(rows, cols)
        keeps_all, hides_all = all_of(is_exact, less(0, low)), all_of(is_exact, less_equal(high, 0))
        return HalfPlane(sides[0], sides[1], varies, is_exact, keeps_all, hides_all)

    def select(self, builder: Builder, result: Tile, then: Tile, otherwise: Scalar, negated: bool) -> bool:
        """With no bits, on a chip that has the instruction. False if it cannot. It is right only where `is_exact`."""
        gap = Plane(1, 0, 0) - (self.right - self.left) if negated else self.right - self.left
        far = abs(gap.down) * result.capacity[0] + abs(gap.across) * result.capacity[1] + 1
        can = builder.arch.instructions.takes("select_plane", (result.dtype, then.dtype)) and 2 * far < EXACT_PLANE
        if can:
            start = maximum(-far, minimum(far, gap.start))
            builder.emit("select_plane", result, then, otherwise, start, gap.down, gap.across)
        return can

    def write(self, builder: Builder, mask: Tile, cols: Expr, varies: Varies) -> bool:
        """Write the bits of a tile that `varies` and has `cols` columns. True if they came out inverted."""
        left, right = (side.as_row() if varies is Varies.DOWN else side for side in (self.left, self.right))
        gap = right - left
        is_inverted = gap.across <= 0
        with builder.block() as by_halfwords:
            _write_beyond(builder, mask, gap if is_inverted else Plane(1, 0, 0) - gap, cols)
        with builder.block() as by_elements:
            if self.is_exact != 1:
                _write_wrapped(builder, mask, left, right, cols, is_inverted)
        builder.choose(self.is_exact, by_halfwords, by_elements)
        return is_inverted


def _write_beyond(builder: Builder, mask: Tile, plane: Plane, cols: Expr) -> None:
    """Set the bits at which `plane`, which does not grow along a row, is not above 0."""
    (most_rows, pitch), rows, slope = mask.capacity, mask.valid[0], -plane.across
    pitch //= int16.itemsize
    shape = (1, most_rows * pitch), (1, rows * pitch if most_rows > 1 else ceil_div(cols, _HALFWORD))

    def row(stem: str, dtype: DataType) -> Tile:
        return builder.tile(stem, Space.UB, dtype, *shape)

    # Far from the tile, one distance is as good as another.
    far = abs(plane.down) * most_rows + slope * pitch * _HALFWORD + 1
    start = builder.let("edge", maximum(-far, minimum(far, plane.start)), -far, far)
    scale = 1 if slope else _HALFWORD  # A level row is all on one side.
    counts, back = row("counts", int32), slope * _HALFWORD
    builder.emit("iota", counts, 0)
    if most_rows > 1:
        builder.emit("shrs", down := row("down", int32), counts, pitch.bit_length() - 1)
        builder.emit("muls", down, down, plane.down * scale + back * pitch)
    builder.emit("muls", counts, counts, -back)
    if most_rows > 1:
        builder.emit("add", counts, counts, down)
    builder.emit("adds", counts, counts, start * scale + _MINUS_ONE * max(1, slope))
    as_floats = replace(counts, dtype=float32)
    if slope > 1:  # Nothing divides integers, but floats are exact enough where the quotient matters.
        builder.emit("convert", as_floats, counts, mode=Rounding.RINT.value)
        builder.emit("adds", as_floats, as_floats, -0.5)
        builder.emit("muls", as_floats, as_floats, 1 / slope)
        builder.emit("convert", counts, as_floats, mode=Rounding.CEIL.value)
    builder.emit("maxs", counts, counts, _MINUS_ONE)
    builder.emit("mins", counts, counts, _MINUS_ONE + _HALFWORD)
    builder.emit("shls", counts, counts, FRACTION_WIDTH)
    builder.emit("convert", counts, as_floats, mode=Rounding.RINT.value)
    halfwords = replace(mask, dtype=int16, capacity=shape[0], valid=shape[1])
    builder.emit("convert", halfwords, counts, mode=Rounding.RINT.value)


def _write_wrapped(builder: Builder, mask: Tile, left: Plane, right: Plane, cols: Expr, is_inverted: bool) -> None:
    """Compare the indices themselves. Only an overflow leads here, so it goes a row at a time, which takes no room."""
    capacity = 1, align_up(int(bounds(cols)[1]), block_elements(int32))
    words = 1, mask.nbytes // int32.itemsize
    builder.emit("fill", replace(mask, dtype=int32, capacity=words, valid=words), 0)  # Its life starts before the loop.
    with builder.loop("row", 0, mask.valid[0]) as row:
        a, b = (builder.tile("index", Space.UB, int32, capacity, (1, cols)) for _ in range(2))
        for tile, side in ((a, left), (b, right)):
            builder.emit("iota", tile, 0)
            builder.emit("muls", tile, tile, side.across)
            builder.emit("adds", tile, tile, (side.start + side.down * row + _INT32_END) % (1 << 32) - _INT32_END)
        pitch = mask.capacity[1]
        bits = replace(mask, capacity=(1, pitch), valid=(1, mask.valid[1]), offset=row * pitch)
        builder.emit("min", a, a, b)
        builder.emit("compare", bits, a, b, mode="eq")
    if not is_inverted:
        builder.emit("not", mask, mask)
