"""Reduce a tile as a tree. A *fold* combines its halves or its thirds, and is repeated on the result.

The instructions for this go a row or a repeat at a time, and wait for each before the next. A fold waits once a piece.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilefwk.dtypes import float32
from tilefwk.ir.graph.ops import Reduction
from tilefwk.ir.tile import Tile
from tilefwk.passes.emit.builder import Builder
from tilefwk.passes.emit.frame import as_column
from tilefwk.symbolic import Expr, align_up, bounds, less, maximum, minimum, select
from tilefwk.target import BLOCK_BYTES, KIB, REPEAT_BYTES, Space, block_elements, square_fractal
from tilefwk.target.isa.record import Traversal

COMBINING = {Reduction.SUM: "add", Reduction.PROD: "mul", Reduction.MAX: "max", Reduction.MIN: "min"}

_MANY_ROWS = 32  # They share each wait.
_LARGE_TILE = 30 * KIB  # UB has room for so few of these that one is first folded in place.
# The least that a fold can reach: what it leaves over must be no wider than a half.
_TRANSPOSED_BYTES = 4 * BLOCK_BYTES


class _Cut(NamedTuple):
    """How a fold cuts a row into pieces. `unit` and `narrow` are in bytes."""

    unit: int
    units: Callable[[Expr], Expr]  # Of a piece, from the whole units of the row.
    most_pieces: int
    narrow: int  # Rows up to this wide are not folded again.

    def piece(self, width: Expr, tile: Tile) -> Expr:
        unit = self.unit // tile.dtype.itemsize
        return self.units(width // unit) * unit


_HALVES = _Cut(BLOCK_BYTES, lambda blocks: maximum(1, blocks // 2), 3, _TRANSPOSED_BYTES)
# Two sources are read at full speed only if they are an odd number of repeats apart, which halves seldom are.
_THIRDS = _Cut(REPEAT_BYTES, lambda repeats: repeats // 6 * 2 + 1, 4, 7 * REPEAT_BYTES)


def _rows_of(tile: Tile, first: Expr, count: Expr) -> Tile:
    pitch = tile.capacity[1]
    offset = tile.offset + first * pitch * tile.dtype.itemsize
    return replace(tile, capacity=(int(bounds(count)[1]), pitch), valid=(count, tile.valid[1]), offset=offset)


def _fold_rows(builder: Builder, combine: str, source: Tile, result: Tile) -> None:
    """Into one row. Their number is a constant, and at least 2."""
    (rows, cols), pitch = source.valid, source.capacity[1]
    assert isinstance(rows, int)
    folded = result
    if rows > 3:
        folded = builder.tile("folded", Space.UB, source.dtype, (rows // 2, pitch), (rows // 2, cols))
    while half := rows // 2:
        into = _rows_of(folded, 0, half) if half > 1 else result
        builder.emit(combine, into, _rows_of(source, 0, half), _rows_of(source, half, half))
        if rows % 2:
            builder.emit(combine, _rows_of(into, 0, 1), _rows_of(into, 0, 1), _rows_of(source, rows - 1, 1))
        source, rows = into, half


def _fold_any_rows(builder: Builder, combine: str, source: Tile, result: Tile) -> None:
    """Into one row, however many the tile has at run time. After the first fold, those past each power of two move."""
    (rows, cols), (most, pitch) = source.valid, source.capacity
    folded = builder.tile("folded", Space.UB, source.dtype, (most // 2, pitch), (most // 2, cols))
    with builder.block() as folding:
        half = builder.let("half", maximum(1, minimum(most // 2, rows // 2)))
        builder.emit(combine, _rows_of(folded, 0, half), _rows_of(source, 0, half), _rows_of(source, half, half))
        for first in (1 << power for power in reversed(range((int(bounds(half)[1]) - 1).bit_length()))):
            with builder.when(less(first, half)):
                count = builder.let("rest", maximum(1, minimum(first, half - first)))
                builder.emit(combine, into := _rows_of(folded, 0, count), into, _rows_of(folded, first, count))
        with builder.block() as odd:
            builder.emit(combine, result, _rows_of(folded, 0, 1), _rows_of(source, minimum(most, rows) - 1, 1))
        with builder.block() as even:
            builder.emit("move", result, _rows_of(folded, 0, 1))
        builder.choose(rows % 2, odd, even)
    with builder.block() as alone:
        builder.emit("move", result, _rows_of(source, 0, 1))
    builder.choose(less(1, rows), folding, alone)


def _is_worth_folding(builder: Builder, name: str, source: Tile, result: Tile) -> bool:
    """Whether the start of each fold, with its mask, costs less than going a row at a time."""
    most, find = int(min(source.capacity[0], bounds(source.valid[0])[1])), builder.arch.instructions.find
    by_rows, fold = find(f"col_{name}", (result, source)).cost, find("add", (source, source, source)).cost
    return not builder.arch.has_registers and 2 * fold.startup * most.bit_length() < by_rows.per_row * most


def reduce_tile(
    builder: Builder, kind: Reduction, source: Tile, result: Tile, *, across: bool, is_spent: bool = False
) -> None:
    """Reduce each row, or else each column. Either way `result` is a row. A source that `is_spent` may change."""
    name, combine, rows = kind.name.lower(), COMBINING[kind], source.valid[0]
    column = as_column(result)
    if not across:
        if isinstance(rows, int) and rows > 1:
            _fold_rows(builder, combine, source, result)
        elif _is_worth_folding(builder, name, source, result):
            _fold_any_rows(builder, combine, source, result)
        else:
            builder.emit(f"col_{name}", result, source)
    elif builder.arch.instructions.find(f"row_{name}", (column, source)).cost.traversal is Traversal.SCALAR:
        # That instruction goes a block at a time. So the rows are folded to a few blocks, and then transposed.
        def finish(narrow: Tile) -> None:
            reduce_tile(builder, kind, _transposed(builder, narrow), result, across=False)

        is_wide = less(_HALVES.narrow // source.dtype.itemsize, source.valid[1])
        _fold_columns(builder, combine, source, _HALVES, is_wide, finish, is_spent)
    elif builder.arch.has_registers and source.dtype is float32 and kind is not Reduction.PROD:
        # The reduction joins the loop that makes its source.
        builder.emit(f"row_{name}", column, source)
    else:
        enough = _THIRDS.narrow // source.dtype.itemsize
        may_pay = source.offset == 0 and source.capacity[0] <= _MANY_ROWS and source.capacity[1] > enough
        is_wide = less(enough, source.valid[1]) if may_pay else 0
        _fold_columns(
            builder, combine, source, _THIRDS, is_wide, partial(builder.emit, f"row_{name}", column), is_spent
        )


def _transposed(builder: Builder, tile: Tile) -> Tile:
    """The transpose of a tile whose rows have at most `_TRANSPOSED_BYTES` bytes."""
    (rows, pitch), dtype, side = tile.capacity, tile.dtype, square_fractal(tile.dtype)
    most = _TRANSPOSED_BYTES // dtype.itemsize
    valid = tile.valid[0], builder.let("cols", minimum(most, tile.valid[1]), 1, most)
    tile = replace(tile, valid=valid)
    if pitch > most:  # Transposing needs scratch for the whole capacity.
        builder.emit("move", narrow := builder.tile("narrow", Space.UB, dtype, (rows, most), valid), tile)
        tile = narrow
    turned = builder.tile(
        "turned", Space.UB, dtype, (align_up(min(pitch, most), side), align_up(rows, side)), valid[::-1]
    )
    builder.emit("transpose", turned, tile)
    return turned


def _fold_columns(
    builder: Builder,
    combine: str,
    source: Tile,
    cut: _Cut,
    is_wide: Expr,
    finish: Callable[[Tile], None],
    is_spent: bool,
) -> None:
    """Have `finish` reduce the rows of `source`, or, if it `is_wide`, those of a tile that `cut` leaves narrow."""
    (rows, width), enough = source.valid, cut.narrow // source.dtype.itemsize
    with builder.block() as folding:
        if is_wide != 0:
            capacity = source.capacity[0], int(bounds(cut.piece(source.capacity[1], source))[1])
            in_place = is_spent and source.nbytes > _LARGE_TILE and capacity[1] > enough
            if in_place:
                capacity = capacity[0], max(enough, int(bounds(cut.piece(capacity[1], source))[1]))
            folded = builder.tile("folded", Space.UB, source.dtype, capacity, (rows, capacity[1]))
            if in_place:
                width = _fold_twice(builder, combine, cut, source, folded)
            else:
                width = _fold_once(builder, combine, cut, source, folded, width)
            while bounds(width)[1] > enough:
                with builder.block() as again:
                    _fold_once(builder, combine, cut, folded, folded, width)
                builder.choose(less(enough, width), again, ())
                width = _width_after(builder, cut, source, width)
            narrow = capacity
            if capacity[0] == 1:
                narrow = 1, align_up(int(bounds(width)[1]), block_elements(source.dtype))
            finish(replace(folded, capacity=narrow, valid=(rows, width)))
    with builder.block() as at_once:
        if is_wide != 1:
            finish(source)
    builder.choose(is_wide, folding, at_once)


def _width_after(builder: Builder, cut: _Cut, tile: Tile, width: Expr) -> Expr:
    """After a fold that is skipped if the rows are narrow enough."""
    enough, most = cut.narrow // tile.dtype.itemsize, int(bounds(width)[1])
    narrower = select(less(enough, width), cut.piece(width, tile), width)
    return builder.let("cols", minimum(narrower, maximum(cut.piece(most, tile), enough)), 1)


def _fold_twice(builder: Builder, combine: str, cut: _Cut, source: Tile, into: Tile) -> Expr:
    """First onto the source's second piece, whose neighbours are both in other banks. Gives the new width."""
    width = _fold_once(builder, combine, cut, source, None, source.valid[1])
    sums, enough = _columns_of(builder, source, width, width), cut.narrow // source.dtype.itemsize
    is_wide = less(enough, width)
    with builder.block() as again:
        if is_wide != 0:
            _fold_once(builder, combine, cut, sums, into, width)
    with builder.block() as moving:
        if is_wide != 1:
            count = builder.let("cols", minimum(enough, width), 1)
            builder.emit("move", _columns_of(builder, into, 0, count), _columns_of(builder, sums, 0, count))
    builder.choose(is_wide, again, moving)
    return _width_after(builder, cut, source, width)


def _columns_of(builder: Builder, tile: Tile, first: Expr, count: Expr) -> Tile:
    """With several rows it keeps the pitch of its tile, so by its capacity it ends past the tile."""
    is_one_row, unit = tile.capacity[0] == 1, block_elements(tile.dtype)
    found = replace(
        tile,
        capacity=(1, align_up(int(bounds(count)[1]), unit)) if is_one_row else tile.capacity,
        valid=(1 if is_one_row else tile.valid[0], count),
        offset=tile.offset + first * tile.dtype.itemsize,
    )
    builder.let_overhang(tile.slot, int(bounds(found.offset)[1]) + found.nbytes)
    return found


def _fold_once(builder: Builder, combine: str, cut: _Cut, source: Tile, into: Tile | None, width: Expr) -> Expr:
    """Gives the new width. What two pieces leave over joins the start of their sum, which may replace the second."""
    piece = builder.let("piece", cut.piece(width, source), 1, multiple_of=block_elements(source.dtype))
    part = partial(_columns_of, builder)
    into = into or part(source, piece, piece)
    builder.emit(combine, part(into, 0, piece), part(source, 0, piece), part(source, piece, piece))
    for first in (number * piece for number in range(2, cut.most_pieces)):
        if (is_left := less(first, width)) != 0:
            with builder.when(is_left):
                count = builder.let("rest", maximum(1, minimum(piece, width - first)))
                builder.emit(combine, part(into, 0, count), part(into, 0, count), part(source, first, count))
    return piece
