"""Other ways to see an operand's bytes, for the PTO-ISA calls that take fewer forms than the table does."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from tilefwk.dtypes import int16
from tilefwk.symbolic import ceil_div
from tilefwk.target.hardware import FRACTAL_ROWS, Layout, block_elements
from tilefwk.target.isa.operands import Tile, Window
from tilefwk.target.isa.rules import Operands


def halfwords(operands: Operands) -> Operands:
    """The bitwise instructions work on 16-bit lanes only."""

    def view(tile: Tile) -> Tile:
        size = tile.dtype.itemsize
        capacity = tile.capacity[0], tile.capacity[1] * size // 2
        return replace(tile, dtype=int16, capacity=capacity, valid=(tile.valid[0], ceil_div(tile.valid[1] * size, 2)))

    return [view(tile) for tile in operands]


def halfwords_if_unlike(operands: Operands) -> Operands:
    """TMOV wants equal capacities. Between others, a copy is a bitwise `or` of the source with itself."""
    return operands if operands[0].capacity == operands[1].capacity else halfwords(operands)


def _as_nz(operand: Any) -> Any:
    if operand.layout is Layout.ZN and isinstance(operand, Tile):
        return replace(operand, layout=Layout.NZ, capacity=operand.capacity[::-1], valid=operand.valid[::-1])
    if operand.layout in (Layout.ZN, Layout.DN) and isinstance(operand, Window):
        layout = Layout.NZ if operand.layout is Layout.ZN else Layout.ND
        return replace(operand, layout=layout, extents=operand.extents[::-1])
    return operand


def as_nz(operands: Operands) -> Operands:
    """A ZN matrix has the bytes of its transpose in NZ, and a DN matrix those of its transpose in ND."""
    return [_as_nz(operand) for operand in operands]


def whole_nz_fractals(operands: Operands) -> Operands:
    tile, window = map(_as_nz, operands)
    width = block_elements(tile.dtype)
    extents = ceil_div(tile.valid[0], FRACTAL_ROWS) * FRACTAL_ROWS, ceil_div(tile.valid[1], width) * width
    return [replace(tile, valid=extents), replace(window, extents=extents)]


def whole_tile(operands: Operands) -> Operands:
    tile, *others = operands
    return [replace(tile, valid=tile.capacity), *others]


def scratch_like_destination(operands: Operands) -> Operands:
    *others, scratch = operands
    return [*others, replace(scratch, capacity=others[0].capacity, valid=others[0].valid)]
