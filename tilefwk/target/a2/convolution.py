"""Instructions that take an image through L1 to the cube, and its sums to GM a row of the image at a time.

An image in L1 is a matrix of pixels by channels, in strips of one block that follow each other without a gap. The
vendor calls that NC1HWC0. img2col reads it as a matrix that has a row for each place where the filter stops, and a
block of columns for each strip and tap, in that order.
"""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tilefwk.dtypes import Array, bfloat16, float16, float32
from tilefwk.target.a2.limits import IMG2COL, MAX_DRAINED_COLUMNS, MAX_MATRIX_STRIDE
from tilefwk.target.hardware import BLOCK_BYTES, FRACTAL_ROWS, Layout, Pipe, Space
from tilefwk.target.isa import meanings
from tilefwk.target.isa.record import Cost, Grain, Parameter, Reach, Record, Role, Rule
from tilefwk.target.isa.rules import COLS, ROWS, Operands, capacity_at_most, same_extent, same_extents

_MAX_PIXELS = 16384  # Between two strips of a load.

_FLOATS = float16, bfloat16, float32
_SCALAR = Parameter(Role.SCALAR)


class Sweep(NamedTuple):
    """How the filter moves along one axis of the image. These are img2col's scalars, for its rows and its columns."""

    length: int
    before: int
    after: int
    size: int
    stride: int
    dilation: int

    @property
    def stops(self) -> int:
        return (self.before + self.length + self.after - (self.size - 1) * self.dilation - 1) // self.stride + 1

    def places(self, stops: Array, taps: Array) -> tuple[Array, Array]:
        """Where each tap is at each stop, and whether that is in the image."""
        at = stops[:, None] * self.stride + taps * self.dilation - self.before
        return at, (at >= 0) & (at < self.length)


def _sweeps(scalars: tuple[int, ...]) -> tuple[Sweep, Sweep]:
    return Sweep(*scalars[: len(Sweep._fields)]), Sweep(*scalars[len(Sweep._fields) :])


@lru_cache(1024)
def _sources(first: int, blocks: int, scalars: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The pixel and the strip that each block of the result comes from, and which blocks are padding instead."""
    down, across = _sweeps(scalars)
    row, col = np.divmod(np.arange(down.stops * across.stops), across.stops)
    strip, tap = np.divmod(np.arange(first, first + blocks), down.size * across.size)
    (y, has_y), (x, has_x) = down.places(row, tap // across.size), across.places(col, tap % across.size)
    return ((y * across.length + x) * (has_y & has_x)).astype(np.int32), strip, ~(has_y & has_x)


def _img2col(dst: Array, src: Array, column: int, *scalars: int) -> None:
    width = BLOCK_BYTES // dst.itemsize
    pixel, strip, is_padding = _sources(column // width, dst.shape[1] // width, scalars)
    blocks = src.view(np.dtype((np.void, BLOCK_BYTES)))[pixel, strip]
    blocks[is_padding] = bytes(BLOCK_BYTES)
    dst[...] = blocks.view(dst.dtype)


def _within_the_patches(operands: Operands) -> str | None:
    dst, src, column, *scalars = operands
    down, across = sweeps = _sweeps(tuple(scalars))
    for each in sweeps:
        fields = each.before, each.after, each.size, each.dilation
        if min(each) < 0 or 0 in (each.size, each.stride, each.dilation):
            return f"{each} does not move over an image"
        if max(fields) > IMG2COL.field or each.stride > IMG2COL.stride:
            return f"{each} is past the limits: {IMG2COL.stride} for a stride and {IMG2COL.field} for the others"
    if down.length * across.length != src.valid[0] or down.stops * across.stops != dst.valid[0] or down.stops < 1:
        sizes = f"{down.length} x {across.length} pixels give {down.stops} x {across.stops} patches"
        return f"{sizes}, but the source has {src.valid[0]} rows and the destination {dst.valid[0]}"
    if any(count % FRACTAL_ROWS for count in (column, dst.valid[1], src.valid[1])):
        return f"the channels, the first column and the count of columns must be multiples of {FRACTAL_ROWS}"
    if not 0 <= column <= min(IMG2COL.column, (total := src.valid[1] * down.size * across.size) - dst.valid[1]):
        return f"{dst.valid[1]} columns from {column} leave the patches, which have {total}"
    return None


@lru_cache(1024)
def _slowdown(column: int, *scalars: int) -> float:
    """From the vendor's table: a fractal takes 2 cycles for each step of the stride, and one more for each row of the
    image if it spans several. It takes 16 at the most, and at any stride but 1, 2, 4 and 8.
    """
    down, across = _sweeps(scalars)
    first = np.arange(0, down.stops * across.stops, FRACTAL_ROWS)
    last = np.minimum(first + FRACTAL_ROWS, down.stops * across.stops) - 1
    rows = last // across.stops - first // across.stops + 1
    cycles = (2 * across.stride if across.stride in (1, 2, 4, 8) else 16) + rows * (rows > 1)
    return float(np.minimum(cycles, 16).mean()) / 2


def _rows_within(tile: int, window: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        (height, width), (rows, cols), first = operands[tile].valid, operands[window].extents, operands[2]
        if first < 0 or first + rows > height or cols > width:
            return f"{rows} x {cols} from row {first} leaves the tile's valid extents {height} x {width}"
        if rows > 1 and operands[window].stride < cols:
            return f"the GM stride {operands[window].stride} is less than the {cols} elements it steps over"
        return None

    return rule


def _short_stride(operands: Operands) -> str | None:
    window = operands[1]
    is_short = window.extents[0] == 1 or window.stride <= MAX_MATRIX_STRIDE
    return None if is_short else f"the GM stride is {window.stride} elements; the limit is {MAX_MATRIX_STRIDE}"


def _copy_with_zeros(dst: Array, src: Array) -> None:
    dst[:, : src.shape[1]] = src
    dst[:, src.shape[1] :] = 0


_STORE_PART = Record(
    "store_part",
    Pipe.FIX,
    (Parameter(Role.WRITE), Parameter(Role.READ, (Space.L0C,), layouts=(Layout.NZ,), in_parts=True), _SCALAR),
    tuple((dtype, float32) for dtype in _FLOATS),
    meanings.copy,
    "tw::store_part({0}, {1}, {2})",
    indices=True,
    rules=(capacity_at_most(1, COLS, MAX_DRAINED_COLUMNS),),
    limits=(_rows_within(1, 0), same_extent(0, COLS, 1, COLS)),
)

RECORDS = (
    Record(
        "load_part",
        Pipe.MTE2,
        (Parameter(Role.WRITE, (Space.L1,), Reach.PACKED, (Layout.NZ,), in_parts=True), Parameter(Role.READ), _SCALAR),
        tuple((dtype, dtype) for dtype in _FLOATS),
        _copy_with_zeros,
        "tw::load_part({0}, {1}, {2})",
        moves_only=True,
        indices=True,
        rules=(capacity_at_most(0, ROWS, _MAX_PIXELS), capacity_at_most(0, COLS, IMG2COL.column)),
        limits=(_rows_within(0, 1), _short_stride),
    ),
    Record(
        "load_run",
        Pipe.MTE2,
        (Parameter(Role.WRITE, (Space.L1,), grain=Grain.BLOCK, in_parts=True), Parameter(Role.READ)),
        tuple((dtype, dtype) for dtype in _FLOATS),
        meanings.copy,
        "TLOAD({0}, {1})",
        moves_only=True,
        rules=(capacity_at_most(0, ROWS, 1), capacity_at_most(0, COLS, IMG2COL.column)),
        limits=(same_extents(0, 1),),
    ),
    Record(
        "img2col",
        Pipe.MTE1,
        (
            Parameter(Role.WRITE, (Space.L0A,), layouts=(Layout.ZZ,), grain=Grain.SQUARE),
            Parameter(Role.READ, (Space.L1,), Reach.PACKED, (Layout.NZ,)),
            *[_SCALAR] * (1 + 2 * len(Sweep._fields)),
        ),
        tuple((dtype, dtype) for dtype in _FLOATS),
        _img2col,
        "tw::img2col({0}, {1}, {2}, {{{3}, {4}, {5}, {6}, {7}, {8}}}, {{{9}, {10}, {11}, {12}, {13}, {14}}})",
        moves_only=True,
        indices=True,
        limits=(_within_the_patches,),
        cost=Cost(slowdown=_slowdown),
    ),
    _STORE_PART,
    replace(
        _STORE_PART,
        name="store_part_relu",
        meaning=meanings.rectify,
        cpp="tw::store_part<ReluPreMode::NormalRelu>({0}, {1}, {2})",
    ),
)
