"""Conditions on operands that several instructions share. Each says what is wrong, or nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilefwk.frozen import frozen
from tilefwk.symbolic import Expr
from tilefwk.target.hardware import BLOCK_BYTES, fractal_units
from tilefwk.target.isa.operands import Tile
from tilefwk.target.isa.record import Rule

Operands = Sequence[Any]

ROWS, COLS = 0, 1
MAX_REPEATS = 255  # Of one vector instruction, and also its longest stride, in blocks.
_AXES = ("rows", "columns")


def extents_of(operand: Any) -> tuple[Expr, Expr]:
    """The valid extents of a tile, or the extents of a window."""
    extents: tuple[Expr, Expr] = operand.valid if isinstance(operand, Tile) else operand.extents
    return extents


Extent = tuple[int, int]  # An operand's position, and an axis.


@frozen
class Agreement:
    """A rule that some extents are equal, each to another or with None to 1. Explicit tiles make guards of `pairs`."""

    pairs: tuple[tuple[Extent, Extent | None], ...]
    check: Rule

    def __call__(self, operands: Operands) -> str | None:
        return self.check(operands)


def same_extents(*positions: int) -> Rule:
    first, *others = positions

    def rule(operands: Operands) -> str | None:
        expected = extents_of(operands[first])
        for position in others:
            if (found := extents_of(operands[position])) != expected:
                return f"operand {position} has valid extents {found}, but operand {first} has {expected}"
        return None

    return Agreement(tuple(((first, axis), (other, axis)) for other in others for axis in (ROWS, COLS)), rule)


def same_extent(first: int, first_axis: int, second: int, second_axis: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        a, b = extents_of(operands[first])[first_axis], extents_of(operands[second])[second_axis]
        if a == b:
            return None
        return f"operand {first} has {a} valid {_AXES[first_axis]}, but operand {second} has {b} {_AXES[second_axis]}"

    return Agreement((((first, first_axis), (second, second_axis)),), rule)


def capacity_at_most(position: int, axis: int, limit: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        size = operands[position].capacity[axis]
        return f"operand {position} has room for {size} {_AXES[axis]}; the limit is {limit}" if size > limit else None

    return rule


def single(position: int, axis: int) -> Rule:
    """The operand is one row or one column."""

    def rule(operands: Operands) -> str | None:
        extent = extents_of(operands[position])[axis]
        return None if extent == 1 else f"operand {position} has {extent} valid {_AXES[axis]}; it must have 1"

    return Agreement((((position, axis), None),), rule)


def same_capacity(first: int, first_axis: int, second: int, second_axis: int) -> Rule:
    def rule(operands: Operands) -> str | None:
        a, b = operands[first].capacity[first_axis], operands[second].capacity[second_axis]
        if a == b:
            return None
        return (
            f"operand {first} has room for {a} {_AXES[first_axis]}, but operand {second} for {b} {_AXES[second_axis]}"
        )

    return rule


def inside_source(operands: Operands) -> str | None:
    """For a move of some fractals, from the corner that the scalars give."""
    dst, src, *corner = operands
    down, across = fractal_units(src.dtype, src.layout)
    if corner[0] % down or corner[1] % across:
        units = f"{down} in both directions" if down == across else f"{down} rows and {across} columns"
        return f"the corner {tuple(corner)} must be a multiple of {units}"
    for start, extent, whole in zip(corner, dst.valid, src.valid, strict=True):
        if start < 0 or start + extent > whole:
            return f"extents {dst.valid} at {tuple(corner)} leave the source's valid extents {src.valid}"
    if any(start + size > room for start, size, room in zip(corner, dst.capacity, src.capacity, strict=True)):
        return f"capacity {dst.capacity} at {tuple(corner)} leaves the source's capacity {src.capacity}"
    return None


def comparable_capacities(operands: Operands) -> str | None:
    """PTO-ISA picks its loop from the destination's capacity, and that loop drops columns of a much larger source."""
    dst, src = operands[:2]
    if dst.capacity == src.capacity or dst.capacity[0] == src.capacity[0] == 1:
        return None
    if all(
        rows <= MAX_REPEATS and cols * dst.dtype.itemsize <= MAX_REPEATS * BLOCK_BYTES
        for rows, cols in (dst.capacity, src.capacity)
    ):
        return None
    return f"capacities {dst.capacity} and {src.capacity} may differ only within {MAX_REPEATS} rows and blocks a row"
