"""Treat short rows that have no gaps between them as one long row.

The vendor's headers do not: a transfer takes a burst for each row, and a cast an instruction.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilefwk.ir.tile import If, Instruction, Layout, Operand, Statement, Tile, Window
from tilefwk.symbolic import all_of, equal
from tilefwk.target import Space

_ROW_BY_ROW = frozenset(["load", "store", "convert", "unpack_int4", "unpack_float4"])
_SHORT_ROW = 512  # Elements. A longer row hides what it costs to start one.


def as_one_row(name: str, operands: Sequence[Operand]) -> tuple[Operand, ...]:
    if name not in _ROW_BY_ROW or not all(map(_is_short_and_dense, operands)):
        return tuple(operands)
    return tuple(map(joined, operands))


def whole_rows(tile: Tile) -> Tile:
    """With no gaps, a header covers it with one instruction."""
    return replace(tile, valid=(tile.valid[0], tile.capacity[1]))


def at_once_if_dense(convert: Instruction) -> Statement:
    """Only the last tile of a row is narrow, so the others have no gaps, though that is known only at run time."""
    tiles = [operand for operand in convert.operands if isinstance(operand, Tile)]
    whole = tuple(map(whole_rows, tiles))
    flat = as_one_row(convert.name, whole)
    has_no_gaps = all_of(*(equal(tile.valid[1], tile.capacity[1]) for tile in tiles))
    if isinstance(has_no_gaps, int) or flat == whole:
        return convert
    return If(has_no_gaps, (replace(convert, operands=flat),), (convert,), convert.location)


def _is_short_and_dense(operand: Operand) -> bool:
    if isinstance(operand, Window):
        return operand.layout is Layout.ND and operand.stride == operand.extents[1]
    return (
        isinstance(operand, Tile) and is_dense(operand) and operand.valid[0] != 1 and operand.capacity[1] <= _SHORT_ROW
    )


def is_dense(tile: Tile) -> bool:
    return (tile.space, tile.layout) == (Space.UB, Layout.ND) and tile.valid[1] == tile.capacity[1]


def joined(operand: Operand) -> Operand:
    if isinstance(operand, Window):
        length = operand.extents[0] * operand.extents[1]
        return replace(operand, extents=(1, length), stride=length)
    assert isinstance(operand, Tile)
    return in_one_row(operand)


def in_one_row(tile: Tile) -> Tile:
    """Its valid rows, each to the end of its capacity."""
    (rows, cols), valid = tile.capacity, tile.valid[0]
    return replace(tile, capacity=(1, rows * cols), valid=(1, valid * cols))
